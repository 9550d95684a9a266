//! Runs a test in a child process whose `libcuda` is `tests/fake_driver`, and steers that library.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};
use std::process::Command;

use libloading::Library;
use mosaic::Status;
use mosaic::runtime::Result;

use crate::heap;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so"));
/// Set in the child, to the library's path.
const CHILD: &str = "MOSAIC_TEST_FAKE_DRIVER";

/// Runs `test` in a child process. The driver there lacks the functions in `hidden`.
pub fn with_driver(hidden: &[&str], test: impl FnOnce(&Fake)) {
    if let Some(path) = std::env::var_os(CHILD) {
        // SAFETY: it is our own library.
        return test(&Fake(unsafe { Library::new(path) }.unwrap()));
    }
    let mut library = LIBRARY.to_vec();
    for name in hidden.iter().map(|name| format!("{name}\0")) {
        let starts = (0..LIBRARY.len()).filter(|&at| LIBRARY[at..].starts_with(name.as_bytes()));
        assert!(starts.map(|at| library[at] = b'_').count() > 0, "the fake driver has no {name}");
    }
    let folder = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap());
    let folder = folder.or_else(|_| tempfile::tempdir()).unwrap();
    let path = folder.path().join("libcuda.so.1");
    std::fs::write(&path, library).unwrap();
    let old = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let search = std::env::join_paths([folder.path().to_owned()].into_iter().chain(std::env::split_paths(&old)));
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env("LD_LIBRARY_PATH", search.unwrap())
        // A real CUPTI crashes on a driver that is not NVIDIA's.
        .env("MOSAIC_CUPTI", folder.path().join("absent"))
        .env(CHILD, path)
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && log.contains("1 passed"), "the child ended with {}:\n{log}", output.status);
    print!("{log}");
}

pub struct Fake(Library);

pub struct Report {
    /// Every function that the driver has.
    pub functions: BTreeSet<String>,
    pub calls: Vec<String>,
    /// Leaks, and calls that the real driver would have refused.
    pub problems: Vec<String>,
}

/// Uses the runtime from the start. Its last step is [`Fake::call_count`], so that what follows is only dropping.
pub type Scenario<'a> = &'a dyn Fn() -> Result<usize>;

