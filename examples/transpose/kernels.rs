use mosaic::prelude::*;

/// The side of the square that a block moves.
pub const TILE: usize = 32;
/// How many of its rows a block moves at a time.
pub const ROWS: usize = 8;

/// `to[(c, r)] = from[(r, c)]`. A tile goes through shared memory, so that a warp both reads and writes along a row.
#[kernel(threads = [TILE, ROWS])]
pub fn transpose<T: Number>(from: &Tensor<T, 2>, to: &mut Tensor<T, 2>) {
    // The spare column puts the elements of a column in different banks.
    let mut tile = Shared::<T, 2>::new([TILE, TILE + 1]);
    let ([x, y, _], [rows, columns]) = (thread::index_xyz(), from.shape());
    let [left, top, _] = block::index_xyz().map(|index| index * TILE);

    for step in (0..TILE).step_by(ROWS) {
        if top + y + step < rows && left + x < columns {
            tile[(y + step, x)] = from[(top + y + step, left + x)];
        }
    }
    block::sync();
    for step in (0..TILE).step_by(ROWS) {
        if left + y + step < columns && top + x < rows {
            to[(left + y + step, top + x)] = tile[(x, y + step)];
        }
    }
}
