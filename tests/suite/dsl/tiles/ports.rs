//! The ports of Triton's kernels, which check their own answers.

#[path = "../../../../examples/ports/main.rs"]
#[allow(dead_code)]
mod example;

use mosaic::prelude::*;

use crate::{blackwell, support};

#[test]
fn each_port_is_right_and_keeps_its_mmas_in_flight() {
    let check = |port: &example::Port| {
        let stream = support::stream();
        let engine =
            Engine::new(stream.device()).on_warning(|warning| assert!(!warning.contains("wgmma"), "{warning}"));
        (port.check)(&engine, &stream).map_err(|error| format!("{}: {error:#}", port.name)).unwrap();
        assert!(!(port.variants)().unwrap().is_empty());
    };
    std::thread::scope(|scope| example::PORTS.iter().for_each(|port| _ = scope.spawn(|| check(port))));
}

#[test]
fn each_port_is_right_for_blackwell() {
    let check = |port: &example::Port| {
        let (engine, stream) = blackwell::engine(blackwell::sm_100a());
        (port.check)(&engine.on_warning(|_| {}), &stream).map_err(|error| format!("{}: {error:#}", port.name)).unwrap();
    };
    std::thread::scope(|scope| example::PORTS.iter().for_each(|port| _ = scope.spawn(|| check(port))));
}

#[test]
fn the_largest_matmul_and_attention_assemble_with_tcgen05_and_no_spill() {
    for port in example::PORTS.iter().filter(|port| ["matmul", "attention"].contains(&port.name)) {
        for (label, mlir) in (port.variants)().unwrap().into_iter().take(2) {
            let remarks = blackwell::assemble(blackwell::sm_100a(), &mlir, &["tcgen05.mma", "cp.async.bulk.tensor"]);
            assert!(!remarks.iter().any(|remark| remark.contains("mma.sync")), "{label}: {remarks:#?}");
        }
    }
}
