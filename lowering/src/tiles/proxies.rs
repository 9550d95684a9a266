//! Finds the accesses that need a proxy fence.
//!
//! TMA and wgmma reach memory through the asynchronous proxy, and all else through the generic one. A barrier orders two
//! accesses in different proxies only together with a fence, if either writes. The end of an asynchronous op implies that
//! fence, so it is the generic accesses that come first which need one.

use std::collections::HashSet;

use mosaic_dialect::{Effect, Opcode, Proxy, Role};

use super::memory_of;
use crate::device::effects::{Access, Callees};
use crate::ir::{Attr, Block, Op, Value};

#[derive(Default)]
pub(super) struct Proxies {
    /// The shared allocations that TMA or a product reads or writes.
    used: HashSet<Value>,
    /// Those that TMA writes.
    overwritten: HashSet<Value>,
    /// The copies whose global memory the kernel accesses in another way too, where one of the two writes.
    pub after_threads: HashSet<Op>,
    /// The waits that must see their TMA stores land, since the kernel uses that global memory in another way too.
    pub awaiting_writes: HashSet<Op>,
}

/// What `op` does through the asynchronous proxy.
fn asynchronous(op: Op) -> impl Iterator<Item = &'static Effect> {
    op.definition().into_iter().flat_map(|it| it.effects).filter(|effect| effect.proxy == Proxy::Async)
}

fn is_copy(op: Op) -> bool {
    asynchronous(op).any(|effect| effect.operand == Role::Memref)
}

impl Proxies {
    /// `meet` says whether some thread may run both of two ops.
    pub fn find(kernel: Op, callees: &Callees, meet: impl Fn(Op, Op) -> bool) -> Self {
        let mut this = Self::default();
        let waits: Vec<Op> = kernel.walk().into_iter().filter(|op| op.is(Opcode::TmaStoreWait)).collect();
        for (op, effect) in kernel.walk().into_iter().flat_map(|op| asynchronous(op).map(move |effect| (op, effect))) {
            let shared = Some(op.the(effect.operand)).filter(|it| it.ty().dialect() == "mosaic").map(memory_of);
            this.used.extend(shared);
            this.overwritten.extend(shared.filter(|_| effect.writes));
        }
        let params = kernel.body().map(Block::arguments).unwrap_or_default();
        let accesses =
            |param: Value| if param.ty().address_space() == Some(3) { vec![] } else { callees.accesses(param) };
        // Only the parameters that promise nothing may overlap.
        let (mut memories, mut unmarked) = (Vec::new(), Vec::new());
        for (index, param) in params.into_iter().enumerate().filter(|(_, param)| param.ty().is_memref()) {
            match kernel.param_attr(index, "mosaic.access") {
                Some(_) => memories.push(accesses(param)),
                None => unmarked.extend(accesses(param)),
            }
        }
        for memory in memories.into_iter().chain([unmarked]) {
            let (copies, plain): (Vec<Access>, Vec<Access>) = memory.iter().partition(|access| is_copy(access.op));
            let conflicts = |copy: &&Access| plain.iter().any(|other| copy.writes || other.writes);
            this.after_threads.extend(copies.iter().filter(conflicts).map(|copy| copy.op));
            // Only reductions of one kind commute. Plain stores are taken to keep out of each other's way.
            let kind = |access: &Access| (access.op.name(), access.op.attr("reduce").and_then(Attr::string));
            let is_reread = |store: &&Access| store.writes && memory.iter().any(|other| kind(other) != kind(store));
            for store in copies.iter().filter(is_reread) {
                this.awaiting_writes.extend(waits.iter().filter(|&&wait| meet(wait, store.op)));
                // Another block may have made the other kind of store, and told of it through the generic proxy.
                if copies.iter().any(|other| other.writes && kind(other) != kind(store)) {
                    this.after_threads.insert(store.op);
                }
            }
        }
        this
    }

    /// Whether a later load or store makes a fence in every thread that runs the access `op`, with nothing before it that tells
    /// another thread, or the tensor cores, of that access.
    pub fn is_fenced_soon(&self, op: Op) -> bool {
        let own = memory_of(op.the(Role::Shared));
        let fences = |op: Op| match op.opcode() {
            Some(Opcode::LoadStaged | Opcode::SharedLoad) => self.needs_fence(op.the(Role::Shared), false),
            Some(Opcode::SharedStore) => self.needs_fence(op.the(Role::Shared), true),
            _ => false,
        };
        let is_quiet = |op: Op| match op.opcode() {
            Some(Opcode::Mma) => op.operands().into_iter().all(|it| it.ty().is_tensor() || memory_of(it) != own),
            Some(Opcode::SharedStage | Opcode::SharedSlice | Opcode::SharedLoad | Opcode::MmaWait) => true,
            Some(Opcode::Slice | Opcode::Reshape | Opcode::ToScalar) => true,
            Some(_) => op.definition().is_some_and(|it| it.is_cheap),
            None => ["arith", "math"].contains(&op.dialect()) || ["scf.if", "scf.yield"].contains(&op.name()),
        };
        let next = |op: &Op| op.next().or_else(|| op.parent().filter(|outer| outer.name() == "scf.if")?.next());
        let mut later = std::iter::successors(next(&op), next);
        later.find(|&op| fences(op) || !op.walk().into_iter().chain([op]).all(is_quiet)).is_some_and(fences)
    }

    /// Whether a thread's access to this shared tile must be followed by a fence.
    pub fn needs_fence(&self, view: Value, writes: bool) -> bool {
        if writes { &self.used } else { &self.overwritten }.contains(&memory_of(view))
    }
}
