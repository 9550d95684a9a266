//! Host functions, and their results: as copies on the host, or left on the device.

use std::collections::BTreeMap;

use mosaic::artifact::{EntryInfo, Param, ParamType};
use mosaic::runtime::{self, Arg, Entry, RawView, Stream, Value};
use mosaic::{DType, Status};
use mosaic_interop::{Args, Number, Place};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyList, PyTuple};

use crate::arguments::Arguments;
use crate::dlpack::{self, Tensor};
use crate::error::{Failure, Result};
use crate::kernel::{Code, Parameter, Program, numpy_name, signature};

#[pyclass(frozen, module = "mosaic")]
pub struct Function {
    pub code: Code,
    pub index: usize,
    pub info: EntryInfo,
}

#[pymethods]
impl Function {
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

    #[getter]
    fn results(&self) -> Vec<Parameter> {
        self.info.results.iter().map(Parameter::from).collect()
    }

    #[pyo3(signature = (*args, stream=None))]
    fn __call__(&self, args: &Bound<'_, PyTuple>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Py<PyAny>> {
        let (py, name) = (args.py(), |failure| self.named(failure));
        // SAFETY: as in `Kernel::launch`.
        let results =
            self.code.run((&self.info.name, &self.info.params), args, stream, name, |loaded, stream, args| unsafe {
                loaded.entries[self.index].call(stream, args)
            })?;
        one_or_tuple(py, results.into_iter().map(|value| result(py, value)).collect::<PyResult<_>>()?)
    }

    #[pyo3(signature = (*args, out=None, stream=None))]
    fn submit<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        out: Option<&Bound<'py, PyAny>>,
        stream: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        let (py, name) = (args.py(), |failure| self.named(failure));
        let mut arguments = Arguments::new(self.code.home, stream).map_err(name)?;
        arguments.placement = arguments.placement.with_scratch();
        arguments.read(&self.info.params, args).map_err(name)?;
        let (numbers, tensors) = match out {
            Some(out) if out.is_instance_of::<PyTuple>() || out.is_instance_of::<PyList>() => {
                self.write_into(py, arguments, out.extract()?)?
            }
            Some(out) => self.write_into(py, arguments, vec![out.clone()])?,
            None => self.write_new(arguments, args)?,
        };
        let (mut numbers, mut tensors) = (numbers.into_iter(), tensors.into_iter());
        let next = |ty: &ParamType| match ty {
            ParamType::Tensor(_) => tensors.next().map(|tensor| Ok(tensor.unbind())),
            _ => numbers.next().map(|number| result(py, number)),
        };
        one_or_tuple(py, self.info.results.iter().filter_map(next).collect::<PyResult<_>>()?)
    }

    fn __repr__(&self) -> String {
        format!("<function {}>", signature(&self.info.name, &self.info.params))
    }
}

/// The numbers among a call's results, and the tensors.
type Results<'py> = (Vec<Value>, Vec<Bound<'py, PyAny>>);

impl Function {
    /// For the failures that do not come from the runtime, whose own errors say what was run.
    pub fn named(&self, failure: Failure) -> Failure {
        failure.context(format_args!("`{}`", self.info.name))
    }

