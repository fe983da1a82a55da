//! Arithmetic notation for the builder, so that a numerical routine reads as its mathematics.
//!
//! A [`Val`] is a register together with the builder that it belongs to. Operators on it append to the kernel, and a
//! literal operand takes the type of the value beside it.

use std::cell::RefCell;
use std::{array, ops};

use frit_types::Direction;

use crate::{Binary, Builder, Cast, MmaType, Reg, Stmt, Ty, Unary};

/// Lends the builder for one step. Being a closure, it hides the builder's own lifetime.
type Lender<'s> = &'s dyn Fn(&mut dyn FnMut(&mut Builder));

#[derive(Clone, Copy)]
pub(crate) struct Val<'s> {
    lend: Lender<'s>,
    reg: Reg,
}

impl Builder<'_> {
    /// Builds `formula` of the registers `args`.
    pub(crate) fn formula<const N: usize>(&mut self, args: [Reg; N], formula: impl FnOnce([Val; N]) -> Val) -> Reg {
        let builder = RefCell::new(self);
        let lend = |step: &mut dyn FnMut(&mut Builder)| step(&mut builder.borrow_mut());
        formula(args.map(|reg| Val { lend: &lend, reg })).reg
    }
}

/// A value or a literal.
pub(crate) trait Operand: Copy {
    fn reg(self, b: &mut Builder, ty: Ty) -> Reg;
}

impl Operand for Val<'_> {
    fn reg(self, _: &mut Builder, _: Ty) -> Reg {
        self.reg
    }
}

impl Operand for f64 {
    fn reg(self, b: &mut Builder, ty: Ty) -> Reg {
        debug_assert!(ty.is_float());
        b.float(ty, self)
    }
}

impl Operand for i64 {
    fn reg(self, b: &mut Builder, ty: Ty) -> Reg {
        debug_assert!(!ty.is_float());
        b.int(ty, self)
    }
}

