//! Dynamic updates and scatters.
//!
//! An array in registers is updated by asking of each element whether an update hits it. An array in memory is updated
//! in place, by visiting the new data.

use frit_ir::OpKind;
use frit_kernel::{Reg, Stmt};
use frit_types::Dims;
use smallvec::smallvec;

use super::Lowering;
use super::spread::Batch;
use super::storage::Home;
use crate::access::{self, Update, Window};
use crate::index::{Coords, Index};
use crate::plan::cost::MAX_SLOTS;
use crate::plan::labels::{self, Labels};
use crate::stage::Stage;

/// The most windows that are tested against each element of an array in registers.
const MAX_TESTED: usize = 16;

/// Where one window goes.
struct Placement {
    starts: Coords,
    /// For each dimension of the array: the window's size, and the dimension of the data that runs along it.
    sizes: Dims,
    along: Vec<Option<usize>>,
    /// Whether it lies inside the array.
    valid: Reg,
}

impl<'p> Lowering<'_, 'p> {
    pub(super) fn update(&mut self, stage: &Stage<'p>, sink: Option<Labels>) {
        let op = stage.op;
        let Some(update) = Update::of(self.graph, op) else { return };
        if let Some(labels) = sink {
            let homes: Vec<Home> = op.results.iter().map(|&value| self.buffer(value, &[], true)).collect();
            let (origin, first) = (vec![Index::ZERO; update.whole.len()], self.is_first_instance(labels));
            return self.when(first, |this| this.in_place(stage, &update, &homes, &origin, labels, true));
        }

        let (origin, shape) = self.part(op.results[0]);
        let spread = self.spread(&shape);
        let mut rows = stage.space.clone();
        self.along(stage, &update).into_iter().flatten().for_each(|dim| rows[dim] = 1);
        let windows: usize = rows.iter().product();
        let in_memory =
            update.arrays.iter().zip(&op.results).all(|(&array, &result)| self.take_over(array, result).is_some());
        if !in_memory
            && spread.slots() <= MAX_SLOTS
            && windows <= MAX_TESTED
            && self.unrolls(&spread, windows as f64 * (stage.cost() + 2.0))
        {
            op.results.iter().for_each(|&value| self.create(value, Some(&spread)));
            let batches = self.all_batches(&spread);
            let elements = self.at_points(&batches, &origin, |this, at| this.updated(stage, &update, &rows, at));
            return self.put_all(stage, &spread, &batches, &elements);
        }

        let arrays = update.arrays.iter().zip(&op.results);
        let homes: Vec<Home> = arrays.map(|(&array, &result)| self.take_over_or_copy(array, result)).collect();
        self.boundary();
        let labels = labels::of_space(self.graph, stage, self.labels(op.results[0]));
        self.in_place(stage, &update, &homes, &origin, labels, self.threads > 1);
        op.results.iter().zip(homes).for_each(|(&value, home)| self.adopt(value, home));
    }

    /// For each dimension of the array, the dimension of the data that runs along it.
    fn along(&self, stage: &Stage, update: &Update) -> Vec<Option<usize>> {
        let array = self.graph.shape(update.arrays[0]);
        match &stage.op.kind {
            OpKind::Scatter { indexing, .. } => {
                Window::new(indexing, array, &stage.space, &vec![Index::ZERO; stage.space.len()]).along.to_vec()
            }
            _ => (0..array.len()).map(Some).collect(),
        }
    }

    /// Places the window that holds the point `at` of the data.
    fn place(&mut self, stage: &Stage, update: &Update, at: &[Index]) -> Placement {
        let (op, array) = (stage.op, self.graph.shape(update.arrays[0]));
        let (along, mut valid) = (self.along(stage, update), self.b.pred(true));
        let sizes = along.iter().map(|dim| dim.map_or(1, |dim| stage.space[dim])).collect();
        let OpKind::Scatter { indexing, .. } = &op.kind else {
            let starts = access::slice_starts(self, &op.operands[2..], array, &stage.space);
            return Placement { starts, sizes, along, valid };
        };
        let mut starts: Coords = smallvec![Index::ZERO; array.len()];
        let indices = op.operands[update.arrays.len()];
        for start in Window::new(indexing, array, &stage.space, at).starts(indexing, array) {
            let reg = self.evaluate(indices, &start.at);
            let (index, inside) = self.clamped(reg, self.graph.dtype(indices), start.max);
            (starts[start.dim], valid) = (index, self.and(valid, inside));
        }
        Placement { starts, sizes, along, valid }
    }

    /// An element of the results. `rows` is the data's shape with 1 for each dimension that runs along the array.
    fn updated(&mut self, stage: &Stage, update: &Update, rows: &[usize], element: &[Index]) -> Vec<Reg> {
        let mut old: Option<Vec<Reg>> = None;
        let original = |this: &mut Self| update.arrays.iter().map(|&array| this.evaluate(array, element)).collect();
        for row in 0..rows.iter().product() {
            let mut at = self.indices.unflatten(Index::of(row), rows);
            update.whole.iter().zip(element).for_each(|(dim, &x)| dim.iter().for_each(|&dim| at[dim] = x));
            let window = self.place(stage, update, &at);
            let mut hit = window.valid;
            for (dim, &x) in element.iter().enumerate() {
                let (offset, last) = (self.indices.sub(x, window.starts[dim]), window.sizes[dim] as i64 - 1);
                let inside = self.between(offset, 0, last);
                hit = self.and(hit, inside);
                window.along[dim].into_iter().for_each(|dim| at[dim] = self.indices.clamp(offset, 0, last));
            }
            if self.b.as_constant(hit) == Some(0) {
                continue;
            }
            let before = old.unwrap_or_else(|| original(self));
            let data: Vec<Reg> = update.data.iter().map(|&value| self.evaluate(value, &at)).collect();
            let new = stage.op.regions.first().map_or(data.clone(), |combiner| self.apply(combiner, &before, &data));
            old = Some(new.into_iter().zip(before).map(|(new, before)| self.b.select(hit, new, before)).collect());
        }
        old.unwrap_or_else(|| original(self))
    }

    /// Applies the instance's part of the data to `homes`, which start at `origin` of the arrays.
    fn in_place(
        &mut self,
        stage: &Stage,
        update: &Update,
        homes: &[Home],
        origin: &[Index],
        labels: Labels,
        contended: bool,
    ) {
        let (first, mut shape) = self.part_of(&stage.space, labels);
        let serial: Dims = update.serial().iter().map(|&dim| std::mem::replace(&mut shape[dim], 1)).collect();
        let spread = self.spread(&shape);
        let holder = self.is_first_holder(&spread, homes[0].lane);
        let unrolled = self.unrolls(&spread, 4.0 * stage.cost());
        self.fold(serial.iter().product(), 1, vec![], &mut |this, step, _| {
            let mut first = first.clone();
            let steps = this.indices.unflatten(step, &serial);
            update.serial().iter().zip(steps).for_each(|(&dim, step)| first[dim] = step);
            this.for_batches(&spread, unrolled, stage.cost(), &mut |this, batches| {
                let writes = this.at_points(batches, &first, |this, at| {
                    let window = this.place(stage, update, at);
                    let offsets: Coords =
                        window.along.iter().map(|dim| dim.map_or(Index::ZERO, |dim| at[dim])).collect();
                    let target = this.shifted(&offsets, &window.starts, 1);
                    let data: Vec<Reg> = update.data.iter().map(|&value| this.evaluate(value, at)).collect();
                    (this.shifted(&target, origin, -1), data, window.valid)
                });
                let mut writes = writes.into_iter();
                for Batch { points, valid } in batches {
                    let unit: Vec<_> = writes.by_ref().take(points.len()).collect();
                    let active = this.and(holder, *valid);
                    for together in unit.chunk_by(|a, b| a.2 == b.2) {
                        let guard = this.and(active, together[0].2);
                        this.when(guard, |this| this.write(stage, update, homes, together, contended));
                    }
                }
            });
            vec![]
        });
    }

    fn write(
        &mut self,
        stage: &Stage,
        update: &Update,
        homes: &[Home],
        writes: &[(Coords, Vec<Reg>, Reg)],
        contended: bool,
    ) {
        let Some(combiner) = stage.op.regions.first() else {
            let cells: Vec<_> = writes.iter().map(|(point, data, _)| (self.cell(&homes[0], point), data[0])).collect();
            return self.store(&homes[0], &cells);
        };
        for (point, data, _) in writes {
            let cells: Coords = homes.iter().map(|home| self.cell(home, point)).collect();
            if let Some(atomic) = update.atomic.filter(|_| contended) {
                let address = self.address(&homes[0], cells[0]);
                self.change(&homes[0], Stmt::Atomic(atomic, address, data[0]));
                continue;
            }
            let old: Vec<Reg> = homes.iter().map(|home| self.load(home, point)).collect();
            let new = self.apply(combiner, &old, data);
            (0..homes.len()).for_each(|k| self.store(&homes[k], &[(cells[k], new[k])]));
        }
    }
}
