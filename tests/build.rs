//! Builds the fake driver and the fake tools, which the suite embeds so that its binary works wherever it is copied.
//! Also writes the kernels that the suite has only as text.

#[path = "generate/texts.rs"]
mod texts;
#[path = "generate/twins.rs"]
mod twins;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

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
    let write = |name: &str, code: String| {
        fs::write(Path::new(&variable("OUT_DIR")).join(format!("{name}.rs")), code).expect("the folder takes files");
    };
    for name in ["ordinary", "references", "comptime", "order"] {
        let file = format!("suite/dsl/twins/{name}.txt");
        println!("cargo:rerun-if-changed={file}");
        write(name, twins::tests(&fs::read_to_string(file).expect("the cases are there")));
    }
    println!("cargo:rerun-if-env-changed=MOSAIC_FUZZ_TEXTS");
    let count = env::var("MOSAIC_FUZZ_TEXTS").map_or(4, |count| count.parse().expect("MOSAIC_FUZZ_TEXTS is a number"));
    write("texts", texts::kernels(count));
}
