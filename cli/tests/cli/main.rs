//! The command line's contract, checked on the real binary.

mod compile;
mod files;
mod run;
mod simulator;
mod support;
