//! A kernel between lowering and its last pass.
//!
//! Its text is that of the kernel, after a line of the other fields. Those with default values are left out:
//!
//! ```text
//! group=32 active=4096 guard=r5 has_loop private=[m1, m2] tiles=[m2] alternating=[m1: 1]
//! ```

use std::fmt;
use std::str::FromStr;

use frit_ir::text::listed;
use frit_kernel::{Kernel, Mem, Reg, parse};
use frit_types::lex::Lexer;
use frit_types::{Error, Result};

#[derive(Clone, Default)]
pub struct Draft {
    pub kernel: Kernel,
    /// The threads that work on one instance.
    pub group: usize,
    /// How many threads have an instance. They are the first of the grid, and any others fail the `guard`.
    pub active: usize,
    pub guard: Option<Reg>,
    /// Whether it runs a loop of the program, and not only loops over elements.
    pub has_loop: bool,
    /// Whether it is to be a [phase](crate::phases) of a larger kernel, so that no thread may end.
    pub is_phase: bool,
    /// Arrays that nothing reads after the kernel.
    pub private: Vec<Mem>,
    /// Those that start with any contents, so that a loop may carry them although nothing outside it touches them.
    pub lasting: Vec<Mem>,
    /// The shared arrays in which matmuls stage their operands. They cannot be spilled.
    pub tiles: Vec<Mem>,
    pub alternating: Vec<Alternating>,
    /// The arrays that have their barriers already: tiles with several buffers, and those that hold mbarriers.
    pub pipelined: Vec<Mem>,
    /// The shared arrays for which there is no room.
    pub spilled: Vec<Mem>,
    pub history: History,
}

/// For a dump: a draft's text after each step that changed it.
pub type History = Vec<(&'static str, String)>;

/// An array with two halves, which the iterations of a loop take in turn.
#[derive(Clone, Copy)]
pub struct Alternating {
    pub mem: Mem,
    /// How many loops are round its accesses, that one included.
    pub depth: usize,
}

impl Draft {
    pub fn remember(&mut self, step: &'static str) {
        let text = self.to_string();
        if self.history.last().is_none_or(|(_, last)| *last != text) {
            self.history.push((step, text));
        }
    }
}

impl fmt::Display for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "group={} active={}", self.group, self.active)?;
        self.guard.iter().try_for_each(|guard| write!(f, " guard={guard}"))?;
        f.write_str(if self.has_loop { " has_loop" } else { "" })?;
        f.write_str(if self.is_phase { " is_phase" } else { "" })?;
        let alternating = self.alternating.iter().map(|Alternating { mem, depth }| format!("{mem}: {depth}"));
        let lists = [
            ("private", listed(&self.private)),
            ("lasting", listed(&self.lasting)),
            ("tiles", listed(&self.tiles)),
            ("alternating", listed(alternating)),
            ("pipelined", listed(&self.pipelined)),
            ("spilled", listed(&self.spilled)),
        ];
        lists.iter().filter(|(_, list)| !list.is_empty()).try_for_each(|(name, list)| write!(f, " {name}=[{list}]"))?;
        write!(f, "\n{}", self.kernel)
    }
}

impl FromStr for Draft {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut draft, lexer) = (Self::default(), &mut Lexer::new(text));
        let mems = |lexer: &mut Lexer| lexer.list("[", "]", parse::entity);
        let alternating = |lexer: &mut Lexer| {
            let mem = parse::entity(lexer)?;
            lexer.expect(":")?;
            Ok(Alternating { mem, depth: lexer.number()? })
        };
        while lexer.peek() != "kernel" {
            let field = lexer.word("a field")?;
            lexer.eat("=");
            match field {
                "group" => draft.group = lexer.number()?,
                "active" => draft.active = lexer.number()?,
                "guard" => draft.guard = Some(parse::entity(lexer)?),
                "has_loop" => draft.has_loop = true,
                "is_phase" => draft.is_phase = true,
                "private" => draft.private = mems(lexer)?,
                "lasting" => draft.lasting = mems(lexer)?,
                "tiles" => draft.tiles = mems(lexer)?,
                "alternating" => draft.alternating = lexer.list("[", "]", alternating)?,
                "pipelined" => draft.pipelined = mems(lexer)?,
                "spilled" => draft.spilled = mems(lexer)?,
                _ => return Err(Error::Invalid(format!("a draft has no field `{field}`"))),
            }
        }
        Ok(Self { kernel: parse::kernel(lexer)?, ..draft })
    }
}
