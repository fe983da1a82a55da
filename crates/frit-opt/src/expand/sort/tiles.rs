//! Long rows, cut into tiles that are each a program of a `Grid`.

use frit_ir::{Author, OpKind, Place, Value, Values};
use frit_types::{ArrayType, BinaryOp, DType};
use smallvec::smallvec;

use super::index_type;
use crate::builder::Builder;

#[derive(Clone, Copy)]
pub(super) struct Tiles {
    pub rows: usize,
    pub length: usize,
    size: usize,
}

/// Scalars that tell a program where it is.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub row: Value,
    /// In its row.
    pub number: Value,
    pub first: Value,
    /// Of its elements, as a `u32`. The last tile of a row may be short.
    pub count: Value,
}

impl Tiles {
    pub fn of(b: &Builder, matrix: Value, size: usize) -> Self {
        let shape = &b.ty(matrix).shape;
        Self { rows: shape[0], length: shape[1], size }
    }

    pub fn per_row(self) -> usize {
        self.length.div_ceil(self.size)
    }

    /// A type for any place in the matrix.
    pub fn unsigned(self) -> DType {
        if index_type(self.rows * self.length) == DType::I32 { DType::U32 } else { DType::U64 }
    }

    /// New arrays, which a program for each tile fills by its stores.
    pub fn fill(
        self,
        b: &mut Builder,
        types: &[ArrayType],
        store: impl FnOnce(&mut Builder, Tile, &[Value]) -> Values,
    ) -> Values {
        let program = b.region(&[&[ArrayType::scalar(DType::I32)], types].concat(), |b, params| {
            let program = b.convert(params[0], index_type(self.rows * self.length));
            let [row, number, first, count] = b.formula([program], |[program]| {
                let number = program.binary(BinaryOp::Remainder, self.per_row() as i64);
                let first = number * self.size as i64;
                let count = match self.length % self.size {
                    0 => first.like(self.size as i64),
                    _ => (first.like(self.length as i64) - first).min(self.size as i64),
                };
                [program / self.per_row() as i64, number, first, count.to(DType::U32)]
            });
            store(b, Tile { row, number, first, count }, &params[1..])
        });
        let blank: Values = types.iter().map(|ty| b.splat(ty.clone(), 0)).collect();
        let kind = OpKind::Grid {
            programs: self.rows * self.per_row(),
            fresh: (0..types.len()).collect(),
            author: Author::Sort,
        };
        b.emit(kind, &blank, vec![program], types)
    }

    /// Matrices like the given ones, made a tile at a time.
    pub fn make(self, b: &mut Builder, like: &[Value], make: impl FnOnce(&mut Builder, Tile) -> Values) -> Values {
        self.fill(b, &b.types(like), |b, tile, matrices| {
            let made = make(b, tile);
            matrices
                .iter()
                .zip(made)
                .map(|(&matrix, made)| store_run(b, matrix, made, [tile.row, tile.first]))
                .collect()
        })
    }

    /// A tile of each matrix, with zeros past the end.
    pub fn load(self, b: &mut Builder, matrices: &[Value], tile: Tile) -> Values {
        let load = |&matrix: &Value| {
            let ty = ArrayType::new(b.dtype(matrix), &[self.size]);
            let (all, fill) = (b.splat(ty.with_dtype(DType::Bool), 1), b.splat(ty.clone(), 0));
            b.op(OpKind::Load(in_row(1)), &[matrix, all, fill, tile.row, tile.first], ty)
        };
        matrices.iter().map(load).collect()
    }
}

/// Stores a vector from a row and a column on, as far as the row goes.
pub(super) fn store_run(b: &mut Builder, matrix: Value, vector: Value, [row, column]: [Value; 2]) -> Value {
    let all = b.splat(b.ty(vector).with_dtype(DType::Bool), 1);
    b.op(OpKind::Store(in_row(1)), &[matrix, all, vector, row, column], b.ty(matrix).clone())
}

/// Stores each element of a vector in a column of its own, unless that is past the end of the row.
pub(super) fn store_each(b: &mut Builder, matrix: Value, vector: Value, [row, columns]: [Value; 2]) -> Value {
    let all = b.splat(b.ty(vector).with_dtype(DType::Bool), 1);
    b.op(OpKind::Store(in_row(0)), &[matrix, all, vector, row, columns], b.ty(matrix).clone())
}

fn in_row(step: i64) -> Box<Place> {
    Box::new(Place { along: smallvec![0, 0], steps: smallvec![0, step], overhang: smallvec![1] })
}
