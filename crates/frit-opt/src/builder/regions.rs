//! Ops that hold regions, and the running of a scalar region over whole arrays.

use frit_ir::{Indexing, OpKind, Region, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::{Builder, is_node};
use crate::fold;

impl Builder {
    pub fn region(&mut self, params: &[ArrayType], build: impl FnOnce(&mut Self, &[Value]) -> Values) -> Region {
        let params = self.enter(params);
        let results = build(self, &params);
        self.leave(results)
    }

    /// The combiner that applies one binary op.
    pub fn combiner(&mut self, op: BinaryOp, dtype: DType) -> Region {
        let scalar = ArrayType::scalar(dtype);
        self.region(&[scalar.clone(), scalar], |b, params| smallvec![b.binary(op, params[0], params[1])])
    }

    pub fn reduce(&mut self, arrays: &[Value], initial: &[Value], dims: &[usize], combiner: Region) -> Values {
        let sizes = self.shape(arrays[0]).into_iter().enumerate();
        let shape: Dims = sizes.filter(|(dim, _)| !dims.contains(dim)).map(|(_, size)| size).collect();
        let types: Vec<_> = arrays.iter().map(|&array| ArrayType::new(self.dtype(array), &shape)).collect();
        self.emit(OpKind::Reduce { dims: dims.into() }, &[arrays, initial].concat(), vec![combiner], &types)
    }

    /// Whether any element of an array of booleans is true.
    pub fn any(&mut self, flags: Value) -> Value {
        let (none, or) = (self.splat(ArrayType::scalar(DType::Bool), 0), self.combiner(BinaryOp::Or, DType::Bool));
        self.reduce(&[flags], &[none], &(0..self.ty(flags).rank()).collect::<Dims>(), or)[0]
    }

    pub fn scatter(
        &mut self,
        arrays: &[Value],
        indices: Value,
        updates: &[Value],
        indexing: Indexing,
        unique: bool,
        combiner: Region,
    ) -> Values {
        let kind = OpKind::Scatter { indexing: Box::new(indexing), unique };
        self.emit(kind, &[arrays, &[indices], updates].concat(), vec![combiner], &self.types(arrays))
    }

    /// A counted loop. The body is given the number of the iteration, a scalar `i32`, and the carries.
    pub fn repeat(
        &mut self,
        iterations: usize,
        initial: &[Value],
        body: impl FnOnce(&mut Self, Value, &[Value]) -> Values,
    ) -> Values {
        let [zero, one, limit] = [0, 1, iterations as u64].map(|bits| self.splat(ArrayType::scalar(DType::I32), bits));
        let operands = [&[zero], initial].concat();
        let types = self.types(&operands);
        let condition = self.region(&types, |b, params| smallvec![b.compare(Direction::Lt, params[0], limit)]);
        let body = self.region(&types, |b, params| {
            let mut results = body(b, params[0], &params[1..]);
            results.insert(0, b.binary(BinaryOp::Add, params[0], one));
            results
        });
        self.emit(OpKind::While, &operands, vec![condition, body], &types)[1..].into()
    }

    /// Whether [`Self::apply`] can run a region: it holds nothing but elementwise ops on scalars.
    pub fn can_apply(&self, region: &Region) -> bool {
        region.ops.iter().all(|op| {
            let scalar = |&value: &Value| self.ty(value).rank() == 0;
            fold::is_pointwise(&op.kind) && op.operands.iter().chain(&op.results).all(scalar)
        })
    }

    /// Runs a scalar region, made by this builder, on each element of arrays that have one shape.
    pub fn apply(&mut self, region: &Region, arguments: &[Value]) -> Values {
        let shape = self.shape(arguments[0]);
        let mut arrays: FxHashMap<Value, Value> = region.params.iter().copied().zip(arguments.to_vec()).collect();
        let lift = |b: &mut Self, arrays: &FxHashMap<Value, Value>, values: &[Value]| -> Values {
            let array = |value| arrays.get(value).copied().unwrap_or_else(|| b.broadcast(*value, &[], &shape));
            values.iter().map(array).collect()
        };
        for op in &region.ops {
            let operands = lift(self, &arrays, &op.operands);
            let result = self.elementwise(op.kind.clone(), &operands, self.dtype(op.results[0]));
            arrays.insert(op.results[0], result);
        }
        lift(self, &arrays, &region.results)
    }
}

/// A pure op with one flat region, described without the names of the values inside, so that twins compare equal.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Outline {
    op: (OpKind, Values, Vec<ArrayType>),
    steps: Vec<(OpKind, Vec<Use>, ArrayType)>,
    results: Vec<Use>,
}

#[derive(PartialEq, Eq, Hash)]
enum Use {
    Captured(Value),
    /// Counts the region's parameters, then its ops.
    Local(usize),
}

impl Outline {
    pub fn of(b: &Builder, kind: &OpKind, operands: &[Value], regions: &[Region], types: &[ArrayType]) -> Option<Self> {
        let [region] = regions else { return None };
        if types.is_empty() || !region.ops.iter().all(|op| is_node(&op.kind, &op.regions)) {
            return None;
        }
        let locals = region.params.iter().chain(region.ops.iter().map(|op| &op.results[0]));
        let locals: FxHashMap<Value, usize> = locals.copied().zip(0..).collect();
        let uses = |values: &[Value]| {
            values.iter().map(|value| locals.get(value).map_or(Use::Captured(*value), |&n| Use::Local(n))).collect()
        };
        let steps = region.ops.iter().map(|op| (op.kind.clone(), uses(&op.operands), b.ty(op.results[0]).clone()));
        let op = (kind.clone(), operands.into(), types.into());
        Some(Self { op, steps: steps.collect(), results: uses(&region.results) })
    }
}
