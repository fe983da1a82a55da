//! Lets shared arrays whose lifetimes do not meet be one array, where their size limits the occupancy.
//!
//! Lifetimes are counted in the *stretches* between [boundaries](super::barriers), so the barriers that are placed
//! afterwards keep one tenant of an array from the next.

use std::cmp::Reverse;
use std::ops::Range;

use frit_kernel::{Binary, Expr, Mem, Memory, Space, Stmt, Target, Ty, walk};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Draft;
use super::barriers::has_boundary;
use crate::edit::{define, redirect};
use crate::machine::occupancy;

pub fn reuse_shared(draft: &mut Draft, target: &Target) {
    let Draft { kernel, group, tiles, alternating, lasting, pipelined, .. } = draft;
    let shared = || kernel.mems.iter().filter(|(_, memory)| matches!(memory.space, Space::Shared { .. }));
    let bytes = shared().map(|(_, memory)| memory.bytes()).sum();
    let wanted = kernel.blocks.div_ceil(target.processors).min(target.processor_threads / kernel.block_threads);
    if *group == 1 || occupancy::blocks_by_shared(target, bytes) >= wanted as usize {
        return;
    }
    let mut lives = Lives::default();
    lives.list(&kernel.body);
    lives.excluded.extend(
        tiles.iter().chain(&*lasting).chain(&*pipelined).copied().chain(alternating.iter().map(|array| array.mem)),
    );
    let mut arrays: Vec<_> = shared().filter_map(|(mem, &memory)| Some((mem, memory, lives.of(mem)?))).collect();
    arrays.sort_by_key(|(_, memory, _)| Reverse(memory.bytes()));

    let (mut hosts, mut moves) = (Vec::<Host>::new(), vec![]);
    for (mem, memory, life) in arrays {
        let is_free = |taken: &Range<usize>| taken.end <= life.start || life.end <= taken.start;
        match hosts.iter_mut().find(|host| host.memory.cell == memory.cell && host.taken.iter().all(is_free)) {
            Some(host) => {
                host.taken.push(life);
                moves.push((mem, host.mem));
            }
            None => hosts.push(Host { mem, memory, taken: vec![life] }),
        }
    }
    move_in(draft, &moves);
}

/// An array, and the lifetimes of all that live in it.
struct Host {
    mem: Mem,
    memory: Memory,
    taken: Vec<Range<usize>>,
}

/// The groups of a block do not wait for each other, so each keeps to its own part of the larger array.
fn move_in(Draft { kernel, group, .. }: &mut Draft, moves: &[(Mem, Mem)]) {
    let groups = (kernel.block_threads as usize).div_ceil(*group);
    let (mut prologue, mut shifts, mut starts) = (vec![], FxHashMap::default(), FxHashMap::default());
    let mut number = None;
    for &(mem, host) in moves {
        let gap = (kernel.mems[host].cells - kernel.mems[mem].cells) / groups;
        if groups > 1 && gap > 0 {
            let mut int = |expr| define(kernel, Ty::I32, expr, &mut prologue);
            let number = *number.get_or_insert_with(|| {
                let operands = [Expr::Thread, Expr::Const(group.ilog2().into())].map(&mut int);
                int(Expr::Binary(Binary::UShr, operands[0], operands[1]))
            });
            let shift = shifts.entry(gap).or_insert_with(|| {
                let gap = int(Expr::Const(gap as u64));
                int(Expr::Binary(Binary::Mul, number, gap))
            });
            starts.insert(mem, *shift);
        }
        kernel.mems[mem] = Memory { space: Space::Local, cells: 0, ..kernel.mems[mem] };
    }
    let mut body = std::mem::take(&mut kernel.body);
    redirect(kernel, &mut body, &starts);
    rename(&mut body, &moves.iter().copied().collect());
    prologue.append(&mut body);
    kernel.body = prologue;
}

fn rename(stmts: &mut [Stmt], hosts: &FxHashMap<Mem, Mem>) {
    for stmt in stmts {
        stmt.children_mut().for_each(|inner| rename(inner, hosts));
        for address in stmt.addresses_mut() {
            address.mem = hosts.get(&address.mem).copied().unwrap_or(address.mem);
        }
    }
}

#[derive(Default)]
struct Lives {
    stretch: usize,
    /// From the first stretch that touches each array to the last.
    touched: FxHashMap<Mem, Range<usize>>,
    /// The stretches of each loop, inner ones first.
    loops: Vec<Range<usize>>,
    /// Among them are those that are written where no barrier could go first.
    excluded: FxHashSet<Mem>,
}

impl Lives {
    fn list(&mut self, stmts: &[Stmt]) {
        let mut follows_boundary = false;
        for stmt in stmts {
            if has_boundary(stmt) {
                self.stretch += 1;
                let start = self.stretch;
                stmt.children().for_each(|inner| self.list(inner));
                self.stretch += 1;
                self.loops.extend(matches!(stmt, Stmt::Loop { .. }).then_some(start..self.stretch));
                follows_boundary = matches!(stmt, Stmt::Barrier(_));
                continue;
            }
            walk(std::slice::from_ref(stmt), &mut |stmt| {
                self.excluded.extend(stmt.writes().filter(|_| !follows_boundary));
                for mem in stmt.memories() {
                    self.touched.entry(mem).or_insert(self.stretch..0).end = self.stretch + 1;
                }
            });
        }
    }

    /// What is touched both inside a loop and outside it lives through all its iterations.
    fn of(&self, mem: Mem) -> Option<Range<usize>> {
        let touched = self.touched.get(&mem).filter(|_| !self.excluded.contains(&mem))?;
        Some(self.loops.iter().fold(touched.clone(), |life, around| {
            let meets = around.start < touched.end && touched.start < around.end;
            let is_inside = around.start <= touched.start && touched.end <= around.end;
            if meets && !is_inside { life.start.min(around.start)..life.end.max(around.end) } else { life }
        }))
    }
}
