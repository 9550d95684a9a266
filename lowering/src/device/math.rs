//! Sends each maths function to where it is computed exactly: an instruction where PTX has one, else libdevice.
//!
//! NVPTX has only approximations of the transcendental intrinsics and of `frem`, or nothing at all. In the other
//! direction, libdevice's `sqrtf` is approximate, and not linking the library saves time.

use std::collections::HashSet;

use crate::Result;
use crate::ir::{Builder, Op, Value};
use crate::passes::intrinsics::called_intrinsic;
use crate::unit::Unit;

/// libdevice's name for `f64`, its number of operands, and the op that does the same.
const INSTRUCTIONS: &[(&str, usize, &str)] = &[
    ("sqrt", 1, "llvm.intr.sqrt"),
    ("fabs", 1, "llvm.intr.fabs"),
    ("floor", 1, "llvm.intr.floor"),
    ("ceil", 1, "llvm.intr.ceil"),
    ("trunc", 1, "llvm.intr.trunc"),
    ("rint", 1, "llvm.intr.roundeven"),
    ("fma", 3, "llvm.intr.fma"),
    ("fmax", 2, "llvm.intr.maxnum"),
    ("fmin", 2, "llvm.intr.minnum"),
    ("copysign", 2, "llvm.intr.copysign"),
];

/// The intrinsics that libdevice has under the same name.
const LIBRARY: &[&str] = &[
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "exp", "exp2", "exp10", "log",
    "log2", "log10", "pow", "powi", "ldexp",
];

/// The intrinsics that upstream's conversion refuses to pass, and the ops that it takes in their place.
const REFUSED: &[(&str, &str)] = &[
    ("sqrt", "math.sqrt"),
    ("fabs", "math.absf"),
    ("floor", "math.floor"),
    ("ceil", "math.ceil"),
    ("trunc", "math.trunc"),
    ("round", "math.round"),
    ("roundeven", "math.roundeven"),
    ("copysign", "math.copysign"),
];

/// Before upstream's conversion.
pub(crate) fn prepare(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    rewrite(unit, root, |op, _| {
        let name = op.name().strip_prefix("llvm.intr.")?;
        REFUSED.iter().find(|&&(refused, _)| refused == name).map(|&(_, taken)| taken)
    })
}

/// After it.
pub(crate) fn finish(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    rewrite(unit, root, |op, external| instruction(op, &op.callee().filter(|name| external.contains(name))?))
}

/// `other` may name an op to stand in for one that this leaves alone. It gets the functions that have no body.
fn rewrite(unit: &Unit<'_>, root: Op, other: fn(Op, &HashSet<String>) -> Option<&'static str>) -> Result<()> {
    for module in root.children_named("gpu.module") {
        let functions = module.children_named("llvm.func");
        let mut declared: HashSet<String> = module.children().into_iter().map(Op::symbol).collect();
        let external: HashSet<String> =
            functions.iter().filter(|function| function.body().is_none()).map(|op| op.symbol()).collect();
        for op in module.walk() {
            let b = unit.cx.before(op);
            let function = if op.name() == "llvm.frem" { Some("fmod") } else { op.name().strip_prefix("llvm.intr.") };
            let called = called_intrinsic(op).filter(|name| has_usual_types(op, name));
            let function = function.or_else(|| called.as_deref()?.split('.').nth(1));
            if let Some(name) = function.filter(|name| *name == "fmod" || LIBRARY.contains(name)) {
                let result = per_lane(b, op, &mut |args| call_library(b, module, &mut declared, name, args));
                op.replace_with(&[result]);
            } else if is_quick_tanh(op) {
                op.replace_with(&[call_library(b, module, &mut declared, "fast_tanh", &op.operands())]);
            } else if let Some(name) = approximation(op) {
                op.replace_with(&[b.intrinsic(name, &op.operands(), op.result(0).ty())]);
            } else if let Some(name) = other(op, &external) {
                op.replace_with(&[b.value(name, &op.operands(), op.result(0).ty())]);
            }
        }
    }
    Ok(())
}

