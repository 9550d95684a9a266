//! Every failure of the driver reaches the caller, and leaks nothing. These need no GPU.

mod clusters;
pub mod fake;
mod foreign;

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Arc;

use mosaic::compiler::{self, Options, Source};
use mosaic::runtime::{
    CustomCall, Device, DriverInfo, Error, Grid, Platform, Result, Stream, TensorMap, TensorMapOptions, View,
};
use mosaic::{Artifact, Element, ErrorKind, Status};

use self::fake::{Fake, with_driver};
use crate::heap;
use crate::support::{mlir_files, read_source};

fn compile(source: &Source) -> Arc<Artifact> {
    Arc::new(compiler::compile(source, &Options::default()).unwrap().artifact)
}

fn nested() -> Arc<Artifact> {
    compile(&Source::new("nested.mlir", include_str!("nested.mlir")))
}

fn run_main(fake: &Fake, artifact: &Arc<Artifact>, output: &mut dyn Write) -> Result<usize> {
    let device = Device::cuda(0)?;
    let (main, stream) = (device.load(artifact.clone())?.entry("main")?, device.stream()?);
    // SAFETY: the programs of this suite stay inside their own memory.
    unsafe { main.call_printing_to(output, &stream, &[])? };
    Ok(fake.call_count())
}

fn fill_both_ways<T: Element>(stream: &Stream, keep: &mut Vec<Box<dyn Send>>, value: T) -> Result<()> {
    let mut buffer = stream.zeros::<T, 1>([8])?;
    stream.fill(&mut buffer.view_mut().step_by(0, 2)?, value)?;
    keep.push(Box::new(buffer));
    Ok(())
}

fn use_everything(fake: &Fake, artifact: &Arc<Artifact>) -> Result<usize> {
    let owner = Device::cuda(0)?;
    // SAFETY: `owner` outlives it.
    let device = unsafe { Device::borrow_cuda(owner.cuda_context().unwrap())? };
    let (stream, program) = (device.stream()?, device.load(artifact.clone())?);
    let kernel = program.kernel("second::touch")?;
    // SAFETY: `stream` outlives it.
    let borrowed = unsafe { device.borrow_stream(stream.cuda_stream().unwrap())? };
    let mut keep = Vec::new();
    fill_both_ways(&stream, &mut keep, 1u8)?;
    fill_both_ways(&stream, &mut keep, 1u16)?;
    fill_both_ways(&stream, &mut keep, 1u64)?;

    let mut scratch = stream.scratch::<f32, 1>([8])?;
    stream.fill(&mut scratch.view_mut(), 1.0)?;

    let start = stream.record()?;
    let mut data = stream.upload(&[1f32; 16])?;
    let mut matrix = stream.zeros::<f32, 2>([4, 4])?;
    stream.copy(&mut matrix, &data.view().reshape([4, 4])?.transpose())?;
    TensorMap::new(&device, matrix.view(), [4, 4], TensorMapOptions::default())?;
    // SAFETY: the kernel does nothing.
    unsafe { kernel.launch(&borrowed, Grid::new(1, 32), &[data.view_mut().raw().into()])? };
    let mut pinned = device.pinned::<f32>(16)?;
    stream.read_async(&mut pinned, &data)?;
    borrowed.write_async(&mut data, &mut pinned)?;
    pinned.as_slice()?;
    // SAFETY: it is all of the pinned memory, and the function reads one element.
    unsafe {
        let args = [data.view(), View::from_raw(pinned.address(), [16], [1])?];
        program.entry("peek")?.call(&stream, &args.each_ref().map(|it| it.raw().into()))?;
    }
    let end = stream.record()?;
    borrowed.wait(&end)?;
    end.is_done()?;
    end.since(&start)?;
    stream.download(&matrix)?;
    data.free()?;
    Ok(fake.call_count())
}

