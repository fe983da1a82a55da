//! The kernel IR: structured scalar code that every thread of a grid runs.
//!
//! A grid is made of *blocks*, a block of *warps*, and a warp of [`Target::warp`](crate::Target::warp) *lanes*. On a
//! CPU a block is one warp, and its lanes are those of vector registers.
//!
//! A [`Reg`] is defined once, and is visible to the end of the statement list that defines it (for a loop's head, also
//! in its body). A [`Var`] is mutable, and carries values round loops and out of branches.

use cranelift_entity::{PrimaryMap, entity_impl};
use frit_types::{Direction, named_enum};
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::{Mbarrier, Mma, MmaType, Operand, TileCopy};

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reg(u32);
entity_impl!(Reg, "r");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Var(u32);
entity_impl!(Var, "v");

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Mem(u32);
entity_impl!(Mem, "m");

pub type Regs = SmallVec<[Reg; 4]>;

named_enum! {
    /// The type of a register. Integers have no sign; their operations do.
    #[derive(Serialize, Deserialize)]
    pub enum Ty { Pred = "pred", I32 = "i32", I64 = "i64", F32 = "f32", F64 = "f64" }
}

impl Ty {
    #[inline]
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64)
    }

    #[inline]
    pub fn bits(self) -> u32 {
        match self {
            Self::Pred => 1,
            Self::I32 | Self::F32 => 32,
            Self::I64 | Self::F64 => 64,
        }
    }
}

named_enum! {
    /// The type of an element in memory. A narrow one is zero-extended to `I32` by a load, and truncated by a store.
    #[derive(Serialize, Deserialize)]
    pub enum Cell { U8 = "u8", U16 = "u16", I32 = "i32", I64 = "i64", F32 = "f32", F64 = "f64" }
}

impl Cell {
    #[inline]
    pub fn ty(self) -> Ty {
        match self {
            Self::U8 | Self::U16 | Self::I32 => Ty::I32,
            Self::I64 => Ty::I64,
            Self::F32 => Ty::F32,
            Self::F64 => Ty::F64,
        }
    }

    #[inline]
    pub fn bytes(self) -> usize {
        match self {
            Self::U8 => 1,
            Self::U16 => 2,
            _ => self.ty().bits() as usize / 8,
        }
    }
}

named_enum! {
    /// The result has the operand's type.
    #[derive(Serialize, Deserialize)]
    pub enum Unary {
        /// Integers and floats.
        Neg = "neg",
        /// Predicates and integers.
        Not = "not",
        Popcount = "popcount",
        Clz = "clz",
        /// Floats, like all that follow.
        Abs = "abs",
        Sqrt = "sqrt", Floor = "floor", Ceil = "ceil", Trunc = "trunc", RoundEven = "round_even",
        /// The special function unit's 2^x of an `F32`, good to 2 ulp. Like the next two it flushes subnormal operands
        /// and results, and exists only where [`Target::special_functions`](crate::Target::special_functions).
        Exp2Approx = "exp2_approx",
        RcpApprox = "rcp_approx",
        RsqrtApprox = "rsqrt_approx",
        /// An `F32` clamped to 0 and 1, where there are special functions. NaN gives 0.
        Saturate = "saturate",
        /// The nearest [`MmaType::TF32`] to an `F32`, where there are tensor cores. A tie may go either way.
        RoundTf32 = "round_tf32",
    }
}

named_enum! {
    /// Operands and result have one type, except that a shift's count is an `I32` below the width. Floats round to
    /// nearest even and keep subnormals. Integer division must not overflow or divide by zero.
    #[derive(Serialize, Deserialize)]
    pub enum Binary {
        Add = "add", Sub = "sub", Mul = "mul",
        /// Floats, or signed integers; so too `Min` and `Max`. `Rem` is for signed integers only.
        Div = "div",
        Rem = "rem",
        /// For floats: NaN if either operand is, and -0 is less than +0.
        Min = "min",
        Max = "max",
        UDiv = "udiv", URem = "urem", UMin = "umin", UMax = "umax",
        /// The high half of the unsigned product.
        UMulHi = "umulhi",
        /// Predicates and integers.
        And = "and",
        Or = "or", Xor = "xor", Shl = "shl", UShr = "ushr", SShr = "sshr",
    }
}

