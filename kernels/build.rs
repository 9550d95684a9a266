//! Names this exact source for packs, finds the pack, and without the feature `trace` leaves the kernels' bodies out.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// FNV-1a over the names and contents of the Rust files under `path`. The standard library promises no stable hash.
fn hash_files(path: &Path, hash: u64) -> io::Result<u64> {
    if path.is_dir() {
        let mut children = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        children.retain(|child| child.is_dir() || child.extension().is_some_and(|extension| extension == "rs"));
        children.sort();
        return children.iter().try_fold(hash, |hash, child| hash_files(child, hash));
    }
    let bytes = [path.as_os_str().as_encoded_bytes(), &fs::read(path)?].concat();
    Ok(bytes.iter().fold(hash, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)))
}

fn main() -> io::Result<()> {
    let has = |feature: &str| env::var_os(format!("CARGO_FEATURE_{feature}")).is_some();
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    println!("cargo:rerun-if-changed=src");
    let hash = hash_files(Path::new("src"), 0xcbf2_9ce4_8422_2325)?;
    fs::write(out.join("source.txt"), format!("mosaic-kernels {}+{hash:016x}", env!("CARGO_PKG_VERSION")))?;
    if !has("TRACE") {
        println!("cargo:rustc-env=MOSAIC_UNTRACED_CRATE=mosaic_kernels");
    }

    // A build from git has no pack of its own.
    let own = Some(PathBuf::from("kernels.pack")).filter(|own| own.exists() && !has("JIT"));
    println!("cargo:rerun-if-env-changed=MOSAIC_KERNELS_PACK");
    let bytes = match env::var_os("MOSAIC_KERNELS_PACK").filter(|path| !path.is_empty()).map(PathBuf::from).or(own) {
        Some(path) if !has("JIT") => {
            println!("cargo:rerun-if-changed={}", path.display());
            fs::read(&path)
                .map_err(|error| io::Error::other(format!("cannot read the pack {}: {error}", path.display())))?
        }
        _ => Vec::new(),
    };
    fs::write(out.join("kernels.pack"), bytes)
}
