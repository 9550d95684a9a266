//! [`Backend`] for the simulator. All work is done before the call that submits it returns. What a kernel does wrong is
//! reported through its stream's fault slot, and so at the same moments as a failed check on a GPU.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::io::Write;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mosaic_abi::artifact::{GpuModule, KernelInfo, ParamType};
use mosaic_abi::backend::Space;
use mosaic_abi::backend::{Descriptor, TensorMapSpec};
use mosaic_abi::fault::FaultRecord;
use mosaic_abi::{Arch, Artifact, Status};
use mosaic_dialect::Features;
use mosaic_process::lock;
use mosaic_simulator::streams::{self, Extent, Frontier};
use mosaic_simulator::{AccessPattern, Launch, Module, Patterns, SimOptions, memory};

use super::capture::{Command, capture, copy_params, is_replaying};
use crate::backend::{Backend, Function, Handle, Rows};
use crate::hooks::work::{self, Done, Simulated};
use crate::{DeviceInfo, Error, Grid, Result, limits};

/// In a fault slot's `site`, says that the simulator has a report for that slot.
pub(crate) const REPORTED: u32 = u32::MAX;

/// What all simulated devices share, as devices on a GPU's primary context do.
struct Context {
    handles: AtomicUsize,
    /// Each module with the index of a kernel. A module's own handle is here too.
    code: Mutex<BTreeMap<usize, (Arc<Module>, usize)>>,
    events: Mutex<BTreeMap<usize, (Instant, Frontier)>>,
    /// By the address of the fault slot.
    reports: Mutex<BTreeMap<u64, Error>>,
}

static CONTEXT: Context = Context {
    handles: AtomicUsize::new(0),
    code: Mutex::new(BTreeMap::new()),
    events: Mutex::new(BTreeMap::new()),
    reports: Mutex::new(BTreeMap::new()),
};

pub(super) fn new_handle() -> Handle {
    Handle(CONTEXT.handles.fetch_add(1, Ordering::Relaxed) + 1)
}

fn find(handle: Handle) -> Result<(Arc<Module>, usize)> {
    lock(&CONTEXT.code).get(&handle.0).cloned().ok_or_else(bad_handle)
}

fn keep(module: Arc<Module>, kernel: usize) -> Handle {
    let handle = new_handle();
    lock(&CONTEXT.code).insert(handle.0, (module, kernel));
    handle
}

/// The report that a fault slot's [`REPORTED`] stands for.
pub(crate) fn take_report(slot: u64) -> Option<Error> {
    lock(&CONTEXT.reports).remove(&slot)
}

pub(crate) struct Simulator {
    info: DeviceInfo,
    options: SimOptions,
    /// What kernels have printed. As on a GPU, it appears when the host synchronises.
    output: Mutex<Vec<u8>>,
    patterns: Patterns,
}

pub(super) fn bad_handle() -> Error {
    Error::new(Status::INVALID_HANDLE, "the simulator does not know this handle")
}

fn span(rows: Rows, width: usize, count: usize) -> Result<()> {
    memory::check_transfer(rows.address, count.saturating_sub(1).saturating_mul(rows.pitch).saturating_add(width))
}

fn extent(Rows { address, pitch }: Rows, width: usize, count: usize) -> Extent {
    match pitch == width {
        true => Extent { address, pitch: 0, width: width * count, count: 1 },
        false => Extent { address, pitch, width, count },
    }
}

/// All that was submitted before an event, or nothing if that has not been recorded.
fn before(event: Handle) -> Frontier {
    lock(&CONTEXT.events).get(&event.0).map(|(_, frontier)| frontier.clone()).unwrap_or_default()
}

impl Simulator {
    pub fn new(options: SimOptions) -> Self {
        let info = DeviceInfo {
            name: "simulated H100".into(),
            ordinal: 0,
            arch: Arch::SM_90A,
            capability: (9, 0),
            multiprocessors: mosaic_simulator::MULTIPROCESSORS,
            memory_bytes: memory::CAPACITY,
            l2_bytes: 50 << 20,
            max_shared_bytes: Features::of(Arch::SM_90A).shared_bytes(),
        };
        Self { info, options, output: Mutex::default(), patterns: Patterns::default() }
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.info
    }

    pub fn options(&self) -> SimOptions {
        self.options
    }

    pub fn take_patterns(&self) -> Vec<AccessPattern> {
        self.patterns.take()
    }

    /// Tells it from the other simulators that are alive.
    pub fn id(&self) -> usize {
        std::ptr::from_ref(self) as usize
    }