    fn write_into<'py>(
        &self,
        py: Python<'py>,
        mut arguments: Arguments<'py>,
        out: Vec<Bound<'py, PyAny>>,
    ) -> Result<Results<'py>> {
        let params = &self.info.params;
        let describe = |index: usize| match index.checked_sub(params.len()) {
            Some(at) => format!("`out[{at}]`"),
            None => Param::describe(params, index),
        };
        let name = |index: usize, failure: Failure| self.named(failure.context(describe(index)));
        let read = |(object, index)| {
            arguments.placement.read(object, (index, true), "a tensor", describe).map_err(|it| name(index, it))
        };
        let tensors: Vec<Tensor<'_>> = out.iter().zip(params.len()..).map(read).collect::<Result<_>>()?;
        arguments.placement.finish(py, &self.info.name).map_err(|failure| self.named(failure))?;

        let (mut lent, mut views) = (Args::new(), Vec::new());
        arguments.lend(params, &mut lent).map_err(|failure| self.named(failure))?;
        for (Tensor { address, dtype, shape, strides, is_read_only, .. }, index) in tensors.iter().zip(params.len()..) {
            // SAFETY: DLPack vouches for the memory, and `Placement::submit` puts its reuse after the work.
            let view = unsafe { RawView::new(*address, *dtype, shape, strides, !is_read_only) };
            views.push(view.map_err(|error| name(index, error.into()))?);
        }
        lent.extend(views.iter().copied().map(Arg::from));
        let (place, args) = (arguments.placement.place, &lent[..params.len()]);
        let work = |stream: &Stream, capturing| {
            // SAFETY: as in `Kernel::launch`.
            Ok(unsafe { self.entry(place, stream, capturing)?.call_into(stream, args, &views)? })
        };
        // SAFETY: these are the tensors that it has read.
        Ok((unsafe { arguments.placement.submit(py, &lent, work)? }, out))
    }

    fn write_new<'py>(&self, mut arguments: Arguments<'py>, objects: &Bound<'py, PyTuple>) -> Result<Results<'py>> {
        let (py, mut args) = (objects.py(), Args::new());
        let place = arguments.placement.place;
        let make = dlpack::helpers(py)?.call_method1("maker", (objects, place == Place::Host))?.unbind();
        if make.is_none(py) && self.info.results.iter().any(|ty| matches!(ty, ParamType::Tensor(_))) {
            let problem =
                "its results need `out`, or an argument from PyTorch or CuPy; for JAX, use `mosaic.jax.entry`";
            return Err(self.named(Failure::invalid(problem)));
        }
        arguments.placement.finish(py, &self.info.name).map_err(|failure| self.named(failure))?;
        arguments.lend(&self.info.params, &mut args).map_err(|failure| self.named(failure))?;

        // If the call fails, these are dropped only when their library's stream waits for its kernels.
        let mut made = BTreeMap::new();
        let (ties, lent) = (arguments.placement.ties(), args.as_slice());
        let work = |stream: &Stream, capturing| {
            // The simulator reaches only the host memory that was lent to it before the call.
            let mut staged = Vec::new();
            let placer = |index: usize, shape: &[usize]| {
                let dtype =
                    if let ParamType::Tensor(tensor) = &self.info.results[index] { tensor.dtype } else { DType::U8 };
                let (tensor, address) = new_tensor(&make, shape, dtype)?;
                made.insert(index, tensor);
                if place != Place::Host {
                    // SAFETY: this is part of the work.
                    return unsafe { ties.catch_up(place, stream, capturing) }.map(|()| address);
                }
                let mut memory = stream.scratch::<u8, 1>([shape.iter().product::<usize>() * dtype.size()])?;
                let own = memory.view_mut().address();
                staged.push((memory, address));
                Ok(own)
            };
            // SAFETY: as in `Kernel::launch`, and each address is a new tensor's.
            let numbers = unsafe { self.entry(place, stream, capturing)?.call_placing(stream, lent, placer)? };
            for (mut memory, address) in staged {
                let from = memory.view_mut();
                if !from.is_empty() {
                    // SAFETY: it is a new tensor of that size in host memory.
                    stream.read(unsafe { std::slice::from_raw_parts_mut(address as *mut u8, from.len()) }, &from)?;
                }
            }
            Ok(numbers)
        };
        // SAFETY: these are the tensors that it has read.
        let numbers = unsafe { arguments.placement.submit(py, lent, work)? };
        drop(args);
        let made: Vec<_> = made.into_values().map(|tensor| tensor.into_bound(py)).collect();
        arguments.placement.adopt(py, &self.info.name, &made).map_err(|failure| self.named(failure))?;
        Ok((numbers, made))
    }

    fn entry(&self, place: Place, stream: &Stream, capturing: bool) -> runtime::Result<&Entry> {
        Ok(&self.code.load(place, stream, capturing)?.entries[self.index])
    }
}

/// A contiguous tensor and its address, from what `maker` of `mosaic/_dlpack.py` gives.
fn new_tensor(make: &Py<PyAny>, shape: &[usize], dtype: DType) -> runtime::Result<(Py<PyAny>, u64)> {
    Python::attach(|py| {
        make.bind(py).call1((shape, numpy_name(dtype))).and_then(|made| made.extract()).map_err(|error: PyErr| {
            runtime::Error::new(Status::OUT_OF_MEMORY, format!("cannot allocate a result of {dtype}{shape:?}: {error}"))
        })
    })
}

fn one_or_tuple(py: Python<'_>, mut results: Vec<Py<PyAny>>) -> PyResult<Py<PyAny>> {
    match results.len() {
        0 | 1 => results.pop().into_py_any(py),
        _ => PyTuple::new(py, results)?.into_py_any(py),
    }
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
        _ => Err(Failure::new(Status::NOT_SUPPORTED, "Python has no type for a result").into()),
    }
}
