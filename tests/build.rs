//! Builds the fake driver and the fake tools, which the suite embeds so that its binary works wherever it is copied.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    let variable = |name: &str| env::var_os(name).expect("cargo sets it");
    for (folder, library) in [("fake_driver", "libcuda.so"), ("fake_tools", "libtools.so")] {
        println!("cargo:rerun-if-changed={folder}/src");
        let status = Command::new(variable("RUSTC"))
            .args([&format!("{folder}/src/lib.rs"), "--crate-type=cdylib", "--edition=2024", "-Cstrip=symbols", "-o"])
            .arg(Path::new(&variable("OUT_DIR")).join(library))
            .status();
        assert!(status.expect("rustc runs").success(), "{folder} does not compile");
    }
}
