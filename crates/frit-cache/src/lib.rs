//! A store of compiled code on disk, which any number of processes may use at once.
//!
//! Nothing here fails: what cannot be read is a miss, and what cannot be written is not kept. An entry is one file,
//! which is written under another name and then renamed, so it needs no lock and no writer can leave half of one.
//!
//! | Bytes | Contents |
//! |---|---|
//! | 8 | `FRITCAC` and the version of this format |
//! | 32 | A digest of the entry's name and its contents |
//! | the rest | The contents |
//!
//! Entries hold code that will be run, so one is used only if it and its folder belong to this user, and are not open
//! to all.

mod key;

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};

pub use key::Key;

const MAGIC: &[u8; 8] = b"FRITCAC\x01";
const HEADER: usize = MAGIC.len() + size_of::<Key>();
/// Frit's files have these endings, and it removes no others.
const WHOLE: &str = "frit";
const UNFINISHED: &str = "frit-part";
/// What a file system sets aside for a file, at least.
const BLOCK: u64 = 4096;

pub const DEFAULT_LIMIT: u64 = 1 << 30;

/// The default keeps nothing.
#[derive(Clone, Debug, Default)]
pub struct Cache {
    store: Option<Arc<Store>>,
    /// Takes the place of a store.
    memory: Option<Arc<Mutex<Entries>>>,
}

type Entries = HashMap<Key, Vec<u8>>;

#[derive(Debug)]
struct Store {
    folder: PathBuf,
    build: String,
    limit: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub entries: usize,
    pub bytes: u64,
}

impl Cache {
    /// Entries that another `build` wrote are never found, and are the first to go when the `limit` in bytes is
    /// reached.
    pub fn new(folder: PathBuf, build: &str, limit: u64) -> Self {
        Self { store: Some(Arc::new(Store { folder, build: build.into(), limit })), memory: None }
    }

    /// If it has no folder: one that keeps its entries in memory, as long as any clone of it lives.
    pub fn or_in_memory(self) -> Self {
        Self { memory: self.store.is_none().then(Arc::default), ..self }
    }

    pub fn folder(&self) -> Option<&Path> {
        self.store.as_ref().map(|store| &*store.folder)
    }

    pub fn limit(&self) -> u64 {
        self.store.as_ref().map_or(0, |store| store.limit)
    }

    /// Makes the folder if there is none, and says why it cannot be used if it cannot.
    pub fn check(&self) -> io::Result<()> {
        self.store.as_ref().map_or(Ok(()), |store| store.prepare())
    }

    /// The key is made only if there is somewhere to look.
    pub fn get(&self, key: impl FnOnce() -> Key) -> Option<Vec<u8>> {
        let Some(store) = &self.store else { return self.memory.as_ref()?.lock().ok()?.get(&key()).cloned() };
        let name = store.name(key());
        let worth_logging = |error: &io::Error| error.kind() != io::ErrorKind::NotFound;
        let log = |error: &io::Error| tracing::info!("cannot use {}: {error}", store.path(name).display());
        store.read(name).inspect_err(|error| _ = worth_logging(error).then(|| log(error))).ok()
    }

    pub fn put(&self, entry: impl FnOnce() -> (Key, Vec<u8>)) {
        if let Some(Ok(mut entries)) = self.memory.as_ref().map(|memory| memory.lock()) {
            return entries.extend([entry()]);
        }
        let Some(store) = &self.store else { return };
        let (key, contents) = entry();
        if let Err(error) = store.write(store.name(key), &contents) {
            tracing::info!("cannot write to the cache in {}: {error}", store.folder.display());
        }
    }

    pub fn usage(&self) -> Usage {
        let files = self.store.as_ref().map(|store| store.files()).unwrap_or_default();
        Usage { entries: files.len(), bytes: files.iter().map(|file| file.bytes).sum() }
    }

    /// Returns the first failure, having removed all that it can.
    pub fn clear(&self) -> io::Result<()> {
        let files = self.store.iter().flat_map(|store| store.files());
        let failures = files.filter_map(|file| fs::remove_file(file.path).err());
        let failures: Vec<_> = failures.filter(|error| error.kind() != io::ErrorKind::NotFound).collect();
        failures.into_iter().next().map_or(Ok(()), Err)
    }
}

struct Listed {
    used: SystemTime,
    bytes: u64,
    path: PathBuf,
}

impl Store {
    fn name(&self, key: Key) -> Key {
        Key::of((&self.build, key))
    }

    fn path(&self, name: Key) -> PathBuf {
        self.folder.join(format!("{name}.{WHOLE}"))
    }

    /// One entry may not push out most of the others.
    fn largest(&self) -> u64 {
        self.limit / 8
    }

    fn prepare(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        require_private(&fs::metadata(&self.folder)?)
    }

