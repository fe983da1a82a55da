//! Gathers a family's sinks into as few passes as their dependences allow. Two identities help.
//!
//! A sum or product that is proportional to `exp(x - max(x))` needs no pass after that of the maximum. It uses the
//! maximum *so far*, and is rescaled when that grows. Its factors that do not change along a row, such as the division
//! by a softmax's sum, are applied afterwards.
//!
//! And the sum along a row of `w * (a bᵀ)` is the sum along a row of `a * (w b)`. In a gradient, `w b` is the forward
//! result, so that sum needs no pass at all.

use frit_ir::{OpKind, Region, Value};
use frit_types::{BinaryOp, UnaryOp};
use rustc_hash::FxHashMap;

use super::band::{self, Band};
use super::family::{Combines, Family};
use super::terms::{Factor, Form, Term};

pub struct Plan {
    pub family: Family,
    pub passes: Vec<Pass>,
    /// For each sink.
    pub ways: Vec<Way>,
    pub band: Band,
}

pub struct Pass {
    pub along: usize,
    pub sinks: Vec<usize>,
    /// Whether the first sink is a maximum that the others use as it grows.
    pub rescales: bool,
}

/// A sink is the `outer` factors times its *total*, which comes from the product of the `inner` ones.
pub struct Way {
    pub inner: Vec<Factor>,
    pub outer: Vec<Factor>,
    pub origin: Origin,
}

#[derive(Clone, Copy)]
pub enum Origin {
    Pass(usize),
    /// The total of another sink, times an array and summed along their feature.
    Total(usize, Term),
}

impl Plan {
    pub fn of(region: &Region, family: Family) -> Self {
        let mut plan = Self { band: band::find(&family), family, passes: vec![], ways: vec![] };
        let depends = dependences(region, &plan.family);
        for number in 0..plan.family.sinks.len() {
            let (sink, terms) = (&plan.family.sinks[number], &plan.family.terms);
            let along = 1 << plan.family.sides[sink.along].number;
            let varies = |factor: &Factor| terms[factor.term()].axes & along != 0 || matches!(factor, Factor::If(..));
            let (inner, outer): (Vec<Factor>, Vec<Factor>) = terms.factors(sink.term).into_iter().partition(varies);
            let is_small = |factor: &Factor| matches!(terms[factor.term()].form, Form::Array(..) | Form::Splat(_));
            let is_linear = !matches!(sink.combines, Combines::Maximum(_)) && outer.iter().all(is_small);
            let shortcut =
                is_linear.then(|| plan.rescaled(number, &inner, &depends).or_else(|| plan.derived(number, &inner)));
            let way = match shortcut.flatten() {
                Some(origin) => Way { inner, outer, origin },
                None => {
                    Way { inner: vec![Factor::Times(sink.term)], outer: vec![], origin: plan.plain(number, &depends) }
                }
            };
            if let Origin::Pass(pass) = way.origin {
                plan.passes[pass].sinks.push(number);
            }
            plan.ways.push(way);
        }
        plan
    }

    /// The array that a sink multiplies by.
    fn partner(&self, sink: usize) -> Option<Term> {
        if let Combines::Product(array, _) = self.family.sinks[sink].combines { Some(array) } else { None }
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

    fn plain(&mut self, sink: usize, depends: &FxHashMap<Value, u64>) -> Origin {
        let own = &self.family.sinks[sink];
        let (awaited, is_maximum) = (
            self.awaited(self.partner(sink).into_iter().chain([own.term]), depends),
            matches!(own.combines, Combines::Maximum(_)),
        );
        let suits = |pass: &Pass| {
            !pass.rescales && pass.along == own.along && pass.sinks.iter().all(|other| awaited & 1 << other == 0)
        };
        Origin::Pass(self.passes.iter().rposition(suits).filter(|_| !is_maximum).unwrap_or_else(|| {
            self.passes.push(Pass { along: own.along, sinks: vec![], rescales: is_maximum });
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

    fn rescaled(&self, sink: usize, inner: &[Factor], depends: &FxHashMap<Value, u64>) -> Option<Origin> {
        let peak = |factor: &Factor| if let Factor::Times(term) = *factor { self.peak_of(term) } else { None };
        let (place, peak) = inner.iter().enumerate().find_map(|(place, factor)| Some((place, peak(factor)?)))?;
        let others = inner.iter().enumerate().filter(|&(other, _)| other != place).map(|(_, factor)| factor.term());
        let is_ready = self.awaited(others.chain(self.partner(sink)), depends) & 1 << peak == 0;
        let is_parallel = self.family.sinks[peak].along == self.family.sinks[sink].along;
        (is_ready && is_parallel && self.derived(sink, inner).is_none()).then_some(self.ways[peak].origin)
    }

    fn derived(&self, sink: usize, inner: &[Factor]) -> Option<Origin> {
        let (terms, sinks) = (&self.family.terms, &self.family.sinks);
        let along = Some(sinks[sink].along).filter(|_| sinks[sink].combines == Combines::Sum)?;
        inner.iter().enumerate().find_map(|(place, &factor)| {
            let Factor::Times(product) = factor else { return None };
            let (Form::Product(_), factors) = (&terms[product].form, &terms[product].operands) else { return None };
            let weights = [&inner[..place], &inner[place + 1..]].concat();
            let is_twin =
                |&other: &usize| self.ways[other].inner == weights && self.partner(other) == Some(factors[along]);
            Some(Origin::Total((0..sink).find(is_twin)?, factors[1 - along]))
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
        let mut terms: Vec<Term> = self.ways[sink].outer.iter().map(|factor| factor.term()).collect();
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
