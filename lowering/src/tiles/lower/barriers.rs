//! mbarriers, the other ways to synchronise, and what a kernel must do first and last for them.

use mosaic_dialect::{Feature, Opcode, Role};

use super::Lowerer;
use super::shared::wrapped;
use crate::Result;
use crate::dialect::{ASSERT, Scope};
use crate::ir::{Attr, Builder, Op, Value};
use crate::tiles::is_cluster_wide;
use crate::tiles::ptx::PREDICATED;
use crate::tiles::{int_attr, memory_of, scope_of};

/// How long one try at a barrier may sleep, in nanoseconds.
pub(super) const PATIENCE: i64 = 10_000_000;
const NAMED_BARRIERS: usize = 7;

pub(super) struct Barriers {
    base: Value,
    count: usize,
}

/// Barriers in shared memory at which scopes meet. A wait there can poll for a failed check, as one in the hardware cannot.
pub(super) struct Meetings {
    /// The block's, and then each warpgroup's.
    base: Value,
    /// The thread's variables that have the parity of the next phase, for its block and its warpgroup.
    parities: [Value; 2],
}

/// Publishing a thread's stores costs a fence across the device, which a kernel's start and end can do without.
pub(super) fn cluster_sync(b: Builder<'_>, publishes: bool) {
    b.op(if publishes { "nvvm.cluster.arrive" } else { "nvvm.cluster.arrive.relaxed" }).build();
    b.op("nvvm.cluster.wait").build();
}

