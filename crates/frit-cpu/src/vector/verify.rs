//! Checks all that the back ends rely on.
//!
//! - The blocks share out the values in order, and an edge has an argument of the right type for each parameter.
//! - Control flow is structured. Every block but the first has an earlier predecessor. A *loop* is a run of blocks that
//!   ends in the one edge back to its first, and is entered only there. Loops nest, and an edge that leaves one leads
//!   to the block after it, or to one that only returns.
//! - A value's definition dominates its uses.
//! - Operands and results have the types that their operation takes, and the machine has the operation.

use cranelift_entity::{EntityRef, SecondaryMap};
use frit_kernel::{Binary, Cast, Ty, Unary};

use super::{Access, Block, Comparison, Function, I32, I64, MASK, Op, PRED, Type, Value};
use crate::lanes::LaneSet;

/// Says what is wrong, and where.
pub fn verify(function: &Function) -> Result<(), String> {
    let machine = function.machine;
    ensure(machine.isa.lanes().contains(&machine.lanes), || format!("{} has no such number of lanes", machine.isa))?;
    layout(function)?;
    loops(function)?;
    let dominators = dominators(function)?;
    for (block, data) in &function.blocks {
        let is_visible = |operand: Value, before: usize| {
            let (home, mut at) = (function.block_of(operand), block);
            while at > home {
                at = dominators[at];
            }
            operand.index() < before && at == home && function.nodes[operand].ty.is_some()
        };
        for value in data.body() {
            let mut are_visible = true;
            function.each_operand(function.op(value), |operand| are_visible &= is_visible(operand, value.index()));
            ensure(are_visible, || format!("{value} has an operand that is not defined on every path to it"))?;
            ensure(is_well_typed(function, value), || format!("`{}` breaks its typing rule", function.line(value)))?;
        }
        let has = |value: Value, ty: Type| is_visible(value, data.values.end) && function.ty(value) == ty;
        let is_branch = data.condition.is_some_and(|condition| has(condition, PRED)) && data.edges.len() == 2;
        let is_plain = data.condition.is_none() && data.edges.len() < 2;
        ensure(is_branch || is_plain, || format!("{block} needs a predicate for two edges, and none for fewer"))?;
        for edge in &data.edges {
            let target = &function.blocks[edge.to];
            let fit = edge.args.iter().zip(target.params()).all(|(&arg, param)| has(arg, function.ty(param)));
            ensure(fit && edge.args.len() == target.params, || format!("{block} has wrong arguments for {}", edge.to))?;
        }
    }
    Ok(())
}

fn ensure(holds: bool, complaint: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(complaint()) }
}

fn layout(function: &Function) -> Result<(), String> {
    let mut next = 0;
    for (block, data) in &function.blocks {
        let is_in_order =
            data.values.start == next && (next + data.params..=function.nodes.len()).contains(&data.values.end);
        let is_param = |param| function.op(param) == Op::Param && function.nodes[param].ty.is_some();
        ensure(is_in_order && data.params().all(is_param), || format!("{block} does not start with its parameters"))?;
        ensure(data.edges.iter().all(|edge| function.blocks.is_valid(edge.to)), || format!("{block} leads nowhere"))?;
        next = data.values.end;
    }
    ensure(next == function.nodes.len() && !function.blocks.is_empty(), || "some values are in no block".into())
}

fn loops(function: &Function) -> Result<(), String> {
    let mut lasts: SecondaryMap<Block, Option<Block>> = SecondaryMap::new();
    for (block, data) in &function.blocks {
        for edge in data.edges.iter().filter(|edge| edge.to <= block) {
            ensure(lasts[edge.to].replace(block).is_none(), || format!("{} has two back edges", edge.to))?;
        }
    }
    // The first and the last block of the innermost loop around each block.
    let (mut open, mut around) = (Vec::<(Block, Block)>::new(), SecondaryMap::new());
    // The first block of the innermost loop that each is in and does not start.
    let mut headers: SecondaryMap<Block, Option<Block>> = SecondaryMap::new();
    for block in function.blocks.keys() {
        open.retain(|&(_, last)| last >= block);
        headers[block] = open.last().map(|&(first, _)| first);
        if let Some(last) = lasts[block] {
            ensure(open.last().is_none_or(|outer| last < outer.1), || format!("the loop at {block} does not nest"))?;
            open.push((block, last));
        }
        around[block] = open.last().copied();
    }
    for (block, data) in &function.blocks {
        for to in data.edges.iter().map(|edge| edge.to).filter(|&to| to > block) {
            let enters = headers[to].is_some_and(|first| block < first);
            ensure(!enters, || format!("{block} enters a loop at {to}, which is not its first block"))?;
            let only_returns = function.blocks[to].edges.is_empty() && function.blocks[to].values.is_empty();
            let skips = around[block].is_some_and(|(_, last)| to.index() > last.index() + 1);
            ensure(!skips || only_returns, || format!("{block} leaves its loop for {to}, which does not follow it"))?;
        }
    }
    Ok(())
}

/// The immediate dominator of each block. Back edges change none, since a loop has one entry.
fn dominators(function: &Function) -> Result<SecondaryMap<Block, Block>, String> {
    let (mut dominators, mut is_reached) = (SecondaryMap::<Block, Block>::new(), SecondaryMap::<Block, bool>::new());
    for (block, data) in &function.blocks {
        ensure(is_reached[block] || block.index() == 0, || format!("{block} has no earlier predecessor"))?;
        for to in data.edges.iter().map(|edge| edge.to).filter(|&to| to > block) {
            let (mut a, mut b) = (block, if is_reached[to] { dominators[to] } else { block });
            while a != b {
                (a, b) = (a.min(b), dominators[a.max(b)]);
            }
            (dominators[to], is_reached[to]) = (a, true);
        }
    }
    Ok(dominators)
}

