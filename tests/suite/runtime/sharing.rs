//! Living beside other threads and other libraries.

use std::ptr::null_mut;
use std::thread;

use mosaic::Status;
use mosaic::runtime::{Device, Grid, ViewMut};

use super::{Driver, Fixture, refusal};

#[test]
fn fresh_threads_use_and_drop_what_another_made() {
    let f = Fixture::new();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..10).for_each(|_| f.assert_a_launch_works()));
        }
    });
    thread::spawn(move || f.assert_a_launch_works()).join().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn another_librarys_context_stream_and_memory_are_borrowed() {
    let (ours, driver) = (Fixture::gpu(), Driver::open());
    // SAFETY: the calls are as the driver documents them, and the context is destroyed last.
    unsafe {
        assert!(driver.get("cuCtxGetCurrent", &[]).is_null(), "the runtime leaves no context current");
        refusal(Device::borrow_cuda(null_mut()), Status::INVALID_CONTEXT, &["no current"]);
        let context = driver.get("cuCtxCreate_v2", &[0, 0]);
        let (stream, memory) = (driver.get("cuStreamCreate", &[1]), driver.get("cuMemAlloc_v2", &[16]));
        {
            let device = Device::borrow_cuda(null_mut()).unwrap();
            assert_eq!(device.cuda_context(), Some(context));
            let theirs = Fixture::on(device.borrow_stream(stream).unwrap());
            let mut view = ViewMut::<i32>::from_raw_mut(memory as u64, [4], [1]).unwrap();
            theirs.stream.write(&mut view, &[1, 2, 3, 4]).unwrap();
            theirs.add("add", Grid::new(1, 4), &mut view, 1).unwrap();
            thread::scope(|scope| drop(scope.spawn(|| theirs.assert_a_launch_works())));
            Fixture::on(device.borrow_stream(null_mut()).unwrap()).assert_a_launch_works();

            ours.assert_a_launch_works();
            let mut data = ours.stream.zeros::<i32, 1>([4]).unwrap();
            refusal(theirs.add("add", Grid::new(1, 4), &mut data, 1), Status::INVALID_ARGUMENT, &["another device"]);
        }
        assert_eq!(driver.get("cuCtxGetCurrent", &[]), context);
        assert_eq!(driver.call("cuStreamSynchronize", &[stream as usize]), 0, "the stream is still the owner's");
        let mut host = [0i32; 4];
        assert_eq!(driver.call("cuMemcpyDtoH_v2", &[host.as_mut_ptr() as usize, memory as usize, 16]), 0);
        assert_eq!(host, [2, 3, 4, 5]);
        assert_eq!(driver.call("cuCtxDestroy_v2", &[context as usize]), 0);
    }
}
