//! mbarriers, and the copies that complete on them.

use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;

use mosaic_abi::{DType, Error, Result, Status};
use mosaic_dialect::Opcode;

use super::in_flight::End;
use super::transfer::{self, Combine, Transfer};
use super::{Op, Run, immediate, predicated, waiting};
use crate::clock::{Clock, Meeting};
use crate::cluster::{Call, Cluster, Step, Wait};
use crate::place::{Access, Actor, Home, Space};
use crate::report::{self, misuse};
use crate::shadow::ATOMIC;

/// The most arrivals, and the most bytes, that a phase can count.
const MAX_COUNT: i64 = (1 << 20) - 1;

/// The rank of an mbarrier's block, and its address there.
#[derive(Clone, Copy)]
pub(super) struct At(pub usize, pub usize);

/// What has yet to happen to an mbarrier.
pub(super) enum Landing {
    /// A copy that counts its bytes, and the operation that ends with it.
    Bytes { bytes: usize, transfer: Transfer, actor: Actor<'static> },
    /// An arrival that follows a thread's `cp.async` copies up to this time.
    Arrival { thread: usize, time: u32 },
    /// An arrival that follows the end of a thread's `tcgen05` operations.
    Commit(End),
}

#[derive(Default)]
pub(crate) struct Mbarrier {
    expected: i64,
    pending: i64,
    bytes: i64,
    phase: u64,
    /// The thread that initialised it, with its time and site; or none, if several did.
    initialised: Option<(usize, u32, u32)>,
    /// The slot in which its copies end, at the number of the phase after theirs.
    slot: usize,
    /// It keeps what earlier phases released, since each phase follows the last.
    meeting: Meeting,
    completed: Rc<Clock>,
    waiting: Vec<usize>,
    /// Whether a thread has found the current phase incomplete.
    awaited: bool,
    landings: VecDeque<Landing>,
}

impl Mbarrier {
    /// The thread and the site of a bulk copy that has not landed.
    pub(super) fn unfinished_copy(&self) -> Option<(usize, u32)> {
        self.landings.iter().find_map(|landing| match landing {
            Landing::Bytes { actor, .. } => Some((actor.thread, actor.site)),
            Landing::Arrival { .. } | Landing::Commit(_) => None,
        })
    }
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "whose phase {} lacks {} of {} arrivals", self.phase, self.pending, self.expected)?;
        match self.bytes {
            0 => Ok(()),
            1.. => write!(f, " and {} bytes", self.bytes),
            _ => write!(f, " and got {} bytes more than it expects", -self.bytes),
        }
    }
}

fn state<'c>(cluster: &'c mut Cluster<'_>, At(rank, address): At) -> &'c mut Mbarrier {
    cluster.blocks[rank].mbarriers.entry(address).or_default()
}

fn locate(cluster: &mut Cluster<'_>, call: Call, space: Space, address: u64) -> Result<At> {
    let place = cluster.locate(call.thread, Access::write(space, 8).with(ATOMIC), address, address, 8)?;
    match place.home {
        Home::Shared(rank) => Ok(At(rank, place.offset)),
        _ => Err(Error::new(Status::INVALID_ADDRESS_SPACE, "an mbarrier must be in shared memory")),
    }
}

/// The mbarrier at `address`, which the thread must know to be initialised.
pub(super) fn find(cluster: &mut Cluster<'_>, call: Call, space: Space, address: u64) -> Result<At> {
    let at = locate(cluster, call, space, address)?;
    let name = |cluster: &Cluster<'_>| format!("the mbarrier at {}", report::shared_place(cluster, at.1));
    let remedy = "initialise it in one thread, and put a barrier of all its users between that and the first use";
    let Some(mbarrier) = cluster.blocks[at.0].mbarriers.get(&at.1) else {
        let message = format!("{} is uninitialised, or its initialisation races with this use", name(cluster));
        return Err(Error::new(Status::UNINITIALIZED_READ, message).with_remedy(remedy));
    };
    let clock = &cluster.threads[call.thread].clock;
    if let Some((.., site)) = mbarrier.initialised.filter(|&(by, time, _)| by != call.thread && clock.get(by) < time) {
        let message = format!("data race on {}: nothing orders this use after its initialisation", name(cluster));
        let note = format!("initialised at {}", report::line(cluster, site));
        return Err(Error::new(Status::DATA_RACE, message).with_note(note).with_remedy(remedy));
    }
    Ok(at)
}

/// As [`find`], for a use that is over when the instruction is.
fn visit(cluster: &mut Cluster<'_>, call: Call, space: Space) -> Result<At> {
    let at = find(cluster, call, space, call.get(0))?;
    cluster.visit(call.thread, call.site, at.0).map(|()| at)
}

