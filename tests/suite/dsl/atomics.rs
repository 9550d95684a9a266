//! Atomics with an ordering and a scope, and the grid's barrier.

use mosaic::Status;
use mosaic::dsl::MemoryOrder::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use mosaic::prelude::*;
use mosaic::runtime::Arg;
use mosaic::runtime::SimOptions;

use super::{compare, load, ptx};

fn simulator() -> (Stream, Engine) {
    let device = Device::simulator(SimOptions::default());
    (device.stream().unwrap(), Engine::new(&device))
}

#[kernel]
fn contend(
    #[comptime] (scope, order): (MemoryScope, MemoryOrder),
    ints: &mut Tensor<i64, 2>,
    floats: &mut Tensor<f32>,
) {
    let i = thread::global_index() as i64;
    let ticket = ints.atomic((0, 0), scope).fetch_add(1, order);
    ints.atomic((0, 1), scope).fetch_add(ticket, order);
    ints.atomic((0, 2), scope).fetch_max(i - 100, order);
    ints.atomic((0, 3), scope).fetch_min(-i, order);
    ints.atomic((0, 4), scope).fetch_or(1 << (i % 7), order);
    ints.atomic((1, 0), scope).fetch_and(!(1 << (i % 3)), order);
    ints.atomic((1, 1), scope).fetch_xor(i + 1, order);
    if ints.atomic((1, 2), scope).compare_swap(0, 9, order) == 0 && ints.atomic((1, 3), scope).swap(4, order) == 5 {
        ints.atomic((1, 4), scope).fetch_add(1, order);
    }
    floats.atomic(0, scope).fetch_add(0.5, order);
    floats.atomic(1, scope).fetch_max(i as f32, order);
    floats.atomic(2, scope).fetch_min(-i as f32, order);
    floats.atomic(3, scope).swap(2.5, order);
}

#[test]
fn each_update_at_each_scope() {
    for (scope, order, blocks) in [
        (MemoryScope::Block, Relaxed, 1),
        (MemoryScope::Cluster, Acquire, 1),
        (MemoryScope::Device, SeqCst, 2),
        (MemoryScope::System, AcqRel, 2),
    ] {
        let (stream, kernel) = load(contend((scope, order)));
        let mut ints = stream.upload(&[0, 0, -500, 0, 0, 255, 0, 0, 5, 0]).unwrap().reshape([2, 5]).unwrap();
        let mut floats = stream.zeros([4]).unwrap();
        kernel.launch(&stream, Grid::new(blocks, 64 / blocks), (&mut ints, &mut floats)).unwrap();
        assert_eq!(stream.download(&ints).unwrap(), [64, 2016, -37, -63, 127, 248, 64, 9, 4, 1], "{scope:?}");
        assert_eq!(stream.download(&floats).unwrap(), [32.0, 63.0, -63.0, 2.5], "{scope:?}");
    }
    let text = ptx(contend((MemoryScope::System, AcqRel)));
    assert!(text.contains("atom.acq_rel.sys.global.cas") && !text.contains("atom.global"), "{text}");
}

#[test]
fn a_lock_in_shared_memory() {
    #[device]
    fn count(_block: u32, value: u32) -> u32 {
        let mut cells = Shared::<u32, 2>::new([2, 2]);
        (cells[(0, 0)], cells[(1, 1)]) = (0, 0);
        block::sync();
        let lock = cells.atomic((1, 1), MemoryScope::Block);
        while lock.compare_swap(0, 1, Acquire) != 0 {}
        cells[(0, 0)] += value;
        lock.store(0, Release);
        block::sync();
        cells[(0, 0)]
    }
    compare((vec![0], (0..40).collect()), |_, _| 780, count);
}

/// Block 1 passes a number to block 0.
#[kernel]
fn message(#[comptime] (scope, orders, fences): (MemoryScope, [MemoryOrder; 2], bool), cells: &mut Tensor<u32>) {
    let flag = cells.atomic(0, scope);
    if block::index() == 1 {
        cells[1] = 42;
        if fences {
            scope.fence(Release);
        }
        flag.store(1, orders[0]);
    } else {
        while flag.load(orders[1]) == 0 {}
        if fences {
            scope.fence(Acquire);
        }
        cells[2] = cells[1];
    }
}

