//! Stores that nothing orders after an earlier store. They are no race if they store the same bytes again.
//!
//! A thread's own code makes a store after the check, so the bytes are compared when the thread next calls back.

use std::ops::Range;

use mosaic_abi::Result;

use super::Cluster;
use crate::place::Place;
use crate::report;
use crate::shadow::Stamp;

pub(crate) struct Repeat {
    store: Stamp,
    earlier: Stamp,
    /// At most 16 bytes, and what they were before the store.
    place: Place,
    before: [u8; 16],
}

fn contents(place: Place) -> [u8; 16] {
    let mut bytes = [0; 16];
    // SAFETY: the place is in bounds, and its memory stays mapped while the cluster knows its region.
    unsafe { place.host.copy_to(bytes.as_mut_ptr(), place.bytes.min(16)) };
    bytes
}

impl Cluster<'_> {
    /// Notes the cells of `whole` that the running thread's `store` must leave as they are.
    #[cold]
    pub fn expect_repeats(&mut self, store: Stamp, whole: Place, cells: Vec<(Stamp, Range<usize>)>) {
        self.repeats.extend(cells.into_iter().map(|(earlier, bytes)| {
            let host = whole.host.wrapping_add(bytes.start - whole.offset);
            let place = Place { offset: bytes.start, bytes: bytes.len(), host, ..whole };
            Repeat { store, earlier, place, before: contents(place) }
        }));
    }

    /// Fails if the store that was checked last has changed what another thread stored.
    #[inline]
    pub fn finish_store(&mut self) -> Result<()> {
        self.held.release_contended();
        if self.repeats.is_empty() {
            return Ok(());
        }
        match std::mem::take(&mut self.repeats).into_iter().find(|repeat| contents(repeat.place) != repeat.before) {
            Some(Repeat { store, earlier, place, .. }) => Err(report::race(self, store, earlier, place)),
            None => Ok(()),
        }
    }
}
