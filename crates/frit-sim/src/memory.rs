//! A kernel's memories during one launch, and checked accesses to them.

use std::collections::BTreeMap;

use cranelift_entity::SecondaryMap;
use frit_kernel::{Mem, Memory, Space, eval};
use frit_runtime::DevicePtr;

use crate::Fault;
use crate::decode::{Access, Action, Pointer, Program};
use crate::heap::{Heap, HeapByte, poison};
use crate::lanes::{MAX_LANES, Mask, Registers, RowId, active};
use crate::races::{Event, Kind, Region, Shadow, Time};
use crate::tma::BarrierState;
use crate::warp::Warp;

/// Where a memory lies. Outside global memory only `place.offset` counts.
#[derive(Clone, Copy, Default)]
struct View {
    place: HeapByte,
    /// The records of global memory that the kernel writes.
    region: Option<Region>,
    /// The view's byte offset in its region, and the logarithm of the bytes in a granule.
    region_offset: usize,
    granule_shift: u32,
}

/// The shared memory of one block.
pub struct Shared {
    bytes: Vec<u8>,
    region: Region,
    born: Time,
    /// By their offsets.
    pub barriers: BTreeMap<usize, BarrierState>,
}

impl Shared {
    pub fn reset(&mut self, now: Time) {
        poison(&mut self.bytes);
        self.born = now;
    }
}

pub struct Memories<'a> {
    pub program: &'a Program,
    heap: &'a mut Heap,
    pub shadow: &'a mut Shadow,
    views: SecondaryMap<Mem, View>,
    /// What a block's shared memory needs: the kinds of access to it, and the size of its granules.
    shared_accessed: [bool; 3],
    shared_shift: u32,
}

impl<'a> Memories<'a> {
    /// Checks the arguments, and lays out records for all memory on which threads could race.
    pub fn bind(
        program: &'a Program,
        args: &[DevicePtr],
        heap: &'a mut Heap,
        shadow: &'a mut Shadow,
    ) -> Result<Self, String> {
        let kernel = &program.kernel;
        if args.len() != kernel.params {
            return Err(format!("it takes {} arguments, and was given {}", kernel.params, args.len()));
        }
        shadow.reset();
        let views = SecondaryMap::new();
        let mut this = Self { program, heap, shadow, views, shared_accessed: [false; 3], shared_shift: 0 };
        let (mut global, mut shared, mut local_end) = (vec![], vec![], 0);
        for (mem, memory) in kernel.mems.iter().filter(|&(mem, _)| program.accessed[mem].contains(&true)) {
            match memory.space {
                Space::Global { .. } if memory.cells == 0 => {}
                Space::Global { param, .. } => {
                    let blame = |problem| format!("{}: {problem}", this.describe(mem));
                    if !args[param].0.is_multiple_of(16) {
                        return Err(blame(format!("the buffer at {:#x} is misaligned", args[param].0)));
                    }
                    this.views[mem].place = this.heap.find(args[param], memory.bytes()).map_err(blame)?;
                    global.push(mem);
                }
                Space::Shared { offset } => {
                    this.views[mem].place.offset = offset;
                    shared.push(mem);
                }
                Space::Local => {
                    this.views[mem].place.offset = local_end;
                    local_end += memory.bytes();
                }
            }
        }
        (this.shared_accessed, this.shared_shift) = this.share_granules(&shared, 0);
        global.sort_by_key(|&mem| this.views[mem].place);
        let mut rest = &global[..];
        while !rest.is_empty() {
            rest = this.bind_overlapping(rest)?;
        }
        Ok(this)
    }

