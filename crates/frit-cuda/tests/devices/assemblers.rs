//! The choice of dialect and assembler, with shell scripts standing in for faulty ones.

use std::path::Path;
use std::process::Command;

use frit_cuda::{AssemblerChoice, AssemblerSettings, CudaDevice, inspect, ptx};
use frit_kernel::{Address, Binary, Cell, Kernel, KernelId, Memory, MmaType, Operand, Space, Stmt, Target, Team, Tile};
use frit_runtime::{Device, KernelReport};
use frit_types::Result;

use crate::harness::{DEVICES, Shorthand, has_gpu, kernel, real_ptxas};
use crate::queue::add;

#[test]
fn each_card_gets_the_lowest_version_and_unknown_ones_portable_code() {
    let header = |sm| ptx::print(&add(1), &Target::nvidia(sm)).map(|text| text.lines().take(2).collect::<String>());
    assert_eq!(header(75).unwrap(), ".version 6.3.target sm_75");
    assert_eq!(header(88).unwrap(), ".version 7.4.target sm_87");
    assert_eq!(header(120).unwrap(), ".version 8.7.target sm_120");
    assert_eq!(header(250).unwrap(), ".version 8.1.target sm_90");
    assert!(header(70).unwrap_err().to_string().contains("from sm_75 up, not sm_70"));
    for sm in [80, 87, 88, 89, 100, 103, 110, 120, 121] {
        inspect(&[add(1)], &Target::nvidia(sm), &real_ptxas(), &Default::default()).unwrap();
    }
}

#[test]
fn a_wgmma_reads_copies_of_its_fragments_if_another_is_in_another_basic_block() {
    let copies = |between: Binary| {
        let twice = kernel(1, 128, |b| {
            let (data, thread) = (b.output(0, Cell::F32, 128), b.thread());
            let mem = b.declare(Memory { space: Space::Shared { offset: 0 }, cell: Cell::U16, cells: 128 });
            let address = Address { mem, index: b.int(frit_kernel::Ty::I32, 0), offset: 0 };
            let right = Operand::Tile(Tile { address, width: 16, panel: 128, transposed: false });
            let step = [Operand::Fragment([thread; 4].into()), right];
            let start = b.read(data, thread, 0);
            let first = b.mma(MmaType::F16, &[start; 4], vec![step.clone()]);
            let next = b.binary(between, first[0], start);
            let second = b.mma(MmaType::F16, &[next; 4], vec![step]);
            b.write(data, thread, 0, second[0]);
        });
        inspect(std::slice::from_ref(&twice), &Target::nvidia(90), &real_ptxas(), &Default::default()).unwrap();
        ptx::print(&twice, &Target::nvidia(90)).unwrap().matches("prmt").count()
    };
    assert_eq!([Binary::Mul, Binary::Div].map(copies), [0, 8]);
}

/// Keeps 100 values alive across a barrier.
fn hungry(blocks: u32, threads: u32, team: Team) -> Kernel {
    kernel(blocks, threads, |b| {
        let (data, thread) = (b.output(0, Cell::F32, 100 * 1024), b.thread());
        let values: Vec<_> = (0..100).map(|row| b.read(data, thread, row * 1024)).collect();
        b.push(Stmt::Barrier(team));
        for (row, &value) in values.iter().rev().enumerate() {
            let square = b.binary(Binary::Mul, value, value);
            b.write(data, thread, row as i64 * 1024, square);
        }
    })
}

#[test]
fn registers_are_capped_so_that_blocks_fit_and_grids_are_resident() {
    let kernels = [hungry(1, 128, Team::Block), hungry(1, 1024, Team::Block), hungry(264, 1024, Team::Grid), add(1)];
    let reports = inspect(&kernels, &Target::nvidia(90), &real_ptxas(), &Default::default()).unwrap();
    let [roomy, full, resident, small] = &reports[..] else { panic!("one report for each kernel") };
    assert!(roomy.registers > Some(100) && roomy.local_bytes == 0, "{:?}", roomy.registers);
    assert!(roomy.max_threads <= Some(640) && roomy.occupancy < Some(0.35));
    assert!(full.registers <= Some(64) && full.local_bytes > 0 && full.max_threads == Some(1024));
    assert!(resident.registers <= Some(32) && resident.occupancy == Some(1.0));
    assert!(small.registers < Some(20) && small.code.contains(".entry test_3("));
}

