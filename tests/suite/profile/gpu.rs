//! What only a GPU with NVIDIA's own tools can show. `MOSAIC_CUPTI` chooses the CUPTI.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use libloading::Library;
use mosaic::Status;
use mosaic::compiler::Options;
use mosaic::prelude::*;
use mosaic::profile::{
    self, Callback, CallbackTrace, Cupti, Method, ProfileOptions, Profiler, RegionSpan, ResourceEvent,
};

use super::regions::timing_engine;
use super::{alone, child, is_child, outcome, profiled};
use crate::dsl::tiles::examples::gemm;
use crate::runtime::Fixture;

/// Traces `work` by callbacks twice, by activity, and by callbacks twice more. Says which of the four saw the event.
pub fn module_events_in_five_traces(device: &Device, work: impl Fn()) -> [bool; 4] {
    let by_callbacks = || {
        let seen = Arc::new(AtomicBool::new(false));
        let noted = seen.clone();
        let trace = CallbackTrace::start(move |callback| {
            noted.fetch_or(
                matches!(callback, Callback::Resource { event: ResourceEvent::MODULE_PROFILED, .. }),
                Relaxed,
            );
        });
        work();
        trace.unwrap().finish().unwrap();
        seen.load(Relaxed)
    };
    let [first, second] = [by_callbacks(), by_callbacks()];
    assert_eq!(profiled(device, ProfileOptions::default(), &work).kernels()[0].calls, 1);
    [first, second, by_callbacks(), by_callbacks()]
}

#[test]
#[ignore = "needs a GPU and CUPTI"]
fn every_trace_sees_the_module_profiled_event() {
    alone(|| {
        let f = Fixture::gpu();
        println!("{:?} on {}", Cupti::load().unwrap(), f.stream.device().name());
        assert_eq!(module_events_in_five_traces(f.stream.device(), || f.assert_a_launch_works()), [true; 4]);
        // SAFETY: the work has been waited for, and this process runs no other test.
        unsafe { Cupti::load().unwrap().detach() }.unwrap();
        f.assert_a_launch_works();
        assert_eq!(module_events_in_five_traces(f.stream.device(), || f.assert_a_launch_works()), [true; 4]);
    });
}

#[test]
#[ignore = "needs a GPU and CUPTI"]
fn callbacks_tell_of_calls_and_resources_and_survive_a_panic() {
    alone(|| {
        let (device, log) = (Device::cuda(0).unwrap(), Arc::new(Mutex::new(Vec::new())));
        let lines = log.clone();
        let panicking = CallbackTrace::start(|_| panic!("as the test asked")).unwrap();
        let trace = CallbackTrace::start(move |callback| lines.lock().unwrap().push(format!("{callback:?}"))).unwrap();
        let f = Fixture::on(device.stream().unwrap());
        f.assert_a_launch_works();
        assert_eq!(trace.finish().and(panicking.finish()).unwrap_err().status(), Status::PANIC);
        let (log, stream) = (log.lock().unwrap().join("\n"), f.stream.cuda_stream().unwrap() as usize);
        let launch = r#""cuLaunchKernelEx", kernel: Some("add"), status: Some(CUDA_SUCCESS (0))"#;
        for part in ["STREAM_CREATED", &format!("stream: Some({stream})"), "MODULE_LOADED", launch] {
            assert!(log.contains(part), "no {part} in {log}");
        }
    });
}

/// Calls one of CUPTI's functions as another tool would.
macro_rules! cupti {
    ($library:expr, $name:literal($($arg:expr => $ty:ty),*)) => {
        // SAFETY: the signature is the one in CUPTI's headers.
        unsafe { $library.get::<extern "C" fn($($ty),*) -> i32>($name).unwrap()($($arg),*) }
    };
}

fn open_cupti() -> Library {
    // SAFETY: it is loaded already.
    unsafe { Library::new(Cupti::load().unwrap().path()) }.unwrap()
}

