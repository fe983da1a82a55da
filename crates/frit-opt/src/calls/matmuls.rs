//! A `Dot` as a batch of matmuls.
//!
//! Its batch, free and contracted dimensions each have to become one. The order within each kind is open, so it follows
//! the operands' memory, and the result is a view of the call's. An operand is copied only if no order suits it.

use std::cmp::Reverse;

use frit_ir::{OpKind, Value, Values};
use frit_types::{ArrayType, Dims, Library, Matmul, MatmulOperand, MatmulSizes, Problem};

use super::epilogue::{self, Epilogue, Users};
use super::strided::Strided;
use super::{Site, THIN, completed, emit, ordered, restored};
use crate::rewrite::Rewriter;

/// Against so few rows or columns, a GPU multiplies a matrix as fast as it reads it. A kernel then does that in a third
/// of the time that a copy and a call would take.
const FEW_LINES: usize = 32;

pub(super) struct MatmulCall {
    /// The value that the call stands for: the matmul, or the end of its epilogue.
    pub last: Value,
    library: Library,
    matmul: Matmul,
    factors: [Operand; 2],
    /// The bias and the addend, as far as it has them.
    terms: Values,
    /// The dimensions of `last` as they lie in the call's result.
    order: Dims,
}

struct Operand {
    value: Value,
    /// The order of the dimensions in a copy, if one is needed.
    copy: Option<Dims>,
    factor: MatmulOperand,
}

pub(super) fn pose(site: &Site, users: &Users) -> Option<MatmulCall> {
    pose_with(site, users, false).or_else(|| site.arithmetic.has_bytes().then(|| pose_with(site, users, true))?)
}

/// With `along_terms`, the lines of both factors are terms, as tensor cores want bytes.
fn pose_with(site: &Site, users: &Users, along_terms: bool) -> Option<MatmulCall> {
    let (dims, views) = (site.dims, [0, 1].map(|side| Strided::of(site.survey, site.op.operands[side])));
    let (viewed, wanted) = follow_transposes(site, users);
    // A result whose rows are contiguous is the matmul of the transposes, the other way round.
    let left_free = dims.batch[0].len()..dims.batch[0].len() + site.free(0).len();
    let [first, second] = if wanted.last().is_some_and(|last| left_free.contains(last)) { [1, 0] } else { [0, 1] };

    let in_memory = |side: usize, dims: &[usize]| {
        let mut order: Dims = (0..dims.len()).collect();
        order.sort_by_key(|&at| Reverse(views[side].strides[dims[at]]));
        order
    };
    let pick = |dims: &[usize], order: &[usize]| order.iter().map(|&at| dims[at]).collect::<Dims>();
    let free = [0, 1].map(|side| pick(&site.free(side), &in_memory(side, &site.free(side))));
    let arrangements = [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(by_batch, by_terms)| {
        let (batch, terms) =
            (in_memory(by_batch, &dims.batch[by_batch]), in_memory(by_terms, &dims.contracting[by_terms]));
        let factors = [first, second].map(|side| {
            let (batch, terms) = (pick(&dims.batch[side], &batch), pick(&dims.contracting[side], &terms));
            let [down, across] = if side == first { [&free[side], &terms] } else { [&terms, &free[side]] };
            operand(site, side, &views[side], [&batch, down, across], along_terms.then_some(side == second))
        });
        (batch, factors)
    });
    let copied = |operand: &Operand| operand.copy.as_ref().map_or(0, |_| operand.factor.elements);
    let (batch, factors) =
        arrangements.into_iter().min_by_key(|(_, factors)| factors.iter().map(copied).sum::<usize>())?;

    let size = |side: usize, dims: &[usize]| dims.iter().map(|&dim| site.shape(side)[dim]).product();
    let sizes = MatmulSizes {
        batch: size(0, &dims.batch[0]),
        rows: size(first, &free[first]),
        columns: size(second, &free[second]),
        terms: size(0, &dims.contracting[0]),
    };
    let (arithmetic, layouts) = (site.arithmetic, factors.each_ref().map(|operand| operand.factor));
    let matmul = Matmul::new(arithmetic, sizes, layouts);
    let library = (site.choose)(Problem::Matmul(matmul))?.library;
    let is_read_once = |operand: &Operand, other_side: usize| other_side <= FEW_LINES && copied(operand) > 0;
    let wastes_copy = is_read_once(&factors[0], sizes.columns) && sizes.rows > FEW_LINES
        || is_read_once(&factors[1], sizes.rows) && sizes.columns > FEW_LINES;
    if wastes_copy && library == Library::CuBlasLt && !arithmetic.has_bytes() {
        return None;
    }

    if library == Library::Gemm && is_better_fused(site, users, &matmul, &factors, viewed) {
        return None;
    }

    let result = site.op.results[0];
    let places = |side: usize| free[side].iter().map(move |&dim| site.place(side, dim));
    let order = batch.into_iter().chain(places(first)).chain(places(second));
    let order: Dims = order.filter(|&dim| site.survey.types[result].shape[dim] > 1).collect();
    let plain = MatmulCall { last: result, library, matmul, factors, terms: Values::new(), order };
    let epilogues = if plain.order == wanted { epilogue::candidates(site, users, viewed, matmul) } else { Vec::new() };
    let taken = |epilogue: Epilogue| Some(((site.choose)(Problem::Matmul(epilogue.matmul))?.library, epilogue));
    let Some((library, Epilogue { last, matmul, bias, addend })) = epilogues.into_iter().rev().find_map(taken) else {
        return Some(plain);
    };
    let (terms, order) = (bias.into_iter().chain(addend).collect(), (0..site.survey.types[last].rank()).collect());
    Some(MatmulCall { last, library, matmul, terms, order, ..plain })
}

