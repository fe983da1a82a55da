//! Plants each fault that the simulator should find, beside the nearest kernel that has none. That it computes the
//! right values is tested with the real GPU's conformance suite, in `frit-cuda`.

use frit_kernel::{
    Address, Atomic, Binary, Builder, Cell, Kernel, KernelId, Mem, Memory, Reg, Space, Stmt, Target, Team, Ty,
};
use frit_runtime::{Device, DevicePtr};
use frit_sim::SimDevice;
use frit_types::{Direction, Error, Result};

const CELLS: usize = 130;
const GLOBAL: Space = Space::Global { param: 0, writable: true };
const SHARED: Space = Space::Shared { offset: 0 };

/// A kernel in the making, of two blocks of 64 threads, with one memory of integers.
struct Plant<'a> {
    b: Builder<'a>,
    mem: Mem,
    /// The thread's number in the grid.
    id: Reg,
}

impl Plant<'_> {
    /// The cell `op(id, operand)`.
    /// The index goes through a variable, or the verifier would find a stray access before the simulator could.
    fn cell(&mut self, op: Binary, operand: i64) -> Address {
        let index = self.b.binary_imm(op, self.id, operand);
        let hidden = self.b.var(index);
        Address { mem: self.mem, index: self.b.get(hidden), offset: 0 }
    }

    fn read(&mut self, op: Binary, operand: i64) {
        let address = self.cell(op, operand);
        self.b.load(address, 1);
    }

    fn write(&mut self, op: Binary, operand: i64) {
        let address = self.cell(op, operand);
        self.b.push(Stmt::Store(address, vec![self.id].into()));
    }

    fn add(&mut self, op: Binary, operand: i64) {
        let address = self.cell(op, operand);
        self.b.push(Stmt::Atomic(Atomic::Add, address, [self.id].into_iter().collect()));
    }

    fn barrier(&mut self, team: Team) {
        self.b.push(Stmt::Barrier(team));
    }

    fn only(&mut self, direction: Direction, id: i64, then: impl FnOnce(&mut Self)) {
        let condition = self.b.compare_imm(direction, self.id, id);
        self.b.open_branch();
        then(self);
        let then = self.b.close();
        self.b.push(Stmt::If { condition, then, otherwise: vec![] });
    }
}

fn kernel(space: Space, plant: impl FnOnce(&mut Plant)) -> Kernel {
    let target = Target::nvidia(90);
    let mut b = Builder::new(&target);
    let (mem, block, thread) = (b.declare(Memory { space, cell: Cell::I32, cells: CELLS }), b.block(), b.thread());
    let first = b.binary_imm(Binary::Mul, block, 64);
    let id = b.binary(Binary::Add, first, thread);
    let mut this = Plant { b, mem, id };
    plant(&mut this);
    Kernel { name: "planted".into(), params: 1, blocks: 2, block_threads: 64, ..this.b.finish() }
}

fn device() -> SimDevice {
    SimDevice::new(Target::nvidia(90))
}

fn launch(device: &SimDevice, kernel: &Kernel, arg: DevicePtr) -> Result<()> {
    device.load(std::slice::from_ref(kernel), &Default::default())?.launch(KernelId::from_u32(0), &[arg])
}

#[track_caller]
fn assert_fails(result: Result<()>, words: &str) {
    let error = result.expect_err(words).to_string();
    assert!(error.contains(words), "{error}");
}

/// The verdict must depend neither on the order of the threads nor on earlier launches.
#[track_caller]
fn check(space: Space, fault: Option<&str>, plant: impl FnOnce(&mut Plant)) {
    let kernel = kernel(space, plant);
    for seed in 0..4 {
        let device = device().with_seed(seed);
        let buffer = device.allocate(1024).unwrap();
        for _ in 0..2 {
            match fault {
                Some(words) => assert_fails(launch(&device, &kernel, buffer), words),
                None => launch(&device, &kernel, buffer).unwrap(),
            }
        }
    }
}

use Binary::{Add, And, Mul, Xor};
use Direction::{Eq, Ge, Lt};

#[test]
fn loads_may_run_to_the_next_sixteen_bytes_and_stores_may_not() {
    for space in [GLOBAL, SHARED, Space::Local] {
        check(space, None, |p| p.read(Add, 4));
        check(space, Some("read by thread 63 of block 1 of cell 132 of m0 (i32[130] "), |p| p.read(Add, 5));
        check(space, None, |p| p.write(Add, 2));
        check(space, Some("is out of bounds"), |p| p.write(Add, 3));
        check(space, Some("kernel planted (k0) is faulty: the write by thread 0 of block 0 of cell -1"), |p| {
            p.write(Add, -1)
        });
        check(space, None, |p| p.only(Ge, 1, |p| p.write(Add, -1)));
    }
}

