//! The error that users see.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

/// A place in the user's source.
pub(crate) type Site = &'static Location<'static>;

/// A result whose error is Frit's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// All that went wrong in one trace or one call. It prints a line for each finding: `file:line:column: message`.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Arc<[(Site, String)]>);

impl Error {
    pub(crate) fn new(site: Site, message: impl fmt::Display) -> Self {
        Self([(site, message.to_string())].into())
    }

    /// The findings of both, without repeats.
    pub(crate) fn and(&self, other: &Self) -> Self {
        let new = other.0.iter().filter(|finding| !self.0.contains(finding));
        Self(self.0.iter().chain(new).cloned().collect())
    }

    /// Each finding's place in the caller's source, and its message. The wording may change.
    pub fn findings(&self) -> impl ExactSizeIterator<Item = (&'static Location<'static>, &str)> {
        self.0.iter().map(|(site, message)| (*site, message.as_str()))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<String> = self.findings().map(|(site, message)| format!("{site}: {message}")).collect();
        f.write_str(&lines.join("\n"))
    }
}

/// The same as `Display`, since this is what `unwrap` and `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Like collecting into a `Result`, but no error hides the next.
pub(crate) fn all<T>(results: impl IntoIterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut errors = Vec::new();
    let items = results.into_iter().filter_map(|result| result.map_err(|error| errors.push(error)).ok()).collect();
    errors.into_iter().reduce(|earlier, later| earlier.and(&later)).map_or(Ok(items), Err)
}

pub(crate) fn both<A, B>(a: Result<A>, b: Result<B>) -> Result<(A, B)> {
    match (a, b) {
        (Err(a), Err(b)) => Err(a.and(&b)),
        (a, b) => Ok((a?, b?)),
    }
}
