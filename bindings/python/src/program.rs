use std::ffi::CString;

use mosaic::compiler::{self, Options, Severity, Source};
use mosaic::runtime::{Device, DeviceChoice, DeviceInfo, SimOptions};
use mosaic::{Status, Target};
use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;

use crate::error::{Failure, Result};
use crate::kernel::{Code, Function, Kernel};
use crate::module::Module;
use crate::place::{Place, Queues};

#[pyclass(frozen, module = "mosaic")]
pub struct Program(Code);

/// The place that `device` names, and what runs there. This makes no CUDA context, which would take GPU memory.
fn choose(device: Option<&str>) -> Result<(Place, Target)> {
    let ordinal = match device.map_or_else(DeviceChoice::from_env, str::parse)?.resolve() {
        DeviceChoice::Cuda(ordinal) => ordinal,
        _ => return Ok((Place::Host, Device::simulator(SimOptions::default()).target())),
    };
    Ok((Place::Gpu(ordinal), DeviceInfo::cuda(ordinal)?.arch.into()))
}

#[pyfunction]
#[pyo3(signature = (text, *, name="kernel.mlir", device=None))]
pub fn compile(py: Python<'_>, text: &str, name: &str, device: Option<&str>) -> PyResult<Program> {
    let (home, compiled) = py.detach(|| -> Result<_> {
        let (home, target) = choose(device)?;
        Ok((home, compiler::compile(&Source::new(name, text), &Options::new(target)).map_err(mosaic::Error::from)?))
    })?;
    for warning in compiled.diagnostics.iter().filter(|it| it.severity == Severity::Warning) {
        PyErr::warn(py, &py.get_type::<PyUserWarning>(), &CString::new(warning.to_string()).unwrap_or_default(), 1)?;
    }
    Ok(Program(Code { module: Module::new(compiled.artifact.into()), home }))
}

#[pyfunction]
pub fn synchronize(py: Python<'_>) -> Result<()> {
    py.detach(Queues::synchronize_all)
}

fn not_found(what: &str, name: &str, known: &[String]) -> Failure {
    Failure::new(Status::NOT_FOUND, format!("the program has no {what} `{name}`; it has [{}]", known.join(", ")))
}

#[pymethods]
impl Program {
    #[getter]
    fn device(&self) -> String {
        if self.0.home == Place::Host { "sim".into() } else { self.0.home.to_string() }
    }

    #[getter]
    fn kernels(&self) -> Vec<String> {
        self.0.module.kernels().map(|(name, _)| name).collect()
    }

    #[getter]
    fn functions(&self) -> Vec<String> {
        self.0.module.artifact.entries().iter().map(|entry| entry.name.clone()).collect()
    }

    #[getter]
    fn ptx(&self) -> String {
        self.0.module.artifact.ptx()
    }

    fn kernel(&self, name: &str) -> Result<Kernel> {
        let mut found =
            self.0.module.kernels().enumerate().filter(|(_, (full, info))| full == name || info.name == name);
        match (found.next(), found.next()) {
            (Some((index, (_, info))), None) => Ok(Kernel { code: self.0.clone(), index, info: info.clone() }),
            (None, _) => Err(not_found("kernel", name, &self.kernels())),
            _ => Err(Failure::invalid(format!("several modules have a kernel `{name}`; write `module::{name}`"))),
        }
    }

    fn function(&self, name: &str) -> Result<Function> {
        let mut entries = self.0.module.artifact.entries().iter().enumerate();
        let found = entries.find(|(_, entry)| entry.name == name);
        let (index, info) = found.ok_or_else(|| not_found("host function", name, &self.functions()))?;
        Ok(Function { code: self.0.clone(), index, info: info.clone() })
    }

    fn __repr__(&self) -> String {
        format!("<program for {} with [{}]>", self.device(), [self.kernels(), self.functions()].concat().join(", "))
    }
}