pub(super) fn expect(cluster: &mut Cluster<'_>, at: At, landing: Landing) {
    state(cluster, at).landings.push_back(landing);
}

/// Orders what a thread has done before the end of the mbarrier's phase.
pub(super) fn release(cluster: &mut Cluster<'_>, thread: usize, At(rank, address): At) {
    let mbarrier = cluster.blocks[rank].mbarriers.entry(address).or_default();
    cluster.threads[thread].release(thread, &mut mbarrier.meeting, &cluster.timeline);
}

/// Changes the counts, and completes the phase if both are then zero.
fn count(cluster: &mut Cluster<'_>, at: At, arrivals: i64, bytes: i64) -> Result<()> {
    cluster.progress += 1;
    let mbarrier = state(cluster, at);
    if arrivals > mbarrier.pending {
        return Err(misuse(format!("too many arrivals: {arrivals} more at an mbarrier {mbarrier}")));
    }
    mbarrier.pending -= arrivals;
    mbarrier.bytes += bytes;
    if mbarrier.bytes.abs() > MAX_COUNT {
        return Err(misuse(format!("an mbarrier counts {} bytes, and the limit is {MAX_COUNT}", mbarrier.bytes)));
    }
    if mbarrier.pending == 0 && mbarrier.bytes == 0 {
        (mbarrier.phase, mbarrier.pending, mbarrier.awaited) = (mbarrier.phase + 1, mbarrier.expected, false);
        mbarrier.meeting.clock.advance(mbarrier.slot, mbarrier.phase as u32);
        mbarrier.completed = Rc::new(mbarrier.meeting.clock.clone());
        std::mem::take(&mut mbarrier.waiting).into_iter().for_each(|thread| cluster.wake_to_retry(thread));
    }
    Ok(())
}

/// Lands an mbarrier's copies, oldest first, until its phase completes.
fn land(cluster: &mut Cluster<'_>, at: At) -> Result<()> {
    let Mbarrier { phase, slot, .. } = *state(cluster, at);
    while state(cluster, at).phase == phase {
        match state(cluster, at).landings.pop_front() {
            Some(Landing::Bytes { bytes, transfer, actor }) => {
                transfer.land();
                cluster.in_flight(actor.thread).ends[actor.time as usize - 1] = (slot, phase as u32 + 1);
                count(cluster, at, 0, -(bytes as i64))
                    .map_err(|it| report::blame(cluster, actor.thread, actor.site, it))?;
            }
            Some(Landing::Arrival { thread, time }) => {
                let copies = &mut cluster.in_flight(thread).copies;
                copies.land_through(time);
                let slot = copies.slot;
                state(cluster, at).meeting.clock.advance(slot, time);
                count(cluster, at, 1, 0)?;
            }
            Some(Landing::Commit((slot, time))) => {
                state(cluster, at).meeting.clock.advance(slot, time);
                count(cluster, at, 1, 0)?;
            }
            None => break,
        }
    }
    Ok(())
}

/// Lands what it takes to complete the phases that threads wait for.
pub(crate) fn land_awaited(cluster: &mut Cluster<'_>) -> Result<()> {
    let mut awaited = Vec::new();
    for (rank, block) in cluster.blocks.iter().enumerate() {
        let is_due = |mbarrier: &Mbarrier| mbarrier.awaited && !mbarrier.landings.is_empty();
        awaited.extend(block.mbarriers.iter().filter(|(_, it)| is_due(it)).map(|(&address, _)| At(rank, address)));
    }
    awaited.into_iter().try_for_each(|at| land(cluster, at))
}

fn init(cluster: &mut Cluster<'_>, call: Call, space: Space) -> Result<()> {
    let (at, expected) = (locate(cluster, call, space, call.get(0))?, i64::from(call.u32(1)));
    if !(1..=MAX_COUNT).contains(&expected) {
        return Err(misuse(format!("an mbarrier must expect 1 to {MAX_COUNT} arrivals, and not {expected}")));
    }
    let actor = cluster.actor(call.thread, call.site);
    cluster.touch(actor, Access::write(space, 8).with(ATOMIC), call.get(0), 8)?;
    let (slot, old) = (cluster.new_slots(1), state(cluster, at));
    // Programs in the wild have every thread initialise it alike.
    let is_repeat = old.expected == expected && old.phase == 0 && old.pending == expected;
    let initialised = (!is_repeat).then_some((call.thread, actor.time, call.site));
    let (waiting, landings) = (std::mem::take(&mut old.waiting), std::mem::take(&mut old.landings));
    *old = Mbarrier { expected, pending: expected, initialised, slot, waiting, landings, ..Mbarrier::default() };
    Ok(())
}

