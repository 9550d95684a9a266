//! The launches of the backward pass.

mod fused;
mod plain;
mod rows;

use mosaic::Feature;
use mosaic::operator::{Plan, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, View, ViewMut};

use self::fused::{Config, PART, STORED_PART, attention_backward, finish_attention_backward};
use self::plain::{attention_bias_backward, attention_keys_backward, attention_queries_backward};
use self::rows::{KINDS, attention_sinks_backward, prepare_attention_backward};
use super::problem::{Jobs, Output, Problem};
use super::rule::{Input, Side};
use super::sequence::SLOT;
use super::{Element, Tiles};
use crate::{Half, Result};

/// A call of `attention_backward`.
pub(super) struct Backward<'a, T> {
    plan: &'a Plan<'a>,
    problem: Problem<'a>,
    /// The queries, the keys, the values and the result's gradient.
    inputs: [View<'a, T, 4>; 4],
    of_queries: Jobs<'a>,
}

/// Plans the gradients of the queries, the keys and the values by one kernel, if that takes the call, and gives the statistics.
pub(super) type Quick<T> = for<'a> fn(&mut Backward<'a, T>) -> Result<Option<View<'a, f32, 3>>>;

const GRADIENTS: [&str; 3] = ["d_q", "d_k", "d_v"];

pub(super) fn backward<T: Element>(plan: &Plan<'_>, quick: Option<Quick<T>>) -> Result<()> {
    if plan.has("page_table")? {
        return Err(plan.check().bad_value("page_table", "is given, and attention over a paged cache has no gradient"));
    }
    let mut problem = Problem::read(plan)?;
    let input = |name| plan.aligned(plan.input::<T, 4>(name)?);
    let inputs = [input("q")?, input("k")?, input("v")?, input("d_output")?];
    if inputs[0].is_empty() || inputs[1].is_empty() {
        GRADIENTS.into_iter().try_for_each(|name| plan.fill(&mut plan.output::<T, 4>(name)?, T::default()))?;
    }
    let mut call = Backward { plan, of_queries: problem.jobs(Side::Queries)?, problem, inputs };
    let statistics = if inputs[0].is_empty() || inputs[1].is_empty() {
        call.prepare(0)?.0
    } else {
        match quick.map(|quick| quick(&mut call)).transpose()?.flatten() {
            Some(statistics) => statistics,
            None => call.plain()?,
        }
    };
    if plan.has("d_sinks")? {
        for_type!(plan.dtype("S")?, S in [bf16, f16, f32] => call.of_sinks::<S>(statistics))?;
    }
    if plan.has("d_bias")? {
        for_type!(plan.dtype("B")?, B in [bf16, f16, f32] => call.of_bias::<B>(statistics))?;
    }
    call.problem.check_sequences()
}

impl<'a, T: Element> Backward<'a, T> {
    /// The statistics of the queries, and so many counters at zero.
    fn prepare(&self, counters: usize) -> Result<(View<'a, f32, 3>, ViewMut<'a, i32, 1>)> {
        let (plan, problem, (sizes, count)) = (self.plan, &self.problem, self.of_queries.of(SLOT));
        let mut statistics = plan.scratch([problem.heads[0], KINDS, problem.slots(Side::Queries) * SLOT])?;
        let (mut counters, params) = (plan.scratch([counters])?, self.of_queries.params.only(|it| it == Input::Tiles));
        let outputs = [plan.aligned(plan.input::<T, 4>("output")?)?, self.inputs[3]];
        let logarithms = [plan.input("normalizers")?, plan.input::<f32, 3>("d_log_sum_exp")?.insert_axis(2)?];
        params.kernel(plan, prepare_attention_backward::<T>, problem.head_dims[1])?.launch(
            plan.early(Grid::new(count, 256)),
            (outputs, logarithms, (&mut statistics, &mut counters), sizes, &*params.args()),
        )?;
        Ok((statistics.into_shared(), counters))
    }

