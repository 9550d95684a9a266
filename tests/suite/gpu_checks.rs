//! What a failed check does to the rest of its launch on a GPU. The simulator ends a launch at once.

use mosaic::prelude::*;
use mosaic::{Status, runtime};

fn gpu() -> (Stream, Engine) {
    let device = Device::cuda(0).unwrap();
    (device.stream().unwrap(), Engine::new(&device))
}

#[track_caller]
fn assert_check_failed(outcome: runtime::Result<()>) {
    let error = outcome.unwrap_err();
    assert!(error.status() == Status::CHECK_FAILED && error.message().contains("backwards"), "{error}");
}

/// Takes time in proportion to `hi - lo`, which wraps round if the check fails.
#[device]
fn churn(lo: u64, hi: u64) -> f32 {
    assert!(lo <= hi, "backwards");
    let mut value = 1.0f32;
    for _ in 0..hi - lo {
        value = value.mul_add(0.5, 0.5);
    }
    value
}

/// Each block churns, and then sends its result to the others, in one of three ways.
#[kernel(threads = 128, cluster = 4)]
fn exchange(#[comptime] way: u32, ends: &Tensor<u64, 1>, y: &mut Tensor<f32, 1>) {
    let (one, rank) = (block::tile([1, 1]), cluster::rank());
    let mut value = 0.0f32;
    for _ in 0..ends.len() * if way == 2 { 1000 } else { 1 } {
        let own = churn(1, ends[rank]);
        if way == 0 {
            value = cluster::sum(own) / 512.0;
        } else {
            let mailbox = SharedTile::new([1, 1]);
            mailbox.in_block(rank + 1).store(Tile::full(one, block::max(own)));
            cluster::sync();
            value = mailbox.load(Scope::Block).to_scalar();
            cluster::sync();
        }
    }
    y[thread::global_index()] = value;
}

#[test]
#[ignore = "needs a GPU"]
fn a_block_outlasts_what_its_cluster_sends_to_it() -> mosaic::Result<()> {
    let (stream, engine) = gpu();
    for (way, busy) in [(0, 500_000), (1, 500_000), (2, 100)] {
        let (kernel, mut y) = (engine.load(exchange(way))?, stream.zeros([8 * 128])?);
        for ends in [[0, busy, busy, 2], [busy, 0, 0, 0], [0; 4]] {
            kernel.launch(&stream, Grid::new(8, 128), (&stream.upload(&ends)?, &mut y))?;
            assert_check_failed(stream.synchronize());
        }
        kernel.launch(&stream, Grid::new(8, 128), (&stream.upload(&[9, 2, 50, 1])?, &mut y))?;
        assert_eq!(stream.download(&y)?, [1.0; 8 * 128]);
    }
    Ok(())
}

/// The first warpgroup hands each round's value to the second, between barriers that count threads.
#[kernel(threads = 256)]
fn relay(hi: u64, y: &mut Tensor<f32, 1>) {
    let mut mailbox = Shared::<f32, 1>::new([128]);
    let (full, empty, mut total) = (NamedBarrier::new(0, 8), NamedBarrier::new(1, 8), 0.0f32);
    for round in 0..val(100u32) {
        if warpgroup::index() == 0 {
            mailbox[thread::index()] = churn(1, hi) * round as f32;
            full.arrive();
            empty.sync();
        } else {
            full.sync();
            total += mailbox[255 - thread::index()];
            warpgroup::sync();
            empty.arrive();
        }
    }
    y[thread::global_index()] = total;
}

#[test]
#[ignore = "needs a GPU"]
fn no_warp_waits_at_a_counted_barrier_for_one_that_has_left() -> mosaic::Result<()> {
    let (stream, engine) = gpu();
    let (kernel, mut y) = (engine.load(relay)?, stream.zeros([500 * 256])?);
    kernel.launch(&stream, Grid::new(500, 256), (0, &mut y))?;
    assert_check_failed(stream.synchronize());
    kernel.launch(&stream, Grid::new(500, 256), (5, &mut y))?;
    assert!(stream.download(&y)? == [[0.0; 128], [4950.0; 128]].concat().repeat(500));
    Ok(())
}

/// With `together`, the threads of a block share their results.
#[kernel(threads = 64)]
fn work(#[comptime] together: bool, ends: &Tensor<u64, 1>, y: &mut Tensor<f32, 2>) {
    let own = churn(1, ends[thread::global_index()]);
    y[(block::index(), thread::index())] = if together { block::max(own) } else { own };
}

#[test]
#[ignore = "needs a GPU"]
fn a_failed_replay_leaves_no_result_and_the_next_replay_is_whole() -> mosaic::Result<()> {
    let (stream, engine) = gpu();
    // SAFETY: the stream outlives its other name, which does not know of its faults.
    let reader = unsafe { stream.device().borrow_stream(stream.cuda_stream().unwrap())? };
    for (together, blocks, failing) in [(false, 1, 1), (true, 3, 1), (false, 4096, 4096 * 64), (true, 4096, 4096 * 64)]
    {
        let (kernel, mut whole) =
            (engine.load(work(together))?, stream.upload(&vec![7.0f32; blocks * 128])?.reshape([blocks, 128])?);
        // So many rounds make each thread look whether its launch has been abandoned.
        let good = vec![if blocks < 10 { 3 << 20 } else { 2 }; blocks * 64];
        let (mut ends, mut bad) = (stream.upload(&good)?, vec![2; good.len()]);
        bad[..failing].fill(0);
        let sources = [stream.upload(&bad)?, stream.upload(&good)?];
        let commands = stream
            .capture(|| kernel.launch(&stream, Grid::new(blocks, 64), (&ends, whole.view_mut().step_by(1, 2)?)))?;
        for (source, is_good) in sources.iter().zip([false, true]) {
            reader.copy(&mut ends, source)?;
            commands.replay(&reader).or_else(|_| commands.replay(&reader))?;
            _ = reader.synchronize();
            let (written, between): (Vec<f32>, Vec<f32>) =
                reader.download(&whole)?.chunks(2).map(|it| (it[0], it[1])).unzip();
            assert!(between.iter().all(|&it| it == 7.0));
            let spoilt = if together { failing.max(64) } else { failing };
            let wrong = match is_good {
                true => written.iter().position(|&it| it != 1.0),
                false => written[..spoilt].iter().position(|it| !it.is_nan()),
            };
            assert_eq!(wrong.map(|at| (at, written[at])), None, "{:?}", (together, blocks, failing, is_good));
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn a_fault_that_nobody_has_taken_leaves_later_kernels_alone() -> mosaic::Result<()> {
    let (stream, engine) = gpu();
    let (kernel, mut first, mut second) = (engine.load(work(true))?, stream.zeros([1, 64])?, stream.zeros([1, 64])?);
    let (bad, long) = (stream.upload(&[0; 64])?, stream.upload(&[3 << 20; 64])?);
    let both = stream.capture(|| {
        kernel.launch(&stream, Grid::new(1, 64), (&bad, &mut first))?;
        kernel.launch(&stream, Grid::new(1, 64), (&long, &mut second))
    })?;
    both.replay(&stream)?;
    assert_check_failed(stream.synchronize());
    assert_eq!(stream.download(&second)?, [1.0; 64]);
    Ok(())
}
