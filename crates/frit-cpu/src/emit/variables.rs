//! Variables in SSA form. The block where a branch joins or a loop starts has a parameter for each that is set inside.

use cranelift_entity::EntitySet;
use frit_kernel::{Reg, Stmt, Var, walk};

use super::Emitter;
use crate::vector::{Block, Edge, Type, Value};

/// A block that several edges lead to, and the variables that they pass.
pub struct Join {
    block: Block,
    vars: Vec<Var>,
}

impl Emitter<'_> {
    /// A variable's scalar if it has a pattern, and else its vector. It is zero until it is set.
    pub fn read(&mut self, var: Var) -> Value {
        let ty = Type { lane: self.kernel.vars[var], is_vector: self.analysis.vars[var].pattern.is_none() };
        self.variables[var].unwrap_or_else(|| self.b.constant(ty, 0))
    }

    pub fn set(&mut self, var: Var, value: Reg) {
        let facts = self.analysis.vars[var];
        let mut new = if facts.pattern.is_some() { self.scalar(value) } else { self.vector(value) };
        if self.mask.depth > facts.masks {
            let (active, old) = (self.active_vector(), self.read(var));
            new = self.b.select(active, new, old);
        }
        self.variables[var] = Some(new);
    }

    /// A join for what these statements set, but for the variables that live only inside them.
    pub fn join(&mut self, lists: [&[Stmt]; 2]) -> Join {
        let (mut vars, mut seen) = (vec![], EntitySet::new());
        for stmts in lists {
            walk(stmts, &mut |stmt| {
                if let Stmt::Set(var, _) = *stmt
                    && (self.variables[var].is_some() || self.analysis.unscoped.contains(var))
                    && seen.insert(var)
                {
                    vars.push(var);
                }
            });
        }
        Join { block: self.b.block(), vars }
    }

    /// An edge that passes what the variables hold now.
    pub fn edge(&mut self, join: &Join) -> Edge {
        Edge { to: join.block, args: join.vars.iter().map(|&var| self.read(var)).collect() }
    }

    /// Makes the join's variables hold these values.
    pub fn restore(&mut self, join: &Join, values: &[Value]) {
        join.vars.iter().zip(values).for_each(|(&var, &value)| self.variables[var] = Some(value));
    }

    /// Jumps to a join, and goes on there. `extra` is passed after the variables, and its parameter is returned.
    pub fn arrive(&mut self, join: &Join, extra: Option<Value>) -> Option<Value> {
        let mut edge = self.edge(join);
        edge.args.extend(extra);
        let params = self.b.follow(edge.to, &edge.args);
        self.restore(join, &params);
        params.get(join.vars.len()).copied()
    }
}
