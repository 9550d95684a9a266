//! The gradients of softmax and of the norms.

mod config;
mod kernels;

use mosaic::operator::{Access, Plan, Result, for_access};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use self::config::Config;
pub(crate) use self::config::Kind;
use self::kernels::{SUMS, sum_rows};
use crate::column_sums::column_sums;

/// `inputs` are `x`, `dy` and what is added to `dx`. `vectors` are the gradients of the weight and of the bias. Whatever
/// a call lacks is empty.
pub(crate) fn row_gradient<T: Float>(
    plan: &Plan<'_>,
    kind: Kind,
    (inputs, weight, terms): ([View<'_, T, 2>; 3], View<'_, T>, [f32; 2]),
    dx: ViewMut<'_, T, 2>,
    vectors: Vec<ViewMut<'_, T, 2>>,
) -> Result<()> {
    let [rows, length] = dx.shape();
    let access = inputs.iter().map(Access::of).fold(Access::of(&dx).min(Access::of(&weight)), Access::min);
    let count = vectors.iter().rposition(|vector| !vector.is_empty()).map_or(0, |last| last + 1);
    let config = Config::new(kind, length, size_of::<T>(), access, !inputs[2].is_empty(), count);
    let [down, across] = config.blocks([rows, length], plan.multiprocessors());
    let mut sums = plan.scratch([SUMS, if config.holds_rows { 0 } else { rows }])?;
    let mut parts = plan.scratch([count, down, across * config.tile[1]])?;
    for_access!(access, L => {
        if !config.holds_rows {
            let grid = plan.early(Grid::new(rows.div_ceil(config.tile[0]), config.threads));
            plan.launch(sum_rows::<T, L>, config, grid, (([inputs[0], inputs[1]], weight, terms[1]), sums.as_view_mut()))?;
        }
        let grid = plan.early(Grid::new([down, across, 1], config.threads));
        plan.launch(kernels::row_gradient::<T, L>, config, grid, ((inputs, weight, &sums), terms, (dx, parts.as_view_mut())))?;
    });
    let mut vectors = vectors.into_iter().take(count);
    let mut next = || vectors.next().map_or_else(|| plan.scratch([0, 0]), Ok);
    column_sums(plan, parts.into_shared().slice(2, ..length)?, (next()?, next()?))
}
