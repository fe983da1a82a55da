//! Checks a kernel against the rules of the IR and the limits of a target.
//!
//! - The grid, the arguments and shared memory fit the target, and a cooperative grid can be resident.
//! - A register is defined once and used only where it is visible. A variable is set before it is read.
//! - Every operation has the types that its documentation gives it, and exists on the target.
//! - A counted loop reads its counter first, and advances it once.
//! - An access names a declared memory and has a legal width. A write goes to writable memory.
//! - An access whose range is known stays [inside its memory](bounds).
//!
//! What else depends on values (alignment, races, who reaches a barrier) is left to the simulator.

mod bounds;

use cranelift_entity::{EntitySet, SecondaryMap};
use frit_types::{Error, Result};

use crate::{
    Address, AsyncCopy, Atomic, Binary, Cast, Cell, Counter, Exchange, Expr, Kernel, Memory, Mma, Operand, Reg, Space,
    Stmt, Target, Team, TensorMap, Tile, TileCopy, Ty, Unary, Var,
};

/// A failure is the broken rule, in words.
type Check<T = ()> = std::result::Result<T, String>;

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}

pub fn verify(kernel: &Kernel, target: &Target) -> Result<()> {
    limits(kernel, target).map_err(|problem| invalid(kernel, target, problem))?;
    verify_code(kernel, target)
}

/// All but the limits of the target, which a kernel meets only after its last pass.
pub fn verify_code(kernel: &Kernel, target: &Target) -> Result<()> {
    let mut verifier = Verifier { kernel, target, regs: SecondaryMap::new(), set: EntitySet::new(), depth: 0 };
    let checked = verifier.scope(&kernel.body).and_then(|()| bounds::check(kernel, target));
    checked.map_err(|problem| invalid(kernel, target, problem))
}

fn invalid(kernel: &Kernel, target: &Target, problem: String) -> Error {
    Error::Bug(format!("kernel {} is not valid for {}: {problem}", kernel.name, target.architecture))
}

fn limits(kernel: &Kernel, target: &Target) -> Check {
    let &Kernel { ref name, blocks, block_threads: threads, .. } = kernel;
    let is_identifier = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    require!(is_identifier, "its name is not an identifier");
    require!((1..1 << 31).contains(&blocks), "it has {blocks} blocks");
    require!(threads > 0 && threads.is_multiple_of(target.warp), "{threads} threads are not whole warps");
    let most = target.max_block_threads;
    require!(threads <= most, "a block has {threads} threads, and the limit is {most}");
    let (params, most) = (kernel.param_words(), target.max_params);
    require!(params <= most || kernel.takes_table, "it has {params} arguments and no table, and the limit is {most}");
    let (shared, most) = (kernel.shared_bytes(), target.shared_bytes);
    require!(shared <= most, "it has {shared} bytes of shared memory, and the limit is {most}");
    require!(
        !kernel.any(|stmt| matches!(stmt, Stmt::CopyTile(copy) if copy.barrier.is_none())),
        "a box has no barrier"
    );
    if kernel.is_cooperative() {
        require!(target.grid_barriers, "the target has no grid barriers");
        let each = ((target.processor_threads / threads) as usize).min(most.checked_div(shared).unwrap_or(usize::MAX));
        let resident = each * target.processors as usize;
        require!(blocks as usize <= resident, "its {blocks} blocks cooperate, and only {resident} can be resident");
    }
    Ok(())
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Undefined,
    Visible,
    OutOfScope,
}

struct Verifier<'a> {
    kernel: &'a Kernel,
    target: &'a Target,
    regs: SecondaryMap<Reg, State>,
    set: EntitySet<Var>,
    /// How many statement lists are open.
    depth: usize,
}

fn is_integer(ty: Ty) -> bool {
    matches!(ty, Ty::I32 | Ty::I64)
}

