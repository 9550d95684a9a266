//! What a profile shows, on the device under test.

use std::time::Duration;

use mosaic::Status;
use mosaic::compiler::Source;
use mosaic::profile::{self, Direction, Method, ProfileOptions, Profiler, RangeKind, Work};
use mosaic::runtime::{Device, Grid, PatternKind, SimOptions};

use super::{ODD_NAME, alone, events, profiled, text};
use crate::runtime::Fixture;
use crate::support;

#[test]
fn each_launch_is_a_complete_event_named_after_its_kernel() {
    alone(|| {
        let (stream, source) =
            (support::stream(), support::read_source(&support::path("cases/run/async_two_kernels.mlir")));
        let profile =
            profiled(stream.device(), ProfileOptions::default(), || drop(support::run_main(&stream, &source).unwrap()));
        let launches: Vec<_> = profile.ranges().iter().filter_map(|range| range.name.strip_prefix("launch ")).collect();
        let kernels = events(&profile, "kernel");
        assert_eq!(kernels.iter().map(|event| text(&event["name"])).collect::<Vec<_>>(), launches);
        assert!(launches.len() >= 2 && kernels.iter().all(|event| event["dur"].as_f64() > Some(0.0)));
        for kind in [RangeKind::Compile, RangeKind::Load, RangeKind::Call] {
            assert!(profile.ranges().iter().any(|range| range.kind == kind), "no range for {kind:?}");
        }
        assert_eq!(profile.warnings(), [""; 0]);
    });
}

#[test]
fn kernels_of_one_name_are_told_apart_by_their_modules() {
    alone(|| {
        let launch = "gpu.launch blocks(%a, %b, %c) in (%d = %one, %e = %one, %f = %one)
            threads(%g, %h, %i) in (%j = %one, %k = %one, %l = %one) { gpu.terminator }\n";
        let text = format!("func.func @main() {{ %one = arith.constant 1 : index\n{}return }}", launch.repeat(2));
        let (stream, source) = (support::stream(), Source::new("two.mlir", text));
        let profile =
            profiled(stream.device(), ProfileOptions::default(), || drop(support::run_main(&stream, &source).unwrap()));
        let mut rows: Vec<_> = profile.kernels().into_iter().map(|kernel| (kernel.name, kernel.calls)).collect();
        rows.sort();
        assert_eq!(rows, [("main_kernel::main_kernel".into(), 1), ("main_kernel_0::main_kernel".into(), 1)]);
    });
}

#[test]
fn kernels_copies_and_fills_have_their_streams_sizes_and_graphs() {
    alone(|| {
        let f = Fixture::new();
        let (device, other) = (f.stream.device(), f.stream.device().stream().unwrap());
        let mut data = f.stream.zeros::<i32, 1>([4096]).unwrap();
        let grid = Grid::new(32, 128).shared_bytes(2048);
        let commands = f.stream.capture(|| f.add("add", grid, &mut data, 1)).unwrap();
        let profile = profiled(device, ProfileOptions::default(), || {
            f.stream.write(&mut data, &[1; 4096]).unwrap();
            f.add("add", grid, &mut data, 1).unwrap();
            f.stream.fill(&mut data, 0).unwrap();
            f.stream.synchronize().unwrap();
            commands.replay(&other).unwrap();
            other.download(&data).unwrap();
            other.set_name("renamed");
        });
        let [upload, direct, fill, replayed, download] = profile.activities() else { panic!("{profile:#?}") };
        assert!(matches!(upload.work, Work::Copy { bytes: 16384, direction: Direction::HostToDevice, .. }));
        assert!(matches!(download.work, Work::Copy { bytes: 16384, direction: Direction::DeviceToHost, .. }));
        assert!(matches!(fill.work, Work::Fill { bytes: 16384, .. }));
        let places: Vec<_> = profile.activities().iter().map(|it| (&*it.stream, it.in_graph)).collect();
        let own = &*f.stream.name();
        assert_eq!(places, [(own, false), (own, false), (own, false), ("renamed", true), ("renamed", false)]);

        let resources = f.program.kernel("add").unwrap().info().resources.unwrap();
        for run in [direct, replayed].map(|activity| activity.kernel().unwrap()) {
            assert_eq!((&*run.name, run.grid, run.shared_bytes), ("add", grid, 2048));
            assert_eq!((run.spill_bytes, run.occupancy), (Some(0), Some(1.0)));
            // The driver gives no kernel fewer than 16.
            assert!([resources.registers, resources.registers.max(16)].contains(&run.registers), "{run:?}");
        }
        let marked: Vec<_> = events(&profile, "kernel").iter().map(|event| event["args"]["in_graph"].clone()).collect();
        assert_eq!(marked, [false, true]);
        let [summary] = &profile.kernels()[..] else { panic!("{profile}") };
        assert_eq!((summary.calls, summary.calls_in_graphs, summary.time.is_none()), (2, 1, device.is_simulator()));
        let range = |name: &str| profile.ranges().iter().find(|range| range.name == name).unwrap();
        assert!(range("launch add").start < direct.start && direct.start < range("replay").start, "the clocks differ");
    });
}

