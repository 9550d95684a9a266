//! Sends a result of the tensor cores out through shared memory and TMA, a piece at a time.
//!
//! Its layout suits no store from registers, and the consumers can go on while the copies run.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::{Feature, Opcode, Role};

use super::slice::orders_memory;
use crate::device::effects::Callees;
use crate::dialect::{Scope, TileType};
use crate::ir::{Attr, Block, Op, Value};
use crate::tiles::flow::is_loop;
use crate::tiles::{Launch, flow, is_elementwise, tile_type};
use crate::unit::Unit;

/// The widest swizzle.
const LINE_BYTES: usize = 128;
/// The threads fill one while TMA empties the other.
const BUFFERS: usize = 2;

/// `has_syncs` is whether the program has its threads wait for each other.
pub(super) fn run(unit: &Unit<'_>, kernel: Op, launch: &Launch, callees: &Callees, has_syncs: bool) {
    let (cx, ops, Some(body)) = (unit.cx, kernel.walk(), kernel.body()) else { return };
    // Another thread could be told of a store that has not landed.
    if !unit.has(Feature::Tma) || ops.iter().any(|&op| orders_memory(op) || op.is(Opcode::TmaStore)) {
        return;
    }
    let (results, mut buffers) = (results_of_mmas(&ops), HashMap::new());
    for store in ops.into_iter().filter(|op| op.is(Opcode::Store) && results.contains(&op.operand(0))) {
        let (b, whole, memref) = (cx.before(store), tile_type(store.operand(0)), store.the(Role::Memref));
        let width = whole.shape[1].min(LINE_BYTES / whole.element_bytes());
        let ty = TileType { shape: [whole.shape[0], width], ..whole };
        let fits = whole.scope == Scope::Block
            && whole.shape[1] % width == 0
            && ty.takes_swizzle(32)
            && ty.element.width() > Some(1);
        let Some(stores) = only_stored(kernel, body, memref, callees, &results).filter(|_| fits) else { continue };
        let stages = ty.in_shared(cx, Some(BUFFERS.min(whole.shape[1] / width)));
        let allocate = || cx.at_start(body, b.loc).value(Opcode::SharedAlloc.name(), &[], stages);
        let stages = *buffers.entry(stages).or_insert_with(allocate);
        // Where each warp has the next 16 rows, it sends them out alone. Only a sync could order its stores with another warp's.
        let is_in_order = !unit.has(Feature::TensorMemory);
        let is_by_warp = whole.shape[0] == 16 * launch.warps && is_in_order && !has_syncs;
        let (scope, mut origin) = (if is_by_warp { Scope::Warp } else { Scope::Block }, store.all(Role::Origin));
        let (warp, rank) = (b.value("gpu.subgroup_id", &[], cx.ty("index")), origin.len());
        let column = origin[rank - 1];
        if is_by_warp {
            origin[rank - 2] = b.binary("arith.addi", origin[rank - 2], b.binary("arith.muli", warp, b.index(16)));
        }
        let pinned = b.op(Opcode::Convert.name()).operands(&[store.operand(0)]).attr("layout", cx.string_attr("mma"));
        let tile = if is_in_order { pinned.value(store.operand(0).ty()) } else { store.operand(0) };
        for piece in 0..whole.shape[1] / width {
            if piece == 0 || piece >= BUFFERS {
                let wait = b.scoped(Opcode::TmaStoreWait, scope, &[]);
                wait.set_attr("pending", cx.int_attr(cx.ty("i64"), piece.min(BUFFERS - 1) as i64));
                // A later store to the same elements must land later.
                if piece == 0 && (stores > 1 || !always_moves_on(store)) {
                    wait.set_attr("landed", cx.attr("unit"));
                }
            }
            let offsets = cx.i64_array_attr(&[0, (piece * width) as i64]);
            let part = b.op(Opcode::Slice.name()).operands(&[tile]).attr("offsets", offsets);
            let (part, mut stage) =
                (part.value(ty.in_registers(cx)), b.shared_stage(stages, b.index(piece as i64), ty));
            b.op(Opcode::SharedStore.name()).operands(&[part, stage]).build();
            if is_by_warp {
                let band = TileType { shape: [16, width], ..ty }.in_shared(cx, None);
                stage = b.value(Opcode::SharedSlice.name(), &[stage, warp, b.index(0)], band);
            }
            origin[rank - 1] = b.binary("arith.addi", column, b.index((piece * width) as i64));
            b.scoped(Opcode::TmaStore, scope, &[&[stage, memref], &origin[..]].concat())
                .set_attr("fallback", cx.attr("unit"));
        }
        store.erase();
    }
}

