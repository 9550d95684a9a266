//! The ports of Triton's kernels, which check their own answers.

#[path = "../../../../examples/ports/main.rs"]
#[allow(dead_code)]
mod example;

use mosaic::prelude::*;

use crate::support;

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
