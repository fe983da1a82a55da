//! The microbenchmarks. Each takes an input buffer and an output buffer, and most repeat one *step*.

use frit_kernel::{
    Address, Atomic, Binary, Builder, Cell, Kernel, Mem, Memory, MmaType, Operand, Reg, Space, Stmt, Target, Team,
    Tile, Ty,
};
use frit_types::Direction;

/// The steps in each iteration, which make the loop's own instructions negligible.
pub const UNROLLED: usize = 16;
/// The columns of a step of [`matmuls`], and the multiplications of one warp in it.
const COLUMNS: usize = 128;
pub const WARP_MULTIPLICATIONS: f64 = (16 * COLUMNS * 16) as f64;
/// Wide accesses that are so far apart all start in the same bank of shared memory.
pub const ONE_BANK: usize = 8;
const SHARED_BYTES: usize = 8 << 10;

#[derive(Clone, Copy)]
pub struct Grid<'a> {
    pub target: &'a Target,
    pub blocks: u32,
    pub threads: u32,
}

impl Grid<'_> {
    /// Of a thread's widest access.
    pub fn access_bytes(self) -> usize {
        self.target.vector_bytes.max(4)
    }

    fn all_threads(self) -> usize {
        (self.blocks * self.threads) as usize
    }

    fn thread(self, b: &mut Builder) -> Reg {
        let (block, thread) = (b.block(), b.thread());
        let first = b.binary_imm(Binary::Mul, block, self.threads.into());
        b.binary(Binary::Add, first, thread)
    }

    /// A thread's number among all that the grid's threads take in turn, in some step.
    fn turn(self, b: &mut Builder, step: Reg) -> Reg {
        let (first, thread) = (b.binary_imm(Binary::Mul, step, self.all_threads() as i64), self.thread(b));
        b.binary(Binary::Add, first, thread)
    }

    /// The address of a widest access, whose `number` wraps round a memory of a power of two of cells.
    fn wrapped(self, b: &mut Builder, mem: Mem, number: Reg) -> Address {
        let index = b.binary_imm(Binary::Mul, number, self.access_bytes() as i64 / 4);
        Address { mem, index: b.binary_imm(Binary::And, index, b.memory(mem).cells as i64 - 1), offset: 0 }
    }

    fn kernel(self, b: Builder) -> Kernel {
        let work = if self.blocks > 1 { u64::MAX } else { 0 };
        Kernel { name: "probe".into(), params: 2, blocks: self.blocks, block_threads: self.threads, work, ..b.finish() }
    }

    /// Threads a state through the steps, and writes its sum, so that the assembler can leave out nothing.
    fn repeat(
        self,
        mut b: Builder,
        steps: usize,
        initial: &[Reg],
        step: impl Fn(&mut Builder, Reg, Vec<Reg>) -> Vec<Reg>,
    ) -> Kernel {
        let (vars, zero): (Vec<_>, _) = (initial.iter().map(|&reg| b.var(reg)).collect(), b.int(Ty::I32, 0));
        let done = b.var(zero);
        let head = |b: &mut Builder| {
            let done = b.get(done);
            b.compare_imm(Direction::Lt, done, steps as i64)
        };
        b.repeat(head, |b| {
            let (first, mut state) = (b.get(done), vars.iter().map(|&var| b.get(var)).collect());
            for copy in 0..UNROLLED as i64 {
                let number = b.binary_imm(Binary::Add, first, copy);
                state = step(b, number, state);
            }
            vars.iter().zip(state).for_each(|(&var, reg)| b.set(var, reg));
            let next = b.binary_imm(Binary::Add, first, UNROLLED as i64);
            b.set(done, next);
        });
        let state: Vec<Reg> = vars.iter().map(|&var| b.get(var)).collect();
        if let Some(sum) = state.into_iter().reduce(|sum, reg| b.binary(Binary::Add, sum, reg)) {
            let cell = if b.ty(sum) == Ty::F32 { Cell::F32 } else { Cell::I32 };
            let (mem, index) = (output(&mut b, cell, 4 * self.all_threads()), self.thread(&mut b));
            b.push(Stmt::Store(Address { mem, index, offset: 0 }, [sum].into_iter().collect()));
        }
        self.kernel(b)
    }

    /// Adds to a sum what each step loads from the address that `place` gives for it.
    fn sum_loads(self, mut b: Builder, steps: usize, place: impl Fn(&mut Builder, Reg) -> Address) -> Kernel {
        let zeros = vec![b.int(Ty::I32, 0); self.access_bytes() / 4];
        self.repeat(b, steps, &zeros, |b, step, sums| {
            let address = place(b, step);
            let loaded = b.load(address, sums.len());
            sums.into_iter().zip(loaded).map(|(sum, reg)| b.binary(Binary::Add, sum, reg)).collect()
        })
    }
}

fn input(b: &mut Builder, cell: Cell, bytes: usize) -> Mem {
    b.declare(Memory { space: Space::Global { param: 0, writable: false }, cell, cells: bytes / 4 })
}

fn output(b: &mut Builder, cell: Cell, bytes: usize) -> Mem {
    b.declare(Memory { space: Space::Global { param: 1, writable: true }, cell, cells: bytes / 4 })
}

/// Values that differ between threads, and that the compiler cannot know.
fn unknowns(b: &mut Builder, cell: Cell, count: usize) -> Vec<Reg> {
    let (mem, index) = (input(b, cell, 4 * (b.target.max_block_threads as usize + count)), b.thread());
    (0..count as i64).map(|offset| b.load(Address { mem, index, offset }, 1)[0]).collect()
}

