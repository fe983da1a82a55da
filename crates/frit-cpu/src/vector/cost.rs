//! A rough count of the instructions that a function runs, for choosing between two that do the same.

use frit_kernel::{Binary, Ty};

use super::{Access, Function, Op, Value};

/// The share of the time that a cold block is taken to run.
const COLD: f64 = 0.125;
/// A scalar instruction has units of its own, and often folds into an address.
const SCALAR: f64 = 0.5;
/// The two parts of a vector do not wait for each other.
const TWO_PARTS: f64 = 1.6;
/// The instructions for each lane that is done alone: to find it or take it out, and to put its result in.
const LANE: f64 = 3.0;

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub total: f64,
    /// The part that goes to anything but one instruction for one operation on 32-bit lanes.
    pub overhead: f64,
}

impl Function {
    pub fn cost(&self) -> Cost {
        let (live, mut cost) = (self.live_values(), Cost::default());
        // The header of each open loop, and how often it runs.
        let mut open = vec![];
        for (block, data) in &self.blocks {
            let around = open.last().map_or(1.0, |&(_, runs)| runs);
            open.extend(data.iterations.map(|iterations| (block, around * iterations as f64)));
            let runs = open.last().map_or(1.0, |&(_, runs)| runs) * if data.is_cold { COLD } else { 1.0 };
            for each in data.body().filter(|&value| live.contains(value)).map(|value| self.instructions(value)) {
                cost.total += runs * each;
                cost.overhead += runs * if data.is_cold { each } else { (each - 1.0).max(0.0) };
            }
            open.pop_if(|(header, _)| data.edges.iter().any(|edge| edge.to == *header));
        }
        cost
    }

    fn instructions(&self, value: Value) -> f64 {
        let lanes = self.machine.lanes as f64;
        match (self.op(value), self.nodes[value].ty) {
            (Op::Constant(_) | Op::Lanes(_) | Op::Frame(_), _) => 0.0,
            (Op::LoadLanes(id) | Op::StoreLanes(id, _), _) => self.access_instructions(&self.accesses[id]),
            (_, Some(ty)) if !ty.is_vector && !ty.lane.is_float() => SCALAR,
            (Op::Binary(Binary::Div | Binary::UDiv, ..), Some(ty)) if !ty.lane.is_float() => lanes * LANE,
            (Op::Binary(Binary::UMulHi, ..), Some(ty)) if ty.lane == Ty::I64 => lanes * LANE,
            (_, Some(ty)) if ty.is_vector && self.is_in_parts(ty.lane) => TWO_PARTS,
            _ => 1.0,
        }
    }

    fn is_in_parts(&self, ty: Ty) -> bool {
        self.machine.lanes * ty.bits() as usize > 8 * self.machine.isa.vector_bytes()
    }

    /// Cells at known distances take an access and a shuffle for each stretch of memory that a register could hold.
    fn access_instructions(&self, access: &Access) -> f64 {
        let (lanes, alone) = (self.machine.lanes, access.lanes.len() as f64 * LANE);
        if access.index.is_some() {
            return alone;
        }
        if access.run(0..lanes).is_some() {
            return if self.is_in_parts(access.cell.ty()) { 2.0 } else { 1.0 };
        }
        let reach = (lanes * size_of::<u32>()) as u64;
        let (mut start, mut stretches) = (None, 0.0);
        for offset in access.lanes.iter().map(|lane| access.offsets[lane]) {
            if start.is_none_or(|start| offset.abs_diff(start) >= reach) {
                (start, stretches) = (Some(offset), stretches + 1.0);
            }
        }
        1.0 + stretches
    }
}
