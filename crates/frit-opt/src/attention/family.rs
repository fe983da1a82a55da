//! Finds the families of scores in a region.

use std::ops::RangeInclusive;

use frit_ir::{DotDims, Op, OpKind, Precision, Region, Value};
use frit_types::{ArrayType, BinaryOp, Loc, UnaryOp};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::terms::{self, Axes, Axis, FEATURE, Form, Term, Terms};
use crate::fold::is_pointwise;
use crate::survey::{Survey, Types, is_rearrangement, simple_combiner};

/// The features that are worth tensor cores and fit a thread's registers, and the shortest rows and columns that are
/// worth tiles.
const FEATURES: RangeInclusive<usize> = 8..=256;
const MIN_SIDE: usize = 48;

/// Which sinks a value depends on is a set of this many bits.
const MAX_SINKS: usize = 64;

pub struct Family {
    pub scores: Vec<Value>,
    /// The axis of the queries, and that of the keys, along which the softmax runs.
    pub sides: [Axis; 2],
    pub batch: Vec<Axis>,
    pub terms: Terms,
    pub sinks: Vec<Sink>,
    /// The sink of each array that is a sink's result, apart from its type and arrangement.
    pub results: FxHashMap<Term, usize>,
    pub loc: Loc,
}

impl Family {
    /// Whether a term is the same along the queries or along the keys.
    pub fn is_small(&self, term: Term) -> bool {
        self.sides.iter().any(|side| self.terms[term].axes & 1 << side.number == 0)
    }
}

