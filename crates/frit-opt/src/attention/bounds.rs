//! Interval arithmetic on the terms of a pass, for the scores on some diagonals.
//!
//! It emits ops, so that an interval can follow from the data. Each end is an array with one element for each member
//! of the batch. What depends on constants alone is folded by the builder.

use frit_ir::{OpKind, Value};
use frit_types::{ArrayType, BinaryOp, DType, Direction, UnaryOp};
use rustc_hash::FxHashMap;

use super::band::{Band, truth};
use super::family::Combines;
use super::plan::{FlashPlan, Pass};
use super::stream::carried;
use super::terms::{FEATURE, Factor, Form, Term};
use crate::builder::Builder;
use crate::fold::{Range, decode};

/// The least and the greatest value.
pub type Interval = [Value; 2];

/// Gives the interval of a term that is an array or a maximum, in its carried type.
pub type Measure<'a> = &'a mut dyn FnMut(&mut Builder, Term) -> Interval;

/// Each result is widened by this share, which is twice the rounding error of `bf16`, the coarsest type.
const SLACK: f64 = 1.0 / 128.0;

/// An exponential, to the base 2 or e, of less than the negative of this is zero.
fn underflow(dtype: DType) -> f64 {
    if dtype == DType::F64 { 1076.0 } else { 151.0 }
}

/// When the scores on some diagonals add nothing to a pass's totals.
#[derive(Clone, Copy)]
pub struct Condition {
    /// A boolean that must be true.
    pub holds: Value,
    /// If the pass finds a maximum: what that must exceed in each row.
    pub floor: Option<Value>,
}

/// `None` if no data can show that the scores add nothing.
pub fn condition(
    b: &mut Builder,
    (plan, pass): (&FlashPlan, &Pass),
    offsets: Band,
    shape: &[usize],
    measure: Measure,
) -> Option<Condition> {
    let holds = b.splat(ArrayType::new(DType::Bool, shape), 1);
    let mut bounds = Bounds { b, plan, pass, offsets, measure, holds, known: FxHashMap::default() };
    let mut floor = None;
    for &number in &pass.sinks {
        let sink = &plan.family.sinks[number];
        if let Combines::Maximum(_) = sink.combines {
            let [_, high] = bounds.term(sink.term)?;
            let margin = underflow(bounds.b.dtype(high));
            floor = Some(bounds.b.formula([high], |[high]| [high + margin])[0]);
            continue;
        }
        let [low, high] = bounds.product(&plan.ways[number].inner, carried(sink.ty.dtype))?;
        let [is_zero] = bounds.b.formula([low, high], |[low, high]| [low.eq(0.0) & high.eq(0.0)]);
        bounds.require(is_zero);
        if let Combines::Matmul(partner, _) = sink.combines {
            // Zero times an infinity is NaN.
            bounds.magnitude(partner)?;
        }
    }
    Some(Condition { holds: bounds.holds, floor })
}

struct Bounds<'a> {
    b: &'a mut Builder,
    plan: &'a FlashPlan,
    pass: &'a Pass,
    offsets: Band,
    measure: Measure<'a>,
    /// What the intervals rest on. It includes that each ends below infinity, and so no term is NaN.
    holds: Value,
    known: FxHashMap<Term, Interval>,
}

