//! From `--arg` values to the arguments of a function, and back again for `--save`.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mosaic::DType;
use mosaic::artifact::{Param, ParamType, TensorType};
use mosaic::runtime::{Arg, Buffer, Pinned, RawView, Scalar, Stream, TensorMap, lay_out_struct};

use crate::array::{Array, byte_size, zeroed};
use crate::{npy, ptx_arguments, scalar};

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
    Map(Tensor, Box<TensorMap<'static>>),
    /// With the tensors that its fields point to.
    Struct(Vec<u8>, Vec<Tensor>),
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
            Some(Argument::Tensor(tensor) | Argument::Map(tensor, _)) => Ok(tensor),
            Some(Argument::Struct(_, tensors)) => {
                tensors.first().with_context(|| format!("cannot save argument {index}: it points to no array"))
            }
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
        Ok(match self {
            Self::Scalar(value) => Arg::Scalar(*value),
            Self::Tensor(tensor) => tensor.view()?.into(),
            Self::Map(_, map) => Arg::TensorMap(map),
            Self::Struct(bytes, _) => Arg::Bytes(bytes),
        })
    }
}

fn argument(stream: &Stream, place: Place, ty: &ParamType, text: &OsStr) -> Result<Argument> {
    let (path, lossy) = (Path::new(text), text.to_string_lossy());
    let tensor = |ty: &TensorType, array: Array| Tensor::new(stream, place, ty, &array).map(Argument::Tensor);
    let whole =
        |array: Array| Tensor::new(stream, place, &TensorType::new(array.dtype, vec![None; array.shape.len()]), &array);
    if let (ParamType::Scalar(_) | ParamType::Pointer, Some(number)) = (ty, ptx_arguments::typed_number(&lossy)) {
        let (number, wanted) = (number?, if let ParamType::Scalar(dtype) = ty { *dtype } else { DType::U64 });
        ensure!(number.dtype().size() == wanted.size(), "expected {} bytes, and got {lossy}", wanted.size());
        return Ok(Argument::Scalar(Scalar::from_bits(wanted, number.bits())));
    }
    match ty {
        ParamType::Scalar(dtype) if lossy.to_ascii_lowercase().ends_with(".npy") => {
            let array = npy::fit(npy::read(path)?, *dtype)?;
            match array.elements().take(2).collect::<Vec<_>>().as_slice() {
                [value] => Ok(Argument::Scalar(Scalar::from_bits(*dtype, value.bits()))),
                _ => bail!("expected one {dtype}, and {lossy} has the shape {:?}", array.shape),
            }
        }
        ParamType::Scalar(dtype) => scalar::parse(&lossy, *dtype).map(Argument::Scalar),
        ParamType::Pointer if !path.exists() && scalar::parse(&lossy, DType::I64).is_ok() => {
            scalar::parse(&lossy, DType::I64).map(Argument::Scalar)
        }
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
        ParamType::Pointer => whole(ptx_arguments::array(path)?).map(Argument::Tensor),
        ParamType::TensorMap => {
            let (array, tile, options) = ptx_arguments::tensor_map(&lossy)?;
            let tensor = whole(array)?;
            let map = TensorMap::of_raw(stream.device(), tensor.view()?, &tile, options)?.detached();
            Ok(Argument::Map(tensor, map.into()))
        }
        &ParamType::Bytes(size) => {
            let list =
                lossy.strip_prefix("struct:").with_context(|| format!("write {ty} as in `struct:a.npy,i32:7`"))?;
            let (mut fields, mut tensors) = (Vec::new(), Vec::new());
            for field in list.split_terminator(',') {
                let number = ptx_arguments::typed_number(field).unwrap_or_else(|| {
                    ensure!(field.parse::<f64>().is_err(), "give the field {field} its type, as in `i32:{field}`");
                    tensors.push(whole(ptx_arguments::array(field.as_ref())?)?);
                    Ok(tensors[tensors.len() - 1].view()?.address().into())
                })?;
                fields.push(number.bits().to_le_bytes()[..number.dtype().size()].to_vec());
            }
            Ok(Argument::Struct(lay_out_struct(&fields, size)?, tensors))
        }
        _ => bail!("the command line cannot pass {ty}; call it from a host function"),
    }
}

fn zeros(ty: &TensorType, shape: &str) -> Result<Array> {
    let sizes: Option<Vec<usize>> = match shape {
        "" => ty.shape.iter().copied().collect(),
        _ => ptx_arguments::sizes(shape),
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
    fn view(&self) -> Result<RawView<'_>> {
        let address = match &self.memory {
            Memory::Device(buffer) => buffer.address(),
            Memory::Pinned(pinned) => pinned.address(),
        };
        // SAFETY: the memory holds every element, and freeing it waits for the stream.
        Ok(unsafe { RawView::new(address, self.dtype, &self.shape, &self.strides, true)? })
    }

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
