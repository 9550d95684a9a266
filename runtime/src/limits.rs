//! Why a GPU refuses a launch or a tensor map. The driver gives only a status, and these give the value and the limit.

use mosaic_abi::backend::TensorMapSpec;
use mosaic_abi::{ErrorKind, Status};
use mosaic_dialect::Feature;

use crate::backend::Function;
use crate::{DeviceInfo, Dim3, Error, Grid, Result};

const MAX_THREADS: usize = 1024;
const MAX_BLOCK: [usize; 3] = [1024, 1024, 64];
const MAX_GRID: [usize; 3] = [i32::MAX as usize, 65_535, 65_535];
/// What every GPU with clusters runs.
pub(crate) const PORTABLE_CLUSTER_BLOCKS: usize = 8;

/// What a GPU can do with clusters whose blocks each take a whole multiprocessor.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Clusters {
    pub most_blocks: usize,
    /// How many it runs at once, for each size from 1 on.
    pub resident: [usize; PORTABLE_CLUSTER_BLOCKS],
}

impl Clusters {
    /// As if its multiprocessors were in groups of 16.
    pub fn estimated(most_blocks: usize, multiprocessors: usize) -> Self {
        let resident = |blocks: usize| multiprocessors / 16 * (16 / blocks) + multiprocessors % 16 / blocks;
        Self { most_blocks, resident: std::array::from_fn(|at| if at < most_blocks { resident(at + 1) } else { 0 }) }
    }
}
const AXES: [char; 3] = ['x', 'y', 'z'];

fn over_limit(status: Status, message: String) -> Error {
    Error::new(status, message).with_kind(ErrorKind::Limit)
}

fn check_axes(what: &str, sizes: Dim3, limits: [usize; 3]) -> Result<()> {
    match (0..3).find(|&axis| sizes.0[axis] > limits[axis]) {
        Some(axis) => {
            let (size, name, limit) = (sizes.0[axis], AXES[axis], limits[axis]);
            Err(over_limit(Status::INVALID_VALUE, format!("the {what} is {size} along {name}; the limit is {limit}")))
        }
        None => Ok(()),
    }
}

/// Fails, with the status that the driver gives, if `device` would refuse this launch. `max_cluster` is asked only about a
/// cluster that is not portable.
pub(crate) fn check_launch(
    device: &DeviceInfo,
    max_cluster: impl FnOnce() -> Result<usize>,
    function: &Function,
    grid: &Grid,
) -> Result<()> {
    let threads = grid.threads.count();
    if threads == 0 {
        return Err(Error::new(Status::INVALID_VALUE, "a block must have at least one thread"));
    }
    if threads > MAX_THREADS {
        let message = format!("a block of {threads} threads is over the limit of {MAX_THREADS}");
        return Err(over_limit(Status::INVALID_VALUE, message).with_remedy("use more blocks of fewer threads"));
    }
    check_axes("block", grid.threads, MAX_BLOCK)?;
    check_axes("grid", grid.blocks, MAX_GRID)?;
    if threads > function.max_threads {
        let limit = function.max_threads;
        let message = format!("a block of {threads} threads is over this kernel's limit of {limit}");
        let remedy = "use smaller blocks, or declare the block size so that the assembler fits the registers to it";
        return Err(over_limit(Status::LAUNCH_OUT_OF_RESOURCES, message).with_remedy(remedy));
    }
    let (fixed, dynamic, limit) = (function.static_shared_bytes, grid.shared_bytes, device.max_shared_bytes);
    if fixed.saturating_add(dynamic) > limit {
        let message = format!(
            "{dynamic} bytes of dynamic and {fixed} bytes of static shared memory are over the limit of {limit} bytes"
        );
        let remedy = format!("ask for at most {} dynamic bytes", limit.saturating_sub(fixed));
        return Err(over_limit(Status::INVALID_VALUE, message).with_remedy(remedy));
    }
    grid.cluster.map_or(Ok(()), |cluster| check_cluster(device, max_cluster, grid.blocks, cluster))
}

