//! Follows one symbolic point of a nest through all that is computed for it, as the lowering will.

use frit_ir::{Op, OpKind, Value};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Nest;
use crate::access::{self, Reader, Window};
use crate::graph::{Graph, is_view};
use crate::index::{Coords, Index, Indices, Kind, Range};
use crate::plan::Fusion;
use crate::stage::op_cost;

/// Limits on the recursion, and on the elements that one point computes.
const MAX_DEPTH: usize = 400;
const MAX_ELEMENTS: usize = 4000;
/// The instructions for a load or a store with its address, and for a bounds test with its clamp and its select.
pub const ACCESS_COST: f64 = 2.0;
const TEST_COST: f64 = 3.0;
/// The mark of an index that is read from data.
const DYNAMIC: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub struct Probe<'a, 'p> {
    pub graph: &'p Graph<'p>,
    pub fusion: &'a Fusion<'p>,
}

/// What one point takes.
#[derive(Default)]
pub struct Found {
    pub cost: f64,
    pub loads: Vec<Access>,
    pub stores: Vec<Access>,
    /// Each digit and place at which a test changes its answer, and each digit and number that it is divided by.
    pub seams: Vec<(usize, usize)>,
    pub divisors: Vec<(usize, usize)>,
    /// The results of stages, as often as they are computed. Not those that are the same at all points.
    pub members: Vec<Value>,
}

pub struct Access {
    pub value: Value,
    pub bytes: usize,
    pub offset: i64,
    /// For each digit: its factor in the address, and about how far a step of it moves that.
    pub weights: SmallVec<[i64; 4]>,
    pub strides: SmallVec<[usize; 4]>,
    /// For each other term of the address: the set of digits that it depends on.
    pub tangled: SmallVec<[u64; 2]>,
    pub is_dynamic: bool,
}

impl Access {
    /// Whether it is a function of one number that two neighbouring digits make.
    pub fn joins(&self, outer: usize, inner_size: usize) -> bool {
        self.weights[outer] == self.weights[outer + 1] * inner_size as i64
            && self
                .tangled
                .iter()
                .all(|digits| matches!(digits >> outer & 3, 0 | 3) && (self.is_dynamic || digits >> outer & 3 == 0))
    }
}

impl Found {
    /// Whether a digit and the next can be one loop.
    pub fn joins(&self, nest: &Nest, outer: usize) -> bool {
        self.loads.iter().chain(&self.stores).all(|access| access.joins(outer, nest.digits[outer + 1].size))
            && !self.seams.iter().any(|&(digit, _)| digit == outer || digit == outer + 1)
    }

    /// How many of its loads the next point along a digit has too.
    pub fn shared_loads(&self, digit: usize) -> usize {
        let is_next = |own: &Access, other: &Access| {
            (other.value, &other.weights, other.offset) == (own.value, &own.weights, own.offset + own.weights[digit])
        };
        let plain = || self.loads.iter().filter(|load| load.tangled.is_empty());
        plain().filter(|own| own.weights[digit] != 0 && plain().any(|other| is_next(own, other))).count()
    }

    /// Whether it reads its inputs in the order of its outputs, if it does not broadcast them.
    pub fn is_elementwise(&self, nest: &Nest) -> bool {
        let is_aligned = |load: &Access| {
            let is_whole = load.weights.iter().all(|&weight| weight != 0);
            load.tangled.is_empty() && (!is_whole || load.weights == self.stores[0].weights)
        };
        self.seams.is_empty() && nest.roots.iter().all(|op| op.regions.is_empty()) && self.loads.iter().all(is_aligned)
    }
}

impl<'a, 'p> Probe<'a, 'p> {
    /// `None` if a point takes too much.
    pub fn all(self, nest: &Nest) -> Option<Found> {
        self.walk(nest, |walk, at| {
            for op in &nest.roots {
                let target = walk.root(op, at);
                let store = walk.access(op.results[0], &target);
                walk.found.stores.push(store);
            }
        })
    }

    /// The same for one value of the nest's shape.
    pub fn one(self, nest: &Nest, value: Value) -> Option<Found> {
        self.walk(nest, |walk, at| walk.visit(value, at))
    }

