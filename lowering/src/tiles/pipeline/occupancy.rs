//! Shares out a multiprocessor's registers: among its blocks, and between each block's consumers and producers.

use mosaic_dialect::Opcode;

use super::ahead::is_in_main_loop;
use super::products;
use crate::dialect::Scope;
use crate::ir::Op;
use crate::tiles::flow::is_loop;
use crate::tiles::registers::initial_registers;
use crate::tiles::{Launch, tile_type};
use crate::unit::Unit;

/// A kernel's attribute: how many blocks a multiprocessor must hold.
const RESIDENT: &str = "nvvm.minctasm";
/// What a thread needs beside its accumulators.
pub(super) const SPARE_REGISTERS: usize = 40;
/// The least that the assembler accepts for a kernel's start, beside one instruction's accumulator.
const LEAST_SPARE_REGISTERS: usize = 32;

/// The registers of a thread's part of each dot's result, for the dots inside `op`.
fn accumulators(op: Op, launch: &Launch) -> impl Iterator<Item = usize> {
    let tiles = products(op).into_iter().map(|dot| tile_type(dot.result(0)));
    tiles.map(|ty| ty.bytes() / (128 * ty.scope.warps(launch.warps)))
}

/// Those of the loop that has the most.
fn most_accumulated(kernel: Op, launch: &Launch) -> usize {
    let loops = products(kernel).into_iter().filter_map(|dot| dot.ancestors().find(|&outer| is_loop(outer)));
    loops.map(|op| accumulators(op, launch).sum()).max().unwrap_or(0)
}

/// How many blocks should run at once, if shared memory allows. One warpgroup alone would leave the tensor cores idle while
/// it works on registers.
pub(super) fn resident(kernel: Op, launch: &Launch) -> usize {
    let pair = Launch { resident: 2, ..launch.clone() };
    let suits = !kernel.has_attr(RESIDENT)
        && launch.warps <= 4
        && most_accumulated(kernel, launch) + SPARE_REGISTERS <= split_registers(&pair, 24)
        && producers(kernel, &pair) == producers(kernel, launch);
    if suits { 2 } else { launch.resident }
}

/// A warpgroup can hand its registers on, but a block with one must start with enough for its largest instruction.
pub(super) fn producers(kernel: Op, launch: &Launch) -> Scope {
    let largest = accumulators(kernel, launch).max().unwrap_or(0).min(128);
    let has_enough = initial_registers(&with_warpgroup(launch)) >= largest + LEAST_SPARE_REGISTERS;
    if launch.warps.is_multiple_of(4) && has_enough { Scope::Warpgroup } else { Scope::Warp }
}

fn with_warpgroup(launch: &Launch) -> Launch {
    Launch { all_warps: launch.warps + 4, ..launch.clone() }
}

/// What is left for each consumer, if each producer keeps so many.
fn split_registers(launch: &Launch, kept: usize) -> usize {
    let (groups, initial) = ((launch.warps / 4).max(1), initial_registers(&with_warpgroup(launch)));
    ((initial * (groups + 1)).saturating_sub(kept) / groups / 8 * 8).clamp(initial, 256)
}

/// The registers of each consumer and of each producer, if those are a warpgroup.
pub(super) fn shares(kernel: Op, launch: &Launch) -> [usize; 2] {
    let gathers =
        kernel.walk().into_iter().any(|op| op.is(Opcode::CopyRows) || op.is(Opcode::LoadRows) && is_in_main_loop(op));
    // Work between products needs all the registers that it can get.
    let skipped = if gathers { 0 } else { 2 + usize::from(products(kernel).len() > 1) };
    let wanted = most_accumulated(kernel, launch) + SPARE_REGISTERS;
    let leaves_enough = |&kept: &usize| split_registers(launch, kept) >= wanted;
    let kept = [96, 72, 56, 40, 32].into_iter().skip(skipped).find(leaves_enough).unwrap_or(24);
    [split_registers(launch, kept), kept]
}

/// Has the assembler leave room for the resident blocks, and the two arms of `roles` take their shares.
pub(super) fn apply(unit: &Unit<'_>, kernel: Op, launch: &Launch, roles: Op) {
    let (cx, counts, initial) = (unit.cx, shares(kernel, launch), initial_registers(&with_warpgroup(launch)));
    kernel.set_attr(RESIDENT, cx.int_attr(cx.ty("i32"), launch.resident as i64));
    if launch.all_warps == launch.warps + 4
        && unit.features().has_async_mma()
        && counts[0] > initial
        && initial > counts[1]
    {
        for (arm, count) in roles.regions().into_iter().filter_map(|arm| arm.first_block()).zip(counts) {
            let set = cx.at_start(arm, roles.loc()).op(Opcode::SetRegisters.name());
            set.attr("count", cx.int_attr(cx.ty("i64"), count as i64)).build();
        }
    }
}
