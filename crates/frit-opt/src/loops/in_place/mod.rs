//! Makes an iteration cost what it touches of a large carry.
//!
//! A carry is updated in place only while each of its *versions* is done with before the next is made. It is copied, or
//! gone through whole, if the loop reads an old version late, chooses between two updates, or adds an update of zeros,
//! as gradients do. Such an iteration is rewritten by store-to-load forwarding. Each read takes its window from the carry
//! as it was at the start, with the earlier updates laid over that. The writes come last.
//!
//! [`versions`] finds the carries that this pays for, and [`window`] lays one window over another.
//!
//! To add an update of zeros also turns each -0 outside its window into +0. That is done lazily: the loop counts such
//! additions, and *stamps* what it writes with the count. An element with an older stamp gets its +0 when it is read.

mod broadcasts;
mod versions;
mod window;

use std::cell::RefCell;

use frit_ir::{Op, OpKind, Program, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Direction};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use self::versions::{Carry, Stamping, Step, Versions};
use self::window::{Update, Window, is_read};
use super::build_loop;
use crate::builder::Builder;
use crate::rewrite::{Rewriter, rewrite, simplify};
use crate::survey::{Survey, any_op};

pub(crate) fn update_in_place(program: Program) -> Program {
    if !any_op(&program.body, |op| op.kind == OpKind::While) {
        return program;
    }
    forward(broadcasts::sink(&program).as_ref().unwrap_or(&program)).unwrap_or(program)
}

fn forward(program: &Program) -> Option<Program> {
    let survey = Survey::of(program);
    let versions = Versions::of(&survey, &program.body);
    let forwarder = Forwarder { survey: &survey, versions: &versions, made: RefCell::default() };
    (!versions.loops.is_empty()).then(|| simplify(rewrite(program, &|rewriter, op| forwarder.op(rewriter, op))))
}

/// The new values that an old version is made with.
enum Made {
    Carry(Held),
    Update(Box<Update>),
    /// The test for each arm but the last.
    Choice(Values),
}

/// A carry, at the start of an iteration or after the loop.
#[derive(Clone, Copy)]
struct Held {
    array: Value,
    /// The stamps and the count. Each has the array's rank, and size 1 where it cannot vary.
    stamps: Option<[Value; 2]>,
}

impl Held {
    fn read(self, b: &mut Builder, window: &Window) -> Value {
        let stored = window.read(b, self.array);
        let Some(stamps) = self.stamps else { return stored };
        let [stamps, count] = stamps.map(|array| window.look_up(b, array));
        b.formula([stored, stamps, count], |[stored, stamps, count]| [stamps.eq(count).select(stored, stored + 0.0)])[0]
    }
}

struct Forwarder<'a> {
    survey: &'a Survey<'a>,
    versions: &'a Versions,
    made: RefCell<FxHashMap<Value, Made>>,
}

