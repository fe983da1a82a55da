//! Lets a loop fill a scan output in the form in which it is wanted, so that it is not held twice.
//!
//! `vmap` of `scan` stacks the steps first, and then transposes the instances to the front. An unrolled `scan` reshapes
//! its scan output and appends the last steps, and the parts of complex numbers are interleaved. Such a *move* on the
//! way to a region's result is done to each iteration's window instead, one move in each round. Other ops look through
//! moves anyway.
//!
//! A transposed scan output is *crosswise*: a layer is a short run in each of many rows. An instance that has a row to
//! itself writes it well enough. Where the rows are coupled, [`super::batch`] goes on to write a chunk of iterations at
//! a time.

use std::cell::RefCell;

use frit_ir::{Op, OpKind, Program, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::axes::follow;
use super::build_loop;
use super::steps::Counted;
use crate::builder::Builder;
use crate::rewrite::{Rewriter, rewrite};
use crate::survey::{Survey, Types};

const MAX_ROUNDS: usize = 12;

pub(crate) fn lay_out_scan_outputs(mut program: Program) -> Program {
    for _ in 0..MAX_ROUNDS {
        let survey = Survey::of(&program);
        let ((moves, late), filled) = (find_moves(&survey, &program), RefCell::new(FxHashMap::default()));
        if moves.is_empty() && late.is_empty() {
            break;
        }
        program = rewrite(&program, &|rewriter, op| {
            if let Some(it) = op.results.first().and_then(|result| late.get(result)) {
                return Some(smallvec![it.build(rewriter, op)]);
            }
            let own: Vec<&Move> = moves.iter().filter(|it| it.scan_outputs[0].maker.id() == op.id()).collect();
            if own.is_empty() {
                let it = moves.iter().find(|it| it.op.id() == op.id())?;
                return Some(smallvec![it.finish(rewriter, *filled.borrow().get(&op.results[0])?)]);
            }
            let mut results = with_moves(rewriter, op, &own);
            for (it, array) in own.iter().zip(results.drain(op.results.len()..).collect::<Values>()) {
                it.undo(&mut rewriter.b, survey.types, array, &mut results);
                filled.borrow_mut().insert(it.op.results[0], array);
            }
            Some(results)
        });
    }
    program
}

/// A result of a loop that writes all of it, along `dim`, and reads none.
struct ScanOutput<'p> {
    value: Value,
    maker: &'p Op,
    carry: usize,
    update: &'p Op,
    dim: usize,
}

impl<'p> ScanOutput<'p> {
    fn of(survey: &'p Survey<'p>, value: Value) -> Option<Self> {
        let counted = Counted::of(survey, survey.definition(value)?)?;
        let carry = counted.op.results.iter().position(|&result| result == value)?;
        let (update, dim, written) = counted.written(carry)?;
        (written.len() == survey.types[value].shape[dim]).then_some(Self {
            value,
            maker: counted.op,
            carry,
            update,
            dim,
        })
    }

    fn start(&self) -> Value {
        self.update.operands[2 + self.dim]
    }
}

enum How {
    /// With the op's permutation.
    Transpose(Dims),
    /// Each layer becomes this many.
    Reshape(usize),
    /// The scan outputs are joined along this other dimension.
    Zip(usize),
    /// The scan output is this one of the pieces that are joined along its own dimension, and starts at this layer.
    Extend(usize, usize),
}

struct Move<'p> {
    op: &'p Op,
    scan_outputs: Vec<ScanOutput<'p>>,
    how: How,
    /// The dimension of the result along which the iterations go.
    dim: usize,
}

/// The moves whose operands are scan outputs, no two of which share one. Also, by their results, those that come too
/// late.
fn find_moves<'p>(survey: &'p Survey<'p>, program: &'p Program) -> (Vec<Move<'p>>, FxHashMap<Value, Late<'p>>) {
    // With each value, whether it is copied on its way to a result. A reshape alone copies nothing.
    let mut open: Vec<(Value, bool)> = program.body.results.iter().map(|&value| (value, false)).collect();
    program
        .body
        .walk(&mut |op| open.extend(op.regions.iter().flat_map(|region| &region.results).map(|&it| (it, false))));
    let (mut seen, mut moves, mut late) = (FxHashSet::default(), vec![], FxHashMap::default());
    while let Some((value, is_copied)) = open.pop() {
        let Some(op) = survey.definition(value).filter(|_| seen.insert((value, is_copied))) else { continue };
        let is_copied = match op.kind {
            OpKind::Transpose { .. } | OpKind::Concatenate { .. } => true,
            OpKind::Reshape | OpKind::Broadcast { .. } => is_copied,
            _ => continue,
        };
        if let Some(it) = Late::of(survey, op).filter(|_| is_copied) {
            late.insert(value, it);
            continue;
        }
        open.extend(op.operands.iter().map(|&operand| (operand, is_copied)));
        moves.extend(Move::of(survey, op).filter(|_| is_copied));
    }
    moves.retain(|it| it.scan_outputs.iter().all(|scan_output| seen.insert((scan_output.value, false))));
    (moves, late)
}

