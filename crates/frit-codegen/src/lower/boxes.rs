//! Finds the tiles that the copy engine can fetch: those that are *boxes* of an array in memory.
//!
//! The operand is followed back from an element of which nothing is known. It is in a box if it arrives at a fixed
//! corner plus its line along one dimension and its place along the last, and is zero exactly where that is outside.

use frit_ir::Value;
use frit_kernel::{Binary, Cast, Expr, Reg, Space, Stmt, TensorMap, TileCopy, Ty};
use frit_types::Dims;
use rustc_hash::FxHashSet;

use super::Lowering;
use super::matmul::MatmulPass;
use super::tiles::{Form, Origin, Staged, plain_address};
use crate::index::{Coords, Index, Kind};

/// Each copy may need a tensor map among the kernel's arguments, which have 4 KiB in all.
const MAX_TILES: usize = 24;

/// One for each panel of a tile.
pub struct Boxes {
    pub form: Form,
    value: Value,
    map: TensorMap,
    corners: Vec<Coords>,
}

impl Boxes {
    /// As much as tells one tile's contents from another's.
    pub fn origins(&self, always: Reg) -> Vec<Origin> {
        let marked = |corner: &Coords| corner.iter().copied().chain([Index::of(self.map.along)]).collect();
        self.corners.iter().map(|corner| (self.value, marked(corner), always)).collect()
    }
}

impl<'p> Lowering<'_, 'p> {
    /// A phase has none: an earlier one may have written the array.
    pub(super) fn boxes(&mut self, matmul: &MatmulPass<'p>, side: usize, first: Index) -> Option<Boxes> {
        if matmul.tiling.warpgroup == 1 || self.instance.is_phase() || self.tiles.copied == MAX_TILES {
            return None;
        }
        [false, true].into_iter().find_map(|transposed| {
            let form = Form::of(&matmul.tiling, side, transposed);
            let mut found: Option<Boxes> = None;
            for start in (0..form.length).step_by(form.width?) {
                let next = self.panel(matmul, side, first, form, start)?;
                match &mut found {
                    Some(boxes) if boxes.map == next.map => boxes.corners.extend(next.corners),
                    Some(_) => return None,
                    None => found = Some(next),
                }
            }
            found
        })
    }

    fn panel(&mut self, matmul: &MatmulPass<'p>, side: usize, first: Index, form: Form, start: usize) -> Option<Boxes> {
        let (lines, width) = (form.lines, form.width?);
        let follow = |this: &mut Self, line: Index, place: Index| {
            let place = place.plus(start as i64);
            let (line, term) = if form.transposed { (place, line) } else { (line, place) };
            let term = this.code.indices.add(first, term);
            this.origin(matmul, side, line, term, true)
        };
        // After this, only what depends on the element, or on memory that may change, needs a new register.
        follow(self, Index::ZERO, Index::ZERO);
        let older = self.code.b.registers() as u64;
        let [line, place] = [(0, lines), (1, width)].map(|(bit, size)| self.either_end(bit, size));
        let (value, at, valid) = follow(self, line, place);
        if self.definition(value).is_some() || self.values.is_stored(value) {
            return None;
        }

        let (mut wanted, mut tested) = (FxHashSet::default(), FxHashSet::default());
        self.conjuncts(valid, &mut wanted);
        let dims = at.iter().zip(self.graph.shape(value));
        let dims: Vec<_> = dims.map(|(&x, &size)| (self.unclamped(x, size, &wanted, &mut tested), size)).collect();
        let (at, shape): (Coords, Dims) = dims.into_iter().filter(|&dim| dim != (Index::ZERO, 1)).unzip();
        let (indices, mut corner) = (&mut self.code.indices, at.clone());
        let is_fixed =
            |indices: &crate::index::Indices, x: Index| indices.greatest_key(x).is_none_or(|key| key < older);
        let (along, last) = (at.iter().position(|&x| !is_fixed(indices, x))?, at.len() - 1);
        (corner[along], corner[last]) = (indices.sub(at[along], line), indices.sub(at[last], place));
        let is_box = along < last && wanted == tested && corner.iter().all(|&x| is_fixed(indices, x));
        let is_aligned = indices.steps_by(corner[last], 8) && corner[last].constant % 8 == 0 && shape[last] % 8 == 0;
        let is_short = |&x: &Index| <[i64; 2]>::from(indices.range(x)).iter().all(|&end| i32::try_from(end).is_ok());
        let fits = shape.len() <= TensorMap::MAX_RANK
            && lines <= TensorMap::MAX_LINES
            && corner.iter().all(is_short)
            && shape.iter().all(|&size| i32::try_from(size).is_ok());

        let mem = self.memory.buffer(&mut self.code, value, &[], false).mem;
        let is_steady = matches!(self.code.b.memory(mem).space, Space::Global { writable: false, .. });
        let map = TensorMap { mem, shape, along, lines, width };
        (is_box && is_aligned && fits && is_steady).then(|| Boxes { form, value, map, corners: vec![corner] })
    }

    /// An index of which only the range is known. It is at either end, by a bit of the thread's number, so that the
    /// simulator checks the box's corners.
    fn either_end(&mut self, bit: i64, size: usize) -> Index {
        let b = &mut self.code.b;
        let steps = [(Binary::UShr, bit), (Binary::And, 1), (Binary::Mul, size as i64 - 1)];
        let end = steps.into_iter().fold(b.thread(), |reg, (op, by)| b.binary_imm(op, reg, by));
        let hidden = b.var(end);
        let end = b.get(hidden);
        self.code.unknown(end, size)
    }

    /// A coordinate as it was before it was clamped to its array, if the element is `wanted` only inside. Notes the
    /// tests that the copy engine then makes.
    fn unclamped(&mut self, x: Index, size: usize, wanted: &FxHashSet<Reg>, tested: &mut FxHashSet<Reg>) -> Index {
        let indices = &mut self.code.indices;
        let &[(atom, _)] = indices.terms(x.sum) else { return x };
        let Kind::Clamp(inner, ..) = indices.kind(atom) else { return x };
        let is_same = indices.clamp(inner, 0, size as i64 - 1) == x;
        let (inside, mut tests) = (self.code.between(inner, 0, size as i64 - 1), FxHashSet::default());
        self.conjuncts(inside, &mut tests);
        if !is_same || !tests.is_subset(wanted) {
            return x;
        }
        tested.extend(tests);
        inner
    }

    fn conjuncts(&self, holds: Reg, found: &mut FxHashSet<Reg>) {
        match self.code.b.definition(holds) {
            Some(Expr::Binary(Binary::And, a, b)) => [a, b].into_iter().for_each(|part| self.conjuncts(part, found)),
            Some(Expr::Const(1)) => {}
            _ => _ = found.insert(holds),
        }
    }

    pub(super) fn copy_boxes(&mut self, Staged { mem, form }: Staged, boxes: &Boxes) {
        self.tiles.copied += 1;
        for (panel, corner) in boxes.corners.iter().enumerate() {
            let coordinate = |&x: &Index| {
                let reg = self.code.register(x);
                self.code.b.cast(Cast::Signed, Ty::I32, reg)
            };
            let start = corner.iter().map(coordinate).collect();
            let to = plain_address(&mut self.code, mem, Index::of(panel * form.panel()));
            self.code.b.push(Stmt::CopyTile(Box::new(TileCopy { to, from: boxes.map.clone(), start, barrier: None })));
        }
    }
}