    /// Gives one region to the first of the sorted global memories and all that overlap it. Returns the others.
    fn bind_overlapping<'m>(&mut self, sorted: &'m [Mem]) -> Result<&'m [Mem], String> {
        let Program { kernel, accessed, .. } = self.program;
        let start = self.views[sorted[0]].place;
        let (mut end, mut count) = (start, 0);
        while let Some(&mem) = sorted.get(count).filter(|&&mem| count == 0 || self.views[mem].place < end) {
            end.offset = end.offset.max(self.views[mem].place.offset + kernel.mems[mem].bytes());
            count += 1;
        }
        let (group, rest) = sorted.split_at(count);
        let is_written = |&&mem: &&Mem| accessed[mem][Kind::Write as usize] || accessed[mem][Kind::Atomic as usize];
        let Some(&written) = group.iter().find(is_written) else { return Ok(rest) };
        let is_read_only = |&&mem: &&Mem| matches!(kernel.mems[mem].space, Space::Global { writable: false, .. });
        if let Some(&read_only) = group.iter().find(is_read_only) {
            return Err(format!("it writes {}, which overlaps {}", self.describe(written), self.describe(read_only)));
        }
        let (accessed, shift) = self.share_granules(group, start.offset);
        let region = self.shadow.region((end.offset - start.offset) >> shift, accessed);
        group.iter().for_each(|&mem| self.views[mem].region = Some(region));
        Ok(rest)
    }

    /// Makes memories count granules of their smallest cell from `start`. Returns how they are accessed, and the shift.
    fn share_granules(&mut self, mems: &[Mem], start: usize) -> ([bool; 3], u32) {
        let Program { kernel, accessed, .. } = self.program;
        let shift = mems.iter().map(|&mem| kernel.mems[mem].cell.bytes().ilog2()).min().unwrap_or(0);
        for &mem in mems {
            let view = &mut self.views[mem];
            (view.region_offset, view.granule_shift) = (view.place.offset - start, shift);
        }
        (std::array::from_fn(|kind| mems.iter().any(|&mem| accessed[mem][kind])), shift)
    }

    pub fn new_shared(&mut self) -> Shared {
        let size = self.program.kernel.shared_bytes();
        let region = self.shadow.region(size >> self.shared_shift, self.shared_accessed);
        Shared { bytes: vec![0; size], region, born: 0, barriers: BTreeMap::new() }
    }

    pub fn cell_bytes(&self, mem: Mem) -> usize {
        self.program.kernel.mems[mem].cell.bytes()
    }

    fn describe(&self, mem: Mem) -> String {
        format!("{mem} ({})", self.program.kernel.mems[mem])
    }

    /// Checks and records an access of `count` cells from each of `cells`, by the lanes in `mask`. Gives the memory's
    /// bytes, unless it is local.
    pub fn touch<'s>(
        &'s mut self,
        Touch { kind, mem, cells, count, mask }: Touch<'_>,
        warp: &Warp,
        shared: &'s mut Shared,
    ) -> Result<&'s mut [u8], Fault> {
        let (memory, view) = (self.program.kernel.mems[mem], self.views[mem]);
        let width = memory.cell.bytes();
        let describe = |lane: usize| {
            let (thread, cell) = (warp.thread(lane), cells[lane] as i64);
            let cells = if count == 1 { format!("cell {cell}") } else { format!("{count} cells from cell {cell}") };
            format!("the {kind} by {thread} of {cells} of {mem} ({memory})")
        };

        let limit = if kind == Kind::Read { memory.bytes() / width } else { memory.cells };
        let starts = (limit + 1).saturating_sub(count);
        if let Some(lane) = active(mask).find(|&lane| cells[lane] >= starts || cells[lane] & (count - 1) != 0) {
            let problem = if cells[lane] >= starts { "out of bounds" } else { "misaligned" };
            return Err(format!("{} is {problem}", describe(lane)).into());
        }

        let (bytes, watched, origin) = match memory.space {
            Space::Global { .. } if mask != 0 => {
                (self.heap.tail(view.place), view.region.map(|region| (region, warp.history.grid)), warp.origin)
            }
            Space::Shared { offset } => (&mut shared.bytes[offset..], Some((shared.region, shared.born)), None),
            _ => (&mut [][..], None, None),
        };
        let Some((region, born)) = watched else { return Ok(bytes) };
        for lane in active(mask) {
            let first = (view.region_offset + cells[lane] * width) >> view.granule_shift;
            let granules = first..first + ((count * width) >> view.granule_shift);
            let event = Event { kind, thread: warp.thread(lane), lane, history: &warp.history, born };
            if let Err((earlier, other)) = self.shadow.record(&region, granules, &event) {
                let finding = match origin {
                    Some(_) => {
                        format!("a race: its {kind} of element {} meets another thread's {earlier}", cells[lane])
                    }
                    None => format!("{} races with the {earlier} by {other}", describe(lane)),
                };
                return Err(Fault { finding, origin });
            }
        }
        Ok(bytes)
    }

    pub fn access(&mut self, access: &Access, warp: &mut Warp, shared: &mut Shared) -> Result<(), Fault> {
        let (mem, cells) = (access.at.mem, warp.cells(access.at));
        let (memory, local_offset) = (self.program.kernel.mems[mem], self.views[mem].place.offset);
        let touch =
            Touch { kind: access.action.kind(), mem, cells: &cells, count: access.values.len(), mask: warp.mask };
        let (mut bytes, mut lane_stride) = (self.touch(touch, warp, shared)?, 0);
        if memory.space == Space::Local {
            lane_stride = warp.local.len() / warp.width as usize;
            bytes = &mut warp.local[local_offset..];
        }

        let width = memory.cell.bytes();
        let transfer = match width {
            1 => transfer::<1>,
            2 => transfer::<2>,
            4 => transfer::<4>,
            _ => transfer::<8>,
        };
        let offsets = std::array::from_fn(|lane| cells[lane].wrapping_mul(width).wrapping_add(lane * lane_stride));
        for (position, &row) in access.values.iter().enumerate() {
            transfer(access, &memory, &mut bytes[position * width..], &offsets, &mut warp.rows, row, warp.mask);
        }
        Ok(())
    }
}

