//! Compiles the kernel for several architectures, into one artifact file.

mod kernels;

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result};
use mosaic::compiler::{Options, Source, compile};
use mosaic::{Arch, Bundle, Target};

fn main() -> Result<()> {
    println!("cargo:rerun-if-changed=kernels.rs");
    let source = Source::new("square.mlir", kernels::square().mlir()?);
    // Later GPUs compile the PTX of sm_80.
    let targets = [Arch::SM_80.into(), Target::simulated(Arch::SM_90A)];
    let artifacts = targets.into_iter().map(|target| Ok(compile(&source, &Options::new(target))?.artifact));
    let bundle: Bundle = artifacts.collect::<Result<_>>()?;
    let folder = PathBuf::from(env::var_os("OUT_DIR").context("OUT_DIR is not set")?);
    Ok(fs::write(folder.join("square.mosaic"), bundle.to_bytes())?)
}
