//! `cuLaunchKernelEx`.

use std::ffi::c_void;

use cudarc::driver::sys::CUlaunchAttributeID::*;
use cudarc::driver::sys::{CUlaunchAttribute, CUlaunchAttributeValue, CUlaunchConfig, CUstream};

use super::api::Api;
use crate::backend::{Function, Handle};
use crate::{Grid, Result};

/// Saturates, so that a size too large for the driver's field is refused rather than wrapped.
pub(super) fn narrow(size: usize) -> u32 {
    u32::try_from(size).unwrap_or(u32::MAX)
}

/// It points to `attributes`, which must outlive its use.
#[inline]
pub(super) fn config(stream: Handle, grid: &Grid, attributes: &mut [CUlaunchAttribute]) -> CUlaunchConfig {
    let (blocks, threads) = (grid.blocks.0.map(narrow), grid.threads.0.map(narrow));
    CUlaunchConfig {
        gridDimX: blocks[0],
        gridDimY: blocks[1],
        gridDimZ: blocks[2],
        blockDimX: threads[0],
        blockDimY: threads[1],
        blockDimZ: threads[2],
        // The driver adds the static amount in 32 bits, so leave it room.
        sharedMemBytes: narrow(grid.shared_bytes).min(1 << 30),
        hStream: stream.0 as CUstream,
        attrs: if attributes.is_empty() { std::ptr::null_mut() } else { attributes.as_mut_ptr() },
        numAttrs: attributes.len() as u32,
    }
}

/// # Safety
/// As for [`Backend::launch`](crate::backend::Backend::launch).
#[inline]
pub(super) unsafe fn launch(
    api: &Api,
    stream: Handle,
    function: &Function,
    grid: &Grid,
    params: *mut *mut c_void,
) -> Result<()> {
    let (mut attributes, mut count) = ([IGNORED; 3], 0);
    // Clusters of one block would only slow the start of each block, and older GPUs refuse them.
    if let Some(cluster) = grid.cluster.filter(|cluster| cluster.count() != 1) {
        attributes[count] = cluster_attribute(cluster);
        count += 1;
    }
    if grid.cooperative {
        attributes[count].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
        attributes[count].value.cooperative = 1;
        count += 1;
    }
    if grid.programmatic {
        attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attributes[count].value.programmaticStreamSerializationAllowed = 1;
        count += 1;
    }
    let config = config(stream, grid, &mut attributes[..count]);
    // SAFETY: `config` and its attributes outlive the call, and the rest is the caller's promise.
    unsafe { api.cuLaunchKernelEx(&config, function.handle.0, params, std::ptr::null_mut()) }
}

const IGNORED: CUlaunchAttribute =
    CUlaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_IGNORE, pad: [0; 4], value: CUlaunchAttributeValue { pad: [0; 64] } };

#[inline]
pub(super) fn cluster_attribute(blocks: mosaic_abi::Dim3) -> CUlaunchAttribute {
    let mut value = IGNORED.value;
    [value.clusterDim.x, value.clusterDim.y, value.clusterDim.z] = blocks.0.map(narrow);
    CUlaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value, ..IGNORED }
}