named_enum! {
    /// A change from the operand's type to the result's.
    #[derive(Serialize, Deserialize)]
    pub enum Cast {
        /// Between integers and floats of any widths, the integers being signed. Integers are truncated or extended,
        /// and floats are rounded to nearest even. Float to integer truncates and saturates, and NaN gives 0.
        Signed = "signed",
        /// The same, with unsigned integers; one side at least is an integer.
        Unsigned = "unsigned",
        /// Between an integer and a float of the same width.
        Bits = "bits",
        /// From an `F32` to the bits of the nearest `f16`, zero-extended to `I32`. A NaN stays a NaN, of the same sign.
        ToF16 = "to_f16",
        /// From the low 16 bits of an `I32` to an `F32`.
        FromF16 = "from_f16",
        /// Like `ToF16`.
        ToBF16 = "to_bf16",
    }
}

/// A pure computation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Expr {
    /// Bits, zero-extended.
    Const(u64),
    /// This thread's number in its block, as an `I32`.
    Thread,
    /// This block's number in the grid, as an `I32`.
    Block,
    Unary(Unary, Reg),
    Binary(Binary, Reg, Reg),
    /// Of floats, or of signed integers.
    Compare(Direction, Reg, Reg),
    CompareUnsigned(Direction, Reg, Reg),
    Fma(Reg, Reg, Reg),
    Select(Reg, Reg, Reg),
    Cast(Cast, Reg),
    /// Two `F32`, each rounded to an operand of 16 bits, as the low and the high half of an `I32`. A NaN may lose its
    /// sign.
    Pair(MmaType, Reg, Reg),
    /// The variable's present value.
    Get(Var),
}

impl Expr {
    /// The same computation of other operands.
    pub fn map(self, mut f: impl FnMut(Reg) -> Reg) -> Self {
        match self {
            Self::Const(_) | Self::Thread | Self::Block | Self::Get(_) => self,
            Self::Unary(op, a) => Self::Unary(op, f(a)),
            Self::Cast(cast, a) => Self::Cast(cast, f(a)),
            Self::Binary(op, a, b) => Self::Binary(op, f(a), f(b)),
            Self::Compare(direction, a, b) => Self::Compare(direction, f(a), f(b)),
            Self::CompareUnsigned(direction, a, b) => Self::CompareUnsigned(direction, f(a), f(b)),
            Self::Pair(mma_type, a, b) => Self::Pair(mma_type, f(a), f(b)),
            Self::Fma(a, b, c) => Self::Fma(f(a), f(b), f(c)),
            Self::Select(a, b, c) => Self::Select(f(a), f(b), f(c)),
        }
    }

    pub fn operands(&self) -> Regs {
        match *self {
            Self::Const(_) | Self::Thread | Self::Block | Self::Get(_) => smallvec![],
            Self::Unary(_, a) | Self::Cast(_, a) => smallvec![a],
            Self::Binary(_, a, b) | Self::Compare(_, a, b) | Self::CompareUnsigned(_, a, b) | Self::Pair(_, a, b) => {
                smallvec![a, b]
            }
            Self::Fma(a, b, c) | Self::Select(a, b, c) => smallvec![a, b, c],
        }
    }
}

/// The cell `index + offset` of a memory. The index is a signed `I32` or `I64`; only the sum must be in bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub mem: Mem,
    pub index: Reg,
    pub offset: i64,
}

