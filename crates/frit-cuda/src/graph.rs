//! Replays batches as CUDA graphs.
//!
//! A batch's *shape* is its actions without their addresses. A shape gets a graph the second time that it is seen. The
//! pool reuses memory in a short cycle, so the addresses mostly repeat too, and those that do get a graph of their own,
//! or take over one that has fallen out of use.
//! For any others the most similar graph is *patched*, which costs less than launching the commands that differ.
//!
//! A node waits only for those that it [conflicts](crate::dependencies) with, so independent kernels run side by side.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::Arc;

use frit_runtime::DevicePtr;
use frit_types::Result;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::command::{Action, Batch};
use crate::dependencies::{Commands, Order, conflicts, members};
use crate::driver::{CopyNode, Handle, NodeAttribute, NodeAttributeValue};
use crate::queue::Queue;

/// Fewer commands than this are launched as quickly one by one.
const MIN_NODES: usize = 4;
const MAX_SHAPES: usize = 256;
const GRAPHS_PER_SHAPE: usize = 4;
/// A graph is out of use when its shape has come this often without it.
const PATIENCE: u64 = 32;

const BUILDING: &str = "building a graph";
const UPDATING: &str = "updating a graph";

/// Instantiated nodes.
struct Graph {
    queue: Arc<Queue>,
    /// The nodes belong to this, and name the parts of the instance.
    template: Handle,
    instance: Handle,
    nodes: Vec<Handle>,
    order: Order,
    args: Vec<DevicePtr>,
    /// In uses of its shape.
    last_use: u64,
}

impl Graph {
    fn build(queue: &Arc<Queue>, batch: &Batch, conflicts: &[Commands]) -> Result<Self> {
        let (template, instance, nodes, last_use) = Default::default();
        let (order, args) = (Order::of(conflicts), batch.args.clone());
        let mut graph = Self { queue: queue.clone(), template, instance, nodes, order, args, last_use };
        // SAFETY: the pointer is to a local.
        queue.call(BUILDING, |driver| unsafe { (driver.create_graph)(&mut graph.template, 0) })?;
        batch.commands().try_for_each(|(action, args)| graph.append(action, args))?;
        // SAFETY: the template is alive, and the pointer is to a local.
        queue.call(BUILDING, |driver| unsafe { (driver.instantiate_graph)(&mut graph.instance, graph.template, 0) })?;
        Ok(graph)
    }

    fn append(&mut self, action: &Action, args: &[DevicePtr]) -> Result<()> {
        let (queue, template, mut node) = (&self.queue, self.template, Handle::default());
        let parents: Vec<Handle> =
            members(self.order.parents[self.nodes.len()]).map(|parent| self.nodes[parent]).collect();
        let (after, count) = (parents.first().map_or(std::ptr::null(), |_| parents.as_ptr()), parents.len());
        match *action {
            Action::Launch(ref function) => function.with_node(queue, args, |params| {
                // SAFETY: the template, its nodes and the function are alive, and the driver copies the parameters.
                queue.call(BUILDING, |driver| unsafe {
                    (driver.add_kernel_node)(&mut node, template, after, count, params)
                })
            })?,
            Action::Copy { bytes } => {
                let params = CopyNode::new(args[0].0, args[1].0, bytes);
                // SAFETY: as above.
                queue.call(BUILDING, |driver| unsafe {
                    (driver.add_copy_node)(&mut node, template, after, count, &params, queue.context)
                })?
            }
        }
        if matches!(action, Action::Launch(function) if function.cooperative) {
            // SAFETY: the node is a kernel's, and the value is as large as the driver's union.
            queue.call(BUILDING, |driver| unsafe {
                (driver.set_node_attribute)(node, NodeAttribute::Cooperative, &NodeAttributeValue(1))
            })?;
        }
        self.nodes.push(node);
        Ok(())
    }

    fn differences(&self, batch: &Batch) -> usize {
        self.args.iter().zip(&batch.args).filter(|(old, new)| old != new).count()
    }

    /// Takes on the addresses of a batch of the same shape. Launches that are already queued keep the old ones.
    fn patch(&mut self, batch: &Batch) -> Result<()> {
        let (queue, instance, mut rest) = (&self.queue, self.instance, &mut self.args[..]);
        for ((action, args), &node) in batch.commands().zip(&self.nodes) {
            let old = rest.split_off_mut(..args.len()).expect("the shapes are equal");
            if old == args {
                continue;
            }
            match *action {
                Action::Launch(ref function) => function.with_node(queue, args, |params| {
                    // SAFETY: the node was made from an equal action, and the driver copies the parameters.
                    queue.call(UPDATING, |driver| unsafe { (driver.patch_kernel_node)(instance, node, params) })
                })?,
                Action::Copy { bytes } => {
                    let params = CopyNode::new(args[0].0, args[1].0, bytes);
                    // SAFETY: as above.
                    queue.call(UPDATING, |driver| unsafe {
                        (driver.patch_copy_node)(instance, node, &params, queue.context)
                    })?
                }
            }
            old.copy_from_slice(args);
        }
        Ok(())
    }

