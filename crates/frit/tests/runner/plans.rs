//! Snapshots of how each program is planned, and of a few whole kernels. `INSTA_UPDATE=always` refreshes them.

use std::fmt::Write;
use std::fs;
use std::sync::Arc;

use frit_cache::Key;
use frit_compile::{Compiled, Settings, compile};
use frit_kernel::{Kernel, Target, walk};
use frit_runtime::Pool;

use crate::case::Case;
use crate::{Devices, Verdict};

/// The programs whose PTX is kept whole. Of the others there is only a digest.
const WHOLE: [&str; 4] = ["softmax", "oscillators", "each_iteration_reduces_a_row", "one_long_sum"];

/// Of a file's programs, each under its last bindings, which are usually the largest.
pub fn check(file: &str, cases: &[Arc<Case>], devices: &Devices) -> Verdict {
    let (mut text, hopper) = (String::new(), Target::nvidia(90));
    let mut settings = insta::Settings::clone_current();
    settings.set_snapshot_path("../plans");
    settings.set_prepend_module_to_snapshot(false);
    settings.set_omit_expression(true);
    let _bound = settings.bind_to_scope();
    for case in cases.iter().filter(|case| case.error.is_none()) {
        let ((plan, on_gpu), (_, on_cpu)) = (planned(case, &devices.sm_90)?, planned(case, &devices.cpu)?);
        _ = write!(text, "== {}\n{plan}", case.name);
        for (id, kernel) in &on_gpu.executable.schedule().kernels {
            let ptx = frit_cuda::ptx::print(kernel, &hopper).map_err(|error| error.to_string())?;
            let digest = u32::from_be_bytes(*Key::of(&ptx).0.first_chunk().expect("a key is longer"));
            _ = writeln!(text, "sm_90 {id} {}, PTX {digest:08x}", outline(kernel));
            if WHOLE.contains(&&*case.program.name) {
                insta::assert_snapshot!(format!("{file}-{}-{id}.ptx", case.program.name), ptx);
            }
        }
        for (id, kernel) in &on_cpu.executable.schedule().kernels {
            _ = writeln!(text, "cpu {id} {}", outline(kernel));
        }
        text.push('\n');
    }
    insta::assert_snapshot!(file, text);
    Ok(())
}

/// Under the default settings, whatever the environment says.
fn planned(case: &Case, pool: &Pool) -> Verdict<(String, Compiled)> {
    let work = || -> Result<_, Box<dyn std::error::Error>> {
        let root = tempfile::tempdir()?;
        let settings = Settings { dump: Some(root.path().into()), strict: true, ..Settings::default() };
        let compiled = compile(case.program.clone(), pool, &settings)?;
        Ok((fs::read_to_string(frit_compile::dumped_programs(root.path())?[0].join("plan.txt"))?, compiled))
    };
    work().map_err(|error| format!("{}: {error}", case.name))
}

fn outline(kernel: &Kernel) -> String {
    let (Kernel { name, blocks, block_threads, .. }, mut statements) = (kernel, 0);
    walk(&kernel.body, &mut |_| statements += 1);
    format!(
        "{name}: {blocks} x {block_threads} threads, {} bytes shared, {statements} statements",
        kernel.shared_bytes()
    )
}
