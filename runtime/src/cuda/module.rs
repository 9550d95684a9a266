//! Loading device code, and setting up its kernels.

use std::ffi::{CStr, CString, c_int};

use cudarc::driver::sys::CUfunction_attribute::*;
use cudarc::driver::sys::CUjit_option::*;
use mosaic_abi::artifact::{GpuModule, KernelInfo};
use mosaic_abi::{Artifact, Status};
use mosaic_dialect::Feature;

use super::api::{Api, out};
use crate::backend::{Function, Handle};
use crate::{DeviceInfo, Error, Result};

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::new(Status::INVALID_ARTIFACT, "the artifact's text holds a zero byte"))
}

/// `ptx`, marked with no later version than a driver for CUDA 12 reads. Its instructions mean the same in each version,
/// and the driver names any that it lacks.
fn for_driver(ptx: &str, cuda_version: c_int) -> String {
    let newest = match (cuda_version / 1000, cuda_version % 1000 / 10) {
        (12, minor @ 0..=5) => (8, minor),
        (12, minor) => (8, minor - 1),
        _ => return ptx.into(),
    };
    let version = |line: &str| {
        let (major, minor) = line.strip_prefix(".version ")?.trim().split_once('.')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    };
    match ptx.lines().find(|line| version(line).is_some_and(|version| version > newest)) {
        Some(line) => ptx.replacen(line, &format!(".version {}.{}", newest.0, newest.1), 1),
        None => ptx.into(),
    }
}

/// Loads the cubin if this GPU and this driver take it, and else has the driver compile the PTX.
pub(super) fn load(api: &Api, device: &DeviceInfo, artifact: &Artifact, module: &GpuModule) -> Result<Handle> {
    let ((major, minor), arch) = (device.capability, artifact.arch);
    // SAFETY: the call writes one integer.
    let driver = out(|version| unsafe { api.cuDriverGetVersion(version) })?;
    // A driver loads the cubins of its own major version of CUDA, and of earlier ones.
    let toolkit = artifact.assembler.version.split('.').next().and_then(|major| major.parse::<c_int>().ok());
    let is_too_new = toolkit.is_some_and(|toolkit| toolkit > driver / 1000);
    match &module.cubin {
        Some(cubin) if arch.cubin_runs_on(major, minor) && !is_too_new => load_image(api, cubin),
        _ if arch.ptx_runs_on(major, minor) => {
            load_image(api, c_string(&for_driver(&module.ptx, driver))?.as_bytes_with_nul())
        }
        _ => {
            let message = format!("code for {arch} does not run on {}", device.name);
            Err(Error::new(Status::NO_BINARY_FOR_GPU, message).with_remedy(format!("compile for {}", device.arch)))
        }
    }
}

pub(super) fn load_image(api: &Api, image: &[u8]) -> Result<Handle> {
    let mut log = vec![0u8; 16 * 1024];
    let options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values = [log.as_mut_ptr() as usize, log.len() - 1];
    // SAFETY: the image is a whole cubin or ends in a zero byte, and the log is as large as its option says.
    let loaded = out(|module| unsafe {
        api.cuModuleLoadDataEx(module, image.as_ptr(), 2, options.as_ptr(), values.as_mut_ptr())
    });
    loaded.map(Handle).map_err(|error| {
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        log.lines().fold(error, Error::with_note)
    })
}

pub(super) fn prepare_function(
    api: &Api,
    device: &DeviceInfo,
    module: Handle,
    kernel: &KernelInfo,
) -> Result<Function> {
    let symbol = c_string(&kernel.symbol)?;
    // SAFETY: the module is alive, and the call writes one handle.
    let function = out(|function| unsafe { api.cuModuleGetFunction(function, module.0, symbol.as_ptr()) })?;
    let get = |attribute| {
        // SAFETY: the function is alive, and the call writes one integer.
        out(|value| unsafe { api.cuFuncGetAttribute(value, attribute, function) })
            .map(|value| value.unsigned_abs() as usize)
    };
    // SAFETY: the function is alive.
    let set = |attribute, value| unsafe { api.cuFuncSetAttribute(function, attribute, value) };

    let static_shared_bytes = get(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
    // Only a ceiling: occupancy follows what each launch asks for.
    let dynamic = device.max_shared_bytes.saturating_sub(static_shared_bytes);
    set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic as c_int)?;
    if device.has(Feature::Clusters) {
        set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
    }
    let max_threads = get(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?;
    Ok(Function { handle: Handle(function), static_shared_bytes, max_threads })
}
