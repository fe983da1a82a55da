//! The counted loops that lowering writes.

use frit_kernel::{Expr, Stmt, Var};
use rustc_hash::FxHashMap;

/// For each variable that counts a loop's trips from zero: how many there are. The loops that the combining of stores
/// adds have estimates here, which only the placing of polls reads.
pub type Counters = FxHashMap<Var, usize>;

/// The counter and the trips of a counted loop, whose head starts by reading the counter.
pub fn counted(stmt: &Stmt, counters: &Counters) -> Option<(Var, usize)> {
    let Stmt::Loop { head, .. } = stmt else { return None };
    let Some(Stmt::Let(_, Expr::Get(counter))) = head.first() else { return None };
    Some((*counter, *counters.get(counter)?))
}