    /// The op that makes a value, unless the kernel is given the value in a buffer.
    pub fn definition(self, value: Value) -> Option<&'p Op> {
        self.graph.definition(value).filter(|op| is_view(&op.kind) || !self.fusion.inputs.contains_key(&value))
    }

    fn walk(self, nest: &Nest, start: impl FnOnce(&mut Walk<'a, 'p>, &[Index])) -> Option<Found> {
        let mut indices = Indices::default();
        let digits: Coords =
            (nest.digits.iter().zip(0..)).map(|(digit, k)| indices.unknown(k, digit.size, 1 << k)).collect();
        let at = nest.point_of_digits(&mut indices, &digits);
        let (seen, unknowns, found) = Default::default();
        let mut walk = Walk { probe: self, indices, digits, seen, unknowns, depth: 0, is_cut_short: false, found };
        start(&mut walk, &at);
        walk.found.seams.sort_unstable();
        walk.found.seams.dedup();
        (!walk.is_cut_short).then_some(walk.found)
    }
}

struct Walk<'a, 'p> {
    probe: Probe<'a, 'p>,
    /// Digit `k` is the unknown with key `k` and mark `1 << k`.
    indices: Indices,
    digits: Coords,
    seen: FxHashSet<(Value, Coords)>,
    unknowns: FxHashMap<(Value, Coords), u64>,
    depth: usize,
    is_cut_short: bool,
    found: Found,
}

impl<'p> Reader<'p> for Walk<'_, 'p> {
    fn graph(&self) -> &'p Graph<'p> {
        self.probe.graph
    }

    fn indices(&mut self) -> &mut Indices {
        &mut self.indices
    }

    fn start(&mut self, value: Value, at: &[Index], max: usize) -> Index {
        self.visit(value, at);
        let next = 64 + self.unknowns.len() as u64;
        let key = *self.unknowns.entry((value, at.into())).or_insert(next);
        self.indices.unknown(key, max + 1, self.marks(at) | DYNAMIC)
    }

    fn offset(&mut self, value: Value, at: &[Index], (_, high): Range) -> Index {
        self.start(value, at, high as usize)
    }
}

impl Walk<'_, '_> {
    /// Gives the element of its result that a point of a root writes.
    fn root(&mut self, op: &Op, at: &[Index]) -> Coords {
        let OpKind::Scatter { indexing, .. } = &op.kind else {
            self.element(op.results[0], Some(op), at);
            return at.into();
        };
        let [array, windows] = [0, 2].map(|k| self.probe.graph.shape(op.operands[k]));
        let window = Window::new(indexing, array, windows, at);
        let mut target = window.offsets.clone();
        for start in window.starts(indexing, array) {
            let first = self.start(op.operands[1], &start.at, start.max);
            target[start.dim] = self.indices.add(first, target[start.dim]);
        }
        self.found.cost += f64::from(op_cost(self.probe.graph, op));
        self.visit(op.operands[2], at);
        target
    }

    fn visit(&mut self, value: Value, at: &[Index]) {
        self.element(value, self.probe.definition(value), at);
    }

    fn element(&mut self, value: Value, op: Option<&Op>, at: &[Index]) {
        self.is_cut_short |= self.depth > MAX_DEPTH || self.seen.len() > MAX_ELEMENTS;
        if self.is_cut_short || !self.seen.insert((value, at.into())) {
            return;
        }
        let (Probe { graph, fusion }, varies) = (self.probe, self.marks(at) != 0);
        let is_table = |op: &&Op| matches!(&op.kind, OpKind::Constant(literal) if literal.splat().is_none());
        let Some(op) = op.filter(|op| !is_table(op)) else {
            let load = self.access(value, at);
            return self.found.loads.push(load);
        };
        if varies && !is_view(&op.kind) && fusion.members.iter().any(|member| member.stage.op.results[0] == value) {
            self.found.members.push(value);
        }
        let reduced = access::reduced(graph, op);
        self.depth += 1;
        for step in 0..reduced.iter().product() {
            let at: Coords = at.iter().copied().chain(self.indices.unflatten(Index::of(step), &reduced)).collect();
            if !matches!(op.kind, OpKind::Concatenate { .. } | OpKind::Pad { .. }) {
                self.found.cost += f64::from(op_cost(graph, op));
            }
            for k in self.operands(op, &at) {
                let coords = access::operand(self, op, k, &at);
                self.visit(op.operands[k], &coords);
            }
        }
        self.depth -= 1;
    }