fn use_command_buffers(fake: &Fake, artifact: &Arc<Artifact>) -> Result<usize> {
    let device = Device::cuda(0)?;
    let (stream, kernel) = (device.stream()?, device.load(artifact.clone())?.kernel("second::touch")?);
    let mut data = stream.zeros::<f32, 1>([4])?;
    let splitting = CustomCall::new("splitting", Platform::Cuda, |_, _| Ok(()));
    let mut record = || {
        // SAFETY: the kernel does nothing.
        unsafe { kernel.launch(&stream, Grid::new(1, 32), &[data.view_mut().raw().into()])? };
        splitting.call(&stream, &[])?;
        splitting.clone().recordable().call(&stream, &[])?;
        stream.fill(&mut data, 1.0)
    };
    let mut commands = stream.capture(&mut record)?;
    commands.update(record)?;
    drop((data, kernel));
    commands.replay(&stream)?;
    device.synchronize()?;
    Ok(fake.call_count())
}

fn launch_error(fake: &Fake, status: Status) -> Error {
    let device = Device::cuda(0).unwrap();
    let (stream, kernel) = (device.stream().unwrap(), device.load(nested()).unwrap().kernel("first::touch").unwrap());
    let mut data = stream.zeros::<f32, 1>([4]).unwrap();
    fake.fail(0, usize::from(status != Status::OK), status);
    // SAFETY: the kernel does nothing.
    unsafe { kernel.launch(&stream, Grid::new(3, 64), &[data.view_mut().raw().into()]) }.unwrap_err()
}

#[test]
fn each_call_fails_in_each_program_that_does_not_check_its_results() {
    with_driver(&[], |fake| {
        let (files, mut skipped) = (mlir_files("cases/run"), Vec::new());
        for file in &files {
            let (source, mut output) = (read_source(file), io::sink());
            let artifact = compile(&source);
            // A program may check what its kernels have computed, and the fake's compute nothing.
            let outcome = run_main(fake, &artifact, &mut output);
            if outcome.is_err_and(|error| error.status() == Status::CHECK_FAILED) {
                skipped.push(source.name().to_owned());
                continue;
            }
            fake.fail_each_call(source.name(), &|| run_main(fake, &artifact, &mut io::sink()));
        }
        assert!(skipped.len() <= files.len() / 4, "too many check their own results: {skipped:?}");
    });
}

#[test]
fn each_call_fails_in_loops_helpers_and_the_direct_api() {
    with_driver(&[], |fake| {
        let artifact = nested();
        let program = fake.fail_each_call("nested.mlir", &|| run_main(fake, &artifact, &mut io::sink()));
        assert_eq!(program.calls.iter().filter(|name| *name == "cuLaunchKernelEx").count(), 9);
        let direct = fake.fail_each_call("the direct API", &|| use_everything(fake, &artifact));
        let graphs = fake.fail_each_call("command buffers", &|| use_command_buffers(fake, &artifact));
        let clusters = fake.fail_each_call("the largest cluster", &|| clusters::ask(fake));
        let failed: BTreeSet<String> =
            program.calls.into_iter().chain(clusters.calls).chain(direct.calls).chain(graphs.calls).collect();
        assert_eq!(failed, direct.functions, "each function of the driver has failed once");
    });
}

#[test]
fn the_first_failure_ends_host_code_and_names_its_line() {
    with_driver(&[], |fake| {
        let artifact = nested();
        run_main(fake, &artifact, &mut io::sink()).unwrap();
        let calls = fake.report().calls;
        let (sixth, _) = calls.iter().enumerate().filter(|(_, name)| *name == "cuLaunchKernelEx").nth(5).unwrap();
        fake.fail(sixth, 1, Status::STREAM_CAPTURE_INVALIDATED);
        let mut printed = Vec::new();
        let error = run_main(fake, &artifact, &mut printed).unwrap_err();
        assert_eq!((error.kernel(), error.location().map(|at| at.line)), (Some("touch"), Some(15)), "{error}");
        assert_eq!(printed, b"2\n");
        assert_eq!(fake.report().calls.iter().filter(|name| *name == "cuLaunchKernelEx").count(), 6);
    });
}

