//! Sends a result of the tensor cores out through shared memory and TMA, a piece at a time.
//!
//! Its layout suits no store from registers, and the consumers can go on while the copies run.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::{Feature, Opcode, Role};

use super::build::is_loop;
use super::slice::orders_memory;
use crate::device::effects::Callees;
use crate::dialect::{Scope, TileType};
use crate::ir::{Attr, Block, Op, Value};
use crate::tiles::{flow, is_elementwise, tile_type};
use crate::unit::Unit;

/// The widest swizzle.
const LINE_BYTES: usize = 128;
/// The threads fill one while TMA empties the other.
const BUFFERS: usize = 2;

pub(super) fn run(unit: &Unit<'_>, kernel: Op, callees: &Callees) {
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
        let Some(stores) = only_stored(kernel, body, memref, callees).filter(|_| fits) else { continue };
        let stages = ty.in_shared(cx, Some(BUFFERS.min(whole.shape[1] / width)));
        let allocate = || cx.at_start(body, b.loc).value(Opcode::SharedAlloc.name(), &[], stages);
        let stages = *buffers.entry(stages).or_insert_with(allocate);
        for piece in 0..whole.shape[1] / width {
            if piece == 0 || piece >= BUFFERS {
                let wait = b.scoped(Opcode::TmaStoreWait, Scope::Block, &[]);
                wait.set_attr("pending", cx.int_attr(cx.ty("i64"), piece.min(BUFFERS - 1) as i64));
                // A later store to the same elements must land later.
                if piece == 0 && (stores > 1 || store.ancestors().any(is_loop)) {
                    wait.set_attr("landed", cx.attr("unit"));
                }
            }
            let offsets = cx.i64_array_attr(&[0, (piece * width) as i64]);
            let part = b.op(Opcode::Slice.name()).operands(&[store.operand(0)]).attr("offsets", offsets);
            let (part, stage) = (part.value(ty.in_registers(cx)), b.shared_stage(stages, b.index(piece as i64), ty));
            b.op(Opcode::SharedStore.name()).operands(&[part, stage]).build();
            let mut operands = [vec![stage, memref], store.all(Role::Origin)].concat();
            operands
                .last_mut()
                .into_iter()
                .for_each(|column| *column = b.binary("arith.addi", *column, b.index((piece * width) as i64)));
            b.scoped(Opcode::TmaStore, Scope::Block, &operands).set_attr("fallback", cx.attr("unit"));
        }
        store.erase();
    }
}

/// The tiles that have the layout of an accumulator.
fn results_of_mmas(ops: &[Op]) -> HashSet<Value> {
    let mut open: Vec<Value> = ops.iter().filter(|op| op.is(Opcode::MmaWait)).flat_map(|op| op.results()).collect();
    let mut found = HashSet::new();
    while let Some(tile) = open.pop() {
        for user in tile.users().into_iter().filter(|_| !found.contains(&tile)) {
            open.extend(user.results().into_iter().filter(|_| is_elementwise(user)));
            open.extend(flow::targets(user).into_iter().filter(|&(at, _)| user.operand(at) == tile).map(|(_, to)| to));
        }
        found.insert(tile);
    }
    found
}

/// How many ops store to `memref`, if it is a parameter that nothing else can reach, and all of them store results alike.
fn only_stored(kernel: Op, body: Block, memref: Value, callees: &Callees) -> Option<usize> {
    let position = body.arguments().iter().position(|&param| param == memref)?;
    let is_alone = kernel.param_attr(position, "mosaic.access").and_then(Attr::string).as_deref() == Some("write");
    let (accesses, results) = (callees.accesses(memref), results_of_mmas(&kernel.walk()));
    let first = accesses.iter().find(|it| it.op.is(Opcode::Store)).map(|it| it.op.operand(0).ty());
    let is_alike = |op: Op| {
        op.is(Opcode::TmaStore)
            || op.is(Opcode::Store) && results.contains(&op.operand(0)) && Some(op.operand(0).ty()) == first
    };
    let fits = (2..=5).contains(&memref.ty().shape().len()) && memref.ty().address_space() != Some(3);
    (is_alone && fits && accesses.iter().all(|it| is_alike(it.op))).then_some(accesses.len())
}
