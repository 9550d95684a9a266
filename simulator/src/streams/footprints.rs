//! What the operations that may still be running have touched.
//!
//! A kernel's footprints are made from its shadow memory, a page at a time, when another operation comes to that page. A
//! copy's are kept with the buffer, so that it costs no more for a large one.

use std::sync::{Arc, PoisonError};

use mosaic_abi::artifact::Location;
use mosaic_abi::{Error, Result, Status};
use mosaic_process::lock;

use super::Operation;
use crate::memory::{self, Region};
use crate::place::Scope;
use crate::report::kind;
use crate::shadow::{ATOMIC, GlobalPage, PAGE, Stamp, WRITE};

/// How many copies a buffer remembers.
const COPIES_KEPT: usize = 64;

/// `count` runs of `width` bytes, each `pitch` bytes after the last.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Extent {
    pub address: u64,
    pub pitch: usize,
    pub width: usize,
    pub count: usize,
}

/// A bit for each byte of a page.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bytes([u64; PAGE / 64]);

impl Bytes {
    pub fn of(start: usize, end: usize) -> Self {
        let mut bytes = Self::default();
        bytes.add(start, end);
        bytes
    }

    fn add(&mut self, start: usize, end: usize) {
        let below = |limit: usize, word: usize| ((1u128 << limit.saturating_sub(64 * word).min(64)) - 1) as u64;
        (start / 64..end.div_ceil(64)).for_each(|word| self.0[word] |= below(end, word) & !below(start, word));
    }

    fn first_in_both(&self, other: &Self) -> Option<usize> {
        let both = self.0.iter().zip(other.0).map(|(own, theirs)| own & theirs);
        both.enumerate().find(|&(_, bits)| bits != 0).map(|(word, bits)| 64 * word + bits.trailing_zeros() as usize)
    }
}

impl Extent {
    fn end(self) -> u64 {
        self.address + ((self.count - 1) * self.pitch + self.width) as u64
    }

    /// Its bytes in the page that starts at this address.
    fn in_page(self, page: u64) -> Bytes {
        let (mut bytes, within) =
            (Bytes::default(), |address: u64| address.saturating_sub(page).min(PAGE as u64) as usize);
        let first = page.saturating_sub(self.address + self.width as u64) as usize / self.pitch.max(1);
        let starts = (first..self.count).map(|row| self.address + (row * self.pitch) as u64);
        for start in starts.take_while(|&start| start < page + PAGE as u64).take(PAGE + 2) {
            bytes.add(within(start), within(start + self.width as u64));
        }
        bytes
    }
}

/// The bytes of one page that one line of an operation has touched.
#[derive(Clone)]
pub(crate) struct Footprint {
    pub by: Arc<Operation>,
    /// [`WRITE`] and [`ATOMIC`].
    pub flags: Stamp,
    site: u32,
    bytes: Bytes,
}

impl Footprint {
    fn site(&self) -> Option<&(Option<Location>, Scope)> {
        self.by.stamps.as_ref()?.sites.get(self.site as usize)
    }

    /// Whether it is atomic towards other kernels.
    pub fn is_strong(&self) -> bool {
        self.flags & ATOMIC != 0 && self.site().is_some_and(|&(_, scope)| scope == Scope::Device)
    }

    /// The first byte that it shares with an access, if one of the two writes.
    pub fn conflict(&self, flags: Stamp, bytes: &Bytes) -> Option<usize> {
        self.bytes.first_in_both(bytes).filter(|_| (self.flags | flags) & WRITE != 0)
    }

    /// The report of a race with an access of `later`, at this byte of a region.
    pub fn race(&self, later: &Operation, flags: Stamp, region: &Region, offset: usize) -> Error {
        let (first, second, earlier) = (kind(self.flags), kind(flags), &self.by.what);
        let place = format!("byte {offset} of {} of {} bytes", region.what, region.bytes);
        let message = format!(
            "data race on {place}: nothing orders this {second} by {} after an earlier {first} by {earlier}",
            later.what
        );
        let line =
            self.site().and_then(|(location, _)| location.as_ref()).map(|at| format!(", at {at}")).unwrap_or_default();
        let (how, remedy) = match later.after_wait.holds(&self.by) {
            true => ("which a programmatic launch overlaps", "execute `griddepcontrol.wait` before this access"),
            false if self.flags & flags & ATOMIC != 0 => {
                ("on another stream", "give both atomics the scope of the device")
            }
            false => ("on another stream", "record an event after the earlier one, and have this stream wait for it"),
        };
        Error::new(Status::DATA_RACE, message)
            .with_note(format!("earlier {first} by {earlier}, {how}{line}"))
            .with_remedy(remedy)
    }
}

/// A copy or a fill that has touched a buffer, and whether it wrote.
pub(crate) type Copied = (Arc<Operation>, Extent, bool);

