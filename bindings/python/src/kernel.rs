//! Programs and their kernels.

use std::sync::Arc;

use mosaic::DType;
use mosaic::artifact::{Access, KernelInfo, Param, ParamType};
use mosaic::runtime::{self, Arg, Stream};
use mosaic_interop::{Args, Loaded, Module, Place};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arguments::Arguments;
use crate::composite::{self, Flattened};
use crate::error::{Failure, Result};
use crate::grid::Grid;

#[pyclass(frozen, module = "mosaic")]
pub struct Program(pub Code);

#[pyclass(frozen, get_all, module = "mosaic")]
pub struct Parameter {
    name: Option<String>,
    dtype: Option<&'static str>,
    shape: Option<Vec<Option<usize>>>,
    access: Option<&'static str>,
}

/// The name that NumPy, JAX and PyTorch all have for a type.
pub fn numpy_name(dtype: DType) -> &'static str {
    match dtype {
        DType::I8 => "int8",
        DType::I16 => "int16",
        DType::I32 => "int32",
        DType::I64 => "int64",
        DType::U8 => "uint8",
        DType::U16 => "uint16",
        DType::U32 => "uint32",
        DType::U64 => "uint64",
        DType::F8E4M3 => "float8_e4m3fn",
        DType::F8E5M2 => "float8_e5m2",
        DType::F16 => "float16",
        DType::BF16 => "bfloat16",
        DType::F32 => "float32",
        DType::F64 => "float64",
        other => other.name(),
    }
}

impl From<&Param> for Parameter {
    fn from(param: &Param) -> Self {
        Self { name: param.name.clone(), ..Self::from(&param.ty) }
    }
}

impl From<&ParamType> for Parameter {
    fn from(ty: &ParamType) -> Self {
        let (dtype, shape, access) = match ty {
            ParamType::Scalar(dtype) => (Some(*dtype), None, Access::Unknown),
            ParamType::Tensor(tensor) => (Some(tensor.dtype), Some(tensor.shape.clone()), tensor.access),
            _ => (None, None, Access::Unknown),
        };
        let access = match access {
            Access::Read => Some("read"),
            Access::Write => Some("write"),
            _ => None,
        };
        Self { name: None, dtype: dtype.map(numpy_name), shape, access }
    }
}

/// A module, with the kind of device that it runs on.
#[derive(Clone)]
pub struct Code {
    pub module: Arc<Module>,
    pub home: Place,
}

impl Code {
    /// The code at `place`, which a graph that is being captured keeps there.
    #[inline]
    pub fn load(&self, place: Place, stream: &Stream, capturing: bool) -> runtime::Result<&Loaded> {
        let loaded = self.module.at(place)?;
        if capturing {
            stream.keep_with_capture(self.module.clone())?;
        }
        Ok(loaded)
    }

    /// Reads the arguments, and runs `submit` where they are, with Python's lock released. `name` is applied to the
    /// failures that do not come from the runtime, whose own errors say what was run.
    #[inline]
    pub fn run<T: Send>(
        &self,
        (operation, params): (&str, &[Param]),
        objects: &Bound<'_, PyTuple>,
        stream: Option<&Bound<'_, PyAny>>,
        name: impl Fn(Failure) -> Failure,
        submit: impl FnOnce(&Loaded, &Stream, &[Arg<'_>]) -> runtime::Result<T> + Send,
    ) -> Result<T> {
        let mut arguments = Arguments::new(self.home, stream).map_err(&name)?;
        arguments.read(params, objects).map_err(&name)?;
        arguments.placement.finish(objects.py(), operation).map_err(&name)?;
        let mut args = Args::new();
        arguments.lend(params, &mut args).map_err(&name)?;
        let (place, args) = (arguments.placement.place, args.as_slice());
        let work = |stream: &Stream, capturing| Ok(submit(self.load(place, stream, capturing)?, stream, args)?);
        // SAFETY: these are the tensors that it has read.
        unsafe { arguments.placement.submit(objects.py(), args, work) }
    }
}

#[pyclass(frozen, module = "mosaic")]
pub struct Kernel {
    pub code: Code,
    pub index: usize,
    pub info: KernelInfo,
}

#[pymethods]
impl Kernel {
    #[getter]
    fn name(&self) -> &str {
        &self.info.name
    }

    #[getter]
    fn program(&self) -> Program {
        Program(self.code.clone())
    }

    #[getter]
    fn parameters(&self) -> Vec<Parameter> {
        self.info.params.iter().map(Parameter::from).collect()
    }

    #[pyo3(signature = (grid, /, *args, stream=None, reach=Vec::new()))]
    fn launch<'py>(
        &self,
        grid: &Grid,
        args: &Bound<'py, PyTuple>,
        stream: Option<&Bound<'_, PyAny>>,
        reach: Vec<Bound<'py, PyAny>>,
    ) -> Result<()> {
        let name = |failure: Failure| failure.in_kernel(&self.info.name);
        if !reach.is_empty() || self.info.params.iter().any(composite::is_composite) {
            let Flattened { params, objects, recipes } =
                composite::flatten(&self.info.params, args, reach).map_err(name)?;
            return self.code.run((&self.info.name, &params), &objects, stream, name, |loaded, stream, plain| {
                // SAFETY: as below.
                recipes
                    .with_args(stream, plain, |args| unsafe { loaded.kernels[self.index].launch(stream, grid.0, args) })
            });
        }
        // SAFETY: Python has no `unsafe`. The documentation says that a kernel's own accesses are the caller's risk.
        self.code.run((&self.info.name, &self.info.params), args, stream, name, |loaded, stream, args| unsafe {
            loaded.kernels[self.index].launch(stream, grid.0, args)
        })
    }

    fn __repr__(&self) -> String {
        format!("<kernel {}>", signature(&self.info.name, &self.info.params))
    }
}

pub fn signature(name: &str, params: &[Param]) -> String {
    let each =
        |param: &Param| param.name.as_ref().map_or(String::new(), |name| format!("{name}: ")) + &param.ty.to_string();
    format!("{name}({})", params.iter().map(each).collect::<Vec<_>>().join(", "))
}
