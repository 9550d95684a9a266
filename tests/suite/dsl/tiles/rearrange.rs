//! Reshaping, joining and splitting.

use super::*;

#[test]
fn a_reshape_keeps_the_order_of_the_rows_and_the_mask() {
    let shapes = [
        [[8, 32], [2, 128]],
        [[12, 20], [5, 48]],
        [[3, 64], [24, 8]],
        [[6, 16], [3, 32]],
        [[37, 2], [1, 74]],
        [[1, 512], [512, 1]],
    ];
    for ((scope, threads), [from, to]) in SCOPES.into_iter().cycle().zip(shapes) {
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let tile = (x.load_tile(scope.tile(from), (0, 0)) + 1).reshape(to);
            y.store_tile((0, 0), tile.concat(tile.row_sum(), 1));
        };
        let element = |at: usize| Some(label(at / from[1], at % from[1]) + 1).filter(|_| at % from[1] < from[1] - 1);
        check([1, threads], [[from[0], from[1] - 1], [to[0], to[1] + 1]], body, |row, column| match column < to[1] {
            true => element(row * to[1] + column).unwrap_or(1),
            false => (0..to[1]).filter_map(|column| element(row * to[1] + column)).sum(),
        });
    }
}

#[test]
fn tiles_are_joined_split_and_interleaved() {
    for ((scope, threads), [rows, columns]) in SCOPES.into_iter().zip([[4, 64], [16, 32], [2, 12], [6, 16]]) {
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let tile = x.load_tile(scope.tile([rows, columns]), (0, 0));
            let ([left, right], [top, bottom], [even, odd]) = (tile.split(1), tile.split(0), tile.deinterleave());
            store_in_turn(y, 1, &[right.concat(left, 1), bottom.concat(top, 0), odd.interleave(-even)]);
        };
        check([1, threads], [[rows, columns], [rows, 3 * columns]], body, |row, at| {
            match (at / columns, at % columns) {
                (0, column) => label(row, (column + columns / 2) % columns),
                (1, column) => label((row + rows / 2) % rows, column),
                (_, column) => label(row, column ^ 1) * [1, -1][column % 2],
            }
        });
    }
}

#[test]
fn pairs_of_neighbours_swap_in_registers() {
    #[kernel(threads = 128)]
    fn rotate(x: &Tensor<f32, 2>, y: &mut Tensor<f32, 2>) {
        let [even, odd] = x.load_tile([16, 128], (0, 0)).deinterleave();
        y.store_tile((0, 0), (-odd).interleave(even).reshape([32, 64]));
    }
    let ptx = crate::dsl::ptx(rotate);
    assert!(!ptx.contains(".shared") && ptx.contains("st.global.v"), "{ptx}");
}

#[test]
fn mistakes_name_the_sizes() {
    let error = |change: &dyn Fn(Tile<i32>) -> Tile<i32>| {
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| y.store_tile((0, 0), change(x.load_tile([3, 8], (0, 0))));
        run([1, 32], ([3, 8], label), [3, 8], body).unwrap_err().to_string()
    };
    for (message, wanted) in [
        (error(&|tile| tile.reshape([5, 5])), "[3, 8] cannot be reshaped to [5, 5]"),
        (error(&|tile| tile.concat(tile.transpose(), 1)), "[3, 8] and [8, 3] cannot be joined along axis 1"),
        (error(&|tile| tile.split(0)[0]), "no two halves along axis 0"),
        (error(&|tile| tile.top_k(9, 1).0), "fewer than 9 elements along axis 1"),
        (error(&|tile| tile.take(Tile::full([1, 1], 8), 1)), "index 8 is outside axis 1 of a tile"),
    ] {
        assert!(message.contains(wanted), "{message}");
    }
}
