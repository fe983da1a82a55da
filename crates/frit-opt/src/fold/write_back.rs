//! Tells whether an update's window is the one that a read has taken, however their indices are spelled.

use frit_ir::{Indexing, OpKind, Value};
use frit_types::{BinaryOp, Direction};

use super::elementwise::{lossless_source, operand_of};
use crate::builder::Builder;

/// Whether `data` has been gathered from where a scatter with these operands would write it. Of a window that the scatter
/// skips, it says nothing.
pub(crate) fn is_gathered_from(b: &Builder, data: Value, [array, indices]: [Value; 2], indexing: &Indexing) -> bool {
    let is_alike = |kind: &OpKind| matches!(kind, OpKind::Gather(own) if **own == *indexing);
    let Some(gather) = b.node(data).filter(|node| is_alike(&node.kind) && node.operands[0] == array) else {
        return false;
    };
    let sizes: Vec<usize> = indexing.index_map.iter().map(|&dim| b.ty(array).shape[dim]).collect();
    let columns = |value: Value| {
        let joins = OpKind::Concatenate { dim: b.ty(value).rank() - 1 };
        b.node(value).filter(|node| node.kind == joins && node.operands.len() == sizes.len())
    };
    match (columns(gather.operands[1]), columns(indices)) {
        (Some(read), Some(written)) => {
            (0..sizes.len()).all(|k| agree(b, read.operands[k], written.operands[k], sizes[k]))
        }
        _ => agree(b, gather.operands[1], indices, sizes.into_iter().max().unwrap_or(0)),
    }
}

/// Whether `data` is the slice that a dynamic update with these starts would write.
pub(crate) fn is_sliced_from(b: &Builder, data: Value, array: Value, starts: &[Value]) -> bool {
    b.node(data).is_some_and(|slice| {
        let same = |(&read, &written)| narrowest(b, read) == narrowest(b, written);
        slice.kind == OpKind::DynamicSlice
            && slice.operands[0] == array
            && slice.operands[1..].iter().zip(starts).all(same)
    })
}

fn narrowest(b: &Builder, index: Value) -> Value {
    lossless_source(b, index).map_or(index, |source| narrowest(b, source))
}

/// Whether two indices are equal wherever the second is from 0 to below `size`.
fn agree(b: &Builder, read: Value, written: Value, size: usize) -> bool {
    let [read, written] = [read, written].map(|index| narrowest(b, index));
    match (b.node(read), b.node(written)) {
        _ if read == written => true,
        (Some(one), Some(other))
            if one.kind == other.kind && matches!(one.kind, OpKind::Reshape | OpKind::Broadcast { .. }) =>
        {
            let [read, written] = [one.operands[0], other.operands[0]];
            b.shape(read) == b.shape(written) && agree(b, read, written, size)
        }
        _ => wraps_after_narrowing(b, read, written, size).is_some(),
    }
}

/// With 64-bit integers, JAX reads at `wrap(narrow(i))` and writes at `narrow(wrap(i))`. The latter is `narrow(i)` or
/// that plus the length. If it is inside the array, the former tells which by its sign.
fn wraps_after_narrowing(b: &Builder, read: Value, written: Value, size: usize) -> Option<()> {
    let (narrow, length) = unwrapped(b, read)?;
    let wide = (operand_of(b, narrow, &OpKind::Convert)?, length);
    let is_integer = b.dtype(narrow) == b.dtype(written) && b.dtype(wide.0).is_integer();
    (is_integer && length >= size as i128 && unwrapped(b, operand_of(b, written, &OpKind::Convert)?)? == wide)
        .then_some(())
}

/// The `i` and the `n` of `select(i < 0, i + n, i)`.
fn unwrapped(b: &Builder, index: Value) -> Option<(Value, i128)> {
    let with_constant = |value: Value, kind: OpKind| {
        let node = b.node(value).filter(|node| node.kind == kind && b.dtype(node.operands[0]).is_integer())?;
        Some((node.operands[0], b.range(node.operands[1]).only()?))
    };
    let [test, wrapped, plain] = b.node(index).filter(|node| node.kind == OpKind::Select)?.operands[..] else {
        return None;
    };
    let is_negative = with_constant(test, OpKind::Compare { direction: Direction::Lt, total: false })? == (plain, 0);
    with_constant(wrapped, OpKind::Binary(BinaryOp::Add)).filter(|&(from, _)| is_negative && from == plain)
}
