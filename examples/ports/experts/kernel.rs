use mosaic::prelude::*;

/// `slots` has the numbers of the choices, sorted by expert, and each expert's are padded with -1 to whole tiles.
/// Each token makes `top` choices, and each choice has a gate and a row of `y`.
#[kernel(threads = 2 * m)]
pub fn experts(
    #[comptime] ([m, n], top): ([usize; 2], i32),
    (x, w, gates): (&Tensor<bf16, 2>, &Tensor<bf16, 3>, &Tensor<f32, 2>),
    [slots, owners]: [&Tensor<i32, 1>; 2],
    y: &mut Tensor<bf16, 2>,
) {
    for (row, column) in Scheduler::new([slots.dim(0), w.dim(1)], [m, n]).in_bands(8) {
        let (choices, expert) = (slots.load_tile([1, m], row).transpose(), owners[row / m]);
        let (choices, mut sums) = (choices.only_where(choices >= 0), Tile::zeros([m, n]));
        for k in (0..x.dim(1)).step_by(64) {
            sums = dot(x.load_rows(choices / top, 64, k), w.load_tile([n, 64], (expert, column, k)).transpose(), sums);
        }
        y.store_rows(choices, column, (sums * gates.load_rows(choices, 1, 0)) as bf16);
    }
}
