//! Where values live and are used, and how many live at once.
//!
//! A block has a *position* for its parameters, one for each instruction, and one for its edges. A value's *span* runs
//! from its definition to its last use, or to the end of a loop that uses it and does not define it.

use std::ops::Range;

use cranelift_entity::SecondaryMap;
use smallvec::SmallVec;

use crate::avx::opcodes::Shape;
use crate::avx::program::{Class, Program, Virtual};

/// What leaving a loop adds to a distance: more than any loop is long.
const LOOP_EXIT: u64 = 1 << 32;
const NEVER: u64 = 1 << 56;

pub struct Lifetimes {
    /// The position of each block, and then the end.
    pub starts: Vec<u32>,
    pub spans: SecondaryMap<Virtual, Range<u32>>,
    /// The positions of the uses in blocks that are not cold, in order.
    uses: SecondaryMap<Virtual, SmallVec<[u32; 4]>>,
    /// For each block, the positions of the loops around it, outermost first.
    pub loops: Vec<SmallVec<[Range<u32>; 4]>>,
    /// For each position and class, the registers that would hold all but the constants.
    pressure: Vec<[i32; Class::ALL.len()]>,
}

impl Lifetimes {
    pub fn new(program: &Program) -> Self {
        let mut starts = vec![0];
        for (number, block) in program.blocks.iter().enumerate() {
            starts.push(starts[number] + block.insts.len() as u32 + 2);
        }
        let mut spans: SecondaryMap<Virtual, Range<u32>> = SecondaryMap::with_capacity(program.values.len());
        let mut uses: SecondaryMap<Virtual, SmallVec<_>> = SecondaryMap::with_capacity(program.values.len());
        let mut pressure = vec![[0; Class::ALL.len()]; starts[program.blocks.len()] as usize + 1];
        let (mut loops, mut around) = (vec![], SmallVec::<[Range<u32>; 4]>::new());
        for (block, &start) in program.blocks.iter().zip(&starts) {
            around.retain(|positions| positions.contains(&start));
            around.extend(block.loop_end.map(|end| start..starts[end]));
            // Even a parameter that nothing uses is written, so it needs a place of its own.
            block.params.iter().for_each(|&param| spans[param] = start..start + 1);
            for (inst, position) in block.insts.iter().zip(start + 1..) {
                inst.result.into_iter().for_each(|result| spans[result] = position..position);
                if let Shape::Accumulate(_) = inst.code.shape {
                    pressure[position as usize][Class::General as usize] += 2;
                    pressure[position as usize + 1][Class::General as usize] -= 2;
                }
            }
            let mut note = |value: Virtual, position: u32| {
                let span = &mut spans[value];
                let entered = around.iter().find(|positions| positions.start > span.start);
                span.end = span.end.max(entered.map_or(position, |positions| positions.end));
                if !block.is_cold {
                    uses[value].push(position);
                }
            };
            for (inst, position) in block.insts.iter().zip(start + 1..) {
                inst.each_use(|value| note(value, position));
            }
            let args = block.edges.iter().flat_map(|edge| &edge.args);
            args.for_each(|&arg| note(arg, start + 1 + block.insts.len() as u32));
            loops.push(around.clone());
        }

        for value in program.blocks.iter().flat_map(|block| block.definitions()) {
            pressure[spans[value].start as usize][program.class(value) as usize] += 1;
            pressure[spans[value].end as usize][program.class(value) as usize] -= 1;
        }
        for position in 1..pressure.len() {
            pressure[position] = std::array::from_fn(|class| pressure[position][class] + pressure[position - 1][class]);
        }
        Self { starts, spans, uses, loops, pressure }
    }

    /// Whether a value comes into a block from before it.
    pub fn enters(&self, value: Virtual, block: usize) -> bool {
        self.spans[value].start < self.starts[block] && self.starts[block] < self.spans[value].end
    }

    /// How long after `position`, in `block`, the next use is, if loops go round and cold blocks are not entered.
    pub fn distance(&self, value: Virtual, block: usize, position: u32) -> u64 {
        let uses = &self.uses[value];
        let first_from = |start: u32| uses.get(uses.partition_point(|&used| used < start)).copied();
        let (next, mut exits) = (first_from(position), 0);
        for positions in self.loops[block].iter().rev() {
            if next.is_some_and(|next| next < positions.end) {
                break;
            }
            if self.spans[value].start < positions.start
                && let Some(first) = first_from(positions.start).filter(|&first| first < positions.end)
            {
                return exits + u64::from(positions.end - position + first - positions.start);
            }
            exits += LOOP_EXIT;
        }
        next.map_or(NEVER, |next| exits + u64::from(next - position))
    }

    /// The most registers that a loop needs at once for values of its own. Its cold blocks look after themselves.
    pub fn own_pressure(&self, program: &Program, blocks: Range<usize>, class: Class) -> usize {
        let (header, at) = (&program.blocks[blocks.start], |position: u32| self.pressure[position as usize]);
        let params = header.params.iter().filter(|&&param| program.class(param) == class).count();
        let entry = at(self.starts[blocks.start])[class as usize];
        let counted = blocks.filter(|&block| header.is_cold || !program.blocks[block].is_cold);
        let positions = counted.flat_map(|block| self.starts[block]..self.starts[block + 1]);
        params + (positions.map(|position| at(position)[class as usize]).fold(entry, i32::max) - entry) as usize
    }
}