    /// Tells the profiler of work that has just ended.
    fn observe<'a>(&self, stream: Handle, start: Instant, done: impl FnOnce() -> Done<'a>) {
        if let Some(observer) = work::observer() {
            observer.simulated(&Simulated {
                simulator: self.id(),
                stream,
                start,
                in_graph: is_replaying(),
                done: done(),
            });
        }
    }

    fn flush(&self) -> Result<()> {
        let text = std::mem::take(&mut *lock(&self.output));
        if text.is_empty() {
            return Ok(());
        }
        let mut out = std::io::stdout().lock();
        let written = out.write_all(&text).and_then(|()| out.flush());
        written.map_err(Error::output_failed)
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        let _ = self.flush();
    }
}

impl Backend for Simulator {
    fn identity(&self) -> usize {
        std::ptr::from_ref(&CONTEXT) as usize
    }

    fn alloc(&self, space: Space, bytes: usize) -> Result<u64> {
        memory::alloc(space, bytes)
    }

    unsafe fn free(&self, _: Space, address: u64) -> Result<()> {
        take_report(address);
        // SAFETY: the caller's promise.
        unsafe { memory::free(address) }
    }

    unsafe fn register_host(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { memory::register(address, bytes) }
    }

    fn unregister_host(&self, address: u64) -> Result<()> {
        memory::unregister(address)
    }

    unsafe fn copy(&self, stream: Handle, to: Rows, from: Rows, width: usize, count: usize) -> Result<()> {
        span(to, width, count).and(span(from, width, count))?;
        if capture(stream, || Ok(Command::Copy { to, from, width, count }))? {
            return Ok(());
        }
        let start = Instant::now();
        for row in 0..count {
            let at = |rows: Rows| (rows.address as *mut u8).wrapping_add(row * rows.pitch);
            // SAFETY: the caller's promise for host memory, and the check above for ours.
            unsafe { std::ptr::copy(at(from), at(to), width) };
        }
        self.observe(stream, start, || Done::Copy {
            bytes: (width * count) as u64,
            on_device: [from, to].map(|rows| memory::is_on_device(rows.address)),
        });
        let checked = streams::submit_copy(stream.0, extent(to, width, count), Some(extent(from, width, count)));
        // The driver returns from a copy to pageable memory only when that has ended.
        if !memory::is_reachable(to.address) {
            streams::frontier(stream.0).await_on_host();
        }
        checked
    }

    unsafe fn fill(&self, stream: Handle, to: Rows, bits: u64, size: usize, count: usize) -> Result<()> {
        span(to, size, count)?;
        if capture(stream, || Ok(Command::Fill { to, bits, size, count }))? {
            return Ok(());
        }
        let (start, bytes, began) = (to.address as *mut u8, bits.to_le_bytes(), Instant::now());
        // SAFETY: as in `copy`.
        unsafe {
            if to.pitch == size && bytes[..size].iter().all(|&byte| byte == bytes[0]) {
                start.write_bytes(bytes[0], size * count);
            } else {
                (0..count).for_each(|row| start.add(row * to.pitch).copy_from(bytes.as_ptr(), size));
            }
        }
        self.observe(stream, began, || Done::Fill { bytes: (size * count) as u64 });
        streams::submit_copy(stream.0, extent(to, size, count), None)
    }

    fn create_stream(&self) -> Result<Handle> {
        Ok(new_handle())
    }

    fn destroy_stream(&self, stream: Handle) -> Result<()> {
        streams::close(stream.0);
        Ok(())
    }

    fn synchronize(&self, stream: Handle) -> Result<()> {
        streams::frontier(stream.0).await_on_host();
        self.flush()
    }

    fn synchronize_device(&self) -> Result<()> {
        streams::await_all();
        self.flush()
    }

    fn create_event(&self) -> Result<Handle> {
        Ok(new_handle())
    }

    fn destroy_event(&self, event: Handle) -> Result<()> {
        lock(&CONTEXT.events).remove(&event.0);
        Ok(())
    }

    fn record_event(&self, event: Handle, stream: Handle) -> Result<()> {
        let frontier = streams::frontier(stream.0);
        lock(&CONTEXT.events).insert(event.0, (Instant::now(), frontier));
        Ok(())
    }

    fn wait_for_event(&self, stream: Handle, event: Handle) -> Result<()> {
        streams::wait(stream.0, &before(event));
        Ok(())
    }

    fn synchronize_event(&self, event: Handle) -> Result<()> {
        before(event).await_on_host();
        self.flush()
    }

