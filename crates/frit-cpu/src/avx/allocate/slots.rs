//! Gives every value a slot in the frame, in case it is spilled. Values whose spans do not overlap may share one.
//!
//! A *family* is a parameter with the values that are passed to it, and so on. Its members get the same slot where they
//! can, and are offered the same register, so that passing them moves nothing.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use cranelift_entity::SecondaryMap;

use super::lifetimes::Lifetimes;
use crate::avx::program::{Class, Program, SLOT_BYTES, Virtual};

pub struct Slots {
    /// One member stands for each family.
    pub families: SecondaryMap<Virtual, Virtual>,
    pub offsets: SecondaryMap<Virtual, i32>,
    /// Two slots that the moves on an edge may use.
    pub spares: [i32; 2],
    pub frame_bytes: i32,
}

/// Members of a family that follow one another in a slot.
struct Run {
    class: Class,
    span: Range<u32>,
}

impl Slots {
    pub fn new(program: &Program, lifetimes: &Lifetimes) -> Self {
        let families = families(program);
        let mut runs: Vec<Run> = vec![];
        let mut run_of = SecondaryMap::with_capacity(program.values.len());
        let mut latest: SecondaryMap<Virtual, Option<usize>> = SecondaryMap::with_capacity(program.values.len());
        for block in &program.blocks {
            for (index, value) in block.definitions().enumerate() {
                let (span, latest) = (lifetimes.spans[value].clone(), &mut latest[families[value]]);
                if let Some(run) = latest.filter(|&run| runs[run].span.end <= span.start) {
                    (run_of[value], runs[run].span.end) = (run, span.end);
                    continue;
                }
                if latest.is_none() || index < block.params.len() {
                    *latest = Some(runs.len());
                }
                run_of[value] = runs.len();
                runs.push(Run { class: program.class(value), span });
            }
        }

        let spares = [program.frame_bytes, program.frame_bytes + program.vector_bytes];
        let mut frame_bytes = spares[1] + program.vector_bytes;
        let mut taken = Class::ALL.map(|_| BinaryHeap::new());
        let place = |Run { class, span }: &Run| {
            let taken = &mut taken[*class as usize];
            let offset = match taken.peek() {
                Some(&Reverse((end, offset))) if end <= span.start => {
                    taken.pop();
                    offset
                }
                _ => {
                    frame_bytes = align(frame_bytes, program.bytes(*class)) + program.bytes(*class);
                    frame_bytes - program.bytes(*class)
                }
            };
            taken.push(Reverse((span.end, offset)));
            offset
        };
        let places: Vec<i32> = runs.iter().map(place).collect();
        let offsets = run_of.iter().map(|(value, &run)| (value, places[run])).collect();
        Self { families, offsets, spares, frame_bytes: align(frame_bytes, SLOT_BYTES) }
    }
}

fn align(bytes: i32, multiple: i32) -> i32 {
    (bytes + multiple - 1) & -multiple
}

/// A value joins only the last parameter that it is passed to: variables that start alike are still rivals.
fn families(program: &Program) -> SecondaryMap<Virtual, Virtual> {
    let mut heirs: SecondaryMap<Virtual, Option<Virtual>> = SecondaryMap::new();
    for edge in program.blocks.iter().flat_map(|block| &block.edges) {
        let passed = edge.args.iter().zip(&program.blocks[edge.to].params);
        passed.filter(|&(&arg, _)| !program.is_constant(arg)).for_each(|(&arg, &param)| heirs[arg] = Some(param));
    }
    let mut parents: SecondaryMap<Virtual, Virtual> = program.values.keys().map(|value| (value, value)).collect();
    let root = |parents: &mut SecondaryMap<Virtual, Virtual>, mut value: Virtual| {
        while parents[value] != value {
            parents[value] = parents[parents[value]];
            value = parents[value];
        }
        value
    };
    for (value, heir) in heirs.iter().filter_map(|(value, &heir)| Some((value, heir?))) {
        let [a, b] = [value, heir].map(|member| root(&mut parents, member));
        parents[a.max(b)] = a.min(b);
    }
    program.values.keys().map(|value| (value, root(&mut parents, value))).collect()
}