impl Fake {
    fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: each caller gives the signature that the library has.
        *unsafe { self.0.get::<F>(name) }.unwrap()
    }

    /// Makes `count` calls fail, from call number `first` on.
    pub fn fail(&self, first: usize, count: usize, status: Status) {
        self.function::<extern "C" fn(usize, usize, i32)>("fake_reset")(first, count, status.code());
    }

    pub fn set_device_count(&self, count: i32) {
        self.function::<extern "C" fn(i32)>("fake_set_device_count")(count);
    }

    pub fn set_max_cluster_blocks(&self, blocks: i32) {
        self.function::<extern "C" fn(i32)>("fake_set_max_cluster_blocks")(blocks);
    }

    /// Where the library is. It is removed when the test ends.
    pub fn folder(&self) -> std::path::PathBuf {
        std::path::Path::new(&std::env::var_os(CHILD).unwrap()).parent().unwrap().to_owned()
    }

    /// Has the driver call `hook` with the stream of each launch, and whether it is of a graph.
    pub fn on_launch(&self, hook: extern "C" fn(usize, bool)) {
        self.function::<extern "C" fn(extern "C" fn(usize, bool))>("fake_on_launch")(hook);
    }

    /// Opens the primary context as another library would, for good.
    pub fn retain_context(&self) -> *mut std::ffi::c_void {
        let mut context = 0;
        self.function::<extern "C" fn(&mut usize, i32) -> i32>("cuDevicePrimaryCtxRetain")(&mut context, 0);
        context as _
    }

    pub fn call_count(&self) -> usize {
        self.function::<extern "C" fn() -> usize>("fake_call_count")()
    }

    /// Sets this thread's capture mode, and gives the old one.
    pub fn swap_capture_mode(&self, mut mode: i32) -> i32 {
        self.function::<extern "C" fn(&mut i32) -> i32>("cuThreadExchangeStreamCaptureMode")(&mut mode);
        mode
    }

    /// The calls since the last [`fail`](Self::fail). Unlike a report, this forgets nothing.
    pub fn calls(&self) -> Vec<String> {
        // SAFETY: the text ends in a zero byte, and lives until the next report.
        let text = unsafe { CStr::from_ptr(self.function::<extern "C" fn() -> *const c_char>("fake_calls")()) };
        text.to_str().unwrap().lines().map(str::to_owned).collect()
    }

    pub fn report(&self) -> Report {
        // SAFETY: the text ends in a zero byte, and lives until the next report.
        let text = unsafe { CStr::from_ptr(self.function::<extern "C" fn() -> *const c_char>("fake_report")()) };
        let lines = |label: &'static str| {
            text.to_str().unwrap().lines().filter_map(move |line| line.strip_prefix(label).map(str::to_owned))
        };
        Report {
            functions: lines("function ").collect(),
            calls: lines("call ").collect(),
            problems: lines("problem ").collect(),
        }
    }

    /// Runs the scenario once for each of its driver calls, and fails that call. Each failure must reach the caller,
    /// unless it is in a `Drop`, and none may leak anything. Then the same with every later call failing too, as after
    /// a hardware fault. Gives the report of the run without failures.
    pub fn fail_each_call(&self, what: &str, scenario: Scenario<'_>) -> Report {
        // The runtime remembers the names of the last 256 programs, so the heap is level only after that many.
        for _ in 0..260 {
            self.fail(0, 0, Status::OK);
            scenario().unwrap_or_else(|error| panic!("{what}: {error}"));
        }
        self.fail(0, 0, Status::OK);
        let (end, clean) = (scenario().unwrap(), self.report());
        assert_eq!(clean.problems, [""; 0], "{what}");

        let statuses =
            [Status::UNKNOWN, Status::OUT_OF_MEMORY, Status::STREAM_CAPTURE_INVALIDATED, Status::INVALID_VALUE];
        for (index, name) in clean.calls.iter().enumerate() {
            let (status, context) = (statuses[index % 4], format!("{what}, when call {index}, {name}, fails"));
            let before = heap::live_bytes();
            self.fail(index, 1, status);
            let outcome = scenario().map_err(|error| error.status());
            assert_eq!(heap::live_bytes() - before, 0, "{context}: the heap leaks");
            assert_eq!(self.report().problems, [""; 0], "{context}");
            let expected = (index < end && !is_unreported(&clean.calls[index..])).then_some(status);
            assert_eq!(outcome.err(), expected, "{context}");

            let before = heap::live_bytes();
            self.fail(index, usize::MAX, Status::ILLEGAL_ADDRESS);
            let outcome = scenario().map_err(|error| error.is_sticky());
            assert_eq!(heap::live_bytes() - before, 0, "{context} for good: the heap leaks");
            assert!(outcome == Err(true) || outcome.is_ok() && expected.is_none(), "{context} for good");
            // A driver that refuses every call takes nothing back.
            self.report();
        }
        println!("{what}: failed each of {} calls", clean.calls.len());
        clean
    }
}

/// Whether the first call only tidies up after one that has succeeded: it restores the thread's context or capture mode,
/// or serves to drop an event, a graph or a module.
fn is_unreported(calls: &[String]) -> bool {
    const SWAP: &str = "cuThreadExchangeStreamCaptureMode";
    let served = calls.iter().find(|name| !["cuCtxGetCurrent", "cuCtxPushCurrent_v2", SWAP].contains(&name.as_str()));
    served.is_some_and(|name| {
        ["cuCtxPopCurrent_v2", "cuEventDestroy_v2", "cuGraphDestroy", "cuModuleUnload"].contains(&name.as_str())
    })
}