/// A thin matmul has one array that is much larger than the others. A kernel may never have to store that.
fn is_better_fused(site: &Site, users: &Users, matmul: &Matmul, factors: &[Operand; 2], result: Value) -> bool {
    let MatmulSizes { rows, columns, terms, .. } = matmul.sizes;
    let is_in_memory =
        |side: usize| factors[side].copy.is_none() && epilogue::is_stored(site.survey, factors[side].value);
    match [rows, columns, terms].map(|side| side < THIN) {
        [false, false, false] => false,
        // A kernel reads the lines of such a matrix as they are, and a library would transpose them.
        [true, false, false] if rows == 1 && matmul.factors[1].transposed => true,
        [true, false, false] => !is_in_memory(1),
        [false, true, false] => columns == 1 || !is_in_memory(0),
        [false, false, true] => terms == 1 || !users.positions(result).is_empty(),
        _ => true,
    }
}

/// The last of the transposes through which alone the matmul is used, and the order in which that has the matmul's
/// dimensions, without those of size 1.
fn follow_transposes(site: &Site, users: &Users) -> (Value, Dims) {
    let shape = |value: Value| &site.survey.types[value].shape;
    let long = |value: Value| (0..shape(value).len()).filter(|&dim| shape(value)[dim] > 1).collect::<Dims>();
    let sizes = |value: Value| long(value).into_iter().map(move |dim| shape(value)[dim]);
    let (mut value, mut order) = (site.op.results[0], long(site.op.results[0]));
    while let Some(user) = users.only(value) {
        match &user.kind {
            OpKind::Transpose { permutation } => {
                let position = |dim: &usize| long(value).iter().position(|other| other == dim);
                order = permutation.iter().filter_map(position).map(|at| order[at]).collect();
            }
            OpKind::Reshape if sizes(value).eq(sizes(user.results[0])) => {}
            _ => break,
        }
        value = user.results[0];
    }
    (value, order)
}

/// `dims` are those of the batch, of the matrices' rows, and of their columns.
fn operand(
    site: &Site,
    side: usize,
    view: &Strided,
    [batch, down, across]: [&Dims; 3],
    transposed: Option<bool>,
) -> Operand {
    let least_stride = |dims: &Dims| {
        let moving = dims.iter().filter(|&&dim| view.shape[dim] > 1 && view.strides[dim] > 0);
        moving.map(|&dim| view.strides[dim]).min().unwrap_or(usize::MAX)
    };
    let transposed = transposed.unwrap_or(least_stride(down) < least_stride(across));
    let [lines, along] = if transposed { [across, down] } else { [down, across] };
    let [members, count, length] = [batch, lines, along].map(|dims| dims.iter().map(|&dim| view.shape[dim]).product());

    let is_aligned =
        |elements: usize| (elements * site.arithmetic.operands.bytes()).is_multiple_of(MatmulOperand::ALIGNMENT);
    if let [Some(member_stride), Some(line_stride), Some(1)] = [batch, lines, along].map(|dims| view.merged(dims))
        && line_stride >= length
        && is_aligned(view.offset)
        // Wide loads gain more than a copy costs.
        && ((is_aligned(line_stride) && is_aligned(member_stride)) || !is_aligned(length))
    {
        let (elements, offset) = (site.survey.types[view.source].elements(), view.offset);
        let factor = MatmulOperand { elements, offset, member_stride, line_stride, transposed };
        return Operand { value: view.source, copy: None, factor };
    }
    let member_stride = count * length;
    let factor =
        MatmulOperand { elements: members * member_stride, offset: 0, member_stride, line_stride: length, transposed };
    Operand { value: site.op.operands[side], copy: Some([&batch[..], lines, along].concat().into()), factor }
}

impl MatmulCall {
    /// `shape` is that of `last`.
    pub fn emit(&self, rewriter: &mut Rewriter, shape: &[usize]) -> Value {
        let mut operands = Values::new();
        for Operand { value, copy, .. } in &self.factors {
            let value = rewriter.value(*value);
            operands.push(copy.as_ref().map_or(value, |order| ordered(&mut rewriter.b, value, order)));
        }
        operands.extend(rewriter.values(&self.terms));
        let stored: Dims = completed(&self.order, shape.len()).into_iter().map(|dim| shape[dim]).collect();
        let ty = ArrayType::new(self.matmul.arithmetic.result, &stored);
        let result = emit(&mut rewriter.b, self.library, Problem::Matmul(self.matmul), &operands, ty);
        restored(&mut rewriter.b, result, &self.order, shape)
    }
}
