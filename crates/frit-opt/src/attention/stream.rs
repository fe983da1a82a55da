//! Writes the passes of a family, and what comes after them.
//!
//! Arithmetic on 16 bits is carried in `f32`, and a total has the axes of the batch, the kept side and any feature, in
//! that order.

use frit_ir::{OpKind, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction};
use rustc_hash::FxHashMap;

use super::family::Combines;
use super::plan::{Origin, Pass, Plan};
use super::program::Program;
use super::terms::{Axes, Axis, FEATURE, Factor, Form, Term};
use crate::builder::Builder;
use crate::rewrite::Rewriter;

/// A program's rows and the columns of a step, and less of each if its arrays are so wide that registers would run out.
const TILES: [(usize, [usize; 2]); 3] = [(200, [128, 64]), (400, [64, 64]), (usize::MAX, [64, 32])];

pub fn carried(dtype: DType) -> DType {
    if dtype.is_float() && dtype.bits() < 32 { DType::F32 } else { dtype }
}

fn sizes(axes: &[Axis]) -> Dims {
    axes.iter().map(|axis| axis.size).collect()
}

/// An array with one dimension for each of its axes.
#[derive(Clone)]
pub struct Plain {
    pub value: Value,
    pub axes: Vec<Axis>,
}

impl Plain {
    /// Spread over other axes, among which are all of its own.
    fn over(&self, b: &mut Builder, axes: &[Axis]) -> Value {
        let places: Vec<_> = self.axes.iter().map(|own| axes.iter().position(|axis| axis == own)).collect();
        b.arrange(self.value, &places, &sizes(axes))
    }
}

pub struct Writer<'a, 'r> {
    pub rewriter: &'a mut Rewriter<'r>,
    pub plan: &'a Plan,
    pub totals: &'a mut FxHashMap<usize, Plain>,
}

impl Writer<'_, '_> {
    pub fn result(&mut self, number: usize) -> Value {
        let (sink, Plain { mut value, axes }) = (&self.plan.family.sinks[number], self.total(number));
        let total = value;
        for &factor in &self.plan.ways[number].outer {
            let (array, b) = (self.array(factor.term()), &mut self.rewriter.b);
            let array = Plain { value: b.convert(array.value, b.dtype(value)), ..array }.over(b, &axes);
            value = b.binary(
                if matches!(factor, Factor::Over(_)) { BinaryOp::Divide } else { BinaryOp::Multiply },
                value,
                array,
            );
        }
        // Where a select has left nothing of a row, it has also kept away the division by that row's sum of zero.
        if value != total && self.plan.ways[number].inner.iter().any(|factor| matches!(factor, Factor::If(..))) {
            let b = &mut self.rewriter.b;
            let zero = b.full_like(total, 0.0);
            let is_empty = b.compare(Direction::Eq, total, zero);
            value = b.select(is_empty, zero, value);
        }
        let (b, wanted) = (&mut self.rewriter.b, flat(&sink.axes));
        let value = combine_others(b, Plain { value, axes }, &wanted, sink.combines).over(b, &wanted);
        let value = b.reshape(value, &sink.ty.shape);
        b.convert(value, sink.ty.dtype)
    }

    fn total(&mut self, sink: usize) -> Plain {
        if !self.totals.contains_key(&sink) {
            match self.plan.ways[sink].origin {
                Origin::Pass(pass) => self.pass(&self.plan.passes[pass]),
                Origin::Total(other, array) => {
                    let (Plain { value, axes }, array, b) =
                        (self.total(other), self.array(array), &mut self.rewriter.b);
                    let array = Plain { value: b.convert(array.value, b.dtype(value)), ..array }.over(b, &axes);
                    let (value, kept) = (b.binary(BinaryOp::Multiply, value, array), axes[..axes.len() - 1].to_vec());
                    self.totals.insert(sink, combine_others(b, Plain { value, axes }, &kept, Combines::Sum));
                }
            }
        }
        self.totals[&sink].clone()
    }

    /// A term that is not computed from others.
    fn array(&mut self, term: Term) -> Plain {
        let node = &self.plan.family.terms[term];
        match &node.form {
            Form::Array(old, axes) => {
                let (value, axes) = (self.rewriter.value(*old), flat(axes));
                Plain { value: self.rewriter.b.reshape(value, &sizes(&axes)), axes }
            }
            &Form::Peak(sink) => self.total(sink),
            &Form::Splat(bits) => {
                Plain { value: self.rewriter.b.splat(ArrayType::scalar(node.dtype), bits), axes: vec![] }
            }
            _ => unreachable!("the term has operands"),
        }
    }

