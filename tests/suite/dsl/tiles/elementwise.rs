//! Each operation on elements, against the host's.

use mosaic::prelude::*;

use super::super::edges;
use super::{Matrix, label, run, table};

type Case<A, R> = (&'static str, fn(A, A) -> R, fn(Tile<A>, Tile<A>) -> Tile<R>);

/// Each case is an expression that means the same for numbers and for tiles, or a tile's and then the host's.
macro_rules! cases {
    ($A:ident => $R:ident, |$a:ident, $b:ident| $($tiles:expr $(=> $host:expr)?;)*) => {
        [$({
            #[device]
            #[allow(unused_variables)]
            fn tiles($a: Tile<$A>, $b: Tile<$A>) -> Tile<$R> {
                $tiles
            }
            #[allow(unused_variables)]
            fn host($a: $A, $b: $A) -> $R {
                cases!(@last $tiles $(, $host)?)
            }
            let case: Case<$A, $R> = (stringify!($tiles), host, tiles);
            case
        }),*]
    };
    (@last $only:expr) => { $only };
    (@last $first:expr, $last:expr) => { $last };
}

/// Gives each case a column of `firsts` and a row of `seconds`, which broadcast to every pair.
fn compare<A: Number, R: Number>([firsts, seconds]: [&[A]; 2], cases: &[Case<A, R>], agree: fn(R, R) -> bool) {
    let sizes @ [rows, columns] = [firsts.len(), seconds.len()];
    let inputs = |row: usize, column: usize| if row == 0 { firsts[column % rows] } else { seconds[column % columns] };
    let got = run([1, 128], ([2, 64], inputs), [cases.len() * rows, columns], |x, y| {
        let (a, b) = (x.load_tile(block::tile([1, 64]), (0, 0)), x.load_tile(block::tile([1, 64]), (1, 0)));
        let (a, b) = (a.slice([1, rows], [0, 0]).transpose(), b.slice([1, columns], [0, 0]));
        for (index, (.., tiles)) in cases.iter().enumerate() {
            y.store_tile((index * rows, 0), Tile::full(block::tile(sizes), tiles(a, b)));
        }
    });
    for ((name, host, _), got) in cases.iter().zip(got.unwrap_or_else(|error| panic!("{error}")).chunks(rows * columns))
    {
        for ((a, b), &got) in table(sizes, |row, column| (firsts[row], seconds[column])).into_iter().zip(got) {
            assert!(agree(got, host(a, b)), "`{name}` of {a:?} and {b:?} is {got:?}, not {:?}", host(a, b));
        }
    }
}

fn same<T: Number>(a: T, b: T) -> bool {
    format!("{a:?}") == format!("{b:?}")
}

#[test]
fn integers() {
    let cases = cases! { i32 => i32, |a, b|
        a + b => a.wrapping_add(b);
        a - b => a.wrapping_sub(b);
        a * b => a.wrapping_mul(b);
        -a => a.wrapping_neg();
        a.abs() => a.wrapping_abs();
        a << b => a.wrapping_shl(b as u32);
        a >> b => a.wrapping_shr(b as u32);
        a.div_ceil(b) => (f64::from(a) / f64::from(b)).ceil() as i32;
        (a < b).select(a, 7) => if a < b { a } else { 7 };
        val(100) / b => 100 / b;
        a / b; a % b; a / 3; a & b; a | b; a ^ b; !a; 5 & a; a.min(b); a.max(b); a.signum(); a.clamp(-3, 40);
        a.rem_euclid(b); a.div_euclid(b); a.saturating_add(b); a.saturating_sub(b);
        a.count_ones() as i32; a.leading_zeros() as i32; a.trailing_zeros() as i32;
        (a == b) as i32; (a != b) as i32; (a <= b) as i32; (a > b) as i32; (a >= b) as i32; (3 < a) as i32;
        (!((a < 0) ^ (b < 0)) & (b > 1) | (a == 2)) as i32;
        ((a as u32) < (b as u32)) as i32; (a as u32 / b as u32) as i32; a as u8 as i32; a as i16 as i32;
        a as f32 as i32; (a as i64 * b as i64 >> 32) as i32 => ((i64::from(a) * i64::from(b)) >> 32) as i32;
    };
    compare([&[0, 1, 2, -1, -7, 300, i32::MIN, i32::MAX], &[1, 2, -7, 33]], &cases, same);
}

#[test]
fn exact_floats() {
    let cases = cases! { f32 => f32, |a, b|
        a + b; a - b; a * b; a / b; a % b; -a; 2.0 - a; a * 0.5; a.abs(); a.signum(); a.min(b); a.max(b); a.sqrt();
        a.floor(); a.ceil(); a.trunc(); a.round(); a.round_ties_even(); a.recip(); a.fract(); a.copysign(b);
        a.mul_add(b, 3.0); a as i32 as f32; a as u8 as f32; (a as f64 * b as f64) as f32;
        a.is_nan() as u8 as f32; a.is_infinite() as u8 as f32; a.is_finite() as u8 as f32; (a < b) as u8 as f32;
        Tile::from_bits(b.to_bits() + 1) => f32::from_bits(b.to_bits() + 1);
        a as f16 as f32 => f16::from_f32(a).to_f32();
        (a as bf16 + b as bf16) as f32 => (bf16::from_f32(a) + bf16::from_f32(b)).to_f32();
        a as f8e4m3 as f32 => f8e4m3::from_f32(a).to_f32();
        a as f8e5m2 as f16 as f32 => f8e5m2::from_f32(a).to_f32();
    };
    compare([&edges::<f32>()[..], &[1.5, -2.75, 1e30, 0.25]], &cases, same);
}

#[test]
fn functions() {
    let cases = cases! { f32 => f32, |a, b|
        a.cbrt(); a.exp(); a.exp2(); a.exp_m1(); a.ln(); a.ln_1p(); a.log2(); a.log10(); a.sin(); a.cos(); a.tan();
        a.asin(); a.acos(); a.atan(); a.sinh(); a.cosh(); a.tanh(); a.powf(b); a.atan2(b); a.powi(3);
        a.rsqrt() => a.sqrt().recip();
        a.rsqrt_approx() => a.sqrt().recip();
        a.exp2_approx() => a.exp2();
        a.log2_approx() => a.log2();
        (b * 0.25).erf() => if b == 2.0 { 0.520_499_9 } else { -0.842_700_8 };
    };
    compare([&[0.1, 0.3, 0.55, 0.7], &[2.0, -4.0]], &cases, |got, host| (got / host - 1.0).abs() < 1e-5);
    let coarse = cases! { f32 => f32, |a, b| (a * b).tanh_approx() => (a * b).tanh(); };
    compare([&[0.1, 0.3, 0.55, 0.7], &[2.0, -4.0]], &coarse, |got, host| (got / host - 1.0).abs() < 1e-3);
}

#[test]
fn buffers_hold_fp8() {
    let element = |row: usize, column: usize| f8e4m3::from_bits((20 * row + column) as u8);
    let got = run([1, 32], ([4, 20], element), [4, 32], |x, y| {
        let tile = x.load_tile_or(warp::tile([4, 32]), (0, 0), f8e4m3::from_f32(-3.0));
        let is_kept = Tile::<i32>::iota(tile.shape(), 0).ne(2);
        y.store_tile((0, 0), is_kept.select(tile, Tile::zeros(tile.shape())).cast::<f8e5m2>());
    });
    let expected = |row, column| match (row, column) {
        (2, _) => 0.0,
        (_, 20..) => -3.0,
        _ => element(row, column).to_f32(),
    };
    assert_eq!(got.unwrap(), table([4, 32], |row, column| f8e5m2::from_f32(expected(row, column))));
}

#[test]
fn a_division_is_checked_in_every_element_that_is_not_masked() {
    let divide = |zero_at: usize| {
        run([1, 128], ([5, 9], |row, column| i32::from(9 * row + column != zero_at)), [5, 9], |x, y| {
            y.store_tile((0, 0), 7 / x.load_tile(block::tile([8, 16]), (0, 0)));
        })
    };
    assert_eq!(divide(99).unwrap(), [7; 45]);
    assert!(divide(31).unwrap_err().to_string().contains("attempt to divide by zero"));
}

#[test]
fn rescaling_multiplies_whether_or_not_a_factor_is_one() {
    let factor =
        |row: usize| [(5, 0.5), (40, f32::NAN), (41, 0.0)].iter().find(|at| at.0 == row).map_or(1.0, |at| at.1);
    let element = |row: usize, column: usize| if column == 0 { factor(row) } else { (row + column) as f32 };
    let got = run([1, 128], ([64, 17], element), [64, 16], |x: &Matrix<f32>, y: &mut Matrix<f32>| {
        let (values, factors) = (x.load_tile(block::tile([64, 16]), (0, 1)), x.load_tile(block::tile([64, 1]), (0, 0)));
        y.store_tile((0, 0), values.with_layout("mma").rescale(factors));
    });
    let expected = table([64, 16], |row, column| element(row, column + 1) * factor(row));
    assert_eq!(format!("{:?}", got.unwrap()), format!("{expected:?}"));
}

#[test]
fn an_iota_compares_with_limits_of_any_size() {
    let limits = [i32::MIN, -2, -1, 0, 1, 17, 31, 32, 33, i32::MAX];
    let got = run([1, 32], ([10, 1], |row, _| limits[row]), [10, 32], |x: &Matrix<i32>, y: &mut Matrix<i32>| {
        let (iota, limit) = (Tile::<i32>::iota(warp::tile([10, 32]), 1), x.load_tile(warp::tile([10, 1]), (0, 0)));
        let tests = [iota.lt(limit), iota.le(limit), iota.gt(limit), iota.ge(limit), iota.eq(limit), iota.ne(limit)];
        y.store_tile(
            (0, 0),
            tests.into_iter().fold(Tile::zeros(iota.shape()), |bits, test| bits * 2 + test.cast::<i32>()),
        );
    });
    let bits = |at: i32, limit: i32| {
        [at < limit, at <= limit, at > limit, at >= limit, at == limit, at != limit]
            .into_iter()
            .fold(0, |bits, test| bits * 2 + i32::from(test))
    };
    assert_eq!(got.unwrap(), table([10, 32], |row, column| bits(column as i32, limits[row])));
}

#[test]
fn narrow_elements_keep_their_places_through_a_loop() {
    #[device]
    fn added_up<T: Int>(x: &Matrix<T>, y: &mut Matrix<T>, #[comptime] sizes: [usize; 2]) {
        let mut tile = x.load_tile(warp::tile(sizes), (0, 0));
        for _ in 0..x.dim(0) {
            tile += x.load_tile(warp::tile(sizes), (0, 0));
        }
        y.store_tile((0, 0), tile);
    }
    for sizes @ [rows, _] in [[2, 128], [2, 64], [3, 6], [1, 32]] {
        let got = run([1, 32], (sizes, |row, column| label(row, column) as i8), sizes, |x, y| added_up(x, y, sizes));
        assert_eq!(got.unwrap(), table(sizes, |row, column| (label(row, column) * (rows as i32 + 1)) as i8));
        let got = run([1, 32], (sizes, |row, column| label(row, column) as i16), sizes, |x, y| added_up(x, y, sizes));
        assert_eq!(got.unwrap(), table(sizes, |row, column| (label(row, column) * (rows as i32 + 1)) as i16));
    }
}
