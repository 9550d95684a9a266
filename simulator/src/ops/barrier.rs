//! The barriers of a block and of a cluster, and the pool of registers that warps trade.

use std::fmt;
use std::rc::Rc;

use mosaic_abi::Result;

use super::warp::{Lanes, gather};
use super::{Op, Run, immediate, waiting};
use crate::clock::{Clock, Fence, Meeting, Reach};
use crate::cluster::{Call, Cluster, Step, Wait};
use crate::report::misuse;

#[derive(Default)]
pub(crate) struct NamedBarrier {
    arrived: usize,
    expected: usize,
    waiting: Vec<usize>,
    meeting: Meeting,
    /// How many of the threads' predicates are true.
    votes: usize,
    /// That of the last arrival.
    form: Form,
}

impl fmt::Display for NamedBarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "which {} of {} threads have reached", self.arrived, self.expected)
    }
}

/// One form of `barrier.sync`, `barrier.arrive` or `barrier.red`, with the words of its operands.
#[derive(Clone, Copy, Default)]
struct Form {
    id: Option<usize>,
    count: Option<usize>,
    only_arrives: bool,
    /// Whether a thread that has exited counts as one that has arrived.
    spares_exited: bool,
    is_from_ptx: bool,
    /// With the word of the predicate.
    reduction: Option<(usize, Reduce)>,
}

/// The result of a `barrier.red`, from how many predicates are true out of how many.
type Reduce = fn(usize, usize) -> usize;

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let is_from_ptx = op.ptx_words().next().is_some();
    let form = match op.name() {
        "nvvm.barrier0" => Form::default(),
        "nvvm.barrier" => {
            let reduce: Option<Reduce> = match op.case("reductionOp") {
                "popc" => Some(|votes, _| votes),
                "and" => Some(|votes, all| (votes == all).into()),
                "or" => Some(|votes, _| (votes > 0).into()),
                _ => None,
            };
            let (id, count, reduction) = (op.group(0), op.group(1), op.group(2).zip(reduce));
            Form {
                id,
                count,
                only_arrives: false,
                spares_exited: count.is_none() && is_from_ptx,
                is_from_ptx,
                reduction,
            }
        }
        "nvvm.barrier.arrive" => {
            let count = op.0.types.len().checked_sub(1)?;
            Form { id: count.checked_sub(1), count: Some(count), only_arrives: true, is_from_ptx, ..Form::default() }
        }
        "nvvm.cluster.arrive" | "nvvm.cluster.arrive.relaxed" => return immediate(cluster_arrive),
        "nvvm.cluster.wait" => return waiting(cluster_wait),
        "nvvm.setmaxregister" => {
            let (count, increases) = (op.int("regCount")?, op.case("action") == "increase");
            return waiting(move |cluster, call| set_registers(cluster, call, count, increases));
        }
        _ => return None,
    };
    waiting(move |cluster, call| match gather(cluster, call, u32::MAX)? {
        Some(lanes) => arrive(cluster, call, lanes, form),
        None => Ok(Step::Wait(Wait::Lanes(u32::MAX))),
    })
}

/// A warp arrives as one. With a count it stands for 32 threads; without, every thread of the block must come. The
/// hardware stops waiting for those that have exited, which PTX may rely on, and MLIR's barriers may not.
fn arrive(cluster: &mut Cluster<'_>, call: Call, lanes: Lanes, form: Form) -> Result<Step> {
    let (id, threads) = (form.id.map_or(0, |word| call.u32(word) as usize), cluster.launch.block_threads);
    let count = form.count.map(|word| call.u32(word) as usize);
    if id >= 16 {
        return Err(misuse(format!("a block has barriers 0 to 15, and this is {id}")));
    }
    if let Some(count) = count.filter(|&count| count == 0 || !count.is_multiple_of(32)) {
        return Err(misuse(format!("a barrier's count must be a positive multiple of 32, and is {count}")));
    }
    let votes =
        form.reduction.map_or(0, |(word, _)| lanes.calls(cluster).filter(|(_, call)| call.u32(word) != 0).count());
    let rank = cluster.rank(call.thread);
    let barrier = cluster.blocks[rank].barriers.entry(id).or_default();
    let expected = count.unwrap_or(threads);
    if barrier.arrived > 0 && barrier.expected != expected {
        return Err(misuse(format!("this waits for {expected} threads at barrier {id}, {barrier}")));
    }
    (barrier.expected, barrier.form) = (expected, form);
    barrier.arrived += if count.is_some() { 32 } else { lanes.mask.count_ones() as usize };
    barrier.votes += votes;
    for thread in lanes.threads() {
        cluster.threads[thread].release(thread, &mut barrier.meeting, &cluster.timeline);
        if !form.only_arrives {
            cluster.threads[thread].stopped.1 = Wait::Barrier(id);
            barrier.waiting.push(thread);
        }
    }
    let is_complete = open_if_full(cluster, rank, id);
    Ok(match (form.only_arrives, is_complete) {
        (true, _) => lanes.finish(cluster),
        (false, true) => Step::Done,
        (false, false) => Step::Wait(Wait::Barrier(id)),
    })
}

