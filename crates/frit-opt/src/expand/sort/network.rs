//! A stable sort as one loop over the steps of a bitonic network.
//!
//! In each step, element `i` meets its *partner* `i ^ mask`, and the lesser of the two takes the lower index. Blocks
//! of 2, 4, 8, ... are merged in turn: first by mirroring the block, then at halving distances. As no step sorts
//! downwards, an array of any length acts as if it were padded with elements greater than all others, which never
//! move. An element whose partner lies past the end therefore stays put.

use frit_ir::{Literal, Value, Values};
use frit_types::{BinaryOp, Direction};

use super::index_type;
use super::order::Order;
use crate::builder::Builder;

/// `arrays` are the keys, and then the positions if ties have to be broken.
pub(super) fn sort(b: &mut Builder, arrays: &[Value], dim: usize, order: &Order) -> Values {
    let (shape, keys) = (b.shape(arrays[0]), order.keys.len());
    let masks = masks(shape[dim]);
    let table = b.constant(Literal::from_bits(index_type(shape[dim]), masks.iter().copied()), &[masks.len()]);
    b.repeat(masks.len(), arrays, |b, step, mine| {
        let mask = b.index_along(table, 0, step);
        let (partners, is_lower) = partners(b, mask, shape[dim]);
        let is_lower = b.broadcast(is_lower, &[dim], &shape);
        let theirs: Values = mine.iter().map(|&array| b.take_along(array, dim, partners)).collect();

        // Both partners ask the same question, whether the later element comes strictly before the earlier one, so
        // they agree even if the comparator is no order.
        let is_earlier = mine.get(keys).map_or(is_lower, |&position| b.compare(Direction::Lt, position, theirs[keys]));
        let later = b.select_all(is_earlier, &theirs[..keys], mine);
        let earlier = b.select_all(is_earlier, &mine[..keys], &theirs);
        let overtakes = order.before(b, &later, &earlier);
        let is_inverted = b.binary(BinaryOp::Xor, is_earlier, is_lower);
        let swap = b.binary(BinaryOp::Xor, overtakes, is_inverted);
        b.select_all(swap, &theirs, mine)
    })
}

/// The mask of each step.
fn masks(length: usize) -> Vec<u64> {
    let merge = |level: u32| [(2 << level) - 1].into_iter().chain((0..level).rev().map(|distance| 1 << distance));
    (0..length.next_power_of_two().ilog2()).flat_map(merge).collect()
}

/// Each element's partner, or itself if it has none, and whether it is the lower of the two.
fn partners(b: &mut Builder, mask: Value, length: usize) -> (Value, Value) {
    let own = b.iota(b.dtype(mask), &[length], 0);
    let mask = b.broadcast(mask, &[0], &[length]);
    let mut partner = b.binary(BinaryOp::Xor, own, mask);
    if !length.is_power_of_two() {
        let end = b.full_like(own, length as f64);
        let exists = b.compare(Direction::Lt, partner, end);
        partner = b.select(exists, partner, own);
    }
    (partner, b.compare(Direction::Lt, own, partner))
}
