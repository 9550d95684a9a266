//! `mosaic-cli compile`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use mosaic::Artifact;
use mosaic::compiler::{self, Assembler, Listing, Options};

use super::bad_usage;
use crate::compiling::CompileFlags;
use crate::files::{self, say};

#[derive(clap::Args)]
pub struct Args {
    /// MLIR text or bytecode, or `-` for standard input
    file: PathBuf,
    /// What to write
    #[arg(long, value_enum, default_value_t = Emit::Ptx, ignore_case = true)]
    emit: Emit,
    /// Where to write it, or `-` for standard output
    #[arg(short, long, value_name = "PATH", default_value = "-")]
    output: PathBuf,
    #[command(flatten)]
    flags: CompileFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Emit {
    /// The PTX of every GPU module, one after another
    Ptx,
    /// The cubin; for several GPU modules, one fat binary
    Cubin,
    /// The GPU modules in the llvm and nvvm dialects
    Mlir,
    /// The host module after launch lowering
    HostMlir,
    /// The GPU modules as optimised LLVM IR
    Llvm,
    /// The host module as optimised LLVM IR
    HostLlvm,
}

impl Emit {
    fn listing(self) -> Option<Listing> {
        match self {
            Self::Ptx | Self::Cubin => None,
            Self::Mlir => Some(Listing::Mlir),
            Self::HostMlir => Some(Listing::HostMlir),
            Self::Llvm => Some(Listing::Llvm),
            Self::HostLlvm => Some(Listing::HostLlvm),
        }
    }
}

pub fn main(args: &Args) -> Result<()> {
    check_usage(args)?;
    let source = files::read_source(&args.file)?;
    files::check_writable(&args.output)?;
    let options = args.emit.listing().into_iter().fold(args.flags.options(None), Options::keep);
    let compiled = args.flags.compile(&source, &options)?;
    if args.emit == Emit::Cubin {
        let binary = binary(&compiled.artifact).with_context(|| format!("no cubin for {}", source.name()))?;
        return files::write(&args.output, &binary);
    }
    let text = args.emit.listing().map_or_else(|| compiled.artifact.ptx(), |listing| compiled.listing(listing));
    if text.is_empty() {
        let side = if matches!(args.emit, Emit::HostMlir | Emit::HostLlvm) { "public host function" } else { "kernel" };
        say(format_args!("warning: {} has no {side}, so the output is empty", source.name()));
    }
    files::write(&args.output, text.as_bytes())
}

fn check_usage(args: &Args) -> Result<()> {
    if args.emit == Emit::Cubin && args.flags.assembler == Assembler::Driver {
        return Err(bad_usage("`--assembler driver` makes no cubin: the driver compiles PTX as it loads it"));
    }
    if args.emit == Emit::Cubin && files::is_standard(&args.output) && io::stdout().is_terminal() {
        return Err(bad_usage("a cubin is not text: name a file with `-o`, or redirect standard output"));
    }
    if files::is_same_file(&args.file, &args.output) {
        return Err(bad_usage("the output would overwrite the input"));
    }
    Ok(())
}

fn binary(artifact: &Artifact) -> Result<Vec<u8>> {
    let binary = match artifact.modules.as_slice() {
        [] => bail!("it has no kernel"),
        [module] => module.cubin.clone(),
        _ => compiler::fat_binary(artifact),
    };
    binary.context("the assembler gave none")
}
