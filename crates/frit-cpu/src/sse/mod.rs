//! The back end for processors without AVX2: the vector IR as Cranelift IR, which Cranelift compiles.
//!
//! A vector becomes *parts* of 128 bits, and a mask has lanes of 32 bits. What has no vector instruction is done a lane
//! at a time.

mod arithmetic;
mod lower;
mod memory;

use cranelift_codegen::binemit::Reloc;
use cranelift_codegen::control::ControlPlane;
use cranelift_codegen::ir::{ExternalName, LibCall};
use cranelift_codegen::isa::{self, OwnedTargetIsa, TargetIsa};
use cranelift_codegen::settings::{self, Configurable};
use cranelift_codegen::{Context, FinalizedRelocTarget};
use frit_types::{Error, Result};

use crate::vector::Function;

/// The code generator for this machine, with every extension that it has.
pub fn host() -> Result<isa::Builder> {
    cranelift_native::builder().map_err(|why| Error::Device(format!("cannot compile for this CPU: {why}")))
}

pub fn configure(builder: &isa::Builder) -> Result<OwnedTargetIsa> {
    let mut flags = settings::builder();
    let verify = if cfg!(any(test, debug_assertions)) { "true" } else { "false" };
    let settings = [
        // The optimiser's order of instructions would keep more values alive.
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

/// Machine code, and whether it runs in any process.
pub fn compile(function: &Function, isa: &dyn TargetIsa) -> Result<(Vec<u8>, bool)> {
    let name = &function.name;
    let mut context = Context::for_function(lower::function(function, isa.default_call_conv()));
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
