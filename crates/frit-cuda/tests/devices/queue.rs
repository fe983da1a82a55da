//! Memory, transfers, fences and modules.

use std::thread;
use std::time::{Duration, Instant};

use frit_cuda::CudaDevice;
use frit_kernel::{Binary, Cell, Kernel, KernelId, Memory, Space, Stmt, Team, Ty};
use frit_runtime::DevicePtr;
use frit_types::{Direction, Error};

use crate::harness::{DEVICES, Shorthand, has_gpu, kernel, noise, open_devices, real_ptxas};

/// Adds a constant to each of 64 integers.
pub fn add(amount: i64) -> Kernel {
    kernel(2, 32, |b| {
        let (data, id) = (b.output(0, Cell::I32, 64), b.id(32));
        let value = b.read(data, id, 0);
        let value = b.binary_imm(Binary::Add, value, amount);
        b.write(data, id, 0, value);
    })
}

#[test]
fn transfers_of_any_size_keep_their_order() {
    const SIZE: usize = 12 << 20;
    let data: Vec<u8> = (0..SIZE / 8).flat_map(|i| noise(i).to_le_bytes()).collect();
    for device in DEVICES.iter() {
        let [first, second] = [(); 2].map(|()| device.allocate(SIZE).unwrap());
        for (start, size) in [0, 1, 1000, 1 << 20, (1 << 20) + 1, SIZE - 77].into_iter().enumerate() {
            let mut back = vec![0; size];
            device.upload(first, &data[start..][..size]).unwrap();
            device.copy(second, first, size).unwrap();
            device.upload(first, &back).unwrap();
            device.download(second, &mut back).unwrap();
            assert!(back == data[start..][..size], "{size} bytes on {}", device.kind());
        }
        for (piece, to) in data.chunks(5003).zip((first.0..).step_by(5003)) {
            device.upload(DevicePtr(to), piece).unwrap();
        }
        let mut back = vec![0; SIZE];
        device.download(first, &mut back).unwrap();
        assert!(back == data, "many small uploads on {}", device.kind());
        [first, second].into_iter().for_each(|ptr| device.free(ptr, SIZE));
    }
}

#[test]
fn a_failed_allocation_leaves_the_device_working() {
    for device in DEVICES.iter() {
        let (free, total) = device.memory().unwrap();
        assert!(free <= total);
        assert!(matches!(device.allocate(2 * total), Err(Error::OutOfMemory(_))));
        device.free(device.allocate(256).unwrap(), 256);
    }
}

#[test]
fn threads_share_one_queue_and_modules_may_go_before_their_launches_end() {
    let kernels: Vec<Kernel> = (1..=40).map(add).collect();
    for device in DEVICES.iter() {
        let data = device.allocate(256).unwrap();
        device.upload(data, &[0; 256]).unwrap();
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    let module = device.load(&kernels, &Default::default()).unwrap();
                    (0..40).for_each(|i| module.launch(KernelId::from_u32(i), &[data]).unwrap());
                });
            }
        });
        if let Some(fence) = device.fence().unwrap() {
            fence.wait().unwrap();
            assert!(fence.is_reached());
        }
        let mut back = [0; 256];
        device.download(data, &mut back).unwrap();
        assert_eq!(back.as_chunks().0, [(3 * (1..=40).sum::<u32>()).to_le_bytes(); 64]);
        device.load(&[], &Default::default()).unwrap();
    }
}

/// The same commands come round with the same addresses, with a short cycle of them, and with ever new ones.
#[test]
fn repeated_batches_follow_their_addresses() {
    const BUFFERS: usize = 40;
    let mut cooperative = add(7);
    cooperative.body.push(Stmt::Barrier(Team::Grid));
    let kernels = [add(1), add(100), cooperative];
    for device in DEVICES.iter() {
        let (module, base) =
            (device.load(&kernels, &Default::default()).unwrap(), device.allocate(256 * BUFFERS).unwrap());
        let (at, mut expected) = (|i: usize| DevicePtr(base.0 + 256 * i as u64), [0u32; BUFFERS]);
        device.upload(base, &[0; 256 * BUFFERS]).unwrap();
        for (period, iteration) in
            [1, 3, 1000].into_iter().flat_map(|period| (0..300).map(move |iteration| (period, iteration)))
        {
            let from = noise(iteration % period) as usize % BUFFERS;
            let to = (from + 1) % BUFFERS;
            module.launch(KernelId::from_u32(0), &[at(from)]).unwrap();
            module.launch(KernelId::from_u32(2), &[at(from)]).unwrap();
            device.copy(at(to), at(from), 256).unwrap();
            module.launch(KernelId::from_u32(1), &[at(to)]).unwrap();
            device.end_iteration().unwrap();
            expected[from] += 8;
            expected[to] = expected[from] + 100;
        }
        drop(module);
        let mut back = [0; 256 * BUFFERS];
        device.download(base, &mut back).unwrap();
        assert!(back.as_chunks().0.iter().enumerate().all(|(i, &cell)| u32::from_le_bytes(cell) == expected[i / 64]));
        device.free(base, 256 * BUFFERS);
    }
}

