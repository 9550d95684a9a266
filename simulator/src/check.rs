//! Decides whether one access is ordered after the earlier ones that the shadow memory holds.

use std::cell::Cell;
use std::ops::Range;

use super::clock::{Clock, Timeline};
use super::cluster::Thread;
use super::launch::{Launch, RESERVED_SHARED};
use super::shadow::{ASYNC, ATOMIC, Judge, Packing, Stamp, WRITE};
use crate::clock::{Fence, Fences, Reach};
use crate::place::{Access, Actor, Home, Scope};

pub(crate) struct Check<'c> {
    pub stamp: Stamp,
    pub access: Access,
    pub actor: Actor<'c>,
    pub home: Home,
    pub launch: &'c Launch<'c>,
    pub packing: Packing,
    pub cluster: usize,
    pub clock: &'c Clock,
    pub threads: &'c [Thread],
    pub timeline: &'c Timeline,
    pub fences: &'c Fences,
    /// The thread whose fence served last, which is likely to serve again.
    pub fencer: &'c Cell<usize>,
    pub uninitialized: Option<usize>,
    /// The stores that this one races with, unless it leaves these bytes as they are.
    pub repeated: Vec<(Stamp, Range<usize>)>,
}

impl Check<'_> {
    /// The latest time of a thread of this cluster that the access follows.
    #[inline]
    fn known(&self, thread: usize) -> u32 {
        if thread == self.actor.thread && self.actor.view.is_none() { u32::MAX } else { self.clock.get(thread) }
    }

    /// Where an asynchronous operation of this cluster ends, unless its stamp had no room for its number.
    #[inline]
    fn end_of(&self, stamp: Stamp) -> Option<(usize, u32)> {
        let number = Some(self.packing.time(stamp)).filter(|&number| number != self.packing.max_time)?;
        self.threads[self.packing.thread(stamp)].extras.as_ref()?.in_flight.end_of(number)
    }

    /// The time from which other clusters may know of an access.
    fn public_time(&self, stamp: Stamp) -> u32 {
        let (packing, time) = (self.packing, self.packing.time(stamp));
        match stamp & ASYNC {
            // The atomic that releases is itself later than its fence.
            0 if stamp & ATOMIC != 0
                || time <= self.timeline.published(packing.cluster(stamp), packing.thread(stamp)) =>
            {
                time
            }
            0 => u32::MAX,
            _ if time == packing.max_time => 1,
            _ => self.timeline.end_of(packing.cluster(stamp), packing.thread(stamp), time).unwrap_or(u32::MAX),
        }
    }

    /// Whether the fence of this thread in this cluster comes after `earlier`.
    fn precedes(&self, earlier: Stamp, fence: &Fence, cluster: usize, thread: usize) -> bool {
        let (by, time) = (self.packing.thread(earlier), self.packing.time(earlier));
        match (self.packing.cluster(earlier) == cluster, earlier & ASYNC != 0) {
            (false, _) => self.public_time(earlier) <= fence.clock.horizon,
            (true, false) => time <= if by == thread { fence.time } else { fence.clock.get(by) },
            // The other cluster's queues may be gone.
            (true, true) if cluster != self.cluster => true,
            (true, true) => self.end_of(earlier).is_none_or(|(slot, end)| end <= fence.clock.get(slot)),
        }
    }

    /// Whether a proxy fence lies between `earlier` and this access.
    fn is_fenced(&self, earlier: Stamp) -> bool {
        let serves = |thread: usize, until: u32| {
            let suits = |reach: Reach| match self.home {
                _ if !reach.reads && self.access.flags & WRITE == 0 => false,
                Home::Shared(rank) if rank == usize::from(self.threads[thread].block) => reach.own_shared,
                Home::Shared(_) => reach.other_shared,
                _ => reach.global,
            };
            let fence = self.fences.last(thread, until, suits);
            fence.is_some_and(|fence| self.precedes(earlier, fence, self.cluster, thread))
        };
        let is_own = self.packing.cluster(earlier) == self.cluster;
        let likely = is_own.then(|| self.packing.thread(earlier)).into_iter().chain([self.fencer.get()]);
        if let Some(thread) = likely.chain(0..self.fences.threads()).find(|&thread| serves(thread, self.known(thread)))
        {
            self.fencer.set(thread);
            return true;
        }
        // Each thread of a warpgroup reads a part of a wgmma's operands, so each needs a fence of its own.
        if self.actor.view.is_some() && (0..128).all(|thread| serves(self.actor.thread + thread, u32::MAX)) {
            return true;
        }
        let serves_from_afar = |cluster: usize, fences: &Fences| {
            (0..fences.threads()).any(|thread| {
                let fence = fences.last(thread, self.clock.horizon, |reach| reach.global);
                cluster != self.cluster && fence.is_some_and(|fence| self.precedes(earlier, fence, cluster, thread))
            })
        };
        matches!(self.home, Home::Global(_))
            && self.timeline.any_fences(self.packing.cluster(earlier), serves_from_afar)
    }
}

impl Judge for Check<'_> {
    #[inline]
    fn stamp(&self) -> Stamp {
        self.stamp
    }

    #[inline]
    fn follows(&self, earlier: Stamp) -> bool {
        if self.packing.cluster(earlier) != self.cluster {
            return self.public_time(earlier) <= self.clock.horizon;
        }
        if earlier & ASYNC == 0 {
            return self.packing.time(earlier) <= self.known(self.packing.thread(earlier));
        }
        // One operation may touch the same bytes twice.
        earlier == self.stamp || self.end_of(earlier).is_none_or(|(slot, end)| end <= self.clock.get(slot))
    }

    #[inline]
    fn may_follow(&self, earlier: Stamp) -> bool {
        let is_generic = || {
            let is_proxied = || self.launch.module.accesses[self.packing.site(earlier) as usize].proxied;
            self.packing.time(earlier) > 0 && (earlier & ASYNC == 0 || !is_proxied())
        };
        self.follows(earlier) && !(self.access.proxied && is_generic() && !self.is_fenced(earlier))
    }

    #[inline]
    fn shares_scope(&self, earlier: Stamp) -> bool {
        let theirs = self.launch.module.accesses[self.packing.site(earlier) as usize].ordering.scope;
        let block = |thread: usize| self.threads[thread].block;
        match self.access.ordering.scope.min(theirs) {
            Scope::Device => true,
            _ if self.packing.cluster(earlier) != self.cluster => false,
            Scope::Cluster => true,
            Scope::Block => block(self.packing.thread(earlier)) == block(self.actor.thread),
        }
    }

    #[inline]
    fn reads_unwritten(&mut self, offset: usize) {
        let starts_unwritten = match self.home {
            Home::Shared(_) => offset >= RESERVED_SHARED,
            home => matches!(home, Home::Tensor(_)),
        };
        if self.access.uses && starts_unwritten {
            self.uninitialized.get_or_insert(offset);
        }
    }

    fn repeats(&mut self, store: Stamp, bytes: Range<usize>) -> bool {
        if self.access.may_repeat {
            self.repeated.push((store, bytes));
        }
        self.access.may_repeat
    }

    fn warp(&self, stamp: Stamp) -> usize {
        let thread = &self.threads[self.packing.thread(stamp)];
        usize::from(thread.linear) / 32 + 45 * usize::from(thread.block)
    }
}
