//! What a real driver refuses is an error that names the cause, and a good launch works afterwards.

use mosaic::compiler::Source;
use mosaic::runtime::{Arg, Device, Grid, TensorMap, TensorMapOptions};
use mosaic::{ErrorKind, Status};

use crate::runtime::{Driver, Fixture, refusal};
use crate::support;

const CHECKED: &str = r#"
gpu.module @kernels {
  gpu.func @add(%data: memref<?xi32>, %amount: i32) kernel {
    %c0 = arith.constant 0 : index
    %i = gpu.global_id x
    %len = memref.dim %data, %c0 : memref<?xi32>
    %inside = arith.cmpi ult, %i, %len : index
    cf.assert %inside, "index out of bounds"
    scf.if %inside {
      %old = memref.atomic_rmw addi %amount, %data[%i] : (i32, memref<?xi32>) -> i32
    }
    gpu.return
  }
}"#;

fn assert_launch_is_refused(grid: Grid, status: Status, parts: &[&str]) {
    let f = Fixture::gpu();
    let mut data = f.stream.zeros::<i32, 1>([1 << 20]).unwrap();
    let error = refusal(f.add("add", grid, &mut data, 1), status, parts);
    assert_eq!((error.kernel(), error.grid()), (Some("add"), Some(&grid)));
    assert!(error.remedy().is_some() && !error.is_sticky(), "{error}");
    f.assert_a_launch_works();
}

