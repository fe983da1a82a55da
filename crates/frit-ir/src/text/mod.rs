//! The text form of a program.
//!
//! ```
//! let program = frit_ir::parse(
//!     "program halve_until_small(%x: f32[8,33]) {
//!        %iterations, %y = while(0, %x) (%i, %v) {
//!          yield gt(reduce(abs(%v), 0, dims=[0, 1]) with maximum, 1e-3)
//!        } (%i, %v) {
//!          yield add(%i, 1), multiply(%v, 0.5)
//!        }
//!        yield convert(%iterations): f32, slice(%y, starts=[0, 1]): [8,32]  // Comments run to the end of the line.
//!      }",
//! )?;
//! frit_ir::verify(&program)?;
//! # Ok::<(), frit_types::Error>(())
//! ```
//!
//! ```text
//! file       = location* "program" name? region
//! region     = ("(" (%name (":" type)?),* ")")? "{" statement* "yield" expression,* "}"
//! statement  = (%name,+ "=")? expression
//! expression = %name
//!            | literal (":" type)? ("@" number)?
//!            | op "(" (expression | attribute "=" value),* ")" (":" type | ":" "(" type,* ")")? ("@" number)?
//!              (region* | "with" binary-op)
//! literal    = element | "[" element,* "]"
//! location   = "@" number "=" "name" "[" ("function" "file" line column),* "]"
//! ```
//!
//! An op is written by its [name](crate::OpKind::name), and a comparison by its direction. [`attributes`] has the
//! attributes' names and defaults. A literal lists its elements in row-major order, or gives one for all; an element is
//! a number, `true`, `false`, `inf`, `nan`, or its bits in hexadecimal. `with add` is the combiner that only adds. A
//! complex element is two numbers in a list, and a narrow float is written by its bits.
//!
//! The printer writes one op to a line with all its types, numbers the values in order, and includes locations under
//! `{:#}`. People may leave out more:
//!
//! - The types of results and of a region's parameters, where the op implies them.
//! - The element type (`: [4,2]`) or the shape (`: f32`) of a result, where it is the first operand's.
//! - The type of a literal. In an elementwise op it has the type of the last operand that is not such a literal; as an
//!   initial value or a fill it is a scalar of its array's type; anywhere else it is an `i32[]`.

mod attributes;
mod literal;
mod parse;
mod print;

pub use parse::{parse, parse_verified};
pub use print::value_numbers;

/// The items, with commas between them.
pub fn listed(items: impl IntoIterator<Item: ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
