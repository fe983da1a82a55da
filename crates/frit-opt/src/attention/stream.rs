//! Writes the passes of a family, and what comes after them.
//!
//! Arithmetic on 16 bits is carried in `f32`, and a total has the axes of the batch, the kept side and any feature, in
//! that order.

use frit_ir::{Author, OpKind, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, UnaryOp};
use rustc_hash::FxHashMap;

use super::band;
use super::bounds::{self, Condition, Interval};
use super::family::Combines;
use super::plan::{FlashPlan, Origin, Pass};
use super::program::Program;
use super::terms::{Axes, Axis, FEATURE, Factor, Form, Guard, Term};
use super::tile::Tile;
use crate::Context;
use crate::builder::Builder;
use crate::rewrite::Rewriter;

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

/// What a pass gives for each row.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Output {
    Total(usize),
    /// How many scores pass a guard of the pass with this first sink.
    Count(usize, Guard),
}

pub struct Writer<'a, 'r> {
    pub rewriter: &'a mut Rewriter<'r>,
    pub plan: &'a FlashPlan,
    pub totals: &'a mut FxHashMap<Output, Plain>,
    pub context: &'a Context<'a>,
}

impl Writer<'_, '_> {
    pub fn result(&mut self, number: usize) -> Value {
        let (sink, way) = (&self.plan.family.sinks[number], &self.plan.ways[number]);
        let Plain { mut value, axes } = self.total(number);
        let rescaled = way.rescaled.as_ref().map(|(pass, guard)| (&self.plan.passes[*pass], guard));
        for (factor, guard) in &way.outer {
            let array = self.array(factor.term());
            let array = if let Some((pass, _)) = rescaled { self.guarded(array, pass, guard) } else { array };
            // A softmax's sum is at least 1, so its reciprocal cannot overflow.
            let sum = self.plan.family.results.get(&factor.term());
            let (op, array) = match factor {
                Factor::Over(_) if sum.is_some_and(|&sum| self.plan.is_normaliser(sum)) => {
                    (BinaryOp::Multiply, reciprocal(&mut self.rewriter.b, array))
                }
                Factor::Over(_) => (BinaryOp::Divide, array),
                _ => (BinaryOp::Multiply, array),
            };
            value = apply(&mut self.rewriter.b, op, value, &axes, array);
        }
        if let Some((pass, guard)) = rescaled {
            // The pass gave no weight to a row of nothing but `-inf`, where the program has `exp(-inf - -inf)`.
            let (peak, scale) = (self.total(pass.sinks[0]), f64::from(self.plan.headroom(number)).exp2());
            let [factor] = (self.rewriter.b)
                .formula([peak.value], |[peak]| [peak.gt(f64::NEG_INFINITY).select(peak.like(scale), f64::NAN)]);
            let factor = self.guarded(Plain { value: factor, ..peak }, pass, guard);
            value = apply(&mut self.rewriter.b, BinaryOp::Multiply, value, &axes, factor);
        }
        let (b, wanted) = (&mut self.rewriter.b, flat(&sink.axes));
        let value = combine_others(b, Plain { value, axes }, &wanted, sink.combines).over(b, &wanted);
        let value = b.reshape(value, &sink.ty.shape);
        b.convert(value, sink.ty.dtype)
    }

    /// A factor, or 1 in the rows where no score passes its guard.
    fn guarded(&mut self, factor: Plain, pass: &Pass, guard: &Guard) -> Plain {
        let Some(Plain { value: count, axes }) = self.totals.get(&Output::Count(pass.sinks[0], guard.clone())) else {
            return factor;
        };
        let b = &mut self.rewriter.b;
        let operands = [*count, factor.over(b, axes)];
        let [value] = b.formula(operands, |[count, factor]| [count.gt(0.0).select(factor, 1.0)]);
        Plain { value, axes: axes.clone() }
    }

