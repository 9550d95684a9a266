//! All the tests that need the compiler. `MOSAIC_DEVICE` chooses where kernels run.
//!
//! Tests that only a real GPU can run are ignored unless `--include-ignored` is given.

mod lowering;
mod programs;
mod support;
