//! The vector IR's text form, and the mistakes that its verifier finds.

use frit_kernel::{Binary, Cast, Cell, Ty};
use frit_types::Direction;
use smallvec::smallvec;

use crate::lanes::LaneSet;
use crate::machine::{Isa, Machine};
use crate::vector::{Access, Builder, Edge, Function, I32, I64, Location, MASK, Op, Type, Value, verify};

/// A function of a pointer and a number.
fn function(body: impl FnOnce(&mut Builder, Value, Value)) -> Function {
    let mut b = Builder::new("test", Machine { isa: Isa::Sse, lanes: 8 });
    let entry = b.block();
    b.enter(entry);
    let [pointer, number] = [I64, I32].map(|ty| b.param(ty));
    body(&mut b, pointer, number);
    b.finish()
}

fn assert_refused(complaint: &str, body: impl FnOnce(&mut Builder, Value, Value)) {
    let found = verify(&function(body)).unwrap_err();
    assert!(found.contains(complaint), "{found}");
}

fn run(pointer: Value) -> Access {
    let offsets = std::array::from_fn(|lane| 4 * lane as i64);
    Access { cell: Cell::F32, pointer, offsets, index: None, shift: 0, lanes: LaneSet::all(8), mask: None }
}

#[test]
fn a_loop_prints_without_its_dead_values() {
    let doubling = function(|b, pointer, number| {
        let (top, done, first) = (b.block(), b.block(), b.load_lanes(run(pointer)));
        let params = b.follow(top, &[first, number, pointer]);
        let doubled = b.binary_imm(Binary::Mul, params[0], 2f32.to_bits().into());
        let (left, _) = (b.binary_imm(Binary::Sub, params[1], 1), b.splat(number));
        let is_more = b.compare_imm(Direction::Gt, true, left, 0);
        b.branch(is_more, Edge { to: top, args: smallvec![doubled, left, pointer] }, done);
        b.enter(done);
        b.store_lanes(Access { lanes: LaneSet(0b101), ..run(pointer) }, doubled);
    });
    assert_eq!(verify(&doubling), Ok(()));
    let text = "function test for sse, 8 lanes
b0(v0: i64, v1: i32):
  v2: f32x8 = load f32 v0 + [0, 4, ..]
  jump b1(v2, v1)
b1(v3: f32x8, v4: i32):
  v7: f32x8 = mul v3, 2.0
  v9: i32 = sub v4, 1
  v12: pred = gt v9, 0
  branch v12, b1(v7, v9), b2
b2:
  store f32 v0 + [0, _, 8, _, _, _, _, _], v7
  return
";
    assert_eq!(doubling.to_string(), text);
}

#[test]
fn operands_must_have_the_right_types() {
    assert_refused("`v2: i64 = sub v0, v1` breaks", |b, pointer, number| _ = b.binary(Binary::Sub, pointer, number));
    assert_refused("rem v1, v1", |b, _, number| _ = b.binary(Binary::Rem, number, number));
    assert_refused("store f32", |b, pointer, number| b.store(Cell::F32, Location { pointer, offset: 0 }, number));
    assert_refused("extract v2, 8", |b, _, number| {
        let vector = b.splat(number);
        b.push(Op::Extract(vector, 8), I32);
    });
}

#[test]
fn the_machine_must_have_the_operation() {
    assert_refused("from_f16", |b, _, number| _ = b.cast(Cast::FromF16, Ty::F32, number));
    assert_refused("where v2", |b, pointer, number| {
        let mask = Some(b.push(Op::Mask(number), MASK));
        b.load_lanes(Access { mask, ..run(pointer) });
    });
}

#[test]
fn a_definition_must_dominate_its_uses() {
    assert_refused("not defined on every path", |b, _, number| {
        let (join, is_zero) = (b.block(), b.compare_imm(Direction::Eq, false, number, 0));
        b.require(is_zero, true, join);
        let vector = b.splat(number);
        b.follow(join, &[]);
        b.binary(Binary::Add, vector, vector);
    });
}

#[test]
fn edges_must_fit_their_blocks() {
    assert_refused("wrong arguments", |b, _, number| {
        let next = b.block();
        b.jump(Edge { to: next, args: smallvec![number] });
        b.enter(next);
        b.param(Type::vector(Ty::I32));
    });
    assert_refused("needs a predicate", |b, _, number| {
        let join = b.block();
        b.require(number, true, join);
        b.follow(join, &[]);
    });
}

#[test]
fn a_loop_has_one_entry() {
    assert_refused("enters a loop", |b, _, number| {
        let [top, middle, done] = [(); 3].map(|()| b.block());
        let is_zero = b.compare_imm(Direction::Eq, false, number, 0);
        b.branch(is_zero, top, middle);
        b.enter(top);
        b.follow(middle, &[]);
        b.branch(is_zero, top, done);
        b.enter(done);
    });
}
