//! Each test gives a small program, and the ops that the passes should leave of it. `check` also runs the program on
//! the interpreter before and after, on inputs that include the special values.

mod control;
mod expansions;
mod folds;
mod generated;
mod in_place;
mod loops;
mod routines;

use frit_ir::{Literal, OpKind, Program, Region};
use frit_opt::{PASSES, Pass};
use frit_types::{ArrayType, DType};
use half::{bf16, f16};

/// Checks the results of a program, to the bit, and its outline after every pass but the contraction.
#[track_caller]
fn check(text: &str, expected: &str) -> Program {
    let after = check_values(text);
    assert_eq!(outline(&after.body), expected, "{after}");
    after
}

#[track_caller]
fn check_values(text: &str) -> Program {
    let before = parse(text);
    let passes: Vec<Pass> = PASSES.iter().copied().filter(|pass| pass.name != "contract").collect();
    let after = run(before.clone(), &passes);
    let mut random = Random(1);
    for _ in 0..8 {
        let args: Vec<_> = before.body.params.iter().map(|&param| random.array(&before.types[param])).collect();
        assert_eq!(results(&after, &args), results(&before, &args), "{before}\n{after}");
    }
    after
}

#[track_caller]
fn parse(text: &str) -> Program {
    let program = frit_ir::parse(&format!("program {text}")).unwrap_or_else(|error| panic!("{error}\n{text}"));
    frit_ir::verify(&program).unwrap_or_else(|error| panic!("{error}\n{text}"));
    program
}

/// Runs passes, and checks after each that the IR is valid. From `simplify` on, nothing computes with an empty array.
fn run(program: Program, passes: &[Pass]) -> Program {
    passes.iter().fold(program, |program, pass| {
        let program = (pass.run)(program, &frit_opt::Context::NO_LIBRARIES);
        frit_ir::verify(&program).unwrap_or_else(|error| panic!("{}: {error}\n{program}", pass.name));
        program.body.walk(&mut |op| {
            let is_empty = op.operands.iter().chain(&op.results).any(|&value| program.types[value].elements() == 0);
            let may_be = matches!(op.kind, OpKind::Constant(_) | OpKind::Callback { .. } | OpKind::Routine { .. });
            assert!(!is_empty || may_be || pass.name == "legalize", "{program}");
        });
        program
    })
}

/// The bits of each result, with all NaNs alike.
fn results(program: &Program, args: &[Literal]) -> Vec<Vec<Option<u64>>> {
    let elements = |result: &Literal| {
        let bits = (0..result.bytes.len() / result.dtype.bytes()).map(|position| result.bits(position));
        bits.map(|bits| (!number(result.dtype, bits).is_nan()).then_some(bits)).collect()
    };
    frit_ir::interpret(program, args).unwrap().iter().map(elements).collect()
}

/// The names of the ops but constants, with the regions of loops and branches in braces.
fn outline(region: &Region) -> String {
    let describe = |op: &frit_ir::Op| match op.kind {
        OpKind::While | OpKind::Case => {
            let regions: String = op.regions.iter().map(|region| format!("{{{}}}", outline(region))).collect();
            format!("{}/{}{regions}", op.kind.name(), op.results.len())
        }
        OpKind::Scatter { unique: true, .. } => "unique_scatter".into(),
        OpKind::Callback { id, .. } => format!("callback{id}"),
        _ => op.kind.name().into(),
    };
    region.ops.iter().filter(|op| !matches!(op.kind, OpKind::Constant(_))).map(describe).collect::<Vec<_>>().join(" ")
}

fn count(program: &Program, name: &str) -> usize {
    let mut count = 0;
    program.body.walk(&mut |op| count += usize::from(op.kind.name() == name));
    count
}

fn number(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).into(),
        DType::BF16 => bf16::from_bits(bits as u16).into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::F64 => f64::from_bits(bits),
        _ => dtype.integer(bits) as f64,
    }
}

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % limit
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// Mostly small numbers, which repeat and make good indices, and now and then an extreme one.
    fn array(&mut self, ty: &ArrayType) -> Literal {
        let element = |_| {
            let (small, is_special) = (self.below(8) as i64 - 2, self.below(8) == 0);
            let special = self.pick(&[f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, -0.0]);
            let float = if is_special { special } else { small as f64 * 0.75 };
            match ty.dtype {
                DType::Bool => small as u64 & 1,
                DType::F16 => f16::from_f64(float).to_bits().into(),
                DType::BF16 => bf16::from_f64(float).to_bits().into(),
                DType::F32 => (float as f32).to_bits().into(),
                DType::F64 => float.to_bits(),
                _ if is_special => (1 << (ty.dtype.bits() - 1)) - self.below(2) as u64,
                _ => small as u64,
            }
        };
        Literal::from_bits(ty.dtype, (0..ty.elements()).map(element))
    }
}
