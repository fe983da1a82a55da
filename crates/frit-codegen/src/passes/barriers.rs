//! Places barriers from what is read and written.
//!
//! Lowering marks the *boundaries* between stages, which all of a group's threads pass. Within the stretch from one
//! boundary to the next, threads do not depend on each other. A boundary becomes a barrier if the stretch after it
//! conflicts with what is *pending*: accessed since the last barrier on some path to it, a loop's back edge included.
//!
//! An *alternating* array has two halves, which the iterations of a loop take in turn. What one iteration left pending
//! there does not conflict with the next, which saves the barrier between reading a halo and writing its next version.

use frit_kernel::{Mem, Space, Stmt, Target, Team, walk};
use rustc_hash::FxHashMap;

use super::{Alternating, Draft};

/// A barrier of one thread does nothing.
pub const BOUNDARY: Stmt = Stmt::Barrier(Team::Lanes(1));

const READ: u8 = 1;
const WRITE: u8 = 2;
/// How far the two are shifted for the half of an alternating array that this iteration does not use.
const OTHER_HALF: u8 = 2;

type Accesses = FxHashMap<Mem, u8>;

/// Copies into pipelined tiles have their barriers already.
pub fn place_barriers(Draft { kernel, group, alternating, pipelined, .. }: &mut Draft, target: &Target) {
    // The teams that share an array in shared memory, and one in global memory.
    let near = if *group <= target.warp as usize { Team::Lanes(*group as u32) } else { Team::Block };
    let far = if *group > kernel.block_threads as usize { Team::Grid } else { near };
    let team = |space| match space {
        Space::Shared { .. } => Some(near),
        Space::Global { writable: true, .. } => Some(far),
        _ => None,
    };
    let teams = kernel
        .mems
        .iter()
        .filter(|(mem, _)| !pipelined.contains(mem))
        .filter_map(|(mem, memory)| Some((mem, team(memory.space)?)))
        .collect();
    Placer { teams, alternating, depth: 0, path: vec![], back_edges: FxHashMap::default() }
        .list(&mut kernel.body, &mut Accesses::default());
    remove_boundaries(&mut kernel.body);
}

fn remove_boundaries(stmts: &mut Vec<Stmt>) {
    stmts.retain(|stmt| *stmt != BOUNDARY);
    stmts.iter_mut().flat_map(Stmt::children_mut).for_each(remove_boundaries);
}

pub fn has_boundary(stmt: &Stmt) -> bool {
    matches!(stmt, Stmt::Barrier(_)) || stmt.children().flatten().any(has_boundary)
}

/// Returns whether `into` grew.
fn merge(into: &mut Accesses, from: &Accesses) -> bool {
    let mut grew = false;
    for (&mem, &kinds) in from {
        let old = into.entry(mem).or_default();
        grew |= *old | kinds != *old;
        *old |= kinds;
    }
    grew
}

struct Placer<'a> {
    alternating: &'a [Alternating],
    depth: usize,
    teams: FxHashMap<Mem, Team>,
    /// Names the present statement list: for each statement round it, its position and which of its lists this is in.
    path: Vec<usize>,
    /// What each loop has been seen to leave pending, so that an outer loop's second round costs only one more of it.
    back_edges: FxHashMap<Vec<usize>, Accesses>,
}

impl Placer<'_> {
    fn list(&mut self, stmts: &mut [Stmt], pending: &mut Accesses) {
        let mut at = 0;
        while at < stmts.len() {
            let end = (at + 1..stmts.len()).find(|&next| has_boundary(&stmts[next])).unwrap_or(stmts.len());
            let (first, stretch) = stmts[at..end].split_first_mut().expect("the range is not empty");
            let mut ahead = self.accesses(stretch);
            match first {
                Stmt::Barrier(team) => {
                    let conflicts = |(mem, kinds): (&Mem, &u8)| {
                        pending
                            .get(mem)
                            .filter(|&&earlier| earlier & (READ | WRITE) != 0 && (earlier | kinds) & WRITE != 0)
                            .map(|_| self.teams[mem])
                    };
                    *team = ahead.iter().filter_map(conflicts).fold(*team, Team::max);
                    pending.retain(|mem, _| self.teams[mem] > *team);
                }
                _ if has_boundary(first) => {
                    self.path.push(at);
                    self.nested(first, pending);
                    self.path.pop();
                }
                _ => drop(merge(&mut ahead, &self.accesses(std::slice::from_ref(first)))),
            }
            merge(pending, &ahead);
            at = end;
        }
    }

    fn child(&mut self, which: usize, stmts: &mut [Stmt], pending: &mut Accesses) {
        self.path.push(which);
        self.list(stmts, pending);
        self.path.pop();
    }

    fn nested(&mut self, stmt: &mut Stmt, pending: &mut Accesses) {
        let key = self.path.clone();
        match stmt {
            Stmt::If { then, otherwise, .. } => {
                let mut other = pending.clone();
                self.child(0, then, pending);
                self.child(1, otherwise, &mut other);
                merge(pending, &other);
            }
            Stmt::Loop { head, body, .. } => {
                let mut entry = self.back_edges.remove(&key).unwrap_or_default();
                merge(&mut entry, pending);
                self.depth += 1;
                loop {
                    *pending = entry.clone();
                    self.child(0, head, pending);
                    let mut around = pending.clone();
                    self.child(1, body, &mut around);
                    let around = self.next_iteration(around);
                    if !merge(&mut entry, &around) {
                        break;
                    }
                }
                // The loop may have left after any number of iterations.
                let later = self.next_iteration(pending.clone());
                merge(pending, &later);
                self.depth -= 1;
                self.back_edges.insert(key, entry);
            }
            _ => {}
        }
    }

    /// Exchanges the halves of the present loop's alternating arrays.
    fn next_iteration(&self, mut accesses: Accesses) -> Accesses {
        for Alternating { mem, .. } in self.alternating.iter().filter(|array| array.depth == self.depth) {
            accesses
                .entry(*mem)
                .and_modify(|kinds| *kinds = *kinds >> OTHER_HALF | (*kinds & (READ | WRITE)) << OTHER_HALF);
        }
        accesses
    }

    fn accesses(&self, stmts: &[Stmt]) -> Accesses {
        let mut found = Accesses::default();
        walk(stmts, &mut |stmt| {
            let reads = stmt.reads().into_iter().map(|mem| (mem, READ));
            for (mem, kind) in
                reads.chain(stmt.writes().map(|mem| (mem, WRITE))).filter(|(mem, _)| self.teams.contains_key(mem))
            {
                *found.entry(mem).or_default() |= kind;
            }
        });
        found
    }
}
