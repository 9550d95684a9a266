//! Links nvPTXCompiler and finds libdevice, both of which `scripts/setup.sh` installs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const VERSION: &str = "13.0.88";

fn variable(name: &str) -> Option<PathBuf> {
    println!("cargo:rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The first of `candidates` that exists under `folder`.
fn find(folder: &Path, candidates: &[&str]) -> Result<PathBuf, String> {
    let path = candidates.iter().map(|name| folder.join(name)).find(|path| path.is_file()).ok_or_else(|| {
        format!(
            "{} is missing. Run `make setup` in Mosaic's repository, or set MOSAIC_NVIDIA_DIR to a CUDA 13 toolkit.",
            folder.join(candidates[0]).display()
        )
    })?;
    println!("cargo:rerun-if-changed={}", path.display());
    Ok(path)
}

fn run() -> Result<(), String> {
    let data = variable("XDG_DATA_HOME").or_else(|| Some(variable("HOME")?.join(".local/share")));
    let nvidia = variable("MOSAIC_NVIDIA_DIR")
        .or_else(|| Some(data?.join(format!("mosaic/nvidia-{VERSION}"))))
        .ok_or("neither HOME nor MOSAIC_NVIDIA_DIR is set")?;
    let archive = find(&nvidia, &["lib/libnvptxcompiler_static.a", "lib64/libnvptxcompiler_static.a"])?;
    let libdevice = find(&nvidia, &["nvvm/libdevice/libdevice.10.bc"])?;
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);

    // The archive lists its constructors in `.ctors`, which lld never runs, and it crashes without them.
    let status = Command::new("objcopy")
        .args(["--rename-section", ".ctors=.init_array", "--rename-section", ".dtors=.fini_array"])
        .args([&archive, &out.join("libmosaic_nvptxcompiler.a")])
        .status()
        .map_err(|error| format!("cannot run objcopy, from binutils: {error}"))?;
    if !status.success() {
        return Err(format!("objcopy failed on {}", archive.display()));
    }
    println!("cargo:rustc-link-search=native={}", out.display());
    println!("cargo:rustc-link-lib=static:-bundle=mosaic_nvptxcompiler");
    println!("cargo:rustc-env=MOSAIC_LIBDEVICE={}", libdevice.display());
    Ok(())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}