#[test]
fn a_card_reports_what_ptxas_does() {
    let kernels = [hungry(1, 128, Team::Block), hungry(1, 1024, Team::Block)];
    let device = &DEVICES[usize::from(has_gpu())];
    let module = device.load(&kernels, &Default::default()).unwrap();
    for (i, offline) in
        inspect(&kernels, device.target(), &real_ptxas(), &Default::default()).unwrap().into_iter().enumerate()
    {
        let report = module.report(KernelId::from_u32(i as u32));
        assert_eq!(report.registers, offline.registers.filter(|_| has_gpu()));
        assert_eq!(report.local_bytes, if has_gpu() { offline.local_bytes } else { 0 });
    }
}

/// Settings that find a script which claims to be `ptxas` of this release. A child process writes it, since a file that
/// this process has open for writing could be inherited by another test's child, and could then not be run.
fn stand_in(folder: &Path, release: &str, assemble: &str) -> AssemblerSettings {
    let script = format!("#!/bin/sh\n[ $1 = --version ] && echo 'tools, release {release}, V0' && exit\n{assemble}\n");
    std::fs::create_dir_all(folder.join("cu13/bin")).unwrap();
    let (path, write) = (folder.join("cu13/bin/ptxas"), r#"printf %s "$0" > "$1" && chmod +x "$1""#);
    assert!(Command::new("sh").args(["-c", write, &script]).arg(&path).status().unwrap().success());
    AssemblerSettings { wheels: vec![folder.into()], ..AssemblerSettings::default() }
}

fn report(settings: &AssemblerSettings) -> Result<KernelReport> {
    Ok(inspect(&[add(1)], &Target::nvidia(90), settings, &Default::default())?.remove(0))
}

#[test]
fn an_unusable_ptxas_is_replaced_unless_that_is_forbidden() {
    let folder = tempfile::tempdir().unwrap();
    let complaint = "echo \"ptxas fatal : Value 'sm_90' is not defined for option 'gpu-name'\" >&2; exit 255";
    let old = stand_in(folder.path(), "11.0", complaint);
    let missing = AssemblerSettings { ptxas: Some(folder.path().join("nothing")), ..AssemblerSettings::default() };
    for (settings, reason) in [(old, "does not know sm_90"), (missing, "nothing cannot be run as ptxas")] {
        assert_eq!(report(&settings).unwrap().registers, None);
        let strict = AssemblerSettings { strict: true, ..settings.clone() };
        for settings in [strict, AssemblerSettings { choice: AssemblerChoice::Ptxas, ..settings }] {
            let error = report(&settings).unwrap_err().to_string();
            assert!(error.contains(reason) && error.contains("FRIT_PTXAS"), "{error}");
        }
    }
}

#[test]
fn any_other_failure_carries_its_output() {
    let folder = tempfile::tempdir().unwrap();
    let settings = stand_in(folder.path(), "13.0", "echo 'internal trouble' >&2; exit 3");
    assert!(report(&settings).unwrap_err().to_string().contains("internal trouble"));
    assert!(report(&AssemblerSettings { choice: AssemblerChoice::Driver, ..settings }).is_ok());
}

#[test]
fn the_driver_takes_over_from_a_ptxas_whose_output_it_cannot_load() {
    let log = "Compiling entry function 'test_0' 0 bytes stack frame, Used 77 registers";
    for (release, reason) in [("99.0", "too new for a driver"), ("11.0", "loading kernels failed")] {
        let folder = tempfile::tempdir().unwrap();
        let settings = stand_in(folder.path(), release, &format!("head -c 256 /dev/zero > $6; echo \"{log}\""));
        assert_eq!(report(&settings).unwrap().registers, Some(77));
        if has_gpu() {
            let ptxas = Some(folder.path().join("cu13/bin/ptxas"));
            let load = |strict| {
                CudaDevice::open(&AssemblerSettings { ptxas: ptxas.clone(), strict, ..settings.clone() })?
                    .load(&[add(1)], &Default::default())
            };
            assert!(load(false).unwrap().report(KernelId::from_u32(0)).registers < Some(20));
            let error = load(true).err().unwrap().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