#[test]
#[ignore = "needs a GPU and CUPTI"]
fn cupti_reads_back_names_and_ranges() {
    const NAME: u32 = 11;
    const MARKER: u32 = 12;
    static READ: Mutex<Vec<String>> = Mutex::new(Vec::new());
    extern "C" fn requested(buffer: &mut *mut u64, bytes: &mut usize, most: &mut usize) {
        (*buffer, *bytes, *most) = (vec![0; 1 << 17].leak().as_mut_ptr(), 1 << 20, 0);
    }
    extern "C" fn completed(_: usize, _: u32, buffer: usize, _: usize, used: usize) {
        let (library, mut record) = (open_cupti(), std::ptr::null());
        while cupti!(library, "cuptiActivityGetNextRecord"(buffer => usize, used => usize, &mut record => &mut *const u32))
            == 0
        {
            // SAFETY: the offsets are those of `CUpti_ActivityName` and `CUpti_ActivityMarker2`.
            READ.lock().unwrap().push(unsafe {
                let text = |offset| record.byte_add(offset).cast::<*const c_char>().read().as_ref();
                let text = |offset| text(offset).map_or("", |text| CStr::from_ptr(text).to_str().unwrap());
                match *record {
                    NAME => format!("{}: {}", ["device", "context", "stream"][*record.add(1) as usize - 3], text(24)),
                    _ => format!("range in {:?}: {}", text(48), text(40)),
                }
            });
        }
    }
    if !is_child() {
        let (passed, log) = outcome(child(&[]).env("NVTX_INJECTION64_PATH", Cupti::load().unwrap().path()));
        assert!(passed, "{log}");
        return print!("{log}");
    }
    let library = open_cupti();
    assert_eq!(
        cupti!(library, "cuptiActivityRegisterCallbacks"(requested as _ => *const (), completed as _ => *const ())),
        0
    );
    assert_eq!([NAME, MARKER].map(|kind| cupti!(library, "cuptiActivityEnable"(kind => u32))), [0; 2]);
    let f = Fixture::gpu();
    let (device, range) = (f.stream.device(), profile::range("mine"));
    f.assert_a_launch_works();
    drop(range);
    device.set_name("left GPU");
    device.set_context_name("training");
    f.stream.set_name("uploads");
    assert_eq!(cupti!(library, "cuptiActivityFlushAll"(1 => u32)), 0);

    let read = READ.lock().unwrap();
    let names: Vec<&String> = read.iter().filter(|line| !line.starts_with("range")).collect();
    println!("{names:#?}");
    let default = format!("device: mosaic cuda:0 ({})", device.info().name);
    let others = [
        "context: mosaic context on cuda:0",
        "stream: mosaic stream 1",
        "device: left GPU",
        "context: training",
        "stream: uploads",
    ];
    assert_eq!(names, [&[&*default], &others[..]].concat());
    for range in [r#""": mine"#, r#""mosaic": compile kernels.mlir"#, r#""mosaic": launch add"#] {
        assert!(read.contains(&format!("range in {range}")), "no {range} in {read:#?}");
    }
}

#[test]
#[ignore = "needs a GPU and CUPTI"]
fn measure_leaves_out_the_host_and_falls_back_when_cupti_is_held() {
    const PAUSE: Duration = Duration::from_millis(200);
    alone(|| {
        let f = Fixture::gpu();
        let mut data = f.stream.zeros::<i32, 1>([64]).unwrap();
        let commands = f.stream.capture(|| f.add("add", Grid::new(1, 64), &mut data, 1)).unwrap();
        let mut measure = || {
            let work = || f.add("add", Grid::new(1, 64), &mut data, 1).inspect(|()| std::thread::sleep(PAUSE));
            let measured = profile::measure(&f.stream, work).unwrap();
            (measured.method, measured.time < PAUSE / 2)
        };
        assert_eq!(measure(), (Method::Cupti, true));
        assert_eq!(profile::measure(&f.stream, || commands.replay(&f.stream)).unwrap().method, Method::Cupti);

        extern "C" fn theirs() {}
        let (library, mut handle) = (open_cupti(), 0);
        assert_eq!(
            cupti!(library, "cuptiSubscribe"(&mut handle => &mut usize, theirs => extern "C" fn(), 0 => usize)),
            0
        );
        assert_eq!(Profiler::start(f.stream.device()).unwrap_err().status(), Status::PROFILER_BUSY);
        assert_eq!(measure(), (Method::Events, false));
        assert_eq!(cupti!(library, "cuptiUnsubscribe"(handle => usize)), 0);
        assert_eq!(measure(), (Method::Cupti, true));
    });
}

