//! NVTX and CUPTI with no GPU: the fake driver, and `tests/fake_tools` as the tool.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use libloading::Library;
use mosaic::Status;
use mosaic::compiler::Source;
use mosaic::profile::{self, Callback, CallbackTrace, Cupti, Method, ProfileOptions, Profiler};
use mosaic::runtime::{Device, Grid, Kernel, Result, Stream};

use super::gpu::module_events_in_five_traces;
use super::{events, profiled, text};
use crate::driver_failures::fake::{Fake, with_driver};
use crate::support;

struct Tools(Library);

fn set_variable(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: the child process runs one test, whose thread is the only one at work.
    unsafe { std::env::set_var(name, value) };
}

fn with_tools(test: impl FnOnce(&Fake, &Tools)) {
    with_driver(&[], |fake| {
        let path = fake.folder().join("libcupti.so.12");
        std::fs::write(&path, include_bytes!(concat!(env!("OUT_DIR"), "/libtools.so"))).unwrap();
        ["NVTX_INJECTION64_PATH", "MOSAIC_CUPTI"].into_iter().for_each(|name| set_variable(name, &path));
        // SAFETY: it is our own library.
        let tools = Tools(unsafe { Library::new(path) }.unwrap());
        fake.on_launch(tools.function("fake_cupti_submit"));
        test(fake, &tools);
        assert!(!tools.function::<extern "C" fn() -> bool>("fake_cupti_is_in_use")(), "CUPTI was left on");
    });
}

impl Tools {
    fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: each caller gives the signature that the library has.
        *unsafe { self.0.get::<F>(name) }.unwrap()
    }

    fn log(&self) -> Vec<String> {
        // SAFETY: the text ends in a zero byte, and is never freed.
        let text = unsafe { CStr::from_ptr(self.function::<extern "C" fn() -> *const c_char>("fake_nvtx_log")()) };
        text.to_str().unwrap().lines().map(str::to_owned).collect()
    }
}

struct Touch(Stream, Kernel);

impl Touch {
    fn new() -> Self {
        let stream = Device::cuda(0).unwrap().stream().unwrap();
        let source = Source::new("touch.mlir", "gpu.module @m { gpu.func @touch() kernel { gpu.return } }");
        let kernel = support::load(&stream, &source).unwrap().kernel("touch").unwrap();
        Self(stream, kernel)
    }

    fn launch(&self) -> Result<()> {
        // SAFETY: the kernel does nothing.
        unsafe { self.1.launch(&self.0, Grid::new(3, 64), &[]) }
    }
}

#[test]
fn a_tool_reads_the_default_names_and_changed_ones() {
    with_tools(|_, tools| {
        let device = Device::cuda(0).unwrap();
        let stream = device.stream().unwrap();
        let (context, handle) = (device.cuda_context().unwrap(), stream.cuda_stream().unwrap());
        let told = |[device, in_context, in_stream]: [&str; 3]| {
            [
                format!("device 0: {device}"),
                format!("context {context:p}: {in_context}"),
                format!("stream {handle:p}: {in_stream}"),
            ]
        };
        assert_eq!(tools.log(), told(["mosaic cuda:0 (Fake H100)", "mosaic context on cuda:0", "mosaic stream 1"]));
        device.set_name("left GPU");
        device.set_context_name("train\0ing");
        stream.set_name("uploads");
        assert_eq!(tools.log(), told(["left GPU", "train\u{fffd}ing", "uploads"]));

        let again = Device::cuda(0).unwrap();
        // SAFETY: `stream` outlives it.
        let borrowed = unsafe { again.borrow_stream(handle) }.unwrap();
        assert_eq!([again.name(), again.context_name(), borrowed.name()], ["left GPU", "train\0ing", "uploads"]);
        assert_eq!(tools.log(), [""; 0]);
    });
}

#[test]
fn what_is_borrowed_keeps_its_name_unless_the_user_asks() {
    with_tools(|fake, tools| {
        let context = fake.retain_context();
        // SAFETY: the context stays retained, and the default stream always exists.
        let (borrowed, opened) = (unsafe { Device::borrow_cuda(context) }.unwrap(), Device::cuda(0).unwrap());
        // SAFETY: as above.
        let stream = unsafe { borrowed.borrow_stream(std::ptr::null_mut()) }.unwrap();
        assert_eq!(tools.log(), [""; 0]);
        assert_eq!([opened.name(), stream.name()], ["cuda:0 (Fake H100)", "default stream"]);
        stream.set_name("theirs");
        borrowed.set_context_name("shared");
        assert_eq!(tools.log(), ["stream 0x0: theirs".into(), format!("context {context:p}: shared")]);
    });
}

