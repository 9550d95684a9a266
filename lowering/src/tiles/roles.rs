//! Checks the roles against the block: that they are whole warpgroups.

use mosaic_dialect::Opcode;

use super::uniformity::{Uniformity, may_reach};
use super::{Launch, scope_of};
use crate::Result;
use crate::dialect::Scope;
use crate::ir::Op;

/// A block may end in fewer than four warps, such as a lone producer, if those stay out of what is for warpgroups.
pub(super) fn check_whole_warpgroups(kernel: Op, launch: &Launch, uniformity: &Uniformity) -> Result<()> {
    let is_reached = |op: Op| {
        (launch.all_warps / 4 * 4..launch.all_warps)
            .any(|warp| op.is(Opcode::SetRegisters) || may_reach(op, 32 * warp, uniformity))
    };
    let Some(op) = kernel.walk().into_iter().find(|&op| scope_of(op) == Some(Scope::Warpgroup) && is_reached(op))
    else {
        return Ok(());
    };
    let message = format!(
        "`{}` is for a warpgroup, and a block of {} threads is not whole warpgroups",
        op.name(),
        32 * launch.all_warps
    );
    Err(op.invalid(message).with_help("use a multiple of 128 threads, or keep the last warps out of this op's branch"))
}
