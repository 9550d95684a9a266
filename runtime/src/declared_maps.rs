//! The tensor maps that a kernel declares, which each launch builds from its arguments.
//!
//! They are built here, and not in generated code, so that a direct launch has them as well as one from host code.

use std::ffi::c_void;
use std::ops::Range;

use mosaic_abi::artifact::{KernelInfo, Param, ParamType, TensorMapInfo, TensorType};
use mosaic_abi::backend::{Descriptor, TensorMapSpec};
use mosaic_abi::{DType, Status, regions};
use smallvec::{SmallVec, smallvec};

use crate::memory::Strided;
use crate::{Error, RawView, Result, Stream, tensor_map};

/// Calls `launch` with the kernel's own parameters, as it takes them, then its tensor maps, then `regions` if it has any, then `fault_slot`.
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
    let mut all = SmallVec::<[*mut c_void; 80]>::from_slice(params);
    for view in kernel.views.iter().filter(|view| view.is_transposed) {
        let (tensor, fields) = fields_of(kernel, view.param, view.first_scalar, params.len())?;
        [fields.end - tensor.shape.len(), fields.end].into_iter().for_each(|end| all.swap(end - 2, end - 1));
    }
    let encode = |map: &TensorMapInfo| {
        // SAFETY: the caller's promise.
        let encoded = unsafe { encode(stream, kernel, map, &all) };
        encoded.map_err(|error| error.context(Param::describe(&kernel.params, map.param)))
    };
    let mut maps = kernel.tensor_maps.iter().map(encode).collect::<Result<SmallVec<[Descriptor; 8]>>>()?;
    all.extend(maps.iter_mut().map(|map| std::ptr::from_mut(map).cast()));
    if !kernel.regions.is_empty() {
        let regions::Params { buffer, blocks, capacity, stamp } = regions;
        all.extend([buffer, blocks, capacity, stamp].map(|field| std::ptr::from_mut(field).cast()));
    }
    all.push(fault_slot);
    launch(all.as_mut_ptr())
}

/// The view that a launch has for a tensor parameter.
#[derive(Clone)]
pub(crate) struct Memref {
    dtype: DType,
    address: u64,
    shape: SmallVec<[usize; 5]>,
    strides: SmallVec<[isize; 5]>,
}

/// The type of a tensor parameter, and where its fields lie among the `count` that the kernel has.
fn fields_of(kernel: &KernelInfo, param: usize, first: usize, count: usize) -> Result<(&TensorType, Range<usize>)> {
    match kernel.params.get(param).map(|param| &param.ty) {
        Some(ParamType::Tensor(tensor)) if count.saturating_sub(first) >= 3 + 2 * tensor.shape.len() => {
            Ok((tensor, first..first + 3 + 2 * tensor.shape.len()))
        }
        _ => Err(Error::new(Status::INVALID_ARTIFACT, "a tensor map or a view is declared for what is not a tensor")),
    }
}

impl Memref {
    /// # Safety
    /// As for [`with_maps`].
    pub unsafe fn read(kernel: &KernelInfo, param: usize, first: usize, params: &[*mut c_void]) -> Result<Self> {
        let (tensor, fields) = fields_of(kernel, param, first, params.len())?;
        // SAFETY: the caller's promise.
        Ok(unsafe { Self::from_fields(tensor.dtype, &params[fields]) })
    }

    /// # Safety
    /// They point to all the fields of one memref.
    pub unsafe fn from_fields(dtype: DType, fields: &[*mut c_void]) -> Self {
        // SAFETY: the caller's promise; every field of a memref has 64 bits.
        let field = |at: usize| unsafe { fields[at].cast::<u64>().read() };
        let rank = (fields.len() - 3) / 2;
        Self {
            dtype,
            address: field(1).wrapping_add(field(2).wrapping_mul(dtype.size() as u64)),
            shape: (0..rank).map(|axis| field(3 + axis) as usize).collect(),
            strides: (0..rank).map(|axis| field(3 + rank + axis) as isize).collect(),
        }
    }

    pub fn strided(&self) -> Strided<'_> {
        Strided { address: self.address, size: self.dtype.size(), shape: &self.shape, strides: &self.strides }
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// With its last two axes swapped, if it has two.
    pub fn transposed(&self) -> Self {
        let (mut this, first) = (self.clone(), self.shape.len().saturating_sub(2));
        this.shape[first..].reverse();
        this.strides[first..].reverse();
        this
    }

    /// Whether TMA can take it. A kernel with an optional map makes the same test.
    pub fn suits(&self, is_written: bool) -> bool {
        let (Some((&1, outer)), Some(columns)) = (self.strides.split_last(), self.shape.last()) else { return false };
        let (size, is_whole) = (self.dtype.size(), |bytes: usize| bytes.is_multiple_of(16));
        let fits = |(&stride, &extent): (&isize, &usize)| {
            let is_near = (1..TensorMapInfo::STRIDE_LIMIT / size).contains(&(stride as usize));
            extent == 1 || is_near && is_whole(stride as usize * size)
        };
        is_whole(self.address as usize)
            && outer.iter().zip(&self.shape).all(fits)
            && self.shape.iter().all(|&extent| extent <= TensorMapInfo::MAX_EXTENT)
            && (!is_written || is_whole(columns * size))
    }
}

/// # Safety
/// As for [`with_maps`].
unsafe fn encode(
    stream: &Stream,
    kernel: &KernelInfo,
    map: &TensorMapInfo,
    params: &[*mut c_void],
) -> Result<Descriptor> {
    // SAFETY: the caller's promise.
    let memref = unsafe { Memref::read(kernel, map.param, map.first_scalar, params)? };
    let is_unused = map.is_optional && !memref.suits(map.is_written);
    let Memref { dtype, mut address, mut shape, mut strides } = memref;
    let (size, rank) = (dtype.size(), shape.len());
    if is_unused || shape.contains(&0) {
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
        dtype,
        writable: false,
        owner: None,
    };
    let spec = TensorMapSpec { swizzle: map.swizzle, l2_promotion: 128, ..tensor_map::describe(view, &map.tile)? };
    tensor_map::encode(&spec, stream.device())
}
