//! Checks the roles against the block: that they are whole warpgroups, and that their registers fit.

use mosaic_abi::ErrorKind;

use super::uniformity::Uniformity;
use super::{Launch, int_attr, scope_of};
use crate::Result;
use crate::dialect::Scope;
use crate::ir::Op;

/// The registers that each thread starts with when one block has a multiprocessor to itself.
pub(super) fn initial_registers(launch: &Launch) -> usize {
    (65_536 / (32 * launch.warps) / 8 * 8).min(256)
}

/// Whether `thread` may get to `op`, as far as the branches on known values tell.
fn may_reach(op: Op, thread: usize, uniformity: &Uniformity) -> bool {
    std::iter::once(op).chain(op.ancestors()).all(|inner| {
        match inner.parent().filter(|outer| outer.name() == "scf.if") {
            Some(branch) => uniformity
                .known(branch.operand(0))
                .is_none_or(|taken| (taken[thread] != 0) == (Some(inner.block()) == branch.body())),
            None => true,
        }
    })
}

/// A block may end in fewer than four warps, such as a lone producer, if those stay out of what is for warpgroups.
pub(super) fn check_whole_warpgroups(kernel: Op, launch: &Launch, uniformity: &Uniformity) -> Result<()> {
    let is_reached = |op: Op| {
        (launch.warps / 4 * 4..launch.warps)
            .any(|warp| op.name() == "mosaic.set_registers" || may_reach(op, 32 * warp, uniformity))
    };
    let Some(op) = kernel.walk().into_iter().find(|&op| scope_of(op) == Some(Scope::Warpgroup) && is_reached(op))
    else {
        return Ok(());
    };
    let message = format!(
        "`{}` is for a warpgroup, and a block of {} threads is not whole warpgroups",
        op.name(),
        32 * launch.warps
    );
    Err(op.invalid(message).with_help("use a multiple of 128 threads, or keep the last warps out of this op's branch"))
}

pub(super) fn check_register_budget(kernel: Op, launch: &Launch, uniformity: &Uniformity) -> Result<()> {
    let (requests, initial) = (kernel.walk_named("mosaic.set_registers"), initial_registers(launch));
    if let Some(&odd) = requests.iter().find(|&&op| !int_attr(op, "count").is_multiple_of(8)) {
        return Err(odd.invalid(format!("registers come in steps of 8, and {} is not one", int_attr(odd, "count"))));
    }
    let Some(&largest) = requests.iter().max_by_key(|&&op| int_attr(op, "count")) else { return Ok(()) };
    let of_warpgroup = |group: usize| {
        requests
            .iter()
            .filter(|&&op| may_reach(op, 128 * group, uniformity))
            .map(|&op| int_attr(op, "count"))
            .max()
            .unwrap_or(initial)
    };
    let counts: Vec<usize> = (0..launch.warps / 4).map(of_warpgroup).collect();
    let (wanted, available) = (counts.iter().sum::<usize>(), initial * counts.len());
    if wanted <= available {
        return Ok(());
    }
    let message = format!(
        "the warpgroups ask for {counts:?} registers per thread, {wanted} in all, and a block of this size has {available}"
    );
    Err(largest.error(ErrorKind::Limit, message).with_help("lower a count, or have a role that needs few give some up"))
}