    fn read(&self, name: Key) -> io::Result<Vec<u8>> {
        require_private(&fs::metadata(&self.folder)?)?;
        // Opening a pipe must not wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file = File::from(rustix::fs::open(self.path(name), flags, Mode::empty())?);
        let metadata = file.metadata()?;
        require_private(&metadata)?;
        if !metadata.is_file() || !(HEADER as u64..=self.largest()).contains(&metadata.len()) {
            return Err(io::Error::other("it is not an entry"));
        }
        let (mut header, mut contents) = ([0; HEADER], vec![0; metadata.len() as usize - HEADER]);
        file.read_exact(&mut header)?;
        file.read_exact(&mut contents)?;
        if header[..] != header_of(name, &contents) {
            return Err(io::Error::other("it is damaged, or in another format"));
        }
        _ = file.set_modified(SystemTime::now());
        Ok(contents)
    }

    fn write(&self, name: Key, contents: &[u8]) -> io::Result<()> {
        let bytes = (HEADER + contents.len()) as u64;
        if bytes > self.largest() {
            return Err(io::Error::other(format!("an entry of {bytes} bytes is too large")));
        }
        self.prepare()?;
        // Listing the folder takes long. A name is as good as random, so this does it about once for each sixteenth of
        // the limit that is written, by whichever processes.
        let lot = u64::from_le_bytes(*name.0.first_chunk().expect("a key is long")) % (self.limit / 16).max(1);
        if lot < bytes.next_multiple_of(BLOCK) {
            self.make_room();
        }
        let mut file =
            tempfile::Builder::new().prefix("new-").suffix(&format!(".{UNFINISHED}")).tempfile_in(&self.folder)?;
        file.write_all(&header_of(name, contents))?;
        file.write_all(contents)?;
        file.persist(self.path(name)).map(drop).map_err(|failure| failure.error)
    }

    /// Removes what was used longest ago, until half of the limit is free. That is room for eight intervals between two
    /// listings, and an interval is longer than that once in three thousand times.
    fn make_room(&self) {
        let mut files = self.files();
        files.sort_by_key(|file| std::cmp::Reverse(file.used));
        let mut kept = 0;
        for file in files {
            kept += file.bytes;
            if kept > self.limit / 2 {
                _ = fs::remove_file(file.path);
            }
        }
    }

    fn files(&self) -> Vec<Listed> {
        let listed = |entry: io::Result<fs::DirEntry>| {
            let (path, metadata) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?))).ok()?;
            let (stem, ending) = path.file_name()?.to_str()?.split_once('.')?;
            let is_name = stem.len() == 2 * size_of::<Key>() && stem.bytes().all(|digit| digit.is_ascii_hexdigit());
            let is_ours = ending == WHOLE && is_name || ending == UNFINISHED && stem.starts_with("new-");
            let (used, bytes) = (metadata.modified().ok()?, metadata.len().next_multiple_of(BLOCK));
            (is_ours && !metadata.is_dir()).then_some(Listed { used, bytes, path })
        };
        fs::read_dir(&self.folder).into_iter().flatten().filter_map(listed).collect()
    }
}

fn header_of(name: Key, contents: &[u8]) -> Vec<u8> {
    [&MAGIC[..], &Key::of((name, contents)).0].concat()
}

fn require_private(metadata: &fs::Metadata) -> io::Result<()> {
    if metadata.uid() != rustix::process::geteuid().as_raw() {
        Err(io::Error::other("it belongs to another user"))
    } else if metadata.mode() & 0o002 != 0 {
        Err(io::Error::other("every user can write to it"))
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_folder_entries_can_live_in_memory() {
        let (cache, key) = (Cache::default().or_in_memory(), Key::of(1));
        cache.clone().put(|| (key, vec![7]));
        assert_eq!([key, Key::of(2)].map(|key| cache.get(|| key)), [Some(vec![7]), None]);
    }

    #[test]
    fn only_the_build_that_wrote_an_entry_finds_it() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "new"].map(|build| Cache::new(folder.path().into(), build, DEFAULT_LIMIT));
        old.put(|| (Key::of(1), vec![7]));
        assert_eq!(
            [old.get(|| Key::of(1)), old.get(|| Key::of(2)), new.get(|| Key::of(1))],
            [Some(vec![7]), None, None]
        );
    }

    #[test]
    fn it_stays_within_its_limit_and_keeps_what_is_used() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().into(), "", 1 << 20);
        for k in 0..1000 {
            cache.put(|| (Key::of(k), vec![0; 8000]));
            assert!(cache.get(|| Key::of(0)).is_some() && cache.usage().bytes <= cache.limit());
        }
        assert!(cache.get(|| Key::of(1)).is_none());
    }

    #[test]
    fn a_link_or_a_folder_is_no_entry() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().into(), "", DEFAULT_LIMIT);
        cache.put(|| (Key::of(1), vec![7]));
        let (entry, moved) = (cache.store.as_ref().unwrap().files().remove(0).path, folder.path().join("moved"));
        fs::rename(&entry, &moved).unwrap();
        std::os::unix::fs::symlink(&moved, &entry).unwrap();
        assert_eq!(cache.get(|| Key::of(1)), None);
        fs::remove_file(&entry).unwrap();
        fs::create_dir(&entry).unwrap();
        cache.put(|| (Key::of(1), vec![7]));
        assert_eq!(cache.get(|| Key::of(1)), None);
    }
}