named_enum! {
    /// `Add` is for 32- and 64-bit integers and floats; the rest are for those integers only.
    #[derive(Serialize, Deserialize)]
    pub enum Atomic {
        Add = "add", Min = "min", Max = "max", UMin = "umin", UMax = "umax", And = "and", Or = "or", Xor = "xor",
    }
}

impl Atomic {
    /// The operation that it applies to the cell and the value.
    pub fn combiner(self) -> Binary {
        match self {
            Self::Add => Binary::Add,
            Self::Min => Binary::Min,
            Self::Max => Binary::Max,
            Self::UMin => Binary::UMin,
            Self::UMax => Binary::UMax,
            Self::And => Binary::And,
            Self::Or => Binary::Or,
            Self::Xor => Binary::Xor,
        }
    }
}

/// What a [`Stmt::Exchange`] does to its cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Exchange {
    Combine(Atomic),
    /// Writes the value if the cell, an integer, holds this.
    IfEqual(Reg),
}

/// Consecutive cells on their way from global memory to shared memory: 4, 8 or 16 bytes, aligned to that size. Nothing
/// may write them until they have arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AsyncCopy {
    pub to: Address,
    pub from: Address,
    pub cells: usize,
    /// Unless this holds, nothing happens.
    pub when: Reg,
    /// Unless this holds, nothing is read, and zeros are written.
    pub reads: Reg,
}

/// A set of threads that act together. All of them must reach the statement that names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Team {
    /// An aligned run of this many lanes: a power of two, at most a warp.
    Lanes(u32),
    Block,
    /// Makes the launch cooperative: all blocks are resident at once. Only where the target has `grid_barriers`.
    Grid,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Stmt {
    Let(Reg, Expr),
    Set(Var, Reg),
    /// Reads consecutive cells: a power of two of them, 16 bytes at most, aligned to their total size.
    Load(Regs, Address),
    /// Writes consecutive cells, with the same limits.
    Store(Address, Regs),
    /// Combines values into cells of global or shared memory, each indivisibly and in no particular order. There are
    /// several, with the limits of a store, only in the sums of [`Target::atomic_cells`](crate::Target::atomic_cells).
    Atomic(Atomic, Address, Regs),
    /// Changes a cell of global memory indivisibly, and gives what it held. It acquires and releases for the whole
    /// device.
    Exchange {
        to: Reg,
        how: Exchange,
        address: Address,
        value: Reg,
    },
    /// Starts a copy, where the target has tensor cores. Its cells hold anything until the thread has awaited it.
    Copy(AsyncCopy),
    /// Makes a *batch* of the thread's copies since the last one, and waits until at most this many are unfinished.
    Await(u32),
    /// A warp does this and the next once. All its lanes must reach them, with the same operands.
    CopyTile(Box<TileCopy>),
    Mbarrier(Address, Mbarrier),
    /// Loads [fragments](crate::Mma) from shared memory, a matrix of 8 lines of 16 bytes for each of 1, 2 or 4
    /// registers. Lane `8 * i + j` has the address of line `j` of matrix `i`. A lane gets the word at its place in the
    /// line of its row; if `transposed`, of the transposed matrix of 16-bit cells. The whole warp must reach it.
    LoadMatrices {
        to: Regs,
        address: Address,
        transposed: bool,
    },
    Mma(Box<Mma>),
    /// Does nothing, except on a device that looks for mistakes. There `inside` must hold, and the program is at fault
    /// if it does not, or if the accesses to writable global memory that follow race. Both are blamed on the origin.
    Check {
        inside: Reg,
        origin: u32,
    },
    /// Within each aligned run of `width` lanes, `to` gets the `value` of lane `lane` (an `I32` below `width`) of the
    /// run. Values may have any type. The whole run must reach it.
    Shuffle {
        to: Reg,
        value: Reg,
        lane: Reg,
        width: u32,
    },
    /// Waits for the team, and makes the writes of each of its threads visible to the others.
    Barrier(Team),
    /// Ends the thread if it finds the device interrupted. Its teams then no longer wait for it, and what the kernel
    /// writes is arbitrary.
    Poll,
    /// Ends the thread unless the predicate holds, and the other lanes of its warp no longer wait for it. Only on a
    /// GPU, and outside all branches and loops.
    EndUnless(Reg),
    If {
        condition: Reg,
        then: Vec<Stmt>,
        otherwise: Vec<Stmt>,
    },
    /// Runs `head`, leaves unless `condition`, runs `body`, and repeats. Each thread leaves on its own.
    Loop {
        head: Vec<Stmt>,
        condition: Reg,
        body: Vec<Stmt>,
        /// Makes it a *counted* loop.
        counter: Option<Counter>,
    },
}