pub struct Touch<'a> {
    pub kind: Kind,
    pub mem: Mem,
    pub cells: &'a [usize; MAX_LANES],
    pub count: usize,
    pub mask: Mask,
}

impl Warp {
    /// The cell that each lane points at.
    pub fn cells(&self, Pointer { index, index_ty, offset, .. }: Pointer) -> [usize; MAX_LANES] {
        self.rows.map(index, |index| eval::signed(index_ty, index).wrapping_add(offset) as usize)
    }
}

/// Moves one cell of `N` bytes for each active lane.
fn transfer<const N: usize>(
    access: &Access,
    memory: &Memory,
    bytes: &mut [u8],
    offsets: &[usize; MAX_LANES],
    rows: &mut Registers,
    row: RowId,
    mask: Mask,
) {
    let read = |bytes: &[u8], lane: usize| {
        let mut word = [0; 8];
        word[..N].copy_from_slice(&bytes[offsets[lane]..][..N]);
        u64::from_le_bytes(word)
    };
    let write = |bytes: &mut [u8], lane: usize, value: u64| {
        bytes[offsets[lane]..][..N].copy_from_slice(&value.to_le_bytes()[..N]);
    };
    match access.action {
        Action::Load => active(mask).for_each(|lane| rows.set(row, lane, read(bytes, lane))),
        Action::Store => active(mask).for_each(|lane| write(bytes, lane, rows.get(row, lane))),
        action => active(mask).for_each(|lane| {
            let (old, value) = (read(bytes, lane), rows.get(row, lane));
            let new = match action {
                Action::Atomic(op) => eval::binary(op.combiner(), memory.cell.ty(), old, value),
                Action::SwapIfEqual(expected) if rows.get(expected, lane) == old => value,
                _ => old,
            };
            write(bytes, lane, new);
            access.before.into_iter().for_each(|before| rows.set(before, lane, old));
        }),
    }
}
