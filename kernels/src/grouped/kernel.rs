//! `x · weightsᵀ`, where each group of rows has its own weights: persistent, and warp-specialized.

use mosaic::dsl::mma::Multiplies;
use mosaic::prelude::*;

use super::config::{Config, STRIPE, Variant};
use super::main_loop::MainLoop;
use super::scales::ScaleRing;
use super::schedule::{Job, Schedule, Table};
use crate::epilogue::{EpilogueBuffers, ROWS, natural};
use crate::fp8::Scaling;
use crate::split_k::PartialSums;

/// The rows that a warpgroup takes from a buffer at a time.
const BAND: usize = 16;

/// Takes the number of a result and that of the call within its tile, and stores sums at a row and a column, short of an end.
type Store<'a> = dyn FnMut([usize; 2], Tile<f32>, [Val<usize>; 3]) + 'a;
type Operands<'a, A, B> = (&'a Tensor<A, 2, Aligned>, [&'a Tensor<B, 3, Aligned>; 2]);
type Rows<O> = Tensor<O, 2, UnitStride>;
type Scales<'a> = (&'a Tensor<f32, 2>, [&'a Tensor<f32, 3>; 2]);

/// Only a gated product has the second weights, and the two results after `y`.
#[kernel(threads = config.threads(), cluster = (!config.cluster.is_split()).then_some(config.cluster.tiles()), resident = config.resident)]
pub(super) fn grouped_gemm<A: Storable + Multiplies<B, Sum = f32>, B: Storable, O: Float>(
    #[comptime] config: Config,
    operands: (&Tensor<A, 2, Aligned>, [&Tensor<B, 3, Aligned>; 2]),
    scales: (&Tensor<f32, 2>, [&Tensor<f32, 3>; 2]),
    table: &Table,
    bias_and_residual: (&Tensor<O, 1>, &Tensor<O, 2>),
    (y, gate, up): (&mut Rows<O>, &mut Rows<O>, &mut Rows<O>),
) {
    let steps = operands.0.dim(1).div_ceil(MainLoop::<A, B>::DEPTH);
    let schedule = Schedule::new(config, table, [y.dim(0), y.dim(1), operands.1[0].dim(0), steps]);
    let most = 2 * STRIPE / size_of::<O>();
    let buffers = EpilogueBuffers::<O>::new(config.buffers, config.consumers(), [ROWS, most]);
    run(config, schedule, operands, scales, &mut |[index, call], sums, [row, column, end]| {
        let [rows, columns] = sums.shape().sizes();
        let width = comptime!(columns.min(most));
        for at in (0..columns).step_by(width) {
            let place = [row, column + at, end];
            let piece =
                config.variant.finish.apply(sums.slice([rows, width], [0, at]), (row, column + at), bias_and_residual);
            let buffer = buffers.hold((call * columns + at) / width, piece);
            if index == 0 {
                store_piece(config, y, (piece, buffer), place);
            } else if index == 1 {
                store_piece(config, gate, (piece, buffer), place);
            } else {
                store_piece(config, up, (piece, buffer), place);
            }
        }
    });
}

/// TMA takes it from its buffer, if it has one and its group does not end within it.
#[device]
fn store_piece<O: Float>(
    #[comptime] config: Config,
    to: &mut Rows<O>,
    (piece, buffer): (Tile<O>, Option<SharedTile<O>>),
    [row, column, end]: [usize; 3],
) {
    let [rows, columns] = piece.shape().sizes();
    let is_own = |#[comptime] rows: usize, row: usize| {
        Tile::<i32>::iota(warpgroup::tile([rows, 1]), 0) < end as i32 - row as i32
    };
    if let Some(buffer) = buffer {
        if config.variant.is_grouped && row + rows > end {
            warpgroup::sync();
            for band in 0..(end.saturating_sub(row) as u32).div_ceil(BAND as u32) {
                let (some, first) =
                    (buffer.part([BAND, columns], (band, 0)).load(Scope::Warpgroup), row + band as usize * BAND);
                to.store_tile_if(is_own(BAND, first), (first, column), some);
            }
        } else {
            tma::store(Scope::Warpgroup, buffer, to, (natural(row), natural(column)));
        }
    } else if config.variant.is_grouped {
        to.store_tile_if(is_own(rows, row), (row, column), piece);
    } else {
        to.store_tile((row, column), piece);
    }
}

/// One warp loads the operands, and three the scales. Each warpgroup before them multiplies 64 of a tile's rows.
#[device]
fn run<A: Storable + Multiplies<B, Sum = f32>, B: Storable>(
    #[comptime] config: Config,
    schedule: Schedule<'_>,
    operands: Operands<'_, A, B>,
    scales: Scales<'_>,
    store: &mut Store<'_>,
) {
    let (main_loop, consumers) = (MainLoop::<A, B>::new(config), config.consumers());
    let ring = comptime!(config.variant.scaling.map(|_| ScaleRing::new(config)));
    let partial = comptime!(config.cluster.is_split().then(|| PartialSums::new(consumers, [ROWS, config.tile[1]])));
    thread::rematerialize_addresses();
    grid::start_next();
    main_loop.clear();
    grid::wait_for_previous();

    if warpgroup::index() == consumers {
        config.registers.into_iter().for_each(|[producer, _]| warpgroup::set_registers(producer));
        if warp::index() == 4 * consumers {
            main_loop.produce(schedule, operands.0, operands.1);
        }
        if let Some(ring) = ring {
            if warp::index() > 4 * consumers {
                ring.produce(schedule, scales.0, scales.1);
            }
        }
    } else {
        config.registers.into_iter().for_each(|[_, consumer]| warpgroup::set_registers(consumer));
        let consumer = main_loop.pipeline.consumer();
        let scaled = comptime!(ring.map(|ring| (ring, ring.pipeline.consumer())));

        for round in 0..schedule.rounds() {
            let job = schedule.job(round);
            let (job, steps) = (Job { row: job.row + warpgroup::index() * ROWS, ..job }, job.steps[1] - job.steps[0]);
            if let Some((ring, of_scales)) = &scaled {
                let stripes = main_loop.multiply_scaled([&consumer, of_scales], *ring, steps);
                let stripes = scale_columns(config, job, scales.1, stripes);
                if let Some(partial) = partial {
                    let own = partial.claim();
                    comptime!(
                        stripes.iter().zip(0..).for_each(|(&sums, at)| own.part([ROWS, STRIPE], (0, at)).store(sums))
                    );
                } else {
                    store_stripes(config.variant, job, &stripes, store);
                }
            } else if job.row < job.end {
                store_stripes(config.variant, job, &main_loop.multiply(&consumer, steps), store);
            } else {
                // The group has ended, so the other consumer gets the tensor cores to itself.
                for _ in 0..steps {
                    consumer.wait();
                    consumer.release();
                }
            }
        }
    }
    if let Some(partial) = partial {
        let Job { row, column, end, .. } = schedule.job(val(0));
        let row = row + warpgroup::index() * ROWS;
        partial.add_up(end.saturating_sub(row), &mut |sums, at| store([0, 0], sums, [row + at, column, end]));
    }
}

/// Applies the scales of weights that have one for each row, and so none in the main loop.
fn scale_columns(config: Config, job: Job, scales: [&Tensor<f32, 3>; 2], stripes: Vec<Tile<f32>>) -> Vec<Tile<f32>> {
    if config.variant.scaling != Some(Scaling::Rows) {
        return stripes;
    }
    let scaled = |(at, sums): (usize, Tile<f32>)| {
        let (index, offset) = config.source(at * STRIPE);
        let origin = (masked(job.group), 0, job.column + offset);
        sums * scales[index].load_tile_or(warpgroup::tile([1, STRIPE]), origin, 0.0)
    };
    stripes.into_iter().enumerate().map(scaled).collect()
}

fn store_stripes(variant: Variant, job: Job, stripes: &[Tile<f32>], store: &mut Store<'_>) {
    let (first, second) = stripes.split_at(stripes.len() / variant.weights());
    for (index, &sums) in first.iter().enumerate() {
        let place = [job.row, job.column + index * STRIPE, job.end];
        let call = if variant.saves { 3 * index } else { index };
        store([0, call], variant.gate.map_or(sums, |activation| activation.apply(sums) * second[index]), place);
        if variant.saves {
            store([1, call + 1], sums, place);
            store([2, call + 2], second[index], place);
        }
    }
}
