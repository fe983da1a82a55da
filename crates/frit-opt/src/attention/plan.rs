//! Gathers a family's sinks into as few passes as their dependences allow. Two identities help.
//!
//! A sum or matmul that is proportional to `exp(x - max(x))` needs no pass after that of the maximum. It uses the
//! maximum *so far*, and is rescaled when that grows. Its factors that do not change along a row, such as the division
//! by a softmax's sum, are applied afterwards. That changes the size of the weights, so it is not done where they are
//! rounded to `f16` and might leave its narrow range.
//!
//! And the sum along a row of `w * (a bᵀ)` is the sum along a row of `a * (w b)`. In a gradient, `w b` is the forward
//! result, so that sum needs no pass at all.

use frit_ir::{OpKind, Region, Value};
use frit_types::{BinaryOp, DType, UnaryOp};
use rustc_hash::FxHashMap;

use super::band::{self, Band};
use super::family::{Combines, Family};
use super::rounding::Rounding;
use super::terms::{FEATURE, Factor, Form, Guard, Term};
use crate::fold::decode;

/// Constants up to this, such as dropout's, may be applied after weights are rounded to `f16`. A weight is then at most
/// four bits nearer to underflow than in the program as written, which loses as many in any row of 16 similar keys.
const MAX_GAIN: f64 = 16.0;

pub struct FlashPlan {
    pub family: Family,
    pub passes: Vec<Pass>,
    /// For each sink.
    pub ways: Vec<Way>,
    pub rounding: Rounding,
}

pub struct Pass {
    pub along: usize,
    pub sinks: Vec<usize>,
    /// Whether the first sink is a maximum that the others use as it grows.
    pub rescales: bool,
    /// It counts, in each row, the scores that pass each of these.
    pub guards: Vec<Guard>,
    pub band: Band,
}

/// A sink is the `outer` factors times its *total*, which comes from the product of the `inner` ones.
pub struct Way {
    pub inner: Vec<Factor>,
    /// A factor is left out of a row in which no score passes its guard.
    pub outer: Vec<(Factor, Guard)>,
    pub origin: Origin,
    /// If the total comes from a pass that rescales: that pass, and the guard of the exponential.
    pub rescaled: Option<(usize, Guard)>,
}

#[derive(Clone, Copy)]
pub enum Origin {
    Pass(usize),
    /// The total of another sink, times an array and summed along their feature.
    Total(usize, Term),
}

impl FlashPlan {
    /// Sinks share a pass only while they add up no more than `widest` features.
    pub fn of(region: &Region, family: Family, widest: usize) -> Self {
        let mut plan = Self { rounding: Rounding::of(&family), family, passes: vec![], ways: vec![] };
        let depends = dependences(region, &plan.family);
        for sink in 0..plan.family.sinks.len() {
            let way = plan.shortcut(sink, &depends).unwrap_or_else(|| {
                let inner = vec![Factor::Times(plan.family.sinks[sink].term)];
                Way { inner, outer: vec![], origin: plan.plain(sink, &depends, widest), rescaled: None }
            });
            if let Origin::Pass(pass) = way.origin {
                plan.passes[pass].sinks.push(sink);
            }
            if let Some((pass, own)) = &way.rescaled {
                let guards = &mut plan.passes[*pass].guards;
                guards.extend(way.outer.iter().map(|(_, guard)| guard).chain([own]).filter(|g| !g.is_empty()).cloned());
                guards.sort_unstable();
                guards.dedup();
            }
            plan.ways.push(way);
        }
        for number in 0..plan.passes.len() {
            plan.passes[number].band = band::find(&plan, &plan.passes[number]);
        }
        plan
    }

