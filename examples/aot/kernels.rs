use mosaic::prelude::*;

/// `y = x * x`.
#[kernel]
pub fn square(x: &Tensor<f32, 1>, y: &mut Tensor<f32, 1>) {
    let i = thread::global_index();
    if i < y.len() {
        y[i] = x[i] * x[i];
    }
}
