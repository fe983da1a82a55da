//! Lets a loop's independent divisions overlap.
//!
//! The assembler expands a division of `F32` to a few multiplications and a branch for extreme operands, and moves
//! nothing over that branch. A kernel with few threads then waits for each division in turn. So this writes the same
//! multiplications for several divisions at once, with one branch for all of them. The quotients keep their bits.

use cranelift_entity::SecondaryMap;
use frit_kernel::{Binary, Builder, Expr, Reg, Stmt, Target, Ty, Unary, walk};
use frit_types::Direction;

use super::Draft;

/// With more warps on a processor, the others run while one waits.
const MAX_WARPS: u64 = 8;
/// With one division in more statements than this, the gain is not worth the code.
const RARE: usize = 100;
/// More divisions than this would hold too many registers.
const MAX_DIVISIONS: usize = 16;
/// If operands lie between this and its inverse, no step overflows or leaves the normal numbers.
const EXTREME: f32 = (1u64 << 61) as f32;

pub fn overlap_divisions(Draft { kernel, has_loop, .. }: &mut Draft, target: &Target) {
    if !*has_loop {
        return;
    }
    let warps = u64::from(kernel.blocks) * u64::from(kernel.block_threads / target.warp);
    let (mut statements, mut divisions) = (0, 0);
    walk(&kernel.body, &mut |stmt| {
        statements += 1;
        divisions += usize::from(matches!(stmt, Stmt::Let(_, Expr::Binary(Binary::Div, ..))));
    });
    if divisions * RARE < statements || !target.special_functions || warps > MAX_WARPS * u64::from(target.processors) {
        return;
    }
    let mut body = std::mem::take(&mut kernel.body);
    let mut b = Builder::resume(target, std::mem::take(kernel));
    list(&mut b, &mut body, false);
    *kernel = b.finish();
    kernel.body.extend(body);
}

fn list(b: &mut Builder, stmts: &mut Vec<Stmt>, is_repeated: bool) {
    for stmt in stmts.iter_mut() {
        let repeats = is_repeated || matches!(stmt, Stmt::Loop { .. });
        stmt.children_mut().for_each(|inner| list(b, inner, repeats));
    }
    if is_repeated {
        let is_pure = |stmt: &Stmt| matches!(stmt, Stmt::Let(..) | Stmt::Shuffle { .. });
        b.open_branch();
        stmts.chunk_by(|a, b| is_pure(a) && is_pure(b)).for_each(|run| straight(b, run));
        *stmts = b.close();
    }
}

/// The result, dividend and divisor.
fn division(b: &Builder, stmt: &Stmt) -> Option<[Reg; 3]> {
    match *stmt {
        Stmt::Let(to, Expr::Binary(Binary::Div, x, y)) if b.ty(to) == Ty::F32 => Some([to, x, y]),
        _ => None,
    }
}

/// Puts statements in the order of how many divisions, one after another, they wait for.
fn straight(b: &mut Builder, run: &[Stmt]) {
    let mut ranked: Vec<(usize, &Stmt)> = run.iter().map(|stmt| (0, stmt)).collect();
    if (2..=MAX_DIVISIONS).contains(&run.iter().filter_map(|stmt| division(b, stmt)).count()) {
        // Divisions have the odd ranks.
        let mut ready = SecondaryMap::<Reg, usize>::new();
        for (rank, stmt) in &mut ranked {
            *rank = stmt.uses().iter().map(|&reg| ready[reg]).max().unwrap_or(0) + division(b, stmt).iter().len();
            stmt.defines().iter().for_each(|&reg| ready[reg] = rank.next_multiple_of(2));
        }
        ranked.sort_by_key(|(rank, _)| *rank);
    }
    for equal in ranked.chunk_by(|a, b| a.0 == b.0) {
        if equal.len() > 1 && equal[0].0 % 2 == 1 {
            let divisions: Vec<_> = equal.iter().filter_map(|(_, stmt)| division(b, stmt)).collect();
            together(b, &divisions);
        } else {
            equal.iter().for_each(|&(_, stmt)| b.push(stmt.clone()));
        }
    }
}

fn together(b: &mut Builder, divisions: &[[Reg; 3]]) {
    let (mut is_ordinary, mut vars) = (b.pred(true), vec![]);
    for &[to, x, y] in divisions {
        b.follow_origin(to);
        let quotient = quotient(b, x, y);
        vars.push(b.var(quotient));
        let holds = [x, y].map(|operand| is_moderate(b, operand));
        is_ordinary = holds.into_iter().fold(is_ordinary, |all, holds| b.binary(Binary::And, all, holds));
    }
    let is_extreme = b.unary(Unary::Not, is_ordinary);
    b.when(is_extreme, |b| {
        for (&[_, x, y], &var) in divisions.iter().zip(&vars) {
            let quotient = b.binary(Binary::Div, x, y);
            b.set(var, quotient);
        }
    });
    divisions.iter().zip(vars).for_each(|(&[to, ..], var)| b.push(Stmt::Let(to, Expr::Get(var))));
}

fn is_moderate(b: &mut Builder, x: Reg) -> Reg {
    let size = b.unary(Unary::Abs, x);
    let [above, below] = [(Direction::Gt, EXTREME.recip()), (Direction::Lt, EXTREME)].map(|(direction, bound)| {
        let bound = b.float(Ty::F32, bound.into());
        b.compare(direction, size, bound)
    });
    b.binary(Binary::And, above, below)
}

/// One step of Newton's method for the inverse, and one for the quotient.
fn quotient(b: &mut Builder, x: Reg, y: Reg) -> Reg {
    let (one, negated, rough) = (b.float(Ty::F32, 1.0), b.unary(Unary::Neg, y), b.unary(Unary::RcpApprox, y));
    let error = b.fma(negated, rough, one);
    let inverse = b.fma(rough, error, rough);
    let first = b.binary(Binary::Mul, x, inverse);
    let remainder = b.fma(negated, first, x);
    b.fma(inverse, remainder, first)
}
