//! What fast kernels have in common, built on the language with no op of its own.

mod philox;
mod pipeline;
mod scheduler;

pub use philox::{Philox, Positions};
pub use pipeline::{Consumer, Pipeline, Producer, Slot};
pub use scheduler::Scheduler;
