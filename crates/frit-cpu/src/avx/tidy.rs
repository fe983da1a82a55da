//! Passes between selection and allocation. They shorten the lives of values, and make them cheaper to spill.

use std::mem;

use cranelift_entity::SecondaryMap;

use super::format::XMM;
use super::opcodes::{Effect, Shape};
use super::program::{Class, Inst, Operand, Program, Virtual};

pub type Uses = SecondaryMap<Virtual, u32>;

/// Returns how often each value is still used.
pub fn remove_dead_code(program: &mut Program) -> Uses {
    let mut uses = Uses::with_capacity(program.values.len());
    for block in program.blocks.iter_mut().rev() {
        block.edges.iter().flat_map(|edge| &edge.args).for_each(|&arg| uses[arg] += 1);
        let mut needs_flags = block.condition.is_some();
        block.insts.reverse();
        block.insts.retain(|inst| {
            let is_live = match inst.code.effect {
                Effect::SetsFlags => mem::take(&mut needs_flags),
                Effect::Stores | Effect::Locks => true,
                Effect::None | Effect::ReadsFlags => inst.result.is_some_and(|result| uses[result] > 0),
            };
            if is_live {
                needs_flags |= inst.code.effect == Effect::ReadsFlags;
                inst.each_use(|value| uses[value] += 1);
            }
            is_live
        });
        block.insts.reverse();
    }
    uses
}

/// Spills no more of a vector register than the longest instruction uses.
pub fn fit_vectors(program: &mut Program) {
    let lengths = program.blocks.iter().flat_map(|block| &block.insts).map(|inst| inst.code.length);
    program.vector_bytes = lengths.fold(XMM as u8, u8::max).into();
}

/// Folds a load into its only user, or else moves a load of a vector down to its first. None passes a store.
pub fn sink_loads(program: &mut Program, uses: &Uses) {
    // Loads are known by their place in `kept`, and those before `movable` are behind a store or in another block.
    let mut places: SecondaryMap<Virtual, Option<usize>> = SecondaryMap::with_capacity(program.values.len());
    let mut kept: Vec<Option<Inst>> = vec![];
    for block in &mut program.blocks {
        let (start, mut movable) = (kept.len(), kept.len());
        for mut inst in block.insts.drain(..) {
            for operand in inst.operands {
                let Operand::Register(value) = operand else { continue };
                let Some(place) = places[value].take().filter(|&place| place >= movable) else { continue };
                let load = kept[place].expect("a load moves only once");
                if uses[value] == 1 && fold(&mut inst, &load) {
                    kept[place] = None;
                } else if load.code.class == Class::Vector {
                    kept[place] = None;
                    kept.push(Some(load));
                }
            }
            if let (Some(result), [Operand::Absent, Operand::Memory(_), _]) = (inst.result, inst.operands) {
                places[result] = Some(kept.len());
            }
            kept.push(Some(inst));
            if inst.code.writes_memory() {
                movable = kept.len();
            }
        }
        block.insts.extend(kept[start..].iter().flatten());
    }
}

/// Lets `user` read memory in the load's place, if it can.
fn fold(user: &mut Inst, load: &Inst) -> bool {
    if load.code.shape != Shape::Load || !(1..=load.code.reads).contains(&user.code.reads) || user.has_address() {
        return false;
    }
    let is_loaded = |operand| load.result.map(Operand::Register) == Some(operand);
    if is_loaded(user.operands[0]) && user.code.commutes {
        user.operands.swap(0, 1);
    }
    let mut positions = if user.code.shape == Shape::Fused { 0..3 } else { 1..2 };
    let position = positions.find(|&position| is_loaded(user.operands[position]));
    position.inspect(|&position| user.operands[position] = load.operands[1]).is_some()
}

/// Passes the values that outlive a loop to parameters of the block after it.
///
/// The allocator takes a value to live from its definition to its last use, in the order of the blocks. A loop leaves
/// from its head, so a carried value would otherwise seem alive all through the body, beside its own successor.
pub fn close_loops(program: &mut Program) {
    let mut last_block = SecondaryMap::with_capacity(program.values.len());
    for (number, block) in program.blocks.iter().enumerate() {
        block.each_use(|value| last_block[value] = number);
    }
    let mut names: SecondaryMap<Virtual, Option<Virtual>> = SecondaryMap::new();
    // For each open loop: where it ends, and the values defined in it that are used from there on.
    let mut open: Vec<(usize, Vec<Virtual>)> = vec![];
    for number in 0..program.blocks.len() {
        let mut defined: Vec<Virtual> = program.blocks[number].definitions().collect();
        if let Some((_, escaping)) = open.pop_if(|(end, _)| *end == number)
            && let [exit] = program.blocks[number].predecessors[..]
        {
            for &value in &escaping {
                let param = program.fresh(program.class(value));
                program.blocks[number].params.push(param);
                let edge = program.blocks[exit].edges.iter_mut().find(|edge| edge.to == number);
                edge.expect("a predecessor has an edge").args.push(names[value].replace(param).unwrap_or(value));
            }
            defined.extend(escaping);
        }
        let (block, name) = (&mut program.blocks[number], |value| names[value].unwrap_or(value));
        block.insts.iter_mut().for_each(|inst| inst.rename_uses(name));
        block.edges.iter_mut().flat_map(|edge| &mut edge.args).for_each(|arg| *arg = name(*arg));
        open.extend(block.loop_end.map(|end| (end, vec![])));
        if let Some((end, escaping)) = open.last_mut() {
            escaping.extend(defined.into_iter().filter(|&value| last_block[value] >= *end));
        }
    }
}