pub struct Sink {
    pub result: Value,
    pub ty: ArrayType,
    pub axes: Axes,
    /// The side that it combines along. It also combines along the axes of the batch that its result lacks.
    pub along: usize,
    pub term: Term,
    pub combines: Combines,
    /// Whether anything but the family's scores uses its result.
    pub escapes: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Combines {
    /// With the bits of its initial value.
    Maximum(u64),
    Sum,
    /// A matmul with this array.
    Matmul(Term, Precision),
}

/// Whether an op is a matmul that may start a family.
pub fn is_source(types: &Types, op: &Op, least: usize) -> bool {
    let OpKind::Dot(dims) = &op.kind else { return false };
    let (left, result) = (&types[op.operands[0]], &types[op.results[0]]);
    let feature: usize = dims.contracting[0].iter().map(|&dim| left.shape[dim]).product();
    left.dtype.is_float() && result.dtype.is_float() && result.elements() >= least && FEATURES.contains(&feature)
}

pub fn find(survey: &Survey, region: &Region, least: usize) -> Vec<Family> {
    // A family is named by its first op. One that turns out to be part of an earlier one points to that.
    let (mut names, mut merged) = (FxHashMap::<Value, usize>::default(), (0..region.ops.len()).collect::<Vec<_>>());
    let resolve = |merged: &[usize], mut name: usize| {
        while merged[name] != name {
            name = merged[name];
        }
        name
    };
    let mut users = vec![];
    for (position, op) in region.ops.iter().enumerate() {
        let mut used = vec![];
        op.for_each_use(&mut |value| used.extend(names.get(&value).map(|&name| resolve(&merged, name))));
        names.extend(is_source(survey.types, op, least).then(|| (op.results[0], position)));
        let Some(&first) = used.iter().min() else { continue };
        let elements = |value: Value| survey.types[value].elements();
        if (is_pointwise(&op.kind) || is_rearrangement(&op.kind)) && elements(op.results[0]) == elements(op.operands[0])
        {
            used.iter().for_each(|&name| merged[name] = first);
            names.insert(op.results[0], first);
        } else {
            users.extend(used.into_iter().map(|name| (name, Some(op))));
        }
    }
    users.extend(region.results.iter().filter_map(|value| Some((*names.get(value)?, None))));

    let mut members = std::collections::BTreeMap::<usize, (Vec<&Op>, Vec<Option<&Op>>)>::new();
    for op in &region.ops {
        let name = op.results.first().and_then(|value| names.get(value));
        name.into_iter().for_each(|&name| members.entry(resolve(&merged, name)).or_default().0.push(op));
    }
    users.into_iter().for_each(|(name, user)| members.entry(resolve(&merged, name)).or_default().1.push(user));
    let family = |(scores, users): (Vec<&Op>, Vec<Option<&Op>>)| {
        Lifter::family(survey, &scores, &users.into_iter().collect::<Option<Vec<_>>>()?)
    };
    let mut families: Vec<Family> = members.into_values().filter_map(family).collect();
    // Scores are never stored, so no family may read them as an array.
    let scores: FxHashSet<Value> = families.iter().flat_map(|family| family.scores.clone()).collect();
    families.retain(|family| !family.terms.arrays().any(|value| scores.contains(&value)));
    families
}

/// The same axes in the dimensions of another shape.
fn regroup(axes: &Axes, shape: &[usize]) -> Option<Axes> {
    let mut rest = axes.iter().flatten().copied();
    let dimension = |&size: &usize| {
        let (mut taken, mut count) = (smallvec![], 1);
        while count < size {
            let axis = rest.next()?;
            count *= axis.size;
            smallvec::SmallVec::push(&mut taken, axis);
        }
        (count == size).then_some(taken)
    };
    shape.iter().map(dimension).collect()
}

/// The axes of a rearrangement's operand.
fn before(op: &Op, axes: &Axes, shape: &[usize]) -> Option<Axes> {
    match &op.kind {
        OpKind::Broadcast { dims } => Some(
            dims.iter()
                .zip(shape)
                .map(|(&dim, &size)| if size == 1 { smallvec![] } else { axes[dim].clone() })
                .collect(),
        ),
        OpKind::Transpose { permutation } => {
            (0..shape.len()).map(|dim| Some(axes[permutation.iter().position(|&from| from == dim)?].clone())).collect()
        }
        _ => regroup(axes, shape),
    }
}

/// The axes of the result of a rearrangement that repeats nothing.
fn after(op: &Op, axes: &Axes, shape: &[usize]) -> Option<Axes> {
    match &op.kind {
        OpKind::Transpose { permutation } => Some(permutation.iter().map(|&dim| axes[dim].clone()).collect()),
        OpKind::Broadcast { dims } if !dims.is_sorted() => None,
        _ => regroup(axes, shape),
    }
}

/// The axes of dimensions that are a feature, if only one of them is longer than 1.
fn feature(sizes: impl Iterator<Item = usize> + Clone) -> Option<Axes> {
    let axes =
        sizes.clone().map(|size| if size == 1 { smallvec![] } else { smallvec![Axis { number: FEATURE, size }] });
    (sizes.clone().filter(|&size| size > 1).count() == 1 && sizes.max() <= Some(*FEATURES.end()))
        .then(|| axes.collect())
}

/// The axes of a factor, from those of its dimensions in the order of the batch, the free ones and the contracted ones.
fn factor_axes(dims: &DotDims, side: usize, parts: [&[smallvec::SmallVec<[Axis; 2]>]; 3]) -> Axes {
    let mut axes: Axes = smallvec![smallvec![]; parts.iter().map(|part| part.len()).sum()];
    let order = [dims.batch[side].clone(), dims.free(side, axes.len()), dims.contracting[side].clone()].concat();
    order.into_iter().zip(parts.concat()).for_each(|(dim, own)| axes[dim] = own);
    axes
}

struct Lifter<'a, 'p> {
    survey: &'a Survey<'p>,
    /// Of each of the scores.
    axes: FxHashMap<Value, Axes>,
    family: Family,
    /// For each value: its uses by the scores, directly or through rearrangements that have no others.
    uses: FxHashMap<Value, usize>,
    lifted: FxHashMap<(Value, Axes), Term>,
}

impl Lifter<'_, '_> {
    fn family(survey: &Survey, scores: &[&Op], users: &[&Op]) -> Option<Family> {
        let softmax = scores.iter().find(|op| matches!(op.kind, OpKind::Unary(UnaryOp::Exp | UnaryOp::Exp2)))?;
        let has_matmul = users.iter().any(|op| matches!(op.kind, OpKind::Dot(_)));
        let (axes, reduction) =
            (name_axes(survey.types, scores)?, users.iter().find(|op| matches!(op.kind, OpKind::Reduce { .. }))?);
        let OpKind::Reduce { dims } = &reduction.kind else { return None };
        let keys =
            dims.iter().flat_map(|&dim| axes.get(&reduction.operands[0]).into_iter().flat_map(move |axes| &axes[dim]));
        let (keys, all) = (*keys.max_by_key(|axis| axis.size)?, &axes[&scores[0].results[0]]);
        let OpKind::Dot(source) = &scores[0].kind else { return None };
        let (left, right) =
            all[source.batch[0].len()..].split_at(source.free(0, survey.types[scores[0].operands[0]].rank()).len());
        let others = if left.iter().flatten().any(|&axis| axis == keys) { right } else { left };
        let sides = [*others.iter().flatten().max_by_key(|axis| axis.size)?, keys];
        if !has_matmul
            || users.len() > MAX_SINKS
            || sides.iter().any(|side| side.size < MIN_SIDE || side.size >= 1 << 30)
        {
            return None;
        }
        let mut batch: Vec<Axis> = all.iter().flatten().copied().filter(|axis| !sides.contains(axis)).collect();
        batch.sort_unstable();
        let (uses, scores) = (count_uses(survey, scores), scores.iter().map(|op| op.results[0]).collect());
        let (terms, results) = Default::default();
        let family = Family { scores, sides, batch, terms, sinks: vec![], results, loc: softmax.loc };
        let mut lifter = Lifter { survey, axes, family, uses, lifted: FxHashMap::default() };
        users.iter().try_for_each(|op| lifter.sink(op)).map(|()| lifter.family)
    }