#[test]
fn vectors_must_be_aligned() {
    for (mask, fault) in [(!3, None), (!1, Some("is misaligned"))] {
        check(GLOBAL, fault, |p| {
            let address = p.cell(And, mask);
            p.b.load(address, 4);
        });
    }
}

#[test]
fn read_only_memory_is_not_written_directly_or_through_another_view() {
    let read_only = Space::Global { param: 0, writable: false };
    check(read_only, Some("m0 is read-only"), |p| p.write(Add, 0));
    check(read_only, Some("writable argument 0), which overlaps m0"), |p| {
        p.read(Add, 0);
        p.mem = p.b.declare(Memory { space: GLOBAL, ..p.b.memory(p.mem) });
        p.write(Add, 0);
    });
}

#[test]
fn buffers_must_be_alive_aligned_and_large_enough() {
    let (device, kernel) = (device(), kernel(GLOBAL, |p| p.read(And, 1)));
    let [small, freed, fine] = [512, 1024, 1024].map(|bytes| device.allocate(bytes).unwrap());
    device.free(freed, 1024);
    assert_fails(launch(&device, &kernel, small), "the buffer has only 512");
    assert_fails(launch(&device, &kernel, freed), "has been freed");
    assert_fails(launch(&device, &kernel, DevicePtr(fine.0 + 4)), "is misaligned");
    assert_fails(launch(&device, &kernel, DevicePtr(0)), "was never allocated");
    assert_fails(device.upload(freed, &[0]), "has been freed");
    assert_fails(device.download(small, &mut [0; 513]), "the buffer has only 512");
    assert_fails(device.copy(fine, DevicePtr(fine.0 + 8), 16), "overlaps");
    launch(&device, &kernel, DevicePtr(fine.0 + 256)).unwrap();
}

#[test]
fn a_barrier_orders_exactly_the_threads_of_its_team() {
    let teams = [Team::Lanes(1), Team::Lanes(2), Team::Lanes(8), Team::Lanes(32), Team::Block, Team::Grid];
    let accesses: [fn(&mut Plant, i64); 3] = [|p, k| p.read(Xor, k), |p, k| p.write(Xor, k), |p, k| p.add(Xor, k)];
    for (team, size) in teams.into_iter().zip([1, 2, 8, 32, 64, 128]) {
        for distance in [0, 1, 4, 8, 16, 32, 64] {
            for (first, second) in (0..3).flat_map(|first| (0..3).map(move |second| (first, second))) {
                for (space, reach) in [(GLOBAL, 128), (SHARED, 64), (Space::Local, 1)] {
                    let races = (first != second || first == 1) && (size..reach).contains(&distance);
                    if space == Space::Local && first.max(second) == 2 {
                        continue;
                    }
                    check(space, races.then_some("races with"), |p| {
                        accesses[first](p, 0);
                        p.barrier(team);
                        accesses[second](p, distance);
                    });
                }
            }
        }
    }
}

#[test]
fn a_race_names_both_threads() {
    let fault =
        "the write by thread 1 of block 0 of cell 0 of m0 (i32[130] shared at 0) races with the write by thread 0";
    check(SHARED, Some(fault), |p| p.only(Lt, 2, |p| p.write(Mul, 0)));
}

#[test]
fn a_write_must_follow_every_reader() {
    let race = Some("races with");
    for (readers, team, fault) in
        [(8, Team::Lanes(4), race), (8, Team::Lanes(8), None), (64, Team::Lanes(32), race), (64, Team::Block, None)]
    {
        check(SHARED, fault, |p| {
            p.only(Lt, readers, |p| p.read(Mul, 0));
            p.barrier(team);
            p.only(Eq, 0, |p| {
                p.read(Mul, 0);
                p.write(Mul, 0);
            });
        });
    }
}

#[test]
fn another_teams_barrier_orders_nothing() {
    for (waiting, fault) in [(Lt, None), (Ge, Some("races with the write"))] {
        check(GLOBAL, fault, |p| {
            p.write(Add, 0);
            p.only(waiting, 4, |p| p.barrier(Team::Lanes(4)));
            p.only(Lt, 4, |p| p.read(Xor, 1));
        });
    }
}

#[test]
fn views_of_different_cells_race_only_where_their_bytes_meet() {
    for space in [GLOBAL, SHARED] {
        for (byte, fault) in [(3, None), (4, Some("races with"))] {
            check(space, fault, |p| {
                p.write(Add, 0);
                let mem = p.b.declare(Memory { space, cell: Cell::U8, cells: 4 * CELLS });
                let address = Address { mem, offset: byte, ..p.cell(Mul, 4) };
                p.b.load(address, 1);
            });
        }
    }
}

