//! Calls of LLVM's intrinsics: one form for those by name, and the ones that LLVM would refuse without a line.

use std::collections::{HashMap, HashSet};

use crate::ir::{Cx, Op, Type, Value};
use crate::{Result, llvm};

/// The name of the intrinsic that `op` calls by name.
pub(crate) fn called_intrinsic(op: Op) -> Option<String> {
    match op.name() {
        "llvm.call_intrinsic" => op.attr("intrin")?.string(),
        "llvm.call" => op.callee().filter(|name| name.starts_with("llvm.")),
        _ => None,
    }
}

/// Turns each `llvm.call` of an intrinsic into an `llvm.call_intrinsic`, whose name and types the translation checks.
pub(super) fn use_one_form(cx: &Cx, root: Op) {
    for op in root.walk_named("llvm.call") {
        let Some(name) = called_intrinsic(op) else { continue };
        let call = cx.before(op).op("llvm.call_intrinsic").results(&op.result_types());
        let call = call.operands(&op.operands()).attr("intrin", cx.string_attr(&name)).build();
        for name in
            ["operandSegmentSizes", "op_bundle_sizes", "op_bundle_tags", "fastmathFlags", "arg_attrs", "res_attrs"]
        {
            op.attr(name).into_iter().for_each(|value| call.set_attr(name, value));
        }
        op.replace_with(&call.results());
    }
    // The translation would trust the type of such a declaration.
    for module in root.children_named("gpu.module").into_iter().chain([root]) {
        let is_intrinsic = |function: &Op| function.body().is_none() && function.symbol().starts_with("llvm.");
        module.children_named("llvm.func").into_iter().filter(is_intrinsic).for_each(Op::erase);
    }
}

pub(super) fn check_supported(op: Op, is_device: bool) -> Result<()> {
    let own = || op.name().strip_prefix("llvm.intr.").map(|name| format!("llvm.{name}"));
    let Some(name) = called_intrinsic(op).or_else(own) else { return Ok(()) };
    if !super::supported::has_intrinsic(&name, is_device) {
        let side = if is_device { "a kernel" } else { "host code, which is for any x86-64" };
        return Err(op.unsupported(format!("the intrinsic `{name}` is not supported in {side}")));
    }
    if name.starts_with("llvm.canonicalize") && op.operands().iter().any(|value| value.ty().is_vector()) {
        return Err(op.unsupported(format!("the intrinsic `{name}` is not supported on vectors")));
    }
    let lacks_extremes = |ty: &Type| match ty.element().float_width() {
        Some(128) => ty.is_vector(),
        width => width == Some(80),
    };
    if (name.ends_with("maximum") || name.ends_with("minimum"))
        && let Some(ty) = op.operands().into_iter().map(Value::ty).find(lacks_extremes)
    {
        return Err(op.unsupported(format!("there is no maximum or minimum of {ty}")));
    }
    Ok(())
}

/// The parameters that must be constants, for each intrinsic and type that has been seen.
#[derive(Default)]
pub(super) struct Constants(HashMap<(String, Type), Vec<usize>>);

impl Constants {
    pub fn check(&mut self, cx: &Cx, op: Op) -> Result<()> {
        let Some(name) = called_intrinsic(op) else { return Ok(()) };
        if name.contains('\0') {
            return Err(op.invalid("the name of an intrinsic holds a zero byte"));
        }
        let operands = op.operand_groups().into_iter().next().unwrap_or_default();
        let inputs: Vec<Type> = operands.iter().map(|value| value.ty()).collect();
        let ty = cx.llvm_function_type(&inputs, op.result_types().first().copied());
        let positions =
            self.0.entry((name.clone(), ty)).or_insert_with(|| llvm::intrinsics::constant_params(&name, ty));
        match positions.iter().find(|&&at| !is_constant(operands[at])) {
            Some(at) => Err(op.invalid(format!("operand {at} of the intrinsic `{name}` must be a constant"))),
            None => Ok(()),
        }
    }
}

/// Whether it is a constant, or arithmetic on constants, which the translation folds.
fn is_constant(value: Value) -> bool {
    const NEVER: &[&str] =
        &["llvm.load", "llvm.call", "llvm.intr.", "llvm.inline_asm", "llvm.atomicrmw", "llvm.cmpxchg", "llvm.alloca"];
    let folds = |op: &Op| op.dialect() == "llvm" && !NEVER.iter().any(|start| op.name().starts_with(start));
    let (mut seen, mut pending) = (HashSet::new(), vec![value]);
    while let Some(value) = pending.pop() {
        let Some(op) = value.definer().filter(folds) else { return false };
        pending.extend(op.operands().into_iter().filter(|&operand| seen.insert(operand)));
    }
    true
}
