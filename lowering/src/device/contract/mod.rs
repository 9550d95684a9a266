//! `vector.contract`: on the tensor cores where a whole warp computes the same one, and else in each thread.
//!
//! Each thread has vectors of its own. Yet code for upstream's `convert-vector-to-gpu` has all lanes of a warp read, multiply
//! and write the same matrices. Where [`warps`] proves that, the lanes share the work: [`group`] finds the vectors from the
//! reads to the writes, and [`fragments`] leaves each lane a part of them.

mod fragments;
mod general;
mod group;
mod warps;

use std::collections::HashSet;

use mosaic_dialect::Feature;

use self::group::{Group, Product, has_blocks, is_write};
use self::warps::Warps;
use super::warp::WARP;
use crate::describe::is_kernel;
use crate::ir::{Attr, Builder, Cx, Op, Symbols, Type, Value};
use crate::tiles::inline::inline;
use crate::unit::Unit;
use crate::{Result, Severity};

const CONTRACT: &str = "vector.contract";
const MOST_CALLS: usize = 1000;

/// Marks a kernel whose warps may share their matrices even if it has no contraction.
pub(crate) const BY_WARPS: &str = "mosaic.by_warps";

/// Whether the op is a contraction, or the write of a large matrix, that the lanes of a warp can share.
pub(crate) fn suits_a_warp(op: Op) -> bool {
    op.name() == CONTRACT && Product::of(op).is_ok() || writes_matrix(op) && op.operand(0).ty().lanes() >= 256
}

fn writes_matrix(op: Op) -> bool {
    is_write(op)
        && op.operand(0).ty().is_vector()
        && op.operand(0).ty().shape().len() == 2
        && has_blocks(op.operand(0).ty())
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let has_work =
        |outer: &Op| outer.walk().iter().chain([outer]).any(|op| op.name() == CONTRACT || op.has_attr(BY_WARPS));
    for module in root.children_named("gpu.module").into_iter().filter(has_work) {
        let symbols = Symbols::new(&module.children());
        let leading = symbols.leading_to(module.children().into_iter().filter(has_work));
        for kernel in module.children_named("gpu.func").into_iter().filter(|&op| is_kernel(op) && leading.contains(&op))
        {
            inline_helpers(unit.cx, kernel, &symbols, &leading);
            share(unit, kernel);
            kernel.remove_attr(BY_WARPS);
        }
        let used =
            Symbols::new(&module.children()).reached_from(module.children().into_iter().filter(|&op| is_kernel(op)));
        leading.into_iter().filter(|op| !used.contains(op)).for_each(Op::erase);
    }
    for op in root.walk_named(CONTRACT) {
        let b = unit.cx.before(op.parent().filter(|outer| outer.name() == "vector.mask").unwrap_or(op));
        (0..2).for_each(|at| op.set_operand(at, converted(b, op.operand(at), op.result(0).ty().element())));
        if op.attr("kind").is_some_and(|kind| kind.case() != "add") {
            general::expand(b, op)?;
        }
    }
    Ok(())
}

fn inline_helpers(cx: &Cx, kernel: Op, symbols: &Symbols, leading: &HashSet<Op>) {
    let (mut calls, cyclic) = (kernel.walk_named("func.call"), symbols.in_cycles());
    for _ in 0..MOST_CALLS {
        let Some(call) = calls.pop() else { return };
        let callee = call.callee().and_then(|name| symbols.get(&name));
        let is_plain = |it: &Op| leading.contains(it) && !cyclic.contains(it) && it.regions()[0].blocks().len() == 1;
        calls.extend(callee.filter(is_plain).into_iter().flat_map(|callee| inline(cx, call, callee)));
    }
}

/// A number, or a vector of them, with elements of this type. Integers are signed, as in upstream's lowerings.
fn converted(b: Builder<'_>, value: Value, element: Type) -> Value {
    let (ty, from) = (value.ty(), value.ty().element());
    let sizes: String = ty.shape().into_iter().flatten().map(|size| format!("{size}x")).collect();
    let cast = |name| {
        b.value(name, &[value], if ty.is_vector() { b.cx.ty(&format!("vector<{sizes}{element}>")) } else { element })
    };
    match (from.float_width(), element.float_width()) {
        _ if from == element => value,
        _ if from.is_index() || element.is_index() => cast("arith.index_cast"),
        (Some(old), Some(new)) if old == new => converted(b, converted(b, value, b.cx.ty("f32")), element),
        (Some(old), Some(new)) => cast(if old < new { "arith.extf" } else { "arith.truncf" }),
        (None, Some(_)) => cast("arith.sitofp"),
        (Some(_), None) => cast("arith.fptosi"),
        (None, None) => cast(if from.width() < element.width() { "arith.extsi" } else { "arith.trunci" }),
    }
}

