//! Bounds on the elements of integer and boolean values.
//!
//! They start from constants, iotas and loop counters, and mostly serve to prove that an index is in bounds. The
//! builder replaces a value whose range holds one number by a constant, which is how comparisons fold.

use frit_ir::{Op, OpKind, Region, Value};
use frit_types::{BinaryOp, Class, DType, Direction};

use super::constants::SMALL;
use crate::builder::{Builder, Node};

/// Both ends are included. The range of a float says nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Range {
    pub low: i128,
    pub high: i128,
}

impl Range {
    /// The range between two numbers, in either order.
    pub fn between(a: i128, b: i128) -> Self {
        Self { low: a.min(b), high: a.max(b) }
    }

    pub fn of_type(dtype: DType) -> Self {
        let span = 1i128 << dtype.bits();
        match dtype.class() {
            Class::Signed => Self::between(-span / 2, span / 2 - 1),
            _ => Self::between(0, span - 1),
        }
    }

    pub fn only(self) -> Option<i128> {
        (self.low == self.high).then_some(self.low)
    }

    pub fn contains(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    /// Sums and products saturate, far beyond any type.
    pub fn plus(self, other: Self) -> Self {
        self.corners(other, i128::saturating_add)
    }

    pub fn times(self, other: Self) -> Self {
        self.corners(other, i128::saturating_mul)
    }

    /// The range of a function that is monotonic in each argument.
    fn corners(self, other: Self, f: fn(i128, i128) -> i128) -> Self {
        let along = |x: i128| Self::between(f(x, other.low), f(x, other.high));
        along(self.low).union(along(self.high))
    }

    pub fn union(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high) }
    }

    fn of_all(b: &Builder, values: &[Value]) -> Option<Self> {
        values.iter().map(|&value| b.range(value)).reduce(Self::union)
    }

    pub fn of_node(b: &Builder, node: &Node) -> Self {
        let whole = Self::of_type(node.ty.dtype);
        // Bounds that leave the type mean that the op may wrap around.
        let bounds = if node.ty.dtype.is_float() { None } else { unwrapped(b, node) };
        bounds.filter(|&bounds| whole.contains(bounds)).unwrap_or(whole)
    }

    /// The range of a result of a reduction or a scatter, if its combiner only chooses between its arguments.
    pub fn of_choice(b: &Builder, op: &Op, lane: usize) -> Option<Self> {
        let lanes = op.results.len();
        let other = match op.kind {
            OpKind::Reduce { .. } => lanes + lane,
            OpKind::Scatter { .. } => lanes + 1 + lane,
            _ => return None,
        };
        let Region { params, results, .. } = &op.regions[0];
        let is_argument = |value: &Value| [params[lane], params[lanes + lane]].contains(value);
        let selects = |node: &Node| node.kind == OpKind::Select && node.operands[1..].iter().all(is_argument);
        let chooses = is_argument(&results[lane]) || b.node(results[lane]).is_some_and(|node| selects(&node));
        chooses.then(|| b.range(op.operands[lane]).union(b.range(op.operands[other])))
    }
}

/// Bounds on the result that an op would have if integers were unlimited.
fn unwrapped(b: &Builder, node: &Node) -> Option<Range> {
    use OpKind::*;
    let operands = &node.operands[..];
    match &node.kind {
        Constant(literal) => {
            let count = Some(literal.bytes.len() / literal.dtype.bytes()).filter(|&count| count <= SMALL)?;
            let numbers = (0..count).map(|position| literal.dtype.integer(literal.bits(position)));
            numbers.map(|number| Range::between(number, number)).reduce(Range::union)
        }
        Iota { dim } => Some(Range::between(0, node.ty.shape[*dim] as i128 - 1)),
        _ if b.dtype(operands[0]).is_float() => None,
        Broadcast { .. } | Reshape | Transpose { .. } | Slice { .. } | Reverse { .. } | Windows(_) => {
            Some(b.range(operands[0]))
        }
        Convert | DynamicSlice | Gather(_) => Some(b.range(operands[0])),
        Pad { .. } | Concatenate { .. } => Range::of_all(b, operands),
        DynamicUpdateSlice => Range::of_all(b, &operands[..2]),
        Select => Range::of_all(b, &operands[1..]),
        // Even in an unsigned type, this shift fills with the top bit.
        Binary(BinaryOp::ShiftRightArithmetic) if b.range(operands[0]).high >> (node.ty.dtype.bits() - 1) != 0 => None,
        Binary(op) => binary(*op, b.range(operands[0]), b.range(operands[1])),
        Compare { direction, .. } => compare(*direction, b.range(operands[0]), b.range(operands[1])),
        _ => None,
    }
}

fn binary(op: BinaryOp, x: Range, y: Range) -> Option<Range> {
    use BinaryOp::*;
    let corners = |f| x.corners(y, f);
    Some(match op {
        Add => corners(i128::saturating_add),
        Subtract => corners(i128::saturating_sub),
        Multiply => corners(i128::saturating_mul),
        Maximum => corners(i128::max),
        Minimum => corners(i128::min),
        Divide if y.low > 0 => corners(i128::saturating_div),
        Remainder if y.low > 0 => Range::between(x.low.clamp(1 - y.high, 0), x.high.clamp(0, y.high - 1)),
        And => Range::between(0, [x, y].iter().filter(|range| range.low >= 0).map(|range| range.high).min()?),
        Or | Xor if x.low >= 0 && y.low >= 0 => {
            Range::between(0, (x.high.max(y.high) as u128 + 1).next_power_of_two() as i128 - 1)
        }
        ShiftRightLogical | ShiftRightArithmetic if x.low >= 0 && y.low >= 0 => corners(|x, y| x >> y.min(64)),
        _ => return None,
    })
}

fn compare(direction: Direction, x: Range, y: Range) -> Option<Range> {
    let signs = (x.low - y.high).signum()..=(x.high - y.low).signum();
    let outcomes = signs.map(|sign| i128::from(direction.holds(sign, 0)));
    outcomes.map(|outcome| Range::between(outcome, outcome)).reduce(Range::union)
}
