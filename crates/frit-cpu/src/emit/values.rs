//! The forms of a register: its scalar, its vector and its guard.

use frit_kernel::{Binary, Expr, Reg, Ty};
use frit_types::Direction;

use super::Emitter;
use crate::analysis::{Claim, Guess, Pattern};
use crate::vector::{Op, Type, Value, Values};

/// How many slow paths may compute the vector of a guess for themselves, before they share that of the fast path.
const REBUILDS: usize = 4;
/// How far back through its operands a slow path goes.
const REBUILD_DEPTH: usize = 16;

/// A constant has none of these: it is made anew at each use, so that it occupies no register in between.
#[derive(Clone, Copy, Default)]
pub struct Forms {
    /// Lane 0, if the register has a pattern and the guard holds.
    scalar: Option<Value>,
    vector: Value,
    /// Whether the guesses behind the pattern came true, if there are any.
    pub guard: Option<Value>,
    /// How many loops enclose the definition.
    loops: usize,
    rebuilds: usize,
}

impl Emitter<'_> {
    pub fn pattern(&self, reg: Reg) -> Option<Pattern> {
        self.analysis.pattern(reg, self.mask.possible)
    }

    pub fn is_uniform(&self, reg: Reg) -> bool {
        self.analysis.is_uniform(reg, self.mask.possible)
    }

    /// The value that [`Self::pattern`] counts its steps from.
    pub fn scalar(&mut self, reg: Reg) -> Value {
        match (self.mask.possible.solo(), self.forms[reg].scalar) {
            (None, Some(scalar)) => scalar,
            (lane, _) => self.lane(reg, lane.unwrap_or(0)),
        }
    }

    pub fn lane(&mut self, reg: Reg, lane: usize) -> Value {
        match (self.analysis.lanes(reg), self.analysis.regs[reg].pattern, self.forms[reg].scalar) {
            (Some(lanes), ..) => self.b.constant(Type::scalar(self.kernel.regs[reg]), lanes[lane]),
            (_, Some(pattern), Some(scalar)) if pattern.certain => self.step(scalar, pattern.steps[lane].into()),
            _ => self.extract(self.forms[reg].vector, lane),
        }
    }

    /// Only an integer has steps other than zero.
    pub fn step(&mut self, scalar: Value, step: i64) -> Value {
        if step == 0 { scalar } else { self.b.binary_imm(Binary::Add, scalar, step) }
    }

    fn extract(&mut self, vector: Value, lane: usize) -> Value {
        let ty = self.b.ty(vector).lane;
        if ty != Ty::Pred {
            return self.b.push(Op::Extract(vector, lane as u8), Type::scalar(ty));
        }
        let bits = self.b.bits(vector);
        let bit = self.b.binary_imm(Binary::And, bits, 1 << lane);
        self.b.compare_imm(Direction::Ne, false, bit, 0)
    }

    pub fn vector(&mut self, reg: Reg) -> Value {
        match self.analysis.lanes(reg) {
            Some(lanes) => self.b.lanes(self.kernel.regs[reg], |lane| lanes[lane]),
            None => self.forms[reg].vector,
        }
    }

    /// A register's vector, for a slow path. It computes it for itself, so that the fast path need not.
    pub fn cold_vector(&mut self, reg: Reg) -> Value {
        let mut replaced = vec![];
        self.rebuild(reg, REBUILD_DEPTH, &mut replaced);
        let vector = self.vector(reg);
        for (reg, vector) in replaced {
            self.forms[reg].vector = vector;
        }
        vector
    }

    fn rebuild(&mut self, reg: Reg, depth: usize, replaced: &mut Vec<(Reg, Value)>) {
        let (ty, facts, forms) = (self.kernel.regs[reg], self.analysis.regs[reg], &mut self.forms[reg]);
        let (Some(pattern), Some(scalar)) = (facts.pattern, forms.scalar) else { return };
        let is_worth_sharing = !pattern.certain && (forms.loops < self.loops || forms.rebuilds >= REBUILDS);
        if is_worth_sharing || depth == 0 || replaced.iter().any(|&(done, _)| done == reg) {
            return;
        }
        forms.rebuilds += 1;
        let vector = match facts.expr {
            Some(expr) if !pattern.certain => {
                expr.operands().into_iter().for_each(|operand| self.rebuild(operand, depth - 1, replaced));
                self.vector_expr(ty, expr)
            }
            _ => self.spread(scalar, pattern),
        };
        replaced.push((reg, std::mem::replace(&mut self.forms[reg].vector, vector)));
    }

    fn spread(&mut self, scalar: Value, pattern: Pattern) -> Value {
        let splat = self.b.splat(scalar);
        if pattern.is_uniform() {
            return splat;
        }
        let steps = self.b.lanes(self.b.ty(scalar).lane, |lane| i64::from(pattern.steps[lane]) as u64);
        self.b.binary(Binary::Add, splat, steps)
    }

    /// Defines a register whose pattern is certain.
    pub fn define_scalar(&mut self, to: Reg, scalar: Value) {
        let pattern = self.analysis.regs[to].pattern.expect("a scalar stands for a pattern");
        let vector = self.spread(scalar, pattern);
        self.forms[to] = Forms { scalar: Some(scalar), vector, loops: self.loops, ..Forms::default() };
    }

    pub fn define_vector(&mut self, to: Reg, vector: Value) {
        self.forms[to] = Forms { vector, loops: self.loops, ..Forms::default() };
    }

    pub fn define(&mut self, to: Reg, expr: Expr) {
        let (ty, facts) = (self.kernel.regs[to], self.analysis.regs[to]);
        if self.analysis.lanes(to).is_some() {
            return;
        }
        if facts.pattern.is_some_and(|pattern| pattern.certain) {
            let scalar = self.scalar_expr(ty, expr);
            return self.define_scalar(to, scalar);
        }
        let vector = self.vector_expr(ty, expr);
        self.define_vector(to, vector);
        if facts.pattern.is_some() {
            self.forms[to].scalar = Some(match facts.guess {
                Some(Guess { subject, claim: Claim::AtMost(_) | Claim::AtLeast(_), .. }) => self.scalar(subject),
                _ => self.scalar_expr(ty, expr),
            });
            let mut guards: Values = expr.operands().iter().filter_map(|&operand| self.forms[operand].guard).collect();
            guards.dedup();
            guards.extend(facts.guess.into_iter().flat_map(|guess| self.tests(guess)));
            self.forms[to].guard = guards.into_iter().reduce(|a, b| self.b.binary(Binary::And, a, b));
        }
    }

    /// The conditions under which a guess is right.
    fn tests(&mut self, Guess { subject, signed, may_wrap, claim }: Guess) -> Values {
        let (least, most) = self.pattern(subject).expect("a guess is about a pattern").extremes();
        let (first, span) = (self.scalar(subject), most.abs_diff(least));
        let [lowest, highest] = [least, most].map(|step| self.step(first, step));
        let mut tests = Values::new();
        if may_wrap {
            tests.push(self.b.compare(Direction::Le, signed, lowest, highest));
        }
        tests.push(match claim {
            Claim::Nothing => return tests,
            Claim::AtMost(bound) => {
                let bound = self.scalar(bound);
                self.b.compare(Direction::Le, signed, highest, bound)
            }
            Claim::AtLeast(bound) => {
                let bound = self.scalar(bound);
                self.b.compare(Direction::Ge, signed, lowest, bound)
            }
            Claim::OneSide { bound, inclusive } => {
                let bound = self.scalar(bound);
                let last_below = self.step(bound, i64::from(inclusive) - 1);
                let distance = self.b.binary(Binary::Sub, last_below, lowest);
                self.b.compare_imm(Direction::Ge, false, distance, span)
            }
            Claim::OnePeriod(period) => {
                let phase = self.remainder_by(lowest, period);
                self.b.compare_imm(Direction::Lt, false, phase, period - span)
            }
        });
        tests
    }

    fn scalar_expr(&mut self, ty: Ty, expr: Expr) -> Value {
        let solo = self.mask.possible.solo().unwrap_or(0);
        match expr {
            Expr::Block => self.block,
            Expr::Get(var) => match (self.read(var), self.analysis.vars[var].pattern) {
                (scalar, Some(pattern)) => self.step(scalar, pattern.steps[solo].into()),
                (vector, None) => self.extract(vector, solo),
            },
            _ => self.operation(ty, expr, Self::scalar),
        }
    }

    fn vector_expr(&mut self, ty: Ty, expr: Expr) -> Value {
        if let Expr::Get(var) = expr { self.read(var) } else { self.operation(ty, expr, Self::vector) }
    }

    /// Applies an operation to one form of its operands.
    fn operation(&mut self, ty: Ty, expr: Expr, form: impl Fn(&mut Self, Reg) -> Value) -> Value {
        let args: Values = expr.operands().into_iter().map(|operand| form(self, operand)).collect();
        match expr {
            Expr::Const(_) | Expr::Thread | Expr::Block | Expr::Get(_) => unreachable!("{expr:?} has no operands"),
            Expr::Pair(..) => unreachable!("a CPU has no tensor cores"),
            Expr::Unary(op, _) => self.unary(op, args[0]),
            Expr::Binary(op, ..) => self.binary(op, args[0], args[1]),
            Expr::Compare(direction, ..) => self.b.compare(direction, true, args[0], args[1]),
            Expr::CompareUnsigned(direction, ..) => self.b.compare(direction, false, args[0], args[1]),
            Expr::Fma(..) => self.b.push(Op::Fma(args[0], args[1], args[2]), self.b.ty(args[0])),
            Expr::Select(..) => self.b.select(args[0], args[1], args[2]),
            Expr::Cast(cast, _) => self.cast(cast, ty, args[0]),
        }
    }

    pub fn shuffle(&mut self, to: Reg, value: Reg, lane: Reg, width: usize) {
        let (known, run) = (self.analysis.lanes(lane), |own: usize| (own / width * width) as u64);
        let source = match known {
            _ if self.is_uniform(value) => Some(self.scalar(value)),
            Some(lanes) if self.is_uniform(to) => Some(self.lane(value, lanes[0] as usize % width)),
            _ => None,
        };
        if let Some(scalar) = source {
            return self.define_scalar(to, scalar);
        }
        let sources = match known {
            Some(lanes) => self.b.lanes(Ty::I32, |own| run(own) + lanes[own] % width as u64),
            None => {
                let (lanes, runs) = (self.vector(lane), self.b.lanes(Ty::I32, run));
                self.b.binary(Binary::Add, lanes, runs)
            }
        };
        let vector = self.vector(value);
        let permuted = self.permute(vector, sources);
        if self.is_uniform(to) {
            let scalar = self.extract(permuted, 0);
            return self.define_scalar(to, scalar);
        }
        self.define_vector(to, permuted);
    }

    fn permute(&mut self, vector: Value, sources: Value) -> Value {
        if self.b.ty(vector).lane != Ty::Pred {
            return self.b.push(Op::Permute(vector, sources), self.b.ty(vector));
        }
        let [one, zero] = [1, 0].map(|bits| self.b.constant_like(sources, bits));
        let numbers = self.b.select(vector, one, zero);
        let permuted = self.permute(numbers, sources);
        self.b.compare(Direction::Eq, false, permuted, one)
    }
}
