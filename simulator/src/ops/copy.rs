//! `cp.async`, and the bulk copies that need no tensor map.

use mosaic_abi::{DType, Result};

use super::in_flight::{NEVER, Queue};
use super::mbarrier::{self, Landing};
use super::transfer::{self, Combine, Transfer};
use super::{InFlight, Op, Run, immediate};
use crate::cluster::{Call, Cluster};
use crate::place::{Access, Actor, Home, Place, RANK_SHIFT, Space};
use crate::report::{self, misuse};
use crate::shadow::{ASYNC, ATOMIC, Stamp};

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let reduction = if op.flag("redKind") { transfer::ptx_reduction(op) } else { None };
    match op.name() {
        "nvvm.cp.async.shared.global" => {
            let (bytes, read) = (op.int("size")?, op.group(2));
            immediate(move |cluster, call| {
                small_copy(cluster, call, bytes, read.map_or(bytes, |at| call.u32(at) as usize))
            })
        }
        "nvvm.cp.async.commit.group" => commit(|in_flight| &mut in_flight.copies),
        "nvvm.cp.async.wait.group" => wait(|in_flight| &mut in_flight.copies, op.int("n")?, 1),
        "nvvm.cp.async.bulk.commit.group" => commit(|in_flight| &mut in_flight.bulk),
        "nvvm.cp.async.bulk.wait_group" => {
            wait(|in_flight| &mut in_flight.bulk, op.int("group")?, if op.flag("read") { 1 } else { 2 })
        }
        "nvvm.cp.async.bulk.shared.cluster.global" => bulk_load(op.space(0), Space::Global, op.group(4), None),
        "nvvm.cp.async.bulk.shared.cluster.shared.cta" => bulk_load(Space::Cluster, Space::Shared, None, reduction),
        "nvvm.cp.async.bulk.global.shared.cta" if op.group(4).is_none() => immediate(move |cluster, call| {
            let (bytes, mut transfer) = (bulk_size(call.u32(2))?, Transfer::default());
            let [reader, writer] = issue_store(cluster, call);
            let from =
                cluster.touch(reader, Access::read(Space::Shared, 16).proxied().copying(), call.get(1), bytes)?;
            let to = cluster.touch(
                writer,
                Access::write(Space::Global, 16).proxied().with(flags(reduction)),
                call.get(0),
                bytes,
            )?;
            transfer.reduction = reduction;
            transfer.copy(to, 0, from, 0, bytes);
            push_store(cluster, call, transfer);
            Ok(())
        }),
        "sim.cancel" => {
            let (spaces, multicast) = ([op.space(0), op.space(1)], op.flag("multicast"));
            immediate(move |cluster, call| cancel(cluster, call, spaces[0], multicast))
        }
        _ => None,
    }
}

/// A copy that combines its elements with those in memory is atomic.
fn flags(reduction: Option<(DType, Combine)>) -> Stamp {
    if reduction.is_some() { ATOMIC } else { 0 }
}

/// `clusterlaunchcontrol.try_cancel` takes the next cluster that has not started. The PTX front end reads the answer.
fn cancel(cluster: &mut Cluster<'_>, call: Call, space: Space, multicast: bool) -> Result<()> {
    let first_block = cluster.launch.next_cluster(usize::MAX).map(|(_, index)| cluster.launch.block_index(index, 0));
    let answer = first_block.map_or([0; 4], |[x, y, z]| [x as u32, y as u32, z as u32, 1]);
    let space = if multicast { Space::Cluster } else { space };
    let target =
        Target { space, address: call.get(0), align: 16, bytes: 16, mbarrier: call.get(1), flags: 0, pair: false };
    let everyone = multicast.then(|| (1 << cluster.blocks.len()) - 1);
    target.load(cluster, call, everyone, |_, _, to| Ok((Transfer::of(to, bytemuck::bytes_of(&answer)), 16)))
}

pub(super) fn commit(queue: fn(&mut InFlight) -> &mut Queue) -> Option<Run> {
    immediate(move |cluster, call| {
        queue(cluster.in_flight(call.thread)).commit();
        Ok(())
    })
}

/// Waits for all but the newest `spared` groups, in the first `slots` of the queue's slots.
fn wait(queue: fn(&mut InFlight) -> &mut Queue, spared: usize, slots: usize) -> Option<Run> {
    immediate(move |cluster, call| {
        let queue = queue(cluster.in_flight(call.thread));
        let (first, time) = (queue.slot, queue.awaited(spared));
        queue.land_through(time);
        (first..first + slots).for_each(|slot| cluster.learn(call.thread, slot, time));
        Ok(())
    })
}