/// The groups of the contractions and the other writes of matrices in `outer`, or for each that has none, why.
fn groups(outer: Op, warps: &Warps) -> Vec<(Op, std::result::Result<Group, String>)> {
    let (mut found, mut taken) = (Vec::new(), HashSet::new());
    for op in outer.walk_named(CONTRACT).into_iter().chain(outer.walk().into_iter().filter(|&op| writes_matrix(op))) {
        if !taken.contains(&op) {
            let group = Group::around(op, warps);
            taken.extend(group.iter().flat_map(|group| group.ops.iter().copied()));
            found.push((op, group));
        }
    }
    found
}

fn share(unit: &Unit<'_>, kernel: Op) {
    let (cx, known) = (unit.cx, kernel.attr("known_block_size").and_then(Attr::ints));
    let tell = |op: Op, what: String| unit.tell(Severity::Note, op, format!("this `{CONTRACT}` {what}"));
    let has_rows = known.as_ref().is_none_or(|sizes| sizes[0] % WARP == 0);
    let is_full = known.as_ref().is_none_or(|sizes| sizes.iter().product::<i64>() % WARP == 0);
    let mut outer = kernel;
    if known.is_none()
        && groups(kernel, &Warps::new(kernel, true, true))
            .iter()
            .any(|(op, group)| op.name() == CONTRACT && group.is_ok())
    {
        outer = for_whole_warps(cx, kernel).unwrap_or(kernel);
    }
    let is_sure = known.is_some() || outer != kernel;
    let warps = Warps::new(kernel, has_rows && is_sure, is_full && is_sure);
    let is_shared = |op: Op| outer == kernel || outer.body().is_some_and(|arm| op.within(arm).is_some());
    let found: Vec<_> = groups(outer, &warps).into_iter().filter(|&(op, _)| is_shared(op)).collect();
    for (op, group) in found {
        match group {
            Ok(group) => {
                fragments::distribute(cx, &group, unit.has(Feature::Bf16), &|op, how| tell(op, how.to_owned()))
            }
            Err(_) if op.name() != CONTRACT => {}
            Err(why) => tell(op, format!("is computed by each thread, without the tensor cores: {why}")),
        }
    }
    // Lanes that each compute all of `C += A * B` must all have read C before one writes it.
    let warps = Warps::new(kernel, has_rows && known.is_some(), is_full);
    let is_alone = known.is_some_and(|sizes| sizes.iter().product::<i64>() == 1);
    for write in
        kernel.walk_named("vector.transfer_write").into_iter().filter(|&op| !is_alone && warps.are_together(op))
    {
        [cx.before(write), cx.after(write)].into_iter().for_each(|b| b.synchronize_among(Some(WARP)));
    }
}

/// Puts the kernel's body into both arms of a branch on whether the rows of its block are whole warps, and gives that.
fn for_whole_warps(cx: &Cx, kernel: Op) -> Option<Op> {
    let body = kernel.body().filter(|_| kernel.regions()[0].blocks().len() == 1)?;
    let (copy, ops, b) = (kernel.duplicate(), body.ops(), cx.before(body.terminator()?));
    copy.body()?.arguments().into_iter().zip(body.arguments()).for_each(|(old, new)| old.replace_uses_with(new));
    let width = b.op("gpu.block_dim").attr_text("dimension", "#gpu<dim x>").value(cx.ty("index"));
    let is_whole = b.test("eq", b.binary("arith.remui", width, b.index(WARP)), b.index(0));
    for (arm, ops) in b.arms(is_whole).into_iter().zip([ops, copy.children()]) {
        ops[..ops.len() - 1].iter().for_each(|&op| arm.insert(op));
    }
    copy.erase();
    is_whole.users().first().copied()
}