    fn pass(&mut self, pass: &Pass) {
        let (plan, family) = (self.plan, &self.plan.family);
        let (terms, mut arrays, mut inverses) =
            (family.terms.closure(plan.roots(pass)), FxHashMap::default(), FxHashMap::default());
        for &term in &terms {
            match family.terms[term].form {
                Form::Peak(sink) if pass.sinks.contains(&sink) => {}
                Form::Array(..) | Form::Peak(_) => _ = arrays.insert(term, self.array(term)),
                Form::Elementwise(OpKind::Binary(BinaryOp::Divide)) if family.terms[term].dtype.is_float() => {
                    let divisor = family.terms[term].operands[1];
                    let is_small = family.sides.iter().any(|side| family.terms[divisor].axes & 1 << side.number == 0);
                    if is_small && matches!(family.terms[divisor].form, Form::Array(..) | Form::Splat(_)) {
                        let (array, b) = (self.array(divisor), &mut self.rewriter.b);
                        let wide = b.convert(array.value, carried(b.dtype(array.value)));
                        let one = b.full_like(wide, 1.0);
                        inverses.insert(divisor, Plain { value: b.binary(BinaryOp::Divide, one, wide), ..array });
                    }
                }
                _ => {}
            }
        }
        let (kept, b) = (family.sides[1 - pass.along], &mut self.rewriter.b);
        let feature = |term: &Term| {
            arrays.get(term).and_then(|array| array.axes.iter().copied().find(|axis| axis.number == FEATURE))
        };
        let outputs: Vec<(Vec<Axis>, DType)> = (pass.sinks.iter())
            .map(|&number| {
                let sink = &family.sinks[number];
                let partner = if let Combines::Product(array, _) = sink.combines { feature(&array) } else { None };
                let axes: Vec<Axis> = family.batch.iter().copied().chain([kept]).chain(partner).collect();
                let is_final = partner.is_some() && !pass.rescales && flat(&sink.axes).len() == axes.len();
                (axes, if is_final { sink.ty.dtype } else { carried(sink.ty.dtype) })
            })
            .collect();
        let width: usize = terms.iter().filter_map(feature).map(|axis| axis.size).sum();
        let tile = TILES.iter().find(|(widest, _)| width <= *widest).map_or(TILES[0].1, |entry| entry.1);
        let tile = [tile[0].min(kept.size.next_multiple_of(64)), tile[1]];

        let types: Vec<ArrayType> = outputs.iter().map(|(axes, dtype)| ArrayType::new(*dtype, &sizes(axes))).collect();
        let (fresh, outer_loc): (Values, _) =
            (types.iter().map(|ty| b.splat(ty.clone(), 0)).collect(), std::mem::replace(&mut b.loc, family.loc));
        let body = b.region(&[&[ArrayType::scalar(DType::I32)], &types[..]].concat(), |b, params| {
            let mut program = Program {
                b,
                plan,
                pass,
                arrays: &arrays,
                inverses: &inverses,
                tile,
                starts: FxHashMap::default(),
                made: FxHashMap::default(),
                peak: None,
            };
            let totals = program.run(params[0], &terms, &outputs);
            let stores = totals.into_iter().zip(&params[1..]).zip(&outputs);
            stores
                .map(|((total, &value), (axes, _))| program.store(&Plain { value, axes: axes.clone() }, total))
                .collect()
        });
        let programs = sizes(&family.batch).iter().product::<usize>() * kept.size.div_ceil(tile[0]);
        let results = b.emit(OpKind::Grid { programs, fresh: (0..types.len()).collect() }, &fresh, vec![body], &types);
        b.loc = outer_loc;
        let totals = results.into_iter().zip(outputs).map(|(value, (axes, _))| Plain { value, axes });
        self.totals.extend(pass.sinks.iter().copied().zip(totals));
    }
}

fn flat(axes: &Axes) -> Vec<Axis> {
    axes.iter().flatten().copied().collect()
}

/// Combines along the axes that are not `kept`.
fn combine_others(b: &mut Builder, array: Plain, kept: &[Axis], combines: Combines) -> Plain {
    let dims: Dims = (0..array.axes.len()).filter(|&dim| !kept.contains(&array.axes[dim])).collect();
    if dims.is_empty() {
        return array;
    }
    Plain {
        value: combine(b, array.value, &dims, combines),
        axes: array.axes.into_iter().filter(|axis| kept.contains(axis)).collect(),
    }
}

pub fn combine(b: &mut Builder, value: Value, dims: &[usize], combines: Combines) -> Value {
    let (op, dtype) = (combiner(combines), b.dtype(value));
    let zero = b.splat(ArrayType::scalar(dtype), 0);
    let (initial, combiner) = (b.full_like(zero, op.1), b.combiner(op.0, dtype));
    b.reduce(&[value], &[initial], dims, combiner)[0]
}

/// The operation, and the number that it passes over.
pub fn combiner(combines: Combines) -> (BinaryOp, f64) {
    if matches!(combines, Combines::Maximum(_)) { (BinaryOp::Maximum, f64::NEG_INFINITY) } else { (BinaryOp::Add, 0.0) }
}
