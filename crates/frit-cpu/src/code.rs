//! From a kernel to code that can be called.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::{io, mem, ptr};

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::{ExternalName, Function, LibCall};
use cranelift_codegen::isa::{self, OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{Context, FinalizedRelocTarget};
use frit_kernel::Kernel;
use frit_runtime::{DevicePtr, Watch};
use frit_types::{Error, Result};

use crate::avx;
use crate::emit::{self, Width};

/// Each function starts a cache line, which is also more than its constants need.
const FUNCTION_ALIGNMENT: usize = 64;

/// The code generator for this machine, with every extension that it has.
pub fn host() -> Result<isa::Builder> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4.2") {
        return cranelift_native::builder().map_err(|why| Error::Device(format!("cannot compile for this CPU: {why}")));
    }
    Err(Error::Device("Frit's CPU device needs an x86-64 processor with SSE4.2".into()))
}

/// The widest vectors that this machine has a back end for.
pub fn host_width() -> Width {
    if avx::is_supported() { Width::Wide } else { Width::Narrow }
}

#[derive(Clone)]
pub struct Compiler {
    isa: OwnedTargetIsa,
    width: Width,
}

impl Compiler {
    pub fn new(isa: &isa::Builder, width: Width) -> Result<Self> {
        Ok(Self { isa: configure(isa)?, width })
    }

    /// All that machine code depends on beside its kernel: the back end, and the extensions of the instruction set.
    pub fn identity(&self) -> String {
        self.isa.isa_flags().iter().fold(format!("{:?}", self.width), |text, flag| format!("{text} {flag}"))
    }

    pub fn function(&self, kernel: &Kernel, is_threaded: bool) -> Function {
        emit::function(kernel, &*self.isa, self.width, is_threaded)
    }

    /// Machine code that runs at any aligned address, and whether it runs in any process.
    pub fn compile(&self, kernel: &Kernel, is_threaded: bool) -> Result<(Vec<u8>, bool)> {
        let function = self.function(kernel, is_threaded);
        match self.width {
            Width::Narrow => compile_narrow(function, &*self.isa),
            Width::Wide => Ok((avx::compile(function), true)),
        }
    }
}

fn configure(builder: &isa::Builder) -> Result<OwnedTargetIsa> {
    let mut flags = settings::builder();
    let verify = if cfg!(debug_assertions) { "true" } else { "false" };
    let settings = [
        ("opt_level", "none"),
        ("enable_verifier", verify),
        ("unwind_info", "false"),
        // A large kernel's frame must not step over the stack's guard page.
        ("enable_probestack", "true"),
        ("probestack_strategy", "inline"),
    ];
    for (name, value) in settings {
        flags.set(name, value).map_err(|error| Error::Bug(format!("Cranelift's setting {name}: {error}")))?;
    }
    builder.finish(settings::Flags::new(flags)).map_err(|error| Error::Device(format!("Cranelift: {error}")))
}

fn compile_narrow(function: Function, isa: &dyn TargetIsa) -> Result<(Vec<u8>, bool)> {
    let name = function.name.clone();
    let mut context = Context::for_function(function);
    let compiled = (context.compile(isa, &mut ControlPlane::default()))
        .map_err(|error| Error::Bug(format!("Cranelift refused the kernel {name}: {:?}", error.inner)))?;
    let mut bytes = compiled.code_buffer().to_vec();
    // A processor without fused multiply-add calls a routine that rounds only once.
    for reloc in compiled.buffer.relocs() {
        let routine = match (reloc.kind, &reloc.target) {
            (Reloc::Abs8, FinalizedRelocTarget::ExternalName(ExternalName::LibCall(LibCall::FmaF32))) => {
                fma_f32 as *const ()
            }
            (Reloc::Abs8, FinalizedRelocTarget::ExternalName(ExternalName::LibCall(LibCall::FmaF64))) => {
                fma_f64 as *const ()
            }
            _ => return Err(Error::Bug(format!("the kernel {name} needs the relocation {reloc:?}"))),
        };
        bytes[reloc.offset as usize..][..8].copy_from_slice(&(routine as i64 + reloc.addend).to_le_bytes());
    }
    Ok((bytes, compiled.buffer.relocs().is_empty()))
}

extern "C" fn fma_f32(a: f32, b: f32, c: f32) -> f32 {
    a.mul_add(b, c)
}

extern "C" fn fma_f64(a: f64, b: f64, c: f64) -> f64 {
    a.mul_add(b, c)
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
    pub fn new(functions: &[Vec<u8>]) -> Result<Self> {
        let (mut offsets, mut bytes) = (vec![], 0);
        for function in functions {
            offsets.push(bytes);
            bytes += function.len().next_multiple_of(FUNCTION_ALIGNMENT);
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
            unsafe { ptr::copy_nonoverlapping(function.as_ptr(), start.cast::<u8>().add(offset), function.len()) };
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