fn open_if_full(cluster: &mut Cluster<'_>, rank: usize, id: usize) -> bool {
    let (threads, block) = (cluster.threads_of(rank), &mut cluster.blocks[rank]);
    let Some(barrier) = block.barriers.get_mut(&id).filter(|barrier| barrier.arrived > 0) else { return false };
    let exited = if barrier.form.spares_exited { threads.len() - block.live } else { 0 };
    if barrier.arrived + exited < barrier.expected {
        return false;
    }
    let NamedBarrier { waiting, mut meeting, votes, form, .. } = std::mem::take(barrier);
    for thread in threads.filter(|&thread| exited > 0 && cluster.threads[thread].exited) {
        meeting.add(&cluster.threads[thread].clock, thread, cluster.threads[thread].time);
    }
    let (clock, result) = (meeting.close(), form.reduction.map(|(_, reduce)| reduce(votes, waiting.len())));
    // Triton lets a bulk copy overwrite what a block has finished with by a barrier, with no proxy fence.
    if let Some(&thread) = waiting.first().filter(|_| form.is_from_ptx && cluster.launch.kernel.has_bulk_copies) {
        let reach = Reach { global: false, own_shared: true, other_shared: false, reads: false };
        cluster.fences.add(thread, Fence { reach, time: clock.get(thread), clock: clock.clone() });
    }
    for thread in waiting {
        cluster.threads[thread].clock = clock.clone();
        result.into_iter().for_each(|result| cluster.call_of(thread).set(0, result as u64));
        cluster.wake(thread);
    }
    true
}

/// It waits only for the threads that have not exited.
#[derive(Default)]
pub(crate) struct ClusterBarrier {
    phase: u64,
    /// How many of the live threads have arrived.
    arrived: usize,
    waiting: Vec<usize>,
    meeting: Meeting,
    completed: Rc<Clock>,
}

impl ClusterBarrier {
    pub fn missing(&self, cluster: &Cluster<'_>) -> usize {
        cluster.live - self.arrived
    }
}

fn cluster_arrive(cluster: &mut Cluster<'_>, call: Call) -> Result<()> {
    let thread = &mut cluster.threads[call.thread];
    if thread.extras().cluster_phase.replace(cluster.barrier.phase).is_some() {
        return Err(misuse("a thread arrives at the cluster's barrier twice, with no wait between"));
    }
    thread.release(call.thread, &mut cluster.barrier.meeting, &cluster.timeline);
    cluster.barrier.arrived += 1;
    complete_if_full(cluster);
    Ok(())
}

fn complete_if_full(cluster: &mut Cluster<'_>) {
    let barrier = &mut cluster.barrier;
    if barrier.arrived == cluster.live {
        (barrier.phase, barrier.arrived, barrier.completed) = (barrier.phase + 1, 0, barrier.meeting.close());
        std::mem::take(&mut barrier.waiting).into_iter().for_each(|thread| cluster.wake_to_retry(thread));
    }
}

fn cluster_wait(cluster: &mut Cluster<'_>, call: Call) -> Result<Step> {
    let phase = cluster.barrier.phase;
    if cluster.threads[call.thread].extras().cluster_phase.take_if(|arrived| *arrived < phase).is_none() {
        cluster.barrier.waiting.push(call.thread);
        return Ok(Step::Wait(Wait::Cluster));
    }
    cluster.acquire(call.thread, &cluster.barrier.completed.clone());
    Ok(Step::Done)
}

#[inline]
pub(super) fn on_exit(cluster: &mut Cluster<'_>, thread: usize) {
    if cluster.barrier.arrived > 0 {
        let has_arrived = cluster.threads[thread].extras().cluster_phase == Some(cluster.barrier.phase);
        cluster.barrier.arrived -= usize::from(has_arrived);
        complete_if_full(cluster);
    }
    let rank = cluster.rank(thread);
    let is_due = |(_, barrier): &(&usize, &NamedBarrier)| barrier.form.spares_exited && barrier.arrived > 0;
    if let Some((&id, _)) = cluster.blocks[rank].barriers.iter().find(is_due) {
        open_if_full(cluster, rank, id);
    }
    while let Some(waiter) = cluster.blocks[rank].registers.waiting.pop() {
        cluster.wake_to_retry(waiter);
    }
}

/// How many registers each thread of a block has, once `setmaxnreg` has changed that.
#[derive(Default)]
pub(crate) struct Registers {
    counts: Vec<usize>,
    waiting: Vec<usize>,
}

fn set_registers(cluster: &mut Cluster<'_>, call: Call, count: usize, increases: bool) -> Result<Step> {
    const FILE: usize = 65_536;
    let (launch, rank) = (cluster.launch, cluster.rank(call.thread));
    let at_launch = launch.kernel.info.resources.map_or(0, |resources| resources.registers).next_multiple_of(8);
    // A block trades only what it was launched with. If it has less than it could, the assembler may have dropped the
    // instruction, and then only the register file is a sure limit.
    let threads = launch.block_threads;
    let pool = if (at_launch + 8) * threads > FILE { at_launch * threads } else { FILE };
    let own = &cluster.threads[cluster.threads_of(rank)];
    let registers = &mut cluster.blocks[rank].registers;
    registers.counts.resize(threads, at_launch);
    let taken: usize =
        registers.counts.iter().zip(own).filter(|(_, thread)| !thread.exited).map(|(count, _)| count).sum();
    let held = &mut registers.counts[call.thread % threads];
    if increases && taken - *held + count > pool {
        registers.waiting.push(call.thread);
        return Ok(Step::Wait(Wait::Registers));
    }
    *held = count;
    if !increases {
        std::mem::take(&mut registers.waiting).into_iter().for_each(|thread| cluster.wake_to_retry(thread));
    }
    Ok(Step::Done)
}
