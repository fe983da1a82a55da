//! Takes out of a counted loop the work that is better done for many iterations at once.
//!
//! - A matmul of a streamed value and a fixed one is done before the loop, as one large matmul.
//! - A term (see [`super::sums`]) is finished after the loop. If its shares are small, each instance accumulates or
//!   records its own. Otherwise the loop records the operands, and one matmul contracts the iterations too.
//! - A *crosswise* scan output (see [`super::scan_outputs`]) of coupled rows is written from a block whose layers lie
//!   together.
//!
//! A long loop runs in chunks, so that memory does not grow with the iterations.

use frit_ir::{DotDims, Op, OpKind, Program, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction};
use smallvec::smallvec;

use super::build_loop;
use super::steps::{Counted, Layers};
use super::stream::{Chunk, Streams, prefixed};
use super::sums::{self, Fate, Sum};

use crate::builder::Builder;
use crate::fold::Placement;
use crate::rewrite::{Rewriter, rewrite, simplify};
use crate::survey::{Survey, any_op};

/// So many iterations pay for a chunk's launches. It has more if its blocks would be tiny, and fewer if they would be
/// huge.
const ITERATIONS: usize = 256;
const MIN_BYTES: usize = 1 << 20;
const MAX_BYTES: usize = 32 << 20;
/// A crosswise scan output is written as it is if it has fewer rows, or if a layer has as many bytes in each. Otherwise
/// a chunk wants so many iterations, whatever its size.
const MIN_ROWS: usize = 64;
const LONG_RUN: usize = 64;
const CROSSWISE_ITERATIONS: usize = 64;

/// A matmul with fewer terms in each sum is cheaper to do than to load, and a smaller matrix stays in registers.
const MIN_TERMS: usize = 16;
const MIN_MATRIX: usize = 1024;

pub(crate) fn batch_steps(program: Program) -> Program {
    let survey = Survey::of(&program);
    if !any_op(&program.body, |op| Batching::of(&survey, op).is_some()) {
        return program;
    }
    simplify(rewrite(&program, &|rewriter, op| Some(Batching::of(&survey, op)?.build(rewriter))))
}

/// A matmul to do beforehand, and which of its operands is streamed.
struct HoistedMatmul<'p> {
    op: &'p Op,
    dims: &'p DotDims,
    side: usize,
}

impl<'p> HoistedMatmul<'p> {
    fn of(streams: &Streams<'p>, op: &'p Op) -> Option<Self> {
        let OpKind::Dot(dims) = &op.kind else { return None };
        let varies = |side: usize| streams.varies(op.operands[side]);
        let side = (0..2).find(|&side| (varies(side), varies(1 - side)) == (Some(true), Some(false)))?;
        let shape = &streams.counted.survey.types[op.operands[1 - side]].shape;
        let size = |dims: &[usize]| dims.iter().map(|&dim| shape[dim]).product::<usize>();
        let (terms, columns) = (size(&dims.contracting[1 - side]), size(&dims.free(1 - side, shape.len())));
        (terms >= MIN_TERMS && terms * columns >= MIN_MATRIX).then_some(Self { op, dims, side })
    }

    /// The matmul for a chunk. The streamed operand goes on the left, so that each iteration's part lies together.
    fn build(&self, rewriter: &mut Rewriter, chunk: &mut Chunk, ty: &ArrayType) -> Value {
        let (side, batches) = (self.side, self.dims.batch[0].len());
        let operands =
            [chunk.block(rewriter, self.op.operands[side]), chunk.fixed(rewriter, self.op.operands[1 - side])];
        let b = &mut rewriter.b;
        let pair = |dims: &[Dims; 2]| [dims[side].iter().map(|dim| dim + 1).collect(), dims[1 - side].clone()];
        let dims =
            DotDims { batch: pair(&self.dims.batch), contracting: pair(&self.dims.contracting), ..self.dims.clone() };
        let left_free = self.dims.free(0, b.ty(operands[side]).rank() - (1 - side)).len();
        let mut free: Dims = (batches + 1..=ty.rank()).collect();
        free.rotate_left(side * left_free);
        let places: Placement = (1..=batches).chain([0]).chain(free).map(Some).collect();
        let block = chunk.block_type(ty);
        let shape: Dims = places.iter().flatten().map(|&dim| block.shape[dim]).collect();
        let matmul = b.op(OpKind::Dot(Box::new(dims)), &operands, ArrayType::new(ty.dtype, &shape));
        b.arrange(matmul, &places, &block.shape)
    }
}

