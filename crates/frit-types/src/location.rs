//! Where in the user's source an op came from.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use cranelift_entity::{PrimaryMap, entity_impl};
use serde::{Deserialize, Serialize};

/// An entry of [`Locations`]. The default is the unknown location.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Loc(u32);
entity_impl!(Loc, "loc");

/// One line of a traceback.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub line: u32,
    pub column: u32,
}

impl Frame {
    /// If its file is in an installed package: the path from that package's name on.
    pub fn installed_path(&self) -> Option<&str> {
        self.file.rsplit_once("-packages/").map(|(_, path)| path)
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location {
    /// The front end's name for the op, such as `jit(f)/sin`.
    pub name: Arc<str>,
    /// The traceback, innermost call first.
    pub frames: Arc<[Frame]>,
}

impl Location {
    /// The user's own innermost line, and then the innermost of each package that it leads through. One call of a library
    /// makes several loops, and only those lines tell them apart.
    pub fn through_packages(&self) -> String {
        let installed = self.frames.iter().map_while(|frame| Some((frame.installed_path()?, frame.line)));
        let mut lines: Vec<(&str, u32)> = installed.collect();
        if lines.is_empty() {
            return self.to_string();
        }
        // JAX keeps few frames, so the user's may be missing.
        let (own, mut packages) = (self.frames.get(lines.len()).map(Frame::to_string), HashSet::new());
        lines.retain(|(path, _)| packages.insert(path.split('/').next()));
        let lines = lines.iter().rev().map(|(path, line)| format!("{path}:{line}"));
        own.into_iter().chain(lines).collect::<Vec<_>>().join(" via ")
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.frames.first() {
            Some(frame) => frame.fmt(f),
            None if self.name.is_empty() => f.write_str("an unknown place"),
            None => f.write_str(&self.name),
        }
    }
}

/// The locations of one program.
#[derive(Clone, Debug)]
pub struct Locations(PrimaryMap<Loc, Location>);

impl Default for Locations {
    fn default() -> Self {
        Self([Location::default()].into_iter().collect())
    }
}

impl Locations {
    pub fn add(&mut self, location: Location) -> Loc {
        self.0.push(location)
    }
}

impl std::ops::Index<Loc> for Locations {
    type Output = Location;

    fn index(&self, loc: Loc) -> &Location {
        &self.0[loc]
    }
}
