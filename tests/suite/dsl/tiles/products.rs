//! The tensor cores, with each kind of operand.

use mosaic::dsl::mma::Multiplies;
use mosaic::prelude::*;

use super::{run, table};

const SIDE: usize = 64;

fn element(row: usize, column: usize) -> i32 {
    ((row * 31 + column * 17 + row * column) % 5) as i32 - 2
}

/// Checks that `multiply` gives the product of a matrix and what `second` picks from it.
fn check<A: Storable, B: Storable, S: Number>(
    scope: Scope,
    multiply: impl FnOnce(Accumulator<S>, Tile<A>, SharedTile<A>, SharedTile<B>) -> Tile<S>,
    term: impl Fn(usize, usize, usize) -> i32,
) {
    let (sizes, threads) = ([SIDE; 2], if scope == Scope::Warp { 32 } else { 128 });
    let got = run([1, threads], (sizes, element), sizes, |x, y| {
        let (tile, a, b) = (x.load_tile(scope.tile(sizes), (0, 0)), SharedTile::new(sizes), SharedTile::new(sizes));
        a.store(tile.cast());
        b.store(tile.cast());
        scope.sync();
        y.store_tile((0, 0), multiply(Accumulator::new(tile.cast()), tile.cast(), a, b).cast::<i32>());
    });
    let expected = |row, column| element(row, column) + (0..SIDE).map(|k| term(row, column, k)).sum::<i32>();
    assert_eq!(got.unwrap_or_else(|error| panic!("{error}")), table(sizes, expected));
}

fn with_k_last<A: Storable + Multiplies<B, Sum: Number>, B: Storable>() {
    let term = |row, column, k| 2 * element(row, k) * element(column, k);
    check::<A, B, A::Sum>(
        Scope::Warpgroup,
        |sums, tile, a, b| sums.mma(a, b.transposed()).mma(tile, b.transposed()).wait(),
        term,
    );
}

#[test]
fn every_type_multiplies() {
    with_k_last::<f16, f16>();
    with_k_last::<bf16, bf16>();
    with_k_last::<f32, f32>();
    with_k_last::<f8e4m3, f8e5m2>();
    with_k_last::<i8, i8>();
}

#[test]
fn the_first_operand_can_be_transposed() {
    for scope in [Scope::Warp, Scope::Block] {
        let term = |row, column, k| element(k, row) * element(k, column);
        check::<f16, f16, f32>(scope, |sums, _, a, b| sums.mma(a.transposed(), b).wait(), term);
    }
}

#[test]
fn a_wait_can_leave_later_products_running() {
    let multiply = |sums: Accumulator<f32>, tile: Tile<f16>, a: SharedTile<f16>, b: SharedTile<f16>| {
        let (first, second) = (sums.mma(a, b), Accumulator::zeros(tile.shape()).mma(a, b.transposed()));
        first.wait_leaving(1) - second.wait()
    };
    check(Scope::Warpgroup, multiply, |row, column, k| element(row, k) * (element(k, column) - element(column, k)));
}
