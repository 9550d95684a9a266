//! The backward pass on Hopper as one kernel, which makes each score once: five products for each tile, where two kernels need seven.
//!
//! A job is a slot of keys, whose gradients stay in registers. Several jobs add to each query's gradient, in `f32` in global memory.
//! They do so in the order of their keys, so the result is the same in every run. A job waits only for one with a lower number, and
//! blocks draw those numbers as they go, so no wait depends on a block that has not started.

use mosaic::dsl::{Consumer, DynParams};
use mosaic::prelude::*;

use super::rows::{DELTA, HIGH, KINDS, LOW, Statistics, Weights};
use crate::Half;
use crate::attention::rule::{Input, Rule, Side, Variant};
use crate::attention::sequence::{Heads, Rows, SLOT, Sizes};
use crate::epilogue::{ROWS, natural};

/// A consumer makes a *part* of the queries' gradient in each step: this many rows and columns of it.
pub(super) const PART: usize = 64;
/// In memory a part has these sizes, and holds each group of eight columns whole, so that its stores meet no bank conflict.
pub(super) const STORED_PART: [usize; 2] = [16, 256];
const GROUP: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Config {
    /// 64 or 128, for the keys and for the values.
    pub head_dim: usize,
    /// The queries whose scores are in registers at a time: all of a step's, or half.
    pub width: usize,
}

impl Config {
    /// The queries of a step.
    pub fn queries(self) -> usize {
        2 * PART * PART / self.head_dim
    }

    /// Where this one of a step's two parts lies, counted in parts.
    fn position(self, part: Val<usize>) -> (Val<usize>, Val<usize>) {
        if self.head_dim == PART { (part, val(0)) } else { (val(0), part) }
    }
}

/// The tiles of queries are taken from the last to the first, and each for all the heads that share the keys.
#[device]
#[derive(Clone, Copy)]
struct Job {
    keys: Rows,
    first: i32,
    end: i32,
}

/// What the roles share.
#[device]
#[derive(Clone, Copy)]
struct Common<'a, T> {
    #[comptime]
    rule: Rule<'a>,
    #[comptime]
    config: Config,
    sizes: Sizes,
    #[comptime]
    memory: Memory<T>,
}

#[derive(Clone, Copy, Debug)]
struct Memory<T> {
    /// The numbers of the jobs. One past the last job ends a role.
    numbers: (Stages<i32>, Pipeline),
    /// The keys and the values.
    keys: ([Stages<T>; 2], Pipeline),
    /// The queries and the result's gradients, and their statistics.
    queries: ([Stages<T>; 2], SharedTile<f32>, Pipeline),
    /// The gradients of the scores, which each consumer needs from the other too.
    d_scores: (Stages<T>, Barriers),
    /// A part for each consumer, with the barriers for when it is full and when it is empty.
    parts: (Stages<f32>, [Barriers; 2]),
}

/// `sums` has the parts of each head in order, and `turns` a counter for each part. Those and `drawn` start at zero.
#[kernel(threads = 3 * warpgroup::SIZE)]
pub(super) fn attention_backward<T: Half>(
    #[comptime] (variant, config): (Variant, Config),
    [q, k, v, d_out]: [&Heads<T>; 4],
    (statistics, gradients): (&Statistics, [&mut Heads<T>; 2]),
    (sums, turns, drawn): (&mut Tensor<f32, 3, Aligned>, &mut Tensor<i32, 2>, &mut Tensor<i32, 1>),
    sizes: Sizes,
    params: DynParams,
) {
    let common = Common { rule: Rule::new(&variant, params), config, sizes, memory: Memory::<T>::new(config) };
    grid::start_next();
    grid::wait_for_previous();
    if warpgroup::index() == 2 {
        warpgroup::set_registers(24);
        if warp::index() == 8 {
            common.load_queries([q, d_out], statistics, drawn);
        } else if warp::index() == 9 {
            common.load_keys([k, v]);
        } else {
            common.add_parts(warp::index() - 10, sums, turns);
        }
    } else {
        warpgroup::set_registers(240);
        common.compute(gradients);
    }
}

