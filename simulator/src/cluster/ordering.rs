//! What atomic accesses and fences order, by the release and acquire patterns of the PTX ISA.
//!
//! A relaxed write releases only what came before its thread's last fence. What a relaxed read observes is acquired only
//! at its thread's next fence. Nothing passes between clusters unless each step has the scope of the device.

use std::rc::Rc;

use super::Cluster;
use crate::clock::Clock;
use crate::place::{Home, Ordering, Place};

/// How many flags a cluster tells apart. Two that share a bucket order more than they should.
const FLAGS: u64 = 251;

/// A thread's half-made patterns. Each pair is for its own cluster, and for the whole device.
#[derive(Default)]
pub(crate) struct Patterns {
    /// What it knew at its last fence, and its time then.
    fenced: [Option<(Rc<Clock>, u32)>; 2],
    /// What its reads have observed, and it has not acquired.
    observed: [Option<Clock>; 2],
}

fn bucket(place: Place) -> u64 {
    place.offset as u64 % FLAGS + if matches!(place.home, Home::Global(_)) { 0 } else { FLAGS }
}

impl Cluster<'_> {
    pub fn fence(&mut self, thread: usize, ordering: Ordering) {
        let (state, scopes) = (&mut self.threads[thread], if ordering.is_narrow { 0..1 } else { 0..2 });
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
            Home::Global(_) if !ordering.is_narrow => self.timeline.acquire(place.offset, self.index),
            _ => (0, false),
        };
        // Another cluster may pass on what it has acquired from this one, through whichever flag.
        let sources = [(self.flags.get(&bucket(place)), 0), (is_foreign.then_some(&self.published), horizon)];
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

    /// The write of an atomic access.
    pub fn publish(&mut self, thread: usize, place: Place, ordering: Ordering) {
        let state = &mut self.threads[thread];
        let now = ordering.releases.then(|| (state.clock.clone(), state.time));
        let [near, far] = state.extras().patterns.fenced.clone().map(|fenced| now.clone().or(fenced));
        let Some((clock, time)) = near else { return };
        self.flags.entry(bucket(place)).or_default().add(&clock, thread, time);
        if let (Some((clock, time)), Home::Global(_), false) = (far, place.home, ordering.is_narrow) {
            self.published.add(&clock, thread, time);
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
            let has_ended = end.is_some_and(|(slot, time)| time <= self.published.clock.get(slot));
            if has_ended {
                self.timeline.note_end(cluster, thread, number);
            }
            !has_ended
        });
    }
}
