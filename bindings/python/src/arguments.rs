//! Python values as the arguments of a kernel or a host function, and the device and stream that they imply.

use mosaic::DType;
use mosaic::artifact::{Access, Param, ParamType};
use mosaic::runtime::{Arg, RawView, Scalar};
use mosaic_guest::{Args, Number, Place, check_count, describe};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use smallvec::SmallVec;

use crate::dlpack::{self, Exchange, Tensor};
use crate::error::{Failure, Result};

enum Value<'py> {
    Scalar(Scalar),
    Tensor(Tensor<'py>),
}

pub struct Arguments<'py> {
    values: SmallVec<[Value<'py>; 12]>,
    /// Where the tensors are. With no tensors, the program's own device.
    pub place: Place,
    /// The caller's choice, or else the current stream of the first tensor's library.
    stream: Option<usize>,
    first_tensor: Option<usize>,
}

impl<'py> Arguments<'py> {
    pub fn new(home: Place, stream: Option<&Bound<'py, PyAny>>) -> Result<Self> {
        let handle = |stream: &Bound<'py, PyAny>| match stream.extract() {
            Ok(handle) => Ok(handle),
            Err(_) => dlpack::helpers(stream.py())?.call_method1("handle", (stream,))?.extract(),
        };
        Ok(Self { values: SmallVec::new(), place: home, stream: stream.map(handle).transpose()?, first_tensor: None })
    }

    #[inline]
    pub fn read(&mut self, params: &[Param], objects: &Bound<'py, PyTuple>) -> Result<()> {
        check_count(params, objects.len())?;
        for (index, object) in objects.iter_borrowed().enumerate() {
            let value = match &params[index].ty {
                ParamType::Scalar(dtype) => scalar(*dtype, &object).map(Value::Scalar),
                ParamType::Pointer if object.is_instance_of::<PyInt>() => {
                    scalar(DType::U64, &object).map(Value::Scalar)
                }
                ParamType::Tensor(_) | ParamType::Pointer => self.tensor(params, index, &object).map(Value::Tensor),
                other => Err(Failure::invalid(format!("Python cannot pass {other}"))),
            };
            self.values.push(value.map_err(|failure| failure.context(describe(params, index)))?);
        }
        if self.stream.is_none() && self.place != Place::Host {
            self.stream = Some(self.current_stream(None, objects.py())?);
        }
        Ok(())
    }

    pub fn stream(&self) -> usize {
        self.stream.filter(|_| self.place != Place::Host).unwrap_or(0)
    }

    #[inline]
    fn tensor(&mut self, params: &[Param], index: usize, object: &Bound<'py, PyAny>) -> Result<Tensor<'py>> {
        let py = object.py();
        if let Some(exchange) = Exchange::of(object) {
            // SAFETY: it is the table of the object's type.
            let tensor = unsafe { exchange.read(object)? };
            self.settle_place(params, index, tensor.place)?;
            if let (None, Place::Gpu(ordinal)) = (self.stream, tensor.place) {
                self.stream = Some(exchange.current_stream(py, ordinal)?);
            }
            return Ok(tensor);
        }
        if !object.hasattr("__dlpack_device__")? {
            let (expected, got) = (&params[index].ty, object.get_type().name()?);
            return Err(Failure::invalid(format!("expected {expected}, and got a `{got}`, which has no DLPack")));
        }
        let (device_type, id) = object.call_method0("__dlpack_device__")?.extract()?;
        self.settle_place(params, index, dlpack::place(device_type, id)?)?;
        if self.place == Place::Host {
            return Tensor::export(object, None);
        }
        if self.stream.is_none() {
            self.stream = Some(self.current_stream(Some(object), py)?);
        }
        Tensor::export(object, self.stream)
    }

    fn current_stream(&self, tensor: Option<&Bound<'py, PyAny>>, py: Python<'py>) -> Result<usize> {
        let Place::Gpu(ordinal) = self.place else { return Ok(0) };
        Ok(dlpack::helpers(py)?.call_method1("current_stream", (tensor, ordinal))?.extract()?)
    }

    /// The first tensor chooses among the GPUs, and the others must agree with it.
    #[inline]
    fn settle_place(&mut self, params: &[Param], index: usize, place: Place) -> Result<()> {
        let conflict = match (self.first_tensor, self.place, place) {
            (Some(_), old, new) if old == new => return Ok(()),
            (Some(first), old, _) => format!("{} is on {old}", describe(params, first)),
            (None, Place::Gpu(_), Place::Host) => {
                "the program is for GPUs; copy it there, or use device=\"sim\"".into()
            }
            (None, Place::Host, Place::Gpu(_)) => "the program is for the simulator; use device=\"cuda\"".into(),
            (None, ..) => {
                (self.place, self.first_tensor) = (place, Some(index));
                return Ok(());
            }
        };
        Err(Failure::invalid(format!("it is on {place}, and {conflict}")))
    }

    /// Adds each to `args`, which is not returned because it is large.
    #[inline]
    pub fn lend<'a>(&'a self, params: &[Param], args: &mut Args<'a>) -> Result<()> {
        for (index, value) in self.values.iter().enumerate() {
            args.push(match value {
                Value::Scalar(scalar) => Arg::Scalar(*scalar),
                Value::Tensor(tensor) => {
                    view(&params[index].ty, tensor).map_err(|failure| failure.context(describe(params, index)))?.into()
                }
            });
        }
        Ok(())
    }
}

#[inline]
fn view<'a>(ty: &ParamType, tensor: &'a Tensor<'_>) -> Result<RawView<'a>> {
    let access = if let ParamType::Tensor(declared) = ty { declared.access } else { Access::Unknown };
    if tensor.is_read_only && access != Access::Read {
        return Err(Failure::invalid("it is read-only, and the parameter is not marked `mosaic.access = \"read\"`"));
    }
    // SAFETY: DLPack vouches for the memory, and its library orders its reuse after the work on its current stream.
    Ok(unsafe { RawView::new(tensor.address, tensor.dtype, &tensor.shape, &tensor.strides, access == Access::Write)? })
}

/// A Python number as a `dtype`.
#[inline]
pub fn scalar(dtype: DType, object: &Bound<'_, PyAny>) -> Result<Scalar> {
    let number = match dtype {
        DType::Bool => object.extract::<bool>().map(|flag| Number::Integer(flag.into())),
        DType::F8E4M3 | DType::F8E5M2 => {
            return Err(Failure::invalid(format!("Python cannot pass a scalar of {dtype}")));
        }
        _ if dtype.is_float() => object.extract().map(Number::Float),
        _ => object
            .extract::<i64>()
            .map(i128::from)
            .or_else(|_| object.extract::<u64>().map(i128::from))
            .map(Number::Integer),
    };
    let fitted = number.ok().and_then(|number| number.to(dtype));
    fitted.ok_or_else(|| Failure::invalid(format!("expected {dtype}, and got {object:?}")))
}
