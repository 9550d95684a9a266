//! The XLA FFI handler that launches a kernel: on the GPU for the CUDA platform, and on the simulator for the CPU's.
//!
//! A custom call holds all that it needs, so it runs in any process that has the handler. Its attributes are `artifact`,
//! the contents of an artifact file; `key`, a digest of those; and [`launch`].

mod ffi;
mod launch;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use mosaic::artifact::{Access, KernelInfo, Param, ParamType};
use mosaic::runtime::{self, Arg, Platform, RawView, Scalar, Stream, View, ViewMut};
use mosaic::{Artifact, Status};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use smallvec::SmallVec;

use self::ffi::{Buffer, CallFrame, ErrorPointer};
use self::launch::{Launch, OPERAND, RESULT, SCALAR, UPDATE};
use crate::arguments::{Args, check_count, scalar};
use crate::dlpack::row_major;
use crate::error::{Failure, Result};
use crate::grid::Grid;
use crate::kernel::Kernel;
use crate::module::{Module, describe};
use crate::place::{Place, Queues, lock};

/// By the attribute `key`. They stay for good, because XLA does not say when its last graph of a kernel is gone.
static MODULES: Mutex<BTreeMap<Vec<u8>, Arc<Module>>> = Mutex::new(BTreeMap::new());
/// How many launches went straight to a stream, and how many into a graph.
static COUNTS: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

extern "C" fn handler<const CUDA: bool>(frame: &CallFrame) -> ErrorPointer {
    if frame.describe_handler() {
        return null_mut();
    }
    let served = catch_unwind(AssertUnwindSafe(|| serve(frame, CUDA)));
    let served = served.unwrap_or_else(|_| Err(Failure::new(Status::PANIC, "Mosaic's XLA handler panicked")));
    served.map_or_else(|failure| frame.error(&failure), |()| null_mut())
}

fn serve(frame: &CallFrame, cuda: bool) -> Result<()> {
    if frame.stage != ffi::INITIALIZE && frame.stage != ffi::EXECUTE {
        return Ok(());
    }
    let (place, handle) = if cuda { (Place::Gpu(frame.device_ordinal()?), frame.stream()?) } else { (Place::Host, 0) };
    let (module, launch) = (find_module(frame)?, Launch::decode(frame.words("launch")?)?);
    let kernel = module.at(place)?.kernels.get(launch.kernel);
    let kernel = kernel.ok_or_else(|| Failure::invalid("the attribute `launch` names no kernel of the artifact"))?;
    let queues = Queues::at(place)?;
    if frame.stage == ffi::INITIALIZE {
        // This stage has loaded the kernel outside any capture. It also runs before each replay of a graph, and so is
        // where a check that failed in the last one comes to light.
        // SAFETY: it is XLA's stream for this device.
        return unsafe { queues.stream(handle) }.map(drop);
    }

    let (mut strides, mut args) = (SmallVec::new(), Args::new());
    read_arguments(frame, kernel.info(), &launch, &mut strides, &mut args)
        .map_err(|failure| failure.in_kernel(&kernel.info().name))?;
    // SAFETY: the stream and the buffers are XLA's for this device, and the rest is as in `Kernel::launch`.
    unsafe {
        queues.submit(handle, &args, |stream, capturing| {
            fill_updates(frame, &launch, &args, stream)?;
            kernel.launch(stream, launch.grid, &args)?;
            COUNTS[usize::from(capturing)].fetch_add(1, Relaxed);
            Ok(())
        })
    }
}

/// Copies each updated operand into its result, unless they are one buffer. XLA is asked to alias the two, and on a GPU
/// it does not when it fuses the call with the slices of a loop. [`read_arguments`] has checked that they are alike.
fn fill_updates(frame: &CallFrame, launch: &Launch<'_>, args: &[Arg<'_>], stream: &Stream) -> runtime::Result<()> {
    for (&[kind, indices], arg) in launch.sources.iter().zip(args) {
        let (UPDATE, Arg::Tensor(result)) = (kind, arg) else { continue };
        let operand = frame.operands()[(indices >> 32) as usize].address;
        if operand != result.address() {
            let bytes = [result.shape().iter().product::<usize>() * result.dtype().size()];
            // SAFETY: both are XLA's row-major buffers of that size, which live until the stream has done this call.
            let (mut to, from) = unsafe {
                (ViewMut::<u8, 1>::from_raw_mut(result.address(), bytes, [1])?, View::from_raw(operand, bytes, [1])?)
            };
            stream.copy(&mut to, &from)?;
        }
    }
    Ok(())
}

fn find_module(frame: &CallFrame) -> Result<Arc<Module>> {
    let (key, mut modules) = (frame.bytes("key")?, lock(&MODULES));
    if let Some(known) = modules.get(key) {
        return Ok(known.clone());
    }
    let module = Module::new(Artifact::from_bytes(frame.bytes("artifact")?)?.into());
    modules.insert(key.to_vec(), module.clone());
    Ok(module)
}

