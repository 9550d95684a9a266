//! Moves the parts of a very long function into functions of their own.
//!
//! Several of LLVM's passes, and the assembler's, compare each access or branch with all those before it in its function.
//! With functions of a bounded size, a compile's time grows in step with the program. A part is long enough for its call
//! to cost little.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::Group;

use super::fresh_symbol;
use crate::Result;
use crate::describe::is_function;
use crate::dialect::ASSERT;
use crate::ir::{Block, Cx, Op, Type, Value};
use crate::tiles::ptx::FREES;
use crate::unit::Unit;

/// A function up to this [`weight`] stays whole.
const LONGEST: usize = 600;
/// The weight of a part.
const PART: usize = 200;

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let functions = root.children_named("gpu.module").into_iter().flat_map(Op::children).filter(|&op| is_function(op));
    for function in functions.filter(|function| function.name() != "llvm.func") {
        // The assembler keeps no product in flight, and moves no registers between warps, in a kernel with calls.
        let needs_one_piece = |op: &Op| {
            ["wgmma", "warpgroup", "setmaxregister"].iter().any(|it| op.name().contains(it)) || op.has_attr(FREES)
        };
        if weight(function, false) > LONGEST && !function.walk().iter().any(needs_one_piece) {
            split_regions(unit.cx, function, false);
        }
    }
    Ok(())
}

/// What `op` and all in it add to the time of a compile. Unchecked accesses in a loop count for nothing, since there a
/// call would cost the kernel much of its speed.
fn weight(op: Op, is_in_loop: bool) -> usize {
    let is_access = ["memref", "vector", "affine"].contains(&op.dialect())
        && ["load", "store", "atomic", "transfer"].iter().any(|it| op.name().contains(it));
    let own = if op.name() == ASSERT { 2 } else { usize::from(is_access && !is_in_loop) };
    own + blocks(op).flat_map(Block::ops).map(|inner| weight(inner, is_in_loop || is_loop(op))).sum::<usize>()
}

fn is_loop(op: Op) -> bool {
    [".for", ".while", ".parallel"].iter().any(|end| op.name().ends_with(end))
        || op.regions().iter().any(|region| region.blocks().len() > 1)
}

fn blocks(op: Op) -> impl Iterator<Item = Block> {
    op.regions().into_iter().flat_map(|region| region.blocks())
}

/// Whether `op` or something in it means something else in another function.
fn must_stay(op: Op) -> bool {
    let stays = |op: &Op| {
        op.name().ends_with(".alloca")
            || op.dialect() == "affine"
            || op.definition().is_some_and(|it| it.group == Group::Regions)
            || ["memref.get_global", "llvm.mlir.addressof", "gpu.dynamic_shared_memory"].contains(&op.name())
    };
    op.walk().iter().chain([&op]).any(stays)
}

fn split_regions(cx: &Cx, owner: Op, is_in_loop: bool) {
    let is_in_loop = is_in_loop || is_loop(owner);
    for block in blocks(owner) {
        let (mut part, mut total) = (Vec::new(), 0);
        for op in block.ops() {
            let own = weight(op, is_in_loop);
            // What needs nothing is as good ahead of the part's call.
            if op.operands().is_empty()
                && op.regions().is_empty()
                && !op.results().is_empty()
                && (must_stay(op) || is_constant(op))
            {
                continue;
            }
            let stays = own > PART || must_stay(op) || Some(op) == block.terminator();
            if stays || total + own > PART {
                if total > PART / 4 {
                    outline(cx, &part);
                }
                (part, total) = (Vec::new(), 0);
            }
            if own > PART {
                split_regions(cx, op, is_in_loop);
            } else if !stays {
                part.push(op);
                total += own;
            }
        }
    }
}

fn is_constant(op: Op) -> bool {
    op.name().ends_with(".constant")
}

/// Replaces `part`, ops that follow each other in a block, by a call.
fn outline(cx: &Cx, part: &[Op]) {
    let Some(&last) = part.last() else { return };
    let all: Vec<Op> = part.iter().flat_map(|&op| [op].into_iter().chain(op.walk())).collect();
    let moved: HashSet<Op> = all.iter().copied().collect();
    let is_inside =
        |value: Value| value.definer().or_else(|| value.owner()?.parent()).is_some_and(|op| moved.contains(&op));
    let is_needed_later = |value: &Value| value.users().iter().any(|user| !moved.contains(user));
    let results: Vec<Value> = part.iter().flat_map(|op| op.results()).filter(is_needed_later).collect();

    let ((top, name), after) = (fresh_symbol(cx, last, "part"), cx.after(last));
    let function =
        top.op("func.func").attr("sym_name", cx.string_attr(&name)).attr_text("sym_visibility", "\"private\"");
    let function = function.attr_text("passthrough", "[\"noinline\"]").regions(1).build();
    let body = function.regions()[0].append_block(&[], last.loc());
    let (mut arguments, mut copies) = (Vec::new(), HashMap::new());
    for &op in &all {
        for (at, value) in op.operands().into_iter().enumerate().filter(|&(_, value)| !is_inside(value)) {
            let copy = *copies.entry(value).or_insert_with(|| match value.definer().filter(|&op| is_constant(op)) {
                Some(constant) => {
                    let copy = constant.duplicate();
                    body.insert(copy, None);
                    copy.result(0)
                }
                None => {
                    arguments.push(value);
                    body.add_argument(value.ty(), last.loc())
                }
            });
            op.set_operand(at, copy);
        }
    }
    let types = |values: &[Value]| values.iter().map(|value| value.ty()).collect::<Vec<Type>>();
    function.set_attr("function_type", cx.type_attr(cx.function_type(&types(&arguments), &types(&results))));
    let call = after.op("func.call").operands(&arguments).results(&types(&results));
    let call = call.attr("callee", cx.symbol_attr(&name)).build();
    for (&old, new) in results.iter().zip(call.results()) {
        for user in old.users().into_iter().filter(|user| !moved.contains(user)) {
            (0..user.operands().len()).filter(|&at| user.operand(at) == old).for_each(|at| user.set_operand(at, new));
        }
    }
    part.iter().for_each(|&op| body.insert(op, None));
    cx.at_end(body, last.loc()).op("func.return").operands(&results).build();
}
