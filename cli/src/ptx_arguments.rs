//! The spellings of the arguments whose parameters do not say what they are, as those of a kernel in PTX do not.

use std::path::Path;

use anyhow::{Context, Result, bail};
use mosaic::DType;
use mosaic::runtime::{Scalar, Swizzle, TensorMapOptions};

use crate::array::{Array, byte_size, zeroed};
use crate::{npy, scalar};

fn dtype(name: &str) -> Option<DType> {
    use DType::{BF16, Bool, F8E4M3, F8E5M2, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let all = [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64];
    all.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name))
}

pub fn sizes(text: &str) -> Option<Vec<usize>> {
    text.split(['x', ',']).map(|size| size.trim().parse().ok()).collect()
}

/// A number that is written with its type, as in `f32:2.5`.
pub fn typed_number(text: &str) -> Option<Result<Scalar>> {
    let (name, number) = text.split_once(':')?;
    Some(scalar::parse(number, dtype(name)?))
}

/// A .npy file, `zeros:BYTES` or `zeros:SHAPE:TYPE`.
pub fn array(path: &Path) -> Result<Array> {
    let Some(rest) = path.to_str().and_then(|text| text.strip_prefix("zeros:").or((text == "zeros").then_some("")))
    else {
        return npy::read(path);
    };
    let (shape, name) = rest.split_once(':').unwrap_or((rest, "u8"));
    let (Some(shape), Some(dtype)) = (sizes(shape), dtype(name)) else {
        bail!("give the bytes, as in `zeros:4096`, or the shape and the type, as in `zeros:64x8:f32`");
    };
    Ok(Array { dtype, bytes: zeroed(byte_size(&shape, dtype.size())?)?, shape })
}

/// The tensor, the box and the options of `map:ARRAY,box=64x32,swizzle=128,fill=nan`.
pub fn tensor_map(text: &str) -> Result<(Array, Vec<usize>, TensorMapOptions)> {
    const FORM: &str =
        "describe a tensor map as in `map:a.npy,box=64x32`, and add `,swizzle=128` or `,fill=nan` as needed";
    let mut parts = text.strip_prefix("map:").context(FORM)?.split(',');
    let (tensor, mut tile, mut options) = (parts.next().unwrap_or_default(), None, TensorMapOptions::default());
    for part in parts {
        match part.trim().split_once('=').context(FORM)? {
            ("box", shape) => tile = sizes(shape),
            ("swizzle", bytes) => options = options.swizzle(Swizzle::of_bytes(bytes.parse().context(FORM)?)?),
            ("fill", "nan") => options = options.nan_fill(),
            ("fill", "zero") => {}
            _ => bail!(FORM),
        }
    }
    Ok((array(Path::new(tensor))?, tile.context(FORM)?, options))
}
