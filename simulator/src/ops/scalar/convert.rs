//! `cvt`, between any two types.

use super::{Form, Type};
use crate::ops::float::{Format, Rounding, maximum, minimum};
use crate::ops::{Run, pure};

const MODIFIERS: &[&str] =
    &["rn", "rna", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi", "ftz", "sat", "relu", "satfinite"];

/// An integer, rounded to this many significant bits, of which an `f64` has enough.
fn rounded(value: i128, precision: u32, rounding: Rounding) -> f64 {
    let dropped = (128 - value.unsigned_abs().leading_zeros()).saturating_sub(precision);
    // The choice between the two neighbours depends only on the last bit that is kept, and on those after it.
    let rest = value % (2 << dropped);
    let last = rounding.to_integer(libm::scalbn(rest as f64, -(dropped as i32)));
    (value - rest + ((last as i128) << dropped)) as f64
}

pub(super) fn model(form: &Form<'_>) -> Option<Run> {
    let (&to, &from) = (form.types.first()?, form.types.get(1)?);
    if form.has("pack") {
        form.takes(form.types.len(), &["pack", "sat"])?;
        return pure(move |call| {
            let [high, low] = [0, 1].map(|index| to.clamp(from.integer(call.get(index))) as u64 & to.mask());
            let rest = if call.inputs > 2 { call.get(2) << (2 * to.bits) } else { 0 };
            (rest | high << to.bits | low) as u32
        });
    }
    form.takes((to.lanes / from.lanes) as usize, MODIFIERS).filter(|()| form.sources > 0)?;
    let convert = scalar(form, to, from);
    // Of two sources, the first goes to the upper lane.
    pure(move |call| {
        to.per_lane(|shift| match (shift, from.lanes) {
            (0, _) => convert(call.get(call.inputs - 1)),
            (_, 1) => convert(call.get(0)),
            _ => convert(call.get(0) >> from.bits),
        })
    })
}

fn scalar(form: &Form<'_>, to: Type, from: Type) -> impl Fn(u64) -> u64 + Send + Sync + 'static {
    let (rounding, is_whole) = (form.rounding(), form.modifiers.iter().any(|modifier| modifier.ends_with('i')));
    let [flushes, saturates, relu, stays_finite] =
        ["ftz", "sat", "relu", "satfinite"].map(|modifier| form.has(modifier));
    let flush =
        move |format: Format, value: f64| if flushes && format == Format::F32 { format.flush(value) } else { value };
    move |word| {
        let value = match (from.format, to.format) {
            (None, None) if saturates => return to.clamp(from.integer(word)) as u64,
            (None, None) => return to.wrap(from.integer(word)),
            (None, Some(format)) => rounded(from.integer(word), format.precision(), rounding),
            (Some(format), _) if is_whole => rounding.to_integer(flush(format, format.decode(word))),
            (Some(format), _) => flush(format, format.decode(word)),
        };
        let Some(format) = to.format else {
            // A NaN converts to an integer's top bit, or to zero where neither side has 64 bits.
            let of_nan = if to.bits == 64 || from.bits == 64 { 1 << (to.bits - 1) } else { 0 };
            return to.wrap(if value.is_nan() { of_nan } else { to.clamp(value as i128) });
        };
        let value = match value {
            _ if saturates => minimum(maximum(value, 0.0), 1.0),
            ..=0.0 if relu => 0.0,
            _ => value,
        };
        match format.round(value, rounding, stays_finite) {
            bits if format == Format::TF32 => bits << 13,
            bits if flushes => format.encode(flush(format, format.decode(bits))),
            bits => bits,
        }
    }
}
