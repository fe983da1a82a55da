//! Lowers a group of stages to one kernel, at any scope.
//!
//! A *group* of threads works on each instance; a thread's number in it is its *lane*. Each stage deals the
//! instance's part of its space to the lanes by a [`Spread`], and every thread evaluates its own points.
//!
//! Nothing here decides in advance how values travel between stages. A stored value is both remembered in registers,
//! under its symbolic index, and written to an array. A later read that names an index which the thread holds takes
//! the register; any other takes a shuffle or a load. Arrays that nothing loads from are pruned afterwards, and
//! barriers are placed for those that remain. With one thread in a group this is scalarisation; with a block it is
//! shared memory; with the grid it is global memory.

mod control;
mod evaluate;
mod flow;
mod fragments;
mod product;
mod reduce;
mod references;
mod scan;
mod sharing;
mod spread;
mod storage;
mod symbols;
mod tiles;
mod update;

use frit_ir::{OpKind, Place, Value};
use frit_kernel::{Builder, Cast, Kernel, Mem, Reg, Space, Target, Ty};
use frit_types::{ArrayType, Direction, Error, Loc, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use self::product::Shapes;
use self::reduce::Partial;
use self::sharing::Dealt;
use self::storage::{Home, Stored};
use self::tiles::Tiles;
use crate::finish::{self, Counters};
use crate::graph::{Graph, is_view};
use crate::index::{Coords, Index, Indices, Sum};
use crate::plan::Group;
use crate::plan::cost::{Estimate, Layout};
use crate::plan::labels::Labels;
use crate::stage::{Stage, Transfer};

/// A stage is unrolled up to this many instructions.
const MAX_UNROLLED: f64 = 2500.0;

/// What a kernel takes as an argument.
#[derive(Clone)]
pub enum Param {
    Value(Value),
    Scratch(ArrayType),
}

/// What an earlier attempt at the same kernel has shown.
#[derive(Default)]
pub struct Lessons {
    /// Some index needs more than 32 bits.
    pub wide: bool,
    /// The arrays, by their order of creation, that shared memory has no room for.
    pub spilled: FxHashSet<usize>,
    /// Shared memory has no room for all the tiles of its products.
    pub untiled: bool,
    /// The outputs that several instances compute and read again, so that each needs a copy of its own.
    pub read_back: FxHashSet<Value>,
}

/// A kernel before it is pruned and given its barriers.
#[derive(Default)]
pub struct Lowered {
    pub kernel: Kernel,
    pub params: Vec<Param>,
    /// Memory that is private to the kernel.
    pub arrays: Vec<Mem>,
    /// The shared memory in which products stage their factors.
    pub tiles: Vec<Mem>,
    /// The arrays whose halves a loop's trips take in turn, each with the number of loops around it.
    pub alternating: Vec<(Mem, usize)>,
    pub counters: Counters,
    /// Outputs that must start as the buffers of inputs, each with its input.
    pub inherited: Vec<(Value, Value)>,
    /// Whether a thread has an instance, where that is not certain.
    pub exists: Option<Reg>,
    /// What the kernel's origins stand for.
    pub origins: Vec<Loc>,
    /// Some index may not fit 32 bits.
    pub overflowed: bool,
    /// Outputs that were read from a buffer which another instance writes. The kernel is valid only without any.
    pub read_back: FxHashSet<Value>,
}

pub fn lower<'p>(
    graph: &'p Graph<'p>,
    group: &Group<'p>,
    layout: &Layout,
    estimate: &Estimate,
    target: &Target,
    lessons: &Lessons,
) -> Result<Lowered> {
    let mut lowering = Lowering::new(graph, group, layout, target, lessons);
    lowering.b.hoist_budget = lowering.spare_registers(estimate);
    lowering.instances();
    lowering.error.map_or(Ok(Lowered { kernel: lowering.b.finish(), ..lowering.out }), Err)
}

struct Lowering<'a, 'p> {
    graph: &'p Graph<'p>,
    group: &'a Group<'p>,
    target: &'a Target,
    layout: &'a Layout,
    lessons: &'a Lessons,
    b: Builder<'a>,
    out: Lowered,
    error: Option<Error>,
    origins: FxHashMap<Loc, u32>,

    /// An unknown's key is the register that holds it, and its mark the depth of the loop that defines it.
    indices: Indices,
    sums: FxHashMap<Sum, Reg>,
    /// Integer registers that are known to equal an index.
    known: FxHashMap<Reg, Index>,
    loop_depth: u32,
    /// For each enclosing loop of the program: 0 or 1, by turns.
    parities: Vec<Index>,

    /// The threads in a group and in a block.
    threads: usize,
    block_threads: usize,
    /// How many neighbouring elements a thread takes, where it can.
    run: usize,
    thread: Index,
    lane: Index,
    instance: Index,
    /// The instance's tile along each axis.
    position: Coords,
    /// Whether lanes may be in different branches, where they cannot shuffle.
    divergent: bool,

