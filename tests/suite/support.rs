//! What tests in every module need.

use std::path::{Path, PathBuf};

use mosaic::compiler::{self, Options, Source};
use mosaic::runtime::{Device, Program, Stream};

/// A path under `tests/`. A pack that has moved to another machine says where that is with `MOSAIC_TESTS_DIR`.
pub fn path(relative: &str) -> PathBuf {
    std::env::var_os("MOSAIC_TESTS_DIR").map_or(env!("CARGO_MANIFEST_DIR").into(), PathBuf::from).join(relative)
}

/// The `.mlir` files of a folder under `tests/`, in order. There is at least one.
pub fn mlir_files(folder: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(path(folder)).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<PathBuf> = entries.filter(|file| file.extension().is_some_and(|end| end == "mlir")).collect();
    assert!(!files.is_empty(), "{folder} has no .mlir file");
    files.sort();
    files
}

pub fn read_source(file: &Path) -> Source {
    Source::new(file.file_name().unwrap().to_string_lossy(), std::fs::read(file).unwrap())
}

/// A new stream on the device under test.
pub fn stream() -> Stream {
    Device::from_env().unwrap().stream().unwrap()
}

/// Compiles for the stream's device, and loads the result there.
pub fn load(stream: &Stream, source: &Source) -> anyhow::Result<Program> {
    Ok(stream.device().load(compiler::compile(source, &Options::new(stream.device().target()))?.artifact)?)
}

/// Runs `@main`, and gives what it printed.
pub fn run_main(stream: &Stream, source: &Source) -> anyhow::Result<String> {
    let mut output = Vec::new();
    // SAFETY: the programs of this suite stay inside their own memory, or run where that is checked.
    unsafe { load(stream, source)?.entry("main")?.call_printing_to(&mut output, stream, &[])? };
    Ok(String::from_utf8(output)?)
}

/// Runs `check` on every file, and then fails with all that went wrong.
pub fn check_each(files: &[PathBuf], mut check: impl FnMut(&Path) -> anyhow::Result<()>) {
    let failures: Vec<String> =
        files.iter().filter_map(|file| Some(format!("{}: {:#}", file.display(), check(file).err()?))).collect();
    assert!(failures.is_empty(), "{} of {} failed:\n\n{}", failures.len(), files.len(), failures.join("\n\n"));
}

/// Says what the calling test leaves out. It goes past the harness, which hides what a passing test prints.
pub fn note_skipped(what: impl std::fmt::Display) {
    let line = format!("{}: skipped {what}\n", std::thread::current().name().unwrap_or_default());
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
}

/// The PTX of the first module, for sm_90a.
pub fn ptx(source: &Source) -> String {
    let options = mosaic::compiler::Options::new(mosaic::Arch::SM_90A);
    mosaic::compiler::compile(source, &options).unwrap().artifact.modules[0].ptx.clone()
}

/// Runs the calling test again in a new process, unless this is that process.
pub fn ran_in_a_process_of_its_own() -> bool {
    ran_in_a_process_with(&[])
}

/// The same, with these variables set there.
pub fn ran_in_a_process_with(variables: &[(&str, &str)]) -> bool {
    const CHILD: &str = "MOSAIC_TEST_ALONE";
    if std::env::var_os(CHILD).is_some() {
        return false;
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.args(["--include-ignored", "--exact", std::thread::current().name().unwrap()]);
    let output = again.env(CHILD, "").envs(variables.iter().copied()).output();
    let log = String::from_utf8_lossy(&output.unwrap().stdout).into_owned();
    assert!(log.contains("1 passed"), "with {variables:?}: {log}");
    true
}

/// The options for a device, with code for this architecture.
pub fn options_for(device: &Device, arch: mosaic::Arch) -> Options {
    let mut target = device.target();
    target.arch = arch;
    Options::new(target)
}
