//! Decides what the registers hold when a block starts. Nothing is emitted here: the edges make it so.

use std::cmp::Reverse;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Allocator;
use super::state::{Register, Registers, State};
use crate::avx::program::{Class, Virtual};

/// The registers that a loop which must spill keeps clear of parameters, for its first instructions.
const WORKING_REGISTERS: usize = 3;
/// How many times a loop is taken to go round, when the uses in it are weighed.
const ITERATIONS: u64 = 8;

impl Allocator<'_> {
    pub fn enter(&mut self) {
        let (blocks, number) = (&self.program.blocks, self.block);
        let block = &blocks[number];
        let Some(&likeliest) = block.predecessors.iter().max_by_key(|&&before| !blocks[before].is_cold) else {
            let arguments = block.params.iter().zip(Register::ARGUMENTS);
            return arguments.for_each(|(&param, register)| self.state.hold(register, param, false));
        };
        let before = self.exits[likeliest];
        self.state = before;
        for register in before.taken().filter(|&register| !self.lifetimes.enters(before.value(register), number)) {
            self.state.release(register);
        }
        let edge = blocks[likeliest].edges.iter().find(|edge| edge.to == number).expect("a predecessor has an edge");
        let mut passed: Vec<_> = block.params.iter().copied().zip(edge.args.iter().copied()).collect();
        passed.sort_by_cached_key(|&(param, _)| self.distance(param));

        match block.loop_end {
            Some(end) => self.enter_loop(number..end, &before, &passed),
            None => {
                passed.retain(|&(_, arg)| before.find(arg).is_some() || self.program.is_constant(arg));
                self.place_params(&before, &passed);
            }
        }
    }

    /// A loop's own values come first. The registers that they never need go to the invariants that it uses most, and
    /// then stay with values that only pass through.
    fn enter_loop(&mut self, blocks: Range<usize>, before: &State, passed: &[(Virtual, Virtual)]) {
        let invariants = self.invariants(blocks.clone());
        for class in Class::ALL.into_iter().filter(|&class| Registers::of(class, self.program.isa).next().is_some()) {
            let (program, capacity) = (self.program, Registers::of(class, self.program.isa).count());
            let own = self.lifetimes.own_pressure(program, blocks.clone(), class);
            let mut kept: Vec<_> = invariants.iter().copied().filter(|&value| program.class(value) == class).collect();
            let fits = own + kept.len() <= capacity;

            let held = Registers::of(class, self.program.isa).without(self.state.free(class));
            let mut idle: Vec<_> = held.map(|held| self.state.value(held)).filter(|v| !kept.contains(v)).collect();
            idle.sort_by_cached_key(|&value| self.distance(value));
            kept.extend(idle);
            // An invariant that is left out needs a register to pass through.
            kept.truncate(capacity.saturating_sub(own + usize::from(!fits)));
            for register in held {
                let value = self.state.value(register);
                if !kept.contains(&value) {
                    self.state.release(register);
                } else if !fits {
                    // It may have to make room after all, and is then not stored on every iteration.
                    self.state.hold(register, value, true);
                }
            }

            let params = passed.iter().copied().filter(|&(param, _)| program.class(param) == class);
            let most = if own > capacity { capacity - WORKING_REGISTERS } else { capacity };
            self.place_params(before, &params.take(most).collect::<Vec<_>>());
            for value in kept {
                if let (None, Some(register)) = (self.state.find(value), self.free_register(value)) {
                    self.state.hold(register, value, true);
                }
            }
        }
    }

    /// The values from outside that a loop uses, the most used first.
    fn invariants(&self, blocks: Range<usize>) -> Vec<Virtual> {
        let (header, mut weights) = (blocks.start, FxHashMap::<Virtual, u64>::default());
        let is_cold = |block: usize| self.program.blocks[block].is_cold;
        for block in blocks.filter(|&block| is_cold(header) || !is_cold(block)) {
            let weight = ITERATIONS.saturating_pow(self.lifetimes.loops[block].len() as u32);
            self.program.blocks[block].each_use(|value| {
                if self.lifetimes.enters(value, header) {
                    let total = weights.entry(value).or_default();
                    *total = total.saturating_add(weight);
                }
            });
        }
        let mut values: Vec<Virtual> = weights.keys().copied().collect();
        values.sort_by_cached_key(|&value| (Reverse(weights[&value]), value));
        values
    }

    /// Each parameter takes over its argument's register if it can, and else another unless all are needed sooner.
    fn place_params(&mut self, before: &State, passed: &[(Virtual, Virtual)]) {
        let is_loop = self.program.blocks[self.block].loop_end.is_some();
        let mut rest = vec![];
        for &(param, arg) in passed {
            match before.find(arg).filter(|&register| !self.state.taken().contains(register)) {
                Some(register) => {
                    let is_saved = !is_loop && before.is_saved(register) && self.home(arg) == self.home(param);
                    self.seat(param, register, is_saved);
                }
                None => rest.push(param),
            }
        }
        for param in rest {
            let displace = || {
                let victim = self.victim(self.program.class(param));
                (self.dispensability(victim) > self.distance(param)).then_some(victim)
            };
            if let Some(register) = self.free_register(param).or_else(displace) {
                self.seat(param, register, false);
            }
        }
    }

    fn seat(&mut self, param: Virtual, register: Register, is_saved: bool) {
        self.state.hold(register, param, is_saved);
        self.hints[self.slots.families[param]] = Some(register);
    }
}
