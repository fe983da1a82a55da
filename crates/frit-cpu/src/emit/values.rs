//! The forms of a register: its scalar, its vectors and its guard.

use std::array;

use cranelift_codegen::ir::types::I32;
use cranelift_codegen::ir::{InstBuilder, Value};
use frit_kernel::{Binary, Cast, Expr, Reg, Ty, Var};
use frit_types::Direction;
use smallvec::smallvec;

use super::clif::{Parts, scalar_type};
use super::{Emitter, Intrinsic};
use crate::LANES;
use crate::analysis::{Claim, Guess, Pattern};

/// How many slow paths may compute the vectors of a guess for themselves, before they share those of the fast path.
const REBUILDS: usize = 4;
/// How far back through its operands a slow path goes.
const REBUILD_DEPTH: usize = 16;

/// A constant has none of these: it is made anew at each use, so that it occupies no register in between.
#[derive(Clone, Default)]
pub struct Forms {
    /// Lane 0, if the register has a pattern and the guard holds.
    scalar: Option<Value>,
    vectors: Parts,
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

    fn constant(&self, reg: Reg) -> Option<u64> {
        self.pattern(reg)?.constant()
    }

    /// The value that [`Self::pattern`] counts its steps from.
    pub fn scalar(&mut self, reg: Reg) -> Value {
        match (self.mask.possible.solo(), self.forms[reg].scalar) {
            (None, Some(scalar)) => scalar,
            (lane, _) => self.lane(reg, lane.unwrap_or(0)),
        }
    }

    pub fn lane(&mut self, reg: Reg, lane: usize) -> Value {
        let (ty, forms) = (self.kernel.regs[reg], &self.forms[reg]);
        match (self.analysis.lanes(reg), self.analysis.regs[reg].pattern, forms.scalar) {
            (Some(lanes), ..) => self.clif.constant(scalar_type(ty), lanes[lane]),
            (_, Some(pattern), Some(scalar)) if pattern.certain => {
                self.clif.add_constant(scalar, pattern.steps[lane].into())
            }
            _ => {
                let value = self.clif.lane(&forms.vectors, lane);
                self.lane_to_scalar(ty, value)
            }
        }
    }

    fn lane_to_scalar(&mut self, ty: Ty, lane: Value) -> Value {
        if ty == Ty::Pred { self.clif.compare_with(Direction::Ne, true, lane, 0) } else { lane }
    }

    pub fn vectors(&mut self, reg: Reg) -> Parts {
        match self.analysis.lanes(reg) {
            Some(lanes) => self.clif.constant_parts(self.kernel.regs[reg], lanes),
            None => self.forms[reg].vectors.clone(),
        }
    }

    /// A register's vectors, for a slow path. It computes them for itself, so that the fast path need not.
    pub fn cold_vectors(&mut self, reg: Reg) -> Parts {
        let mut replaced = vec![];
        self.rebuild(reg, REBUILD_DEPTH, &mut replaced);
        let vectors = self.vectors(reg);
        for (reg, vectors) in replaced {
            self.forms[reg].vectors = vectors;
        }
        vectors
    }

    fn rebuild(&mut self, reg: Reg, depth: usize, replaced: &mut Vec<(Reg, Parts)>) {
        let (ty, facts, forms) = (self.kernel.regs[reg], self.analysis.regs[reg], &mut self.forms[reg]);
        let (Some(pattern), Some(scalar)) = (facts.pattern, forms.scalar) else { return };
        let is_worth_sharing = !pattern.certain && (forms.loops < self.loops || forms.rebuilds >= REBUILDS);
        if is_worth_sharing || depth == 0 || replaced.iter().any(|&(done, _)| done == reg) {
            return;
        }
        forms.rebuilds += 1;
        let vectors = match facts.expr {
            Some(expr) if !pattern.certain => {
                expr.operands().into_iter().for_each(|operand| self.rebuild(operand, depth - 1, replaced));
                self.vector_expr(ty, expr)
            }
            _ => self.spread(ty, scalar, pattern),
        };
        replaced.push((reg, std::mem::replace(&mut self.forms[reg].vectors, vectors)));
    }

    fn spread(&mut self, ty: Ty, scalar: Value, pattern: Pattern) -> Parts {
        let lane = if ty == Ty::Pred { self.clif.ins().bmask(I32, scalar) } else { scalar };
        let splat = smallvec![self.clif.ins().splat(self.width.vector_type(ty), lane); self.width.part_count(ty)];
        if pattern.is_uniform() {
            return splat;
        }
        let steps = self.clif.constant_parts(ty, pattern.steps.map(|step| i64::from(step) as u64));
        self.clif.zip(&splat, &steps, |clif, a, b| clif.ins().iadd(a, b))
    }