/// Writes `bytes` bytes: the `read` that it reads, and then zeros.
fn small_copy(cluster: &mut Cluster<'_>, call: Call, bytes: usize, read: usize) -> Result<()> {
    if read > bytes {
        return Err(misuse(format!("a copy of {bytes} bytes cannot read {read}")));
    }
    let end = cluster.enqueue(call.thread, |in_flight| &mut in_flight.copies, 1);
    let (actor, mut transfer) = (cluster.issue(call, end), Transfer::default());
    let to = cluster.touch(actor, Access::write(Space::Shared, bytes as u64).with(ASYNC), call.get(0), bytes)?;
    if read > 0 {
        let from = cluster.touch(actor, Access::read(Space::Global, bytes as u64).with(ASYNC), call.get(1), read)?;
        transfer.copy(to, 0, from, 0, read);
    }
    transfer.fill(to, read, bytes - read);
    cluster.in_flight(call.thread).copies.pending.push_back((end.1, call.site, transfer));
    Ok(())
}

fn bulk_size(bytes: u32) -> Result<usize> {
    match bytes % 16 {
        0 => Ok(bytes as usize),
        _ => Err(misuse(format!("a bulk copy must move a multiple of 16 bytes, and not {bytes}"))),
    }
}

fn bulk_load(to: Space, from: Space, multicast: Option<usize>, reduction: Option<(DType, Combine)>) -> Option<Run> {
    immediate(move |cluster, call| {
        let bytes = bulk_size(call.u32(3))?;
        let target = Target {
            space: to,
            address: call.get(0),
            align: 16,
            bytes,
            mbarrier: call.get(2),
            flags: flags(reduction),
            pair: false,
        };
        target.load(cluster, call, multicast.map(|word| call.u32(word)), |cluster, actor, to| {
            let mut transfer = Transfer::default();
            let from = cluster.touch(actor, Access::read(from, 16).proxied().copying(), call.get(1), bytes)?;
            transfer.copy(to, 0, from, 0, bytes);
            transfer.reduction = reduction;
            Ok((transfer, bytes))
        })
    })
}

/// The shared memory that a bulk copy writes, and the mbarrier that counts its bytes.
pub(super) struct Target {
    pub space: Space,
    pub address: u64,
    pub align: u64,
    pub bytes: usize,
    pub mbarrier: u64,
    pub flags: Stamp,
    /// Whether the mbarrier may be in the other block of the destination's pair.
    pub pair: bool,
}

impl Target {
    /// Issues a copy to it, or to the same addresses in each block of `multicast`. `plan` records the reads of a copy to
    /// one place, and gives the copy with the bytes that it counts.
    pub fn load(
        &self,
        cluster: &mut Cluster<'_>,
        call: Call,
        multicast: Option<u32>,
        plan: impl Fn(&mut Cluster<'_>, Actor<'_>, Place) -> Result<(Transfer, usize)>,
    ) -> Result<()> {
        let ranks: Vec<Option<u64>> = match multicast {
            Some(mask) => (0..16).filter(|rank| mask >> rank & 1 == 1).map(Some).collect(),
            None => vec![None],
        };
        for rank in ranks {
            let moved =
                |address: u64| rank.map_or(address, |rank| (address % (1 << RANK_SHIFT)) | (rank << RANK_SHIFT));
            let parity = u64::from(self.pair) << RANK_SHIFT;
            let at =
                mbarrier::find(cluster, call, Space::Cluster, moved(self.mbarrier) & !parity | self.mbarrier & parity)?;
            if cluster.blocks[at.0].live == 0 {
                return Err(report::outlived(cluster, call.thread, call.site, at.0));
            }
            let actor = cluster.issue(call, NEVER);
            let to = cluster.touch(
                actor,
                Access::write(self.space, self.align).proxied().with(self.flags),
                moved(self.address),
                self.bytes,
            )?;
            if to.home != Home::Shared(at.0) && to.home != Home::Shared(at.0 ^ usize::from(self.pair)) {
                return Err(misuse("a copy's mbarrier must be in the same block as its destination"));
            }
            let (transfer, bytes) = plan(cluster, actor, to)?;
            mbarrier::expect(cluster, at, Landing::Bytes { bytes, transfer, actor });
        }
        Ok(())
    }
}

/// Starts a copy in a thread's bulk group, and gives the actors of its reads and of its writes.
pub(super) fn issue_store(cluster: &mut Cluster<'_>, call: Call) -> [Actor<'static>; 2] {
    let (slot, time) = cluster.enqueue(call.thread, |in_flight| &mut in_flight.bulk, 2);
    [slot, slot + 1].map(|slot| cluster.issue(call, (slot, time)))
}

pub(super) fn push_store(cluster: &mut Cluster<'_>, call: Call, transfer: Transfer) {
    let bulk = &mut cluster.in_flight(call.thread).bulk;
    bulk.pending.push_back((bulk.issued, call.site, transfer));
}
