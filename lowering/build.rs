//! Links nvPTXCompiler and finds libdevice, both of which `scripts/setup.sh` installs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use sha2::{Digest, Sha256};

const VERSION: &str = "13.0.88";
/// In a packaged crate only the first is there, and the release decides the others.
const SOURCES: [&str; 5] = ["src", "layout/src", "ptx/src", "../abi/src", "../dialect/src"];
/// The messages between a caller and its worker.
const WIRE: [&str; 2] = ["src/worker/wire.rs", "src/worker/forms.rs"];

fn variable(name: &str) -> Option<PathBuf> {
    println!("cargo:rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The first of `candidates` that exists under `folder`.
fn find(folder: &Path, candidates: &[&str]) -> Result<PathBuf, String> {
    let path = candidates.iter().map(|name| folder.join(name)).find(|path| path.is_file()).ok_or_else(|| {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("scripts/setup.sh");
        format!(
            "{} is missing. Set MOSAIC_NVIDIA_DIR to a CUDA 13 toolkit, or get it with:\n\n    '{}'",
            folder.join(candidates[0]).display(),
            if script.exists() { &script } else { Path::new("<Mosaic's repository>/scripts/setup.sh") }.display()
        )
    })?;
    println!("cargo:rerun-if-changed={}", path.display());
    Ok(path)
}

/// Adds the names and contents of the files under `path` to `hash`.
fn hash_files(path: &Path, hash: &mut Sha256) {
    let mut children: Vec<PathBuf> =
        path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    children.sort();
    hash.update(path.file_name().unwrap_or_default().as_encoded_bytes());
    hash.update(std::fs::read(path).unwrap_or_default());
    children.iter().for_each(|child| hash_files(child, hash));
}

/// Tells this build of the compiler from every other, for cache keys. A version number does not, between releases.
fn fingerprint(paths: &[&str], libdevice: Option<&Path>) -> String {
    let mut hash = Sha256::new();
    for path in paths.iter().map(Path::new).chain(libdevice).filter(|path| path.exists()) {
        println!("cargo:rerun-if-changed={}", path.display());
        hash_files(path, &mut hash);
    }
    format!("{:x}", hash.finalize())
}

fn run() -> Result<(), String> {
    println!("cargo:rustc-env=MOSAIC_WIRE={}", &fingerprint(&WIRE, None)[..8]);
    if env::var_os("CARGO_FEATURE_LLVM").is_none() {
        return Ok(());
    }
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
    println!("cargo:rustc-env=MOSAIC_FINGERPRINT={}", fingerprint(&SOURCES, Some(&libdevice)));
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
