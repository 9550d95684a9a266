//! Finds the memory that an address stands for.
//!
//! An access must stay in the buffer or the variable that its address was computed from, even where another lies next
//! to it. If that base is in none, or far away, the address alone decides: a view may start outside its buffer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mosaic_abi::sim::{LOCAL_WINDOW, SHARED_WINDOW};
use mosaic_abi::{Error, Result, Status};

use super::cluster::Cluster;
use super::launch::LIBRARY_SHARED;
use super::memory::Region;
use super::{memory, report};
use crate::place::{Access, Home, Place, RANK_SHIFT, Space};

/// A base this far from its address lies in some other buffer only by chance.
const FAR: u64 = 1 << 30;

impl Cluster<'_> {
    /// Finds the bytes at `address`, which was computed from `base`, and fails unless they are in bounds and aligned.
    #[inline]
    pub fn locate(&mut self, thread: usize, access: Access, address: u64, base: u64, bytes: usize) -> Result<Place> {
        let in_window = access.space == Space::Generic && address >> 40 == SHARED_WINDOW >> 40;
        let place = if access.space.is_shared() || in_window {
            self.locate_shared(thread, access, address as u32, base as u32, bytes)?
        } else {
            let known = self.regions.iter().position(|region| region.holds(address, bytes) && region.owns(base));
            match known.filter(|&index| !self.regions[index].freed.load(Relaxed)) {
                Some(index) => self.in_region(index, address, bytes),
                None => self.locate_elsewhere(thread, access, address, base, bytes)?,
            }
        };
        if address & (access.align - 1) != 0 {
            return Err(report::misaligned(self, access, place));
        }
        Ok(place)
    }

    #[inline]
    fn in_region(&self, index: usize, address: u64, bytes: usize) -> Place {
        let offset = (address - self.regions[index].start) as usize;
        Place { home: Home::Global(index), offset, bytes, host: address as *mut u8 }
    }

    #[inline]
    fn locate_shared(&mut self, thread: usize, access: Access, address: u32, base: u32, bytes: usize) -> Result<Place> {
        let within = |address: u32| (address & ((1 << RANK_SHIFT) - 1)) as usize;
        let (rank, offset, base) = ((address >> RANK_SHIFT) as usize, within(address), within(base));
        let variables = &self.launch.shared;
        let owns = |place: &std::ops::Range<usize>| place.start > 0 && (place.start..=place.end).contains(&base);
        let holder = variables.iter().find(|place| place.start <= offset && offset.saturating_add(bytes) <= place.end);
        let is_own = rank == self.rank(thread);
        let reaches = is_own || (access.space != Space::Shared && rank < self.blocks.len());
        let is_reserved = || {
            self.launch.kernel.uses_reserved
                && LIBRARY_SHARED.start <= offset
                && offset.saturating_add(bytes) <= LIBRARY_SHARED.end
        };
        if !reaches || !(holder.is_some_and(|place| owns(place) || !variables.iter().any(owns)) || is_reserved()) {
            return Err(report::outside_shared(self, thread, access, address, base, bytes));
        }
        Ok(Place { home: Home::Shared(rank), offset, bytes, host: self.blocks[rank].host(offset) })
    }

    /// Looks in the thread's local memory, and then in all that kernels can reach.
    #[inline(never)]
    fn locate_elsewhere(
        &mut self,
        thread: usize,
        access: Access,
        address: u64,
        base: u64,
        bytes: usize,
    ) -> Result<Place> {
        let locals = self.threads[thread].extras.as_ref().map_or(&[][..], |extras| &extras.locals);
        let local_at = |at: u64| locals.iter().find(|local| at.wrapping_sub(local.start) <= local.bytes as u64);
        if let Some(local) = local_at(base).or_else(|| local_at(address)) {
            let offset = address.wrapping_sub(local.start) as usize;
            if offset.saturating_add(bytes) > local.bytes {
                return Err(report::outside(access, bytes, offset as i64, "a local variable", local.bytes));
            }
            return Ok(Place { home: Home::Local, offset, bytes, host: local.host.wrapping_add(offset) });
        }
        if address >> 32 == LOCAL_WINDOW >> 32 {
            let nearest = locals.iter().min_by_key(|local| address.abs_diff(local.start + local.bytes as u64 / 2));
            let (start, size) = nearest.map_or((LOCAL_WINDOW, 0), |local| (local.start, local.bytes));
            return Err(report::outside(access, bytes, address.wrapping_sub(start) as i64, "a local variable", size));
        }
        let region_at = |at: u64| {
            let known = self.regions.iter().filter(|region| region.owns(at)).max_by_key(|region| region.start).cloned();
            known.filter(|region| region.holds(at, 1)).or_else(|| memory::at_or_before(at).filter(|it| it.owns(at)))
        };
        let holder = region_at(address).filter(|region| region.holds(address, bytes));
        let region = match (holder, region_at(base)) {
            (Some(holder), owner) if holder.owns(base) || owner.is_none() || address.abs_diff(base) > FAR => holder,
            (_, owner) => return Err(report::outside_global(self, access, address, owner, bytes)),
        };
        if region.freed.load(Relaxed) {
            let message =
                format!("use after free: {} {} of {} bytes", report::verb(access, bytes), region.what, region.bytes);
            return Err(Error::new(Status::ILLEGAL_ADDRESS, message));
        }
        let is_freed = |known: &Arc<Region>| known.freed.load(Relaxed);
        let known = self.regions.iter().position(|known| known.start == region.start && !is_freed(known));
        // It takes the place of one that was freed, so that the list stays short.
        let index = known.or_else(|| self.regions.iter().position(is_freed)).unwrap_or(self.regions.len());
        if index == self.regions.len() {
            self.regions.push(region);
        } else if known.is_none() {
            self.held.release();
            self.regions[index] = region;
        }
        Ok(self.in_region(index, address, bytes))
    }
}
