use std::ffi::c_void;
use std::fmt;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use mosaic_process::lock;

use crate::backend::{Capture, Handle};
use crate::commands::Recorder;
use crate::device::Owner;
use crate::fault::FaultSlot;
use crate::memory::ScratchPool;
use crate::names::Name;
use crate::release::give_back;
use crate::unreported::Inbox;
use crate::{Device, Error, Result, registry};

/// How many launches a hardware fault can name.
const HISTORY: usize = 16;

/// A queue of work that a device does in order. Clones share it, and any thread may use it.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

/// Where the work before an event reports: its stream's inbox, and those that the stream was watching.
pub(crate) struct Sources {
    stream: Weak<Inner>,
    pub inboxes: Vec<Arc<Inbox>>,
}

impl Sources {
    pub fn take(&self) -> Result<()> {
        self.inboxes.iter().filter(|inbox| inbox.slot.is_set()).try_for_each(|inbox| {
            match self.stream.upgrade().map(Stream) {
                Some(stream) => stream.take_from(&inbox.slot),
                None => inbox.take(),
            }
        })
    }
}

struct Inner {
    device: Device,
    handle: Handle,
    owned: bool,
    name: Arc<Name>,
    fault: FaultSlot,
    /// The same slot, to share.
    inbox: Arc<Inbox>,
    /// How many kernels were launched since the last clean synchronisation.
    launched: AtomicUsize,
    /// The keys of the last ones, in a ring.
    history: [AtomicU64; HISTORY],
    recorder: Recorder,
    /// The fault slots of other streams, whose command buffers or events it has met since the last synchronisation.
    watched: Mutex<Vec<Arc<Inbox>>>,
    scratch: ScratchPool,
    /// It is dropped last.
    _owner: Owner,
}

impl Device {
    /// Creates a stream. It does not synchronise with CUDA's default stream.
    pub fn stream(&self) -> Result<Stream> {
        let fault = FaultSlot::new(self)?;
        Ok(Stream::new(self, self.backend().create_stream()?, true, fault, None))
    }

    /// Submits work to a stream that another library owns. Null is CUDA's default stream.
    ///
    /// This allocates the stream's fault slot, so borrow once. It may be done during a capture.
    ///
    /// # Safety
    /// `stream` is null or a `CUstream` of this device's context, and outlives the result and its clones.
    pub unsafe fn borrow_stream(&self, stream: *mut c_void) -> Result<Stream> {
        Stream::borrowed(self, Handle(stream as usize), None)
    }
}

impl Stream {
    pub(crate) fn borrowed(device: &Device, handle: Handle, owner: Owner) -> Result<Self> {
        Ok(Self::new(device, handle, false, FaultSlot::new(device)?, owner))
    }

    fn new(device: &Device, handle: Handle, owned: bool, fault: FaultSlot, _owner: Owner) -> Self {
        let (launched, history, recorder, watched, scratch) = Default::default();
        let name = Name::for_stream(device.identity(), !device.is_simulator(), handle, owned);
        Self(Arc::new(Inner {
            device: device.clone(),
            handle,
            owned,
            inbox: Inbox::new(device, &fault, &name),
            name,
            fault,
            launched,
            history,
            recorder,
            watched,
            scratch,
            _owner,
        }))
    }

    /// What errors, profiles and NVIDIA's tools call it, such as `mosaic stream 1`. NVTX has no way to read a name, so
    /// for a borrowed stream that was not renamed, this gives its handle.
    pub fn name(&self) -> String {
        self.shared_name().get()
    }

    /// Renames it, also if it is borrowed.
    pub fn set_name(&self, name: &str) {
        self.shared_name().set(name);
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its `CUstream`, if it is on a CUDA device.
    pub fn cuda_stream(&self) -> Option<*mut c_void> {
        self.device().cuda_context().map(|_| self.handle().0 as *mut c_void)
    }

    /// Blocks until all its work is done, and reports the first check that failed in it.
    pub fn synchronize(&self) -> Result<()> {
        let _pass = self.outside_recordings("synchronize")?;
        let watched = std::mem::take(&mut *lock(&self.0.watched));
        match self.device().backend().synchronize(self.handle()) {
            Ok(()) => {
                self.0.launched.store(0, Relaxed);
                self.take_fault()
                    .and_then(|()| watched.iter().try_for_each(|inbox| inbox.slot.take(self.handle())))
                    .inspect_err(|_| lock(&self.0.watched).extend(watched))
                    .map_err(|error| self.blame(error))
            }
            Err(error) => {
                lock(&self.0.watched).extend(watched);
                Err(self.name_suspects(error))
            }
        }
    }

    /// Reports a check that has failed by now, without blocking. Each fault is reported once: here, by
    /// any call that waits for its kernel, or by the next launch.
    #[inline]
    pub fn take_fault(&self) -> Result<()> {
        self.take_from(&self.0.fault)
    }

    /// Reports what `slot` holds, and clears it in this stream's order.
    #[inline]
    pub(crate) fn take_from(&self, slot: &FaultSlot) -> Result<()> {
        // Another thread's recording must not catch the clearing.
        let _pass = slot.is_set().then(|| self.submitting());
        slot.take(self.handle()).map_err(|error| self.blame(error))
    }

    /// Like [`take_fault`](Self::take_fault), for a graph that another library captured on `captured` and has replayed
    /// on this stream. Its kernels report to the stream on which they were captured, which need not exist any more.
    #[inline]
    pub fn take_fault_of(&self, captured: &Stream) -> Result<()> {
        self.device().check_owns("stream", captured.device().identity())?;
        self.take_from(&captured.0.fault)
    }

    /// Whether its work goes into a graph, ours or another library's, instead of running.
    #[inline]
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(self.device().backend().capture_status(self.handle())? != Capture::None)
    }

