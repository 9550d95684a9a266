//! The command line's contract, checked on the real binary.

mod artifacts;
mod c_panics;
mod c_programs;
mod cache;
mod compile;
mod files;
mod interrupt;
mod manual;
mod profile;
mod ptx;
#[path = "../../../tests/suite/hardening/random.rs"]
mod random;
mod run;
mod simulator;
mod support;
