//! The few entry points of `libcuda` that Frit uses, looked up at run time.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use frit_kernel::TensorMap;
use frit_types::{Error, Result};
use libloading::Library;

use crate::release::Release;

/// A context, stream, event, module, function, graph or node.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(*mut c_void);

// SAFETY: a handle is only ever passed to the driver, which may be called from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// A handle that has come from another library as a number.
    pub fn at(address: usize) -> Self {
        Self(ptr::with_exposed_provenance_mut(address))
    }

    pub fn address(self) -> usize {
        self.0.expose_provenance()
    }
}

impl Default for Handle {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
#[must_use]
pub struct Status(c_int);

impl Status {
    pub const SUCCESS: Self = Self(0);
    const OUT_OF_MEMORY: Self = Self(2);
    pub const NOT_READY: Self = Self(600);
    const LAUNCH_TIMEOUT: Self = Self(702);
}

#[derive(Clone, Copy)]
#[repr(i32)]
pub enum DeviceAttribute {
    BlockThreads = 1,
    Processors = 16,
    MemoryKilohertz = 36,
    MemoryBusBits = 37,
    CommonCacheBytes = 38,
    ProcessorThreads = 39,
    Major = 75,
    Minor = 76,
    ProcessorRegisters = 82,
    CooperativeLaunch = 95,
    BlockSharedBytes = 97,
}

#[derive(Clone, Copy)]
#[repr(i32)]
pub enum FunctionAttribute {
    MaxThreads = 0,
    LocalBytes = 3,
    Registers = 4,
    DynamicSharedBytes = 8,
}

#[repr(i32)]
pub enum CompilerOption {
    ErrorLog = 5,
    ErrorLogBytes = 6,
    LineTables = 13,
}

/// `CUDA_KERNEL_NODE_PARAMS_v1`.
#[repr(C)]
pub struct KernelNode {
    pub function: Handle,
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub dynamic_shared: c_uint,
    pub args: *mut *const u64,
    pub extra: *mut *mut c_void,
}

/// `CUDA_MEMCPY3D`, for one row of the card's own memory.
#[repr(C)]
pub struct CopyNode {
    from: CopyEnd,
    to: CopyEnd,
    extent: [usize; 3],
}

#[derive(Default)]
#[repr(C)]
struct CopyEnd {
    origin_and_level: [usize; 4],
    memory_type: c_int,
    host: usize,
    device: u64,
    array_and_reserved: [usize; 2],
    pitch_and_height: [usize; 2],
}

impl CopyNode {
    pub fn new(to: u64, from: u64, bytes: usize) -> Self {
        const DEVICE_MEMORY: c_int = 2;
        let end = |device| CopyEnd { memory_type: DEVICE_MEMORY, device, ..CopyEnd::default() };
        Self { from: end(from), to: end(to), extent: [bytes, 1, 1] }
    }
}

#[repr(i32)]
pub enum NodeAttribute {
    Cooperative = 2,
}

/// `CUlaunchAttributeValue`, for an attribute that is one integer.
#[repr(C, align(64))]
pub struct NodeAttributeValue(pub c_int);

#[repr(i32)]
pub enum Limit {
    StackBytes = 0,
}

pub const PINNED_AND_MAPPED: c_uint = 2;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_WITHOUT_TIMING: c_uint = 2;
pub const CAPTURE_MODE_RELAXED: c_int = 2;
pub const NOT_CAPTURING: c_int = 0;

/// `CUtensorMap`.
#[repr(C, align(128))]
pub struct Descriptor(pub [u64; TensorMap::BYTES / 8]);

type EncodeTensorMap = unsafe extern "C" fn(
    *mut Descriptor,
    c_int,
    u32,
    u64,
    *const u64,
    *const u64,
    *const u32,
    *const u32,
    c_int,
    c_int,
    c_int,
    c_int,
) -> Status;

macro_rules! entry_points {
    ($($name:ident = $symbol:literal ($($param:ty),*);)*) => {
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($param),*) -> Status,)*
            /// From CUDA 12, as are warpgroups.
            pub encode_tensor_map: Option<EncodeTensorMap>,
            _library: Library,
        }

        impl Driver {
            fn look_up(library: Library) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: the type is the symbol's documented one, and the library is kept beside the pointer.
                    $($name: *unsafe { library.get($symbol.as_bytes()) }?,)*
                    // SAFETY: as above.
                    encode_tensor_map: unsafe { library.get(b"cuTensorMapEncodeTiled") }.ok().map(|symbol| *symbol),
                    _library: library,
                })
            }
        }
    };
}

