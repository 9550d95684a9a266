//! Runs compiler work on threads of its own, so that neither LLVM nor a panic can end the caller.
//!
//! LLVM exits the process when its fatal-error handler returns. Ours sends the message to the caller and never
//! returns, which leaks that thread. So passes refuse beforehand all that they know LLVM cannot compile.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::{CStr, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::{Arc, Mutex, Once, PoisonError, mpsc};
use std::thread;

use mosaic_abi::ErrorKind;

use crate::{Error, Result, Stage, threads};

/// A piece of work.
pub(crate) type Job<T> = Box<dyn FnOnce() -> Result<T> + Send>;

/// The jobs that have not started.
type Queue<T> = Arc<Mutex<VecDeque<(usize, Job<T>)>>>;

type Sender<T> = mpsc::Sender<(usize, Result<T>)>;

type Reporter = Box<dyn FnOnce(Error)>;

thread_local! {
    static REPORTER: RefCell<Option<Reporter>> = const { RefCell::new(None) };
}

extern "C" fn on_fatal_error(reason: *const c_char) {
    let Some(report) = REPORTER.take() else { return };
    // SAFETY: LLVM passes a string that ends in a zero byte.
    let reason = unsafe { CStr::from_ptr(reason) }.to_string_lossy();
    let message = format!("LLVM cannot compile this program: {}", reason.lines().next().unwrap_or_default());
    let error = Error::new(Stage::Llvm, ErrorKind::Unsupported, None, message);
    report(if reason.trim_end().contains('\n') { error.with_log(reason) } else { error });
    loop {
        thread::park();
    }
}

fn internal(message: String) -> Error {
    Error::new(Stage::Lower, ErrorKind::Internal, None, message)
}

fn run_catching<T>(job: Job<T>) -> Result<T> {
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
    static HANDLER: Once = Once::new();
    // SAFETY: the handler does not unwind.
    HANDLER.call_once(|| unsafe { inkwell::support::error_handling::install_fatal_error_handler(on_fatal_error) });

    let count = jobs.len();
    let workers = if count < 2 { count } else { thread::available_parallelism().map_or(1, usize::from).min(count) };
    let queue: Queue<T> = Arc::new(Mutex::new(jobs.into_iter().enumerate().collect()));
    let (sender, receiver) = mpsc::channel();
    let mut spawned = (0..workers).map(|_| {
        let (queue, sender) = (queue.clone(), sender.clone());
        threads::spawn(move || serve(&queue, sender))
    });
    // One thread is enough, if no more can be had.
    spawned.next().transpose().map_err(|error| {
        Error::new(Stage::Parse, ErrorKind::Environment, None, format!("cannot start a compiler thread: {error}"))
    })?;
    spawned.for_each(drop);
    drop(sender);

    // This ends when every thread is idle. None may still be in LLVM if the caller then exits, and LLVM's globals go.
    let mut results: Vec<(usize, Result<T>)> = receiver.into_iter().collect();
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Runs jobs until there are none, or one has failed. Jobs start in order, so all those ahead of a failure finish.
/// It gives back the sender, whose end the caller waits for.
fn serve<T: 'static>(queue: &Queue<T>, sender: Sender<T>) -> Option<Sender<T>> {
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).pop_front();
    // The fatal-error handler takes the sender with it, so that the caller does not wait for a thread that is lost.
    let sender = Rc::new(Cell::new(Some(sender)));
    while let Some((index, job)) = next() {
        let (fatal, abandoned) = (sender.clone(), queue.clone());
        REPORTER.set(Some(Box::new(move |error| {
            abandoned.lock().unwrap_or_else(PoisonError::into_inner).clear();
            fatal.take().map(|sender| sender.send((index, Err(error))));
        })));
        let result = run_catching(job);
        REPORTER.take();
        if result.is_err() {
            queue.lock().unwrap_or_else(PoisonError::into_inner).clear();
        }
        sender.set(sender.take().filter(|sender| sender.send((index, result)).is_ok()));
    }
    sender.take()
}
