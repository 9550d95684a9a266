//! What fast kernels have in common, built on the language with no op of its own.

mod pipeline;
mod scheduler;

pub use pipeline::{Consumer, Pipeline, Producer, Slot};
pub use scheduler::Scheduler;
