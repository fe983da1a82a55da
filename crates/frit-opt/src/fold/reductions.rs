//! Reductions and products that have little or nothing to reduce, and windows that are prefix scans.

use frit_ir::{DotDims, OpKind, Region, Value, Values, WindowDim};
use frit_types::{ArrayType, BinaryOp, DType, Dims};
use smallvec::smallvec;

use super::spread::{Placement, Spread};
use super::{encode, splat_bits};
use crate::builder::{Builder, Node};
use crate::survey::simple_combiner;

pub(super) fn fold(
    b: &mut Builder,
    kind: &OpKind,
    operands: &[Value],
    combiner: &Region,
    types: &[ArrayType],
) -> Option<Values> {
    let (arrays, initial) = operands.split_at(types.len());
    let (from, to) = (b.ty(arrays[0]).clone(), &types[0].shape);
    let spread_initial = |b: &mut Builder| -> Values { initial.iter().map(|&x| b.broadcast(x, &[], to)).collect() };
    if from.elements() == 0 {
        return Some(spread_initial(b));
    }
    let one_element_each = match kind {
        OpKind::Reduce { dims } => dims.iter().all(|&dim| from.shape[dim] == 1),
        OpKind::Scan { dim, .. } => from.shape[*dim] == 1,
        OpKind::ReduceWindow { window } => from.shape == *to && window.iter().all(is_identity),
        _ => false,
    };
    match kind {
        // The initial value still counts: a sum of one -0 is +0.
        _ if one_element_each && b.can_apply(combiner) => {
            let mut arguments = spread_initial(b);
            arguments.extend(arrays.iter().map(|&array| b.reshape(array, to)));
            Some(b.apply(combiner, &arguments))
        }
        OpKind::Reduce { .. } if is_idempotent(b, combiner) && splat_bits(b, arrays[0]).is_some() => {
            let mut arguments = spread_initial(b);
            arguments.push(Spread::of(b, arrays[0]).build(b, to));
            Some(b.apply(combiner, &arguments))
        }
        OpKind::Reduce { dims } if !one_element_each && dims.iter().any(|&dim| from.shape[dim] == 1) => {
            let kept: Dims = (0..from.rank()).filter(|dim| from.shape[*dim] != 1 || !dims.contains(dim)).collect();
            let shape: Dims = kept.iter().map(|&dim| from.shape[dim]).collect();
            let dims: Dims = (0..kept.len()).filter(|&dim| dims.contains(&kept[dim])).collect();
            let arrays: Values = arrays.iter().map(|&array| b.reshape(array, &shape)).collect();
            Some(b.reduce(&arrays, initial, &dims, combiner.clone()))
        }
        // Each thread starts from the initial value, so one that would add up is applied afterwards, once.
        OpKind::Reduce { dims }
            if let Some(op @ (BinaryOp::Add | BinaryOp::Multiply | BinaryOp::Xor)) = simple_combiner(combiner)
                && let identity = encode(from.dtype, if op == BinaryOp::Multiply { 1.0 } else { -0.0 })
                && !splat_bits(b, initial[0])
                    .is_some_and(|bits| bits == identity || (op == BinaryOp::Add && bits == 0)) =>
        {
            let identity = b.splat(ArrayType::scalar(from.dtype), identity);
            let (total, start) = (b.reduce(arrays, &[identity], dims, combiner.clone())[0], spread_initial(b)[0]);
            Some([b.binary(op, start, total)][..].into())
        }
        OpKind::ReduceWindow { window }
            if simple_combiner(combiner) == Some(BinaryOp::Add)
                && splat_bits(b, initial[0]) == Some(0)
                && let Some(repeated) = as_repetition(b, arrays[0], window, to) =>
        {
            Some([repeated][..].into())
        }
        // Sixteen bits are too few for a running total: one in bf16 stops growing after 256 ones.
        _ if let (DType::F16 | DType::BF16, Some(op @ (BinaryOp::Add | BinaryOp::Multiply))) =
            (from.dtype, simple_combiner(combiner)) =>
        {
            let wide: Values = operands.iter().map(|&operand| b.convert(operand, DType::F32)).collect();
            let combiner = b.combiner(op, DType::F32);
            let total = b.emit(kind.clone(), &wide, vec![combiner], &[types[0].with_dtype(DType::F32)])[0];
            Some([b.convert(total, from.dtype)][..].into())
        }
        OpKind::ReduceWindow { window } if from.shape == *to => {
            Some(b.emit(as_scan(window, to)?, operands, vec![combiner.clone()], types))
        }
        _ => None,
    }
}

