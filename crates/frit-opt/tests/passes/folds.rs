use frit_ir::OpKind;
use frit_opt::PASSES;

use crate::{check, outline, parse, run};

#[test]
fn identities_hold_for_every_input() {
    check("(%x: f32[9]) { yield multiply(1, add(subtract(divide(%x, 1), 0), -0.0)), maximum(%x, -inf) }", "");
    check("(%x: f32[9]) { yield add(%x, 0), multiply(%x, 0), subtract(%x, %x) }", "add multiply subtract");
    check("(%x: f32[9], %i: i32[9]) { yield eq(%x, %x), eq(%i, %i), add(%i, 0), xor(%i, %i) }", "compare");
    check("(%p: bool[9]) { yield and(%p, true), or(%p, true), add(%p, false), not(not(%p)) }", "");
    check("(%x: f32[9]) { yield divide(%x, 4), divide(%x, 3), divide(%x, 0x00000001) }", "multiply divide divide");
    check("(%i: i8[9]) { yield add(add(%i, 100), 100) }", "add");
}

#[test]
fn selects() {
    check("(%p: bool[9], %x: f32[9]) { yield select(%p, %x, %x), select(true: bool[9], %x, exp(%x)) }", "");
    check("(%p: bool[9], %x: f32[9], %y: f32[9]) { yield select(not(%p), select(%p, 1, %x), %y) }", "select");
    check("(%p: bool[9]) { yield ne(convert(%p): i32, 0), select(%p, true: bool[9], false: bool[9]) }", "");
}

#[test]
fn only_exact_powers_are_simplified() {
    check("(%x: f32[20]) { yield power(%x, 0), power(%x, 1), power(%x, 2), power(%x, -1) }", "multiply divide");
    check("(%x: f32[9], %i: i32[9]) { yield power(%x, 0.5), power(%x, 3), power(%i, -1) }", "power power power");
}

#[test]
fn conversions_that_lose_something_stay() {
    check("(%x: f32[9]) { yield convert(convert(convert(%x): f32): bf16): f32 }", "convert convert");
    check("(%i: i32[9]) { yield convert(convert(%i): i64): i32, bitcast(bitcast(%i): f32): i32 }", "");
    check("(%i: i32[9]) { yield convert(convert(%i): u32): i64 }", "convert convert");
}

#[test]
fn small_exact_constants_are_folded() {
    check("() { yield convert(eq(iota(dim=0): i32[4,4], iota(dim=1): i32[4,4])): f32, sqrt(2: f32[]) }", "");
    check("() { yield add(transpose(1: f32[300,200], permutation=[1,0]), 2) }", "");
    check("() { yield exp(1: f32[300]) }", "exp broadcast");
    check("() { yield multiply(iota(dim=0): i32[300], 3) }", "iota multiply");
}

#[test]
fn twins_are_merged() {
    check("(%x: f32[9], %y: f32[9]) { yield add(%x, %y), add(%y, %x) }", "add");
    let sum = "reduce(%x, 0, dims=[0]) with add";
    check(&format!("(%x: f32[9]) {{ yield {sum}, {sum}, reduce(%x, 0, dims=[0]) with maximum }}"), "reduce reduce");
}

#[test]
fn chains_of_views_are_merged() {
    check("(%x: f32[5,3]) { yield reshape(broadcast(%x, dims=[0,2]): [5,1,3]): [5,3] }", "");
    check("(%x: f32[5,3]) { yield transpose(transpose(%x, permutation=[1,0]), permutation=[1,0]) }", "");
    check("(%x: f32[6,2]) { yield reshape(reshape(%x): [12]): [3,4] }", "reshape");
    check("(%x: f32[20]) { yield slice(slice(%x, starts=[1], strides=[2]): [9], starts=[2]): [3] }", "slice");
    check("(%x: f32[9]) { yield slice(pad(%x, 1, low=[2]): [12], starts=[2]): [9], pad(%x, 1): [9] }", "");
    check("(%x: f32[9], %y: f32[4]) { yield slice(concatenate(%x, %y, dim=0), starts=[9]): [4] }", "");
    check("(%x: f32[9]) { yield concatenate(slice(%x): [4], slice(%x, starts=[4]): [5], dim=0) }", "");
}