    /// Which of the two sides some axes include.
    fn sides(&self, bits: u32) -> [bool; 2] {
        self.family.sides.map(|side| bits & 1 << side.number != 0)
    }

    fn sink(&mut self, op: &Op) -> Option<()> {
        let (&[result], side) = (&op.results[..], op.operands.iter().position(|value| self.axes.contains_key(value))?)
        else {
            return None;
        };
        let (own, ty) = (self.axes[&op.operands[side]].clone(), self.survey.types[result].clone());
        let pick = |dims: &[usize]| dims.iter().map(|&dim| own[dim].clone()).collect::<Axes>();
        let (axes, combines) = match &op.kind {
            OpKind::Reduce { dims } => {
                let kept: Vec<usize> = (0..own.len()).filter(|dim| !dims.contains(dim)).collect();
                match (simple_combiner(&op.regions[0])?, self.survey.splat(op.operands[1])?.1) {
                    (BinaryOp::Add, 0) => (pick(&kept), Combines::Sum),
                    (BinaryOp::Maximum, initial) => (pick(&kept), Combines::Maximum(initial)),
                    _ => return None,
                }
            }
            OpKind::Dot(dims) if !self.axes.contains_key(&op.operands[1 - side]) => {
                let other = &self.survey.types[op.operands[1 - side]];
                let features = feature(dims.free(1 - side, other.rank()).iter().map(|&dim| other.shape[dim]))?;
                let (batch, free) = (pick(&dims.batch[side]), pick(&dims.free(side, own.len())));
                let factor = self.array(
                    op.operands[1 - side],
                    factor_axes(dims, 1 - side, [&batch, &features, &pick(&dims.contracting[side])]),
                );
                let rest = if side == 0 { [free, features] } else { [features, free] };
                let sides = self.sides(self.family.terms[factor].axes);
                (sides != [true; 2]).then_some(())?;
                (
                    batch.into_iter().chain(rest.into_iter().flatten()).collect(),
                    Combines::Matmul(factor, dims.precision),
                )
            }
            _ => return None,
        };
        let (along, term) =
            (self.sides(terms::bits(&axes)).iter().rposition(|kept| !kept)?, self.lift(op.operands[side], own)?);
        if let Combines::Matmul(factor, _) = combines {
            (self.sides(self.family.terms[factor].axes) == [along == 0, along == 1]
                && self.sides(terms::bits(&axes))[1 - along])
                .then_some(())?;
        }
        let escapes = self.uses.get(&result) != Some(&self.survey.uses[result]);
        ty.dtype.is_float().then(|| self.family.sinks.push(Sink { result, ty, axes, along, term, combines, escapes }))
    }

