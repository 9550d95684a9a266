//! One launch: what all its clusters share, and how they are spread over the host's cores.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use mosaic_abi::artifact::KernelInfo;
use mosaic_abi::sim::Site;
use mosaic_abi::{Dim3, Error, Grid, Result, Status, regions};
use mosaic_process::{interrupt, lock};

use super::memory::Region;
use super::module::{Kernel, Module};
use super::patterns::Patterns;
use super::shadow::Packing;
use super::streams::Operation;
use super::{SimOptions, watch};

/// As on an H100.
pub const MULTIPROCESSORS: usize = 132;
/// The start of a block's shared memory belongs to the system.
pub(crate) const RESERVED_SHARED: usize = 1024;
/// The part of that which cooperative groups use. It starts as zeros.
pub(crate) const LIBRARY_SHARED: Range<usize> = 256..RESERVED_SHARED - 128;
/// What a wgmma descriptor can address.
const SHARED_ADDRESSES: usize = 256 << 10;

/// How many of a kernel's threads one multiprocessor holds. Each quarter of it has 16,384 registers, which warps take
/// 256 at a time.
pub fn resident_threads(kernel: &KernelInfo) -> usize {
    let registers = kernel.resources.map_or(0, |resources| resources.registers).max(1).next_multiple_of(8);
    (16_384 / (32 * registers) * 4 * 32).min(2048)
}

/// The index with these sizes that comes `linear`th when x moves fastest.
#[inline]
pub(crate) fn unflatten(linear: usize, Dim3([x, y, _]): Dim3) -> [usize; 3] {
    if linear < x { [linear, 0, 0] } else { [linear % x, linear / x % y, linear / x / y] }
}

/// A launch that is ready to run.
pub struct Launch<'a> {
    pub(crate) module: &'a Module,
    pub(crate) kernel: &'a Kernel,
    pub(crate) grid: Grid,
    /// The address of each parameter.
    pub(crate) params: &'a [usize],
    pub(crate) options: SimOptions,
    pub(crate) output: &'a Mutex<Vec<u8>>,
    pub(crate) patterns: &'a Patterns,
    /// Where the kernel records its regions, or zero. Those stores are not the source's, and are not counted.
    pub(crate) region_buffer: usize,
    /// Blocks in a cluster, and clusters in the grid.
    pub(crate) cluster: Dim3,
    pub(crate) clusters: Dim3,
    pub(crate) block_threads: usize,
    /// The addresses of each of the module's shared variables; empty for those that the kernel does not use.
    pub(crate) shared: Vec<Range<usize>>,
    /// The module's variables, and the parameters that are memory.
    pub(crate) regions: Vec<Arc<Region>>,
    pub(crate) packing: Packing,
    /// Its place among all launches and copies, once it runs.
    pub(crate) operation: Arc<Operation>,
    /// What the driver gives a cooperative grid for its barrier: a size, and a counter.
    pub(crate) workspace: Option<Box<[AtomicU64; 8]>>,
    /// How many clusters the GPU holds at once.
    pub(crate) resident: usize,
    started: AtomicUsize,
    /// The failure of the cluster that started first among those that failed, and that cluster's turn.
    pub(crate) failure: Mutex<Option<Error>>,
    failed_turn: AtomicUsize,
    /// How many threads help the one that launched.
    pub(crate) helpers: AtomicUsize,
    pub(crate) is_interrupted: AtomicBool,
}