#[test]
fn profilers_start_and_stop_in_any_order() {
    alone(|| {
        let f = Fixture::new();
        let (device, mut data) = (f.stream.device(), f.stream.zeros::<i32, 1>([4]).unwrap());
        let mut launch = |count| (0..count).try_for_each(|_| f.add("add", Grid::new(1, 4), &mut data, 1));
        for _ in 0..3 {
            launch(1).unwrap();
            let first = Profiler::start(device).unwrap();
            launch(2).unwrap();
            let (second, abandoned) = (Profiler::start(device).unwrap(), Profiler::start(device).unwrap());
            profile::measure(&f.stream, || launch(4)).unwrap();
            drop(abandoned);
            let first = first.finish().unwrap();
            launch(8).unwrap();
            assert_eq!([first, second.finish().unwrap()].map(|profile| profile.kernels()[0].calls), [6, 12]);
        }
    });
}

#[test]
fn records_over_the_limit_are_counted() {
    alone(|| {
        let stream = support::stream();
        let mut data = stream.zeros::<i32, 1>([4]).unwrap();
        let fill = || (0..10).for_each(|_| stream.fill(&mut data, 1).unwrap());
        let profile = profiled(stream.device(), ProfileOptions::default().records(3), fill);
        assert!(profile.activities().len() == 3 && profile.dropped_records() >= 7, "{profile:?}");
        assert!(profile.to_string().contains(&format!("warning: {} records were dropped", profile.dropped_records())));
    });
}

#[test]
fn names_stay_plain_text() {
    alone(|| {
        let stream = support::stream();
        let spelled: String = ODD_NAME.replace('\0', "").bytes().map(|byte| format!("\\{byte:02X}")).collect();
        let source = format!("gpu.module @m {{ gpu.func @\"{spelled}\" () kernel {{ gpu.return }} }}");
        let kernel = support::load(&stream, &Source::new("odd.mlir", source)).unwrap();
        let kernel = kernel.kernel(&kernel.artifact().modules[0].kernels[0].name).unwrap();
        stream.set_name(ODD_NAME);
        stream.device().set_name(ODD_NAME);
        // SAFETY: the kernel does nothing.
        let launch = || unsafe { kernel.launch(&stream, Grid::new(1, 1), &[]) };
        let commands = stream.capture(launch).unwrap();
        let profile = profiled(stream.device(), ProfileOptions::default(), || {
            let _range = profile::range(ODD_NAME);
            launch().and(commands.replay(&stream)).unwrap();
        });
        assert_eq!(events(&profile, "kernel").len(), 2);
        for event in events(&profile, "kernel") {
            assert_eq!([&event["name"], &event["args"]["stream"]].map(text), [&ODD_NAME.replace('\0', ""), ODD_NAME]);
        }
        assert_eq!(text(&events(&profile, "user")[0]["name"]), ODD_NAME);
        assert!(!profile.to_string().contains(['\x1b', '\0']) && !profile.html().contains("<img"));
    });
}