    /// Defines a register whose pattern is certain.
    pub fn define_scalar(&mut self, to: Reg, scalar: Value) {
        let pattern = self.analysis.regs[to].pattern.expect("a scalar stands for a pattern");
        let vectors = self.spread(self.kernel.regs[to], scalar, pattern);
        self.forms[to] = Forms { scalar: Some(scalar), vectors, loops: self.loops, ..Forms::default() };
    }

    pub fn define_vectors(&mut self, to: Reg, vectors: Parts) {
        self.forms[to] = Forms { vectors, loops: self.loops, ..Forms::default() };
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
        let vectors = self.vector_expr(ty, expr);
        self.define_vectors(to, vectors);
        if facts.pattern.is_some() {
            self.forms[to].scalar = Some(match facts.guess {
                Some(Guess { subject, claim: Claim::AtMost(_) | Claim::AtLeast(_), .. }) => self.scalar(subject),
                _ => self.scalar_expr(ty, expr),
            });
            let mut guards: Parts = expr.operands().iter().filter_map(|&operand| self.forms[operand].guard).collect();
            guards.dedup();
            guards.extend(facts.guess.into_iter().flat_map(|guess| self.tests(guess)));
            self.forms[to].guard = guards.into_iter().reduce(|a, b| self.clif.ins().band(a, b));
        }
    }

    /// The conditions under which a guess is right.
    fn tests(&mut self, Guess { subject, signed, may_wrap, claim }: Guess) -> Parts {
        let (least, most) = self.pattern(subject).expect("a guess is about a pattern").extremes();
        let (first, span) = (self.scalar(subject), most.abs_diff(least));
        let [lowest, highest] = [least, most].map(|step| self.clif.add_constant(first, step));
        let mut tests = Parts::new();
        if may_wrap {
            tests.push(self.clif.compare(Direction::Le, signed, lowest, highest));
        }
        tests.push(match claim {
            Claim::Nothing => return tests,
            Claim::AtMost(bound) => {
                let bound = self.scalar(bound);
                self.clif.compare(Direction::Le, signed, highest, bound)
            }
            Claim::AtLeast(bound) => {
                let bound = self.scalar(bound);
                self.clif.compare(Direction::Ge, signed, lowest, bound)
            }
            Claim::OneSide { bound, inclusive } => {
                let bound = self.scalar(bound);
                let last_below = self.clif.add_constant(bound, i64::from(inclusive) - 1);
                let distance = self.clif.ins().isub(last_below, lowest);
                self.clif.compare_with(Direction::Ge, false, distance, span)
            }
            Claim::OnePeriod(period) => {
                let phase = self.clif.remainder_by(lowest, period);
                self.clif.compare_with(Direction::Lt, false, phase, period - span)
            }
        });
        tests
    }

    fn scalar_expr(&mut self, ty: Ty, expr: Expr) -> Value {
        let args: Parts = expr.operands().into_iter().map(|operand| self.scalar(operand)).collect();
        let solo = self.mask.possible.solo().unwrap_or(0);
        match expr {
            Expr::Const(_) | Expr::Thread => unreachable!("the analysis knows every lane of {expr:?}"),
            Expr::Pair(..) => unreachable!("a CPU has no tensor cores"),
            Expr::Block => self.block,
            Expr::Unary(op, _) => self.clif.unary(op, args[0]),
            Expr::Binary(op, _, b) => self.clif.binary(op, ty, args[0], args[1], self.constant(b)),
            Expr::Compare(direction, ..) => self.clif.compare(direction, true, args[0], args[1]),
            Expr::CompareUnsigned(direction, ..) => self.clif.compare(direction, false, args[0], args[1]),
            Expr::Fma(..) => self.clif.ins().fma(args[0], args[1], args[2]),
            Expr::Select(..) => self.clif.choose(args[0], args[1], args[2]),
            Expr::Cast(cast, _) => self.clif.cast(cast, scalar_type(ty), args[0]),
            Expr::Get(var) => match (self.read(var), self.analysis.vars[var].pattern) {
                (scalar, Some(pattern)) => self.clif.add_constant(scalar[0], pattern.steps[solo].into()),
                (vectors, None) => {
                    let lane = self.clif.lane(&vectors, solo);
                    self.lane_to_scalar(ty, lane)
                }
            },
        }
    }

