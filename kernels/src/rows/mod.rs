//! What the kernels share that work along each row of a matrix, and read it once.

mod config;
mod exponentials;
mod part;
mod passes;
mod shifted;

use mosaic::dsl::Float;
use mosaic::operator::{Access, Plan, Result, VECTOR_BYTES};
use mosaic::runtime::View;

pub(crate) use self::config::{Config, Holder, Operation};
use self::config::{MOST_BLOCKS, PORTABLE_BLOCKS, Problem};
pub(crate) use self::exponentials::{exp, exponentials};
pub(crate) use self::part::Part;
pub(crate) use self::passes::{Passes, gather};
pub(crate) use self::shifted::shifted;
use crate::precompiled::coarse;

/// How far the first row is from being aligned, and how that changes from row to row.
pub(crate) fn skew<T: Float, A>(view: &View<'_, T, 2, A>) -> [usize; 2] {
    [view.address() as usize, (view.strides()[0] as usize).wrapping_mul(size_of::<T>())]
        .map(|bytes| bytes % VECTOR_BYTES)
}

/// The configuration for the rows of `x`, whose other tensors allow `others`.
pub(crate) fn configure<T: Float>(
    plan: &Plan<'_>,
    operation: Operation,
    x: &View<'_, T, 2>,
    others: &[Access],
    can_skew: bool,
) -> Result<Config> {
    let (length, access) = (x.shape()[1], others.iter().copied().fold(Access::of(x), Access::min));
    let (dtype, max_cluster_blocks) = (T::DTYPE, if plan.has_clusters() { MOST_BLOCKS } else { 1 });
    let problem = Problem { operation, length, dtype, access, can_skew, max_cluster_blocks };
    if plan.is_precompiled() {
        return Ok(Problem { access: coarse(plan, access), ..problem }.precompiled());
    }
    let is_portable = problem.config().blocks <= PORTABLE_BLOCKS;
    let most = if is_portable { PORTABLE_BLOCKS } else { plan.max_cluster_blocks()? };
    let problem = Problem { max_cluster_blocks: most.min(max_cluster_blocks), ..problem };
    let best = problem.config();
    Ok(plan.choose(best, || problem.alternatives(best)))
}
