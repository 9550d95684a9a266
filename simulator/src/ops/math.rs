//! libdevice, and the float instructions that LLVM has no name of its own for.
//!
//! Each is computed in `f64` and rounded once. So an approximate instruction is at least as close here as on a GPU, and
//! its last bits may differ.

use super::float::{Format, Rounding, maximum, minimum};
use super::{Op, Run, immediate, pure};
use crate::cluster::Call;
use crate::place::{Access, Space};

#[derive(Clone, Copy)]
enum Function {
    Unary(fn(f64) -> f64),
    Binary(fn(f64, f64) -> f64),
    Fma,
}

fn function(name: &str) -> Option<Function> {
    use Function::{Binary, Fma, Unary};
    use std::f64::consts::{FRAC_1_SQRT_2, PI};
    Some(match name {
        "acos" => Unary(libm::acos),
        "acosh" => Unary(libm::acosh),
        "asin" => Unary(libm::asin),
        "asinh" => Unary(libm::asinh),
        "atan" => Unary(libm::atan),
        "atanh" => Unary(libm::atanh),
        "cbrt" => Unary(libm::cbrt),
        "ceil" => Unary(f64::ceil),
        "cos" => Unary(libm::cos),
        "cosh" => Unary(libm::cosh),
        "cospi" => Unary(|x| libm::sin(PI * (0.5 - libm::remainder(x, 2.0).abs()))),
        "erf" => Unary(libm::erf),
        "erfc" => Unary(libm::erfc),
        "erfcinv" => Unary(inverse_erfc),
        "erfinv" => Unary(inverse_erf),
        "exp" => Unary(libm::exp),
        "exp10" => Unary(libm::exp10),
        "exp2" | "ex2" => Unary(libm::exp2),
        "expm1" => Unary(libm::expm1),
        "fabs" => Unary(f64::abs),
        "floor" => Unary(f64::floor),
        "j0" => Unary(libm::j0),
        "j1" => Unary(libm::j1),
        "lgamma" => Unary(libm::lgamma),
        "log" => Unary(libm::log),
        "log10" => Unary(libm::log10),
        "log1p" => Unary(libm::log1p),
        "log2" | "lg2" => Unary(libm::log2),
        "logb" => Unary(|x| if x == 0.0 || !x.is_finite() { libm::log2(x.abs()) } else { libm::ilogb(x).into() }),
        "normcdf" => Unary(|x| 0.5 * libm::erfc(-x * FRAC_1_SQRT_2)),
        "normcdfinv" => Unary(|x| -inverse_erfc(2.0 * x) / FRAC_1_SQRT_2),
        "rcbrt" => Unary(|x| 1.0 / libm::cbrt(x)),
        "rcp" => Unary(|x| 1.0 / x),
        "rint" | "nearbyint" => Unary(f64::round_ties_even),
        "round" => Unary(f64::round),
        "rsqrt" => Unary(|x| 1.0 / x.sqrt()),
        "saturate" => Unary(|x| minimum(maximum(x, 0.0), 1.0)),
        "sin" => Unary(libm::sin),
        "sinh" => Unary(libm::sinh),
        "sinpi" => Unary(|x| if x.fract() == 0.0 { 0f64.copysign(x) } else { libm::sin(PI * libm::remainder(x, 2.0)) }),
        "sqrt" => Unary(f64::sqrt),
        "tan" => Unary(libm::tan),
        "tanh" => Unary(libm::tanh),
        "tgamma" => Unary(libm::tgamma),
        "trunc" => Unary(f64::trunc),
        "y0" => Unary(libm::y0),
        "y1" => Unary(libm::y1),
        "add" => Binary(|x, y| x + y),
        "atan2" => Binary(libm::atan2),
        "copysign" => Binary(f64::copysign),
        "div" | "fdivide" => Binary(|x, y| x / y),
        "fdim" => Binary(libm::fdim),
        "fmax" => Binary(maximum),
        "fmin" => Binary(minimum),
        "fmod" => Binary(libm::fmod),
        "hypot" => Binary(libm::hypot),
        "mul" => Binary(|x, y| x * y),
        "pow" => Binary(libm::pow),
        "remainder" => Binary(libm::remainder),
        "rhypot" => Binary(|x, y| 1.0 / libm::hypot(x, y)),
        "sub" => Binary(|x, y| x - y),
        "fma" => Fma,
        _ => return None,
    })
}

