//! Crashes inside the compiler, made to order by passes, in this process and in a child.

use std::hint::black_box;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use mosaic::compiler::mlir22::Pass;
use mosaic::compiler::{self, Error, Listing, Options, Source};
use mosaic::{Cache, ErrorKind};

use super::{GOOD, assert_a_compile_works};
use crate::support;

fn limited() -> Options {
    Options::default().time_limit(Duration::from_secs(120)).memory_limit(1 << 30)
}

fn failure_of(options: Options, work: fn()) -> Error {
    let pass = Pass::new("bad", move |_, _| {
        work();
        Ok(())
    });
    compiler::compile(&Source::new("good.mlir", GOOD), &options.pass(pass)).unwrap_err()
}

fn read_null() {
    // SAFETY: none; the page at zero is never mapped, so this faults.
    unsafe { std::arch::asm!("mov {0}, [{0}]", inout(reg) 8usize => _) };
}

fn overflow_the_stack() {
    let frame = black_box([0u8; 1 << 16]);
    if black_box(true) {
        overflow_the_stack();
    }
    black_box(&frame);
}

#[test]
fn a_crash_is_an_error_and_the_next_compile_works() {
    // SAFETY: the instruction only raises a signal.
    let trap = || unsafe { std::arch::asm!("int3") };
    let ways: [(fn(), &str); 5] = [
        (read_null, "crashed with SIGSEGV in `mosaic-users-passes`"),
        (overflow_the_stack, "crashed with SIGSEGV"),
        (|| std::process::abort(), "crashed with SIGABRT"),
        (trap, "crashed with SIGTRAP"),
        (|| std::panic::resume_unwind(Box::new("on purpose")), "panicked: on purpose"),
    ];
    for (options, (work, expected)) in
        [Options::default(), limited()].iter().flat_map(|options| ways.map(|way| (options, way)))
    {
        let error = failure_of(options.clone(), work);
        assert!(error.kind() == ErrorKind::Internal && error.to_string().contains(expected), "{error}");
        assert_a_compile_works();
    }
}

#[test]
fn a_crash_elsewhere_still_ends_the_process() {
    const WAY: &str = "MOSAIC_TEST_CRASH";
    if let Ok(way) = std::env::var(WAY) {
        assert_a_compile_works();
        match way.as_str() {
            "null" => read_null(),
            "overflow" => overflow_the_stack(),
            _ => std::process::abort(),
        }
    }
    for (way, signal, said) in [("null", 11, ""), ("abort", 6, ""), ("overflow", 6, "has overflowed its stack")] {
        let mut command = std::process::Command::new("sh");
        command.args(["-c", "ulimit -c 0; exec \"$0\" --exact \"$1\""]).arg(std::env::current_exe().unwrap());
        let output = command.arg(std::thread::current().name().unwrap()).env(WAY, way).output().unwrap();
        assert_eq!(output.status.signal(), Some(signal), "{way}");
        assert!(String::from_utf8_lossy(&output.stderr).contains(said), "{way}");
    }
}

#[test]
fn a_child_is_stopped_at_its_limits() {
    let hoard = || loop {
        std::mem::forget(black_box(vec![1u8; 1 << 20]));
    };
    let ways: [(Options, fn(), &str); 4] = [
        (limited().time_limit(Duration::from_millis(300)), || std::thread::sleep(Duration::MAX), "time limit of 300ms"),
        (limited().memory_limit(64 << 20), hoard, "memory limit of 64 MiB"),
        (limited(), || drop(black_box(Vec::<u8>::with_capacity(1 << 36))), "memory limit of 1024 MiB"),
        (limited(), || std::process::exit(3), "ended with exit status: 3"),
    ];
    for (options, work, expected) in ways {
        let error = failure_of(options, work);
        assert!(error.to_string().contains(expected), "{error}");
        assert_eq!(error.kind() == ErrorKind::Limit, expected.contains("limit"));
    }
}

#[test]
fn a_failed_allocation_is_named_whether_or_not_rust_prints_backtraces() {
    const TOO_MUCH: usize = 1 << 50;
    unsafe extern "C" {
        #[link_name = "_Znwm"]
        fn operator_new(bytes: usize) -> *mut u8;
    }
    // Rust reads the setting once, and prints a backtrace for a process's first failed allocation only.
    if ["0", "1", "full"].into_iter().all(|value| crate::support::ran_in_a_process_with(&[("RUST_BACKTRACE", value)])) {
        return;
    }
    let in_rust = || drop(black_box(Vec::<u8>::with_capacity(TOO_MUCH)));
    // SAFETY: this only allocates.
    let in_cpp = || _ = black_box(unsafe { operator_new(black_box(TOO_MUCH)) });
    for (options, expected) in [(limited(), "memory limit of 1024 MiB"), (Options::default(), "ran out of memory in")] {
        for work in [in_rust, in_cpp] {
            let error = failure_of(options.clone(), work);
            assert!(error.kind() == ErrorKind::Limit && error.to_string().contains(expected), "{error}");
        }
    }
    // A failure that the thread's last compile got over is not the cause of this one's abort.
    let survives = Pass::new("survives", |_, _| {
        assert!(black_box(Vec::<u8>::new().try_reserve(TOO_MUCH)).is_err());
        Err("no memory".into())
    });
    compiler::compile(&Source::new("good.mlir", GOOD), &Options::default().pass(survives)).unwrap_err();
    let error = failure_of(Options::default(), || std::process::abort());
    assert!(error.to_string().contains("crashed with SIGABRT"), "{error}");
}

#[test]
fn a_child_gives_what_this_process_would_while_other_threads_compile() {
    let compare = |file: &str| {
        let source = support::read_source(&support::path(file));
        let outcome = |options: Options| match compiler::compile(&source, &options.keep(Listing::HostLlvm)) {
            Ok(compiled) => Ok((compiled.listing(Listing::HostLlvm), compiled.diagnostics, compiled.artifact)),
            Err(error) => Err((error.stage(), error.kind(), error.to_string())),
        };
        (0..3).for_each(|_| assert_eq!(outcome(limited()), outcome(Options::default())));
    };
    let files = ["run/saxpy", "run/block_reduce", "fail/missing_comma", "fail/tensor_memory_pointer"];
    std::thread::scope(|scope| drop(files.map(|name| scope.spawn(move || compare(&format!("cases/{name}.mlir"))))));

    let cache = Cache::new(1 << 20, None);
    [limited(), Options::default()]
        .iter()
        .for_each(|options| drop(cache.compile(&Source::new("m", GOOD), options).unwrap()));
    assert_eq!(cache.stats().compiles, 1, "limits are not part of the key");
}
