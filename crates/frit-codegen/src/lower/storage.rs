//! Where an instance keeps its part of a value, and how threads get at it.

use frit_ir::{Op, OpKind, Value};
use frit_kernel::{Address, Cast, Mem, Memory, Reg, Regs, Space, Stmt, Ty, element};
use frit_types::{ArrayType, DType, Dims, strides};
use rustc_hash::FxHashMap;

use super::spread::{Batch, Spread};
use super::{Lowering, Param};
use crate::access::Update;
use crate::graph::Graph;
use crate::index::{Coords, Index};
use crate::plan::labels::Labels;

/// A thread picks among this many of its own registers by comparisons, rather than through local memory.
const MAX_CHOICES: usize = 8;
/// The largest array in a thread's local memory.
const MAX_LOCAL_BYTES: usize = 2048;
/// A GPU reserves local memory for every thread that it can hold, and its driver starts with this much.
const RESERVED_LOCAL_BYTES: usize = 1024;

/// An instance's part of an array in memory.
#[derive(Clone, PartialEq)]
pub struct Home {
    pub mem: Mem,
    pub dtype: DType,
    base: Index,
    strides: Dims,
    /// Numbers the threads that share this memory.
    pub lane: Index,
    /// Whether a load may take in neighbouring cells, which it may not where other instances write them.
    wide_loads: bool,
    /// For the buffer of a value that several instances compute: that value. The first of them writes it, and none may
    /// read it.
    duplicate: Option<Value>,
}

pub struct Stored {
    /// The instance's part: where it starts in the whole array, and its shape.
    pub origin: Coords,
    pub shape: Dims,
    /// If the value is in registers: how it is spread, and this thread's elements in order.
    spread: Option<Spread>,
    slots: Vec<Reg>,
    /// Every element that this thread has, by its position in the part.
    held: FxHashMap<Index, Reg>,
    pub home: Option<Home>,
    /// The buffer that the value is also written to, and whether this instance is the one to do it.
    output: Option<(Home, Reg)>,
}

impl Stored {
    pub fn spread(&self) -> Option<&Spread> {
        self.spread.as_ref()
    }

    /// Its home, if it lives nowhere else.
    pub fn only_home(&self) -> Option<&Home> {
        self.home.as_ref().filter(|_| self.spread.is_none())
    }
}

impl Lowering<'_, '_> {
    pub(super) fn labels(&self, value: Value) -> Labels {
        self.group.labels.get(&value).copied().unwrap_or_default()
    }

    /// The origin and shape of this instance's part of a value.
    pub(super) fn part(&mut self, value: Value) -> (Coords, Dims) {
        self.part_of(self.graph.shape(value), self.labels(value))
    }

    pub(super) fn part_of(&mut self, shape: &[usize], labels: Labels) -> (Coords, Dims) {
        let tile = &self.layout.tile;
        let dim = |dim: usize| match labels.axis(dim) {
            Some(axis) => {
                let length = tile[axis] * (shape[dim] / self.group.axes[axis]);
                (self.indices.scale(self.position[axis], length), length)
            }
            None => (Index::ZERO, shape[dim]),
        };
        (0..shape.len()).map(dim).unzip()
    }

    /// Whether this is the first of the instances that compute the same part of something with these labels.
    pub(super) fn is_first_instance(&mut self, labels: Labels) -> Reg {
        let all = self.b.pred(true);
        (0..self.position.len()).filter(|&axis| labels.dim(axis).is_none()).fold(all, |all, axis| {
            let first = self.below(self.position[axis], 1);
            self.and(all, first)
        })
    }

    /// A value's buffer, from `origin` on.
    pub(super) fn buffer(&mut self, value: Value, origin: &[Index], writable: bool) -> Home {
        let ty = &self.graph.types[value];
        let mem = self.buffers.get(&value).copied().unwrap_or_else(|| self.param(Param::Value(value), ty, writable));
        self.buffers.insert(value, mem);
        let strides = strides(&ty.shape);
        let base = self.indices.dot(origin, &strides);
        Home { mem, dtype: ty.dtype, base, strides, lane: self.lane, wide_loads: !writable, duplicate: None }
    }

