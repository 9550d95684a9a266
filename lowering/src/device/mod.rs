//! Passes on `gpu.module`s.

mod active_lanes;
pub(crate) mod check;
pub(crate) mod collectives;
pub(crate) mod contract;
mod divergence;
pub(crate) mod effects;
pub(crate) mod expand;
pub(crate) mod faults;
pub(crate) mod forall;
pub(crate) mod kernels;
pub(crate) mod math;
mod matrix;
pub(crate) mod params;
pub(crate) mod regions;
pub(crate) mod retype_nvgpu;
pub(crate) mod shared_memory;
pub(crate) mod split;
pub(crate) mod warp;
mod warpgroup_mma;

use crate::ir::{Builder, Cx, Op, Type, Value};

/// All the ops in the `gpu.module`s of `root`.
pub(crate) fn device_ops(root: Op) -> Vec<Op> {
    root.children_named("gpu.module").into_iter().flat_map(Op::walk).collect()
}

/// A builder at the top of the `gpu.module` around `op`, and a name for a new symbol there.
pub(crate) fn fresh_symbol<'c>(cx: &'c Cx, op: Op, purpose: &str) -> (Builder<'c>, String) {
    let module = op.ancestors().find(|outer| outer.name() == "gpu.module").expect("device code is in a gpu.module");
    // Each module counts by itself, so that its names are the same in any batch.
    let past =
        |op: Op| Some(op.symbol().strip_prefix("__mosaic_")?.rsplit_once('_')?.1.parse::<u32>().ok()? as usize + 1);
    let mut numbers = cx.symbol_numbers.borrow_mut();
    let first = || module.children().into_iter().filter_map(past).max().unwrap_or(0);
    let next = numbers.entry(module.symbol()).or_insert_with(first);
    let name = format!("__mosaic_{purpose}_{}", std::mem::replace(next, *next + 1));
    (cx.at_start(module.body().expect("a gpu.module has a body"), op.loc()), name)
}

/// Sets aside static shared memory for the memref type `ty`, and gives it in front of `op`.
pub(crate) fn add_shared_global(cx: &Cx, op: Op, purpose: &str, ty: Type) -> Value {
    let (top, name) = fresh_symbol(cx, op, purpose);
    let global =
        top.op("memref.global").attr("sym_name", cx.string_attr(&name)).attr_text("sym_visibility", "\"private\"");
    let global = global.attr("type", cx.type_attr(ty)).attr_text("initial_value", "unit").build();
    op.attr("alignment").into_iter().for_each(|alignment| global.set_attr("alignment", alignment));
    cx.before(op).op("memref.get_global").attr("name", cx.symbol_attr(&name)).value(ty)
}
