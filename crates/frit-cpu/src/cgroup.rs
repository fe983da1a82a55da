//! The limits that Linux's control groups, of version 1 or 2, put on this process's memory.
//!
//! Each group from the process's own up to the root may have a limit, and counts what all processes under it use. At a
//! limit the kernel drops cached files, then swaps if it may, and then kills.

use std::fs;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, PartialEq)]
enum Version {
    One,
    Two,
}

/// A group that has a limit.
pub struct Cgroup {
    /// Memory and swap together.
    pub limit: usize,
    /// The files whose sum counts towards the limit.
    usage: Vec<PathBuf>,
    statistics: PathBuf,
    version: Version,
}

impl Cgroup {
    /// The bytes that count towards the limit now, cached files among them.
    pub fn usage(&self) -> usize {
        self.usage.iter().filter_map(|path| number(path)).sum()
    }

    /// The part of the usage that the kernel can drop. It is slower to read.
    pub fn cached(&self) -> usize {
        let names = match self.version {
            Version::One => ["total_active_file", "total_inactive_file"],
            Version::Two => ["active_file", "inactive_file"],
        };
        let text = fs::read_to_string(&self.statistics).unwrap_or_default();
        let figures = text.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| names.contains(name));
        figures.filter_map(|(_, bytes)| bytes.parse::<usize>().ok()).sum()
    }
}

/// The process's groups that allow less than the machine has. `root` is that of the file system.
pub fn limiting(root: &Path, memory: usize, swap: usize) -> Vec<Cgroup> {
    let Some((version, folders)) =
        [Version::One, Version::Two].into_iter().find_map(|version| hierarchy(root, version))
    else {
        return Vec::new();
    };
    let allowed_swap =
        folders.iter().filter_map(|folder| number(&folder.join("memory.swap.max"))).fold(swap, usize::min);
    let group = |folder: &PathBuf| {
        let read = |name| number(&folder.join(name));
        let (limit, usage) = match version {
            Version::One => {
                let limit = read("memory.limit_in_bytes")?.saturating_add(swap);
                match read("memory.memsw.limit_in_bytes") {
                    Some(both) => (limit.min(both), &["memory.memsw.usage_in_bytes"][..]),
                    None => (limit, &["memory.usage_in_bytes"][..]),
                }
            }
            Version::Two => {
                (read("memory.max")?.saturating_add(allowed_swap), &["memory.current", "memory.swap.current"][..])
            }
        };
        let usage = usage.iter().map(|name| folder.join(name)).collect();
        Some(Cgroup { limit, usage, statistics: folder.join("memory.stat"), version })
    };
    folders.iter().filter_map(group).filter(|group| group.limit < memory + swap).collect()
}

/// The folders of the process's group and of those above it, as far up as they are mounted.
fn hierarchy(root: &Path, version: Version) -> Option<(Version, Vec<PathBuf>)> {
    let [groups, mounts] = ["cgroup", "mountinfo"].map(|name| fs::read_to_string(root.join("proc/self").join(name)));
    let (groups, mounts) = (groups.ok()?, mounts.ok()?);
    let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
    // A line has the hierarchy's number, its controllers, and the group's path.
    let own = groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        (if version == Version::One { has_memory(controllers) } else { controllers.is_empty() }).then_some(path)
    })?;
    mounts.lines().find_map(|line| {
        let (mount, file_system) = line.split_once(" - ")?;
        let (mount, file_system): (Vec<_>, Vec<_>) = (mount.split(' ').collect(), file_system.split(' ').collect());
        let (&[_, _, _, top, place, ..], &[kind, _, options, ..]) = (&mount[..], &file_system[..]) else { return None };
        let is_wanted =
            if version == Version::One { kind == "cgroup" && has_memory(options) } else { kind == "cgroup2" };
        // A container often has only its own group mounted.
        let below = Path::new(own).strip_prefix(unescape(top)).ok().filter(|_| is_wanted)?;
        let place = root.join(unescape(place).trim_start_matches('/'));
        Some((version, below.ancestors().map(|group| place.join(group)).collect()))
    })
}

/// `mountinfo` has these characters in octal. systemd's names for groups often have a backslash.
fn unescape(path: &str) -> String {
    path.replace("\\040", " ").replace("\\134", "\\")
}

/// None for `max`, too.
fn number(path: &Path) -> Option<usize> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}
