//! Recording, replaying and updating.

use mosaic::Status;
use mosaic::compiler::Source;
use mosaic::runtime::{Arg, Buffer, CustomCall, Entry, Grid, Platform, Result, Stream, Update};

use super::{Driver, Fixture, refusal};
use crate::support;

fn add(f: &Fixture, data: &mut Buffer<i32>, amount: i32) -> Result<()> {
    f.add("add", Grid::new(1, data.len()), data, amount)
}

#[test]
fn recording_runs_nothing_and_each_replay_runs_it_all() {
    let f = Fixture::new();
    let (mut data, mut copy) = (f.stream.upload(&[1, 2, 3, 4]).unwrap(), f.stream.zeros::<i32, 1>([4]).unwrap());
    let commands = f.stream.capture(|| {
        assert!(f.stream.is_capturing()?);
        add(&f, &mut data, 10)?;
        f.stream.copy(&mut copy, &data)?;
        f.stream.fill(&mut copy.view_mut().step_by(0, 2)?, -1)
    });
    let commands = commands.unwrap();
    assert_eq!((commands.graph_count(), commands.splits()), (1, &[][..]));
    assert_eq!(f.stream.download(&data).unwrap(), [1, 2, 3, 4]);
    for stream in [&f.stream, &f.stream.device().stream().unwrap()] {
        commands.replay(stream).unwrap();
        stream.synchronize().unwrap();
    }
    assert_eq!(f.stream.download(&copy).unwrap(), [-1, 22, -1, 24]);
}

#[test]
fn an_empty_recording_replays() {
    let stream = support::stream();
    let commands = stream.capture(|| Ok(())).unwrap();
    assert_eq!(commands.graph_count(), 0);
    commands.replay(&stream).unwrap();
}

#[test]
fn an_update_changes_scalars_buffers_and_grids_in_place() {
    let f = Fixture::new();
    let (mut first, mut second) = (f.stream.upload(&[0; 2]).unwrap(), f.stream.upload(&[0; 3]).unwrap());
    let mut commands = f.stream.capture(|| add(&f, &mut first, 1)).unwrap();
    commands.replay(&f.stream).unwrap();
    assert_eq!(commands.update(|| add(&f, &mut second, 7)).unwrap(), Update::InPlace);
    commands.replay(&f.stream).unwrap();

    refusal(commands.update(|| f.stream.synchronize()), Status::STREAM_CAPTURE_UNSUPPORTED, &["`synchronize`"]);
    commands.replay(&f.stream).unwrap();
    assert_eq!(commands.update(|| add(&f, &mut second, 100).and(add(&f, &mut first, 5))).unwrap(), Update::Rebuilt);
    commands.replay(&f.stream).unwrap();
    assert_eq!((f.stream.download(&first).unwrap(), f.stream.download(&second).unwrap()), (vec![6; 2], vec![114; 3]));
}

#[test]
fn it_keeps_its_program_and_its_buffers() {
    let f = Fixture::new();
    let (stream, mut out) = (f.stream.clone(), f.stream.zeros::<i32, 1>([4]).unwrap());
    let input = stream.upload(&[9, 9, 1, 2, 3, 4]).unwrap();
    let address = input.address();
    let commands = stream.capture(|| {
        let mut scratch = stream.zeros::<i32, 1>([4])?;
        stream.copy(&mut scratch, &input.view().slice(0, 2..)?)?;
        add(&f, &mut scratch, 10)?;
        stream.copy(&mut out, &scratch)
    });
    drop((f, input));
    let others: Vec<_> = (0..8).map(|_| stream.upload(&[-1; 6]).unwrap()).collect();
    assert!(others.iter().all(|other| other.address() != address));
    commands.unwrap().replay(&stream).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [11, 12, 13, 14]);
}

