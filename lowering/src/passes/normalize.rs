//! Rewrites ops that upstream's conversions would get wrong for us, on both sides.

use std::collections::HashSet;

use mosaic_dialect::Feature;

use super::intrinsics::called_intrinsic;
use super::{atomics, powers};
use crate::ir::{Builder, Cx, Op, Type};
use crate::unit::Unit;
use crate::{Result, dialect};

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    root.children_named("gpu.module").into_iter().for_each(|module| lower_declarations(cx, module));
    let void = cx.ty("!llvm.void");
    for op in root.walk() {
        let op = if op.dialect() == "llvm" { without_void(cx, op, void) } else { op };
        match op.name() {
            // Upstream aborts the host, or traps the kernel and with it the context.
            "cf.assert" => {
                let message = op.attr("msg").and_then(|message| message.string()).unwrap_or_default();
                let message = cx.string_attr(&format!("assertion failed: {message}"));
                cx.before(op).op(dialect::ASSERT).operands(&op.operands()).attr("message", message).build();
                op.erase();
            }
            "llvm.call" | "llvm.call_intrinsic" if op.results().is_empty() => name_trap(cx, op),
            "memref.atomic_rmw" => atomics::expand(cx.before(op), op)?,
            "llvm.atomicrmw" if atomics::is_on_device(op) => atomics::spell_out_ordering(cx, op),
            "math.ipowi" => powers::of_integer(cx.before(op), op)?,
            "math.fpowi" => powers::of_float(cx.before(op), op),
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
            "nvvm.griddepcontrol" if op.has_attr("mosaic.optional") => match unit.has(Feature::DependentLaunch) {
                false => op.erase(),
                true => op.remove_attr("mosaic.optional"),
            },
            "vector.load" | "vector.store" => as_transfer(cx.before(op), op)?,
            // The wrappers have no use here, and they would rename the runner library's functions.
            "func.func" => op.remove_attr("llvm.emit_c_interface"),
            _ => {}
        }
    }
    Ok(())
}

/// LLVM's assembly and its calls may spell out that they give nothing.
fn without_void(cx: &Cx, op: Op, void: Type) -> Op {
    let gives_void = matches!(op.results()[..], [result] if result.ty() == void && result.users().is_empty());
    if !gives_void || !matches!(op.name(), "llvm.inline_asm" | "llvm.call" | "llvm.call_intrinsic") {
        return op;
    }
    let plain = cx.before(op).op(op.name()).operands(&op.operands()).build();
    op.attrs().into_iter().for_each(|(name, value)| plain.set_attr(&name, value));
    op.erase();
    plain
}

/// Later passes keep a trap from ending the process or ruining the context, and know it by its op.
fn name_trap(cx: &Cx, call: Op) {
    let name = match (called_intrinsic(call).as_deref(), call.operands().len()) {
        (Some("llvm.trap"), 0) | (Some("llvm.ubsantrap"), 1) => "llvm.intr.trap",
        (Some("llvm.debugtrap"), 0) => "llvm.intr.debugtrap",
        _ => return,
    };
    cx.before(call).op(name).build();
    call.erase();
}

/// Upstream would have the declared function call a C wrapper, which nothing defines. So it becomes an `llvm.func` now.
fn lower_declarations(cx: &Cx, module: Op) {
    let is_plain = |ty: &Type| ty.is_pointer() || ty.width().is_some() && !ty.is_index();
    let mut lowered = HashSet::new();
    for function in module.children_named("func.func").into_iter().filter(|function| function.body().is_none()) {
        let Some((inputs, results)) = function.function_type().and_then(Type::signature) else { continue };
        if results.len() < 2 && inputs.iter().chain(&results).all(is_plain) {
            cx.before(function).declare(&function.symbol(), &inputs, results.first().copied());
            lowered.insert(function.symbol());
            function.erase();
        }
    }
    for call in module.walk_named("func.call") {
        if let Some(name) = call.callee().filter(|name| lowered.contains(name)) {
            let result = call.result_types().first().copied();
            call.replace_with(&cx.before(call).call(Some(&name), &call.operands(), result).results());
        }
    }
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
