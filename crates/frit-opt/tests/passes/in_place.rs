//! Random loops that touch a few windows of a large carry, in every order and under every kind of choice.

use std::fmt::Write;

use frit_ir::{OpKind, Program};

use crate::{Random, check_values};

/// Long enough for forwarding to pay, while the indices are small and so meet often.
const ROWS: usize = 3000;

struct Generator {
    random: Random,
    /// Whether each of the two columns is an instance with indices of its own, as under `vmap`.
    is_mapped: bool,
    names: usize,
    /// Values of the shape of a row, and of the carry.
    rows: Vec<String>,
    versions: Vec<String>,
}

impl Generator {
    fn define(&mut self, text: &mut String, op: String) -> String {
        self.names += 1;
        writeln!(text, "%v{} = {op}", self.names).unwrap();
        format!("%v{}", self.names)
    }

    fn index(&mut self) -> String {
        self.random.pick(&["%k", "%i", "add(%k, %i)", "subtract(%j, %k)", "2: i32[]"]).into()
    }

    fn indexing(&mut self) -> (String, &'static str) {
        let start = format!("broadcast({}): [2,1]", self.index());
        match self.is_mapped {
            true => (format!("add({start}, %own)"), "collapsed=[0], index_map=[0], array_batch=[1], index_batch=[0]"),
            false => (format!("reshape({}): [1]", self.index()), "window_dims=[0], collapsed=[0], index_map=[0]"),
        }
    }

    fn read(&mut self, text: &mut String) {
        let array = self.random.pick(&self.versions);
        let row = match self.random.below(5) {
            0 => format!("reshape(slice({array}, starts=[1, 1], strides=[2, 1]): [2,1]): [2]"),
            1 => format!("reshape(dynamic_slice({array}, {}, %j): [2,1]): [2]", self.index()),
            2 => format!("reshape(dynamic_slice({array}, {}, %j): [1,2]): [2]", self.index()),
            _ => {
                let (indices, indexing) = self.indexing();
                format!("gather({array}, {indices}, {indexing}): [2]")
            }
        };
        let row = self.define(text, row);
        self.rows.push(row);
    }

    fn update(&mut self, array: &str) -> String {
        let row = self.random.pick(&self.rows);
        match self.random.below(4) {
            0 => format!("dynamic_update_slice({array}, reshape({row}): [1,2], {}, %j)", self.index()),
            1 => format!("dynamic_update_slice({array}, reshape({row}): [2,1], {}, %j)", self.index()),
            _ => {
                let (indices, indexing) = self.indexing();
                let combiner = self.random.pick(&["with add", "with maximum", "(%a, %b) { yield %b }"]);
                format!("scatter({array}, {indices}, {row}, {indexing}) {combiner}")
            }
        }
    }

    fn mask(&mut self) -> String {
        let row = self.random.pick(&self.rows);
        match self.is_mapped {
            true => format!("broadcast(gt({row}, 0.0), dims=[1]): [{ROWS},2]"),
            false => format!("broadcast(lt({}, 2)): [{ROWS},2]", self.index()),
        }
    }

    /// Adds a version that is made of the latest.
    fn step(&mut self, text: &mut String, may_branch: bool) {
        (0..self.random.below(2)).for_each(|_| self.read(text));
        let (latest, other) = (self.versions[self.versions.len() - 1].clone(), self.random.pick(&self.versions));
        let zeros = format!("0.0: f32[{ROWS},2]");
        let op = match self.random.below(7) {
            0 => format!("select({}, {}, {other})", self.mask(), self.update(&latest)),
            1 => format!("{}({latest}, {})", self.random.pick(&["add", "add", "subtract"]), self.update(&zeros)),
            2 => format!(
                "add(pad(reshape({}): [1,2], 0.0, low=[1, 0]): [{ROWS},2], {latest})",
                self.random.pick(&self.rows)
            ),
            3 => {
                let mask = self.mask();
                let taken = self.update(&format!("select({mask}, {latest}, {zeros})"));
                format!("add(select({mask}, {zeros}, {latest}), {taken})")
            }
            4 if may_branch => {
                let mut op = format!("case({})", self.index());
                for _ in 0..2 + self.random.below(2) {
                    let (rows, versions, mut branch) = (self.rows.clone(), self.versions.clone(), String::new());
                    (0..self.random.below(2)).for_each(|_| self.step(&mut branch, false));
                    write!(op, " {{ {branch} yield {} }}", self.versions[self.versions.len() - 1]).unwrap();
                    (self.rows, self.versions) = (rows, versions);
                }
                op
            }
            _ => self.update(&latest),
        };
        let version = self.define(text, op);
        self.versions.push(version);
    }
}

fn program(seed: u64) -> String {
    let (rows, versions) = (vec!["%row".into()], vec!["%t".into()]);
    let mut generator = Generator { random: Random(seed), is_mapped: seed % 2 == 1, names: 0, rows, versions };
    let mut body = String::new();
    (0..1 + generator.random.below(3)).for_each(|_| generator.step(&mut body, true));
    generator.read(&mut body);
    let (next, row) = (generator.versions.pop().unwrap(), generator.rows.pop().unwrap());
    format!(
        "(%x: f32[{ROWS},2], %first: f32[2], %i: i32[], %j: i32[], %own: i32[2,1], %n: i32[]) {{
           %count, %table, %last = while(0, %x, %first) (%k, %t, %row) {{ yield lt(%k, minimum(%n, 4)) }} (%k, %t, %row) {{
             {body} yield add(%k, 1), {next}, {row}
           }}
           yield %table, %last
         }}"
    )
}

/// Whether the loop does nothing to its whole carry, and reads no version that it has updated.
fn is_in_place(program: &Program) -> bool {
    let (mut updated, mut found) = (vec![], true);
    for op in program.body.ops.iter().filter(|op| op.kind == OpKind::While).flat_map(|op| &op.regions[1].ops) {
        let is_update = matches!(op.kind, OpKind::DynamicUpdateSlice | OpKind::Scatter { .. } | OpKind::Case);
        op.for_each_use(&mut |value| found &= !updated.contains(&value));
        found &= is_update
            || matches!(op.kind, OpKind::Reshape | OpKind::Broadcast { .. })
            || program.types[op.results[0]].elements() < ROWS;
        updated
            .extend(op.operands.first().copied().filter(|&array| is_update && program.types[array].elements() >= ROWS));
    }
    found
}

#[test]
fn a_loop_touches_only_its_windows_and_keeps_every_bit() {
    for seed in 0..60 {
        let after = check_values(&program(seed));
        assert!(is_in_place(&after), "{}\n{after}", program(seed));
    }
}
