//! Turns a counter in memory into values that structured control flow carries.

use super::build::types_of;
use crate::ir::{Block, Cx, Op, Value};

/// `counter` is a `memref<i32>` in a kernel's own block, which starts at zero, and is only loaded and stored.
pub(super) fn promote(cx: &Cx, counter: Value) {
    let Some(allocation) = counter.definer() else { return };
    let zero = cx.before(allocation).op("arith.constant").attr_text("value", "0 : i32").value(cx.ty("i32"));
    follow(cx, counter, allocation.block(), zero);
    allocation.erase();
}

/// Gives the counter's value at the end of a block that starts with `value`.
fn follow(cx: &Cx, counter: Value, block: Block, mut value: Value) -> Value {
    for op in block.ops() {
        let is_user = counter.users().iter().any(|user| user.within(block) == Some(op));
        match op.name() {
            _ if !is_user => {}
            "memref.load" => op.replace_with(&[value]),
            "memref.store" => {
                value = op.operand(0);
                op.erase();
            }
            _ => value = carry(cx, counter, op, value),
        }
    }
    value
}

/// Replaces a structured op by one that carries the counter too, and gives that result.
fn carry(cx: &Cx, counter: Value, op: Op, value: Value) -> Value {
    let (b, is_loop) = (cx.before(op), crate::tiles::flow::is_loop(op));
    let operands: Vec<Value> = op.operands().into_iter().chain(is_loop.then_some(value)).collect();
    let new = b.like(op, &operands, &types_of(&[op.results(), vec![value]].concat()));
    for (region, old) in new.regions().into_iter().zip(op.regions()) {
        region.take_body(old);
        let block = region
            .first_block()
            .unwrap_or_else(|| cx.at_end(region.append_block(&[], b.loc), b.loc).op("scf.yield").build().block());
        let last = follow(cx, counter, block, if is_loop { block.add_argument(value.ty(), b.loc) } else { value });
        if let Some(exit) = block.terminator() {
            cx.before(exit).like(exit, &[exit.operands(), vec![last]].concat(), &[]);
            exit.erase();
        }
    }
    op.replace_with(&new.results());
    new.result(new.results().len() - 1)
}