#[test]
fn elementwise_ops_go_before_broadcasts() {
    let wide = "broadcast(%x, dims=[1]): [7,9]";
    check(&format!("(%x: f32[9]) {{ yield exp(multiply({wide}, 3)) }}"), "multiply exp broadcast");
    check(&format!("(%x: f32[9], %y: f32[7,9]) {{ yield add({wide}, %y) }}"), "broadcast add");
}

#[test]
fn fixed_indices_become_static() {
    check("(%x: f32[9,4], %i: i32[]) { yield dynamic_slice(%x, 100, %i): [2,4] }", "slice");
    check("(%x: f32[3], %u: f32[1]) { yield dynamic_update_slice(%x, %u, -5) }", "slice concatenate");
    check("(%x: f32[99], %u: f32[1]) { yield dynamic_update_slice(%x, %u, 200) }", "dynamic_update_slice");
    let rows = "window_dims=[1], collapsed=[0], index_map=[0]";
    check(
        &format!("(%x: f32[9,4]) {{ yield gather(%x, [3,4,20]: i32[3,1], {rows}): [3,4] }}"),
        "slice slice concatenate",
    );
    let set = |at| {
        format!("(%x: f32[20], %u: f32[2]) {{ yield scatter(%x, {at}, %u, window_dims=[0], index_map=[0]) with add }}")
    };
    check(&set("18: i32[1]"), "slice add dynamic_update_slice");
    check(&set("19: i32[1]"), "");
}

#[test]
fn a_gather_from_a_tiny_array_becomes_selects() {
    let rows = |count| {
        let gather = format!("gather(%x, %i, window_dims=[1], collapsed=[0], index_map=[0]): [{count},2]");
        crate::count(
            &crate::check_values(&format!("(%x: f32[3,2], %i: i32[{count},1]) {{ yield {gather} }}")),
            "gather",
        )
    };
    assert_eq!((rows(3), rows(30)), (0, 1));
}

#[test]
fn an_iota_index_becomes_a_batch_dimension() {
    let indices = "%at = concatenate(iota(dim=0): i32[70,1], %i, dim=1)";
    let how = "collapsed=[0,1], index_map=[0,1]";
    let gather = format!("(%x: f32[70,9], %i: i32[70,1]) {{ {indices} yield gather(%x, %at, {how}): [70] }}");
    let program = check(&gather, "gather");
    assert!(matches!(&program.body.ops[0].kind, OpKind::Gather(indexing) if indexing.array_batch[..] == [0]));
    let scatter = format!("scatter(%x, %at, %u, {how}) with multiply");
    check(&format!("(%x: f32[70,9], %i: i32[70,1], %u: f32[70]) {{ {indices} yield {scatter} }}"), "unique_scatter");
}

#[test]
fn gathers_lose_what_they_do_not_need() {
    let look_up = |at| {
        format!("(%i: i32[20,1]) {{ yield gather(iota(dim=0): i64[8], {at}, collapsed=[0], index_map=[0]): [20] }}")
    };
    check(&look_up("and(%i, 7)"), "and convert reshape");
    check(&look_up("and(%i, 8)"), "iota and gather");
    check(
        "(%x: f32[5,3], %i: i32[20,1], %j: i32[20,1]) {
           yield gather(%x, concatenate(%i, %j, dim=1), window_dims=[1], collapsed=[0], index_map=[0,1]): [20,3]
         }",
        "gather",
    );
}

#[test]
fn a_product_of_one_term_is_elementwise() {
    let how = "left_batch=[1], right_batch=[2], left=[0], right=[1]";
    check(
        &format!("(%x: f32[1,5,3], %y: f32[4,1,5]) {{ yield dot(%x, %y, {how}) }}"),
        "reshape broadcast reshape transpose broadcast multiply add",
    );
}

#[test]
fn reductions() {
    check("(%x: f32[20,1]) { yield reduce(%x, -inf, dims=[1]) with maximum }", "reshape");
    check("(%x: f32[20,1]) { yield reduce(%x, 0, dims=[1]) with add }", "reshape add");
    let window = |how| format!("(%x: i32[3,9]) {{ yield reduce_window(%x, 0, {how}): [3,9] with add }}");
    check(&window("size=[1,9], low=[0,8]"), "scan");
    check(&window("size=[1,9]"), "scan");
    check(&window("size=[1,9], low=[0,4]"), "reduce_window");
    check(&window("size=[1,8], low=[0,7]"), "reduce_window");
}