impl Forwarder<'_> {
    fn op(&self, rewriter: &mut Rewriter, op: &Op) -> Option<Values> {
        let id = op.id()?;
        if let Some(carries) = self.versions.loops.get(&id) {
            return Some(self.rebuild(rewriter, op, carries));
        }
        if self.versions.cases.contains(&id) {
            return Some(self.take_all_branches(rewriter, op));
        }
        if is_read(&op.kind) && self.versions.replaced.contains(&id) {
            let (operands, types) = (rewriter.values(&op.operands[1..]), self.survey.types);
            let b = &mut rewriter.b;
            let window = Window::new(b, op.kind.clone(), operands, &types[op.operands[0]].shape, &types[id].shape);
            return Some(smallvec![self.read(b, op.operands[0], &window)]);
        }
        let (made, ty) = (&self.made, &self.survey.types[id]);
        match self.versions.steps.get(&id)? {
            Step::Update(_) => {
                let operands = rewriter.values(&op.operands);
                let update = Update::new(&mut rewriter.b, op, &operands, &ty.shape);
                made.borrow_mut().insert(id, Made::Update(Box::new(update)));
            }
            Step::Choice { selector, .. } => {
                made.borrow_mut().insert(id, Made::Choice(smallvec![rewriter.value(*selector)]));
            }
            Step::Sum(..) => {}
        }
        // Nothing will use a version. If it were built, the builder could take it for one of the writes at the end.
        self.versions.replaced.contains(&id).then(|| smallvec![rewriter.b.splat(ty.clone(), 0)])
    }

    /// If-conversion.
    fn take_all_branches(&self, rewriter: &mut Rewriter, case: &Op) -> Values {
        let mut arms: Vec<Values> = case.regions.iter().map(|branch| rewriter.inline(branch, &[])).collect();
        let (index, last) = (rewriter.value(case.operands[0]), arms.pop().unwrap_or_default());
        let b = &mut rewriter.b;
        let tests: Values = (0..arms.len()).map(|k| b.formula([index], |[index]| [index.eq(k as i64)])[0]).collect();
        self.made.borrow_mut().extend(case.results.iter().map(|&result| (result, Made::Choice(tests.clone()))));
        let choose = |(lane, &last): (usize, &Value)| {
            tests.iter().zip(&arms).fold(last, |rest, (&test, arm)| {
                let test = b.broadcast(test, &[], &b.shape(rest));
                b.select(test, arm[lane], rest)
            })
        };
        last.iter().enumerate().map(choose).collect()
    }

    fn rebuild(&self, rewriter: &mut Rewriter, op: &Op, carries: &[Carry]) -> Values {
        let (mut initial, count) = (rewriter.values(&op.operands), op.operands.len());
        let is_short = self.survey.counter(op).is_some_and(|counter| i32::try_from(counter.iterations).is_ok());
        let dtype = if is_short { DType::I32 } else { DType::I64 };
        for Stamping { stamps, count } in carries.iter().filter_map(|carry| carry.stamping.as_ref()) {
            initial.extend([stamps, count].map(|shape| rewriter.b.splat(ArrayType::new(dtype, shape), 0)));
        }
        let held = |all: &[Value]| -> Vec<Held> {
            let mut pairs = all[count..].as_chunks().0.iter().copied();
            let hold = |carry: &Carry| Held {
                array: all[carry.position],
                stamps: carry.stamping.as_ref().and_then(|_| pairs.next()),
            };
            carries.iter().map(hold).collect()
        };
        let (condition, body) = (&op.regions[0], &op.regions[1]);
        let iteration = |rewriter: &mut Rewriter, params: &[Value]| {
            let starts = carries.iter().zip(held(params));
            let made = starts.clone().map(|(carry, held)| (body.params[carry.position], Made::Carry(held)));
            self.made.borrow_mut().extend(made);
            let mut next = rewriter.inline(body, &params[..count]);
            for (carry, held) in starts {
                let Held { array, stamps } = self.write(&mut rewriter.b, carry, body.results[carry.position], held);
                next[carry.position] = array;
                next.extend(stamps.into_iter().flatten());
            }
            next
        };
        let test = |rewriter: &mut Rewriter, params: &[Value]| rewriter.inline(condition, &params[..count])[0];
        let mut results = build_loop(rewriter, &initial, test, iteration);
        for (carry, held) in carries.iter().zip(held(&results)) {
            let shape = rewriter.b.shape(held.array);
            let whole = Window::corner(&mut rewriter.b, &shape, &shape);
            results[carry.position] = held.read(&mut rewriter.b, &whole);
        }
        results[..count].into()
    }

    /// Brings a carry up to the version `next`.
    fn write(&self, b: &mut Builder, carry: &Carry, next: Value, Held { mut array, stamps }: Held) -> Held {
        let made = self.made.borrow();
        let mut windows: Vec<&Window> = vec![];
        for version in &carry.updates {
            if let Made::Update(update) = &made[version]
                && !windows.contains(&&update.window)
            {
                windows.push(&update.window);
            }
        }
        let data: Values = windows.iter().map(|window| self.read(b, next, window)).collect();
        let stamps = stamps.map(|[stamps, count]| {
            let count = self.count_addition(b, next, count);
            let stamp = |stamps, window: &&Window| {
                let data = window.look_up(b, count);
                window.write(b, stamps, data)
            };
            [windows.iter().fold(stamps, stamp), count]
        });
        windows.iter().zip(data).for_each(|(window, data)| array = window.write(b, array, data));
        Held { array, stamps }
    }

    /// Counts on wherever a -0 outside all windows would become +0 in the version `next`.
    fn count_addition(&self, b: &mut Builder, next: Value, count: Value) -> Value {
        let ty = &self.survey.types[next];
        let corner = Window::corner(b, &ty.shape, &b.shape(count));
        let zero = b.splat(ArrayType::new(ty.dtype, &corner.shape), 0);
        let outside = Some(b.full_like(zero, -0.0));
        let after = Reader { forwarder: self, window: &corner, outside, known: FxHashMap::default() }.read(b, next);
        let is_added =
            b.elementwise(OpKind::Compare { direction: Direction::Eq, total: true }, &[after, zero], DType::Bool);
        let step = b.convert(is_added, b.dtype(count));
        b.binary(BinaryOp::Add, count, step)
    }

    fn read(&self, b: &mut Builder, version: Value, window: &Window) -> Value {
        Reader { forwarder: self, window, outside: None, known: FxHashMap::default() }.read(b, version)
    }
}

/// Builds one window of old versions.
struct Reader<'a> {
    forwarder: &'a Forwarder<'a>,
    window: &'a Window,
    /// If present, it stands for the carry's elements, and no update meets them.
    outside: Option<Value>,
    known: FxHashMap<Value, Value>,
}

impl Reader<'_> {
    fn read(&mut self, b: &mut Builder, version: Value) -> Value {
        if let Some(&known) = self.known.get(&version) {
            return known;
        }
        let (Forwarder { survey, versions, made }, window) = (self.forwarder, self.window);
        let value = match (versions.steps.get(&version), made.borrow().get(&version)) {
            (_, Some(Made::Carry(held))) => self.outside.unwrap_or_else(|| held.read(b, window)),
            (Some(&Step::Update(array)), Some(Made::Update(update))) => {
                let old = self.read(b, array);
                if self.outside.is_some() { old } else { update.lay_over(b, window, old) }
            }
            (Some(Step::Choice { arms, .. }), Some(Made::Choice(tests))) => {
                let last = self.read(b, arms[tests.len()]);
                tests.iter().zip(arms).fold(last, |rest, (&test, &arm)| {
                    let (test, arm) = (window.look_up(b, test), self.read(b, arm));
                    b.select(test, arm, rest)
                })
            }
            (Some(&Step::Sum(op, terms)), _) => {
                let [x, y] = terms.map(|term| self.read(b, term));
                b.binary(op, x, y)
            }
            _ => {
                let (dtype, bits) = survey.splat(version).expect("versions start from a carry or a splat");
                b.splat(ArrayType::new(dtype, &window.shape), bits)
            }
        };
        self.known.insert(version, value);
        value
    }
}