fn is_integer(ty: Ty) -> bool {
    matches!(ty, Ty::I32 | Ty::I64)
}

fn is_well_typed(function: &Function, value: Value) -> bool {
    let (op, of) = (function.op(value), |value| function.ty(value));
    let Some(ty) = function.nodes[value].ty else {
        return match op {
            Op::Store(cell, location, value) => of(location.pointer) == I64 && of(value) == Type::scalar(cell.ty()),
            Op::StoreLanes(id, value) => is_access(function, &function.accesses[id], of(value)),
            _ => false,
        };
    };
    let (lane, fits) = (ty.lane, |bits: u64| bits.checked_shr(ty.lane.bits()).unwrap_or(0) == 0);
    let (is_word, is_numbers) = (is_integer(lane) && !ty.is_vector, ty.is_vector && lane != Ty::Pred);
    match op {
        Op::Param | Op::Store(..) | Op::StoreLanes(..) => false,
        Op::Constant(bits) => fits(bits),
        Op::Lanes(table) => ty.is_vector && function.tables[table].into_iter().all(fits),
        Op::Unary(op, a) => of(a) == ty && takes_unary(op, lane),
        Op::Binary(op, a, b) => [of(a), of(b)] == [ty; 2] && takes_binary(op, lane),
        Op::Compare(Comparison { signed, operands: [a, b], .. }) => {
            let is_ordered = is_integer(of(a).lane) || (of(a).lane.is_float() && signed);
            of(a) == of(b) && is_ordered && ty == of(a).of(Ty::Pred)
        }
        Op::Fma(a, b, c) => [a, b, c].map(of) == [ty; 3] && lane.is_float(),
        Op::Select(condition, a, b) => [condition, a, b].map(of) == [ty.of(Ty::Pred), ty, ty],
        Op::Cast(cast, a) => of(a).is_vector == ty.is_vector && takes_cast(function, cast, of(a).lane, lane),
        Op::TrailingZeros(a) => of(a) == ty && is_word,
        Op::Splat(a) => ty.is_vector && of(a) == Type::scalar(lane),
        Op::Extract(a, index) => {
            let exists = usize::from(index) < function.machine.lanes;
            exists && !ty.is_vector && lane != Ty::Pred && of(a) == Type::vector(lane)
        }
        Op::Permute(a, sources) => is_numbers && of(a) == ty && of(sources) == Type::vector(Ty::I32),
        Op::Bits(mask) => of(mask) == MASK && ty == I32,
        Op::Mask(bits) => of(bits) == I32 && ty == MASK,
        Op::Frame(start) => start < function.frame_bytes && ty == I64,
        Op::Load(cell, location) => of(location.pointer) == I64 && ty == Type::scalar(cell.ty()),
        Op::LoadLanes(id) => {
            let access = &function.accesses[id];
            is_access(function, access, ty) && (access.mask.is_none() || function.machine.isa.masks_freely())
        }
        Op::FetchAdd(pointer, addend) => is_word && [pointer, addend].map(of) == [I64, ty],
        Op::CompareExchange { pointer, expected, new } => is_word && [pointer, expected, new].map(of) == [I64, ty, ty],
    }
}

fn takes_unary(op: Unary, ty: Ty) -> bool {
    match op {
        Unary::Neg => ty != Ty::Pred,
        Unary::Not => !ty.is_float(),
        Unary::Popcount | Unary::Clz => is_integer(ty),
        Unary::Abs | Unary::Sqrt | Unary::Floor | Unary::Ceil | Unary::Trunc | Unary::RoundEven => ty.is_float(),
        Unary::Exp2Approx | Unary::RcpApprox | Unary::RsqrtApprox | Unary::Saturate | Unary::RoundTf32 => false,
    }
}

fn takes_binary(op: Binary, ty: Ty) -> bool {
    use Binary::*;
    match op {
        Add | Sub | Mul | Div | Min | Max => ty != Ty::Pred,
        And | Or | Xor => !ty.is_float(),
        UDiv | UMin | UMax | UMulHi | Shl | UShr | SShr => is_integer(ty),
        Rem | URem => false,
    }
}

fn takes_cast(function: &Function, cast: Cast, from: Ty, to: Ty) -> bool {
    let changes_number = from != to && from != Ty::Pred && to != Ty::Pred;
    match cast {
        Cast::Signed => changes_number,
        Cast::Unsigned => changes_number && (is_integer(from) || is_integer(to)),
        Cast::Bits => changes_number && from.bits() == to.bits(),
        Cast::ToF16 => function.machine.isa.converts_f16() && (from, to) == (Ty::F32, Ty::I32),
        Cast::FromF16 => function.machine.isa.converts_f16() && (from, to) == (Ty::I32, Ty::F32),
        Cast::ToBF16 => false,
    }
}

/// A mask is for all lanes, whose cells are one run or two.
fn is_access(function: &Function, access: &Access, moved: Type) -> bool {
    let (machine, of) = (function.machine, |value| function.ty(value));
    let has_lanes = access.lanes != LaneSet::EMPTY && access.lanes.0 <= LaneSet::all(machine.lanes).0;
    let is_runs = access.run(0..machine.lanes).is_some() || access.half_runs(0..machine.lanes).is_some();
    let can_mask = machine.isa.can_mask(access.cell) && access.lanes.len() == machine.lanes && is_runs;
    has_lanes
        && of(access.pointer) == I64
        && moved == Type::vector(access.cell.ty())
        && access.index.is_none_or(|index| of(index).is_vector && is_integer(of(index).lane))
        && access.mask.is_none_or(|mask| of(mask) == MASK && can_mask)
}