#[test]
fn nothing_computes_with_empty_arrays() {
    check(
        "(%e: f32[0,3], %x: f32[2,3], %none: i32[0], %f: f32[]) {
           %sum = reduce(exp(%e), 1, dims=[0]) with add
           yield %sum, concatenate(%e, %x, dim=0), dot(%e, %e, left=[0], right=[0]), dynamic_update_slice(%x, %e, 0, 0),
             pad(%e, %f): [2,3], barrier(%e), gather(%x, %none, window_dims=[0,1]): [2,3],
             scatter(%x, %none, %x, window_dims=[0,1]) with add
         }",
        "broadcast add",
    );
    let repeated = "scatter(%x, %none, %u, window_dims=[1]) with add";
    check(&format!("(%x: i32[3], %none: i32[9,0], %u: i32[9,3]) {{ yield {repeated} }}"), "reshape scatter reshape");
}

#[test]
fn nothing_crosses_a_barrier() {
    check(
        "(%x: f32[9]) { yield multiply(%x, barrier(1: f32[9])), exp(%x), exp(barrier(%x)) }",
        "barrier multiply exp barrier exp",
    );
}

#[test]
fn products_used_once_are_contracted() {
    let contracted = |ty: &str, results: &str| {
        let before =
            parse(&format!("(%a: {ty}[30], %b: {ty}[30], %c: {ty}[30]) {{ %p = multiply(%a, %b) yield {results} }}"));
        let after = run(before.clone(), PASSES);
        // The products of these inputs are exact.
        let mut random = crate::Random(3);
        let args: Vec<_> = before.body.params.iter().map(|&param| random.array(&before.types[param])).collect();
        assert_eq!(crate::results(&after, &args), crate::results(&before, &args));
        outline(&after.body)
    };
    assert_eq!(contracted("f32", "add(%c, %p)"), "fma");
    assert_eq!(contracted("f64", "subtract(%c, negate(%p))"), "fma");
    assert_eq!(contracted("f32", "subtract(%c, %p)"), "negate fma");
    assert_eq!(contracted("f32", "subtract(negate(%p), %c)"), "negate negate fma");
    assert_eq!(contracted("f32", "add(reshape(%p): [5,6], reshape(%c): [5,6])"), "reshape reshape reshape fma");
    assert_eq!(contracted("f32", "add(%p, %c), %p"), "multiply add");
    assert_eq!(contracted("f32", "subtract(%p, multiply(%b, %a))"), "multiply subtract");
    assert_eq!(contracted("bf16", "add(%p, %c)"), "convert convert convert fma convert");
}

#[test]
fn windows_with_one_element_each_repeat_it() {
    let pooled = |pad: &str, padded: &str, sizes: &str, shape: &str| {
        format!(
            "(%x: f32[3,4]) {{
               %p = pad(%x, 0, {pad}, interior=[1, 2]): [{padded}]
               yield reduce_window(%p, 0, size=[{sizes}]): [{shape}] with add
             }}"
        )
    };
    check(&pooled("low=[1, 2]", "7,14", "2, 3", "6,12"), "add broadcast reshape");
    check(&pooled("low=[0, 4]", "8,13", "2, 3", "7,11"), "add broadcast reshape pad");
    check(&pooled("low=[2, 2]", "8,14", "3, 3", "6,12"), "pad reduce_window");
}

#[test]
fn masks_of_wide_and_narrow_indices_are_one() {
    let mask = |ty: &str| format!("ge(iota(dim=0): {ty}[9,9], iota(dim=1): {ty}[9,9])");
    let (wide, narrow) = (mask("i64"), mask("i32"));
    let after =
        crate::check_values(&format!("(%x: f32[9,9]) {{ yield select({wide}, select({narrow}, %x, exp(%x)), 0) }}"));
    assert!(!outline(&after.body).contains("exp"), "{after}");
}

#[test]
fn one_element_of_a_large_select_is_selected_alone() {
    check(
        "(%p: bool[65536], %x: f32[65536]) { yield slice(select(%p, %x, 2), starts=[7]): [1] }",
        "slice slice select",
    );
}
