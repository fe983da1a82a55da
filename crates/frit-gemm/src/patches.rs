//! The matrix of a convolution's patches (im2col), of which only a few lines exist at a time.
//!
//! A *pixel* is a place of one image of the output, and its *patch* is the inputs that the filter's taps meet there.
//! Each pixel has a line, and each group is a member of the batch.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use frit_simd::{VECTOR_BYTES, Vector, room};
use frit_types::{Axis, Convolution};

use crate::factor::{Lines, Source};

pub struct Patches<'a> {
    input: &'a [u8],
    axes: &'a [Axis],
    /// The bytes of an element, of one group's channels, and of all channels.
    size: usize,
    channels: usize,
    place: usize,
    /// For each tap: its distance from the first in bytes of the input, and along each axis.
    offsets: Vec<usize>,
    reaches: Vec<i64>,
}

/// Bytes that lie together in a patch and in the input.
#[derive(Clone, Copy)]
struct Run {
    tap: usize,
    from: usize,
    to: usize,
    length: usize,
}

impl<'a> Patches<'a> {
    pub fn new(problem: &'a Convolution, input: &'a [u8]) -> Self {
        let (axes, size) = (&problem.axes[..], problem.arithmetic.operands.bytes());
        let (channels, place) = (problem.inputs * size, problem.groups * problem.inputs * size);
        let (mut offsets, mut reaches, mut tap) = (Vec::new(), Vec::new(), vec![0; axes.len()]);
        for _ in 0..axes.iter().map(|axis| axis.filter).product() {
            let own = || axes.iter().zip(&tap).map(|(axis, at)| (axis, at * axis.dilation));
            offsets.push(own().fold(0, |offset, (axis, reach)| offset * axis.input + reach) * place);
            reaches.extend(own().map(|(_, reach)| reach as i64));
            advance(&mut tap, axes.iter().map(|axis| axis.filter));
        }
        Self { input, axes, size, channels, place, offsets, reaches }
    }

    /// Those of each tap in some bytes of a patch, and the same with neighbours joined.
    fn runs(&self, part: Range<usize>) -> [Vec<Run>; 2] {
        let taps = part.start / self.channels..part.end.div_ceil(self.channels);
        let runs = Vec::from_iter(taps.map(|tap| {
            let (start, end) = (part.start.max(tap * self.channels), part.end.min((tap + 1) * self.channels));
            Run {
                tap,
                from: self.offsets[tap] + start - tap * self.channels,
                to: start - part.start,
                length: end - start,
            }
        }));
        let mut joined: Vec<Run> = Vec::with_capacity(runs.len());
        for &run in &runs {
            match joined.last_mut() {
                Some(last) if last.from + last.length == run.from => last.length += run.length,
                _ => joined.push(run),
            }
        }
        [runs, joined]
    }
}

impl Source for Patches<'_> {
    fn lines<'a>(
        &'a self,
        group: usize,
        pixels: Range<usize>,
        part: Range<usize>,
        to: &'a mut Vec<Vector>,
    ) -> Lines<'a> {
        let (axes, [runs, joined]) = (self.axes, self.runs(part.start * self.size..part.end * self.size));
        let stride = (part.len() * self.size).next_multiple_of(VECTOR_BYTES);
        // A short copy may spill over, onto bytes that are written later.
        let bytes: &mut [u8] = cast_slice_mut(room(to, pixels.len() * stride / VECTOR_BYTES + 1));
        let (mut pixel, mut corner, mut image) = (vec![0; axes.len()], vec![0; axes.len()], pixels.start);
        for (at, axis) in pixel.iter_mut().zip(axes).rev() {
            (*at, image) = (image % axis.output, image / axis.output);
        }
        for line in 0..pixels.len() {
            let (mut place, mut is_inside, line) = (image as i64, true, &mut bytes[line * stride..]);
            for ((axis, at), corner) in axes.iter().zip(&pixel).zip(&mut corner) {
                *corner = (at * axis.stride) as i64 - axis.low;
                place = place * axis.input as i64 + *corner;
                is_inside &= *corner >= 0 && *corner as usize + (axis.filter - 1) * axis.dilation < axis.input;
            }
            let first = (place * self.place as i64) as isize + (group * self.channels) as isize;
            let meets_input = |tap: usize| {
                let mut along = axes.iter().zip(&corner).zip(&self.reaches[tap * axes.len()..]);
                along.all(|((axis, corner), reach)| ((corner + reach) as usize) < axis.input)
            };
            for run in if is_inside { &joined } else { &runs } {
                let to = &mut line[run.to..];
                if is_inside || meets_input(run.tap) {
                    copy(&self.input[run.from.wrapping_add_signed(first)..], to, run.length);
                } else if run.length <= VECTOR_BYTES {
                    to[..VECTOR_BYTES].fill(0);
                } else {
                    to[..run.length].fill(0);
                }
            }
            image += usize::from(advance(&mut pixel, axes.iter().map(|axis| axis.output)));
        }
        Lines { bytes, stride, count: pixels.len(), length: part.len() }
    }
}

/// It may copy up to a vector's bytes, since a copy of a constant size is no call.
#[inline(always)]
fn copy(from: &[u8], to: &mut [u8], length: usize) {
    match from.first_chunk::<VECTOR_BYTES>() {
        Some(chunk) if length <= VECTOR_BYTES => to[..VECTOR_BYTES].copy_from_slice(chunk),
        _ => to[..length].copy_from_slice(&from[..length]),
    }
}

/// Goes on to the next index in row-major order. Tells whether that is the first again.
#[inline(always)]
pub fn advance(index: &mut [usize], lengths: impl DoubleEndedIterator<Item = usize>) -> bool {
    index.iter_mut().rev().zip(lengths.rev()).all(|(at, length)| {
        *at = if *at + 1 == length { 0 } else { *at + 1 };
        *at == 0
    })
}
