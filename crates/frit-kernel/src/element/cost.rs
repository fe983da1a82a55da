//! Roughly how many machine instructions an operation takes on its usual path.

use frit_types::{BinaryOp, DType, UnaryOp};

pub fn unary_cost(op: UnaryOp, dtype: DType) -> u32 {
    use UnaryOp::*;
    let costs = match op {
        Abs | Negate | Not | Popcount | CountLeadingZeros | IsFinite | Floor | Ceil | RoundEven => [1, 1],
        Sign | RoundAway => [4, 4],
        Rsqrt => [7, 15],
        Sqrt => [12, 20],
        Exp | Exp2 => [9, 25],
        FlushedExp2 => [2, 25],
        Tanh => [17, 46],
        Logistic => [19, 40],
        Expm1 | Sin | Cos => [22, 29],
        Erf => [23, 55],
        Log | Log2 | Log1p | Tan => [30, 41],
        Cbrt => [41, 48],
        Erfc => [42, 80],
        Lgamma | Digamma => [85, 120],
    };
    choose(dtype, costs)
}

pub fn binary_cost(op: BinaryOp, dtype: DType) -> u32 {
    use BinaryOp::*;
    let costs = match op {
        Add | Subtract | Multiply | Maximum | Minimum | And | Or | Xor => [1, 1],
        ShiftLeft | ShiftRightLogical | ShiftRightArithmetic => [2, 3],
        Divide | Remainder if !dtype.is_float() => [20, 60],
        Divide => [14, 22],
        NextAfter => [15, 15],
        Threefry => [76, 76],
        Remainder | Atan2 => [36, 56],
        Power if !dtype.is_float() => [30, 50],
        Power => [105, 122],
    };
    choose(dtype, costs)
}

/// Picks the cost for 32 or for 64 bits. A narrower result must also be wrapped or rounded.
fn choose(dtype: DType, [single, double]: [u32; 2]) -> u32 {
    match dtype.bits() {
        64 => double,
        8 | 16 => single + 2,
        _ => single,
    }
}
