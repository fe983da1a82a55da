//! Splits the text of either IR into tokens, one at a time.

use crate::{Error, Result};

/// A position in the text. It is cheap to copy, which is how the parser looks ahead.
#[derive(Clone, Copy)]
pub struct Lexer<'a> {
    /// Starts at a token, or is empty.
    rest: &'a str,
    pub line: u32,
}

pub fn error_at(line: u32, message: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("line {line}: {message}"))
}

/// Names and numbers are both words.
pub fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.+-".contains(c)
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut lexer = Self { rest: text.strip_prefix('\u{feff}').unwrap_or(text), line: 1 };
        lexer.advance(0);
        lexer
    }

    /// Moves past `bytes` bytes, and the spaces and comments after them.
    fn advance(&mut self, bytes: usize) {
        let mut rest = self.rest[bytes..].trim_start();
        while rest.starts_with("//") {
            rest = rest.split_once('\n').map_or("", |(_, after)| after.trim_start());
        }
        if !rest.is_empty() {
            self.line += self.rest[..self.rest.len() - rest.len()].matches('\n').count() as u32;
        }
        self.rest = rest;
    }

    /// A word, a `%name` or a single character; empty at the end.
    pub fn peek(&self) -> &'a str {
        let Some(first) = self.rest.chars().next() else { return "" };
        if first != '%' && !is_word(first) {
            return &self.rest[..first.len_utf8()];
        }
        self.rest[1..].find(|c| !is_word(c)).map_or(self.rest, |end| &self.rest[..=end])
    }

    pub fn peek_second(mut self) -> &'a str {
        self.take();
        self.peek()
    }

    pub fn take(&mut self) -> &'a str {
        let token = self.peek();
        self.advance(token.len());
        token
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.peek() == token && self.take() == token
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.unexpected(&format!("`{token}`"))) }
    }

    pub fn expect_end(&self) -> Result<()> {
        if self.rest.is_empty() { Ok(()) } else { Err(self.unexpected("the end")) }
    }

    /// Takes the next token if `read` can make something of it.
    pub fn read<T>(&mut self, what: &str, read: impl FnOnce(&'a str) -> Option<T>) -> Result<T> {
        let value = read(self.peek()).ok_or_else(|| self.unexpected(what))?;
        self.take();
        Ok(value)
    }

    pub fn word(&mut self, what: &str) -> Result<&'a str> {
        self.read(what, |token| token.starts_with(is_word).then_some(token))
    }

    pub fn number<T: std::str::FromStr>(&mut self) -> Result<T> {
        self.read("a number", |token| token.parse().ok())
    }

    /// A string in double quotes, in which `\n` is a new line and a backslash otherwise protects the next character.
    pub fn string(&mut self) -> Result<String> {
        let mut chars = self.rest.strip_prefix('"').ok_or_else(|| self.unexpected("a string"))?.chars();
        let mut string = String::new();
        loop {
            match chars.next() {
                None | Some('\n') => return Err(error_at(self.line, "a string is not closed")),
                Some('"') => break,
                Some('\\') => string.extend(chars.next().map(|c| if c == 'n' { '\n' } else { c })),
                Some(c) => string.push(c),
            }
        }
        self.advance(self.rest.len() - chars.as_str().len());
        Ok(string)
    }

    /// Moves on to the next item of a list that ends with `close`, and says whether there is one.
    pub fn has_item(&mut self, first: bool, close: &str) -> Result<bool> {
        if !first && !self.eat(",") && self.peek() != close {
            return Err(self.unexpected(&format!("`,` or `{close}`")));
        }
        Ok(!self.eat(close))
    }

    pub fn list<T>(&mut self, open: &str, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect(open)?;
        let mut items = Vec::new();
        while self.has_item(items.is_empty(), close)? {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// One word, or a list of them in square brackets.
    pub fn words(&mut self) -> Result<Vec<&'a str>> {
        if self.peek() == "[" {
            self.list("[", "]", |lexer| lexer.word("a value"))
        } else {
            Ok(vec![self.word("a value")?])
        }
    }

    fn unexpected(&self, what: &str) -> Error {
        match self.peek() {
            "" => error_at(self.line, format!("expected {what}, found the end")),
            token => error_at(self.line, format!("expected {what}, found `{token}`")),
        }
    }
}