    /// Fresh memory for the instance. If `span` threads hold a whole copy, each block may have its own.
    pub(super) fn array(&mut self, dtype: DType, shape: &[usize], span: usize) -> Home {
        let (cell, count) = (element::cell(dtype), shape.iter().product::<usize>());
        let padded = count.next_multiple_of(16 / cell.bytes());
        let instances = self.layout.instances(&self.group.axes);
        let groups = self.block_threads.div_ceil(self.threads);
        let fits = padded * groups * cell.bytes() <= self.target.shared_bytes
            && !self.lessons.spilled.contains(&self.out.arrays.len());
        let mut scratch = |cells| {
            let ty = ArrayType::new(dtype, &[cells]);
            self.out.params.push(Param::Scratch(ty));
            Memory { space: Space::Global { param: self.out.params.len() - 1, writable: true }, cell, cells }
        };
        let (mut strides, mut lane) = (strides(shape), self.lane);
        let most_local = if self.target.is_simd() { MAX_LOCAL_BYTES } else { RESERVED_LOCAL_BYTES };
        let (memory, base) = if self.threads == 1 && count * cell.bytes() <= most_local {
            (Memory { space: Space::Local, cell, cells: count }, Index::ZERO)
        } else if self.threads == 1 && fits && self.target.is_simd() {
            // A CPU's thread takes one block after another, so this memory stays in its cache.
            strides.iter_mut().for_each(|stride| *stride *= groups);
            (Memory { space: Space::Shared { offset: 0 }, cell, cells: padded * groups }, self.thread)
        } else if self.threads == 1 {
            // Neighbouring instances are neighbouring lanes, so they go side by side.
            strides.iter_mut().for_each(|stride| *stride *= instances);
            (scratch(count * instances), self.instance)
        } else if fits && span <= self.block_threads {
            let (group, within) = self.indices.div_mod(self.thread, self.threads);
            lane = within;
            (
                Memory { space: Space::Shared { offset: 0 }, cell, cells: padded * groups },
                self.indices.scale(group, padded),
            )
        } else {
            (scratch(padded * instances), self.indices.scale(self.instance, padded))
        };
        let mem = self.b.declare(memory);
        self.out.arrays.push(mem);
        Home { mem, dtype, base, strides, lane, wide_loads: self.threads > 1, duplicate: None }
    }

    /// Memory for two versions of a part. [`half`](Self::half) picks one.
    pub(super) fn halves(&mut self, dtype: DType, shape: &[usize]) -> Home {
        let both: Dims = [2].iter().chain(shape).copied().collect();
        self.array(dtype, &both, self.threads)
    }

    pub(super) fn half(&mut self, halves: &Home, which: Index) -> Home {
        let base = self.indices.combine([(halves.base, 1), (which, halves.strides[0] as i64)]);
        Home { base, strides: halves.strides[1..].into(), ..halves.clone() }
    }

    /// An array that is written afresh in each trip of the loop around it, if there is one, and read in that trip.
    pub(super) fn transient(&mut self, dtype: DType, shape: &[usize], span: usize) -> Home {
        let Some(&parity) = self.parities.last().filter(|_| span > self.block_threads) else {
            return self.array(dtype, shape, span);
        };
        let halves = self.halves(dtype, shape);
        self.out.alternating.push((halves.mem, self.parities.len()));
        self.half(&halves, parity)
    }

    /// Memory for a value that is too large for registers: its own buffer, unless other instances write there and
    /// this one has to read it back.
    pub(super) fn home_for(&mut self, value: Value) -> Home {
        if let Some(home) = self.destinations.remove(&value) {
            return home;
        }
        let (origin, shape) = self.part(value);
        let first = self.is_first_instance(self.labels(value));
        let duplicate = self.b.as_constant(first).is_none().then_some(value);
        if self.group.outputs.contains(&value) && !self.lessons.read_back.contains(&value) {
            return Home { duplicate, ..self.buffer(value, &origin, true) };
        }
        self.array(self.graph.dtype(value), &shape, self.threads)
    }

    /// Lets an array that becomes an output, through loops, branches and updates, start in that output's buffer.
    pub(super) fn find_destinations(&mut self) {
        let (graph, group) = (self.graph, self.group);
        let changers = group.members.iter().filter(|member| member.sink.is_none()).map(|member| member.stage.op);
        for op in changers {
            for (array, result) in predecessors(graph, op) {
                let first = self.is_first_instance(self.labels(result));
                let is_own = self.b.as_constant(first).is_some() && self.labels(array) == self.labels(result);
                if !is_own
                    || !graph.is_spare(array)
                    || group.inputs.contains_key(&array)
                    || group.outputs.contains(&array)
                {
                    continue;
                }
                let origin = self.part(result).0;
                let buffer = group.outputs.contains(&result).then(|| self.buffer(result, &origin, true));
                let home = buffer.or_else(|| self.destinations.get(&result).cloned());
                self.destinations.extend(home.map(|home| (array, home)));
            }
        }
    }

