//! A sort's comparator, applied to whole arrays.

use frit_ir::{OpKind, Region, Value, Values};
use frit_types::{BinaryOp, Class, DType, Direction, UnaryOp};
use smallvec::smallvec;

use crate::builder::Builder;
use crate::fold::{encode, splat_bits};

pub(in crate::expand) struct Order<'a> {
    comparator: &'a Region,
    /// Which of the sort's arrays it reads. There is at least one.
    pub keys: Vec<usize>,
    /// The pair of parameters that each key goes to.
    pairs: Vec<usize>,
}

/// An order of one key that unsigned integers can stand for.
#[derive(Clone, Copy)]
pub(in crate::expand) struct Ranking {
    is_descending: bool,
    /// Whether the two zeros tie, and all NaNs tie after everything else. Otherwise floats have their total order.
    is_nan_last: bool,
}

impl Ranking {
    /// The bits of a key that no other comes after.
    pub fn last(self, dtype: DType) -> u64 {
        let (all, sign) = (u64::MAX >> (64 - dtype.bits()), 1 << (dtype.bits() - 1));
        match (dtype.class(), self.is_descending) {
            (Class::Float, true) if self.is_nan_last => encode(dtype, f64::NEG_INFINITY),
            (Class::Float | Class::Signed, false) => all ^ sign,
            (Class::Signed, true) => sign,
            (Class::Float, true) | (_, false) => all,
            (_, true) => 0,
        }
    }

    /// Integers that rise as the keys come later. No more of their low bits differ than the keys have.
    pub fn ranks(self, b: &mut Builder, keys: Value) -> Value {
        let dtype = b.dtype(keys);
        let (wide, sign) = (if dtype.bits() == 64 { DType::U64 } else { DType::U32 }, 1i64 << (dtype.bits() - 1));
        let all = sign.wrapping_sub(1) | sign;
        b.formula([keys], |[key]| {
            let rank = match dtype.class() {
                Class::Float => {
                    let bits = key.bitcast(if dtype.bits() == 16 { DType::U16 } else { wide }).to(wide);
                    let rank = bits.ge(sign).select(bits ^ all, bits ^ sign);
                    if self.is_nan_last { rank.unless(key.eq(0.0), sign).unless(key.is_nan(), all) } else { rank }
                }
                Class::Signed => (key.to(wide) ^ sign) & all,
                _ => key.to(wide),
            };
            [if self.is_descending { rank ^ all } else { rank }]
        })[0]
    }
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

    /// Whether it avoids the two usual ways of being no strict order: putting an element before itself, and having no
    /// place for NaN. What such a sort gives is open, but a network still gives a permutation, where a merge may repeat
    /// elements.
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
        self.ranking(b).is_some_and(|ranking| !ranking.is_nan_last)
    }

    pub fn ranking(&self, b: &Builder) -> Option<Ranking> {
        let (&[pair], result) = (&self.pairs[..], self.comparator.results[0]) else { return None };
        let (x, y) = (self.comparator.params[2 * pair], self.comparator.params[2 * pair + 1]);
        let is = |value: Value, kind: OpKind, operands: &[Value]| {
            b.node(value).is_some_and(|node| node.kind == kind && node.operands[..] == *operands)
        };
        let compares =
            |value, direction, total, operands: [Value; 2]| is(value, OpKind::Compare { direction, total }, &operands);
        let is_float = b.dtype(x).is_float();
        [(false, x, y), (true, y, x)].into_iter().find_map(|(is_descending, low, high)| {
            if compares(result, Direction::Lt, is_float, [low, high])
                || compares(result, Direction::Gt, is_float, [high, low])
            {
                return Some(Ranking { is_descending, is_nan_last: false });
            }
            // `!(low >= high) & (low == low)`, which is what `fold::with_nan_last` makes of JAX's comparator.
            let both = b.node(result).filter(|node| node.kind == OpKind::Binary(BinaryOp::And))?;
            let is_below = |&value: &Value| {
                let negation = b.node(value).filter(|node| node.kind == OpKind::Unary(UnaryOp::Not));
                negation.is_some_and(|node| compares(node.operands[0], Direction::Ge, false, [low, high]))
            };
            let is_number = |&value: &Value| compares(value, Direction::Eq, false, [low, low]);
            let fits = both.operands.iter().any(is_below) && both.operands.iter().any(is_number);
            fits.then_some(Ranking { is_descending, is_nan_last: true })
        })
    }
}