#[test]
fn errors_use_the_names() {
    let f = Fixture::new();
    assert!(f.stream.name().starts_with("mosaic stream ") && f.stream.name() != support::stream().name());
    f.stream.set_name("uploads");
    let error = f.add("add", Grid::new(1, 2048), &mut f.stream.zeros::<i32, 1>([2048]).unwrap(), 1).unwrap_err();
    assert_eq!(error.stream(), Some("uploads"));
    assert!(error.to_string().contains(&format!("stream: `uploads` of `{}`", f.stream.device().name())), "{error}");
}

#[test]
fn measuring_runs_the_work_once_and_passes_its_failure_on() {
    let f = Fixture::new();
    let mut data = f.stream.zeros::<i32, 1>([4]).unwrap();
    let measured = profile::measure(&f.stream, || f.add("add", Grid::new(1, 4), &mut data, 1)).unwrap();
    assert_eq!(f.stream.download(&data).unwrap(), [1; 4]);
    assert!(
        measured.time > Duration::ZERO && (measured.method == Method::Simulator) == f.stream.device().is_simulator()
    );
    let refused = profile::measure(&f.stream, || f.add("add", Grid::new(1, 2048), &mut data, 1));
    assert_eq!(refused.unwrap_err().kernel(), Some("add"));
    let recorded = f.stream.capture(|| profile::measure(&f.stream, || Ok(())).map(drop));
    assert_eq!(recorded.unwrap_err().status(), Status::STREAM_CAPTURE_UNSUPPORTED);
}

const STRIDED: &str = "gpu.module @m {
  gpu.func @strided(%data: memref<?xi32>) workgroup(%shared: memref<32x32xi32, #gpu.address_space<workgroup>>) kernel {
    %lane = gpu.thread_id x
    %c0 = arith.constant 0 : index
    %c8 = arith.constant 8 : index
    %far = arith.muli %lane, %c8 : index
    %value = memref.load %data[%lane] : memref<?xi32>
    memref.store %value, %shared[%lane, %c0] : memref<32x32xi32, #gpu.address_space<workgroup>>
    gpu.barrier
    memref.store %value, %data[%far] : memref<?xi32>
    gpu.return
  }
}";

#[test]
fn the_simulator_counts_by_line_and_gives_no_time() {
    let device = Device::simulator(SimOptions::default());
    let stream = device.stream().unwrap();
    let kernel = support::load(&stream, &Source::new("strided.mlir", STRIDED)).unwrap().kernel("strided").unwrap();
    let mut data = stream.zeros::<i32, 1>([256]).unwrap();
    let profile = profiled(&device, ProfileOptions::default(), || {
        // SAFETY: the simulator checks every access.
        unsafe { kernel.launch(&stream, Grid::new(1, 32), &[data.view_mut().raw().into()]) }.unwrap();
        Fixture::on(Device::simulator(SimOptions::default()).stream().unwrap()).assert_a_launch_works();
    });
    let lines = profile.accesses().iter().map(|it| (it.location.as_ref().unwrap().line, it.kind, it.cost, it.ideal));
    let expected = [
        (8, PatternKind::BankConflict, 32, 1),
        (10, PatternKind::Uncoalesced, 32, 4),
        (7, PatternKind::Uncoalesced, 4, 4),
    ];
    assert_eq!(lines.collect::<Vec<_>>(), expected);
    assert_eq!(device.take_access_patterns(), [], "its own options ask for none");

    let text = profile.to_string();
    assert!(text.contains("strided.mlir:8:5") && text.contains("32.0x") && text.contains("no GPU's time"), "{text}");
    assert!(![" ns", " µs", " ms"].iter().any(|unit| text.contains(unit)), "{text}");
    let [event] = &events(&profile, "kernel")[..] else { panic!("it saw another device's work") };
    assert!(event["args"]["simulated"] == true && profile.chrome_trace().contains("not a GPU's"));
}
