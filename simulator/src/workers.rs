//! Spreads a launch's clusters over the host's threads.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread;

use mosaic_abi::{Error, Result};
use mosaic_process::{PerProcess, interrupt, lock};

use crate::floats::ExactFloats;
use crate::launch::Launch;
use crate::scheduler::Worker;
use crate::streams::{self, Stamps};
use crate::watch;

/// This many clusters run before any other starts, so that the usual report does not depend on the host's timing.
const LEADING_CLUSTERS: usize = 2;

/// The rest get threads of their own if they are likely to take this many steps.
const WORTH_THREADS: u64 = 20_000;

fn cores() -> usize {
    static CORES: PerProcess<usize> = PerProcess::new();
    *CORES.get_or_make(|| thread::available_parallelism().map_or(1, usize::from))
}

impl Launch<'_> {
    /// Runs every block, and gives the first thing that the kernel does wrong. `stream` is the handle of its stream.
    pub fn run(mut self, stream: usize) -> Result<()> {
        let _floats = ExactFloats::enter();
        let stamps = Stamps { packing: self.packing, sites: self.module.origins.clone() };
        let what = format!("kernel `{}`", self.kernel.info.name);
        self.operation = streams::submit(stream, what, Some(stamps), self.grid.programmatic);
        let mut first = Worker::new(&self);
        let steps = first.run(LEADING_CLUSTERS);
        let left = self.clusters.count().saturating_sub(LEADING_CLUSTERS);
        let spread =
            !self.kernel.serial && steps.saturating_mul(left as u64) >= WORTH_THREADS * LEADING_CLUSTERS as u64;
        let helpers =
            if spread && !self.is_cut_off(usize::MAX) { watch::affordable_helpers(cores().min(left) - 1) } else { 0 };
        self.helpers.store(helpers, Relaxed);
        thread::scope(|scope| {
            // Nothing is ever sent: the channel closes when the last helper has ended.
            let (busy, all_ended) = mpsc::channel::<()>();
            for busy in std::iter::repeat_n(busy, helpers) {
                let help = || (Worker::new(&self).run(usize::MAX), drop(busy));
                // Without this thread, the others do its share.
                let _ = thread::Builder::new().name("mosaic-sim".into()).spawn_scoped(scope, help);
            }
            first.run(usize::MAX);
            while all_ended.recv_timeout(interrupt::PERIOD) == Err(mpsc::RecvTimeoutError::Timeout) {
                self.is_interrupted.fetch_or(interrupt::check().is_err(), Relaxed);
            }
        });
        if self.is_interrupted.load(Relaxed) {
            return Err(Error::interrupted(interrupt::Interrupted));
        }
        lock(&self.failure).take().map_or(Ok(()), Err)
    }
}
