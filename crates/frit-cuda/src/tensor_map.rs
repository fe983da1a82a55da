//! The descriptors through which the copy engine reads an array.

#![allow(unsafe_code)]

use std::ffi::c_int;

use frit_kernel::TensorMap;
use frit_runtime::DevicePtr;
use frit_types::{Error, Result};

use crate::driver::{Descriptor, Driver};
use crate::queue::Queue;

const UINT16: c_int = 1;
const NOT_INTERLEAVED: c_int = 0;
const FETCH_128_BYTES: c_int = 2;
const FILL_WITH_ZEROS: c_int = 0;

/// The driver lists dimensions from the last to the first.
pub fn encode(queue: &Queue, map: &TensorMap, array: DevicePtr) -> Result<Descriptor> {
    let (driver, rank) = (Driver::get()?, map.shape.len());
    let encode = driver
        .encode_tensor_map
        .ok_or_else(|| Error::Device("the NVIDIA driver is too old for this GPU's matmuls".into()))?;
    let (mut sizes, mut strides, mut sides) =
        ([0; TensorMap::MAX_RANK], [0; TensorMap::MAX_RANK], [1; TensorMap::MAX_RANK]);
    for (dim, &size) in map.shape.iter().rev().enumerate() {
        sizes[dim] = size as u64;
        strides[dim] = 2 * sizes[..=dim].iter().product::<u64>();
    }
    (sides[0], sides[rank - 1 - map.along]) = (map.width as u32, map.lines as u32);
    let (mut descriptor, steps, swizzle) =
        (Descriptor([0; _]), [1; TensorMap::MAX_RANK], map.width.ilog2() as c_int - 3);
    // SAFETY: the pointers are to locals, each with an entry for every dimension.
    queue.call("describing an array to the copy engine", |_| unsafe {
        encode(
            &mut descriptor,
            UINT16,
            rank as u32,
            array.0,
            sizes.as_ptr(),
            strides.as_ptr(),
            sides.as_ptr(),
            steps.as_ptr(),
            NOT_INTERLEAVED,
            swizzle,
            FETCH_128_BYTES,
            FILL_WITH_ZEROS,
        )
    })?;
    Ok(descriptor)
}