    fn vector_expr(&mut self, ty: Ty, expr: Expr) -> Parts {
        let operands = expr.operands();
        let [a, b, c] = array::from_fn(|i| operands.get(i).map(|&reg| self.vectors(reg)).unwrap_or_default());
        match expr {
            Expr::Const(_) | Expr::Thread | Expr::Block => unreachable!("{expr:?} has a certain pattern"),
            Expr::Unary(op, _) => a.iter().map(|&a| self.clif.unary(op, a)).collect(),
            Expr::Binary(op @ (Binary::Shl | Binary::UShr | Binary::SShr), _, count) => self.shift(op, ty, &a, count),
            Expr::Binary(op, _, right) => {
                let constant = self.constant(right);
                self.clif.zip(&a, &b, |clif, a, b| clif.binary(op, ty, a, b, constant))
            }
            Expr::Compare(direction, ..) | Expr::CompareUnsigned(direction, ..) => {
                let signed = matches!(expr, Expr::Compare(..));
                let mask = self.clif.zip(&a, &b, |clif, a, b| clif.compare(direction, signed, a, b));
                if mask.len() > self.width.part_count(Ty::Pred) { self.clif.narrow_mask(&mask) } else { mask }
            }
            Expr::Fma(..) => (0..a.len()).map(|part| self.clif.ins().fma(a[part], b[part], c[part])).collect(),
            Expr::Select(..) => self.clif.blend(&a, &b, &c),
            Expr::Cast(cast, from) => self.clif.cast_parts(cast, self.kernel.regs[from], ty, &a),
            Expr::Pair(..) => unreachable!("a CPU has no tensor cores"),
            Expr::Get(var) => self.read(var),
        }
    }

    fn shift(&mut self, op: Binary, ty: Ty, parts: &[Value], count: Reg) -> Parts {
        if self.clif.is_wide() && self.constant(count).is_none() {
            let counts = self.vectors(count);
            let counts = self.clif.cast_parts(Cast::Unsigned, Ty::I32, ty, &counts);
            return self.clif.zip(parts, &counts, |clif, part, counts| clif.binary(op, ty, part, counts, None));
        }
        if self.is_uniform(count) {
            let count = self.scalar(count);
            return parts.iter().map(|&part| self.clif.binary(op, ty, part, count, None)).collect();
        }
        let (counts, width) = (self.vectors(count), LANES / parts.len());
        let shift = |part| {
            self.clif.assemble(width, |clif, lane| {
                let [value, count] = [parts, &counts].map(|parts| clif.lane(parts, part * width + lane));
                clif.binary(op, ty, value, count, None)
            })
        };
        (0..parts.len()).map(shift).collect()
    }

    /// A variable's scalar if it has a pattern, and else its vectors.
    fn read(&mut self, var: Var) -> Parts {
        self.variables[var].iter().map(|&variable| self.clif.use_var(variable)).collect()
    }

    pub fn set(&mut self, var: Var, value: Reg) {
        let facts = self.analysis.vars[var];
        let mut values = if facts.pattern.is_some() { smallvec![self.scalar(value)] } else { self.vectors(value) };
        if self.mask.depth > facts.masks {
            let old = self.read(var);
            values = self.clif.blend(&self.mask.vectors, &values, &old);
        }
        for (&variable, value) in self.variables[var].iter().zip(values) {
            self.clif.def_var(variable, value);
        }
    }

    pub fn shuffle(&mut self, to: Reg, value: Reg, lane: Reg, width: usize) {
        if self.is_uniform(value) {
            let scalar = self.scalar(value);
            return self.define_scalar(to, scalar);
        }
        let (ty, is_broadcast) = (self.kernel.regs[to], self.is_uniform(to));
        let (parts, vector) = (self.vectors(value), self.width.vector_type(ty));
        let (lane_type, part_lanes) = (vector.lane_type(), vector.lane_count() as usize);

        if let Some(lanes) = self.analysis.lanes(lane) {
            let sources: [usize; LANES] = array::from_fn(|own| own / width * width + lanes[own] as usize % width);
            if is_broadcast {
                let scalar = self.lane(value, sources[0]);
                return self.define_scalar(to, scalar);
            }
            let vectors = self.clif.permute(&parts, sources);
            return self.define_vectors(to, vectors);
        }

        if parts.len() == 1 && !is_broadcast {
            let runs = self.clif.constant_parts(Ty::I32, array::from_fn(|own| (own / width * width) as u64));
            let lanes = self.vectors(lane);
            let sources = self.clif.ins().iadd(runs[0], lanes[0]);
            let permuted = self.clif.intrinsic(Intrinsic::Permute, vector, &[parts[0], sources]);
            return self.define_vectors(to, smallvec![permuted]);
        }

        self.stage(self.staged_values, &parts);
        let mut fetch = |own: usize| {
            let source = self.lane(lane, own);
            let source = self.clif.and_constant(source, width as u64 - 1);
            let source = self.clif.add_constant(source, (own / width * width) as i64);
            self.staged_lane(self.staged_values, lane_type, source)
        };
        if is_broadcast {
            let lane = fetch(0);
            let scalar = self.lane_to_scalar(ty, lane);
            return self.define_scalar(to, scalar);
        }
        let lanes: [Value; LANES] = array::from_fn(fetch);
        let vectors = lanes.chunks(part_lanes).map(|lanes| self.clif.assemble(part_lanes, |_, i| lanes[i])).collect();
        self.define_vectors(to, vectors);
    }
}
