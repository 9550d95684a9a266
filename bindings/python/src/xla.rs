//! What `mosaic.jax` needs of the XLA handler.

use std::ptr::NonNull;
use std::sync::Arc;

use mosaic::artifact::{KernelInfo, Param, ParamType};
use mosaic::runtime::check_count;
use mosaic_interop::Module;
use mosaic_interop::xla::{self, Launch, Promise, Source};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::arguments::scalar;
use crate::error::Result;
use crate::function::Function;
use crate::grid::Grid;
use crate::kernel::{Kernel, Program};

#[pyfunction]
pub fn xla_platform(name: &str) -> Result<String> {
    Ok(xla::platform_name(name.parse()?).to_string_lossy().into_owned())
}

#[pyfunction]
pub fn xla_handler<'py>(py: Python<'py>, platform: &str, blocking: bool) -> Result<Bound<'py, PyCapsule>> {
    handler_capsule(py, xla::handler(platform.parse()?, blocking))
}

pub fn handler_capsule(py: Python<'_>, handler: *mut std::ffi::c_void) -> Result<Bound<'_, PyCapsule>> {
    let pointer = NonNull::new(handler).unwrap_or(NonNull::dangling());
    // SAFETY: a function is valid for good, since Python never unloads an extension.
    Ok(unsafe { PyCapsule::new_with_pointer(py, pointer, c"xla._CUSTOM_CALL_TARGET")? })
}

#[pyfunction]
pub fn xla_counts() -> (u64, u64) {
    xla::counts()
}

/// The attribute `launch`. Each source is `("scalar", number)`, `("operand", index)`, `("result", index)` or
/// `("update", (result, operand))`.
#[pyfunction]
pub fn xla_launch(kernel: &Kernel, grid: &Grid, sources: Vec<(String, Bound<'_, PyAny>)>) -> Result<Vec<u64>> {
    let KernelInfo { name, params, .. } = &kernel.info;
    let sources = read_sources(params, &sources).map_err(|failure| failure.in_kernel(name))?;
    Ok(Launch { index: kernel.index, grid: Some(grid.0), sources }.encode())
}

/// The attribute `artifact`.
#[pyfunction]
pub fn xla_artifact(py: Python<'_>, program: &Program) -> Result<Vec<u8>> {
    Ok(py.detach(|| program.0.module.for_aligned_buffers())?.to_bytes())
}

/// The attribute `launch` of a host function, with whether that needs the blocking handler.
#[pyfunction]
pub fn xla_call(function: &Function, sources: Vec<(String, Bound<'_, PyAny>)>) -> Result<(Vec<u64>, bool)> {
    let sources = read_sources(&function.info.params, &sources).map_err(|failure| function.named(failure))?;
    Ok((Launch { index: function.index, grid: None, sources }.encode(), function.code.module.needs_host()))
}

#[pyclass(frozen, module = "mosaic._native")]
pub struct XlaPromise {
    promise: Arc<Promise>,
    #[pyo3(get)]
    ticket: Vec<u8>,
}

#[pymethods]
impl XlaPromise {
    #[new]
    fn new() -> Self {
        let (promise, ticket) = Promise::new();
        Self { promise, ticket }
    }

    fn keep(&self, py: Python<'_>, program: &Program, launch: Vec<u64>) -> Result<()> {
        self.promise.keep(Module::new(py.detach(|| program.0.module.for_aligned_buffers())?), launch);
        Ok(())
    }

    fn abandon(&self) {
        self.promise.abandon();
    }
}

fn read_sources<T: FromIterator<Source>>(params: &[Param], sources: &[(String, Bound<'_, PyAny>)]) -> Result<T> {
    check_count(params, sources.len())?;
    let read = |(index, (kind, value)): (usize, &(String, Bound<'_, PyAny>))| {
        let source = match (kind.as_str(), &params[index].ty) {
            ("scalar", ParamType::Scalar(dtype)) => scalar(*dtype, value).map(|value| Source::Scalar(value.bits())),
            ("update", _) => Ok(value.extract().map(|(result, operand)| Source::Update { result, operand })?),
            ("result", _) => Ok(Source::Result(value.extract()?)),
            _ => Ok(Source::Operand(value.extract()?)),
        };
        source.map_err(|failure| failure.context(Param::describe(params, index)))
    };
    sources.iter().enumerate().map(read).collect()
}
