//! What Python can run: kernels and host functions.

use std::sync::Arc;

use mosaic::DType;
use mosaic::artifact::{Access, EntryInfo, KernelInfo, Param, ParamType};
use mosaic::runtime::{self, Arg, Stream, Value};
use mosaic_interop::{Args, Loaded, Module, Number, Place};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyTuple};

use crate::arguments::Arguments;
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
fn numpy_name(dtype: DType) -> &'static str {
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
        let (dtype, shape, access) = match &param.ty {
            ParamType::Scalar(dtype) => (Some(*dtype), None, Access::Unknown),
            ParamType::Tensor(tensor) => (Some(tensor.dtype), Some(tensor.shape.clone()), tensor.access),
            _ => (None, None, Access::Unknown),
        };
        let access = match access {
            Access::Read => Some("read"),
            Access::Write => Some("write"),
            _ => None,
        };
        Self { name: param.name.clone(), dtype: dtype.map(numpy_name), shape, access }
    }
}

/// A module, with the kind of device that it runs on.
#[derive(Clone)]
pub struct Code {
    pub module: Arc<Module>,
    pub home: Place,
}

impl Code {
    /// Reads the arguments, and runs `submit` where they are, with Python's lock released. `name` is applied to the
    /// failures that do not come from the runtime, whose own errors say what was run.
    #[inline]
    fn run<T: Send>(
        &self,
        (operation, params): (&str, &[Param]),
        objects: &Bound<'_, PyTuple>,
        stream: Option<&Bound<'_, PyAny>>,
        name: impl Fn(Failure) -> Failure,
        submit: impl FnOnce(&Loaded, &Stream, &[Arg<'_>]) -> runtime::Result<T> + Send,
    ) -> Result<T> {
        let mut arguments = Arguments::new(self.home, stream).map_err(&name)?;
        arguments.read(operation, params, objects).map_err(&name)?;
        let mut args = Args::new();
        arguments.lend(params, &mut args).map_err(&name)?;
        let (place, args) = (arguments.placement.place, args.as_slice());
        let work = |stream: &Stream, capturing| {
            let loaded = self.module.at(place)?;
            if capturing {
                stream.keep_with_capture(self.module.clone())?;
            }
            Ok(submit(loaded, stream, args)?)
        };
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

    #[pyo3(signature = (grid, /, *args, stream=None))]
    fn launch(&self, grid: &Grid, args: &Bound<'_, PyTuple>, stream: Option<&Bound<'_, PyAny>>) -> Result<()> {
        let name = |failure: Failure| failure.in_kernel(&self.info.name);
        // SAFETY: Python has no `unsafe`. The documentation says that a kernel's own accesses are the caller's risk.
        self.code.run((&self.info.name, &self.info.params), args, stream, name, |loaded, stream, args| unsafe {
            loaded.kernels[self.index].launch(stream, grid.0, args)
        })
    }

    fn __repr__(&self) -> String {
        format!("<kernel {}>", signature(&self.info.name, &self.info.params))
    }
}

#[pyclass(frozen, module = "mosaic")]
pub struct Function {
    pub code: Code,
    pub index: usize,
    pub info: EntryInfo,
}

#[pymethods]
impl Function {
    #[pyo3(signature = (*args, stream=None))]
    fn __call__(&self, args: &Bound<'_, PyTuple>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Py<PyAny>> {
        let (py, name) = (args.py(), |failure: Failure| failure.context(format_args!("`{}`", self.info.name)));
        // SAFETY: as in `Kernel::launch`.
        let results =
            self.code.run((&self.info.name, &self.info.params), args, stream, name, |loaded, stream, args| unsafe {
                loaded.entries[self.index].call(stream, args)
            })?;
        let mut results = results.into_iter().map(|value| result(py, value)).collect::<PyResult<Vec<_>>>()?;
        match results.len() {
            0 | 1 => results.pop().into_py_any(py),
            _ => PyTuple::new(py, results)?.into_py_any(py),
        }
    }

    fn __repr__(&self) -> String {
        format!("<function {}>", signature(&self.info.name, &self.info.params))
    }
}

fn signature(name: &str, params: &[Param]) -> String {
    let each =
        |param: &Param| param.name.as_ref().map_or(String::new(), |name| format!("{name}: ")) + &param.ty.to_string();
    format!("{name}({})", params.iter().map(each).collect::<Vec<_>>().join(", "))
}

fn result(py: Python<'_>, value: Value) -> PyResult<Py<PyAny>> {
    match value {
        Value::Scalar(scalar) => match Number::of(scalar) {
            _ if scalar.dtype() == DType::Bool => (scalar.bits() != 0).into_py_any(py),
            Some(Number::Integer(value)) => value.into_py_any(py),
            Some(Number::Float(value)) => value.into_py_any(py),
            None => scalar.bits().into_py_any(py),
        },
        Value::Tensor(tensor) => {
            // Unlike `new`, this raises `MemoryError` where there is no room.
            let bytes = PyByteArray::new_with(py, tensor.bytes.len(), |to| {
                to.copy_from_slice(&tensor.bytes);
                Ok(())
            })?;
            let flat = py.import("numpy")?.call_method1("frombuffer", (bytes, numpy_name(tensor.dtype)))?;
            flat.call_method1("reshape", (tensor.shape,))?.into_py_any(py)
        }
        _ => Err(Failure::new(mosaic::Status::NOT_SUPPORTED, "Python has no type for a result").into()),
    }
}