/// A move whose operands are scan outputs joined to other pieces. It must be done to the pieces, before they are
/// joined.
struct Late<'p> {
    joins: Vec<&'p Op>,
    /// The pieces' lengths, along this dimension of the move's result.
    lengths: Dims,
    dim: usize,
}

impl<'p> Late<'p> {
    fn of(survey: &'p Survey<'p>, op: &'p Op) -> Option<Self> {
        let shape = |value: Value| &survey.types[value].shape;
        let join = |&value: &Value| {
            let join = survey.definition(value).filter(|_| survey.uses[value] == 1)?;
            let OpKind::Concatenate { dim } = join.kind else { return None };
            let lengths: Dims = join.operands.iter().map(|&piece| shape(piece)[dim]).collect();
            join.operands
                .iter()
                .any(|&piece| holds_scan_output(survey, piece, dim, MAX_ROUNDS))
                .then_some((join, (dim, lengths)))
        };
        let (joins, mut cuts): (Vec<_>, Vec<_>) = op.operands.iter().map(join).collect::<Option<_>>()?;
        cuts.dedup();
        let [(own, lengths)] = <[_; 1]>::try_from(cuts).ok()?;
        let dim = (0..shape(op.results[0]).len()).find(|&dim| follow(survey.types, op, 0, dim) == Some(own))?;
        Some(Self { joins, lengths, dim })
    }

    fn build(&self, rewriter: &mut Rewriter, op: &Op) -> Value {
        let mut ty = rewriter.types(&op.results).remove(0);
        let piece = |(k, &length): (usize, &usize)| {
            let operands: Values = self.joins.iter().map(|join| rewriter.value(join.operands[k])).collect();
            ty.shape[self.dim] = length;
            rewriter.b.op(op.kind.clone(), &operands, ty.clone())
        };
        let pieces: Values = self.lengths.iter().enumerate().map(piece).collect();
        rewriter.b.concatenate(&pieces, self.dim)
    }
}

/// Whether a value is a scan output under at most `moves` moves, with its iterations along `dim`.
fn holds_scan_output(survey: &Survey, value: Value, dim: usize, moves: usize) -> bool {
    let Some(op) = survey.definition(value).filter(|_| moves > 0) else { return false };
    let before = |value: Value, dim: usize| survey.types[value].shape[..dim].iter().product::<usize>();
    let own = match op.kind {
        OpKind::Reshape => {
            (0..survey.types[op.operands[0]].rank()).rfind(|&own| before(op.operands[0], own) == before(value, dim))
        }
        OpKind::Transpose { .. } | OpKind::Broadcast { .. } | OpKind::Concatenate { .. } => {
            follow(survey.types, op, 0, dim)
        }
        _ => return ScanOutput::of(survey, value).is_some_and(|scan_output| scan_output.dim == dim),
    };
    own.is_some_and(|own| holds_scan_output(survey, op.operands[0], own, moves - 1))
}

impl<'p> Move<'p> {
    fn of(survey: &'p Survey<'p>, op: &'p Op) -> Option<Self> {
        let (shape, to) = (|value: Value| &survey.types[value].shape, &survey.types[op.results[0]]);
        let place = (0..op.operands.len()).max_by_key(|&k| survey.types[op.operands[k]].elements())?;
        let scan_output = ScanOutput::of(survey, op.operands[place])?;
        let (from, own) = (&survey.types[scan_output.value], scan_output.dim);
        let (how, dim) = match &op.kind {
            OpKind::Transpose { permutation } => {
                (How::Transpose(permutation.clone()), permutation.iter().position(|&dim| dim == own)?)
            }
            &OpKind::Concatenate { dim } if dim == own => {
                let first = op.operands[..place].iter().map(|&piece| shape(piece)[dim]).sum();
                let is_most = survey.uses[scan_output.value] == 1 && 2 * from.shape[dim] > to.shape[dim];
                (is_most.then_some(How::Extend(place, first))?, dim)
            }
            &OpKind::Concatenate { dim } => {
                let is_alike = |other: &ScanOutput| {
                    other.maker.id() == scan_output.maker.id()
                        && other.dim == own
                        && other.start() == scan_output.start()
                };
                let scan_outputs = op.operands.iter().map(|&piece| ScanOutput::of(survey, piece).filter(is_alike));
                return Some(Self {
                    op,
                    scan_outputs: scan_outputs.collect::<Option<_>>()?,
                    how: How::Zip(dim),
                    dim: own,
                });
            }
            OpKind::Broadcast { dims } if !dims.is_sorted() || from.elements() != to.elements() => return None,
            _ => {
                let before = |shape: &[usize], dim: usize| shape[..dim].iter().product::<usize>();
                let dim = (0..to.rank()).rfind(|&dim| before(&to.shape, dim) == before(&from.shape, own))?;
                let (layers, length) = (from.shape[own], to.shape[dim]);
                (length.is_multiple_of(layers).then_some(How::Reshape(length / layers))?, dim)
            }
        };
        // A window's start is computed in the type of the old one.
        let is_narrow = survey.types[scan_output.start()].dtype.bits() < 32 || i32::try_from(to.shape[dim]).is_err();
        (!is_narrow && to.elements() > 0).then(|| Self { op, scan_outputs: vec![scan_output], how, dim })
    }

