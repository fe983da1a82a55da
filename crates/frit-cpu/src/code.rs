//! From a kernel to code that can be called.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::{io, mem, ptr};

use cranelift_codegen::isa::{self, OwnedTargetIsa};
use frit_kernel::Kernel;
use frit_runtime::{DevicePtr, Watch};
use frit_types::{Error, Result};

use crate::machine::{Isa, Machine};
use crate::vector::{self, Function};
use crate::{avx, emit, pair, sse};

/// Each function starts a cache line, which is also what its constants need at most.
const FUNCTION_ALIGNMENT: usize = 64;

#[derive(Clone, Copy, Hash)]
pub struct Options {
    /// Otherwise one thread must run all blocks of a launch.
    pub is_threaded: bool,
    pub may_pair: bool,
}

pub struct Compiled {
    /// Machine code that runs at any aligned address.
    pub bytes: Vec<u8>,
    /// Whether it takes a range of pairs of blocks.
    pub is_paired: bool,
    /// Whether it runs in any process.
    pub is_portable: bool,
}

#[derive(Clone)]
pub struct Compiler {
    pub machine: Machine,
    /// Unless Frit's own back end takes the machine.
    cranelift: Option<OwnedTargetIsa>,
}

impl Compiler {
    pub fn new(machine: Machine) -> Result<Self> {
        match machine.isa {
            Isa::Sse => Self::with_cranelift(&sse::host()?, machine.lanes),
            _ => Ok(Self { machine, cranelift: None }),
        }
    }

    pub fn with_cranelift(isa: &isa::Builder, lanes: usize) -> Result<Self> {
        Ok(Self { machine: Machine { isa: Isa::Sse, lanes }, cranelift: Some(sse::configure(isa)?) })
    }

    /// All that machine code depends on beside its kernel: the back end, and the extensions of the instruction set.
    pub fn identity(&self) -> String {
        let flags = self.cranelift.iter().flat_map(|isa| isa.isa_flags());
        flags.fold(self.machine.isa.to_string(), |text, flag| format!("{text} {flag}"))
    }

    /// A function for single blocks, or for pairs if that is allowed and promises to be faster.
    pub fn function(&self, kernel: &Kernel, Options { is_threaded, may_pair }: Options) -> Function {
        let single = || emit::function(kernel, self.machine, is_threaded);
        if !may_pair {
            return single();
        }
        let machine = Machine { lanes: 2 * self.machine.lanes, ..self.machine };
        pair::faster(emit::function(&pair::paired(kernel), machine, is_threaded), single)
    }

    pub fn compile(&self, kernel: &Kernel, options: Options) -> Result<Compiled> {
        let function = self.function(kernel, options);
        if cfg!(any(test, debug_assertions)) {
            vector::verify(&function).map_err(|why| Error::Bug(format!("the vector IR of {}: {why}", kernel.name)))?;
        }
        let (bytes, is_portable) = match &self.cranelift {
            Some(isa) => sse::compile(&function, &**isa)?,
            None => (avx::compile(&function), true),
        };
        Ok(Compiled { bytes, is_paired: function.machine != self.machine, is_portable })
    }
}

/// Cranelift mixes legacy SSE with VEX instructions. Intel's processors run that mixture tens of times slower while the
/// upper halves of the vector registers are in use, which is how a library may have left them.
fn clear_upper_halves() {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: The processor has the instruction, and the compiler knows which registers it changes.
        unsafe { std::arch::x86_64::_mm256_zeroupper() }
    }
}

/// Compiled kernels in executable pages, which are never writable at the same time.
pub struct Executable {
    start: usize,
    pub bytes: usize,
    offsets: Vec<usize>,
}

impl Executable {
    pub fn new(functions: &[Compiled]) -> Result<Self> {
        let (mut offsets, mut bytes) = (vec![], 0);
        for function in functions {
            offsets.push(bytes);
            bytes += function.bytes.len().next_multiple_of(FUNCTION_ALIGNMENT);
        }
        let bytes = bytes.max(1);
        let (access, sharing) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: A fresh anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, access, sharing, -1, 0) };
        if start == libc::MAP_FAILED {
            let why = io::Error::last_os_error();
            return Err(Error::OutOfMemory(format!("cannot map {bytes} bytes for compiled kernels: {why}")));
        }
        let this = Self { start: start as usize, bytes, offsets };
        for (function, &offset) in functions.iter().zip(&this.offsets) {
            // SAFETY: The mapping is writable, and was sized to hold each function at its offset.
            unsafe {
                ptr::copy_nonoverlapping(function.bytes.as_ptr(), start.cast::<u8>().add(offset), function.bytes.len())
            };
        }
        // SAFETY: The range is the mapping made above.
        if unsafe { libc::mprotect(start, bytes, libc::PROT_READ | libc::PROT_EXEC) } != 0 {
            return Err(Error::Device(format!(
                "cannot make compiled kernels executable: {}",
                io::Error::last_os_error()
            )));
        }
        Ok(this)
    }

    /// Runs some of a kernel's blocks.
    ///
    /// # Safety
    /// `args` and `scratch` must be as large as the kernel takes them to be, and `blocks` a part of its grid that is
    /// not empty.
    pub unsafe fn run(&self, function: usize, args: &[DevicePtr], scratch: *mut u8, blocks: Range<u32>, watch: Watch) {
        type Entry = unsafe extern "C" fn(*const DevicePtr, *mut u8, u32, u32, &AtomicU32, u32);
        let address = (self.start + self.offsets[function]) as *const ();
        clear_upper_halves();
        // SAFETY: The address is that of a function with this signature, and the caller vouches for its arguments.
        unsafe {
            mem::transmute::<*const (), Entry>(address)(
                args.as_ptr(),
                scratch,
                blocks.start,
                blocks.end,
                watch.count,
                watch.at_start,
            )
        }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: The mapping is this value's own, and running code borrows the value.
        unsafe { libc::munmap(self.start as *mut _, self.bytes) };
    }
}