struct Batching<'p> {
    streams: Streams<'p>,
    matmuls: Vec<HoistedMatmul<'p>>,
    sums: Vec<Sum<'p>>,
    /// Each with its carry and its update.
    crosswise: Vec<(usize, &'p Op, Layers)>,
    /// The values of which the loop makes blocks: operands of large terms, shares of stacked ones, crosswise layers.
    recorded: Vec<(Value, ArrayType)>,
    /// The iterations in a chunk.
    length: usize,
}

impl<'p> Batching<'p> {
    fn of(survey: &'p Survey<'p>, op: &'p Op) -> Option<Self> {
        let streams = Streams::of(Counted::of(survey, op)?);
        let matmuls: Vec<_> =
            streams.counted.body.ops.iter().filter_map(|op| HoistedMatmul::of(&streams, op)).collect();
        let (sums, mut recorded) = (sums::find(&streams), Vec::new());
        for Sum { term, fate, .. } in &sums {
            match (&term.shares, fate) {
                (Some(_), Fate::Accumulated { .. }) => {}
                (Some(shares), Fate::Stacked { .. }) => recorded.push((term.op.results[0], shares.clone())),
                (None, _) => {
                    let operands = term.op.operands.iter().filter(|&&operand| streams.varies(operand).is_none());
                    recorded.extend(operands.map(|&operand| (operand, survey.types[operand].clone())));
                }
            }
        }
        let crosswise = |carry: usize| {
            let (update, layers) =
                streams.counted.output(carry).filter(|_| sums.iter().all(|sum| sum.carry != carry))?;
            let scan_output = &survey.types[update.results[0]];
            let (rows, run) = (&scan_output.shape[..layers.dim], &scan_output.shape[layers.dim + 1..]);
            let is_short = run.iter().product::<usize>() * scan_output.dtype.bytes() < LONG_RUN;
            let is_apart = rows.iter().product::<usize>() >= MIN_ROWS;
            (is_short && is_apart && rows.iter().any(|&size| streams.couples(size))).then_some((carry, update, layers))
        };
        let crosswise: Vec<_> = (0..op.results.len()).filter_map(crosswise).collect();
        recorded.extend(
            crosswise.iter().map(|(_, update, _)| (update.results[0], survey.types[update.operands[1]].clone())),
        );
        recorded.sort_by_key(|(value, _)| *value);
        recorded.dedup();

        // A streamed operand may have to be computed into a block of its own.
        let large = sums.iter().filter(|sum| sum.term.shares.is_none()).map(|sum| sum.term.op);
        let operands = matmuls.iter().map(|matmul| matmul.op).chain(large).flat_map(|op| &op.operands);
        let streamed = operands.filter(|&&operand| streams.varies(operand) == Some(true));
        let blocks = streamed.chain(matmuls.iter().map(|matmul| &matmul.op.results[0]));
        let types = blocks.map(|&value| &survey.types[value]).chain(recorded.iter().map(|(_, ty)| ty));
        let iterations = streams.counted.iterations();
        let bytes = types.map(ArrayType::bytes).sum::<usize>().max(1);

        let most = ITERATIONS
            .clamp(MIN_BYTES / bytes, MAX_BYTES / bytes)
            .max(if crosswise.is_empty() { 0 } else { CROSSWISE_ITERATIONS })
            .min(iterations);
        // A remainder needs a second copy of the loop.
        let length =
            (most / 2 + 1..=most).rev().take(1 << 16).find(|length| iterations.is_multiple_of(*length)).unwrap_or(most);
        (length > 1 && matmuls.len() + sums.len() + crosswise.len() > 0).then_some(Self {
            streams,
            matmuls,
            sums,
            crosswise,
            recorded,
            length,
        })
    }

    /// The sums whose shares the loop carries, after its own carries and in this order.
    fn carried(&self) -> impl Iterator<Item = (&Sum<'p>, &ArrayType)> {
        let accumulated = self.sums.iter().filter(|sum| matches!(sum.fate, Fate::Accumulated { .. }));
        accumulated.filter_map(|sum| Some((sum, sum.term.shares.as_ref()?)))
    }

