//! Reads a kernel from the text that it prints as. Only its line table is lost.
//!
//! Registers, variables and memories keep their numbers. A variable has the type of what it is first set to, and the
//! results of a load, shuffle or multiplication have the types that the operands give them. `//` starts a comment.

use std::str::FromStr;

use cranelift_entity::{EntityRef, PrimaryMap};
use frit_types::lex::Lexer;
use frit_types::{Direction, Error, Result};

use crate::{
    Address, AsyncCopy, Atomic, Binary, Cast, Cell, Counter, Exchange, Expr, Kernel, Mbarrier, Mem, Memory, Mma,
    MmaType, Operand, Reg, Regs, Space, Stmt, Team, TensorMap, Tile, TileCopy, Ty, Unary, Var, eval,
};

impl FromStr for Kernel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        kernel(&mut Lexer::new(text))
    }
}

/// A kernel that is the rest of a text.
pub fn kernel(lexer: &mut Lexer) -> Result<Kernel> {
    let mut parser = Parser { lexer, kernel: Kernel::default() };
    parser.header()?;
    parser.kernel.body = parser.stmts()?;
    parser.lexer.expect_end()?;
    Ok(parser.kernel)
}

/// A register, a variable or a memory.
pub fn entity<E: EntityRef + ToString>(lexer: &mut Lexer) -> Result<E> {
    lexer.read(&format!("a name like `{}`", E::new(1).to_string()), as_entity)
}

fn as_entity<E: EntityRef + ToString>(token: &str) -> Option<E> {
    /// Tables are dense, so a larger number would only exhaust memory.
    const LIMIT: usize = 1 << 26;
    let number = token.get(1..)?.parse().ok().filter(|&number| number < LIMIT)?;
    Some(E::new(number)).filter(|entity| entity.to_string() == token)
}

/// Entries that the text does not mention become copies of this one.
fn declare<E: EntityRef, T: Copy>(table: &mut PrimaryMap<E, T>, entity: E, entry: T) {
    while !table.is_valid(entity) {
        table.push(entry);
    }
    table[entity] = entry;
}

fn constant(ty: Ty, token: &str) -> Option<u64> {
    match ty {
        Ty::Pred => token.parse::<bool>().ok().map(u64::from),
        Ty::I32 => token.parse::<i32>().ok().map(|value| eval::truncate(ty, value as u64)),
        Ty::I64 => token.parse::<i64>().ok().map(|value| value as u64),
        Ty::F32 => token.parse::<f32>().ok().map(|value| value.to_bits().into()),
        Ty::F64 => token.parse::<f64>().ok().map(f64::to_bits),
    }
}

struct Parser<'a, 't> {
    lexer: &'a mut Lexer<'t>,
    kernel: Kernel,
}

impl Parser<'_, '_> {
    /// Takes some tokens, which are given with spaces between them.
    fn skip(&mut self, tokens: &str) -> Result<&mut Self> {
        tokens.split(' ').try_for_each(|token| self.lexer.expect(token))?;
        Ok(self)
    }

    fn number<T: FromStr>(&mut self) -> Result<T> {
        self.lexer.number()
    }

    fn header(&mut self) -> Result<()> {
        self.kernel.name = self.skip("kernel")?.lexer.word("a name")?.into();
        self.kernel.params = self.skip(":")?.number()?;
        self.skip("arguments")?;
        if self.lexer.eat("in") {
            self.skip("a table")?.kernel.takes_table = true;
        }
        self.kernel.blocks = self.skip(",")?.number()?;
        self.kernel.block_threads = self.skip("blocks of")?.number()?;
        self.skip("threads")?;
        while self.lexer.eat(",") {
            match self.lexer.eat("work") {
                true => self.kernel.work = self.number()?,
                false => self.kernel.min_resident_blocks = self.skip("resident blocks")?.number()?,
            }
        }
        self.skip("{")?;
        while as_entity::<Mem>(self.lexer.peek()).is_some() && self.lexer.peek_second() == ":" {
            let (mem, memory): (Mem, _) = (entity(self.lexer)?, self.skip(":")?.memory()?);
            declare(&mut self.kernel.mems, mem, Memory { space: Space::Local, cells: 0, ..memory });
            self.kernel.mems[mem] = memory;
        }
        Ok(())
    }

