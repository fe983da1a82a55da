//! The moves that turn the state at the end of one block into that at the start of the next.

use rustc_hash::FxHashMap;

use super::state::Registers;
use super::{Allocator, Residence, Step};
use crate::avx::program::{Address, Class, Edge, Operand};

#[derive(Clone, Copy)]
struct Move {
    to: Residence,
    from: Residence,
}

impl Move {
    fn needs_register(&self) -> bool {
        !matches!(self.to, Operand::Register(_)) && !matches!(self.from, Operand::Register(_))
    }
}

impl Allocator<'_> {
    pub fn reconcile(&self, from: usize, edge: &Edge) -> Vec<Step> {
        let (exit, entry) = (&self.exits[from], &self.entries[edge.to]);
        let passed = self.program.blocks[edge.to].params.iter().copied().zip(edge.args.iter().copied());
        // A value that is at home on both sides needs nothing. Nor does one that stays in its register, as most do.
        let staying = exit.agrees_with(entry);
        let arriving = entry.taken().without(staying).map(|register| entry.value(register));
        let leaving = exit
            .taken()
            .without(staying)
            .map(|register| exit.value(register))
            .filter(|&value| entry.find(value).is_none());
        let through = arriving.chain(leaving).filter(|&value| self.lifetimes.enters(value, edge.to));

        let mut moves = Class::ALL.map(|_| vec![]);
        for (new, old) in passed.chain(through.map(|value| (value, value))) {
            let (moves, from) = (&mut moves[self.program.class(new) as usize], self.place(exit, old));
            moves.extend(entry.find(new).map(Operand::Register).filter(|&to| to != from).map(|to| Move { to, from }));
            if entry.is_home(new) && !(exit.is_home(old) && self.home(old) == self.home(new)) {
                moves.push(Move { to: self.home(new), from });
            }
        }

        let mut steps = vec![];
        let [for_cycles, for_borrowing] = self.slots.spares.map(|offset| Operand::Memory(Address::stack(offset)));
        for (class, moves) in Class::ALL.into_iter().zip(moves).filter(|(_, moves)| !moves.is_empty()) {
            let is_read = |register| moves.iter().any(|one| one.from == Operand::Register(register));
            let mut unused = entry.free(class).filter(|&register| !is_read(register)).map(Operand::Register);
            let carrier = moves.iter().any(Move::needs_register).then(|| unused.next()).flatten();
            let temporary = unused.next().unwrap_or(for_cycles);

            let step = |to, from| Step::Move { class, to, from };
            for one in sequence(moves, temporary) {
                match (one.needs_register(), carrier) {
                    (false, _) => steps.push(step(one.to, one.from)),
                    (true, Some(carrier)) => steps.extend([step(carrier, one.from), step(one.to, carrier)]),
                    (true, None) => {
                        let borrowed = Operand::Register(
                            Registers::of(class, self.program.isa).next().expect("a class has registers"),
                        );
                        let restore = step(borrowed, for_borrowing);
                        if steps.pop_if(|last| *last == restore).is_none() {
                            steps.push(step(for_borrowing, borrowed));
                        }
                        steps.extend([step(borrowed, one.from), step(one.to, borrowed), restore]);
                    }
                }
            }
        }
        steps
    }
}

/// Orders moves that are meant to happen at once, each to a place of its own. Cycles go through `temporary`.
fn sequence(mut moves: Vec<Move>, temporary: Residence) -> Vec<Move> {
    moves.sort_by_key(Move::needs_register);
    let mut readers = FxHashMap::<Residence, usize>::default();
    moves.iter().for_each(|one| *readers.entry(one.from).or_default() += 1);
    let (mut ordered, blocked): (Vec<Move>, Vec<Move>) = moves.iter().partition(|one| !readers.contains_key(&one.to));
    let mut waiting: FxHashMap<Residence, Residence> = blocked.iter().map(|one| (one.to, one.from)).collect();

    // A move is ready once the last reader of its destination has been.
    let mut next = 0;
    while let Some(&Move { from: read, .. }) = ordered.get(next) {
        let count = readers.entry(read).and_modify(|count| *count -= 1).or_default();
        if *count == 0 {
            ordered.extend(waiting.remove(&read).map(|from| Move { to: read, from }));
        }
        next += 1;
    }
    for Move { to: first, .. } in blocked {
        if waiting.contains_key(&first) {
            ordered.push(Move { to: temporary, from: first });
        }
        let mut to = first;
        while let Some(from) = waiting.remove(&to) {
            ordered.push(Move { to, from: if from == first { temporary } else { from } });
            to = from;
        }
    }
    ordered
}
