//! A mistake in a kernel is a compile error at the user's own token. `TRYBUILD=overwrite` records new messages.

use std::io::Write;
use std::process::Command;

/// The messages hold rustc's own notes, which change from one release to the next.
const RECORDED_WITH: &str = "rustc 1.95.";

#[test]
fn mistakes_are_compile_errors() {
    let version = Command::new("rustc").arg("--version").output().unwrap().stdout;
    if !version.starts_with(RECORDED_WITH.as_bytes()) {
        return writeln!(std::io::stderr(), "skipped: the compile errors were recorded with {RECORDED_WITH}x").unwrap();
    }
    trybuild::TestCases::new().compile_fail("tests/mistakes/*.rs");
}
