//! cudarc's objects, and a future that has to wait. The stand-in driver copies and fills, and records the order of calls.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use cudarc::driver::CudaContext;
use mosaic::Status;
use mosaic::prelude::*;
use mosaic::runtime::{Error, Result};

use super::fake::{Fake, with_driver};
use crate::runtime::ecosystem::block_on;

#[kernel]
fn double(x: &Tensor<f32, 1>, y: &mut Tensor<f32, 1>) {
    y[thread::index()] = 2.0 * x[thread::index()];
}

/// Runs `test` in a context of cudarc's, which must leave nothing behind.
fn with_cudarc(test: impl FnOnce(&Fake, Arc<CudaContext>)) {
    with_driver(&[], |fake| {
        // cudarc allocates in any mode, and leaves its context current.
        let mode = fake.swap_capture_mode(2);
        test(fake, CudaContext::new(0).unwrap());
        fake.swap_capture_mode(mode);
        assert_eq!(fake.report().problems, ["a context was left current"]);
    });
}

/// The calls of `work` that submit, order or wait.
fn queued(fake: &Fake, work: impl FnOnce()) -> Vec<String> {
    fake.fail(0, 0, Status::OK);
    work();
    let kinds = ["Memcpy", "Memset", "Launch", "Record", "Wait", "Synchronize"];
    fake.calls().into_iter().filter(|call| kinds.iter().any(|kind| call.contains(kind))).collect()
}

#[test]
fn slices_are_used_where_they_lie_and_the_borrowed_stream_outlives_its_owner() {
    with_cudarc(|fake, context| {
        // SAFETY: there is one stream.
        unsafe { context.disable_event_tracking() };
        let (theirs, device) = (context.new_stream().unwrap(), Device::from_cudarc(&context).unwrap());
        let (stream, double) = (device.cudarc_stream(&theirs).unwrap(), Engine::new(&device).load(double).unwrap());
        let [mut x, mut y] = [4, 6].map(|len| theirs.alloc_zeros::<f32>(len).unwrap());
        stream.with_slices(|slices| stream.write(&mut slices.view_mut(&mut x)?, &[1.0, 2.0, 3.0, 4.0])).unwrap();
        let (from, mut to) = (x.slice(1..), y.slice_mut(2..5));
        let calls = queued(fake, || {
            let submitted = stream.with_slices(|slices| -> mosaic::Result<()> {
                let (from, mut to) = (slices.view(&from)?, slices.view_mut(&mut to)?);
                double.launch(&stream, Grid::new(1, 3), (from, &mut to))?;
                Ok(stream.copy(&mut to, &from)?)
            });
            submitted.unwrap();
        });
        assert_eq!(calls, ["cuLaunchKernelEx", "cuMemcpyAsync"]);
        assert_eq!(theirs.clone_dtoh(&y).unwrap(), [0.0, 0.0, 2.0, 3.0, 4.0, 0.0]);
        assert!(device.cudarc_stream(&context.per_thread_stream()).unwrap_err().to_string().contains("per-thread"));
        drop((x, y, theirs, context, device, double));
        assert_eq!(stream.download(&stream.upload(&[5]).unwrap()).unwrap(), [5]);
    });
}

#[test]
fn another_streams_slices_are_ordered_on_both_sides_even_after_a_panic() {
    with_cudarc(|fake, context| {
        // SAFETY: cudarc has one stream.
        unsafe { context.disable_event_tracking() };
        let mut x = context.new_stream().unwrap().alloc_zeros::<u8>(4).unwrap();
        let stream = Device::from_cudarc(&context).unwrap().stream().unwrap();
        for panics in [false, true] {
            let fill = AssertUnwindSafe(|| {
                stream
                    .with_slices(|slices| stream.fill(&mut slices.view_mut(&mut x)?, 1).inspect(|()| assert!(!panics)))
            });
            let calls = queued(fake, || assert_eq!(catch_unwind(fill).map(Result::unwrap).is_err(), panics));
            let [record, wait] = ["cuEventRecord", "cuStreamWaitEvent"];
            assert_eq!(calls, [record, wait, "cuMemsetD8Async", record, wait]);
        }
    });
}

#[test]
fn a_slices_view_serves_no_other_stream_and_no_recording() {
    with_cudarc(|_, context| {
        let (theirs, device) = (context.new_stream().unwrap(), Device::from_cudarc(&context).unwrap());
        let (stream, other) = (device.cudarc_stream(&theirs).unwrap(), device.stream().unwrap());
        let (x, mut y) = (theirs.alloc_zeros::<f32>(4).unwrap(), stream.zeros::<f32, 1>([2]).unwrap());
        let (double, grid) = (Engine::new(&device).load(double).unwrap(), Grid::new(1, 2));
        let checked = stream.with_slices(|slices| {
            let part = slices.view(&x)?.slice(0, 2..)?;
            for error in [
                other.copy(&mut y, &part).unwrap_err().to_string(),
                double.launch(&other, grid, (part, &mut y)).unwrap_err().to_string(),
                stream.capture(|| double.launch(&stream, grid, (part, &mut y))).unwrap_err().to_string(),
            ] {
                assert!(error.contains("serves only that call's stream"), "{error}");
            }
            other.fill(&mut y, 1.0)
        });
        checked.unwrap();
        other.with_slices(|slices| other.copy(&mut y, &slices.view(&x)?.slice(0, 2..)?)).unwrap();
        let elsewhere = Device::simulator(Default::default()).stream().unwrap();
        let error: Error = elsewhere.with_slices(|slices| slices.view(&x).map(drop)).unwrap_err();
        assert!(error.to_string().contains("the slice belongs to another device"), "{error}");
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_runs_between_cudarcs_copies() {
    let context = CudaContext::new(0).unwrap();
    let device = Device::from_cudarc(&context).unwrap();
    let double = Engine::new(&device).load(double).unwrap();
    for theirs in [context.default_stream(), context.new_stream().unwrap(), context.per_thread_stream()] {
        for stream in [device.stream(), device.cudarc_stream(&theirs)].into_iter().flatten() {
            let (x, mut y) = (theirs.clone_htod(&[1.5f32; 64]).unwrap(), theirs.alloc_zeros::<f32>(64).unwrap());
            let grid = Grid::new(1, 64);
            stream.with_slices(|all| double.launch(&stream, grid, (all.view(&x)?, all.view_mut(&mut y)?))).unwrap();
            drop(x);
            assert_eq!(theirs.clone_dtoh(&y).unwrap(), [3.0; 64]);
        }
    }
}

#[test]
fn a_future_sleeps_until_the_stream_ends_or_fails() {
    with_driver(&[], |fake| {
        // SAFETY: this process runs one test.
        unsafe { std::env::set_var("FAKE_DRIVER_IS_BUSY", "1") };
        let stream = Device::cuda(0).unwrap().stream().unwrap();
        fake.fail(0, 0, Status::OK);
        let (outcome, pending) = block_on(stream.finished());
        assert!(outcome.is_ok() && pending > 0);
        let wait = fake.calls().iter().position(|call| call == "cuEventSynchronize").unwrap();
        fake.fail(wait, 1, Status::ILLEGAL_ADDRESS);
        assert_eq!(block_on(stream.finished()).0.unwrap_err().status(), Status::ILLEGAL_ADDRESS);
        drop(stream);
        assert_eq!(fake.report().problems, [""; 0]);
    });
}
