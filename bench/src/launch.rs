//! The host's time for a checked launch, against a bare `cuLaunchKernelEx` of the same cubin with ready parameters.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;
use mosaic::runtime::{Device, Grid, Stream};
use mosaic::{Artifact, Engine};

use crate::heap::ALLOCATIONS;
use crate::measure::{Target, medians, report, timed};

const LEN: usize = 256;
/// Few enough that the driver's queue never fills, so that the host never waits for the device.
const BATCH: usize = 200;
const ROUNDS: usize = 301;

fn time_batch(stream: &Stream, mut launch: impl FnMut() -> Result<()>) -> Result<Duration> {
    let time = timed(|| (0..BATCH).try_for_each(|_| launch()))?;
    stream.synchronize()?;
    Ok(time)
}

/// Loads the artifact's one kernel for good.
///
/// # Safety
/// A context is current.
unsafe fn load_bare(artifact: &Artifact) -> Result<sys::CUfunction> {
    let (module, kernel) = artifact.kernels().next().context("there is no kernel")?;
    let (cubin, symbol) = (module.cubin.as_ref().context("there is no cubin")?, CString::new(kernel.symbol.as_str())?);
    let (mut module, mut function) = (null_mut(), null_mut());
    // SAFETY: the caller's promise, and each call writes one handle.
    unsafe {
        sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()).result()?;
        sys::cuModuleGetFunction(&mut function, module, symbol.as_ptr()).result()?;
    }
    Ok(function)
}

pub fn run() -> Result<bool> {
    let device = Device::cuda(0)?;
    let (stream, saxpy) = (device.stream()?, Engine::new(&device).load(crate::kernels::saxpy)?);
    let (x, mut y) = (stream.upload(&[1f32; LEN])?, stream.zeros::<f32, 1>([LEN])?);
    let (bare_y, fault_slot) = (stream.zeros::<f32, 1>([LEN])?, device.pinned::<u64>(16)?);
    let context: sys::CUcontext = device.cuda_context().context("no context")?.cast();
    // SAFETY: the context is null or alive.
    let make_current = |context| unsafe { sys::cuCtxSetCurrent(context) }.result();
    make_current(context)?;
    // SAFETY: the context is current.
    let function = unsafe { load_bare(saxpy.untyped().program().artifact())? };

    let memref = |address: u64| [address, address, 0, LEN as u64, 1];
    let scale = [2f32.to_bits().into()];
    let mut words = [&scale[..], &memref(x.address()), &memref(bare_y.address()), &[fault_slot.address()]].concat();
    let declared = saxpy.untyped().program().artifact().ptx().matches("\t.param ").count();
    ensure!(declared == words.len(), "the kernel takes {declared} parameters, and the bare launch has {}", words.len());
    // The last parameter has a second word, the kernel's key.
    words.push(saxpy.untyped().info().key);
    let mut params: Vec<*mut c_void> = words.iter_mut().map(|word| std::ptr::from_mut(word).cast()).collect();
    let config = sys::CUlaunchConfig {
        gridDimX: 1,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: LEN as u32,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream.cuda_stream().context("no stream")?.cast(),
        attrs: null_mut(),
        numAttrs: 0,
    };
    let mut bare = || {
        make_current(context)?;
        time_batch(&stream, || {
            // SAFETY: these are saxpy's parameters, and its buffers outlive the batch.
            Ok(unsafe { sys::cuLaunchKernelEx(&config, function, params.as_mut_ptr(), null_mut()) }.result()?)
        })
    };

    let mut all_met = true;
    // A thread that is not in the context pays for entering and leaving it.
    for (name, current) in [("launch / cuLaunchKernelEx", context), ("  from a thread with no context", null_mut())] {
        let mut allocations = 0;
        let mut ours = || {
            make_current(current)?;
            let before = ALLOCATIONS.get();
            let time =
                time_batch(&stream, || Ok(saxpy.launch(&stream, Grid::covering(LEN, 256), (2.0, &x, &mut y))?));
            allocations += ALLOCATIONS.get() - before;
            time
        };
        let [ours, bare] = medians(ROUNDS, [&mut ours, &mut bare])?.map(|seconds| seconds * 1e6 / BATCH as f64);
        let details = format!("{ours:.3} and {bare:.3} µs, {allocations} allocations");
        all_met &= report(name, ours / bare, Target::AtMost(1.10), &details) && allocations == 0;
    }
    make_current(null_mut())?;
    let (ours, bare) = (stream.download(&y)?, stream.download(&bare_y)?);
    ensure!(ours == bare && ours[0] > 0.0, "the two kinds of launch gave different results");
    Ok(all_met)
}
