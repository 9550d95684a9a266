//! The driver's functions. An output pointer is a `&mut`, and a handle or a device address is a `usize`.

use std::ffi::{CStr, c_char, c_int, c_uint};

use crate::state::{CAPTURE_MODE, CONTEXT, CONTEXT_STACK, INVALID_VALUE, Kind, MEMORY_BYTES, Outcome, State, state};

const NO_DEVICE: c_int = 100;
const INVALID_IMAGE: c_int = 200;
const UNSUPPORTED_PTX_VERSION: c_int = 222;
const NOT_READY: c_int = 600;

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
struct Side {
    origin: [usize; 2],
    memory_type: c_uint,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

#[repr(C)]
struct Memcpy2D {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

/// The start of a `CUlaunchConfig`.
#[repr(C)]
struct LaunchConfig {
    sizes: [c_uint; 6],
    shared_bytes: c_uint,
    stream: usize,
}

/// Each function says whether it needs a current context. Parameters at the end that it ignores are left out.
macro_rules! functions {
    ($s:ident; $($needs_context:literal $name:ident($($param:ident: $ty:ty),*) $body:block)*) => {
        pub const NAMES: &[&str] = &[$(stringify!($name)),*];
        $(
            #[unsafe(no_mangle)]
            extern "C" fn $name($($param: $ty),*) -> c_int {
                #[allow(unused_variables, unused_mut)]
                let mut body = |$s: &mut State| -> Outcome { $body Ok(()) };
                let mut state = state();
                state.begin(stringify!($name), $needs_context).and_then(|()| body(&mut state)).err().unwrap_or(0)
            }
        )*
    };
}

functions! { s;
    false cuInit() { (s.devices > 0).then_some(()).ok_or(NO_DEVICE)?; }
    false cuDriverGetVersion(version: &mut c_int) { *version = cuda_version(); }
    false cuDeviceGetCount(count: &mut c_int) { *count = s.devices; }
    false cuDeviceGet(device: &mut c_int, ordinal: c_int) { *device = ordinal; }
    false cuDeviceGetName(name: &mut [u8; 10]) { *name = *b"Fake H100\0"; }
    false cuDeviceGetAttribute(value: &mut c_int, attribute: c_uint) { *value = device_attribute(attribute)?; }
    false cuDeviceTotalMem_v2(bytes: &mut usize) { *bytes = MEMORY_BYTES; }
    false cuDevicePrimaryCtxGetState(_device: c_int, _flags: usize, is_active: &mut c_int) { *is_active = (s.retains > 0).into(); }
    false cuDevicePrimaryCtxRetain(context: &mut usize) { (*context, s.retains) = (CONTEXT, s.retains + 1); }
    false cuDevicePrimaryCtxRelease_v2() { s.demand(s.retains > 0, "the context is not retained")?; s.retains -= 1; }
    false cuCtxGetCurrent(context: &mut usize) { *context = CONTEXT_STACK.with_borrow(|all| *all.last().unwrap_or(&0)); }
    false cuCtxPushCurrent_v2(context: usize) { CONTEXT_STACK.with_borrow_mut(|all| all.push(context)); }
    true cuCtxPopCurrent_v2() { CONTEXT_STACK.with_borrow_mut(Vec::pop); }
    true cuCtxGetDevice(device: &mut c_int) { *device = 0; }
    true cuCtxSynchronize() { s.busy = false; }
    false cuThreadExchangeStreamCaptureMode(mode: &mut c_int) { *mode = CAPTURE_MODE.replace(*mode); }

    true cuMemAlloc_v2(address: &mut usize, bytes: usize) { *address = s.allocate(Kind::DeviceMemory, bytes)?; }
    true cuMemAllocManaged(address: &mut usize, bytes: usize) { *address = s.allocate(Kind::DeviceMemory, bytes)?; }
    true cuMemFree_v2(address: usize) { s.free(Kind::DeviceMemory, address)?; }
    true cuMemPoolCreate(pool: &mut usize) { s.spare_captures()?; *pool = s.create(Kind::Pool); }
    true cuMemPoolSetAttribute(pool: usize) { s.check(Kind::Pool, pool)?; }
    true cuMemPoolDestroy(pool: usize) { s.spare_captures()?; s.destroy(Kind::Pool, pool)?; }
    true cuMemAllocFromPoolAsync(address: &mut usize, bytes: usize, pool: usize, stream: usize) {
        s.check(Kind::Pool, pool).and(s.check(Kind::Stream, stream))?;
        *address = s.allocate(Kind::DeviceMemory, bytes)?;
    }
    true cuMemFreeAsync(address: usize, stream: usize) { s.check(Kind::Stream, stream)?; s.free(Kind::DeviceMemory, address)?; }
    true cuMemHostAlloc(address: &mut usize, bytes: usize) { *address = s.allocate(Kind::PinnedMemory, bytes)?; }
    true cuMemFreeHost(address: usize) { s.free(Kind::PinnedMemory, address)?; }
    true cuMemHostRegister_v2(address: usize, bytes: usize) { s.register(address, bytes)?; }
    true cuMemHostUnregister(address: usize) {
        s.destroy(Kind::Registration, address)?;
        s.demand(!s.busy, "a kernel may still be using the memory")?;
    }
    true cuPointerGetAttributes(_count: c_uint, _attributes: usize, values: &mut [&mut c_uint; 2], address: usize) {
        (*values[0], *values[1]) = (if s.is_on_device(address) { 2 } else { 1 }, 0);
    }

    true cuMemcpyAsync(to: usize, from: usize, bytes: usize, stream: usize) { copy(s, to, from, bytes, stream)?; }
    true cuMemcpy2DAsync_v2(rows: &Memcpy2D, stream: usize) {
        let Memcpy2D { from, to, width, height } = rows;
        s.demand(from.pitch.min(to.pitch) >= *width, "a pitch is less than the width")?;
        for row in 0..*height {
            copy(s, to.device + row * to.pitch, from.device + row * from.pitch, *width, stream)?;
        }
    }
    true cuMemsetD8Async(to: usize, value: u8, n: usize, stream: usize) { fill(s, to, 0, value, [n, 1], stream)?; }
    true cuMemsetD16Async(to: usize, value: u16, n: usize, stream: usize) { fill(s, to, 0, value, [n, 1], stream)?; }
    true cuMemsetD32Async(to: usize, value: u32, n: usize, stream: usize) { fill(s, to, 0, value, [n, 1], stream)?; }
    true cuMemsetD2D8Async(to: usize, pitch: usize, value: u8, width: usize, height: usize, stream: usize) {
        fill(s, to, pitch, value, [width, height], stream)?;
    }
    true cuMemsetD2D16Async(to: usize, pitch: usize, value: u16, width: usize, height: usize, stream: usize) {
        fill(s, to, pitch, value, [width, height], stream)?;
    }
    true cuMemsetD2D32Async(to: usize, pitch: usize, value: u32, width: usize, height: usize, stream: usize) {
        fill(s, to, pitch, value, [width, height], stream)?;
    }

    true cuStreamCreate(stream: &mut usize) { *stream = s.create(Kind::Stream); }
    true cuStreamDestroy_v2(stream: usize) { s.destroy(Kind::Stream, stream)?; }
    true cuStreamSynchronize(stream: usize) { s.check(Kind::Stream, stream)?; s.busy = false; }
    true cuStreamWaitEvent(stream: usize, event: usize) { s.check(Kind::Stream, stream)?; s.check(Kind::Event, event)?; }
    true cuEventCreate(event: &mut usize) { *event = s.create(Kind::Event); }
    true cuEventDestroy_v2(event: usize) { s.destroy(Kind::Event, event)?; }
    true cuEventRecord(event: usize, stream: usize) { s.check(Kind::Stream, stream)?; s.check(Kind::Event, event)?; }
    true cuEventSynchronize(event: usize) { s.check(Kind::Event, event)?; }
    true cuEventQuery(event: usize) {
        s.check(Kind::Event, event).and(s.spare_captures())?;
        std::env::var_os("FAKE_DRIVER_IS_BUSY").is_none().then_some(()).ok_or(NOT_READY)?;
    }
    // A launch takes longer the more dynamic shared memory it has, so that a test can choose which one is fastest.
    true cuEventElapsedTime(milliseconds: &mut f32) { *milliseconds = 1.0 + s.last_shared_bytes as f32; }

    // Captured work runs at once, and a graph's launch does nothing.
    true cuStreamBeginCapture_v2(stream: usize) { s.begin_capture(stream)?; }
    true cuStreamIsCapturing(stream: usize, status: &mut c_uint) { *status = s.is_capturing(stream).into(); }
    true cuStreamEndCapture(stream: usize, graph: &mut usize) { s.destroy(Kind::Capture, stream)?; *graph = s.create(Kind::Graph); }
    true cuGraphGetNodes(graph: usize, _nodes: usize, count: &mut usize) { s.check(Kind::Graph, graph)?; *count = 1; }
    true cuGraphDestroy(graph: usize) { s.destroy(Kind::Graph, graph)?; }
    true cuGraphInstantiateWithFlags(made: &mut usize, graph: usize) {
        s.check(Kind::Graph, graph)?;
        *made = s.create(Kind::Executable);
    }
    true cuGraphExecUpdate_v2(executable: usize, graph: usize) {
        s.check(Kind::Executable, executable).and(s.check(Kind::Graph, graph))?;
    }
    true cuGraphLaunch(executable: usize, stream: usize) { s.check(Kind::Executable, executable).and(s.submit(stream))?; launched(stream, true); }
    true cuGraphExecDestroy(executable: usize) { s.spare_captures()?; s.destroy(Kind::Executable, executable)?; }

    true cuModuleLoadDataEx(module: &mut usize, image: *const c_char) { check_image(image)?; *module = s.create(Kind::Module); }
    true cuModuleUnload(module: usize) { s.spare_captures()?; s.destroy(Kind::Module, module)?; }
    // A function's handle is its module's, so that it dies with the module.
    true cuModuleGetFunction(function: &mut usize, module: usize) { s.check(Kind::Module, module)?; *function = module; }
    // Attribute 0 is the most threads in a block.
    true cuFuncGetAttribute(value: &mut c_int, attribute: c_uint) { *value = if attribute == 0 { 1024 } else { 0 }; }
    true cuFuncSetAttribute(function: usize) { s.check(Kind::Module, function)?; }
    true cuOccupancyMaxActiveClusters(count: &mut c_int, function: usize, config: &LaunchConfig) {
        s.check(Kind::Module, function)?;
        *count = 120 * 1024 / config.sizes[0].cast_signed();
    }
    true cuOccupancyMaxPotentialClusterSize(blocks: &mut c_int, function: usize) {
        s.check(Kind::Module, function)?;
        *blocks = s.max_cluster_blocks;
    }
    // The real driver takes the context from the stream.
    false cuLaunchKernelEx(config: &LaunchConfig, function: usize) {
        s.demand(!config.sizes.contains(&0), "a size of the launch is zero")?;
        s.check(Kind::Module, function)?;
        launched(config.stream, false);
        s.submit(config.stream)?;
        s.last_shared_bytes = config.shared_bytes;
    }
    true cuTensorMapEncodeTiled(map: &mut [u64; 16]) {
        s.demand(map.as_ptr().addr().is_multiple_of(64), "the descriptor is misaligned")?;
        *map = [u32::MAX.into(); 16];
    }
}

static ON_LAUNCH: std::sync::OnceLock<extern "C" fn(usize, bool)> = std::sync::OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn fake_on_launch(hook: extern "C" fn(usize, bool)) {
    let _ = ON_LAUNCH.set(hook);
}

fn launched(stream: usize, is_graph: bool) {
    ON_LAUNCH.get().into_iter().for_each(|hook| hook(stream, is_graph));
}

/// Driver 580, or else 550, or one for CUDA 13.2.
fn cuda_version() -> c_int {
    let others = [("FAKE_DRIVER_IS_OLD", 12_040), ("FAKE_DRIVER_IS_NEW", 13_020)];
    others.into_iter().find(|(name, _)| std::env::var_os(name).is_some()).map_or(13_000, |(_, version)| version)
}

/// Driver 550 takes none of our cubins, and PTX up to version 8.4.
fn check_image(image: *const c_char) -> Outcome {
    // SAFETY: PTX ends in a zero byte, and a cubin's header has one.
    let text = unsafe { CStr::from_ptr(image) }.to_string_lossy();
    match text.split_once(".version ") {
        _ if cuda_version() >= 13_000 => Ok(()),
        Some((_, rest)) => (rest < "8.5").then_some(()).ok_or(UNSUPPORTED_PTX_VERSION),
        None => Err(INVALID_IMAGE),
    }
}

fn device_attribute(attribute: c_uint) -> Result<c_int, c_int> {
    Ok(match attribute {
        13 => 1_980_000,  // The clock rate in kilohertz.
        16 => 132,        // Multiprocessors.
        38 => 50 << 20,   // Bytes of L2 cache.
        39 => 2048,       // Threads in a multiprocessor.
        75 => 9,          // The major compute capability.
        76 => 0,          // The minor one.
        81 => 228 * 1024, // Bytes of shared memory in a multiprocessor.
        106 => 32,        // Blocks in a multiprocessor.
        111 => 1024,      // Bytes of shared memory that the system takes for a block.
        115 => 0,         // Whether it has a default memory pool.
        97 => 227 * 1024, // Bytes of shared memory in a block.
        // Whether registered memory keeps its address.
        91 => std::env::var_os("FAKE_DRIVER_MOVES_HOST_MEMORY").is_none().into(),
        _ => return Err(INVALID_VALUE),
    })
}

pub fn copy(state: &mut State, to: usize, from: usize, bytes: usize, stream: usize) -> Outcome {
    state.submit(stream).and(state.check_range(to, bytes)).and(state.check_range(from, bytes))?;
    // SAFETY: all memory is the host's, and the caller has vouched for the ranges that the driver does not know.
    unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes) };
    Ok(())
}

fn fill<T: Copy>(state: &mut State, to: usize, pitch: usize, value: T, size: [usize; 2], stream: usize) -> Outcome {
    let [width, height] = size;
    state.submit(stream)?;
    for row in (0..height).map(|row| to + row * pitch) {
        state.demand(row.is_multiple_of(size_of::<T>()), "a row is misaligned")?;
        state.check_range(row, width * size_of::<T>())?;
        // SAFETY: as in `copy`.
        unsafe { std::slice::from_raw_parts_mut(row as *mut T, width) }.fill(value);
    }
    Ok(())
}
