//! What cuSOLVER needs around it to be as safe as LAPACK.
//!
//! It takes reciprocals and squares without scaling. So its `Lu` and `Eigh` give NaN where a pivot or a column's norm
//! becomes subnormal, as repeated columns or a steep grading bring about, and its `Tridiagonal` needs a matrix of
//! moderate size. Its `Eigh` also leaves close values out of order.

use frit_ir::{OpKind, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType, Dims, Direction, Routine, UnaryOp};
use smallvec::smallvec;

use super::Caller;

impl Caller<'_> {
    pub(super) fn guarded(&mut self, routine: Routine, operands: &[Value]) -> Values {
        match routine {
            Routine::Lu => self.with_retry(routine, operands[0]),
            Routine::Eigh => {
                let a = self.lower_half(operands[0]);
                let results = self.with_retry(routine, a);
                self.in_order(results[0], results[1])
            }
            Routine::Tridiagonal => self.at_unit_size(operands[0]),
            _ => self.routine(routine, operands),
        }
    }

    /// If a finite matrix gives a result that is not, it is factored again with noise of one rounding of its largest
    /// element. That is within the routine's own backward error, and leaves nothing so small in it.
    fn with_retry(&mut self, routine: Routine, a: Value) -> Values {
        let first = self.routine(routine, &[a]);
        let [was_finite, is_finite] = [a, first[0]].map(|x| {
            let each = self.b.unary(UnaryOp::IsFinite, x);
            self.everywhere(each)
        });
        let [has_failed] = self.b.formula([was_finite, is_finite], |[was, is]| [was & !is]);
        self.b.enter(&[]);
        let keep = self.b.leave(first.clone());
        self.b.enter(&[]);
        let (noise, has_failed_here) = (self.noise(a), self.for_each_element(has_failed, a));
        let [a] = self.b.formula([a, noise, has_failed_here], |[a, noise, fails]| [fails.select(a + noise, a)]);
        let second = self.routine(routine, &[a]);
        let retry = self.b.leave(second);
        let any = self.b.any(has_failed);
        let index = self.b.convert(any, DType::I32);
        self.b.emit(OpKind::Case, &[index], vec![keep, retry], &self.b.types(&first))
    }

    /// Numbers that look random, and are the same for each member of the batch but for their scale.
    fn noise(&mut self, a: Value) -> Value {
        /// 2^32 over the golden ratio.
        const MIXER: i64 = 0x9e37_79b9;
        let ArrayType { dtype, shape } = self.b.ty(a).clone();
        let places = self.b.iota(DType::U32, &[shape[self.rows..].iter().product()], 0);
        let places = self.b.reshape(places, &shape[self.rows..]);
        let places = self.b.broadcast(places, &Dims::from_iter(self.rows..shape.len()), &shape);
        let (scale, epsilon) = (self.scale(a), if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() });
        self.b.formula([places, scale], |[places, scale]| {
            let hash = (0..3).fold(places + 1, |x, _| (x ^ x >> 15) * MIXER);
            [hash.bitcast(DType::I32).to(dtype) * (epsilon / f64::from(1 << 30)) * scale]
        })[0]
    }

    /// Scales what is read of the matrix, and scales back the band of the result. The reflectors do not change.
    fn at_unit_size(&mut self, a: Value) -> Values {
        let (read, is_read) = (self.lower_half(a), self.triangle(a, Direction::Ge));
        let scale = self.scale(read);
        let [a] = self.b.formula([a, is_read, scale], |[a, is_read, scale]| [is_read.select(a / scale, a)]);
        let mut results = self.routine(Routine::Tridiagonal, &[a]);
        let shape = self.b.shape(a);
        let [row, column] = [self.rows, self.rows + 1].map(|dim| self.b.iota(DType::I32, &shape, dim));
        [results[0]] = self.b.formula([results[0], scale, row, column], |[packed, scale, row, column]| {
            [(row.eq(column) | row.eq(column + 1)).select(packed * scale, packed)]
        });
        results
    }

    /// For each element: the largest power of two that is no larger than its matrix's largest, or 1 if that is not
    /// a normal number.
    fn scale(&mut self, a: Value) -> Value {
        let (dtype, sizes) = (self.b.dtype(a), self.b.unary(UnaryOp::Abs, a));
        let (zero, max) = (self.b.splat(ArrayType::scalar(dtype), 0), self.b.combiner(BinaryOp::Maximum, dtype));
        let largest = self.b.reduce(&[sizes], &[zero], &Dims::from_iter(self.rows..self.b.ty(a).rank()), max)[0];
        let [scale] = self.b.formula([largest], |[largest]| {
            let power = (largest.bits() & largest.like(f64::INFINITY).bits()).bitcast(dtype);
            [(power.gt(0.0) & power.is_finite()).select(power, 1.0)]
        });
        self.for_each_element(scale, a)
    }

    /// Sorts eigenvalues by counting those that come before each, which is little work beside finding them.
    fn in_order(&mut self, vectors: Value, values: Value) -> Values {
        let (b, last, batch) = (&mut *self.b, self.rows, Dims::from_iter(0..self.rows));
        let pairs: Dims = b.shape(vectors)[..last + 2].into();
        let along = |dim: usize| [&batch[..], &[dim]].concat();
        let [i, j] = [last, last + 1].map(|dim| b.iota(DType::I32, &pairs, dim));
        let [own, other] = [last, last + 1].map(|dim| b.broadcast(values, &along(dim), &pairs));
        let [precedes] = b.formula([own, other, i, j], |[own, other, i, j]| {
            [(other.lt(own) | !own.lt(other) & j.lt(i)).to(i.dtype())]
        });
        let zero = b.splat(ArrayType::scalar(DType::I32), 0);
        let add = b.combiner(BinaryOp::Add, DType::I32);
        let ranks = b.reduce(&[precedes], &[zero], &[last + 1], add)[0];
        let ranks = b.broadcast(ranks, &along(last + 1), &pairs);
        let [chosen] = b.formula([ranks, i, j], |[ranks, i, j]| [ranks.eq(i).select(j, 0)]);
        let add = b.combiner(BinaryOp::Add, DType::I32);
        let origins = b.reduce(&[chosen], &[zero], &[last + 1], add)[0];
        let columns = b.broadcast(origins, &along(last + 1), &b.shape(vectors));
        smallvec![b.take_along(vectors, last + 1, columns), b.take_along(values, last, origins)]
    }
}