/// The induction variable of a counted loop. The head starts by reading it, and the body advances it once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Counter {
    pub var: Var,
    /// A loop from lowering counts these from 0. For one that a pass has added, this may be only about how many run.
    pub iterations: usize,
}

impl Stmt {
    /// Of a counted loop.
    pub fn counter(&self) -> Option<Counter> {
        if let Self::Loop { counter, .. } = self { *counter } else { None }
    }

    /// The registers that this statement itself reads.
    pub fn uses(&self) -> Regs {
        match self {
            Self::Let(_, expr) => expr.operands(),
            Self::Set(_, value) => smallvec![*value],
            Self::Load(_, address) | Self::LoadMatrices { address, .. } => smallvec![address.index],
            Self::Store(address, values) | Self::Atomic(_, address, values) => {
                values.iter().copied().chain([address.index]).collect()
            }
            Self::Shuffle { value, lane, .. } => smallvec![*value, *lane],
            Self::Exchange { how: Exchange::IfEqual(expected), address, value, .. } => {
                smallvec![address.index, *value, *expected]
            }
            Self::Exchange { address, value, .. } => smallvec![address.index, *value],
            Self::Copy(copy) => smallvec![copy.to.index, copy.from.index, copy.when, copy.reads],
            Self::CopyTile(copy) => {
                let indices = [copy.to].into_iter().chain(copy.barrier).map(|address| address.index);
                indices.chain(copy.start.iter().copied()).collect()
            }
            Self::Mbarrier(address, Mbarrier::Wait { parity }) => smallvec![address.index, *parity],
            Self::Mbarrier(address, _) => smallvec![address.index],
            Self::Mma(mma) => mma.uses().collect(),
            Self::Check { inside: holds, .. } | Self::EndUnless(holds) => smallvec![*holds],
            Self::Barrier(_) | Self::Await(_) | Self::Poll => smallvec![],
            Self::If { condition, .. } | Self::Loop { condition, .. } => smallvec![*condition],
        }
    }

    /// The registers that this statement itself defines.
    pub fn defines(&self) -> &[Reg] {
        match self {
            Self::Let(to, _) | Self::Shuffle { to, .. } | Self::Exchange { to, .. } => std::slice::from_ref(to),
            Self::Load(to, _) | Self::LoadMatrices { to, .. } => to,
            Self::Mma(mma) => &mma.to,
            _ => &[],
        }
    }

