//! Turns a kernel into a function in Cranelift IR that runs a range of its blocks, with vectors of either [`Width`].
//!
//! Every register is emitted in each form that it has: as *vectors*, as a *scalar* if it has a pattern, and with a
//! *guard* if that pattern is a guess. Each use takes the form that suits it, and the back end drops the rest as dead
//! code. Cranelift's optimiser stays off. The kernel's builder has already shared and hoisted what it could, and the
//! order of its statements keeps fewer values alive than the optimiser's would.
//!
//! Code under a mask is skipped when no lane is active. So whatever runs has an active lane, and an access at a uniform
//! index is always in bounds.

mod access;
mod arithmetic;
mod cast;
mod cells;
mod clif;
mod values;
mod wide;
mod words;

use std::{array, mem};

use cranelift_codegen::ir::types::{I32, I64};
use cranelift_codegen::ir::{
    AbiParam, Block, Function, InstBuilder, MemFlagsData, Signature, StackSlot, StackSlotData, StackSlotKind,
    UserFuncName, Value,
};
use cranelift_codegen::isa::TargetIsa;
use cranelift_entity::SecondaryMap;
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext, Variable};
use frit_kernel::{Address, Kernel, Mem, Reg, Space, Stmt, Ty, Unary, Var};
use frit_types::Direction;
use smallvec::SmallVec;

pub use self::clif::Width;
use self::clif::{Clif, Parts, block_args, scalar_type};
use self::values::Forms;
pub use self::wide::Intrinsic;
use crate::analysis::Analysis;
use crate::{LANES, LaneSet};

/// A kernel with more buffers than this reads their addresses where it uses them, and keeps none in a register.
fn resident_params(width: Width) -> usize {
    match width {
        Width::Narrow => 6,
        // Each loop is given the ones that it uses, so the only cost is in copying the rest to the frame.
        Width::Wide => 32,
    }
}

/// The bytes of scratch memory that a thread needs: the shared memory, and then every lane's local memory.
pub fn scratch_bytes(kernel: &Kernel) -> usize {
    kernel.shared_bytes() + LANES * kernel.local_bytes()
}

/// The function takes the buffers' addresses, the scratch memory, a range of blocks that is not empty, and the two
/// fields of a [`frit_runtime::Watch`]. Unless `is_threaded`, one thread must run all blocks of a launch.
pub fn function(kernel: &Kernel, isa: &dyn TargetIsa, width: Width, is_threaded: bool) -> Function {
    let mut signature = Signature::new(isa.default_call_conv());
    let params = [I64, I64, I32, I32, I64, I32];
    signature.params.extend(params.map(AbiParam::new));
    let mut function = Function::with_name_signature(UserFuncName::testcase(&kernel.name), signature);
    let mut context = FunctionBuilderContext::new();
    let mut clif = Clif::new(FunctionBuilder::new(&mut function, &mut context), width);

    let entry = clif.block_with(params);
    let [args, scratch, first, end, count, at_start] = clif.enter(entry)[..] else {
        unreachable!("the block has six parameters")
    };
    let (top, done) = (clif.block_with([I32]), clif.create_block());
    let block = clif.block_params(top)[0];
    let mut emitter = Emitter::new(kernel, clif, [args, scratch, block], Exit { count, at_start, done }, is_threaded);
    emitter.clif.ins().jump(top, &block_args(&[first]));
    emitter.clif.switch_to_block(top);
    emitter.statements(&kernel.body);

    let mut clif = emitter.clif;
    let next = clif.add_constant(block, 1);
    let is_more = clif.compare(Direction::Lt, false, next, end);
    clif.ins().brif(is_more, top, &block_args(&[next]), done, &[]);
    clif.seal_block(top);
    clif.enter(done);
    clif.ins().return_(&[]);
    clif.builder.finalize(isa.frontend_config());
    function
}

/// What a poll compares, and where it leaves for.
#[derive(Clone, Copy)]
struct Exit {
    count: Value,
    at_start: Value,
    done: Block,
}

