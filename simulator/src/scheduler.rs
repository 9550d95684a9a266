//! Runs clusters on one host thread, and serves the calls that their code makes.
//!
//! In a round, each resident cluster runs until all its threads have ended, wait or spin. Only then do the copies that
//! they wait for land. When threads spin on global memory and nothing else moves, another cluster becomes resident, as
//! long as the GPU would have room for it.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::rc::Rc;

use mosaic_abi::{Error, Result, Status, sim};

use super::clock::Timeline;
use super::cluster::{Call, Cluster, Step};
use super::fiber::{Fiber, Stacks};
use super::launch::Launch;
use super::ops::{self, Action};
use super::{report, watch};

/// A deadlock is reported after this many rounds, and this many polls, in which nothing changed.
const IDLE_ROUNDS: u64 = 64;
const IDLE_POLLS: u64 = 1 << 21;
/// While some threads spin and others work, another cluster is let in this often.
const BUSY_ROUNDS: u64 = 1024;

thread_local! {
    /// The cluster whose thread is running.
    static RUNNING: Cell<*mut Cluster<'static>> = const { Cell::new(std::ptr::null_mut()) };
    /// Whether that thread has stopped only so that its worker can look around.
    static IS_LENDING: Cell<bool> = const { Cell::new(false) };
}

/// Lets the worker look around, on a stack that is large enough for the host's signal handlers. The thread is resumed
/// before any other, so the schedule does not depend on the time.
///
/// # Safety
/// As for [`serve`].
#[cold]
unsafe fn lend_time() {
    // SAFETY: as in `serve`.
    unsafe {
        let cluster = &*RUNNING.get();
        if let Some(fiber) = cluster.threads[cluster.running].fiber {
            IS_LENDING.set(true);
            (*fiber.yielder).suspend(());
        }
    }
}

pub(crate) fn hook_address(symbol: &str) -> Option<usize> {
    match symbol {
        sim::EXECUTE => Some(execute as *const () as usize),
        sim::ACCESS => Some(access as *const () as usize),
        _ => None,
    }
}

fn panicked(panic: Box<dyn std::any::Any + Send>) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    Error::new(Status::PANIC, format!("the simulator panicked: {}", text.unwrap_or("no message")))
}

/// Tries `step` for the running thread until it is done. A thread that fails is never resumed.
///
/// # Safety
/// The caller is the running thread.
#[inline(always)]
unsafe fn serve(site: u32, mut step: impl FnMut(&mut Cluster<'_>, usize) -> Result<Step>) {
    let running = RUNNING.get();
    // SAFETY: the cluster outlives its threads, only one of them runs at a time, and none holds a reference to the
    // cluster, or anything else that it must drop, while it is suspended.
    unsafe {
        let thread = (*running).running;
        loop {
            if watch::step() {
                lend_time();
            }
            let cluster = &mut *running;
            let outcome =
                catch_unwind(AssertUnwindSafe(|| cluster.finish_store().and_then(|()| step(cluster, thread))));
            let retry = match outcome.unwrap_or_else(|panic| Err(panicked(panic))) {
                Ok(Step::Done) => return,
                other => cluster.pause(thread, site, other),
            };
            let Some(fiber) = cluster.threads[thread].fiber else { return };
            (*fiber.yielder).suspend(());
            if !(retry | std::mem::take(&mut (&mut *running).threads[thread].retry)) {
                return;
            }
        }
    }
}

unsafe extern "C" fn execute(site: u32, words: *mut u64) {
    // SAFETY: only a kernel's code calls this, with room for the words that the site's model expects.
    unsafe {
        let cluster = &*RUNNING.get();
        match cluster.launch.module.models.get(site as usize).map(|model| &model.action) {
            Some(Action::Read(read)) => words.write(read(cluster, cluster.running) as u64),
            Some(Action::Check(_)) if words.read() != 0 => {}
            Some(Action::Loop) if !watch::step() => {}
            Some(Action::Loop) => lend_time(),
            _ => execute_fully(site, words),
        }
    }
}

/// # Safety
/// As for [`serve`].
#[inline(never)]
unsafe fn execute_fully(site: u32, words: *mut u64) {
    let step = |cluster: &mut Cluster<'_>, thread: usize| {
        let module = cluster.launch.module;
        let model = &module.models[site as usize];
        let call = Call { thread, site, words, inputs: model.inputs, outputs: model.outputs };
        match &model.action {
            Action::Run(run) | Action::Check(run) => run(cluster, call),
            Action::Read(_) | Action::Loop => Ok(Step::Done),
        }
    };
    // SAFETY: the caller's promise.
    unsafe { serve(site, step) }
}

unsafe extern "C" fn access(site: u32, address: u64, base: u64, bytes: usize) -> *mut u8 {
    // SAFETY: only a kernel's code calls this, so the running cluster is its own.
    unsafe {
        if (*RUNNING.get()).access_quickly(site, address, base, bytes) {
            return address as *mut u8;
        }
        access_fully(site, address, base, bytes)
    }
}

/// # Safety
/// As for [`serve`].
#[inline(never)]
unsafe fn access_fully(site: u32, address: u64, base: u64, bytes: usize) -> *mut u8 {
    let mut host = std::ptr::null_mut();
    // SAFETY: the caller's promise.
    unsafe { serve(site, |cluster, thread| cluster.access(thread, site, address, base, bytes, &mut host)) };
    host
}

