//! Picked rows, predicates, scatters and atomics.

use super::*;

fn down(scope: Scope, rows: usize) -> Tile<i32> {
    Tile::iota(scope.tile([rows, 1]), 0)
}

fn across(scope: Scope, columns: usize) -> Tile<i32> {
    Tile::iota(scope.tile([1, columns]), 1)
}

#[test]
fn rows_are_gathered_and_scattered() {
    // Aligned, ragged, with a negative origin, and padded inside the compiler.
    let cases = [([16, 32], 40, 8), ([5, 16], 13, 0), ([1, 64], 66, -3), ([37, 3], 8, 6)];
    for ((scope, threads), ([rows, width], columns, first)) in SCOPES.into_iter().zip(cases) {
        let column = |at: usize| at.checked_add_signed(first).filter(|&at| at < columns);
        let gather = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            y.store_tile((0, 0), x.load_rows(((down(scope, rows) * 7 + 200) % 211).cast::<u8>(), width, first));
        };
        check([1, threads], [[211, columns], [rows, width]], gather, |row, at| {
            column(at).map_or(0, |column| label((row * 7 + 200) % 211, column))
        });
        let scatter = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            y.store_rows(
                2 * (rows as i32 - down(scope, rows)) - 1,
                first,
                x.load_tile(scope.tile([rows, width]), (0, 0)),
            );
        };
        check([1, threads], [[rows, width], [2 * rows, columns]], scatter, |row, column| {
            let at = column.checked_add_signed(-first).filter(|&at| at < width && row % 2 == 1);
            at.map_or(0, |at| label(rows - 1 - row / 2, at))
        });
    }
}

#[test]
fn absent_rows_and_columns_are_left_out() {
    for (scope, threads) in SCOPES {
        // Of 16 numbers 11 are present. The others would be -1.
        let sums = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let rows = (x.load_tile(scope.tile([1, 16]), (0, 1)) - 1).transpose();
            let tile = x.load_rows(rows, 8, 6) + 1;
            y.store_tile((0, 0), tile.reduce(Reduction::Add, 0).row_sum());
            y.store_tile((0, 1), tile.only_where(down(scope, 16).gt(2)).row_min().reduce(Reduction::Min, 0));
        };
        let total: i32 = table([11, 6], |row, column| label(row, column + 6) + 1).iter().sum();
        check([1, threads], [[11, 12], [1, 2]], sums, |_, at| [total, label(3, 6) + 1][at]);
    }
}

#[test]
fn rows_are_picked_behind_leading_axes() {
    #[kernel(threads = 32)]
    fn pick(x: &Tensor<bf16, 3>, y: &mut Tensor<bf16, 2>) {
        let rows = 2 - Tile::<i64>::iota([2, 1], 0) * 2;
        y.store_tile((0, 0), x.load_rows(rows, 8, (1, 0)) + x.load_rows(rows, 8, (masked(2), 0)));
    }
    let (stream, kernel) = crate::dsl::load(pick);
    let x = stream.upload(&table([6, 8], |row, at| bf16::from_f32((8 * row + at) as f32))).unwrap();
    let mut y = stream.zeros([2, 8]).unwrap();
    kernel.launch(&stream, Grid::new(1, 32), (&x.reshape([2, 3, 8]).unwrap(), &mut y)).unwrap();
    assert_eq!(stream.download(&y).unwrap(), table([2, 8], |row, at| bf16::from_f32((40 - 16 * row + at) as f32)));
}

#[test]
fn a_place_outside_fails_a_check() {
    let error = |body: &dyn Fn(&Matrix<i32>, &mut Matrix<i32>)| {
        run([1, 32], ([4, 8], label), [4, 8], body).unwrap_err().to_string()
    };
    let rows = || down(Scope::Block, 4);
    let message = error(&|x, y| y.store_tile((0, 0), x.load_rows(rows() - 1, 8, 0)));
    assert!(message.contains("row -1 is outside a tensor of 4 rows"), "{message}");
    let message = error(&|x, y| y.store_rows(rows() + 1, 0, x.load_tile([4, 8], (0, 0))));
    assert!(message.contains("row 4 is outside a tensor of 4 rows"), "{message}");
    let message = error(&|_, y| _ = y.atomic_add_elements([rows(), rows() + 5], 1));
    assert!(message.contains("index 8 is outside axis 1"), "{message}");
}

#[test]
fn predicates_mask_loads_and_stores() {
    // With a period of 4 the runs are whole, and with 3 they are not.
    for ((scope, threads), (columns, period)) in SCOPES.into_iter().zip([(64, 4), (61, 3), (64, 3), (40, 4)]) {
        let holds = |row: usize, column: usize| (row + column / period) % 3 != 1;
        let condition = || ((down(scope, 8) + across(scope, 64) / period as i32) % 3).ne(1);
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            y.store_tile((0, 0), x.load_tile_if_or(condition(), (1, 0), -7));
            y.store_tile_if(condition(), (8, 0), x.load_tile(scope.tile([8, 64]), (1, 0)));
            y.store_tile((16, 0), (x.load_tile_if(condition(), (1, 0)) + 1).reduce(Reduction::Add, 0).row_sum());
        };
        let loaded = |row, column| Some(label(row + 1, column)).filter(|_| row < 6 && holds(row, column));
        let total: i32 = table([8, columns], loaded).into_iter().flatten().map(|it| it + 1).sum();
        check([1, threads], [[7, columns], [17, columns]], body, |row, column| match row {
            0..8 => loaded(row, column).unwrap_or(-7),
            8..16 => loaded(row - 8, column).unwrap_or(0),
            _ => total * i32::from(column == 0),
        });
    }
}