/// The lanes that run the code being emitted.
struct Mask {
    possible: LaneSet,
    /// The active lanes, one bit each, unless they are always the possible ones.
    bits: Option<Value>,
    /// The active lanes as a predicate; empty outside all masks.
    vectors: Parts,
    /// How many masks enclose the code, this one included.
    depth: usize,
}

struct Emitter<'a> {
    kernel: &'a Kernel,
    analysis: Analysis<'a>,
    clif: Clif<'a>,
    width: Width,
    is_threaded: bool,
    forms: SecondaryMap<Reg, Forms>,
    variables: SecondaryMap<Var, SmallVec<[Variable; 4]>>,
    mask: Mask,
    /// How many of the kernel's loops enclose the code being emitted.
    loops: usize,
    args: Value,
    resident_params: Vec<Value>,
    scratch: Value,
    local_offsets: SecondaryMap<Mem, usize>,
    block: Value,
    exit: Exit,
    staged_indices: StackSlot,
    staged_values: StackSlot,
    staged_expected: StackSlot,
}

impl<'a> Emitter<'a> {
    fn new(
        kernel: &'a Kernel,
        mut clif: Clif<'a>,
        [args, scratch, block]: [Value; 3],
        exit: Exit,
        is_threaded: bool,
    ) -> Self {
        let (analysis, width) = (Analysis::new(kernel), clif.width);
        let mut variables = SecondaryMap::new();
        for (var, &ty) in &kernel.vars {
            let is_scalar = analysis.vars[var].pattern.is_some();
            let (ty, count) =
                if is_scalar { (scalar_type(ty), 1) } else { (width.vector_type(ty), width.part_count(ty)) };
            variables[var] = (0..count).map(|_| clif.declare_var(ty)).collect();
        }
        let (mut local_offsets, mut offset) = (SecondaryMap::new(), kernel.shared_bytes());
        for (mem, memory) in kernel.mems.iter().filter(|(_, memory)| memory.space == Space::Local) {
            local_offsets[mem] = offset;
            offset += LANES * memory.bytes();
        }
        let slot = StackSlotData::new(StackSlotKind::ExplicitSlot, 8 * LANES as u32, 4);
        let [staged_indices, staged_values, staged_expected] =
            [(); 3].map(|()| clif.create_sized_stack_slot(slot.clone()));
        let mut this = Self {
            kernel,
            analysis,
            clif,
            width,
            is_threaded,
            forms: SecondaryMap::with_capacity(kernel.regs.len()),
            variables,
            mask: Mask { possible: LaneSet::ALL, bits: None, vectors: Parts::new(), depth: 0 },
            loops: 0,
            args,
            resident_params: vec![],
            scratch,
            local_offsets,
            block,
            exit,
            staged_indices,
            staged_values,
            staged_expected,
        };
        if kernel.params <= resident_params(width) {
            this.resident_params = (0..kernel.params).map(|param| this.param(param)).collect();
        }
        this
    }

    fn param(&mut self, param: usize) -> Value {
        match self.resident_params.get(param) {
            Some(&pointer) => pointer,
            None => self.clif.ins().load(I64, MemFlagsData::trusted(), self.args, 8 * param as i32),
        }
    }

