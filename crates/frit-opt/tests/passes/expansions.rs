use frit_ir::{Literal, OpKind, Program};
use frit_opt::PASSES;
use frit_types::{BinaryOp, DType};

use crate::{Random, check, check_values, count, number, outline, parse, run};

#[test]
fn sorts_of_any_length_are_stable() {
    for length in [1, 2, 3, 4, 5, 8, 13, 33] {
        let program = check_values(&format!(
            "(%keys: f32[2,{length},3], %data: i32[2,{length},3]) {{
               %a, %b, %c = sort(%data, %keys, iota(dim=1): i32[2,{length},3], dim=1) (%p, %q, %x, %y, %i, %j) {{
                 yield gt(select(eq(%x, 0), 0, %x), select(eq(%y, 0), 0, %y), total=true)
               }}
               yield %a, %b, %c
             }}"
        ));
        assert_eq!((count(&program, "sort"), count(&program, "while")), (0, usize::from(length > 8)));
    }
}

#[test]
fn positions_are_carried_only_if_ties_can_be_told_apart() {
    let carries = |test: &str| {
        let program = check_values(&format!("(%v: i32[21]) {{ yield sort(%v, dim=0) (%x, %y) {{ yield {test} }} }}"));
        program.body.ops.iter().find(|op| op.kind == OpKind::While).unwrap().results.len()
    };
    assert_eq!(carries("lt(%x, %y)"), 2);
    assert_eq!(carries("lt(abs(%x), abs(%y))"), 3);
}

#[test]
fn a_sort_whose_comparator_is_no_order_still_permutes() {
    let program = run(parse("(%v: f32[21]) { yield sort(%v, dim=0) (%x, %y) { yield le(%x, %y) } }"), PASSES);
    let input = Random(5).array(&program.types[program.body.params[0]]);
    let output = frit_ir::interpret(&program, std::slice::from_ref(&input)).unwrap().remove(0);
    let [input, output] = [input, output].map(|array| {
        let mut bits: Vec<u64> = (0..21).map(|position| array.bits(position)).collect();
        bits.sort_unstable();
        bits
    });
    assert_eq!(input, output);
}

/// Two well-conditioned matrices, with NaN wherever `is_read` does not hold.
fn triangles(order: usize, is_read: impl Fn(usize, usize) -> bool) -> Literal {
    let mut random = Random(7);
    let entry = |position| match (position / order % order, position % order) {
        (row, column) if !is_read(row, column) => f64::NAN,
        (row, column) if row == column => 2.0 + random.below(100) as f64 / 100.0,
        _ => (random.below(200) as f64 / 100.0 - 1.0) / order as f64,
    };
    Literal::from_bits(DType::F64, (0..2 * order * order).map(entry).map(f64::to_bits))
}

#[track_caller]
fn check_close(text: &str, args: &[Literal]) -> Program {
    let before = parse(text);
    let after = run(before.clone(), PASSES);
    assert_eq!(count(&after, "cholesky") + count(&after, "triangular_solve"), 0);
    let [mut expected, mut actual] = [&before, &after].map(|program| frit_ir::interpret(program, args).unwrap());
    assert_eq!(expected[1..], actual[1..], "{text}");
    let (expected, actual) = (expected.remove(0), actual.remove(0));
    for position in 0..expected.bytes.len() / 8 {
        let [x, y] = [&expected, &actual].map(|result| number(DType::F64, result.bits(position)));
        assert!((x - y).abs() <= 1e-13 || (x.is_nan() && y.is_nan()), "{x} and {y} at {position} of {text}");
    }
    after
}

#[test]
fn cholesky_reads_one_triangle() {
    for (order, loops) in [(1, 0), (2, 0), (5, 0), (9, 1), (65, 1), (75, 2)] {
        for lower in [true, false] {
            let a = triangles(order, |row, column| row == column || (row > column) == lower);
            let program =
                check_close(&format!("(%a: f64[2,{order},{order}]) {{ yield cholesky(%a, lower={lower}) }}"), &[a]);
            assert_eq!(count(&program, "while"), loops);
        }
    }
}

#[test]
fn a_pivot_of_zero_gives_nans() {
    for order in [3, 12] {
        let ones = Literal::from_bits(DType::F64, [1f64.to_bits()]);
        check_close(&format!("(%a: f64[{order},{order}]) {{ yield cholesky(%a, lower=true) }}"), &[ones]);
    }
}

