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
            "math.sincos" => {
                let (b, x) = (cx.before(op), op.operand(0));
                let one = |name| b.op(name).operands(&[x]).results(&[x.ty()]).build();
                let both = ["math.sin", "math.cos"].map(one);
                both.iter()
                    .for_each(|one| op.attr("fastmath").into_iter().for_each(|flags| one.set_attr("fastmath", flags)));
                op.replace_with(&both.map(|one| one.result(0)));
            }
            "math.clampf" => {
                let b = cx.before(op);
                let capped = b.binary("arith.minimumf", op.operand(0), op.operand(2));
                op.replace_with(&[b.binary("arith.maximumf", capped, op.operand(1))]);
            }
            "nvvm.griddepcontrol" if op.has_attr("mosaic.optional") => match unit.arch.sm() {
                ..90 => op.erase(),
                _ => op.remove_attr("mosaic.optional"),
            },
            "vector.load" | "vector.store" => as_transfer(cx.before(op), op)?,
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

/// Upstream lowers a load or a store of a vector with several axes only in the form of a transfer.
fn as_transfer(b: Builder<'_>, op: Op) -> Result<()> {
    let (is_load, operands) = (op.name() == "vector.load", op.operands());
    let (ty, at) = if is_load { (op.result(0).ty(), 0) } else { (operands[0].ty(), 1) };
    let memref = operands[at].ty();
    if ty.shape().len() < 2 || ty.shape().len() > memref.shape().len() || memref.element().is_vector() {
        return Ok(());
    }
    let names: Vec<String> = (0..operands.len()).map(|index| format!("v{index}")).collect();
    let place =
        format!("%v{at}[{}]", names[at + 1..].iter().map(|name| format!("%{name}")).collect::<Vec<_>>().join(", "));
    let inside = format!("{{in_bounds = {:?}}}", vec![true; ty.shape().len()]);
    let body = match is_load {
        true => format!(
            "%pad = ub.poison : {}
             %loaded = vector.transfer_read {place}, %pad {inside} : {memref}, {ty}
             return %loaded : {ty}",
            ty.element()
        ),
        false => format!("vector.transfer_write %v0, {place} {inside} : {ty}, {memref}\nreturn"),
    };
    let inputs: Vec<_> = names.iter().map(String::as_str).zip(operands).collect();
    op.replace_with(&b.splice(&inputs, &op.result_types(), &body)?);
    Ok(())
}
