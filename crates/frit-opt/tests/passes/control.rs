use frit_opt::PASSES;

use crate::{check, check_values, count, outline, parse, run};

/// A loop over `%i`, with one more carry `%v` that starts as `%x`.
fn counted(iterations: usize, next: &str) -> String {
    format!(
        "(%x: f32[20], %y: f32[20]) {{
           %n, %r = while(0, %x) (%i, %v) {{ yield lt(%i, {iterations}) }} (%i, %v) {{ yield add(%i, 1), {next} }}
           yield %r, %n
         }}"
    )
}

#[test]
fn short_loops_vanish() {
    check(&counted(0, "exp(%v)"), "");
    check(&counted(3, "exp(%v)"), "exp exp exp");
    check(&counted(20, "exp(%v)"), "while/2{compare}{add exp}");
    check(&counted(20, "%v"), "");
}

#[test]
fn redundant_carries_are_removed() {
    check(
        "(%x: f32[9], %y: f32[9]) {
           %a, %b, %c, %d, %e, %f = while(0, 0, %x, %x, %y, %y) (%i, %j, %u, %v, %fixed, %dead) {
             yield lt(%j, 20)
           } (%i, %j, %u, %v, %fixed, %dead) {
             %kept = select(gt(%u, 0), %fixed, %y)
             yield add(%i, 1), add(%j, 1), add(%v, %fixed), add(%u, %fixed), %kept, exp(%dead)
           }
           yield %c, %d, %e
         }",
        "while/2{compare}{add add}",
    );
}

#[test]
fn carries_that_differ_late_are_kept_apart() {
    let names: Vec<String> = (0..12).map(|n| format!("%v{n}")).collect();
    let (all, shifted) = (names.join(", "), names[..11].join(", "));
    check(
        &format!(
            "(%x: i32[]) {{
               %n, {all} = while(0{}) (%i, {all}) {{ yield lt(%i, 20) }} (%i, {all}) {{
                 yield add(%i, 1), %i, {shifted}
               }}
               yield %v11
             }}",
            ", %x".repeat(12)
        ),
        "while/13{compare}{add}",
    );
}

#[test]
fn a_counter_has_a_range() {
    let wrapped = |limit| {
        let at = format!("select(lt(%i, {limit}), add(%i, 20), %i)");
        counted(20, &format!("dynamic_update_slice(%v, dynamic_slice(%y, {at}): [1], %i)"))
    };
    check(&wrapped(0), "while/2{compare}{add dynamic_slice dynamic_update_slice}");
    check(&wrapped(1), "while/2{compare}{add compare add select dynamic_slice dynamic_update_slice}");
}

#[test]
fn a_condition_bounds_a_carry() {
    let fill = |join, limit| {
        format!(
            "(%x: f32[7], %y: f32[], %p: bool[]) {{
               %n, %r = while(convert(%p): i32, %x) (%i, %v) {{ yield {join}(lt(%i, {limit}), lt(%i, 9)) }} (%i, %v) {{
                 %at = reshape(select(lt(%i, 0), add(%i, 7), %i)): [1]
                 yield add(%i, 1), scatter(%v, %at, %y, collapsed=[0], index_map=[0]) (%old, %new) {{ yield %new }}
               }}
               yield %r
             }}"
        )
    };
    check(&fill("and", 7), "convert while/2{compare}{add reshape dynamic_update_slice}");
    check(&fill("and", 8), "convert while/2{compare}{reshape add unique_scatter}");
    assert_eq!(count(&check_values(&fill("or", 7)), "scatter"), 1);
}

#[test]
fn a_carry_that_wraps_around_has_no_range() {
    check_values(
        "() {
           %n, %m, %r = while(0, 100: i8[], 0) (%i, %j, %sum) { yield lt(%i, 40) } (%i, %j, %sum) {
             yield add(%i, 1), add(%j, 1), add(%sum, convert(lt(%j, 0)): i32)
           }
           yield %m, %r
         }",
    );
}

#[test]
fn branches() {
    let case = |index| {
        format!(
            "(%i: i32[], %x: f32[9]) {{
               %a, %b, %c = case({index}) {{ yield exp(%x), %x, sin(%x) }} {{ yield log(%x), %x, cos(%x) }}
               yield %a, %b
             }}"
        )
    };
    check(&case("0"), "exp");
    check(&case("-1"), "log");
    check(&case("%i"), "case/1{exp}{log}");
}

#[test]
fn invariants_leave_loops_unless_they_grow() {
    check(&counted(20, "add(%v, exp(reverse(%y, dims=[0])))"), "reverse exp while/2{compare}{add add}");
    check(&counted(20, "add(%v, reverse(%y, dims=[0]))"), "while/2{compare}{add reverse add}");
    check(&counted(20, "add(%v, exp(barrier(%y)))"), "while/2{compare}{add barrier exp add}");
    check(&counted(20, "case(%i) { yield exp(%y) } { yield %v }"), "while/2{compare}{add case/1{exp}{}}");
    let outer = "multiply(broadcast(%y, dims=[0]): [20,20], broadcast(%y, dims=[1]): [20,20])";
    check(
        &counted(20, &format!("dot({outer}, %v, left=[1], right=[0])")),
        "while/2{compare}{add broadcast broadcast multiply dot}",
    );
    check(
        &counted(20, &format!("add(%v, reduce({outer}, 0, dims=[0]) with maximum)")),
        "broadcast broadcast multiply reduce while/2{compare}{add add}",
    );
}

#[test]
fn effects_stay_in_order() {
    let program = parse(
        "(%x: f32[9]) {
           %unused = callback(%x, id=1): f32[9]
           %a = callback(%x, id=2, effects=true): f32[9]
           %n = while(0) (%i) { yield lt(%i, 2) } (%i) {
             %b = callback(%x, id=3, effects=true): f32[9]
             yield add(%i, 1)
           }
           %m, %dead = while(0, %x) (%i, %v) { yield lt(%i, 20) } (%i, %v) {
             %c = callback(%x, id=4, effects=true): f32[9]
             yield add(%i, 1), %c
           }
           yield
         }",
    );
    assert_eq!(outline(&run(program, PASSES).body), "callback2 callback3 callback3 while/1{compare}{callback4 add}");
}

#[test]
fn nested_loops_do_not_unroll_without_bound() {
    let mut body = "exp(%v30)".to_string();
    for depth in (1..=30).rev() {
        let (carries, outer) = (format!("(%i{depth}, %v{depth})"), depth - 1);
        body = format!(
            "case(0) {{
               %n{depth}, %r{depth} = while(0, %v{outer}) {carries} {{ yield lt(%i{depth}, 4) }} {carries} {{
                 yield add(%i{depth}, 1), {body}
               }}
               yield %r{depth}
             }}"
        );
    }
    let program = run(parse(&format!("(%v0: f32[9]) {{ yield {body} }}")), PASSES);
    assert_eq!((count(&program, "while"), count(&program, "exp")), (28, 16));
}
