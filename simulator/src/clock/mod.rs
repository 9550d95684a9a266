//! Vector clocks, which say what is ordered before what.
//!
//! A clock has a slot for each thread of a cluster, then one for each queue of asynchronous work and each mbarrier. To
//! hold time `t` in a slot is to be ordered after all that its owner did up to `t`. Threads that have synchronised know
//! the same things, so they share one clock, and each keeps only its own time apart.
//!
//! Other clusters get no slots, or clocks would grow with the grid. All that a clock knows of them is a horizon: the
//! time of the latest release to global memory that it has acquired. It follows what any cluster had released by then.
//! That orders too much, and never too little.

mod proxies;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

pub(crate) use self::proxies::{Fence, Fences, Reach};

#[derive(Clone, Debug, Default)]
pub(crate) struct Clock {
    times: Vec<u32>,
    pub horizon: u32,
}

impl Clock {
    #[inline]
    pub fn get(&self, slot: usize) -> u32 {
        self.times.get(slot).copied().unwrap_or(0)
    }

    pub fn advance(&mut self, slot: usize, time: u32) {
        if self.times.len() <= slot {
            self.times.resize(slot + 1, 0);
        }
        self.times[slot] = self.times[slot].max(time);
    }

    /// Learns all that `other` knows.
    pub fn join(&mut self, other: &Self) {
        if self.times.len() < other.times.len() {
            self.times.resize(other.times.len(), 0);
        }
        self.times.iter_mut().zip(&other.times).for_each(|(mine, &theirs)| *mine = theirs.max(*mine));
        self.horizon = self.horizon.max(other.horizon);
    }

    /// Forgets all that `other` does not know.
    pub fn meet(&mut self, other: &Self) {
        self.times.truncate(other.times.len());
        self.times.iter_mut().zip(&other.times).for_each(|(mine, &theirs)| *mine = theirs.min(*mine));
        self.horizon = self.horizon.min(other.horizon);
    }
}

/// What the threads that have arrived somewhere know between them.
#[derive(Default)]
pub(crate) struct Meeting {
    pub clock: Clock,
    /// The clock that was joined last, which the next thread is likely to have too.
    last: Option<Rc<Clock>>,
}

impl Meeting {
    pub fn add(&mut self, clock: &Rc<Clock>, thread: usize, time: u32) {
        if !self.last.as_ref().is_some_and(|last| Rc::ptr_eq(last, clock)) {
            self.clock.join(clock);
            self.last = Some(clock.clone());
        }
        self.clock.advance(thread, time);
    }

    pub fn is_empty(&self) -> bool {
        self.last.is_none()
    }

    pub fn close(&mut self) -> Rc<Clock> {
        Rc::new(std::mem::take(self).clock)
    }
}

/// Remembers the last clock that was derived from another, so that threads that shared the old one share the new one.
pub(crate) struct Memo<K>(Option<(Rc<Clock>, K, Rc<Clock>)>);

impl<K> Default for Memo<K> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K> Memo<K> {
    pub fn update(
        &mut self,
        clock: &mut Rc<Clock>,
        key: K,
        same: fn(&K, &K) -> bool,
        change: impl FnOnce(&mut Clock, &K),
    ) {
        match &self.0 {
            Some((old, known, new)) if Rc::ptr_eq(old, clock) && same(known, &key) => *clock = new.clone(),
            _ => {
                let old = clock.clone();
                change(Rc::make_mut(clock), &key);
                self.0 = Some((old, key, clock.clone()));
            }
        }
    }
}

/// How many flags in global memory are told apart. Two that share a bucket order more than they should.
const FLAGS: usize = 4093;

/// The time that the clusters of one worker share.
pub(crate) struct Timeline {
    /// The latest time that any thread has had.
    now: Cell<u32>,
    /// The earliest time that a thread may move to: later than every horizon.
    floor: Cell<u32>,
    flags: RefCell<Vec<Flag>>,
    /// All that each cluster has released to global memory.
    published: RefCell<BTreeMap<usize, Rc<RefCell<Meeting>>>>,
    /// The horizon from which each asynchronous operation is known to have ended, by cluster, thread and number.
    ends: RefCell<HashMap<(usize, usize, u32), u32>>,
    /// Each cluster's proxy fences for global memory.
    fences: RefCell<BTreeMap<usize, Fences>>,
}

#[derive(Clone, Copy, Default)]
struct Flag {
    /// That of the last release to it, or zero.
    horizon: u32,
    /// The cluster that has made all those releases, if there is one.
    owner: Option<usize>,
}

impl Timeline {
    pub fn new() -> Self {
        let (flags, published, ends, fences) = Default::default();
        Self { now: Cell::new(1), floor: Cell::new(1), flags, published, ends, fences }
    }

    /// Where a cluster notes what it releases to global memory. That outlives the cluster.
    pub fn publisher(&self, cluster: usize) -> Rc<RefCell<Meeting>> {
        self.published.borrow_mut().entry(cluster).or_default().clone()
    }

    /// The latest time of a thread that its cluster has released to global memory.
    pub fn published(&self, cluster: usize, thread: usize) -> u32 {
        self.published.borrow().get(&cluster).map_or(0, |meeting| meeting.borrow().clock.get(thread))
    }

    /// Has the release that was just made cover the end of an operation.
    pub fn note_end(&self, cluster: usize, thread: usize, number: u32) {
        self.ends.borrow_mut().insert((cluster, thread, number), self.now.get());
    }

    pub fn end_of(&self, cluster: usize, thread: usize, number: u32) -> Option<u32> {
        self.ends.borrow().get(&(cluster, thread, number)).copied()
    }

    pub fn add_fence(&self, cluster: usize, thread: usize, fence: Fence) {
        self.fences.borrow_mut().entry(cluster).or_default().add(thread, fence);
    }

    /// Whether the fences of some cluster pass `test`. Those of `likely` are tried first.
    pub fn any_fences(&self, likely: usize, test: impl Fn(usize, &Fences) -> bool) -> bool {
        let all = self.fences.borrow();
        all.get_key_value(&likely).into_iter().chain(all.iter()).any(|(&cluster, fences)| test(cluster, fences))
    }

    /// The time that a thread moves to from `time`, once it has released that.
    pub fn after(&self, time: u32) -> u32 {
        let next = time.saturating_add(1).max(self.floor.get());
        self.now.set(self.now.get().max(next));
        next
    }

    pub fn release(&self, offset: usize, cluster: usize) {
        let mut flags = self.flags.borrow_mut();
        flags.resize(FLAGS, Flag::default());
        let flag = &mut flags[offset % FLAGS];
        let owner = Some(cluster).filter(|_| flag.horizon == 0 || flag.owner == Some(cluster));
        *flag = Flag { horizon: self.now.get(), owner };
        self.floor.set(self.now.get().saturating_add(1));
    }

    /// A flag's horizon, and whether any cluster but this one has released to it.
    pub fn acquire(&self, offset: usize, cluster: usize) -> (u32, bool) {
        let Flag { horizon, owner } = self.flags.borrow().get(offset % FLAGS).copied().unwrap_or_default();
        (horizon, horizon > 0 && owner != Some(cluster))
    }
}
