//! Where the time goes.
#![allow(dead_code)]

mod cupti;
mod data;
mod measure;

pub use cupti::Cupti;
pub use cupti::callbacks::{Callback, CallbackTrace, ResourceEvent};
pub use data::{Direction, KernelRun, Work};
pub use measure::{Measurement, Method, measure};
