//! The temporary memory that split kernels use.

use mosaic::prelude::*;

use crate::support;

fn address(stream: &Stream, count: usize) -> u64 {
    stream.scratch::<f32, 1>([count], 0).unwrap().views().0.address()
}

#[test]
fn a_stream_lends_the_same_memory_again_but_never_twice_at_once() {
    let stream = support::stream();
    let first = address(&stream, 1000);
    assert_eq!(address(&stream, 10), first);
    assert_ne!(address(&stream.device().stream().unwrap(), 10), first);
    let _held = stream.scratch::<f32, 1>([10], 0).unwrap();
    assert_ne!(address(&stream, 10), first);
}

#[test]
fn counters_start_at_zero_as_they_grow() {
    let stream = support::stream();
    for count in [0, 3, 100_000] {
        let mut scratch = stream.scratch::<u8, 2>([count, 2], count).unwrap();
        let (mut values, counters) = scratch.views();
        stream.fill(&mut values, 7).unwrap();
        assert_eq!(stream.download(&counters).unwrap(), vec![0; count]);
    }
}

#[test]
fn a_recording_keeps_memory_of_its_own() {
    let stream = support::stream();
    let (outside, mut out) = (address(&stream, 64), stream.zeros::<u32, 1>([64]).unwrap());
    let commands = stream
        .capture(|| {
            let mut scratch = stream.scratch::<u32, 1>([32], 32)?;
            let (mut values, counters) = scratch.views();
            assert_ne!(values.address(), outside);
            stream.fill(&mut values, 5)?;
            stream.copy(&mut out.view_mut().slice(0, ..32)?, &values)?;
            stream.copy(&mut out.view_mut().slice(0, 32..)?, &counters)
        })
        .unwrap();
    stream.fill(&mut out, 1).unwrap();
    commands.replay(&stream).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [[5; 32], [0; 32]].concat());
}
