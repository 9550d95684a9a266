//! What a product and its kernel must be like for `tcgen05.mma`. Each refusal continues a sentence about the product.
//!
//! Some forms that the hardware has are left out, since no PTX from another compiler has confirmed their model.

use std::iter::successors;

use mosaic_dialect::{Opcode, Role};

use super::is_demanding;
use crate::dialect::{Scope, TileType};
use crate::ir::{Attr, Cx, Op};
use crate::tiles::infer::allocation_of;
use crate::tiles::pipeline::fills_warpgroups;
use crate::tiles::uniformity::{Uniformity, may_reach};
use crate::tiles::{Launch, flow, tile_type};

fn require(holds: bool, why: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(why.into()) }
}

/// The rows of one instruction. With 64, half of the lanes are idle.
pub(super) fn height(sums: TileType, launch: &Launch) -> usize {
    let is_tall = sums.shape[0].is_multiple_of(128) && sums.shape[1].is_multiple_of(16);
    if is_tall && sums.scope.warps(launch.warps).is_power_of_two() { 128 } else { 64 }
}

pub(super) fn check_product(cx: &Cx, mma: Op, launch: &Launch) -> Result<(), String> {
    let sums = tile_type(mma.result(0));
    let ([rows, columns], warps) = (sums.shape, sums.scope.warps(launch.warps));
    require(fills_warpgroups(rows, warps), "its scope is not whole warpgroups with a multiple of 64 rows each")?;
    require(columns <= 256 || columns <= 512 && columns % 128 == 0, "N is above 256, and neither 384 nor 512")?;
    if is_demanding(mma) {
        require(height(sums, launch) == 128, "M is no multiple of 128 over 4, 8 or 16 warps, or N none of 16")?;
    }
    if mma.has_attr("pair") {
        require(launch.cluster[0].is_multiple_of(2), "the cluster has no even number of blocks along x")?;
        require(columns <= 256 && columns % 32 == 0, "N is no multiple of 32 up to 256")?;
    }
    require(mma.scales().is_empty() || [128, 256].contains(&columns), "N is neither 128 nor 256")?;

    for (role, is_k_major) in [(Role::A, !mma.stores_transposed(Role::A)), (Role::B, mma.stores_transposed(Role::B))] {
        let operand = mma.the(role);
        let Some(ty) = TileType::of_shared(cx, operand.ty()) else {
            require(
                tile_type(operand).element_bytes() == 2,
                "A is in registers, and its elements do not have 16 bits",
            )?;
            continue;
        };
        let is_float = ty.element.float_width().is_some_and(|bits| bits < 32) || mma.has_attr("tf32");
        require(is_float || mma.has_attr("fp4"), "its operands are integers, or floats that keep all their bits")?;
        let whole = allocation_of(operand).and_then(|it| Some((it, TileType::of_shared(cx, it.result(0).ty())?)));
        let span = whole.map_or(0, |(allocation, whole)| whole.swizzle_of(allocation));
        let mut views = successors(operand.definer(), |view| view.operands().first()?.definer());
        require(
            span > 0 && !views.any(|it| it.is(Opcode::SharedRemote)),
            "an operand is no swizzled tile of this block",
        )?;
        let is_whole = ty.element_bytes() == 2 && (2 * ty.shape[1]).is_multiple_of(span);
        require(
            is_k_major || is_whole,
            "an operand has neither K as its last axis, nor whole panels of 16-bit elements",
        )?;
    }
    Ok(())
}

/// A wait meets the whole scope. And a whole warp must free the columns, however the kernel ends.
pub(super) fn check_kernel(
    kernel: Op,
    launch: &Launch,
    uniformity: &Uniformity,
    scope: Scope,
    is_steady: bool,
) -> Result<(), String> {
    let members = if scope == Scope::Block { launch.warps } else { launch.all_warps / 4 * 4 };
    for op in kernel.walk() {
        let refuse = |why: &str| Err(format!("the `{}`{} {why}", op.name(), op.on_line()));
        let text = ["asm_string", "ptxCode", "intrin"].into_iter().find_map(|name| Attr::string(op.attr(name)?));
        let has = |word: &str| op.name().contains(word) || text.as_ref().is_some_and(|text| text.contains(word));
        if has("tcgen05") {
            return refuse("uses tensor memory itself");
        }
        if has("exit") || has("trap") || op.is_opaque_call() {
            return refuse("may end a thread before the kernel does");
        }
        let has_outsiders = || (members..launch.all_warps).any(|warp| may_reach(op, 32 * warp, uniformity));
        if op.is(Opcode::MmaWait)
            && op.operands().is_empty()
            && (!uniformity.keeps_whole(kernel, op, scope) || has_outsiders())
        {
            return refuse(&format!("is not reached by exactly a whole {scope}"));
        }
        let is_counted = op.name() == "scf.for" && flow::controls(op).iter().all(|it| it.constant().is_some());
        let last = op.body().and_then(|body| body.terminator()).filter(|_| flow::is_loop(op) && !is_counted);
        let wait = last.or(Some(op).filter(|op| op.is(Opcode::BarrierWait)));
        let is_foreign = op.is(Opcode::NamedBarrier) || op.dialect().starts_with("nv") && has("barrier");
        if !is_steady && (is_foreign || wait.is_some_and(|it| !uniformity.keeps_warps_whole(kernel, it))) {
            return refuse("could keep part of a warp waiting after a failed check");
        }
    }
    Ok(())
}