    /// A way that needs no pass of its own.
    fn shortcut(&self, number: usize, depends: &FxHashMap<Value, u64>) -> Option<Way> {
        let (sink, terms) = (&self.family.sinks[number], &self.family.terms);
        let along = 1 << self.family.sides[sink.along].number;
        let varies = |(factor, _): &(Factor, Guard)| terms[factor.term()].axes & along != 0 || factor.is_condition();
        let (guarded, mut outer): (Vec<_>, Vec<_>) = terms.factors(sink.term).into_iter().partition(varies);
        let is_leaf = |factor: Factor| matches!(terms[factor.term()].form, Form::Array(..) | Form::Splat(_));
        if matches!(sink.combines, Combines::Maximum(_)) || !outer.iter().all(|&(factor, _)| is_leaf(factor)) {
            return None;
        }
        for (factor, guard) in &mut outer {
            if self.gain(*factor).is_some_and(f64::is_finite) {
                guard.clear();
            }
        }
        let inner: Vec<Factor> = guarded.iter().map(|&(factor, _)| factor).collect();
        let (origin, pass) = match self.derived(number, &inner) {
            Some((twin, array)) => {
                (Origin::Total(twin, array), self.ways[twin].rescaled.as_ref().map(|(pass, _)| *pass))
            }
            None => {
                let pass =
                    self.rescaled(number, &inner, depends).filter(|_| self.keeps_range(number, &inner, &outer))?;
                (Origin::Pass(pass), Some(pass))
            }
        };
        let weights = guarded.into_iter().find(|&(factor, _)| self.peak_in(factor).is_some());
        let rescaled = pass.zip(weights.map(|(_, guard)| guard));
        (rescaled.is_some() || outer.iter().all(|(_, guard)| guard.is_empty())).then_some(Way {
            inner,
            outer,
            origin,
            rescaled,
        })
    }

    /// What a constant factor multiplies by.
    fn gain(&self, factor: Factor) -> Option<f64> {
        let node = &self.family.terms[factor.term()];
        let Form::Splat(bits) = node.form else { return None };
        let size = decode(node.dtype, bits).abs();
        Some(if let Factor::Over(_) = factor { size.recip() } else { size })
    }

    /// Whether some factors are the weights of a softmax before they are normalised, so that the largest in a row is 1.
    fn are_weights(&self, factors: &[Factor]) -> bool {
        let (terms, sinks) = (&self.family.terms, &self.family.sinks);
        let is_lowest = |dtype: DType, bits: u64| decode(dtype, bits) == f64::NEG_INFINITY;
        let Some(peak) = factors.iter().find_map(|&factor| self.peak_in(factor)) else { return false };
        let is_own_mask = |factor: &Factor| match (terms.op(sinks[peak].term), *factor) {
            (Some((OpKind::Select, &[mask, x, y])), Factor::If(condition, holds)) if mask == condition => {
                let fill = &terms[if holds { y } else { x }];
                matches!(fill.form, Form::Splat(bits) if is_lowest(fill.dtype, bits))
            }
            _ => false,
        };
        matches!(sinks[peak].combines, Combines::Maximum(initial) if is_lowest(sinks[peak].ty.dtype, initial))
            && factors.iter().filter(|factor| !is_own_mask(factor)).count() == 1
    }

    /// Whether a sink is the sum by which a softmax divides, which is at least 1.
    pub fn is_normaliser(&self, sink: usize) -> bool {
        let way = &self.ways[sink];
        self.family.sinks[sink].combines == Combines::Sum && way.outer.is_empty() && self.are_weights(&way.inner)
    }

    fn rounds_to_f16(&self, sink: usize) -> bool {
        self.partner(sink).is_some_and(|partner| self.family.terms[partner].dtype == DType::F16)
    }

    /// Whether the product of the inner factors fits its type as well as the whole term does.
    fn keeps_range(&self, sink: usize, inner: &[Factor], outer: &[(Factor, Guard)]) -> bool {
        if !self.rounds_to_f16(sink) || self.are_weights(inner) {
            return true;
        }
        let gain = |&(factor, _): &(Factor, Guard)| match (factor, self.family.results.get(&factor.term())) {
            (Factor::Over(_), Some(&sum)) if self.is_normaliser(sum) => 1.0,
            _ => self.gain(factor).unwrap_or(f64::INFINITY),
        };
        inner.iter().filter(|factor| !factor.is_condition()).count() == 1
            && outer.iter().map(gain).product::<f64>() <= MAX_GAIN
    }

