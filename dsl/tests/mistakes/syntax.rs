extern crate mosaic_dsl as mosaic;
use mosaic::prelude::*;

#[kernel]
fn returns_a_value(x: f32) -> f32 {
    x
}

#[kernel(blocks = 4)]
fn unknown_option() {}

#[kernel]
fn question_mark() {
    Some(1)?;
}

#[kernel]
fn no_initial_value() {
    let mut _x: u32;
}

#[kernel]
fn unsupported_format(n: u32) {
    println!("{n:x}");
}

#[kernel]
fn unknown_label() {
    for _ in 0..2 {
        break 'outer;
    }
}

#[kernel]
fn binds_a_copy(mut n: u32) {
    let ref mut _place = n;
}

#[kernel]
fn assigns_to_a_result(n: u32) {
    n.abs() = 1;
    (n, n) += (1, 1);
}

#[kernel]
fn configured_arm(n: u32) {
    match n {
        #[cfg(any())]
        0 => {}
        _ => {}
    }
}

fn main() {}
