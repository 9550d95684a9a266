//! The products on either side of a gated linear unit, with the unit in their epilogues.
//!
//! Large products on a GPU with `wgmma` take one kernel each. Others take plain products and an elementwise kernel, which
//! round in the same places.

mod kernels;

use mosaic::Feature;
use mosaic::operator::{Access, Plan, is_copyable};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, View, ViewMut};

use self::kernels::{CLUSTER, Fusion, MOST_STEPS, TILE};
use super::config::LINE_BYTES;
use super::product::MOST;
use super::{Extras, Mode, matmul};
use crate::activation::Activation;
use crate::elementwise::{glu, glu_backward};
use crate::{Half, Result};

/// The fused kernel's configuration and grid, if it suits a product with this `a` and so many columns, and TMA can take
/// the other matrices.
fn fused<T: Half>(
    plan: &Plan<'_>,
    activation: Activation,
    a: View<'_, T, 2>,
    columns: usize,
    others: &[View<'_, T, 2>],
) -> Option<(Fusion, Grid)> {
    let ([rows, depth], clusters) = (a.shape(), plan.multiprocessors() / CLUSTER);
    let (tiles, steps) =
        (rows.div_ceil(TILE[0] * CLUSTER) * columns.div_ceil(TILE[1]), (depth * size_of::<T>()).div_ceil(LINE_BYTES));
    let fits = |view: &View<'_, T, 2>| is_copyable(view) && Access::of(view) == Access::Vectors;
    // Its tiles are large, so a last round that is part empty must not count for much.
    let fills_gpu = clusters > 0 && rows > TILE[0] && tiles >= 3 * clusters;
    let is_possible = plan.features().has(Feature::Wgmma) && rows.max(depth).max(columns) <= MOST;
    // A short main loop hides little, and none hides an error function.
    let is_hidden = steps >= 4 && activation != Activation::Gelu;
    let is_hidden = is_hidden && (!plan.is_precompiled() || steps >= MOST_STEPS && activation == Activation::Silu);
    (is_possible && fills_gpu && is_hidden && fits(&a) && others.iter().all(fits)).then(|| {
        let fusion = Fusion { activation, steps: 1 << steps.min(MOST_STEPS).ilog2() };
        (fusion, plan.early(Grid::new(clusters * CLUSTER, kernels::THREADS)))
    })
}

/// `gated = activation(gate) * up`, where those two are the products of `x` and the transposes of the weights. They are
/// also written, unless they are empty.
pub(crate) fn forward<T: Half>(
    plan: &Plan<'_>,
    (activation, mode): (Activation, Mode),
    (x, weights): (View<'_, T, 2>, [View<'_, T, 2>; 2]),
    [gate, up]: [ViewMut<'_, T, 2>; 2],
    gated: ViewMut<'_, T, 2>,
) -> Result<()> {
    let shape = gated.shape();
    let others = [weights[0], weights[1], gate.as_view(), up.as_view(), gated.as_view()];
    if let Some((fusion, grid)) =
        fused(plan, activation, x, 2 * shape[1], &others).filter(|_| gate.is_empty() == up.is_empty())
    {
        let (saves, operands) = (!gate.is_empty(), [x.with_rank()?, weights[0].with_rank()?, weights[1].with_rank()?]);
        return plan.launch(kernels::gate_and_up::<T>, (fusion, saves), grid, (operands, (gate, up, gated)));
    }
    let [gate, up] = [(gate, weights[0]), (up, weights[1])].map(|(given, weight)| -> Result<_> {
        let mut product = if given.is_empty() { plan.scratch(shape)? } else { given };
        matmul(plan, Extras::none(mode)?, [x, weight.transpose()], product.as_view_mut())?;
        Ok(product.into_shared())
    });
    glu(plan, activation, [gate?, up?], gated)
}

/// The gradients of `gate` and `up`, where that of `activation(gate) * up` is `d_y · weight`.
pub(crate) fn backward<T: Half>(
    plan: &Plan<'_>,
    (activation, mode): (Activation, Mode),
    ([d_y, weight], [gate, up]): ([View<'_, T, 2>; 2], [View<'_, T, 2>; 2]),
    [d_gate, d_up]: [ViewMut<'_, T, 2>; 2],
) -> Result<()> {
    let others = [weight, gate, up, d_gate.as_view(), d_up.as_view()];
    if let Some((fusion, grid)) = fused(plan, activation, d_y, gate.shape()[1], &others) {
        let operands = [d_y.with_rank()?, weight.with_rank()?];
        return plan.launch(kernels::gate_and_up_gradients::<T>, fusion, grid, (operands, [gate, up], (d_gate, d_up)));
    }
    let mut d_gated = plan.scratch(gate.shape())?;
    matmul(plan, Extras::none(mode)?, [d_y, weight], d_gated.as_view_mut())?;
    glu_backward(plan, activation, [gate, up, d_gated.into_shared()], (d_gate, d_up))
}
