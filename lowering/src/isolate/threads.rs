//! The compiler's threads, which are used again and again.
//!
//! nvPTXCompiler never frees the 280 bytes that it allocates for each thread that calls it. And the allocator gives
//! each new thread another arena, so that passing threads would leave partly used pages in all of them.

use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::{io, process, thread};

use super::guard::SignalStack;

/// MLIR and LLVM recurse over regions, types and expressions. Pages that are never touched cost nothing.
const STACK_BYTES: usize = 256 << 20;
const MOST_IDLE: usize = 256;

type Work = Box<dyn FnOnce() -> Box<dyn Send> + Send>;

struct Idle {
    /// A child of `fork` has none of its parent's threads.
    process: u32,
    inbox: mpsc::Sender<Work>,
}

/// The one that has worked last is at the end, and is taken first.
fn idle() -> MutexGuard<'static, Vec<Idle>> {
    static IDLE: Mutex<Vec<Idle>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on a thread with a large stack. What it returns is dropped once that thread is free for more.
pub(crate) fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<()> {
    let free = idle().pop_if(|thread| thread.process == process::id());
    let inbox = match free {
        Some(thread) => thread.inbox,
        None => start()?,
    };
    inbox.send(Box::new(move || Box::new(work()))).map_err(|_| io::Error::other("it has ended"))
}

fn start() -> io::Result<mpsc::Sender<Work>> {
    let (inbox, incoming) = mpsc::channel::<Work>();
    let own = inbox.clone();
    let serve = move || {
        let _stack = SignalStack::install();
        for work in incoming {
            let _outcome = work();
            let mut idle = idle();
            if idle.len() >= MOST_IDLE {
                return;
            }
            idle.push(Idle { process: process::id(), inbox: own.clone() });
        }
    };
    thread::Builder::new().name("mosaic-compile".into()).stack_size(STACK_BYTES).spawn(serve).map(|_| inbox)
}
