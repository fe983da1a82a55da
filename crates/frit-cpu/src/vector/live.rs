//! Finds the values that writes and branches depend on. The emitter writes every form of a register, so most are dead.

use cranelift_entity::{EntityRef, EntitySet, SecondaryMap};
use smallvec::SmallVec;

use super::{Block, Edge, Function, Op, Value};

impl Function {
    pub fn live_values(&self) -> EntitySet<Value> {
        let mut incoming: SecondaryMap<Block, SmallVec<[&Edge; 2]>> = SecondaryMap::with_capacity(self.blocks.len());
        self.blocks.values().flat_map(|block| &block.edges).for_each(|edge| incoming[edge.to].push(edge));
        let mut needed: Vec<Value> = self.nodes.keys().filter(|&value| self.op(value).writes()).collect();
        needed.extend(self.blocks.values().filter_map(|block| block.condition));
        needed.extend(self.blocks[Block::new(0)].params());

        let mut live = EntitySet::with_capacity(self.nodes.len());
        while let Some(value) = needed.pop() {
            match self.op(value) {
                _ if !live.insert(value) => {}
                Op::Param => {
                    let block = self.block_of(value);
                    let position = value.index() - self.blocks[block].values.start;
                    needed.extend(incoming[block].iter().map(|edge| edge.args[position]));
                }
                op => self.each_operand(op, |operand| needed.push(operand)),
            }
        }
        live
    }
}
