//! `mosaic-cli compile`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use mosaic::compiler::{self, Assembler, Listing, Options, Source};
use mosaic::{Arch, Artifact, Bundle, Target};

use super::bad_usage;
use crate::c;
use crate::compiling::{CompileFlags, local_arch};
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
    /// Add the simulator's code to an artifact, an object or a shared library
    #[arg(long)]
    simulator: bool,
    /// What the C names of the entries begin with [default: the file's name and `_`]
    #[arg(long, value_name = "TEXT")]
    prefix: Option<String>,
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
    /// An artifact file, for one or several architectures
    Artifact,
    /// An ELF object with a C function for each entry
    Object,
    /// The same as a shared library. Needs `cc`
    Shared,
    /// The C header for an object or a shared library
    Header,
}

impl Emit {
    /// Whether it is made from an artifact file.
    fn is_bundled(self) -> bool {
        matches!(self, Self::Artifact | Self::Object | Self::Shared | Self::Header)
    }

    fn is_binary(self) -> bool {
        matches!(self, Self::Cubin | Self::Artifact | Self::Object | Self::Shared)
    }

    fn listing(self) -> Option<Listing> {
        match self {
            Self::Ptx | Self::Cubin | Self::Artifact | Self::Object | Self::Shared | Self::Header => None,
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
    if args.emit.is_bundled() {
        return files::write(&args.output, &bundled(args, &source)?);
    }
    let target = args.flags.one_arch()?.unwrap_or_else(local_arch).into();
    let options = args.emit.listing().into_iter().fold(args.flags.options(target), Options::keep);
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

fn bundled(args: &Args, source: &Source) -> Result<Vec<u8>> {
    let architectures = args.flags.architectures();
    // The simulator is an H100, and takes code for a later GPU only where there is no other.
    let suits = |arch: &Arch| arch.ptx_runs_on(9, 0);
    let is_simulated = |arch: Arch| args.simulator && (suits(&arch) || !architectures.iter().any(suits));
    let compile = |&arch: &Arch| {
        let target = if is_simulated(arch) { Target::simulated(arch) } else { arch.into() };
        Ok(args.flags.compile(source, &args.flags.options(target))?.artifact)
    };
    let bundle: Bundle = architectures.iter().map(compile).collect::<Result<_>>()?;
    let functions = || {
        let stem = args.file.file_stem().filter(|_| !files::is_standard(&args.file));
        let prefix =
            args.prefix.clone().unwrap_or_else(|| format!("{}_", stem.unwrap_or("program".as_ref()).display()));
        c::functions(&bundle, &prefix).with_context(|| format!("cannot make C functions of {}", source.name()))
    };
    match args.emit {
        Emit::Header => Ok(c::header(&functions()?).into_bytes()),
        Emit::Object => c::object(&bundle, &functions()?),
        Emit::Shared => c::shared_library(&c::object(&bundle, &functions()?)?),
        _ => Ok(bundle.to_bytes()),
    }
}

fn check_usage(args: &Args) -> Result<()> {
    if !args.emit.is_bundled() && (args.simulator || args.prefix.is_some()) {
        return Err(bad_usage("`--simulator` and `--prefix` need `--emit artifact`, `object`, `shared` or `header`"));
    }
    if args.emit == Emit::Cubin && args.flags.assembler == Assembler::Driver {
        return Err(bad_usage("`--assembler driver` makes no cubin: the driver compiles PTX as it loads it"));
    }
    if args.emit.is_binary() && files::is_standard(&args.output) && io::stdout().is_terminal() {
        return Err(bad_usage("this output is not text: name a file with `-o`, or redirect standard output"));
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