    /// Keeps `value`, such as a [`Program`](crate::Program) or a buffer, alive as long as the graph that is being
    /// captured on this stream, its copies and its executables. The next [`Device::load`] or [`Device::synchronize`]
    /// after that drops it. This is for another library's capture on a GPU, since our own keep what they use.
    pub fn keep_with_capture(&self, value: impl Send + 'static) -> Result<()> {
        let cuda =
            self.device().as_cuda().ok_or_else(|| Error::invalid("no other library can capture on the simulator"))?;
        cuda.keep_with_capture(self.handle(), Box::new(value))
    }

    /// Whether a capture is likely, without the cost of asking the driver.
    #[inline]
    pub(crate) fn may_be_captured(&self) -> bool {
        !self.0.owned || self.is_recording()
    }

    /// Reports the faults of `home` now, and at the next synchronisation.
    pub(crate) fn watch(&self, home: &Stream) -> Result<()> {
        self.watch_later(&home.0.inbox);
        self.take_from(&home.0.fault)
    }

    /// Reports the faults of `inbox` at the next synchronisation, and to events that are recorded before it.
    pub(crate) fn watch_later(&self, inbox: &Arc<Inbox>) {
        let mut watched = lock(&self.0.watched);
        if !watched.iter().chain([&self.0.inbox]).any(|known| Arc::ptr_eq(known, inbox)) {
            watched.push(inbox.clone());
        }
    }

    /// Where all the work that it has been given so far reports.
    pub(crate) fn sources(&self) -> Sources {
        let inboxes = [&self.0.inbox].into_iter().chain(&*lock(&self.0.watched)).cloned().collect();
        Sources { stream: Arc::downgrade(&self.0), inboxes }
    }

    #[inline]
    pub(crate) fn recorder(&self) -> &Recorder {
        &self.0.recorder
    }

    pub(crate) fn scratch_pool(&self) -> &ScratchPool {
        &self.0.scratch
    }

    #[doc(hidden)]
    pub fn shared_name(&self) -> &Arc<Name> {
        &self.0.name
    }

    /// Says that `error` happened here.
    #[cold]
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.with_stream(self.name(), self.device().name())
    }

    #[doc(hidden)]
    #[inline]
    pub fn handle(&self) -> Handle {
        self.0.handle
    }

    pub(crate) fn fault_slot(&self) -> u64 {
        self.0.fault.address()
    }

    /// Adds a kernel to the history. Racing launches may overwrite each other's entry, which costs only a name in a
    /// message and keeps locked instructions off the launch path.
    #[inline]
    pub(crate) fn note_launch(&self, key: u64) {
        let count = self.0.launched.load(Relaxed);
        self.0.history[count % HISTORY].store(key, Relaxed);
        self.0.launched.store(count.wrapping_add(1), Relaxed);
    }

    /// Adds to a hardware fault the kernels that may have caused it, and a check that failed before it.
    #[cold]
    pub(crate) fn name_suspects(&self, error: Error) -> Error {
        let mut error = self.blame(error);
        if !error.is_sticky() {
            return error;
        }
        let count = self.0.launched.load(Relaxed);
        let mut names: Vec<String> = Vec::new();
        for launch in count.saturating_sub(HISTORY)..count {
            let kernel = registry::find(self.0.history[launch % HISTORY].load(Relaxed));
            names.extend(kernel.map(|kernel| kernel.name).filter(|name| !names.contains(name)));
        }
        if let ([name], true) = (names.as_slice(), count <= HISTORY) {
            error = error.with_kernel(name);
        }
        if !names.is_empty() {
            let earlier =
                if count > HISTORY { format!(", after {} other launches", count - HISTORY) } else { "".into() };
            error = error
                .with_note(format!("launched since the last clean synchronisation: {}{earlier}", names.join(", ")));
        }
        match self.take_fault() {
            Ok(()) => error,
            Err(check) => error.with_note(format!("before it, a check failed: {check}")),
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        // The inbox must have all that its kernels report, and freeing it would wait anyway.
        // A borrowed stream may be in its owner's capture, which waiting would ruin.
        if let (true, 1.., Some(cuda)) = (self.owned, self.launched.load(Relaxed), self.device.as_cuda()) {
            give_back(|| cuda.enter_relaxed(|_| self.device.backend().synchronize(self.handle)));
        }
        if self.owned {
            give_back(|| self.device.backend().destroy_stream(self.handle));
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` of {:?}", self.name(), self.device())
    }
}
