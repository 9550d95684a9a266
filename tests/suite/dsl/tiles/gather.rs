//! What the warps of a cluster work out together.

use mosaic::prelude::*;

use super::{Matrix, check, label, run, table};

/// In each round, every warp adds up what all warps have in a row of `x`, weighted by their numbers.
#[device]
fn weigh_rounds(x: &Matrix<i32>, y: &mut Matrix<i64>) {
    let own = cluster::rank() * Scope::Block.warps() + warp::index();
    for round in 0..x.dim(0) {
        let value = x.load_tile(warp::tile([1, 1]), (round, own)).to_scalar() as i64;
        let all = cluster::gather((Tile::<i64>::iota(warp::tile([2, 1]), 0) + 1) * value);
        let [values, doubled] = [0, 1].map(|row| all.slice([1, all.shape().columns], [row, 0]));
        y.store_tile((round, own), (doubled + values * Tile::iota(values.shape(), 1)).row_sum());
    }
}

#[test]
fn a_gather_can_run_again_and_again() {
    for (blocks, warps) in [(1, 1), (1, 6), (2, 1), (3, 2), (8, 8)] {
        let shape = [5, blocks * warps];
        let weighed =
            |round, _| (0..shape[1]).map(|warp| i64::from(label(round, warp)) * (2 + warp as i64)).sum::<i64>();
        assert_eq!(run([blocks, 32 * warps], (shape, label), shape, weigh_rounds).unwrap(), table(shape, weighed));
    }
}

#[device]
fn reduce_all(x: &Matrix<i32>, y: &mut Matrix<i32>) {
    let value = x[(cluster::rank(), thread::index())];
    y[(thread::global_index(), 0)] = cluster::sum(value);
    cluster::sync();
    y[(thread::global_index(), 1)] = cluster::min(-value);
    y[(thread::global_index(), 2)] = cluster::max(value);
}

#[test]
fn every_thread_gets_the_reductions_of_a_cluster() {
    let expected = [table([4, 64], label).into_iter().sum(), -label(3, 63), label(3, 63)];
    assert_eq!(run([4, 64], ([4, 64], label), [256, 3], reduce_all).unwrap(), expected.repeat(256));
}

#[device]
fn in_one_warp(_: &Matrix<i32>, y: &mut Matrix<i32>) {
    if warp::index() == 0 {
        y[(0, 0)] = cluster::sum(1);
    }
}

#[test]
fn a_gather_that_some_warps_skip_is_refused() {
    let error = run([1, 64], ([1, 1], label), [1, 1], in_one_warp).unwrap_err().to_string();
    assert!(error.contains("a whole block must run `mosaic.gather`"), "{error}");
}

#[test]
fn a_gather_takes_what_each_warps_own_loop_has_left() {
    check([1, 128], [[1, 4]; 2], gather_prefixes, |_, warp| (0..=warp).map(|column| label(0, column)).sum());
}

#[device]
fn gather_prefixes(x: &Matrix<i32>, y: &mut Matrix<i32>) {
    let mut sum = Tile::zeros(warp::tile([1, 1]));
    for column in 0..warp::index() + 1 {
        sum += x.load_tile_or(warp::tile([1, 1]), (0, column), 0);
    }
    let all = cluster::gather(sum);
    if warp::index() == 0 {
        y.store_tile((0, 0), all);
    }
}
