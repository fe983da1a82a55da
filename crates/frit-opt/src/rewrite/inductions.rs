//! Finds the ranges of a loop's integer carries: of its counters, and of those that a limited number of iterations moves
//! by bounded steps. An index that is known not to be negative or huge needs no wrapping, and survives being narrowed.

use frit_ir::{Op, OpKind, Region, Value, Values};
use frit_types::{BinaryOp, DType, Direction};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Rewriter;
use crate::fold::{Range, splat_bits};

/// A carry that provably does not wrap around.
pub struct Induction {
    pub carry: usize,
    /// Its values in the loop's body, and after the loop.
    pub inside: Range,
    pub after: Range,
}

/// What a loop does to its carries.
struct Motion {
    /// For each carry: what an iteration adds to each element, if that is bounded.
    steps: Vec<Option<Range>>,
    /// For each carry: what the condition requires it to stay below.
    limits: Vec<Option<i128>>,
    iterations: Option<Range>,
}

impl Rewriter<'_> {
    /// Starts a new body for an old loop, and gives its carries their ranges.
    pub fn enter_body(&mut self, op: &Op, initial: &[Value]) -> Values {
        let (inductions, types) = (self.inductions(op, initial), self.b.types(initial));
        let params = self.b.enter(&types);
        inductions.iter().for_each(|induction| self.b.assume(params[induction.carry], induction.inside));
        params
    }

    pub(super) fn inductions(&self, op: &Op, initial: &[Value]) -> Vec<Induction> {
        let Motion { steps, limits, iterations } = self.motion(op);
        let induction = |carry: usize| {
            let (step, start) = (steps[carry]?, self.b.range(initial[carry]));
            let whole = Range::of_type(self.b.dtype(initial[carry]));
            let counted = iterations.filter(|iterations| iterations.high > 0).map(|iterations| Induction {
                carry,
                inside: start.plus(step.times(Range::between(0, iterations.high - 1))),
                after: start.plus(step.times(iterations)),
            });
            let limited = limits[carry].filter(|_| step.low >= 0).map(|limit| Induction {
                carry,
                inside: Range::between(start.low, limit - 1),
                after: Range::between(start.low, start.high.max(limit - 1 + step.high)),
            });
            let fitting = counted.into_iter().chain(limited);
            let fitting = fitting.filter(|induction| whole.contains(induction.inside.union(induction.after)));
            fitting.min_by_key(|Induction { inside, .. }| inside.high - inside.low)
        };
        (0..initial.len()).filter_map(induction).collect()
    }

    fn motion(&self, op: &Op) -> Motion {
        let (condition, body) = (&op.regions[0], &op.regions[1]);
        let (offsets, limits) = (self.offsets(body), self.limits(condition));
        let step = |(param, result)| offsets.get(result).filter(|(from, _)| from == param).map(|&(_, step)| step);
        let steps: Vec<_> = body.params.iter().zip(&body.results).map(step).collect();
        let limits: Vec<_> = condition.params.iter().map(|param| limits.get(param).copied()).collect();
        let most = |carry: usize| {
            let (step, limit) = (steps[carry].filter(|step| step.low > 0)?, limits[carry]?);
            let (dtype, start) = self.scalar(op.operands[carry])?;
            let most = (limit - dtype.integer(start) + step.low - 1) / step.low;
            (limit - 1 + step.high <= Range::of_type(dtype).high).then_some(most.max(0))
        };
        let iterations = match frit_ir::counter(op, |old| self.scalar(old)) {
            Some(counter) => Some(Range::between(counter.iterations.into(), counter.iterations.into())),
            None => (0..steps.len()).filter_map(most).min().map(|most| Range::between(0, most)),
        };
        Motion { steps, limits, iterations }
    }

    /// For each old integer of a body that is one of its parameters plus a bounded amount, if integers were unlimited:
    /// those two.
    fn offsets(&self, body: &Region) -> FxHashMap<Value, (Value, Range)> {
        let integers = body.params.iter().filter(|&&param| self.source.types[param].dtype.is_integer());
        let mut offsets: FxHashMap<_, _> = integers.map(|&param| (param, (param, Range::between(0, 0)))).collect();
        let mut amounts = FxHashMap::<Value, Range>::default();
        for op in &body.ops {
            let amount = |k: usize| {
                let constant = self.integer(op.operands[k]).map(|number| Range::between(number, number));
                constant.or_else(|| amounts.get(&op.operands[k]).copied())
            };
            let of = |k: usize| offsets.get(&op.operands[k]).copied();
            let found = match op.kind {
                OpKind::Binary(binary @ (BinaryOp::Add | BinaryOp::Subtract)) => {
                    let sign = if binary == BinaryOp::Add { 1 } else { -1 };
                    let moved = |k: usize| {
                        let (from, offset) = of(k).filter(|_| k == 0 || sign > 0)?;
                        Some((from, offset.plus(amount(1 - k)?.times(Range::between(sign, sign)))))
                    };
                    moved(0).or_else(|| moved(1))
                }
                OpKind::Select => of(1).zip(of(2)).filter(|(x, y)| x.0 == y.0).map(|(x, y)| (x.0, x.1.union(y.1))),
                OpKind::While if (0..op.operands.len()).any(|k| of(k).is_some()) => {
                    let Motion { steps, iterations, .. } = self.motion(op);
                    let moved =
                        |k: usize| Some((op.results[k], (of(k)?.0, of(k)?.1.plus(steps[k]?.times(iterations?)))));
                    let moved: Vec<_> = (0..op.results.len()).filter_map(moved).collect();
                    offsets.extend(moved);
                    continue;
                }
                _ => None,
            };
            let bounded = match op.kind {
                OpKind::Convert if self.source.types[op.operands[0]].dtype == DType::Bool => Some(Range::between(0, 1)),
                OpKind::Select => amount(1).zip(amount(2)).map(|(x, y)| x.union(y)),
                _ => None,
            };
            amounts.extend(bounded.map(|bounded| (op.results[0], bounded)));
            offsets.extend(found.map(|found| (op.results[0], found)));
        }
        offsets
    }

    /// For each old integer that a condition requires to be less than something, the most that this can be.
    fn limits(&self, condition: &Region) -> FxHashMap<Value, i128> {
        // A mask requires nothing of all its elements.
        let tests = condition.results.iter().copied().filter(|&test| self.source.types[test].rank() == 0);
        let mut required: FxHashSet<Value> = tests.collect();
        let mut limits = FxHashMap::<Value, i128>::default();
        for op in condition.ops.iter().rev() {
            match (&op.kind, &op.operands[..]) {
                _ if !op.results.iter().any(|result| required.contains(result)) => {}
                (OpKind::Binary(BinaryOp::And), both) => required.extend(both),
                (OpKind::Compare { direction: Direction::Lt, .. }, &[value, limit]) => {
                    let whole = Range::of_type(self.source.types[limit].dtype);
                    let most = match self.scalar(limit) {
                        Some((dtype, bits)) => dtype.integer(bits),
                        None => self.map[limit].map_or(whole, |limit| self.b.range(limit)).high,
                    };
                    limits.entry(value).and_modify(|known| *known = most.min(*known)).or_insert(most);
                }
                _ => {}
            }
        }
        limits
    }

    /// An old value whose elements are all one known integer.
    fn integer(&self, old: Value) -> Option<i128> {
        let bits = self.map[old].map_or_else(|| Some(self.scalars.get(old)?.1), |new| splat_bits(&self.b, new))?;
        Some(self.source.types[old].dtype).filter(|dtype| dtype.is_integer()).map(|dtype| dtype.integer(bits))
    }
}
