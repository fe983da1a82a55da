//! Operations on single elements. They mean what StableHLO says; the notes settle what it leaves open.

use serde::{Deserialize, Serialize};

crate::named_enum! {
    /// The result has the operand's type, except that `IsFinite` gives a boolean, and `Abs` is never complex.
    pub enum UnaryOp {
        Abs = "abs", Negate = "negate", Sign = "sign", Not = "not", Popcount = "popcount",
        CountLeadingZeros = "count_leading_zeros", IsFinite = "is_finite",
        Floor = "floor", Ceil = "ceil", RoundEven = "round_even", RoundAway = "round_away",
        Sqrt = "sqrt", Rsqrt = "rsqrt", Cbrt = "cbrt",
        Exp = "exp", Exp2 = "exp2",
        /// `Exp2` whose subnormal results may be zero, which is quicker.
        FlushedExp2 = "flushed_exp2", Expm1 = "expm1", Log = "log", Log2 = "log2", Log1p = "log1p",
        Sin = "sin", Cos = "cos", Tan = "tan", Tanh = "tanh", Erf = "erf", Erfc = "erfc", Logistic = "logistic",
        /// The logarithm of the gamma function's absolute value.
        Lgamma = "lgamma",
        /// The derivative of `Lgamma`. It is `-1 / x` at a zero, and NaN at the other poles.
        Digamma = "digamma",
    }
}

crate::named_enum! {
    /// Both operands and the result have one type. Integers wrap around.
    pub enum BinaryOp {
        /// On booleans, "or".
        Add = "add",
        Subtract = "subtract",
        /// On booleans, "and".
        Multiply = "multiply",
        /// An integer divided by zero has all bits set; the least integer divided by -1 is itself.
        Divide = "divide",
        /// Has the dividend's sign. An integer's remainder by zero is that integer.
        Remainder = "remainder",
        /// NaN if either operand is, and +0 is greater than -0.
        Maximum = "maximum",
        Minimum = "minimum",
        /// An integer to a negative power is 0, unless it is 1 or -1.
        Power = "power",
        Atan2 = "atan2",
        /// The neighbour of the first operand in the direction of the second.
        NextAfter = "next_after",
        And = "and", Or = "or", Xor = "xor",
        /// The count is unsigned. Shifts by the width or more move every bit out.
        ShiftLeft = "shift_left",
        ShiftRightLogical = "shift_right_logical",
        ShiftRightArithmetic = "shift_right_arithmetic",
        /// The Threefry-2x32 cipher of 20 rounds, on `u64`: from a key and a counter. Each holds two words, the first
        /// in its high half.
        Threefry = "threefry",
    }
}

crate::named_enum! {
    /// A comparison. With a NaN operand only `Ne` holds.
    #[derive(Serialize, Deserialize)]
    pub enum Direction { Eq = "eq", Ne = "ne", Lt = "lt", Le = "le", Gt = "gt", Ge = "ge" }
}

impl Direction {
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Eq => a == b,
            Self::Ne => a != b,
            Self::Lt => a < b,
            Self::Le => a <= b,
            Self::Gt => a > b,
            Self::Ge => a >= b,
        }
    }

    /// The same comparison with its operands exchanged.
    pub fn swapped(self) -> Self {
        match self {
            Self::Eq | Self::Ne => self,
            Self::Lt => Self::Gt,
            Self::Le => Self::Ge,
            Self::Gt => Self::Lt,
            Self::Ge => Self::Le,
        }
    }
}

impl BinaryOp {
    pub fn is_commutative(self) -> bool {
        use BinaryOp::*;
        matches!(self, Add | Multiply | Maximum | Minimum | And | Or | Xor)
    }
}
