//! Runs the programs in `tests/filetests`, whose directives [`case`] describes. Each case is five tests:
//!
//! - `interpreter` gives the expected outputs, or else the reference for the devices. The program also round-trips as
//!   text, and keeps its meaning through the optimiser.
//! - `cpu` and `sim` (or `gpu`, with `FRIT_DEVICE=gpu`) run the program under each of [`PLANS`].
//! - `warps` runs it on simulated GPUs whose warps have 16 and 64 lanes and other fragments, under [`WARP_PLANS`].
//! - `plan` checks the shape of the default plan for `sm_90`, and has `ptxas` assemble the kernels for `FRIT_TARGET`.
//!
//! Each file is one more test, `snapshot`, which compares its [`plans`] with those in `tests/plans`.
//!
//! `cargo test -p frit --test filetests -- loops::nested` picks tests by name, and `FRIT_DUMP` keeps their stages. To
//! run a copy of the binary elsewhere, name the folder of files in `_FRIT_FILETESTS`.

mod case;
mod data;
mod plans;

use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use frit_compile::{Compiled, DeviceChoice, Settings, compile};
use frit_cuda::AssemblerSettings;
use frit_ir::{Literal, Program, interpret, parse, verify};
use frit_kernel::{Fragment, Target};
use frit_opt::legalize;
use frit_runtime::{Buffer, Pool, no_callbacks};
use frit_sim::SimDevice;
use frit_types::{Error, Result};
use libtest_mimic::{Arguments, Failed, Trial};

use crate::case::Case;

/// The compiler options of each plan.
const PLANS: [Plan; 12] = [
    &[],
    &[("frit__unfused", "1")],
    &[("frit__budgets", "nests=1,processors=1")],
    &[("frit__group", "1")],
    &[("frit__group", "8")],
    &[("frit__group", "32")],
    &[("frit__group", "128")],
    &[("frit__phased", "1")],
    &[("frit__phased", "1"), ("frit__unfused", "1"), ("frit__budgets", "processors=3")],
    &[("frit__phased", "1"), ("frit__group", "128"), ("frit__budgets", "processors=2,index=0,params=4")],
    &[("frit__budgets", "shared=0,local=0,params=4,index=0,values=300")],
    &[("frit__group", "256"), ("frit__budgets", "shared=64,registers=16,threads=64,processors=4")],
];

/// A group of 128 threads is several warps of either width, and one of 32 is only a part of the wider.
const WARP_PLANS: [Plan; 4] = [&[], &[("frit__group", "32")], &[("frit__group", "128")], &[("frit__phased", "1")]];

type Plan = &'static [(&'static str, &'static str)];
type Verdict<T = ()> = Result<T, String>;
type Check = fn(&Case, &Devices) -> Verdict;

struct Devices {
    settings: Settings,
    cpu: Pool,
    /// A real or a simulated one.
    gpu: Pool,
    odd_warps: [Pool; 2],
    /// Simulated GPUs that are only compiled for.
    sm_90: Pool,
    target: Pool,
    /// `None` if there is no `ptxas`.
    assembler: Option<AssemblerSettings>,
}

fn main() -> Result<std::process::ExitCode, Box<dyn std::error::Error>> {
    let arguments = Arguments::from_args();
    let devices = Arc::new(Devices::open()?);
    let gpu = if devices.settings.device == DeviceChoice::Gpu { "gpu" } else { "sim" };
    let checks: [(_, Check); 5] = [
        ("interpreter", check_interpreter),
        ("cpu", |case, devices| check_device(case, &devices.cpu, &devices.settings, &PLANS)),
        (gpu, |case, devices| check_device(case, &devices.gpu, &devices.settings, &PLANS)),
        ("warps", |case, devices| {
            devices.odd_warps.iter().try_for_each(|pool| check_device(case, pool, &devices.settings, &WARP_PLANS))
        }),
        ("plan", check_plan),
    ];

    let mut trials = Vec::new();
    for path in files()? {
        let (stem, text) = (path.file_stem().unwrap_or_default().display(), fs::read_to_string(&path)?);
        let cases = case::read(&text).map_err(|error| format!("{}: {error}", path.display()))?;
        let cases: Vec<_> = cases.into_iter().map(Arc::new).collect();
        let (mut lasts, file, all) = (cases.clone(), stem.to_string(), devices.clone());
        lasts.reverse();
        lasts.dedup_by_key(|case| case.program.name.clone());
        lasts.reverse();
        trials.push(Trial::test(format!("{stem}::snapshot"), move || {
            plans::check(&file, &lasts, &all).map_err(Failed::from)
        }));
        for case in cases {
            for (name, check) in checks.into_iter().filter(|&(name, _)| name != "plan" || case.error.is_none()) {
                let (case, devices) = (case.clone(), devices.clone());
                let name = format!("{stem}::{}::{name}", case.name);
                trials.push(Trial::test(name, move || check(&case, &devices).map_err(Failed::from)));
            }
        }
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

fn files() -> Verdict<Vec<PathBuf>> {
    let built_in = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/filetests");
    let folder = PathBuf::from(env::var_os("_FRIT_FILETESTS").unwrap_or(built_in.into()));
    let entries = fs::read_dir(&folder).map_err(|error| format!("{}: {error}", folder.display()))?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "frit"));
    paths.sort();
    if paths.is_empty() { Err(format!("{} has no .frit files", folder.display())) } else { Ok(paths) }
}

