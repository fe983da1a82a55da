//! Builds a kernel, folding constants, sharing equal expressions and moving invariants out of loops as it goes.

mod divide;
mod fold;
mod formula;

use cranelift_entity::PrimaryMap;
use frit_types::Direction;
use rustc_hash::FxHashMap;

pub(crate) use self::formula::Val;
use crate::{
    Address, Binary, Cast, Exchange, Expr, Kernel, Mem, Memory, Mma, MmaType, Operand, Reg, Regs, Space, Stmt, Target,
    Ty, Unary, Var, eval,
};

/// A statement list that is still being written.
struct Frame {
    id: u32,
    stmts: Vec<Stmt>,
    /// The outermost frame into which code may be moved from here. Nothing leaves a branch.
    floor: usize,
}

#[derive(Clone, Copy)]
struct Definition {
    depth: usize,
    frame: u32,
    expr: Option<Expr>,
    /// The bits that may be set.
    possible: u64,
}

pub struct Builder<'a> {
    pub target: &'a Target,
    kernel: Kernel,
    frames: Vec<Frame>,
    frames_opened: u32,
    definitions: PrimaryMap<Reg, Definition>,
    exprs: FxHashMap<(Ty, Expr), Reg>,
    loads: FxHashMap<(Address, usize), Regs>,
    routines: FxHashMap<(&'static str, Regs), Regs>,
    /// How many more loaded values may be moved out of loops, each of which then occupies a register.
    pub hoist_budget: usize,
}

impl<'a> Builder<'a> {
    pub fn new(target: &'a Target) -> Self {
        Self {
            target,
            kernel: Kernel::default(),
            frames: vec![Frame { id: 0, stmts: vec![], floor: 0 }],
            frames_opened: 0,
            definitions: PrimaryMap::new(),
            exprs: FxHashMap::default(),
            loads: FxHashMap::default(),
            routines: FxHashMap::default(),
            hoist_budget: 0,
        }
    }

    /// Writes a new body for a kernel, with its variables and memories. Its registers count as visible everywhere.
    pub fn resume(target: &'a Target, kernel: Kernel) -> Self {
        let opaque = |&ty: &Ty| Definition { depth: 0, frame: 0, expr: None, possible: eval::truncate(ty, u64::MAX) };
        Self { definitions: kernel.regs.values().map(opaque).collect(), kernel, ..Self::new(target) }
    }

    /// The kernel, for the caller to name and size.
    pub fn finish(mut self) -> Kernel {
        self.kernel.body = self.close();
        self.kernel
    }

    /// How many registers have been defined. They are numbered in that order.
    pub fn registers(&self) -> usize {
        self.kernel.regs.len()
    }

    pub fn set_origin(&mut self, origin: u32) {
        self.kernel.set_origin(origin);
    }

    /// Gives the registers that follow the origin of an earlier one.
    pub fn follow_origin(&mut self, reg: Reg) {
        if let Some(origin) = self.kernel.origin(reg) {
            self.set_origin(origin);
        }
    }

    pub fn ty(&self, reg: Reg) -> Ty {
        self.kernel.regs[reg]
    }

    /// The expression that defines a register, unless a load or a shuffle does.
    pub fn definition(&self, reg: Reg) -> Option<Expr> {
        self.definitions[reg].expr
    }

    pub fn as_constant(&self, reg: Reg) -> Option<u64> {
        match self.definition(reg) {
            Some(Expr::Const(bits)) => Some(bits),
            _ => None,
        }
    }

    /// Whether a register may be used here.
    pub fn is_visible(&self, reg: Reg) -> bool {
        let Definition { depth, frame, .. } = self.definitions[reg];
        self.frames.get(depth).is_some_and(|open| open.id == frame)
    }

    pub fn constant(&mut self, ty: Ty, bits: u64) -> Reg {
        self.pure(ty, Expr::Const(eval::truncate(ty, bits)))
    }

    pub fn int(&mut self, ty: Ty, value: i64) -> Reg {
        self.constant(ty, value as u64)
    }

    pub fn float(&mut self, ty: Ty, value: f64) -> Reg {
        self.constant(ty, eval::from_float(ty, value))
    }

    pub fn pred(&mut self, value: bool) -> Reg {
        self.constant(Ty::Pred, value.into())
    }

    pub fn thread(&mut self) -> Reg {
        self.pure(Ty::I32, Expr::Thread)
    }

