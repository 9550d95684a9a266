//! The temporary memory that split kernels use.

use mosaic::prelude::*;

use crate::support;

fn address(stream: &Stream, count: usize) -> u64 {
    stream.scratch::<f32, 1>([count]).unwrap().view_mut().address()
}

#[test]
fn no_memory_is_lent_twice_at_once() {
    let stream = support::stream();
    let mut held = stream.scratch::<f32, 1>([10]).unwrap();
    assert_ne!(address(&stream, 10), held.view_mut().address());
}

#[test]
fn another_allocator_serves_one_stream_during_one_call() {
    let stream = support::stream();
    let (other, memory) = (stream.device().stream().unwrap(), stream.zeros::<f32, 1>([10]).unwrap());
    let lent = memory.view().address();
    let allocate = move |bytes| {
        assert_eq!(bytes, 40);
        Ok(lent)
    };
    let (sender, freed) = std::sync::mpsc::channel();
    let free = move |address, bytes| sender.send((address, bytes)).unwrap();
    // SAFETY: no work is submitted.
    let inside =
        unsafe { stream.with_scratch_allocator(allocate, free, || [&stream, &other].map(|it| address(it, 10))) };
    assert_eq!(freed.try_iter().collect::<Vec<_>>(), [(lent, 40)]);
    assert_eq!([inside[0], inside[1], address(&stream, 10)].map(|address| address == lent), [true, false, false]);
}

/// Together they need far more than the GPU has.
#[test]
#[ignore = "needs a GPU"]
fn streams_share_their_scratch_memory() {
    let device = Device::from_env().unwrap();
    for stream in &[(); 48].map(|()| device.stream().unwrap()) {
        let mut scratch = stream.scratch::<u8, 1>([device.info().memory_bytes / 16]).unwrap();
        stream.fill(&mut scratch.view_mut(), 7).unwrap();
        assert_eq!(stream.download(&scratch.view_mut().slice(0, ..2).unwrap()).unwrap(), [7; 2]);
    }
}

#[test]
fn a_recording_keeps_memory_of_its_own() {
    let stream = support::stream();
    let mut held = stream.scratch::<u32, 1>([64]).unwrap();
    let (outside, mut out) = (held.view_mut().address(), stream.zeros::<u32, 1>([64]).unwrap());
    let commands = stream
        .capture(|| {
            let mut scratch = stream.scratch::<u32, 1>([32])?;
            let mut values = scratch.view_mut();
            assert_ne!(values.address(), outside);
            stream.fill(&mut values, 5)?;
            stream.copy(&mut out.view_mut().slice(0, ..32)?, &values)
        })
        .unwrap();
    stream.fill(&mut out, 1).unwrap();
    commands.replay(&stream).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [[5; 32], [1; 32]].concat());
}
