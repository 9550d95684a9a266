extern crate mosaic_dsl as mosaic;
use mosaic::prelude::*;

#[kernel(threads = 128)]
fn reads_before_the_wait(y: &mut Tensor<f32, 2>) {
    let (a, b) = (SharedTile::<f16>::new([64, 64]), SharedTile::<f16>::new([64, 64]));
    y.store_tile((0, 0), Accumulator::zeros(block::tile([64, 64])).mma(a, b));
}

#[kernel(threads = 128)]
fn multiplies_two_types() {
    let (a, b) = (SharedTile::<i8>::new([64, 64]), SharedTile::<u64>::new([64, 64]));
    Accumulator::<i32>::zeros(block::tile([64, 64])).mma(a, b).wait();
}

#[kernel(threads = 128)]
fn stores_to_an_input(x: &Tensor<f32, 2>) {
    tma::store(Scope::Block, SharedTile::new([8, 8]), x, (0, 0));
}

#[kernel(threads = 128)]
fn forgets_an_axis(x: &Tensor<f32, 3>) {
    x.load_tile(block::tile([8, 8]), (0, 0));
}

fn main() {}