    pub fn block(&mut self) -> Reg {
        self.pure(Ty::I32, Expr::Block)
    }

    pub fn unary(&mut self, op: Unary, a: Reg) -> Reg {
        self.pure(self.ty(a), Expr::Unary(op, a))
    }

    pub fn binary(&mut self, op: Binary, a: Reg, b: Reg) -> Reg {
        self.pure(self.ty(a), Expr::Binary(op, a, b))
    }

    /// An integer operation whose right operand is a constant.
    pub fn binary_imm(&mut self, op: Binary, a: Reg, b: i64) -> Reg {
        let is_shift = matches!(op, Binary::Shl | Binary::UShr | Binary::SShr);
        let b = self.int(if is_shift { Ty::I32 } else { self.ty(a) }, b);
        self.binary(op, a, b)
    }

    pub fn compare(&mut self, direction: Direction, a: Reg, b: Reg) -> Reg {
        self.pure(Ty::Pred, Expr::Compare(direction, a, b))
    }

    /// Compares a signed integer with a constant.
    pub fn compare_imm(&mut self, direction: Direction, a: Reg, b: i64) -> Reg {
        let b = self.int(self.ty(a), b);
        self.compare(direction, a, b)
    }

    pub fn compare_unsigned(&mut self, direction: Direction, a: Reg, b: Reg) -> Reg {
        self.pure(Ty::Pred, Expr::CompareUnsigned(direction, a, b))
    }

    pub fn fma(&mut self, a: Reg, b: Reg, c: Reg) -> Reg {
        self.pure(self.ty(a), Expr::Fma(a, b, c))
    }

    pub fn select(&mut self, condition: Reg, a: Reg, b: Reg) -> Reg {
        self.pure(self.ty(a), Expr::Select(condition, a, b))
    }

    pub fn cast(&mut self, cast: Cast, to: Ty, a: Reg) -> Reg {
        self.pure(to, Expr::Cast(cast, a))
    }

    pub fn pair(&mut self, mma_type: MmaType, low: Reg, high: Reg) -> Reg {
        self.pure(Ty::I32, Expr::Pair(mma_type, low, high))
    }

    /// A new variable, set to `initial`.
    pub fn var(&mut self, initial: Reg) -> Var {
        let var = self.kernel.vars.push(self.ty(initial));
        self.set(var, initial);
        var
    }

    pub fn get(&mut self, var: Var) -> Reg {
        let reg = self.define(self.kernel.vars[var], self.depth(), Some(Expr::Get(var)));
        self.push(Stmt::Let(reg, Expr::Get(var)));
        reg
    }

    pub fn set(&mut self, var: Var, value: Reg) {
        self.push(Stmt::Set(var, value));
    }

    pub fn declare(&mut self, memory: Memory) -> Mem {
        self.kernel.mems.push(memory)
    }

    pub fn memory(&self, mem: Mem) -> Memory {
        self.kernel.mems[mem]
    }

    /// Loads `count` cells. A load from a read-only buffer is shared with its twins and may leave a loop, so its
    /// address must be valid even if that loop runs no iteration.
    pub fn load(&mut self, address: Address, count: usize) -> Regs {
        let memory = self.memory(address.mem);
        let constant = matches!(memory.space, Space::Global { writable: false, .. });
        let mut depth = self.depth();
        if constant {
            if let Some(regs) = self.loads.get(&(address, count)).filter(|regs| self.is_visible(regs[0])) {
                return regs.clone();
            }
            let earliest = self.earliest(&[address.index]);
            if earliest < depth && self.hoist_budget >= count {
                self.hoist_budget -= count;
                depth = earliest;
            }
        }
        let regs: Regs = (0..count).map(|_| self.define(memory.cell.ty(), depth, None)).collect();
        for &reg in &regs {
            self.definitions[reg].possible = u64::MAX >> (64 - 8 * memory.cell.bytes());
        }
        self.frames[depth].stmts.push(Stmt::Load(regs.clone(), address));
        if constant {
            self.loads.insert((address, count), regs.clone());
        }
        regs
    }

    pub fn shuffle(&mut self, value: Reg, lane: Reg, width: u32) -> Reg {
        if self.as_constant(value).is_some() {
            return value;
        }
        let to = self.define(self.ty(value), self.depth(), None);
        self.push(Stmt::Shuffle { to, value, lane, width });
        to
    }

