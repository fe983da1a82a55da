//! Writes a function from top to bottom, one block at a time. It folds only what addresses and stores are made of.

use std::array;
use std::ops::Deref;

use cranelift_entity::{EntityRef, PrimaryMap, SecondaryMap};
use frit_kernel::{Binary, Cast, Cell, Ty, Unary, eval};
use frit_types::Direction;

use super::{Access, Block, BlockData, Comparison, Edge, Function, I32, I64, Location, Node, Op, Type, Value, Values};
use crate::lanes::MAX_LANES;
use crate::machine::Machine;

pub struct Builder {
    /// Its blocks are numbered as they were announced, until it is finished.
    function: Function,
    /// The blocks that have been entered.
    order: Vec<Block>,
}

impl Deref for Builder {
    type Target = Function;

    fn deref(&self) -> &Function {
        &self.function
    }
}

impl Builder {
    pub fn new(name: &str, machine: Machine) -> Self {
        let (blocks, nodes, tables, accesses) = Default::default();
        let function = Function { name: name.into(), machine, blocks, nodes, tables, accesses, frame_bytes: 0 };
        Self { function, order: vec![] }
    }

    /// The last block returns.
    pub fn finish(mut self) -> Function {
        self.leave(None, []);
        let mut numbers = SecondaryMap::with_capacity(self.order.len());
        self.order.iter().enumerate().for_each(|(number, &block)| numbers[block] = Block::new(number));
        let mut blocks: PrimaryMap<Block, BlockData> =
            self.order.iter().map(|&block| std::mem::take(&mut self.function.blocks[block])).collect();
        blocks.values_mut().flat_map(|block| &mut block.edges).for_each(|edge| edge.to = numbers[edge.to]);
        Function { blocks, ..self.function }
    }

    /// Announces a block, which edges may then lead to.
    pub fn block(&mut self) -> Block {
        self.function.blocks.push(BlockData::default())
    }

    pub fn cold_block(&mut self) -> Block {
        self.function.blocks.push(BlockData { is_cold: true, ..BlockData::default() })
    }

    pub fn current_block(&self) -> Block {
        *self.order.last().expect("a block has been entered")
    }

    pub fn enter(&mut self, block: Block) {
        self.function.blocks[block].values.start = self.nodes.len();
        self.order.push(block);
    }

    /// Gives a parameter to the block that has just been entered.
    pub fn param(&mut self, ty: Type) -> Value {
        let block = self.current_block();
        self.function.blocks[block].params += 1;
        self.push(Op::Param, ty)
    }

    /// Enters the block that an edge leads to, and returns a parameter for each of the edge's arguments.
    pub fn enter_by(&mut self, edge: &Edge) -> Values {
        self.enter(edge.to);
        edge.args.iter().map(|&arg| self.param(self.ty(arg))).collect()
    }

    /// Says about how often the loop goes round that the present block starts.
    pub fn expect_iterations(&mut self, iterations: usize) {
        let block = self.current_block();
        self.function.blocks[block].iterations = Some(iterations);
    }

    fn leave(&mut self, condition: Option<Value>, edges: impl IntoIterator<Item = Edge>) {
        let (block, end) = (self.current_block(), self.nodes.len());
        let block = &mut self.function.blocks[block];
        (block.values.end, block.condition) = (end, condition);
        block.edges.extend(edges);
    }

    pub fn jump(&mut self, edge: impl Into<Edge>) {
        self.leave(None, [edge.into()]);
    }

    /// Jumps, and goes on where the edge leads.
    pub fn follow(&mut self, to: Block, args: &[Value]) -> Values {
        let edge = Edge { to, args: args.into() };
        self.jump(edge.clone());
        self.enter_by(&edge)
    }

    pub fn branch(&mut self, condition: Value, then: impl Into<Edge>, otherwise: impl Into<Edge>) {
        self.leave(Some(condition), [then.into(), otherwise.into()]);
    }

    /// Goes on if `condition` is `wanted`, and leaves by `otherwise` if not.
    pub fn require(&mut self, condition: Value, wanted: bool, otherwise: impl Into<Edge>) {
        let next = self.block();
        if wanted {
            self.branch(condition, next, otherwise)
        } else {
            self.branch(condition, otherwise, next)
        }
        self.enter(next);
    }

    pub fn push(&mut self, op: Op, ty: Type) -> Value {
        self.function.nodes.push(Node { op, ty: Some(ty) })
    }

    /// Sets aside bytes of the frame, and returns where they start.
    pub fn reserve(&mut self, bytes: usize) -> u32 {
        self.function.frame_bytes += bytes as u32;
        self.frame_bytes - bytes as u32
    }

    pub fn frame(&mut self, start: u32) -> Value {
        self.push(Op::Frame(start), I64)
    }

    pub fn constant(&mut self, ty: Type, bits: u64) -> Value {
        self.push(Op::Constant(bits & u64::MAX >> (64 - ty.lane.bits())), ty)
    }

