//! Functions of 16-bit floats from the hardware's approximations in `f32`, whose errors are far below their rounding.
//!
//! The exact ones of `f32` have branches, and take several times the instructions.

use std::f64::consts::LOG2_E;

use crate::ir::{Builder, Value};

const ORDERED_LESS: i64 = 4;
/// Below this, `tanh x` is `x` to 15 bits, and the quotient has lost too many.
const LINEAR_TANH: f64 = 1.0 / 128.0;

/// An `f32`.
pub(super) fn number(b: Builder<'_>, value: f64) -> Value {
    let single = b.cx.ty("f32");
    b.op("arith.constant").attr("value", b.cx.float_attr(single, value)).value(single)
}

fn approximate<'c>(b: Builder<'c>, name: &'c str, operands: &[Value]) -> Value {
    let op = b.each(name, operands, &[b.cx.ty("f32")]);
    op.set_attr("fastmath", b.cx.attr("#arith.fastmath<afn>"));
    op.result(0)
}

/// `exp(scale · x)` for an `f32`, to about 22 bits. A result below 2⁻¹²⁶ is zero.
pub(super) fn exp(b: Builder<'_>, x: Value, scale: f64) -> Value {
    approximate(b, "math.exp2", &[b.alike("arith.mulf", &[x, number(b, scale * LOG2_E)])])
}

/// The op `name`, if it is one of these. `is_reciprocal` is whether its first operand is 1.
pub(super) fn function(b: Builder<'_>, name: &str, operands: &[Value], is_reciprocal: bool) -> Option<Value> {
    let ty = Some(operands.first()?.ty().element()).filter(|ty| ty.float_width() == Some(16))?;
    let wide = |at: usize| b.converted(operands[at], b.cx.ty("f32"), "arith.extf");
    let result = match name {
        "math.exp" => exp(b, wide(0), 1.0),
        // A divisor above 2¹²⁶ gives zero.
        "arith.divf" if is_reciprocal || ty == b.cx.ty("f16") => approximate(b, "arith.divf", &[wide(0), wide(1)]),
        "math.tanh" => {
            let (x, one) = (wide(0), number(b, 1.0));
            let share = approximate(b, "arith.divf", &[one, b.alike("arith.addf", &[exp(b, x, 2.0), one])]);
            let is_small = b.compared("arith.cmpf", ORDERED_LESS, b.alike("math.absf", &[x]), number(b, LINEAR_TANH));
            b.alike("arith.select", &[is_small, x, b.alike("math.fma", &[share, number(b, -2.0), one])])
        }
        _ => return None,
    };
    Some(b.converted(result, ty, ""))
}