    /// Writes an iteration's windows, which were to go to the scan outputs at `start`.
    fn write(&self, b: &mut Builder, array: Value, windows: &[Value], start: Value) -> Value {
        let mut adjust = |op: BinaryOp, by: usize| {
            let by = b.splat(b.ty(start).clone(), by as u64);
            b.binary(op, start, by)
        };
        let (start, window) = match self.how {
            How::Transpose(ref order) => (start, b.transpose(windows[0], order)),
            How::Zip(along) => (start, b.concatenate(windows, along)),
            How::Extend(_, first) => (adjust(BinaryOp::Add, first), windows[0]),
            How::Reshape(factor) => {
                let (start, mut shape) = (adjust(BinaryOp::Multiply, factor), b.shape(array));
                shape[self.dim] = b.shape(windows[0])[self.scan_outputs[0].dim] * factor;
                (start, b.reshape(windows[0], &shape))
            }
        };
        b.update_along(array, window, self.dim, start)
    }

    /// Lets the scan outputs' other readers see them through views of the array.
    fn undo(&self, b: &mut Builder, types: &Types, array: Value, results: &mut [Value]) {
        let mut end = 0;
        for ScanOutput { value, carry, .. } in &self.scan_outputs {
            let shape = &types[*value].shape;
            results[*carry] = match self.how {
                How::Transpose(ref order) => {
                    let mut back: Dims = (0..order.len()).collect();
                    back.sort_by_key(|&dim| order[dim]);
                    b.transpose(array, &back)
                }
                How::Reshape(_) => b.reshape(array, shape),
                How::Zip(along) => {
                    end += shape[along];
                    b.slice_along(array, along, end - shape[along]..end)
                }
                How::Extend(_, first) => b.slice_along(array, self.dim, first..first + shape[self.dim]),
            };
        }
    }

    /// The op's result, from the array that the loop has filled. Other pieces are written outwards from the scan
    /// output.
    fn finish(&self, rewriter: &mut Rewriter, array: Value) -> Value {
        let How::Extend(place, _) = self.how else { return array };
        let (pieces, b) = (rewriter.values(&self.op.operands), &mut rewriter.b);
        (0..place).rev().chain(place + 1..pieces.len()).fold(array, |array, k| {
            let start: usize = pieces[..k].iter().map(|&piece| b.shape(piece)[self.dim]).sum();
            let start = b.splat(ArrayType::scalar(DType::I32), start as u64);
            b.update_along(array, pieces[k], self.dim, start)
        })
    }
}

/// The loop with a further carry for each move's result.
fn with_moves(rewriter: &mut Rewriter, op: &Op, moves: &[&Move]) -> Values {
    let ([condition, body], own) = ([&op.regions[0], &op.regions[1]], op.operands.len());
    let mut initial = rewriter.values(&op.operands);
    let types = rewriter.types(&moves.iter().map(|it| it.op.results[0]).collect::<Values>());
    initial.extend(types.into_iter().map(|ty| rewriter.b.splat(ty, 0)));
    let test = |rewriter: &mut Rewriter, carries: &[Value]| rewriter.inline(condition, &carries[..own])[0];
    build_loop(rewriter, &initial, test, |rewriter, carries| {
        let mut updates = FxHashMap::default();
        let mut next = rewriter.inline_with(body, &carries[..own], |rewriter, op| {
            if op.kind == OpKind::DynamicUpdateSlice {
                updates.insert(op.results[0], rewriter.values(&op.operands));
            }
            None
        });
        let operand = |scan_output: &ScanOutput, k: usize| updates[&scan_output.update.results[0]][k];
        for (it, &array) in moves.iter().zip(&carries[own..]) {
            let windows: Values = it.scan_outputs.iter().map(|scan_output| operand(scan_output, 1)).collect();
            next.push(it.write(
                &mut rewriter.b,
                array,
                &windows,
                operand(&it.scan_outputs[0], 2 + it.scan_outputs[0].dim),
            ));
        }
        next
    })
}
