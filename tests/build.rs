//! Builds the fake driver, which the suite embeds so that its binary works wherever it is copied.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo:rerun-if-changed=fake_driver/src");
    let variable = |name: &str| env::var_os(name).expect("cargo sets it");
    let status = Command::new(variable("RUSTC"))
        .args(["fake_driver/src/lib.rs", "--crate-type=cdylib", "--edition=2024", "-Cstrip=symbols", "-o"])
        .arg(Path::new(&variable("OUT_DIR")).join("libcuda.so"))
        .status();
    assert!(status.expect("rustc runs").success(), "the fake driver does not compile");
}