    /// The gradient of the queries (0), the keys (1) or the values (2).
    fn gradient(&self, which: usize) -> Result<Output<'a, T>> {
        Output::new(self.plan, GRADIENTS[which], self.inputs[which].shape())
    }

    fn plain(&mut self) -> Result<View<'a, f32, 3>> {
        let (plan, statistics, head_dims) = (self.plan, self.prepare(0)?.0, self.problem.head_dims);
        let tiles = Tiles::plain::<T>(plan, head_dims, 2, &self.of_queries.params.variant);
        if plan.has("d_q")? {
            let (mut d_q, params, (sizes, count)) =
                (self.gradient(0)?, &self.of_queries.params, self.of_queries.of(tiles.scores[0]));
            let arguments = (self.inputs, (statistics, &mut d_q.view), sizes, &*params.args());
            params.kernel(plan, attention_queries_backward::<T>, tiles)?.launch(tiles.grid(count), arguments)?;
            d_q.finish(plan)?;
        }
        let wanted = [plan.has("d_k")?, plan.has("d_v")?];
        if wanted == [false; 2] {
            return Ok(statistics);
        }
        let (jobs, mut d_k, mut d_v) = (self.problem.jobs(Side::Keys)?, self.gradient(1)?, self.gradient(2)?);
        // The registers hold both gradients only of narrow heads.
        let passes = if head_dims[0] + head_dims[1] <= 256 {
            vec![wanted]
        } else {
            vec![[wanted[0], false], [false, wanted[1]]]
        };
        for wanted in passes.into_iter().filter(|wanted| wanted.contains(&true)) {
            let (sizes, count) = jobs.of(tiles.scores[0]);
            let arguments = (self.inputs, (statistics, [&mut d_k.view, &mut d_v.view]), sizes, &*jobs.params.args());
            jobs.params
                .kernel(plan, attention_keys_backward::<T>, (tiles, wanted))?
                .launch(tiles.grid(count), arguments)?;
        }
        [d_k, d_v].into_iter().try_for_each(|gradient| gradient.finish(plan))?;
        Ok(statistics)
    }

    fn of_sinks<S: Float>(&self, statistics: View<'_, f32, 3>) -> Result<()> {
        let (params, d_sinks) =
            (self.of_queries.params.only(|it| it == Input::Sinks), self.plan.output::<S, 1>("d_sinks")?);
        let kernel = params.kernel(self.plan, attention_sinks_backward::<S>, ())?;
        kernel.launch(Grid::new(d_sinks.len(), 256), (statistics, d_sinks, &*params.args()))
    }

    fn of_bias<B: Float>(&self, statistics: View<'_, f32, 3>) -> Result<()> {
        let (plan, d_bias) = (self.plan, self.plan.output::<B, 4>("d_bias")?);
        let (params, [batch, heads, queries, keys]) =
            (self.problem.with_bounds(self.problem.params(Side::Queries)?)?, d_bias.shape());
        let tiles = Tiles { scores: [64, 32], head_dims: self.problem.head_dims };
        let count = batch * heads * queries.div_ceil(tiles.scores[0]) * keys.div_ceil(tiles.scores[1]);
        let kernel = params.kernel(plan, attention_bias_backward::<T, B>, (tiles, [queries == 1, keys == 1]))?;
        kernel
            .launch(tiles.grid(count), (self.inputs, (statistics, d_bias), self.of_queries.of(SLOT).0, &*params.args()))
    }
}

pub(super) fn fused<'a, T: Element + Half>(call: &mut Backward<'a, T>) -> Result<Option<View<'a, f32, 3>>> {
    let (plan, variant, [head_dim, value_dim]) = (call.plan, &call.of_queries.params.variant, call.problem.head_dims);
    let head_dim = head_dim.max(value_dim).next_multiple_of(PART);
    if !plan.features().has(Feature::Wgmma)
        || variant.changes_scores() && head_dim > PART
        || variant.has_pattern()
        || head_dim > 2 * PART
        || !plan.has("d_q")?
    {
        return Ok(None);
    }
    let is_light = !variant.is_heavy() && !variant.has(Input::Softcap) && !variant.has(Input::Tiles);
    let config = Config { head_dim, width: if head_dim == PART && is_light { 2 * PART } else { PART } };
    let (heads, parts) = (call.problem.heads[0], call.problem.slots(Side::Queries) * SLOT / config.queries() * 2);
    let (statistics, counters) = call.prepare(heads * parts + 1)?;
    let (turns, drawn) = counters.split_at(0, heads * parts)?;
    let (mut turns, mut sums) =
        (turns.reshape([heads, parts])?, plan.scratch([heads, parts * STORED_PART[0], STORED_PART[1]])?);
    let (jobs, [mut d_q, mut d_k, mut d_v]) =
        (call.problem.jobs(Side::Keys)?, [call.gradient(0)?, call.gradient(1)?, call.gradient(2)?]);
    let (sizes, count) = jobs.of(SLOT);
    jobs.params.kernel(plan, attention_backward::<T>, config)?.launch(
        plan.early(Grid::new(count.min(plan.multiprocessors()), 3 * warpgroup::SIZE)),
        (
            call.inputs,
            (statistics, [&mut d_k.view, &mut d_v.view]),
            (&mut sums, &mut turns, drawn),
            sizes,
            &*jobs.params.args(),
        ),
    )?;

    let (params, (sizes, count)) = (
        call.of_queries.params.only(|it| matches!(it, Input::Tiles | Input::Scale)),
        call.of_queries.of(config.queries()),
    );
    let sums = sums.as_view().reshape([heads, parts * PART * PART / 8, 8])?;
    let finish = params.kernel(plan, finish_attention_backward::<T>, head_dim)?;
    finish.launch(plan.early(Grid::new(count, 256)), ((sums, &turns, &mut d_q.view), sizes, &*params.args()))?;
    [d_q, d_k, d_v].into_iter().try_for_each(|gradient| gradient.finish(plan))?;
    Ok(Some(statistics))
}