impl Bounds<'_> {
    fn require(&mut self, condition: Value) {
        self.holds = self.b.binary(BinaryOp::And, self.holds, condition);
    }

    fn require_below(&mut self, x: Value, limit: f64) {
        let limit = self.b.full_like(x, limit);
        let is_below = self.b.compare(Direction::Lt, x, limit);
        self.require(is_below);
    }

    fn constant(&mut self, dtype: DType, ends: [f64; 2]) -> Interval {
        let zero = self.b.splat(self.b.ty(self.holds).with_dtype(dtype), 0);
        ends.map(|end| self.b.full_like(zero, end))
    }

    fn widened(&mut self, [low, high]: Interval) -> Interval {
        self.require_below(high, f64::INFINITY);
        self.b.formula([low, high], |[low, high]| {
            let [less, more] = [1.0 - SLACK, 1.0 + SLACK];
            [(low * less).min(low * more), (high * less).binary(BinaryOp::Maximum, high * more)]
        })
    }

    fn hull(&mut self, x: Interval, y: Interval) -> Interval {
        [self.b.binary(BinaryOp::Minimum, x[0], y[0]), self.b.binary(BinaryOp::Maximum, x[1], y[1])]
    }

    fn multiply(&mut self, x: Interval, y: Interval) -> Interval {
        let [a, b] = x.map(|x| {
            let [p, q] = y.map(|y| self.b.binary(BinaryOp::Multiply, x, y));
            self.hull([p, p], [q, q])
        });
        let product = self.hull(a, b);
        self.widened(product)
    }

    fn divide(&mut self, x: Interval, y: Interval) -> Interval {
        let [excludes_zero, low, high] =
            self.b.formula(y, |[low, high]| [low.gt(0.0) | high.lt(0.0), low.like(1.0) / high, low.like(1.0) / low]);
        self.require(excludes_zero);
        self.multiply(x, [low, high])
    }

    /// The greatest absolute value of a factor of a product, which must be finite.
    fn magnitude(&mut self, term: Term) -> Option<Value> {
        self.term(term).map(|[_, high]| high)
    }

    /// As [`super::program::Program::product`] computes it.
    fn product(&mut self, factors: &[Factor], dtype: DType) -> Option<Interval> {
        let (family, offsets) = (&self.plan.family, self.offsets);
        let is_false = |factor: &Factor| matches!(*factor, Factor::If(term, wanted) if truth(family, term, offsets) == Some(!wanted));
        let (first, start) = factors.iter().rposition(is_false).map_or((0, 1.0), |place| (place + 1, 0.0));
        let mut product = self.constant(dtype, [start; 2]);
        for &factor in &factors[first..] {
            let x = match factor {
                Factor::If(..) => self.constant(dtype, [0.0, 1.0]),
                _ => self.term(factor.term())?.map(|end| self.b.convert(end, dtype)),
            };
            product = if let Factor::Over(_) = factor { self.divide(product, x) } else { self.multiply(product, x) };
        }
        Some(product)
    }

    fn term(&mut self, term: Term) -> Option<Interval> {
        if let Some(&interval) = self.known.get(&term) {
            return Some(interval);
        }
        let family = &self.plan.family;
        let (node, dtype) = (&family.terms[term], carried(family.terms[term].dtype));
        let interval = match &node.form {
            &Form::Splat(bits) => self.constant(dtype, [decode(node.dtype, bits); 2]),
            Form::Iota(side) => self.constant(dtype, [0.0, side.size as f64]),
            // To read an array as large as the scores would cost more than it can save.
            Form::Array(..) if (node.axes & !(1 << FEATURE)).count_ones() as usize == family.batch.len() + 2 => {
                return None;
            }
            Form::Array(..) | Form::Peak(_) => (self.measure)(self.b, term),
            Form::Matmul(_) => {
                let Form::Array(_, axes) = &family.terms[node.operands[0]].form else { return None };
                let features = axes.iter().flatten().find(|axis| axis.number == FEATURE)?.size as f64;
                let sizes = [self.magnitude(node.operands[0])?, self.magnitude(node.operands[1])?];
                let sizes = sizes.map(|size| self.b.convert(size, dtype));
                let product = self.b.formula(sizes, |[x, y]| [-(x * y * features), x * y * features]);
                self.widened(product)
            }
            Form::Elementwise(kind) => self.elementwise(term, kind, &node.operands, dtype)?,
        };
        self.require_below(interval[1], f64::INFINITY);
        self.known.insert(term, interval);
        Some(interval)
    }

    fn elementwise(&mut self, term: Term, kind: &OpKind, operands: &[Term], dtype: DType) -> Option<Interval> {
        let (plan, family) = (self.plan, &self.plan.family);
        Some(match (kind, operands) {
            (OpKind::Select, &[condition, x, y]) => match truth(family, condition, self.offsets) {
                Some(holds) => self.term(if holds { x } else { y })?,
                None => {
                    let (x, y) = (self.term(x)?, self.term(y)?);
                    self.hull(x, y)
                }
            },
            (OpKind::Convert, &[x]) if family.terms[x].dtype.is_float() => {
                let x = self.term(x)?.map(|end| {
                    let rounded = self.b.convert(end, family.terms[term].dtype);
                    self.b.convert(rounded, dtype)
                });
                self.widened(x)
            }
            (OpKind::Convert, &[x]) => {
                let Range { low, high } = Range::of_type(family.terms[x].dtype);
                let known = truth(family, x, self.offsets).map(|holds| [f64::from(holds); 2]);
                self.constant(dtype, known.unwrap_or([low as f64, high as f64]))
            }
            (OpKind::Unary(UnaryOp::Exp | UnaryOp::Exp2), &[x]) => {
                // The distance from the pass's own maximum is what the floor is for.
                if !plan.peak_of(term).is_some_and(|peak| self.pass.sinks.contains(&peak)) {
                    let [_, high] = self.term(x)?;
                    self.require_below(high, -underflow(dtype));
                }
                self.constant(dtype, [0.0; 2])
            }
            (OpKind::Unary(UnaryOp::Tanh), &[x]) => self.term(x).map(|_| self.constant(dtype, [-1.0, 1.0]))?,
            (OpKind::Unary(UnaryOp::Negate), &[x]) => {
                let x = self.term(x)?;
                self.b.formula(x, |[low, high]| [-high, -low])
            }
            (&OpKind::Binary(op), &[x, y]) => {
                let (x, y) = (self.term(x)?, self.term(y)?);
                match op {
                    BinaryOp::Multiply => self.multiply(x, y),
                    BinaryOp::Divide => self.divide(x, y),
                    BinaryOp::Minimum | BinaryOp::Maximum => [0, 1].map(|end| self.b.binary(op, x[end], y[end])),
                    BinaryOp::Add | BinaryOp::Subtract => {
                        let y = if op == BinaryOp::Add { y } else { [y[1], y[0]] };
                        let sum = [0, 1].map(|end| self.b.binary(op, x[end], y[end]));
                        self.widened(sum)
                    }
                    _ => return None,
                }
            }
            _ => return None,
        })
    }
}
