//! Runs compiler work on threads of its own, so that no panic, fatal error or crash in it can end the caller.
//!
//! A fatal error or a crash costs its thread and that compile's memory, for good. So passes refuse beforehand all that
//! they know MLIR or LLVM cannot take.

pub(crate) mod child;
mod guard;
mod out_of_memory;
mod threads;
mod wire;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};

use mosaic_abi::ErrorKind;

use self::guard::{Loss, guarded};
pub(crate) use self::guard::{abandon, note_step};
use crate::{Error, Result, Stage};

/// A piece of work.
pub(crate) type Job<T> = Box<dyn FnOnce() -> Result<T> + Send>;

/// How a job ended.
enum Outcome<T> {
    Returned(Result<T>),
    Lost(Loss),
}

/// What the caller and its threads share. A thread that is lost reports from a signal handler, so nothing that it does
/// then may lock or allocate.
struct Batch<T> {
    /// The jobs that have not started.
    queue: Mutex<VecDeque<(usize, Job<T>)>>,
    outcomes: Vec<OnceLock<Mutex<Option<Outcome<T>>>>>,
    has_failed: AtomicBool,
    busy_threads: AtomicUsize,
    caller: Thread,
}

/// Tells the caller, when it is dropped, that one thread has done its share.
struct Share<T>(Arc<Batch<T>>);

impl<T> Drop for Share<T> {
    fn drop(&mut self) {
        self.0.leave();
    }
}

impl<T> Batch<T> {
    fn leave(&self) {
        self.busy_threads.fetch_sub(1, Ordering::Release);
        self.caller.unpark();
    }

    fn settle(&self, index: usize, outcome: Outcome<T>) {
        self.has_failed.fetch_or(!matches!(outcome, Outcome::Returned(Ok(_))), Ordering::Relaxed);
        self.outcomes[index].get_or_init(|| Mutex::new(Some(outcome)));
    }

    /// Runs jobs until there are none, or one has failed. Jobs start in order, so all those ahead of a failure finish.
    fn serve(&self) {
        let next = || self.queue.lock().unwrap_or_else(PoisonError::into_inner).pop_front();
        while !self.has_failed.load(Ordering::Relaxed)
            && let Some((index, job)) = next()
        {
            let on_loss = |loss| {
                self.settle(index, Outcome::Lost(loss));
                self.leave();
            };
            self.settle(index, Outcome::Returned(guarded(&on_loss, || run_catching(job))));
        }
    }
}

fn internal(message: String) -> Error {
    Error::new(Stage::Lower, ErrorKind::Internal, None, message)
}

fn run_catching<T>(job: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(internal(format!("the compiler panicked: {}", text.unwrap_or("no message"))))
    })
}

/// Runs one job.
pub(crate) fn run<T: Send + 'static>(job: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    run_all(vec![Box::new(job)])?.pop().ok_or_else(|| internal("a job gave no result".into()))
}

/// Runs the jobs in parallel, and gives their results in order, or the failure of the first one that failed.
pub(crate) fn run_all<T: Send + 'static>(jobs: Vec<Job<T>>) -> Result<Vec<T>> {
    if child::is_child() {
        return jobs.into_iter().map(run_catching).collect();
    }
    let count = jobs.len();
    let workers = if count < 2 { count } else { thread::available_parallelism().map_or(1, usize::from).min(count) };
    let batch = Arc::new(Batch {
        queue: Mutex::new(jobs.into_iter().enumerate().collect()),
        outcomes: (0..count).map(|_| OnceLock::new()).collect(),
        has_failed: AtomicBool::new(false),
        busy_threads: AtomicUsize::new(0),
        caller: thread::current(),
    });
    let mut spawned = (0..workers).map(|_| {
        batch.busy_threads.fetch_add(1, Ordering::Relaxed);
        let share = Share(batch.clone());
        threads::spawn(move || {
            share.0.serve();
            share
        })
    });
    // One thread is enough, if no more can be had.
    spawned.next().transpose().map_err(|error| {
        Error::new(Stage::Parse, ErrorKind::Environment, None, format!("cannot start a compiler thread: {error}"))
    })?;
    spawned.for_each(drop);

    // None may still be in LLVM if the caller then exits, and LLVM's globals go.
    while batch.busy_threads.load(Ordering::Acquire) > 0 {
        thread::park();
    }
    // A thread that is lost keeps the batch alive.
    batch.queue.lock().unwrap_or_else(PoisonError::into_inner).clear();
    let take = |slot: &OnceLock<Mutex<Option<Outcome<T>>>>| match slot.get()?.lock().ok()?.take()? {
        Outcome::Returned(result) => Some(result),
        Outcome::Lost(loss) => Some(Err(loss.into_error())),
    };
    batch.outcomes.iter().filter_map(take).collect::<Vec<_>>().into_iter().collect()
}
