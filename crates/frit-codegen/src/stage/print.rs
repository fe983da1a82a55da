//! Stages as text, one to a line:
//!
//! ```text
//! %9: f32[64] = reduce over [64 | 128], 12 instructions, reads %3[d0, d1], %5[_]
//! ```
//!
//! The dimensions after the bar are reduced. A read names the dimension of that space which is each of its indices.
//! `_` is any other index, and `[...]?` a place that depends on data.

use std::fmt::{self, Display, Formatter};

use frit_ir::text::listed;
use frit_ir::{Program, Value};
use rustc_hash::FxHashMap;

use super::{Read, Stage};
use crate::graph::{Graph, is_view};

/// Calls values what the text of the program does. Those that the planner has added get a `+`.
pub struct Printer<'p> {
    pub graph: &'p Graph<'p>,
    numbers: FxHashMap<Value, usize>,
    first_added: usize,
}

impl<'p> Printer<'p> {
    pub fn new(graph: &'p Graph<'p>, original: &Program) -> Self {
        Self { graph, numbers: frit_ir::text::value_numbers(original), first_added: original.types.len() }
    }

    pub fn name(&self, value: Value) -> String {
        match self.numbers.get(&value) {
            Some(number) => format!("%{number}"),
            None => format!("%+{}", (value.as_u32() as usize).saturating_sub(self.first_added)),
        }
    }

    pub fn names<'v>(&self, values: impl IntoIterator<Item = &'v Value>) -> String {
        listed(values.into_iter().map(|&value| self.name(value)))
    }

    /// The stage and all inside it. `remark` gives the end of each one's line.
    pub fn stage(
        &self,
        f: &mut Formatter,
        depth: usize,
        stage: &Stage,
        remark: &dyn Fn(&Stage) -> String,
    ) -> fmt::Result {
        let results =
            stage.op.results.iter().map(|&value| format!("{}: {}", self.name(value), self.graph.types[value]));
        let mut text = format!("{} = {}", listed(results), stage.op.kind.name());
        if stage.bodies.is_empty() {
            let (kept, reduced) = stage.space.split_at(stage.kept);
            let reduced = if reduced.is_empty() { String::new() } else { format!(" | {}", listed(reduced)) };
            text += &format!(" over [{}{reduced}], {} instructions", listed(kept), stage.cost());
        }
        if !stage.transfers.is_empty() {
            text += &format!(", takes {}", self.names(stage.transfers.iter().map(|transfer| &transfer.value)));
        }
        if !stage.reads.is_empty() {
            text += &format!(", reads {}", listed(stage.reads.iter().map(|read| self.read(read))));
        }
        line(f, depth, text + &remark(stage))?;
        for body in &stage.bodies {
            line(f, depth + 1, format_args!("({}) {{", self.names(&body.region.params)))?;
            for inner in body.stages.iter().filter(|inner| !is_view(&inner.op.kind)) {
                self.stage(f, depth + 2, inner, remark)?;
            }
            line(f, depth + 1, format_args!("}} -> ({})", self.names(&body.region.results)))?;
        }
        Ok(())
    }

    fn read(&self, read: &Read) -> String {
        let indices = read.dims.iter().map(|dim| dim.map_or("_".into(), |dim| format!("d{dim}")));
        format!("{}[{}]{}", self.name(read.value), listed(indices), if read.dynamic { "?" } else { "" })
    }
}

pub fn line(f: &mut Formatter, depth: usize, text: impl Display) -> fmt::Result {
    writeln!(f, "{:indent$}{text}", "", indent = 2 * depth)
}