    fn total(&mut self, sink: usize) -> Plain {
        if !self.totals.contains_key(&Output::Total(sink)) {
            match self.plan.ways[sink].origin {
                Origin::Pass(pass) => self.pass(&self.plan.passes[pass]),
                Origin::Total(other, array) => {
                    let (Plain { value, axes }, array, b) =
                        (self.total(other), self.array(array), &mut self.rewriter.b);
                    let (value, kept) =
                        (apply(b, BinaryOp::Multiply, value, &axes, array), axes[..axes.len() - 1].to_vec());
                    let total = combine_others(b, Plain { value, axes }, &kept, Combines::Sum);
                    self.totals.insert(Output::Total(sink), total);
                }
            }
        }
        self.totals[&Output::Total(sink)].clone()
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
        let (plan, family, is_simd) = (self.plan, &self.plan.family, self.context.is_simd);
        let (terms, mut arrays, mut inverses) =
            (family.terms.closure(plan.roots(pass)), FxHashMap::default(), FxHashMap::default());
        for &term in &terms {
            match family.terms[term].form {
                Form::Peak(sink) if pass.sinks.contains(&sink) => {}
                Form::Array(..) | Form::Peak(_) => _ = arrays.insert(term, self.array(term)),
                Form::Elementwise(OpKind::Binary(BinaryOp::Divide)) if family.terms[term].dtype.is_float() => {
                    let divisor = family.terms[term].operands[1];
                    if family.is_small(divisor)
                        && matches!(family.terms[divisor].form, Form::Array(..) | Form::Splat(_))
                    {
                        let array = self.array(divisor);
                        inverses.insert(divisor, reciprocal(&mut self.rewriter.b, array));
                    }
                }
                _ => {}
            }
        }
        let (kept, b) = (family.sides[1 - pass.along], &mut self.rewriter.b);
        let check = check(b, plan, pass, &arrays);
        let rows: Vec<Axis> = family.batch.iter().copied().chain([kept]).collect();
        let feature = |term: &Term| {
            arrays.get(term).and_then(|array| array.axes.iter().copied().find(|axis| axis.number == FEATURE))
        };
        let outputs: Vec<(Vec<Axis>, DType)> = (pass.sinks.iter())
            .map(|&number| {
                let sink = &family.sinks[number];
                let partner = if let Combines::Matmul(array, _) = sink.combines { feature(&array) } else { None };
                let axes: Vec<Axis> = rows.iter().copied().chain(partner).collect();
                let is_reused =
                    plan.ways.iter().any(|way| matches!(way.origin, Origin::Total(twin, _) if twin == number));
                let is_final =
                    partner.is_some() && !pass.rescales && !is_reused && flat(&sink.axes).len() == axes.len();
                (axes, if is_final { sink.ty.dtype } else { carried(sink.ty.dtype) })
            })
            .chain(pass.guards.iter().map(|_| (rows.clone(), DType::F32)))
            .collect();
        let Tile { sides: tile, section, by_warpgroups } = Tile::of(plan, pass, &terms, self.context);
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
                check: check.as_ref(),
                tile,
                is_simd,
                section,
                branches: by_warpgroups,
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
        let kind = OpKind::Grid { programs, fresh: (0..types.len()).collect(), author: Author::Attention };
        let results = b.emit(kind, &fresh, vec![body], &types);
        b.loc = outer_loc;
        let totals = results.into_iter().zip(outputs).map(|(value, (axes, _))| Plain { value, axes });
        let counts = pass.guards.iter().map(|guard| Output::Count(pass.sinks[0], guard.clone()));
        self.totals.extend(pass.sinks.iter().map(|&sink| Output::Total(sink)).chain(counts).zip(totals));
    }
}

/// For each member of the batch, when a pass may skip the tiles outside its band. If the pass rescales, that is in rows
/// whose maximum exceeds this number. Otherwise it is a boolean.
fn check(b: &mut Builder, plan: &FlashPlan, pass: &Pass, arrays: &FxHashMap<Term, Plain>) -> Option<Plain> {
    let batch = &plan.family.batch;
    let measure = &mut |b: &mut Builder, term: Term| extremes(b, &arrays[&term], batch);
    let mut checks = vec![];
    for offsets in band::outside(&plan.family, pass.band) {
        let Condition { holds, floor } = bounds::condition(b, (plan, pass), offsets, &sizes(batch), measure)
            .expect("the band was chosen by this condition");
        checks.push(floor.map_or(holds, |floor| {
            b.formula([holds, floor], |[holds, floor]| [holds.select(floor, f64::INFINITY)])[0]
        }));
    }
    let both = if pass.rescales { BinaryOp::Maximum } else { BinaryOp::And };
    Some(Plain { value: checks.into_iter().reduce(|x, y| b.binary(both, x, y))?, axes: batch.clone() })
}

/// An interval that holds an array's elements, for each member of the batch.
fn extremes(b: &mut Builder, array: &Plain, batch: &[Axis]) -> Interval {
    let wide = b.convert(array.value, carried(b.dtype(array.value)));
    let greatest = |b: &mut Builder, value: Value| {
        combine_others(b, Plain { value, axes: array.axes.clone() }, batch, Combines::Maximum(0)).over(b, batch)
    };
    // Of a matmul's factor only the size matters, which takes one reduction.
    let is_factor = array.axes.iter().any(|axis| axis.number == FEATURE);
    let [below, above] = match is_factor {
        true => [b.unary(UnaryOp::Abs, wide); 2],
        false => [b.unary(UnaryOp::Negate, wide), wide],
    };
    let [below, above] = [below, above].map(|value| greatest(b, value));
    [b.unary(UnaryOp::Negate, below), above]
}

fn reciprocal(b: &mut Builder, array: Plain) -> Plain {
    let wide = b.convert(array.value, carried(b.dtype(array.value)));
    let one = b.full_like(wide, 1.0);
    Plain { value: b.binary(BinaryOp::Divide, one, wide), ..array }
}

/// Multiplies or divides a value that has these axes by an array that has some of them.
fn apply(b: &mut Builder, op: BinaryOp, value: Value, axes: &[Axis], array: Plain) -> Value {
    let array = Plain { value: b.convert(array.value, b.dtype(value)), ..array }.over(b, axes);
    b.binary(op, value, array)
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