    /// The weights of a rescaled total are divided by 2 to this power, so that it overflows only if one of its terms
    /// does. There is no range to spare in `f16`, nor where all the weights that count may be tiny.
    pub fn headroom(&self, sink: usize) -> u32 {
        let pass = match self.ways[sink].origin {
            Origin::Pass(pass) => &self.passes[pass],
            Origin::Total(twin, _) => return self.headroom(twin),
        };
        let any = |test: fn(&Self, usize) -> bool| pass.sinks.iter().any(|&sink| test(self, sink));
        // A sum of weights alone needs none, and so takes the weights that another sink has.
        let is_narrow = self.rounds_to_f16(sink) || self.is_normaliser(sink) && any(Self::rounds_to_f16);
        if any(Self::is_normaliser) && !is_narrow { self.family.sides[pass.along].size.ilog2() + 1 } else { 0 }
    }

    /// The array that a sink multiplies by.
    fn partner(&self, sink: usize) -> Option<Term> {
        if let Combines::Matmul(array, _) = self.family.sinks[sink].combines { Some(array) } else { None }
    }

    /// Of a matmul's factor. Other terms have none.
    pub fn features(&self, term: Term) -> usize {
        let Form::Array(_, axes) = &self.family.terms[term].form else { return 0 };
        axes.iter().flatten().find(|axis| axis.number == FEATURE).map_or(0, |axis| axis.size)
    }

    pub fn summed_features(&self, sinks: &[usize]) -> usize {
        sinks.iter().filter_map(|&sink| self.partner(sink)).map(|partner| self.features(partner)).sum()
    }

    /// The sinks that some terms depend on, as bits.
    fn awaited(&self, terms: impl IntoIterator<Item = Term>, depends: &FxHashMap<Value, u64>) -> u64 {
        let sinks = |term: Term| match self.family.terms[term].form {
            Form::Array(value, _) => depends.get(&value).copied().unwrap_or(0),
            Form::Peak(sink) => depends[&self.family.sinks[sink].result],
            _ => 0,
        };
        self.family.terms.closure(terms).into_iter().fold(0, |all, term| all | sinks(term))
    }

    fn plain(&mut self, sink: usize, depends: &FxHashMap<Value, u64>, widest: usize) -> Origin {
        let own = &self.family.sinks[sink];
        let (awaited, is_maximum) = (
            self.awaited(self.partner(sink).into_iter().chain([own.term]), depends),
            matches!(own.combines, Combines::Maximum(_)),
        );
        let suits = |pass: &Pass| {
            let fits = self.summed_features(&pass.sinks) + self.summed_features(&[sink]) <= widest
                || self.partner(sink).is_none();
            fits && !pass.rescales
                && pass.along == own.along
                && pass.sinks.iter().all(|other| awaited & 1 << other == 0)
        };
        Origin::Pass(self.passes.iter().rposition(suits).filter(|_| !is_maximum).unwrap_or_else(|| {
            let (along, band) = (own.along, band::whole(&self.family));
            self.passes.push(Pass { along, sinks: vec![], rescales: is_maximum, guards: vec![], band });
            self.passes.len() - 1
        }))
    }

    /// The maximum that a term is the exponential of the distance from.
    pub fn peak_of(&self, term: Term) -> Option<usize> {
        let (terms, sinks) = (&self.family.terms, &self.family.sinks);
        let (OpKind::Unary(UnaryOp::Exp), &[distance]) = terms.op(term)? else { return None };
        let (OpKind::Binary(BinaryOp::Subtract), &[x, peak]) = terms.op(distance)? else { return None };
        let Form::Peak(peak) = terms[peak].form else { return None };
        (sinks[peak].term == x).then_some(peak)
    }

