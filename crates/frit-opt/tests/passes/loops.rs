use frit_ir::{Literal, OpKind, Program};
use frit_opt::PASSES;
use frit_types::DType;

use crate::{check, check_values, count, outline, parse, run};

/// For each loop, whether its condition is a mask.
fn masks(program: &Program) -> Vec<bool> {
    let mut found = Vec::new();
    program.body.walk(&mut |op| {
        let is_mask = || program.types[op.regions[0].results[0]].rank() > 0;
        found.extend((op.kind == OpKind::While).then(is_mask));
    });
    found
}

/// A loop as `vmap` writes it, with a count of the iterations. `%m` is `test`, and `%v` becomes `next`.
fn mapped(test: &str, next: &str, results: &str) -> String {
    format!(
        "(%x: i8[3], %y: f32[3,3]) {{
           %n, %a, %b = while(0, %x, %y) (%k, %i, %v) {{
             yield and(reduce({test}, false, dims=[0]) with or, lt(%k, 9))
           }} (%k, %i, %v) {{
             %m = {test}
             yield add(%k, 1), select(%m, add(%i, 1), %i), {next}
           }}
           yield {results}
         }}"
    )
}

const MASKED: &str = "select(broadcast(%m, dims=[1]): [3,3], sin(%v), %v)";

#[test]
fn instances_are_freed() {
    for test in ["lt(%i, 4)", "not(eq(%i, 4))"] {
        let program = check_values(&mapped(test, MASKED, "%a, %b"));
        assert_eq!((masks(&program), count(&program, "reduce")), (vec![true], 0), "{program}");
    }
}

#[test]
fn instances_stay_together_unless_idle_ones_change_nothing() {
    let together = |test, next, results| assert_eq!(masks(&check_values(&mapped(test, next, results))), [false]);
    together("lt(%i, 4)", MASKED, "%n, %b");
    together("lt(%i, 4)", "sin(%v)", "%b");
    together("lt(%i, 4)", "select(broadcast(reverse(%m, dims=[0]), dims=[1]): [3,3], sin(%v), %v)", "%b");
    together("lt(%i, reverse(%i, dims=[0]))", MASKED, "%b");
    together("lt(%i, broadcast(convert(%k): i8): [3])", MASKED, "%b");
}

#[test]
fn a_carry_is_a_twin_only_if_it_always_equals_the_mask() {
    let twin = |first: &str, next: &str| {
        masks(&check_values(&format!(
            "(%x: i8[3]) {{
               %n, %q, %r = while(0, {first}, %x) (%k, %p, %i) {{
                 yield and(reduce(lt(%i, 4), false, dims=[0]) with or, lt(%k, 9))
               }} (%k, %p, %i) {{
                 %j = add(%i, 1)
                 yield add(%k, 1), {next}, select(%p, %j, %i)
               }}
               yield %q, %r
             }}"
        )))
    };
    assert_eq!(twin("lt(%x, 4)", "and(%p, lt(%j, 4))"), [true]);
    assert_eq!(twin("lt(%x, 5)", "and(%p, lt(%j, 4))"), [false]);
    assert_eq!(twin("lt(%x, 4)", "and(%p, lt(%j, 3))"), [false]);
    assert_eq!(twin("lt(%x, 4)", "lt(%j, 4)"), [false]);
}

#[test]
fn a_loop_is_split_where_a_flag_has_fallen() {
    let flagged = |next: &str| {
        check_values(&format!(
            "(%x: i8[3], %f: bool[3]) {{
               %n, %g, %r = while(convert(reshape(slice(%x): [1]): []): i32, %f, %x) (%k, %up, %i) {{ yield lt(%k, 9) }} (%k, %up, %i) {{
                 %any = broadcast(reduce(%up, false, dims=[0]) with or): [3]
                 yield add(%k, 1), {next}(%up, lt(%i, 4)), select(%any, add(%i, 1), multiply(%i, 3))
               }}
               yield %g, %r
             }}"
        ))
    };
    let falling = flagged("and");
    assert!(outline(&falling.body).ends_with("while/2{compare}{add multiply}"), "{falling}");
    assert_eq!(count(&flagged("xor"), "while"), 1);
}

