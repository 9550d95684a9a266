extern crate mosaic_dsl as mosaic;
use mosaic::prelude::*;

#[kernel]
fn wrong_rank(m: &mut Tensor<f32, 2>) {
    m[(0, 0)] = m[1];
}

#[kernel]
fn float_index(i: f32, x: &Tensor<f32, 1>) {
    let _ = x[i];
}

#[kernel]
fn vector_without_alignment(x: &Tensor<f32, 1>) {
    x.load_vector::<4>(0);
}

#[kernel]
fn atomic_on_bytes(x: &mut Tensor<u8, 1>) {
    x.atomic_add(0, 1);
}

fn main() {}
