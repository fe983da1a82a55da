//! A sort's comparator, applied to whole arrays.

use frit_ir::{OpKind, Region, Value, Values};
use frit_types::Direction;
use smallvec::smallvec;

use crate::builder::Builder;
use crate::fold::splat_bits;

pub(in crate::expand) struct Order<'a> {
    comparator: &'a Region,
    /// Which of the sort's arrays it reads. There is at least one.
    pub keys: Vec<usize>,
    /// The pair of parameters that each key goes to.
    pairs: Vec<usize>,
}

impl<'a> Order<'a> {
    /// Declines a comparator that is not elementwise.
    pub fn of(b: &Builder, comparator: &'a Region) -> Option<Self> {
        let is_read = |param: &Value| {
            comparator.results.contains(param) || comparator.ops.iter().any(|op| op.operands.contains(param))
        };
        let pairs = comparator.params.chunks(2).enumerate();
        let mut keys: Vec<usize> = pairs.filter(|(_, pair)| pair.iter().any(is_read)).map(|(lane, _)| lane).collect();
        keys.extend(keys.is_empty().then_some(0));
        b.can_apply(comparator).then_some(Self { comparator, pairs: keys.clone(), keys })
    }

    /// The same order, for arrays that start with the keys.
    pub fn of_keys(&self) -> Self {
        Self { keys: (0..self.keys.len()).collect(), pairs: self.pairs.clone(), ..*self }
    }

    pub fn keys_of(&self, arrays: &[Value]) -> Values {
        self.keys.iter().map(|&lane| arrays[lane]).collect()
    }

    /// Whether `x` comes strictly before `y`. Each starts with the keys.
    pub fn before(&self, b: &mut Builder, x: &[Value], y: &[Value]) -> Value {
        let mut arguments: Values = smallvec![x[0]; self.comparator.params.len()];
        for (key, pair) in self.pairs.iter().enumerate() {
            (arguments[2 * pair], arguments[2 * pair + 1]) = (x[key], y[key]);
        }
        b.apply(self.comparator, &arguments)[0]
    }

    /// Whether it avoids the two usual ways of being no strict order: putting an element before itself, and having no place
    /// for NaN. What such a sort gives is open, but a network still gives a permutation, where a merge may repeat elements.
    pub fn seems_strict(&self, b: &mut Builder) -> bool {
        let zeros: Values = self.pairs.iter().map(|pair| b.full_like(self.comparator.params[2 * pair], 0.0)).collect();
        let answer = |b: &mut Builder, x: &[Value], y: &[Value]| {
            let answer = self.before(b, x, y);
            splat_bits(b, answer)
        };
        let places_nan = |b: &mut Builder, key: usize| {
            let mut with_nan = zeros.clone();
            with_nan[key] = b.full_like(zeros[key], f64::NAN);
            answer(b, &zeros, &with_nan) != answer(b, &with_nan, &zeros)
        };
        answer(b, &zeros, &zeros) == Some(0)
            && (0..zeros.len()).all(|key| !b.dtype(zeros[key]).is_float() || places_nan(b, key))
    }

    /// Whether it orders all bit patterns of a single array, so that stability cannot be observed.
    pub fn ties_are_identical(&self, b: &Builder) -> bool {
        let Some(test) = b.node(self.comparator.results[0]) else { return false };
        let OpKind::Compare { direction: Direction::Lt | Direction::Gt, total } = test.kind else { return false };
        let (x, y) = (self.comparator.params[0], self.comparator.params[1]);
        let orders: [Values; 2] = [smallvec![x, y], smallvec![y, x]];
        orders.contains(&test.operands) && (total || !b.dtype(x).is_float())
    }
}
