//! From PTX to a cubin.

#[cfg(feature = "llvm")]
mod built_in;
mod fatbin;
mod ptxas;
#[cfg(feature = "llvm")]
mod report;

use std::convert::Infallible;
use std::path::PathBuf;
use std::str::FromStr;

pub use fatbin::fat_binary;
use mosaic_abi::artifact::{GpuModule, Location, Tool};
use mosaic_abi::{Arch, ErrorKind};

#[cfg(feature = "llvm")]
use crate::trace::Trace;
use crate::{Error, Result, Stage};

/// What turns PTX into a cubin. It parses from `builtin`, `driver`, or the name or path of a `ptxas`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Assembler {
    /// NVIDIA's nvPTXCompiler library, which is linked in. It needs no driver, file or other program.
    #[default]
    BuiltIn,
    /// This `ptxas` program.
    Ptxas(PathBuf),
    /// None: the artifact holds only PTX, and the driver compiles that as it loads it.
    Driver,
}

impl FromStr for Assembler {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.to_ascii_lowercase().as_str() {
            "builtin" | "built-in" | "nvptxcompiler" => Self::BuiltIn,
            "driver" | "jit" => Self::Driver,
            _ => Self::Ptxas(text.strip_prefix("ptxas=").or(text.strip_prefix("ptxas:")).unwrap_or(text).into()),
        })
    }
}

/// What an assembler gave: the cubin unless it refused the PTX, and all that it printed.
struct Outcome {
    cubin: Option<Vec<u8>>,
    log: String,
}

fn unavailable(message: String) -> Error {
    Error::new(Stage::Assemble, ErrorKind::Environment, None, message)
}

impl Assembler {
    /// Its name and version. The driver's version is not known until the artifact is loaded.
    pub fn tool(&self) -> Result<Tool> {
        let mut tool = Tool::default();
        (tool.name, tool.version) = match self {
            #[cfg(feature = "llvm")]
            Self::BuiltIn => ("nvPTXCompiler".into(), built_in::version()?),
            #[cfg(not(feature = "llvm"))]
            Self::BuiltIn => return Ok(crate::worker::identity()?.assembler.clone()),
            Self::Ptxas(program) => ("ptxas".into(), ptxas::version(program)?),
            Self::Driver => ("driver".into(), String::new()),
        };
        Ok(tool)
    }

    /// Fills in the module's cubin, its log and its kernels' resources.
    #[cfg(feature = "llvm")]
    pub(crate) fn assemble(
        &self,
        module: &mut GpuModule,
        arch: Arch,
        location: Option<Location>,
        trace: &Trace,
    ) -> Result<()> {
        let mut options = vec![format!("--gpu-name={arch}"), "--verbose".to_owned()];
        options.extend((trace.options.level() < 3).then(|| format!("--opt-level={}", trace.options.level())));
        options.extend(trace.options.line_info.then(|| "--generate-line-info".to_owned()));
        let Outcome { cubin, log } = match self {
            Self::BuiltIn => built_in::assemble(&module.ptx, &options)?,
            Self::Ptxas(program) => ptxas::assemble(program, &module.ptx, &options)?,
            Self::Driver => return Ok(()),
        };
        let Some(cubin) = cubin else { return Err(report::refusal(module, &log, location)) };
        trace.dump(&format!("{}.cubin", module.name), || &cubin)?;
        // Without its times, the same source always gives the same artifact.
        module.log = log.split_inclusive('\n').filter(|line| !line.contains("Compile time")).collect();
        module.cubin = Some(cubin);
        let warnings = report::read(module, location);
        trace.records().diagnostics.extend(warnings);
        Ok(())
    }
}
