//! The tutorial's examples, which check their own answers.

#![allow(dead_code, clippy::duplicate_mod)]

#[path = "../../../../examples/attention/main.rs"]
pub mod attention;
#[path = "../../../../examples/gemm/main.rs"]
pub mod gemm;
#[path = "../../../../examples/matmul/main.rs"]
mod matmul;
#[path = "../../../../examples/pipelined_matmul/main.rs"]
pub mod pipelined_matmul;
#[path = "../../../../examples/softmax/main.rs"]
mod softmax;
#[path = "../../../../examples/tile_saxpy/main.rs"]
mod tile_saxpy;

use gemm::kernels::Config;
use mosaic::Arch;
use mosaic::compiler::{self, Options, Source};
use mosaic::prelude::*;

fn engine() -> Engine {
    Engine::new(&Device::from_env().unwrap())
}

/// It compiles for sm_80, whose PTX every later GPU runs.
fn portable_engine() -> Engine {
    let device = Device::from_env().unwrap();
    Engine::with_options(&device, crate::support::options_for(&device, Arch::SM_80))
}

/// Square, skinny each way, ragged, and empty.
const SHAPES: [[usize; 3]; 7] =
    [[256, 256, 256], [1, 520, 72], [700, 8, 8], [8, 8, 1000], [300, 264, 136], [40, 16, 0], [0, 16, 16]];

#[test]
fn saxpy_handles_tails() {
    for n in [1, 2048, 4101] {
        tile_saxpy::run(&engine(), n).unwrap();
    }
}

#[test]
fn softmax_handles_ragged_rows() {
    for sizes in [[1, 1], [6, 33], [9, 781]] {
        softmax::run(&engine(), sizes).unwrap();
    }
}

#[test]
fn the_steps_to_the_gemm_multiply() {
    for engine in [engine(), portable_engine()] {
        matmul::run(&engine, [70, 99, 131]).unwrap();
        pipelined_matmul::run(&engine, [70, 104, 456]).unwrap();
    }
}

#[test]
fn attention_handles_ragged_sequences() {
    attention::run(&engine(), [2, 70, 203]).unwrap();
    attention::run(&portable_engine(), [1, 5, 65]).unwrap();
}

#[test]
fn gemm_handles_every_shape() {
    gemm::run(&engine(), Config::HOPPER, &SHAPES).unwrap();
}

#[test]
fn gemm_runs_as_sm_80() {
    gemm::run(&portable_engine(), Config::PORTABLE, &SHAPES).unwrap();
}

#[test]
fn gemm_takes_several_tiles_in_a_block() {
    let engine = engine();
    let rows = 128 * (engine.device().info().multiprocessors + 3) - 5;
    gemm::run(&engine, Config { cluster: 2, ..Config::PORTABLE }, &[[rows, 8, 88]]).unwrap();
}

#[test]
fn gemm_compiles_with_no_warning_and_no_check() {
    for (config, arch, wanted) in [
        (Config::HOPPER, Arch::SM_90A, &["wgmma.mma_async", "multicast::cluster", "setmaxnreg.inc"][..]),
        (Config::PORTABLE, Arch::SM_80, &["mma.sync", "cp.async.cg"]),
    ] {
        let source = Source::new("gemm.mlir", gemm::kernels::gemm(config).mlir().unwrap());
        let compiled = compiler::compile(&source, &Options::new(arch)).unwrap_or_else(|error| panic!("{error}"));
        assert!(compiled.diagnostics.is_empty(), "{:?}", compiled.diagnostics);
        assert!(wanted.iter().all(|instruction| compiled.artifact.ptx().contains(instruction)));
        assert!(!compiled.artifact.modules[0].kernels[0].checked);
    }
}

#[test]
fn the_gemm_kernel_is_short() {
    assert!(include_str!("../../../../examples/gemm/kernels.rs").lines().count() <= 100);
}

#[test]
fn the_tutorial_quotes_the_examples() {
    let sources = [
        include_str!("../../../../examples/tile_saxpy/main.rs"),
        include_str!("../../../../examples/softmax/main.rs"),
        include_str!("../../../../examples/ports/matmul/kernel.rs"),
        include_str!("../../../../examples/ports/attention/kernel.rs"),
        include_str!("../../../../examples/ports/experts/kernel.rs"),
        include_str!("../../../../examples/pipelined_matmul/main.rs"),
    ];
    let steps: Vec<&str> = include_str!("../../../../docs/tiles.md").split("```rust\n").skip(1).collect();
    assert_eq!(steps.len(), sources.len());
    for (step, source) in steps.into_iter().zip(sources) {
        let code = step.split("```").next().unwrap();
        assert!(source.contains(code), "no example has this:\n{code}");
    }
}
