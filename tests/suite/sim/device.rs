//! The simulator as a device: what it loads, what it refuses, and how it schedules.

use anyhow::{Context, ensure};
use mosaic::compiler::{self, Options};
use mosaic::runtime::Grid;
use mosaic::{Arch, Status, Target};
use regex::RegexBuilder;

use super::{finding, stream};
use crate::conformance::Probe;
use crate::support::{self, check_each, mlir_files, read_source};

#[test]
fn each_failing_case_prints_nothing_and_says_what_its_first_line_expects() {
    let stream = stream(0);
    check_each(&mlir_files("cases/fail"), |file| {
        let text = std::fs::read_to_string(file)?;
        let Some(pattern) = text.lines().next().and_then(|line| line.strip_prefix("// run: ")) else { return Ok(()) };
        let (main, mut printed) = (support::load(&stream, &read_source(file))?.entry("main")?, Vec::new());
        // SAFETY: the simulator checks what its kernels do.
        let error = unsafe { main.call_printing_to(&mut printed, &stream, &[]) }.err().context("it ran")?;
        let matches = RegexBuilder::new(pattern).case_insensitive(true).build()?.is_match(&error.to_string());
        ensure!(matches && printed.is_empty(), "it printed {printed:?}, and said: {error}");
        Ok(())
    });
}

#[test]
fn each_case_has_the_same_answer_on_other_schedules() {
    check_each(&mlir_files("cases/run"), |file| {
        for seed in [1, 6] {
            let printed = support::run_main(&stream(seed), &read_source(file))?;
            ensure!(printed == std::fs::read_to_string(file.with_extension("out"))?, "seed {seed} gives {printed}");
        }
        Ok(())
    });
}

#[test]
fn a_seed_fixes_the_schedule_and_another_changes_it() {
    let probe =
        Probe::new(64, "%ticket = llvm.atomicrmw add %data, %c1 monotonic : !llvm.ptr<1>, i32\nout %ticket : i32");
    let probe = probe.blocks(400);
    let tickets = |seed| probe.run_on(&stream(seed)).unwrap().threads.concat();
    assert_eq!(tickets(0), (0..25_600).collect::<Vec<_>>());
    assert_eq!(tickets(7), tickets(7));
    assert!(tickets(7) != tickets(8) && tickets(7)[0] >= 64);
}

#[test]
fn the_first_block_to_fail_is_reported_although_blocks_run_in_parallel() {
    let probe = Probe::new(256, "%p = at %data[%g * 1]\n%x = llvm.load %p : !llvm.ptr<1> -> i8\nout %x : i8");
    let error = finding(&probe.blocks(900).data(vec![0; 256 * 700 + 255]), 0).unwrap().to_string();
    assert!(error.contains("block [700, 0, 0], thread [255, 0, 0]"), "{error}");
}

#[test]
fn it_loads_what_was_compiled_for_it_whatever_the_architecture() {
    let (source, stream) = (read_source(&support::path("cases/run/saxpy.mlir")), stream(0));
    let load =
        |target: Target| stream.device().load(compiler::compile(&source, &Options::new(target)).unwrap().artifact);
    let refusal = load(Arch::SM_90A.into()).unwrap_err();
    assert!(
        refusal.status() == Status::NO_BINARY_FOR_GPU && refusal.to_string().contains("Device::target"),
        "{refusal}"
    );
    assert_eq!(load(Target::simulated("sm_100a".parse().unwrap())).unwrap().artifact().arch.sm(), 100);

    let mut damaged = load(Target::simulated(Arch::SM_75)).unwrap().artifact().clone();
    damaged.modules[0].simulated.as_mut().unwrap().truncate(99);
    assert_eq!(stream.device().load(damaged).unwrap_err().status(), Status::INVALID_ARTIFACT);
}

#[test]
fn it_refuses_what_the_gpu_refuses() {
    let cases = [
        (Grid::new(1, [32, 33]), Status::INVALID_VALUE, "limit of 1024"),
        (Grid::new(1, [1, 1, 65]), Status::INVALID_VALUE, "limit is 64"),
        (Grid::new(1, 1).shared_bytes(232_449), Status::INVALID_VALUE, "limit of 232448"),
        (Grid::new(17, 1).cluster(17), Status::INVALID_CLUSTER_SIZE, "limit of 16"),
        (Grid::new(265, 1024).cooperative(), Status::COOPERATIVE_LAUNCH_TOO_LARGE, "limit of 264"),
    ];
    for (grid, status, part) in cases {
        let error = finding(&Probe::new(1, "").grid(|_| grid), 0).unwrap();
        assert!(error.status() == status && error.message().contains(part), "{error}");
    }
}
