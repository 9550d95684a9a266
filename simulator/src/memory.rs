//! The memory that kernels can reach. Like a GPU's primary context, it is one for the whole process.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};
use mosaic_abi::backend::Space;
use mosaic_abi::{Error, Result, Status};
use mosaic_process::PerProcess;
use mosaic_process::lock;

use super::shadow::PAGE;
use super::streams::footprints::{Copied, PageState};
use super::watch;

/// The size of the GPU's memory.
pub const CAPACITY: usize = 80 << 30;
/// The heap from which kernels allocate, in pieces of at least 16 bytes.
const HEAP_BYTES: usize = 8 << 20;
/// Addresses after each allocation that belong to no other.
const GAP: usize = 4096;
/// How many freed allocations keep their addresses, so that a use of one is known for what it is.
const QUARANTINE: usize = 1024;
/// New memory is filled with this, so that a program cannot rely on zeros. It is a NaN in every float type.
pub(crate) const GARBAGE: u8 = 0xff;
/// How much of an allocation is filled. The rest takes no memory until it is used.
const FILLED: usize = 16 << 20;

const DEVICE_BUFFER: &str = "a device buffer";

/// A page of shadow memory that all workers share.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Shadow {
    pub page: Mutex<PageState>,
    /// The last launch in which a worker had to wait for it.
    pub contended_in: AtomicU64,
}

/// An allocation, a registered range of host memory, or a variable of a module.
pub(crate) struct Region {
    pub start: u64,
    pub bytes: usize,
    /// What a report calls it.
    pub what: String,
    pub freed: AtomicBool,
    /// The copies that may still be running.
    pub copies: Mutex<Vec<Copied>>,
    /// The child of a fork starts anew, since threads that it lacks may have held pages.
    shadow: PerProcess<Vec<OnceLock<Vec<Shadow>>>>,
    mapping: Option<MmapMut>,
}

/// Shadow pages are made this many at a time, when one is first touched.
const CHUNK: usize = 256;

impl Region {
    pub fn new(start: u64, bytes: usize, what: String) -> Self {
        let (freed, copies) = Default::default();
        Self { start, bytes, what, freed, copies, shadow: PerProcess::new(), mapping: None }
    }

    /// Whether a pointer into it may hold `address`, which includes the address of its end.
    #[inline]
    pub fn owns(&self, address: u64) -> bool {
        address.wrapping_sub(self.start) <= self.bytes as u64
    }

    #[inline]
    pub fn holds(&self, address: u64, bytes: usize) -> bool {
        self.owns(address) && bytes as u64 <= self.start + self.bytes as u64 - address
    }

    /// The shadow of the page that holds `offset`.
    #[inline]
    pub fn page(&self, offset: usize) -> &Shadow {
        let pages = self.bytes.div_ceil(PAGE).min(CHUNK);
        &self.chunk(offset).get_or_init(|| (0..pages).map(|_| <_>::default()).collect())[offset / PAGE % CHUNK]
    }

    /// The same, unless no kernel has been near it.
    pub fn touched_page(&self, offset: usize) -> Option<&Shadow> {
        self.chunk(offset).get()?.get(offset / PAGE % CHUNK)
    }

    #[inline]
    fn chunk(&self, offset: usize) -> &OnceLock<Vec<Shadow>> {
        let chunks = || (0..self.bytes.div_ceil(PAGE * CHUNK)).map(|_| OnceLock::new()).collect();
        &self.shadow.get_or_make(chunks)[offset / PAGE / CHUNK]
    }
}

struct Map {
    regions: BTreeMap<u64, Arc<Region>>,
    /// The starts of the freed regions, oldest first.
    freed: VecDeque<u64>,
    used: usize,
    quarantined: usize,
    /// What each allocation from the heap takes of it, and their sum.
    heap: BTreeMap<u64, usize>,
    heap_used: usize,
}

static MAP: Mutex<Map> = Mutex::new(Map {
    regions: BTreeMap::new(),
    freed: VecDeque::new(),
    used: 0,
    quarantined: 0,
    heap: BTreeMap::new(),
    heap_used: 0,
});

/// The last region that starts at or before `address`.
pub(crate) fn at_or_before(address: u64) -> Option<Arc<Region>> {
    lock(&MAP).regions.range(..=address).next_back().map(|(_, region)| region.clone())
}

/// Whether kernels can reach the address.
pub fn is_reachable(address: u64) -> bool {
    at_or_before(address).is_some_and(|region| region.holds(address, 1))
}

/// Whether the address is in the GPU's own memory.
pub fn is_on_device(address: u64) -> bool {
    at_or_before(address).is_some_and(|region| region.holds(address, 1) && region.what == DEVICE_BUFFER)
}

/// Allocates memory that kernels can reach, and gives its address.
pub fn alloc(space: Space, bytes: usize) -> Result<u64> {
    let attempt = || alloc_in(&mut lock(&MAP), space, bytes);
    attempt().or_else(|error| {
        if error.status() != Status::HOST_OUT_OF_MEMORY {
            return Err(error);
        }
        watch::give_back_reserves();
        attempt()
    })
}