entry_points! {
    init = "cuInit"(c_uint);
    version = "cuDriverGetVersion"(*mut c_int);
    error_name = "cuGetErrorName"(Status, *mut *const c_char);
    error_text = "cuGetErrorString"(Status, *mut *const c_char);
    device_count = "cuDeviceGetCount"(*mut c_int);
    device_memory = "cuDeviceTotalMem_v2"(*mut usize, c_int);
    device = "cuDeviceGet"(*mut c_int, c_int);
    device_name = "cuDeviceGetName"(*mut u8, c_int, c_int);
    device_attribute = "cuDeviceGetAttribute"(*mut c_int, DeviceAttribute, c_int);
    retain_context = "cuDevicePrimaryCtxRetain"(*mut Handle, c_int);
    set_context = "cuCtxSetCurrent"(Handle);
    current_context = "cuCtxGetCurrent"(*mut Handle);
    exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(*mut c_int);
    capture_status = "cuStreamIsCapturing"(Handle, *mut c_int);
    limit = "cuCtxGetLimit"(*mut usize, Limit);
    set_limit = "cuCtxSetLimit"(Limit, usize);
    create_stream = "cuStreamCreate"(*mut Handle, c_uint);
    query_stream = "cuStreamQuery"(Handle);
    wait_for_stream = "cuStreamSynchronize"(Handle);
    make_stream_wait = "cuStreamWaitEvent"(Handle, Handle, c_uint);
    destroy_stream = "cuStreamDestroy_v2"(Handle);
    create_event = "cuEventCreate"(*mut Handle, c_uint);
    record_event = "cuEventRecord"(Handle, Handle);
    query_event = "cuEventQuery"(Handle);
    wait_for_event = "cuEventSynchronize"(Handle);
    time_between = "cuEventElapsedTime"(*mut f32, Handle, Handle);
    destroy_event = "cuEventDestroy_v2"(Handle);
    memory_info = "cuMemGetInfo_v2"(*mut usize, *mut usize);
    allocate = "cuMemAlloc_v2"(*mut u64, usize);
    free = "cuMemFree_v2"(u64);
    allocate_pinned = "cuMemHostAlloc"(*mut *mut u8, usize, c_uint);
    free_pinned = "cuMemFreeHost"(*mut u8);
    copy_to_device = "cuMemcpyHtoDAsync_v2"(u64, *const u8, usize, Handle);
    copy_to_host = "cuMemcpyDtoHAsync_v2"(*mut u8, u64, usize, Handle);
    copy_on_device = "cuMemcpyDtoDAsync_v2"(u64, u64, usize, Handle);
    write_word = "cuStreamWriteValue32_v2"(Handle, u64, u32, c_uint);
    call_host = "cuLaunchHostFunc"(Handle, unsafe extern "C" fn(*mut c_void), *mut c_void);
    load_module = "cuModuleLoadDataEx"(*mut Handle, *const u8, c_uint, *mut CompilerOption, *mut *mut c_void);
    unload_module = "cuModuleUnload"(Handle);
    function = "cuModuleGetFunction"(*mut Handle, Handle, *const c_char);
    function_attribute = "cuFuncGetAttribute"(*mut c_int, FunctionAttribute, Handle);
    set_function_attribute = "cuFuncSetAttribute"(Handle, FunctionAttribute, c_int);
    resident_blocks = "cuOccupancyMaxActiveBlocksPerMultiprocessor"(*mut c_int, Handle, c_int, usize);
    create_graph = "cuGraphCreate"(*mut Handle, c_uint);
    add_kernel_node = "cuGraphAddKernelNode"(*mut Handle, Handle, *const Handle, usize, *const KernelNode);
    add_copy_node = "cuGraphAddMemcpyNode"(*mut Handle, Handle, *const Handle, usize, *const CopyNode, Handle);
    set_node_attribute = "cuGraphKernelNodeSetAttribute"(Handle, NodeAttribute, *const NodeAttributeValue);
    instantiate_graph = "cuGraphInstantiateWithFlags"(*mut Handle, Handle, u64);
    patch_kernel_node = "cuGraphExecKernelNodeSetParams"(Handle, Handle, *const KernelNode);
    patch_copy_node = "cuGraphExecMemcpyNodeSetParams"(Handle, Handle, *const CopyNode, Handle);
    launch_graph = "cuGraphLaunch"(Handle, Handle);
    destroy_instance = "cuGraphExecDestroy"(Handle);
    destroy_graph = "cuGraphDestroy"(Handle);
    launch = "cuLaunchKernel"(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *const u64, *mut *mut c_void
    );
    launch_cooperative = "cuLaunchCooperativeKernel"(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *const u64
    );
}

