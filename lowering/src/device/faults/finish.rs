//! The one place where the threads of a checked kernel end.
//!
//! One that has failed abandons the launch there. Then it, or the last thread of its block, does up to two things. In a
//! cluster it keeps the block's shared memory in place until the other blocks can send to it no more. And if the launch
//! asks for that, it spoils the tensors that the kernel writes, so that nobody takes them for a result.

use super::routines::{Routine, Routines};
use super::state::{Flag, State};
use super::{Needs, Policy};
use crate::Result;
use crate::ir::{Attr, Block, Cx, Op, Value};

/// A kernel's attribute. For each tensor that it writes: the position of its first field among the split parameters, its
/// rank, and the bits of an element.
pub(crate) const OUTPUTS: &str = "mosaic.outputs";

/// The block that ends a thread in a helper.
pub(super) fn helper(cx: &Cx, function: Op, state: &State) -> Block {
    let end = function.regions()[0].append_block(&[], function.loc());
    let b = cx.at_end(end, function.loc());
    state.set(b, Flag::Ended, true);
    b.ret(function.llvm_result().map(|ty| b.value("llvm.mlir.undef", &[], ty)).as_slice());
    end
}

/// The block that ends a thread in a kernel. This also adds what that needs at the kernel's start.
pub(super) fn kernel(
    routines: &mut Routines<'_>,
    kernel: Op,
    state: &State,
    hidden: Value,
    policy: Policy,
    needs: Needs,
) -> Result<Block> {
    let (cx, body) = (routines.cx, kernel.body().expect("the kernel has a body"));
    let start = cx.at_start(body, kernel.loc());
    // LLVM keeps only the entry block's variables in registers, and the calls will split that block.
    for alloca in body.ops().into_iter().filter(|op| op.name() == "llvm.alloca") {
        if let Some(count) = alloca.operand(0).constant() {
            alloca.set_operand(0, start.int_like(alloca.operand(0).ty(), count));
            start.insert(alloca);
        }
    }
    if policy.polls {
        routines.call(start, Routine::Resume, &[])?;
    }
    if needs.census || needs.counted_barriers {
        routines.call(start, Routine::ClearCounters, &[])?;
    }

    let [end, failed, count, last, done] = [(); 5].map(|()| kernel.regions()[0].append_block(&[], kernel.loc()));
    let at = |block: Block| cx.at_end(block, kernel.loc());
    let is_sound = at(end).binary("llvm.and", state.lacks(at(end), Flag::Failed), state.lacks(at(end), Flag::Muted));
    at(end).branch(is_sound, (count, &[]), (failed, &[]));

    if policy.polls {
        routines.call(at(failed), Routine::AbandonFirmly, &[])?;
    }
    at(failed).jump(count, &[]);

    let b = at(count);
    let may_go = if needs.census { routines.call(b, Routine::CountOut, &[is_sound])?.result(0) } else { is_sound };
    b.branch(may_go, (done, &[]), (last, &[]));

    if needs.keeper {
        routines.call(at(last), Routine::Keep, &[state.lacks(at(last), Flag::Arrived)])?;
    }
    spoil_outputs(routines, kernel, hidden, last, done)?;
    at(done).ret(&[]);
    Ok(end)
}

/// Fills `block`, which goes on to `done`. However many threads fail, one at a time does the work, and does it again if
/// another has failed meanwhile.
fn spoil_outputs(routines: &mut Routines<'_>, kernel: Op, hidden: Value, block: Block, done: Block) -> Result<()> {
    let at = |block: Block| routines.cx.at_end(block, kernel.loc());
    let outputs = kernel.attr(OUTPUTS).and_then(Attr::ints).unwrap_or_default();
    if outputs.is_empty() {
        at(block).jump(done, &[]);
        return Ok(());
    }
    let [pass, claim] = [(); 2].map(|()| block.add_successor_block(&[], kernel.loc()));
    let [b, in_claim, in_pass] = [block, claim, pass].map(at);
    let is_wanted = b.extract(hidden, &[2], b.cx.ty("i64"));
    b.branch(b.compare("eq", is_wanted, b.int("i64", 0)), (done, &[]), (claim, &[]));

    let is_left_to_another = routines.call(in_claim, Routine::OfferSpoiling, &[])?.result(0);
    in_claim.branch(is_left_to_another, (done, &[]), (pass, &[]));

    routines.call(in_pass, Routine::BeginSpoiling, &[])?;
    let params = kernel.body().map(Block::arguments).unwrap_or_default();
    for output in outputs.chunks(3) {
        let (first, rank) = (output[0] as usize, output[1] as usize);
        let fields = &params[first + 1..first + 3 + 2 * rank];
        let space = fields[0].ty().address_space().unwrap_or(0);
        routines.call(in_pass, Routine::Spoil { rank, bits: output[2], space }, fields)?;
    }
    let is_over = routines.call(in_pass, Routine::EndSpoiling, &[])?.result(0);
    in_pass.branch(is_over, (done, &[]), (pass, &[]));
    Ok(())
}
