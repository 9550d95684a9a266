//! What atomic accesses and fences order, by the release and acquire patterns of the PTX ISA.
//!
//! A relaxed write releases only what came before its thread's last fence. What a relaxed read observes is acquired only
//! at its thread's next fence. Nothing passes between two threads unless each step has a scope that holds both.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use super::Cluster;
use crate::clock::Clock;
use crate::place::{Home, Ordering, Place, Scope};

/// How many flags a cluster tells apart. Two that share a bucket order more than they should.
const FLAGS: u64 = 251;

/// A thread's half-made patterns. Each has an entry for each scope.
#[derive(Default)]
pub(crate) struct Patterns {
    /// What it knew at its last fence, and its time then.
    fenced: [Option<(Rc<Clock>, u32)>; 3],
    /// What its reads have observed, and it has not acquired.
    observed: [Option<Clock>; 3],
}

/// The key of what has been released to a flag for the block with this rank, or else for the whole cluster.
fn bucket(place: Place, rank: Option<usize>) -> u64 {
    let kind = 2 * rank.map_or(0, |rank| rank as u64 + 1) + u64::from(matches!(place.home, Home::Global(_)));
    place.offset as u64 % FLAGS + kind * FLAGS
}

impl Cluster<'_> {
    pub fn fence(&mut self, thread: usize, ordering: Ordering) {
        let (state, scopes) = (&mut self.threads[thread], 0..ordering.scope as usize + 1);
        for scope in scopes.clone().filter(|_| ordering.acquires) {
            if let Some(observed) = state.extras().patterns.observed[scope].take() {
                Rc::make_mut(&mut state.clock).join(&observed);
            }
        }
        if ordering.releases {
            let now = (state.clock.clone(), state.time);
            state.extras().patterns.fenced[scopes].fill(Some(now));
            state.time = self.timeline.after(state.time);
        }
    }

    /// The read of an atomic access.
    pub fn observe(&mut self, thread: usize, place: Place, ordering: Ordering) {
        let (horizon, is_foreign) = match place.home {
            Home::Global(_) if ordering.scope == Scope::Device => self.timeline.acquire(place.offset, self.index),
            _ => (0, false),
        };
        // Another cluster may pass on what it has acquired from this one, through whichever flag.
        let in_block = self.flags.get(&bucket(place, Some(self.rank(thread))));
        let in_cluster = self.flags.get(&bucket(place, None)).filter(|_| ordering.scope >= Scope::Cluster);
        let published = self.published.as_ref().filter(|_| is_foreign).map(|meeting| meeting.borrow());
        let sources = [(in_block, 0), (in_cluster, 0), (published.as_deref(), horizon)];
        let state = &mut self.threads[thread];
        for (scope, (released, horizon)) in sources.into_iter().enumerate() {
            let released = released.filter(|flag| !flag.is_empty());
            if released.is_some() || horizon > state.clock.horizon {
                let clock = match ordering.acquires {
                    true => Rc::make_mut(&mut state.clock),
                    false => state.extras().patterns.observed[scope].get_or_insert_default(),
                };
                clock.horizon = clock.horizon.max(horizon);
                released.into_iter().for_each(|flag| clock.join(&flag.clock));
            }
        }
    }

    /// The read of a flag that another launch has released to. That launch has this slot.
    pub(super) fn observe_launch(&mut self, thread: usize, slot: usize, ordering: Ordering) {
        if ordering.acquires {
            return self.learn(thread, slot, 1);
        }
        self.threads[thread].extras().patterns.observed[Scope::Device as usize]
            .get_or_insert_default()
            .advance(slot, 1);
    }

    /// The write of an atomic access.
    pub fn publish(&mut self, thread: usize, place: Place, ordering: Ordering) {
        let state = &mut self.threads[thread];
        let now = ordering.releases.then(|| (state.clock.clone(), state.time));
        let [near, between, far] = state.extras().patterns.fenced.clone().map(|fenced| now.clone().or(fenced));
        let Some((clock, time)) = near else { return };
        self.flags.entry(bucket(place, Some(self.rank(thread)))).or_default().add(&clock, thread, time);
        if let Some((clock, time)) = between.filter(|_| ordering.scope >= Scope::Cluster && self.blocks.len() > 1) {
            self.flags.entry(bucket(place, None)).or_default().add(&clock, thread, time);
        }
        if let (Some((clock, time)), Home::Global(_), Scope::Device) = (far, place.home, ordering.scope) {
            self.launch.operation.releases.store(true, Relaxed);
            let publisher = || self.timeline.publisher(self.launch.packing.cluster(self.origin));
            self.published.get_or_insert_with(publisher).borrow_mut().add(&clock, thread, time);
            self.timeline.release(place.offset, self.index);
            self.publish_ends();
        }
        self.threads[thread].time = self.timeline.after(self.threads[thread].time);
    }

    /// Lets other clusters know of the asynchronous operations that had ended before what this one has released.
    fn publish_ends(&mut self) {
        let cluster = self.launch.packing.cluster(self.origin);
        self.unpublished.retain(|&(thread, number)| {
            let end = self.threads[thread].extras().in_flight.end_of(number);
            let has_ended = end.is_some_and(|(slot, time)| time <= self.timeline.published(cluster, slot));
            if has_ended {
                self.timeline.note_end(cluster, thread, number);
            }
            !has_ended
        });
    }
}