    pub fn exchange(&mut self, how: Exchange, address: Address, value: Reg) -> Reg {
        let to = self.define(self.ty(value), self.depth(), None);
        self.push(Stmt::Exchange { to, how, address, value });
        to
    }

    pub fn load_matrices(&mut self, address: Address, count: usize, transposed: bool) -> Regs {
        let ty = self.memory(address.mem).cell.ty();
        let to: Regs = (0..count).map(|_| self.define(ty, self.depth(), None)).collect();
        self.push(Stmt::LoadMatrices { to: to.clone(), address, transposed });
        to
    }

    pub fn mma(&mut self, mma_type: MmaType, accumulators: &[Reg], steps: Vec<[Operand; 2]>) -> Vec<Reg> {
        let to: Vec<Reg> =
            accumulators.iter().map(|_| self.define(mma_type.accumulator(), self.depth(), None)).collect();
        self.push(Stmt::Mma(Box::new(Mma { mma_type, to: to.clone(), accumulators: accumulators.into(), steps })));
        to
    }

    /// A register that is visible exactly as long as the present statement list is open.
    pub fn marker(&mut self) -> Reg {
        self.define(Ty::Pred, self.depth(), None)
    }

    /// Appends a statement that defines no register.
    pub fn push(&mut self, stmt: Stmt) {
        let depth = self.depth();
        self.frames[depth].stmts.push(stmt);
    }

    /// Starts the statement list of a branch; [`close`](Self::close) ends it.
    pub fn open_branch(&mut self) {
        self.open(self.frames.len());
    }

    /// Starts the head of a loop, or, while that is still open, its body.
    pub fn open_loop(&mut self) {
        self.open(self.frames[self.depth()].floor);
    }

    pub fn close(&mut self) -> Vec<Stmt> {
        self.frames.pop().expect("a frame is open").stmts
    }

    /// Runs what `then` builds only where `condition` holds.
    pub fn when(&mut self, condition: Reg, then: impl FnOnce(&mut Self)) {
        match self.as_constant(condition) {
            Some(0) => {}
            Some(_) => then(self),
            None => {
                self.open_branch();
                then(self);
                let then = self.close();
                self.push(Stmt::If { condition, then, otherwise: vec![] });
            }
        }
    }

    /// A loop: `head` builds the test, and `body` what runs while it holds.
    pub fn repeat(&mut self, head: impl FnOnce(&mut Self) -> Reg, body: impl FnOnce(&mut Self)) {
        self.open_loop();
        let condition = head(self);
        self.open_loop();
        body(self);
        let (body, head) = (self.close(), self.close());
        self.push(Stmt::Loop { head, condition, body, counter: None });
    }

    fn depth(&self) -> usize {
        self.frames.len() - 1
    }

    fn open(&mut self, floor: usize) {
        self.frames_opened += 1;
        self.frames.push(Frame { id: self.frames_opened, stmts: vec![], floor });
    }

    /// The outermost frame where something that uses `operands` may stand.
    fn earliest(&self, operands: &[Reg]) -> usize {
        operands.iter().map(|&reg| self.definitions[reg].depth).fold(self.frames[self.depth()].floor, usize::max)
    }

    fn define(&mut self, ty: Ty, depth: usize, expr: Option<Expr>) -> Reg {
        let possible = eval::truncate(ty, expr.and_then(|expr| self.bound_bits(ty, expr)).unwrap_or(u64::MAX));
        self.definitions.push(Definition { depth, frame: self.frames[depth].id, expr, possible });
        self.kernel.regs.push(ty)
    }

    /// Any computation but the reading of a variable.
    pub fn pure(&mut self, ty: Ty, expr: Expr) -> Reg {
        let expr = self.canonical(expr);
        if let Some(reg) = self.fold(ty, expr) {
            return reg;
        }
        if let Some(&reg) = self.exprs.get(&(ty, expr)).filter(|&&reg| self.is_visible(reg)) {
            return reg;
        }
        let operands = expr.operands();
        let depth = if operands.is_empty() { 0 } else { self.earliest(&operands) };
        let reg = self.define(ty, depth, Some(expr));
        self.frames[depth].stmts.push(Stmt::Let(reg, expr));
        self.exprs.insert((ty, expr), reg);
        reg
    }
}