    buffers: FxHashMap<Value, Mem>,
    /// The same buffers as whole words, for atomics.
    words: FxHashMap<Value, Mem>,
    /// Where values should be written, so that a later stage or trip finds them there.
    destinations: FxHashMap<Value, Home>,
    /// For each loop invariant that was loaded into registers: the ways in which it was dealt.
    hoisted: FxHashMap<Value, Vec<Dealt>>,
    stored: FxHashMap<Value, Stored>,
    computed: FxHashMap<(Value, Coords), Reg>,
    /// Values that the present stage is the last to read, and whose memory it may take over.
    dying: Vec<Value>,
    /// Reductions that wait for a barrier, which they share.
    pending: Vec<Partial<'a, 'p>>,
    shapes: Shapes,
    tiles: Tiles,
    /// The last check that was made of a load or store.
    checked: Option<(Reg, u32)>,
}

impl<'a, 'p> Lowering<'a, 'p> {
    fn new(
        graph: &'p Graph<'p>,
        group: &'a Group<'p>,
        layout: &'a Layout,
        target: &'a Target,
        lessons: &'a Lessons,
    ) -> Self {
        let changed = group.members.iter().filter(|_| group.has_programs()).flat_map(|member| &member.stage.op.results);
        let buffers = group.inputs.keys().chain(&group.outputs).chain(changed);
        let largest = buffers.max_by_key(|&&value| (graph.elements(value), graph.dtype(value).bytes()));
        let cell = largest.map_or(4, |&value| graph.dtype(value).bytes());
        // Stores to places of their own are not wide, and join only if neighbouring lanes have neighbouring elements.
        let is_own =
            |index: Value| graph.elements(index) > 1 && graph.definition(index).is_none_or(|op| !is_view(&op.kind));
        let scatters = |stage: &Stage| match stage.op.kind {
            OpKind::Store(_) => stage.op.operands[Place::INDICES..].iter().any(|&index| is_own(index)),
            _ => false,
        };
        let bodies = group.members.iter().flat_map(|member| &member.stage.bodies);
        let is_scattering = bodies.flat_map(|body| &body.stages).any(scatters);
        Self {
            graph,
            group,
            target,
            lessons,
            layout,
            b: Builder::new(target),
            out: Lowered::default(),
            error: None,
            origins: FxHashMap::default(),
            indices: Indices::default(),
            sums: FxHashMap::default(),
            known: FxHashMap::default(),
            loop_depth: 0,
            parities: vec![],
            threads: layout.group,
            block_threads: layout.block_threads(&group.axes, target),
            run: if is_scattering { 1 } else { (target.vector_bytes / cell).clamp(1, 8) },
            thread: Index::ZERO,
            lane: Index::ZERO,
            instance: Index::ZERO,
            position: Coords::new(),
            divergent: false,
            destinations: FxHashMap::default(),
            hoisted: FxHashMap::default(),
            buffers: FxHashMap::default(),
            words: FxHashMap::default(),

            stored: FxHashMap::default(),
            computed: FxHashMap::default(),
            dying: vec![],
            pending: vec![],
            shapes: Shapes::default(),
            tiles: Tiles::default(),
            checked: None,
        }
    }

    /// How many registers a thread can give to loop invariants, and still leave room for enough threads.
    fn spare_registers(&self, estimate: &Estimate) -> usize {
        let (target, threads) = (self.target, self.layout.instances(&self.group.axes) * self.threads);
        let enough = if self.group.has_loop() && self.threads > 1 { 256 } else { 1024 };
        let resident = (threads / target.processors as usize).min(enough).max(self.block_threads);
        let registers = (target.processor_registers as usize / resident).min(target.thread_registers as usize);
        registers.saturating_sub(estimate.registers as usize + 32)
    }

    /// Puts the code that follows down to a place in the source.
    fn come_from(&mut self, loc: Loc) -> u32 {
        let origins = &mut self.out.origins;
        let origin = *self.origins.entry(loc).or_insert_with(|| {
            origins.push(loc);
            origins.len() as u32 - 1
        });
        self.b.set_origin(origin);
        origin
    }

    /// Finds each thread's instance and lane, and runs the stages.
    fn instances(&mut self) {
        let (group, layout) = (self.group, self.layout);
        let count = layout.instances(&group.axes);
        let (thread, block) = (self.b.thread(), self.b.block());
        self.thread = self.unknown(thread, self.block_threads);
        let block = self.unknown(block, (count * self.threads).div_ceil(self.block_threads));
        let global = self.indices.combine([(block, self.block_threads as i64), (self.thread, 1)]);
        let (instance, lane) = self.indices.div_mod(global, self.threads);
        // Threads that work alone are tested even if none is spare, so that the code is the same at other sizes.
        let exists = if self.threads == 1 && !self.target.is_simd() && !group.has_loop() {
            let instance = self.register(instance);
            self.b.compare_imm(Direction::Lt, instance, count as i64)
        } else {
            self.below(instance, count)
        };
        let instance = self.register(instance);
        (self.instance, self.lane) = (self.unknown(instance, count), lane);
        let tiles: Vec<usize> = group.axes.iter().zip(&layout.tile).map(|(size, tile)| size / tile).collect();
        self.position = self.indices.unflatten(self.instance, &tiles);
        self.find_shapes();
        self.find_destinations();

        let stages: Vec<_> = group.members.iter().rev().map(|member| (&member.stage, member.sink)).collect();
        self.out.exists = self.b.as_constant(exists).is_none().then_some(exists);
        self.when(exists, |this| this.stages(&stages, &[], &[]));
    }