impl<'a> Launch<'a> {
    /// Fails if the GPU could not hold it. What the kernel prints goes to `output`, and what its accesses cost to `patterns`.
    ///
    /// # Safety
    /// `kernel` is one of the module's, and `params` has the address of each of its parameters.
    pub unsafe fn new(
        module: &'a Module,
        kernel: &'a Kernel,
        grid: &Grid,
        params: &'a [usize],
        options: SimOptions,
        output: &'a Mutex<Vec<u8>>,
        patterns: &'a Patterns,
    ) -> Result<Self> {
        let cluster = grid.cluster.unwrap_or(1.into());
        let clusters = Dim3(std::array::from_fn(|axis| grid.blocks.0[axis] / cluster.0[axis]));
        let block_threads = grid.threads.count();
        let by_memory = (228 << 10) / (module.static_shared_bytes(kernel) + grid.shared_bytes + RESERVED_SHARED);
        let by_threads = resident_threads(&kernel.info) / block_threads.next_multiple_of(32);
        let blocks = by_memory.min(by_threads).clamp(1, 32) * MULTIPROCESSORS;
        if grid.cooperative && grid.blocks.count() > blocks {
            let message = format!("a cooperative grid of {} blocks is over the limit of {blocks}", grid.blocks.count());
            return Err(Error::new(Status::COOPERATIVE_LAUNCH_TOO_LARGE, message));
        }
        let by_value = params.iter().zip(&kernel.params).filter(|&(_, &bytes)| bytes > 0);
        let by_value = by_value.map(|(&at, &bytes)| Arc::new(Region::new(at as u64, bytes, "a parameter".into())));
        let workspace: Option<Box<[AtomicU64; 8]>> = grid.cooperative.then(Box::default);
        let of_driver =
            workspace.as_ref().map(|words| Region::new(words.as_ptr() as u64, 64, "the grid's workspace".into()));
        let hidden = params.iter().rev().nth(size_of::<regions::Params>() / 8 - 1);
        // SAFETY: each of `params` is the address of a parameter, and this one is a word.
        let region_buffer =
            hidden.filter(|_| !kernel.info.regions.is_empty()).map_or(0, |&at| unsafe { *(at as *const usize) });
        Ok(Self {
            module,
            kernel,
            grid: *grid,
            params,
            options,
            output,
            patterns,
            region_buffer,
            cluster,
            clusters,
            block_threads,
            shared: place_shared(module, kernel, grid.shared_bytes.saturating_sub(kernel.moved_shared_bytes)),
            regions: by_value.chain(module.globals.iter().cloned()).chain(of_driver.map(Arc::new)).collect(),
            packing: Packing::new(block_threads * cluster.count(), clusters.count(), module.code.sites.len()),
            operation: Arc::default(),
            workspace,
            resident: blocks / cluster.count(),
            started: AtomicUsize::new(0),
            failure: Mutex::new(None),
            failed_turn: AtomicUsize::new(usize::MAX),
            helpers: AtomicUsize::new(0),
            is_interrupted: AtomicBool::new(false),
        })
    }

    pub(crate) fn site(&self, site: u32) -> &'a Site {
        &self.module.code.sites[site as usize]
    }

    /// The index in the grid of the block with this rank in this cluster.
    pub(crate) fn block_index(&self, cluster: usize, rank: usize) -> [usize; 3] {
        let (outer, inner) = (unflatten(cluster, self.clusters), unflatten(rank, self.cluster));
        std::array::from_fn(|axis| outer[axis] * self.cluster.0[axis] + inner[axis])
    }

    /// The turn and the index of the next cluster, unless `limit` have started or one has failed.
    pub(crate) fn next_cluster(&self, limit: usize) -> Option<(usize, usize)> {
        let count = self.clusters.count();
        let advance = |turn: usize| (turn < count.min(limit) && !self.is_cut_off(turn)).then_some(turn + 1);
        let turn = self.started.fetch_update(Relaxed, Relaxed, advance).ok()?;
        if self.options.seed == 0 {
            return Some((turn, turn));
        }
        // A kernel may wait for the blocks before it, so the order changes only among those that fit at once.
        let first = turn - turn % self.resident;
        let (wave, turn_in_wave) = (self.resident.min(count - first), turn - first);
        let rotated = (turn_in_wave + (self.options.seed / 2 % wave as u64) as usize) % wave;
        Some((turn, first + if self.options.seed % 2 == 1 { wave - 1 - rotated } else { rotated }))
    }

    /// Whether a cluster with an earlier turn has failed.
    pub(crate) fn is_cut_off(&self, turn: usize) -> bool {
        self.failed_turn.load(Relaxed) < turn
    }

    pub(crate) fn fail(&self, turn: usize, error: Error) {
        let mut failure = lock(&self.failure);
        if self.failed_turn.fetch_min(turn, Relaxed) > turn {
            *failure = Some(error.with_kernel(&self.kernel.info.name));
        }
    }

    /// Fails if a worker must stop, whatever its clusters are doing.
    pub(crate) fn look_around(&self) -> Result<()> {
        if self.is_interrupted.load(Relaxed) || interrupt::check().is_err() {
            self.is_interrupted.store(true, Relaxed);
            return Err(Error::interrupted(interrupt::Interrupted));
        }
        watch::check_room(self.helpers.load(Relaxed))
    }
}

/// Gives each variable its addresses, with the dynamic memory last and, where there is room, a gap after each.
fn place_shared(module: &Module, kernel: &Kernel, dynamic_bytes: usize) -> Vec<Range<usize>> {
    let variables = &module.code.shared;
    let place = |gap: usize| {
        let mut places = vec![0..0; variables.len()];
        let mut end = RESERVED_SHARED;
        for &index in kernel.shared.iter().filter(|&&index| variables[index].bytes > 0) {
            let variable = &variables[index];
            let start = end.next_multiple_of(variable.align.max(1));
            places[index] = start..start + variable.bytes;
            end = start + variable.bytes + gap;
        }
        let start = end.next_multiple_of(1024);
        for &index in kernel.shared.iter().filter(|&&index| variables[index].bytes == 0) {
            places[index] = start..start + dynamic_bytes;
        }
        (places, start + dynamic_bytes)
    };
    Some(place(128)).filter(|&(_, end)| end <= SHARED_ADDRESSES).unwrap_or_else(|| place(0)).0
}
