//! Text tests: `passes/NAME.mlir` starts with `// passes: LIST`, and `passes/NAME.out` is what those passes give.
//! `MOSAIC_BLESS=1` writes the `.out` files anew.

use anyhow::{Context, ensure};
use mosaic::compiler::{self, Options};

use crate::support::{check_each, mlir_files, read_source};

#[test]
fn each_pass_gives_its_recorded_text() {
    check_each(&mlir_files("passes"), |file| {
        let text = std::fs::read_to_string(file)?;
        let passes =
            text.lines().next().and_then(|line| line.strip_prefix("// passes: ")).context("no list of passes")?;
        let got = compiler::run_passes(&read_source(file), passes, &Options::default().regions(true))
            .unwrap_or_else(|error| format!("{error}\n"));
        if std::env::var_os("MOSAIC_BLESS").is_some() {
            std::fs::write(file.with_extension("out"), &got)?;
        }
        ensure!(got == std::fs::read_to_string(file.with_extension("out"))?, "it now gives:\n{got}");
        Ok(())
    });
}

#[test]
fn passes_take_no_limit_that_they_could_not_keep() {
    let source = compiler::Source::new("empty.mlir", "func.func @main() { return }");
    compiler::run_passes(&source, "cse", &Options::default()).unwrap();
    for options in [Options::default().memory_limit(1 << 30), Options::default().time_limit(std::time::Duration::MAX)] {
        let error = compiler::run_passes(&source, "cse", &options).unwrap_err();
        assert!(error.to_string().contains("take no limit"), "{error}");
    }
}
