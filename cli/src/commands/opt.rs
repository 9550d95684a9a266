//! `mosaic-cli opt`.

use std::path::PathBuf;

use anyhow::Result;
use mosaic::Arch;
use mosaic::compiler::{self, Options};

use crate::compiling::local_arch;
use crate::files;

#[derive(clap::Args)]
pub struct Args {
    /// MLIR text or bytecode, or `-` for standard input
    file: PathBuf,
    /// Mosaic's passes and upstream's, as `mlir-opt --pass-pipeline` takes them: `canonicalize,gpu.module(cse)`
    #[arg(long, value_name = "LIST")]
    passes: Vec<String>,
    /// The architecture that the passes work for [default: the local GPU's, else sm_90a]
    #[arg(long)]
    arch: Option<Arch>,
    /// Where to write the result, or `-` for standard output
    #[arg(short, long, value_name = "PATH", default_value = "-")]
    output: PathBuf,
}

pub fn main(args: &Args) -> Result<()> {
    let source = files::read_source(&args.file)?;
    files::check_writable(&args.output)?;
    let options = Options::new(args.arch.unwrap_or_else(local_arch));
    let text = compiler::run_passes(&source, &args.passes.join(","), &options)?;
    files::write(&args.output, format!("{}\n", text.trim_end()).as_bytes())
}
