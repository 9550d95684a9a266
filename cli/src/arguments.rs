//! From `--arg` values to the arguments of a function, and back again for `--save`.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mosaic::DType;
use mosaic::artifact::{Param, ParamType, TensorType};
use mosaic::runtime::{Arg, Buffer, Pinned, RawView, Scalar, Stream};

use crate::array::{Array, byte_size, zeroed};
use crate::{npy, scalar};

/// Where tensors are put.
#[derive(Clone, Copy)]
pub enum Place {
    Device,
    /// For a host function, which may read its arguments itself as well as pass them to kernels.
    Pinned,
}

enum Memory {
    Device(Buffer<u8>),
    Pinned(Pinned<u8>),
}

pub struct Tensor {
    dtype: DType,
    /// The type of the same size under which it is saved.
    saved_dtype: DType,
    shape: Vec<usize>,
    strides: Vec<isize>,
    memory: Memory,
}

enum Argument {
    Scalar(Scalar),
    Tensor(Tensor),
}

pub struct Arguments<'a> {
    stream: &'a Stream,
    values: Vec<Argument>,
}

impl<'a> Arguments<'a> {
    /// Reads one of `texts` for each parameter of the function `name`.
    pub fn new(stream: &'a Stream, place: Place, name: &str, params: &[Param], texts: &[OsString]) -> Result<Self> {
        let types = params.iter().map(|param| param.ty.to_string()).collect::<Vec<_>>().join(", ");
        let (wanted, given) = (params.len(), texts.len());
        ensure!(wanted == given, "`{name}({types})` takes {wanted} `--arg` arguments, and got {given}");
        let read = |(index, (param, text)): (usize, (&Param, &OsString))| {
            argument(stream, place, &param.ty, text).with_context(|| format!("argument {index} of `{name}`"))
        };
        Ok(Self { stream, values: params.iter().zip(texts).enumerate().map(read).collect::<Result<_>>()? })
    }

    pub fn args(&self) -> Result<Vec<Arg<'_>>> {
        self.values.iter().map(Argument::arg).collect()
    }

    pub fn tensor(&self, index: usize) -> Result<&Tensor> {
        match self.values.get(index) {
            Some(Argument::Tensor(tensor)) => Ok(tensor),
            Some(Argument::Scalar(_)) => bail!("cannot save argument {index}: it is a number; they count from 0"),
            None => bail!(
                "cannot save argument {index}: there are {}, counted from 0\n  help: `--save result0=` saves a result",
                self.values.len()
            ),
        }
    }

    /// The present contents of a tensor. The stream is idle.
    pub fn read_back(&self, index: usize) -> Result<Array> {
        let Tensor { saved_dtype, shape, strides, memory, .. } = self.tensor(index)?;
        let strides: Vec<usize> = strides.iter().map(|stride| stride.unsigned_abs()).collect();
        match memory {
            Memory::Device(buffer) => Array::gather(*saved_dtype, shape, &strides, &self.stream.download(buffer)?),
            Memory::Pinned(pinned) => Array::gather(*saved_dtype, shape, &strides, pinned.as_slice()?),
        }
    }
}

impl Argument {
    fn arg(&self) -> Result<Arg<'_>> {
        let Tensor { dtype, shape, strides, memory, .. } = match self {
            Self::Scalar(value) => return Ok(Arg::Scalar(*value)),
            Self::Tensor(tensor) => tensor,
        };
        let address = match memory {
            Memory::Device(buffer) => buffer.address(),
            Memory::Pinned(pinned) => pinned.address(),
        };
        // SAFETY: the memory holds every element, and freeing it waits for the stream.
        Ok(unsafe { RawView::new(address, *dtype, shape, strides, true)? }.into())
    }
}

