//! The asynchronous operations that a thread has issued.
//!
//! An operation's accesses are recorded when it is issued, under its number. It ends at a time in a slot of the clocks,
//! and only a wait gives a thread that time. So whatever touches the same memory without such a wait races with it.

use std::collections::VecDeque;

use mosaic_abi::{Error, Result, Status};

use super::transfer::Transfer;
use crate::cluster::{Call, Cluster};
use crate::place::Actor;
use crate::report;

/// A slot, and a time in it.
pub(super) type End = (usize, u32);

/// The end of an operation that has not been told its own yet.
pub(super) const NEVER: End = (0, u32::MAX);

/// Operations that a thread commits in groups and waits for in order.
#[derive(Default)]
pub(super) struct Queue {
    /// Where the operations end, or zero before the first.
    pub slot: usize,
    pub issued: u32,
    /// What `issued` was at each commit.
    commits: Vec<u32>,
    /// The copies that have not landed, with their times and sites.
    pub pending: VecDeque<(u32, u32, Transfer)>,
}

impl Queue {
    pub fn commit(&mut self) {
        self.commits.push(self.issued);
    }

    /// The time of the last operation that a wait for all but the newest `spared` groups covers.
    pub fn awaited(&self, spared: usize) -> u32 {
        self.commits.iter().rev().nth(spared).copied().unwrap_or(0)
    }

    pub fn land_through(&mut self, time: u32) {
        let count = self.pending.partition_point(|&(issued, ..)| issued <= time);
        self.pending.drain(..count).for_each(|(.., transfer)| transfer.land());
    }
}

#[derive(Default)]
pub(crate) struct InFlight {
    pub(super) ends: Vec<End>,
    pub(super) copies: Queue,
    /// Its operations end twice: in its slot when they have read, and in the next when they have written.
    pub(super) bulk: Queue,
    pub(super) wgmma: Queue,
    /// The time of the last wgmma that the thread has waited for.
    pub(super) wgmma_done: u32,
    pub(super) wgmma_fence: super::wgmma::Fencing,
    pub(super) tensor: super::tcgen05::Queues,
}

impl InFlight {
    /// The end of the operation with this number.
    #[inline]
    pub fn end_of(&self, number: u32) -> Option<(usize, u32)> {
        self.ends.get((number as usize).checked_sub(1)?).copied()
    }
}

impl Cluster<'_> {
    pub(super) fn in_flight(&mut self, thread: usize) -> &mut InFlight {
        &mut self.threads[thread].extras().in_flight
    }

    /// Numbers a new operation, and gives the actor of its accesses.
    pub(super) fn issue(&mut self, call: Call, end: End) -> Actor<'static> {
        self.progress += 1;
        let ends = &mut self.in_flight(call.thread).ends;
        ends.push(end);
        let number = ends.len() as u32;
        if self.launch.kernel.serial {
            self.unpublished.push((call.thread, number));
        }
        Actor { thread: call.thread, site: call.site, time: number, view: None }
    }

    /// Counts a new operation in one of a thread's queues, and gives its end.
    pub(super) fn enqueue(&mut self, thread: usize, queue: fn(&mut InFlight) -> &mut Queue, slots: usize) -> End {
        if queue(self.in_flight(thread)).slot == 0 {
            queue(self.in_flight(thread)).slot = self.new_slots(slots);
        }
        let queue = queue(self.in_flight(thread));
        queue.issued += 1;
        (queue.slot, queue.issued)
    }
}

/// Fails if a block that has exited leaves copies that need its shared memory.
pub(super) fn check_landed(cluster: &Cluster<'_>, rank: usize) -> Result<()> {
    let store_of =
        |thread: usize| Some((thread, cluster.threads[thread].extras.as_ref()?.in_flight.bulk.pending.front()?.1));
    let load = cluster.blocks[rank].mbarriers.values().find_map(|mbarrier| mbarrier.unfinished_copy());
    let (found, remedy) = match load {
        Some(_) => (load, "wait for its mbarrier before the kernel ends"),
        None => (
            cluster.threads_of(rank).find_map(store_of),
            "commit its bulk group and wait for it before the kernel ends",
        ),
    };
    found.map_or(Ok(()), |(thread, site)| {
        let block = cluster.blocks[rank].index;
        let message = format!("data race: block {block:?} exits while this copy still uses its shared memory");
        Err(report::blame(cluster, thread, site, Error::new(Status::DATA_RACE, message).with_remedy(remedy)))
    })
}