#[test]
fn a_failed_capture_names_the_call_even_if_its_error_was_dropped() {
    let f = Fixture::new();
    let (mut data, event) = (f.stream.upload(&[0; 4]).unwrap(), f.stream.record().unwrap());
    let (other, empty) = (f.stream.upload(&[0; 4]).unwrap(), f.stream.capture(|| Ok(())).unwrap());
    type Call<'a> = &'a dyn Fn(&Stream) -> Result<()>;
    let calls: [(&str, Call<'_>); 8] = [
        ("`synchronize`", &|stream| stream.synchronize()),
        ("`download`", &|stream| stream.download(&other).map(drop)),
        ("`upload`", &|stream| stream.upload(&[1]).map(drop)),
        ("`read_async`", &|stream| stream.read_async(&mut stream.device().pinned(4)?, &other)),
        ("`record`", &|stream| stream.record().map(drop)),
        ("`wait`", &|stream| stream.wait(&event)),
        ("`capture`", &|stream| stream.capture(|| Ok(())).map(drop)),
        ("`CommandBuffer::replay`", &|stream| empty.replay(stream)),
    ];
    for (name, call) in calls {
        let captured = f.stream.capture(|| {
            add(&f, &mut data, 1)?;
            assert!(call(&f.stream).is_err());
            Ok(())
        });
        refusal(captured, Status::STREAM_CAPTURE_UNSUPPORTED, &[name]);
        f.assert_a_launch_works();
    }
    assert_eq!(f.stream.download(&data).unwrap(), [0; 4]);
}

#[test]
fn a_refused_launch_or_a_panic_ends_the_capture() {
    let f = Fixture::new();
    let mut data = f.stream.upload(&[0; 4]).unwrap();
    let captured = f.stream.capture(|| f.add("add", Grid::new(1, 2048), &mut data, 1));
    refusal(captured, Status::INVALID_VALUE, &["`add`", "2048"]);
    let panicking = std::panic::AssertUnwindSafe(|| f.stream.capture(|| panic!("as the test asks")));
    assert!(std::panic::catch_unwind(panicking).is_err());
    f.assert_a_launch_works();
}

#[test]
fn a_host_function_is_recorded_unless_it_waits() {
    const QUEUEING: &str = r#"module attributes {gpu.container_module} {
      func.func @queue(%to: memref<4xi32>, %from: memref<4xi32>, %value: i32) {
        %start = gpu.wait async
        %copied = gpu.memcpy async [%start] %to, %from : memref<4xi32>, memref<4xi32>
        %filled = gpu.memset async [%copied] %from, %value : memref<4xi32>, i32
        return
      }
    }"#;
    let f = Fixture::new();
    let (mut to, mut from) = (f.stream.upload(&[0; 4]).unwrap(), f.stream.upload(&[1; 4]).unwrap());
    let queue = support::load(&f.stream, &Source::new("queue.mlir", QUEUEING)).unwrap().entry("queue").unwrap();
    let waiting = f.program.entry("add_twice").unwrap();
    // SAFETY: both stay inside their arguments.
    let capture =
        |entry: &Entry, args: &[Arg<'_>]| f.stream.capture(|| unsafe { entry.call(&f.stream, args) }.map(drop));
    let refused = capture(&waiting, &[to.view_mut().raw().into(), Arg::scalar(3)]);
    refusal(refused, Status::STREAM_CAPTURE_UNSUPPORTED, &["kernels.mlir:", "`synchronize`"]);
    let commands =
        capture(&queue, &[to.view_mut().raw().into(), from.view_mut().raw().into(), Arg::scalar(7)]).unwrap();
    for expected in [1, 7] {
        commands.replay(&f.stream).unwrap();
        assert_eq!(f.stream.download(&to).unwrap(), [expected; 4]);
    }
}

#[test]
fn a_check_that_fails_in_a_replay_is_reported_where_it_ran() {
    const CHECKED: &str = r#"gpu.module @m { gpu.func @check(%ok: i1) kernel {
        cf.assert %ok, "as the test asks"
        gpu.return
    } }"#;
    let home = support::stream();
    let kernel = support::load(&home, &Source::new("checked.mlir", CHECKED)).unwrap().kernel("check").unwrap();
    let args = [Arg::Scalar(mosaic::runtime::Scalar::from_bool(false))];
    // SAFETY: it touches no memory.
    let commands = home.capture(|| unsafe { kernel.launch(&home, Grid::new(1, 1), &args) }).unwrap();
    for stream in [&home, &home.device().stream().unwrap(), &home] {
        commands.replay(stream).unwrap();
        refusal(stream.synchronize(), Status::CHECK_FAILED, &["checked.mlir:2", "as the test asks"]);
        stream.synchronize().unwrap();
    }
}