/// Whether no two rounds of the loops around `store` write the same elements.
fn always_moves_on(store: Op) -> bool {
    let (shape, origin) = (tile_type(store.operand(0)).shape, store.all(Role::Origin));
    let loops: Vec<Op> = store.ancestors().filter(|&op| is_loop(op)).collect();
    let [counted] = loops[..] else { return loops.is_empty() };
    let clears = |(&index, size): (&Value, usize)| step_of(index, counted) >= Some(size as i64);
    counted.name() == "scf.for" && origin[origin.len() - 2..].iter().zip(shape).any(clears)
}

/// What each round of a counted loop adds to an integer, if that is a constant.
fn step_of(value: Value, counted: Op) -> Option<i64> {
    let body = counted.body()?;
    let Some(op) = value.definer().filter(|op| op.within(body).is_some() && value.constant().is_none()) else {
        return match value.owner().and_then(Block::parent) {
            _ if value == body.arguments()[0] => counted.operand(2).constant(),
            Some(owner) if owner == counted || owner.within(body).is_some() => None,
            _ => Some(0),
        };
    };
    let of = |at: usize| step_of(op.operand(at), counted);
    match op.name() {
        "arith.index_cast" | "arith.index_castui" | "arith.extui" | "arith.extsi" => of(0),
        "arith.addi" => of(0)?.checked_add(of(1)?),
        "arith.muli" => (0..2).find_map(|at| op.operand(at).constant()?.checked_mul(of(1 - at)?)),
        _ => None,
    }
}

/// The tiles that have the layout of an accumulator.
fn results_of_mmas(ops: &[Op]) -> HashSet<Value> {
    let mut open: Vec<Value> = ops.iter().filter(|op| op.is(Opcode::MmaWait)).flat_map(|op| op.results()).collect();
    let mut found = HashSet::new();
    while let Some(tile) = open.pop() {
        for user in tile.users().into_iter().filter(|_| !found.contains(&tile)) {
            let is_along_rows =
                user.is(Opcode::Slice) && tile_type(user.result(0)).shape[0] == tile_type(tile).shape[0];
            open.extend(user.results().into_iter().filter(|_| is_elementwise(user) || is_along_rows));
            open.extend(flow::targets(user).into_iter().filter(|&(at, _)| user.operand(at) == tile).map(|(_, to)| to));
        }
        let twins = tile.definer().filter(|_| !found.contains(&tile)).into_iter().flat_map(flow::twins);
        open.extend(twins.filter(|&(_, result)| result == tile).map(|(inside, _)| inside));
        found.insert(tile);
    }
    found
}

/// How many ops store to `memref`, if it is a parameter that nothing else can reach, and all of them store results alike.
fn only_stored(kernel: Op, body: Block, memref: Value, callees: &Callees, results: &HashSet<Value>) -> Option<usize> {
    let position = body.arguments().iter().position(|&param| param == memref)?;
    let is_alone = kernel.param_attr(position, "mosaic.access").and_then(Attr::string).as_deref() == Some("write");
    let accesses = callees.accesses(memref);
    let first = accesses.iter().find(|it| it.op.is(Opcode::Store)).map(|it| it.op.operand(0).ty());
    let is_alike = |op: Op| {
        op.is(Opcode::TmaStore)
            || op.is(Opcode::Store) && results.contains(&op.operand(0)) && Some(op.operand(0).ty()) == first
    };
    let fits = (2..=5).contains(&memref.ty().shape().len()) && memref.ty().address_space() != Some(3);
    (is_alone && fits && accesses.iter().all(|it| is_alike(it.op))).then_some(accesses.len())
}
