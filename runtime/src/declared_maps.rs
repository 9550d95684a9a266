//! The tensor maps that a kernel declares, which each launch builds from its arguments.
//!
//! They are built here, and not in generated code, so that a direct launch has them as well as one from host code.

use std::ffi::c_void;

use mosaic_abi::artifact::{KernelInfo, Param, ParamType, TensorMapInfo};
use mosaic_abi::backend::{Descriptor, TensorMapSpec};
use mosaic_abi::{Status, regions};
use smallvec::{SmallVec, smallvec};

use crate::memory::Strided;
use crate::{Error, RawView, Result, Stream, tensor_map};

/// Calls `launch` with the kernel's own parameters, then its tensor maps, then `regions` if it has any, then `fault_slot`.
///
/// # Safety
/// Each of `params` points to the value of one of the kernel's own parameters.
#[inline(never)]
pub(crate) unsafe fn with_maps(
    stream: &Stream,
    kernel: &KernelInfo,
    params: &[*mut c_void],
    regions: &mut regions::Params,
    fault_slot: *mut c_void,
    launch: impl FnOnce(*mut *mut c_void) -> Result<()>,
) -> Result<()> {
    let encode = |map: &TensorMapInfo| {
        // SAFETY: the caller's promise.
        let encoded = unsafe { encode(stream, kernel, map, params) };
        encoded.map_err(|error| error.context(Param::describe(&kernel.params, map.param)))
    };
    let mut maps = kernel.tensor_maps.iter().map(encode).collect::<Result<SmallVec<[Descriptor; 8]>>>()?;
    let mut all = SmallVec::<[*mut c_void; 80]>::from_slice(params);
    all.extend(maps.iter_mut().map(|map| std::ptr::from_mut(map).cast()));
    if !kernel.regions.is_empty() {
        let regions::Params { buffer, blocks, capacity, stamp } = regions;
        all.extend([buffer, blocks, capacity, stamp].map(|field| std::ptr::from_mut(field).cast()));
    }
    all.push(fault_slot);
    launch(all.as_mut_ptr())
}

/// Whether TMA can take a view. A kernel with an optional map makes the same test.
fn suits(map: &TensorMapInfo, address: u64, shape: &[usize], strides: &[isize], size: usize) -> bool {
    let (Some((&1, outer)), Some(columns)) = (strides.split_last(), shape.last()) else { return false };
    let is_whole = |bytes: usize| bytes.is_multiple_of(16);
    let fits = |(&stride, &extent): (&isize, &usize)| {
        extent == 1
            || (1..TensorMapInfo::STRIDE_LIMIT / size).contains(&(stride as usize)) && is_whole(stride as usize * size)
    };
    is_whole(address as usize)
        && outer.iter().zip(shape).all(fits)
        && shape.iter().all(|&extent| extent <= TensorMapInfo::MAX_EXTENT)
        && (!map.is_written || is_whole(columns * size))
}

/// # Safety
/// As for [`with_maps`].
unsafe fn encode(
    stream: &Stream,
    kernel: &KernelInfo,
    map: &TensorMapInfo,
    params: &[*mut c_void],
) -> Result<Descriptor> {
    let rank = map.tile.len();
    let fields = params.get(map.first_scalar..).and_then(|rest| rest.get(..3 + 2 * rank));
    let (Some(ParamType::Tensor(tensor)), Some(fields)) = (kernel.params.get(map.param).map(|param| &param.ty), fields)
    else {
        return Err(Error::new(Status::INVALID_ARTIFACT, "a tensor map is declared for what is not a tensor"));
    };
    // SAFETY: the caller's promise; every field of a memref has 64 bits.
    let field = |at: usize| unsafe { fields[at].cast::<u64>().read() };
    let size = tensor.dtype.size();
    let mut address = field(1).wrapping_add(field(2).wrapping_mul(size as u64));
    let mut shape: SmallVec<[usize; 5]> = (0..rank).map(|axis| field(3 + axis) as usize).collect();
    let mut strides: SmallVec<[isize; 5]> = (0..rank).map(|axis| field(3 + rank + axis) as isize).collect();
    if map.is_optional && !suits(map, address, &shape, &strides, size) {
        shape.fill(0);
    }
    if let Some(&extent) = shape.iter().find(|&&extent| extent > TensorMapInfo::MAX_EXTENT) {
        return Err(Error::invalid(format!(
            "an axis has {extent} elements, and TMA reaches {}",
            TensorMapInfo::MAX_EXTENT
        )));
    }
    let row = shape.last().map_or(0, |columns| columns * size);
    if shape.contains(&0) {
        // The driver has no empty maps. The kernel keeps its copies outside an empty tensor, so any address will do.
        (address, shape) = (stream.fault_slot(), smallvec![1; rank]);
    } else if map.is_written && !row.is_multiple_of(16) {
        // The hardware would write the rest of the last 16 bytes too, which may belong to something else.
        let message = format!("TMA stores to it, so its rows must be a multiple of 16 bytes, and they are {row}");
        return Err(Error::invalid(message).with_remedy("pad the rows, or store from registers"));
    }
    // The stride of an axis with one element is never used, but the driver checks it.
    strides.iter_mut().zip(&shape).filter(|&(_, &extent)| extent == 1).for_each(|(stride, _)| *stride = 16);
    let view = RawView {
        memory: Strided { address, size, shape: &shape, strides: &strides },
        dtype: tensor.dtype,
        writable: false,
        owner: None,
    };
    let spec = TensorMapSpec { swizzle: map.swizzle, l2_promotion: 128, ..tensor_map::describe(view, &map.tile)? };
    tensor_map::encode(&spec, stream.device())
}
