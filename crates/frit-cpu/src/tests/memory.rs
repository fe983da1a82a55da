//! The heap, on mocks of the files of control groups.

use std::fs;

use frit_types::Error;
use tempfile::TempDir;

use crate::memory::Heap;

const MIB: usize = 1 << 20;
const MACHINE: usize = 4096 * MIB;
const VERSION_1: &str = "35 30 0:31 /docker/a\\134x2db /sys/memory rw,nosuid shared:9 - cgroup cgroup rw,cpu,memory\n";
const VERSION_2: &str = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 / /sys/unified rw - cgroup2 cgroup2 rw\n";

struct Machine(TempDir);

impl Machine {
    fn new(groups: &str, mounts: &str) -> Self {
        let machine = Self(TempDir::new().unwrap());
        machine.write("proc/self/cgroup", groups).write("proc/self/mountinfo", mounts);
        machine
    }

    fn write(&self, path: &str, contents: impl std::fmt::Display) -> &Self {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{contents}\n")).unwrap();
        self
    }

    fn heap(&self, swap: usize) -> Heap {
        Heap::on_machine(self.0.path(), MACHINE, swap)
    }

    fn room_in_mib(&self, swap: usize) -> (usize, usize) {
        let (free, total) = self.heap(swap).room();
        (free / MIB, total / MIB)
    }
}

#[test]
fn without_a_limit_the_heap_has_the_whole_machine() {
    let machine = Machine::new("0::/job", VERSION_2);
    machine.write("sys/unified/job/memory.max", "max").write("sys/unified/job/memory.current", MIB);
    assert_eq!(machine.room_in_mib(4 * MIB), (4100, 4100));
    assert_eq!(Machine::new("nonsense", "- - -").room_in_mib(0), (4096, 4096));
}

#[test]
fn every_group_of_version_2_up_to_the_root_has_its_say() {
    let machine = Machine::new("0::/batch/job/step", VERSION_2);
    machine.write("sys/unified/batch/job/step/memory.max", "max").write("sys/unified/batch/job/memory.max", 320 * MIB);
    machine.write("sys/unified/batch/job/memory.current", 100 * MIB);
    assert_eq!(machine.room_in_mib(0), (310 - 100, 320));
    // Other jobs have nearly filled the group above, partly with cached files.
    machine.write("sys/unified/batch/memory.max", 640 * MIB).write("sys/unified/batch/memory.current", 600 * MIB);
    machine.write("sys/unified/batch/memory.stat", format!("file 9\nactive_file {MIB}\ninactive_file {}", 9 * MIB));
    assert_eq!(machine.room_in_mib(0), (620 - 590, 320));
    machine.write("sys/unified/batch/memory.swap.max", 32 * MIB).write("sys/unified/batch/memory.swap.current", MIB);
    assert_eq!(machine.room_in_mib(1024 * MIB), (651 - 591, 352));
}

#[test]
fn a_container_of_version_1_has_only_its_own_group_mounted() {
    let machine = Machine::new("4:cpu,memory:/docker/a\\x2db/task\n0::/", &[VERSION_2, VERSION_1].concat());
    machine.write("sys/memory/task/memory.limit_in_bytes", i64::MAX / 4096 * 4096);
    machine.write("sys/memory/memory.limit_in_bytes", 320 * MIB).write("sys/memory/memory.usage_in_bytes", 100 * MIB);
    machine.write("sys/memory/memory.stat", format!("inactive_file {MIB}\ntotal_inactive_file {}", 40 * MIB));
    assert_eq!(machine.room_in_mib(0), (310 - 60, 320));
    machine.write("sys/memory/memory.memsw.limit_in_bytes", 640 * MIB);
    machine.write("sys/memory/memory.memsw.usage_in_bytes", 140 * MIB);
    assert_eq!(machine.room_in_mib(1024 * MIB), (620 - 100, 640));
}

#[test]
#[allow(unsafe_code)]
fn a_buffer_counts_once_whether_or_not_it_has_been_touched() {
    let machine = Machine::new("0::/", VERSION_2);
    machine.write("sys/unified/memory.max", 64 * MIB).write("sys/unified/memory.current", 30 * MIB);
    let heap = machine.heap(0);
    let buffer = heap.allocate(20 * MIB).unwrap();
    let assert_is_left = |mib: usize| {
        assert!(matches!(heap.allocate((mib + 1) * MIB), Err(Error::OutOfMemory(_))));
        // SAFETY: The buffer is new.
        unsafe { heap.free(heap.allocate(mib * MIB).unwrap(), mib * MIB) };
    };
    assert_is_left(12);
    // SAFETY: The buffer is that long.
    unsafe { (buffer.0 as *mut u8).write_bytes(1, 20 * MIB) };
    machine.write("sys/unified/memory.current", 50 * MIB);
    assert_is_left(12);
    // SAFETY: Nothing uses the buffer again.
    unsafe { heap.free(buffer, 20 * MIB) };
    machine.write("sys/unified/memory.current", 30 * MIB);
    assert_is_left(32);
}