/// Unmaps the allocations that were freed.
pub(crate) fn end_quarantine() {
    lock(&MAP).forget_freed_while(|_| true);
}

impl Map {
    fn forget_freed_while(&mut self, is_too_much: impl Fn(&Self) -> bool) {
        while is_too_much(self)
            && let Some(oldest) = self.freed.pop_front()
        {
            self.quarantined -= self.regions.remove(&oldest).map_or(0, |region| region.bytes);
        }
    }
}

pub(crate) fn alloc_from_heap(bytes: usize) -> Option<u64> {
    let mut map = lock(&MAP);
    let taken = bytes.max(1).checked_next_multiple_of(16).filter(|&taken| taken <= HEAP_BYTES - map.heap_used)?;
    let start = alloc_in(&mut map, Space::Device, bytes).ok()?;
    map.heap.insert(start, taken);
    map.heap_used += taken;
    Some(start)
}

fn alloc_in(map: &mut Map, space: Space, bytes: usize) -> Result<u64> {
    let left = CAPACITY - map.used;
    if bytes > left {
        return Err(Error::new(Status::OUT_OF_MEMORY, format!("the simulated GPU has {left} bytes free")));
    }
    let mapped = MmapOptions::new().len(bytes + GAP).no_reserve_swap().map_anon();
    let mut mapping = mapped.map_err(|error| Error::new(Status::HOST_OUT_OF_MEMORY, error.to_string()))?;
    let start = mapping.as_mut_ptr() as u64;
    mapping[..bytes.min(FILLED)].fill(GARBAGE);
    let what = match space {
        Space::Device => DEVICE_BUFFER,
        Space::Pinned => "a pinned buffer",
        Space::Managed => "a managed buffer",
    };
    map.regions.insert(start, Arc::new(Region { mapping: Some(mapping), ..Region::new(start, bytes, what.into()) }));
    map.used += bytes;
    Ok(start)
}

/// Frees an allocation. Later accesses of kernels to it are reported.
///
/// # Safety
/// The host does not touch it again.
pub unsafe fn free(address: u64) -> Result<()> {
    let mut map = lock(&MAP);
    let Some(region) = map.regions.get_mut(&address).filter(|it| it.mapping.is_some() && !it.freed.swap(true, Relaxed))
    else {
        return Err(Error::new(Status::INVALID_VALUE, format!("{address:#x} is not the start of an allocation")));
    };
    if let Some(Region { shadow, mapping: Some(mapping), .. }) = Arc::get_mut(region) {
        *shadow = PerProcess::new();
        // SAFETY: nothing reads the contents again. If the advice fails, the pages stay until the quarantine ends.
        let _ = unsafe { mapping.unchecked_advise(UncheckedAdvice::DontNeed) };
    }
    let bytes = region.bytes;
    map.used -= bytes;
    map.heap_used -= map.heap.remove(&address).unwrap_or(0);
    map.quarantined += bytes;
    map.freed.push_back(address);
    map.forget_freed_while(|map| map.freed.len() > QUARANTINE || map.quarantined > CAPACITY);
    Ok(())
}

/// Lets kernels reach host memory.
///
/// # Safety
/// The range stays allocated until it is unregistered.
pub unsafe fn register(address: u64, bytes: usize) -> Result<()> {
    let mut map = lock(&MAP);
    let end = address.saturating_add(bytes as u64);
    if map.regions.range(..end).next_back().is_some_and(|(start, region)| start + region.bytes as u64 > address) {
        return Err(Error::new(Status::HOST_MEMORY_ALREADY_REGISTERED, "kernels can reach part of the range already"));
    }
    map.regions.insert(address, Arc::new(Region::new(address, bytes, "a registered host buffer".into())));
    Ok(())
}

/// Undoes [`register`].
pub fn unregister(address: u64) -> Result<()> {
    let mut map = lock(&MAP);
    if map.regions.get(&address).is_none_or(|region| region.mapping.is_some()) {
        return Err(Error::new(Status::HOST_MEMORY_NOT_REGISTERED, format!("nothing is registered at {address:#x}")));
    }
    map.regions.remove(&address);
    Ok(())
}

/// Fails if a copy or a fill starts in one of our allocations and does not stay in it.
pub fn check_transfer(address: u64, bytes: usize) -> Result<()> {
    let ours = |region: &Arc<Region>| region.mapping.is_some() && address - region.start < (region.bytes + GAP) as u64;
    let message = match at_or_before(address).filter(ours) {
        Some(region) if region.freed.load(Relaxed) => format!("use after free of {}", region.what),
        Some(region) if !region.holds(address, bytes) => {
            let (offset, Region { what, bytes: size, .. }) = (address - region.start, &*region);
            format!("{bytes} bytes at offset {offset} are out of bounds of {what} of {size} bytes")
        }
        _ => return Ok(()),
    };
    Err(Error::new(Status::INVALID_VALUE, message))
}
