//! Python values as the arguments of a kernel or a host function.

use mosaic::DType;
use mosaic::artifact::{Access, Param, ParamType};
use mosaic::runtime::{Arg, RawView, Scalar, check_count};
use mosaic_interop::{Args, Number, Place};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use smallvec::SmallVec;

use crate::dlpack::Tensor;
use crate::error::{Failure, Result};
use crate::placement::Placement;

enum Value<'py> {
    Scalar(Scalar),
    Tensor(Tensor<'py>),
}

pub struct Arguments<'py> {
    values: SmallVec<[Value<'py>; 12]>,
    pub placement: Placement<'py>,
}

impl<'py> Arguments<'py> {
    pub fn new(home: Place, stream: Option<&Bound<'py, PyAny>>) -> Result<Self> {
        Ok(Self { values: SmallVec::new(), placement: Placement::new(Some(home), stream)? })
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
                ParamType::Tensor(_) | ParamType::Pointer => self
                    .placement
                    .read(&object, (index, access(&params[index].ty) != Access::Read), &params[index].ty, |first| {
                        Param::describe(params, first)
                    })
                    .map(Value::Tensor),
                other => Err(Failure::invalid(format!("Python cannot pass {other}"))),
            };
            self.values.push(value.map_err(|failure| failure.context(Param::describe(params, index)))?);
        }
        Ok(())
    }

    /// Adds each to `args`, which is not returned because it is large.
    #[inline]
    pub fn lend<'a>(&'a self, params: &[Param], args: &mut Args<'a>) -> Result<()> {
        for (index, value) in self.values.iter().enumerate() {
            args.push(match value {
                Value::Scalar(scalar) => Arg::Scalar(*scalar),
                Value::Tensor(tensor) => view(&params[index].ty, tensor)
                    .map_err(|failure| failure.context(Param::describe(params, index)))?
                    .into(),
            });
        }
        Ok(())
    }
}

#[inline]
fn access(ty: &ParamType) -> Access {
    if let ParamType::Tensor(declared) = ty { declared.access } else { Access::Unknown }
}

#[inline]
fn view<'a>(ty: &ParamType, tensor: &'a Tensor<'_>) -> Result<RawView<'a>> {
    let access = access(ty);
    if tensor.is_read_only && access != Access::Read {
        return Err(Failure::invalid("it is read-only, and the parameter is not marked `mosaic.access = \"read\"`"));
    }
    // SAFETY: DLPack vouches for the memory, and `Placement::submit` puts its reuse after the work.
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