    /// Runs stages in order. `owned` are earlier values that they may overwrite, and `results` what is needed after.
    fn stages(&mut self, stages: &[(&'a Stage<'p>, Option<Labels>)], owned: &[Value], results: &[Transfer]) {
        let mut last_read = FxHashMap::default();
        for (position, (stage, sink)) in stages.iter().enumerate() {
            last_read.extend(stage.inputs_as(sink.is_some()).map(|value| (value, position)));
        }
        last_read.extend(results.iter().filter_map(|result| Some((result.read.as_ref()?.value, usize::MAX))));
        let mut owned: FxHashSet<Value> = owned.iter().copied().collect();
        let mut deferred: Vec<(usize, &Stage)> = vec![];
        for (position, &(stage, sink)) in stages.iter().enumerate() {
            if let Some(sum) = self.sum_that_absorbs(stage, &stages[position + 1..]) {
                deferred.push((position + 1 + sum, stage));
                continue;
            }
            // Of two products in one sum, the first is finished before the other adds to it.
            let mut products = deferred.iter().filter(|(sum, _)| *sum == position).map(|(_, product)| *product);
            let absorbed = products.next_back();
            for product in products {
                self.finish_reductions();
                self.boundary();
                self.product(product, None);
            }
            let waiting = |value: Value| self.pending.iter().any(|partial| partial.stage.op.results.contains(&value));
            if !stage.bodies.is_empty() || absorbed.is_some() || stage.inputs().any(waiting) {
                self.finish_reductions();
            }
            let last = |value: &Value| owned.contains(value) && last_read.get(value) == Some(&position);
            self.dying = stage.inputs().filter(last).filter(|value| !self.group.outputs.contains(value)).collect();
            self.boundary();
            self.come_from(stage.op.loc);
            match stage.op.kind {
                _ if let Some(product) = absorbed => self.product(product, Some(stage)),
                OpKind::Dot(_) if self.tiling(stage).is_some() => self.product(stage, None),
                OpKind::Grid { .. } => self.grid(stage),
                OpKind::Load(ref place) if self.graph.reference(stage.op.operands[0]).is_some() => {
                    self.load_reference(stage, place)
                }
                OpKind::Store(ref place) => self.store_reference(stage, place),
                OpKind::Atomic(ref place, change) => self.atomic(stage, place, change),
                OpKind::While => self.while_loop(stage),
                OpKind::Case => self.case(stage),
                OpKind::Reduce { .. } | OpKind::ReduceWindow { .. } | OpKind::Dot(_) => self.reduce(stage),
                OpKind::Scan { dim, reverse } => self.scan(stage, dim, reverse),
                OpKind::DynamicUpdateSlice | OpKind::Scatter { .. } => self.update(stage, sink),
                _ => self.map(stage),
            }
            owned.extend(&stage.op.results);
        }
        self.finish_reductions();
    }

    /// A stage that computes each element on its own.
    fn map(&mut self, stage: &Stage<'p>) {
        let value = stage.op.results[0];
        let (origin, shape) = self.part(value);
        let spread = self.spread(&shape);
        let unrolled = self.unrolls(&spread, stage.cost());
        self.create(value, unrolled.then_some(&spread));
        self.for_batches(&spread, unrolled, stage.cost(), &mut |this, batches| {
            let regs = this.at_points(batches, &origin, |this, at| this.compute(stage.op, at));
            this.put(value, &spread, batches, &regs);
        });
        if is_view(&stage.op.kind) {
            // It was made for its buffer alone: readers look through it.
            self.stored.remove(&value);
        }
    }

    /// Marks a place that the whole group passes, where a barrier may go.
    fn boundary(&mut self) {
        if self.threads > 1 {
            self.b.push(finish::BOUNDARY);
        }
    }

    /// Declares the kernel's next argument.
    fn param(&mut self, param: Param, ty: &ArrayType, writable: bool) -> Mem {
        self.out.params.push(param);
        let space = Space::Global { param: self.out.params.len() - 1, writable };
        self.b.declare(frit_kernel::Memory { space, cell: frit_kernel::element::cell(ty.dtype), cells: ty.elements() })
    }

    fn index_ty(&self) -> Ty {
        if self.lessons.wide { Ty::I64 } else { Ty::I32 }
    }

    fn index_sized(&mut self, reg: Reg) -> Reg {
        self.b.cast(Cast::Signed, self.index_ty(), reg)
    }
}

/// How many steps of this cost one trip of a loop should take, to have several loads in flight.
fn copies(cost: f64) -> usize {
    [8, 4, 2].into_iter().find(|&copies| copies as f64 * cost <= 100.0).unwrap_or(1)
}
