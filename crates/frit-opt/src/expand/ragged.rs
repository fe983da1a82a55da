//! A grouped matmul as a `Grid` with a program for each tile of the result.
//!
//! A tile of rows never spans two groups: each group's tiles start at its own first row, and its last one is cut short.
//! So a group reads only its own matrix, and an empty one reads nothing.

use frit_ir::{Author, DotDims, OpKind, Place, Precision, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction};
use smallvec::smallvec;

use crate::Context;
use crate::builder::Builder;

/// The longest side of a tile: what a block's accumulators hold of 32 bits, and of 64 or on a CPU.
const SIDE: usize = 128;
const SHORT_SIDE: usize = 64;
/// Sides are whole fragments of the tensor cores.
const FRAGMENT: usize = 16;
/// The rows that are summed in one step.
const STEP: usize = 64;

pub struct Ragged {
    factors: [Value; 2],
    ends: Value,
    result: ArrayType,
    precision: Precision,
    longest: usize,
}

/// A window of a matrix, or of one matrix of a stack.
struct Window {
    starts: Values,
    shape: [usize; 2],
    /// The row of the array from which on it is masked off.
    end: Option<Value>,
}

impl Ragged {
    pub fn new(b: &Builder, operands: &[Value], result: &ArrayType, precision: Precision, context: &Context) -> Self {
        let longest = if context.is_simd || b.dtype(operands[0]).bytes() > 4 { SHORT_SIDE } else { SIDE };
        Self { factors: [operands[0], operands[1]], ends: operands[2], result: result.clone(), precision, longest }
    }

    /// The rows beyond the last group are one more group, whose tiles are zeros.
    pub fn map_rows(&self, b: &mut Builder) -> Value {
        let ([left, right], groups) = (self.factors, b.shape(self.ends)[0]);
        let (rows, terms, columns) = (self.result.shape[0], b.shape(left)[1], self.result.shape[1]);
        let tile = [self.side(rows.div_ceil(groups).next_power_of_two()), self.side(columns)];
        let (down, across) = ((rows.div_ceil(tile[0]) + groups).min(rows), columns.div_ceil(tile[1]));
        let table = self.tiles_of_rows(b, tile[0], down);
        self.grid(b, down * across, |b, number, output| {
            let [slot, column] = b.formula([number], |[n]| [n / across as i64, n % across as i64 * tile[1] as i64]);
            let [group, first, end] = table.map(|entries| scalar_at(b, entries, slot));
            let [is_real, group, zero] = b.formula([group], |[group]| {
                [group.lt(groups as i64).to(DType::I32), group.min(groups as i64 - 1), group.like(0)]
            });
            let ty = self.sums(tile);
            let nothing = b.region(&[], |b, _| smallvec![b.splat(ty.clone(), 0)]);
            let product = b.region(&[], |b, _| {
                let own_rows = Window { starts: smallvec![first, zero], shape: [tile[0], terms], end: None };
                let own_columns = Window { starts: smallvec![group, zero, column], shape: [terms, tile[1]], end: None };
                let factors = [own_rows.load(b, left), own_columns.load(b, right)];
                smallvec![self.dot(b, factors, 1, tile)]
            });
            let product = b.emit(OpKind::Case, &[is_real], vec![nothing, product], &[ty])[0];
            Window { starts: smallvec![first, column], shape: tile, end: Some(end) }.store(b, output, product)
        })
    }

    pub fn sum_rows(&self, b: &mut Builder) -> Value {
        let (groups, tile) = (self.result.shape[0], [1, 2].map(|dim| self.side(self.result.shape[dim])));
        let [down, across] = [0, 1].map(|side| self.result.shape[side + 1].div_ceil(tile[side]) as i64);
        let step = self.side(b.shape(self.factors[0])[0].div_ceil(groups)).min(STEP);
        let bounds = self.bounds(b);
        self.grid(b, groups * (down * across) as usize, |b, number, output| {
            let [group, row, column] = b.formula([number], |[n]| {
                [n / (down * across), n / across % down * tile[0] as i64, n % across * tile[1] as i64]
            });
            let [first, end] = bounds.map(|entries| scalar_at(b, entries, group));
            let initial = [first, b.splat(self.sums(tile), 0)];
            let types = b.types(&initial);
            let condition = b.region(&types, |b, params| smallvec![b.compare(Direction::Lt, params[0], end)]);
            let body = b.region(&types, |b, params| {
                let factors = [0, 1].map(|side| {
                    let starts = smallvec![params[0], [row, column][side]];
                    Window { starts, shape: [step, tile[side]], end: Some(end) }.load(b, self.factors[side])
                });
                let ([next], product) =
                    (b.formula([params[0]], |[at]| [at + step as i64]), self.dot(b, factors, 0, tile));
                smallvec![next, b.binary(BinaryOp::Add, params[1], product)]
            });
            let total = b.emit(OpKind::While, &initial, vec![condition, body], &types)[1];
            Window { starts: smallvec![group, row, column], shape: tile, end: None }.store(b, output, total)
        })
    }

