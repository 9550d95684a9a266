//! The pages of global shadow memory that a cluster has locked, and the quick way to check an access to one of them.
//!
//! Taking a lock costs more than a check does, and neighbouring threads use the same pages, so a cluster keeps the last
//! few. It lets all go before it waits for another, and at the end of each round. A page that two workers have wanted at
//! once is kept only until the access is made.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, PoisonError, TryLockError};

use super::Cluster;
use crate::memory::{Region, Shadow};
use crate::shadow::PAGE;
use crate::streams::Operation;
use crate::streams::footprints::PageState;

const KEPT: usize = 4;

struct Entry {
    /// The addresses that the page describes, and those of its region.
    start: u64,
    bytes: u64,
    region_start: u64,
    region_bytes: u64,
    guard: MutexGuard<'static, PageState>,
}

/// A cluster drops this before its regions.
#[derive(Default)]
pub(crate) struct Held {
    entries: [Option<Entry>; KEPT],
    next: usize,
    /// The entry of a page that another worker may want.
    contended: Option<usize>,
}

impl Held {
    pub fn release(&mut self) {
        self.entries = Default::default();
    }

    #[inline]
    pub fn release_contended(&mut self) {
        if let Some(index) = self.contended.take() {
            self.entries[index] = None;
        }
    }

    /// Calls `work` on the page that holds `offset`, as this launch sees it.
    ///
    /// # Safety
    /// The region outlives `self`.
    #[inline]
    pub unsafe fn with_page<T>(
        &mut self,
        region: &Region,
        offset: usize,
        launch: &Arc<Operation>,
        work: impl FnOnce(&mut PageState) -> T,
    ) -> T {
        let first = offset - offset % PAGE;
        let start = region.start + first as u64;
        if let Some(entry) = self.entries.iter_mut().flatten().find(|entry| entry.start == start) {
            return work(&mut entry.guard);
        }
        // SAFETY: the caller's promise. A region's pages never move.
        let shadow: &'static Shadow = unsafe { &*std::ptr::from_ref(region.page(offset)) };
        let mut guard = shadow.page.try_lock().unwrap_or_else(|error| match error {
            TryLockError::Poisoned(poisoned) => poisoned.into_inner(),
            TryLockError::WouldBlock => {
                shadow.contended_in.store(launch.number, Relaxed);
                self.release();
                shadow.page.lock().unwrap_or_else(PoisonError::into_inner)
            }
        });
        guard.enter(launch, region, first);
        let result = work(&mut guard);
        if shadow.contended_in.load(Relaxed) == launch.number {
            self.release_contended();
            self.contended = Some(self.next);
        }
        let (bytes, region_bytes) = ((region.bytes - first).min(PAGE) as u64, region.bytes as u64);
        self.entries[self.next] = Some(Entry { start, bytes, region_start: region.start, region_bytes, guard });
        self.next = (self.next + 1) % KEPT;
        result
    }
}

impl Cluster<'_> {
    /// Records a plain access to a held page where no other thread has been, which is most accesses of most kernels.
    /// Says whether it did; if not, nothing has changed.
    #[inline(always)]
    pub fn access_quickly(&mut self, site: u32, address: u64, base: u64, bytes: usize) -> bool {
        let (launch, thread) = (self.launch, self.running);
        let (Some(access), Some(state)) = (launch.module.accesses.get(site as usize), self.threads.get(thread)) else {
            return false;
        };
        if access.is_atomic()
            || access.is_unrecorded
            || access.space.is_shared()
            || address & (access.align - 1) != 0
            || !self.may_hurry()
        {
            return false;
        }
        let stamp = launch.packing.pack(access.flags, self.origin, thread, site, state.time);
        for entry in self.held.entries.iter_mut().flatten() {
            let offset = address.wrapping_sub(entry.start);
            if offset < entry.bytes {
                let recorded = bytes as u64 <= entry.bytes - offset
                    && base.wrapping_sub(entry.region_start) <= entry.region_bytes
                    && entry.guard.rivals.is_empty()
                    && entry.guard.cells.visit_alone(offset as usize, bytes, stamp, launch.packing.identity());
                self.progress += u64::from(recorded);
                return recorded;
            }
        }
        false
    }
}