    /// The numbers of the operands that a point of an op's space may read.
    fn operands(&mut self, op: &Op, at: &[Index]) -> Vec<usize> {
        let shape = |k: usize| self.probe.graph.shape(op.operands[k]);
        match op.kind {
            OpKind::Gather(_) | OpKind::DynamicSlice => vec![0],
            OpKind::Concatenate { dim } => {
                let sizes: Vec<usize> = (0..op.operands.len()).map(|k| shape(k)[dim]).collect();
                let mut end = 0;
                let is_met = |&k: &usize| {
                    end += sizes[k] as i64;
                    sizes[k] > 0 && self.may_lie_in(at[dim], end - sizes[k] as i64, end)
                };
                (0..sizes.len()).filter(is_met).collect()
            }
            OpKind::Pad { .. } | OpKind::ReduceWindow { .. } => {
                let (shape, mut is_met) = (shape(0), true);
                for (dim, &size) in access::padded(&mut self.indices, op, at).iter().zip(shape) {
                    is_met &= size > 0 && self.may_lie_in(dim.position, 0, dim.last(size) as i64 + 1);
                }
                (usize::from(!is_met)..op.operands.len()).collect()
            }
            OpKind::Iota { dim } => {
                // Its index is no address, and it is as dear to find.
                let index = self.describe(op.results[0], at[dim], 0);
                self.found.loads.push(index);
                vec![]
            }
            _ => (0..op.operands.len()).collect(),
        }
    }

    fn may_lie_in(&mut self, x: Index, start: i64, end: i64) -> bool {
        let (low, high) = self.indices.range(x);
        for bound in [start, end].into_iter().filter(|&bound| low < bound && bound <= high) {
            self.found.cost += TEST_COST;
            let Some((digit, weight)) = self.only_digit(x) else { continue };
            // The first place at which `x < bound` has another answer than at 0.
            let distance = if weight > 0 { bound - x.constant } else { x.constant - bound + 1 };
            self.found.seams.push((digit, distance.unsigned_abs().div_ceil(weight.unsigned_abs()) as usize));
        }
        low < end && start <= high
    }

    /// The digit that an index is a linear function of, and its weight.
    fn only_digit(&self, x: Index) -> Option<(usize, i64)> {
        let &[(atom, weight)] = self.indices.terms(x.sum) else { return None };
        let Kind::Unknown(key @ ..64, _) = self.indices.kind(atom) else { return None };
        Some((key as usize, weight))
    }

    fn access(&mut self, value: Value, at: &[Index]) -> Access {
        self.found.cost += ACCESS_COST;
        let cell = self.indices.flatten(at, self.probe.graph.shape(value));
        self.describe(value, cell, self.probe.graph.dtype(value).bytes())
    }

    fn describe(&mut self, value: Value, cell: Index, bytes: usize) -> Access {
        let (mut weights, mut tangled) = (smallvec::smallvec![0; self.digits.len()], SmallVec::new());
        for &(atom, weight) in self.indices.terms(cell.sum) {
            match self.indices.kind(atom) {
                Kind::Unknown(key @ ..64, _) => weights[key as usize] = weight,
                Kind::Div(x, divisor) | Kind::Mod(x, divisor)
                    if let Some((digit, 1)) = self.only_digit(x).filter(|_| x.constant == 0) =>
                {
                    self.found.divisors.push((digit, divisor as usize));
                    tangled.push(1 << digit);
                }
                _ => tangled.push(self.indices.atom_marks(atom) & !DYNAMIC),
            }
        }
        let stride =
            |digit: usize| self.indices.slope(cell, 1 << digit).map_or(usize::MAX, |slope| slope.abs() as usize);
        Access {
            value,
            bytes,
            offset: cell.constant,
            weights,
            strides: (0..self.digits.len()).map(stride).collect(),
            tangled,
            is_dynamic: self.indices.marks(cell) & DYNAMIC != 0,
        }
    }

    fn marks(&self, at: &[Index]) -> u64 {
        at.iter().fold(0, |marks, &index| marks | self.indices.marks(index)) & !DYNAMIC
    }
}
