//! `cuTensorMapEncodeTiled`.

use mosaic_abi::DType;

use super::api::{Api, out};
use super::header;
use super::launch::narrow;
use crate::tensor_map::{Descriptor, TensorMapSpec};
use crate::{Error, Result};

fn data_type(dtype: DType) -> u32 {
    match dtype {
        DType::I32 => header::CU_TENSOR_MAP_DATA_TYPE_INT32,
        DType::U32 => header::CU_TENSOR_MAP_DATA_TYPE_UINT32,
        DType::I64 => header::CU_TENSOR_MAP_DATA_TYPE_INT64,
        DType::U64 => header::CU_TENSOR_MAP_DATA_TYPE_UINT64,
        DType::F16 => header::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        DType::BF16 => header::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        DType::F32 => header::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        DType::F64 => header::CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
        DType::I16 | DType::U16 => header::CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => header::CU_TENSOR_MAP_DATA_TYPE_UINT8,
    }
}

/// The driver's enums for these options list the sizes in rising order.
fn choice(what: &str, bytes: usize, sizes: &[usize]) -> Result<u32> {
    let index = sizes.iter().position(|&size| size == bytes);
    let refusal =
        || Error::invalid(format!("bad tensor map: the {what} is {bytes} bytes, and must be one of {sizes:?}"));
    index.map(narrow).ok_or_else(refusal)
}

pub(super) fn encode(api: &Api, spec: &TensorMapSpec) -> Result<Descriptor> {
    // The driver counts axes from the innermost, and takes no stride for that one.
    let shape: Vec<u64> = spec.shape.iter().rev().map(|&size| size as u64).collect();
    let strides: Vec<u64> = spec.byte_strides.iter().rev().skip(1).map(|&stride| stride as u64).chain([0]).collect();
    let tile: Vec<u32> = spec.tile.iter().rev().copied().map(narrow).collect();
    let steps = vec![1u32; shape.len()];
    let interleave = choice("interleave", spec.interleave, &[0, 16, 32])?;
    let swizzle = choice("swizzle", spec.swizzle, &[0, 32, 64, 128])?;
    let l2_promotion = choice("L2 promotion", spec.l2_promotion, &[0, 64, 128, 256])?;
    // SAFETY: each array has at least one element for each axis, and `Descriptor` has the driver's size and alignment.
    out(|map: *mut Descriptor| unsafe {
        api.cuTensorMapEncodeTiled(
            map.cast(),
            data_type(spec.dtype),
            narrow(shape.len()),
            spec.address,
            shape.as_ptr(),
            strides.as_ptr(),
            tile.as_ptr(),
            steps.as_ptr(),
            interleave,
            swizzle,
            l2_promotion,
            spec.nan_fill.into(),
        )
    })
}
