//! The kernel that follows attention, and does again, slowly, each job whose result has a NaN that it may not deserve.
//! So the main loop pays nothing for two rare cases:
//!
//! - The tensor cores multiply a masked value by a weight of zero, which gives a NaN if the value is not finite. That
//!   spoils a column in every row of the job.
//! - A row whose scores are too large for a fused multiply-add is all NaNs.

use mosaic::prelude::*;

use super::config::Config;
use super::main_loop::Heads;
use super::schedule::Schedule;
use super::softmax::Softmax;
use crate::Half;

/// The queries that a warp takes at a time, and the keys of a step.
const SIDE: usize = 16;
/// The columns that it takes at a time.
const PIECE: usize = 64;

/// A warp for each job of [`attention`](super::kernel::attention), with the same arguments.
#[kernel(threads = warp::SIZE)]
pub(super) fn repair_attention<T: Half>(
    #[comptime] config: Config,
    [q, k, v]: [&Heads<T>; 3],
    out: &mut Heads<T>,
    lse: &mut Tensor<f32, 3, UnitStride>,
    scale: f32,
) {
    let head_dim = config.head_dim;
    let [wide, square, column] = [PIECE, SIDE, 1].map(|columns| warp::tile([SIDE, columns]));
    let [queries, keys, values] = [(); 3].map(|()| SharedTile::<T>::new([SIDE, PIECE]));
    let schedule = Schedule::new(config, [q.dim(0), q.dim(1), q.dim(2), k.dim(2)], val(1));
    let job = schedule.job(val(0));
    let key_head = job.head / (q.dim(1) as u32 / (k.dim(1) as u32).max(1)).max(1);
    let (zero, pieces) = (T::lit(0.0), val((head_dim / PIECE) as i32));
    grid::wait_for_previous();
    grid::start_next();

    let redo = |row: Val<i32>, offset: Val<i32>| {
        let (mut softmax, mut mixed) = (Softmax::empty(column), Tile::<f32>::zeros(wide));
        for start in (0..schedule.seen_by(row + (SIDE as i32 - 1))).step_by(SIDE) {
            let mut scores = Tile::<f32>::zeros(square);
            values.store(v.load_tile_padded(wide, (masked(job.batch), masked(key_head), start, offset), zero));
            for piece in 0..pieces {
                queries.store(q.load_tile_padded(
                    wide,
                    (masked(job.batch), masked(job.head), row, piece * PIECE as i32),
                    zero,
                ));
                keys.store(k.load_tile_padded(
                    wide,
                    (masked(job.batch), masked(key_head), start, piece * PIECE as i32),
                    zero,
                ));
                warp::sync();
                scores = Accumulator::new(scores).mma(queries, keys.transposed()).wait();
                warp::sync();
            }
            let (places, seen) = (Tile::<i32>::iota(square, 1), schedule.seen_by_each(column, row) - start);
            let scaled = (places < seen).select(scores * scale, f32::NEG_INFINITY);
            let (extended, weights, decay) = softmax.extend(scaled, val(1.0));
            (softmax, mixed) = (extended, mixed * decay);
            if start + SIDE as i32 <= schedule.seen_by(row) {
                mixed = Accumulator::new(mixed).mma(weights as T, values).wait();
            } else {
                for key in 0..val(SIDE as i32) {
                    let value = v.load_tile_padded(
                        warp::tile([1, PIECE]),
                        (masked(job.batch), masked(key_head), start + key, offset),
                        zero,
                    );
                    let weight = (places == key).select(weights, 0.0).row_sum();
                    mixed += (seen > key).select(weight * value as f32, 0.0);
                }
            }
            warp::sync();
        }
        ((mixed * softmax.reciprocal()) as T, softmax.log_sum_exp())
    };

    // Zero, unless an element of the job's first row or column is not finite.
    let probe = |#[comptime] sizes: [usize; 2], #[comptime] axis: usize| {
        let edge = out.load_tile_padded(warp::tile(sizes), (masked(job.batch), masked(job.head), job.row, 0), zero);
        (edge as f32 * 0.0).reduce(Reduction::Add, axis).to_scalar()
    };
    if probe([1, head_dim], 1) + probe([config.queries(), 1], 0) != 0.0 {
        warp::sync();
        for row in (job.row..(job.row + config.queries() as i32).min(q.dim(2) as i32)).step_by(SIDE) {
            for piece in 0..pieces {
                let (result, logarithms) = redo(row, piece * PIECE as i32);
                out.store_tile((masked(job.batch), masked(job.head), row, piece * PIECE as i32), result);
                if piece == 0 {
                    lse.store_tile((masked(job.batch), masked(job.head), row), logarithms);
                }
            }
        }
    }
}
