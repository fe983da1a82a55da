//! Decides how scores are rounded, so that they have the same bits wherever they are made.
//!
//! An exponential magnifies the difference between a score and its row's maximum, and at a fill of -1e9 one unit in the
//! last place is 64. So each pass must repeat the arithmetic of the one that found the maximum: later rewrites, which
//! look at one pass at a time, may fuse none of it, and its matmuls are [repeatable](frit_ir::DotDims::repeatable).

use frit_ir::OpKind;
use frit_types::{BinaryOp, UnaryOp};
use rustc_hash::FxHashSet;

use super::family::{Combines, Family};
use super::terms::{Form, Term};

pub struct Rounding {
    /// The terms that lead to a maximum, or to a subtraction of what may be one.
    pub pinned: FxHashSet<Term>,
    /// Whether those are computed exactly as the program says, with true quotients and 16-bit results. That is needed
    /// if a maximum leaves the family, or comes from outside: it is then rounded, or meets scores made by other code.
    pub is_as_written: bool,
}

impl Rounding {
    pub fn of(family: &Family) -> Self {
        let terms = &family.terms;
        let is_exponential =
            |term: &Term| matches!(terms.op(*term), Some((OpKind::Unary(UnaryOp::Exp | UnaryOp::Exp2), _)));
        let has_peak = |term: Term| terms.closure([term]).iter().any(|&part| matches!(terms[part].form, Form::Peak(_)));
        let minuend = |term: Term| {
            let (OpKind::Binary(BinaryOp::Subtract), &[x, y]) = terms.op(term)? else { return None };
            (matches!(terms[y].form, Form::Array(..)) && family.is_small(y) && !has_peak(x)).then_some(x)
        };
        let exponentials = terms.closure(family.sinks.iter().map(|sink| sink.term)).into_iter().filter(is_exponential);
        let shifted: Vec<Term> = terms.closure(exponentials).into_iter().filter_map(minuend).collect();
        let maxima = family.sinks.iter().filter(|sink| matches!(sink.combines, Combines::Maximum(_)));
        Self {
            is_as_written: !shifted.is_empty() || maxima.clone().any(|sink| sink.escapes),
            pinned: terms.closure(maxima.map(|sink| sink.term).chain(shifted)).into_iter().collect(),
        }
    }

    pub fn is_as_written(&self, term: Term) -> bool {
        self.is_as_written && self.pinned.contains(&term)
    }
}
