//! The attention kernel for 16-bit floats: persistent, and warp-specialized into producers and consumers.

use mosaic::dsl::DynParams;
use mosaic::prelude::*;

use super::config::Config;
use super::main_loop::{MainLoop, Rings, own_rows};
use super::repair::Repair;
use super::schedule::Schedule;
use crate::Half;
use crate::attention::Element;
use crate::attention::rule::{Input, Rule, Variant};
use crate::attention::sequence::{Heads, Sizes};
use crate::attention::softmax::Logarithms;
use crate::epilogue::{EpilogueBuffers, ROWS};

/// `out = softmax(q · kᵀ · scale) · v`. The logarithms are those of `Softmax::store`, and may be empty.
#[kernel(threads = config.threads())]
pub(super) fn attention<T: Half + Element>(
    #[comptime] (variant, config): (Variant, Config),
    [q, k, v]: [&Heads<T>; 3],
    out: &mut Heads<T>,
    [natural, precise]: [&mut Logarithms; 2],
    sizes: Sizes,
    params: DynParams,
) {
    let (rings, rule) = (Rings::<T>::new(config), Rule::new(&variant, params));
    let schedule = Schedule { rule, tile: [config.queries(), config.keys], sizes };
    thread::rematerialize_addresses();
    grid::start_next();
    grid::wait_for_previous();

    if warpgroup::index() == config.consumers {
        config.registers(&variant).into_iter().for_each(|[producer, _]| warpgroup::set_registers(producer));
        rings.produce(schedule, q, k, v);
    } else {
        config.registers(&variant).into_iter().for_each(|[_, consumer]| warpgroup::set_registers(consumer));
        let buffers = EpilogueBuffers::new(config.buffers, config.consumers, [ROWS, config.piece()]);
        let (pieces, piece) = (config.head_dims[1] / config.piece(), [ROWS, config.piece()]);
        let spoilt = Spoilt::new(config);
        MainLoop::new(rings, schedule).run(&mut |(round, rows), sums, softmax| {
            let (ended, factors) = softmax.finish(rule, rows.head);
            let factors =
                if variant.changes_scores() { factors } else { softmax.is_coarse().select(f32::NAN, factors) };
            let mut totals = sums.row_sum() * factors;
            // Under a causal mask, rows past a tensor's end are as good as any, and three consumers need the register.
            if variant.is_ragged || !variant.has(Input::Right) {
                let is_own = Tile::<i32>::iota(factors.shape(), 0) + rows.row < rows.sequence.queries;
                totals = is_own.select(totals, 0.0);
            }
            // The vote shows ptxas that no warp diverges, without which the main loop would get no uniform registers.
            if warp::all(totals.reduce(Reduction::Add, 0).to_scalar().is_finite()) {
                for index in 0..pieces {
                    let column = index * config.piece();
                    if let Some(buffer) = buffers.hold(index, (sums.slice(piece, [0, column]) * factors).cast::<T>()) {
                        rule.send(rows, column, out, buffer);
                    }
                }
                ended.store(rule, rows, [natural, precise]);
            } else {
                spoilt.add(round);
            }
        });
        spoilt.for_each(schedule.rounds(), &mut |round| {
            let rows = own_rows(schedule.job(round));
            for column in (0..val(config.head_dims[1] as i32)).step_by(config.piece()) {
                let (head_dim, sums) = (config.head_dims[0], warpgroup::tile(piece));
                let repair = Repair { rule, inputs: [q, k, v], head_dim, sums, room: buffers.lend() };
                let (softmax, sums) = repair.run(rows, rows.head / sizes.group.max(1), column);
                let (ended, factors) = softmax.finish(rule, rows.head);
                if let Some(buffer) = buffers.hold(0, (sums * factors).cast::<T>()) {
                    rule.send(rows, column, out, buffer);
                }
                if column == 0 {
                    ended.store(rule, rows, [natural, precise]);
                }
            }
        });
    }
}

/// The most jobs of a block.
pub(super) const MOST_ROUNDS: usize = warpgroup::SIZE * u32::BITS as usize;

/// The rounds whose results a consumer has left to be [repaired](super::repair), as bits in a word for each of its threads.
struct Spoilt {
    words: SharedTile<u32>,
    is_empty: Var<Val<bool>>,
}

#[device]
impl Spoilt {
    #[comptime]
    fn new(config: Config) -> Self {
        let words = Stages::new(config.consumers, [1, warpgroup::SIZE]).stage(warpgroup::index());
        Self { words, is_empty: Var::new(true) }
    }

    fn only(round: u32) -> Tile<u32> {
        let is_own = Tile::<u32>::iota(warpgroup::tile([1, warpgroup::SIZE]), 1) == round / u32::BITS;
        is_own.select(1u32 << (round % u32::BITS), 0).with_layout("elements")
    }

    fn add(&self, round: u32) {
        let mut words = Self::only(round);
        if !self.is_empty.get() {
            words |= self.words.load(Scope::Warpgroup);
        }
        self.words.store(words);
        warpgroup::sync();
        self.is_empty.set(false);
    }

    fn for_each(&self, rounds: u32, work: &mut dyn FnMut(Val<u32>)) {
        if !self.is_empty.get() {
            for round in 0..rounds {
                let bit = self.words.load(Scope::Warpgroup) & Self::only(round);
                if warp::all(bit.reduce(Reduction::Or, 1).to_scalar() != 0) {
                    work(round);
                }
            }
        }
    }
}
