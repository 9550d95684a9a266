use serde_json::Value;

use crate::support::{Scratch, case};

/// The names of the trace's complete events in the category `kernel`.
fn kernels(trace: &[u8]) -> Vec<String> {
    let trace: Value = serde_json::from_slice(trace).unwrap();
    let events = trace["traceEvents"].as_array().unwrap().iter();
    let kernels = events.filter(|it| it["ph"] == "X" && it["cat"] == "kernel" && it["dur"].is_number());
    kernels.map(|event| event["name"].as_str().unwrap().to_owned()).collect()
}

fn scratch_with(name: &str, from: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.write(name, std::fs::read(case(from)).unwrap());
    scratch
}

#[test]
fn it_prints_the_table_and_writes_both_files() {
    let scratch = scratch_with("two.mlir", "run/async_two_kernels.mlir");
    let output = scratch.run("profile two.mlir --trace t.json --html t.html").0;
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && printed.starts_with("297146\n460\nProfile of "), "{printed}");
    for word in ["calls", "registers", "spills", "shared memory", "occupancy", "  histogram ", "  running_sum "] {
        assert!(printed.contains(word), "no {word} in {printed}");
    }
    assert_eq!(kernels(&scratch.read("t.json")), ["histogram", "running_sum"]);
    assert!(scratch.read("t.html").starts_with(b"<!doctype html>"));
}

#[test]
fn a_trace_on_standard_output_is_alone_there() {
    let output = scratch_with("two.mlir", "run/async_two_kernels.mlir").run("profile two.mlir --trace -").0;
    assert_eq!(kernels(&output.stdout).len(), 2);
    assert!(String::from_utf8_lossy(&output.stderr).contains("460\nProfile of "));
}

#[test]
fn regions_come_from_a_source_or_from_an_artifact_compiled_with_them() {
    let scratch = scratch_with("gemm.mlir", "../../examples/gemm.mlir");
    assert!(scratch.run("compile gemm.mlir --regions --simulator --emit artifact -o gemm.art").0.status.success());
    for (args, has_regions, is_full) in [
        ("gemm.art", true, false),
        ("gemm.mlir --region-capacity 4", true, true),
        ("gemm.mlir --no-regions", false, false),
    ] {
        let printed = String::from_utf8(scratch.run(&format!("profile {args}")).0.stdout).unwrap();
        let found = ["wrong elements: 0", "wait for a free stage", "raise the region capacity from 4 to 14"];
        assert_eq!(found.map(|part| printed.contains(part)), [true, has_regions, is_full], "{printed}");
    }
}

#[test]
fn a_failed_run_fails_and_keeps_its_profile() {
    let scratch = scratch_with("bad.mlir", "fail/device_check.mlir");
    assert_eq!(scratch.run("profile bad.mlir --trace t.json").0.status.code(), Some(1));
    assert_eq!(kernels(&scratch.read("t.json")).len(), 1);
}

#[test]
fn outputs_are_checked_before_the_run() {
    let scratch = scratch_with("two.mlir", "run/async_two_kernels.mlir");
    std::fs::create_dir(scratch.path("inner")).unwrap();
    for (args, status, message) in [
        ("--trace ./two.mlir", 2, "would be overwritten"),
        ("--trace t --html ./t", 2, "two outputs"),
        ("--trace t --html inner/../t", 2, "two outputs"),
        ("--trace - --html /dev/stdout", 2, "two outputs"),
        ("--html t --save 0=t", 2, "two outputs"),
        ("--html absent/t.html", 1, "absent"),
    ] {
        let output = scratch.run(&format!("profile two.mlir {args}")).0;
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(status) && said.contains(message) && output.stdout.is_empty(),
            "{args}: {said}"
        );
    }
}

#[test]
fn doctor_says_what_to_do_about_cupti() {
    let scratch = Scratch::new();
    let output = scratch.command("doctor").env("MOSAIC_CUPTI", scratch.path("")).output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success() && printed.contains("holds no libcupti") && printed.contains("help: give the path"),
        "{printed}"
    );
}
