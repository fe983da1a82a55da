//! The vector IR: one function in SSA form, on scalars and on vectors with a lane for each of a warp's.
//!
//! An operation means in each lane what it means in the kernel IR. A vector is whole, whatever its size, and a back end
//! cuts it into as many registers as it needs. Values are numbered in the order of the code, so a block is a range of
//! them, and its parameters come first. [`verify`] has the rules.

mod builder;
mod cost;
mod live;
mod text;
mod verify;

use std::ops::Range;

use cranelift_entity::{EntityRef, PrimaryMap, entity_impl};
use frit_kernel::{Binary, Cast, Cell, Ty, Unary};
use frit_types::Direction;
use smallvec::SmallVec;

pub use self::builder::Builder;
pub use self::verify::verify;
use crate::lanes::{LANES, LaneSet, MAX_LANES};
use crate::machine::Machine;

/// An operation, and its result if it has one.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(u32);
entity_impl!(Value, "v");

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Block(u32);
entity_impl!(Block, "b");

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Table(u32);
entity_impl!(Table);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct AccessId(u32);
entity_impl!(AccessId);

pub type Values = SmallVec<[Value; 4]>;

/// A pointer is a scalar `I64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub lane: Ty,
    pub is_vector: bool,
}

impl Type {
    pub const fn scalar(lane: Ty) -> Self {
        Self { lane, is_vector: false }
    }

    pub const fn vector(lane: Ty) -> Self {
        Self { lane, is_vector: true }
    }

    /// As many lanes, of another type.
    pub fn of(self, lane: Ty) -> Self {
        Self { lane, ..self }
    }
}

pub const PRED: Type = Type::scalar(Ty::Pred);
pub const I32: Type = Type::scalar(Ty::I32);
pub const I64: Type = Type::scalar(Ty::I64);
pub const MASK: Type = Type::vector(Ty::Pred);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Comparison {
    pub direction: Direction,
    /// Floats count as signed.
    pub signed: bool,
    pub operands: [Value; 2],
}

/// A pointer, and a distance from it in bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Location {
    pub pointer: Value,
    pub offset: i64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Param,
    /// These bits in every lane, zero-extended.
    Constant(u64),
    Lanes(Table),
    Unary(Unary, Value),
    /// A shift's count has the type of the other operand. A division must be defined in every lane.
    Binary(Binary, Value, Value),
    Compare(Comparison),
    Fma(Value, Value, Value),
    Select(Value, Value, Value),
    Cast(Cast, Value),
    /// Of a scalar that is not zero.
    TrailingZeros(Value),
    Splat(Value),
    Extract(Value, u8),
    /// Gives each lane the value of the lane that the second operand names, modulo their number.
    Permute(Value, Value),
    /// A mask as one bit for each lane of it, in an `I32`.
    Bits(Value),
    /// The inverse of `Bits`.
    Mask(Value),
    /// A pointer to this byte of the function's frame.
    Frame(u32),
    /// Reads memory each time that it is reached, so it sees what other threads write.
    Load(Cell, Location),
    Store(Cell, Location, Value),
    /// A lane that takes no part gets any value.
    LoadLanes(AccessId),
    /// Of the lanes that meet at a cell, the last wins.
    StoreLanes(AccessId, Value),
    /// Adds to the integer at a pointer, indivisibly, and gives what it was.
    FetchAdd(Value, Value),
    /// Replaces the integer at `pointer` if it is as expected, indivisibly, and gives what it was.
    CompareExchange {
        pointer: Value,
        expected: Value,
        new: Value,
    },
}

impl Op {
    pub fn writes(self) -> bool {
        matches!(self, Self::Store(..) | Self::StoreLanes(..) | Self::FetchAdd(..) | Self::CompareExchange { .. })
    }
}

/// A cell for each lane, at `pointer + offsets[lane] + (index[lane] << shift)`.
///
/// Without an index or a mask, a load may read all that lies between its lowest cell and its highest.
#[derive(Clone, Copy)]
pub struct Access {
    pub cell: Cell,
    pub pointer: Value,
    pub offsets: [i64; MAX_LANES],
    /// A vector of signed integers.
    pub index: Option<Value>,
    pub shift: u8,
    /// The lanes that take part.
    pub lanes: LaneSet,
    /// Leaves out more of them at run time. Their cells need not exist.
    pub mask: Option<Value>,
}

impl Access {
    /// The offset for the first of `lanes`, if the cells of those that take part are placed as in a vector.
    pub fn run(&self, lanes: Range<usize>) -> Option<i64> {
        let start = |lane: usize| self.offsets[lane] - ((lane - lanes.start) * self.cell.bytes()) as i64;
        let mut starts = lanes.clone().filter(|&lane| self.lanes.contains(lane)).map(start);
        starts.next().filter(|&first| self.index.is_none() && starts.all(|start| start == first))
    }

