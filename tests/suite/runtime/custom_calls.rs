//! The registry of custom calls, and how they are recorded.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use mosaic::Status;
use mosaic::runtime::{Arg, Buffer, CustomCall, CustomCalls, Grid, Platform, Result, Stream, Update};

use super::{Fixture, refusal};

/// A call that launches `add`, and the number of times that its handler has run.
fn adding(f: &Fixture, platform: Platform) -> (CustomCall, Arc<AtomicUsize>) {
    let (kernel, runs) = (f.program.kernel("add").unwrap(), Arc::new(AtomicUsize::new(0)));
    let counter = runs.clone();
    let call = CustomCall::new("adding", platform, move |stream, args| {
        counter.fetch_add(1, Relaxed);
        // SAFETY: the tests pass two elements.
        unsafe { kernel.launch(stream, Grid::new(1, 2), args) }.map_err(Into::into)
    });
    (call, runs)
}

fn call_with(call: &CustomCall, stream: &Stream, data: &mut Buffer<i32>, amount: i32) -> Result<()> {
    call.call(stream, &[data.view_mut().raw().into(), Arg::scalar(amount)])
}

#[test]
fn a_call_is_recorded_under_every_pair_of_spellings() {
    const SPELLINGS: [&str; 4] = ["gpu", "cuda", "CUDA", "GPU"];
    let f = Fixture::new();
    for (registered, wanted) in SPELLINGS.into_iter().flat_map(|one| SPELLINGS.map(|other| (one, other))) {
        let (calls, (call, runs)) = (CustomCalls::new(), adding(&f, registered.parse().unwrap()));
        calls.register(call.recordable()).unwrap();
        let found = calls.find("adding", wanted.parse().unwrap()).unwrap();
        let mut data = f.stream.upload(&[0, 1]).unwrap();
        let commands = f.stream.capture(|| call_with(&found, &f.stream, &mut data, 5)).unwrap();
        (0..3).for_each(|_| commands.replay(&f.stream).unwrap());
        assert_eq!(f.stream.download(&data).unwrap(), [15, 16]);
        assert_eq!((commands.graph_count(), commands.splits().len(), runs.load(Relaxed)), (1, 0, 1));
    }
}

#[test]
fn the_registry_refuses_what_it_cannot_tell_apart() {
    let (f, calls) = (Fixture::new(), CustomCalls::new());
    refusal("rocm".parse::<Platform>(), Status::INVALID_ARGUMENT, &["unknown platform `rocm`"]);
    calls.register(adding(&f, "gpu".parse().unwrap()).0).unwrap();
    refusal(calls.register(adding(&f, "CUDA".parse().unwrap()).0), Status::INVALID_ARGUMENT, &["registered already"]);
    refusal(calls.find("adding", Platform::Host), Status::NOT_FOUND, &["for host", "`adding` for cuda"]);

    let device = f.stream.device();
    assert_eq!(calls.find_for("adding", device).unwrap().platform(), Platform::Cuda);
    calls.register(CustomCall::new("adding", "cpu".parse().unwrap(), |_, _| Ok(()))).unwrap();
    assert_eq!(calls.find_for("adding", device).unwrap().platform(), device.platform());
    assert_eq!(calls.find("adding", Platform::Host).unwrap().call(&f.stream, &[]).is_ok(), device.is_simulator());
}

#[test]
fn a_call_that_cannot_be_recorded_splits_the_graph_and_says_so() {
    let f = Fixture::new();
    let (unmarked, runs) = adding(&f, Platform::Cuda);
    let waiting = CustomCall::new("waiting", Platform::Cuda, |stream, _| Ok(stream.synchronize()?));
    let waiting = waiting.not_recordable("it waits for the stream");
    let record = |data: &mut Buffer<i32>, amount| {
        f.stream.fill(data, 1)?;
        call_with(&unmarked, &f.stream, data, amount)?;
        waiting.call(&f.stream, &[])?;
        f.add("add", Grid::new(1, 2), data, 100)
    };
    let (mut first, mut second) = (f.stream.upload(&[0; 2]).unwrap(), f.stream.upload(&[0; 2]).unwrap());
    let mut commands = f.stream.capture(|| record(&mut first, 10)).unwrap();
    let splits: Vec<_> = commands.splits().iter().map(|split| (split.graphs_before, split.to_string())).collect();
    let expected = [
        (1, "the custom call `adding` is not recorded: it was not marked recordable".to_owned()),
        (1, "the custom call `waiting` is not recorded: it waits for the stream".to_owned()),
    ];
    assert_eq!((commands.graph_count(), &splits[..], runs.load(Relaxed)), (2, &expected[..], 0));

    commands.replay(&f.stream).unwrap();
    assert_eq!(commands.update(|| record(&mut second, 20)).unwrap(), Update::InPlace);
    commands.replay(&f.stream).unwrap();
    assert_eq!((f.stream.download(&first).unwrap(), f.stream.download(&second).unwrap()), (vec![111; 2], vec![121; 2]));
    assert_eq!(runs.load(Relaxed), 2);
}

#[test]
fn a_call_that_breaks_its_promise_or_fails_is_named() {
    let f = Fixture::new();
    let lying = CustomCall::new("lying", Platform::Cuda, |stream, _| Ok(stream.synchronize()?)).recordable();
    let parts = ["`lying` is marked recordable", "`synchronize`"];
    refusal(f.stream.capture(|| lying.call(&f.stream, &[])), Status::STREAM_CAPTURE_UNSUPPORTED, &parts);

    let failing = CustomCall::new("failing", Platform::Cuda, |_, _| Err("out of ink".into()));
    let commands = f.stream.capture(|| failing.call(&f.stream, &[])).unwrap();
    refusal(commands.replay(&f.stream), Status::CUSTOM_CALL_FAILED, &["`failing`", "out of ink"]);
    f.assert_a_launch_works();
}
