use frit_ir::{Literal, parse};
use frit_types::DType;

use crate::valid;

#[test]
fn short_forms_print_in_full() {
    let program = valid(
        "program f(%x: f32[2,3]) {
           %sum = reduce(multiply(%x, 2), 0, dims=[1]) with add
           %n, %y = while(0, %sum) (%i, %v) { yield lt(%i, 4) } (%i, %v) { yield add(%i, 1), %v }
           callback(%n, id=7, effects=true)
           yield case(%n) { yield convert(%y): i8 } { yield [1, -1]: i8[2] }, reshape(%x): [6]
         }",
    );
    let expected = "\
program f(%0: f32[2,3]) {
  %1 = 2.0 : f32[2,3]
  %2 = multiply(%0, %1) : f32[2,3]
  %3 = 0.0 : f32[]
  %4 = reduce(%2, %3, dims=[1]) : f32[2] with add
  %5 = 0 : i32[]
  %6, %7 = while(%5, %4) : (i32[], f32[2]) (%8: i32[], %9: f32[2]) {
    %10 = 4 : i32[]
    %11 = lt(%8, %10) : bool[]
    yield %11
  } (%12: i32[], %13: f32[2]) {
    %14 = 1 : i32[]
    %15 = add(%12, %14) : i32[]
    yield %15, %13
  }
  callback(%6, id=7, effects=true) : ()
  %16 = case(%6) : i8[2] {
    %17 = convert(%7) : i8[2]
    yield %17
  } {
    %18 = [1, -1] : i8[2]
    yield %18
  }
  %19 = reshape(%0) : f32[6]
  yield %16, %19
}
";
    assert_eq!(program.to_string(), expected);
    assert_eq!(valid(expected).to_string(), expected);
}

#[test]
fn attributes_locations_and_unusual_combiners_round_trip() {
    let text = r#"@0 = "jit(f)/pad" ["f" "C:\\a \"b\" // é.py" 10 4, "<module>" "main.py" 3 0]
@1 = "two\nlines" []
program "jit f"(%0: f32[4,4], %1: f32[], %2: i32[4,1]) {
  %3 = pad(%0, %1, low=[-1, 2], interior=[0, 1]) : f32[3,9] @0
  %4 = slice(%0, starts=[1, 0], strides=[2, 1]) : f32[2,4] @1
  %5 = gather(%0, %2, collapsed=[1], index_map=[1], array_batch=[0], index_batch=[0]) : f32[4] @0
  %6 = scatter(%0, %2, %0, window_dims=[1], collapsed=[0], index_map=[0], unique=true) : f32[4,4] @1 with add
  %7 = reduce_window(%0, %1, size=[2, 1], stride=[1, 2], low=[1, 0]) : f32[4,2] with maximum
  %8 = reduce_window(%0, %1, base_dilation=[2, 1], window_dilation=[1, 3]) : f32[7,4] with add
  %9 = scan(%0, %1, dim=1, reverse=true) : f32[4,4] (%10: f32[], %11: f32[]) {
    %12 = add(%11, %10) : f32[]
    yield %12
  }
  %13 = reduce(%0, %1, dims=[0]) : f32[4] @0 (%14: f32[], %15: f32[]) {
    %16 = add(%14, %15) : f32[] @1
    yield %16
  }
  %17 = dot(%0, %0, left_batch=[0], right_batch=[1], left=[1], right=[0], highest=true) : f64[4]
  %18 = triangular_solve(%0, %0, left=true, lower=true, unit_diagonal=true, transpose=true) : f32[4,4]
  %19 = reduce_precision(%0, exponent_bits=5, mantissa_bits=10) : f32[4,4]
  %20 = ge(%0, %0, total=true) : bool[4,4]
  %21 = [] : u8[0] @1
  yield
}
"#;
    assert_eq!(format!("{:#}", valid(text)), text);
    assert!(!valid(text).to_string().contains('@'));
}