#[test]
fn a_kernel_with_tensor_maps_is_updated() {
    use mosaic::bf16;
    let stream = support::stream();
    let source = Source::new("gemm.mlir", include_str!("../../../examples/gemm.mlir"));
    let gemm = support::load(&stream, &source).unwrap().kernel("gemm").unwrap();
    let filled = |value: f32| stream.upload(&[bf16::from_f32(value); 64]).unwrap().reshape([8, 8]).unwrap();
    let mut c = filled(0.0);
    // SAFETY: the kernel masks its accesses.
    let mut multiply = |a: Buffer<bf16, 2>| unsafe {
        gemm.launch(
            &stream,
            Grid::new(1, 384),
            &[a.view().raw().into(), a.view().raw().into(), c.view_mut().raw().into()],
        )
    };
    let (ones, twos) = (filled(1.0), filled(2.0));
    let mut commands = stream.capture(|| multiply(ones)).unwrap();
    assert_eq!(commands.update(|| multiply(twos)).unwrap(), Update::InPlace);
    commands.replay(&stream).unwrap();
    assert_eq!(stream.download(&c).unwrap(), [bf16::from_f32(32.0); 64]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_driver_call_that_breaks_the_capture_is_located() {
    let (f, driver) = (Fixture::gpu(), Driver::open());
    let mut data = f.stream.upload(&[0; 4]).unwrap();
    let wait = move |stream: &Stream| {
        // SAFETY: the stream is alive.
        assert_ne!(unsafe { driver.call("cuStreamSynchronize", &[stream.cuda_stream().unwrap() as usize]) }, 0)
    };
    let captured = f.stream.capture(|| {
        add(&f, &mut data, 1)?;
        wait(&f.stream);
        f.stream.fill(&mut data, 2)
    });
    refusal(captured, Status::STREAM_CAPTURE_INVALIDATED, &["a CUDA call after `add` broke"]);
    let lying = CustomCall::new("lying", Platform::Cuda, move |stream, _| {
        wait(stream);
        Ok(())
    });
    let captured = f.stream.capture(|| lying.recordable().call(&f.stream, &[]));
    refusal(captured, Status::STREAM_CAPTURE_INVALIDATED, &["`lying` is marked recordable"]);
    f.assert_a_launch_works();
}

#[test]
#[ignore = "needs a GPU"]
fn another_librarys_capture_survives_loading_allocating_and_dropping() {
    // The strictest mode that leaves the threads of other tests alone.
    const THREAD_LOCAL: usize = 1;
    let (f, driver) = (Fixture::gpu(), Driver::open());
    let (mut data, stream) = (f.stream.upload(&[0; 4]).unwrap(), f.stream.cuda_stream().unwrap() as usize);
    let unused =
        (Fixture::gpu(), f.stream.upload(&[0; 4]).unwrap(), f.stream.capture(|| add(&f, &mut data, 1)).unwrap());
    let (mut graph, splitting) = (0usize, CustomCall::new("splitting", Platform::Cuda, |_, _| Ok(())));
    // SAFETY: the calls are as the driver documents them.
    unsafe {
        assert_eq!(driver.call("cuCtxSetCurrent", &[f.stream.device().cuda_context().unwrap() as usize]), 0);
        assert_eq!(driver.call("cuStreamBeginCapture_v2", &[stream, THREAD_LOCAL]), 0);
        add(&f, &mut data, 5).unwrap();
        drop((unused, Fixture::gpu(), f.stream.device().pinned::<u8>(64).unwrap()));
        refusal(splitting.call(&f.stream, &[]), Status::STREAM_CAPTURE_UNSUPPORTED, &["`splitting`"]);
        refusal(f.stream.capture(|| Ok(())), Status::ILLEGAL_STATE, &["another capture"]);
        assert_eq!(driver.call("cuStreamEndCapture", &[stream, &raw mut graph as usize]), 0);
        let executable = driver.get("cuGraphInstantiateWithFlags", &[graph, 0]) as usize;
        assert_eq!(driver.call("cuGraphLaunch", &[executable, stream]), 0);
        assert_eq!(f.stream.download(&data).unwrap(), [5; 4]);
        assert_eq!(driver.call("cuGraphExecDestroy", &[executable]) | driver.call("cuGraphDestroy", &[graph]), 0);
    }
}