#[test]
fn a_message_needs_a_release_and_an_acquire_in_a_scope_that_holds_both_threads() {
    let device = MemoryScope::Device;
    for way in
        [(device, [Release, Acquire], false), (MemoryScope::System, [SeqCst; 2], false), (device, [Relaxed; 2], true)]
    {
        let (stream, kernel) = load(message(way));
        let mut cells = stream.zeros([3]).unwrap();
        kernel.launch(&stream, Grid::new(2, 1), (&mut cells,)).unwrap();
        assert_eq!(stream.download(&cells).unwrap(), [1, 42, 42]);
    }
    let text = ptx(message((device, [Release, Acquire], false)));
    assert!(text.contains("st.release.gpu.global") && text.contains("ld.acquire.gpu.global"), "{text}");

    let (stream, engine) = simulator();
    for (scope, orders, remedy) in [
        (device, [Relaxed, Acquire], "its own part"),
        (device, [Release, Relaxed], "its own part"),
        (MemoryScope::Block, [Release, Acquire], "a scope that holds both"),
    ] {
        let (kernel, mut cells) = (engine.load(message((scope, orders, false))).unwrap(), stream.zeros([3]).unwrap());
        kernel.launch(&stream, Grid::new(2, 1), (&mut cells,)).unwrap();
        let error = stream.synchronize().unwrap_err();
        assert!(error.status() == Status::DATA_RACE && format!("{error:?}").contains(remedy), "{error:?}");
    }
}

#[test]
fn an_order_that_means_nothing_is_refused() {
    for (orders, reason) in
        [([Acquire; 2], "a store cannot be `Acquire`"), ([Release; 2], "a load cannot be `Release`")]
    {
        let error = message((MemoryScope::Device, orders, false)).mlir().unwrap_err();
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[test]
fn matching_lanes() {
    let peers =
        |t: u32| (0..32).filter(|lane| (t / 32 * 32 + lane).pow(2) % 7 == t * t % 7).map(|lane| 1 << lane).sum();
    let inputs = || (vec![0u32], Vec::from_iter(0..64u32));
    compare::<_, _, u32>(inputs(), |_, t| peers(t), |_, t| warp::match_any((t * t % 7).cast::<i8>() - 3));
    compare::<_, _, u32>(inputs(), |_, t| peers(t), |_, t| warp::match_any((t * t % 7).cast::<u64>() << 40));
}

/// In each round, each element becomes the sum of itself and one from another block.
#[kernel]
fn rotate(rounds: u32, fails_in: u32, x: &mut Tensor<u32>, barrier: &mut GridBarrier) {
    let [column, row, _] = thread::global_index_xyz();
    let i = row * grid::threads() + column;
    for round in 0..rounds {
        assert!(round != fails_in || i != 0, "round {round} fails");
        let other = x[(i + 45) % x.len()];
        barrier.sync();
        x[i] += other;
        barrier.sync();
    }
}

#[test]
fn the_grids_barrier() {
    let (stream, kernel) = load(rotate);
    let (grid, mut counter) = (Grid::new([3, 2], [16, 2]), stream.upload(&[77u32]).unwrap());
    let mut wanted = Vec::from_iter((0..192u32).map(|i| i * i));
    let [mut x, mut spoilt] = [(); 2].map(|()| stream.upload(&wanted).unwrap());

    let error = kernel.launch(&stream, grid, (3, 9, &mut x, &mut counter)).unwrap_err();
    assert!(error.to_string().contains("this launch is not cooperative"), "{error}");
    kernel.launch(&stream, grid.cooperative(), (3, 1, &mut spoilt, &mut counter)).unwrap();
    assert!(stream.synchronize().unwrap_err().to_string().contains("round 1 fails"));

    kernel.launch(&stream, grid.cooperative(), (3, 9, &mut x, &mut counter)).unwrap();
    // Python, C and the command line launch in this way.
    stream.fill(&mut counter, (1 << 31) - 2).unwrap();
    let (mut own, mut stale) = (x.view_mut(), counter.view_mut());
    let args = [Arg::scalar(3u32), Arg::scalar(9u32), own.raw().into(), stale.raw().into()];
    // SAFETY: it is a traced kernel.
    unsafe { kernel.untyped().launch(&stream, grid.cooperative(), &args) }.unwrap();
    for _ in 0..6 {
        wanted = (0..192).map(|i| wanted[i] + wanted[(i + 45) % 192]).collect();
    }
    assert_eq!(stream.download(&x).unwrap(), wanted);
}
