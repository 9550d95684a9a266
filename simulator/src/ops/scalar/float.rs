//! Float arithmetic, in every format and rounding mode.
//!
//! For a format narrower than `f64`, the `f64` result is rounded to odd where it is inexact, so rounding that once more
//! gives what rounding the exact result would.

use rustc_apfloat::ieee::Double;
use rustc_apfloat::{Float, Round};

use super::{Form, Type};
use crate::ops::float::{Format, Rounding, maximum, minimum};
use crate::ops::{Run, pure};

const MODIFIERS: &[&str] = &["rn", "rz", "rm", "rp", "ftz", "sat", "relu", "approx", "full", "NaN", "xorsign", "abs"];

type Function = fn([f64; 3], Rounding) -> f64;

/// The sum, rounded to odd.
fn sum(a: f64, b: f64, rounding: Rounding) -> f64 {
    let sum = if rounding == Rounding::Down { -(-a - b) } else { a + b };
    let error = (a - (sum - (sum - a))) + (b - (sum - a));
    match error.partial_cmp(&0.0).filter(|_| sum.to_bits() & 1 == 0) {
        Some(std::cmp::Ordering::Greater) => sum.next_up(),
        Some(std::cmp::Ordering::Less) => sum.next_down(),
        _ => sum,
    }
}

/// The instructions whose result is exact in `f64`, or too far from any narrower number for that to matter.
fn narrow(name: &str) -> Option<(usize, Function)> {
    Some(match name {
        "add" => (2, |[a, b, _], rounding| sum(a, b, rounding)),
        "sub" => (2, |[a, b, _], rounding| sum(a, -b, rounding)),
        "mul" => (2, |[a, b, _], _| a * b),
        "fma" | "mad" => (3, |[a, b, c], rounding| sum(a * b, c, rounding)),
        "div" => (2, |[a, b, _], _| a / b),
        "rcp" => (1, |[a, ..], _| 1.0 / a),
        "sqrt" => (1, |[a, ..], _| a.sqrt()),
        "rsqrt" => (1, |[a, ..], _| 1.0 / a.sqrt()),
        "sin" => (1, |[a, ..], _| libm::sin(a)),
        "cos" => (1, |[a, ..], _| libm::cos(a)),
        "lg2" => (1, |[a, ..], _| libm::log2(a)),
        "ex2" => (1, |[a, ..], _| libm::exp2(a)),
        "tanh" => (1, |[a, ..], _| libm::tanh(a)),
        _ => return None,
    })
}

fn in_software(operands: [f64; 3], rounding: Rounding, function: fn([Double; 3], Round) -> Double) -> f64 {
    let round = match rounding {
        Rounding::Zero => Round::TowardZero,
        Rounding::Up => Round::TowardPositive,
        Rounding::Down => Round::TowardNegative,
        _ => Round::NearestTiesToEven,
    };
    f64::from_bits(function(operands.map(|value| Double::from_bits(value.to_bits().into())), round).to_bits() as u64)
}

fn square_root([value, ..]: [f64; 3], rounding: Rounding) -> f64 {
    // The scale keeps the residue of a tiny value from rounding to zero.
    let (root, scale) = (value.sqrt(), if value < 1.0 { libm::scalbn(1.0, 200) } else { 1.0 });
    let excess = libm::fma(root * scale, root * scale, -value * scale * scale);
    match rounding {
        Rounding::Up if excess < 0.0 => root.next_up(),
        Rounding::Down | Rounding::Zero if excess > 0.0 => root.next_down(),
        _ => root,
    }
}

fn double(name: &str) -> Option<(usize, Function)> {
    Some(match name {
        "add" => (2, |all, to| in_software(all, to, |[a, b, _], round| a.add_r(b, round).value)),
        "sub" => (2, |all, to| in_software(all, to, |[a, b, _], round| a.sub_r(b, round).value)),
        "mul" => (2, |all, to| in_software(all, to, |[a, b, _], round| a.mul_r(b, round).value)),
        "fma" | "mad" => (3, |all, to| in_software(all, to, |[a, b, c], round| a.mul_add_r(b, c, round).value)),
        "div" => (2, |all, to| in_software(all, to, |[a, b, _], round| a.div_r(b, round).value)),
        "rcp" => (1, |[a, ..], to| in_software([1.0, a, 0.0], to, |[a, b, _], round| a.div_r(b, round).value)),
        "sqrt" => (1, square_root),
        "rsqrt" => narrow(name)?,
        _ => return None,
    })
}

/// `ty` is the type of the result and of the last source. The others have `leading`, which may be narrower.
pub(super) fn model(form: &Form<'_>, ty: Type, leading: Type) -> Option<Run> {
    let (format, sign, flushes) = (ty.format?, 1 << (ty.bits - 1), form.has("ftz"));
    let flush = move |value: f64| if flushes { format.flush(value) } else { value };
    let flushed = move |bits: u64| if flush(format.decode(bits)) == 0.0 { bits & sign } else { bits };
    let (sources, function) = match form.name {
        "abs" => {
            return form.takes(1, &["ftz"]).and(pure(move |call| ty.per_lane(|at| flushed(call.get(0) >> at) & !sign)));
        }
        "neg" => {
            return form.takes(1, &["ftz"]).and(pure(move |call| ty.per_lane(|at| flushed(call.get(0) >> at) ^ sign)));
        }
        "copysign" => return form.takes(2, &[]).and(pure(move |call| call.get(0) & sign | call.get(1) & !sign)),
        "min" | "max" => return extreme(form, ty, flush),
        // It multiplies by a reciprocal, which is flushed.
        "div" if form.has("approx") => (
            2,
            (|[a, b, _], _| if b.abs() > libm::scalbn(1.0, 126) { a * 0f64.copysign(b) } else { a / b }) as Function,
        ),
        name if format == Format::F64 => double(name)?,
        name => narrow(name)?,
    };
    form.takes(sources, MODIFIERS)?;
    let (rounding, saturates, relu, other) = (form.rounding(), form.has("sat"), form.has("relu"), leading.format?);
    pure(move |call| {
        ty.per_lane(|shift| {
            let operand = |index: usize| match sources.checked_sub(index + 1) {
                None => 0.0,
                Some(after) => flush(if after == 0 { format } else { other }.decode(call.get(index) >> shift)),
            };
            let result = match function(std::array::from_fn(operand), rounding) {
                result if saturates => minimum(maximum(result, 0.0), 1.0),
                result if relu && result <= 0.0 => 0.0,
                result => result,
            };
            let bits = format.round(result, rounding, false);
            if flushes { flushed(bits) } else { bits }
        })
    })
}

fn extreme(form: &Form<'_>, ty: Type, flush: impl Fn(f64) -> f64 + Send + Sync + 'static) -> Option<Run> {
    form.takes(form.sources.clamp(2, 3), MODIFIERS)?;
    let (format, choose) = (ty.format?, if form.name == "min" { minimum } else { maximum });
    let (keeps_nan, is_absolute, xors_signs) = (form.has("NaN"), form.has("abs"), form.has("xorsign"));
    pure(move |call| {
        ty.per_lane(|shift| {
            let values = (0..call.inputs).map(|index| flush(format.decode(call.get(index) >> shift)));
            let result =
                values.clone().map(|value| if is_absolute { value.abs() } else { value }).fold(f64::NAN, choose);
            let is_negated = xors_signs && values.clone().filter(|value| value.is_sign_negative()).count() == 1;
            match keeps_nan && values.clone().any(f64::is_nan) {
                true => format.encode(f64::NAN),
                false => format.encode(if is_negated { -result } else { result }),
            }
        })
    })
}
