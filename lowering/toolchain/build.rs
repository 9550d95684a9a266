//! Says what to do if MLIR 22 cannot be found. The crates that bind MLIR fail with messages that name no remedy.
//!
//! Cargo starts with what most depends on. So that this is heard first, `mosaic-abi`, which all of Mosaic's crates need,
//! depends on it in a build with the compiler.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const PREFIXES: [&str; 3] = ["MLIR_SYS_220_PREFIX", "TABLEGEN_220_PREFIX", "LLVM_SYS_221_PREFIX"];

fn variable(name: &str) -> Option<PathBuf> {
    println!("cargo:rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// Looks where the crate that reads the variable `name` will.
fn check(name: &str) -> Result<(), String> {
    let program = variable(name).map_or("llvm-config".into(), |prefix| prefix.join("bin/llvm-config"));
    let output = Command::new(&program).args(["--version", "--includedir"]).output();
    let output = output.map_err(|error| format!("`{}` does not run: {error}", program.display()))?;
    match String::from_utf8_lossy(&output.stdout).lines().collect::<Vec<_>>()[..] {
        [version, _] if !version.starts_with("22.") => Err(format!("`{}` is LLVM {version}", program.display())),
        [_, headers] if Path::new(headers).join("mlir-c/IR.h").is_file() => Ok(()),
        _ => Err(format!("`{}` is an LLVM without MLIR", program.display())),
    }
}

fn main() -> ExitCode {
    println!("cargo:rerun-if-changed=build.rs");
    let is_needed = env::var_os("DOCS_RS").is_none();
    let Some(Err(cause)) = is_needed.then(|| PREFIXES.into_iter().try_for_each(check)) else {
        return ExitCode::SUCCESS;
    };
    let script =
        Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap_or(Path::new(".")).join("scripts/setup.sh");
    // A packaged crate has no scripts beside it.
    let script = if script.exists() { script } else { "<Mosaic's repository>/scripts/setup.sh".into() };
    eprintln!(
        "Mosaic's compiler needs MLIR 22, and {cause}.\n\n\
         This installs what is missing, and tells cargo where it is:\n\n    '{}' --global\n\n\
         For an MLIR 22 of your own, set {} to its prefix.\n\
         With `default-features = false`, Mosaic needs no MLIR: it runs precompiled kernels, or with the feature `worker`\n\
         uses a prebuilt compiler.",
        script.display(),
        PREFIXES.join(", ")
    );
    ExitCode::FAILURE
}