    fn is_event_done(&self, event: Handle) -> Result<bool> {
        before(event).await_on_host();
        Ok(true)
    }

    fn elapsed(&self, start: Handle, end: Handle) -> Result<Duration> {
        let events = lock(&CONTEXT.events);
        let time = |event: Handle| events.get(&event.0).map(|&(time, _)| time).ok_or_else(bad_handle);
        Ok(time(end)?.saturating_duration_since(time(start)?))
    }

    fn load_module(&self, _: &Artifact, module: &GpuModule) -> Result<Handle> {
        Ok(keep(Arc::new(Module::load(module)?), 0))
    }

    fn unload_module(&self, module: Handle) -> Result<()> {
        let (module, _) = find(module)?;
        lock(&CONTEXT.code).retain(|_, (other, _)| !Arc::ptr_eq(other, &module));
        Ok(())
    }

    fn prepare_function(&self, module: Handle, kernel: &KernelInfo) -> Result<Function> {
        let (module, _) = find(module)?;
        let index = module.kernels.iter().position(|known| known.info.name == kernel.name).ok_or_else(bad_handle)?;
        let static_shared_bytes = module.static_shared_bytes(&module.kernels[index]);
        let max_threads = match module.kernels[index].max_threads {
            0 => mosaic_simulator::resident_threads(kernel).min(1024),
            declared => declared,
        };
        Ok(Function { handle: keep(module, index), static_shared_bytes, max_threads })
    }

    unsafe fn launch(&self, stream: Handle, function: &Function, grid: &Grid, params: *mut *mut c_void) -> Result<()> {
        let (module, index) = find(function.handle)?;
        limits::check_launch(&self.info, || Ok(mosaic_simulator::MAX_CLUSTER_BLOCKS), function, grid).map_err(
            |error| match error.status() {
                // The driver has another status for a block that is over a declared bound.
                Status::LAUNCH_OUT_OF_RESOURCES if module.kernels[index].max_threads > 0 => {
                    Error::new(Status::INVALID_VALUE, "").explained_by(Err(error))
                }
                _ => error,
            },
        )?;
        let kernel = &module.kernels[index];
        // SAFETY: there is a pointer for each parameter, and then one to the address of the stream's fault slot.
        let (all, params, slot) = unsafe {
            let all = std::slice::from_raw_parts(params.cast::<usize>(), kernel.params.len() + 1);
            (all, &all[..kernel.params.len()], *(all[kernel.params.len()] as *const u64))
        };
        // SAFETY: as above.
        let copied = || unsafe { copy_params(&kernel.info, &kernel.params, all) };
        // The caller's bytes of a struct may lie anywhere, and the kernel may rely on their alignment.
        let has_struct = kernel.info.params.iter().any(|param| matches!(param.ty, ParamType::Bytes(_)));
        let copies = has_struct.then(copied).transpose()?.unwrap_or_default();
        let aligned: Vec<usize> = copies.iter().map(|copy| copy.as_ptr() as usize).collect();
        let params = if has_struct { &aligned[..params.len()] } else { params };
        let (counted, is_watched) = (Patterns::default(), work::observer().is_some_and(|it| it.watches(self.id())));
        let options = if is_watched { self.options.bank_conflicts(true).coalescing(true) } else { self.options };
        // SAFETY: as above.
        let launch = unsafe { Launch::new(&module, kernel, grid, params, options, &self.output, &counted)? };
        if capture(stream, || Ok(Command::Launch { function: *function, grid: *grid, params: copied()? }))? {
            return Ok(());
        }
        let start = Instant::now();
        let outcome = launch.run(stream.0);
        self.observe(stream, start, || Done::Kernel {
            info: &kernel.info,
            grid,
            static_shared_bytes: function.static_shared_bytes,
            patterns: &counted,
        });
        self.patterns.add(&counted, self.options);
        if let Err(error) = outcome {
            if error.status() == Status::INTERRUPTED {
                return Err(error);
            }
            // SAFETY: the slot lives as long as the stream, and the host accesses this field only atomically.
            let site = unsafe { AtomicU32::from_ptr(&raw mut (*(slot as *mut FaultRecord)).site) };
            // PTX reports a failed check there itself, and that explains whatever follows it.
            if [0, REPORTED].contains(&site.load(Ordering::Acquire)) {
                lock(&CONTEXT.reports).entry(slot).or_insert(error);
                site.store(REPORTED, Ordering::Release);
            }
        }
        Ok(())
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<Descriptor> {
        limits::check_tensor_map(&self.info, spec)?;
        mosaic_simulator::encode_tensor_map(spec)
    }
}