    pub fn peak_in(&self, factor: Factor) -> Option<usize> {
        if let Factor::Times(term) = factor { self.peak_of(term) } else { None }
    }

    /// The pass of a maximum that a sink can join.
    fn rescaled(&self, sink: usize, inner: &[Factor], depends: &FxHashMap<Value, u64>) -> Option<usize> {
        let (place, peak) =
            inner.iter().enumerate().find_map(|(place, &factor)| Some((place, self.peak_in(factor)?)))?;
        let others = inner.iter().enumerate().filter(|&(other, _)| other != place).map(|(_, factor)| factor.term());
        let is_ready = self.awaited(others.chain(self.partner(sink)), depends) & 1 << peak == 0;
        let is_parallel = self.family.sinks[peak].along == self.family.sinks[sink].along;
        let Origin::Pass(pass) = self.ways[peak].origin else { return None };
        (is_ready && is_parallel).then_some(pass)
    }

    /// The sink, and the array, of an [`Origin::Total`].
    fn derived(&self, sink: usize, inner: &[Factor]) -> Option<(usize, Term)> {
        let (terms, sinks) = (&self.family.terms, &self.family.sinks);
        let along = Some(sinks[sink].along).filter(|_| sinks[sink].combines == Combines::Sum)?;
        inner.iter().enumerate().find_map(|(place, &factor)| {
            let Factor::Times(product) = factor else { return None };
            let (Form::Matmul(_), factors) = (&terms[product].form, &terms[product].operands) else { return None };
            let weights = sorted([&inner[..place], &inner[place + 1..]].concat());
            let is_twin = |&other: &usize| {
                sorted(self.ways[other].inner.clone()) == weights && self.partner(other) == Some(factors[along])
            };
            Some(((0..sink).find(is_twin)?, factors[1 - along]))
        })
    }

    /// The terms that a pass computes.
    pub fn roots(&self, pass: &Pass) -> Vec<Term> {
        pass.sinks
            .iter()
            .flat_map(|&sink| self.ways[sink].inner.iter().map(|factor| factor.term()).chain(self.partner(sink)))
            .collect()
    }

    /// The values that must be there before a sink's result can be written.
    pub fn inputs(&self, sink: usize) -> Vec<Value> {
        let mut terms: Vec<Term> = self.ways[sink].outer.iter().map(|(factor, _)| factor.term()).collect();
        let (mut pending, mut seen, mut values) = (vec![sink], 0u64, vec![]);
        while let Some(sink) = pending.pop() {
            if seen & 1 << sink != 0 {
                continue;
            }
            seen |= 1 << sink;
            match self.ways[sink].origin {
                Origin::Pass(pass) => terms.extend(self.roots(&self.passes[pass])),
                Origin::Total(other, array) => {
                    pending.push(other);
                    terms.push(array);
                }
            }
            for term in self.family.terms.closure(terms.drain(..)) {
                match self.family.terms[term].form {
                    Form::Array(value, _) => values.push(value),
                    Form::Peak(peak) => pending.push(peak),
                    _ => {}
                }
            }
        }
        values
    }
}

fn sorted(mut factors: Vec<Factor>) -> Vec<Factor> {
    factors.sort_unstable();
    factors
}

/// For the values of a region: the sinks that each depends on or is, as bits.
fn dependences(region: &Region, family: &Family) -> FxHashMap<Value, u64> {
    let mut depends: FxHashMap<Value, u64> =
        family.sinks.iter().enumerate().map(|(k, sink)| (sink.result, 1 << k)).collect();
    for op in region.ops.iter().skip_while(|op| op.results.first() != Some(&family.sinks[0].result)) {
        let mut sinks = 0;
        op.for_each_use(&mut |value| sinks |= depends.get(&value).copied().unwrap_or(0));
        op.results.iter().filter(|_| sinks != 0).for_each(|&value| *depends.entry(value).or_default() |= sinks);
    }
    depends
}
