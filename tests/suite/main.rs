//! All the tests that need the compiler. `MOSAIC_DEVICE` chooses where kernels run.
//!
//! Tests that only a real GPU can run are ignored unless `--include-ignored` is given.

mod blackwell;
mod conformance;
mod driver_failures;
mod dsl;
mod engine;
mod gpu_checks;
mod gpu_failures;
mod hardening;
mod heap;
mod kernels;
mod linalg;
mod lowering;
mod packs;
mod profile;
mod programs;
mod random;
mod runtime;
mod sim;
mod support;
mod tiles;
mod tune;