pub fn empty(grid: Grid) -> Kernel {
    grid.kernel(Builder::new(grid.target))
}

/// A step takes each chain `length` further.
pub fn multiply_adds(grid: Grid, chains: usize, length: usize, steps: usize) -> Kernel {
    let mut b = Builder::new(grid.target);
    let (initial, half) = (unknowns(&mut b, Cell::F32, chains), b.float(Ty::F32, 0.5));
    grid.repeat(b, steps, &initial, |b, _, state| {
        (0..length).fold(state, |state, _| state.into_iter().map(|x| b.fma(x, half, half)).collect())
    })
}

pub fn shuffles(grid: Grid, steps: usize) -> Kernel {
    let mut b = Builder::new(grid.target);
    let (initial, thread) = (unknowns(&mut b, Cell::I32, 1), b.thread());
    let neighbour = b.binary_imm(Binary::Xor, thread, 1);
    grid.repeat(b, steps, &initial, |b, _, state| vec![b.shuffle(state[0], neighbour, grid.target.warp)])
}

pub fn barriers(grid: Grid, team: Team, steps: usize) -> Kernel {
    grid.repeat(Builder::new(grid.target), steps, &[], |b, _, state| {
        b.push(Stmt::Barrier(team));
        state
    })
}

/// Each load gives the place of the next.
pub fn chase(grid: Grid, bytes: usize, steps: usize) -> Kernel {
    let mut b = Builder::new(grid.target);
    let (mem, start) = (input(&mut b, Cell::I32, bytes), b.int(Ty::I32, 0));
    grid.repeat(b, steps, &[start], |b, _, state| b.load(Address { mem, index: state[0], offset: 0 }, 1).to_vec())
}

/// With as many blocks as it takes for each thread to make one access.
pub fn copy(grid: Grid, bytes: usize) -> Kernel {
    let grid = Grid { blocks: (bytes / grid.access_bytes()) as u32 / grid.threads, ..grid };
    let mut b = Builder::new(grid.target);
    let (from, to, thread) = (input(&mut b, Cell::I32, bytes), output(&mut b, Cell::I32, bytes), grid.thread(&mut b));
    let index = b.binary_imm(Binary::Mul, thread, grid.access_bytes() as i64 / 4);
    let regs = b.load(Address { mem: from, index, offset: 0 }, grid.access_bytes() / 4);
    b.push(Stmt::Store(Address { mem: to, index, offset: 0 }, regs));
    grid.kernel(b)
}

pub fn reads(grid: Grid, bytes: usize, steps: usize) -> Kernel {
    let mut b = Builder::new(grid.target);
    let mem = input(&mut b, Cell::I32, bytes);
    grid.sum_loads(b, steps, |b, step| {
        let number = grid.turn(b, step);
        grid.wrapped(b, mem, number)
    })
}

/// Neighbouring lanes are `stride` accesses apart. What they read is never written, and plays no part.
pub fn shared_reads(grid: Grid, stride: usize, steps: usize) -> Kernel {
    let mut b = Builder::new(grid.target);
    let mem = b.declare(Memory { space: Space::Shared { offset: 0 }, cell: Cell::I32, cells: SHARED_BYTES / 4 });
    grid.sum_loads(b, steps, |b, step| {
        let thread = b.thread();
        let first = b.binary_imm(Binary::Mul, thread, stride as i64);
        let number = b.binary(Binary::Add, first, step);
        grid.wrapped(b, mem, number)
    })
}

/// Of floats, since the assembler would add up a warp's integers first.
pub fn atomics(grid: Grid, bytes: usize, steps: usize) -> Kernel {
    let mut b = Builder::new(grid.target);
    let (mem, value) = (output(&mut b, Cell::F32, bytes), unknowns(&mut b, Cell::F32, 1)[0]);
    grid.repeat(b, steps, &[], |b, step, state| {
        let number = grid.turn(b, step);
        let index = b.binary_imm(Binary::And, number, bytes as i64 / 4 - 1);
        b.push(Stmt::Atomic(Atomic::Add, Address { mem, index, offset: 0 }, [value].into_iter().collect()));
        state
    })
}

/// Of 16-bit operands, which play no part either.
pub fn matmuls(grid: Grid, by_warpgroups: bool, steps: usize) -> Kernel {
    const WIDTH: usize = 64;
    let mut b = Builder::new(grid.target);
    let (words, initial) = (unknowns(&mut b, Cell::I32, 6), unknowns(&mut b, Cell::F32, COLUMNS / 2));
    let mem = b.declare(Memory { space: Space::Shared { offset: 0 }, cell: Cell::U16, cells: COLUMNS * WIDTH });
    let address = Address { mem, index: b.int(Ty::I32, 0), offset: 0 };
    let tile = Operand::Tile(Tile { address, width: WIDTH, panel: COLUMNS * WIDTH, transposed: false });
    let fragments = [&words[..4], &words[4..]].map(|regs| Operand::Fragment(regs.into()));
    grid.repeat(b, steps, &initial, |b, _, sums| match by_warpgroups {
        true => b.mma(MmaType::F16, &sums, vec![[fragments[0].clone(), tile.clone()]]),
        false => sums.chunks(4).flat_map(|sums| b.mma(MmaType::F16, sums, vec![fragments.clone()])).collect(),
    })
}