#[test]
fn a_whole_team_must_reach_a_barrier_or_shuffle() {
    let barrier = |team, present, fault| check(GLOBAL, fault, |p| p.only(Lt, present, |p| p.barrier(team)));
    barrier(Team::Lanes(8), 40, None);
    barrier(Team::Lanes(8), 44, Some("thread 40 of block 0 reaches a lanes(8) barrier without thread 44 of block 0"));
    barrier(Team::Block, 64, None);
    barrier(Team::Block, 63, Some("reaches a block barrier without thread 63 of block 0"));
    barrier(Team::Block, 32, Some("block barrier without thread 32 of block 0, which has finished"));
    barrier(Team::Grid, 128, None);
    barrier(Team::Grid, 64, Some("of block 1, which has finished"));
    check(GLOBAL, Some("which waits at another"), |p| {
        [Lt, Ge].into_iter().for_each(|side| p.only(side, 32, |p| p.barrier(Team::Block)));
    });
    for (present, lane, fault) in
        [(8, 3, None), (9, 0, Some("a shuffle of 4 lanes without")), (8, 4, Some("lane 4 of 4"))]
    {
        check(GLOBAL, fault, |p| {
            let lane = p.b.int(Ty::I32, lane);
            p.only(Lt, present, |p| _ = p.b.shuffle(p.id, lane, 4));
        });
    }
}

#[test]
fn a_cooperative_grid_must_be_resident() {
    let device = SimDevice::new(Target { processors: 2, processor_threads: 128, ..Target::nvidia(90) });
    let (kernel, arg) = (kernel(GLOBAL, |p| p.barrier(Team::Grid)), DevicePtr(0));
    launch(&device, &Kernel { blocks: 4, ..kernel.clone() }, arg).unwrap();
    assert_fails(
        launch(&device, &Kernel { blocks: 5, ..kernel }, arg),
        "5 blocks cooperate, and only 4 can be resident",
    );
}

#[test]
fn memory_is_finite_and_starts_as_garbage() {
    let device = device().with_memory(1024);
    let (buffer, mut bytes) = (device.allocate(768).unwrap(), [0; 8]);
    device.download(buffer, &mut bytes).unwrap();
    assert!(f64::from_le_bytes(bytes).is_nan());
    assert_eq!(device.memory(), Some((256, 1024)));
    assert!(matches!(device.allocate(512), Err(Error::OutOfMemory(_))));
    device.free(buffer, 768);
    device.allocate(1024).unwrap();
}

/// The second warp copies a box, which both read before it is copied again.
const TWO_BOXES: &str = "kernel planted: 1 arguments, 1 blocks of 64 threads {
  m0: u16[128] read-only argument 0
  m1: u16[128] shared at 0
  m2: i64[2] shared at 256
  r0: i32 = thread
  r1: i32 = 0
  r2: i32 = 1
  r3: i32 = 32
  r4: pred = ge r0, r3
  if r4 {
    mbarrier m2[r1] init for 1
    mbarrier m2[r2] init for 2
  }
  barrier block
  if r4 {
    mbarrier m2[r1] arrive with 256
    box m1[r1] <- 8 lines of 16 along 0 of m0[8, 16] at r1, r1 on m2[r1]
  }
  mbarrier m2[r1] wait past r1
  r5 = m1[r0]
  mbarrier m2[r2] arrive with 0
  if r4 {
    mbarrier m2[r2] wait past r1
    mbarrier m2[r1] arrive with 256
    box m1[r1] <- 8 lines of 16 along 0 of m0[8, 16] at r2, r1 on m2[r1]
  }
  mbarrier m2[r1] wait past r2
  barrier block
  if r4 {
    mbarrier m2[r1] invalidate
    mbarrier m2[r2] invalidate
  }
}";

#[test]
fn mistakes_with_mbarriers() {
    let run = |old: &str, new: &str| {
        let (device, kernel) = (device(), TWO_BOXES.replacen(old, new, 1).parse().unwrap());
        launch(&device, &kernel, device.allocate(256).unwrap()).map_err(|error| error.to_string())
    };
    run("", "").unwrap();
    for (old, new, words) in [
        ("mbarrier m2[r1] wait past r1", "", "races with"),
        ("mbarrier m2[r2] wait past r1", "", "races with"),
        ("r5 = m1[r0]\n  mbarrier m2[r2] arrive with 0", "mbarrier m2[r2] arrive with 0\n  r5 = m1[r0]", "races with"),
        ("arrive with 256", "arrive with 512", "never ends"),
        ("mbarrier m2[r1] wait past r2", "", "before its copies have arrived"),
        ("mbarrier m2[r2] invalidate", "", "without having invalidated"),
    ] {
        let error = run(old, new).expect_err(old);
        assert!(error.contains(words), "{old}: {error}");
    }
}