fn footprint_of((by, extent, writes): &Copied, page: u64) -> Footprint {
    Footprint { by: by.clone(), flags: if *writes { WRITE } else { 0 }, site: 0, bytes: extent.in_page(page) }
}

/// All that is known of a page of global memory.
#[derive(Default)]
pub(crate) struct PageState {
    /// The launch that `cells` describes.
    launch: Option<Arc<Operation>>,
    pub cells: GlobalPage,
    earlier: Vec<Footprint>,
    /// Those that may not have ended when that launch starts.
    pub rivals: Vec<Footprint>,
}

impl PageState {
    /// Makes it describe this launch. The page starts at `offset` in its region.
    #[inline]
    pub fn enter(&mut self, launch: &Arc<Operation>, region: &Region, offset: usize) {
        if self.launch.as_ref().is_some_and(|own| Arc::ptr_eq(own, launch)) {
            return;
        }
        self.close();
        self.launch = Some(launch.clone());
        if !launch.is_alone {
            let may_overlap = |other: &Operation| other.number < launch.number && !launch.at_start.holds(other);
            self.rivals.extend(self.earlier.iter().filter(|footprint| may_overlap(&footprint.by)).cloned());
            let copies = lock(&region.copies);
            let copies = copies.iter().filter(|(copy, ..)| may_overlap(copy));
            self.rivals.extend(copies.map(|copy| footprint_of(copy, region.start + offset as u64)));
        }
    }

    /// Turns the cells into footprints.
    fn close(&mut self) {
        self.rivals.clear();
        self.earlier.retain(|footprint| !footprint.by.is_awaited());
        if let Some(by) = self.launch.take().filter(|launch| !launch.is_awaited())
            && let Some(stamps) = &by.stamps
        {
            let mut new = Vec::<Footprint>::new();
            self.cells.for_each_stamp(|stamp, start, end| {
                let (flags, site) = (stamp & (WRITE | ATOMIC), stamps.packing.site(stamp));
                match new.iter_mut().rfind(|known| (known.flags, known.site) == (flags, site)) {
                    Some(known) => known.bytes.add(start, end),
                    None => new.push(Footprint { by: by.clone(), flags, site, bytes: Bytes::of(start, end) }),
                }
            });
            // Whatever races with an older footprint races with a later one of the same kind, or with a plain write.
            for older in self.earlier.iter_mut().filter(|older| by.after_wait.holds(&older.by)) {
                for newer in new.iter().filter(|newer| newer.flags == older.flags || newer.flags == WRITE) {
                    older.bytes.0.iter_mut().zip(newer.bytes.0).for_each(|(own, theirs)| *own &= !theirs);
                }
            }
            self.earlier.retain(|footprint| footprint.bytes.0.iter().any(|&bits| bits != 0));
            self.earlier.append(&mut new);
        }
        self.cells.clear();
    }
}

/// Records one side of a copy, and fails if that races with an earlier operation.
pub(super) fn note_copy(copy: &Arc<Operation>, extent: Extent, writes: bool) -> Result<()> {
    let region = memory::at_or_before(extent.address).filter(|region| region.holds(extent.address, 1));
    let Some(region) = region.filter(|_| extent.width > 0 && extent.count > 0) else { return Ok(()) };
    let may_overlap = |other: &Operation| other.number < copy.number && !copy.at_start.holds(other);
    let rivals: Vec<Copied> = {
        let mut copies = lock(&region.copies);
        let is_repeated = |other: &Copied| (other.1, other.2) == (extent, writes) && !may_overlap(&other.0);
        copies.retain(|other| !other.0.is_awaited() && !is_repeated(other));
        if copies.len() == COPIES_KEPT {
            copies.remove(0);
        }
        copies.push((copy.clone(), extent, writes));
        copies.iter().filter(|(other, ..)| may_overlap(other)).cloned().collect()
    };
    if copy.is_alone {
        return Ok(());
    }
    let [start, end] =
        [extent.address, extent.end()].map(|address| ((address - region.start) as usize).min(region.bytes));
    for offset in (start - start % PAGE..end).step_by(PAGE) {
        let page = region.start + offset as u64;
        let mut footprints: Vec<Footprint> = rivals.iter().map(|rival| footprint_of(rival, page)).collect();
        if let Some(shadow) = region.touched_page(offset) {
            let mut state = shadow.page.lock().unwrap_or_else(PoisonError::into_inner);
            if state.launch.as_ref().is_some_and(|launch| may_overlap(launch)) {
                state.close();
            }
            footprints.extend(state.earlier.iter().filter(|footprint| may_overlap(&footprint.by)).cloned());
        }
        let flags = if writes { WRITE } else { 0 };
        for footprint in footprints {
            if let Some(byte) = footprint.conflict(flags, &extent.in_page(page)) {
                return Err(footprint.race(copy, flags, &region, offset + byte));
            }
        }
    }
    Ok(())
}
