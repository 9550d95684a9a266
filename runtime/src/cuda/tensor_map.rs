//! `cuTensorMapEncodeTiled`.

use cudarc::driver::sys::CUtensorMapDataType::{self, *};
use cudarc::driver::sys::CUtensorMapFloatOOBfill::*;
use cudarc::driver::sys::CUtensorMapInterleave::*;
use cudarc::driver::sys::CUtensorMapL2promotion::*;
use cudarc::driver::sys::CUtensorMapSwizzle::*;
use mosaic_abi::DType;
use mosaic_abi::backend::{Descriptor, TensorMapSpec};

use super::api::{Api, out};
use super::launch::narrow;
use crate::{Error, Result};

fn data_type(dtype: DType) -> CUtensorMapDataType {
    match dtype {
        DType::I32 => CU_TENSOR_MAP_DATA_TYPE_INT32,
        DType::U32 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
        DType::I64 => CU_TENSOR_MAP_DATA_TYPE_INT64,
        DType::U64 => CU_TENSOR_MAP_DATA_TYPE_UINT64,
        DType::F16 => CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        DType::BF16 => CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        DType::F32 => CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        DType::F64 => CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
        DType::I16 | DType::U16 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
        _ => CU_TENSOR_MAP_DATA_TYPE_UINT8,
    }
}

fn choice<T: Copy>(what: &str, bytes: usize, choices: &[(usize, T)]) -> Result<T> {
    choices.iter().find(|&&(size, _)| size == bytes).map(|&(_, value)| value).ok_or_else(|| {
        let sizes: Vec<usize> = choices.iter().map(|&(size, _)| size).collect();
        Error::invalid(format!("bad tensor map: the {what} is {bytes} bytes, and must be one of {sizes:?}"))
    })
}

pub(super) fn encode(api: &Api, spec: &TensorMapSpec) -> Result<Descriptor> {
    // The driver counts axes from the innermost, and takes no stride for that one.
    let shape: Vec<u64> = spec.shape.iter().rev().map(|&size| size as u64).collect();
    let strides: Vec<u64> = spec.byte_strides.iter().rev().skip(1).map(|&stride| stride as u64).chain([0]).collect();
    let tile: Vec<u32> = spec.tile.iter().rev().copied().map(narrow).collect();
    let steps = vec![1u32; shape.len()];
    let interleaves =
        [(0, CU_TENSOR_MAP_INTERLEAVE_NONE), (16, CU_TENSOR_MAP_INTERLEAVE_16B), (32, CU_TENSOR_MAP_INTERLEAVE_32B)];
    let swizzles = [
        (0, CU_TENSOR_MAP_SWIZZLE_NONE),
        (32, CU_TENSOR_MAP_SWIZZLE_32B),
        (64, CU_TENSOR_MAP_SWIZZLE_64B),
        (128, CU_TENSOR_MAP_SWIZZLE_128B),
    ];
    let promotions = [
        (0, CU_TENSOR_MAP_L2_PROMOTION_NONE),
        (64, CU_TENSOR_MAP_L2_PROMOTION_L2_64B),
        (128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        (256, CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
    ];
    let interleave = choice("interleave", spec.interleave, &interleaves)?;
    let swizzle = choice("swizzle", spec.swizzle, &swizzles)?;
    let l2_promotion = choice("L2 promotion", spec.l2_promotion, &promotions)?;
    let fill = if spec.nan_fill {
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NAN_REQUEST_ZERO_FMA
    } else {
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
    };
    // SAFETY: each array has at least one element for each axis, and `Descriptor` has the driver's size and alignment.
    let map = out(|map: *mut Descriptor| unsafe {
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
            fill,
        )
    })?;
    mended(api, spec, map)
}

/// Drivers up to CUDA 13.1 can set a bit that Blackwell needs clear for a tensor of less than 128 KiB. Hopper ignores it.
fn mended(api: &Api, spec: &TensorMapSpec, mut map: Descriptor) -> Result<Descriptor> {
    const BIT: u64 = 1 << 21;
    let reaches =
        spec.shape.iter().zip(&spec.byte_strides).map(|(size, &stride)| size.saturating_sub(1).saturating_mul(stride));
    let is_small = reaches.fold(1, usize::saturating_add) < 128 << 10;
    // SAFETY: the call writes one integer.
    if is_small && map.0[1] & BIT != 0 && out(|version| unsafe { api.cuDriverGetVersion(version) })? <= 13_010 {
        map.0[1] &= !BIT;
    }
    Ok(map)
}
