//! How a cluster's threads come to follow other launches: by `griddepcontrol.wait`, or by acquiring a flag of theirs.
//!
//! Each such set of operations gets a slot of the clocks, so that barriers pass it on like anything else.

use std::sync::atomic::Ordering::Relaxed;

use mosaic_abi::Result;

use super::Cluster;
use crate::place::{Access, Actor, Home, Place, Scope};
use crate::report;
use crate::shadow::{ATOMIC, PAGE, WRITE};
use crate::streams::Frontier;
use crate::streams::footprints::{Bytes, Footprint};

#[derive(Default)]
pub(crate) struct Neighbours {
    /// Each set with its slot, after the number of the operation that it comes from.
    sets: Vec<(u64, usize, Frontier)>,
    /// Whether a thread that has not waited has let the next kernel start.
    triggers_early: bool,
}

impl Cluster<'_> {
    fn slot_for(&mut self, number: u64, set: impl FnOnce() -> Frontier) -> usize {
        self.launch.operation.acquires.store(true, Relaxed);
        self.find_slot(number).unwrap_or_else(|| {
            let slot = self.new_slots(1);
            self.neighbours.sets.push((number, slot, set()));
            slot
        })
    }

    fn find_slot(&self, number: u64) -> Option<usize> {
        self.neighbours.sets.iter().find(|set| set.0 == number).map(|set| set.1)
    }

    /// `griddepcontrol.wait`
    pub fn wait_for_previous(&mut self, thread: usize) {
        let operation = &self.launch.operation;
        // Without a programmatic launch, all has ended already.
        if !operation.is_alone {
            let slot = self.slot_for(operation.number, || operation.after_wait.clone());
            self.learn(thread, slot, 1);
        }
    }

    /// `griddepcontrol.launch_dependents`
    pub fn trigger_next(&mut self, thread: usize) {
        self.launch.operation.triggers.store(true, Relaxed);
        let slot = self.find_slot(self.launch.operation.number);
        self.neighbours.triggers_early |= slot.is_none_or(|slot| self.threads[thread].clock.get(slot) == 0);
    }

    /// The next kernel starts only when every cluster has let it, or has ended.
    pub(super) fn leave_neighbours(&self) {
        if !self.neighbours.triggers_early && self.find_slot(self.launch.operation.number).is_some() {
            self.launch.operation.waits_first.store(true, Relaxed);
        }
    }

    /// Checks an access within one page against the footprints of other operations, each with the first byte it shares.
    #[cold]
    pub fn meet_rivals(
        &mut self,
        actor: Actor<'_>,
        access: Access,
        place: Place,
        rivals: Vec<(Footprint, usize)>,
    ) -> Result<()> {
        let (own, Home::Global(region)) = (&self.launch.operation, place.home) else { return Ok(()) };
        for (rival, byte) in rivals {
            let (clock, other) = (&self.threads[actor.thread].clock, &rival.by);
            if access.flags & ATOMIC != 0 && access.ordering.scope == Scope::Device && rival.is_strong() {
                if access.reads && rival.flags & WRITE != 0 && other.releases.load(Relaxed) {
                    let slot = self.slot_for(other.number, || other.through_end());
                    self.observe_launch(actor.thread, slot, access.ordering);
                }
                continue;
            }
            let is_acquired =
                self.neighbours.sets.iter().any(|(_, slot, set)| clock.get(*slot) > 0 && set.holds(other));
            // Another cluster may have passed it on.
            let is_relayed = clock.horizon > 0 && own.acquires.load(Relaxed);
            // A kernel that never lets the next one start has made its reads when that does.
            let has_read = rival.flags & WRITE == 0 && own.after_wait.holds(other) && !other.triggers.load(Relaxed);
            if !is_acquired && !is_relayed && !has_read {
                let error =
                    rival.race(own, access.flags, &self.regions[region], place.offset - place.offset % PAGE + byte);
                return Err(report::blame(self, actor.thread, actor.site, error));
            }
        }
        Ok(())
    }
}

/// Those of a page's `rivals` that conflict with an access to `bytes` bytes from `offset`, each with the first such byte.
#[cold]
pub(crate) fn conflicts(rivals: &[Footprint], access: Access, offset: usize, bytes: usize) -> Vec<(Footprint, usize)> {
    let own = Bytes::of(offset % PAGE, offset % PAGE + bytes);
    rivals.iter().filter_map(|rival| rival.conflict(access.flags, &own).map(|byte| (rival.clone(), byte))).collect()
}
