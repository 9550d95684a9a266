use mosaic::prelude::*;

/// `y = a * x + y`, with a thread for each element. It takes views of any stride.
#[kernel]
pub fn saxpy(a: f32, x: &Tensor<f32, 1>, y: &mut Tensor<f32, 1>) {
    let i = thread::global_index();
    if i < y.len() {
        y[i] = a * x[i] + y[i];
    }
}

/// How many elements a thread of [`saxpy_vectors`] takes: 16 bytes of each array.
pub const WIDTH: usize = 4;

/// The same with 16-byte accesses, which keep enough bytes in flight to fill the memory bus.
#[kernel]
pub fn saxpy_vectors(a: f32, x: &Tensor<f32, 1, Aligned>, y: &mut Tensor<f32, 1, Aligned>) {
    let i = thread::global_index() * WIDTH;
    if i + WIDTH <= y.len() {
        let (xs, ys) = (x.load_vector::<WIDTH>(i), y.load_vector::<WIDTH>(i));
        y.store_vector::<WIDTH>(i, std::array::from_fn(|k| a * xs[k] + ys[k]));
    } else {
        for j in i..y.len() {
            y[j] = a * x[j] + y[j];
        }
    }
}
