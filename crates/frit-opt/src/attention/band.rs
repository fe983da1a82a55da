//! Finds the diagonals outside which a mask is likely to leave nothing of the scores, as a causal or a sliding one
//! does.
//!
//! A score's *offset* is its key's position less its query's. Each comparison of positions suggests a limit on it. A
//! limit is taken if, for ordinary data, the scores beyond it pass the check of [`super::bounds`]. That is only a guess
//! at what pays: the check is made again at run time, and where it fails no tile is skipped.

use frit_ir::OpKind;
use frit_types::{ArrayType, BinaryOp, UnaryOp};

use super::bounds::{self, Condition};
use super::family::Family;
use super::plan::{FlashPlan, Pass};
use super::stream::carried;
use super::terms::{Form, Term};
use crate::builder::Builder;
use crate::fold::{decode, encode, splat_bits};

/// The least and the greatest offset.
pub type Band = [i64; 2];

pub fn whole(family: &Family) -> Band {
    let [queries, keys] = family.sides.map(|side| side.size as i64);
    [1 - queries, keys - 1]
}

/// The offsets on either side of a band.
pub fn outside(family: &Family, band: Band) -> impl Iterator<Item = Band> {
    let whole = whole(family);
    [[whole[0], band[0] - 1], [band[1] + 1, whole[1]]].into_iter().filter(|[low, high]| low <= high)
}

pub fn find(plan: &FlashPlan, pass: &Pass) -> Band {
    let (family, whole) = (&plan.family, whole(&plan.family));
    let comparisons = family.terms.closure(plan.roots(pass)).into_iter().filter_map(|term| difference(family, term));
    let limits = comparisons.flat_map(|[slope, at]| [-1, 0, 1].map(|k| k - at * slope));
    let mut band = whole;
    for limit in limits.filter(|limit| (whole[0]..whole[1]).contains(limit)) {
        if limit < band[1] && usually_vanishes(plan, pass, [limit + 1, whole[1]]) {
            band[1] = limit;
        } else if limit >= band[0] && usually_vanishes(plan, pass, [whole[0], limit]) {
            band[0] = limit + 1;
        }
    }
    if band[0] <= band[1] { band } else { whole }
}

/// Whether the scores at some offsets add nothing to a pass if all data, maxima included, are ones.
fn usually_vanishes(plan: &FlashPlan, pass: &Pass, offsets: Band) -> bool {
    let (mut b, _) = Builder::new(&[]);
    let ones = &mut |b: &mut Builder, term: Term| {
        let dtype = carried(plan.family.terms[term].dtype);
        [b.splat(ArrayType::scalar(dtype), encode(dtype, 1.0)); 2]
    };
    bounds::condition(&mut b, (plan, pass), offsets, &[], ones).is_some_and(|Condition { holds, floor }| {
        let is_low = |floor| splat_bits(&b, floor).is_some_and(|bits| decode(b.dtype(floor), bits) < 1.0);
        splat_bits(&b, holds) == Some(1) && floor.is_none_or(is_low)
    })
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
pub fn difference(family: &Family, term: Term) -> Option<[i64; 2]> {
    let (OpKind::Compare { .. }, &[a, b]) = family.terms.op(term)? else { return None };
    let (a, b) = (position(family, a)?, position(family, b)?);
    let [query, key, constant] = [0, 1, 2].map(|k| a[k] - b[k]);
    (query == -key && key.abs() == 1).then_some([key, constant])
}

/// The value of a boolean term, if it has the same at all of some offsets.
pub fn truth(family: &Family, term: Term, offsets: Band) -> Option<bool> {
    match family.terms.op(term)? {
        _ if family.terms[term].dtype != frit_types::DType::Bool => None,
        (OpKind::Compare { direction, .. }, _) => {
            let [slope, at] = difference(family, term)?;
            let [a, b] = offsets.map(|offset| slope * offset + at);
            let outcomes = [a, b, 0.clamp(a.min(b), a.max(b))].map(|x| direction.holds(x, 0));
            (outcomes == [outcomes[0]; 3]).then_some(outcomes[0])
        }
        (OpKind::Unary(UnaryOp::Not), &[x]) => truth(family, x, offsets).map(|holds| !holds),
        (&OpKind::Binary(op @ (BinaryOp::And | BinaryOp::Or)), &[x, y]) => {
            let (decisive, both) = (op == BinaryOp::Or, [x, y].map(|operand| truth(family, operand, offsets)));
            if both.contains(&Some(decisive)) { Some(decisive) } else { both[0].and(both[1]) }
        }
        _ => None,
    }
}
