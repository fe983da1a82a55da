//! Finds the diagonals outside which a mask leaves nothing of the scores, as a causal or a sliding one does.
//!
//! A score's *offset* is its key's position less its query's. Each comparison of positions suggests a limit on it. The
//! terms are then evaluated, as far as that is possible, for all offsets beyond the limit.

use frit_ir::{Literal, OpKind};
use frit_types::{BinaryOp, UnaryOp};
use rustc_hash::FxHashMap;

use super::family::{Combines, Family};
use super::terms::{Form, Term};

/// The least and the greatest offset.
pub type Band = [i64; 2];

/// A number no greater than this has an exponential of zero, whatever score is added to it.
const ABYSS: f64 = -1e9;

/// What is known of a term's elements.
#[derive(Clone, Copy, PartialEq)]
enum Fact {
    Truth(bool),
    Zero,
    Abyss,
    /// It may be in the abyss, and data decides.
    Masked,
    Unknown,
}

pub fn find(family: &Family) -> Band {
    let [queries, keys] = family.sides.map(|side| side.size as i64);
    let (whole, terms) = ([1 - queries, keys - 1], family.terms.closure(family.sinks.iter().map(|sink| sink.term)));
    let limits = terms
        .iter()
        .filter_map(|&term| difference(family, term))
        .flat_map(|[slope, at]| [-1, 0, 1].map(|k| k - at * slope));
    let holds = |offsets: Band, test: &dyn Fn(Combines, Fact) -> bool| {
        let facts = evaluate(family, &terms, offsets);
        family.sinks.iter().all(|sink| test(sink.combines, facts[&sink.term]))
    };
    let vanishes =
        |combines, fact| fact == if matches!(combines, Combines::Maximum(_)) { Fact::Abyss } else { Fact::Zero };
    let mut band = whole;
    for limit in limits.filter(|limit| (whole[0]..whole[1]).contains(limit)) {
        if holds([limit + 1, whole[1]], &vanishes) {
            band[1] = band[1].min(limit);
        } else if holds([whole[0], limit], &vanishes) {
            band[0] = band[0].max(limit + 1);
        }
    }
    // A row that is masked altogether has equal weights for all keys, those outside the band too.
    let has_keys = band[0] <= band[1] && band[1] >= 0 && band[0] <= keys - queries;
    let is_open = |combines, fact| !matches!(combines, Combines::Maximum(_)) || fact == Fact::Unknown;
    if has_keys && holds(band, &is_open) { band } else { whole }
}

/// An integer as the weights of the query's and the key's positions, and a constant.
fn position(family: &Family, term: Term) -> Option<[i64; 3]> {
    let node = Some(&family.terms[term])
        .filter(|node| matches!(node.dtype, frit_types::DType::I32 | frit_types::DType::I64))?;
    match node.form {
        Form::Iota(axis) => Some([(axis == family.sides[0]).into(), (axis == family.sides[1]).into(), 0]),
        Form::Splat(bits) => Some(node.dtype.integer(bits)).filter(|n| n.abs() < 1 << 28).map(|n| [0, 0, n as i64]),
        Form::Elementwise(OpKind::Convert) => position(family, node.operands[0]),
        Form::Elementwise(OpKind::Binary(op @ (BinaryOp::Add | BinaryOp::Subtract))) => {
            let (a, b, sign) = (
                position(family, node.operands[0])?,
                position(family, node.operands[1])?,
                if op == BinaryOp::Add { 1 } else { -1 },
            );
            Some([0, 1, 2].map(|k| a[k] + sign * b[k]))
                .filter(|sum| sum[0].abs() <= 1 && sum[1].abs() <= 1 && sum[2].abs() < 1 << 28)
        }
        _ => None,
    }
}

/// For a comparison of positions: its left side less its right, as a multiple of the offset and a constant.
fn difference(family: &Family, term: Term) -> Option<[i64; 2]> {
    let (OpKind::Compare { .. }, &[a, b]) = family.terms.op(term)? else { return None };
    let (a, b) = (position(family, a)?, position(family, b)?);
    let [query, key, constant] = [0, 1, 2].map(|k| a[k] - b[k]);
    (query == -key && key.abs() == 1).then_some([key, constant])
}

