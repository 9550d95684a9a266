//! Tells the atomic reads that a thread may wait on from those that it only computes with.

use std::collections::HashSet;

use crate::describe::is_kernel;
use crate::ir::{Block, Cx, Op};

/// On a read that is no way to wait.
pub(super) const BLIND: &str = "mosaic.blind";

/// The ops of `function` must still be as they were written.
pub(super) fn mark_blind(cx: &Cx, function: Op, ops: &[Op]) {
    let reads = ops.iter().filter(|&&op| matches!(op.name(), "llvm.load" | "llvm.atomicrmw") && op.acts_as_atomic());
    reads.filter(|&&read| !may_steer(function, read)).for_each(|read| read.set_attr(BLIND, cx.attr("unit")));
}

/// Whether its result, other than by way of memory, may decide if it runs again.
fn may_steer(function: Op, read: Op) -> bool {
    let (mut seen, mut pending, mut searched) = (HashSet::new(), read.results(), HashSet::new());
    while let Some(value) = pending.pop() {
        for user in value.users() {
            let steers = match user.name() {
                // A helper may be called again, whichever way it goes.
                "llvm.cond_br" | "llvm.switch" if user.operand(0) == value => {
                    !is_kernel(function) || leads_to(user, read.block(), &mut searched)
                }
                name => ["llvm.call", "llvm.return"].contains(&name) || user.dialect() == "nvvm",
            };
            if steers {
                return true;
            }
            let passed = user.passed().into_iter().filter(|&(_, from)| from == value).map(|(to, _)| to);
            pending.extend(passed.chain(user.results()).filter(|&next| seen.insert(next)));
        }
    }
    false
}

/// `searched` holds the blocks that earlier calls have found not to lead there.
fn leads_to(branch: Op, target: Block, searched: &mut HashSet<Block>) -> bool {
    let mut pending = branch.successors();
    while let Some(block) = pending.pop() {
        if block == target {
            return true;
        }
        if searched.insert(block) {
            pending.extend(block.terminator().into_iter().flat_map(Op::successors));
        }
    }
    false
}
