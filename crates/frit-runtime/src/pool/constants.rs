//! A program's constants on the device. The schedule has their data too, so they can be evicted and uploaded again.

use std::sync::{Arc, Mutex, Weak};

use frit_kernel::Schedule;
use frit_types::Result;

use super::{Buffer, Pool, lock};

/// Empty while they are evicted.
type Buffers = Mutex<Vec<Buffer>>;

pub struct Constants(Arc<Buffers>);

impl Constants {
    pub fn upload(pool: &Pool, schedule: &Schedule) -> Result<Self> {
        let constants = Self(Arc::default());
        if !constants.buffers(pool, schedule)?.is_empty() {
            let mut all = lock(&pool.0.constants.0);
            if all.len() == all.capacity() {
                all.retain(|constants| constants.strong_count() > 0);
            }
            all.push(Arc::downgrade(&constants.0));
        }
        Ok(constants)
    }

    /// In the schedule's order.
    pub fn buffers(&self, pool: &Pool, schedule: &Schedule) -> Result<Vec<Buffer>> {
        let mut buffers = lock(&self.0);
        if buffers.len() < schedule.constants.len() {
            *buffers = schedule.constants.iter().map(|(_, data)| pool.upload(data)).collect::<Result<_>>()?;
        }
        Ok(buffers.clone())
    }
}

/// The constants of all a pool's programs.
#[derive(Default)]
pub struct AllConstants(Mutex<Vec<Weak<Buffers>>>);

impl AllConstants {
    /// Evicts them all, if there are exactly this many.
    pub fn evict_if_count_is(&self, count: usize) {
        let all: Vec<_> = lock(&self.0).iter().filter_map(Weak::upgrade).collect();
        if all.iter().map(|buffers| lock(buffers).len()).sum::<usize>() == count {
            all.iter().for_each(|buffers| lock(buffers).clear());
        }
    }
}
