//! Measures Mosaic against a baseline in the same run, and fails if a ratio misses its target.
//!
//! ```sh
//! cargo run --release -p mosaic-bench
//! ```

mod bandwidth;
mod compile;
mod gemm;
mod graph_scaling;
mod heap;
#[path = "../../examples/saxpy/kernels.rs"]
mod kernels;
mod launch;
mod measure;
mod regions;
mod scaling;
mod simulator;
mod soak;
mod unload;
mod workers;

use std::num::NonZero;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};

/// Measure Mosaic against a baseline in the same run.
#[derive(Parser)]
struct Cli {
    /// What to measure [default: all]
    #[arg(value_enum)]
    benchmarks: Vec<Benchmark>,
    /// Threads in each block of the bandwidth benchmark
    #[arg(long, default_value_t = 256)]
    threads: usize,
    /// Cycles of the unload benchmark
    #[arg(long, default_value = "10000")]
    cycles: NonZero<usize>,
    /// How long the soak lasts
    #[arg(long, default_value = "600")]
    seconds: NonZero<u64>,
    /// Threads of the unload benchmark and of the soak
    #[arg(long, default_value = "16")]
    workers: NonZero<usize>,
    /// NVRTC's library
    #[arg(long, env = "MOSAIC_NVRTC", default_value = "libnvrtc.so.13")]
    nvrtc: String,
    /// The cuBLAS library to compare with.
    #[arg(long, env = "MOSAIC_CUBLAS", default_value = "libcublas.so.13")]
    cublas: String,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Benchmark {
    /// The checked saxpy against a device copy
    Bandwidth,
    /// A launch against a bare cuLaunchKernelEx
    Launch,
    /// An uncached compile against NVRTC. Needs no GPU
    Compile,
    /// The example GEMM against cuBLAS.
    Gemm,
    /// The example GEMM with its regions recording, against the same without them
    Regions,
    /// The simulator against a scalar loop. Needs no GPU
    Simulator,
    /// Resident memory over cycles of compile, run and drop. Needs no GPU
    Unload,
    /// Memory and handles while threads compile, launch and drop, with faults injected. Needs no GPU
    Soak,
    /// How a compile's time and memory grow with its input. Needs no GPU
    Scaling,
    /// The same for graphs of linalg on tensors. Needs no GPU
    GraphScaling,
}

fn main() -> ExitCode {
    // SAFETY: there is no other thread yet. NVRTC keeps what it has compiled in the driver's cache.
    unsafe { std::env::set_var("CUDA_CACHE_DISABLE", "1") };
    let cli = Cli::parse();
    if cfg!(debug_assertions) {
        eprintln!("warning: this is a debug build; measure with --release");
    }
    let mut all_met = true;
    for benchmark in if cli.benchmarks.is_empty() { Benchmark::value_variants() } else { &cli.benchmarks } {
        let met = match benchmark {
            Benchmark::Bandwidth => bandwidth::run(cli.threads),
            Benchmark::Launch => launch::run(),
            Benchmark::Compile => compile::run(&cli.nvrtc),
            Benchmark::Gemm => gemm::run(&cli.cublas),
            Benchmark::Regions => regions::run(),
            Benchmark::Simulator => simulator::run(),
            Benchmark::Soak => soak::run(cli.seconds.get(), cli.workers.get()),
            Benchmark::Scaling => scaling::run(),
            Benchmark::GraphScaling => graph_scaling::run(),
            Benchmark::Unload => unload::run(cli.cycles.get(), cli.workers.get()),
        };
        all_met &=
            met.inspect_err(|error| eprintln!("error: {benchmark:?} was not measured: {error:#}")).unwrap_or(false);
    }
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
