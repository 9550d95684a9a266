//! What the products' models of cycles all assume of a Hopper SM.

use std::fmt::Debug;

use mosaic::operator::Plan;

/// The bytes that reach it in a cycle.
pub(crate) const FROM_L2: f64 = 58.0;
pub(crate) const FROM_MEMORY: f64 = 17.0;
/// The cycles that TMA takes to fill a line outside the tensor with zeros.
pub(crate) const EMPTY_LINE: f64 = 7.0;
/// The cycles that a cluster adds to a launch.
pub(crate) const CLUSTER: f64 = 1200.0;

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