    /// Replaces the registers that this statement itself reads or defines.
    pub fn rename(&mut self, new: impl Fn(Reg) -> Reg) {
        let rename = |reg: &mut Reg| *reg = new(*reg);
        match self {
            Self::Let(to, expr) => (*to, *expr) = (new(*to), expr.map(&new)),
            Self::Load(regs, address)
            | Self::Store(address, regs)
            | Self::Atomic(_, address, regs)
            | Self::LoadMatrices { to: regs, address, .. } => {
                regs.iter_mut().chain([&mut address.index]).for_each(rename)
            }
            Self::Shuffle { to, value, lane, .. } => [to, value, lane].into_iter().for_each(rename),
            Self::Set(_, reg) | Self::If { condition: reg, .. } | Self::Loop { condition: reg, .. } => rename(reg),
            Self::Exchange { to, how, address, value } => {
                let expected = if let Exchange::IfEqual(expected) = how { Some(expected) } else { None };
                [to, &mut address.index, value].into_iter().chain(expected).for_each(rename)
            }
            Self::Copy(AsyncCopy { to, from, when, reads, .. }) => {
                [&mut to.index, &mut from.index, when, reads].into_iter().for_each(rename)
            }
            Self::CopyTile(copy) => {
                let indices = [&mut copy.to].into_iter().chain(&mut copy.barrier).map(|address| &mut address.index);
                indices.chain(&mut copy.start).for_each(rename)
            }
            Self::Mbarrier(address, Mbarrier::Wait { parity }) => {
                [&mut address.index, parity].into_iter().for_each(rename)
            }
            Self::Mbarrier(address, _) => rename(&mut address.index),
            Self::Mma(mma) => mma.registers_mut().for_each(rename),
            Self::Check { inside: holds, .. } | Self::EndUnless(holds) => rename(holds),
            Self::Barrier(_) | Self::Await(_) | Self::Poll => {}
        }
    }

    /// The memories that this statement itself takes values from.
    pub fn reads(&self) -> SmallVec<[Mem; 2]> {
        match self {
            Self::Load(_, address) | Self::LoadMatrices { address, .. } | Self::Exchange { address, .. } => {
                smallvec![address.mem]
            }
            Self::Copy(copy) => smallvec![copy.from.mem],
            Self::CopyTile(copy) => smallvec![copy.from.mem],
            Self::Mma(mma) => mma.tiles().map(|tile| tile.address.mem).collect(),
            _ => smallvec![],
        }
    }

    /// The memory that this statement itself changes.
    pub fn writes(&self) -> Option<Mem> {
        match self {
            Self::Store(address, _) | Self::Atomic(_, address, _) | Self::Exchange { address, .. } => Some(address.mem),
            Self::Copy(copy) => Some(copy.to.mem),
            Self::CopyTile(copy) => Some(copy.to.mem),
            Self::Mbarrier(address, _) => Some(address.mem),
            _ => None,
        }
    }

    pub fn memories(&self) -> impl Iterator<Item = Mem> {
        self.reads().into_iter().chain(self.writes())
    }

    /// A [`TensorMap`](crate::TensorMap) is no address: its array cannot be moved.
    pub fn addresses_mut(&mut self) -> SmallVec<[&mut Address; 2]> {
        match self {
            Self::Load(_, address) | Self::Store(address, _) | Self::Atomic(_, address, _) => smallvec![address],
            Self::LoadMatrices { address, .. } | Self::Exchange { address, .. } => smallvec![address],
            Self::Copy(AsyncCopy { to, from, .. }) => smallvec![to, from],
            Self::CopyTile(copy) => [&mut copy.to].into_iter().chain(&mut copy.barrier).collect(),
            Self::Mbarrier(address, _) => smallvec![address],
            Self::Mma(mma) => (mma.steps.iter_mut().flatten())
                .filter_map(|operand| if let Operand::Tile(tile) = operand { Some(&mut tile.address) } else { None })
                .collect(),
            _ => smallvec![],
        }
    }

    /// The statement lists directly inside this statement.
    pub fn children(&self) -> impl Iterator<Item = &Vec<Stmt>> {
        match self {
            Self::If { then: a, otherwise: b, .. } | Self::Loop { head: a, body: b, .. } => Some([a, b]),
            _ => None,
        }
        .into_iter()
        .flatten()
    }

    pub fn children_mut(&mut self) -> impl Iterator<Item = &mut Vec<Stmt>> {
        match self {
            Self::If { then: a, otherwise: b, .. } | Self::Loop { head: a, body: b, .. } => Some([a, b]),
            _ => None,
        }
        .into_iter()
        .flatten()
    }
}

