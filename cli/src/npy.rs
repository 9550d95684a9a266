//! NumPy's `.npy` files. The `npyz` crate is not used because it panics on a header whose sizes overflow.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mosaic::{DType, bf16};

use crate::array::{Array, byte_size, with_room};
use crate::files;

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy starts the data at a multiple of this.
const DATA_ALIGN: usize = 64;
/// NumPy's own limit.
const MAX_AXES: usize = 64;

/// Each type that NumPy has, with its code in a header and its name.
const TYPES: &[(DType, &str, &str)] = &[
    (DType::Bool, "b1", "bool"),
    (DType::I8, "i1", "int8"),
    (DType::I16, "i2", "int16"),
    (DType::I32, "i4", "int32"),
    (DType::I64, "i8", "int64"),
    (DType::U8, "u1", "uint8"),
    (DType::U16, "u2", "uint16"),
    (DType::U32, "u4", "uint32"),
    (DType::U64, "u8", "uint64"),
    (DType::F16, "f2", "float16"),
    (DType::F32, "f4", "float32"),
    (DType::F64, "f8", "float64"),
    // The `ml_dtypes` package saves its other 8-bit floats as bare bytes.
    (DType::U8, "V1", "uint8"),
];

/// The codes that only one type of the `ml_dtypes` package is saved under.
const ML_TYPES: &[(DType, &str, &str)] = &[(DType::F8E5M2, "f1", "float8_e5m2"), (DType::BF16, "V2", "bfloat16")];

/// The code and the name of the NumPy type in which `dtype` is stored.
fn stored_as(dtype: DType) -> (&'static str, &'static str) {
    let stored = if dtype == DType::BF16 { DType::F32 } else { dtype };
    TYPES.iter().find(|(known, ..)| *known == stored).map_or(("u1", "uint8"), |&(_, code, name)| (code, name))
}

pub fn read(path: &Path) -> Result<Array> {
    decode(&files::read(path, MAGIC)?).with_context(|| format!("cannot read {}", path.display()))
}

/// What the Python dictionary at the start of a file says.
struct Header<'a> {
    descr: &'a str,
    fortran_order: bool,
    shape: Vec<usize>,
}

impl<'a> Header<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let value = |key: &str| Some(text.split_once(key)?.1.split_once(':')?.1.trim_start());
        let descr = match value("descr")?.strip_prefix(['\'', '"']) {
            Some(quoted) => quoted.split(['\'', '"']).next()?,
            None => "a record",
        };
        let order = value("fortran_order").filter(|order| order.starts_with("True") || order.starts_with("False"))?;
        let sizes = value("shape")?.strip_prefix('(')?.split_once(')')?.0.trim().split_terminator(',');
        // Python 2 wrote an `L` after each size.
        let shape: Vec<usize> =
            sizes.map(|size| size.trim().trim_end_matches('L').parse().ok()).collect::<Option<_>>()?;
        (shape.len() <= MAX_AXES).then_some(Self { descr, fortran_order: order.starts_with("True"), shape })
    }
}

/// The header's text, and the data after it. From version 2 on, the header's length takes four bytes.
fn split_header(file: &[u8]) -> Option<(Cow<'_, str>, &[u8])> {
    let (len, rest) = match *file.get(MAGIC.len()..)? {
        [1, _, low, high, ref rest @ ..] => (u16::from_le_bytes([low, high]).into(), rest),
        [_, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]), rest),
        _ => return None,
    };
    rest.split_at_checked(len as usize).map(|(header, data)| (String::from_utf8_lossy(header), data))
}

fn decode(file: &[u8]) -> Result<Array> {
    ensure!(!file.is_empty(), "the file is empty");
    ensure!(!file.starts_with(b"PK"), "it is a .npz archive; save the one array with `numpy.save`");
    ensure!(file.starts_with(MAGIC), "it is not a .npy file; save the array with `numpy.save`");
    let (header, data) = split_header(file).context("it is truncated in its header")?;
    let Header { descr, fortran_order, shape } = Header::parse(&header).context("its header is damaged")?;
    let code = descr.trim_start_matches(['<', '>', '=', '|']);
    let Some(&(dtype, ..)) = TYPES.iter().chain(ML_TYPES).find(|(_, known, _)| *known == code) else {
        bail!("its type is `{descr}`, and kernels take only booleans, integers and floats of up to 64 bits");
    };
    let len = byte_size(&shape, dtype.size())?;
    ensure!(data.len() >= len, "it is truncated: the shape {shape:?} needs {len} bytes, and it has {}", data.len());
    let stride = |axis: usize| {
        let faster = if fortran_order { &shape[..axis] } else { &shape[axis + 1..] };
        faster.iter().fold(1, |stride: usize, &size| stride.saturating_mul(size))
    };
    let mut array = Array::gather(dtype, &shape, &(0..shape.len()).map(stride).collect::<Vec<_>>(), data)?;
    if descr.starts_with('>') {
        array.bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
    }
    Ok(array)
}

/// The array as elements of `dtype`. Nothing is converted except `float32` to `bf16`, which NumPy lacks.
///
/// Where the array's own type has the right bits it stays, so that the array is saved again as it came.
pub fn fit(array: Array, dtype: DType) -> Result<Array> {
    match (array.dtype, dtype) {
        (own, _) if own.signless() == dtype.signless() => Ok(array),
        (DType::U16, DType::BF16) | (DType::U8, DType::F8E4M3 | DType::F8E5M2) => Ok(array),
        (DType::F32, DType::BF16) => {
            let round = |&bytes: &[u8; 4]| bf16::from_f32(f32::from_le_bytes(bytes)).to_le_bytes();
            let mut bytes = with_room(array.bytes.len() / 2)?;
            bytes.extend(array.bytes.as_chunks().0.iter().flat_map(round));
            Ok(Array { dtype, bytes, ..array })
        }
        (own, _) => {
            let own = ML_TYPES.iter().find(|(known, ..)| *known == own).map_or(stored_as(own).1, |&(.., name)| name);
            let wanted = stored_as(dtype).1;
            bail!("expected {dtype} elements, and the file holds {own}\n  help: save it with `.astype(\"{wanted}\")`")
        }
    }
}

/// The contents of a `.npy` file. `bf16` is widened to `float32`, and 8-bit floats are stored as their bits.
pub fn encode(array: &Array) -> Result<Vec<u8>> {
    let (code, _) = stored_as(array.dtype);
    let order = if array.dtype.size() == 1 { '|' } else { '<' };
    let sizes = array.shape.iter().map(usize::to_string).collect::<Vec<_>>().join(", ");
    let comma = if array.shape.len() == 1 { "," } else { "" };
    let header = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({sizes}{comma}), }}");
    // The version and the header's length stand ahead of the header, and a newline ends it.
    let before = MAGIC.len() + 4;
    let len = (before + header.len() + 1).next_multiple_of(DATA_ALIGN) - before;
    let padded = format!("{header:width$}\n", width = len - 1);
    let mut file = with_room(before + len + array.bytes.len() * if array.dtype == DType::BF16 { 2 } else { 1 })?;
    file.extend([MAGIC, &[1, 0], &(len as u16).to_le_bytes(), padded.as_bytes()].concat());
    match array.dtype {
        DType::BF16 => file.extend(array.bytes.as_chunks().0.iter().flat_map(|&[low, high]| [0, 0, low, high])),
        _ => file.extend_from_slice(&array.bytes),
    }
    Ok(file)
}