#[test]
fn a_guard_goes_if_it_only_saves_work() {
    let guarded = |taken: &str, next: &str| {
        let case = format!(
            "case(convert(reduce(lt(%i, 2), false, dims=[0]) with or): i32) {{ yield %v }} {{ yield {taken} }}"
        );
        count(&check_values(&mapped("lt(%i, 4)", &next.replace("CASE", &case), "%b")), "case")
    };
    let choose = |new| format!("select(broadcast(lt(%i, 2), dims=[0]): [3,3], {new}, %v)");
    assert_eq!(guarded("sin(%v)", &choose("CASE")), 0);
    assert_eq!(guarded(&choose("sin(%v)"), "CASE"), 0);
    assert_eq!(guarded("sin(%v)", "CASE"), 1);
}

#[test]
fn the_first_of_several_counters_ends_a_loop() {
    check(
        "(%x: f32[9]) {
           %a, %b, %r = while(0, 5, %x) (%i, %j, %v) { yield and(lt(%i, 7), lt(%j, 7)) } (%i, %j, %v) {
             yield add(%i, 1), add(%j, 1), exp(%v)
           }
           yield %a, %b, %r
         }",
        "exp exp",
    );
}

#[test]
fn selects_sink_into_updates() {
    let rows = "collapsed=[1], index_map=[1], array_batch=[0], index_batch=[0]";
    let program = |result: &str| {
        let text = format!("(%b: f32[3,40], %m: bool[3], %i: u8[3,1], %k: i32[], %v: f32[3]) {{ yield {result} }}");
        let program = check_values(&text);
        program.body.walk(&mut |op| assert!(op.kind != OpKind::Select || program.types[op.results[0]].elements() == 3));
        program
    };
    let set = |new: &str| format!("scatter(%b, %i, {new}, {rows}, unique=true) (%old, %new) {{ yield %new }}");
    let add = format!("scatter(%b, %i, %v, {rows}) with add");
    let slice = "dynamic_update_slice(%b, reshape(%v): [3,1], 0, %k)";
    let shared =
        "scatter(%b, reshape(%k): [1], %v, window_dims=[0], collapsed=[1], index_map=[1]) (%old, %new) { yield %new }";
    for (one, other) in [(&*set("%v"), "%b"), ("%b", &add), (slice, "%b"), (slice, &add), (shared, &set("%v"))] {
        program(&format!("select(broadcast(%m, dims=[0]): [3,40], {one}, {other})"));
    }
    assert_eq!(count(&program(&set(&format!("select(%m, %v, gather(%b, %i, {rows}): [3])"))), "gather"), 0);
}

#[test]
fn a_rare_callback_leaves_its_loop() {
    let program = parse(
        "(%x: i32[]) {
           %r = while(%x) (%v) { yield lt(%v, 100) } (%v) {
             yield case(convert(eq(%v, 50)): i32) { yield add(%v, 2) } { yield callback(%v, id=1, effects=true): i32[] }
           }
           yield %r
         }",
    );
    let program = run(program, PASSES);
    assert!(
        outline(&program.body).starts_with("while/2{compare not and}{compare or add} convert case/1{}{while"),
        "{program}"
    );
    let from = |x: u64| frit_ir::interpret(&program, &[Literal::from_bits(DType::I32, [x])]);
    assert_eq!(from(1).unwrap()[0].bits(0), 101);
    // The interpreter refuses the callback, which shows that it is reached.
    assert!(from(2).is_err());
}

#[test]
fn only_a_stack_that_is_wholly_overwritten_loses_its_fill() {
    let is_undefined = |iterations: usize, at: &str, layer: &str| {
        let program = check_values(&format!(
            "(%x: f32[1,2]) {{
               %n, %r = while(0, 7: f32[12,2]) (%i, %s) {{ yield lt(%i, {iterations}) }} (%i, %s) {{
                 yield add(%i, 1), dynamic_update_slice(%s, {layer}, {at}, 0)
               }}
               yield %r
             }}"
        ));
        assert_eq!(frit_ir::parse(&program.to_string()).unwrap().to_string(), program.to_string());
        program.body.ops.iter().any(|op| matches!(&op.kind, OpKind::Constant(literal) if literal.is_undefined()))
    };
    assert!(is_undefined(12, "%i", "%x") && is_undefined(12, "subtract(11, %i)", "%x"));
    assert!(!is_undefined(11, "%i", "%x") && !is_undefined(12, "add(%i, 1)", "%x"));
    assert!(!is_undefined(12, "%i", "exp(dynamic_slice(%s, %i, 0): [1,2])"));
}
