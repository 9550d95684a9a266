//! The launches of the forward pass.

mod config;
mod kernel;
mod main_loop;
mod plain;
mod repair;
mod schedule;

use mosaic::operator::{Plan, has_unit_stride};
use mosaic::prelude::*;
use mosaic::runtime::{View, ViewMut};

use self::config::Config;
use self::plain::{plain_attention, repair_attention};
use super::pages::keys_and_values;
use super::problem::{Jobs, Output, Problem};
use super::rule::{Input, Side};
use super::{Element, Tiles};
use crate::{Half, Result};

/// The tensors of a launch.
pub(super) struct Tensors<'a, T> {
    inputs: [View<'a, T, 4>; 3],
    out: Output<'a, T>,
    logarithms: [ViewMut<'a, f32, 4>; 2],
}

/// Launches a kernel that is quicker than the plain one, and says whether that takes the call.
pub(super) type Quick<T> = fn(&Plan<'_>, &Jobs<'_>, [usize; 2], &mut Tensors<'_, T>) -> Result<bool>;

pub(super) fn forward<T: Element>(plan: &Plan<'_>, quick: Option<Quick<T>>) -> Result<()> {
    let (mut problem, q) = (Problem::read(plan)?, plan.input::<T, 4>("q")?);
    if q.is_empty() {
        return Ok(());
    }
    let (mut jobs, [batch, heads, queries, _]) = (problem.jobs(Side::Queries)?, q.shape());
    let [k, v] = keys_and_values(plan, &mut jobs.params)?;
    let adjacent = |view| if has_unit_stride(&view) { Ok(view) } else { plan.aligned_mut(view, false) };
    let mut tensors = Tensors {
        inputs: [plan.aligned(q)?, k, v],
        out: Output::new(plan, "output", [batch, heads, queries, v.shape()[3]])?,
        logarithms: [
            adjacent(plan.output::<f32, 3>("log_sum_exp")?.insert_axis(2)?)?,
            adjacent(plan.output("normalizers")?)?,
        ],
    };
    if !quick.map_or(Ok(false), |quick| quick(plan, &jobs, problem.head_dims, &mut tensors))? {
        let (params, tiles) = (&jobs.params, Tiles::plain::<T>(plan, problem.head_dims, 1, &jobs.params.variant));
        let (sizes, count) = jobs.of(tiles.scores[0]);
        for (kernel, grid) in [
            (params.kernel(plan, plain_attention::<T>, tiles)?, tiles.grid(count)),
            (params.kernel(plan, repair_attention::<T>, tiles)?, plan.early(Grid::new(count, warp::SIZE))),
        ] {
            let Tensors { inputs, out, logarithms } = &mut tensors;
            kernel.launch(grid, (*inputs, &mut out.view, logarithms.each_mut(), sizes, &*params.args()))?;
        }
    }
    tensors.out.finish(plan)?;
    problem.check_sequences()
}

pub(super) fn persistent<T: Half + Element>(
    plan: &Plan<'_>,
    jobs: &Jobs<'_>,
    head_dims: [usize; 2],
    tensors: &mut Tensors<'_, T>,
) -> Result<bool> {
    let (params, multiprocessors) = (&jobs.params, plan.multiprocessors());
    if params.variant.has(Input::Pages) {
        return Ok(false);
    }
    // A pack has only the configuration for many long sequences.
    let (assumed, extent) =
        if plan.is_precompiled() { (1, [1, 3 << 20, 3 << 20]) } else { (multiprocessors, jobs.extent()) };
    let best = Config::choose(plan.features(), assumed, extent, head_dims, &params.variant);
    let config = plan.choose(best, || best.alternatives(plan.features(), &params.variant));
    let (sizes, count) = jobs.of(config.queries());
    params.kernel(plan, kernel::attention::<T>, config)?.launch(
        plan.early(Grid::new(count.min(multiprocessors).max(count.div_ceil(kernel::MOST_ROUNDS)), config.threads())),
        (tensors.inputs, &mut tensors.out.view, tensors.logarithms.each_mut(), sizes, &*params.args()),
    )?;
    Ok(true)
}