/// The number from 0 to 30 at which `is_past` starts to hold, by bisection of its bits.
fn threshold(is_past: impl Fn(f64) -> bool) -> f64 {
    let below = |bits: u64, bit: u64| Some(bits | 1 << bit).filter(|&next| !is_past(f64::from_bits(next).min(30.0)));
    f64::from_bits((0..63).rev().fold(0, |bits, bit| below(bits, bit).unwrap_or(bits)))
}

fn inverse_erf(y: f64) -> f64 {
    if y.abs() < 0.5 { threshold(|x| libm::erf(x) > y.abs()) } else { inverse_erfc(1.0 - y.abs()) }.copysign(y)
}

fn inverse_erfc(y: f64) -> f64 {
    match y {
        0.0 => f64::INFINITY,
        0.0..=0.5 => threshold(|x| libm::erfc(x) < y),
        0.5..1.5 => inverse_erf(1.0 - y),
        1.5..=2.0 => -inverse_erfc(2.0 - y),
        _ => f64::NAN,
    }
}

/// Applies a function to each element of the operands, which have the type of the first.
fn elementwise(op: Op<'_>, function: Function, flushes: bool) -> Option<Run> {
    let format = Format::named(op.operand_type(0))?;
    let lanes = if op.operand_type(0).starts_with("vector<2x") { 2 } else { 1 };
    let flush = move |value: f64| if flushes { format.flush(value) } else { value };
    pure(move |call| {
        (0..lanes).fold(0, |packed, lane| {
            let operand = |index: usize| flush(format.decode(call.get(index) >> (lane * format.bits())));
            let value = match function {
                Function::Unary(function) => function(operand(0)),
                Function::Binary(function) => function(operand(0), operand(1)),
                // Rounding first to `f64` and then to `f32` could differ from rounding once.
                Function::Fma if format == Format::F32 => {
                    libm::fmaf(operand(0) as f32, operand(1) as f32, operand(2) as f32).into()
                }
                Function::Fma => libm::fma(operand(0), operand(1), operand(2)),
            };
            packed | format.encode(flush(value)) << (lane * format.bits())
        })
    })
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    if let Some(name) = op.name().strip_prefix("__nv_") {
        return integer(name).or_else(|| libdevice(op, name));
    }
    let mut parts = op.name().trim_start_matches("llvm.").strip_prefix("nvvm.")?.split('.');
    let (name, modifiers) = (parts.next()?, parts.collect::<Vec<_>>());
    let known =
        ["approx", "full", "ftz", "rn", "f", "d", "f16", "f32", "f64", "bf16", "f16x2", "bf16x2", "v2f16", "v2bf16"];
    if !modifiers.iter().all(|modifier| known.contains(modifier)) {
        return None;
    }
    // Unlike libdevice's function of this name, the instruction takes a tie to the even side.
    let name = if name == "round" { "rint" } else { name };
    elementwise(op, function(name)?, modifiers.contains(&"ftz"))
}

