//! Inlining and dead-code removal. Upstream's passes leave the ops of an IRDL dialect alone.

use std::collections::HashSet;

use mosaic_abi::ErrorKind;

use mosaic_dialect::Opcode;

use super::{holds_tiles, is_elementwise};
use crate::Result;
use crate::describe::{is_function, is_kernel};
use crate::ir::{Cx, Op, Symbols};
use crate::passes::library_names::source_name;

/// More calls than this in one kernel can only come from recursion, or from a tree of calls that would never finish.
const MOST_CALLS: usize = 10_000;

/// The symbols that hold tiles, and all that lead to those.
fn using_tiles(module: Op, symbols: &Symbols) -> HashSet<Op> {
    symbols.leading_to(module.children().into_iter().filter(|&op| is_function(op) && holds_tiles(op)))
}

/// Inlines every call in the kernels that use tiles, so that the analyses see all that such a kernel does.
pub(super) fn helpers(cx: &Cx, module: Op) -> Result<()> {
    let symbols = Symbols::new(&module.children());
    let (tiled, recursive) = (using_tiles(module, &symbols), symbols.in_cycles());
    for kernel in module.children().into_iter().filter(|op| is_kernel(*op) && tiled.contains(op)) {
        let (mut calls, mut count) = (kernel.walk_named("func.call"), 0);
        while let Some(call) = calls.pop() {
            let Some(callee) = call.callee().and_then(|name| symbols.get(&name)).filter(|it| it.body().is_some())
            else {
                continue;
            };
            if callee.regions()[0].blocks().len() > 1 || recursive.contains(&callee) {
                if tiled.contains(&callee) {
                    return Err(call.unsupported(format!(
                        "`@{}` uses tiles, so it can have neither recursion nor `cf` branches",
                        source_name(callee)
                    )));
                }
                continue;
            }
            count += 1;
            if count > MOST_CALLS {
                return Err(kernel
                    .error(ErrorKind::Limit, format!("a kernel with tiles can inline at most {MOST_CALLS} calls")));
            }
            calls.extend(inline(cx, call, callee));
        }
    }
    Ok(())
}

/// Removes the helpers that use tiles, and those that call them, once the kernels have been lowered.
pub(super) fn remove_helpers(module: Op) -> Result<()> {
    if !module.children().into_iter().any(|op| is_function(op) && !is_kernel(op) && holds_tiles(op)) {
        return Ok(());
    }
    let symbols = Symbols::new(&module.children());
    let tiled = using_tiles(module, &symbols);
    let is_tiled = |name: &str| symbols.get(name).is_some_and(|op| tiled.contains(&op));
    let (kernels, others): (Vec<Op>, Vec<Op>) = module.children().into_iter().partition(|&op| is_kernel(op));
    if let Some((op, name)) = kernels.into_iter().flat_map(Op::references).find(|(_, name)| is_tiled(name)) {
        let error = op.unsupported(format!("`@{name}` uses tiles, and cannot be inlined here"));
        return Err(error.with_help("make it a `func.func`, and call it with `func.call`"));
    }
    others.into_iter().filter(|op| tiled.contains(op)).for_each(Op::erase);
    Ok(())
}

/// Puts the body of `callee` in place of `call`, and gives the calls that came along.
pub(crate) fn inline(cx: &Cx, call: Op, callee: Op) -> Vec<Op> {
    let (b, copy) = (cx.before(call), callee.duplicate());
    let (calls, mut ops) = (copy.walk_named("func.call"), copy.children());
    for (param, arg) in copy.body().into_iter().flat_map(|body| body.arguments()).zip(call.operands()) {
        param.replace_uses_with(arg);
    }
    let results = ops.pop().map(Op::operands).unwrap_or_default();
    ops.into_iter().for_each(|op| b.insert(op));
    call.replace_with(&results);
    copy.erase();
    calls
}

/// Removes the tile ops whose results nothing uses, so that they demand no layout, memory or barrier.
pub(super) fn remove_dead_tiles(kernel: Op) {
    for op in kernel.walk().into_iter().rev() {
        let is_pure = is_elementwise(op) || op.definition().is_some_and(|it| it.is_for_tiles() && it.is_removable());
        if is_pure && op.results().into_iter().all(|result| result.users().is_empty()) {
            op.erase();
        }
    }
}

/// Moves the cast of a loaded tile past the loads that come before its first use. The assembler moves nothing across the branches of a load, so the next
/// load would wait for this one.
pub(super) fn delay_casts(cx: &Cx, kernel: Op) {
    let is_load = |op: Op| op.is(Opcode::Load) || op.is(Opcode::LoadRows) || op.is(Opcode::LoadIf);
    let is_cast =
        |op: &Op| is_elementwise(*op) && matches!(op.operands()[..], [tile] if tile.definer().is_some_and(is_load));
    for cast in kernel.walk().into_iter().filter(is_cast) {
        let users: Vec<Op> = cast.result(0).users().into_iter().filter_map(|user| user.within(cast.block())).collect();
        let later = std::iter::successors(cast.next(), |op| op.next());
        let passed: Vec<Op> = later.take_while(|op| !users.contains(op)).collect();
        if let Some(last) = passed.into_iter().rfind(|&op| is_load(op)).filter(|_| cast.results().len() == 1) {
            cx.after(last).insert(cast);
        }
    }
}
