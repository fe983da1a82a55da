//! Counted loops, and the *scan arrays* that they go through: arrays of which each iteration reads or writes one
//! *layer*.

use frit_ir::{Counter, Op, OpKind, Region, Value};
use frit_types::{BinaryOp, DType};

use crate::fold::Range;
use crate::survey::Survey;

/// The longest chain of sums that an index is followed through.
const MAX_DEPTH: usize = 6;

pub(super) struct Counted<'p> {
    pub survey: &'p Survey<'p>,
    pub op: &'p Op,
    pub body: &'p Region,
    pub counter: Counter,
}

/// The layers of a scan array that a loop visits: along `dim`, from `first` on, upwards or downwards.
#[derive(Clone, Copy)]
pub(super) struct Layers {
    pub dim: usize,
    pub first: usize,
    pub downwards: bool,
}

impl<'p> Counted<'p> {
    pub fn of(survey: &'p Survey<'p>, op: &'p Op) -> Option<Self> {
        let counter = survey.counter(op).filter(|counter| (2..1 << 31).contains(&counter.iterations))?;
        Some(Self { survey, op, body: &op.regions[1], counter })
    }

    pub fn iterations(&self) -> usize {
        self.counter.iterations as usize
    }

    /// The update that writes a layer of a carry in each iteration, if nothing else in the loop looks at that carry.
    pub fn output(&self, carry: usize) -> Option<(&'p Op, Layers)> {
        let update = self.sole_update(carry)?;
        Some((update, self.layers(update.results[0], update.operands[1], &update.operands[2..])?))
    }

    /// For a carry that the loop writes a layer or several at a time, and does not read: the update, the dimension, and
    /// the layers that it writes.
    pub fn written(&self, carry: usize) -> Option<(&'p Op, usize, std::ops::Range<usize>)> {
        let update = self.sole_update(carry)?;
        let (layers, length) = self.runs(update.results[0], update.operands[1], &update.operands[2..])?;
        let first = layers.first - if layers.downwards { length * (self.iterations() - 1) } else { 0 };
        Some((update, layers.dim, first..first + length * self.iterations()))
    }

    fn sole_update(&self, carry: usize) -> Option<&'p Op> {
        let (survey, next) = (self.survey, self.body.results[carry]);
        let update = survey.definition(next).filter(|op| op.kind == OpKind::DynamicUpdateSlice)?;
        (update.operands[0] == self.body.params[carry] && survey.uses[next] == 1 && self.is_used_once(carry))
            .then_some(update)
    }

    pub fn is_used_once(&self, carry: usize) -> bool {
        self.survey.uses[self.body.params[carry]] == 1 && self.survey.uses[self.op.regions[0].params[carry]] == 0
    }

    /// The layers that a window of a scan array is, if it moves by one in each iteration and stays in bounds.
    pub fn layers(&self, scan_array: Value, window: Value, starts: &[Value]) -> Option<Layers> {
        self.runs(scan_array, window, starts).filter(|&(_, length)| length == 1).map(|(layers, _)| layers)
    }

    /// The same for a window that moves by its own length, which it also gives.
    fn runs(&self, scan_array: Value, window: Value, starts: &[Value]) -> Option<(Layers, usize)> {
        let (whole, window) = (&self.survey.types[scan_array].shape, &self.survey.types[window].shape);
        let mut partial = (0..whole.len()).filter(|&dim| window[dim] != whole[dim]);
        let (Some(dim), None) = (partial.next(), partial.next()) else { return None };
        let (first, step) = self.progression(starts[dim], MAX_DEPTH)?;
        let visited = Range::between(first, first + step * (self.iterations() as i128 - 1));
        let bounds = [
            Range::between(0, (whole[dim] - window[dim]) as i128),
            Range::of_type(self.survey.types[starts[dim]].dtype),
        ];
        let fits = step.abs() == window[dim] as i128 && bounds.iter().all(|bounds| bounds.contains(visited));
        fits.then_some((Layers { dim, first: first as usize, downwards: step < 0 }, window[dim]))
    }

    /// An integer's value in the first iteration, and what each iteration adds to it.
    fn progression(&self, value: Value, depth: usize) -> Option<(i128, i128)> {
        if value == self.body.params[self.counter.carry] {
            return Some((self.counter.start, self.counter.step));
        }
        if let Some((dtype, bits)) = self.survey.splat(value) {
            return Some((dtype.integer(bits), 0));
        }
        let op = self.survey.definition(value)?;
        let operand = |k: usize| self.progression(op.operands[k], depth.checked_sub(1)?);
        // Only a value that never wraps around is the same in a wider type, or small enough to multiply.
        let exact = |k: usize| {
            let dtype = Some(self.survey.types[op.operands[k]].dtype).filter(|dtype| dtype.is_integer())?;
            let (first, step) = operand(k)?;
            let visited = Range::between(first, first.checked_add(step.checked_mul(self.iterations() as i128 - 1)?)?);
            [DType::I32, dtype].iter().all(|&dtype| Range::of_type(dtype).contains(visited)).then_some((first, step))
        };
        let sign = match op.kind {
            OpKind::Binary(BinaryOp::Add) => 1,
            OpKind::Binary(BinaryOp::Subtract) => -1,
            OpKind::Binary(BinaryOp::Multiply) => {
                let ((first, step), (factor, 0)) = (exact(0)?, exact(1)?) else { return None };
                return Some((first * factor, step * factor));
            }
            OpKind::Convert => return exact(0),
            _ => return None,
        };
        let [x, y] = [0, 1].map(operand);
        x.zip(y).map(|(x, y)| (x.0 + sign * y.0, x.1 + sign * y.1))
    }
}