/// Whether a term is made of data and of no product. Added to the scores, it may be a mask.
fn is_bias(family: &Family, term: Term) -> bool {
    let parts = family.terms.closure([term]);
    let has = |test: fn(&Form) -> bool| parts.iter().any(|&part| test(&family.terms[part].form));
    has(|form| matches!(form, Form::Array(..))) && !has(|form| matches!(form, Form::Product(_)))
}

fn evaluate(family: &Family, terms: &[Term], offsets: Band) -> FxHashMap<Term, Fact> {
    use {BinaryOp::*, Fact::*};
    let number = |term: Term| {
        let node = &family.terms[term];
        let Form::Splat(bits) = node.form else { return None };
        node.dtype.is_float().then(|| Literal::from_bits(node.dtype, [bits]).float(0))
    };
    let mut facts = FxHashMap::default();
    for &term in terms {
        let operands: Vec<Fact> = family.terms[term].operands.iter().map(|operand| facts[operand]).collect();
        let scales_up = || family.terms[term].operands.iter().any(|&operand| number(operand).is_some_and(|x| x >= 1.0));
        let fact = match (family.terms.op(term).map(|(kind, _)| kind), &operands[..]) {
            _ if number(term) == Some(0.0) => Zero,
            _ if number(term).is_some_and(|x| x <= ABYSS) => Abyss,
            (Some(OpKind::Compare { direction, .. }), _) if let Some([slope, at]) = difference(family, term) => {
                let [a, b] = offsets.map(|offset| slope * offset + at);
                let outcomes = [a, b, 0.clamp(a.min(b), a.max(b))].map(|x| direction.holds(x, 0));
                if outcomes == [outcomes[0]; 3] { Truth(outcomes[0]) } else { Unknown }
            }
            (Some(OpKind::Unary(UnaryOp::Not)), &[Truth(holds)]) => Truth(!holds),
            (Some(OpKind::Binary(And)), &[Truth(holds), other] | &[other, Truth(holds)]) => {
                if holds {
                    other
                } else {
                    Truth(false)
                }
            }
            (Some(OpKind::Binary(Or)), &[Truth(holds), other] | &[other, Truth(holds)]) => {
                if holds {
                    Truth(true)
                } else {
                    other
                }
            }
            (Some(OpKind::Select), &[Truth(holds), a, b]) => {
                if holds {
                    a
                } else {
                    b
                }
            }
            (Some(OpKind::Select), &[_, a, b]) if a == b => a,
            (Some(OpKind::Convert), &[fact @ (Zero | Abyss)]) if family.terms[term].dtype.is_float() => fact,
            (Some(OpKind::Unary(UnaryOp::Exp | UnaryOp::Exp2)), [Abyss]) => Zero,
            (Some(OpKind::Unary(UnaryOp::Negate)), [Zero]) | (Some(OpKind::Binary(Add | Subtract)), [Zero, Zero]) => {
                Zero
            }
            (Some(OpKind::Binary(Multiply)), [Zero, _] | [_, Zero]) | (Some(OpKind::Binary(Divide)), [Zero, _]) => Zero,
            (Some(OpKind::Binary(Multiply)), [Abyss, Unknown] | [Unknown, Abyss]) if scales_up() => Abyss,
            (Some(OpKind::Binary(Add)), [Abyss, _] | [_, Abyss])
            | (Some(OpKind::Binary(Subtract)), [Abyss, Unknown | Zero]) => Abyss,
            (Some(OpKind::Binary(Add | Subtract)), _)
                if family.terms[term].operands.iter().any(|&x| is_bias(family, x)) =>
            {
                Masked
            }
            _ if operands.iter().any(|fact| matches!(fact, Abyss | Masked)) => Masked,
            _ => Unknown,
        };
        facts.insert(term, fact);
    }
    facts
}