#[test]
fn a_tool_sees_ranges_for_compiles_loads_launches_and_replays() {
    with_tools(|_, tools| {
        let touch = Touch::new();
        let log = tools.log();
        for name in ["compile touch.mlir", "parse", "mosaic-lower-tiles", "assemble", "load touch"] {
            assert!(log.contains(&format!("push in mosaic: {name}")), "no {name} in {log:#?}");
        }
        let count = |start| log.iter().filter(|line| line.starts_with(start)).count();
        assert_eq!(count("push in mosaic"), count("pop in mosaic"));

        let commands = touch.0.capture(|| touch.launch()).unwrap();
        tools.log();
        let range = profile::range(format_args!("step {}", 7));
        touch.launch().and(commands.replay(&touch.0)).unwrap();
        drop(range);
        let ours = ["push in mosaic: launch touch", "pop in mosaic", "push in mosaic: replay", "pop in mosaic"];
        assert_eq!(tools.log(), [&["push: step 7"], &ours[..], &["pop"]].concat());
    });
}

#[test]
fn every_trace_sees_the_module_profiled_event() {
    with_tools(|_, _| {
        let touch = Touch::new();
        assert_eq!(module_events_in_five_traces(touch.0.device(), || touch.launch().unwrap()), [true; 4]);
        // SAFETY: the fake's work is done at once, and this process runs no other test.
        let (detach, trace) = (|| unsafe { Cupti::load().unwrap().detach() }, CallbackTrace::start(|_| ()).unwrap());
        assert_eq!(detach().unwrap_err().status(), Status::ILLEGAL_STATE);
        trace.finish().and_then(|()| detach()).unwrap();
        assert_eq!(module_events_in_five_traces(touch.0.device(), || touch.launch().unwrap()), [true; 4]);
    });
}

#[test]
fn without_the_workaround_the_first_traces_miss_it() {
    with_tools(|_, _| {
        set_variable("MOSAIC_CUPTI_WORKAROUND", "0");
        let touch = Touch::new();
        assert_eq!(
            module_events_in_five_traces(touch.0.device(), || touch.launch().unwrap()),
            [false, false, true, true]
        );
    });
}

#[test]
fn records_become_activities_and_dropped_ones_are_reported() {
    with_tools(|_, tools| {
        let touch = Touch::new();
        let commands = touch.0.capture(|| touch.launch()).unwrap();
        let profile = profiled(touch.0.device(), ProfileOptions::default(), || {
            touch.launch().and(commands.replay(&touch.0)).unwrap();
            tools.function::<extern "C" fn(usize, bool)>("fake_cupti_submit")(77, false);
            tools.function::<extern "C" fn(usize) -> i32>("fake_cupti_drop")(5);
        });
        let seen: Vec<_> =
            profile.activities().iter().map(|it| (&*it.stream, it.in_graph, it.start.as_micros())).collect();
        assert_eq!(seen, [("mosaic stream 1", false, 5), ("mosaic stream 1", true, 10), ("stream 77", false, 15)]);
        let run = profile.activities()[0].kernel().unwrap();
        assert_eq!((run.grid, run.registers, run.shared_bytes), (Grid::new(3, 64).shared_bytes(28), 24, 128));
        assert_eq!((profile.kernels()[0].time, run.occupancy), (Some(Duration::from_micros(6)), Some(1.0)));
        assert!(profile.dropped_records() == 5 && profile.warnings()[0].starts_with("5 records were dropped"));
        assert_eq!(text(&events(&profile, "driver")[1]["name"]), "cuGraphLaunch");
    });
}