fn argument(stream: &Stream, place: Place, ty: &ParamType, text: &OsStr) -> Result<Argument> {
    let (path, lossy) = (Path::new(text), text.to_string_lossy());
    let tensor = |ty: &TensorType, array: Array| Tensor::new(stream, place, ty, &array).map(Argument::Tensor);
    match ty {
        ParamType::Scalar(dtype) if lossy.to_ascii_lowercase().ends_with(".npy") => {
            let array = npy::fit(npy::read(path)?, *dtype)?;
            match array.elements().take(2).collect::<Vec<_>>().as_slice() {
                [value] => Ok(Argument::Scalar(Scalar::from_bits(*dtype, value.bits()))),
                _ => bail!("expected one {dtype}, and {lossy} has the shape {:?}", array.shape),
            }
        }
        ParamType::Scalar(dtype) => scalar::parse(&lossy, *dtype).map(Argument::Scalar),
        ParamType::Tensor(_) | ParamType::Pointer if lossy.parse::<f64>().is_ok() && !path.exists() => {
            bail!("expected a .npy file for {ty}, and got the number {lossy}")
        }
        ParamType::Tensor(wanted) => {
            let array = match lossy.strip_prefix("zeros").filter(|rest| rest.is_empty() || rest.starts_with(':')) {
                Some(shape) => zeros(wanted, shape.trim_start_matches(':'))?,
                None => npy::fit(npy::read(path)?, wanted.dtype)?,
            };
            let fits = |(fixed, &own): (&Option<usize>, &usize)| fixed.is_none_or(|fixed| fixed == own);
            let matches = wanted.shape.len() == array.shape.len() && wanted.shape.iter().zip(&array.shape).all(fits);
            ensure!(matches, "expected {ty}, and {lossy} has the shape {:?}", array.shape);
            tensor(wanted, array)
        }
        ParamType::Pointer => {
            let array = npy::read(path)?;
            tensor(&TensorType::new(array.dtype, vec![None; array.shape.len()]), array)
        }
        _ => bail!("the command line cannot pass {ty}; call it from a host function"),
    }
}

fn zeros(ty: &TensorType, shape: &str) -> Result<Array> {
    let sizes: Option<Vec<usize>> = match shape {
        "" => ty.shape.iter().copied().collect(),
        _ => shape.split(['x', ',']).map(|size| size.trim().parse().ok()).collect(),
    };
    let shape = sizes.context("give the shape in whole numbers, as in `zeros:64x8`")?;
    Ok(Array { dtype: ty.dtype, bytes: zeroed(byte_size(&shape, ty.dtype.size())?)?, shape })
}

/// Strides that suit `ty`, and how many elements they span. The free axes go around those whose stride is fixed.
fn layout(ty: &TensorType, shape: &[usize]) -> Option<(Vec<usize>, usize)> {
    let fixed = |axis: usize| ty.strides[axis].filter(|_| !ty.contiguous);
    let (mut strides, mut span) = (vec![0; shape.len()], 1usize);
    let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
    axes.sort_by_key(|&axis| fixed(axis).is_none());
    for axis in axes {
        strides[axis] = match fixed(axis) {
            Some(stride) => usize::try_from(stride).ok()?,
            None if ty.contiguous || axis + 1 == shape.len() => span,
            None => span.checked_next_multiple_of((ty.align / ty.dtype.size()).max(1))?,
        };
        span = span.checked_add(strides[axis].checked_mul(shape[axis].saturating_sub(1))?)?;
    }
    Some((strides, if shape.contains(&0) { 0 } else { span }))
}

impl Tensor {
    fn new(stream: &Stream, place: Place, ty: &TensorType, array: &Array) -> Result<Self> {
        let (strides, span) = layout(ty, &array.shape).context("its strides are negative, or too large")?;
        let len = byte_size(&[span], ty.dtype.size())?;
        let memory = match place {
            Place::Device => {
                let mut staged = zeroed(len)?;
                array.scatter(&strides, &mut staged);
                Memory::Device(stream.upload(&staged)?)
            }
            Place::Pinned => {
                let mut pinned = stream.device().pinned(len)?;
                array.scatter(&strides, pinned.as_mut_slice()?);
                Memory::Pinned(pinned)
            }
        };
        let strides = strides.into_iter().map(|stride| stride as isize).collect();
        Ok(Self { dtype: ty.dtype, saved_dtype: array.dtype, shape: array.shape.clone(), strides, memory })
    }
}
