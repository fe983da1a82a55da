//! The printer. It also prints programs that do not verify, since those are the ones that need looking at.

use std::cell::Cell;
use std::fmt::{self, Write};

use frit_types::{ArrayType, BinaryOp, Loc};
use rustc_hash::FxHashMap;

use super::{attributes, listed};
use crate::signature::has_combiner;
use crate::{Op, OpKind, Program, Region, Value};
use frit_types::lex::is_word;

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut printer = Printer { program: self, f, values: FxHashMap::default(), locations: FxHashMap::default() };
        if printer.f.alternate() {
            printer.location_table()?;
        }
        let name = if self.name.chars().all(is_word) { self.name.clone() } else { quoted(&self.name) };
        write!(printer.f, "program {name}")?;
        printer.region(&self.body, 0)?;
        printer.f.write_char('\n')
    }
}

/// The number that each value has in the program's text.
pub fn value_numbers(program: &Program) -> FxHashMap<Value, usize> {
    let numbers = Cell::default();
    let print = |f: &mut fmt::Formatter<'_>| {
        let mut printer = Printer { program, f, values: FxHashMap::default(), locations: FxHashMap::default() };
        printer.region(&program.body, 0).map(|()| numbers.set(printer.values))
    };
    fmt::from_fn(print).to_string();
    numbers.into_inner()
}

struct Printer<'a, 'f> {
    program: &'a Program,
    f: &'a mut fmt::Formatter<'f>,
    /// The numbers under which values and locations are printed.
    values: FxHashMap<Value, usize>,
    locations: FxHashMap<Loc, usize>,
}

impl Printer<'_, '_> {
    fn location_table(&mut self) -> fmt::Result {
        let mut used = Vec::new();
        self.program.body.walk(&mut |op| used.push(op.loc));
        for loc in used {
            if loc == Loc::default() || self.locations.contains_key(&loc) {
                continue;
            }
            let (number, location) = (self.locations.len(), &self.program.locations[loc]);
            let frames = location.frames.iter().map(|frame| {
                format!("{} {} {} {}", quoted(&frame.function), quoted(&frame.file), frame.line, frame.column)
            });
            writeln!(self.f, "@{number} = {} [{}]", quoted(&location.name), listed(frames))?;
            self.locations.insert(loc, number);
        }
        Ok(())
    }

    fn region(&mut self, region: &Region, indent: usize) -> fmt::Result {
        if !region.params.is_empty() || indent == 0 {
            let params = listed(region.params.iter().map(|&value| format!("{}: {}", self.name(value), self.ty(value))));
            write!(self.f, "({params}) ")?;
        }
        self.f.write_str("{\n")?;
        region.ops.iter().try_for_each(|op| self.op(op, indent + 2))?;
        let last = format!("yield {}", listed(self.names(&region.results)));
        write!(self.f, "{:indent$}  {}\n{:indent$}}}", "", last.trim_end(), "")
    }

    fn op(&mut self, op: &Op, indent: usize) -> fmt::Result {
        let results = listed(self.names(&op.results));
        write!(self.f, "{:indent$}{results}{}", "", if results.is_empty() { "" } else { " = " })?;
        let arguments = listed([self.names(&op.operands), attributes::print(&op.kind)].concat());
        match &op.kind {
            OpKind::Constant(literal) => write!(self.f, "{literal}")?,
            OpKind::Compare { direction, .. } => write!(self.f, "{direction}({arguments})")?,
            kind => write!(self.f, "{}({arguments})", kind.name())?,
        }
        match &op.results.iter().map(|&value| self.ty(value)).collect::<Vec<_>>()[..] {
            [ty] => write!(self.f, " : {ty}")?,
            types => write!(self.f, " : ({})", listed(types))?,
        }
        if let Some(number) = self.locations.get(&op.loc) {
            write!(self.f, " @{number}")?;
        }
        if let Some(combiner) = self.plain_combiner(op) {
            return writeln!(self.f, " with {combiner}");
        }
        for region in &op.regions {
            self.f.write_char(' ')?;
            self.region(region, indent)?;
        }
        self.f.write_char('\n')
    }

    /// The binary op that `with` may stand for without losing anything that would be printed.
    fn plain_combiner(&self, op: &Op) -> Option<BinaryOp> {
        let [region] = &op.regions[..] else { return None };
        let [inner @ Op { kind: OpKind::Binary(binary), .. }] = &region.ops[..] else { return None };
        let types = &self.program.types;
        let scalar = ArrayType::scalar(types.get(*op.operands.first()?)?.dtype);
        let plain = has_combiner(&op.kind)
            && (&inner.operands, &inner.results) == (&region.params, &region.results)
            && region.params.iter().chain(&region.results).map(|&value| types.get(value)).eq([Some(&scalar); 3])
            && self.locations.get(&inner.loc) == self.locations.get(&op.loc);
        plain.then_some(*binary)
    }

    fn name(&mut self, value: Value) -> String {
        let next = self.values.len();
        format!("%{}", self.values.entry(value).or_insert(next))
    }

    fn names(&mut self, values: &[Value]) -> Vec<String> {
        values.iter().map(|&value| self.name(value)).collect()
    }

    fn ty(&self, value: Value) -> String {
        self.program.types.get(value).map_or("?".into(), ArrayType::to_string)
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