#[test]
fn measure_leaves_out_gaps_and_other_streams() {
    with_tools(|_, tools| {
        let (touch, other) = (Touch::new(), Touch::new());
        let measured = profile::measure(&touch.0, || touch.launch().and(other.launch()).and(touch.launch())).unwrap();
        assert_eq!((measured.time, measured.method), (Duration::from_micros(4), Method::Cupti));
        tools.function::<extern "C" fn(usize) -> i32>("fake_cupti_drop")(1);
        assert_eq!(profile::measure(&touch.0, || touch.launch()).unwrap().method, Method::Cupti, "an earlier loss");
        let lossy =
            || touch.launch().inspect(|()| _ = tools.function::<extern "C" fn(usize) -> i32>("fake_cupti_drop")(1));
        assert_eq!(profile::measure(&touch.0, lossy).unwrap().method, Method::Events);
    });
}

#[test]
fn a_missing_or_busy_cupti_is_an_error_with_a_remedy() {
    with_tools(|fake, tools| {
        let touch = Touch::new();
        let assert_refused = |status, part: &str| {
            let errors = [Profiler::start(touch.0.device()).unwrap_err(), CallbackTrace::start(|_| ()).unwrap_err()];
            assert!(
                errors.iter().all(|it| it.status() == status && it.remedy().is_some() && it.message().contains(part)),
                "{errors:?}"
            );
            assert_eq!(profile::measure(&touch.0, || touch.launch()).unwrap().method, Method::Events);
        };
        for (path, part) in [("absent.so", "absent.so"), ("libcuda.so.1", "it is not CUPTI")] {
            set_variable("MOSAIC_CUPTI", fake.folder().join(path));
            assert_refused(Status::NO_PROFILER, part);
        }

        let wheels = fake.folder().join("venv/lib/python3.12/site-packages/nvidia/cuda_cupti/lib");
        std::fs::create_dir_all(&wheels).unwrap();
        std::fs::hard_link(fake.folder().join("libcupti.so.12"), wheels.join("libcupti.so.12")).unwrap();
        let cupti = Cupti::load_from(wheels.ancestors().nth(3).unwrap()).unwrap();
        assert_eq!((cupti.api_version(), Cupti::load_from("/").unwrap().path()), (22, cupti.path()));
        assert_eq!(Cupti::load_from("/absent").unwrap_err().status(), Status::ILLEGAL_STATE);

        extern "C" fn theirs() {}
        assert_eq!(tools.function::<extern "C" fn(usize, extern "C" fn()) -> i32>("cuptiSubscribe")(0, theirs), 0);
        assert_refused(Status::PROFILER_BUSY, "another profiler");
        tools.function::<extern "C" fn() -> i32>("cuptiUnsubscribe")();
        cupti.check().unwrap();
    });
}

#[test]
fn a_panic_in_a_closure_stays_in_rust() {
    with_tools(|_, _| {
        let (touch, calls) = (Touch::new(), Arc::new(AtomicUsize::new(0)));
        let counted = calls.clone();
        let panicking = CallbackTrace::start(|_| panic!("as the test asked")).unwrap();
        let sound = CallbackTrace::start(move |callback| {
            if let Callback::Driver {
                function: "cuLaunchKernelEx",
                kernel: Some("touch"),
                status: Some(Status::OK),
                ..
            } = callback
            {
                counted.fetch_add(1, Relaxed);
            }
        });
        touch.launch().and(touch.launch()).unwrap();
        let error = panicking.finish().unwrap_err();
        assert!(error.status() == Status::PANIC && error.message().contains("as the test asked"), "{error}");
        sound.unwrap().finish().unwrap();
        touch.launch().unwrap();
        assert_eq!((calls.load(Relaxed), Arc::strong_count(&calls)), (2, 1));
    });
}

#[test]
fn a_closure_can_stop_its_own_trace_and_cannot_start_one() {
    with_tools(|_, tools| {
        let (touch, own, refusals) = (Touch::new(), Arc::new(Mutex::new(None)), Arc::new(Mutex::new(Vec::new())));
        let (slot, log) = (own.clone(), refusals.clone());
        let trace = CallbackTrace::start(move |_| {
            log.lock().unwrap().push(CallbackTrace::start(|_| ()).unwrap_err().status());
            slot.lock().unwrap().take();
        });
        *own.lock().unwrap() = Some(trace.unwrap());
        touch.launch().unwrap();
        assert_eq!(*refusals.lock().unwrap(), [Status::NOT_PERMITTED]);
        let is_in_use = tools.function::<extern "C" fn() -> bool>("fake_cupti_is_in_use");
        (0..3000).take_while(|_| is_in_use()).for_each(|_| std::thread::sleep(Duration::from_millis(10)));
    });
}
