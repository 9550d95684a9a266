//! Powers with integer exponents.

use crate::Result;
use crate::ir::{Builder, Op, Type};

/// `ty`, a number or a shape of numbers, with another element.
fn with_element(b: Builder<'_>, ty: Type, element: &str) -> Type {
    b.cx.ty(&ty.to_string().replacen(&ty.element().to_string(), element, 1))
}

/// libdevice and the host's library take only an `i32` exponent.
pub(super) fn of_float(b: Builder<'_>, op: Op) {
    let (base, exponent) = (op.operand(0), op.operand(1));
    let (ty, like) = (base.ty(), |element| with_element(b, exponent.ty(), element));
    match exponent.ty().element().int_width() {
        None | Some(32) => {}
        Some(..32) => op.set_operand(1, b.value("arith.extsi", &[exponent], like("i32"))),
        // The float that stands for the exponent may have lost its last bit, which decides the sign.
        Some(_) => {
            let wide = if ty.element().float_width() < Some(64) { like("f64") } else { ty };
            let convert = |name, value, to| if wide == ty { value } else { b.value(name, &[value], to) };
            let size = convert("arith.extf", b.value("math.absf", &[base], ty), wide);
            let power = b.binary("math.powf", size, b.value("arith.sitofp", &[exponent], wide));
            let (power, is_odd) =
                (convert("arith.truncf", power, ty), b.value("arith.trunci", &[exponent], like("i1")));
            op.replace_with(&[b.value("arith.select", &[is_odd, b.binary("math.copysign", power, base), power], ty)]);
        }
    }
}

/// Squares and multiplies. A negative exponent gives the truncated reciprocal, which is zero unless the base is 1 or -1.
pub(super) fn of_integer(b: Builder<'_>, op: Op) -> Result<()> {
    let (ty, bits) = (op.result(0).ty(), op.result(0).ty().element().width().unwrap_or(64));
    let constant = |value: i32| {
        if ty.is_vector() {
            format!("arith.constant dense<{value}> : {ty}")
        } else {
            format!("arith.constant {value} : {ty}")
        }
    };
    let flags = with_element(b, ty, "i1");
    let (zero, one) = (constant(0), constant(1));
    let body = format!(
        "%zero = {zero}
         %one = {one}
         %last:3 = affine.for %bit = 0 to {bits} iter_args(%product = %one, %square = %base, %rest = %exponent) -> ({ty}, {ty}, {ty}) {{
           %low = arith.andi %rest, %one : {ty}
           %odd = arith.cmpi ne, %low, %zero : {ty}
           %factor = arith.select %odd, %square, %one : {flags}, {ty}
           %next_product = arith.muli %product, %factor : {ty}
           %next_square = arith.muli %square, %square : {ty}
           %next_rest = arith.shrui %rest, %one : {ty}
           affine.yield %next_product, %next_square, %next_rest : {ty}, {ty}, {ty}
         }}
         %size = math.absi %base : {ty}
         %is_unit = arith.cmpi eq, %size, %one : {ty}
         %is_whole = arith.cmpi sge, %exponent, %zero : {ty}
         %keep = arith.ori %is_unit, %is_whole : {flags}
         %power = arith.select %keep, %last#0, %zero : {flags}, {ty}
         return %power : {ty}"
    );
    op.replace_with(&b.splice(&[("base", op.operand(0)), ("exponent", op.operand(1))], &[ty], &body)?);
    Ok(())
}