#[test]
fn triangular_solves_of_every_kind() {
    for (order, loops) in [(1, 0), (2, 0), (4, 0), (11, 1), (75, 2)] {
        for flags in 0..16 {
            let [left, lower, unit, transpose] = [1, 2, 4, 8].map(|bit| flags & bit != 0);
            let a = triangles(order, |row, column| if row == column { !unit } else { (row > column) == lower });
            let b = Literal::from_bits(DType::F64, (0..6 * order).map(|n| (n as f64).sin().to_bits()));
            let sides = if left { format!("{order},3") } else { format!("3,{order}") };
            let how = format!("left={left}, lower={lower}, unit_diagonal={unit}, transpose={transpose}");
            let text =
                format!("(%a: f64[2,{order},{order}], %b: f64[2,{sides}]) {{ yield triangular_solve(%a, %b, {how}) }}");
            let program = check_close(&text, &[a, b]);
            assert_eq!(count(&program, "while"), loops);
            assert!(order > 4 || count(&program, "select") + count(&program, "dynamic_slice") == 0);
        }
    }
}

#[test]
fn lu_of_every_shape() {
    for (m, n, loops) in [(1, 1, 0), (2, 2, 0), (5, 3, 0), (3, 8, 0), (12, 9, 1), (9, 20, 2), (66, 65, 2), (3, 0, 0)] {
        let mut random = Random(3);
        // The third column of each matrix is zero, and has no pivot.
        let entry = |at: usize| if at % n == 2 { 0.0 } else { random.below(1 << 20) as f64 / 8e6 - 0.06 };
        let a = Literal::from_floats(DType::F64, (0..2 * m * n).map(entry));
        let text = format!("(%a: f64[2,{m},{n}]) {{ %lu, %pivots, %rows = lu(%a) yield %lu, %pivots, %rows }}");
        let program = check_close(&text, &[a]);
        assert_eq!((count(&program, "lu"), count(&program, "while")), (0, loops));
        assert!(loops > 0 || count(&program, "gather") == 0);
    }
}

#[test]
fn a_large_factorisation_is_a_few_loops() {
    let loops = |text: &str| count(&run(parse(text), PASSES), "while");
    // Each of two panels loops over blocks, and each block over its columns.
    assert_eq!(loops("(%a: f32[2048,2048]) { yield cholesky(%a, lower=true) }"), 4);
    // A large batch has eight panels, which loop over their columns.
    assert_eq!(loops("(%a: f32[64,2048,2048]) { yield cholesky(%a, lower=true) }"), 8);
    // One loop inverts the diagonal blocks, and another goes through them.
    assert_eq!(loops("(%a: f32[2048,2048]) { yield triangular_solve(%a, %a, left=true, lower=true) }"), 2);
}

/// A scatter of rows, with a batch dimension.
fn scatter(dtype: &str, index_type: &str, updates: usize, combiner: &str) -> String {
    format!(
        "(%x: {dtype}[2,5,3], %i: {index_type}[{updates},2,1], %u: {dtype}[{updates},2,3]) {{
           yield scatter(%x, %i, %u, window_dims=[2], collapsed=[1], index_map=[1], array_batch=[0], index_batch=[1])
             {combiner}
         }}"
    )
}

const OVERWRITE: &str = "(%old, %new) { yield %new }";

/// Whether each scatter is unique, or has a combiner for which devices have atomics.
fn is_parallel(program: &Program) -> bool {
    use BinaryOp::*;
    program.body.ops.iter().filter(|op| matches!(op.kind, OpKind::Scatter { unique: false, .. })).all(|op| {
        let dtype = program.types[op.results[0]].dtype;
        let atomic: &[_] = if dtype.is_float() { &[Add] } else { &[Add, Maximum, Minimum, And, Or, Xor] };
        let step = op.regions[0].ops.first().map(|step| &step.kind);
        dtype.bits() >= 32 && matches!(step, Some(OpKind::Binary(op)) if atomic.contains(op))
    })
}

#[test]
fn tiny_scatters_become_selects() {
    for combiner in [OVERWRITE, "with subtract"] {
        assert_eq!(count(&check_values(&scatter("f32", "i32", 3, combiner)), "scatter"), 0);
    }
}

#[test]
fn large_scatters_become_parallel() {
    for index_type in ["i32", "u8", "u64"] {
        let program = check_values(&scatter("f32", index_type, 20, OVERWRITE));
        assert!(is_parallel(&program) && outline(&program.body).ends_with("unique_scatter"), "{program}");
    }
    for (dtypes, ops) in [
        (&["f32", "f64", "bf16"][..], &["maximum", "minimum"][..]),
        (&["i8", "u16"], &["add", "subtract", "maximum", "minimum", "xor"]),
        (&["bool"], &["add", "multiply", "xor"]),
        (&["f16", "f32"], &["add", "subtract"]),
    ] {
        for (dtype, op) in dtypes.iter().flat_map(|dtype| ops.iter().map(move |op| (dtype, op))) {
            let program = check_values(&scatter(dtype, "i32", 20, &format!("with {op}")));
            assert!(is_parallel(&program), "{program}");
        }
    }
    check(&scatter("f32", "i32", 20, "with add"), "scatter");
    check(&scatter("f32", "i32", 20, "with multiply"), "scatter");
}
