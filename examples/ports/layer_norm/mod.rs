//! Layer normalisation of each row, and its gradients.

mod kernel;

use mosaic::prelude::*;

use super::Variants;
use super::support::{compare, scattered, sum, upload};

/// The width, the threads, and the blocks on each SM.
const BACKWARD: [[usize; 3]; 7] =
    [[1024, 128, 6], [1024, 64, 8], [4096, 512, 2], [4096, 256, 2], [5120, 640, 1], [5120, 320, 1], [5120, 128, 2]];

pub fn variants() -> anyhow::Result<Variants> {
    let mut all = vec![("sum_columns".to_owned(), kernel::sum_columns().mlir()?.into())];
    for n in [1024, 4096, 5120] {
        for sizes @ [_, threads, ahead] in
            [16, 32].into_iter().flat_map(|each| [20, 21].map(|bits| [n, n / each, (1 << bits) / n]))
        {
            all.push((format!("forward,n={n},threads={threads},ahead={ahead}"), kernel::forward(sizes).mlir()?.into()));
        }
    }
    for [n, threads, resident] in BACKWARD {
        let label = format!("backward,n={n},threads={threads},resident={resident}");
        all.push((label, kernel::backward([n, threads, resident]).mlir()?.into()));
    }
    Ok(all)
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let (shape @ [rows, width], blocks, epsilon) = ([11, 200], 3, 1e-5);
    let [x, dy, weight, bias] =
        [(rows, 1), (rows, 2), (1, 3), (1, 4)].map(|(rows, seed)| scattered(rows * width, seed));
    let x = Vec::from_iter(x.iter().enumerate().map(|(at, x)| x + (at / width) as f64));
    let matrices = [upload(stream, &x, shape)?, upload(stream, &dy, shape)?];
    let vectors = [upload(stream, &weight, [width])?, upload(stream, &bias, [width])?];
    let (mut y, mut dx, mut moments) = (stream.zeros(shape)?, stream.zeros(shape)?, stream.zeros([2 * rows])?);
    let (mut parts, mut sums) = (stream.zeros([2 * blocks, width])?, stream.zeros([2 * width])?);

    let arguments = ((&matrices[0], &vectors[0], &vectors[1]), (&mut y, &mut moments), epsilon as f32);
    engine.load(kernel::forward([256, 64, 4]))?.launch(stream, Grid::new(rows, 64), arguments)?;
    let arguments = ((matrices.each_ref(), &vectors[0], &moments), (&mut dx, &mut parts));
    engine.load(kernel::backward([256, 64, 1]))?.launch(stream, Grid::new(blocks, 64), arguments)?;
    let (parts, grid) = (parts.reshape([blocks, 2 * width])?, Grid::new(sums.len().div_ceil(32), 256));
    engine.load(kernel::sum_columns)?.launch(stream, grid, (&parts, &mut sums))?;

    let each = |element: &dyn Fn(usize) -> f64| Vec::from_iter((0..rows * width).map(element));
    let row_mean = |at: usize, term: &dyn Fn(usize) -> f64| sum(width, |i| term(at - at % width + i)) / width as f64;
    let centred = each(&|at| x[at] - row_mean(at, &|i| x[i]));
    let scale = each(&|at| (row_mean(at, &|i| centred[i].powi(2)) + epsilon).powf(-0.5));
    let (normal, weighted) = (each(&|at| centred[at] * scale[at]), each(&|at| dy[at] * weight[at % width]));
    let shift = |at: usize| row_mean(at, &|i| weighted[i] * (normal[i] * normal[at] + 1.0));
    compare("y", stream.download(&y)?, &each(&|at| normal[at] * weight[at % width] + bias[at % width]), 4e-3)?;
    compare("dx", stream.download(&dx)?, &each(&|at| (weighted[at] - shift(at)) * scale[at]), 4e-3)?;
    let dw = (0..width).map(|column| sum(rows, |row| dy[row * width + column] * normal[row * width + column]));
    let db = (0..width).map(|column| sum(rows, |row| dy[row * width + column]));
    compare("dw and db", stream.download(&sums)?, &Vec::from_iter(dw.chain(db)), 1e-4)
}
