//! The flags and the reports that every command which compiles has.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use mosaic::compiler::mlir22::Pass;
use mosaic::compiler::{self, Assembler, Compiled, Options, Severity, Source};
use mosaic::runtime::{DeviceChoice, DeviceInfo};
use mosaic::{Arch, Artifact, Cache, Target};

use crate::commands::bad_usage;
use crate::files::{self, say};

#[derive(clap::Args)]
pub struct CompileFlags {
    /// The architecture to compile for; an artifact takes several [default: the local GPU's, else sm_90a]
    #[arg(long, value_delimiter = ',')]
    arch: Vec<Arch>,
    /// Run upstream's passes first: a pipeline such as `canonicalize,func.func(cse)`, or a transform script's file
    #[arg(long, value_name = "LIST|FILE", value_parser = pass)]
    passes: Vec<Pass>,
    /// How hard to optimise kernels, from 0 to 3
    #[arg(short = 'O', long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u8).range(..=3))]
    opt_level: u8,
    /// Allow fused and reordered float operations, and approximate functions
    #[arg(long)]
    fast_math: bool,
    /// Put source lines in the cubin, for profilers and compute-sanitizer
    #[arg(long)]
    line_info: bool,
    /// Simulate the PTX that a GPU would get, so that LLVM's work is checked too [default: $MOSAIC_SIM_THROUGH_PTX]
    #[arg(long)]
    pub through_ptx: bool,
    /// Have kernels time their regions while a profiler runs
    #[arg(long)]
    regions: bool,
    /// What turns PTX into cubins: `builtin`, `driver`, or the name or path of a ptxas program
    #[arg(long, default_value = "builtin")]
    pub assembler: Assembler,
    /// Stop the compile after this many seconds
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    time_limit: Option<Duration>,
    /// Stop the compile when it has taken this many MiB
    #[arg(long, value_name = "MIB")]
    memory_limit: Option<NonZero<u32>>,
    /// Write the program into this folder after every step
    #[arg(long, value_name = "DIR")]
    dump_dir: Option<PathBuf>,
    /// Report the time of each stage, and what the assembler says
    #[arg(short, long)]
    verbose: bool,
}

fn seconds(text: &str) -> Result<Duration> {
    let time = Duration::try_from_secs_f64(text.strip_suffix('s').unwrap_or(text).parse()?).ok();
    time.filter(|time| !time.is_zero()).context("it must be more than 0")
}

fn pass(text: &str) -> Result<Pass> {
    if !text.ends_with(".mlir") && !Path::new(text).is_file() {
        return Ok(Pass::from_text(text));
    }
    let source = files::read_source(text.as_ref()).map_err(|error| anyhow!("{error:#}"))?;
    Ok(Pass::transform(source.name(), str::from_utf8(source.bytes()).context("a script is MLIR text")?))
}

/// The architecture of the GPU that `run` would use, or the default one.
pub fn local_arch() -> Arch {
    let ordinal = match DeviceChoice::from_env() {
        Ok(DeviceChoice::Cuda(ordinal)) => ordinal,
        _ => 0,
    };
    DeviceInfo::cuda(ordinal).map(|gpu| gpu.arch).unwrap_or_default()
}

impl CompileFlags {
    /// The architectures that were named, each once, or else the local GPU's.
    pub fn architectures(&self) -> Vec<Arch> {
        let named = self.arch.iter().enumerate().filter(|&(at, arch)| !self.arch[..at].contains(arch));
        if self.arch.is_empty() { vec![local_arch()] } else { named.map(|(_, &arch)| arch).collect() }
    }

    /// The one architecture that was named, if any.
    pub fn one_arch(&self) -> Result<Option<Arch>> {
        if self.arch.iter().any(|&arch| arch != self.arch[0]) {
            return Err(bad_usage("several architectures need `compile --emit artifact`, `object` or `shared`"));
        }
        Ok(self.arch.first().copied())
    }

    /// Whether any flag asks for something that only a compile can give.
    pub fn shape_the_code(&self) -> bool {
        !self.arch.is_empty() || self.dump_dir.is_some() || self.options(Target::default()) != Options::default()
    }

    pub fn options(&self, target: Target) -> Options {
        let options =
            Options::new(target).assembler(self.assembler.clone()).opt_level(self.opt_level).regions(self.regions);
        let options = self.passes.iter().cloned().fold(options, Options::pass);
        let options = options.through_ptx(self.through_ptx || target.through_ptx);
        let options = self.time_limit.into_iter().fold(options, Options::time_limit);
        let options =
            self.memory_limit.map(|mib| (mib.get() as usize) << 20).into_iter().fold(options, Options::memory_limit);
        let folder = self.dump_dir.as_ref().map(|folder| match self.one_arch() {
            Ok(_) => folder.clone(),
            Err(_) => folder.join(target.arch.to_string()),
        });
        folder.into_iter().fold(options.fast_math(self.fast_math).line_info(self.line_info), Options::dump_dir)
    }

    /// Compiles, and writes the warnings and the report to standard error.
    pub fn compile(&self, source: &Source, options: &Options) -> Result<Compiled> {
        let start = Instant::now();
        Ok(compiler::compile(source, options).inspect(|compiled| self.tell(compiled, start.elapsed()))?)
    }

    /// The same, through the cache.
    pub fn compile_cached(&self, source: &Source, options: &Options) -> Result<Arc<Artifact>> {
        let (cache, start) = (Cache::shared(), Instant::now());
        let artifact = cache.compile_reporting(source, options, |compiled| self.tell(compiled, start.elapsed()))?;
        let is_hit = cache.stats().compiles == 0;
        if is_hit {
            artifact.warnings.iter().for_each(say);
        }
        if self.verbose {
            let (answer, time) = (if is_hit { "hit" } else { "miss" }, start.elapsed().as_secs_f64() * 1e3);
            let place = cache.folder().map_or("the cache is off".into(), |folder| format!("in {}", folder.display()));
            say(format_args!("cache {answer} ({place}): {time:.2} ms"));
            if is_hit {
                report_assembler(&artifact);
            }
        }
        Ok(artifact)
    }

    fn tell(&self, compiled: &Compiled, total: Duration) {
        // Notes ahead of the first warning are remarks on what the compiler chose.
        let remarks = compiled.diagnostics.iter().take_while(|diagnostic| diagnostic.severity == Severity::Note);
        compiled.diagnostics[if self.verbose { 0 } else { remarks.count() }..].iter().for_each(say);
        if self.verbose {
            report(compiled, total);
        }
    }
}

fn report(compiled: &Compiled, total: Duration) {
    let artifact = &compiled.artifact;
    say(format_args!("compiled for {}, assembler: {}", artifact.arch, artifact.assembler));
    for (stage, time) in compiled.times.iter().map(|(stage, time)| (stage.as_str(), *time)).chain([("total", total)]) {
        say(format_args!("  {stage:<22}{:>9.2} ms", time.as_secs_f64() * 1e3));
    }
    report_assembler(artifact);
}

fn report_assembler(artifact: &Artifact) {
    for module in artifact.modules.iter().filter(|module| !module.log.trim().is_empty()) {
        say(format_args!("module `{}`:", module.name));
        module.log.lines().for_each(|line| say(format_args!("  {line}")));
    }
}