impl<T: Half> Memory<T> {
    fn new(config: Config) -> Self {
        let (head_dim, queries, stages) =
            (config.head_dim, config.queries(), if config.head_dim == PART { 2 } else { 3 });
        let pair = |stages, rows| [(); 2].map(|()| Stages::new(stages, [rows, head_dim]));
        let ring = |stages| Pipeline::new(stages, Scope::Warp, 8);
        Self {
            keys: (pair(1, SLOT), ring(1)),
            d_scores: (Stages::new(2, [SLOT, queries]), Barriers::new(2, 8)),
            parts: (Stages::swizzled(2, STORED_PART, Swizzle::None), [Barriers::new(2, 4), Barriers::new(2, 1)]),
            queries: (
                pair(stages, queries),
                SharedTile::swizzled([stages * KINDS, queries], Swizzle::None),
                ring(stages),
            ),
            numbers: (Stages::new(2, [1, 1]), Pipeline::new(2, Scope::Warp, 11)),
        }
    }
}

#[device]
impl<T: Half> Common<'_, T> {
    fn job(self, number: u32) -> Job {
        let (line, rank) = self.sizes.deal(number);
        let keys = self.rule.locate(self.sizes, line, rank, SLOT);
        let (first, count) = self.rule.tiles_in_reach(keys.sequence, keys.row, [SLOT, self.config.queries()]);
        Job { keys, first, end: first + count }
    }

    /// Calls `step` for each step of a job, with its queries.
    fn for_each_step(self, job: Job, step: &mut dyn FnMut(Rows)) {
        let (heads, mut tile) = (job.keys.head * self.sizes.group, job.end - 1);
        let mut member = 0u32;
        for _ in 0..(job.end - job.first) as u32 * self.sizes.group {
            step(Rows { sequence: job.keys.sequence, head: heads + member, row: tile * self.config.queries() as i32 });
            (tile, member) = if member + 1 == self.sizes.group { (tile - 1, 0) } else { (tile, member + 1) };
        }
    }

    fn next_number(self, numbers: &Consumer) -> u32 {
        let number = self.memory.numbers.0.stage(numbers.wait()).load(Scope::Warp).to_scalar();
        numbers.release();
        number as u32
    }

    /// A producer.
    fn load_keys(self, [k, v]: [&Heads<T>; 2]) {
        let (numbers, (tiles, ring)) = (self.memory.numbers.1.consumer(), self.memory.keys);
        let (producer, mut number) = (ring.producer(), self.next_number(&numbers));
        while number < self.sizes.jobs() {
            let (rows, slot) = (self.job(number).keys, producer.acquire());
            slot.load(tiles[0], k, self.rule.origin(Side::Keys, rows, 0));
            slot.load(tiles[1], v, self.rule.origin(Side::Keys, rows, 0));
            slot.commit();
            number = self.next_number(&numbers);
        }
    }

    /// The other producer. It draws a job once it has asked for all of the last one's tiles.
    fn load_queries(self, [q, d_out]: [&Heads<T>; 2], statistics: &Statistics, drawn: &mut Tensor<i32, 1>) {
        let (rule, Memory { numbers, queries, .. }) = (self.rule, self.memory);
        let [announcing, of_queries] = [numbers.1, queries.2].map(Pipeline::producer);
        let mut draw = || {
            // SAFETY: the plan has this counter. With no check in the kernel, no wait has to look out for a failure.
            let counter = unsafe { drawn.atomic_unchecked(0, MemoryScope::Device) };
            let number = if warp::lane() == 0 { counter.fetch_add(1, MemoryOrder::Relaxed) } else { 0 };
            let number = warp::shuffle(number, 0);
            let slot = announcing.acquire();
            numbers.0.stage(slot.stage()).store(Tile::full(warp::tile([1, 1]), number));
            slot.commit();
            number as u32
        };
        let mut number = draw();
        while number < self.sizes.jobs() {
            let job = self.job(number);
            let first = rule.first_slot(self.sizes, job.keys.sequence);
            self.for_each_step(job, &mut |rows| {
                let slot = of_queries.acquire();
                slot.load(queries.0[0], q, rule.origin(Side::Queries, rows, 0));
                slot.load(queries.0[1], d_out, rule.origin(Side::Queries, rows, 0));
                let own = queries.1.part([KINDS, self.config.queries()], (slot.stage(), 0));
                tma::load(
                    Scope::Warp,
                    own,
                    statistics,
                    (masked(rows.head), 0, (first + rows.row as usize) / 4 * 4),
                    slot.barrier(),
                );
                slot.commit();
            });
            number = draw();
        }
    }

    /// A warp that adds one consumer's parts to `sums`. A part's counter has the position after the last keys that added to it.
    fn add_parts(self, part: usize, sums: &mut Tensor<f32, 3, Aligned>, turns: &mut Tensor<i32, 2>) {
        let (rule, (tiles, [full, empty]), queries) = (self.rule, self.memory.parts, self.config.queries());
        let (numbers, mut parity) = (self.memory.numbers.1.consumer(), false);
        let mut number = self.next_number(&numbers);
        while number < self.sizes.jobs() {
            let job = self.job(number);
            let (sequence, own) = (job.keys.sequence, job.keys.row);
            let (first, count) = rule.tiles_in_reach(sequence, (own - SLOT as i32).max(0), [SLOT, queries]);
            let begun = if own > 0 && count > 0 { (first + count) * queries as i32 } else { 0 };
            let first_slot = rule.first_slot(self.sizes, sequence);
            self.for_each_step(job, &mut |rows| {
                let index = (first_slot + rows.row as usize) / queries * 2 + part;
                // SAFETY: the plan has a counter for each part of every slot of every head.
                let turn = unsafe { turns.atomic_unchecked((rows.head, index), MemoryScope::Device) };
                let origin = (masked(rows.head), natural(index * STORED_PART[0]), 0);
                if rows.row < begun {
                    while warp::any(turn.load(MemoryOrder::Acquire) != own) {}
                    full.at(part).wait(parity);
                    tma::reduce(Scope::Warp, Reduction::Add, tiles.stage(part), sums, origin);
                } else {
                    full.at(part).wait(parity);
                    tma::store(Scope::Warp, tiles.stage(part), sums, origin);
                }
                tma::wait_for_stores(Scope::Warp, 0);
                empty.at(part).arrive();
                if warp::lane() == 0 {
                    turn.store(own + SLOT as i32, MemoryOrder::Release);
                }
                parity = !parity;
            });
            number = self.next_number(&numbers);
        }
    }

    /// A consumer, which has half of each job's keys.
    fn compute(self, [d_k, d_v]: [&mut Heads<T>; 2]) {
        let (rule, config, memory) = (self.rule, self.config, self.memory);
        let [numbers, of_keys, of_queries] =
            [memory.numbers.1, memory.keys.1, memory.queries.2].map(Pipeline::consumer);
        let read = |stage: u32| memory.numbers.0.stage(stage).load(Scope::Warpgroup).to_scalar() as u32;
        let own_rows = |job: Job| Rows { row: job.keys.row + (warpgroup::index() * ROWS) as i32, ..job.keys };
        let (mut announced, mut steps) = (numbers.wait(), 0u32);
        while read(announced) < self.sizes.jobs() {
            let job = self.job(read(announced));
            let mut sums = [Tile::<f32>::zeros(warpgroup::tile([ROWS, config.head_dim])); 2];
            of_keys.wait();
            if rule.variant.is_ragged {
                clear_from(job.keys.sequence.keys - job.keys.row, memory.keys.0.map(|tiles| tiles.stage(0)));
            }
            tma::wait_for_stores(Scope::Warpgroup, 0);
            self.for_each_step(job, &mut |rows| {
                sums = self.step(Rows { head: rows.head, ..own_rows(job) }, rows.row, &of_queries, steps, sums);
                steps += 1;
            });
            of_keys.release();
            // To find the job again costs less than to keep it in registers.
            let own = own_rows(self.job(read(announced)));
            numbers.release();

            // The other consumer has done with this stage, and will not write these rows of it.
            let buffers = memory.d_scores.0.stage(steps);
            let results =
                [sums[0] * rule.given::<f32>(Input::Scale), rule.boosted(sums[1])].map(|sums| sums.cast::<T>());
            let (pieces, room) = (config.head_dim / PART, config.queries() / PART);
            for index in 0..2 * pieces {
                if index >= room {
                    tma::wait_for_stores(Scope::Warpgroup, 0);
                }
                let (buffer, column) = (buffers.part([ROWS, PART], (warpgroup::index(), index)), index % pieces * PART);
                buffer.store(results[index / pieces].slice([ROWS, PART], [0, column]));
                let to = if index < pieces { &mut *d_k } else { &mut *d_v };
                rule.send(own, column, to, buffer);
            }
            announced = numbers.wait();
        }
    }

    /// Adds a tile of queries to the gradients of the keys and the values, and hands on a part of its own. `steps` have gone before.
    fn step(self, own: Rows, column: i32, of_queries: &Consumer, steps: u32, sums: [Tile<f32>; 2]) -> [Tile<f32>; 2] {
        let (rule, config, memory, group) = (self.rule, self.config, self.memory, warpgroup::index());
        let (stage, [keys, values]) = (of_queries.wait(), memory.keys.0.map(|tiles| tiles.stage(0)));
        if rule.variant.is_packed[0] {
            clear_from(own.sequence.queries - column, memory.queries.0.map(|tiles| tiles.stage(stage)));
        }
        let (exchange, exchanged) = (memory.d_scores.0.stage(steps), memory.d_scores.1.at(steps));
        let (shape, statistics) =
            (warpgroup::tile([ROWS, config.width]), memory.queries.1.part([KINDS, config.queries()], (stage, 0)));
        // The products of one piece of the queries, but for that which adds to the keys' gradient.
        let start = |#[comptime] piece: usize, d_values: Accumulator<f32>| {
            let [queries, d_outputs] =
                memory.queries.0.map(|it| it.stage(stage).part([config.width, config.head_dim], (piece, 0)));
            let [products, d_weights] = [(keys, queries), (values, d_outputs)].map(|(rows, columns)| {
                Accumulator::zeros(shape).mma(rows.part([ROWS, config.head_dim], (group, 0)), columns.transposed())
            });
            let statistic =
                |#[comptime] kind: usize| statistics.part([1, config.width], (kind, piece)).load(Scope::Warpgroup);
            let needs_low = statistics.part([1, 1], (LOW, 0)).load(Scope::Warpgroup).to_scalar() != 0.0;
            let at = own.at(column + (piece * config.width) as i32);
            let (logits, slope) = rule.logits::<T>(products.wait_leaving(1), at);
            let exponents = if needs_low {
                logits * rule.factor() - statistic(HIGH) - statistic(LOW)
            } else {
                logits.mul_add(rule.factor(), -statistic(HIGH))
            };
            let weights = Weights::new(rule, at, rule.conceal(exponents, at, val(true)), slope);
            let (delta, of_values) = (statistic(DELTA), weights.of_values().cast::<T>());
            let d_scores = weights.d_products(d_weights.wait(), delta).cast::<T>();
            exchange.part(shape.sizes(), (group, piece)).store(d_scores);
            if (piece + 1) * config.width == config.queries() {
                exchanged.arrive();
            }
            (d_values.mma(of_values, d_outputs), d_scores, queries)
        };
        let first = start(0, Accumulator::new(sums[1]));
        let (d_keys, (d_values, d_scores, queries)) = match config.queries() / config.width {
            1 => (Accumulator::new(sums[0]), first),
            _ => (Accumulator::new(sums[0]).mma(first.1, first.2), start(1, first.0)),
        };

        exchanged.wait(steps & 2 != 0);
        let (row, column) = config.position(group);
        let part = Accumulator::zeros(warpgroup::tile([PART; 2]));
        let part = part.mma(exchange.part([SLOT, PART], (0, row)).transposed(), keys.part([SLOT, PART], (0, column)));
        let d_keys = d_keys.mma(d_scores, queries);
        self.hand_on(part.wait_leaving(1), steps);
        let sums = [d_keys.wait(), d_values.wait()];
        of_queries.release();
        sums
    }

    fn hand_on(self, part: Tile<f32>, steps: u32) {
        let ((tiles, [full, empty]), group) = (self.memory.parts, warpgroup::index());
        let sizes = [PART * GROUP / STORED_PART[1], STORED_PART[1]];
        empty.at(group).wait(steps & 1 == 0);
        for index in 0..PART / GROUP {
            tiles
                .stage(group)
                .part(sizes, (index, 0))
                .store(part.slice([PART, GROUP], [0, index * GROUP]).reshape(sizes));
        }
        full.at(group).arrive();
    }
}

