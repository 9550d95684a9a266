//! Finds the tiles that all blocks of a cluster load alike, so that each can fetch a part and multicast it.

use mosaic_dialect::{Opcode, Role};

use super::slice::Slicer;
use crate::ir::{Op, Value};
use crate::tiles::{Launch, flow, tile_type};

/// The axis of a cluster that has only one.
pub(super) fn axis(launch: &Launch) -> Option<&'static str> {
    let blocks = launch.cluster_blocks();
    launch.cluster.iter().position(|&size| size == blocks && blocks > 1).map(|axis| ["x", "y", "z"][axis])
}

/// Whether the blocks of a cluster load the same tile here equally often, and each can take a band of it.
pub(super) fn is_common(load: Op, launch: &Launch, slicer: &Slicer) -> bool {
    let ty = tile_type(load.result(0));
    let controls = load.ancestors().filter(|&op| flow::is_structured(op)).flat_map(flow::controls);
    let agrees =
        |op: Op| is_cluster_number(op, launch).then_some(true).or(tells_blocks_apart(op, launch).then_some(false));
    load.is(Opcode::Load)
        && ty.takes_swizzle(32)
        && ty.shape[0].is_multiple_of(8 * launch.cluster_blocks())
        && flow::all_behind(controls.chain(load.all(Role::Origin)).collect(), &slicer.sources, agrees)
}

fn tells_blocks_apart(op: Op, launch: &Launch) -> bool {
    let name = op.name();
    let own = op.attr("dimension").map_or_else(|| name.rsplit('.').next().unwrap_or("").into(), |it| it.case());
    let is_position = name.ends_with("block_id") || name.contains(".ctaid.");
    name.ends_with(".ctarank") || op.is(Opcode::NextBlock) || is_position && Some(own.as_str()) == axis(launch)
}

/// Whether `op` divides a block's position by a multiple of the cluster's size.
fn is_cluster_number(op: Op, launch: &Launch) -> bool {
    let is_cast = |op: &Op| ["index_cast", "extui", "trunci"].iter().any(|word| op.name().contains(word));
    let source = |value: &Value| {
        value
            .definer()
            .filter(|op| is_cast(op) && value.ty().width().is_none_or(|bits| bits >= 32))
            .map(|op| op.operand(0))
    };
    ["arith.divui", "arith.divsi"].contains(&op.name())
        && op.operand(1).constant().is_some_and(|divisor| divisor > 0 && divisor % launch.cluster_blocks() as i64 == 0)
        && std::iter::successors(Some(op.operand(0)), source)
            .last()
            .and_then(Value::definer)
            .is_some_and(|it| tells_blocks_apart(it, launch) && !it.is(Opcode::NextBlock))
}