#[test]
fn atomics_give_each_element_its_own_ticket() {
    for (scope, threads) in SCOPES {
        // Each of 21 elements takes a place in one of 3 lists. Many threads hold copies of them.
        let lists = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let items = x.load_tile(scope.tile([1, 32]), (0, 0));
            let ticket = y.atomic_add_elements([items % 3, Tile::zeros(items.shape())], 1);
            y.store_elements([items % 3, ticket + 1], items);
        };
        for (list, found) in run([1, threads], ([1, 21], label), [3, 8], lists).unwrap().chunks_mut(8).enumerate() {
            found[1..].sort();
            assert_eq!(found, Vec::from_iter([7].into_iter().chain((list as i32..21).step_by(3))));
        }
    }
    let swapped = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        let (row, columns) = (down(Scope::Block, 1), across(Scope::Block, 32));
        y.atomic_reduce_elements(Reduction::Max, [row, columns], x.load_tile([1, 32], (0, 0)) - 9);
        block::sync();
        let old = y.atomic_swap_elements([row, columns], 5);
        y.store_tile((1, 0), old);
    };
    check([1, 32], [[1, 32], [2, 32]], swapped, |row, column| [5, (column as i32 - 9).max(0)][row]);
}

fn blocks_add_tiles<T: mosaic::dsl::Atomic + Storable + Into<f64>>(of: fn(f32) -> T) {
    for (width, columns) in [(64, 64), (64, 37), (8, 8)] {
        let add = |x: &Matrix<T>, y: &mut Matrix<T>| {
            // The last two rows are absent, and not zero.
            let tile = x.load_tile([8, width], (0, 0)) + of(1.0);
            y.atomic_add_tile((0, 0), tile);
            y.atomic_add_rows(down(Scope::Block, 8) % 2 + 8, 0, tile);
        };
        let got = run([2, 32], ([6, columns], |row, at| of(((row + at) % 7) as f32)), [10, columns], add).unwrap();
        let twice = |row: usize, at: usize| if row < 6 { 2.0 * ((row + at) % 7 + 1) as f64 } else { 0.0 };
        let wanted =
            |row, at| if row < 8 { twice(row, at) } else { (row - 8..6).step_by(2).map(|row| twice(row, at)).sum() };
        assert_eq!(Vec::from_iter(got.into_iter().map(T::into)), table([10, columns], wanted));
    }
}

#[test]
fn tiles_are_added_atomically() {
    blocks_add_tiles(|it| it);
    blocks_add_tiles(bf16::from_f32);
    blocks_add_tiles(|it| it as i32);
}

#[test]
fn wide_accesses_reach_the_assembler() {
    #[kernel(threads = 32)]
    fn add(x: &Tensor<f32, 2>, y: &mut Tensor<f32, 2>, z: &mut Tensor<f16, 2>) {
        let tile = x.load_rows(Tile::<i32>::iota([8, 1], 0) * 3, 64, 0);
        y.atomic_add_tile((0, 0), tile);
        z.atomic_add_tile((0, 0), tile as f16);
        z.atomic_add_tile((0, 0), Tile::full([1, 64], f16::ONE));
    }
    let ptx = crate::dsl::ptx(add);
    for wanted in [".v4.", "red.global.add.v4.f32", "red.global.add.noftz.v4.f16x2", "red.global.add.noftz.f16x2"] {
        assert!(ptx.contains(wanted), "no {wanted} in {ptx}");
    }
}

#[test]
fn picked_rows_go_through_a_product_and_back() {
    #[kernel(threads = 128)]
    fn mix(x: &Tensor<f16, 2>, weights: &Tensor<f16, 2>, numbers: &Tensor<u32>, y: &mut Tensor<f32, 2>) {
        let (rows, mut sums) = (numbers.load_tile([1, 64], 0).transpose(), Tile::zeros([64, 16]));
        for k in (0..x.dim(1)).step_by(16) {
            sums = dot(x.load_rows(rows, 16, k), weights.load_tile([16, 16], (k, 0)), sums);
        }
        y.atomic_add_rows(rows, 0, sums);
    }
    let (stream, kernel) = crate::dsl::load(mix);
    let upload =
        |shape| stream.upload(&table(shape, |r, c| f16::from_f32(jumbled(r, c) as f32))).unwrap().reshape(shape);
    let numbers = stream.upload(&table([1, 41], |_, at| (at * 5 % 30) as u32)).unwrap();
    let (x, weights, mut y) = (upload([30, 40]).unwrap(), upload([40, 16]).unwrap(), stream.zeros([30, 16]).unwrap());
    kernel.launch(&stream, Grid::new(1, 128), (&x, &weights, &numbers, &mut y)).unwrap();
    let times = |row: usize| (0..41).filter(|at| at * 5 % 30 == row).count() as i32;
    let product = |row, column| (0..40).map(|k| jumbled(row, k) * jumbled(k, column)).sum::<i32>();
    assert_eq!(stream.download(&y).unwrap(), table([30, 16], |row, column| (times(row) * product(row, column)) as f32));
}
