//! What a caller asks of a compile worker.

use mosaic_abi::artifact::Tool;
use mosaic_ranges::{RangeKind, range};

use crate::compiled::{Answer, Compiled};
use crate::worker::{self, Identity};
use crate::{Options, Result, Source};

/// The tools that are built in: LLVM, whose version is also MLIR's, and the assembler.
pub fn toolchain() -> Result<Vec<Tool>> {
    let Identity { llvm, assembler, .. } = worker::identity()?;
    Ok(vec![llvm.clone(), assembler.clone()])
}

/// Compiles a whole program, or kernels alone, in a worker process. It needs no GPU, driver, toolkit or temporary file.
pub fn compile(source: &Source, options: &Options) -> Result<Compiled> {
    let _range = range(RangeKind::Compile, format_args!("compile {}", source.name()));
    match worker::call(source, options, None)? {
        Answer::Compiled(compiled) => Ok(*compiled),
        Answer::Text(_) => Err(worker::internal("the compile worker gave no program")),
    }
}

/// Runs passes on a program and gives its text. `passes` names Mosaic's own and upstream's, separated by commas.
///
/// Mosaic's own passes are there for debugging: their names and what they give follow the compiler.
pub fn run_passes(source: &Source, passes: &str, options: &Options) -> Result<String> {
    match worker::call(source, options, Some(passes))? {
        Answer::Text(text) => Ok(text),
        Answer::Compiled(_) => Err(worker::internal("the compile worker gave no text")),
    }
}