/// Whether a call by name is one that LLVM's function of that name would take, as an op's verifier has made sure.
fn has_usual_types(op: Op, name: &str) -> bool {
    let (&[result], operands) = (op.result_types().as_slice(), op.operands()) else { return false };
    let (takes_integer, is_binary) =
        (name.contains(".powi") || name.contains(".ldexp"), name.contains(".pow") || name.contains(".atan2"));
    let is_usual = |(at, value): (usize, &Value)| match value.ty() {
        ty if at == 1 && takes_integer => ty.int_width().is_some(),
        ty => ty == result && ty.element().float_width().is_some(),
    };
    operands.len() == 1 + usize::from(takes_integer || is_binary) && operands.iter().enumerate().all(is_usual)
}

/// The one instruction that an op on `f32` may become if it allows approximate functions.
fn approximation(op: Op) -> Option<&'static str> {
    let name = match op.name() {
        "math.exp2" => "llvm.nvvm.ex2.approx.ftz.f32",
        "math.log2" => "llvm.nvvm.lg2.approx.ftz.f",
        "math.rsqrt" => "llvm.nvvm.rsqrt.approx.ftz.f",
        _ => return None,
    };
    let flags = op.attr("fastmath")?.to_string();
    (op.result(0).ty().float_width() == Some(32) && (flags.contains("afn") || flags.contains("<fast>"))).then_some(name)
}

/// That instruction is far coarser than the others, so `afn` is not enough to ask for it.
fn is_quick_tanh(op: Op) -> bool {
    op.name() == "math.tanh" && op.has_attr("mosaic.approximate") && op.result(0).ty().float_width() == Some(32)
}

/// A call with other types than libdevice's is left to be refused when that is linked.
fn instruction(call: Op, callee: &str) -> Option<&'static str> {
    let name = callee.strip_prefix("__nv_")?;
    let (name, bits) = name.strip_suffix('f').map_or((name, "f64"), |name| (name, "f32"));
    let &(_, count, op) = INSTRUCTIONS.iter().find(|&&(known, ..)| name == known)?;
    let (results, operands) = (call.results(), call.operands());
    let has_types = results.iter().chain(&operands).all(|value| value.ty().to_string() == bits);
    (has_types && (results.len(), operands.len()) == (1, count)).then_some(op)
}

/// Applies `scalar` to the operands of `op`, lane by lane if they are vectors.
pub(crate) fn per_lane(b: Builder<'_>, op: Op, scalar: &mut dyn FnMut(&[Value]) -> Value) -> Value {
    let ty = op.result(0).ty();
    if !ty.is_vector() {
        return scalar(&op.operands());
    }
    (0..ty.lanes()).fold(b.value("llvm.mlir.poison", &[], ty), |vector, lane| {
        let of_lane = |arg: Value| if arg.ty().is_vector() { b.lane(arg, lane) } else { arg };
        b.with_lane(vector, lane, scalar(&op.operands().into_iter().map(of_lane).collect::<Vec<_>>()))
    })
}

fn call_library(b: Builder<'_>, module: Op, declared: &mut HashSet<String>, name: &str, args: &[Value]) -> Value {
    let ty = args[0].ty();
    let (wide, suffix) = if ty.float_width() == Some(64) { (ty, "") } else { (b.cx.ty("f32"), "f") };
    let widen = |&arg: &Value| match arg.ty() {
        own if own.float_width().is_none() => b.resize(arg, b.cx.ty("i32"), "llvm.sext"),
        own if own == wide => arg,
        _ => b.value("llvm.fpext", &[arg], wide),
    };
    let (args, callee): (Vec<Value>, _) = (args.iter().map(widen).collect(), format!("__nv_{name}{suffix}"));
    if let Some(body) = module.body().filter(|_| declared.insert(callee.clone())) {
        b.cx.at_start(body, b.loc).declare(&callee, &args.iter().map(|arg| arg.ty()).collect::<Vec<_>>(), Some(wide));
    }
    let result = b.call(Some(&callee), &args, Some(wide)).result(0);
    if ty == wide { result } else { b.value("llvm.fptrunc", &[result], ty) }
}
