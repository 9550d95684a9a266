//! Drops the attributes of `llvm` functions, calls and globals that would not hold once the program is compiled.
//!
//! A function may gain parameters, report a failed check through memory, and return a status where it had promised not
//! to return. LLVM works out again what is still true. Sections, processors and calling conventions are Mosaic's to
//! choose, since it loads the code and makes every call into it.

use std::collections::HashSet;

use crate::ir::{Attr, Cx, Op};

/// The attributes that stay, beside those of a dialect, whose names have a dot.
const KEPT: &str = "CConv TailCallKind access_groups addr_space alias_scopes alignment always_inline arg_attrs callee \
    constant convergent dbg_exprs denormal_fp_math denormal_fp_math_f32 dso_local externally_initialized fastmathFlags \
    fp_contract function_entry_count function_type global_type inline_hint linkage no_infs_fp_math no_inline \
    no_nans_fp_math no_signed_zeros_fp_math no_unwind noalias_scopes op_bundle_sizes op_bundle_tags operandSegmentSizes \
    optimize_none passthrough sym_name sym_visibility tbaa thread_local_ unnamed_addr value var_callee_type visibility_";
/// These say something about the function's result.
const DROPPED_FROM_PARAMS: [&str; 2] = ["llvm.returned", "llvm.sret"];
/// The entries of a `passthrough` that only steer the optimiser.
const HINTS: [&str; 8] = ["alwaysinline", "cold", "hot", "inlinehint", "minsize", "noinline", "optnone", "optsize"];

pub(super) fn drop_untrue(cx: &Cx, root: Op) {
    for module in root.children_named("gpu.module").into_iter().chain([root]) {
        let functions = module.children_named("llvm.func");
        let (defined, declared): (Vec<Op>, Vec<Op>) = functions.into_iter().partition(|op| op.body().is_some());
        let declared: HashSet<String> = declared.into_iter().map(Op::symbol).collect();
        for function in defined {
            let mut calls = function.walk_named("llvm.call");
            calls.retain(|call| call.callee().is_none_or(|name| !declared.contains(&name)));
            calls.iter().for_each(|call| call.set_attr("TailCallKind", cx.attr("#llvm.tailcallkind<none>")));
            calls.into_iter().chain([function]).for_each(|op| make_plain(cx, op));
        }
        module.children_named("llvm.mlir.global").into_iter().for_each(drop_unlisted);
    }
}

fn drop_unlisted(op: Op) {
    let names = op.attrs().into_iter().map(|(name, _)| name);
    names
        .filter(|name| !name.contains('.') && KEPT.split(' ').all(|kept| kept != name))
        .for_each(|name| op.remove_attr(&name));
}

/// `op` is a function or a call.
fn make_plain(cx: &Cx, op: Op) {
    drop_unlisted(op);
    op.set_attr("CConv", cx.attr("#llvm.cconv<ccc>"));
    if let Some(params) = op.attr("arg_attrs").and_then(Attr::elements) {
        let params: Vec<Attr> = params.into_iter().map(|param| cx.without(param, &DROPPED_FROM_PARAMS)).collect();
        op.set_attr("arg_attrs", cx.array_attr(&params));
    }
    if let Some(mut entries) = op.attr("passthrough").and_then(Attr::elements) {
        entries.retain(|&entry| is_kept(entry));
        op.set_attr("passthrough", cx.array_attr(&entries));
    }
}

/// An entry of a `passthrough` is a name, or a name and a value.
fn is_kept(entry: Attr) -> bool {
    let name = entry.elements().map_or(Some(entry), |pair| pair.first().copied()).and_then(Attr::string);
    name.is_some_and(|name| HINTS.contains(&name.as_str()) || name.starts_with("nvvm.") || name.contains("-fp-math"))
}
