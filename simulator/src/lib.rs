//! A simulated H100, which runs kernels that were compiled for the host and checks what they do.
//!
//! A launch (`launch`) hands clusters to workers (`scheduler`); a launch without clusters has clusters of one block.
//! Each GPU thread is a coroutine (`fiber`) that runs until it must wait. Its code calls back for every memory access
//! (`access`) and for every instruction that needs a GPU (`ops`). Those calls work on a `cluster::Cluster`, where
//! vector clocks (`clock`) and shadow memory (`shadow`) let `check` find the races. Atomics and
//! fences add to the clocks (`cluster::ordering`), and proxy fences are kept beside them (`clock::proxies`).
//!
//! It knows no devices: the runtime's back end gives it modules, memory and launches, and tells `streams` what orders
//! those. This is not a stable interface.

mod access;
mod check;
mod clock;
mod cluster;
mod fiber;
mod floats;
mod launch;
mod locate;
pub mod memory;
mod module;
mod ops;
mod options;
mod patterns;
mod place;
mod report;
mod scheduler;
mod shadow;
pub mod streams;
mod watch;
mod workers;

pub use launch::{Launch, MULTIPROCESSORS, resident_threads};
pub use module::{Kernel, Module};
pub use ops::encode_tensor_map;
pub use options::SimOptions;
pub use patterns::{AccessPattern, PatternKind, Patterns};

/// As on an H100.
pub const MAX_CLUSTER_BLOCKS: usize = 16;
