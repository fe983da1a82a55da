//! Computes one element of a value, through all that is inlined into it.

use frit_ir::{Op, OpKind, Region, Value};
use frit_kernel::{Binary, Cast, Reg, Regs, Stmt, Ty, Var, element};
use frit_types::{Direction, Error};
use rustc_hash::FxHashMap;

use super::Lowering;
use super::flow::Flow;
use crate::access::{self, Reader};
use crate::graph::{Graph, is_view};
use crate::index::{Coords, Index, Indices, Range};

/// A concatenation of more operands than this branches, instead of computing all of them.
const MAX_SELECTED: usize = 4;

impl<'p> Reader<'p> for Lowering<'_, 'p> {
    fn graph(&self) -> &'p Graph<'p> {
        self.graph
    }

    fn indices(&mut self) -> &mut Indices {
        &mut self.code.indices
    }

    fn start(&mut self, value: Value, at: &[Index], max: usize) -> Index {
        let reg = self.evaluate(value, at);
        self.code.clamped(reg, self.graph.dtype(value), max).0
    }

    fn offset(&mut self, value: Value, at: &[Index], range: Range) -> Index {
        let reg = self.evaluate(value, at);
        self.code.bounded(reg, self.graph.dtype(value), range)
    }
}

impl<'p> Lowering<'_, 'p> {
    pub(super) fn evaluate(&mut self, value: Value, at: &[Index]) -> Reg {
        let key = (value, Coords::from(at));
        if let Some(reg) = self.values.recall(&self.code, &key) {
            return reg;
        }
        let reg = match self.definition(value) {
            Some(op) if is_view(&op.kind) => self.compute(op, at),
            _ if self.values.is_stored(value) => self.values.read(&mut self.code, value, at),
            Some(op) => self.compute(op, at),
            None => self.load_input(value, at),
        };
        self.values.remember(key, reg);
        reg
    }

    /// The op that makes a value, unless the kernel is given the value in a buffer.
    pub(super) fn definition(&self, value: Value) -> Option<&'p Op> {
        self.graph.definition(value).filter(|op| is_view(&op.kind) || !self.fusion.inputs.contains_key(&value))
    }

    fn load_input(&mut self, value: Value, at: &[Index]) -> Reg {
        let buffer = self.memory.buffer(&mut self.code, value, &[], false);
        buffer.load(&mut self.code, at)
    }

    pub(super) fn operand(&mut self, op: &Op, k: usize, at: &[Index]) -> Reg {
        let coords = access::operand(self, op, k, at);
        self.evaluate(op.operands[k], &coords)
    }

    /// An element of the result of an op that has one.
    pub(super) fn compute(&mut self, op: &Op, at: &[Index]) -> Reg {
        let (value, graph) = (op.results[0], self.graph);
        let dtype = graph.dtype(value);
        match &op.kind {
            OpKind::Constant(literal) => {
                let position = self.code.indices.flatten(at, graph.shape(value)).as_constant();
                match literal.splat().or(position.map(|position| literal.bits(position as usize))) {
                    Some(bits) => element::constant(&mut self.code.b, dtype, bits),
                    None => self.load_input(value, at),
                }
            }
            OpKind::Iota { dim } => self.code.number(at[*dim], dtype),
            OpKind::Pad { .. } => self.padded(op, 0, at),
            OpKind::Concatenate { dim } => self.concatenated(op, *dim, at),
            OpKind::Bitcast => self.bitcast(op, at),
            OpKind::Reduce { .. } | OpKind::ReduceWindow { .. } | OpKind::Dot(_) => self.reduce_alone(op, at),
            OpKind::DynamicSlice | OpKind::Gather(_) => self.operand(op, 0, at),
            OpKind::Load(place) => {
                let (_, active) = self.place_element(op, place, at);
                let [element, fill] = [0, 2].map(|k| self.operand(op, k, at));
                self.code.b.select(active, element, fill)
            }
            kind if is_view(kind) => self.operand(op, 0, at),
            _ => {
                let operands: Regs = op.operands.iter().map(|&operand| self.evaluate(operand, at)).collect();
                self.code.come_from(op.loc);
                self.elementwise(op, &operands)
            }
        }
    }

    fn elementwise(&mut self, op: &Op, x: &[Reg]) -> Reg {
        let to = self.graph.dtype(op.results[0]);
        let from = op.operands.first().map_or(to, |&operand| self.graph.dtype(operand));
        if let (OpKind::Compare { .. } | OpKind::Binary(_), &[a, b]) = (&op.kind, x)
            && from.is_integer()
            && let Some(result) = self.code.on_indices(&op.kind, from, [a, b], self.fusion.has_programs())
        {
            return result;
        }
        let b = &mut self.code.b;
        match op.kind {
            OpKind::Unary(unary) => element::unary(b, unary, from, x[0]),
            OpKind::Binary(binary) => element::binary(b, binary, from, x[0], x[1]),
            OpKind::Compare { direction, total } => element::compare(b, direction, total, from, x[0], x[1]),
            OpKind::Select => b.select(x[0], x[1], x[2]),
            OpKind::Fma => element::fma(b, from, x[0], x[1], x[2]),
            OpKind::Convert => element::convert(b, from, to, x[0]),
            OpKind::ReducePrecision { exponent_bits, mantissa_bits } => {
                element::reduce_precision(b, from, exponent_bits, mantissa_bits, x[0])
            }
            OpKind::Bitcast if from.bits() == to.bits() => {
                let bits = element::to_bits(b, from, x[0]);
                element::from_bits(b, to, bits)
            }
            _ => self.refuse(op, "outside the passes that expand it"),
        }
    }

    pub(super) fn refuse(&mut self, op: &Op, context: &str) -> Reg {
        self.error = Some(Error::Unsupported(format!("Frit cannot compile `{}` {context}", op.kind.name())));
        element::constant(
            &mut self.code.b,
            op.results.first().map_or(frit_types::DType::Bool, |&v| self.graph.dtype(v)),
            0,
        )
    }

    /// Operand `k` of a `Pad` or `ReduceWindow`, or its fill where the point falls outside.
    pub(super) fn padded(&mut self, op: &Op, k: usize, at: &[Index]) -> Reg {
        let inside = self.is_unpadded(op, k, at);
        let fill = self.evaluate(op.operands[op.results.len() + k], &[]);
        if self.code.b.as_constant(inside) == Some(0) {
            return fill;
        }
        let element = self.operand(op, k, at);
        self.code.b.select(inside, element, fill)
    }

    pub(super) fn is_unpadded(&mut self, op: &Op, k: usize, at: &[Index]) -> Reg {
        let mut inside = self.code.b.pred(true);
        for (dim, &size) in access::padded(&mut self.code.indices, op, at).iter().zip(self.graph.shape(op.operands[k]))
        {
            let within = self.code.between(dim.position, 0, dim.last(size) as i64);
            let gap = self.code.indices.div_mod(dim.position, dim.spacing).1;
            let on_element = self.code.below(gap, 1);
            inside = self.code.and(inside, within);
            inside = self.code.and(inside, on_element);
        }
        inside
    }

    fn concatenated(&mut self, op: &Op, dim: usize, at: &[Index]) -> Reg {
        let (low, high) = self.code.indices.range(at[dim]);
        let mut parts = vec![];
        let mut end = 0;
        for (k, &operand) in op.operands.iter().enumerate() {
            let start = end;
            end += self.graph.shape(operand)[dim];
            if low < end as i64 && start as i64 <= high && start < end {
                parts.push((k, end));
            }
        }
        if parts.len() <= MAX_SELECTED {
            return self.select_part(op, dim, at, &parts);
        }
        let zero = element::constant(&mut self.code.b, self.graph.dtype(op.results[0]), 0);
        let (result, was_divergent) = (self.code.b.var(zero), std::mem::replace(&mut self.code.is_divergent, true));
        self.search_parts(op, dim, at, &parts, result);
        self.code.is_divergent = was_divergent;
        self.code.b.get(result)
    }

    /// `parts` are operands, each with its end along `dim`.
    fn select_part(&mut self, op: &Op, dim: usize, at: &[Index], parts: &[(usize, usize)]) -> Reg {
        let last = self.operand(op, parts[parts.len() - 1].0, at);
        parts.iter().rev().skip(1).fold(last, |later, &(k, end)| {
            let (element, here) = (self.operand(op, k, at), self.code.below(at[dim], end));
            self.code.b.select(here, element, later)
        })
    }

    fn search_parts(&mut self, op: &Op, dim: usize, at: &[Index], parts: &[(usize, usize)], result: Var) {
        if parts.len() <= 2 {
            let element = self.select_part(op, dim, at, parts);
            return self.code.b.set(result, element);
        }
        let (first, second) = parts.split_at(parts.len() / 2);
        let condition = self.code.below(at[dim], first[first.len() - 1].1);
        let [then, otherwise] =
            [first, second].map(|half| self.branch(|this| this.search_parts(op, dim, at, half, result)));
        self.code.b.push(Stmt::If { condition, then, otherwise });
    }

    fn bitcast(&mut self, op: &Op, at: &[Index]) -> Reg {
        let (from, to) = (self.graph.dtype(op.operands[0]), self.graph.dtype(op.results[0]));
        let holder = |bits: u32| if bits > 32 { Ty::I64 } else { Ty::I32 };
        let mut bits = self.code.b.int(holder(to.bits()), 0);
        for part in 0..(to.bits() / from.bits()).max(1) {
            let at: Coords = at.iter().copied().chain([Index::of(part as usize)]).collect();
            let element = self.operand(op, 0, &at);
            let mut piece = element::to_bits(&mut self.code.b, from, element);
            if from.bits() > to.bits() {
                let shift = self.code.indices.scale(at[at.len() - 2], to.bits() as usize);
                let shift = self.code.register(shift);
                let shift = self.code.b.cast(Cast::Signed, Ty::I32, shift);
                piece = self.code.b.binary(Binary::UShr, piece, shift);
            }
            piece = self.code.b.cast(Cast::Unsigned, holder(to.bits()), piece);
            piece = self.code.b.binary_imm(Binary::Shl, piece, (part * from.bits()).into());
            bits = self.code.b.binary(Binary::Or, bits, piece);
        }
        element::from_bits(&mut self.code.b, to, bits)
    }

    /// Applies a combiner to `a` and `b`.
    pub(super) fn apply(&mut self, combiner: &Region, a: &[Reg], b: &[Reg]) -> Vec<Reg> {
        let mut scalars = combiner.params.iter().copied().zip(a.iter().chain(b).copied()).collect();
        self.scalar_region(combiner, &mut scalars)
    }

    fn scalar_region(&mut self, region: &Region, scalars: &mut FxHashMap<Value, Reg>) -> Vec<Reg> {
        for op in &region.ops {
            let operands: Regs = op.operands.iter().map(|&value| self.scalar(value, scalars)).collect();
            let results = match &op.kind {
                _ if op.results.iter().any(|&value| self.graph.elements(value) != 1) => vec![],
                OpKind::Constant(literal) => vec![element::constant(&mut self.code.b, literal.dtype, literal.bits(0))],
                OpKind::Broadcast { .. } | OpKind::Reshape | OpKind::Barrier => operands.to_vec(),
                OpKind::Case => (op.regions.iter().enumerate().rev()).fold(vec![], |later, (k, branch)| {
                    let (regs, taken) = (
                        self.scalar_region(branch, scalars),
                        self.code.b.compare_imm(Direction::Eq, operands[0], k as i64),
                    );
                    if later.is_empty() {
                        regs
                    } else {
                        regs.iter().zip(later).map(|(&a, b)| self.code.b.select(taken, a, b)).collect()
                    }
                }),
                kind if kind.is_elementwise() || *kind == OpKind::Bitcast => vec![self.elementwise(op, &operands)],
                _ => vec![],
            };
            for (k, &value) in op.results.iter().enumerate() {
                let reg = results
                    .get(k)
                    .copied()
                    .unwrap_or_else(|| self.refuse(op, "inside a reduction's or scatter's function"));
                scalars.insert(value, reg);
            }
        }
        region.results.iter().map(|&value| self.scalar(value, scalars)).collect()
    }

    fn scalar(&mut self, value: Value, scalars: &FxHashMap<Value, Reg>) -> Reg {
        scalars
            .get(&value)
            .copied()
            .unwrap_or_else(|| self.evaluate(value, &vec![Index::ZERO; self.graph.shape(value).len()]))
    }
}
