//! Flattens a kernel into instructions on the rows of a register file.
//!
//! Rows are reused once their register is dead, which keeps a warp in the host's cache and lets a whole cooperative
//! grid stay in memory.

use cranelift_entity::SecondaryMap;
use frit_kernel::{
    Address, AsyncCopy, Atomic, Exchange, Expr, Kernel, Mbarrier, Mem, MmaType, Operand, Reg, Stmt, Target, Team,
    TensorMap, Tile, Ty, Var,
};

use crate::lanes::{self, Compute, LANES, Row, RowId};
use crate::races::Kind;

/// The rows that hold each lane's thread and block number.
pub const THREAD: RowId = 0;
pub const BLOCK: RowId = 1;

pub enum Instruction {
    Compute(Compute, [RowId; 4]),
    /// Copies every lane.
    Get {
        to: RowId,
        from: RowId,
    },
    /// Copies the active lanes.
    Set {
        to: RowId,
        from: RowId,
    },
    Access(Box<Access>),
    Copy(Box<Copy>),
    Await(usize),
    CopyTile(Box<TileCopy>),
    /// The row is that of a wait's parity.
    Mbarrier(Pointer, Mbarrier, RowId),
    LoadMatrices {
        to: Vec<RowId>,
        from: Pointer,
        transposed: bool,
    },
    Mma(Box<Mma>),
    Check {
        inside: RowId,
        origin: u32,
    },
    Shuffle {
        to: RowId,
        value: RowId,
        lane: RowId,
        width: u32,
    },
    Barrier(Team),
    EndUnless(RowId),
    /// Saves the mask and narrows it to the condition. Jumps to its `Else` if no lane is left.
    If {
        condition: RowId,
        otherwise: usize,
    },
    /// Turns to the lanes that failed the condition. Jumps to its `Join` if there is none.
    Else {
        join: usize,
    },
    /// Saves the mask.
    Loop,
    /// Narrows the mask to the condition. Jumps to the loop's `Join` if no lane is left.
    While {
        condition: RowId,
        join: usize,
    },
    Jump(usize),
    /// Restores the saved mask.
    Join,
}

/// An address in each lane.
#[derive(Clone, Copy)]
pub struct Pointer {
    pub mem: Mem,
    pub index: RowId,
    pub index_ty: Ty,
    pub offset: i64,
}

pub struct Access {
    pub action: Action,
    pub at: Pointer,
    pub values: Vec<RowId>,
    /// Where an atomic leaves what its cell held.
    pub before: Option<RowId>,
}

pub struct Copy {
    pub to: Pointer,
    pub from: Pointer,
    pub cells: usize,
    pub when: RowId,
    pub reads: RowId,
}

pub struct TileCopy {
    pub to: Pointer,
    pub from: TensorMap,
    pub start: Vec<RowId>,
    pub barrier: Pointer,
}

pub struct Mma {
    pub mma_type: MmaType,
    pub to: Vec<RowId>,
    pub accumulators: Vec<RowId>,
    pub steps: Vec<[Matrix; 2]>,
}

pub enum Matrix {
    Fragment(Vec<RowId>),
    Tile(Pointer, Tile),
}

#[derive(Clone, Copy)]
pub enum Action {
    Load,
    Store,
    Atomic(Atomic),
    SwapIfEqual(RowId),
}

impl Action {
    pub fn kind(self) -> Kind {
        match self {
            Self::Load => Kind::Read,
            Self::Store => Kind::Write,
            Self::Atomic(_) | Self::SwapIfEqual(_) => Kind::Atomic,
        }
    }
}

pub struct Program {
    pub kernel: Kernel,
    pub cooperative: bool,
    /// The warps in a warpgroup.
    pub group: usize,
    pub code: Vec<Instruction>,
    /// A fresh register file, with the constants in place.
    pub rows: Vec<Row>,
    /// Whether each memory is accessed in each [`Kind`] of way.
    pub accessed: SecondaryMap<Mem, [bool; 3]>,
}

/// The kernel must have been verified.
pub fn decode(kernel: &Kernel, target: &Target) -> Program {
    let mut decoder = Decoder {
        kernel,
        program: Program {
            kernel: kernel.clone(),
            cooperative: kernel.is_cooperative(),
            group: target.tensor_cores.and_then(|units| units.warpgroup).unwrap_or(1),
            code: vec![],
            rows: vec![[0; LANES]; 2],
            accessed: SecondaryMap::new(),
        },
        regs: SecondaryMap::new(),
        vars: SecondaryMap::new(),
        last_use: SecondaryMap::new(),
        free: vec![],
    };
    decoder.find_last_uses(&kernel.body, &mut vec![], &mut SecondaryMap::new());
    decoder.stmts(&kernel.body);
    decoder.program
}

