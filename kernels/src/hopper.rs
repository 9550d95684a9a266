//! What the products' models of cycles all assume of a Hopper SM.

/// The bytes that reach it in a cycle.
pub(crate) const FROM_L2: f64 = 58.0;
pub(crate) const FROM_MEMORY: f64 = 17.0;
/// The cycles that a cluster adds to a launch.
pub(crate) const CLUSTER: f64 = 1200.0;