    /// The sink whose result a value is, behind conversions and rearrangements.
    fn sink_behind(&self, value: Value) -> Option<usize> {
        match self.survey.definition(value)? {
            op if is_rearrangement(&op.kind) || op.kind == OpKind::Convert => self.sink_behind(op.operands[0]),
            _ => self.family.sinks.iter().position(|sink| sink.result == value),
        }
    }

    /// What is behind a value's rearrangements.
    fn source(&self, mut value: Value, mut axes: Axes) -> (Value, Axes) {
        while let Some(op) = self.survey.definition(value).filter(|op| is_rearrangement(&op.kind))
            && let Some(earlier) = before(op, &axes, &self.survey.types[op.operands[0]].shape)
        {
            (value, axes) = (op.operands[0], earlier);
        }
        (value, axes)
    }

    /// A factor of a matmul. It keeps the axes that it is said to have, even those that it only repeats along.
    fn array(&mut self, value: Value, axes: Axes) -> Term {
        let (source, own) = self.source(value, axes.clone());
        let (value, axes) = if terms::bits(&own) == terms::bits(&axes) { (source, own) } else { (value, axes) };
        let bits = terms::bits(&axes);
        self.family.terms.add(Form::Array(value, axes), &[], self.survey.types[value].dtype, bits)
    }

    fn lift(&mut self, value: Value, axes: Axes) -> Option<Term> {
        let key = self.source(value, axes);
        let (value, axes) = (key.0, &key.1);
        if let Some(&term) = self.lifted.get(&key) {
            return Some(term);
        }
        let (dtype, bits, op) = (self.survey.types[value].dtype, terms::bits(axes), self.survey.definition(value));
        let is_score = self.axes.contains_key(&value);
        let is_peak = |sink: &Sink| {
            let is_whole = self.family.batch.len() + 1 == bits.count_ones() as usize;
            sink.result == value && sink.axes == *axes && is_whole && matches!(sink.combines, Combines::Maximum(_))
        };
        let (form, operands, bits) = match op.map(|op| (op, &op.kind)) {
            _ if let Some((_, splat)) = self.survey.splat(value) => (Form::Splat(splat), vec![], 0),
            _ if let Some(sink) = self.family.sinks.iter().position(is_peak) => (Form::Peak(sink), vec![], bits),
            Some((_, &OpKind::Iota { dim })) if matches!(axes[dim][..], [axis] if self.family.sides.contains(&axis)) => {
                (Form::Iota(axes[dim][0]), vec![], 1 << axes[dim][0].number)
            }
            Some((op, OpKind::Dot(dims))) if is_score => {
                (Form::Matmul(dims.precision), self.factors(op, dims, axes)?, 0)
            }
            // Sums of positions are followed too, for the sake of a band.
            Some((op, kind)) if self.is_worth_following(op, bits) => {
                let operands = op.operands.iter().map(|&operand| self.lift(operand, axes.clone()));
                (Form::Elementwise(kind.clone()), operands.collect::<Option<_>>()?, 0)
            }
            _ if is_score => return None,
            _ => (Form::Array(value, axes.clone()), vec![], bits),
        };
        let term = self.family.terms.add(form, &operands, dtype, bits);
        if let (Form::Array(..), Some(sink)) = (&self.family.terms[term].form, self.sink_behind(value)) {
            self.family.results.insert(term, sink);
        }
        self.lifted.insert(key, term);
        Some(term)
    }