impl Val<'_> {
    fn with<R>(self, step: impl FnOnce(&mut Builder) -> R) -> R {
        let (mut step, mut result) = (Some(step), None);
        (self.lend)(&mut |b| result = step.take().map(|step| step(b)));
        result.expect("the lender runs the step")
    }

    fn build(self, step: impl FnOnce(&mut Builder) -> Reg) -> Self {
        Self { reg: self.with(step), ..self }
    }

    pub fn ty(self) -> Ty {
        self.with(|b| b.ty(self.reg))
    }

    pub fn as_constant(self) -> Option<u64> {
        self.with(|b| b.as_constant(self.reg))
    }

    /// The `F32` rounded to `bf16`, by a single instruction if the target has one. A NaN may lose its sign.
    pub fn quick_bf16(self) -> Option<Self> {
        let zero = self.like(0.0).reg;
        let bits = self.with(|b| b.target.tensor_cores.map(|_| b.pair(MmaType::BF16, zero, self.reg)))?;
        Some(Self { reg: bits, ..self })
    }

    pub fn has_special_functions(self) -> bool {
        self.with(|b| b.target.special_functions)
    }

    /// `other` as a value of this one's type.
    pub fn like(self, other: impl Operand) -> Self {
        self.build(|b| other.reg(b, b.ty(self.reg)))
    }

    pub fn literal(self, ty: Ty, value: impl Operand) -> Self {
        self.build(|b| value.reg(b, ty))
    }

    pub fn unary(self, op: Unary) -> Self {
        self.build(|b| b.unary(op, self.reg))
    }

    pub fn binary(self, op: Binary, other: impl Operand) -> Self {
        let is_shift = matches!(op, Binary::Shl | Binary::UShr | Binary::SShr);
        let other = if is_shift { self.literal(Ty::I32, other) } else { self.like(other) };
        self.build(|b| b.binary(op, self.reg, other.reg))
    }

    pub fn fma(self, factor: impl Operand, addend: impl Operand) -> Self {
        let (factor, addend) = (self.like(factor), self.like(addend));
        self.build(|b| b.fma(self.reg, factor.reg, addend.reg))
    }

    pub fn compare(self, direction: Direction, other: impl Operand) -> Self {
        let other = self.like(other);
        self.build(|b| b.compare(direction, self.reg, other.reg))
    }

    pub fn compare_unsigned(self, direction: Direction, other: impl Operand) -> Self {
        let other = self.like(other);
        self.build(|b| b.compare_unsigned(direction, self.reg, other.reg))
    }

    pub fn cast(self, cast: Cast, to: Ty) -> Self {
        self.build(|b| b.cast(cast, to, self.reg))
    }

    /// Converts, taking integers as signed.
    pub fn to(self, ty: Ty) -> Self {
        self.cast(Cast::Signed, ty)
    }

    pub fn select(self, then: Self, otherwise: impl Operand) -> Self {
        let otherwise = then.like(otherwise);
        self.build(|b| b.select(self.reg, then.reg, otherwise.reg))
    }

    /// This value, or `exception` where `condition` holds.
    pub fn unless(self, condition: Self, exception: impl Operand) -> Self {
        condition.select(self.like(exception), self)
    }

    /// The bits of a float.
    pub fn bits(self) -> Self {
        self.cast(Cast::Bits, if self.ty() == Ty::F32 { Ty::I32 } else { Ty::I64 })
    }

    /// The float with these bits.
    pub fn float(self) -> Self {
        self.cast(Cast::Bits, if self.ty() == Ty::I32 { Ty::F32 } else { Ty::F64 })
    }

    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    /// This float, negated where `sign` has its sign bit set.
    pub fn times_sign(self, sign: Self) -> Self {
        (self.bits() ^ (sign.bits() & self.like(-0.0).bits())).float()
    }

    /// Runs `exception` under a branch, and gives its values in place of `usual` where this condition holds.
    pub fn rarely<const N: usize>(self, usual: [Self; N], exception: impl FnOnce() -> [Self; N]) -> [Self; N] {
        if let Some(bits) = self.as_constant() {
            return if bits == 0 { usual } else { exception() };
        }
        let vars = self.with(|b| usual.map(|value| b.var(value.reg)));
        self.with(|b| b.open_branch());
        let values = exception();
        self.with(|b| {
            vars.iter().zip(values).for_each(|(&var, value)| b.set(var, value.reg));
            let then = b.close();
            b.push(Stmt::If { condition: self.reg, then, otherwise: vec![] });
        });
        vars.map(|var| self.build(|b| b.get(var)))
    }

    /// Applies `step` to the state for as long as `more` holds of it.
    pub fn iterate<const N: usize>(
        state: [Self; N],
        more: impl FnOnce([Self; N]) -> Self,
        step: impl FnOnce([Self; N]) -> [Self; N],
    ) -> [Self; N] {
        let any = state[0];
        let vars = any.with(|b| state.map(|value| b.var(value.reg)));
        let present = || vars.map(|var| any.build(|b| b.get(var)));
        any.with(|b| b.open_loop());
        let state = present();
        let condition = more(state).reg;
        any.with(|b| b.open_loop());
        let next = step(state);
        any.with(|b| {
            vars.iter().zip(next).for_each(|(&var, value)| b.set(var, value.reg));
            let (body, head) = (b.close(), b.close());
            b.push(Stmt::Loop { head, condition, body, counter: None });
        });
        present()
    }

    /// Builds a pure function of `args` that has branches or loops. Like a single expression, it is shared with an
    /// earlier use of `name` on the same registers, and leaves the loops in which its arguments do not change.
    pub fn routine<const N: usize>(name: &'static str, args: &[Self], body: impl FnOnce() -> [Self; N]) -> [Self; N] {
        let (any, key) = (args[0], (name, args.iter().map(|arg| arg.reg).collect()));
        let known = any.with(|b| b.routines.get(&key).filter(|regs| regs.iter().all(|&r| b.is_visible(r))).cloned());
        if let Some(regs) = known {
            return array::from_fn(|i| Self { reg: regs[i], ..any });
        }
        let loops = any.with(|b| b.frames.split_off(b.earliest(&key.1) + 1));
        let results = body();
        any.with(|b| {
            b.frames.extend(loops);
            b.routines.insert(key, results.iter().map(|result| result.reg).collect());
        });
        results
    }
}

macro_rules! comparisons {
    ($($method:ident $direction:ident),*) => {
        impl Val<'_> {$(
            pub fn $method(self, other: impl Operand) -> Self {
                self.compare(Direction::$direction, other)
            }
        )*}
    };
}
comparisons!(eq Eq, ne Ne, lt Lt, gt Gt, ge Ge);

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<T: Operand> ops::$name<T> for Val<'_> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other)
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr UShr);

impl ops::Neg for Val<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl ops::Not for Val<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}