    fn memory(&mut self) -> Result<Memory> {
        let (cell, cells) = (self.lexer.read("a type", Cell::from_name)?, self.skip("[")?.number()?);
        let space = match self.skip("]")?.lexer.peek() {
            "local" => self.skip("local").map(|_| Space::Local)?,
            "shared" => Space::Shared { offset: self.skip("shared at")?.number()? },
            "writable" => Space::Global { param: self.skip("writable argument")?.number()?, writable: true },
            _ => Space::Global { param: self.skip("read-only argument")?.number()?, writable: false },
        };
        Ok(Memory { space, cell, cells })
    }

    /// Up to and including the closing brace.
    fn stmts(&mut self) -> Result<Vec<Stmt>> {
        let mut stmts = vec![];
        while !self.lexer.eat("}") {
            stmts.push(self.stmt()?);
        }
        Ok(stmts)
    }

    fn stmt(&mut self) -> Result<Stmt> {
        Ok(match self.lexer.peek() {
            "atomic" => {
                let op = self.skip("atomic")?.lexer.read("an atomic operation", Atomic::from_name)?;
                Stmt::Atomic(op, self.address()?, self.skip(",")?.regs()?)
            }
            "copy" => Stmt::Copy(AsyncCopy {
                to: self.skip("copy")?.address()?,
                cells: self.skip("< -")?.number()?,
                from: self.skip("of")?.address()?,
                reads: self.skip("if")?.reg()?,
                when: self.skip(", when")?.reg()?,
            }),
            "await" => Stmt::Await(self.skip("await all but")?.number()?),
            "box" => Stmt::CopyTile(Box::new(self.skip("box")?.tile_copy()?)),
            "mbarrier" => Stmt::Mbarrier(self.skip("mbarrier")?.address()?, self.mbarrier()?),
            "check" => Stmt::Check { inside: self.skip("check")?.reg()?, origin: self.skip("from")?.number()? },
            "barrier" => Stmt::Barrier(self.skip("barrier")?.team()?),
            "poll" => self.skip("poll").map(|_| Stmt::Poll)?,
            "end" => Stmt::EndUnless(self.skip("end unless")?.reg()?),
            "if" => Stmt::If {
                condition: self.skip("if")?.reg()?,
                then: self.skip("{")?.stmts()?,
                otherwise: if self.lexer.eat("else") { self.skip("{")?.stmts()? } else { vec![] },
            },
            "loop" | "for" => Stmt::Loop {
                counter: if self.lexer.eat("loop") { None } else { Some(self.counter()?) },
                head: self.skip("{")?.stmts()?,
                condition: self.skip("while")?.reg()?,
                body: self.skip("{")?.stmts()?,
            },
            token if as_entity::<Mem>(token).is_some() => Stmt::Store(self.address()?, self.skip("< -")?.regs()?),
            token if let Some(var) = as_entity::<Var>(token) => {
                let value = self.skip(token)?.skip("< -")?.reg()?;
                declare(&mut self.kernel.vars, var, self.kernel.regs[value]);
                Stmt::Set(var, value)
            }
            _ => self.definition()?,
        })
    }

    fn definition(&mut self) -> Result<Stmt> {
        let mut to = Regs::new();
        while to.is_empty() || self.lexer.eat(",") {
            to.push(entity(self.lexer)?);
        }
        let (ty, stmt) = if self.lexer.eat(":") {
            let ty = self.lexer.read("a type", Ty::from_name)?;
            (ty, Stmt::Let(to[0], self.skip("=")?.expr(ty)?))
        } else {
            self.skip("=")?.operation(to)?
        };
        stmt.defines().iter().for_each(|&reg| declare(&mut self.kernel.regs, reg, ty));
        Ok(stmt)
    }

    /// A statement other than a `Let` that defines registers, and their type.
    fn operation(&mut self, to: Regs) -> Result<(Ty, Stmt)> {
        let exchange = |this: &Self, how, address, value| {
            (this.kernel.regs[value], Stmt::Exchange { to: to[0], how, address, value })
        };
        Ok(match self.lexer.peek() {
            "shuffle" => {
                let (value, lane) = (self.skip("shuffle")?.reg()?, self.skip(", lane")?.reg()?);
                (self.kernel.regs[value], Stmt::Shuffle { to: to[0], value, lane, width: self.skip("of")?.number()? })
            }
            "atomic" => {
                let (op, address, value) = self.skip("atomic")?.atomic()?;
                exchange(self, Exchange::Combine(op), address, value)
            }
            "swap" => {
                let (address, value) = (self.skip("swap")?.address()?, self.skip(",")?.reg()?);
                let expected = self.skip("if")?.reg()?;
                exchange(self, Exchange::IfEqual(expected), address, value)
            }
            "transposed" | "matrices" => {
                let (transposed, address) = (self.lexer.eat("transposed"), self.skip("matrices")?.address()?);
                (self.kernel.mems[address.mem].cell.ty(), Stmt::LoadMatrices { to, address, transposed })
            }
            "mma" => {
                let mma_type = self.skip("mma")?.lexer.read("a type", MmaType::from_name)?;
                let (accumulators, mut steps) = (self.skip("(")?.regs()?.to_vec(), vec![]);
                self.skip(")")?;
                while self.lexer.eat("+") {
                    steps.push([self.operand()?, self.skip("*")?.operand()?]);
                }
                (mma_type.accumulator(), Stmt::Mma(Box::new(Mma { mma_type, to: to.to_vec(), accumulators, steps })))
            }
            _ => {
                let address = self.address()?;
                (self.kernel.mems[address.mem].cell.ty(), Stmt::Load(to, address))
            }
        })
    }

