//! Gives the rings as many stages as are of use, out of the shared memory that all else leaves.

use mosaic_dialect::Opcode;
use mosaic_layout::Staging;

use super::remark;
use super::reuse::Reuse;
use super::rings::{Ring, Rings};
use crate::Result;
use crate::dialect::TileType;
use crate::ir::{Attr, Op, Value};
use crate::tiles::{Launch, infer, tile_type};
use crate::unit::Unit;

/// So much in flight hides the latency of memory. Beyond it, a loop gets no more than the usual number of stages.
const ENOUGH_BYTES: usize = 128 << 10;
const USUAL_STAGES: usize = 4;
const MOST_STAGES: usize = 8;
/// What the system takes of each block's shared memory.
const RESERVED_BYTES: usize = 1024;
/// For barriers, and the gaps that align buffers.
const SLACK_BYTES: usize = 2048;

/// `wanted` is for the innermost loops. The rings of outer loops get two stages where those fit. It gives the number of
/// resident blocks, which is `hoped` if that leaves each two stages, and whether one block fits at all.
pub(super) fn choose(
    unit: &Unit<'_>,
    kernel: Op,
    launch: &Launch,
    rings: &Rings,
    wanted: Option<usize>,
    hoped: usize,
) -> Result<(usize, bool)> {
    let deepest = rings.rings.iter().map(|ring| ring.depth).max().unwrap_or(0);
    let (inner, outer): (Vec<&Ring>, Vec<&Ring>) =
        rings.rings.iter().partition(|ring| ring.depth == deepest && deepest > 0);
    let each = inner.iter().map(|ring| ring.bytes()).sum::<usize>().max(1);
    // Each ring has one stage so far.
    let (taken, reuse) = (taken(unit, kernel, launch)?, Reuse::find(unit.cx, kernel, rings));
    let free = |resident: usize, saved: usize| {
        let share = (unit.features().shared_bytes() + RESERVED_BYTES) / resident;
        (share + saved).saturating_sub(RESERVED_BYTES + SLACK_BYTES + taken)
    };
    let saved = reuse.as_ref().map_or(0, |reuse| reuse.bytes);
    let resident = if 1 + free(hoped, saved) / each >= wanted.unwrap_or(2) { hoped } else { launch.resident };
    let useful = (ENOUGH_BYTES / resident / each).clamp(USUAL_STAGES, MOST_STAGES);
    let least = 1 + usize::from(inner.iter().any(|ring| ring.is_overlapped));
    let stages = wanted.unwrap_or((1 + free(resident, saved) / each).clamp(least, useful));
    let reuse = reuse.filter(|_| 1 + free(resident, 0) / each < stages);
    let saved = reuse.map_or(0, |reuse| reuse.apply(unit.cx));
    let overlapped: usize = outer.iter().filter(|ring| ring.is_overlapped).map(|ring| ring.bytes()).sum();
    let fits = taken + (stages - 1) * each + overlapped + SLACK_BYTES / 2 <= unit.features().shared_bytes() + saved;
    let mut free = free(resident, saved);
    inner.iter().for_each(|ring| ring.set_stages(unit.cx, stages));
    free = free.saturating_sub((stages - 1) * each);
    for ring in outer {
        let is_doubled = ring.is_overlapped || ring.depth > 0 && ring.bytes() <= free && wanted != Some(1);
        free = free.saturating_sub(if is_doubled { ring.bytes() } else { 0 });
        ring.set_stages(unit.cx, 1 + usize::from(is_doubled));
    }
    let pairs = if resident > 1 { format!(", for {resident} blocks on each multiprocessor") } else { String::new() };
    let shared = kernel.walk().into_iter().filter(|op| op.has_attr("multicast") && op.has_attr("fallback"));
    shared.for_each(|copy| remark(unit, copy, "this tile is multicast to the cluster".into()));
    let producers = launch.all_warps - launch.warps;
    remark(
        unit,
        kernel,
        format!("`{}` is pipelined, with {stages} stages and {producers} producer warps{pairs}", kernel.symbol()),
    );
    Ok((resident, fits))
}

/// The shared memory of the kernel's buffers, and about what the ops that move data between threads will take.
fn taken(unit: &Unit<'_>, kernel: Op, launch: &Launch) -> Result<usize> {
    let (plan, ops) = (infer::infer(unit, kernel, launch)?, kernel.walk());
    let tiles = ops
        .iter()
        .filter(|op| op.is(Opcode::SharedAlloc))
        .filter_map(|op| TileType::of_shared(unit.cx, op.result(0).ty()));
    let is_allocation = |op: &&Op| op.operands().is_empty() || **op == kernel;
    let memrefs =
        ops.iter().chain([&kernel]).filter(is_allocation).flat_map(|op| op.defined_values()).map(|it| it.ty());
    let memrefs = memrefs.filter(|ty| ty.is_memref() && ty.address_space() == Some(3));
    let conversions = plan.needed.iter().filter_map(|(&(op, at), to)| {
        let (from, ty) = (plan.made_in.get(&op.operand(at)).filter(|&from| from != to)?, tile_type(op.operand(at)));
        Some(Staging::new(from, to, ty.element_bytes()).bytes.div_ceil(ty.scope.warps(launch.warps)))
    });
    let others = ops.iter().filter_map(|&op| {
        use Opcode::*;
        let tiles = |values: Vec<Value>| values.into_iter().filter_map(|it| TileType::of(it.ty()));
        let bytes = match op.opcode()? {
            Reduce | Scan | ReduceWith | ScanWith => {
                let axis = op.attr("axis").and_then(Attr::int).unwrap_or(1) as usize;
                let spread = plan.needed.get(&(op, 0))?.threads()[5..].iter().flatten().filter(|bit| bit.axis == axis);
                let lines: usize = tiles(op.operands()).map(|ty| ty.bytes() / ty.shape[axis]).sum();
                usize::from(spread.count() > 0 || !launch.warps.is_power_of_two()) * lines
            }
            Concat if plan.made_in.get(&op.result(0)).is_some_and(|own| infer::concatenable(op, own) == *own) => 0,
            Sort | Take | Reshape | Concat | Histogram => {
                let all = [op.operands(), op.results()].map(|values| tiles(values).map(|ty| ty.bytes()).sum::<usize>());
                all[0].max(all[1]).div_ceil(tile_type(op.result(0)).scope.warps(launch.warps))
            }
            _ => 0,
        };
        Some(bytes)
    });
    Ok(tiles.map(|ty| ty.bytes().next_multiple_of(128) * ty.stages.unwrap_or(1)).sum::<usize>()
        + memrefs.map(|ty| (ty.lanes() * ty.element().stored_bytes().unwrap_or(0)) as usize).sum::<usize>()
        + conversions.chain(others).max().unwrap_or(0) * launch.all_warps)
}
