//! The launches of the forward pass.

mod config;
mod kernel;
mod main_loop;
mod plain;
mod schedule;

use mosaic::operator::{Plan, PlannedKernel, has_unit_stride};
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

/// Launches a kernel that is quicker than the plain one, if it takes the call, and gives the rows of its jobs.
pub(super) type Quick<T> = fn(&Plan<'_>, &Jobs<'_>, [usize; 2], &mut Tensors<'_, T>) -> Result<Option<usize>>;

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
    let (params, mut tiles) = (&jobs.params, Tiles::plain::<T>(plan, problem.head_dims, 1, &jobs.params.variant));
    let launch = |kernel: PlannedKernel<'_, _>, grid: Grid, sizes, tensors: &mut Tensors<'_, T>| {
        kernel.launch(
            grid,
            (tensors.inputs, &mut tensors.out.view, tensors.logarithms.each_mut(), sizes, &*params.args()),
        )
    };
    match quick.map(|quick| quick(plan, &jobs, problem.head_dims, &mut tensors)).transpose()?.flatten() {
        Some(rows) => tiles.scores[0] = rows,
        None => {
            let (sizes, count) = jobs.of(tiles.scores[0]);
            launch(params.kernel(plan, plain_attention::<T>, tiles)?, tiles.grid(count), sizes, &mut tensors)?;
        }
    }
    let (sizes, count) = jobs.of(tiles.scores[0]);
    let repair = params.kernel(plan, repair_attention::<T>, tiles)?;
    launch(repair, plan.early(Grid::new(count, warp::SIZE)), sizes, &mut tensors)?;
    tensors.out.finish(plan)?;
    problem.check_sequences()
}

pub(super) fn persistent<T: Half>(
    plan: &Plan<'_>,
    jobs: &Jobs<'_>,
    head_dims: [usize; 2],
    tensors: &mut Tensors<'_, T>,
) -> Result<Option<usize>> {
    let (params, multiprocessors) = (&jobs.params, plan.multiprocessors());
    if params.variant.has(Input::Pages) {
        return Ok(None);
    }
    // A pack has only the configuration for many long sequences.
    let (assumed, extent) = if plan.is_precompiled() { (1, [1, 1 << 20]) } else { (multiprocessors, jobs.extent()) };
    let best = Config::choose(plan.features(), assumed, extent, head_dims, &params.variant);
    let config = plan.choose(best, || best.alternatives(plan.features(), &params.variant));
    let (sizes, count) = jobs.of(config.queries());
    params.kernel(plan, kernel::attention::<T>, config)?.launch(
        plan.early(Grid::new(count.min(multiprocessors), config.threads())),
        (tensors.inputs, &mut tensors.out.view, tensors.logarithms.each_mut(), sizes, &*params.args()),
    )?;
    Ok(Some(config.queries()))
}