    fn is_worth_following(&self, op: &Op, bits: u32) -> bool {
        let types = self.survey.types;
        let moves_position = matches!(op.kind, OpKind::Binary(BinaryOp::Add | BinaryOp::Subtract))
            && types[op.results[0]].dtype.is_integer()
            && self.survey.splat(op.operands[1]).is_some();
        is_pointwise(&op.kind)
            && types[op.operands[0]].shape == types[op.results[0]].shape
            && (self.sides(bits) == [true; 2] || moves_position)
    }

    /// The factor that has the queries, and the one that has the keys.
    fn factors(&mut self, op: &Op, dims: &DotDims, axes: &Axes) -> Option<Vec<Term>> {
        let left = &self.survey.types[op.operands[0]];
        let (batch, free) = axes.split_at(dims.batch[0].len());
        let (free, features) = (
            free.split_at(dims.free(0, left.rank()).len()),
            feature(dims.contracting[0].iter().map(|&dim| left.shape[dim]))?,
        );
        let mut factors = [free.0, free.1]
            .into_iter()
            .enumerate()
            .map(|(side, free)| self.array(op.operands[side], factor_axes(dims, side, [batch, free, &features])))
            .collect::<Vec<_>>();
        match [0, 1].map(|side| self.sides(self.family.terms[factors[side]].axes)) {
            [[true, false], [false, true]] => {}
            [[false, true], [true, false]] => factors.reverse(),
            _ => return None,
        }
        Some(factors)
    }
}

/// See [`Lifter::uses`].
fn count_uses(survey: &Survey, scores: &[&Op]) -> FxHashMap<Value, usize> {
    let mut uses = FxHashMap::default();
    let own: FxHashSet<Value> = scores.iter().map(|op| op.results[0]).collect();
    let mut pending: Vec<Value> = scores.iter().flat_map(|op| op.operands.iter().copied()).collect();
    while let Some(value) = pending.pop() {
        let count = uses.entry(value).or_default();
        *count += 1;
        if *count == survey.uses[value] && !own.contains(&value) {
            pending.extend(survey.definition(value).filter(|op| is_rearrangement(&op.kind)).map(|op| op.operands[0]));
        }
    }
    uses
}

/// Takes the dimensions of the scores that have most as the axes, and follows them to all the others.
fn name_axes(types: &Types, scores: &[&Op]) -> Option<FxHashMap<Value, Axes>> {
    let shape = |value: Value| &types[value].shape;
    let finest = scores
        .iter()
        .map(|op| op.results[0])
        .max_by_key(|&value| shape(value).iter().filter(|&&size| size > 1).count())?;
    let own = shape(finest)
        .iter()
        .enumerate()
        .map(|(number, &size)| if size == 1 { smallvec![] } else { smallvec![Axis { number, size }] });
    let mut named: FxHashMap<Value, Option<Axes>> = scores.iter().map(|op| (op.results[0], None)).collect();
    named.insert(finest, Some(own.collect()).filter(|_| shape(finest).len() < FEATURE));
    let mut is_growing = true;
    while std::mem::take(&mut is_growing) {
        for (op, &operand) in scores.iter().flat_map(|op| op.operands.iter().map(move |operand| (op, operand))) {
            let (result, moves) = (op.results[0], is_rearrangement(&op.kind));
            let (value, axes) = match (named.get(&operand), &named[&result]) {
                (Some(Some(axes)), None) => {
                    (result, if moves { after(op, axes, shape(result))? } else { axes.clone() })
                }
                (Some(None), Some(axes)) => {
                    (operand, if moves { before(op, axes, shape(operand))? } else { axes.clone() })
                }
                _ => continue,
            };
            named.insert(value, Some(axes));
            is_growing = true;
        }
    }
    named.into_iter().map(|(value, axes)| Some((value, axes?))).collect()
}