impl Verifier<'_> {
    fn scope(&mut self, stmts: &[Stmt]) -> Check {
        self.enter(stmts)?;
        self.leave(stmts);
        Ok(())
    }

    /// Checks statements, and leaves their registers visible.
    fn enter(&mut self, stmts: &[Stmt]) -> Check {
        self.depth += 1;
        for stmt in stmts {
            let blame = |problem| format!("`{stmt}`: {problem}");
            match stmt {
                Stmt::If { then, otherwise, .. } => {
                    self.stmt(stmt).map_err(blame)?;
                    self.scope(then)?;
                    self.scope(otherwise)?;
                }
                Stmt::Loop { head, body, .. } => {
                    self.enter(head)?;
                    self.stmt(stmt).map_err(blame)?;
                    self.scope(body)?;
                    self.leave(head);
                }
                _ => self.stmt(stmt).map_err(blame)?,
            }
        }
        Ok(())
    }

    fn leave(&mut self, stmts: &[Stmt]) {
        self.depth -= 1;
        stmts.iter().flat_map(Stmt::defines).for_each(|&reg| self.regs[reg] = State::OutOfScope);
    }

    /// Checks a statement, but not those inside it.
    fn stmt(&mut self, stmt: &Stmt) -> Check {
        for reg in stmt.uses() {
            require!(self.regs[reg] == State::Visible, "{reg} is not visible here");
        }
        for &reg in stmt.defines() {
            require!(self.kernel.regs.is_valid(reg), "{reg} is not declared");
            require!(self.regs[reg] == State::Undefined, "{reg} is defined twice");
            self.regs[reg] = State::Visible;
        }
        match *stmt {
            Stmt::Let(to, expr) => self.expr(self.kernel.regs[to], expr),
            Stmt::Set(var, value) => {
                require!(self.kernel.vars.is_valid(var), "{var} is not declared");
                self.set.insert(var);
                self.expect(&[value], self.kernel.vars[var])
            }
            Stmt::Load(ref to, address) => self.access(address, to).map(drop),
            Stmt::Store(address, ref values) => self.write(address, values).map(drop),
            Stmt::Atomic(op, address, ref values) => self.atomic(Some(op), address, values),
            Stmt::Exchange { to, how, address, value } => {
                self.expect(&stmt.uses()[1..], self.kernel.regs[to])?;
                self.atomic(if let Exchange::Combine(op) = how { Some(op) } else { None }, address, &[value])?;
                require!(matches!(self.memory(address)?.space, Space::Global { .. }), "{} is not global", address.mem);
                Ok(())
            }
            Stmt::Copy(AsyncCopy { to, from, cells, when, reads }) => {
                let (cell, source) = (self.for_matrices(to)?.cell, self.memory(from)?);
                require!(matches!(source.space, Space::Global { .. }), "{} is not global", from.mem);
                require!(
                    source.cell == cell && [4, 8, 16].contains(&(cells * cell.bytes())),
                    "it cannot copy these cells"
                );
                self.expect(&[when, reads], Ty::Pred)
            }
            Stmt::CopyTile(ref copy) => self.tile_copy(copy),
            Stmt::Mbarrier(address, _) => {
                self.mbarrier(address)?;
                self.expect(&stmt.uses()[1..], Ty::I32)
            }
            Stmt::LoadMatrices { ref to, address, transposed } => {
                let cell = self.for_matrices(address)?.cell;
                require!(cell == Cell::U16 || cell == Cell::F32 && !transposed, "there are no such matrices of {cell}");
                require!([1, 2, 4].contains(&to.len()), "it cannot load {} matrices", to.len());
                self.expect(to, cell.ty())
            }
            Stmt::Mma(ref mma) => self.mma(mma),
            Stmt::Check { inside, .. } => self.expect(&[inside], Ty::Pred),
            Stmt::EndUnless(holds) => {
                require!(!self.target.is_simd(), "a vector's lanes cannot end");
                require!(self.depth == 1, "it is in a branch or a loop");
                self.expect(&[holds], Ty::Pred)
            }
            Stmt::Shuffle { to, value, lane, width } => {
                self.expect(&[value], self.kernel.regs[to])?;
                self.expect(&[lane], Ty::I32)?;
                self.lanes(width)
            }
            Stmt::Barrier(Team::Lanes(width)) => self.lanes(width),
            Stmt::Barrier(_) | Stmt::Await(_) | Stmt::Poll => Ok(()),
            Stmt::Loop { ref head, condition, ref body, counter: Some(Counter { var, .. }) } => {
                require!(
                    matches!(head[..], [Stmt::Let(_, Expr::Get(read)), ..] if read == var),
                    "it does not read {var} first"
                );
                let advances = body.iter().filter(|stmt| matches!(stmt, Stmt::Set(set, _) if *set == var)).count();
                require!(advances == 1, "it advances {var} {advances} times");
                self.expect(&[condition], Ty::Pred)
            }
            Stmt::If { condition, .. } | Stmt::Loop { condition, .. } => self.expect(&[condition], Ty::Pred),
        }
    }

    fn expect(&self, regs: &[Reg], ty: Ty) -> Check {
        for &reg in regs {
            require!(self.kernel.regs[reg] == ty, "{reg} is {}, not {ty}", self.kernel.regs[reg]);
        }
        Ok(())
    }

    fn lanes(&self, width: u32) -> Check {
        let warp = self.target.warp;
        require!(width.is_power_of_two() && width <= warp, "{width} lanes do not divide a warp of {warp}");
        Ok(())
    }

    fn memory(&self, Address { mem, index, .. }: Address) -> Check<Memory> {
        let Some(&memory) = self.kernel.mems.get(mem) else { return Err(format!("{mem} is not declared")) };
        match memory.space {
            Space::Global { param, .. } => require!(param < self.kernel.params, "there is no argument {param}"),
            Space::Shared { offset } => require!(offset.is_multiple_of(16), "{mem} is not aligned to 16 bytes"),
            Space::Local => {}
        }
        require!(is_integer(self.kernel.regs[index]), "the index is {}", self.kernel.regs[index]);
        Ok(memory)
    }

    fn access(&self, address: Address, values: &[Reg]) -> Check<Memory> {
        let memory = self.memory(address)?;
        let (count, cell) = (values.len(), memory.cell);
        require!(count.is_power_of_two() && count * cell.bytes() <= 16, "{count} cells of {cell} are not a vector");
        self.expect(values, cell.ty())?;
        Ok(memory)
    }

    fn write(&self, address: Address, values: &[Reg]) -> Check<Memory> {
        let memory = self.access(address, values)?;
        require!(!matches!(memory.space, Space::Global { writable: false, .. }), "{} is read-only", address.mem);
        Ok(memory)
    }

    fn atomic(&self, op: Option<Atomic>, address: Address, values: &[Reg]) -> Check {
        let Memory { space, cell, .. } = self.write(address, values)?;
        let widest = if matches!(space, Space::Global { .. }) { self.target.atomic_cells(cell) } else { 1 };
        require!(values.len() <= widest, "there is no atomic on {} cells", values.len());
        require!(space != Space::Local, "local memory has no atomics");
        let exists = matches!(cell, Cell::I32 | Cell::I64) || (op == Some(Atomic::Add) && cell.ty().is_float());
        require!(exists, "there is no atomic {} of {cell}", op.map_or("swap", Atomic::name));
        Ok(())
    }

    fn for_matrices(&self, address: Address) -> Check<Memory> {
        require!(self.target.tensor_cores.is_some(), "the target has no tensor cores");
        let memory = self.memory(address)?;
        require!(matches!(memory.space, Space::Shared { .. }), "{} is not shared", address.mem);
        Ok(memory)
    }

    fn mbarrier(&self, address: Address) -> Check {
        require!(self.target.has_warpgroups(), "the target has no copy engine");
        require!(self.for_matrices(address)?.cell == Cell::I64, "{} cannot hold barriers", address.mem);
        Ok(())
    }

    fn tile_copy(&self, TileCopy { to, from, start, barrier }: &TileCopy) -> Check {
        let &TensorMap { mem, ref shape, along, lines, width } = from;
        let (tile, array) = (self.for_matrices(*to)?, self.memory(Address { mem, ..*to })?);
        require!(matches!(array.space, Space::Global { writable: false, .. }), "{mem} is not read-only and global");
        require!([tile.cell, array.cell] == [Cell::U16; 2], "its cells do not have 16 bits");
        let is_array = shape.len() <= TensorMap::MAX_RANK
            && shape.iter().product::<usize>() == array.cells
            && shape.last().is_some_and(|size| size.is_multiple_of(8));
        require!(is_array && start.len() == shape.len(), "{mem} has no such shape");
        let is_box = along + 1 < shape.len() && lines <= TensorMap::MAX_LINES && lines.is_multiple_of(8);
        require!(is_box && [16, 32, 64].contains(&width), "there is no such box");
        self.expect(start, Ty::I32)?;
        barrier.iter().try_for_each(|&barrier| self.mbarrier(barrier))
    }

    fn mma(&self, mma: &Mma) -> Check {
        let Mma { mma_type, to, accumulators, steps } = mma;
        let units = self.target.tensor_cores.ok_or("the target has no tensor cores")?;
        let is_wgmma = mma.is_wgmma();
        let group = if is_wgmma { units.warpgroup.ok_or("the target has no warpgroups")? } else { 1 };
        require!(self.kernel.block_threads.is_multiple_of(group as u32 * self.target.warp), "a warpgroup is not whole");
        let fits =
            accumulators.len().is_multiple_of(4) && (4..=if is_wgmma { 128 } else { 4 }).contains(&accumulators.len());
        require!(
            fits && to.len() == accumulators.len() && !steps.is_empty(),
            "it has the wrong number of accumulators or steps"
        );
        self.expect(&[&to[..], accumulators].concat(), mma_type.accumulator())?;
        for (side, operand) in steps.iter().flat_map(|step| step.iter().enumerate()) {
            match operand {
                Operand::Fragment(regs) => {
                    require!(
                        regs.len() == mma_type.registers() * (2 - side),
                        "a fragment has {} registers",
                        regs.len()
                    );
                    require!(side == 0 || !is_wgmma, "a warpgroup's right operand must be a tile");
                    self.expect(regs, mma_type.cell().ty())?;
                }
                Operand::Tile(tile) => {
                    let Memory { space, cell, .. } = self.for_matrices(tile.address)?;
                    require!(
                        cell == Cell::U16 && cell == mma_type.cell(),
                        "there are no tiles of {mma_type} in {cell}"
                    );
                    let is_aligned =
                        matches!(space, Space::Shared { offset } if offset.is_multiple_of(Tile::ALIGNMENT));
                    require!(
                        is_aligned && [16, 32, 64].contains(&tile.width),
                        "a tile is misaligned, or of no known width"
                    );
                }
            }
        }
        Ok(())
    }

    fn expr(&self, ty: Ty, expr: Expr) -> Check {
        let exists = match expr {
            Expr::Const(bits) => bits == crate::eval::truncate(ty, bits),
            Expr::Thread | Expr::Block => ty == Ty::I32,
            Expr::Unary(op, a) => {
                use Unary::*;
                self.expect(&[a], ty)?;
                match op {
                    Neg => ty != Ty::Pred,
                    Not => !ty.is_float(),
                    Popcount | Clz => is_integer(ty),
                    Abs | Sqrt | Floor | Ceil | Trunc | RoundEven => ty.is_float(),
                    Exp2Approx | RcpApprox | RsqrtApprox | Saturate => ty == Ty::F32 && self.target.special_functions,
                    RoundTf32 => ty == Ty::F32 && self.target.tensor_cores.is_some(),
                }
            }
            Expr::Binary(op, a, b) => {
                use Binary::*;
                self.expect(&[a], ty)?;
                self.expect(&[b], if matches!(op, Shl | UShr | SShr) { Ty::I32 } else { ty })?;
                match op {
                    Add | Sub | Mul | Div | Min | Max => ty != Ty::Pred,
                    And | Or | Xor => !ty.is_float(),
                    Rem | UDiv | URem | UMin | UMax | UMulHi | Shl | UShr | SShr => is_integer(ty),
                }
            }
            Expr::Compare(_, a, b) | Expr::CompareUnsigned(_, a, b) => {
                let of = self.kernel.regs[a];
                self.expect(&[b], of)?;
                let comparable = is_integer(of) || (of.is_float() && matches!(expr, Expr::Compare(..)));
                require!(comparable, "it cannot compare {of}");
                ty == Ty::Pred
            }
            Expr::Fma(a, b, c) => {
                self.expect(&[a, b, c], ty)?;
                ty.is_float()
            }
            Expr::Select(condition, a, b) => {
                self.expect(&[condition], Ty::Pred)?;
                self.expect(&[a, b], ty)?;
                ty != Ty::Pred
            }
            Expr::Cast(cast, a) => {
                let from = self.kernel.regs[a];
                let exists = match cast {
                    _ if from == ty || from == Ty::Pred || ty == Ty::Pred => false,
                    Cast::Signed => true,
                    Cast::Unsigned => is_integer(from) || is_integer(ty),
                    Cast::Bits => from.bits() == ty.bits(),
                    Cast::ToF16 | Cast::ToBF16 => (from, ty) == (Ty::F32, Ty::I32),
                    Cast::FromF16 => (from, ty) == (Ty::I32, Ty::F32),
                };
                require!(exists, "there is no such cast from {from} to {ty}");
                true
            }
            Expr::Pair(mma_type, a, b) => {
                self.expect(&[a, b], Ty::F32)?;
                ty == Ty::I32 && mma_type.cell() == Cell::U16 && self.target.tensor_cores.is_some()
            }
            Expr::Get(var) => {
                require!(self.set.contains(var), "{var} is read before it is set");
                self.kernel.vars[var] == ty
            }
        };
        require!(exists, "it cannot give {ty}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use frit_types::Direction;

    use super::*;
    use crate::{Builder, Mem};

    /// Builds a kernel from the thread's number, a float, and a shared memory of floats.
    fn build(body: impl FnOnce(&mut Builder, Reg, Reg, Mem)) -> Kernel {
        let target = Target::nvidia(90);
        let mut b = Builder::new(&target);
        let mem = b.declare(Memory { space: Space::Shared { offset: 0 }, cell: Cell::F32, cells: 64 });
        let thread = b.thread();
        let float = b.cast(Cast::Signed, Ty::F32, thread);
        body(&mut b, thread, float, mem);
        Kernel { name: "k".into(), blocks: 1, block_threads: 32, ..b.finish() }
    }

    #[track_caller]
    fn refuses_on(target: &Target, words: &str, kernel: &Kernel) {
        let error = verify(kernel, target).expect_err(words).to_string();
        assert!(error.contains(words), "{error}");
    }

    #[track_caller]
    fn refuses(words: &str, body: impl FnOnce(&mut Builder, Reg, Reg, Mem)) {
        refuses_on(&Target::nvidia(90), words, &build(body));
    }

    #[test]
    fn types() {
        refuses("`r2 = add r0, r1`: r1 is f32, not i32", |b, int, float, _| _ = b.binary(Binary::Add, int, float));
        refuses("cannot give f32", |b, _, float, _| _ = b.binary(Binary::Rem, float, float));
        refuses("cannot compare f32", |b, _, float, _| _ = b.compare_unsigned(Direction::Lt, float, float));
        refuses("no such cast from i32 to f64", |b, int, _, _| _ = b.cast(Cast::Bits, Ty::F64, int));
        refuses("r0 is i32, not pred", |b, int, _, _| b.when(int, |_| ()));
        refuses("3 lanes", |b, int, float, _| _ = b.shuffle(float, int, 3));
    }

    #[test]
    fn visibility() {
        refuses("r0 is defined twice", |b, int, _, _| b.push(Stmt::Let(int, Expr::Block)));
        refuses("it is in a branch or a loop", |b, int, _, _| {
            let holds = b.compare_imm(Direction::Lt, int, 5);
            b.when(holds, |b| b.push(Stmt::EndUnless(holds)));
        });
        refuses("v0 is read before it is set", |b, int, _, _| {
            b.open_branch();
            let var = b.var(int);
            b.close();
            b.get(var);
        });
        refuses("is not visible", |b, int, _, _| {
            let (var, mut in_head) = (b.var(int), int);
            let head = |b: &mut Builder| {
                in_head = b.get(var);
                b.compare_imm(Direction::Lt, in_head, 0)
            };
            b.repeat(head, |_| ());
            b.set(var, in_head);
        });
    }

    #[test]
    fn accesses() {
        let at = |mem, index| Address { mem, index, offset: 0 };
        refuses("the index is f32", |b, _, float, mem| _ = b.load(at(mem, float), 1));
        refuses("3 cells of f32", |b, int, _, mem| _ = b.load(at(mem, int), 3));
        refuses("8 cells of f32", |b, int, _, mem| _ = b.load(at(mem, int), 8));
        refuses("no atomic max of f32", |b, int, float, mem| {
            b.push(Stmt::Atomic(Atomic::Max, at(mem, int), vec![float].into()))
        });
        for (space, words) in [
            (Space::Global { param: 0, writable: false }, "no argument 0"),
            (Space::Shared { offset: 8 }, "not aligned"),
        ] {
            refuses(words, |b, int, _, mem| {
                let mem = b.declare(Memory { space, ..b.memory(mem) });
                b.load(at(mem, int), 1);
            });
        }
    }

    #[test]
    fn known_ranges() {
        let store = |b: &mut Builder, mem, index, offset, float| {
            b.push(Stmt::Store(Address { mem, index, offset }, [float].into_iter().collect()));
        };
        let accepts = |kernel: Kernel| verify(&kernel, &Target::nvidia(90)).unwrap();
        accepts(build(|b, thread, float, mem| store(b, mem, thread, 32, float)));
        refuses("thread 31 of block 0 starts at cell 64", |b, thread, float, mem| store(b, mem, thread, 33, float));
        refuses("starts at cell -1", |b, thread, float, mem| store(b, mem, thread, -1, float));

        let guarded = |threads| {
            build(|b, thread, float, mem| {
                let exists = b.compare_imm(Direction::Lt, thread, threads);
                b.when(exists, |b| store(b, mem, thread, 40, float));
            })
        };
        accepts(guarded(24));
        refuses_on(&Target::nvidia(90), "starts at cell 71", &guarded(32));

        let by_blocks = build(|b, _, float, mem| {
            let block = b.block();
            store(b, mem, block, 0, float);
        });
        accepts(Kernel { blocks: 64, ..by_blocks.clone() });
        refuses_on(&Target::nvidia(90), "of block 64", &Kernel { blocks: 65, ..by_blocks });

        let counted = |iterations| {
            build(|b, _, float, mem| {
                let zero = b.int(Ty::I32, 0);
                let counter = b.var(zero);
                let head = |b: &mut Builder| {
                    let now = b.get(counter);
                    b.compare_imm(Direction::Lt, now, iterations)
                };
                b.repeat(head, |b| {
                    let now = b.get(counter);
                    store(b, mem, now, 0, float);
                    let next = b.binary_imm(Binary::Add, now, 1);
                    b.set(counter, next);
                });
            })
        };
        accepts(counted(64));
        refuses_on(&Target::nvidia(90), "starts at cell 64", &counted(65));

        let clamped = |most| {
            build(|b, _, float, mem| {
                let data = b.cast(Cast::Bits, Ty::I32, float);
                let index = b.binary_imm(Binary::UMin, data, most);
                store(b, mem, index, 0, float);
            })
        };
        accepts(clamped(63));
        refuses_on(&Target::nvidia(90), "starts at cell 64", &clamped(64));
    }

    #[test]
    fn the_targets_limits() {
        let (gpu, cpu, plain) = (Target::nvidia(90), Target::cpu(32), build(|_, _, _, _| ()));
        verify(&plain, &gpu).unwrap();
        refuses_on(&gpu, "48 threads are not whole warps", &Kernel { block_threads: 48, ..plain.clone() });
        refuses_on(&gpu, "2048 threads, and the limit is 1024", &Kernel { block_threads: 2048, ..plain.clone() });
        refuses_on(&Target { shared_bytes: 128, ..gpu }, "256 bytes of shared memory, and the limit is 128", &plain);
        refuses_on(&cpu, "no grid barriers", &build(|b, _, _, _| b.push(Stmt::Barrier(Team::Grid))));
        refuses_on(&cpu, "rcp_approx", &build(|b, _, float, _| _ = b.unary(Unary::RcpApprox, float)));
    }
}
