//! The `mosaic-cli` command. `docs/cli.md` is its manual.

mod arguments;
mod array;
mod c;
mod commands;
mod compiling;
mod files;
mod npy;
mod ptx_arguments;
mod scalar;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use mosaic::compiler;

use crate::commands::{cache, compile, doctor, inspect, opt, profile, run};
use crate::files::{is_closed_pipe, say};

/// Compile and run GPU kernels written in MLIR.
///
/// Results go to standard output, and all else to standard error. The exit status is 0 for success, 1 for a failed
/// compile or run, and 2 for bad usage.
#[derive(Parser)]
#[command(name = "mosaic-cli", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Compile a program, and print its PTX or another form of it. Needs no GPU
    Compile(compile::Args),
    /// Compile a program or open an artifact, and call one of its host functions or launch one of its kernels
    Run(Box<run::Args>),
    /// Run a program as `run` does, and show where the time goes
    Profile(Box<profile::Args>),
    /// Run passes on a program, and print the MLIR that results
    Opt(opt::Args),
    /// Show what an artifact file holds
    Inspect(inspect::Args),
    /// Show the cache of compiled programs, or clear it
    Cache(cache::Args),
    /// Report the toolchain, the driver and the GPUs, and what to do about anything missing
    Doctor,
    /// Print the script that lets a shell complete this command
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Compile for a program that links no LLVM, which starts this by itself
    #[cfg(feature = "jit")]
    #[command(hide = true)]
    Worker { build: Option<String> },
}

fn main() -> ExitCode {
    // SAFETY: this installs no handler. A write past the limit on a file's size then fails, and does not end the process.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let result = match Cli::parse().command {
        Command::Compile(args) => compile::main(&args),
        Command::Run(args) => run::main(&args),
        Command::Profile(args) => profile::main(&args),
        Command::Opt(args) => opt::main(&args),
        Command::Inspect(args) => inspect::main(&args),
        Command::Cache(args) => cache::main(&args),
        Command::Doctor => doctor::main(),
        #[cfg(feature = "jit")]
        Command::Worker { build } => {
            // SAFETY: no other thread has been started.
            unsafe { compiler::act_as_worker(build.as_deref()) }.map_err(Into::into).and_then(files::print)
        }
        Command::Completions { shell } => {
            // The generator panics if it cannot write, as into a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "mosaic-cli", &mut script);
            files::print(script)
        }
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    if is_closed_pipe(&error) {
        return ExitCode::SUCCESS;
    }
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        usage.exit();
    }
    // The compiler's messages have their own `error:`, after their location.
    match error.downcast_ref::<compiler::Error>() {
        Some(error) => say(error),
        None => say(format_args!("error: {error:#}")),
    }
    ExitCode::FAILURE
}
