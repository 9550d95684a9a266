use std::fmt;
use std::time::Duration;

use crate::backend::{Backend, Handle};
use crate::release::give_back;
use crate::stream::Sources;
use crate::{Device, Result, Stream};

/// A point in a stream's work, made by [`Stream::record`].
pub struct Event {
    device: Device,
    handle: Handle,
    sources: Sources,
}

impl Stream {
    /// Marks the point after all the work submitted so far.
    pub fn record(&self) -> Result<Event> {
        self.record_with("record", |backend| backend.create_event())
    }

    pub(crate) fn record_with(&self, call: &str, create: fn(&dyn Backend) -> Result<Handle>) -> Result<Event> {
        let _pass = self.outside_recordings(call)?;
        let backend = self.device().backend();
        let event = Event { device: self.device().clone(), handle: create(backend)?, sources: self.sources() };
        backend.record_event(event.handle, self.handle())?;
        Ok(event)
    }

    /// Holds back later work in this stream until `event` is reached. The host does not wait. A check that fails
    /// before the event, on the same device, is then reported by waits for this stream too.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let _pass = self.outside_recordings("wait")?;
        // The driver lets a stream wait for an event of any CUDA context.
        if self.device().cuda_context().is_none() || event.device.cuda_context().is_none() {
            self.device().check_owns("event", event.device.identity())?;
        }
        self.device().backend().wait_for_event(self.handle(), event.handle)?;
        if event.device.identity() == self.device().identity() {
            event.sources.inboxes.iter().for_each(|inbox| self.watch_later(inbox));
        }
        Ok(())
    }
}

impl Event {
    /// Blocks until the point is reached, and reports a check that has failed in its stream.
    pub fn synchronize(&self) -> Result<()> {
        self.wait()?;
        self.take_faults()
    }

    pub(crate) fn take_faults(&self) -> Result<()> {
        self.sources.take()
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.device.backend().synchronize_event(self.handle)
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Whether the point has been reached. If so, it reports a failed check as [`synchronize`](Self::synchronize) does.
    pub fn is_done(&self) -> Result<bool> {
        let is_done = self.device.backend().is_event_done(self.handle)?;
        if is_done { self.sources.take().map(|()| true) } else { Ok(false) }
    }

    /// Whether the point has been reached, for a caller that only tidies up. It leaves a failed check for others to report.
    #[doc(hidden)]
    pub fn is_passed(&self) -> Result<bool> {
        self.device.backend().is_event_done(self.handle)
    }

    /// Waits for both events, and gives the device time from `start` to this one; zero if `start` came later.
    pub fn since(&self, start: &Event) -> Result<Duration> {
        self.device.check_owns("event", start.device.identity())?;
        start.synchronize()?;
        self.synchronize()?;
        self.device.backend().elapsed(start.handle, self.handle)
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("device", &self.device).field("handle", &self.handle).finish_non_exhaustive()
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        give_back(|| self.device.backend().destroy_event(self.handle));
    }
}
