//! Literals as text. Every bit pattern survives being printed and parsed.

use std::fmt;

use frit_types::{DType, Result};

use super::listed;
use crate::Literal;
use crate::float::{decode, encode, mantissa_bits, mask, sign_bit};
use crate::signature::Checked;
use frit_types::lex::{Lexer, error_at};

impl Literal {
    /// Reads one element, such as `-0.5`, or a list such as `[1, inf, 0x7fc00001]`.
    pub fn parse(dtype: DType, text: &str) -> Result<Self> {
        let mut lexer = Lexer::new(text);
        let words = lexer.words()?;
        lexer.expect_end()?;
        from_words(dtype, &words).map_err(|message| error_at(lexer.line, message))
    }
}

impl fmt::Display for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (stored, count) = (self.stored(), self.bytes.len() / self.dtype.part().bytes());
        let elements = listed((0..count).map(|i| print(self.dtype.part(), stored.bits(i))));
        if count == 1 { f.write_str(&elements) } else { write!(f, "[{elements}]") }
    }
}

pub(super) fn from_words(dtype: DType, words: &[&str]) -> Checked<Literal> {
    if dtype.is_complex() && words.len() % 2 == 1 {
        return Err(format!("each value of {dtype} needs two parts"));
    }
    let part = dtype.part();
    let parts = words.iter().map(|word| parse(part, word).ok_or_else(|| format!("`{word}` is not a value of {part}")));
    Ok(Literal { dtype, ..Literal::from_bits(part, parts.collect::<Checked<Vec<_>>>()?) })
}

fn parse(dtype: DType, word: &str) -> Option<u64> {
    if let Some(digits) = word.strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok().filter(|&bits| bits <= mask(dtype));
    }
    match (dtype, word) {
        (DType::Bool, "true") => Some(1),
        (DType::Bool, "false") => Some(0),
        _ if dtype.is_narrow() && dtype.is_float() => None,
        (_, "nan") if dtype.is_float() => Some(quiet_nan(dtype)),
        (_, "-nan") if dtype.is_float() => Some(quiet_nan(dtype) | sign_bit(dtype)),
        (DType::F32, _) => word.parse::<f32>().ok().map(|x| x.to_bits().into()),
        _ if dtype.is_float() => word.parse().ok().map(|x| encode(dtype, x)),
        _ => word.parse().ok().filter(|&n: &i128| dtype.integer(n as u64) == n).map(|n| n as u64 & mask(dtype)),
    }
}

fn print(dtype: DType, bits: u64) -> String {
    let x = decode(dtype, bits);
    match dtype {
        DType::Bool => (bits != 0).to_string(),
        _ if dtype.is_integer() => dtype.integer(bits).to_string(),
        _ if dtype.is_narrow() => format!("{:#x}", bits & mask(dtype)),
        _ if bits == quiet_nan(dtype) => "nan".into(),
        _ if x.is_nan() => format!("{bits:#x}"),
        DType::F64 => format!("{x:?}"),
        _ => format!("{:?}", x as f32),
    }
}

fn quiet_nan(dtype: DType) -> u64 {
    encode(dtype, f64::INFINITY) | 1 << (mantissa_bits(dtype) - 1)
}
