//! Source locations.
//!
//! JAX gives each op a name around a chain of call sites, and each link is a function's name around a place in a
//! file. A function that several places call cannot know its callers, so inlining appends the call's location.

use std::sync::Arc;

use frit_types::{Frame, Loc, Location, Locations, Result};
use rustc_hash::FxHashMap;

use crate::bytecode::{AttrId, Tables};
use crate::cursor::entry;

mod code {
    pub const CALL_SITE: u64 = 10;
    pub const POINT: u64 = 11;
    pub const FUSED: u64 = 12;
    pub const FUSED_WITH_METADATA: u64 = 13;
    pub const NAME: u64 = 14;
    pub const RANGE: u64 = 22;
}

/// Longer tracebacks lose their outermost calls.
const MAX_FRAMES: usize = 64;
/// Longer names lose those of their callers.
const MAX_NAME: usize = 256;

#[derive(Default)]
pub struct Locator {
    pub locations: Locations,
    strings: FxHashMap<AttrId, Arc<str>>,
    decoded: FxHashMap<AttrId, Location>,
    placed: FxHashMap<(AttrId, Loc), Loc>,
}

fn chain(inner: &Arc<[Frame]>, outer: &Arc<[Frame]>) -> Arc<[Frame]> {
    match (inner.is_empty(), outer.is_empty()) {
        (_, true) => inner.clone(),
        (true, _) => outer.clone(),
        _ => inner.iter().chain(outer.iter()).take(MAX_FRAMES).cloned().collect(),
    }
}

impl Locator {
    /// The location of an op that was inlined at `call`.
    pub fn place(&mut self, tables: &Tables<'_>, id: AttrId, call: Loc) -> Result<Loc> {
        if let Some(&loc) = self.placed.get(&(id, call)) {
            return Ok(loc);
        }
        let (own, caller) = (self.decode(tables, id, 0)?, &self.locations[call]);
        let name = match (caller.name.len(), own.name.len()) {
            (_, 0) => caller.name.clone(),
            (outer, inner) if outer == 0 || outer + inner >= MAX_NAME => own.name,
            _ => [&*caller.name, &*own.name].join("/").into(),
        };
        let location = Location { name, frames: chain(&own.frames, &caller.frames) };
        let loc = self.locations.add(location);
        self.placed.insert((id, call), loc);
        Ok(loc)
    }

    /// Where to send the user: the innermost line that is not in an installed package, if there is one.
    pub fn describe(&self, loc: Loc) -> String {
        let location = &self.locations[loc];
        let mut own = location.frames.iter().filter(|frame| frame.installed_path().is_none());
        let place = own.next().map_or_else(|| location.to_string(), Frame::to_string);
        own.fold(place, |chain, frame| format!("{chain}\n    called from {frame}, in {}", frame.function))
    }

    fn string(&mut self, tables: &Tables<'_>, id: AttrId) -> Result<Arc<str>> {
        let bytes = tables.string(id)?;
        Ok(self.strings.entry(id).or_insert_with(|| String::from_utf8_lossy(bytes).into()).clone())
    }

    fn decode(&mut self, tables: &Tables<'_>, id: AttrId, depth: usize) -> Result<Location> {
        if let Some(location) = self.decoded.get(&id) {
            return Ok(location.clone());
        }
        let attribute = entry(&tables.attributes, id.0, "location")?;
        // The bound on depth also ends a cycle in damaged bytes.
        let Some(mut cursor) = attribute.encoded.filter(|_| attribute.dialect == "builtin" && depth < 2 * MAX_FRAMES)
        else {
            return Ok(Location::default());
        };
        let location = match cursor.number()? {
            code @ (code::POINT | code::RANGE) => {
                let file = self.string(tables, cursor.attr_id()?)?;
                // A range has up to four numbers, of which the line and the column of its start come first.
                let numbers = if code == code::RANGE { cursor.index()? } else { 2 };
                let mut start = [0; 2];
                for number in start.iter_mut().take(numbers) {
                    *number = cursor.number()?.try_into().unwrap_or(0);
                }
                let frame = Frame { function: Arc::default(), file, line: start[0], column: start[1] };
                Location { name: Arc::default(), frames: Arc::new([frame]) }
            }
            code::NAME => {
                let name = self.string(tables, cursor.attr_id()?)?;
                let inner = self.decode(tables, cursor.attr_id()?, depth + 1)?;
                match &*inner.frames {
                    // A name such as `sin:` only gives the primitive of the named location inside it.
                    _ if name.ends_with(':') => inner,
                    [frame] if frame.function.is_empty() => {
                        Location { frames: Arc::new([Frame { function: name.clone(), ..frame.clone() }]), name }
                    }
                    _ => Location { name, frames: inner.frames },
                }
            }
            code::CALL_SITE => {
                let callee = self.decode(tables, cursor.attr_id()?, depth + 1)?;
                let caller = self.decode(tables, cursor.attr_id()?, depth + 1)?;
                Location { name: callee.name, frames: chain(&callee.frames, &caller.frames) }
            }
            code::FUSED | code::FUSED_WITH_METADATA if cursor.index()? > 0 => {
                self.decode(tables, cursor.attr_id()?, depth + 1)?
            }
            _ => Location::default(),
        };
        self.decoded.insert(id, location.clone());
        Ok(location)
    }
}
