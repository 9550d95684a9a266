//! The names of devices, contexts and streams, which NVTX tools, our errors and our traces all show.
//!
//! A name belongs to the driver's object, so all our handles of one object share it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use mosaic_process::lock;

use crate::backend::Handle;
use crate::cuda::Cuda;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Object {
    Device(usize),
    Context(usize),
    /// By the identity of its device, and its handle.
    Stream(usize, usize),
}

static NAMES: Mutex<BTreeMap<Object, Weak<Name>>> = Mutex::new(BTreeMap::new());

#[doc(hidden)]
pub struct Name {
    /// Its place in the table, if it has one.
    object: Option<Object>,
    /// What to tell a tool about. The simulator's objects are unknown to tools.
    handle: Option<mosaic_ranges::Handle>,
    /// How to speak of the object while it has no name from us.
    description: String,
    given: Mutex<Option<String>>,
}

impl Name {
    fn new(object: Option<Object>, handle: Option<mosaic_ranges::Handle>, description: String) -> Arc<Self> {
        Arc::new(Self { object, handle, description, given: Mutex::default() })
    }

    /// The name that `object` has, or a blank one. An object that `is_new` may have the handle of one that is gone.
    fn of(object: Object, handle: Option<mosaic_ranges::Handle>, description: String, is_new: bool) -> Arc<Self> {
        let mut names = lock(&NAMES);
        names.get(&object).filter(|_| !is_new).and_then(Weak::upgrade).unwrap_or_else(|| {
            let name = Self::new(Some(object), handle, description);
            names.insert(object, Arc::downgrade(&name));
            name
        })
    }

    pub(crate) fn for_stream(identity: usize, is_cuda: bool, stream: Handle, is_ours: bool) -> Arc<Self> {
        static STREAMS: AtomicUsize = AtomicUsize::new(1);
        let handle = is_cuda.then_some(mosaic_ranges::Handle::Stream(stream.0));
        let description = if stream.0 == 0 { "default stream".into() } else { format!("stream {:#x}", stream.0) };
        let name = Self::of(Object::Stream(identity, stream.0), handle, description, is_ours);
        if is_ours {
            name.set(&format!("mosaic stream {}", STREAMS.fetch_add(1, Relaxed)));
        }
        name
    }

    /// The name of a stream that a back end knows only by its handle.
    pub fn find_stream(identity: usize, stream: Handle) -> Option<Arc<Self>> {
        lock(&NAMES).get(&Object::Stream(identity, stream.0)).and_then(Weak::upgrade)
    }

    /// What to call a GPU that we may not have opened.
    pub fn of_device(ordinal: usize) -> String {
        let name = lock(&NAMES).get(&Object::Device(ordinal)).and_then(Weak::upgrade);
        name.map_or_else(|| format!("cuda:{ordinal}"), |name| name.get())
    }

    pub fn get(&self) -> String {
        lock(&self.given).as_ref().unwrap_or(&self.description).clone()
    }

    pub(crate) fn set(&self, name: &str) {
        // The lock is held meanwhile, so that the tool ends up with the same name as we do.
        let mut given = lock(&self.given);
        self.handle.into_iter().for_each(|handle| mosaic_ranges::name(handle, name));
        *given = Some(name.to_owned());
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        let mut names = lock(&NAMES);
        if let Some(object) = self.object.filter(|it| names.get(it).is_some_and(|name| name.strong_count() == 0)) {
            names.remove(&object);
        }
    }
}

pub(crate) struct DeviceNames {
    pub device: Arc<Name>,
    pub context: Arc<Name>,
}

impl DeviceNames {
    pub fn for_simulator() -> Self {
        let [device, context] = ["sim (simulated H100)", "context on sim"].map(|it| Name::new(None, None, it.into()));
        Self { device, context }
    }

    /// Where another library made the context, the names are that library's to give.
    pub fn for_cuda(cuda: &Cuda) -> Self {
        use mosaic_ranges::Handle::{Context, Device};
        let (ordinal, address) = (cuda.info().ordinal, cuda.context());
        let descriptions = [format!("cuda:{ordinal} ({})", cuda.info().name), format!("context on cuda:{ordinal}")];
        let [device, context] = descriptions;
        let device = Name::of(Object::Device(ordinal), Some(Device(ordinal as i32)), device, false);
        let context = Name::of(Object::Context(address), Some(Context(address)), context, false);
        for name in
            [&device, &context].into_iter().filter(|name| cuda.has_made_context() && lock(&name.given).is_none())
        {
            name.set(&format!("mosaic {}", name.description));
        }
        Self { device, context }
    }
}
