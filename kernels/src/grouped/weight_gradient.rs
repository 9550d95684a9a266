//! `d_yᵀ · x` for each group: a product whose K is the group's rows.

use mosaic::Feature;
use mosaic::operator::{Operand, Plan, Result, VECTOR_BYTES, is_copyable};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use super::config::{LINE_BYTES, STRIPE};
use super::main_loop::accumulate;
use super::product::in_lines;
use super::schedule::{Groups, read};
use crate::Half;
use crate::epilogue::{EpilogueBuffers, ROWS, natural};

/// The rows of a stage.
const DEPTH: usize = 64;
const CONSUMERS: usize = 2;
const THREADS: usize = (CONSUMERS + 1) * warpgroup::SIZE;
const HEIGHT: usize = CONSUMERS * ROWS;

/// Every run of [`DEPTH`] adjacent rows of a matrix, as a matrix of its own. A load that hangs over the edge of one gets zeros
/// there, so a group's last stage has nothing of the next group, not even a NaN.
type Windows<T> = Tensor<T, 3, Aligned>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Config {
    width: usize,
    stages: usize,
    /// The blocks that share their loads of `x`.
    cluster: usize,
    buffers: usize,
}

#[kernel(threads = THREADS, cluster = config.cluster)]
fn grouped_weight_gradient<T: Half>(
    #[comptime] config: Config,
    [d_y, x]: [&Windows<T>; 2],
    starts: &Tensor<u32, 1>,
    d_weight: &mut Tensor<T, 3>,
) {
    let Config { width, stages, buffers, .. } = config;
    let (lefts, rights) = (Stages::new(stages, [DEPTH, HEIGHT]), Stages::new(stages, [DEPTH, width]));
    let pipeline = Pipeline::clustered(stages, Scope::Warp, 4 * CONSUMERS);
    let tiles = Scheduler::new([d_weight.dim(1), d_weight.dim(2)], [HEIGHT, width]).in_layers(d_weight.dim(0) as u32);
    // The bound matters only where the sizes have failed their check.
    let rows_of =
        |group: u32| [group, group + 1].map(|at| read(starts, [at as usize]).min((x.dim(0) + DEPTH - 1) as u32));
    grid::start_next();
    grid::wait_for_previous();

    if warpgroup::index() == CONSUMERS {
        warpgroup::set_registers(40);
        if warp::index() == 4 * CONSUMERS {
            let producer = pipeline.producer();
            for round in 0..tiles.rounds() {
                let ((row, column), [first, end]) = (tiles.origin(round), rows_of(tiles.layer(round)));
                for start in (first..end).step_by(DEPTH) {
                    // The window that starts with these rows, or else the one that ends with them.
                    let missing = (start + DEPTH as u32).saturating_sub(end) as i32;
                    let starts_one = (start as usize) < x.dim(0);
                    let window = masked(starts_one.select(start as i32, start as i32 - missing));
                    let (slot, offset) = (producer.acquire(), starts_one.select(-missing, missing));
                    slot.load(lefts, d_y, (window, offset, row));
                    slot.multicast(Axis::X, rights, x, (window, offset, column));
                    slot.commit();
                }
            }
        }
    } else {
        warpgroup::set_registers(232);
        let (consumer, out) = (pipeline.consumer(), EpilogueBuffers::new(buffers, CONSUMERS, [ROWS, STRIPE]));
        for round in 0..tiles.rounds() {
            let (group, (row, column)) = (tiles.layer(round), tiles.origin(round));
            let [first, end] = rows_of(group);
            let sums =
                accumulate(&consumer, end.saturating_sub(first).div_ceil(DEPTH as u32), width, &|sums, stage| {
                    let own = lefts.stage(stage).part([DEPTH, ROWS], (0, warpgroup::index()));
                    sums.mma(own.transposed(), rights.stage(stage))
                });
            for index in 0..width / STRIPE {
                let origin =
                    (masked(group), natural(row + warpgroup::index() * ROWS), natural(column + index * STRIPE));
                out.store(index, sums.slice([ROWS, STRIPE], [0, index * STRIPE]) as T, d_weight, origin);
            }
        }
    }
}

/// The matrix has at least twice a window's rows, or is copied into one that has. Any rows then start a window or end one.
fn windows<'a, T: Half>(plan: &'a Plan<'_>, matrix: View<'a, T, 2>) -> Result<View<'a, T, 3>> {
    let [rows, columns] = matrix.shape();
    let matrix = if rows >= 2 * DEPTH {
        plan.aligned(matrix)?
    } else {
        let mut taller = in_lines(plan, [2 * DEPTH, columns])?;
        plan.copy(&mut taller.as_view_mut().slice(0, ..rows)?, &matrix)?;
        taller.into_shared()
    };
    Operand::from(matrix).windows(0, DEPTH)?.view()
}

/// Each matrix of `d_weight` becomes `d_yᵀ · x` over its group's rows. An empty one is not wanted.
pub(crate) fn weight_gradient<T: Half>(
    plan: &Plan<'_>,
    groups: Groups<'_>,
    [d_y, x]: [View<'_, T, 2>; 2],
    d_weight: ViewMut<'_, T, 3>,
) -> Result<()> {
    if d_weight.is_empty() {
        return Ok(());
    }
    let ([count, n, k], features, multiprocessors) = (d_weight.shape(), plan.features(), plan.multiprocessors());
    let has_wgmma = features.has(Feature::Wgmma);
    let (down, is_wide) = (n.div_ceil(HEIGHT), has_wgmma && k.next_multiple_of(256) - k <= k / 8);
    let (width, cluster) =
        (if is_wide { 256 } else { 128 }, if has_wgmma && down % 2 == 0 { multiprocessors.min(2) } else { 1 });
    let has_lines = is_copyable(&d_weight) && (k * size_of::<T>()).is_multiple_of(VECTOR_BYTES);
    let room = features.shared_bytes() - 2 * HEIGHT * LINE_BYTES - 2048;
    let config = Config {
        width,
        stages: room / ((HEIGHT + width) * LINE_BYTES),
        cluster,
        buffers: if has_lines { 2 } else { 0 },
    };
    let grid = Grid::new((count * down * k.div_ceil(width)).min(multiprocessors / cluster * cluster), THREADS);
    let args = ([windows(plan, d_y)?, windows(plan, x)?], groups.starts, d_weight);
    plan.launch(grouped_weight_gradient::<T>, config, plan.early(grid), args)
}