fn arrives_at_rank(op: Op) -> bool {
    op.is(Opcode::BarrierArrive) && !op.all(Role::Rank).is_empty()
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn require_cluster(&self, op: Op) -> Result<()> {
        self.unit.require(op, Feature::Clusters, || format!("`{}` across a cluster", op.name()))?;
        if self.launch.has_any_cluster
            || ["known_cluster_size", "gpu.known_cluster_size"].iter().any(|it| self.kernel.has_attr(it))
        {
            return Ok(());
        }
        let error = op.invalid(format!("`{}` reaches across a cluster, and the kernel declares none", op.name()));
        Err(error.with_help("give the kernel `known_cluster_size = array<i32: 2, 1, 1>`"))
    }

    /// An `index` modulo the blocks of the cluster, as an `i32`.
    pub(super) fn rank(&self, b: Builder<'_>, index: Value) -> Value {
        if !self.launch.has_any_cluster {
            return wrapped(b, index, self.launch.cluster_blocks());
        }
        // It is a multiple of every size.
        const PERIOD: usize = 720_720;
        b.binary("llvm.urem", wrapped(b, index, PERIOD), b.register("cluster.nctarank"))
    }

    pub(super) fn barrier_alloc(&mut self, op: Op) -> Result<()> {
        let count = int_attr(op, "count");
        let base = self.set_up(op, &vec![int_attr(op, "arrivals"); count]);
        self.barriers.insert(op.result(0), Barriers { base, count });
        Ok(())
    }

    /// Gives the address of new barriers, which wait for so many arrivals.
    pub(super) fn set_up(&mut self, op: Op, arrivals: &[usize]) -> Value {
        let (b, (_, base)) = (self.prologue, self.allocate(op, 8 * arrivals.len(), 8));
        b.when(b.compare("eq", self.thread, b.i32(0)), |b| {
            for (index, &count) in arrivals.iter().enumerate() {
                b.op("nvvm.mbarrier.init").operands(&[b.offset(base, 8 * index), b.i32(count as i64)]).build();
            }
        });
        base
    }

    pub(super) fn prepare_meetings(&mut self) {
        let (b, launch) = (self.prologue, self.launch);
        let may_stop = self.kernel.walk().iter().any(|op| [ASSERT, "cf.assert"].contains(&op.name()))
            || self.tensor_memory.is_some();
        let has_parts = launch.all_warps > launch.warps
            || launch.warps > 4 && self.has(|op| scope_of(op) == Some(Scope::Warpgroup));
        if may_stop && has_parts && self.unit.has(Feature::Mbarriers) {
            let base = self.set_up(self.kernel, &[vec![launch.warps], vec![4; launch.all_warps / 4]].concat());
            let parities = [(); 2].map(|()| b.alloca(b.cx.ty("i32")));
            parities.iter().for_each(|&parity| _ = b.store(b.i32(0), parity));
            self.meetings = Some(Meetings { base, parities });
        }
    }

    /// Waits for the other warps of the block, or of the warpgroup.
    pub(super) fn meet_at(&self, b: Builder<'_>, meetings: &Meetings, is_block: bool) {
        let index = if is_block { b.i32(0) } else { b.add(b.div(self.warp, 4), 1) };
        let (barrier, variable) = (b.advance(meetings.base, b.mul(index, 8)), meetings.parities[usize::from(is_block)]);
        let parity = b.load(variable, b.cx.ty("i32"));
        b.store(b.binary("llvm.xor", parity, b.i32(1)), variable);
        self.sync(b, Scope::Warp);
        b.when(b.compare("eq", b.rem(self.thread, 32), b.i32(0)), |b| {
            b.op("nvvm.mbarrier.arrive").operands(&[barrier]).attr_text(PREDICATED, "unit").value(b.cx.ty("i64"));
        });
        self.wait_for_phase(b, barrier, parity, false);
    }

    /// The address of the barrier that the operand at `at` and the index after it name.
    pub(super) fn barrier(&self, b: Builder<'_>, op: Op, at: usize) -> Value {
        let Barriers { base, count } = self.barriers[&op.operand(at)];
        b.advance(base, b.mul(wrapped(b, op.operand(at + 1), count), 8))
    }

    pub(super) fn barrier_arrive(&self, b: Builder<'c>, op: Op) -> Result<()> {
        let (barrier, lane, blocks) = (self.barrier(b, op, 0), b.rem(self.thread, 32), self.launch.cluster_blocks());
        let to_all = op.has_attr("cluster") && blocks > 1;
        if to_all || arrives_at_rank(op) {
            self.require_cluster(op)?;
        }
        self.sync(b, Scope::Warp);
        b.when(b.compare("ult", lane, b.i32(if to_all { blocks as i64 } else { 1 })), |b| {
            let arrive = b.op("nvvm.mbarrier.arrive");
            let arrive = match op.operands().get(2) {
                Some(&rank) => return self.arrive_in_block(b, barrier, self.rank(b, rank)),
                // A release at cluster scope would wait for all the warp's stores, and giving a buffer back needs none.
                None if to_all => {
                    arrive.operands(&[self.in_block(b, barrier, b.rem(lane, blocks))]).attr_text(PREDICATED, "unit")
                }
                None => arrive.operands(&[barrier]).results(&[b.cx.ty("i64")]).attr_text(PREDICATED, "unit"),
            };
            arrive.build();
        });
        Ok(())
    }

    /// One arrival at this barrier of the block with this rank, which publishes the thread's stores to it.
    pub(super) fn arrive_in_block(&self, b: Builder<'_>, barrier: Value, rank: Value) {
        let arrive = b.op("nvvm.mbarrier.arrive").operands(&[self.in_block(b, barrier, rank)]);
        arrive.attr_text("scope", "#nvvm.mem_scope<cluster>").build();
    }

    /// Whether its waits may have to look out for a failed check.
    pub(super) fn is_polled(&self) -> bool {
        !self.unit.steady_kernels.contains(&self.position)
    }

    pub(super) fn barrier_wait(&self, b: Builder<'c>, op: Op) {
        let (barrier, parity) = (self.barrier(b, op, 0), b.resize(op.operand(2), b.cx.ty("i32"), "llvm.zext"));
        let hears_from_peers = self.has(|other| arrives_at_rank(other) && other.operand(0) == op.operand(0));
        self.wait_for_phase(b, barrier, parity, hears_from_peers);
        // The threads that start those copies do not see them end, so the fence falls to their readers.
        let is_copied = |copy: &&Op| copy.is(Opcode::CopyRows) && copy.the(Role::Barriers) == op.operand(0);
        let tiles: Vec<Value> =
            self.plan.tile_ops.iter().filter(is_copied).map(|it| memory_of(it.operand(0))).collect();
        self.fence_proxies(b, &tiles, true);
    }

    pub(super) fn wait_for_phase(&self, b: Builder<'_>, barrier: Value, parity: Value, hears_from_peers: bool) {
        if self.unit.has(Feature::Tma) && !hears_from_peers {
            b.op("nvvm.mbarrier.try_wait.parity").operands(&[barrier, parity, b.i32(PATIENCE)]).build();
            return;
        }
        let [test, again] = b.op("scf.while").regions(2).build().regions()[..] else { return };
        b.cx.at_end(again.append_block(&[], b.loc), b.loc).op("scf.yield").build();
        let b = b.cx.at_end(test.append_block(&[], b.loc), b.loc);
        let attempt = match hears_from_peers {
            true => b.op("nvvm.mbarrier.try_wait").attr_text("scope", "#nvvm.mem_scope<cluster>"),
            false => b.op("nvvm.mbarrier.test.wait"),
        };
        let is_done = attempt.operands(&[barrier, parity]).value(b.cx.ty("i1"));
        let is_done =
            if self.tensor_memory.is_some() && self.is_polled() { b.in_all(b.i32(-1), is_done) } else { is_done };
        b.op("scf.condition").operands(&[b.binary("llvm.xor", is_done, b.int("i1", 1))]).build();
    }

    pub(super) fn lower_role_op(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        match op.opcode() {
            Some(Opcode::Sync)
                if op.attr("scope").and_then(Attr::string).as_deref() == Some("cluster")
                    && self.launch.may_have_peers() =>
            {
                self.require_cluster(op)?;
                cluster_sync(b, true);
            }
            Some(Opcode::Sync) => self.sync(b, op.named_scope()),
            Some(Opcode::NamedBarrier) => {
                let (warps, in_block) = (int_attr(op, "warps"), self.launch.all_warps);
                if warps > in_block {
                    return Err(
                        op.invalid(format!("this barrier waits for {warps} warps, and the block has {in_block}"))
                    );
                }
                let (id, threads) = (b.add(wrapped(b, op.operand(0), NAMED_BARRIERS), 1), b.i32(32 * warps as i64));
                match op.has_attr("arrive_only") {
                    true => b.op("nvvm.barrier.arrive").operands(&[id, threads]).build(),
                    false => b.op("nvvm.barrier").operand_groups(&[&[id], &[threads], &[]]).build(),
                };
            }
            // Only the large accumulators of those products need more registers than an even share.
            _ if self.unit.features().has_async_mma() => {
                let count = int_attr(op, "count");
                let action =
                    if self.registers.lowers(op)? { "#nvvm<action decrease>" } else { "#nvvm<action increase>" };
                b.op("nvvm.setmaxregister")
                    .attr("regCount", b.cx.int_attr(b.cx.ty("i32"), count as i64))
                    .attr_text("action", action)
                    .build();
                self.claim_all_registers();
            }
            _ => {}
        }
        Ok(())
    }

    /// Tells the assembler that one block for each multiprocessor is enough. Else it may spill to fit more, and it
    /// ignores `setmaxnreg`.
    pub(super) fn claim_all_registers(&self) {
        if !self.kernel.has_attr("nvvm.minctasm") {
            self.kernel.set_attr("nvvm.minctasm", self.unit.cx.attr("1 : i32"));
        }
    }

    /// No thread may use a barrier before it is set up, nor may a block's shared memory go while something needs it.
    pub(super) fn finish_synchronisation(&self) {
        let is_remote = |op: Op| {
            op.is(Opcode::SharedRemote)
                || arrives_at_rank(op)
                || is_cluster_wide(op)
                || op.is(Opcode::NextBlock) && self.answers.is_some()
        };
        let (has_tma, reaches_peers) =
            (self.unit.has(Feature::Tma), self.launch.may_have_peers() && self.has(is_remote));
        let has_barriers = !self.barriers.is_empty()
            || self.meetings.is_some()
            || self.tensor_memory.is_some()
            || self.answers.is_some();
        if has_tma && has_barriers {
            self.prologue.op("nvvm.fence.mbarrier.init").build();
        }
        // A block that is alone saves the time of the cluster's barrier.
        let meet_peers = |b: Builder<'_>, publishes: bool| match self.launch.has_any_cluster {
            true => b.when(b.compare("ugt", b.register("cluster.nctarank"), b.i32(1)), |b| cluster_sync(b, publishes)),
            false => cluster_sync(b, publishes),
        };
        if reaches_peers {
            if self.launch.has_any_cluster {
                self.prologue.op("nvvm.barrier0").build();
            }
            meet_peers(self.prologue, false);
        } else if self.launch.all_warps > self.launch.warps {
            self.prologue.op("nvvm.barrier0").build();
        } else if has_barriers {
            self.sync(self.prologue, Scope::Block);
        }
        if !reaches_peers {
            self.meet_before_gathers();
        }
        let Some(b) = self.kernel.body().and_then(|body| body.terminator()).map(|exit| self.unit.cx.before(exit))
        else {
            return;
        };
        if has_tma && self.has(|op| op.is(Opcode::TmaStore)) {
            b.op("nvvm.cp.async.bulk.wait_group").attr_text("group", "0 : i32").attr_text("read", "unit").build();
        }
        self.finish_pair(b);
        if reaches_peers {
            meet_peers(b, self.has(|op| op.is(Opcode::SharedRemote)));
        }
        self.free_tensor_memory(b);
    }
}
