//! The state of a running cluster. Threads are numbered through all its blocks.

mod held;
mod neighbours;
mod ordering;
mod repeats;
mod tally;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use mosaic_abi::{Error, Result};

use self::held::Held;
use self::neighbours::Neighbours;
pub(crate) use self::neighbours::conflicts;
use self::ordering::Patterns;
use self::repeats::Repeat;
use self::tally::Tally;
use crate::clock::Fences;
use crate::clock::{Clock, Meeting, Memo, Timeline};
use crate::fiber::Handle;
use crate::launch::{LIBRARY_SHARED, Launch};
use crate::memory::{GARBAGE, Region};
use crate::ops::{self, ClusterBarrier, Gathering, InFlight, Mbarrier, NamedBarrier};
use crate::place::Local;
use crate::report;
use crate::shadow::{PAGE, SharedPage, Stamp};

/// How many different polls a thread remembers.
const POLLS_KEPT: usize = 1024;

/// One thread's execution of an instruction. The words stay valid until the thread is resumed.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub thread: usize,
    pub site: u32,
    pub words: *mut u64,
    pub inputs: usize,
    pub outputs: usize,
}

impl Call {
    /// A word of the operands.
    #[inline]
    pub fn get(self, index: usize) -> u64 {
        assert!(index < self.inputs, "the instruction has too few operands");
        // SAFETY: the compiler made room for all operands and results.
        unsafe { self.words.add(index).read() }
    }

    #[inline]
    pub fn u32(self, index: usize) -> u32 {
        self.get(index) as u32
    }

    pub fn f32(self, index: usize) -> f32 {
        f32::from_bits(self.u32(index))
    }

    /// Sets a word of the results, unless the instruction is of a form that lacks it.
    #[inline]
    pub fn set(self, index: usize, value: impl Into<u64>) {
        if index < self.outputs {
            // SAFETY: as in `get`.
            unsafe { self.words.add(self.inputs + index).write(value.into()) };
        }
    }
}

/// What a thread waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wait {
    /// These lanes of its warp.
    Lanes(u32),
    Warpgroup,
    Barrier(usize),
    /// The mbarrier at this shared address.
    Mbarrier(usize),
    Cluster,
    Registers,
    /// A change in what it polls.
    Change,
}

/// What a thread does after an instruction.
pub(crate) enum Step {
    Done,
    /// It stops until another thread completes the instruction for it, or has it try again.
    Wait(Wait),
    /// It has seen nothing new, and goes on in the next round.
    Spin(Wait),
    /// It goes on in the next round, and waits for nothing.
    Rest,
    /// It tries the instruction again in the next round.
    SpinFirst,
    /// The same, though it waits for nothing.
    RestFirst,
    /// It tries the instruction again once other threads have had a turn.
    GiveWay,
    Exit,
}

pub(crate) struct Thread {
    /// The rank of its block in the cluster, and its place in that block.
    pub block: u16,
    pub linear: u16,
    pub time: u32,
    pub clock: Rc<Clock>,
    pub fiber: Option<Handle>,
    /// Where it last stopped, and why.
    pub stopped: (u32, Wait),
    pub retry: bool,
    pub exited: bool,
    /// Whether it has already let others run before the access that it is about to make.
    pub gave_way: bool,
    pub extras: Option<Box<Extras>>,
}

/// What most threads of most kernels never need.
#[derive(Default)]
pub(crate) struct Extras {
    pub call: Option<Call>,
    pub locals: Vec<Local>,
    /// Hashes of what its last polls saw.
    pub polled: HashSet<u64>,
    pub patterns: Patterns,
    pub in_flight: InFlight,
    /// The phase of the cluster's barrier at which it has arrived and not yet waited.
    pub cluster_phase: Option<u64>,
}

impl Thread {
    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    pub fn lane(&self) -> usize {
        usize::from(self.linear) % 32
    }

    /// Adds what it knows and has done to `meeting`. `index` is its own number.
    pub fn release(&mut self, index: usize, meeting: &mut Meeting, timeline: &Timeline) {
        meeting.add(&self.clock, index, self.time);
        self.time = timeline.after(self.time);
    }
}

pub(crate) struct Block {
    pub index: [usize; 3],
    pub live: usize,
    /// Indexed by shared address.
    memory: Vec<u128>,
    pub shadow: Vec<SharedPage>,
    pub barriers: BTreeMap<usize, NamedBarrier>,
    pub mbarriers: BTreeMap<usize, Mbarrier>,
    /// For each thread of another block that has used this one's memory, the time and the site of its last use.
    pub visitors: BTreeMap<usize, (u32, u32)>,
    /// The threads that have reached each warpgroup's next instruction.
    pub warpgroups: [usize; 8],
    pub registers: ops::Registers,
    pub tensor_memory: ops::TensorMemory,
}

impl Block {
    /// The host address of a shared one.
    #[inline]
    pub fn host(&mut self, address: usize) -> *mut u8 {
        self.memory.as_mut_ptr().cast::<u8>().wrapping_add(address)
    }
}

