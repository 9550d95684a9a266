//! Shared tiles and TMA.

use mosaic::prelude::*;

use super::{Join, Matrix, check, label};

#[test]
fn stages_and_parts_name_the_same_memory() {
    for swizzle in [Swizzle::None, Swizzle::Bytes32, Swizzle::Bytes64, Swizzle::Bytes128] {
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let (stages, copy) = (Stages::swizzled(3, [16, 64], swizzle), SharedTile::swizzled([8, 32], swizzle));
            stages.stage(1).store(x.load_tile(block::tile([16, 64]), (0, 0)));
            Scope::Block.sync();
            copy.store(stages.stage(val(stages.count() + 1)).part(copy.sizes(), (val(1), 1)).load(Scope::Block));
            tma::store(Scope::Block, copy, y, (0, 0));
        };
        check([1, 64], [[16, 64], [8, 32]], body, |row, column| label(8 + row, 32 + column));
    }
}

/// Loads a tile with TMA, and waits for it.
fn fetch(x: &Matrix<i32>, origin: (i32, i32)) -> SharedTile<i32> {
    let (tile, landed) = (SharedTile::new([8, 16]), Barrier::new(Scope::Block.warps()));
    tma::load(Scope::Block, tile, x, origin, landed);
    landed.arrive();
    landed.wait(false);
    tile
}

#[test]
fn tma_loads_zeros_outside() {
    let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| y.store_tile((0, 0), fetch(x, (-1, 4)).load(Scope::Block));
    let expected = |row, column| if (1..6).contains(&row) && column < 8 { label(row - 1, column + 4) } else { 0 };
    check([1, 64], [[5, 12], [8, 16]], body, expected);
}

#[test]
fn tma_reduces() {
    let cases: [(Reduction, Join); 6] = [
        (Reduction::Add, |a, b| a + b),
        (Reduction::Min, i32::min),
        (Reduction::Max, i32::max),
        (Reduction::And, |a, b| a & b),
        (Reduction::Or, |a, b| a | b),
        (Reduction::Xor, |a, b| a ^ b),
    ];
    let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        let tiles = [fetch(x, (0, 0)), fetch(x, (8, 0))];
        for (index, (reduction, _)) in cases.into_iter().enumerate() {
            for tile in tiles {
                tma::reduce(Scope::Block, reduction, tile, y, (8 * index, 0));
            }
        }
        tma::wait_for_stores(Scope::Block, 0);
    };
    check([1, 32], [[16, 16], [48, 16]], body, |row, column| {
        [label(row % 8, column), label(row % 8 + 8, column)].into_iter().fold(0, cases[row / 8].1)
    });
}

#[test]
fn a_multicast_reaches_every_block() {
    let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        let (tile, landed) = (SharedTile::new([16, 32]), Barrier::new(1));
        tma::multicast(Scope::Warp, Axis::X, tile, x, (0, 0), landed);
        landed.arrive();
        landed.wait(false);
        y.store_tile((cluster::rank() * 16, 0), tile.load(Scope::Warp));
    };
    check([2, 32], [[16, 32], [32, 32]], body, |row, column| label(row % 16, column));
}

#[test]
fn blocks_pass_tiles_round_a_cluster() {
    let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        assert_eq!((cluster::size(), cluster::size_xyz()), (4, [4, 1, 1]));
        let (inbox, sent, rank) = (SharedTile::new([8, 8]), Barrier::new(1), cluster::rank());
        inbox.in_block(rank + 1).store(x.load_tile(warp::tile([8, 8]), (rank * 8, 0)));
        sent.arrive_in_block(rank + 1);
        sent.wait(false);
        let received = inbox.load(Scope::Warp);
        cluster::sync();
        y.store_tile((rank * 8, 0), received * 2 + inbox.in_block(rank + 2).load(Scope::Warp));
    };
    let expected = |row, column| 2 * label((row + 24) % 32, column) + label((row + 8) % 32, column);
    check([4, 32], [[32, 8]; 2], body, expected);
}

#[kernel(threads = 32, cluster = cluster::ANY)]
fn pass_on(#[comptime] asks_for_size: bool, x: &Matrix<i32>, y: &mut Matrix<i32>) {
    let (wide, tall) = (Stages::overlaid(1, [1, 32], 1).stage(0), Stages::overlaid(2, [1, 16], 1));
    let (sent, row) = (Barrier::new(1), block::index());
    wide.in_block(cluster::rank() + 1).store(x.load_tile(warp::tile([1, 32]), (row, 0)));
    sent.arrive_in_block(cluster::rank() + 1);
    sent.wait(false);
    let blocks = if asks_for_size { val(cluster::size()) } else { cluster::blocks() };
    y.store_tile((row, 0), tall.stage(0).load(Scope::Warp) * blocks as i32);
}

#[test]
fn a_launch_may_choose_the_cluster() {
    let device = Device::from_env().unwrap();
    let (engine, stream) = (Engine::new(&device), device.stream().unwrap());
    let kernel = engine.load(pass_on(false)).unwrap();
    let x = stream.upload(&super::table([15, 32], label)).unwrap().reshape([15, 32]).unwrap();
    for blocks in [1, 3, 5] {
        let mut y = stream.zeros([15, 16]).unwrap();
        kernel.launch(&stream, Grid::new(15, 32).cluster(blocks), (&x, &mut y)).unwrap();
        let sender = |row: usize| row / blocks * blocks + (row + blocks - 1) % blocks;
        let expected = super::table([15, 16], |row, column| label(sender(row), column) * blocks as i32);
        assert_eq!(stream.download(&y).unwrap(), expected, "{blocks} blocks");
    }
    let error = engine.load(pass_on(true)).unwrap_err().to_string();
    assert!(error.contains("the launch chooses that"), "{error}");
}
