//! Tiles, from Rust source to answers.

mod dot;
mod elements;
mod elementwise;
pub mod examples;
mod functions;
mod gather;
mod in_flight;
mod indexed;
mod int4;
mod masks;
mod mistakes;
mod pipelined;
mod ports;
mod products;
mod rearrange;
mod registers;
mod report;
mod roles;
mod shared;
mod sort;
mod variants;

use mosaic::dsl::{KernelDef, require};
use mosaic::prelude::*;

type Matrix<T> = Tensor<T, 2>;
/// A reduction, on the host.
type Join = fn(i32, i32) -> i32;

/// Scopes, each with the threads of a block that is one of them.
const SCOPES: [(Scope, usize); 4] =
    [(Scope::Warp, 32), (Scope::Warpgroup, 128), (Scope::Block, 64), (Scope::Block, 96)];

/// The elements of a matrix, row by row.
fn table<T>([rows, columns]: [usize; 2], element: impl Fn(usize, usize) -> T) -> Vec<T> {
    (0..rows * columns).map(|index| element(index / columns, index % columns)).collect()
}

/// Numbers from -11 to 11 in no order, many of them equal.
fn jumbled(row: usize, column: usize) -> i32 {
    ((label(row, column) as u32).wrapping_mul(2_654_435_761) >> 9) as i32 % 23 - 11
}

/// Runs `body` on jumbled numbers, and gives each line of its output along `axis`, with the same line of the input.
#[track_caller]
fn lines(
    threads: usize,
    [from, to]: [[usize; 2]; 2],
    axis: usize,
    body: impl FnOnce(&Matrix<i32>, &mut Matrix<i32>),
) -> Vec<(Vec<i32>, Vec<i32>)> {
    let got = run([1, threads], (from, jumbled), to, body).unwrap_or_else(|error| panic!("{error}"));
    let line = |all: &[i32], shape: [usize; 2], at: usize| -> Vec<i32> {
        (0..shape[axis])
            .map(|along| all[if axis == 0 { along * shape[1] + at } else { at * shape[1] + along }])
            .collect()
    };
    (0..from[1 - axis]).map(|at| (line(&got, to, at), line(&table(from, jumbled), from, at))).collect()
}

/// A shape or a position that has these values along `axis` and across it.
fn oriented(axis: usize, along: usize, across: usize) -> [usize; 2] {
    if axis == 0 { [along, across] } else { [across, along] }
}

/// Stores each tile after the one before, along `axis`.
fn store_in_turn(y: &mut Matrix<i32>, axis: usize, tiles: &[Tile<i32>]) {
    tiles.iter().fold(0, |start, &tile| {
        y.store_tile(<(usize, usize)>::from(oriented(axis, start, 0)), tile);
        start + tile.shape().sizes()[axis]
    });
}

/// For each of the `SCOPES` twice: an axis, a tile's sizes along it and across it, and how much of it is present.
const LINES: [(usize, usize, usize, usize); 8] = [
    (1, 64, 3, 50),
    (1, 1024, 1, 1001),
    (0, 32, 8, 32),
    (1, 96, 2, 77),
    (0, 24, 4, 21),
    (0, 128, 2, 99),
    (1, 197, 1, 197),
    (1, 1, 6, 1),
];

/// Different in every element.
fn label(row: usize, column: usize) -> i32 {
    (1000 * row + column) as i32
}

/// Runs `body` in one cluster of `[blocks, threads]`, from a matrix that `element` fills to one that starts as zeros.
fn run<A: Storable, R: Storable>(
    [blocks, threads]: [usize; 2],
    (from, element): ([usize; 2], impl Fn(usize, usize) -> A),
    to: [usize; 2],
    body: impl FnOnce(&Matrix<A>, &mut Matrix<R>),
) -> mosaic::Result<Vec<R>> {
    let kernel = KernelDef::<(&Matrix<A>, &mut Matrix<R>)>::trace("tested", &["x", "y"], |(x, y)| {
        require::threads(threads);
        require::cluster(blocks);
        body(x, y);
    });
    let stream = crate::support::stream();
    let (x, mut y) = (stream.upload(&table(from, element))?.reshape(from)?, stream.zeros(to)?);
    Engine::new(stream.device()).load(kernel)?.launch(&stream, Grid::new(blocks, threads), (&x, &mut y))?;
    Ok(stream.download(&y)?)
}

/// Checks that `body` turns a matrix of labels into the one that `expected` fills.
#[track_caller]
fn check(
    launch: [usize; 2],
    [from, to]: [[usize; 2]; 2],
    body: impl FnOnce(&Matrix<i32>, &mut Matrix<i32>),
    expected: impl Fn(usize, usize) -> i32,
) {
    let got = run(launch, (from, label), to, body).unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(got, table(to, expected));
}
