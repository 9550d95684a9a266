extern crate mosaic_dsl as mosaic;
use mosaic::prelude::*;

#[kernel]
fn writes_read_only(x: &Tensor<f32, 1>) {
    x[0] = 1.0;
}

#[kernel]
fn unchecked_without_unsafe(x: &Tensor<f32, 1>) {
    x.load_unchecked(0);
}

#[kernel]
fn assigns_immutable(n: u32) {
    let total = n;
    if total > 0 {
        total = n + 1;
    }
}

#[kernel]
fn match_misses_a_case(n: u8) {
    match n {
        0 => {}
        2.. => {}
    }
}

fn main() {}
