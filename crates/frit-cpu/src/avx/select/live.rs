//! Finds the values that effects and branches depend on. The emitter writes every form of a register, so most are dead.

use cranelift_codegen::ir::{Block, BlockCall, Function, Value, ValueDef};
use cranelift_entity::{EntitySet, SecondaryMap};
use smallvec::SmallVec;

pub fn values(function: &Function) -> EntitySet<Value> {
    let (dfg, pool) = (&function.dfg, &function.dfg.value_lists);
    let mut incoming: SecondaryMap<Block, SmallVec<[BlockCall; 2]>> = SecondaryMap::new();
    let mut needed: Vec<Value> = vec![];
    for inst in function.layout.blocks().flat_map(|block| function.layout.block_insts(block)) {
        if !dfg.has_results(inst) || dfg.insts[inst].opcode().can_store() {
            needed.extend(dfg.inst_args(inst));
            for &call in dfg.insts[inst].branch_destination(&dfg.jump_tables, &dfg.exception_tables) {
                incoming[call.block(pool)].push(call);
            }
        }
    }
    let mut live = EntitySet::with_capacity(dfg.num_values());
    while let Some(value) = needed.pop() {
        if !live.insert(value) {
            continue;
        }
        match dfg.value_def(value) {
            ValueDef::Result(inst, _) => needed.extend(dfg.inst_args(inst)),
            ValueDef::Param(block, position) => {
                needed.extend(incoming[block].iter().filter_map(|call| call.args(pool).nth(position)?.as_value()));
            }
            ValueDef::Union(..) => unreachable!("only Cranelift's optimiser makes unions"),
        }
    }
    live
}
