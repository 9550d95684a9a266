//! Another library's memory that only one stream may use, because its owner waits for no other before it frees that.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use mosaic_process::lock;

use super::Strided;
use crate::backend::Handle;
use crate::{Arg, Error, Result, Stream};

static ALL: Mutex<Vec<(Handle, Range<u64>)>> = Mutex::new(Vec::new());
/// Whether that has any, for the launch path to read without the lock.
static HAS_ANY: AtomicBool = AtomicBool::new(false);

/// While it lives, other streams and all recordings refuse these addresses.
#[cfg(feature = "cudarc")]
pub(crate) struct Confinement((Handle, Range<u64>));

#[cfg(feature = "cudarc")]
impl Confinement {
    pub fn new(stream: &Stream, addresses: Range<u64>) -> Self {
        let (mut all, entry) = (lock(&ALL), (stream.handle(), addresses));
        all.push(entry.clone());
        HAS_ANY.store(true, Relaxed);
        Self(entry)
    }
}

#[cfg(feature = "cudarc")]
impl Drop for Confinement {
    fn drop(&mut self) {
        let mut all = lock(&ALL);
        if let Some(at) = all.iter().position(|entry| *entry == self.0) {
            all.swap_remove(at);
        }
        HAS_ANY.store(!all.is_empty(), Relaxed);
    }
}

impl Stream {
    /// Fails if an argument is confined to another stream, or is about to be recorded.
    #[inline]
    pub(crate) fn admit(&self, args: &[Arg<'_>]) -> Result<()> {
        if !HAS_ANY.load(Relaxed) {
            return Ok(());
        }
        args.iter().try_for_each(|arg| match arg {
            Arg::Tensor(view) => self.admit_tensor(&view.memory),
            Arg::TensorMap(map) => self.admit_address(map.address),
            _ => Ok(()),
        })
    }

    pub(crate) fn admit_tensor(&self, tensor: &Strided<'_>) -> Result<()> {
        if HAS_ANY.load(Relaxed) && !tensor.is_empty() { self.admit_address(tensor.address) } else { Ok(()) }
    }

    fn admit_address(&self, address: u64) -> Result<()> {
        let all = lock(&ALL);
        let mut streams =
            all.iter().filter(|(_, range)| range.contains(&address)).map(|&(stream, _)| stream).peekable();
        if streams.peek().is_none() || !self.is_recording() && streams.any(|stream| stream == self.handle()) {
            return Ok(());
        }
        let error = Error::invalid("a view from `with_slices` serves only that call's stream, and cannot be recorded");
        Err(error.with_remedy("copy it to a `Buffer` first"))
    }
}
