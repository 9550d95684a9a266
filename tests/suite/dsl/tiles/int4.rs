//! Packed 4-bit integers.

use mosaic::prelude::*;

use super::{run, table};

fn word(row: usize, column: usize) -> u32 {
    (row as u32 * 64 + column as u32 + 1).wrapping_mul(0x9e37_79b9)
}

fn level(row: usize, column: usize) -> i32 {
    let (q, s, w, h) = (column / 32, column / 8 % 4, column / 2 % 4, column % 2);
    (word(row, 4 * q + w) >> (16 * h + 4 * s) & 15) as i32
}

fn check<T: Float>(threads: usize, [rows, words]: [usize; 2]) {
    let unpacked = run([1, threads], ([rows, words], word), [rows, 8 * words], |x, y| {
        y.store_tile((0, 0), x.load_tile(block::tile([rows, words]), (0, 0)).unpack_int4::<T>().cast::<i32>());
    });
    assert_eq!(unpacked.unwrap(), table([rows, 8 * words], |row, column| level(row, column) - 8));
}

fn check_zero_points<T: Float>() {
    let unpacked = run([1, 32], ([16, 4], word), [16, 32], |x, y| {
        let zero_points = Tile::<u32>::iota([16, 1], 0).cast::<T>();
        y.store_tile((0, 0), x.load_tile([16, 4], (0, 0)).unpack_int4_less(zero_points).cast::<i32>());
    });
    assert_eq!(unpacked.unwrap(), table([16, 32], |row, column| level(row, column) - row as i32));
}

#[test]
fn each_row_can_have_its_own_zero_point() {
    check_zero_points::<bf16>();
    check_zero_points::<f16>();
}

#[test]
fn words_unpack_in_the_documented_order() {
    check::<bf16>(32, [16, 8]);
    check::<f16>(128, [64, 12]);
    check::<bf16>(64, [3, 4]);
}