    fn build(&self, rewriter: &mut Rewriter) -> Values {
        let (op, iterations) = (self.streams.counted.op, self.streams.counted.iterations());
        let mut state = rewriter.values(&op.operands);
        state.extend(self.carried().map(|(sum, ty)| rewriter.b.splat(ty.clone(), sum.term.identity(&self.streams))));
        state = repeat(rewriter, iterations / self.length, &state, |rewriter, number, state| {
            let length = index(&mut rewriter.b, self.length);
            let first = rewriter.b.binary(BinaryOp::Multiply, number, length);
            self.chunk(rewriter, Chunk::new(&self.streams, first, self.length), state)
        });
        if let rest @ 1.. = iterations % self.length {
            let first = index(&mut rewriter.b, iterations - rest);
            state = self.chunk(rewriter, Chunk::new(&self.streams, first, rest), &state);
        }
        let all_shares: Values = state.drain(op.results.len()..).collect();
        for ((sum, _), shares) in self.carried().zip(all_shares) {
            let total = self.total(&mut rewriter.b, sum, shares, 0);
            state[sum.carry] = accumulate(&mut rewriter.b, sum, state[sum.carry], total);
        }
        state
    }

    fn chunk(&self, rewriter: &mut Rewriter, mut chunk: Chunk, state: &[Value]) -> Values {
        let types = self.streams.counted.survey.types;
        let build = |matmul: &HoistedMatmul| matmul.build(rewriter, &mut chunk, &types[matmul.op.results[0]]);
        let matmuls: Values = self.matmuls.iter().map(build).collect();
        let mut initial = Values::from(state);
        initial.extend(self.recorded.iter().map(|(_, ty)| rewriter.b.splat(chunk.block_type(ty), 0)));
        let mut results = repeat(rewriter, chunk.iterations, &initial, |rewriter, iteration, carries| {
            self.iteration(rewriter, chunk.first, iteration, &matmuls, carries)
        });
        chunk.built.extend(self.recorded.iter().map(|(value, _)| *value).zip(results.drain(state.len()..)));

        for &(carry, update, layers) in &self.crosswise {
            results[carry] = chunk.write(&mut rewriter.b, results[carry], layers, chunk.built[&update.results[0]]);
        }
        for sum @ Sum { carry, term, fate } in &self.sums {
            let result = term.op.results[0];
            if let Fate::Stacked { update, layers } = fate {
                let totals = self.total(&mut rewriter.b, sum, chunk.built[&result], 1);
                chunk.built.insert(result, totals);
                let block = chunk.block(rewriter, update.operands[1]);
                results[*carry] = chunk.write(&mut rewriter.b, results[*carry], *layers, block);
            } else if let (None, OpKind::Dot(dims)) = (&term.shares, &term.op.kind) {
                let operands: Values = term.op.operands.iter().map(|&operand| chunk.block(rewriter, operand)).collect();
                let shifted = |dims: &Dims| dims.iter().map(|dim| dim + 1).collect::<Dims>();
                let contracting = dims.contracting.each_ref().map(|dims| prefixed(0, shifted(dims)));
                let dims = DotDims { batch: dims.batch.each_ref().map(shifted), contracting, ..DotDims::clone(dims) };
                let total = rewriter.b.op(OpKind::Dot(Box::new(dims)), &operands, types[result].clone());
                results[*carry] = accumulate(&mut rewriter.b, sum, results[*carry], total);
            }
        }
        results
    }