struct Decoder<'a> {
    kernel: &'a Kernel,
    program: Program,
    regs: SecondaryMap<Reg, RowId>,
    vars: SecondaryMap<Var, Option<RowId>>,
    /// The position, in the list that defines a register, of the last statement that has a use inside it. A register
    /// that a loop reads thus outlives the loop. The uses of a loop's head by its test and body lie past the end.
    last_use: SecondaryMap<Reg, usize>,
    free: Vec<RowId>,
}

impl Decoder<'_> {
    /// `path` has the present position in each open list, and `depths` says which of them defines each register.
    fn find_last_uses(&mut self, stmts: &[Stmt], path: &mut Vec<usize>, depths: &mut SecondaryMap<Reg, usize>) {
        let depth = path.len();
        path.push(0);
        for stmt in stmts {
            match stmt {
                Stmt::Loop { head, body, .. } => {
                    self.find_last_uses(head, path, depths);
                    path.push(head.len());
                    self.find_last_uses(body, path, depths);
                }
                _ => stmt.children().for_each(|child| self.find_last_uses(child, path, depths)),
            }
            stmt.defines().iter().for_each(|&reg| depths[reg] = depth);
            for &reg in stmt.uses().iter().chain(stmt.defines()) {
                self.last_use[reg] = path[depths[reg]];
            }
            path.truncate(depth + 1);
            path[depth] += 1;
        }
        path.pop();
    }

    /// Returns the rows that are still in use at the end of the list.
    fn stmts(&mut self, stmts: &[Stmt]) -> Vec<RowId> {
        let mut dying = vec![vec![]; stmts.len() + 1];
        for (position, stmt) in stmts.iter().enumerate() {
            match *stmt {
                Stmt::Let(to, Expr::Const(bits)) => self.regs[to] = self.new_row(bits),
                Stmt::Let(to, Expr::Thread) => self.regs[to] = THREAD,
                Stmt::Let(to, Expr::Block) => self.regs[to] = BLOCK,
                _ => {
                    for &reg in stmt.defines() {
                        self.regs[reg] = self.free.pop().unwrap_or_else(|| self.new_row(0));
                        dying[self.last_use[reg]].push(self.regs[reg]);
                    }
                    self.stmt(stmt);
                }
            }
            self.free.append(&mut dying[position]);
        }
        dying.pop().unwrap_or_default()
    }

    fn stmt(&mut self, stmt: &Stmt) {
        let instruction = match *stmt {
            Stmt::Let(to, Expr::Get(var)) => Instruction::Get { to: self.regs[to], from: self.var(var) },
            Stmt::Let(to, expr) => {
                let (operands, mut rows) = (expr.operands(), [self.regs[to]; 4]);
                rows[1..].iter_mut().zip(&operands).for_each(|(row, &reg)| *row = self.regs[reg]);
                let compute = lanes::compute(expr, self.kernel.regs[operands[0]], self.kernel.regs[to]);
                Instruction::Compute(compute.expect("the expression has operands"), rows)
            }
            Stmt::Set(var, value) => Instruction::Set { to: self.var(var), from: self.regs[value] },
            Stmt::Load(ref to, address) => self.access(Action::Load, address, to, None),
            Stmt::Store(address, ref values) => self.access(Action::Store, address, values, None),
            Stmt::Atomic(op, address, ref values) => self.access(Action::Atomic(op), address, values, None),
            Stmt::Exchange { to, how, address, value } => {
                let action = match how {
                    Exchange::Combine(op) => Action::Atomic(op),
                    Exchange::IfEqual(expected) => Action::SwapIfEqual(self.regs[expected]),
                };
                self.access(action, address, &[value], Some(self.regs[to]))
            }
            Stmt::Copy(AsyncCopy { to, from, cells, when, reads }) => {
                let (to, from) = (self.pointer(to, Kind::Write), self.pointer(from, Kind::Read));
                Instruction::Copy(Box::new(Copy { to, from, cells, when: self.regs[when], reads: self.regs[reads] }))
            }
            Stmt::Await(batches) => Instruction::Await(batches as usize),
            Stmt::CopyTile(ref copy) => {
                self.program.accessed[copy.from.mem][Kind::Read as usize] = true;
                let (to, start) = (self.pointer(copy.to, Kind::Write), self.rows(&copy.start));
                let barrier = self.pointer(copy.barrier.expect("the kernel is verified"), Kind::Atomic);
                Instruction::CopyTile(Box::new(TileCopy { to, from: copy.from.clone(), start, barrier }))
            }
            Stmt::Mbarrier(address, action) => {
                self.program.accessed[address.mem][Kind::Atomic as usize] = true;
                let parity = if let Mbarrier::Wait { parity } = action { self.regs[parity] } else { THREAD };
                Instruction::Mbarrier(self.pointer(address, Kind::Write), action, parity)
            }
            Stmt::LoadMatrices { ref to, address, transposed } => {
                Instruction::LoadMatrices { to: self.rows(to), from: self.pointer(address, Kind::Read), transposed }
            }
            Stmt::Mma(ref mma) => {
                let steps = mma.steps.iter().map(|step| step.each_ref().map(|operand| self.matrix(operand))).collect();
                let (to, accumulators) = (self.rows(&mma.to), self.rows(&mma.accumulators));
                Instruction::Mma(Box::new(Mma { mma_type: mma.mma_type, to, accumulators, steps }))
            }
            Stmt::Check { inside, origin } => Instruction::Check { inside: self.regs[inside], origin },
            Stmt::Shuffle { to, value, lane, width } => {
                Instruction::Shuffle { to: self.regs[to], value: self.regs[value], lane: self.regs[lane], width }
            }
            // The simulator is so slow that it looks for an interrupt on every iteration of every loop.
            Stmt::Poll => return,
            Stmt::Barrier(team) => Instruction::Barrier(team),
            Stmt::EndUnless(holds) => Instruction::EndUnless(self.regs[holds]),
            Stmt::If { condition, ref then, ref otherwise } => {
                let start = self.reserve();
                self.stmts(then);
                let middle = self.reserve();
                self.stmts(otherwise);
                let code = &mut self.program.code;
                code[start] = Instruction::If { condition: self.regs[condition], otherwise: middle };
                code[middle] = Instruction::Else { join: code.len() };
                Instruction::Join
            }
            Stmt::Loop { ref head, condition, ref body, .. } => {
                self.program.code.push(Instruction::Loop);
                let start = self.program.code.len();
                let head_rows = self.stmts(head);
                let test = self.reserve();
                self.stmts(body);
                self.free.extend(head_rows);
                let code = &mut self.program.code;
                code.push(Instruction::Jump(start));
                code[test] = Instruction::While { condition: self.regs[condition], join: code.len() };
                Instruction::Join
            }
        };
        self.program.code.push(instruction);
    }

    fn access(&mut self, action: Action, address: Address, values: &[Reg], before: Option<RowId>) -> Instruction {
        let at = self.pointer(address, action.kind());
        Instruction::Access(Box::new(Access { action, at, values: self.rows(values), before }))
    }

    fn pointer(&mut self, Address { mem, index, offset }: Address, kind: Kind) -> Pointer {
        self.program.accessed[mem][kind as usize] = true;
        Pointer { mem, index: self.regs[index], index_ty: self.kernel.regs[index], offset }
    }

    fn matrix(&mut self, operand: &Operand) -> Matrix {
        match operand {
            Operand::Fragment(regs) => Matrix::Fragment(self.rows(regs)),
            Operand::Tile(tile) => Matrix::Tile(self.pointer(tile.address, Kind::Read), *tile),
        }
    }

    fn rows(&self, regs: &[Reg]) -> Vec<RowId> {
        regs.iter().map(|&reg| self.regs[reg]).collect()
    }

    /// Keeps a place for a jump whose destination is not yet known.
    fn reserve(&mut self) -> usize {
        self.program.code.push(Instruction::Join);
        self.program.code.len() - 1
    }

    fn var(&mut self, var: Var) -> RowId {
        let row = self.vars[var].unwrap_or_else(|| self.new_row(0));
        *self.vars[var].insert(row)
    }

    fn new_row(&mut self, bits: u64) -> RowId {
        self.program.rows.push([bits; LANES]);
        self.program.rows.len() as RowId - 1
    }
}
