//! The order among launches and copies, and the races between those that have none.
//!
//! Each operation has ended when the call that submits it returns, but on a GPU it may run until the host has waited for
//! it. So until then, the memory that it has touched keeps its [`footprints`], and a later operation that no stream, event
//! or wait of the host orders after it is checked against those.

pub(crate) mod footprints;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use mosaic_abi::Result;
use mosaic_abi::artifact::Location;
use mosaic_process::lock;

pub use self::footprints::Extent;
use crate::place::Scope;
use crate::shadow::Packing;

/// The number of a stream's last operation that the host has waited for. It outlives the stream.
type Awaited = Arc<AtomicU64>;

/// The host has waited for every operation up to this number.
static ALL_AWAITED: AtomicU64 = AtomicU64::new(0);

/// A set of operations: for some streams, all up to a number. It is what an event records.
#[derive(Clone, Default)]
pub struct Frontier(Vec<(Awaited, u64)>);

fn is_awaited(stream: &Awaited, number: u64) -> bool {
    number <= stream.load(Relaxed).max(ALL_AWAITED.load(Relaxed))
}

impl Frontier {
    fn add(&mut self, stream: &Awaited, number: u64) {
        match self.0.iter_mut().find(|(known, _)| Arc::ptr_eq(known, stream)) {
            Some((_, last)) => *last = number.max(*last),
            None => self.0.push((stream.clone(), number)),
        }
        self.0.retain(|(stream, number)| !is_awaited(stream, *number));
    }

    fn reaches(&self, stream: &Awaited, number: u64) -> bool {
        is_awaited(stream, number) || self.0.iter().any(|(known, last)| Arc::ptr_eq(known, stream) && number <= *last)
    }

    /// Whether it holds the operation, or the host has waited for that.
    pub(crate) fn holds(&self, operation: &Operation) -> bool {
        self.reaches(&operation.stream, operation.number)
    }

    /// Notes that the host has waited for it.
    pub fn await_on_host(&self) {
        self.0.iter().for_each(|(stream, number)| _ = stream.fetch_max(*number, Relaxed));
    }
}

/// What the stamps of a launch stand for.
pub(crate) struct Stamps {
    pub packing: Packing,
    pub sites: Arc<[(Option<Location>, Scope)]>,
}

/// A launch, a copy or a fill.
#[derive(Default)]
pub(crate) struct Operation {
    pub number: u64,
    stream: Awaited,
    /// What a report calls it.
    pub what: String,
    pub stamps: Option<Stamps>,
    /// What has ended when it starts, and what has once it has executed `griddepcontrol.wait`.
    pub at_start: Frontier,
    pub after_wait: Frontier,
    /// Whether all that was submitted before it has ended when it starts.
    pub is_alone: bool,
    /// Whether it lets the next kernel start before it ends, and whether that is never before its own wait.
    pub triggers: AtomicBool,
    pub waits_first: AtomicBool,
    /// Whether it has released to a flag with the scope of the device, and whether it has acquired another operation.
    pub releases: AtomicBool,
    pub acquires: AtomicBool,
}

impl Operation {
    pub fn is_awaited(&self) -> bool {
        is_awaited(&self.stream, self.number)
    }

    /// Itself, and all that it follows.
    pub fn through_end(&self) -> Frontier {
        let mut frontier = self.after_wait.clone();
        frontier.add(&self.stream, self.number);
        frontier
    }
}

#[derive(Default)]
struct Stream {
    awaited: Awaited,
    last_number: u64,
    /// What its next operation follows.
    frontier: Frontier,
    /// Its last operation if that is a kernel, and the events that it has waited for since.
    last_kernel: Option<Arc<Operation>>,
    events: Frontier,
}

struct Streams {
    /// By their handles.
    open: BTreeMap<usize, Stream>,
    submitted: u64,
}

static STREAMS: Mutex<Streams> = Mutex::new(Streams { open: BTreeMap::new(), submitted: 0 });

/// Puts an operation at the end of a stream. One that `starts_early` is a programmatic launch.
pub(crate) fn submit(handle: usize, what: String, stamps: Option<Stamps>, starts_early: bool) -> Arc<Operation> {
    let streams = &mut *lock(&STREAMS);
    streams.submitted += 1;
    let mut stream = streams.open.remove(&handle).unwrap_or_default();
    let (number, after_wait, mut at_start) =
        (streams.submitted, stream.frontier.clone(), std::mem::take(&mut stream.events));
    let before = match stream.last_kernel.as_ref().filter(|_| starts_early) {
        Some(last) if last.waits_first.load(Relaxed) => &last.after_wait,
        Some(last) => &last.at_start,
        None => &after_wait,
    };
    before.0.iter().for_each(|(stream, number)| at_start.add(stream, *number));
    let has_ended = |stream: &Stream| at_start.reaches(&stream.awaited, stream.last_number);
    let is_alone = has_ended(&stream) && streams.open.values().all(has_ended);
    let own = stream.awaited.clone();
    let operation =
        Arc::new(Operation { number, stream: own, what, stamps, at_start, after_wait, is_alone, ..<_>::default() });
    (stream.frontier, stream.last_number) = (operation.through_end(), number);
    stream.last_kernel = operation.stamps.is_some().then(|| operation.clone());
    streams.open.insert(handle, stream);
    operation
}

/// Submits a copy, or a fill if it reads nothing, and fails if it races with an earlier operation.
pub fn submit_copy(stream: usize, to: Extent, from: Option<Extent>) -> Result<()> {
    let operation = submit(stream, if from.is_some() { "a copy" } else { "a fill" }.into(), None, false);
    let read = from.map_or(Ok(()), |from| footprints::note_copy(&operation, from, false));
    read.and(footprints::note_copy(&operation, to, true))
}

/// All that a stream has been given so far, and all that it has waited for.
pub fn frontier(stream: usize) -> Frontier {
    lock(&STREAMS).open.get(&stream).map(|stream| stream.frontier.clone()).unwrap_or_default()
}

/// Orders the later operations of a stream after an event.
pub fn wait(stream: usize, event: &Frontier) {
    let mut streams = lock(&STREAMS);
    let Stream { frontier, events, .. } = streams.open.entry(stream).or_default();
    for (other, number) in &event.0 {
        frontier.add(other, *number);
        events.add(other, *number);
    }
}

/// Notes that the host has waited for every stream.
pub fn await_all() {
    ALL_AWAITED.fetch_max(lock(&STREAMS).submitted, Relaxed);
}

/// Forgets a stream. The runtime waits for one before it closes it.
pub fn close(stream: usize) {
    lock(&STREAMS).open.remove(&stream).into_iter().for_each(|stream| stream.frontier.await_on_host());
}
