//! Programs that are still being compiled while XLA compiles their calls.
//!
//! Such a call has a promise's ticket in place of an artifact file, and no attribute `launch`. It runs only in this process.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use mosaic_abi::Status;
use mosaic_runtime::process::interrupt;
use mosaic_runtime::{Error, Result};

use crate::{Module, lock};

/// No artifact file begins so.
const PREFIX: &str = "promise ";

static PROMISES: Mutex<BTreeMap<Vec<u8>, Weak<Promise>>> = Mutex::new(BTreeMap::new());

/// A program with the attribute `launch`, or in the end `None` if its compile has failed.
pub struct Promise(OnceLock<Option<(Arc<Module>, Vec<u64>)>>);

impl Promise {
    /// A promise, and its ticket.
    pub fn new() -> (Arc<Self>, Vec<u8>) {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let ticket = format!("{PREFIX}{}", COUNT.fetch_add(1, Relaxed)).into_bytes();
        let (promise, mut promises) = (Arc::new(Self(OnceLock::new())), lock(&PROMISES));
        promises.retain(|_, promise| promise.strong_count() > 0);
        promises.insert(ticket.clone(), Arc::downgrade(&promise));
        (promise, ticket)
    }

    /// Gives it the program, and what the attribute `launch` would hold.
    pub fn keep(&self, module: Arc<Module>, launch: Vec<u64>) {
        let _ = self.0.set(Some((module, launch)));
    }

    /// Has its calls fail, unless it has been kept.
    pub fn abandon(&self) {
        let _ = self.0.set(None);
    }

    /// The one that the attribute `artifact` names, if that is a ticket.
    pub(super) fn of(artifact: &[u8]) -> Result<Option<Arc<Self>>> {
        let find = || lock(&PROMISES).get(artifact).and_then(Weak::upgrade);
        let gone = || Error::new(Status::NOT_FOUND, "the custom call's program is not in this process");
        artifact.starts_with(PREFIX.as_bytes()).then(|| find().ok_or_else(gone)).transpose()
    }

    /// Only a call from another thread than the one that compiles has to wait.
    pub(super) fn wait(&self) -> Result<(Arc<Module>, &[u64])> {
        loop {
            match self.0.get() {
                Some(Some((module, launch))) => return Ok((module.clone(), launch)),
                Some(None) => return Err(Error::new(Status::COMPILE_FAILED, "another thread's compile has failed")),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
            interrupt::check().map_err(Error::interrupted)?;
        }
    }
}
