//! The flags and the reports that every command which compiles has.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use mosaic::compiler::{self, Assembler, Compiled, Options, Severity, Source};
use mosaic::runtime::{DeviceChoice, DeviceInfo};
use mosaic::{Arch, Target};

use crate::files::say;

#[derive(clap::Args)]
pub struct CompileFlags {
    /// The architecture to compile for [default: the local card's, else sm_90a]
    #[arg(long)]
    arch: Option<Arch>,
    /// What turns PTX into cubins: `builtin`, `driver`, or the name or path of a ptxas program
    #[arg(long, default_value = "builtin")]
    pub assembler: Assembler,
    /// Write the program into this folder after every step
    #[arg(long, value_name = "DIR")]
    dump_dir: Option<PathBuf>,
    /// Report the time of each stage, and what the assembler says
    #[arg(short, long)]
    verbose: bool,
}

/// The architecture of the card that `run` would use, or the default one.
pub fn local_arch() -> Arch {
    let ordinal = match DeviceChoice::from_env() {
        Ok(DeviceChoice::Cuda(ordinal)) => ordinal,
        _ => 0,
    };
    DeviceInfo::cuda(ordinal).map(|card| card.arch).unwrap_or_default()
}

impl CompileFlags {
    /// The options for `device`, or else for the local card.
    pub fn options(&self, device: Option<Target>) -> Options {
        let mut target = device.unwrap_or_default();
        target.arch = self.arch.or(device.map(|device| device.arch)).unwrap_or_else(local_arch);
        let options = Options::new(target).assembler(self.assembler.clone());
        self.dump_dir.iter().fold(options, Options::dump_dir)
    }

    /// Compiles, and writes the warnings and the report to standard error.
    pub fn compile(&self, source: &Source, options: &Options) -> Result<Compiled> {
        let start = Instant::now();
        let compiled = compiler::compile(source, options)?;
        let total = start.elapsed();
        // Notes ahead of the first warning are remarks on what the compiler chose.
        let remarks = compiled.diagnostics.iter().take_while(|diagnostic| diagnostic.severity == Severity::Note);
        compiled.diagnostics[if self.verbose { 0 } else { remarks.count() }..].iter().for_each(say);
        if self.verbose {
            report(&compiled, total);
        }
        Ok(compiled)
    }
}

fn report(compiled: &Compiled, total: Duration) {
    let artifact = &compiled.artifact;
    say(format_args!("compiled for {}, assembler: {}", artifact.arch, artifact.assembler));
    for (stage, time) in compiled.times.iter().map(|(stage, time)| (stage.as_str(), *time)).chain([("total", total)]) {
        say(format_args!("  {stage:<22}{:>9.2} ms", time.as_secs_f64() * 1e3));
    }
    for module in artifact.modules.iter().filter(|module| !module.log.trim().is_empty()) {
        say(format_args!("module `{}`:", module.name));
        module.log.lines().for_each(|line| say(format_args!("  {line}")));
    }
}