#[test]
fn every_bit_pattern_round_trips() {
    for &dtype in DType::ALL.iter().filter(|dtype| !dtype.is_complex()) {
        // Short types are covered whole. Wide ones get every sign and exponent, with the extremes of the mantissa.
        let low_bits = dtype.bits().saturating_sub(16);
        let tails = [0, 1, u64::MAX].map(|tail| tail & ((1 << low_bits) - 1));
        let patterns = (0..1 << dtype.bits().min(16)).flat_map(|high: u64| tails.map(|tail| high << low_bits | tail));
        let literal = Literal::from_bits(dtype, patterns);
        assert!(Literal::parse(dtype, &literal.to_string()).unwrap() == literal, "{dtype}");
    }
}

#[test]
fn comments_crlf_and_a_byte_order_mark_are_accepted() {
    let program = valid("\u{feff}// One.\r\nprogram(%x: u8[]) { // Two.\r\n  yield %x\r\n} // Three.");
    assert_eq!(program.to_string(), "program (%0: u8[]) {\n  yield %0\n}\n");
}

#[test]
fn errors_give_the_line() {
    for (statement, expected) in [
        ("%y = exp(%z)", "%z is not defined"),
        ("%x = exp(%x)", "%x is defined twice"),
        ("%y = gamma(%x)", "gamma: there is no such op"),
        ("%y = exp(%x, dim=0)", "exp: the attribute `dim` is unknown or repeated"),
        ("%y = concatenate(%x, %x)", "concatenate: `dim` needs 1 value"),
        ("%y = reverse(%x, dims=[-1])", "reverse: `-1` is not a value of `dims`"),
        ("%y = reshape(%x)", "reshape(f32[4]): it needs a result type"),
        ("%y = add(%x %x)", "expected `,` or `)`, found `%x`"),
        ("%y = 256: u8[]", "`256` is not a value of u8"),
        ("%y = 1: f33[]", "expected a type, found `f33`"),
        ("%y = 1: f32[4294967296,4294967296]", "f32[4294967296,4294967296] is too large"),
        ("%y, %z = exp(%x)", "2 names are given to 1 results"),
        ("%y = exp(%x) @3", "expected a number from the location table, found `3`"),
        ("} é", "expected an op or `yield`, found `}`"),
        (&"exp(".repeat(10_000), "ops are nested more than 260 deep"),
    ] {
        let text = format!("// A comment.\r\nprogram(%x: f32[4]) {{\r\n{statement}\r\nyield }}");
        assert_eq!(parse(&text).unwrap_err().to_string(), format!("line 3: {expected}"));
    }
}

#[test]
fn truncated_text_is_an_error() {
    let text =
        r#"@0 = "é" ["f" "a.py" 1 2] program p(%x: f32[2]) { yield reduce(%x, 0, dims=[0]): f32[] @0 with add }"#;
    valid(text);
    assert!(text.char_indices().all(|(end, _)| parse(&text[..end]).is_err()));
}

#[test]
fn calls_round_trip_and_stay_inside_their_arrays() {
    let text = "\
program f(%0: bf16[4,24], %1: bf16[8,6], %2: f32[6], %3: f32[2,9,4], %4: f32[2,5,3]) {
  %5 = call(%0, %1, %2, library=cuBLASLt, problem=matmul, operands=bf16, result=f32, sizes=[1, 4, 6, 8], \
elements=[96, 48], offsets=[16, 0], line_strides=[24, 6], bias=true) : f32[4,6]
  %6 = call(%3, %4, library=cuDNN, problem=convolution, wanted=filter, operands=f32, result=f32, tf32=true, \
sizes=[2, 1, 4, 3], input=[9], filter=[3], output=[5], strides=[2], low=[1]) : f32[3,3,4]
  yield %5, %6
}
";
    assert_eq!(valid(text).to_string(), text);
    for (good, bad) in [("offsets=[16", "offsets=[24"), ("bias=true", "addend=true"), ("low=[1]", "low=[0]")] {
        assert!(parse(&text.replace(good, bad)).and_then(|program| frit_ir::verify(&program)).is_err(), "{bad}");
    }
}