    /// The first row and the end of each group, and then those of the rows that are left.
    fn bounds(&self, b: &mut Builder) -> [Value; 2] {
        let rows = b.shape(self.factors[0])[0];
        let [zero, all] = [0, rows as u64].map(|row| b.splat(ArrayType::new(DType::I32, &[1]), row));
        let [ends] = b.formula([self.ends], |[ends]| [ends.binary(BinaryOp::Maximum, 0).min(rows as i64)]);
        [b.concatenate(&[zero, ends], 0), b.concatenate(&[ends, all], 0)]
    }

    /// For each of `count` tiles: its group, its first row, and the end of its group. Spare tiles start beyond that.
    fn tiles_of_rows(&self, b: &mut Builder, height: usize, count: usize) -> [Value; 3] {
        let ([firsts, ends], height) = (self.bounds(b), height as i64);
        let groups = b.shape(self.ends)[0];
        let [own] = b.formula([firsts, ends], |[first, end]| [(end - first + (height - 1)) / height]);
        let (zero, add) = (b.splat(ArrayType::scalar(DType::I32), 0), b.combiner(BinaryOp::Add, DType::I32));
        let through = b.emit(OpKind::Scan { dim: 0, reverse: false }, &[own, zero], vec![add], &b.types(&[own]))[0];

        let real = b.slice_along(through, 0, 0..groups);
        let pairs = [b.broadcast(real, &[1], &[count, groups]), b.iota(DType::I32, &[count, groups], 0)];
        let [is_past] = b.formula(pairs, |[through, tile]| [tile.ge(through).to(DType::I32)]);
        let add = b.combiner(BinaryOp::Add, DType::I32);
        let group = b.reduce(&[is_past], &[zero], &[1], add)[0];
        let [origins] = b.formula([firsts, through, own], |[first, through, own]| [first - (through - own) * height]);
        let operands = [b.take_along(origins, 0, group), b.iota(DType::I32, &[count], 0)];
        let [first] = b.formula(operands, |[origin, tile]| [origin + tile * height]);
        [group, first, b.take_along(ends, 0, group)]
    }

    fn side(&self, length: usize) -> usize {
        length.next_multiple_of(FRAGMENT).min(self.longest)
    }

    fn sums(&self, tile: [usize; 2]) -> ArrayType {
        let dtype = self.result.dtype;
        ArrayType::new(if dtype.is_float() && dtype.bits() < 32 { DType::F32 } else { dtype }, &tile)
    }

    /// Contracts a dimension of the first factor with the rows of the second.
    fn dot(&self, b: &mut Builder, factors: [Value; 2], dim: usize, tile: [usize; 2]) -> Value {
        let (contracting, precision) = ([smallvec![dim], smallvec![0]], self.precision);
        let dims = DotDims { batch: Default::default(), contracting, precision, repeatable: false };
        b.op(OpKind::Dot(Box::new(dims)), &factors, self.sums(tile))
    }

    fn grid(
        &self,
        b: &mut Builder,
        programs: usize,
        program: impl FnOnce(&mut Builder, Value, Value) -> Value,
    ) -> Value {
        let types = [ArrayType::scalar(DType::I32), self.result.clone()];
        let body = b.region(&types, |b, params| smallvec![program(b, params[0], params[1])]);
        let (kind, fresh) = (
            OpKind::Grid { programs, fresh: smallvec![0], author: Author::RaggedDot },
            b.splat(self.result.clone(), 0),
        );
        b.emit(kind, &[fresh], vec![body], &types[1..])[0]
    }
}

fn scalar_at(b: &mut Builder, entries: Value, index: Value) -> Value {
    let entry = b.index_along(entries, 0, index);
    b.reshape(entry, &[])
}

impl Window {
    /// What lies outside the array or is masked off is zero.
    fn load(&self, b: &mut Builder, array: Value) -> Value {
        let ty = ArrayType::new(b.dtype(array), &self.shape);
        let zeros = b.splat(ty.clone(), 0);
        let (place, operands) = self.access(b, array, zeros);
        b.op(OpKind::Load(place), &operands, ty)
    }

    fn store(&self, b: &mut Builder, array: Value, tile: Value) -> Value {
        let tile = b.convert(tile, b.dtype(array));
        let (place, operands) = self.access(b, array, tile);
        b.op(OpKind::Store(place), &operands, b.ty(array).clone())
    }

    fn access(&self, b: &mut Builder, array: Value, elements: Value) -> (Box<Place>, Values) {
        let stack = self.starts.len() - 2;
        let mask = match self.end {
            None => b.splat(ArrayType::new(DType::Bool, &self.shape), 1),
            Some(end) => {
                let left = b.binary(BinaryOp::Subtract, end, self.starts[stack]);
                let (row, left) = (b.iota(DType::I32, &self.shape, 0), b.broadcast(left, &[], &self.shape));
                b.compare(Direction::Lt, row, left)
            }
        };
        let along: Dims = (0..self.starts.len()).map(|dim| dim.saturating_sub(stack)).collect();
        let steps = (0..self.starts.len()).map(|dim| i64::from(dim >= stack)).collect();
        let place = Place { along, steps, overhang: smallvec![stack, stack + 1] };
        (Box::new(place), [array, mask, elements].into_iter().chain(self.starts.iter().copied()).collect())
    }
}
