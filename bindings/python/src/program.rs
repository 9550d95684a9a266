use std::ffi::CString;
use std::sync::Arc;
use std::time::Duration;

use mosaic::compiler::{Options, Source};
use mosaic::runtime::{Device, DeviceChoice, DeviceInfo, SimOptions};
use mosaic::{Bundle, Cache, DiskCache, Status, Target};
use mosaic_interop::{Module, Place, Queues};
use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{Failure, Result};
use crate::function::Function;
use crate::kernel::{Code, Kernel, Program};

/// The place that `device` names, and what runs there. This makes no CUDA context, which would take GPU memory.
pub fn choose(device: Option<&str>) -> Result<(Place, Target)> {
    let ordinal = match device.map_or_else(DeviceChoice::from_env, str::parse)?.resolve() {
        DeviceChoice::Cuda(ordinal) => ordinal,
        _ => return Ok((Place::Host, Device::simulator(SimOptions::from_env()?).target())),
    };
    Ok((Place::Gpu(ordinal), DeviceInfo::cuda(ordinal)?.arch.into()))
}

fn choose_cache(name: &str) -> Result<Arc<Cache>> {
    match name {
        "all" => Ok(Cache::shared()),
        "disk" => Ok(Cache::new(0, DiskCache::from_env()).into()),
        "none" => Ok(Cache::new(0, None).into()),
        _ => Err(Failure::invalid(format!("unknown cache `{name}`; choose all, disk or none"))),
    }
}

#[pyfunction]
#[pyo3(signature = (
    text, *, name="kernel.mlir", device=None, cache="all", opt_level=3, fast_math=false, line_info=false,
    regions=false, through_ptx=false, any_view=false, time_limit=None, memory_limit=None, passes=None
))]
#[allow(clippy::too_many_arguments)]
pub fn compile(
    text: &Bound<'_, PyAny>,
    name: &str,
    device: Option<&str>,
    cache: &str,
    opt_level: i64,
    fast_math: bool,
    line_info: bool,
    regions: bool,
    through_ptx: bool,
    any_view: bool,
    time_limit: Option<f64>,
    memory_limit: Option<usize>,
    passes: Option<&str>,
) -> PyResult<Program> {
    let py = text.py();
    let source = match text.cast::<PyBytes>() {
        Ok(bytes) => Source::new(name, bytes.as_bytes()),
        Err(_) => Source::new(name, text.extract::<&str>()?),
    };
    let Ok(opt_level @ 0..=3) = u8::try_from(opt_level) else {
        return Err(Failure::invalid(format!("`opt_level` is {opt_level}, and must be 0 to 3")).into());
    };
    let time_limit = time_limit.map(Duration::try_from_secs_f64).transpose();
    let time_limit = time_limit.map_err(|error| Failure::invalid(error).context("`time_limit`"))?;
    let (home, (artifact, recompile)) = py.detach(|| -> Result<_> {
        let (home, target) = choose(device)?;
        let options =
            Options::new(target).opt_level(opt_level).fast_math(fast_math).line_info(line_info).regions(regions);
        let options = passes.map(mosaic::compiler::mlir22::Pass::from_text).into_iter().fold(options, Options::pass);
        let options = options.through_ptx(through_ptx || target.through_ptx);
        let options = time_limit.into_iter().fold(options, Options::time_limit);
        let options = memory_limit.into_iter().fold(options, Options::memory_limit);
        let compiled = match any_view {
            true => choose_cache(cache)?.compile(&source, &options).map(|artifact| (artifact, None)),
            false => choose_cache(cache)?.compile_on_demand(&source, &options),
        };
        Ok((home, compiled.map_err(mosaic::Error::from)?))
    })?;
    for warning in &artifact.warnings {
        PyErr::warn(py, &py.get_type::<PyUserWarning>(), &CString::new(warning.as_str()).unwrap_or_default(), 1)?;
    }
    Ok(Program(Code { module: Module::recompiling(artifact, recompile), home }))
}

#[pyfunction]
#[pyo3(signature = (file, *, device=None))]
pub fn load(file: &Bound<'_, PyAny>, device: Option<&str>) -> PyResult<Program> {
    let contents = match file.cast::<PyBytes>() {
        Ok(bytes) => bytes.clone(),
        Err(_) => file.py().import("pathlib")?.call_method1("Path", (file,))?.call_method0("read_bytes")?.extract()?,
    };
    let (bundle, (home, target)) = (Bundle::from_bytes(contents.as_bytes()).map_err(Failure::from)?, choose(device)?);
    let artifact = bundle.best_for(target).ok_or_else(|| {
        let held: Vec<_> = bundle.artifacts().iter().map(|artifact| artifact.arch).collect();
        let device = if target.simulated { "the simulator".into() } else { target.arch.to_string() };
        Failure::new(Status::NO_BINARY_FOR_GPU, format!("the file has code for {held:?}, and none for {device}"))
    })?;
    Ok(Program(Code { module: Module::new(artifact.clone().into()), home }))
}

#[pyfunction]
pub fn synchronize(py: Python<'_>) -> Result<()> {
    Ok(py.detach(Queues::synchronize_all)?)
}

#[pyfunction]
pub fn program_count() -> usize {
    Module::alive()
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

    fn to_bytes(&self, py: Python<'_>) -> Result<Vec<u8>> {
        Ok(py.detach(|| self.0.module.whole())?.to_bytes())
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
