//! How JAX learns the layout of an array: always row-major, and [packed](frit_types::ArrayType::packed) where it can be.
#![allow(unsafe_code)]

use frit_types::Result;

use crate::api::{EntryPoint, entry_points};
use crate::buffer::Buffer;
use crate::dlpack;
use crate::ffi::{Extension, Failure, Handle, Header, Lent, Slice, destroy, enter, get, layouts};
use crate::shape::Shape;

/// `PJRT_Layouts_Extension`.
#[repr(C)]
pub struct Layouts {
    start: Extension,
    entry_points: [EntryPoint; 5],
    /// Without those of an executable's results and parameters, JAX takes the defaults.
    absent: [Option<EntryPoint>; 2],
}

const KIND: u32 = 4;

pub static LAYOUTS: Layouts = Layouts {
    start: Extension::of::<Layouts>(KIND).before(&dlpack::STREAMS),
    entry_points: entry_points! {
        Layouts_MemoryLayout_Destroy = destroy::<String>,
        Layouts_MemoryLayout_Serialize = get(|text: &String| Lent::new(text.as_bytes())),
        Layouts_PJRT_Client_GetDefaultLayout = default_layout,
        Layouts_PJRT_Buffer_MemoryLayout = get(|buffer: &Buffer| layout(&buffer.shape)),
        Layouts_PJRT_Topology_GetDefaultLayout = default_layout,
    },
    absent: [None; 2],
};

/// In XLA's words: the dimensions from minor to major, and the bits of an element that shares a byte.
fn layout(Shape { ty, dims, .. }: &Shape) -> Handle<String> {
    let order: Vec<String> = (0..dims.len()).rev().map(|dim| dim.to_string()).collect();
    let bits = if ty.dtype.per_byte() > 1 { format!(":E({})", ty.dtype.bits()) } else { String::new() };
    Handle::new(format!("{{{}{bits}}}", order.join(",")))
}

#[repr(C)]
struct DefaultLayout {
    owner: usize,
    element_type: u32,
    dims: Slice<i64>,
    layout: Handle<String>,
}

fn default_layout(args: &mut DefaultLayout) -> Result<()> {
    args.layout = layout(&Shape::parse(args.element_type, &args.dims)?);
    Ok(())
}

layouts! {
    Layouts, 0..80 { entry_points: 24, absent: 64 }
    DefaultLayout, 16..56 { element_type: 24, dims: 32, layout: 48 }
}