    /// Makes room for a value that [`put`](Self::put) will fill: in registers if it has a spread, or else in memory.
    pub(super) fn create(&mut self, value: Value, spread: Option<&Spread>) {
        let home = match spread {
            None => Some(self.home_for(value)),
            Some(spread) if spread.lanes == 1 && (self.threads > 1 || spread.slots() <= MAX_CHOICES) => None,
            Some(spread) => Some(self.transient(self.graph.dtype(value), &spread.shape, spread.span())),
        };
        self.register_value(value, spread.cloned(), home);
    }

    /// Defines a value as what is already in `home`.
    pub(super) fn adopt(&mut self, value: Value, home: Home) {
        self.register_value(value, None, Some(home));
        let Stored { origin, shape, output, .. } = &self.stored[&value];
        if let Some((output, first)) = output.clone() {
            let (origin, shape) = (origin.clone(), shape.clone());
            self.boundary();
            self.when(first, |this| this.fill(&output, &origin, &shape, &mut |this, at| this.evaluate(value, at)));
        }
    }

    fn register_value(&mut self, value: Value, spread: Option<Spread>, home: Option<Home>) {
        let (origin, shape) = self.part(value);
        let output = self.group.outputs.contains(&value).then(|| self.buffer(value, &origin, true));
        let output = output.filter(|output| home.as_ref().is_none_or(|home| home.mem != output.mem));
        let output = output.map(|output| (output, self.is_first_instance(self.labels(value))));
        let stored = Stored { origin, shape, spread, slots: vec![], held: FxHashMap::default(), home, output };
        self.stored.insert(value, stored);
    }

    /// Gives a value its elements at the points of `batches`.
    pub(super) fn put(&mut self, value: Value, spread: &Spread, batches: &[Batch], regs: &[Reg]) {
        let Some(stored) = self.stored.get_mut(&value) else { return };
        if stored.spread.is_some() {
            stored.slots.extend(regs);
            for (point, &reg) in batches.iter().flat_map(|batch| &batch.points).zip(regs) {
                stored.held.insert(self.indices.flatten(point, &stored.shape), reg);
            }
        }
        let always = self.b.pred(true);
        for (home, guard) in
            [stored.home.clone().map(|home| (home, always)), stored.output.clone()].into_iter().flatten()
        {
            self.store_batches(&home, guard, spread, batches, regs);
        }
    }

    /// Writes each element of a part to `home`.
    pub(super) fn fill(
        &mut self,
        home: &Home,
        origin: &[Index],
        shape: &[usize],
        element: &mut dyn FnMut(&mut Self, &[Index]) -> Reg,
    ) {
        let (spread, always) = (self.spread(shape), self.b.pred(true));
        self.for_batches(&spread, self.unrolls(&spread, 1.0), 1.0, &mut |this, batches| {
            let regs = this.at_points(batches, origin, &mut *element);
            this.store_batches(home, always, &spread, batches, &regs);
        });
    }

    pub(super) fn store_batches(&mut self, home: &Home, guard: Reg, spread: &Spread, batches: &[Batch], regs: &[Reg]) {
        let first = self.is_first_holder(spread, home.lane);
        let guard = self.and(guard, first);
        let mut regs = regs.iter().copied();
        for together in batches.chunk_by(|a, b| a.valid == b.valid) {
            let points = together.iter().flat_map(|batch| &batch.points);
            let mut cells: Vec<(Index, Reg)> = points.map(|point| self.cell(home, point)).zip(&mut regs).collect();
            cells.sort_by_key(|(cell, _)| (cell.sum.as_u32(), cell.constant));
            let guard = self.and(guard, together[0].valid);
            self.when(guard, |this| this.store(home, &cells));
        }
    }

    pub(super) fn cell(&mut self, home: &Home, point: &[Index]) -> Index {
        let terms = point.iter().zip(&home.strides).map(|(&x, &stride)| (x, stride as i64));
        self.indices.combine(terms.chain([(home.base, 1)]))
    }

    pub(super) fn address(&mut self, home: &Home, cell: Index) -> Address {
        self.check_width(cell);
        Address { mem: home.mem, index: self.sum(cell.sum), offset: cell.constant }
    }