#[test]
#[ignore = "needs a GPU"]
fn a_launch_on_a_stream_whose_capture_was_invalidated() {
    const RELAXED: usize = 2;
    let (_initialised, driver) = (Device::cuda(0).unwrap(), Driver::open());
    // SAFETY: the calls are as the driver documents them, and the context is destroyed last. It is a context of this
    // test's own, because the other tests wait for the whole of theirs, which a capture forbids.
    unsafe {
        let context = driver.get("cuCtxCreate_v2", &[0, 0]);
        {
            let f = Fixture::on(Device::borrow_cuda(context).unwrap().stream().unwrap());
            let (mut data, stream) = (f.stream.upload(&[0; 4]).unwrap(), f.stream.cuda_stream().unwrap() as usize);
            assert_eq!(driver.call("cuStreamBeginCapture_v2", &[stream, RELAXED]), 0);
            f.add("add", Grid::new(1, 4), &mut data, 1).unwrap();
            refusal(f.stream.synchronize(), Status::STREAM_CAPTURE_UNSUPPORTED, &["outside the capture"]);

            let invalidated = Status::STREAM_CAPTURE_INVALIDATED;
            refusal(f.add("add", Grid::new(1, 4), &mut data, 1), invalidated, &["`add`", "(901)", "end the capture"]);
            let entry = f.program.entry("add_twice").unwrap();
            let called = entry.call(&f.stream, &[data.view_mut().raw().into(), Arg::scalar(1)]);
            refusal(called, invalidated, &["kernels.mlir:", "`add`"]);

            let mut graph = 0usize;
            assert_eq!(driver.call("cuStreamEndCapture", &[stream, &raw mut graph as usize]), invalidated.code());
            assert_eq!(f.stream.download(&data).unwrap(), [0; 4]);
            f.assert_a_launch_works();
        }
        assert_eq!(driver.call("cuCtxDestroy_v2", &[context as usize]), 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_oversized_block() {
    assert_launch_is_refused(Grid::new(1, 2048), Status::INVALID_VALUE, &["2048", "1024"]);
    // Cut to 32 bits, this would be a block of one thread.
    assert_launch_is_refused(Grid::new(1, (1 << 32) + 1), Status::INVALID_VALUE, &["4294967297"]);
}

#[test]
#[ignore = "needs a GPU"]
fn too_much_shared_memory() {
    for bytes in [1 << 20, 1 << 32] {
        let grid = Grid::new(1, 32).shared_bytes(bytes);
        assert_launch_is_refused(grid, Status::INVALID_VALUE, &["shared memory", &bytes.to_string()]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_cluster_that_does_not_divide_the_grid() {
    assert_launch_is_refused(Grid::new(3, 32).cluster(2), Status::INVALID_CLUSTER_SIZE, &["do not divide"]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_cooperative_grid_that_is_not_resident() {
    assert_launch_is_refused(Grid::new(1 << 15, 32).cooperative(), Status::COOPERATIVE_LAUNCH_TOO_LARGE, &[]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_bad_tensor_map() {
    let f = Fixture::gpu();
    let (odd, even) = (f.stream.zeros::<i32, 2>([8, 9]).unwrap(), f.stream.zeros::<i32, 2>([8, 512]).unwrap());
    let map = |view, tile| TensorMap::new(f.stream.device(), view, tile, TensorMapOptions::default());
    refusal(map(odd.view(), [8, 8]), Status::INVALID_VALUE, &["36 bytes", "multiple of 16", "12 elements"]);
    refusal(map(even.view(), [8, 512]), Status::INVALID_VALUE, &["1 to 256"]);
    refusal(map(even.view().slice(1, 1..).unwrap(), [8, 8]), Status::INVALID_VALUE, &["address"]);
    refusal(map(even.view().transpose(), [8, 8]), Status::INVALID_ARGUMENT, &["last axis"]);
    f.assert_a_launch_works();
}

#[test]
#[ignore = "needs a GPU"]
fn an_allocation_that_is_too_large() {
    let f = Fixture::gpu();
    let bytes = 2 * f.stream.device().info().memory_bytes;
    let error = refusal(f.stream.zeros::<u8, 1>([bytes]), Status::OUT_OF_MEMORY, &[&bytes.to_string()]);
    assert_eq!(error.kind(), ErrorKind::Limit);
    f.assert_a_launch_works();
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_bounds_check() {
    let stream = Device::cuda(0).unwrap().stream().unwrap();
    let f = Fixture { program: support::load(&stream, &Source::new("checked.mlir", CHECKED)).unwrap(), stream };
    let mut data = f.stream.zeros::<i32, 1>([63]).unwrap();
    // The slot must be ready again after each fault.
    for _ in 0..3 {
        f.add("add", Grid::new(2, 32), &mut data, 1).unwrap();
        let parts = ["checked.mlir:8:", "out of bounds", "block [1, 0, 0], thread [31, 0, 0]"];
        let error = refusal(f.stream.synchronize(), Status::CHECK_FAILED, &parts);
        assert_eq!((error.kernel(), error.is_sticky()), (Some("add"), false));
        f.assert_a_launch_works();
    }
}

/// Launches do allocate while another test profiles the process.
#[test]
#[ignore = "needs a GPU"]
fn a_million_launches_all_run_and_keep_no_memory() {
    if support::ran_in_a_process_of_its_own() {
        return;
    }
    let f = Fixture::gpu();
    let (kernel, mut data) = (f.program.kernel("add").unwrap(), f.stream.zeros::<i32, 1>([4]).unwrap());
    let before = crate::heap::allocations();
    for _ in 0..1_000_000 {
        // SAFETY: the tensor covers the grid.
        unsafe { kernel.launch(&f.stream, Grid::new(1, 4), &[data.view_mut().raw().into(), Arg::scalar(1)]) }.unwrap();
    }
    assert_eq!(crate::heap::allocations(), before);
    assert_eq!(f.stream.download(&data).unwrap(), [1_000_000; 4]);
}

/// A trap ruins the context, so this runs in a process of its own.
#[test]
#[ignore = "needs a GPU"]
fn after_a_hardware_fault_every_call_fails_and_all_can_be_dropped() {
    if support::ran_in_a_process_of_its_own() {
        return;
    }
    let f = Fixture::gpu();
    let (stream, device) = (&f.stream, f.stream.device());
    let text = "gpu.module @m { gpu.func @traps() kernel { nvvm.inline_ptx \"trap;\"\n gpu.return } }";
    let traps = support::load(stream, &Source::new("traps.mlir", text)).unwrap().kernel("traps").unwrap();
    let (mut data, other, spare) =
        (stream.upload(&[0; 4]).unwrap(), device.stream().unwrap(), stream.upload(&[0; 4]).unwrap());
    let (event, _pinned) = (stream.record().unwrap(), device.pinned::<u8>(64).unwrap());
    let commands = stream.capture(|| f.add("add", Grid::new(1, 4), &mut data, 1)).unwrap();
    stream.synchronize().unwrap();
    // SAFETY: it touches no memory.
    unsafe { traps.launch(stream, Grid::new(1, 1), &[]) }.unwrap();
    let first = stream.synchronize().unwrap_err();
    assert!(first.is_sticky() && first.kernel() == Some("traps"), "{first}");

    let entry = f.program.entry("add_twice").unwrap();
    let calls = [
        ("launch", f.add("add", Grid::new(1, 4), &mut data, 1)),
        // SAFETY: it stays inside its argument.
        ("call", unsafe { entry.call(stream, &[data.view_mut().raw().into(), Arg::scalar(1)]) }.map(drop)),
        ("fill", stream.fill(&mut data, 1)),
        ("copy", stream.copy(&mut data, &spare)),
        ("download", stream.download(&data).map(drop)),
        ("zeros", stream.zeros::<u8, 1>([64]).map(drop)),
        ("pinned", device.pinned::<u8>(64).map(drop)),
        ("load", device.load(f.program.artifact().clone()).map(drop)),
        ("stream", device.stream().map(drop)),
        ("record", stream.record().map(drop)),
        ("wait", other.wait(&event)),
        ("event", event.synchronize()),
        ("capture", other.capture(|| Ok(())).map(drop)),
        ("replay", commands.replay(stream)),
        ("another stream", other.synchronize()),
        ("device", device.synchronize()),
        ("free", spare.free()),
    ];
    let wrong: Vec<_> = calls
        .iter()
        .filter(|(_, result)| result.as_ref().err().map(|error| error.status()) != Some(first.status()))
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}
