//! Scores as expressions of their *axes*, free of the order and the grouping that their dimensions had.

use frit_ir::{OpKind, Precision, Value};
use frit_types::{BinaryOp, DType};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// The axes of the scores are numbered from zero. A factor of a matmul has one more, which is its *feature*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Axis {
    pub number: usize,
    pub size: usize,
}

pub const FEATURE: usize = 31;

/// For each dimension of an array: the axes that it is made of. One of size 1 has none.
pub type Axes = SmallVec<[SmallVec<[Axis; 2]>; 4]>;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term(usize);

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Form {
    Splat(u64),
    Iota(Axis),
    /// An array that is computed as usual.
    Array(Value, Axes),
    /// The result of the sink with this number, which is a maximum, before any rounding.
    Peak(usize),
    /// Of two arrays, along their feature.
    Matmul(Precision),
    Elementwise(OpKind),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Node {
    pub form: Form,
    pub operands: SmallVec<[Term; 3]>,
    pub dtype: DType,
    /// A bit for each axis along which it varies.
    pub axes: u32,
}

#[derive(Default)]
pub struct Terms {
    nodes: Vec<Node>,
    known: FxHashMap<Node, Term>,
}

/// One factor of a term.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Factor {
    Times(Term),
    Over(Term),
    /// Makes the term zero unless a condition has this value.
    If(Term, bool),
}

impl Factor {
    pub fn term(self) -> Term {
        let (Self::Times(term) | Self::Over(term) | Self::If(term, _)) = self;
        term
    }

    pub fn is_condition(self) -> bool {
        matches!(self, Self::If(..))
    }
}

/// The `If`s of the selects around a factor. Where one of them fails, not even a NaN in the factor has an effect.
pub type Guard = Vec<Factor>;

pub fn bits(axes: &Axes) -> u32 {
    axes.iter().flatten().fold(0, |bits, axis| bits | 1 << axis.number)
}

impl std::ops::Index<Term> for Terms {
    type Output = Node;

    fn index(&self, term: Term) -> &Node {
        &self.nodes[term.0]
    }
}

impl Terms {
    /// It varies along `axes`, and along all those of its operands.
    pub fn add(&mut self, form: Form, operands: &[Term], dtype: DType, axes: u32) -> Term {
        let axes = operands.iter().fold(axes, |axes, &operand| axes | self[operand].axes & !(1 << FEATURE));
        *self.known.entry(Node { form, operands: operands.into(), dtype, axes }).or_insert_with_key(|node| {
            self.nodes.push(node.clone());
            Term(self.nodes.len() - 1)
        })
    }

    pub fn op(&self, term: Term) -> Option<(&OpKind, &[Term])> {
        let Form::Elementwise(kind) = &self[term].form else { return None };
        Some((kind, &self[term].operands))
    }

    pub fn arrays(&self) -> impl Iterator<Item = Value> {
        self.nodes.iter().filter_map(|node| if let Form::Array(value, _) = node.form { Some(value) } else { None })
    }

    /// The terms and all that they are made of, each once and after its operands.
    pub fn closure(&self, roots: impl IntoIterator<Item = Term>) -> Vec<Term> {
        let mut is_needed = vec![false; self.nodes.len()];
        roots.into_iter().for_each(|root| is_needed[root.0] = true);
        for number in (0..self.nodes.len()).rev() {
            if is_needed[number] {
                self.nodes[number].operands.iter().for_each(|operand| is_needed[operand.0] = true);
            }
        }
        (0..self.nodes.len()).filter(|&number| is_needed[number]).map(Term).collect()
    }

    /// What a term is the product of, apart from roundings. Each `If` applies to the product of the factors before it.
    pub fn factors(&self, term: Term) -> Vec<(Factor, Guard)> {
        let is_zero = |term: Term| self[term].form == Form::Splat(0);
        let (mut factors, mut pending) = (vec![], vec![(term, Guard::new())]);
        while let Some((term, mut guard)) = pending.pop() {
            match self.op(term).filter(|_| factors.len() + pending.len() < 32) {
                Some((OpKind::Convert, &[x])) if self[x].dtype.is_float() => pending.push((x, guard)),
                Some((OpKind::Convert, &[x])) if self[x].dtype == DType::Bool => {
                    factors.push((Factor::If(x, true), Guard::new()));
                }
                Some((OpKind::Binary(BinaryOp::Multiply), both)) => {
                    pending.extend(both.iter().map(|&x| (x, guard.clone())));
                }
                Some((OpKind::Binary(BinaryOp::Divide), &[x, y])) => {
                    factors.push((Factor::Over(y), guard.clone()));
                    pending.push((x, guard));
                }
                Some((OpKind::Select, &[condition, x, y])) if is_zero(x) || is_zero(y) => {
                    let factor = Factor::If(condition, is_zero(y));
                    factors.push((factor, Guard::new()));
                    if let Err(place) = guard.binary_search(&factor) {
                        guard.insert(place, factor);
                    }
                    pending.push((if is_zero(y) { x } else { y }, guard));
                }
                _ => factors.push((Factor::Times(term), guard)),
            }
        }
        factors.sort_unstable_by_key(|(factor, guard)| (guard.is_empty() && !factor.is_condition(), *factor));
        factors.dedup_by(|a, b| a == b && a.0.is_condition());
        factors
    }
}
