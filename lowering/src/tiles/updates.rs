//! Finds the loads that may be the first half of an update in place.
//!
//! Where several threads hold an element, all load it and one stores it. So such an update is a race unless the scope meets on
//! both sides of the load, and the program has no way to know that.

use std::collections::HashSet;

use mosaic_dialect::{Effect, Opcode, Proxy};

use super::{memory_of, tile_type};
use crate::dialect::Scope;
use crate::ir::Op;

fn effects(op: Op) -> impl Iterator<Item = &'static Effect> {
    op.definition().into_iter().flat_map(|it| it.effects)
}

fn reads(op: Op) -> bool {
    effects(op).any(|effect| !effect.writes)
}

/// `meet` says whether some thread may run both of two ops. A store by other warps needs barriers of the program's own.
pub(super) fn find(kernel: Op, meet: impl Fn(Op, Op) -> bool) -> HashSet<Op> {
    let ops = kernel.walk();
    let written = |&op: &Op| {
        let own = effects(op).filter(|effect| effect.writes && effect.proxy == Proxy::Generic);
        own.map(move |effect| (op, memory_of(op.the(effect.operand))))
    };
    let stores: Vec<_> = ops.iter().flat_map(written).collect();
    let is_updated = |&load: &Op| {
        let (memory, scope) = (memory_of(load.operand(0)), tile_type(load.result(0)).scope);
        stores.iter().any(|&(store, there)| there == memory && meet(load, store) && !is_between_barriers(store, scope))
    };
    let gives_tile = |op: &Op| op.results().first().is_some_and(|result| result.ty().is_tensor());
    ops.into_iter().filter(|op| reads(*op) && gives_tile(op)).filter(is_updated).collect()
}

/// Whether `scope` meets before `store` and after it, with no load of a tile in between.
fn is_between_barriers(store: Op, scope: Scope) -> bool {
    let meets = |op: &Op| op.is(Opcode::Sync) && op.named_scope() >= scope;
    let decides = |op: &&Op| meets(op) || reads(**op) || !op.regions().is_empty();
    let ops = store.block().ops();
    let (before, after) = ops.split_at(ops.iter().position(|&op| op == store).unwrap_or(0));
    [before.iter().rfind(decides), after.iter().find(decides)].iter().all(|op| op.is_some_and(meets))
}
