//! `cuLaunchKernelEx`.

use std::ffi::c_void;

use super::api::Api;
use super::header::{self, LaunchAttribute, LaunchConfig};
use crate::backend::{Function, Handle};
use crate::{Grid, Result};

/// Saturates, so that a size too large for the driver's field is refused rather than wrapped.
pub(super) fn narrow(size: usize) -> u32 {
    u32::try_from(size).unwrap_or(u32::MAX)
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
    let (mut attributes, mut count) = ([LaunchAttribute::default(); 3], 0);
    let mut set = |id, value: &[u32]| {
        attributes[count].id = id;
        attributes[count].value[..value.len()].copy_from_slice(value);
        count += 1;
    };
    // Clusters of one block would only slow the start of each block, and older cards refuse them.
    if let Some(cluster) = grid.cluster.filter(|cluster| cluster.count() != 1) {
        set(header::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &cluster.0.map(narrow));
    }
    if grid.cooperative {
        set(header::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &[1]);
    }
    if grid.programmatic {
        set(header::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]);
    }
    let config = LaunchConfig {
        blocks: grid.blocks.0.map(narrow),
        threads: grid.threads.0.map(narrow),
        // The driver adds the static amount in 32 bits, so leave it room.
        shared_bytes: narrow(grid.shared_bytes).min(1 << 30),
        stream: stream.0,
        attributes: attributes.as_ptr(),
        attribute_count: count as u32,
    };
    // SAFETY: `config` and its attributes outlive the call, and the rest is the caller's promise.
    unsafe { api.cuLaunchKernelEx(&config, function.handle.0, params, std::ptr::null_mut()) }
}