    fn expr(&mut self, ty: Ty) -> Result<Expr> {
        if self.lexer.eat("nan") {
            let bits = |token: &str| u64::from_str_radix(token.strip_prefix("0x")?, 16).ok();
            let bits = self.skip("(")?.lexer.read("hexadecimal bits", bits)?;
            return self.skip(")").map(|_| Expr::Const(bits));
        }
        let (line, word) = (self.lexer.line, self.lexer.word("an expression")?);
        let unsigned = word.strip_prefix('u').and_then(Direction::from_name);
        Ok(match word {
            "thread" => Expr::Thread,
            "block" => Expr::Block,
            "fma" => Expr::Fma(self.reg()?, self.next_reg()?, self.next_reg()?),
            "select" => Expr::Select(self.reg()?, self.next_reg()?, self.next_reg()?),
            "cast" => Expr::Cast(self.lexer.read("a cast", Cast::from_name)?, self.reg()?),
            "pair" => Expr::Pair(self.lexer.read("a type", MmaType::from_name)?, self.reg()?, self.next_reg()?),
            _ if let Some(op) = Unary::from_name(word) => Expr::Unary(op, self.reg()?),
            _ if let Some(op) = Binary::from_name(word) => Expr::Binary(op, self.reg()?, self.next_reg()?),
            _ if let Some(test) = Direction::from_name(word) => Expr::Compare(test, self.reg()?, self.next_reg()?),
            _ if let Some(test) = unsigned => Expr::CompareUnsigned(test, self.reg()?, self.next_reg()?),
            _ if let Some(var) = as_entity(word) => Expr::Get(var),
            _ if let Some(bits) = constant(ty, word) => Expr::Const(bits),
            _ => return Err(frit_types::lex::error_at(line, format!("`{word}` is no expression of type {ty}"))),
        })
    }

    fn atomic(&mut self) -> Result<(Atomic, Address, Reg)> {
        Ok((self.lexer.read("an atomic operation", Atomic::from_name)?, self.address()?, self.next_reg()?))
    }

    fn tile_copy(&mut self) -> Result<TileCopy> {
        let to = self.address()?;
        let from = TensorMap {
            lines: self.skip("< -")?.number()?,
            width: self.skip("lines of")?.number()?,
            along: self.skip("along")?.number()?,
            mem: self.skip("of")?.mem()?,
            shape: self.lexer.list("[", "]", Lexer::number)?.into(),
        };
        let start = self.skip("at")?.regs()?;
        Ok(TileCopy { to, from, start, barrier: self.lexer.eat("on").then(|| self.address()).transpose()? })
    }

    fn mbarrier(&mut self) -> Result<Mbarrier> {
        Ok(match self.lexer.peek() {
            "init" => Mbarrier::Init { arrivals: self.skip("init for")?.number()? },
            "arrive" => Mbarrier::Arrive { bytes: self.skip("arrive with")?.number()? },
            "signal" => self.skip("signal").map(|_| Mbarrier::Signal)?,
            "wait" => Mbarrier::Wait { parity: self.skip("wait past")?.reg()? },
            _ => self.skip("invalidate").map(|_| Mbarrier::Invalidate)?,
        })
    }

    fn counter(&mut self) -> Result<Counter> {
        let counter = Counter { var: entity(self.skip("for")?.lexer)?, iterations: self.skip(",")?.number()? };
        self.skip("iterations").map(|_| counter)
    }