fn read_arguments<'a>(
    frame: &'a CallFrame,
    KernelInfo { params, .. }: &KernelInfo,
    launch: &Launch<'_>,
    strides: &'a mut SmallVec<[SmallVec<[isize; 4]>; 12]>,
    args: &mut Args<'a>,
) -> Result<()> {
    check_count(params, launch.sources.len())?;
    let buffer = |[kind, index]: [u64; 2]| match kind {
        OPERAND => frame.operands().get(index as usize).copied(),
        RESULT => frame.results().get(index as usize).copied(),
        UPDATE => {
            let (result, operand) =
                (*frame.results().get(index as u32 as usize)?, frame.operands().get((index >> 32) as usize)?);
            (result.shape() == operand.shape() && result.dtype().ok() == operand.dtype().ok()).then_some(result)
        }
        _ => None,
    };
    strides.extend(launch.sources.iter().map(|&source| row_major(buffer(source).map_or(&[], Buffer::shape))));
    for (index, (&source, strides)) in launch.sources.iter().zip(&*strides).enumerate() {
        let arg = argument(&params[index], source, buffer(source), strides);
        args.push(arg.map_err(|failure| failure.context(describe(params, index)))?);
    }
    Ok(())
}

fn argument<'a>(param: &Param, source: [u64; 2], buffer: Option<&'a Buffer>, strides: &'a [isize]) -> Result<Arg<'a>> {
    match (source, &param.ty, buffer) {
        ([SCALAR, bits], ParamType::Scalar(dtype), _) => Ok(Arg::Scalar(Scalar::from_bits(*dtype, bits))),
        ([OPERAND, _], ParamType::Tensor(tensor), _) if tensor.access == Access::Write => {
            Err(Failure::invalid("the kernel writes it, and it is no result of the call"))
        }
        ([kind, _], _, Some(buffer)) => {
            // SAFETY: XLA's buffers are row-major here, and live until the stream has done this call's work.
            Ok(unsafe { RawView::new(buffer.address, buffer.dtype()?, buffer.shape(), strides, kind != OPERAND)? }
                .into())
        }
        _ => Err(Failure::invalid(format!("the call has nothing that can be {}", param.ty))),
    }
}

/// XLA's one name for a platform. Registering under any other spelling would be silently ignored.
#[pyfunction]
pub fn xla_platform(name: &str) -> Result<&'static str> {
    Ok(if name.parse::<Platform>()? == Platform::Cuda { "CUDA" } else { "Host" })
}

#[pyfunction]
pub fn xla_handler<'py>(py: Python<'py>, platform: &str) -> Result<Bound<'py, PyCapsule>> {
    let function = if platform.parse::<Platform>()? == Platform::Cuda { handler::<true> } else { handler::<false> };
    let pointer = NonNull::new(function as *mut _).unwrap_or(NonNull::dangling());
    // SAFETY: a function is valid for good, since Python never unloads an extension.
    Ok(unsafe { PyCapsule::new_with_pointer(py, pointer, c"xla._CUSTOM_CALL_TARGET")? })
}

#[pyfunction]
pub fn xla_counts() -> (u64, u64) {
    (COUNTS[0].load(Relaxed), COUNTS[1].load(Relaxed))
}

/// The attribute `launch`. Each source is `("scalar", number)`, `("operand", index)`, `("result", index)` or
/// `("update", (result, operand))`.
#[pyfunction]
pub fn xla_launch(kernel: &Kernel, grid: &Grid, sources: Vec<(String, Bound<'_, PyAny>)>) -> Result<Vec<u64>> {
    let KernelInfo { name, params, .. } = &kernel.info;
    check_count(params, sources.len()).map_err(|failure| failure.in_kernel(name))?;
    let encode = |(index, (kind, value)): (usize, &(String, Bound<'_, PyAny>))| {
        let pair = match (kind.as_str(), &params[index].ty) {
            ("scalar", ParamType::Scalar(dtype)) => scalar(*dtype, value).map(|value| [SCALAR, value.bits()]),
            ("update", _) => {
                let (result, operand): (u32, u32) = value.extract()?;
                Ok([UPDATE, u64::from(result) | u64::from(operand) << 32])
            }
            ("result", _) => Ok([RESULT, value.extract()?]),
            _ => Ok([OPERAND, value.extract()?]),
        };
        pair.map_err(|failure| failure.context(describe(params, index)).in_kernel(name))
    };
    let sources = sources.iter().enumerate().map(encode).collect::<Result<Vec<_>>>()?;
    Ok(Launch { kernel: kernel.index, grid: grid.0, sources: &sources }.encode())
}
