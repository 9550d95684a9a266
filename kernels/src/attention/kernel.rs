//! The attention kernel: persistent, and warp-specialized into producers and consumers.

use mosaic::prelude::*;

use super::config::Config;
use super::main_loop::{Heads, MainLoop, Rings, first_row};
use super::schedule::{Job, Schedule};
use super::softmax::Softmax;
use crate::Half;
use crate::epilogue::{EpilogueBuffers, ROWS, natural};

/// The result leaves in pieces of this many columns.
const PIECE: usize = 64;

/// `out = softmax(q · kᵀ · scale) · v`, where `scale` includes log₂ e. `lse` may be empty.
#[kernel(threads = config.threads())]
pub(super) fn attention<T: Half>(
    #[comptime] config: Config,
    q: &Heads<T>,
    k: &Heads<T>,
    v: &Heads<T>,
    out: &mut Heads<T>,
    lse: &mut Tensor<f32, 3, UnitStride>,
    scale: f32,
    section: u32,
) {
    let rings = Rings::<T>::new(config);
    let schedule = Schedule::new(config, [q.dim(0), q.dim(1), q.dim(2), k.dim(2)], section);
    grid::start_next();
    grid::wait_for_previous();

    if warpgroup::index() == config.consumers {
        config.registers().into_iter().for_each(|[producer, _]| warpgroup::set_registers(producer));
        rings.produce(schedule, q, k, v);
    } else {
        config.registers().into_iter().for_each(|[_, consumer]| warpgroup::set_registers(consumer));
        let main_loop = MainLoop::new(rings, schedule, scale);
        let buffers = EpilogueBuffers::new(config.buffers, config.consumers, [ROWS, PIECE]);
        main_loop.run(&mut |job, sums, softmax| epilogue(buffers, job, sums, softmax, out, lse));
    }
}

/// Normalizes a job's sums, and stores them with their log-sum-exp.
#[device]
fn epilogue<T: Half>(
    buffers: EpilogueBuffers<T>,
    job: Job,
    sums: Tile<f32>,
    softmax: Softmax,
    out: &mut Heads<T>,
    lse: &mut Tensor<f32, 3, UnitStride>,
) {
    // A NaN has the next kernel do the job again.
    let result = (sums * softmax.is_coarse().select(f32::NAN, softmax.reciprocal())).cast::<T>();
    for index in 0..result.shape().sizes()[1] / PIECE {
        let origin = (masked(job.batch), masked(job.head), natural(first_row(job)), index * PIECE);
        buffers.store(index, result.slice([ROWS, PIECE], [0, index * PIECE]), out, origin);
    }
    lse.store_tile((masked(job.batch), masked(job.head), first_row(job)), softmax.log_sum_exp());
}