/// The words of the count of arrivals and of the bytes to expect, if the instruction has them.
fn arrive(space: Space, arrivals: Option<usize>, bytes: Option<usize>, drops: bool) -> Option<Run> {
    immediate(move |cluster, call| {
        let at = visit(cluster, call, space)?;
        let arrivals = arrivals.map_or(1, |word| i64::from(call.u32(word)));
        // Only its bytes keep this phase open, and nothing says that they are still on their way.
        if state(cluster, at).pending == 0 {
            land(cluster, at)?;
        }
        release(cluster, call.thread, at);
        let mbarrier = state(cluster, at);
        mbarrier.expected -= if drops { arrivals } else { 0 };
        call.set(0, mbarrier.phase);
        count(cluster, at, arrivals, bytes.map_or(0, |word| call.u32(word).into()))
    })
}

/// `st.async`: a store that an mbarrier of the same block counts. Only a wait there orders anything after it.
fn store_async(
    cluster: &mut Cluster<'_>,
    call: Call,
    space: Space,
    bytes: usize,
    reduction: Option<(DType, Combine)>,
) -> Result<()> {
    let (at, actor) = (find(cluster, call, space, call.get(2))?, cluster.actor(call.thread, call.site));
    cluster.visit(call.thread, call.site, at.0)?;
    let access = Access::write(space, bytes as u64).with(if reduction.is_some() { ATOMIC } else { 0 });
    let place = cluster.touch(actor, access, call.get(0), bytes)?;
    place.store(
        0,
        bytes,
        reduction.map_or(call.get(1), |(dtype, combine)| combine(dtype, place.load(0, bytes), call.get(1))),
    );
    release(cluster, call.thread, at);
    count(cluster, at, 0, -(bytes as i64))
}

/// Whether the phase that the second operand names is complete. If so, the thread acquires what was released to it.
fn test(cluster: &mut Cluster<'_>, call: Call, at: At) -> bool {
    let mbarrier = state(cluster, at);
    // A state is the number of its phase, so it too is known by its parity.
    let is_complete = (mbarrier.phase ^ call.get(1)) & 1 == 1;
    mbarrier.awaited |= !is_complete;
    if is_complete {
        let clock = mbarrier.completed.clone();
        cluster.acquire(call.thread, &clock);
    }
    is_complete
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let space = op.space(0);
    let drops = op.name().contains("arrive_drop");
    match op.name().replace("arrive_drop", "arrive").as_str() {
        "nvvm.mbarrier.init" => predicated(op.group(2), immediate(move |cluster, call| init(cluster, call, space))),
        "nvvm.mbarrier.inval" => immediate(move |cluster, call| {
            let At(rank, address) = visit(cluster, call, space)?;
            cluster.blocks[rank].mbarriers.remove(&address);
            Ok(())
        }),
        "nvvm.mbarrier.arrive" | "nvvm.mbarrier.arrive.nocomplete" => arrive(space, op.group(1), None, drops),
        "nvvm.mbarrier.arrive.expect_tx" => predicated(op.group(2), arrive(space, None, Some(1), drops)),
        name @ ("nvvm.mbarrier.expect_tx" | "nvvm.mbarrier.complete_tx") => {
            let sign = if name.ends_with("expect_tx") { 1 } else { -1 };
            immediate(move |cluster, call| {
                let at = find(cluster, call, space, call.get(0))?;
                count(cluster, at, 0, sign * i64::from(call.u32(1)))
            })
        }
        "nvvm.mbarrier.test.wait" | "nvvm.mbarrier.try_wait" => waiting(move |cluster, call| {
            let at = visit(cluster, call, space)?;
            let is_complete = test(cluster, call, at);
            call.set(0, is_complete);
            Ok(if is_complete { Step::Done } else { Step::Spin(Wait::Mbarrier(at.1)) })
        }),
        "nvvm.mbarrier.try_wait.parity" => waiting(move |cluster, call| {
            let at = visit(cluster, call, space)?;
            if test(cluster, call, at) {
                return Ok(Step::Done);
            }
            state(cluster, at).waiting.push(call.thread);
            Ok(Step::Wait(Wait::Mbarrier(at.1)))
        }),
        name if name == Opcode::StoreAsync.name() => {
            let bytes = if op.operand_type(1) == "i64" { 8 } else { 4 };
            let reduction = if op.flag("combines") { Some(transfer::ptx_reduction(op)?) } else { None };
            immediate(move |cluster, call| store_async(cluster, call, space, bytes, reduction))
        }
        "nvvm.cp.async.mbarrier.arrive" => {
            let adds_one = !op.flag("noinc");
            immediate(move |cluster, call| {
                let at = visit(cluster, call, space)?;
                let time = cluster.in_flight(call.thread).copies.issued;
                state(cluster, at).pending += i64::from(adds_one);
                expect(cluster, at, Landing::Arrival { thread: call.thread, time });
                Ok(())
            })
        }
        _ => None,
    }
}
