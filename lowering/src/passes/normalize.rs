//! Rewrites ops that upstream's conversions would get wrong for us, on both sides.

use crate::ir::{Builder, Op};
use crate::unit::Unit;
use crate::{Result, dialect};

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for op in root.walk() {
        match op.name() {
            // Upstream aborts the host, or traps the kernel and with it the context.
            "cf.assert" => {
                let message = op.attr("msg").and_then(|message| message.string()).unwrap_or_default();
                let message = cx.string_attr(&format!("assertion failed: {message}"));
                cx.before(op).op(dialect::ASSERT).operands(&op.operands()).attr("message", message).build();
                op.erase();
            }
            "memref.atomic_rmw" => super::atomics::expand(cx.before(op), op)?,
            "math.ipowi" => integer_power(cx.before(op), op)?,
            // The wrappers have no use here, and they would rename the runner library's functions.
            "func.func" => op.remove_attr("llvm.emit_c_interface"),
            _ => {}
        }
    }
    Ok(())
}

/// Squares and multiplies. A negative exponent gives the truncated reciprocal, which is zero unless the base is 1 or -1.
fn integer_power(b: Builder<'_>, op: Op) -> Result<()> {
    let (ty, bits) = (op.result(0).ty(), op.result(0).ty().element().width().unwrap_or(64));
    let constant = |value: i32| {
        if ty.is_vector() {
            format!("arith.constant dense<{value}> : {ty}")
        } else {
            format!("arith.constant {value} : {ty}")
        }
    };
    let flags =
        if ty.is_vector() { ty.to_string().replace(&format!("x{}>", ty.element()), "xi1>") } else { "i1".into() };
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