pub(crate) struct Cluster<'a> {
    pub launch: &'a Launch<'a>,
    pub index: usize,
    pub origin: Stamp,
    pub timeline: Rc<Timeline>,
    pub threads: Vec<Thread>,
    pub blocks: Vec<Block>,
    /// The warp-wide instructions that some lanes have reached, by [`Self::warp_key`].
    pub gatherings: Vec<Vec<Gathering>>,
    /// The threads that ask which lanes are with them.
    pub converging: Vec<Call>,
    pub barrier: ClusterBarrier,
    pub live: usize,
    pub running: usize,
    ready: VecDeque<usize>,
    spinning: Vec<usize>,
    random: u64,
    pub failure: Option<Error>,
    /// A read of uninitialised memory. It is held back, because the write may yet come and make it a race.
    pub suspicion: Option<Error>,
    /// What has happened in this round: steps that change something, polls that saw nothing new, and whether any of
    /// those was of global memory.
    pub progress: u64,
    pub polls: u64,
    pub watches_grid: bool,
    pub held: Held,
    /// The global memory that it has used.
    pub regions: Vec<Arc<Region>>,
    /// What has been released to the flags that atomic accesses have touched, by a hash of the address.
    pub flags: BTreeMap<u64, Meeting>,
    /// All that has been released to flags in global memory.
    pub published: Option<Rc<RefCell<Meeting>>>,
    /// The asynchronous operations, by thread and number, whose ends are not part of that yet.
    pub unpublished: Vec<(usize, u32)>,
    pub fences: Fences,
    pub fencer: Cell<usize>,
    /// What the last store must have left as it was.
    pub repeats: Vec<Repeat>,
    neighbours: Neighbours,
    /// The threads that have issued a product or a copy of `tcgen05`.
    pub tensor_issuers: Vec<usize>,
    slots: usize,
    joined: Memo<Rc<Clock>>,
    learnt: Memo<(usize, u32)>,
    pub tally: Tally,
    pub scratch: u128,
    /// What its clock registers say.
    pub ticks: u64,
}

impl<'a> Cluster<'a> {
    pub fn new(launch: &'a Launch<'a>, index: usize, timeline: Rc<Timeline>) -> Self {
        let (clock, time) = (Rc::<Clock>::default(), timeline.after(0));
        let count = launch.block_threads * launch.cluster.count();
        let mut threads = Vec::with_capacity(count);
        for block in 0..launch.cluster.count() as u16 {
            threads.extend((0..launch.block_threads as u16).map(|linear| Thread {
                block,
                linear,
                time,
                clock: clock.clone(),
                fiber: None,
                stopped: (0, Wait::Change),
                retry: false,
                exited: false,
                gave_way: false,
                extras: None,
            }));
        }
        let shared_end = launch.shared.iter().map(|place| place.end).max().unwrap_or(0);
        let reserved = if launch.kernel.uses_reserved { LIBRARY_SHARED.end } else { 0 };
        let shared_end = shared_end.max(reserved);
        let fill = |piece: usize| if 16 * piece < reserved { 0 } else { u128::from_ne_bytes([GARBAGE; 16]) };
        let block = |rank| Block {
            index: launch.block_index(index, rank),
            live: launch.block_threads,
            memory: (0..shared_end.div_ceil(16)).map(fill).collect(),
            shadow: vec![SharedPage::default(); shared_end.div_ceil(PAGE)],
            barriers: BTreeMap::new(),
            mbarriers: BTreeMap::new(),
            visitors: BTreeMap::new(),
            warpgroups: [0; 8],
            registers: ops::Registers::default(),
            tensor_memory: ops::TensorMemory::default(),
        };
        Self {
            launch,
            index,
            origin: launch.packing.origin(index),
            timeline,
            threads,
            blocks: (0..launch.cluster.count()).map(block).collect(),
            gatherings: Vec::new(),
            converging: Vec::new(),
            barrier: ClusterBarrier::default(),
            live: count,
            running: 0,
            ready: (0..count).collect(),
            spinning: Vec::new(),
            random: launch.options.seed ^ (index as u64) << 32,
            failure: None,
            suspicion: None,
            progress: 0,
            polls: 0,
            watches_grid: false,
            held: Held::default(),
            regions: launch.regions.clone(),
            flags: BTreeMap::new(),
            published: None,
            unpublished: Vec::new(),
            fences: Fences::default(),
            fencer: Cell::new(0),
            repeats: Vec::new(),
            neighbours: Neighbours::default(),
            tensor_issuers: Vec::new(),
            slots: count,
            joined: Memo::default(),
            learnt: Memo::default(),
            tally: Tally::default(),
            scratch: 0,
            ticks: 0,
        }
    }

    #[inline]
    pub fn rank(&self, thread: usize) -> usize {
        self.threads[thread].block.into()
    }

    /// The threads of the block with this rank.
    pub fn threads_of(&self, rank: usize) -> Range<usize> {
        rank * self.launch.block_threads..(rank + 1) * self.launch.block_threads
    }

