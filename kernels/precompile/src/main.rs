//! Compiles the pack of `mosaic-kernels`, which `make dist` puts into that crate.

use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use mosaic::compiler::{Options, output};
use mosaic::operator::Operator;
use mosaic::{Arch, Recorder, Target};
use mosaic_kernels::precompiled::{ARCHS, MULTIPROCESSORS, SOURCE, calls};

/// Compile the kernel library ahead of time. This needs no GPU.
#[derive(Parser)]
struct Args {
    /// The pack to write
    output: PathBuf,
    /// The architectures
    #[arg(long, value_delimiter = ',', default_values_t = ARCHS)]
    arch: Vec<Arch>,
    /// Only these operators
    #[arg(long, value_delimiter = ',')]
    operators: Vec<String>,
    /// Add the simulator's code
    #[arg(long)]
    simulator: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    args.operators.iter().try_for_each(|name| Operator::find(mosaic_kernels::operators(), name).map(drop))?;
    let target = |&arch: &Arch| Options::new(if args.simulator { Target::simulated(arch) } else { arch.into() });
    let (recorder, next) = (Recorder::new(args.arch.iter().map(target)), AtomicUsize::new(0));
    let work = || -> Result<()> {
        let mut calls = calls();
        calls.retain(|call| args.operators.is_empty() || args.operators.iter().any(|name| name == call.name));
        while let Some(call) = calls.get(next.fetch_add(1, Relaxed)) {
            let (operator, arguments) = call.parts()?;
            let added = recorder.add_library_call((SOURCE, MULTIPROCESSORS), operator, arguments);
            added.inspect_err(|_| next.store(calls.len(), Relaxed)).with_context(|| format!("{call:?}"))?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..thread::available_parallelism()?.get()).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?)
    })?;
    recorder.warnings().iter().for_each(|warning| eprintln!("{warning}"));
    let pack = recorder.finish()?;
    output::write_whole(&args.output, pack.as_bytes()).with_context(|| args.output.display().to_string())?;
    eprintln!("{}: {} kernels in {} bytes", args.output.display(), pack.kernel_count(), pack.as_bytes().len());
    Ok(())
}
