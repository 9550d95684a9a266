//! Awaiting a stream.
//!
//! A thread sleeps in the driver for each future that has to wait. A host function in the stream would hold back the work
//! behind it, and is never called after a hardware fault.

use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use mosaic_abi::Status;
use mosaic_process::lock;

use crate::{Error, Event, Result, Stream};

/// The future of [`Stream::finished`]. Dropping it cancels nothing, and leaves a failed check for the next wait.
#[must_use = "a future does nothing unless it is awaited"]
pub struct Finished {
    event: Result<Arc<Event>>,
    /// Once a thread waits.
    progress: Option<Arc<Mutex<Progress>>>,
}

enum Progress {
    Awaited(Waker),
    Ended(Result<()>),
}

impl Stream {
    /// Like [`synchronize`](Self::synchronize), as a future for any executor. It covers the work that was submitted before
    /// this call, and later work does not wait for it.
    pub fn finished(&self) -> Finished {
        let event = self.record_with("finished", |backend| backend.create_sleeping_event());
        Finished { event: event.map(Arc::new), progress: None }
    }
}

impl Finished {
    fn is_done(&mut self, waker: &Waker) -> Result<bool> {
        let event = self.event.clone()?;
        if let Some(progress) = &self.progress {
            let mut progress = lock(progress);
            let Progress::Ended(outcome) = &*progress else {
                let old = std::mem::replace(&mut *progress, Progress::Awaited(waker.clone()));
                // Dropping a waker runs the executor's code.
                drop(progress);
                drop(old);
                return Ok(false);
            };
            let outcome = outcome.clone();
            drop(progress);
            return outcome.and_then(|()| event.take_faults()).map(|()| true);
        }
        if event.is_done()? {
            return Ok(true);
        }
        let progress = Arc::new(Mutex::new(Progress::Awaited(waker.clone())));
        let shared = progress.clone();
        let wait = move || {
            let outcome = event.wait();
            drop(event);
            let before = std::mem::replace(&mut *lock(&shared), Progress::Ended(outcome));
            if let Progress::Awaited(waker) = before {
                waker.wake();
            }
        };
        std::thread::Builder::new().name("mosaic await".into()).spawn(wait).map_err(|error| {
            Error::new(Status::HOST_OUT_OF_MEMORY, format!("cannot start a thread to await the stream: {error}"))
        })?;
        self.progress = Some(progress);
        Ok(false)
    }
}

impl Future for Finished {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        match self.is_done(context.waker()) {
            Ok(false) => Poll::Pending,
            outcome => Poll::Ready(outcome.map(drop)),
        }
    }
}

impl fmt::Debug for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Finished").field(&self.event).finish()
    }
}