    /// The threads of the warp, if `size` is 32, or the warpgroup, if it is 128, that `thread` belongs to.
    pub fn group_of(&self, thread: usize, size: usize) -> Range<usize> {
        let first = thread - usize::from(self.threads[thread].linear) % size;
        first..(first + size).min(self.threads_of(self.rank(thread)).end)
    }

    /// The number of a thread's warp in the cluster.
    pub fn warp_key(&self, thread: usize) -> usize {
        self.rank(thread) * self.launch.block_threads.div_ceil(32) + usize::from(self.threads[thread].linear) / 32
    }

    /// SplitMix64.
    pub fn random(&mut self) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random ^ self.random >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    #[inline]
    pub fn next_thread(&mut self) -> Option<usize> {
        if self.launch.options.seed != 0 && !self.ready.is_empty() {
            let pick = self.random() as usize % self.ready.len();
            self.ready.swap(0, pick);
        }
        self.running = self.ready.pop_front()?;
        Some(self.running)
    }

    /// Notes why a thread stops, and says whether it is to try its instruction again.
    pub fn pause(&mut self, thread: usize, site: u32, step: Result<Step>) -> bool {
        self.threads[thread].stopped =
            (site, if let Ok(Step::Wait(wait) | Step::Spin(wait)) = step { wait } else { Wait::Change });
        let again = matches!(step, Ok(Step::SpinFirst | Step::RestFirst | Step::GiveWay));
        match step {
            Ok(Step::Done | Step::GiveWay) => self.ready.push_back(thread),
            Ok(Step::Wait(_)) => {}
            Ok(Step::Spin(_) | Step::SpinFirst) => {
                self.polls += 1;
                self.spinning.push(thread);
            }
            Ok(Step::Rest | Step::RestFirst) => self.spinning.push(thread),
            Ok(Step::Exit) => self.threads[thread].exited = true,
            Err(error) => self.failure = Some(report::blame(self, thread, site, error)),
        }
        again
    }

    /// Lets a waiting thread go on, its instruction complete. The running thread needs no waking.
    pub fn wake(&mut self, thread: usize) {
        if thread != self.running {
            self.ready.push_back(thread);
        }
    }

    /// Has a waiting thread try its instruction again.
    pub fn wake_to_retry(&mut self, thread: usize) {
        self.threads[thread].retry = true;
        self.ready.push_back(thread);
    }

    /// Lands what threads wait for, and fails if none will ever run again.
    pub fn end_round(&mut self) -> Result<()> {
        self.running = usize::MAX;
        if self.live == 0 {
            self.leave_neighbours();
            std::mem::take(&mut self.tally).finish(self.launch);
            return self.suspicion.take().map_or(Ok(()), Err);
        }
        ops::land_awaited(self)?;
        ops::converge(self);
        self.ready.extend(self.spinning.drain(..));
        if self.ready.is_empty() { Err(report::deadlock(self)) } else { Ok(()) }
    }

    /// Notes what a poll saw, and says whether the thread has lately seen the same. It also says so when it forgets
    /// what the thread saw, so that a loop over more flags than it remembers lets others run.
    pub fn saw_before(&mut self, thread: usize, seen: [u64; 3]) -> bool {
        let hash =
            seen.into_iter().fold(1u64, |hash, word| (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let polled = &mut self.threads[thread].extras().polled;
        let (is_new, is_full) = (polled.insert(hash), polled.len() > POLLS_KEPT);
        if is_full {
            polled.clear();
        }
        self.progress += u64::from(is_new);
        !is_new || is_full
    }

    /// The first of `count` slots of the clocks that nothing has yet.
    pub fn new_slots(&mut self, count: usize) -> usize {
        self.slots += count;
        self.slots - count
    }

    /// The collective instruction at which a thread stands.
    pub fn call_of(&self, thread: usize) -> Call {
        self.threads[thread].extras.as_ref().and_then(|extras| extras.call).expect("the thread has arrived")
    }

    /// Orders a thread after all that `clock` knows.
    pub fn acquire(&mut self, thread: usize, clock: &Rc<Clock>) {
        self.joined.update(&mut self.threads[thread].clock, clock.clone(), Rc::ptr_eq, |mine, other| mine.join(other));
    }

    /// Orders a thread after one slot's time.
    pub fn learn(&mut self, thread: usize, slot: usize, time: u32) {
        let clock = &mut self.threads[thread].clock;
        if clock.get(slot) < time {
            self.learnt.update(clock, (slot, time), PartialEq::eq, |mine, _| mine.advance(slot, time));
        }
    }

    /// Orders each of these threads after what all of them have done.
    pub fn synchronize(&mut self, threads: impl Iterator<Item = usize> + Clone) {
        let mut meeting = Meeting::default();
        threads.clone().for_each(|thread| self.threads[thread].release(thread, &mut meeting, &self.timeline));
        let clock = meeting.close();
        threads.for_each(|thread| self.threads[thread].clock = clock.clone());
    }
}