fn check_cluster(
    device: &DeviceInfo,
    max_cluster: impl FnOnce() -> Result<usize>,
    blocks: Dim3,
    cluster: Dim3,
) -> Result<()> {
    if !device.has(Feature::Clusters) {
        return Err(Error::new(Status::NOT_SUPPORTED, format!("clusters need sm_90, and this is {}", device.arch)));
    }
    if (0..3).any(|axis| blocks.0[axis].checked_rem(cluster.0[axis]) != Some(0)) {
        let message = format!("clusters of {cluster} blocks do not divide a grid of {blocks}");
        let remedy = "round each size of the grid up to a multiple of the cluster's";
        return Err(Error::new(Status::INVALID_CLUSTER_SIZE, message).with_remedy(remedy));
    }
    let limit = if cluster.count() > PORTABLE_CLUSTER_BLOCKS { max_cluster()? } else { PORTABLE_CLUSTER_BLOCKS };
    if cluster.count() > limit {
        let message = format!("a cluster of {} blocks is over the limit of {limit}", cluster.count());
        let remedy = format!("{} runs no larger one; `Device::max_cluster_blocks` gives the limit", device.name);
        return Err(over_limit(Status::INVALID_CLUSTER_SIZE, message).with_remedy(remedy));
    }
    Ok(())
}

/// Fails, with the status that the driver gives, if `device` would refuse this tensor map.
pub(crate) fn check_tensor_map(device: &DeviceInfo, spec: &TensorMapSpec) -> Result<()> {
    let refuse = |message: String| Err(Error::new(Status::INVALID_VALUE, format!("bad tensor map: {message}")));
    if !device.has(Feature::Tma) {
        return Err(Error::new(Status::NOT_SUPPORTED, format!("TMA needs sm_90, and this is {}", device.arch)));
    }
    let (rank, size) = (spec.shape.len(), spec.dtype.size());
    let least_rank = if spec.interleave == 0 { 1 } else { 3 };
    if !(least_rank..=5).contains(&rank) {
        return refuse(format!("the tensor has {rank} axes, and must have {least_rank} to 5"));
    }
    let align = spec.interleave.max(16);
    if !spec.address.is_multiple_of(align as u64) {
        return refuse(format!("the address {:#x} is not a multiple of {align}", spec.address));
    }
    for axis in 0..rank {
        let (extent, stride, tile) = (spec.shape[axis], spec.byte_strides[axis], spec.tile[axis]);
        if !(1..=1 << 32).contains(&extent) {
            return refuse(format!("axis {axis} has {extent} elements, and must have 1 to 2^32"));
        }
        if axis + 1 < rank && !stride.is_multiple_of(align) {
            let padded = stride.next_multiple_of(align) / size;
            return refuse(format!("the stride of axis {axis} is {stride} bytes, and must be a multiple of {align}"))
                .map_err(|error| error.with_remedy(format!("pad that stride to {padded} elements")));
        }
        if stride >= mosaic_abi::artifact::TensorMapInfo::STRIDE_LIMIT {
            return refuse(format!("the stride of axis {axis} is {stride} bytes, and must be under 2^40"));
        }
        if !(1..=256).contains(&tile) {
            return refuse(format!("the box has {tile} elements along axis {axis}, and must have 1 to 256"));
        }
    }
    let row = spec.tile[rank - 1] * size;
    if spec.interleave == 0 && !row.is_multiple_of(16) {
        return refuse(format!("a row of the box is {row} bytes, and must be a multiple of 16"));
    }
    if spec.interleave == 0 && spec.swizzle != 0 && row > spec.swizzle {
        return refuse(format!("a row of the box is {row} bytes, more than the swizzle's span of {}", spec.swizzle));
    }
    if spec.interleave == 32 && spec.swizzle != 32 {
        return refuse("the 32-byte interleave needs the 32-byte swizzle".into());
    }
    if spec.nan_fill && (!spec.dtype.is_float() || size == 1) {
        return refuse(format!("{} elements cannot be filled with NaN", spec.dtype));
    }
    Ok(())
}