/// A cluster that has started. It is reached only through the pointer, because its threads reach it too.
struct Resident<'a> {
    turn: usize,
    cluster: NonNull<Cluster<'a>>,
    fibers: Vec<Option<Fiber>>,
}

impl<'a> Resident<'a> {
    fn cluster(&mut self) -> &mut Cluster<'a> {
        // SAFETY: we own it, and no thread runs while the reference lives.
        unsafe { self.cluster.as_mut() }
    }

    fn round(&mut self, stacks: &mut Stacks) -> Result<()> {
        let launch = self.cluster().launch;
        let (entry, params) = (launch.kernel.entry, launch.params.as_ptr().cast());
        let running: *mut Cluster<'static> = self.cluster.as_ptr().cast();
        RUNNING.set(running);
        while let Some(thread) = self.cluster().next_thread() {
            // SAFETY: see `serve`. The launch's caller vouched for the parameters.
            let start = || unsafe {
                Fiber::new(stacks, move |handle| {
                    (&mut *running).threads[thread].fiber = Some(handle);
                    entry(params);
                })
            };
            let mut fiber = self.fibers[thread].take().map_or_else(start, Ok)?;
            let mut ended = fiber.resume();
            while IS_LENDING.take() {
                launch.look_around()?;
                // A signal handler may have simulated another kernel.
                RUNNING.set(running);
                ended = fiber.resume();
            }
            if let Some(error) = self.cluster().failure.take() {
                fiber.recycle(stacks);
                return Err(error);
            }
            if ended || self.cluster().threads[thread].exited {
                fiber.recycle(stacks);
                self.cluster().finish_store()?;
                ops::exit(self.cluster(), thread)?;
            } else {
                self.fibers[thread] = Some(fiber);
            }
        }
        self.cluster().end_round()
    }
}

impl Drop for Resident<'_> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and its threads never run again.
        drop(unsafe { Box::from_raw(self.cluster.as_ptr()) });
    }
}

pub(crate) struct Worker<'a> {
    launch: &'a Launch<'a>,
    timeline: Rc<Timeline>,
    stacks: Stacks,
    resident: Vec<Resident<'a>>,
}

impl<'a> Worker<'a> {
    pub fn new(launch: &'a Launch<'a>) -> Self {
        let stacks = Stacks::new(launch.module.code.frame_bytes);
        Self { launch, timeline: Rc::new(Timeline::new()), stacks, resident: Vec::new() }
    }

    fn admit(&mut self, limit: usize) -> bool {
        let has_room = self.resident.len() < self.launch.resident;
        let Some((turn, index)) = has_room.then(|| self.launch.next_cluster(limit)).flatten() else { return false };
        let cluster = Box::new(Cluster::new(self.launch, index, self.timeline.clone()));
        let fibers = cluster.threads.iter().map(|_| None).collect();
        self.resident.push(Resident { turn, cluster: NonNull::from(Box::leak(cluster)), fibers });
        true
    }

    /// Runs clusters until `limit` have started and those that it took have ended. Gives the steps that they took.
    pub fn run(&mut self, limit: usize) -> u64 {
        let mut turn = 0;
        let outcome = catch_unwind(AssertUnwindSafe(|| self.rounds(limit, &mut turn)));
        outcome.unwrap_or_else(|panic| Err(panicked(panic))).unwrap_or_else(|error| {
            self.launch.fail(turn, error);
            for mut resident in self.resident.drain(..) {
                resident.fibers.drain(..).flatten().for_each(|fiber| fiber.recycle(&mut self.stacks));
            }
            0
        })
    }

    /// `turn` follows the cluster that is running.
    fn rounds(&mut self, limit: usize, turn: &mut usize) -> Result<u64> {
        let (mut steps, mut spinning_rounds, mut idle_rounds, mut idle_polls) = (0, 0, 0, 0);
        while !self.resident.is_empty() || self.admit(limit) {
            if watch::is_due() {
                *turn = self.resident[0].turn;
                self.launch.look_around()?;
            }
            let (mut progress, mut polls, mut watches_grid) = (0, 0, false);
            for resident in &mut self.resident {
                *turn = resident.turn;
                let outcome = resident.round(&mut self.stacks);
                let cluster = resident.cluster();
                cluster.held.release();
                outcome.map_err(|error| report::first_cause(cluster, error))?;
                progress += std::mem::take(&mut cluster.progress);
                polls += std::mem::take(&mut cluster.polls);
                watches_grid |= std::mem::take(&mut cluster.watches_grid);
            }
            let launch = self.launch;
            self.resident.retain_mut(|resident| resident.cluster().live > 0 && !launch.is_cut_off(resident.turn));
            steps += progress;
            spinning_rounds += u64::from(watches_grid);
            let admitted =
                watches_grid && (progress == 0 || spinning_rounds % BUSY_ROUNDS == 0) && self.admit(usize::MAX);
            (idle_rounds, idle_polls) =
                if progress > 0 || admitted { (0, 0) } else { (idle_rounds + 1, idle_polls + polls) };
            if let (Some(first), true) =
                (self.resident.first_mut(), idle_rounds > IDLE_ROUNDS && idle_polls > IDLE_POLLS)
            {
                *turn = first.turn;
                return Err(report::endless_spin(first.cluster()));
            }
        }
        Ok(steps)
    }
}
