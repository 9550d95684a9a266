extern crate mosaic_dsl as mosaic;
use mosaic::prelude::*;

#[kernel]
fn host_type_as_parameter(_name: String) {}

#[kernel]
fn host_type_in_a_variable() {
    let mut _names = String::new();
}

#[device]
fn unrolled(#[comptime] _rounds: usize) {}

#[kernel]
fn run_time_value_for_comptime(n: usize) {
    unrolled(n);
}

fn main() {}
