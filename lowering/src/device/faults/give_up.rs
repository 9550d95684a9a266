//! Waits that end by themselves once a launch is abandoned, for kernels with `wgmma`.
//!
//! A way out of a wait's loop makes ptxas treat all that follows as divergent, which costs such a kernel several per cent.
//! So the warp is muted instead, and runs through its counted loops without waiting. It then sends nothing to a barrier.

use super::routines::{HEAD_START, LAUNCHES, MARK, Routines};
use super::state::{Flag, State};
use super::{MOST_SLOW_ROUNDS, guard};
use crate::Result;
use crate::ir::{Block, Cx, Op};
use crate::tiles::ptx::PREDICATED;

/// Replaces a [hidden wait](super::loops::HIDDEN_WAIT).
pub(super) fn lower_wait(routines: &mut Routines<'_>, state: &State, op: Op) -> Result<()> {
    let b = routines.cx.before(op);
    // The slow loop has one way out, by a vote. Where the first try succeeds, this costs nothing.
    let text = format!(
        "{{
        .reg .pred p, looks;
        .reg .b32 tries, lanes, own, seen;
        .reg .b64 entry;
        mbarrier.try_wait.parity.shared.b64 p, [$1], $2;
        @p bra.uni DONE;
        mov.b32 tries, 0;
      AGAIN:
        add.s32 tries, tries, 1;
        and.b32 seen, tries, {};
        setp.eq.s32 looks, seen, 0;
        mov.u32 own, %gridid;
        rem.u32 seen, own, {LAUNCHES};
        mad.wide.u32 entry, seen, 8, $3;
        shl.b32 own, own, 2;
        or.b32 own, own, {MARK};
        @looks ld.volatile.global.b32 seen, [entry];
        setp.eq.and.b32 looks, seen, own, looks;
        @looks nanosleep.u32 {HEAD_START};
        @looks ld.volatile.global.b32 seen, [entry];
        setp.eq.and.b32 looks, seen, own, looks;
        or.pred $0, $0, looks;
        activemask.b32 lanes;
        vote.sync.any.pred $0, $0, lanes;
        mbarrier.try_wait.parity.shared.b64 p, [$1], $2;
        or.pred p, p, $0;
        vote.sync.all.pred p, p, lanes;
        @!p bra.uni AGAIN;
      DONE:
        }}",
        MOST_SLOW_ROUNDS - 1
    );
    let (table, word) = (routines.table(b)?, b.cx.ty("i32"));
    let is_muted = b.binary("llvm.xor", state.lacks(b, Flag::Muted), b.int("i1", 1));
    let wait = b
        .op("llvm.inline_asm")
        .operands(&[b.value("llvm.ptrtoint", &[op.operand(0)], word), op.operand(1), table, is_muted])
        .attr("asm_string", b.cx.string_attr(&text))
        .attr("constraints", b.cx.string_attr("=b,r,r,l,0,~{memory}"))
        .attr_text("has_side_effects", "unit");
    state.set_to(b, Flag::Muted, wait.value(is_muted.ty()));
    op.erase();
    Ok(())
}

/// Keeps a muted thread from what a barrier counts, and says whether `op` is that.
pub(super) fn silence(cx: &Cx, state: &State, op: Op) -> bool {
    let starts = ["nvvm.mbarrier.arrive", "nvvm.mbarrier.expect_tx", "nvvm.cp.async.bulk.tensor.shared"];
    let is_counted = starts.iter().any(|start| op.name().starts_with(start));
    let leads_to_arrival = |block: &Block| block.ops().iter().any(|it| it.has_attr(PREDICATED));
    if op.name() == "llvm.cond_br" && op.successors().first().is_some_and(leads_to_arrival) {
        let b = cx.before(op);
        op.set_operand(0, b.binary("llvm.and", op.operand(0), state.lacks(b, Flag::Muted)));
    } else if is_counted && !op.has_attr(PREDICATED) {
        guard::skip_after_failure(cx, state, op);
    }
    is_counted
}
