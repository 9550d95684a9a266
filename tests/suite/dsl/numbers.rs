//! Arithmetic and casts mean what they mean in Rust.

use mosaic::prelude::*;

use super::{compare, edges, ptx, same_as_rust};

same_as_rust! {
    (edges(), edges());

    fn remainder_has_the_dividends_sign(a: i32, b: i32) -> i32 { if b == 0 || b == -1 { -5 % 3 } else { a % b } }
    fn division_truncates(a: i64, b: i64) -> i64 { if b == 0 || b == -1 { a / 7 } else { a / b } }
    fn unsigned_division(a: u32, b: u32) -> u32 { a / b.max(1) ^ a % b.max(1) ^ a.div_ceil(b | 1) << 3 }
    fn euclidean_division(a: i16, b: i16) -> i16 { if b == 0 || b == -1 { 0 } else { a.div_euclid(b) ^ a.rem_euclid(b) << 4 } }
    fn float_remainder(a: f32, b: f32) -> f32 { a % b }
    fn wide_value_narrow_shift(a: u64, b: u8) -> u64 { (a << (b % 64)) ^ (a >> (b % 64)) }
    fn narrow_value_wide_shift(a: i8, b: u64) -> i8 { (a >> (b % 8)) ^ (a << (b % 8)) }
    fn shifted_literal_takes_its_uses_type(a: u64, b: usize) -> u64 { a & (1 << (b % 64)) }
    fn rotations(a: u16, b: u32) -> u16 { a.rotate_left(b) ^ a.rotate_right(b / 2) }
    fn bit_counts(a: i16, b: u64) -> u32 { a.leading_zeros() + 100 * b.trailing_zeros() + 10_000 * (!a).count_ones() }
    fn saturation(a: i8, b: i8) -> i32 { (a.saturating_add(b) as i32) * 256 + a.saturating_sub(b) as i32 }
    fn unsigned_saturation(a: u8, b: u8) -> u32 { (a.saturating_add(b) as u32) * 256 + a.saturating_sub(b) as u32 }
    fn casts_to_signed_saturate(a: f32, b: f64) -> i64 { a as i64 ^ (a as i32 as i64) << 1 ^ (b as i8 as i64) << 2 ^ b as i64 }
    fn casts_to_unsigned_saturate(a: f32, b: f64) -> u64 { a as u64 ^ (a as u8 as u64) << 1 ^ (b as u32 as u64) << 2 ^ b as u64 }
    fn casts_extend_by_the_sources_sign(a: i8, b: u32) -> u64 { a as u64 ^ (b as i64 as u64) << 1 ^ (b as i16 as u64) << 2 }
    fn casts_to_floats(a: u64, b: i32) -> f64 { a as f32 as f64 + b as f64 + (a > 3) as u8 as f64 }
    fn max_ignores_a_nan(a: f32, b: f32) -> f32 { a.max(b) + 0.0 }
    fn min_ignores_a_nan(a: f64, b: f64) -> f64 { a.min(b) + 0.0 }
    fn clamp_keeps_a_nan(a: f32, b: u8) -> f32 { a.clamp(-1.0, b as f32) }
    fn no_contraction(a: f32, b: f32) -> f32 { (a + 0.1) * (b + 0.3) - a * b }
    fn fused_on_request(a: f32, b: f32) -> f32 { (a + 0.1).mul_add(b + 0.3, -(a * b)) }
    fn exact_functions(a: f32, b: f32) -> f32 { (a / b).abs().sqrt().copysign(b) * a.signum() }
    fn rounding(a: f32, b: f64) -> f64 { (a.round() + 4.0 * a.floor() + a.fract()) as f64 + b.round_ties_even() - 8.0 * b.ceil() }
    fn float_bits(a: f32, b: f64) -> u64 { if a.is_nan() || !b.is_finite() { 1 } else { a.to_bits() as u64 ^ b.to_bits() } }
    fn float_comparisons(a: f32, b: f32) -> u8 {
        (a < b) as u8 | ((a <= b) as u8) << 1 | ((a == b) as u8) << 2 | ((a != b) as u8) << 3 | ((a >= b) as u8) << 4
    }
    fn comparisons_know_the_sign(a: i32, b: u32) -> u8 {
        (a < b as i32) as u8 | (((a as u32) < b) as u8) << 1 | ((3 > b) as u8) << 2 | (((a > 0) < (b > 0)) as u8) << 3
    }
}

#[test]
fn overflow_wraps_as_in_a_release_build() {
    let host = |a: i32, b: i32| a.wrapping_mul(b).wrapping_add(a.wrapping_shl(b as u32)).wrapping_sub(b.wrapping_abs());
    compare((edges(), edges()), host, |a, b| a * b + (a << b) - b.abs());
}

#[test]
fn half_precision_rounds_each_step() {
    compare((edges(), edges()), |a: f16, b: f16| a * b + a, |a, b| a * b + a);
    compare((edges(), edges()), |a: bf16, b: bf16| a * b - b, |a, b| a * b - b);
    let host = |a: f16, b: f32| f32::from(bf16::from_f32(a.into())) as i32 ^ f32::from(f16::from_f32(b)) as i16 as i32;
    compare((edges(), edges()), host, |a, b| a.cast::<bf16>().cast::<i32>() ^ b.cast::<f16>().cast::<i16>().cast());
}

#[test]
fn a_comptime_integer_is_rounded_once_to_bf16() {
    #[device]
    fn traced(_: u8, _: u8) -> u16 {
        val(((1u64 << 60) + (1 << 52) + 1) as bf16).to_bits()
    }
    compare((vec![0], vec![0]), |_, _| bf16::from_f32(2f32.powi(60)).to_bits() + 1, traced);
}

#[test]
fn library_functions_are_close_to_the_hosts() {
    macro_rules! functions {
        ($($name:ident($($argument:expr)?))*) => {
            (|x: f32| [$(x.$name($($argument)?)),*], |x: Val<f32>| [$(x.$name($($argument)?)),*])
        };
    }
    let (host, traced) = functions!(exp() exp2() exp_m1() ln() ln_1p() log2() log10() sin() cos() tan() asin() acos()
        atan() sinh() cosh() tanh() cbrt() recip() powi(3) powf(1.7) atan2(-0.4));
    let inputs = [0.01f32, 0.37, 0.9];
    let errors = |input: Val<usize>, function: Val<usize>| {
        let mut error = val(0.0f32);
        for (row, x) in inputs.into_iter().enumerate() {
            let x_at_run_time = (input.cast::<f32>() - row as f32) + x;
            for (column, (got, expected)) in traced(x_at_run_time).into_iter().zip(host(x)).enumerate() {
                error = (input.eq(row) & function.eq(column)).select((got / expected - 1.0).abs(), error);
            }
        }
        error.lt(1e-5).cast::<u8>()
    };
    compare(((0..inputs.len()).collect(), (0..host(0.5).len()).collect()), |_, _| 1, errors);
}

#[test]
fn only_mul_add_is_fused() {
    #[kernel]
    fn product(#[comptime] fused: bool, x: &mut Tensor<f32, 1>) {
        x[0] = if fused { x[1].mul_add(x[2], x[3]) } else { x[1] * x[2] + x[3] };
    }
    assert!(ptx(product(true)).contains("fma.rn.f32"));
    assert!(!ptx(product(false)).contains("fma."));
}