    /// The offsets for the two halves of `lanes`, if each is a run of at least [`LANES`].
    pub fn half_runs(&self, lanes: Range<usize>) -> Option<[i64; 2]> {
        let middle = lanes.start + lanes.len() / 2;
        (lanes.len() >= 2 * LANES).then_some([self.run(lanes.start..middle)?, self.run(middle..lanes.end)?])
    }

    /// The same as [`Self::run`], if they all take part.
    pub fn whole_run(&self, lanes: Range<usize>) -> Option<i64> {
        self.run(lanes.clone()).filter(|_| lanes.into_iter().all(|lane| self.lanes.contains(lane)))
    }
}

#[derive(Clone, Copy)]
pub struct Node {
    pub op: Op,
    pub ty: Option<Type>,
}

#[derive(Clone)]
pub struct Edge {
    pub to: Block,
    pub args: Values,
}

impl From<Block> for Edge {
    fn from(to: Block) -> Self {
        Self { to, args: Values::new() }
    }
}

#[derive(Clone, Default)]
pub struct BlockData {
    pub values: Range<usize>,
    pub params: usize,
    /// None to return, one to jump, or two to branch.
    pub edges: SmallVec<[Edge; 2]>,
    /// A branch takes its first edge if this holds.
    pub condition: Option<Value>,
    /// Whether it is seldom run.
    pub is_cold: bool,
    /// If it starts a loop, about how often that goes round.
    pub iterations: Option<usize>,
}

impl BlockData {
    pub fn params(&self) -> impl Iterator<Item = Value> + use<> {
        self.values.clone().take(self.params).map(Value::new)
    }

    pub fn body(&self) -> impl Iterator<Item = Value> + use<> {
        self.values.clone().skip(self.params).map(Value::new)
    }
}

#[derive(Clone)]
pub struct Function {
    pub name: String,
    pub machine: Machine,
    /// The first one's parameters are the function's.
    pub blocks: PrimaryMap<Block, BlockData>,
    pub nodes: PrimaryMap<Value, Node>,
    pub tables: PrimaryMap<Table, [u64; MAX_LANES]>,
    pub accesses: PrimaryMap<AccessId, Access>,
    pub frame_bytes: u32,
}

impl Function {
    pub fn op(&self, value: Value) -> Op {
        self.nodes[value].op
    }

    pub fn ty(&self, value: Value) -> Type {
        self.nodes[value].ty.expect("the operation has a result")
    }

    /// The bits that all lanes of a value have, if it is such a constant.
    pub fn as_constant(&self, value: Value) -> Option<u64> {
        if let Op::Constant(bits) = self.op(value) { Some(bits) } else { None }
    }

    /// The bits of each lane, if the value is a constant.
    pub fn as_lanes(&self, value: Value) -> Option<[u64; MAX_LANES]> {
        match self.op(value) {
            Op::Constant(bits) => Some([bits; MAX_LANES]),
            Op::Lanes(table) => Some(self.tables[table]),
            _ => None,
        }
    }

    pub fn block_of(&self, value: Value) -> Block {
        Block::new(self.blocks.as_values_slice().partition_point(|block| block.values.end <= value.index()))
    }

    pub fn each_operand(&self, op: Op, mut visit: impl FnMut(Value)) {
        let of_access = |id: AccessId| {
            let Access { pointer, index, mask, .. } = self.accesses[id];
            [Some(pointer), index, mask].into_iter().flatten()
        };
        match op {
            Op::Param | Op::Constant(_) | Op::Lanes(_) | Op::Frame(_) => {}
            Op::Unary(_, a) | Op::Cast(_, a) | Op::TrailingZeros(a) | Op::Splat(a) | Op::Extract(a, _) => visit(a),
            Op::Bits(a) | Op::Mask(a) | Op::Load(_, Location { pointer: a, .. }) => visit(a),
            Op::Binary(_, a, b)
            | Op::Compare(Comparison { operands: [a, b], .. })
            | Op::Permute(a, b)
            | Op::FetchAdd(a, b)
            | Op::Store(_, Location { pointer: a, .. }, b) => [a, b].into_iter().for_each(visit),
            Op::Fma(a, b, c) | Op::Select(a, b, c) | Op::CompareExchange { pointer: a, expected: b, new: c } => {
                [a, b, c].into_iter().for_each(visit)
            }
            Op::LoadLanes(id) => of_access(id).for_each(visit),
            Op::StoreLanes(id, value) => of_access(id).chain([value]).for_each(visit),
        }
    }
}
