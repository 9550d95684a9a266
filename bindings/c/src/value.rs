//! `mosaic_value`, to arguments and from results.

use std::ffi::c_void;
use std::ptr::null;

use mosaic_abi::artifact::{Access, Param, ParamType};
use mosaic_abi::{DType, Status};
use mosaic_runtime::{Arg, HostTensor, RawView, Scalar, Value};
use smallvec::SmallVec;

use crate::boundary::{Failure, Result, mosaic_free, slice, to_heap};

const SCALAR: i32 = -1;
/// In the header's order, from 1.
const DTYPES: [DType; 15] = {
    use DType::*;
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64]
};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct CValue {
    dtype: i32,
    rank: i32,
    /// A number, or a tensor's address.
    pub bits: u64,
    shape: *const usize,
    strides: *const isize,
}

impl CValue {
    pub fn scalar(dtype: DType, bits: u64) -> Self {
        let dtype = DTYPES.iter().position(|&known| known == dtype).map_or(0, |index| index as i32 + 1);
        Self { dtype, rank: SCALAR, bits, shape: null(), strides: null() }
    }

    /// A row-major tensor that has no memory yet. It borrows `shape`.
    pub fn unplaced(dtype: DType, shape: &[usize]) -> Self {
        Self { rank: shape.len() as i32, shape: shape.as_ptr(), ..Self::scalar(dtype, 0) }
    }

    /// One block holds the elements and then the shape, so that C has one thing to free.
    fn tensor(HostTensor { dtype, shape, mut bytes, .. }: HostTensor) -> Result<Self> {
        let end = bytes.len().next_multiple_of(align_of::<usize>());
        let room = bytes.try_reserve_exact(end - bytes.len() + size_of_val(shape.as_slice()));
        room.map_err(|error| Failure::new(Status::HOST_OUT_OF_MEMORY, error))?;
        bytes.resize(end, 0);
        bytes.extend(shape.iter().flat_map(|size| size.to_ne_bytes()));
        let block = to_heap(&bytes)?;
        Ok(Self {
            rank: shape.len() as i32,
            shape: block.wrapping_byte_add(end).cast(),
            ..Self::scalar(dtype, block as u64)
        })
    }

    /// # Safety
    /// A tensor's shape and strides have `rank` elements.
    pub unsafe fn dense_strides(&self) -> SmallVec<[isize; 6]> {
        let rank = if self.strides.is_null() { usize::try_from(self.rank).unwrap_or(0) } else { 0 };
        // SAFETY: the caller's promise.
        let shape = unsafe { slice(self.shape, rank, "its shape") }.unwrap_or_default();
        let inner =
            |axis: usize| shape[axis + 1..].iter().fold(1isize, |all, &size| all.wrapping_mul(size.max(1) as isize));
        (0..shape.len()).map(inner).collect()
    }

    /// # Safety
    /// As for [`with_args`].
    pub unsafe fn arg<'a>(&self, dense: &'a [isize], writable: bool) -> Result<Arg<'a>> {
        let dtype = DTYPES.get((self.dtype as usize).wrapping_sub(1)).copied();
        let dtype = dtype.ok_or_else(|| Failure::invalid(format!("{} is not an element type", self.dtype)))?;
        if self.rank == SCALAR {
            return Ok(Arg::Scalar(Scalar::from_bits(dtype, self.bits)));
        }
        let rank = usize::try_from(self.rank).map_err(|_| Failure::invalid(format!("{} is not a rank", self.rank)))?;
        // SAFETY: the caller's promise.
        unsafe {
            let strides = if self.strides.is_null() { dense } else { slice(self.strides, rank, "its strides")? };
            Ok(RawView::new(self.bits, dtype, slice(self.shape, rank, "its shape")?, strides, writable)?.into())
        }
    }
}

/// Lends `values` to `call` as arguments, which the runtime then checks against `params`.
///
/// # Safety
/// Each tensor has `rank` sizes, has as many strides or none, and lies in memory that the device can reach.
pub unsafe fn with_args<T>(
    params: &[Param],
    values: &[CValue],
    call: impl FnOnce(&[Arg<'_>]) -> mosaic_runtime::Result<T>,
) -> Result<T> {
    // SAFETY: the caller's promise.
    let dense: SmallVec<[_; 12]> = values.iter().map(|value| unsafe { value.dense_strides() }).collect();
    let mut args = SmallVec::<[Arg<'_>; 12]>::new();
    for (index, (value, dense)) in values.iter().zip(&dense).enumerate() {
        let ty = params.get(index).map(|param| &param.ty);
        let is_read = matches!(ty, Some(ParamType::Tensor(tensor)) if tensor.access == Access::Read);
        // SAFETY: the caller's promise.
        args.push(unsafe { value.arg(dense, !is_read) }.map_err(|error| error.context(format!("argument {index}")))?);
    }
    Ok(call(&args)?)
}

/// Lends `values`, each with its position among a function's results, to `call` as writable tensors.
///
/// # Safety
/// As for [`with_args`].
pub unsafe fn with_results<T>(values: &[(usize, CValue)], call: impl FnOnce(&[RawView<'_>]) -> Result<T>) -> Result<T> {
    // SAFETY: the caller's promise.
    let dense: Vec<_> = values.iter().map(|(_, value)| unsafe { value.dense_strides() }).collect();
    let mut views = Vec::new();
    for ((index, value), dense) in values.iter().zip(&dense) {
        // SAFETY: the caller's promise.
        match unsafe { value.arg(dense, true) }.map_err(|error| error.context(format!("result {index}")))? {
            Arg::Tensor(view) => views.push(view),
            _ => return Err(Failure::invalid(format!("result {index} is a tensor, and was given a number"))),
        }
    }
    call(&views)
}

/// All of the results, or none.
pub fn results(values: Vec<Value>) -> Result<Vec<CValue>> {
    let mut made = Vec::new();
    let outcome = values.into_iter().try_for_each(|value| {
        made.push(match value {
            Value::Scalar(value) => CValue::scalar(value.dtype(), value.bits()),
            Value::Tensor(tensor) => CValue::tensor(tensor)?,
            _ => return Err(Failure::new(Status::NOT_SUPPORTED, "C cannot take a result of this type")),
        });
        Ok(())
    });
    if outcome.is_err() {
        for tensor in made.iter().filter(|value| value.rank != SCALAR) {
            // SAFETY: it was made just now, and nobody else has it.
            unsafe { mosaic_free(tensor.bits as *mut c_void) };
        }
    }
    outcome.map(|()| made)
}
