//! The attention kernel for 16-bit floats: persistent, and warp-specialized into producers and consumers.

use mosaic::dsl::DynParams;
use mosaic::prelude::*;

use super::config::Config;
use super::main_loop::{MainLoop, Rings};
use super::schedule::Schedule;
use crate::Half;
use crate::attention::rule::{Rule, Variant};
use crate::attention::sequence::{Heads, Sizes};
use crate::attention::softmax::Logarithms;
use crate::epilogue::{EpilogueBuffers, ROWS};

/// `out = softmax(q · kᵀ · scale) · v`. The logarithms are those of `Softmax::store`, and may be empty.
#[kernel(threads = config.threads())]
pub(super) fn attention<T: Half>(
    #[comptime] (variant, config): (Variant, Config),
    [q, k, v]: [&Heads<T>; 3],
    out: &mut Heads<T>,
    [natural, precise]: [&mut Logarithms; 2],
    sizes: Sizes,
    params: DynParams,
) {
    let (rings, rule) = (Rings::<T>::new(config), Rule::new(&variant, params));
    let schedule = Schedule { rule, tile: [config.queries(), config.keys], sizes };
    grid::start_next();
    grid::wait_for_previous();

    if warpgroup::index() == config.consumers {
        config.registers(&variant).into_iter().for_each(|[producer, _]| warpgroup::set_registers(producer));
        rings.produce(schedule, q, k, v);
    } else {
        config.registers(&variant).into_iter().for_each(|[_, consumer]| warpgroup::set_registers(consumer));
        let buffers = EpilogueBuffers::new(config.buffers, config.consumers, [ROWS, config.piece()]);
        MainLoop::new(rings, schedule).run(&mut |rows, sums, softmax| {
            let (ended, factors) = softmax.finish(rule, rows.head);
            // A NaN has the next kernel do the job again.
            let factors =
                if variant.changes_scores() { factors } else { softmax.is_coarse().select(f32::NAN, factors) };
            let result = (sums * factors).cast::<T>();
            for index in 0..config.head_dims[1] / config.piece() {
                let column = index * config.piece();
                if let Some(buffer) = buffers.hold(index, result.slice([ROWS, config.piece()], [0, column])) {
                    rule.send(rows, column, out, buffer);
                }
            }
            ended.store(rule, rows, [natural, precise]);
        });
    }
}