    fn launch(&self) -> Result<()> {
        // SAFETY: the instance and its functions are alive, and the device's caller vouches for the buffers.
        self.queue
            .call("launching a graph", |driver| unsafe { (driver.launch_graph)(self.instance, self.queue.stream) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.instance != Handle::default() {
            // SAFETY: nothing launches it again, and the driver lets queued launches finish.
            let _ = self.queue.call(BUILDING, |driver| unsafe { (driver.destroy_instance)(self.instance) });
        }
        if self.template != Handle::default() {
            // SAFETY: nothing uses it or its nodes again.
            let _ = self.queue.call(BUILDING, |driver| unsafe { (driver.destroy_graph)(self.template) });
        }
    }
}

#[derive(Default)]
struct Shape {
    graphs: Vec<Graph>,
    /// Hashes of the latest addresses that no graph had.
    misses: VecDeque<u64>,
    /// The driver would not make a graph of it.
    is_refused: bool,
    uses: u64,
    last_use: u64,
}

impl Shape {
    fn graph(&mut self, queue: &Arc<Queue>, batch: &Batch) -> Result<&Graph> {
        let graph = match self.graphs.iter().position(|graph| graph.args == batch.args) {
            Some(exact) => exact,
            None => self.make_or_patch(queue, batch)?,
        };
        self.uses += 1;
        self.graphs[graph].last_use = self.uses;
        Ok(&self.graphs[graph])
    }

    fn make_or_patch(&mut self, queue: &Arc<Queue>, batch: &Batch) -> Result<usize> {
        let hash = FxBuildHasher.hash_one(&batch.args);
        let (count, recurs) = (self.graphs.len(), self.misses.contains(&hash));
        self.misses.truncate(2 * GRAPHS_PER_SHAPE);
        self.misses.push_front(hash);
        let mut conflicts = conflicts(batch);
        if count == 0 || recurs && count < GRAPHS_PER_SHAPE {
            tracing::trace!("building a graph of {} nodes", batch.actions.len());
            self.graphs.push(Graph::build(queue, batch, &conflicts)?);
            return Ok(count);
        }
        let unused = self.graphs.iter().position(|graph| recurs && self.uses - graph.last_use > PATIENCE);
        let nearest = || (0..count).min_by_key(|&graph| self.graphs[graph].differences(batch));
        let chosen = unused.or_else(nearest).expect("there is a graph");
        let graph = &mut self.graphs[chosen];
        if graph.order.separates(&conflicts) {
            tracing::trace!("patching a graph of {} nodes", batch.actions.len());
            graph.patch(batch)?;
        } else {
            // These addresses reuse memory in another way. A graph that only gains edges soon suits all that come.
            tracing::trace!("building a graph of {} nodes with more edges", batch.actions.len());
            conflicts.iter_mut().zip(&graph.order.ancestors).for_each(|(wanted, old)| *wanted |= old);
            *graph = Graph::build(queue, batch, &conflicts)?;
        }
        Ok(chosen)
    }
}

/// The shapes that were seen last.
#[derive(Default)]
pub struct Graphs {
    shapes: FxHashMap<Vec<Action>, Shape>,
    clock: u64,
}

impl Graphs {
    /// Puts a batch in the stream, in the cheapest way.
    pub fn submit(&mut self, queue: &Arc<Queue>, batch: &Batch) -> Result<()> {
        if batch.actions.len() < MIN_NODES {
            return batch.submit_singly(queue);
        }
        self.clock += 1;
        let Some(shape) = self.shapes.get_mut(&batch.actions) else {
            if self.shapes.len() == MAX_SHAPES {
                let oldest = self.shapes.values().map(|shape| shape.last_use).min();
                self.shapes.retain(|_, shape| Some(shape.last_use) != oldest);
            }
            self.shapes.insert(batch.actions.clone(), Shape { last_use: self.clock, ..Shape::default() });
            return batch.submit_singly(queue);
        };
        shape.last_use = self.clock;
        if !shape.is_refused {
            match shape.graph(queue, batch) {
                Ok(graph) => return graph.launch(),
                Err(error) => tracing::warn!("launching kernels one by one, because {error}"),
            }
            (shape.graphs, shape.is_refused) = (vec![], true);
        }
        batch.submit_singly(queue)
    }

    pub fn forget(&mut self, is_stale: impl Fn(&Action) -> bool) {
        self.shapes.retain(|actions, _| !actions.iter().any(&is_stale));
    }
}
