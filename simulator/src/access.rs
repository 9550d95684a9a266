//! Checks what a memory access races with.

use mosaic_abi::Result;

use super::check::Check;
use super::cluster::{Cluster, Step, Thread, conflicts};
use super::place::{Access, Actor, Home, Place};
use super::report;
use super::shadow::{ASYNC, Judge, PAGE, WRITE};
use crate::streams::footprints::PageState;

/// A thread that makes this many accesses without stopping may be spinning on a plain load, so it lets others run.
const PATIENCE: u64 = 1 << 22;
/// After this many steps, a cluster lets go of its pages, for which another worker may be waiting.
const HOLDING: u64 = 1 << 11;

impl Cluster<'_> {
    /// An ordinary access of a thread's code. Sets `host` to where it is to be made.
    #[inline]
    pub fn access(
        &mut self,
        thread: usize,
        site: u32,
        address: u64,
        base: u64,
        bytes: usize,
        host: &mut *mut u8,
    ) -> Result<Step> {
        if bytes == 0 {
            *host = (&raw mut self.scratch).cast();
            return Ok(Step::Done);
        }
        let access = self.launch.module.accesses[site as usize];
        let place = self.locate(thread, access, address, base, bytes)?;
        *host = place.host;
        if access.is_unrecorded {
            return Ok(Step::Done);
        }
        if access.is_atomic() && place.home != Home::Local {
            return self.atomic_access(thread, site, access, place);
        }
        self.progress += 1;
        if self.progress.is_multiple_of(HOLDING) {
            self.held.release();
        }
        if self.progress.is_multiple_of(PATIENCE) {
            // Counted as a round of its own with no progress, so that the cluster that it waits for can start.
            (self.progress, self.watches_grid) = (0, true);
            return Ok(Step::SpinFirst);
        }
        // A thread rests before its access is recorded, so that a store is made before any other thread runs.
        let counts = self.launch.options.bank_conflicts || self.launch.options.coalescing;
        if counts && !std::mem::take(&mut self.threads[thread].gave_way) && self.count_pattern(thread, site, place) {
            self.threads[thread].gave_way = true;
            return Ok(Step::RestFirst);
        }
        self.record(self.actor(thread, site), access, place).map(|()| Step::Done)
    }

    /// Whether the next access needs nothing but its record. Now and then one goes the long way, which lets held pages
    /// and other threads have a turn.
    #[inline(always)]
    pub fn may_hurry(&self) -> bool {
        !(self.progress + 1).is_multiple_of(HOLDING) && !self.launch.options.coalescing
    }

    #[inline]
    pub fn actor(&self, thread: usize, site: u32) -> Actor<'static> {
        Actor { thread, site, time: self.threads[thread].time, view: None }
    }

    fn atomic_access(&mut self, thread: usize, site: u32, access: Access, place: Place) -> Result<Step> {
        let (address, is_global) = (place.host as u64, matches!(place.home, Home::Global(_)));
        if !std::mem::take(&mut self.threads[thread].gave_way) {
            let mut value = [0; 8];
            // SAFETY: the place is in bounds.
            unsafe { place.host.copy_to(value.as_mut_ptr(), place.bytes.min(8)) };
            let seen = [site.into(), address, u64::from_le_bytes(value)];
            let repeats = self.saw_before(thread, seen) && access.reads;
            if repeats || (self.launch.options.seed != 0 && self.random().is_multiple_of(2)) {
                self.threads[thread].gave_way = true;
                self.watches_grid |= repeats && is_global;
                return Ok(match (repeats, access.is_blind) {
                    (true, false) => Step::SpinFirst,
                    (true, true) => Step::RestFirst,
                    (false, _) => Step::GiveWay,
                });
            }
        }
        if access.reads {
            self.observe(thread, place, access.ordering);
        }
        self.record(self.actor(thread, site), access, place)?;
        if access.flags & WRITE != 0 {
            self.publish(thread, place, access.ordering);
        }
        Ok(Step::Done)
    }

    /// Fails unless the block with this rank is sure to be running, and notes that it must not exit yet.
    pub fn visit(&mut self, thread: usize, site: u32, rank: usize) -> Result<()> {
        if rank == self.rank(thread) {
            return Ok(());
        }
        let Thread { clock, time, .. } = &self.threads[thread];
        if self.blocks[rank].live == 0 {
            return Err(report::outlived(self, thread, site, rank));
        }
        if self.threads_of(rank).all(|other| clock.get(other) == 0) {
            return Err(report::too_early(self, rank));
        }
        self.blocks[rank].visitors.insert(thread, (*time, site));
        Ok(())
    }

    /// Records an access in the shadow memory, and fails if it races with another.
    #[inline]
    pub fn record(&mut self, actor: Actor<'_>, access: Access, place: Place) -> Result<()> {
        if let (Home::Shared(rank), 0) = (place.home, access.flags & ASYNC) {
            self.visit(actor.thread, actor.site, rank)?;
        }
        let packing = self.launch.packing;
        let stamp = packing.pack(access.flags, self.origin, actor.thread, actor.site, actor.time);
        let mut check = Check {
            stamp,
            access,
            actor,
            home: place.home,
            launch: self.launch,
            packing,
            cluster: packing.cluster(stamp),
            clock: actor.view.unwrap_or(&self.threads[actor.thread].clock),
            threads: &self.threads,
            timeline: &self.timeline,
            fences: &self.fences,
            fencer: &self.fencer,
            uninitialized: None,
            repeated: Vec::new(),
        };
        let (mut offset, end) = (place.offset, place.offset + place.bytes);
        let mut rivals = Vec::new();
        while offset < end {
            let bytes = (end - offset).min(PAGE - offset % PAGE);
            let visited = match place.home {
                Home::Shared(rank) => self.blocks[rank].shadow[offset / PAGE].visit(offset, bytes, &mut check),
                // SAFETY: a cluster keeps each of its regions to the end.
                Home::Global(region) => unsafe {
                    let visit = |page: &mut PageState| {
                        if !page.rivals.is_empty() {
                            rivals.push((offset, conflicts(&page.rivals, access, offset, bytes)));
                        }
                        page.cells.visit(offset, bytes, &mut check)
                    };
                    self.held.with_page(&self.regions[region], offset, &self.launch.operation, visit)
                },
                Home::Tensor(rank) => {
                    self.blocks[rank].tensor_memory.shadow[offset / PAGE].visit(offset, bytes, &mut check)
                }
                Home::Local => Ok(()),
            };
            if let Err((other, offset)) = visited {
                let report = if check.follows(other) { report::unfenced } else { report::race };
                return Err(report(self, stamp, other, Place { offset, ..place }));
            }
            offset += bytes;
        }
        let Check { uninitialized, repeated, .. } = check;
        for (offset, rivals) in rivals {
            self.meet_rivals(actor, access, Place { offset, ..place }, rivals)?;
        }
        if !repeated.is_empty() {
            self.expect_repeats(stamp, place, repeated);
        }
        if let (Some(offset), None) = (uninitialized, &self.suspicion) {
            self.suspicion = Some(report::uninitialized(self, actor, Place { offset, ..place }));
        }
        Ok(())
    }

    /// Finds and records an access that an instruction makes, and gives where it is.
    pub fn touch(&mut self, actor: Actor<'_>, access: Access, address: u64, bytes: usize) -> Result<Place> {
        let place = self.locate(actor.thread, access, address, address, bytes);
        let recorded = place.and_then(|place| self.record(actor, access, place).map(|()| place));
        recorded.map_err(|error| report::blame(self, actor.thread, actor.site, error))
    }
}
