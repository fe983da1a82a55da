//! What a thread has of each value so far: the elements in its registers, and the way to the others.

use frit_ir::Value;
use frit_kernel::{Reg, Regs, element};
use frit_types::Dims;
use rustc_hash::FxHashMap;

use super::code::Code;
use super::distribution::{Distribution, Packet};
use super::memref::MemRef;
use crate::index::{Coords, Index};

/// A thread picks among this many of its own registers by comparisons, rather than through local memory.
pub const MAX_CHOICES: usize = 8;

#[derive(Default)]
pub struct ValueTable {
    stored: FxHashMap<Value, Stored>,
    /// Each element that has been evaluated, whether its value is stored or inlined.
    computed: FxHashMap<(Value, Coords), Reg>,
}

/// Where the instance keeps its part of a stage's result.
pub struct Storage {
    /// Where the part starts in the whole array, and its shape.
    pub origin: Coords,
    pub shape: Dims,
    /// If it is in registers.
    pub distribution: Option<Distribution>,
    pub memref: Option<MemRef>,
    /// The buffer that the value is also written to, and whether this instance is the one to do it.
    pub output: Option<(MemRef, Reg)>,
}

struct Stored {
    storage: Storage,
    /// This thread's elements under the distribution, in order.
    slots: Vec<Reg>,
    /// Every element that this thread has, by its position in the part.
    held: FxHashMap<Index, Reg>,
}

impl ValueTable {
    /// Makes room for a value that [`put`](Self::put) will fill, or that is already in its memref.
    pub fn insert(&mut self, value: Value, storage: Storage) {
        self.stored.insert(value, Stored { storage, slots: vec![], held: FxHashMap::default() });
    }

    pub fn remove(&mut self, value: Value) {
        self.stored.remove(&value);
    }

    pub fn storage(&self, value: Value) -> Option<&Storage> {
        self.stored.get(&value).map(|stored| &stored.storage)
    }

    pub fn is_stored(&self, value: Value) -> bool {
        self.stored.contains_key(&value)
    }

    /// Of a value in registers.
    pub fn distribution(&self, value: Value) -> Option<&Distribution> {
        self.storage(value)?.distribution.as_ref()
    }

    /// Of a value that lives nowhere else.
    pub fn only_memref(&self, value: Value) -> Option<&MemRef> {
        self.storage(value).filter(|storage| storage.distribution.is_none())?.memref.as_ref()
    }

    /// An element that has been evaluated, if its register is still visible.
    pub fn recall(&self, code: &Code, element: &(Value, Coords)) -> Option<Reg> {
        self.computed.get(element).copied().filter(|&reg| code.b.is_visible(reg))
    }

    pub fn remember(&mut self, element: (Value, Coords), reg: Reg) {
        self.computed.insert(element, reg);
    }

    /// Gives a value its elements at the points of `packets`.
    pub fn put(
        &mut self,
        code: &mut Code,
        value: Value,
        distribution: &Distribution,
        packets: &[Packet],
        regs: &[Reg],
    ) {
        let Some(stored) = self.stored.get_mut(&value) else { return };
        if stored.storage.distribution.is_some() {
            stored.slots.extend(regs);
            for (point, &reg) in packets.iter().flat_map(|packet| &packet.points).zip(regs) {
                stored.held.insert(code.indices.flatten(point, &stored.storage.shape), reg);
            }
        }
        let always = code.b.pred(true);
        for (memref, guard) in
            [stored.storage.memref.clone().map(|memref| (memref, always)), stored.storage.output.clone()]
                .into_iter()
                .flatten()
        {
            memref.store_packets(code, guard, distribution, packets, regs);
        }
    }

    /// An element of a stored value, by the cheapest way to it.
    pub fn read(&mut self, code: &mut Code, value: Value, at: &[Index]) -> Reg {
        let origin = self.stored[&value].storage.origin.clone();
        let point = code.shifted(at, &origin, -1);
        let stored = &self.stored[&value];
        let position = code.indices.flatten(&point, &stored.storage.shape);
        if let Some(&reg) = stored.held.get(&position).filter(|&&reg| code.b.is_visible(reg)) {
            return reg;
        }
        let memref = stored.storage.memref.clone();
        if let Some(distribution) = stored.storage.distribution.clone() {
            let choices: i64 =
                point.iter().map(|&x| code.indices.range(x)).map(|(low, high)| (high - low + 1).min(1 << 8)).product();
            if distribution.lanes == 1 && (memref.is_none() || choices <= MAX_CHOICES as i64) {
                return self.choose(code, value, point);
            }
            if let Some(reg) = self.shuffled(code, value, &distribution, &point) {
                return reg;
            }
        }
        let memref = memref.expect("what is not in every thread's registers has a memref");
        let cell = memref.cell(code, &point);
        let (regs, place) = memref.load_run(code, cell);
        let regs: Regs = regs.into_iter().map(|reg| element::decode(&mut code.b, memref.dtype, reg)).collect();
        if let Some(stored) = self.stored.get_mut(&value) {
            for (k, &reg) in regs.iter().enumerate() {
                let held = stored.held.entry(position.plus(k as i64 - place as i64)).or_insert(reg);
                *held = if code.b.is_visible(*held) { *held } else { reg };
            }
        }
        regs[place]
    }

    /// An element of a value that the thread holds whole.
    fn choose(&self, code: &mut Code, value: Value, mut point: Coords) -> Reg {
        let stored = &self.stored[&value];
        let Some(dim) = point.iter().position(|x| x.as_constant().is_none()) else {
            return stored.slots[code.indices.flatten(&point, &stored.storage.shape).constant as usize];
        };
        let (x, last) = (point[dim], stored.storage.shape[dim] as i64 - 1);
        let (low, high) = code.indices.range(x);
        let (low, high) = (low.clamp(0, last), high.clamp(0, last));
        point[dim] = Index::ZERO.plus(low);
        let first = self.choose(code, value, point.clone());
        (low + 1..=high).fold(first, |earlier, k| {
            point[dim] = Index::ZERO.plus(k);
            let (this, here) = (self.choose(code, value, point.clone()), code.between(x, k, k));
            code.b.select(here, this, earlier)
        })
    }

    /// An element from another lane of the warp, if every lane knows which register to offer.
    fn shuffled(&self, code: &mut Code, value: Value, distribution: &Distribution, point: &[Index]) -> Option<Reg> {
        let ([_, steps, inner], Distribution { shape, dims, .. }) = (distribution.radices(), distribution);
        if code.is_divergent
            || distribution.lanes == 1
            || distribution.span() > code.b.target.warp as usize
            || steps * distribution.run > 1
        {
            return None;
        }
        let before = code.indices.flatten(&point[..dims.start], &shape[..dims.start]).as_constant()?;
        let after = code.indices.flatten(&point[dims.end..], &shape[dims.end..]).as_constant()?;
        let offered = self.stored[&value].slots[before as usize * inner + after as usize];
        let unit = code.indices.flatten(&point[dims.clone()], &shape[dims.clone()]);
        let lane = code.indices.scale(unit, distribution.stride);
        Some(code.shuffle(offered, lane, distribution.span()))
    }
}
