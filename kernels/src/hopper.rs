//! What the products' models of cycles all assume of a Hopper SM.

use std::fmt::Debug;

use mosaic::operator::Plan;
use mosaic::prelude::Grid;

/// The bytes that reach it in a cycle.
pub(crate) const FROM_L2: f64 = 58.0;
pub(crate) const FROM_MEMORY: f64 = 16.0;
/// The cycles that TMA takes to fill a line outside the tensor with zeros.
pub(crate) const EMPTY_LINE: f64 = 7.0;
/// The cycles that a cluster adds to a launch.
pub(crate) const CLUSTER: f64 = 1000.0;
/// The cycles from which a kernel needs memory's whole bandwidth more than an early start.
const LONG: f64 = 14000.0;

/// The cycles of things that overlap, and the better the higher the power.
pub(crate) fn together<const N: usize>(power: i32, cycles: [f64; N]) -> f64 {
    cycles.iter().map(|own| own.powi(power)).sum::<f64>().powf(f64::from(power).recip())
}

/// Lets a product of so many cycles start early, unless that slows it. Early blocks crowd onto the SMs that the kernel before
/// leaves free, so a grid that does not fill the GPU would use some of its GPCs, and their bandwidth, much more than others.
pub(crate) fn launch(plan: &Plan<'_>, grid: Grid, blocks: usize, cycles: f64) -> Grid {
    if cycles > LONG && 6 * blocks < 5 * plan.multiprocessors() { grid } else { plan.early(grid) }
}

/// The candidate with the fewest cycles, if there is any. A trial ranks the others by theirs.
pub(crate) fn fastest<C: Copy + Debug + PartialEq>(
    plan: &Plan<'_>,
    candidates: impl Iterator<Item = C>,
    cycles: impl Fn(C) -> f64,
) -> Option<C> {
    let mut all = Vec::from_iter(candidates.map(|candidate| (cycles(candidate), candidate)));
    all.sort_by(|one, other| one.0.total_cmp(&other.0));
    Some(plan.choose(all.first()?.1, || all.iter().map(|it| it.1).collect()))
}
