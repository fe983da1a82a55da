//! Frit's own back end for x86-64 with AVX2 or AVX-512: from the vector IR to machine code.
//!
//! It is small and quick because a function calls nothing, and its control flow is structured.
//!
//! `select` chooses instructions on virtual registers, `tidy` prepares them for `allocate`, and `encode` lays them out.
//! Every vector instruction has a VEX or EVEX encoding, so none waits on the upper half of a register.

mod allocate;
mod encode;
mod format;
mod opcodes;
mod program;
mod select;
mod tidy;

use crate::vector::Function;

/// Machine code for the System V calling convention, which runs at any multiple of 64 bytes in any process.
pub fn compile(function: &Function) -> Vec<u8> {
    let program = prepare(function);
    encode::function(&program, &allocate::registers(&program))
}

fn prepare(function: &Function) -> program::Program {
    let mut program = select::instructions(function);
    let uses = tidy::remove_dead_code(&mut program);
    tidy::sink_loads(&mut program, &uses);
    tidy::close_loops(&mut program);
    tidy::fit_vectors(&mut program);
    program
}

/// How often each innermost loop that is not cold touches the stack on an iteration.
#[cfg(test)]
pub fn stack_accesses(function: &Function) -> Vec<usize> {
    use allocate::Step;
    use program::{Address, Operand};

    let program = prepare(function);
    let allocation = allocate::registers(&program);
    let is_stack = |place: &allocate::Residence| matches!(place, Operand::Memory(Address { base: None, .. }));
    let touches = |step: &&Step| match step {
        Step::Move { to, from, .. } => is_stack(to) || is_stack(from),
        Step::Inst(inst) => inst.operands.iter().any(is_stack),
    };
    let count = |(first, header): (usize, &program::Block)| {
        let blocks = first..header.loop_end.filter(|_| !header.is_cold)?;
        let hot = blocks.clone().filter(|&block| !program.blocks[block].is_cold);
        let steps = hot.clone().flat_map(|block| {
            let (edges, placed) = (&program.blocks[block].edges, &allocation.blocks[block]);
            let inside = edges.iter().zip(&placed.edges).filter(|(edge, _)| blocks.contains(&edge.to));
            placed.steps.iter().chain(inside.flat_map(|(_, steps)| steps))
        });
        hot.skip(1).all(|block| program.blocks[block].loop_end.is_none()).then(|| steps.filter(touches).count())
    };
    program.blocks.iter().enumerate().filter_map(count).collect()
}
