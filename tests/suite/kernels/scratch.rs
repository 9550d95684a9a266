//! The temporary memory that split kernels use.

use mosaic::prelude::*;

use crate::support;

fn address(stream: &Stream, count: usize) -> u64 {
    stream.scratch::<f32, 1>([count]).unwrap().view_mut().address()
}

#[test]
fn a_stream_lends_the_same_memory_again_but_never_twice_at_once() {
    let stream = support::stream();
    let first = address(&stream, 1000);
    assert_eq!(address(&stream, 10), first);
    assert_ne!(address(&stream.device().stream().unwrap(), 10), first);
    let _held = stream.scratch::<f32, 1>([10]).unwrap();
    assert_ne!(address(&stream, 10), first);
}

#[test]
fn a_recording_keeps_memory_of_its_own() {
    let stream = support::stream();
    let (outside, mut out) = (address(&stream, 64), stream.zeros::<u32, 1>([64]).unwrap());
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