impl Driver {
    /// The library is never unloaded, so that a call during the process's exit gets an error and not a crash.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: the driver's initialisers ask nothing of the process that loads it.
        let library = unsafe { Library::new("libcuda.so.1") }
            .map_err(|error| Error::Device(format!("the NVIDIA driver could not be loaded ({error})")))?;
        let driver =
            Self::look_up(library).map_err(|error| Error::Device(format!("the NVIDIA driver is too old ({error})")))?;
        // SAFETY: it takes no pointer.
        driver.check(unsafe { (driver.init)(0) }, "starting the NVIDIA driver")?;
        Ok(driver)
    }

    /// The newest release of CUDA that it can run.
    pub fn release(&self) -> Result<Release> {
        let mut version = 0;
        // SAFETY: the pointer is to a local.
        self.check(unsafe { (self.version)(&mut version) }, "asking the driver's version")?;
        Ok(Release { major: version as u32 / 1000, minor: version as u32 % 1000 / 10, build: None })
    }

    /// `doing` is the subject of "... failed".
    pub fn check(&self, status: Status, doing: impl std::fmt::Display) -> Result<()> {
        if status == Status::SUCCESS {
            return Ok(());
        }
        let [name, text] = [self.error_name, self.error_text].map(|describe| {
            let mut text = ptr::null();
            // SAFETY: on success the driver points `text` at a static C string.
            unsafe { (describe(status, &mut text) == Status::SUCCESS).then(|| CStr::from_ptr(text).to_string_lossy()) }
        });
        let message = match name.zip(text) {
            Some((name, text)) => format!("{doing} failed: {text} ({name})"),
            None => format!("{doing} failed with CUDA error {}", status.0),
        };
        Err(status.error(message))
    }
}

impl Status {
    fn error(self, message: String) -> Error {
        match self {
            Self::OUT_OF_MEMORY => Error::OutOfMemory(message),
            Self::LAUNCH_TIMEOUT => Error::Device(format!(
                "{message}. This GPU drives a display, whose watchdog kills any kernel that runs for more than a few \
                 seconds, and Frit runs a whole loop as one kernel. Restart the process; then split the loop into \
                 shorter calls, choose a GPU without a display (CUDA_VISIBLE_DEVICES), or turn the watchdog off \
                 (Option \"Interactive\" \"0\" in xorg.conf; TdrDelay in the registry under WSL)"
            )),
            _ => Error::Device(message),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_names_the_watchdog_and_a_remedy() {
        let message = Status(702).error("work failed".into()).to_string();
        assert!(["work failed", "watchdog", "shorter calls"].iter().all(|words| message.contains(words)), "{message}");
        assert_eq!(Status(700).error("work failed".into()), Error::Device("work failed".into()));
    }
}