/// Both consumers put zeros in the rows of two tiles from `end` on. Those are another sequence's, or padding, and a weight of zero
/// would not hide what is not finite there.
#[device]
fn clear_from<T: Half>(end: i32, tiles: [SharedTile<T>; 2]) {
    let [rows, columns] = tiles[0].sizes();
    if end < rows as i32 {
        for band in (end.max(0) as usize / 8 + warpgroup::index()..rows / 8).step_by(2) {
            let shape = warpgroup::tile([8, columns]);
            // To name the columns too tells the compiler that their padding is meant to count.
            let is_own =
                (Tile::<i32>::iota(shape, 0) < end - 8 * band as i32) & (Tile::<i32>::iota(shape, 1) < columns as i32);
            for part in tiles.map(|tile| tile.part(shape.sizes(), (band, 0))) {
                part.store(is_own.select(part.load(Scope::Warpgroup), T::lit(0.0)));
            }
        }
        NamedBarrier::new(0, 8).sync();
    }
}

/// Scales and rounds the queries' gradient, beginning with what the L2 cache still holds. A block takes the two parts of a step, and the axes of `sums` are now the head, the
/// rows of all groups, and a group's columns.
#[kernel(threads = 256)]
pub(super) fn finish_attention_backward<T: Half>(
    #[comptime] (variant, head_dim): (Variant, usize),
    (sums, turns, d_q): (&Tensor<f32, 3, Aligned>, &Tensor<i32, 2>, &mut Heads<T>),
    sizes: Sizes,
    params: DynParams,
) {
    let (rule, number, group) =
        (Rule::new(&variant, params), (grid::blocks() - 1 - block::index()) as u32, warpgroup::index());
    let config = Config { head_dim, ..Config::default() };
    grid::wait_for_previous();
    grid::start_next();
    let rows = rule.locate(sizes, number / sizes.per_line.max(1), number % sizes.per_line.max(1), config.queries());
    let index = (rule.first_slot(sizes, rows.sequence) + rows.row as usize) / config.queries() * 2 + group;
    let is_written = turns.load_tile_or(warpgroup::tile([1, 1]), (rows.head, index), 0) != 0;
    let groups = sums.load_tile_or(
        warpgroup::tile([PART * PART / GROUP, GROUP]),
        (masked(rows.head), index * (PART * PART / GROUP), 0),
        0.0,
    );
    let groups = is_written.select(groups * rule.given::<f32>(Input::Scale), 0.0).cast::<T>();
    let shared = Stages::<T>::new(2, [PART; 2]).stage(group);
    for at in 0..PART / GROUP {
        shared.part([PART, GROUP], (0, at)).store(groups.slice([PART, GROUP], [at * PART, 0]));
    }
    warpgroup::sync();
    let ((row, column), part) = (config.position(group), shared.load(Scope::Warpgroup));
    rule.store(Rows { row: rows.row + (row * PART) as i32, ..rows }, column * PART, d_q, part);
}
