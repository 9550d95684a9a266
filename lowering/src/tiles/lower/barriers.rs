//! mbarriers, the other ways to synchronise, and what a kernel must do first and last for them.

use mosaic_dialect::{Feature, Opcode, Role};

use super::Lowerer;
use super::shared::wrapped;
use crate::Result;
use crate::dialect::Scope;
use crate::ir::{Attr, Builder, Op, Value};
use crate::tiles::int_attr;
use crate::tiles::ptx::PREDICATED;

/// How long one try at a barrier may sleep, in nanoseconds.
pub(super) const PATIENCE: i64 = 10_000_000;
const NAMED_BARRIERS: usize = 7;

pub(super) struct Barriers {
    base: Value,
    count: usize,
}

/// Publishing a thread's stores costs a fence across the device, which a kernel's start and end can do without.
fn cluster_sync(b: Builder<'_>, publishes: bool) {
    b.op(if publishes { "nvvm.cluster.arrive" } else { "nvvm.cluster.arrive.relaxed" }).build();
    b.op("nvvm.cluster.wait").build();
}

fn arrives_at_rank(op: Op) -> bool {
    op.is(Opcode::BarrierArrive) && !op.all(Role::Rank).is_empty()
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn require_cluster(&self, op: Op) -> Result<()> {
        self.unit.require(op, Feature::Clusters, || format!("`{}` across a cluster", op.name()))?;
        if self.kernel.has_attr("known_cluster_size") || self.kernel.has_attr("gpu.known_cluster_size") {
            return Ok(());
        }
        let error = op.invalid(format!("`{}` reaches across a cluster, and the kernel declares none", op.name()));
        Err(error.with_help("give the kernel `known_cluster_size = array<i32: 2, 1, 1>`"))
    }

    pub(super) fn barrier_alloc(&mut self, op: Op) -> Result<()> {
        let (b, count) = (self.prologue, int_attr(op, "count"));
        let (_, base) = self.allocate(op, 8 * count, 8);
        b.when(b.compare("eq", self.thread, b.i32(0)), |b| {
            for index in 0..count {
                b.op("nvvm.mbarrier.init")
                    .operands(&[b.offset(base, 8 * index), b.i32(int_attr(op, "arrivals") as i64)])
                    .build();
            }
        });
        self.barriers.insert(op.result(0), Barriers { base, count });
        Ok(())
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
                Some(&rank) => arrive
                    .operands(&[self.in_block(b, barrier, wrapped(b, rank, blocks))])
                    .attr_text("scope", "#nvvm.mem_scope<cluster>"),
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

    pub(super) fn barrier_wait(&self, b: Builder<'c>, op: Op) -> Result<()> {
        let (barrier, parity) = (self.barrier(b, op, 0), b.resize(op.operand(2), b.cx.ty("i32"), "llvm.zext"));
        let hears_from_peers = self.has(|other| arrives_at_rank(other) && other.operand(0) == op.operand(0));
        let attempt = match self.unit.has(Feature::Tma) {
            false => "nvvm.mbarrier.test.wait %barrier, %parity",
            _ if hears_from_peers => "nvvm.mbarrier.try_wait %barrier, %parity {scope = #nvvm.mem_scope<cluster>}",
            _ => {
                b.op("nvvm.mbarrier.try_wait.parity").operands(&[barrier, parity, b.i32(PATIENCE)]).build();
                return Ok(());
            }
        };
        let body = format!(
            "scf.while : () -> () {{
               %done = {attempt} : !llvm.ptr<3>, i32 -> i1
               %true = arith.constant true
               %again = arith.xori %done, %true : i1
               scf.condition(%again)
             }} do {{
               scf.yield
             }}
             return"
        );
        b.splice(&[("barrier", barrier), ("parity", parity)], &[], &body).map(drop)
    }

    pub(super) fn lower_role_op(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        match op.opcode() {
            Some(Opcode::Sync)
                if op.attr("scope").and_then(Attr::string).as_deref() == Some("cluster")
                    && self.launch.cluster_blocks() > 1 =>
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
            // Only the accumulators of wgmma need more registers than an even share.
            _ if self.unit.has(Feature::Wgmma) => {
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
            op.is(Opcode::SharedRemote) || arrives_at_rank(op) || op.has_attr("cluster") || op.has_attr("multicast")
        };
        let (has_tma, reaches_peers) =
            (self.unit.has(Feature::Tma), self.launch.cluster_blocks() > 1 && self.has(is_remote));
        if has_tma && !self.barriers.is_empty() {
            self.prologue.op("nvvm.fence.mbarrier.init").build();
        }
        if reaches_peers {
            cluster_sync(self.prologue, false);
        } else if self.launch.all_warps > self.launch.warps {
            self.prologue.op("nvvm.barrier0").build();
        } else if !self.barriers.is_empty() {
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
        if reaches_peers {
            cluster_sync(b, self.has(|op| op.is(Opcode::SharedRemote)));
        }
    }
}