/// A rest ends the graphs, and takes the stacks that this kernel made the driver enlarge.
#[test]
fn a_kernel_with_a_large_stack_runs_again_after_a_rest() {
    let through_a_stack = kernel(2, 32, |b| {
        let (data, id) = (b.output(0, Cell::I32, 64), b.id(32));
        let stack = b.declare(Memory { space: Space::Local, cell: Cell::I32, cells: 1024 });
        let value = b.read(data, id, 0);
        let (next, twice) = (b.binary_imm(Binary::Add, value, 1), b.binary_imm(Binary::Mul, value, 2));
        b.write(stack, value, 0, next);
        b.write(stack, twice, 500, value);
        let next = b.read(stack, value, 0);
        b.write(data, id, 0, next);
    });
    for device in open_devices() {
        let module = device.load(std::slice::from_ref(&through_a_stack), &Default::default()).unwrap();
        let (data, mut back) = (device.allocate(256).unwrap(), [0; 256]);
        device.upload(data, &back).unwrap();
        for batch in 1..=9u32 {
            (0..5).for_each(|_| module.launch(KernelId::from_u32(0), &[data]).unwrap());
            device.download(data, &mut back).unwrap();
            assert_eq!(back.as_chunks().0, [(5 * batch).to_le_bytes(); 64]);
            if batch % 3 == 0 {
                assert!(device.is_idle());
                device.rest();
            }
        }
    }
}

/// Only one block polls, so the others are left at a barrier that it never reaches.
#[test]
fn an_interrupt_ends_a_grid_and_leaves_its_barrier_working() {
    let endless = kernel(8, 64, |b| {
        let (block, zero) = (b.block(), b.int(Ty::I32, 0));
        let (is_first, stuck) = (b.compare_imm(Direction::Eq, block, 0), b.var(zero));
        let forever = |b: &mut frit_kernel::Builder| {
            let value = b.get(stuck);
            b.compare_imm(Direction::Eq, value, 0)
        };
        b.when(is_first, |b| b.repeat(forever, |b| b.push(Stmt::Poll)));
        b.push(Stmt::Barrier(Team::Grid));
    });
    let mut after = add(5);
    after.body.splice(..0, [Stmt::Poll, Stmt::Barrier(Team::Grid)]);
    for device in open_devices() {
        let (module, data) = (
            device.load(&[endless.clone(), after.clone()], &Default::default()).unwrap(),
            device.allocate(256).unwrap(),
        );
        device.upload(data, &[0; 256]).unwrap();
        let start = Instant::now();
        thread::scope(|scope| {
            let run = scope
                .spawn(|| module.launch(KernelId::from_u32(0), &[]).and_then(|()| device.download(data, &mut [0])));
            while !run.is_finished() {
                thread::sleep(Duration::from_millis(50));
                device.interrupt().unwrap();
            }
            assert!(matches!(run.join().unwrap(), Ok(()) | Err(Error::Interrupted)));
        });
        assert!(start.elapsed() < Duration::from_secs(2));
        module.launch(KernelId::from_u32(1), &[data]).unwrap();
        let mut back = [0; 256];
        device.download(data, &mut back).unwrap();
        assert_eq!(back.as_chunks().0, [5u32.to_le_bytes(); 64]);
    }
}

#[test]
fn opening_gives_a_real_target_or_a_reason() {
    match CudaDevice::open(&real_ptxas()) {
        Ok(device) => assert!(frit_runtime::Device::target(&device).shared_bytes >= 64 << 10),
        Err(error) => assert!(!has_gpu() && error.to_string().contains("NVIDIA"), "{error}"),
    }
}
