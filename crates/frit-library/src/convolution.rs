//! Convolutions and their gradients as blocked matmuls.
//!
//! A *pixel* is a place of one image of the output, and its *patch* is the inputs that the filter's taps meet there.
//! The matrix of all patches is never built. Each thread holds one *block* of it at a time: some pixels, some taps, one
//! group.
//!
//! The input is `[images, space.., groups, inputs]`, the filter `[groups, outputs, space.., inputs]`, and the output
//! `[images, space.., groups, outputs]`. As faer's matrices are column-major, a pixel is a column.

use std::ops::Range;

use faer::{MatMut, MatRef};

use crate::matmuls::{add_matmul, plain};
use crate::number::Number;
use crate::threads::{Threads, share};

const BLOCK_PIXELS: usize = 192;
/// A block has as many whole taps as fit in so many terms, and at least one.
const BLOCK_TERMS: usize = 512;
/// The gradient of a filter is summed in at most so many parts, which together hold at most so many numbers.
const MAX_PARTS: usize = 32;
const MAX_PARTIAL_SUMS: usize = 1 << 22;

/// Output `i` and tap `k` meet at input `i * stride + k * dilation - low`. The first three are lengths.
#[derive(Clone, Copy)]
pub struct Axis {
    pub input: usize,
    pub filter: usize,
    pub output: usize,
    pub stride: usize,
    pub dilation: usize,
    pub low: i64,
}

pub struct Geometry {
    pub images: usize,
    pub groups: usize,
    /// The channels of one group.
    pub inputs: usize,
    pub outputs: usize,
    pub axes: Vec<Axis>,
}

struct Block<'a> {
    pixels: Range<usize>,
    group: usize,
    /// The part of a patch that its taps make up.
    terms: Range<usize>,
    /// For each pixel and then each tap: the place in the input, unless it is padding.
    places: &'a [Option<usize>],
}

impl Geometry {
    fn count(&self, length: fn(&Axis) -> usize) -> usize {
        self.axes.iter().map(length).product()
    }

    fn terms(&self) -> usize {
        self.count(|axis| axis.filter) * self.inputs
    }

    /// For each flat index: what it adds to the input's coordinate along each axis, the last axis first.
    fn reaches(&self, indices: Range<usize>, each: fn(&Axis) -> (usize, usize, i64)) -> Vec<i64> {
        let mut reaches = Vec::with_capacity(indices.len() * self.axes.len());
        for mut index in indices {
            for (length, step, low) in self.axes.iter().rev().map(each) {
                reaches.push((index % length * step) as i64 - low);
                index /= length;
            }
        }
        reaches
    }

    /// Visits the blocks of some pixels, each with room for its patches.
    fn for_each_block<T: Number>(&self, pixels: Range<usize>, mut visit: impl FnMut(&Block, &mut [T])) {
        let (taps, rank) = (self.count(|axis| axis.filter), self.axes.len());
        let (image_pixels, image_places) = (self.count(|axis| axis.output), self.count(|axis| axis.input));
        let block_taps = taps.div_ceil(taps.div_ceil((BLOCK_TERMS / self.inputs).max(1)));
        let mut room = vec![T::of(0.0); BLOCK_PIXELS.min(pixels.len()) * block_taps * self.inputs];
        let mut places = Vec::new();
        for pixels in cut(pixels, BLOCK_PIXELS) {
            let corners = self.reaches(pixels.clone(), |axis| (axis.output, axis.stride, axis.low));
            for taps in cut(0..taps, block_taps) {
                let offsets = self.reaches(taps.clone(), |axis| (axis.filter, axis.dilation, 0));
                places.clear();
                for (pixel, corner) in pixels.clone().zip(corners.chunks_exact(rank)) {
                    let image = pixel / image_pixels * image_places;
                    places.extend(offsets.chunks_exact(rank).map(|offset| Some(image + self.place(corner, offset)?)));
                }
                let terms = taps.start * self.inputs..taps.end * self.inputs;
                for group in 0..self.groups {
                    let block = Block { pixels: pixels.clone(), group, terms: terms.clone(), places: &places };
                    visit(&block, &mut room[..places.len() * self.inputs]);
                }
            }
        }
    }

    fn place(&self, corner: &[i64], offset: &[i64]) -> Option<usize> {
        let mut coordinates = self.axes.iter().zip(corner.iter().zip(offset).rev());
        coordinates.try_fold(0, |place, (axis, (corner, offset))| {
            Some(place * axis.input + usize::try_from(corner + offset).ok().filter(|&at| at < axis.input)?)
        })
    }

    fn channels(&self, place: usize, group: usize) -> Range<usize> {
        let first = (place * self.groups + group) * self.inputs;
        first..first + self.inputs
    }

