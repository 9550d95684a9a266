//! Barriers, pipelines and the scheduler.

use mosaic::prelude::*;

use super::super::load;
use super::{Matrix, check, label};

#[test]
fn warpgroups_meet_at_a_named_barrier() {
    #[device]
    fn body(x: &Matrix<i32>, y: &mut Matrix<i32>) {
        let (tile, stored) = (SharedTile::new([16, 32]), NamedBarrier::new(2, 8));
        if warpgroup::index() == 0 {
            warpgroup::set_registers(64);
            tile.store(x.load_tile(warpgroup::tile([16, 32]), (0, 0)));
            warpgroup::sync();
            stored.arrive();
        } else {
            stored.sync();
            y.store_tile((0, 0), tile.load(Scope::Warpgroup));
        }
    }
    check([1, 256], [[16, 32]; 2], body, label);
}

#[test]
fn barriers_go_through_phases() {
    #[device]
    fn body(x: &Matrix<i32>, y: &mut Matrix<i32>) {
        let (tile, turns, read) = (SharedTile::new([1, 32]), Barriers::new(2, 1), Barrier::new(cluster::size()));
        for row in 0..x.dim(0) {
            let origin = (cluster::rank() * x.dim(0) + row, 0);
            if warp::index() == 0 {
                read.wait(row % 2 == 0);
                tile.store(x.load_tile(warp::tile([1, 32]), (row, 0)));
                turns.at(row).arrive();
            } else {
                turns.at(row).wait(row / 2 % 2 == 1);
                y.store_tile(origin, tile.load(Scope::Warp));
                read.arrive_in_cluster();
            }
        }
    }
    check([2, 64], [[7, 32], [14, 32]], body, |row, column| label(row % 7, column));
}

#[test]
fn a_pipeline_carries_what_the_producer_computes() {
    #[device]
    fn body(x: &Matrix<i32>, y: &mut Matrix<i32>) {
        let (loaded, computed) = (Stages::new(3, [1, 32]), Stages::new(3, [1, 32]));
        let pipeline = Pipeline::new(3, Scope::Warp, 1);
        if warp::index() == 0 {
            let producer = pipeline.producer();
            for row in 0..x.dim(0) {
                let slot = producer.acquire();
                tma::load(Scope::Warp, loaded.stage(slot.stage()), x, (row, 0), slot.barrier());
                computed.stage(slot.stage()).store(Tile::full(warp::tile([1, 32]), row as i32));
                slot.commit();
            }
        } else {
            let consumer = pipeline.consumer();
            for pair in 0..x.dim(0) / 2 {
                let (first, second) = (consumer.wait(), consumer.wait());
                let sum = loaded.stage(first).load(Scope::Warp) + computed.stage(second).load(Scope::Warp);
                consumer.release();
                consumer.release();
                y.store_tile((pair, 0), sum);
            }
        }
    }
    check([1, 64], [[10, 32], [5, 32]], body, |pair, column| label(2 * pair, column) + 2 * pair as i32 + 1);
}

#[test]
fn the_scheduler_gives_out_each_tile_once() {
    #[kernel(threads = 1, cluster = blocks)]
    fn visit(#[comptime] blocks: usize, matrix: [usize; 2], visits: &mut Matrix<u32>, rounds: &mut Tensor<u32>) {
        let tiles = Scheduler::new(matrix, [4, 8]).in_bands(4);
        rounds[block::index()] = tiles.rounds();
        for (row, column) in tiles {
            assert!(row % 4 == 0 && column % 8 == 0 && row / 4 % blocks == cluster::rank());
            visits.atomic_add((row / 4, column / 8), 1);
        }
    }
    for blocks in [1, 2] {
        let (stream, kernel) = load(visit(blocks));
        for (matrix, clusters) in [([41usize, 50usize], 3), ([1, 1], 4), ([16, 64], 1), ([0, 9], 2), ([9, 0], 2)] {
            let counts = [matrix[0].div_ceil(4).next_multiple_of(blocks), matrix[1].div_ceil(8)];
            let (mut visits, mut rounds) = (stream.zeros(counts).unwrap(), stream.zeros([clusters * blocks]).unwrap());
            kernel.launch(&stream, Grid::new(clusters * blocks, 1), (matrix, &mut visits, &mut rounds)).unwrap();
            assert_eq!(stream.download(&visits).unwrap(), vec![1; counts[0] * counts[1]]);
            let rounds = stream.download(&rounds).unwrap();
            assert!(rounds.iter().all(|own| rounds[0] - own <= 1), "{rounds:?}");
        }
    }
}

#[test]
fn the_scheduler_covers_layers_with_square_clusters() {
    #[kernel(threads = 1, cluster = [2, 2])]
    fn visit(visits: &mut Tensor<u32, 3>) {
        let tiles = Scheduler::new([val(5), val(3)], [1, 1]).in_layers(visits.dim(0) as u32);
        for round in 0..tiles.rounds() {
            let (row, column) = tiles.origin(round);
            visits.atomic_add([tiles.layer(round) as usize, row, column], 1);
        }
    }
    let (stream, kernel) = load(visit);
    let mut visits = stream.zeros([3, 6, 4]).unwrap();
    kernel.launch(&stream, Grid::new([10, 2], 1), (&mut visits,)).unwrap();
    assert_eq!(stream.download(&visits).unwrap(), [1; 72]);
}

#[test]
fn the_scheduler_walks_in_bands() {
    let body = |_: &Matrix<i32>, y: &mut Matrix<i32>| {
        let tiles = Scheduler::new(y.shape(), [1, 1]).in_bands(2);
        for round in 0..9 {
            y.store_tile(tiles.origin(val(round)), Tile::full(warp::tile([1, 1]), round as i32));
        }
    };
    check([1, 32], [[1, 1], [3, 3]], body, |row, column| [[0, 2, 4], [1, 3, 5], [6, 7, 8]][row][column]);
}
