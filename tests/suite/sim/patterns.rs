//! The reports on bank conflicts and coalescing.

use mosaic::runtime::{Device, PatternKind, SimOptions};

use crate::conformance::Probe;

/// What is reported when two warps store a `ty` each, `stride` bytes apart.
fn report(options: SimOptions, base: &str, stride: usize, ty: &str) -> Vec<(PatternKind, u32, [u64; 3])> {
    let space = if base == "smem" { 3 } else { 1 };
    let body = format!(
        "%p = at %{base}[%t * {stride}]\n%v = llvm.mlir.zero : {ty}\nllvm.store %v, %p : {ty}, !llvm.ptr<{space}>"
    );
    let device = Device::simulator(options);
    let probe = Probe::new(64, body).data(vec![0; 9000]).grid(|grid| grid.shared_bytes(9000));
    probe.run_on(&device.stream().unwrap()).unwrap();
    let patterns = device.take_access_patterns();
    assert!(device.take_access_patterns().is_empty());
    patterns.into_iter().map(|it| (it.kind, it.location.unwrap().line, [it.requests, it.cost, it.ideal])).collect()
}

#[test]
fn bank_conflicts_are_counted_by_line() {
    let options = SimOptions::default().bank_conflicts(true);
    for (stride, ty) in [(4, "f32"), (132, "f32"), (2, "f16"), (16, "vector<4xf32>")] {
        assert_eq!(report(options, "smem", stride, ty), []);
    }
    assert_eq!(report(options, "smem", 128, "f32"), [(PatternKind::BankConflict, 3, [2, 64, 2])]);
    assert_eq!(report(options.seed(5), "smem", 32, "vector<4xf32>"), [(PatternKind::BankConflict, 3, [2, 16, 8])]);
    assert_eq!(report(options, "data", 128, "f32"), []);
}

#[test]
fn sectors_are_counted_by_line() {
    let options = SimOptions::default().coalescing(true);
    assert_eq!(report(options, "data", 4, "f32"), []);
    assert_eq!(report(options, "data", 64, "f32"), [(PatternKind::Uncoalesced, 3, [2, 64, 8])]);
    assert_eq!(report(SimOptions::default(), "data", 64, "f32"), []);
}

#[test]
fn long_loops_are_counted_whether_or_not_the_whole_warp_runs_them() {
    for (threads, ideal) in [(32, 4), (2, 1)] {
        let body = "%p = at %data[%t * 32]
            scf.for %i = %c0 to %c10000 step %c1 : i32 { llvm.store %i, %p : i32, !llvm.ptr<1> }";
        let device = Device::simulator(SimOptions::default().coalescing(true));
        Probe::new(threads, body).run_on(&device.stream().unwrap()).unwrap();
        let counts: Vec<_> = device.take_access_patterns().iter().map(|it| [it.requests, it.cost, it.ideal]).collect();
        assert_eq!(counts, [[1, threads as u64, ideal].map(|each| 10_000 * each)]);
    }
}
