//! Finds the loops that a failed check could keep from ending, and gives them polls.

use std::collections::HashSet;

use crate::Result;
use crate::describe::is_kernel;
use crate::dialect::{ASSERT, HARMLESS, POLL};
use crate::ir::{Block, Cx, Op, Value};
use crate::unit::Unit;

/// This op hides its loop in inline assembly, where no poll can go.
pub(super) const HIDDEN_WAIT: &str = "nvvm.mbarrier.try_wait.parity";

/// Marks the loops that need a poll, while they can still be told from counted ones. It also makes a trap a check.
pub(crate) fn mark_loops(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for (index, module) in root.children_named("gpu.module").into_iter().enumerate() {
        for trap in module.walk_named("llvm.intr.trap") {
            let b = cx.before(trap);
            b.op(ASSERT).operands(&[b.int("i1", 0)]).attr("message", cx.string_attr("the kernel trapped")).build();
            b.op("nvvm.exit").build();
            trap.erase();
        }
        if module.walk_named(ASSERT).into_iter().all(|check| check.has_attr(HARMLESS)) {
            continue;
        }
        let kernels = module.children().into_iter().filter(|&op| is_kernel(op)).enumerate();
        let mut steady: Vec<(usize, Op)> =
            kernels.filter(|&(at, _)| unit.steady_kernels.contains(&[index, at])).collect();
        // One that has been split shares its helpers' polls.
        for (at, _) in steady.extract_if(.., |(_, kernel)| kernel.walk().into_iter().any(Op::is_opaque_call)) {
            unit.steady_kernels.remove(&[index, at]);
        }
        let others = module.children().into_iter().filter(|op| !steady.iter().any(|(_, kernel)| kernel == op));
        for op in others.flat_map(|function| [vec![function], function.walk()].concat()) {
            if op.name() == "scf.for" && op.operands()[..3].iter().any(|bound| bound.constant().is_none()) {
                poll_before_long_loop(cx, op);
            }
            for head in loop_heads(op) {
                cx.at_start(head, op.loc()).op(POLL).build();
            }
        }
    }
    Ok(())
}

/// A counted loop needs no poll in each round, but its bound may have wrapped round after a failure.
fn poll_before_long_loop(cx: &Cx, op: Op) {
    const LONG_BITS: i64 = 20;
    let b = cx.before(op);
    let word = |bound: Value| {
        if bound.ty().is_index() { b.index_to("i64", bound) } else { b.resize(bound, cx.ty("i64"), "llvm.sext") }
    };
    let [start, end, step] = [0, 1, 2].map(|at| word(op.operand(at)));
    let span = b.binary("llvm.lshr", b.binary("llvm.sub", end, start), b.int("i64", LONG_BITS));
    let runs = b.compare(if op.has_attr("unsignedCmp") { "ult" } else { "slt" }, start, end);
    b.when(b.binary("llvm.and", runs, b.compare("uge", span, step)), |b| {
        b.op(POLL).attr_text("now", "unit").build();
    });
}

/// The blocks of `op` that every one of its uncounted loops passes. Each cycle has a branch that does not go forward.
fn loop_heads(op: Op) -> HashSet<Block> {
    let mut heads: HashSet<Block> = op.body().filter(|_| op.name() == "scf.while").into_iter().collect();
    for region in op.regions() {
        let mut passed = HashSet::new();
        for block in region.blocks() {
            passed.insert(block);
            heads.extend(
                block.terminator().into_iter().flat_map(Op::successors).filter(|target| passed.contains(target)),
            );
        }
    }
    heads
}

/// Spells out the loop of a [`HIDDEN_WAIT`], which the lanes of a warp may have to go round together.
pub(super) fn open_wait(cx: &Cx, op: Op, together: bool) {
    let done = Block::split_after(op);
    let [retry, attempt] = [(); 2].map(|()| op.block().add_successor_block(&[], op.loc()));
    cx.before(op).jump(attempt, &[]);
    let b = cx.at_end(attempt, op.loc());
    let is_over = b.value("nvvm.mbarrier.try_wait", &op.operands()[..2], cx.ty("i1"));
    b.branch(if together { b.in_all(b.i32(-1), is_over) } else { is_over }, (done, &[]), (retry, &[]));
    let b = cx.at_end(retry, op.loc());
    b.op(POLL).attr_text("slow", "unit").build();
    b.jump(attempt, &[]);
    op.erase();
}