    /// The most cells that one access at `cell`, or at its aligned neighbour, can take.
    fn width(&self, home: &Home, cell: Index) -> usize {
        let most = if self.b.memory(home.mem).space == Space::Local {
            1
        } else {
            self.target.vector_bytes / home.dtype.bytes()
        };
        [16, 8, 4, 2].into_iter().find(|&width| width <= most && self.indices.steps_by(cell, width)).unwrap_or(1)
    }

    /// Stores elements, with one instruction for each aligned run of neighbours.
    pub(super) fn store(&mut self, home: &Home, mut cells: &[(Index, Reg)]) {
        while let Some(&(first, _)) = cells.first() {
            let width = self.leading_run(home, cells.iter().map(|cell| cell.0));
            let regs: Regs =
                cells[..width].iter().map(|cell| element::encode(&mut self.b, home.dtype, cell.1)).collect();
            let address = self.address(home, first);
            self.change(home, Stmt::Store(address, regs));
            cells = &cells[width..];
        }
    }

    /// Loads exactly these cells, with one instruction for each aligned run of neighbours.
    pub(super) fn load_cells(&mut self, home: &Home, mut cells: &[Index]) -> Vec<Reg> {
        let mut regs = vec![];
        while !cells.is_empty() {
            let (width, address) = (self.leading_run(home, cells.iter().copied()), self.address(home, cells[0]));
            regs.extend(
                self.b.load(address, width).into_iter().map(|reg| element::decode(&mut self.b, home.dtype, reg)),
            );
            cells = &cells[width..];
        }
        regs
    }

    /// How many of the first cells one access can take.
    pub(super) fn leading_run(&self, home: &Home, cells: impl Iterator<Item = Index> + Clone) -> usize {
        let first = cells.clone().next().unwrap_or_default();
        let neighbours = cells.zip(0..16).take_while(|&(cell, k)| cell == first.plus(k)).count();
        let mut width = self.width(home, first);
        while width > neighbours || first.constant % width as i64 != 0 {
            width /= 2;
        }
        width
    }

    /// Adds a statement that writes to `home`.
    pub(super) fn change(&mut self, home: &Home, write: Stmt) {
        let Some(value) = home.duplicate else { return self.b.push(write) };
        let first = self.is_first_instance(self.labels(value));
        self.b.when(first, |b| b.push(write));
    }

    /// Loads the whole aligned run around a cell; what goes unused is trimmed later. Gives the cell's place in the run.
    fn load_run(&mut self, home: &Home, cell: Index) -> (Regs, usize) {
        self.out.read_back.extend(home.duplicate);
        let width = if home.wide_loads { self.width(home, cell) } else { 1 };
        let place = cell.constant.rem_euclid(width as i64);
        let address = self.address(home, cell.plus(-place));
        (self.b.load(address, width), place as usize)
    }

    pub(super) fn load(&mut self, home: &Home, point: &[Index]) -> Reg {
        let cell = self.cell(home, point);
        let (regs, place) = self.load_run(home, cell);
        element::decode(&mut self.b, home.dtype, regs[place])
    }

    /// An element of a stored value, by the cheapest way to it.
    pub(super) fn read(&mut self, value: Value, at: &[Index]) -> Reg {
        let origin = self.stored[&value].origin.clone();
        let point = self.shifted(at, &origin, -1);
        let stored = &self.stored[&value];
        let position = self.indices.flatten(&point, &stored.shape);
        if let Some(&reg) = stored.held.get(&position).filter(|&&reg| self.b.is_visible(reg)) {
            return reg;
        }
        let home = stored.home.clone();
        if let Some(spread) = stored.spread.clone() {
            let choices: i64 =
                point.iter().map(|&x| self.indices.range(x)).map(|(low, high)| (high - low + 1).min(1 << 8)).product();
            if spread.lanes == 1 && (home.is_none() || choices <= MAX_CHOICES as i64) {
                return self.choose(value, point);
            }
            if let Some(reg) = self.shuffled(value, &spread, &point) {
                return reg;
            }
        }
        let home = home.expect("what is not in every thread's registers has a home");
        let cell = self.cell(&home, &point);
        let (regs, place) = self.load_run(&home, cell);
        let regs: Regs = regs.into_iter().map(|reg| element::decode(&mut self.b, home.dtype, reg)).collect();
        if let Some(stored) = self.stored.get_mut(&value) {
            for (k, &reg) in regs.iter().enumerate() {
                let held = stored.held.entry(position.plus(k as i64 - place as i64)).or_insert(reg);
                *held = if self.b.is_visible(*held) { *held } else { reg };
            }
        }
        regs[place]
    }

