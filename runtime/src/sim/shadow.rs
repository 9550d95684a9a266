//! Shadow memory: for each piece of memory, its last write and a few of the accesses since.

/// The record of one access: three flags, then its time, site, cluster and thread as a [`Packing`] lays them out. The
/// time of an asynchronous access is the number of the operation among those that its thread has issued.
pub(super) type Stamp = u64;

pub(super) const WRITE: Stamp = 1 << 63;
pub(super) const ATOMIC: Stamp = 1 << 62;
pub(super) const ASYNC: Stamp = 1 << 61;
const FLAGS: Stamp = WRITE | ATOMIC | ASYNC;

/// The widths of a stamp's fields, which each launch fits to its sizes. Times that do not fit stay at the largest that
/// does, and so look older than they are.
#[derive(Clone, Copy)]
pub(super) struct Packing {
    cluster_shift: u32,
    site_shift: u32,
    time_shift: u32,
    pub max_time: u32,
}

fn low_bits(value: u64, bits: u32) -> u64 {
    value & ((1 << bits) - 1)
}

impl Packing {
    pub fn new(threads: usize, clusters: usize, sites: usize) -> Self {
        let bits = |count: usize| usize::BITS - count.saturating_sub(1).leading_zeros();
        let site_shift = (bits(threads) + bits(clusters)).min(56 - bits(sites));
        let time_shift = site_shift + bits(sites);
        let max_time = low_bits(u64::MAX, (61 - time_shift).min(31)) as u32;
        Self { cluster_shift: bits(threads), site_shift, time_shift, max_time }
    }

    /// The bits that all stamps of a cluster share.
    pub fn origin(self, cluster: usize) -> Stamp {
        low_bits((cluster as u64) << self.cluster_shift, self.site_shift)
    }

    #[inline]
    pub fn pack(self, flags: Stamp, origin: Stamp, thread: usize, site: u32, time: u32) -> Stamp {
        let (site, time) = (u64::from(site) << self.site_shift, u64::from(time.min(self.max_time)) << self.time_shift);
        flags | origin | thread as u64 | site | time
    }

    #[inline]
    pub fn thread(self, stamp: Stamp) -> usize {
        low_bits(stamp, self.cluster_shift) as usize
    }

    #[inline]
    pub fn cluster(self, stamp: Stamp) -> usize {
        (low_bits(stamp, self.site_shift) >> self.cluster_shift) as usize
    }

    pub fn site(self, stamp: Stamp) -> u32 {
        (low_bits(stamp, self.time_shift) >> self.site_shift) as u32
    }

    #[inline]
    pub fn time(self, stamp: Stamp) -> u32 {
        ((stamp & !FLAGS) >> self.time_shift) as u32
    }
}

/// The bytes that a page describes.
pub(super) const PAGE: usize = 1024;

/// What the check of an access needs to know about it.
pub(super) trait Judge {
    fn stamp(&self) -> Stamp;
    /// Whether an earlier access is ordered before this one.
    fn follows(&self, earlier: Stamp) -> bool;
    /// Sees the last write, or zero, of memory that the access reads.
    fn reads(&mut self, write: Stamp, offset: usize);
    /// Chooses the record to give up when a cell is full. Different warps should choose differently.
    fn victim(&self) -> usize;
}

/// A cell holds the last plain write, then `N - 1` reads and atomic writes. Cells start at 16 bytes, and split when a
/// narrower access comes.
#[derive(Clone, Default)]
pub(super) struct Page<const N: usize> {
    shift: u32,
    cells: Vec<[Stamp; N]>,
}

impl<const N: usize> Page<N> {
    pub fn clear(&mut self) {
        self.cells.clear();
    }

    #[cold]
    fn refine(&mut self, shift: u32) {
        if self.cells.is_empty() {
            self.cells.resize(PAGE >> shift, [0; N]);
        } else {
            self.cells = (0..PAGE >> shift).map(|index| self.cells[index >> (self.shift - shift)]).collect();
        }
        self.shift = shift;
    }

    /// Records an access to `bytes` bytes from `offset`, which lie in one page. Fails with an access that it races with,
    /// and the offset of the first byte that they share.
    #[inline]
    pub fn visit(&mut self, offset: usize, bytes: usize, judge: &mut impl Judge) -> Result<(), (Stamp, usize)> {
        let needed = (offset | bytes | 16).trailing_zeros();
        if self.cells.is_empty() || needed < self.shift {
            self.refine(needed);
        }
        let cells = &mut self.cells[(offset % PAGE) >> self.shift..][..bytes >> self.shift];
        let mut last = None;
        for (index, cell) in cells.iter_mut().enumerate() {
            // Large copies meet long runs of equal cells.
            match last {
                Some((before, after)) if before == *cell => *cell = after,
                _ => {
                    let (before, at) = (*cell, offset + (index << self.shift));
                    update(cell, judge, at).map_err(|other| (other, at))?;
                    last = Some((before, *cell));
                }
            }
        }
        Ok(())
    }
}

#[inline]
fn update<const N: usize>(cell: &mut [Stamp; N], judge: &mut impl Judge, offset: usize) -> Result<(), Stamp> {
    let stamp = judge.stamp();
    if cell[0] != 0 && !judge.follows(cell[0]) {
        return Err(cell[0]);
    }
    judge.reads(cell[0], offset);
    let mut free = None;
    for (index, &other) in cell.iter().enumerate().skip(1) {
        if other == 0 {
            free = free.or(Some(index));
            break;
        }
        let conflicts = (stamp | other) & WRITE != 0 && stamp & other & ATOMIC == 0;
        if conflicts && !judge.follows(other) {
            return Err(other);
        }
        // Whatever races with the older access races with this one too.
        if free.is_none() && (stamp ^ other) & (WRITE | ATOMIC) == 0 && judge.follows(other) {
            free = Some(index);
        }
    }
    if stamp & (WRITE | ATOMIC) == WRITE {
        *cell = [0; N];
        cell[0] = stamp;
    } else {
        cell[free.unwrap_or_else(|| 2 + judge.victim() % (N - 2))] = stamp;
        if stamp & WRITE != 0 && cell[0] == 0 {
            // A write at time zero, which all follow: it says only that the memory is initialised.
            cell[0] = WRITE;
        }
    }
    Ok(())
}