impl Devices {
    fn open() -> Result<Self> {
        let settings = Settings { strict: true, ..Settings::from_env()? };
        let open = |device| frit_devices::open(&Settings { device, ..settings.clone() }, &[]);
        let simulate = |sm| Pool::new(Arc::new(SimDevice::new(Target::nvidia(sm))));
        let gpu = if settings.device == DeviceChoice::Gpu { DeviceChoice::Gpu } else { DeviceChoice::Sim };
        let choice = frit_cuda::AssemblerChoice::Ptxas;
        let assembler = AssemblerSettings { choice, ptxas: settings.ptxas.clone(), ..AssemblerSettings::default() };
        let assembler = match frit_cuda::find_ptxas(&assembler) {
            Ok(_) => Some(assembler),
            Err(why) if env::var_os("CI").is_some() || settings.ptxas.is_some() => return Err(why),
            Err(why) => {
                eprintln!("notice: GPU kernels will not be assembled, because {why}");
                None
            }
        };
        Ok(Self {
            cpu: open(DeviceChoice::Cpu)?,
            gpu: open(gpu)?,
            odd_warps: [(16, 8), (64, 16)].map(|(warp, side)| {
                let fragment = Some(Fragment { rows: side, columns: side });
                Pool::new(Arc::new(SimDevice::new(Target { warp, fragment, tensor_cores: None, ..Target::nvidia(90) })))
            }),
            sm_90: simulate(90),
            target: simulate(settings.target),
            assembler,
            settings,
        })
    }
}

fn check_interpreter(case: &Case, _: &Devices) -> Verdict {
    let text = format!("{:#}", case.program);
    let reread = parse(&text).map_err(|error| format!("the printed program does not parse: {error}\n{text}"))?;
    if format!("{reread:#}") != text {
        return Err(format!("the program changes when it is printed and parsed:\n{text}"));
    }
    let run = |program: &Program| verify(program).and_then(|()| interpret(&legalize(program.clone()), &case.inputs));
    case.judge(run(&reread))?;
    if verify(&reread).is_err() {
        return Ok(());
    }
    let mut program = reread;
    for pass in frit_opt::PASSES {
        let before = program.to_string();
        program = (pass.run)(program, &frit_opt::Context::NO_LIBRARIES);
        if program.to_string() != before {
            case.judge(run(&program)).map_err(|why| format!("after the pass `{}`: {why}\n{program}", pass.name))?;
        }
    }
    Ok(())
}

fn check_device(case: &Case, pool: &Pool, settings: &Settings, plans: &[Plan]) -> Verdict {
    let failures = plans.iter().filter_map(|options| {
        let mut settings = settings.clone();
        options.iter().for_each(|(key, value)| settings.set_option(key, value).unwrap());
        let verdict = match compile(case.program.clone(), pool, &settings) {
            Ok(compiled) => case.judge(run(case, &compiled, pool, false)).and_then(|()| {
                case.judge(run(case, &compiled, pool, true)).map_err(|why| format!("with donated arguments, {why}"))
            }),
            Err(error) => case.judge(Err(error)),
        };
        verdict.err().map(|why| format!("{options:?}: {why}"))
    });
    let failures: Vec<_> = failures.collect();
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n")) }
}

/// Arguments that are not donated must come through unchanged.
fn run(case: &Case, compiled: &Compiled, pool: &Pool, donate: bool) -> Result<Vec<Literal>> {
    let args = case.inputs.iter().map(|input| pool.upload(&input.bytes)).collect::<Result<Vec<_>>>()?;
    let kept = if donate { Vec::new() } else { args.clone() };
    let results = compiled.executable.run(args, &mut no_callbacks)?;
    for (position, (arg, input)) in kept.iter().zip(&case.inputs).enumerate() {
        if arg.to_vec()? != *input.bytes {
            return Err(Error::Bug(format!("argument {position} was overwritten")));
        }
    }
    let types = case.result_types();
    if results.len() != types.len() {
        return Err(Error::Bug(format!("there are {} results, not {}", results.len(), types.len())));
    }
    let download = |(buffer, dtype): (&Buffer, _)| Ok(Literal { dtype, bytes: buffer.to_vec()?.into() });
    results.iter().zip(types.iter().map(|ty| ty.dtype)).map(download).collect()
}

fn check_plan(case: &Case, devices: &Devices) -> Verdict {
    let compile_for = |pool| compile(case.program.clone(), pool, &devices.settings).map_err(|error| error.to_string());
    if let Some(assembler) = &devices.assembler {
        let compiled = compile_for(&devices.target)?;
        let kernels = compiled.executable.schedule().kernels.values().as_slice();
        frit_cuda::inspect(kernels, devices.target.device().target(), assembler, &Default::default())
            .map_err(|error| error.to_string())?;
    }

    let explanation = compile_for(&devices.sm_90)?.explain().map_err(|error| error.to_string())?;
    let mut scopes: Vec<_> = explanation.kernels.iter().map(|kernel| kernel.scope.name()).collect();
    scopes.sort_unstable();
    scopes.dedup();
    let facts = [
        format!("kernels={}", explanation.kernels.len()),
        format!("launches={}", explanation.launches.map_or("unknown".into(), |count| count.to_string())),
        format!("scopes={}", scopes.join(",")),
    ];
    match case.plan.iter().find(|expected| !facts.contains(expected)) {
        Some(expected) => Err(format!("expected {expected}, but the plan has {}", facts.join(" "))),
        None => Ok(()),
    }
}