    /// An element of a value that the thread holds whole.
    fn choose(&mut self, value: Value, mut point: Coords) -> Reg {
        let stored = &self.stored[&value];
        let Some(dim) = point.iter().position(|x| x.as_constant().is_none()) else {
            return stored.slots[self.indices.flatten(&point, &stored.shape).constant as usize];
        };
        let (x, last) = (point[dim], stored.shape[dim] as i64 - 1);
        let (low, high) = self.indices.range(x);
        let (low, high) = (low.clamp(0, last), high.clamp(0, last));
        point[dim] = Index::ZERO.plus(low);
        let first = self.choose(value, point.clone());
        (low + 1..=high).fold(first, |earlier, k| {
            point[dim] = Index::ZERO.plus(k);
            let (this, here) = (self.choose(value, point.clone()), self.between(x, k, k));
            self.b.select(here, this, earlier)
        })
    }

    /// An element from another lane of the warp, if every lane knows which register to offer.
    fn shuffled(&mut self, value: Value, spread: &Spread, point: &[Index]) -> Option<Reg> {
        let ([_, steps, inner], Spread { shape, dims, .. }) = (spread.radices(), spread);
        if self.divergent || spread.lanes == 1 || spread.span() > self.target.warp as usize || steps * spread.run > 1 {
            return None;
        }
        let before = self.indices.flatten(&point[..dims.start], &shape[..dims.start]).as_constant()?;
        let after = self.indices.flatten(&point[dims.end..], &shape[dims.end..]).as_constant()?;
        let offered = self.stored[&value].slots[before as usize * inner + after as usize];
        let unit = self.indices.flatten(&point[dims.clone()], &shape[dims.clone()]);
        let lane = self.indices.scale(unit, spread.stride);
        Some(self.shuffle(offered, lane, spread.span()))
    }

    pub(super) fn shuffle(&mut self, reg: Reg, lane: Index, width: usize) -> Reg {
        let lane = self.register(lane);
        let lane = self.b.cast(Cast::Signed, Ty::I32, lane);
        self.b.shuffle(reg, lane, width as u32)
    }

    /// The memory of a value that is about to die, if it has the layout that `successor` needs.
    pub(super) fn take_over(&mut self, value: Value, successor: Value) -> Option<Home> {
        let (origin, shape) = self.part(successor);
        let stored = self.stored.get(&value).filter(|stored| stored.origin == origin && stored.shape == shape)?;
        let read_once = self.dying.iter().filter(|&&other| other == value).count() == 1;
        stored.only_home().filter(|_| read_once).cloned()
    }

    /// Whether a home's address uses only the first so many registers.
    pub(super) fn is_older(&self, home: &Home, registers: usize) -> bool {
        self.indices.greatest_key(home.base).is_none_or(|key| key < registers as u64)
    }

    /// Memory for `successor` that holds the elements of `value`.
    pub(super) fn take_over_or_copy(&mut self, value: Value, successor: Value) -> Home {
        self.take_over(value, successor).unwrap_or_else(|| {
            let (home, (origin, shape)) = (self.home_for(successor), self.part(successor));
            let is_in_buffers =
                self.group.inputs.contains_key(&value) && self.buffers.get(&successor) == Some(&home.mem);
            if is_in_buffers && self.graph.is_spare(value) {
                self.out.inherited.push((successor, value));
            } else if !self.graph.is_undefined(value) {
                self.fill(&home, &origin, &shape, &mut |this, at| this.evaluate(value, at));
            }
            home
        })
    }
}

/// The arrays whose memory an op's results may take over, each with its result. Of a branch, only what its loops leave.
fn predecessors(graph: &Graph, op: &Op) -> Vec<(Value, Value)> {
    let paired = |arrays: &[Value]| arrays.iter().copied().zip(op.results.iter().copied()).collect::<Vec<_>>();
    match op.kind {
        OpKind::Case => op
            .regions
            .iter()
            .flat_map(|branch| {
                let is_left =
                    |value: &Value| branch.ops.iter().any(|op| op.kind == OpKind::While && op.results.contains(value));
                paired(&branch.results).into_iter().filter(move |(array, _)| is_left(array))
            })
            .collect(),
        OpKind::While => paired(&op.operands),
        _ => Update::of(graph, op).map_or(vec![], |update| paired(update.arrays)),
    }
}