    fn team(&mut self) -> Result<Team> {
        match self.lexer.peek() {
            "block" => self.skip("block").map(|_| Team::Block),
            "grid" => self.skip("grid").map(|_| Team::Grid),
            _ => {
                let lanes = self.skip("lanes (")?.number()?;
                self.skip(")").map(|_| Team::Lanes(lanes))
            }
        }
    }

    fn operand(&mut self) -> Result<Operand> {
        let operand = if self.lexer.eat("(") {
            Operand::Fragment(self.regs()?)
        } else {
            Operand::Tile(Tile {
                transposed: self.lexer.eat("transposed"),
                address: self.skip("tile (")?.address()?,
                width: self.skip(", width")?.number()?,
                panel: self.skip(", panel")?.number()?,
            })
        };
        self.skip(")").map(|_| operand)
    }

    fn mem(&mut self) -> Result<Mem> {
        self.lexer.read("a declared memory", |token| as_entity(token).filter(|&mem| self.kernel.mems.is_valid(mem)))
    }

    fn address(&mut self) -> Result<Address> {
        let mem = self.mem()?;
        let index = self.skip("[")?.reg()?;
        let offset = match self.lexer.peek() {
            "+" => self.skip("+")?.number()?,
            "-" => self.skip("-")?.number::<i64>()?.wrapping_neg(),
            _ => 0,
        };
        self.skip("]").map(|_| Address { mem, index, offset })
    }

    fn reg(&mut self) -> Result<Reg> {
        self.lexer.read("a defined register", |token| as_entity(token).filter(|&reg| self.kernel.regs.is_valid(reg)))
    }

    fn next_reg(&mut self) -> Result<Reg> {
        self.skip(",")?.reg()
    }

    fn regs(&mut self) -> Result<Regs> {
        let mut regs = Regs::new();
        while regs.is_empty() || self.lexer.eat(",") {
            regs.push(self.reg()?);
        }
        Ok(regs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EVERY_FORM: &str = "\
kernel all: 2 arguments in a table, 3 blocks of 128 threads, resident blocks 2, work 99 {
  m0: i32[64] writable argument 0
  m1: u16[64] read-only argument 1
  m2: u16[1024] shared at 1024
  m3: f64[2] local
  r9: i32 = thread
  r0: i32 = block
  r1: i32 = -1
  r2: f32 = nan(0x7fc00001)
  r3: f64 = -inf
  r4: f32 = 1e-7
  r5: pred = ult r9, r1
  r6: pred = true
  r7: f32 = fma r2, r4, r4
  r8: f32 = select r5, r7, r4
  r10: i32 = pair bf16 r8, r7
  r11: i64 = cast signed r9
  r12: i32 = udiv r9, r1
  r13: f64 = sqrt r3
  r14, r15 = m0[r11 - 2]
  m0[r9 + 2] <- r14, r15
  atomic umax m0[r9], r1
  r16 = atomic add m0[r9], r1
  r17 = swap m0[r9], r1 if r16
  r18 = shuffle r13, lane r0 of 8
  copy m2[r9] <- 8 of m1[r0] if r5, when r6
  await all but 1
  mbarrier m3[r0] init for 4
  mbarrier m3[r0] arrive with 512
  box m2[r0] <- 16 lines of 16 along 0 of m1[2, 32] at r0, r1 on m3[r0 + 1]
  mbarrier m3[r0] wait past r1
  mbarrier m3[r0] invalidate
  barrier lanes(4)
  r19, r20 = transposed matrices m2[r9]
  r21, r22 = mma f16 (r4, r4) + (r19, r20) * transposed tile(m2[r0], width 16, panel 128)
  check r5 from 3
  v1 <- r0
  for v1, 10 iterations {
    r23: i32 = v1
    r24: pred = lt r23, r9
  } while r24 {
    if r5 {
      barrier grid
    } else {
      poll
    }
  }
  loop {
  } while r5 {
  }
  end unless r5
}
";

    #[test]
    fn a_kernel_reads_back_as_it_was_printed() {
        let kernel: Kernel = EVERY_FORM.parse().unwrap();
        assert_eq!(kernel.to_string(), EVERY_FORM);
        assert_eq!([18, 21].map(|number| kernel.regs[Reg::new(number)]), [Ty::F64, Ty::F32]);
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        let error = |old, new| EVERY_FORM.replace(old, new).parse::<Kernel>().unwrap_err().to_string();
        assert!(error("sqrt r3", "sqrt r300").contains("line 19: expected a defined register, found `r300`"));
        assert!(error("= -1", "= 0.5").contains("line 8: `0.5` is no expression of type i32"));
    }
}
