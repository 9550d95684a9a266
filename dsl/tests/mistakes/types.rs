extern crate mosaic_dsl as mosaic;
use mosaic::prelude::*;

#[kernel]
fn mixed_arithmetic(n: u32, y: &mut Tensor<f32, 1>) {
    y[0] = y[1] * n;
}

#[kernel]
fn wrong_element(n: u32, y: &mut Tensor<f32, 1>) {
    y[0] = n;
}

#[kernel]
fn mixed_comparison(n: u32, y: &mut Tensor<f32, 1>) {
    assert!(n < y.len());
}

#[kernel]
fn number_as_condition(n: u32, y: &mut Tensor<f32, 1>) {
    if n {
        y[0] = 1.0;
    }
}

#[kernel]
fn arms_differ(n: u32, x: f32) {
    let _ = if n > 0 { n } else { x };
}

#[device]
fn wrong_result(x: f32) -> u32 {
    x
}

#[kernel]
fn variable_changes_type(n: u32, x: f32) {
    let mut total = n;
    total = x;
}

fn main() {}
