//! Tiles that are made, moved, reshaped and reduced.

use mosaic::dsl::inline_ptx;
use mosaic::prelude::*;

use super::super::{load, ptx};
use super::{Join, Matrix, check, label, run, table};

#[test]
fn loads_and_stores_mask_every_edge() {
    let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        y.store_tile((1u8, val(0u32)), x.load_tile_or(block::tile([16, 32]), (val(-2i16), -3), val(-1)));
    };
    check([1, 64], [[5, 7], [11, 13]], body, |row, column| match (row, column) {
        (0, _) => 0,
        (3..8, 3..10) => label(row - 3, column - 3),
        _ => -1,
    });
}

#[test]
fn each_scope_holds_its_own_tile() {
    for (scope, index) in [(Scope::Warp, warp::index as fn() -> _), (Scope::Warpgroup, warpgroup::index)] {
        let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
            let (shape, top) = (scope.tile([scope.warps(), 8]), index() * scope.warps());
            y.store_tile((top, 0), x.load_tile(shape, (top, 0)) + Tile::iota(shape, 0) * Tile::iota(shape, 1));
        };
        let expected = |row, column| label(row, column) + (row % scope.warps() * column) as i32;
        check([1, 256], [[8, 8]; 2], body, expected);
    }
}

#[test]
fn slices_transposes_and_layouts_keep_the_elements() {
    let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        let tile = x.load_tile(block::tile([64, 32]), (0, 0)).with_layout("mma");
        y.store_tile((0, 0), tile.slice([16, 8], [32, 8]).transpose().with_layout("rows"));
    };
    check([1, 128], [[64, 32], [8, 16]], body, |row, column| label(32 + column, 8 + row));
}

const REDUCTIONS: [(Reduction, Join); 9] = [
    (Reduction::Add, i32::wrapping_add),
    (Reduction::Mul, i32::wrapping_mul),
    (Reduction::Min, i32::min),
    (Reduction::Max, i32::max),
    (Reduction::Minimum, i32::min),
    (Reduction::Maximum, i32::max),
    (Reduction::And, |a, b| a & b),
    (Reduction::Or, |a, b| a | b),
    (Reduction::Xor, |a, b| a ^ b),
];

#[test]
fn reductions_and_scans_leave_out_masked_elements() {
    let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        let tile = (x.load_tile(block::tile([16, 16]), (0, 0)) - 3004) | 1;
        for (index, (reduction, _)) in REDUCTIONS.into_iter().enumerate() {
            y.store_tile((3 * index, 0), tile.reduce(reduction, 0));
            y.store_tile((3 * index + 1, 0), tile.reduce(reduction, 1).transpose());
            y.store_tile((3 * index + 2, 0), tile.scan(reduction).slice([1, 16], [3, 0]));
        }
    };
    check([1, 64], [[11, 11], [27, 11]], body, |row, at| {
        let element = |i: usize| (if row % 3 == 0 { label(i, at) } else { label([0, at, 3][row % 3], i) } - 3004) | 1;
        (0..if row % 3 == 2 { at + 1 } else { 11 }).map(element).reduce(REDUCTIONS[row / 3].1).unwrap()
    });
}

#[test]
fn reductions_mind_signs_and_nans() {
    let got = run([1, 32], ([1, 3], |_, column| [-2.0, f32::NAN, 5.0][column]), [1, 6], |x, y| {
        let row = x.load_tile(warp::tile([1, 4]), (0, 0));
        let [ints, strict] = [row.cast::<i8>().row_sum().cast(), row.reduce(Reduction::Maximum, 1)];
        let unsigned = row.cast::<i8>().cast::<u8>().row_max().cast();
        let any = row.is_nan().reduce(Reduction::Or, 1).cast();
        for (index, answer) in [row.row_min(), row.row_max(), ints, strict, unsigned, any].into_iter().enumerate() {
            let answer: Val<f32> = answer.to_scalar();
            mosaic::dsl::flow::when(warp::lane().eq(7), || y.store((0, index), answer));
        }
    });
    assert_eq!(format!("{:?}", got.unwrap()), "[-2.0, 5.0, 3.0, NaN, 254.0, 1.0]");
}