    fn gather<'a, T: Number>(&self, block: &Block, input: &[T], room: &'a mut [T]) -> MatRef<'a, T> {
        for (channels, place) in room.chunks_exact_mut(self.inputs).zip(block.places) {
            match *place {
                Some(place) => channels.copy_from_slice(&input[self.channels(place, block.group)]),
                None => channels.fill(T::of(0.0)),
            }
        }
        MatRef::from_column_major_slice(room, block.terms.len(), block.pixels.len())
    }

    fn filter_part<'a, T>(&self, block: &Block, filter: &'a [T]) -> MatRef<'a, T> {
        let whole = MatRef::from_column_major_slice(filter, self.terms(), self.groups * self.outputs);
        whole.submatrix(block.terms.start, block.group * self.outputs, block.terms.len(), self.outputs)
    }

    fn output_part<'a, T>(&self, block: &Block, output: &'a [T]) -> MatRef<'a, T> {
        let channels = self.groups * self.outputs;
        let whole = MatRef::from_column_major_slice(output, channels, output.len() / channels);
        whole.submatrix(block.group * self.outputs, block.pixels.start, self.outputs, block.pixels.len())
    }
}

fn cut(whole: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    whole.clone().step_by(length).map(move |start| start..whole.end.min(start + length))
}

pub(crate) fn add_output<T: Number>(sums: &mut [T], shape: &Geometry, input: &[T], filter: &[T], threads: Threads) {
    let channels = shape.groups * shape.outputs;
    let parts = cut(0..sums.len() / channels, BLOCK_PIXELS).zip(sums.chunks_mut(BLOCK_PIXELS * channels));
    share(threads, parts.collect(), |(pixels, sums)| {
        let mut sums = MatMut::from_column_major_slice_mut(sums, channels, pixels.len());
        shape.for_each_block(pixels, |block, room| {
            let (weights, patches) = (shape.filter_part(block, filter), shape.gather(block, input, room));
            let sums = sums.as_mut().subrows_mut(block.group * shape.outputs, shape.outputs);
            add_matmul(sums, T::of(1.0), plain(weights.transpose()), plain(patches), threads);
        });
    });
}

/// The patches of one image overlap, so a part has whole images.
pub(crate) fn add_input<T: Number>(sums: &mut [T], shape: &Geometry, filter: &[T], output: &[T], threads: Threads) {
    let (image_pixels, image_size) = (shape.count(|axis| axis.output), sums.len() / shape.images);
    let images = (BLOCK_PIXELS / image_pixels).max(1);
    let parts = cut(0..shape.images * image_pixels, images * image_pixels).zip(sums.chunks_mut(images * image_size));
    share(threads, parts.collect(), |(pixels, sums)| {
        let first_place = pixels.start / image_pixels * shape.count(|axis| axis.input);
        shape.for_each_block(pixels, |block, room: &mut [T]| {
            room.fill(T::of(0.0));
            let patches = MatMut::from_column_major_slice_mut(room, block.terms.len(), block.pixels.len());
            let (weights, gradients) = (shape.filter_part(block, filter), shape.output_part(block, output));
            add_matmul(patches, T::of(1.0), plain(weights), plain(gradients), threads);
            for (channels, place) in room.chunks_exact(shape.inputs).zip(block.places) {
                if let Some(place) = place {
                    add(&mut sums[shape.channels(place - first_place, block.group)], channels);
                }
            }
        });
    });
}

pub(crate) fn add_filter<T: Number>(sums: &mut [T], shape: &Geometry, input: &[T], output: &[T], threads: Threads) {
    let (pixels, size) = (shape.images * shape.count(|axis| axis.output), sums.len());
    let per_part = pixels.div_ceil((MAX_PARTIAL_SUMS / size).clamp(1, MAX_PARTS)).next_multiple_of(BLOCK_PIXELS);
    let mut later = vec![T::of(0.0); (pixels.div_ceil(per_part) - 1) * size];
    let parts = cut(0..pixels, per_part).zip([&mut *sums].into_iter().chain(later.chunks_exact_mut(size)));
    share(threads, parts.collect(), |(pixels, sums)| {
        let mut sums = MatMut::from_column_major_slice_mut(sums, shape.terms(), shape.groups * shape.outputs);
        shape.for_each_block(pixels, |block, room| {
            let (patches, gradients) = (shape.gather(block, input, room), shape.output_part(block, output));
            let (terms, outputs) = (&block.terms, shape.outputs);
            let sums = sums.as_mut().submatrix_mut(terms.start, block.group * outputs, terms.len(), outputs);
            add_matmul(sums, T::of(1.0), plain(patches), plain(gradients.transpose()), threads);
        });
    });
    later.chunks_exact(size).for_each(|part| add(sums, part));
}

fn add<T: Number>(sums: &mut [T], terms: &[T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
}