    fn statements(&mut self, stmts: &[Stmt]) {
        let cell = |address: Address, cell: usize| Address { offset: address.offset + cell as i64, ..address };
        for stmt in stmts {
            match stmt {
                &Stmt::Let(to, expr) => self.define(to, expr),
                &Stmt::Set(var, value) => self.set(var, value),
                Stmt::Load(regs, address) => {
                    regs.iter().enumerate().for_each(|(i, &to)| self.load(to, cell(*address, i)))
                }
                Stmt::Store(address, regs) => {
                    regs.iter().enumerate().for_each(|(i, &value)| self.store(cell(*address, i), value));
                }
                Stmt::Atomic(op, address, values) => self.atomic(*op, *address, values[0]),
                &Stmt::Shuffle { to, value, lane, width } => self.shuffle(to, value, lane, width as usize),
                &Stmt::Exchange { to, how, address, value } => self.exchange(to, how, address, value),
                Stmt::Barrier(_) | Stmt::Await(_) | Stmt::Check { .. } => {}
                Stmt::Copy(_) | Stmt::CopyTile(_) | Stmt::Mbarrier(..) | Stmt::LoadMatrices { .. } | Stmt::Mma(_) => {
                    unreachable!("a CPU has no tensor cores")
                }
                Stmt::EndUnless(_) => unreachable!("a vector's lanes cannot end"),
                Stmt::Poll => self.poll(),
                Stmt::If { condition, then, otherwise } if self.is_uniform(*condition) => {
                    self.uniform_branch(*condition, then, otherwise);
                }
                Stmt::If { condition, then, otherwise } => {
                    self.masked_arm(*condition, true, then);
                    self.masked_arm(*condition, false, otherwise);
                }
                Stmt::Loop { head, condition, body, .. } => {
                    self.loops += 1;
                    if self.analysis.loop_diverges(*condition, self.mask.possible) {
                        self.masked_loop(head, *condition, body);
                    } else {
                        self.uniform_loop(head, *condition, body);
                    }
                    self.loops -= 1;
                }
            }
        }
    }

    fn poll(&mut self) {
        let Exit { count, at_start, done } = self.exit;
        let count = self.clif.ins().atomic_load(I32, MemFlagsData::trusted(), count);
        let is_interrupted = self.clif.compare(Direction::Ne, false, count, at_start);
        self.clif.require(is_interrupted, false, done);
    }

    fn uniform_branch(&mut self, condition: Reg, then: &[Stmt], otherwise: &[Stmt]) {
        let (condition, join) = (self.scalar(condition), self.clif.create_block());
        let second = if otherwise.is_empty() { join } else { self.clif.create_block() };
        self.clif.require(condition, true, second);
        self.statements(then);
        self.clif.ins().jump(join, &[]);
        if second != join {
            self.clif.enter(second);
            self.statements(otherwise);
            self.clif.ins().jump(join, &[]);
        }
        self.clif.enter(join);
    }

    fn uniform_loop(&mut self, head: &[Stmt], condition: Reg, body: &[Stmt]) {
        let (top, done) = (self.clif.create_block(), self.clif.create_block());
        self.clif.ins().jump(top, &[]);
        self.clif.switch_to_block(top);
        self.statements(head);
        let condition = self.scalar(condition);
        // Cranelift lays a loop's body out after its head only if the exit is the branch's first target.
        let is_over = self.clif.negate(condition);
        self.clif.require(is_over, false, done);
        self.statements(body);
        self.clif.ins().jump(top, &[]);
        self.clif.seal_block(top);
        self.clif.enter(done);
    }

    /// Runs `stmts` in those active lanes where `condition` is `wanted`.
    fn masked_arm(&mut self, condition: Reg, wanted: bool, stmts: &[Stmt]) {
        let possible = self.analysis.narrow(self.mask.possible, condition, wanted);
        if stmts.is_empty() || possible == LaneSet(0) {
            return;
        }
        let done = self.clif.create_block();
        let is_known = self.analysis.lanes(condition).is_some();
        let (mut bits, mut vectors) = if is_known && self.mask.bits.is_none() {
            (None, Parts::new())
        } else if self.forms[condition].guard.is_some() {
            let bits = self.guessed_bits(condition, wanted, done);
            (Some(bits), self.bits_to_mask(bits))
        } else {
            let predicate = self.vectors(condition);
            let predicate = self.polarise(predicate, wanted);
            let (bits, vectors) = self.restrict(&predicate, done);
            (Some(bits), vectors)
        };
        // Some lane is active here, so a lane that alone is possible is that one.
        if bits.is_none() || possible.solo().is_some() {
            (bits, vectors) = (None, self.constant_mask(possible));
        }
        let depth = self.mask.depth + 1;
        let outer = mem::replace(&mut self.mask, Mask { possible, bits, vectors, depth });
        self.statements(stmts);
        self.mask = outer;
        self.clif.ins().jump(done, &[]);
        self.clif.enter(done);
    }