#[test]
fn output_that_fails_at_any_point_leaks_nothing() {
    /// Takes this many writes and flushes, and is then a closed pipe.
    struct Closing(usize);

    impl Write for Closing {
        fn write(&mut self, data: &[u8]) -> io::Result<usize> {
            self.flush().map(|()| data.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            self.0 = self.0.checked_sub(1).ok_or(io::ErrorKind::BrokenPipe)?;
            Ok(())
        }
    }

    with_driver(&[], |fake| {
        let (artifact, mut open) = (nested(), Closing(usize::MAX));
        run_main(fake, &artifact, &mut open).unwrap();
        for allowed in 0..usize::MAX - open.0 {
            let error = run_main(fake, &artifact, &mut Closing(allowed)).unwrap_err();
            assert_eq!((error.status(), error.io_kind()), (Status::OUTPUT_FAILED, Some(io::ErrorKind::BrokenPipe)));
            assert_eq!(fake.report().problems, [""; 0], "after {allowed} writes");
        }
    });
}

#[test]
fn host_code_gets_no_device_memory_to_load_from() {
    with_driver(&[], |_| {
        let stream = Device::cuda(0).unwrap().stream().unwrap();
        let (peek, data) = (stream.device().load(nested()).unwrap().entry("peek").unwrap(), stream.upload(&[0f32; 2]));
        let data = data.unwrap();
        // SAFETY: the fake's device memory is the host's.
        let error = unsafe { peek.call(&stream, &[data.view().raw().into(); 2]) }.unwrap_err();
        assert!(error.message().contains("argument 1 (`loaded`): it is device memory"), "{error}");
    });
}

#[test]
fn the_checks_notice_a_leak() {
    with_driver(&[], |fake| {
        let before = heap::live_bytes();
        std::mem::forget(Device::cuda(0).unwrap().stream().unwrap());
        assert!(heap::live_bytes() > before);
        assert_eq!(fake.report().problems, ["a PinnedMemory leaked", "a Stream leaked", "a context retain leaked"]);
    });
}

#[test]
fn an_error_has_the_status_the_kernel_the_launch_and_a_remedy() {
    with_driver(&[], |fake| {
        let text = launch_error(fake, Status::STREAM_CAPTURE_INVALIDATED).to_string();
        for part in
            ["kernel `touch`", "STREAM_CAPTURE_INVALIDATED (901)", "grid 3x1x1, block 64x1x1", "end the capture"]
        {
            assert!(text.contains(part), "no `{part}` in:\n{text}");
        }
    });
}

#[test]
fn a_status_newer_than_our_list_passes_through() {
    with_driver(&[], |fake| {
        let error = launch_error(fake, Status::from_code(1234));
        assert_eq!((error.status().code(), error.status().name()), (1234, None));
        assert!(error.to_string().contains("(1234)"), "{error}");
    });
}

#[test]
fn a_missing_function_fails_only_what_needs_it() {
    with_driver(&["cuLaunchKernelEx", "cuGetErrorString"], |fake| {
        let error = launch_error(fake, Status::OK);
        assert_eq!((error.status(), error.kind()), (Status::NO_DRIVER, ErrorKind::Environment));
        assert!(error.message().contains("cuLaunchKernelEx") && error.remedy().unwrap().contains("update"), "{error}");
        assert_eq!(run_main(fake, &nested(), &mut io::sink()).unwrap_err().status(), Status::NO_DRIVER);
        let too_large = Device::cuda(0).unwrap().pinned::<u8>(1 << 40).unwrap_err();
        assert_eq!(too_large.status(), Status::OUT_OF_MEMORY);
        assert_eq!(fake.report().problems, [""; 0]);
    });
}

#[test]
fn a_library_that_is_no_driver_is_an_error() {
    with_driver(&["cuInit"], |_| assert_eq!(Device::cuda(0).unwrap_err().status(), Status::NO_DRIVER));
}

#[test]
fn no_device_is_an_error() {
    with_driver(&[], |fake| {
        assert_eq!(Device::cuda(1).unwrap_err().status(), Status::INVALID_DEVICE);
        fake.set_device_count(0);
        let error = Device::cuda(0).unwrap_err();
        assert!(error.status() == Status::NO_DEVICE && error.remedy().is_some(), "{error}");
        assert_eq!(DriverInfo::query().unwrap_err().status(), Status::NO_DEVICE);
    });
}

#[test]
fn a_launch_allocates_nothing_and_an_empty_grid_calls_nothing() {
    with_driver(&[], |fake| {
        let device = Device::cuda(0).unwrap();
        let (stream, kernel) =
            (device.stream().unwrap(), device.load(nested()).unwrap().kernel("first::touch").unwrap());
        let mut data = stream.zeros::<f32, 1>([4]).unwrap();
        // SAFETY: the kernel does nothing.
        let mut launch = |blocks: usize| unsafe {
            kernel.launch(&stream, Grid::new(blocks, 32).cluster(2), &[data.view_mut().raw().into()]).unwrap();
        };
        let calls = fake.call_count();
        launch(0);
        assert_eq!(fake.call_count(), calls);
        let allocations = heap::allocations();
        launch(2);
        assert_eq!(heap::allocations(), allocations);
    });
}

#[test]
fn host_memory_is_not_registered_where_kernels_would_see_it_elsewhere() {
    with_driver(&[], |fake| {
        // SAFETY: the test has this process to itself.
        unsafe { std::env::set_var("FAKE_DRIVER_MOVES_HOST_MEMORY", "1") };
        let error = run_main(fake, &nested(), &mut io::sink()).unwrap_err();
        assert!(error.status() == Status::NOT_SUPPORTED && error.to_string().contains("host's address"), "{error}");
    });
}

#[test]
fn a_driver_before_580_gets_ptx_that_it_reads() {
    with_driver(&[], |fake| {
        // SAFETY: the test has this process to itself.
        unsafe { std::env::set_var("FAKE_DRIVER_IS_OLD", "1") };
        let artifact = nested();
        assert!(artifact.modules.iter().all(|module| module.cubin.is_some() && !module.ptx.contains(".version 8.4")));
        run_main(fake, &artifact, &mut io::sink()).unwrap();
    });
}

#[test]
fn no_stream_keeps_scratch_memory() {
    with_driver(&[], |fake| {
        let device = Device::cuda(0).unwrap();
        let streams = [(); 8].map(|()| device.stream().unwrap());
        streams.iter().for_each(|stream| drop(stream.scratch::<u8, 1>([1 << 20]).unwrap()));
        let held = fake.report().problems;
        assert!(held.contains(&"a Pool leaked".into()) && !held.contains(&"a DeviceMemory leaked".into()), "{held:?}");
    });
}

#[test]
fn the_stream_of_each_thread_is_a_stream_of_its_own() {
    const LEGACY: usize = 1;
    const PER_THREAD: usize = 2;
    with_driver(&[], |_| {
        let queues = mosaic_interop::Queues::at(mosaic_interop::Place::Gpu(0)).unwrap();
        // SAFETY: the driver always has these two.
        let find = |handle| std::ptr::from_ref(unsafe { queues.stream(handle) }.unwrap().0) as usize;
        let elsewhere = |handle| std::thread::scope(|scope| scope.spawn(|| find(handle)).join().unwrap());
        assert_eq!([find(LEGACY), find(PER_THREAD)], [elsewhere(LEGACY), find(PER_THREAD)]);
        assert_ne!(find(PER_THREAD), elsewhere(PER_THREAD));
    });
}

#[test]
fn the_tensor_map_of_a_small_tensor_is_mended_for_drivers_that_need_it() {
    with_driver(&[], |_| {
        let device = Device::cuda(0).unwrap();
        let buffer = device.stream().unwrap().zeros::<u8, 2>([1024, 256]).unwrap();
        let is_mended = |rows: usize, columns: usize| {
            let view = buffer.view().slice(0, ..rows).unwrap().slice(1, ..columns).unwrap();
            let map = format!("{:?}", TensorMap::new(&device, view, [8, 16], TensorMapOptions::default()).unwrap());
            let starts_with = |second: u32| map.contains(&format!("[{0}, {second}, {0}, ", u32::MAX));
            assert_ne!(starts_with(!(1 << 21)), starts_with(u32::MAX), "{map}");
            starts_with(!(1 << 21))
        };
        // What counts is the distance from the first byte to the last.
        assert_eq!(
            [is_mended(8, 16), is_mended(512, 255), is_mended(512, 256), is_mended(513, 16)],
            [true, true, false, false]
        );
        // SAFETY: this process runs no other test.
        unsafe { std::env::set_var("FAKE_DRIVER_IS_NEW", "1") };
        assert!(!is_mended(8, 16));
    });
}
