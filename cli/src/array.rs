//! A tensor on the host, and moving its elements to and from other layouts.

use std::fmt;

use anyhow::{Context, Result, bail};
use mosaic::DType;
use mosaic::runtime::{Scalar, Value};

/// Little-endian elements in row-major order.
pub struct Array {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

/// The bytes of a dense tensor.
pub fn byte_size(shape: &[usize], element_size: usize) -> Result<usize> {
    let bytes = shape.iter().try_fold(element_size, |bytes, &size| bytes.checked_mul(size));
    bytes.with_context(|| format!("the shape {shape:?} is larger than any memory"))
}

/// An empty vector with room for `len` bytes, or an error where `Vec` would abort.
pub fn with_room(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).with_context(|| format!("the host has no room for {len} bytes"))?;
    Ok(bytes)
}

pub fn zeroed(len: usize) -> Result<Vec<u8>> {
    let mut bytes = with_room(len)?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// Calls `visit(offset, len)` for each run of neighbouring elements, in row-major order. All are counts of elements.
fn for_each_run(shape: &[usize], strides: &[usize], start: usize, visit: &mut impl FnMut(usize, usize)) {
    match (shape, strides) {
        _ if shape.contains(&0) => {}
        (&[len], [1]) => visit(start, len),
        ([count, shape @ ..], [stride, strides @ ..]) => {
            (0..*count).for_each(|index| for_each_run(shape, strides, start + index * stride, visit));
        }
        _ => visit(start, 1),
    }
}

impl Array {
    /// Collects the elements that lie in `memory` with these strides.
    pub fn gather(dtype: DType, shape: &[usize], strides: &[usize], memory: &[u8]) -> Result<Self> {
        let (mut bytes, size) = (with_room(byte_size(shape, dtype.size())?)?, dtype.size());
        for_each_run(shape, strides, 0, &mut |at, len| bytes.extend_from_slice(&memory[at * size..][..len * size]));
        Ok(Self { dtype, shape: shape.to_vec(), bytes })
    }

    /// The inverse of [`gather`](Self::gather).
    pub fn scatter(&self, strides: &[usize], memory: &mut [u8]) {
        let (mut rest, size) = (self.bytes.as_slice(), self.dtype.size());
        for_each_run(&self.shape, strides, 0, &mut |at, len| {
            let run;
            (run, rest) = rest.split_at(len * size);
            memory[at * size..][..run.len()].copy_from_slice(run);
        });
    }

    pub fn elements(&self) -> impl Iterator<Item = Scalar> {
        self.bytes.chunks_exact(self.dtype.size()).map(|element| {
            Scalar::from_bits(self.dtype, element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte)))
        })
    }
}

impl TryFrom<Value> for Array {
    type Error = anyhow::Error;

    fn try_from(value: Value) -> Result<Self> {
        Ok(match value {
            Value::Scalar(scalar) => {
                let bytes = scalar.bits().to_le_bytes()[..scalar.dtype().size()].to_vec();
                Self { dtype: scalar.dtype(), shape: Vec::new(), bytes }
            }
            Value::Tensor(tensor) => Self { dtype: tensor.dtype, shape: tensor.shape, bytes: tensor.bytes },
            other => bail!("cannot show the result {other:?}"),
        })
    }
}

/// As nested lists: `[[1, 2], [3, 4]]`.
impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn nest(
            f: &mut fmt::Formatter<'_>,
            shape: &[usize],
            elements: &mut dyn Iterator<Item = Scalar>,
        ) -> fmt::Result {
            let [count, inner @ ..] = shape else { return elements.next().map_or(Ok(()), |next| write!(f, "{next}")) };
            f.write_str("[")?;
            for index in 0..*count {
                f.write_str(if index == 0 { "" } else { ", " })?;
                nest(f, inner, elements)?;
            }
            f.write_str("]")
        }
        nest(f, &self.shape, &mut self.elements())
    }
}