/// Visits every statement at any depth, each before those inside it.
pub fn walk<'a>(stmts: &'a [Stmt], visit: &mut impl FnMut(&'a Stmt)) {
    for stmt in stmts {
        visit(stmt);
        stmt.children().for_each(|child| walk(child, visit));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Space {
    /// The buffer passed as argument `param`. If not `writable`, nothing writes it while the kernel runs.
    Global { param: usize, writable: bool },
    /// One copy for each block, at this byte offset (a multiple of 16) in the block's shared memory.
    Shared { offset: usize },
    /// One copy for each thread.
    Local,
}

/// A typed view of memory. It starts at a multiple of 16 bytes, and can be read up to the next multiple past its end.
/// Shared and local memory, and fresh buffers, start with arbitrary contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Memory {
    pub space: Space,
    pub cell: Cell,
    pub cells: usize,
}

impl Memory {
    /// The size, rounded up to 16 bytes.
    #[inline]
    pub fn bytes(&self) -> usize {
        (self.cells * self.cell.bytes()).next_multiple_of(16)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Kernel {
    /// Letters, digits and underscores, starting with a letter. Not unique within a schedule.
    pub name: String,
    pub params: usize,
    /// Whether it gets its buffers through a table in memory, as it must if there are more than the target's
    /// [`max_params`](crate::Target::max_params).
    pub takes_table: bool,
    pub blocks: u32,
    /// A multiple of the warp width.
    pub block_threads: u32,
    /// If more than one: how many blocks a processor should have room for, which limits their registers.
    pub min_resident_blocks: u32,
    /// A rough count of the instructions that all threads together execute, for sharing work among CPU threads.
    pub work: u64,
    /// These tables may have entries that the body does not mention.
    pub regs: PrimaryMap<Reg, Ty>,
    pub vars: PrimaryMap<Var, Ty>,
    pub mems: PrimaryMap<Mem, Memory>,
    /// For line tables. Registers are numbered as they are made, and each entry starts a run of them that come from one
    /// op of the program. The ops are numbered within the kernel, so that equal kernels stay equal wherever they come
    /// from.
    pub origins: Vec<(Reg, u32)>,
    pub body: Vec<Stmt>,
}

impl Kernel {
    pub fn shared_bytes(&self) -> usize {
        let end = |memory: &Memory| match memory.space {
            Space::Shared { offset } => offset + memory.bytes(),
            _ => 0,
        };
        self.mems.values().map(end).max().unwrap_or(0)
    }

    pub fn global_bytes(&self) -> usize {
        let global = self.mems.values().filter(|memory| matches!(memory.space, Space::Global { .. }));
        global.map(|memory| memory.cells * memory.cell.bytes()).sum()
    }

    pub fn local_bytes(&self) -> usize {
        self.mems.values().filter(|memory| memory.space == Space::Local).map(Memory::bytes).sum()
    }

    pub fn origin(&self, reg: Reg) -> Option<u32> {
        self.origins[..self.origins.partition_point(|&(first, _)| first <= reg)].last().map(|&(_, origin)| origin)
    }

    /// Gives an origin to the registers that are made from now on.
    pub fn set_origin(&mut self, origin: u32) {
        let next = self.regs.next_key();
        self.origins.pop_if(|last| last.0 == next);
        if self.origins.last().is_none_or(|last| last.1 != origin) {
            self.origins.push((next, origin));
        }
    }

    pub fn is_cooperative(&self) -> bool {
        self.contains(&Stmt::Barrier(Team::Grid))
    }

    pub fn has_warpgroups(&self) -> bool {
        self.any(|stmt| matches!(stmt, Stmt::Mma(mma) if mma.is_wgmma()))
    }

    pub fn contains(&self, wanted: &Stmt) -> bool {
        self.any(|stmt| stmt == wanted)
    }

    pub fn any(&self, test: impl Fn(&Stmt) -> bool) -> bool {
        let mut found = false;
        walk(&self.body, &mut |stmt| found |= test(stmt));
        found
    }
}