    /// The active lanes where a condition that is guessed to be uniform is `wanted`. Leaves for `none` without any.
    fn guessed_bits(&mut self, condition: Reg, wanted: bool, none: Block) -> Value {
        let (slow, arm, active) = (self.clif.cold_block(), self.clif.block_with([I32]), self.active_bits());
        let (guard, scalar) = (self.forms[condition].guard.expect("the condition is a guess"), self.scalar(condition));
        self.clif.require(guard, true, slow);
        // Were this edge to lead straight out, the moves on it would be laid out in the fast path's way.
        let skip = self.clif.cold_block();
        self.clif.require(scalar, wanted, skip);
        self.clif.ins().jump(arm, &block_args(&[active]));
        self.clif.enter(skip);
        self.clif.ins().jump(none, &[]);

        self.clif.enter(slow);
        let predicate = self.cold_vectors(condition);
        let predicate = self.polarise(predicate, wanted);
        let bits = self.clif.mask_to_bits(&predicate);
        let bits = self.clif.ins().band(bits, active);
        self.clif.ins().brif(bits, arm, &block_args(&[bits]), none, &[]);
        self.clif.enter(arm)[0]
    }

    fn masked_loop(&mut self, head: &[Stmt], condition: Reg, body: &[Stmt]) {
        let Mask { possible, depth, .. } = self.mask;
        let entering = if depth == 0 { self.constant_mask(possible) } else { self.mask.vectors.clone() };
        let ty = self.width.vector_type(Ty::Pred);
        let (top, done) = (self.clif.block_with(entering.iter().map(|_| ty)), self.clif.create_block());
        self.clif.ins().jump(top, &block_args(&entering));
        self.clif.switch_to_block(top);

        let vectors = Parts::from(self.clif.block_params(top));
        let bits = Some(self.clif.mask_to_bits(&vectors));
        let outer = mem::replace(&mut self.mask, Mask { possible, bits, vectors, depth: depth + 1 });
        self.statements(head);
        let predicate = self.vectors(condition);
        let (bits, vectors) = self.restrict(&predicate, done);
        (self.mask.bits, self.mask.vectors) = (Some(bits), vectors);
        self.statements(body);
        self.clif.ins().jump(top, &block_args(&self.mask.vectors));
        self.mask = outer;
        self.clif.seal_block(top);
        self.clif.enter(done);
    }

    /// The active lanes where a predicate holds, as bits and as a mask. Leaves for `none` without any.
    fn restrict(&mut self, predicate: &[Value], none: Block) -> (Value, Parts) {
        let vectors = match self.mask.depth {
            0 => predicate.into(),
            _ => self.clif.zip(predicate, &self.mask.vectors, |clif, a, b| clif.ins().band(a, b)),
        };
        let bits = self.clif.mask_to_bits(&vectors);
        self.clif.require(bits, true, none);
        (bits, vectors)
    }

    fn polarise(&mut self, predicate: Parts, wanted: bool) -> Parts {
        if wanted { predicate } else { predicate.iter().map(|&part| self.clif.unary(Unary::Not, part)).collect() }
    }

    fn active_bits(&mut self) -> Value {
        self.mask.bits.unwrap_or_else(|| self.clif.constant(I32, self.mask.possible.0.into()))
    }

    fn constant_mask(&mut self, lanes: LaneSet) -> Parts {
        self.clif.constant_parts(Ty::Pred, array::from_fn(|lane| lanes.contains(lane).into()))
    }

    fn bits_to_mask(&mut self, bits: Value) -> Parts {
        let everywhere = self.clif.ins().splat(self.width.vector_type(Ty::Pred), bits);
        let own_bits = self.clif.constant_parts(Ty::I32, array::from_fn(|lane| 1 << lane));
        let test = |&own: &Value| {
            let kept = self.clif.ins().band(everywhere, own);
            self.clif.compare(Direction::Eq, false, kept, own)
        };
        own_bits.iter().map(test).collect()
    }
}