    pub fn constant_like(&mut self, model: Value, bits: u64) -> Value {
        self.constant(self.ty(model), bits)
    }

    /// A vector with a constant of its own in each lane.
    pub fn lanes(&mut self, ty: Ty, bits: impl Fn(usize) -> u64) -> Value {
        let (last, kept) = (self.machine.lanes - 1, u64::MAX >> (64 - ty.bits()));
        let table: [u64; MAX_LANES] = array::from_fn(|lane| bits(lane.min(last)) & kept);
        let is_flat = table.iter().all(|&bits| bits == table[0]);
        let op = if is_flat { Op::Constant(table[0]) } else { Op::Lanes(self.function.tables.push(table)) };
        self.push(op, Type::vector(ty))
    }

    pub fn unary(&mut self, op: Unary, a: Value) -> Value {
        self.push(Op::Unary(op, a), self.ty(a))
    }

    pub fn binary(&mut self, op: Binary, a: Value, b: Value) -> Value {
        use Binary::{Add, Mul, Shl, UShr};
        let ty = self.ty(a);
        match (op, self.as_constant(a), self.as_constant(b)) {
            _ if ty.lane.is_float() => self.push(Op::Binary(op, a, b), ty),
            (Add | Mul | Shl, Some(a), Some(b)) => self.constant(ty, eval::binary(op, ty.lane, a, b)),
            (Add | Mul, Some(_), None) => self.binary(op, b, a),
            (Add | Shl | UShr, _, Some(0)) => a,
            (Mul, _, Some(factor)) if factor.is_power_of_two() => self.binary_imm(Shl, a, factor.ilog2().into()),
            _ => self.push(Op::Binary(op, a, b), ty),
        }
    }

    pub fn binary_imm(&mut self, op: Binary, a: Value, number: i64) -> Value {
        let b = self.constant_like(a, number as u64);
        self.binary(op, a, b)
    }

    pub fn compare(&mut self, direction: Direction, signed: bool, a: Value, b: Value) -> Value {
        self.push(Op::Compare(Comparison { direction, signed, operands: [a, b] }), self.ty(a).of(Ty::Pred))
    }

    pub fn compare_imm(&mut self, direction: Direction, signed: bool, a: Value, bits: u64) -> Value {
        let b = self.constant_like(a, bits);
        self.compare(direction, signed, a, b)
    }

    pub fn select(&mut self, condition: Value, a: Value, b: Value) -> Value {
        self.push(Op::Select(condition, a, b), self.ty(a))
    }

    pub fn cast(&mut self, cast: Cast, to: Ty, a: Value) -> Value {
        let from = self.ty(a);
        match self.as_constant(a) {
            _ if from.lane == to => a,
            Some(bits) => self.constant(from.of(to), eval::cast(cast, from.lane, to, bits)),
            None => self.push(Op::Cast(cast, a), from.of(to)),
        }
    }

    pub fn splat(&mut self, a: Value) -> Value {
        let op = self.as_constant(a).map_or(Op::Splat(a), Op::Constant);
        self.push(op, Type::vector(self.ty(a).lane))
    }

    pub fn bits(&mut self, mask: Value) -> Value {
        self.push(Op::Bits(mask), I32)
    }

    pub fn load(&mut self, cell: Cell, location: Location) -> Value {
        self.push(Op::Load(cell, location), Type::scalar(cell.ty()))
    }

    /// A value with the same bits in a cell. It goes without the spreading of a sign, or the clearing of high bits.
    fn truncated(&self, cell: Cell, value: Value) -> Value {
        let kept = 8 * cell.bytes() as u64;
        match self.op(value) {
            Op::Binary(Binary::And, a, mask)
                if self.as_constant(mask).is_some_and(|mask| u64::from(mask.trailing_ones()) >= kept) =>
            {
                a
            }
            Op::Binary(Binary::SShr, raised, count)
                if let (Op::Binary(Binary::Shl, a, first), Some(count)) =
                    (self.op(raised), self.as_constant(count))
                    && self.as_constant(first) == Some(count)
                    && count.saturating_add(kept) <= cell.ty().bits().into() =>
            {
                a
            }
            _ => value,
        }
    }

    pub fn store(&mut self, cell: Cell, location: Location, value: Value) {
        let value = self.truncated(cell, value);
        self.function.nodes.push(Node { op: Op::Store(cell, location, value), ty: None });
    }

    pub fn load_lanes(&mut self, access: Access) -> Value {
        let id = self.function.accesses.push(access);
        self.push(Op::LoadLanes(id), Type::vector(access.cell.ty()))
    }

    pub fn store_lanes(&mut self, access: Access, value: Value) {
        let (value, id) = (self.truncated(access.cell, value), self.function.accesses.push(access));
        self.function.nodes.push(Node { op: Op::StoreLanes(id, value), ty: None });
    }
}
