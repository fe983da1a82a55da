//! Assembled modules, and the few that a process keeps whether or not there is a cache.

use std::collections::VecDeque;
use std::sync::Mutex;

use frit_cache::Key;
use serde::{Deserialize, Serialize};

use crate::lock;

/// How many general kernels a process remembers, and the largest module that it keeps for one.
const RECENT_KERNELS: usize = 128;
const RECENT_BYTES: usize = 16 << 10;

/// Machine code, or PTX with a final NUL.
#[derive(Clone)]
pub(crate) struct Image {
    pub bytes: Vec<u8>,
    pub kernels: Vec<Member>,
}

#[derive(Clone)]
pub(crate) struct Member {
    pub position: usize,
    pub symbol: String,
    /// Unknown for PTX.
    pub resources: Option<Resources>,
}

/// What the assembler gave one kernel.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Resources {
    pub registers: u32,
    pub local_bytes: usize,
}

/// The general kernels that were last assembled, each in an image that lists only it.
#[derive(Default)]
pub(crate) struct Recent(Mutex<VecDeque<(Key, Image)>>);

impl Recent {
    pub fn find(&self, key: Key, position: usize) -> Option<Image> {
        let mut image = lock(&self.0).iter().find(|(known, _)| *known == key)?.1.clone();
        image.kernels[0].position = position;
        Some(image)
    }

    pub fn keep(&self, key: Key, image: &Image, member: &Member) {
        if image.bytes.len() <= RECENT_BYTES {
            let mut recent = lock(&self.0);
            recent.truncate(RECENT_KERNELS - 1);
            recent.push_front((key, Image { bytes: image.bytes.clone(), kernels: vec![member.clone()] }));
        }
    }
}
