//! The transformations of traced bodies.
//!
//! Each reads a [`Body`] and binds new nodes in the open frame. All they bind is primitives, so they compose to any
//! order. A primitive has one rule in [`linearise`] and one in [`batch`]; a linear one has a third in [`transpose`],
//! which makes reverse mode out of forward mode. Nodes that a transformation's inputs do not [`reach`] are copied.

mod batch;
mod linearise;
mod reach;
mod transpose;

use rustc_hash::FxHashMap;

pub use self::batch::batch;
pub use self::linearise::linearise;
pub use self::transpose::Pullback;
use crate::trace::{self, Body, Id, Node, Value, types};

/// What stands for each value of the body that is being read. A captured value stands for itself.
#[derive(Clone, Default)]
struct Env(FxHashMap<Id, Value>);

impl Env {
    fn get(&self, old: &Value) -> Value {
        self.0.get(&old.id).unwrap_or(old).clone()
    }

    fn get_all<'a>(&self, old: impl IntoIterator<Item = &'a Value>) -> Vec<Value> {
        old.into_iter().map(|old| self.get(old)).collect()
    }

    fn set<'a>(&mut self, old: impl IntoIterator<Item = &'a Value>, new: impl IntoIterator<Item = Value>) {
        self.0.extend(old.into_iter().map(|old| old.id).zip(new));
    }

    fn copy(&mut self, node: &Node) {
        trace::set_site(node.site);
        let copy_body = |body: &Body| trace::body(&types(&body.params), |params| self.run(body, params));
        let bodies = node.bodies.iter().map(copy_body).collect();
        let results = trace::bind(node.prim.clone(), self.get_all(&node.operands), bodies, types(&node.results));
        self.set(&node.results, results);
    }

    fn run(&mut self, body: &Body, arguments: Vec<Value>) -> Vec<Value> {
        self.set(&body.params, arguments);
        body.nodes.iter().for_each(|node| self.copy(node));
        self.get_all(&body.results)
    }
}

/// What each operand of a loop or branch is passed to: a parameter of the last body, or else nothing but the node.
fn receivers(node: &Node) -> &[Value] {
    node.bodies.last().map(|body| &body.params).filter(|params| !params.is_empty()).unwrap_or(&node.operands)
}

/// Stands in for the results of a node that cannot be transformed, so that later mistakes are found too.
fn refuse(node: &Node, why: &str) -> Vec<Value> {
    trace::fail_at(node.site, why);
    node.results.iter().map(|result| Value::zeros(&result.ty)).collect()
}