/// A product with no terms is zero, and one with a single term is elementwise.
pub(super) fn dot(b: &mut Builder, node: &Node, dims: &DotDims) -> Option<Value> {
    let left = b.ty(node.operands[0]);
    let terms: usize = dims.contracting[0].iter().map(|&dim| left.shape[dim]).product();
    if terms == 0 {
        return Some(b.splat(node.ty.clone(), 0));
    }
    if terms > 1 || left.dtype != node.ty.dtype || left.dtype == DType::Bool {
        return None;
    }
    let mut free = dims.batch[0].len()..;
    let [x, y] = [0, 1].map(|side| {
        let place = |dim: usize| match dims.contracting[side].contains(&dim) {
            true => None,
            false => dims.batch[side].iter().position(|&batch| batch == dim).or_else(|| free.next()),
        };
        let places: Placement = (0..b.ty(node.operands[side]).rank()).map(place).collect();
        b.arrange(node.operands[side], &places, &node.ty.shape)
    });
    // The sum starts from +0, and so is never -0.
    let (product, zero) = (b.binary(BinaryOp::Multiply, x, y), b.full_like(x, 0.0));
    Some(b.binary(BinaryOp::Add, product, zero))
}

fn is_idempotent(b: &Builder, combiner: &Region) -> bool {
    use BinaryOp::*;
    matches!(simple_combiner(combiner), Some(And | Or | Maximum | Minimum)) && b.can_apply(combiner)
}

fn is_identity(window: &WindowDim) -> bool {
    *window == WindowDim { size: 1, stride: 1, low: 0, base_dilation: 1, window_dilation: 1 }
}

/// The gradient of pooling by sums spreads its elements out with zeros, and sums windows of that. If those are as long
/// as the spacing, each has just one element, so the result repeats them.
fn as_repetition(b: &mut Builder, spread_out: Value, window: &[WindowDim], shape: &[usize]) -> Option<Value> {
    let pad = b.node(spread_out)?;
    let (OpKind::Pad { low, interior }, &[x, fill]) = (&pad.kind, &pad.operands[..]) else { return None };
    let has_one_element =
        |(dim, &gap): (&WindowDim, &usize)| dim.size == gap + 1 && is_identity(&WindowDim { size: 1, ..*dim });
    let stays_inside = |dim: usize| shape[dim] + interior[dim] <= pad.ty.shape[dim];
    if splat_bits(b, fill) != Some(0)
        || !window.iter().zip(interior).all(has_one_element)
        || !(0..shape.len()).all(stays_inside)
    {
        return None;
    }
    // The sum starts from +0, and so is never -0.
    let (from, zeros) = (b.shape(x), b.full_like(x, 0.0));
    let x = b.binary(BinaryOp::Add, x, zeros);
    let split: Dims = from.iter().zip(window).flat_map(|(&size, dim)| [size, dim.size]).collect();
    let copies = b.broadcast(x, &(0..split.len()).step_by(2).collect::<Dims>(), &split);
    let repeated = b.reshape(copies, &split.chunks(2).map(|pair| pair[0] * pair[1]).collect::<Dims>());
    let low = low.iter().zip(interior).map(|(&low, &gap)| low - gap as i64).collect();
    let kind = OpKind::Pad { low, interior: smallvec![0; shape.len()] };
    Some(b.op(kind, &[repeated, fill], ArrayType::new(pad.ty.dtype, shape)))
}

/// A window as long as its dimension, with all the padding on one side, covers a prefix or a suffix.
fn as_scan(window: &[WindowDim], shape: &[usize]) -> Option<OpKind> {
    let mut sliding = (0..window.len()).filter(|&dim| !is_identity(&window[dim]));
    let (Some(dim), None) = (sliding.next(), sliding.next()) else { return None };
    let WindowDim { size, stride: 1, low, base_dilation: 1, window_dilation: 1 } = window[dim] else { return None };
    (size == shape[dim] && (low == 0 || low == size as i64 - 1)).then_some(OpKind::Scan { dim, reverse: low == 0 })
}
