//! Shadow memory: for each piece of memory, its last write and a few of the accesses since.

use std::ops::Range;

/// The record of one access: three flags, then its time, site, cluster and thread as a [`Packing`] lays them out. The
/// time of an asynchronous access is the number of the operation among those that its thread has issued.
pub(crate) type Stamp = u64;

pub(crate) const WRITE: Stamp = 1 << 63;
pub(crate) const ATOMIC: Stamp = 1 << 62;
pub(crate) const ASYNC: Stamp = 1 << 61;
const FLAGS: Stamp = WRITE | ATOMIC | ASYNC;

/// The widths of a stamp's fields, which each launch fits to its sizes. Times that do not fit stay at the largest that
/// does, and so look older than they are.
#[derive(Clone, Copy)]
pub(crate) struct Packing {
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

    /// The bits that say who made an access, and whether it was a plain one.
    #[inline]
    pub fn identity(self) -> Stamp {
        ATOMIC | ASYNC | low_bits(u64::MAX, self.site_shift)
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
pub(crate) const PAGE: usize = 1024;

/// What the check of an access needs to know about it.
pub(crate) trait Judge {
    fn stamp(&self) -> Stamp;
    /// Whether an earlier access is ordered before this one.
    fn follows(&self, earlier: Stamp) -> bool;
    /// The same, with the proxy fence that the two need if one of them writes.
    fn may_follow(&self, earlier: Stamp) -> bool;
    /// Whether this access and an earlier one, both atomic, are each in the other's scope.
    fn shares_scope(&self, earlier: Stamp) -> bool;
    /// Hears that nothing has written the memory at `offset`.
    fn reads_unwritten(&mut self, offset: usize);
    /// Whether it is a store that may race with this plain one, so long as it leaves these bytes as they are.
    fn repeats(&mut self, store: Stamp, bytes: Range<usize>) -> bool;
    /// A number for the warp that made an access. The warps of one block differ in its low five bits.
    fn warp(&self, stamp: Stamp) -> usize;
}

/// One access of each warp, among those that a full cell has no room for.
type Crowd = Option<Box<[Stamp; 32]>>;

/// A cell holds the last plain write, then `N - 1` reads and atomic writes. Cells start at 16 bytes, and split when a
/// narrower access comes. When one is full, a record is given up, unless the page keeps `CROWDS`.
#[derive(Clone, Default)]
pub(crate) struct Page<const N: usize, const CROWDS: bool> {
    shift: u32,
    cells: Vec<[Stamp; N]>,
    /// Empty, or one for each cell.
    crowds: Vec<Crowd>,
    /// Empty, or for each cell the stores that wrote the same bytes as its last one, and are not ordered before that.
    twins: Vec<Vec<Stamp>>,
}

/// A cell forgets half of its twins when it has this many.
const MOST_TWINS: usize = 1 << 16;

/// Many warps read the same shared memory, and it matters which of them a writer has waited for.
pub(crate) type SharedPage = Page<5, true>;
/// The shadow of global memory is as large as the buffers, so it is kept lean.
pub(crate) type GlobalPage = Page<3, false>;

impl<const N: usize, const CROWDS: bool> Page<N, CROWDS> {
    pub fn clear(&mut self) {
        self.cells.clear();
        self.crowds.clear();
        self.twins.clear();
    }

    /// Gives each access that it holds, with the start and the end of its cell.
    pub fn for_each_stamp(&self, mut take: impl FnMut(Stamp, usize, usize)) {
        for (index, cell) in self.cells.iter().enumerate() {
            let stamps = cell.iter().filter(|&&stamp| stamp != 0 && stamp != WRITE);
            stamps.for_each(|&stamp| take(stamp, index << self.shift, (index + 1) << self.shift));
        }
    }

    #[cold]
    fn refine(&mut self, shift: u32) {
        fn split<T: Clone>(items: &[T], by: u32) -> Vec<T> {
            (0..items.len() << by).map(|index| items[index >> by].clone()).collect()
        }
        if self.cells.is_empty() {
            self.cells.resize(PAGE >> shift, [0; N]);
        } else {
            let by = self.shift - shift;
            (self.cells, self.crowds, self.twins) =
                (split(&self.cells, by), split(&self.crowds, by), split(&self.twins, by));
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
        let mut before = [0; N];
        for step in 0..bytes >> self.shift {
            let (index, at) = (((offset % PAGE) >> self.shift) + step, offset + (step << self.shift));
            // Large copies meet long runs of equal cells.
            if step > 0 && self.cells[index] == before && self.crowds.is_empty() && self.twins.is_empty() {
                self.cells[index] = self.cells[index - 1];
            } else {
                before = self.cells[index];
                self.update(index, judge, at).map_err(|other| (other, at))?;
            }
        }
        Ok(())
    }

    /// Records a plain access to exactly one cell, if that has only the same thread's plain accesses, and says whether
    /// it did. Stamps of one thread agree in the bits of `identity`.
    #[inline(always)]
    pub fn visit_alone(&mut self, offset: usize, bytes: usize, stamp: Stamp, identity: Stamp) -> bool {
        let is_whole = bytes == 1 << self.shift && offset & (bytes - 1) == 0;
        let is_own = |other: Stamp| other == 0 || (other ^ stamp) & identity == 0;
        match self.cells.get_mut(offset >> self.shift) {
            Some(cell) if is_whole && is_own(cell[0]) && is_own(cell[1]) && cell[2] == 0 && self.twins.is_empty() => {
                (cell[0], cell[1]) = if stamp & WRITE == 0 { (cell[0], stamp) } else { (stamp, 0) };
                true
            }
            _ => false,
        }
    }

    /// Checks an access against a cell's last store and its twins. A read may follow any of them, and a write must
    /// follow all. Says whether the access has become one more of them.
    #[cold]
    fn meet_twins(&mut self, index: usize, judge: &mut impl Judge, offset: usize) -> Result<bool, Stamp> {
        let (stamp, cell) = (judge.stamp(), &mut self.cells[index]);
        let twins = self.twins.get(index).map_or(&[][..], Vec::as_slice);
        let mut stores = std::iter::once(cell[0]).chain(twins.iter().rev().copied());
        if stamp & WRITE == 0 {
            return if stores.any(|store| judge.may_follow(store)) { Ok(false) } else { Err(cell[0]) };
        }
        let Some(racing) = stores.find(|&store| !judge.may_follow(store)) else {
            self.twins.get_mut(index).into_iter().filter(|_| stamp & ATOMIC == 0).for_each(Vec::clear);
            return Ok(false);
        };
        let crowd = self.crowds.get(index).into_iter().flatten().flat_map(|crowd| crowd.iter());
        let is_unchanged = cell[1..].iter().chain(crowd).all(|&other| other & WRITE == 0);
        if racing & ASYNC != 0 || !is_unchanged || !judge.repeats(racing, offset..offset + (1 << self.shift)) {
            return Err(racing);
        }
        // The reads since the first of these stores see the same bytes either way, so they stay as they are.
        let last = std::mem::replace(&mut cell[0], stamp);
        self.twins.resize_with(self.cells.len(), Vec::new);
        let twins = &mut self.twins[index];
        twins.extend(Some(last).filter(|&last| !judge.follows(last)));
        if twins.len() == MOST_TWINS {
            twins.drain(1..MOST_TWINS / 2);
        }
        Ok(true)
    }

    #[inline]
    fn update(&mut self, index: usize, judge: &mut impl Judge, offset: usize) -> Result<(), Stamp> {
        let (last, has_twins) = (self.cells[index][0], self.twins.get(index).is_some_and(|twins| !twins.is_empty()));
        if last == 0 {
            judge.reads_unwritten(offset);
        } else if (has_twins || !judge.may_follow(last)) && self.meet_twins(index, judge, offset)? {
            return Ok(());
        }
        let (stamp, cell) = (judge.stamp(), &mut self.cells[index]);
        let are_atomic = |other: Stamp| stamp & other & ATOMIC != 0 && judge.shares_scope(other);
        let conflicts = |other: Stamp| (stamp | other) & WRITE != 0 && !are_atomic(other);
        let races = |other: Stamp| conflicts(other) && !judge.may_follow(other);
        let mut free = None;
        for (slot, &other) in cell.iter().enumerate().skip(1) {
            if other == 0 {
                free = free.or(Some(slot));
                break;
            }
            if races(other) {
                return Err(other);
            }
            // Whatever races with the older access races with this one too.
            if free.is_none() && (stamp ^ other) & FLAGS == 0 && judge.follows(other) {
                free = Some(slot);
            }
        }
        let overwrites = stamp & (WRITE | ATOMIC) == WRITE;
        if let Some(crowd) = self.crowds.get_mut(index).filter(|_| CROWDS && stamp & WRITE != 0) {
            crowd.iter().flat_map(|crowd| **crowd).find(|&other| other != 0 && races(other)).map_or(Ok(()), Err)?;
            crowd.take_if(|_| overwrites);
        }
        if overwrites {
            *cell = [0; N];
            cell[0] = stamp;
            return Ok(());
        }
        if stamp & WRITE != 0 && cell[0] == 0 {
            // A write at time zero, which all follow: it says only that the memory is initialised.
            cell[0] = WRITE;
        }
        let evicted = std::mem::replace(&mut cell[free.unwrap_or(N - 1)], stamp);
        if CROWDS && free.is_none() && judge.warp(evicted) != judge.warp(stamp) {
            self.crowds.resize(self.cells.len(), None);
            self.crowds[index].get_or_insert_default()[judge.warp(evicted) % 32] = evicted;
        }
        Ok(())
    }
}
