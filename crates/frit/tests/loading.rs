//! One build on several devices.

use frit_compile::{DeviceChoice, Settings, compile};
use frit_runtime::no_callbacks;

#[test]
fn a_build_runs_on_every_device_of_its_kind_and_on_no_other() {
    let settings = Settings { device: DeviceChoice::Sim, simulated_devices: 2, ..Settings::default() };
    let pools: Vec<_> = frit_devices::find(&settings, &[]).unwrap().iter().map(|found| found.open().unwrap()).collect();
    let program = frit_ir::parse("program shifted(%x: i32[2]) { yield add(%x, [10, 20]) }").unwrap();
    let build = compile(program, &pools[0], &settings).unwrap().build;
    let bytes = |numbers: [i32; 2]| numbers.map(i32::to_ne_bytes).concat();
    for pool in &pools {
        let args = vec![pool.upload(&bytes([1, 2])).unwrap()];
        let results = build.load(pool).unwrap().executable.run(args, &mut no_callbacks).unwrap();
        assert_eq!(results[0].to_vec().unwrap(), bytes([11, 22]));
    }
    let refusal = build.load(frit_devices::host_memory().unwrap()).err().unwrap();
    assert!(refusal.to_string().contains("shifted was compiled for another kind of device"));
}