    /// The body, for an iteration of the chunk that starts at `first`. The carries are its own, the shares, and the
    /// blocks.
    fn iteration(
        &self,
        rewriter: &mut Rewriter,
        first: Value,
        iteration: Value,
        matmuls: &[Value],
        carries: &[Value],
    ) -> Values {
        let Counted { survey, body, counter, .. } = self.streams.counted;
        let (mut own, mut added) =
            (Values::from(&carries[..body.params.len()]), Values::from(&carries[body.params.len()..]));
        let (shares, blocks) = added.split_at_mut(self.carried().count());
        let b = &mut rewriter.b;
        let ty = b.ty(own[counter.carry]).clone();
        let [start, step] = [counter.start, counter.step].map(|number| b.splat(ty.clone(), number as u64));
        let number = b.binary(BinaryOp::Add, first, iteration);
        let number = b.convert(number, ty.dtype);
        let advance = b.binary(BinaryOp::Multiply, number, step);
        own[counter.carry] = b.binary(BinaryOp::Add, advance, start);

        let mut record = |b: &mut Builder, old: Value, new: Value| {
            if let Ok(place) = self.recorded.binary_search_by_key(&old, |(value, _)| *value) {
                let layer = b.reshape(new, &prefixed(1, b.shape(new)));
                blocks[place] =
                    b.update_along(carries[carries.len() - self.recorded.len() + place], layer, 0, iteration);
            }
        };
        let mut next = rewriter.inline_with(body, &own, |rewriter, op| {
            let (&result, is_this) = (op.results.first()?, |other: &Op| op.id() == other.id());
            let (operands, ty) = (rewriter.values(&op.operands), survey.types[result].clone());
            let b = &mut rewriter.b;
            if let Some(place) = self.matmuls.iter().position(|matmul| is_this(matmul.op)) {
                let layer = b.index_along(matmuls[place], 0, iteration);
                return Some(smallvec![b.reshape(layer, &ty.shape)]);
            }
            if self.sums.iter().any(|sum| matches!(sum.fate, Fate::Stacked { update, .. } if is_this(update))) {
                return Some(operands[..1].into());
            }
            if self.crosswise.iter().any(|(_, update, _)| is_this(update)) {
                record(b, result, operands[1]);
                return Some(operands[..1].into());
            }
            let term = &self.sums.iter().find(|sum| is_this(sum.term.op))?.term;
            let new = term.shares.clone().map(|ty| term.build_shares(b, &operands, ty));
            match (new, self.carried().position(|(sum, _)| is_this(sum.term.op))) {
                (Some(new), Some(place)) => shares[place] = b.binary(term.combine, shares[place], new),
                (Some(new), None) => record(b, result, new),
                (None, _) => op.operands.iter().zip(operands).for_each(|(&old, new)| record(b, old, new)),
            }
            Some(smallvec![b.splat(ty, term.identity(&self.streams))])
        });
        next.extend(added);
        next
    }

    /// Combines shares along the dimension that is their batch.
    fn total(&self, b: &mut Builder, sum: &Sum, shares: Value, dim: usize) -> Value {
        let bits = if sum.term.combine == BinaryOp::Add { 0 } else { sum.term.identity(&self.streams) };
        let initial = b.splat(ArrayType::scalar(b.dtype(shares)), bits);
        sum.term.reduce(b, shares, initial, &[dim])
    }
}

/// Lets the total of a term over many iterations join its carry.
fn accumulate(b: &mut Builder, sum: &Sum, carry: Value, total: Value) -> Value {
    let Fate::Accumulated { views } = &sum.fate else { return carry };
    let total = views.iter().rev().fold(total, |total, (kind, ty)| b.op(kind.clone(), &[total], ty.clone()));
    b.binary(sum.term.combine, carry, total)
}

/// A counted loop, or just its body if that runs once. The body is given the number of the iteration and the carries.
fn repeat<'a>(
    rewriter: &mut Rewriter<'a>,
    iterations: usize,
    initial: &[Value],
    body: impl FnOnce(&mut Rewriter<'a>, Value, &[Value]) -> Values,
) -> Values {
    let [zero, one, limit] = [0, 1, iterations].map(|number| index(&mut rewriter.b, number));
    if iterations == 1 {
        return body(rewriter, zero, initial);
    }
    let results = build_loop(
        rewriter,
        &[&[zero], initial].concat(),
        |rewriter, carries| rewriter.b.compare(Direction::Lt, carries[0], limit),
        |rewriter, carries| {
            let mut next = body(rewriter, carries[0], &carries[1..]);
            next.insert(0, rewriter.b.binary(BinaryOp::Add, carries[0], one));
            next
        },
    );
    results[1..].into()
}

fn index(b: &mut Builder, number: usize) -> Value {
    b.splat(ArrayType::scalar(DType::I32), number as u64)
}
