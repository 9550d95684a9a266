//! Blackwell's `tcgen05` instructions.
//!
//! As with a wgmma, each takes effect when it is issued, and counts as running until something waits for it. A warp's
//! loads and stores end at its `tcgen05.wait`. Products and copies end at the mbarrier that their thread commits them to,
//! and in tensor memory they follow those that were issued before them.

mod access;
mod memory;
mod product;

use mosaic_abi::Result;

pub(super) use self::memory::check_freed;
pub(crate) use self::memory::{COLUMNS, TensorMemory};
use super::in_flight::Queue;
use super::mbarrier::{self, Landing};
use super::operand::Layout;
use super::{Op, Run, immediate, nothing};
use crate::clock::Clock;
use crate::cluster::{Call, Cluster};
use crate::place::{Access, Actor, RANK_SHIFT, Space};
use crate::report::misuse;
use crate::shadow::ASYNC;

/// What a thread has issued. Lane 0 keeps the loads and the stores of its warp.
#[derive(Default)]
pub(crate) struct Queues {
    loads: Queue,
    stores: Queue,
    pipeline: Queue,
    /// The thread's time at each operation of the pipeline.
    issue_times: Vec<u32>,
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let blocks = if op.has_ptx("cta_group::2") { 2 } else { 1 };
    match op.name().strip_prefix("sim.tcgen05.")? {
        // The order that these give to the pipeline is taken from the barrier between them alone.
        "fence::before_thread_sync" | "fence::after_thread_sync" => nothing(),
        name @ ("alloc" | "dealloc" | "relinquish_alloc_permit") => memory::model(op, name),
        name @ ("ld" | "st" | "wait::ld" | "wait::st") => access::model(op, name),
        "mma" => product::model(op, blocks),
        "cp" => copy(op, blocks),
        "commit" => {
            let (space, multicast) = (op.space(0), op.group(1));
            let space =
                if space == Space::Generic && op.ptx_words().last() == Some("b64") { Space::Cluster } else { space };
            immediate(move |cluster, call| commit(cluster, call, space, multicast.map(|word| call.u32(word))))
        }
        _ => None,
    }
}

/// The ranks of the blocks that an instruction for this many works on.
fn ranks(cluster: &Cluster<'_>, call: Call, blocks: usize) -> Result<std::ops::Range<usize>> {
    let first = cluster.rank(call.thread) / blocks * blocks;
    if first + blocks > cluster.blocks.len() {
        return Err(misuse("`cta_group::2` needs a pair of blocks in one cluster"));
    }
    Ok(first..first + blocks)
}

/// Starts a product or a copy. Gives its actor, and the clock for its accesses to tensor memory.
fn issue(cluster: &mut Cluster<'_>, call: Call) -> (Actor<'static>, Clock) {
    let Actor { thread, time, .. } = cluster.actor(call.thread, call.site);
    if !cluster.tensor_issuers.contains(&thread) {
        cluster.tensor_issuers.push(thread);
    }
    let mut view = Clock::clone(&cluster.threads[thread].clock);
    view.advance(thread, time);
    for issuer in cluster.tensor_issuers.clone() {
        let (queues, known) = (&cluster.in_flight(issuer).tensor, view.get(issuer));
        view.advance(queues.pipeline.slot, queues.issue_times.partition_point(|&time| time <= known) as u32);
    }
    cluster.in_flight(thread).tensor.issue_times.push(time);
    let end = cluster.enqueue(thread, |in_flight| &mut in_flight.tensor.pipeline, 1);
    (cluster.issue(call, end), view)
}

fn commit(cluster: &mut Cluster<'_>, call: Call, space: Space, multicast: Option<u32>) -> Result<()> {
    let own = call.get(0);
    let moved = |rank: u64| own & !(0xff << RANK_SHIFT) | rank << RANK_SHIFT;
    let addresses: Vec<u64> =
        multicast.map_or(vec![own], |mask| (0..16).filter(|rank| mask >> rank & 1 == 1).map(moved).collect());
    for address in addresses {
        let at = mbarrier::find(cluster, call, space, address)?;
        cluster.visit(call.thread, call.site, at.0)?;
        mbarrier::release(cluster, call.thread, at);
        let Queue { slot, issued, .. } = cluster.in_flight(call.thread).tensor.pipeline;
        mbarrier::expect(cluster, at, Landing::Commit((slot, issued)));
    }
    Ok(())
}

/// `tcgen05.cp`, from shared memory.
fn copy(op: Op<'_>, blocks: usize) -> Option<Run> {
    // The pieces of a row, and the row that goes to each lane.
    let (pieces, row_of): (usize, fn(usize) -> usize) =
        match op.ptx_words().skip(2).filter(|it| !it.starts_with("cta_")).collect::<Vec<_>>()[..] {
            ["128x256b"] => (2, |lane| lane),
            ["128x128b"] => (1, |lane| lane),
            ["64x128b", "warpx2::02_13"] | ["warpx2::02_13", "64x128b"] => (1, |lane| lane % 64),
            ["64x128b", "warpx2::01_23"] | ["warpx2::01_23", "64x128b"] => (1, |lane| lane / 64 * 32 + lane % 32),
            ["32x128b", "warpx4"] | ["warpx4", "32x128b"] => (1, |lane| lane % 32),
            _ => return None,
        };
    op.group(1)?;
    immediate(move |cluster, call| {
        let (actor, view) = issue(cluster, call);
        let (writer, write) = (Actor { view: Some(&view), ..actor }, Access::write(Space::Shared, 1).with(ASYNC));
        for rank in ranks(cluster, call, blocks)? {
            let from = Layout { descriptor: call.get(1), rank, transposed: false };
            for lane in 0..128 {
                let to = cluster.touch_tensor(writer, write, rank, call.u32(0), [lane, 0], 4 * pieces)?;
                for piece in 0..pieces {
                    let contents = from.piece(cluster, actor, [row_of(lane), piece], 16)?;
                    (0..2).for_each(|half| to.store(16 * piece + 8 * half, 8, (contents >> (64 * half)) as u64));
                }
            }
        }
        Ok(())
    })
}