fn libdevice(op: Op<'_>, name: &str) -> Option<Run> {
    let format = Format::named(op.operand_type(0))?;
    let first = move |call: Call| format.decode(call.get(0));
    let test = |holds: fn(f64) -> bool| pure(move |call| holds(first(call)));
    // A NaN converts to an integer's top bit, or to zero where neither side has 64 bits.
    let converting = move |bits: u32, convert: fn(f64) -> u64, rounding: Box<dyn Fn(f64) -> f64 + Send + Sync>| {
        let of_nan = if bits == 64 || format.bits() == 64 { 1 << (bits - 1) } else { 0 };
        pure(move |call| if first(call).is_nan() { of_nan } else { convert(rounding(first(call))) })
    };
    if let Some((to, mode)) =
        name.strip_prefix("float2").or(name.strip_prefix("double2")).and_then(|it| it.split_once('_'))
    {
        let rounding = Rounding::named(mode)?;
        let whole = Box::new(move |value| rounding.to_integer(value));
        return match to {
            "int" => converting(32, |whole| (whole as i32 as u32).into(), whole),
            "uint" => converting(32, |whole| (whole as u32).into(), whole),
            "ll" => converting(64, |whole| whole as i64 as u64, whole),
            "ull" => converting(64, |whole| whole as u64, whole),
            "float" => pure(move |call| Format::F32.round(first(call), rounding, false)),
            "half" => pure(move |call| Format::F16.round(first(call), rounding, false)),
            _ => None,
        };
    }
    // Such as `fadd_rn` and `dsqrt_rn`, and then `fast_expf` and `expf`.
    let name = name
        .strip_suffix("_rn")
        .map_or(name, |name| if name.starts_with("fma") { name } else { name.get(1..).unwrap_or(name) });
    let name = name.trim_start_matches("fast_");
    match name.strip_suffix('f').filter(|_| format == Format::F32).unwrap_or(name) {
        "isnan" | "isnand" => test(f64::is_nan),
        "isinf" | "isinfd" => test(f64::is_infinite),
        "finite" | "isfinited" => test(f64::is_finite),
        "signbit" | "signbitd" => pure(move |call| call.get(0) >> (format.bits() - 1) & 1),
        "float_as_int" | "double_as_longlong" => pure(|call| call.get(0)),
        "llrint" => converting(64, |whole| whole as i64 as u64, Box::new(f64::round_ties_even)),
        "llround" => converting(64, |whole| whole as i64 as u64, Box::new(f64::round)),
        "ilogb" => pure(move |call| libm::ilogb(first(call)) as u32),
        "powi" => pure(move |call| format.encode(libm::pow(first(call), (call.u32(1) as i32).into()))),
        "ldexp" | "scalbn" => pure(move |call| format.encode(libm::scalbn(first(call), call.u32(1) as i32))),
        "nextafter" if format == Format::F32 => pure(|call| libm::nextafterf(call.f32(0), call.f32(1)).to_bits()),
        "nextafter" => pure(move |call| libm::nextafter(first(call), f64::from_bits(call.get(1))).to_bits()),
        "sincos" => storing(format.bits(), move |call| {
            (0, vec![format.encode(libm::sin(first(call))), format.encode(libm::cos(first(call)))])
        }),
        "modf" => storing(format.bits(), move |call| {
            let (fraction, whole) = libm::modf(first(call));
            (format.encode(fraction), vec![format.encode(whole)])
        }),
        "frexp" => storing(32, move |call| {
            let (fraction, exponent) = libm::frexp(first(call));
            (format.encode(fraction), vec![exponent as u64])
        }),
        name => elementwise(op, function(name)?, false),
    }
}

/// A function that also stores results of `bits` bits, through its operands from the second on.
fn storing(bits: u32, run: impl Fn(Call) -> (u64, Vec<u64>) + Send + Sync + 'static) -> Option<Run> {
    let size = bits as usize / 8;
    immediate(move |cluster, call| {
        let ((result, stored), actor) = (run(call), cluster.actor(call.thread, call.site));
        for (index, value) in stored.into_iter().enumerate() {
            cluster
                .touch(actor, Access::write(Space::Generic, size as u64), call.get(1 + index), size)?
                .store(0, size, value);
        }
        call.set(0, result);
        Ok(())
    })
}

fn integer(name: &str) -> Option<Run> {
    let function: fn(u64, u64) -> u64 = match name {
        "abs" => |x, _| (x as i32).unsigned_abs().into(),
        "llabs" => |x, _| (x as i64).unsigned_abs(),
        "min" => |x, y| (x as i32).min(y as i32) as u64,
        "max" => |x, y| (x as i32).max(y as i32) as u64,
        "llmin" => |x, y| (x as i64).min(y as i64) as u64,
        "llmax" => |x, y| (x as i64).max(y as i64) as u64,
        "umin" | "ullmin" => u64::min,
        "umax" | "ullmax" => u64::max,
        "popc" | "popcll" => |x, _| x.count_ones().into(),
        "clz" => |x, _| (x as u32).leading_zeros().into(),
        "clzll" => |x, _| x.leading_zeros().into(),
        "ffs" | "ffsll" => |x, _| if x == 0 { 0 } else { u64::from(x.trailing_zeros()) + 1 },
        "brev" => |x, _| (x as u32).reverse_bits().into(),
        "brevll" => |x, _| x.reverse_bits(),
        "mulhi" => |x, y| ((i64::from(x as i32) * i64::from(y as i32)) >> 32) as u64,
        "umulhi" => |x, y| (x * y) >> 32,
        "mul64hi" => |x, y| ((i128::from(x as i64) * i128::from(y as i64)) >> 64) as u64,
        "umul64hi" => |x, y| ((u128::from(x) * u128::from(y)) >> 64) as u64,
        "int_as_float" | "longlong_as_double" => |x, _| x,
        _ => return None,
    };
    pure(move |call| function(call.get(0), call.get(call.inputs - 1)))
}
