//! Tiles, from Rust source to answers.

mod dot;
mod elements;
mod elementwise;
pub mod examples;
mod gather;
mod indexed;
mod int4;
mod masks;
mod mistakes;
mod ports;
mod products;
mod registers;
mod roles;
mod shared;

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
