//! Whole programs with their right answers: `cases/run/NAME.mlir` prints `cases/run/NAME.out`.

use anyhow::ensure;
use mosaic::compiler::{self, Options};

use crate::support::{self, check_each, mlir_files, read_source};

#[test]
fn each_compiles_to_cubins() {
    check_each(&mlir_files("cases/run"), |file| {
        for module in compiler::compile(&read_source(file), &Options::default())?.artifact.modules {
            ensure!(module.cubin.is_some_and(|cubin| cubin.starts_with(b"\x7fELF")), "no cubin for {}", module.name);
        }
        Ok(())
    });
}

#[test]
fn each_prints_its_answer() {
    let stream = support::stream();
    check_each(&mlir_files("cases/run"), |file| {
        let expected = std::fs::read_to_string(file.with_extension("out"))?;
        let printed = support::run_main(&stream, &read_source(file))?;
        ensure!(printed == expected, "expected\n{expected}and got\n{printed}");
        Ok(())
    });
}

#[test]
fn mma_sync_gives_the_same_answer_in_bf16() {
    let file = support::path("cases/run/mma_sync.mlir");
    let source = compiler::Source::new("bf16.mlir", std::fs::read_to_string(&file).unwrap().replace("f16", "bf16"));
    let printed = support::run_main(&support::stream(), &source).unwrap();
    assert_eq!(printed, std::fs::read_to_string(file.with_extension("out")).unwrap());
}