#[test]
fn tiles_pass_through_branches_and_loops() {
    #[device]
    fn body(x: &Matrix<i32>, y: &mut Matrix<i32>) {
        let mut sums = Tile::<i32>::zeros(block::tile([1, 40]));
        for row in 0..x.dim(0) {
            let tile = x.load_tile(sums.shape(), (row, 0));
            sums += if row % 2 == 0 { tile } else { -tile * 2 };
            if sums.row_min().to_scalar() < -1000 {
                break;
            }
        }
        y.store_tile((0, 0), sums);
    }
    check([1, 64], [[9, 40], [1, 40]], body, |_, column| -2 * label(1, column) + label(0, column));
}

#[test]
fn four_bit_integers_are_unpacked() {
    let byte = |row: usize, column: usize| (37 * (8 * row + column)) as u8;
    let half = |row, column: usize| byte(row, column / 2 + 1) << (4 - column % 2 * 4);
    let shape = warp::tile([4, 8]);
    let unsigned = run([1, 32], ([4, 8], byte), [4, 8], |x, y| y.store_tile((0, 0), x.load_int4_tile(shape, (0, 1))));
    assert_eq!(unsigned.unwrap(), table([4, 8], |row, column| half(row, column) >> 4));
    let byte = |row, column| byte(row, column) as i8;
    let signed = run([1, 32], ([4, 8], byte), [4, 8], |x, y| y.store_tile((0, 0), x.load_int4_tile(shape, (0, 1))));
    assert_eq!(signed.unwrap(), table([4, 8], |row, column| half(row, column) as i8 >> 4));
}

#[test]
fn inline_ptx_takes_and_gives_several_values() {
    #[kernel]
    fn escape(y: &mut Tensor<u32>) {
        let code = "brev.b32 $0, $2; cvt.rn.f16.u32 $1, $3;";
        // SAFETY: none of them touches memory.
        unsafe {
            let (reversed, half): (Val<u32>, Val<f16>) = inline_ptx(code, (6u32, y.len() as u32));
            let threads: Val<u32> = inline_ptx("@$1 mov.u32 $0, %ntid.x;", half > f16::ONE);
            inline_ptx::<()>("membar.cta;", ());
            (y[0], y[1], y[2]) = (reversed, half as u32, threads);
        }
    }
    assert!(ptx(escape).contains("brev.b32 %r"));
    let (stream, kernel) = load(escape);
    let mut y = stream.zeros([3]).unwrap();
    kernel.launch(&stream, Grid::new(1, 1), (&mut y,)).unwrap();
    assert_eq!(stream.download(&y).unwrap(), [6u32.reverse_bits(), 3, 1]);
}

#[test]
fn reductions_count_the_fill_of_a_padded_load() {
    let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        y.store_tile((0, 0), x.load_tile_padded(block::tile([4, 16]), (0, 0), 100).row_sum());
    };
    check([1, 32], [[4, 3], [4, 1]], body, |row, _| (0..3).map(|column| label(row, column)).sum::<i32>() + 1300);
}

#[test]
fn a_prefetch_is_harmless_anywhere() {
    let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        for origin in [(0, 0), (1, -3), (7, 5), (8, 0), (-1, 2), (2, i64::MIN), (i64::MAX, 1)] {
            x.prefetch(Scope::Block, origin, 4096);
        }
        y.store_tile((0, 0), x.load_tile(block::tile([8, 8]), (0, 0)));
    };
    check([1, 64], [[8, 7], [8, 7]], body, label);
}

#[test]
fn a_tensor_knows_how_far_an_element_is_from_being_aligned() {
    let body = |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        let (row, column) = (thread::index() / 4, thread::index() % 4);
        y.store((row, column), x.misalignment((row, column)).cast::<i32>());
    };
    check([1, 32], [[8, 7], [8, 4]], body, |row, column| ((7 * row + column) % 4) as i32);
}