#[test]
#[ignore = "needs a Hopper GPU and CUPTI"]
fn the_gemms_producer_works_while_its_consumers_multiply() {
    alone(|| {
        let device = Device::cuda(0).unwrap();
        let run = || gemm::run(&timing_engine(&device), gemm::kernels::Config::HOPPER, &[[1024, 1024, 2048]]).unwrap();
        let profile = profiled(&device, ProfileOptions::default().region_blocks(2), run);
        let (activity, run) = profile.activities().iter().find_map(|it| Some((it, it.kernel()?))).unwrap();
        let named = |name: &'static str| run.regions.iter().filter(move |span| span.block == 0 && &*span.name == name);
        let overlap = |a: &RegionSpan, b: &RegionSpan| a.start < b.start + b.duration && b.start < a.start + a.duration;
        let beside = |name| named(name).filter(|a| named("multiply").any(|b| overlap(a, b))).count();
        assert_eq!((named("issue loads").count(), named("multiply").count()), (32, 64));
        assert!(beside("issue loads") >= 8 && beside("wait for a free stage") >= 16, "{profile}");
        let end = run.regions.iter().map(|span| span.start + span.duration).max().unwrap() - activity.start;
        assert!(
            activity.duration / 2 < end && end <= activity.duration,
            "regions end at {end:?} of {:?}",
            activity.duration
        );
    });
}

const STORE_LINE: u32 = line!() + 4;
#[kernel]
fn stray(at: usize, out: &mut Tensor<u32, 1>) {
    // SAFETY: the tests that pass an index outside the tensor do so in a process of their own.
    unsafe { out.store_unchecked(at, 7u32) };
}

fn launch_stray(at: usize) {
    let device = Device::cuda(0).unwrap();
    let (engine, stream) =
        (Engine::with_options(&device, Options::new(device.target()).line_info(true)), device.stream().unwrap());
    stream.set_name("named stream");
    engine.load(stray).unwrap().launch(&stream, Grid::new(1, 1), (at, &mut stream.zeros([4]).unwrap())).unwrap();
}

#[test]
fn line_info_names_the_rust_source() {
    let source =
        mosaic::compiler::Source::new("stray.mlir", mosaic::dsl::IntoKernelDef::into_kernel_def(stray).mlir().unwrap());
    let ptx = mosaic::compiler::compile(&source, &Options::default().line_info(true)).unwrap().artifact.ptx();
    let before_store = ptx[..ptx.find("st.global").unwrap()].rsplit(".loc").next().unwrap();
    assert!(ptx.contains(file!()) && before_store.split_whitespace().nth(1) == Some(&STORE_LINE.to_string()), "{ptx}");
}

#[test]
#[ignore = "needs a GPU and compute-sanitizer"]
fn compute_sanitizer_names_the_rust_line() {
    if is_child() {
        return launch_stray(4);
    }
    let (_, log) = outcome(&mut child(&["compute-sanitizer"]));
    assert!(log.contains("Invalid __global__ write") && log.contains(&format!("gpu.rs:{STORE_LINE}")), "{log}");
}

#[test]
#[ignore = "needs a GPU, ncu and the right to read its counters"]
fn ncu_names_the_rust_line() {
    if is_child() {
        return launch_stray(0);
    }
    let (passed, log) =
        outcome(&mut child(&["ncu", "--page=source", "--print-source=cuda,sass", "--section=SourceCounters"]));
    assert!(
        passed && log.contains("gpu.rs") && log.lines().any(|it| it.starts_with(&format!("{STORE_LINE} "))),
        "{log}"
    );
}
