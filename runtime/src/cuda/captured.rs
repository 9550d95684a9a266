//! Memory that lives as long as a graph, whoever captures it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use super::Cuda;
use super::api::out;
use crate::Result;
use crate::backend::Handle;
use crate::error::{give_back, lock};
use crate::memory::Allocation;

/// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC`.
const NO_DESTRUCTOR_SYNC: u32 = 1;

/// Memory whose graphs are gone. The driver says so on a thread that may not call it, so the freeing comes later.
static RETIRED: Mutex<Vec<Arc<Allocation>>> = Mutex::new(Vec::new());

/// Frees the memory of the graphs that have been destroyed.
pub(crate) fn free_retired() {
    let retired = std::mem::take(&mut *lock(&RETIRED));
    drop(retired);
}

/// # Safety
/// `memory` came from `Arc::<Allocation>::into_raw`, and is not used again.
unsafe extern "C" fn retire(memory: *mut c_void) {
    // SAFETY: the caller's promise.
    lock(&RETIRED).push(unsafe { Arc::from_raw(memory.cast()) });
}

impl Cuda {
    /// The number of the capture that is under way on a stream, which no other capture has, and its graph.
    pub fn capture(&self, stream: Handle) -> Result<(u64, Handle)> {
        let (mut status, mut id, mut graph) = (0, 0, 0);
        // SAFETY: the handle is alive, and the call writes the three results that it is given places for.
        self.enter(|api| unsafe {
            api.cuStreamGetCaptureInfo_v2(stream.0, &mut status, &mut id, &mut graph, null_mut(), null_mut())
        })?;
        Ok((id, Handle(graph)))
    }

    /// Keeps `memory` until the graph, its copies and its executables are destroyed, and their launches have ended.
    pub fn keep_with_graph(&self, graph: Handle, memory: Arc<Allocation>) -> Result<()> {
        self.enter_relaxed(|api| {
            let data = Arc::into_raw(memory).cast_mut().cast();
            // SAFETY: the call writes one handle. The driver calls `retire` once, unless this fails.
            let object = out(|object| unsafe { api.cuUserObjectCreate(object, data, retire, 1, NO_DESTRUCTOR_SYNC) })
                // SAFETY: the driver did not take it.
                .inspect_err(|_| unsafe { retire(data) })?;
            // SAFETY: both handles are alive.
            let kept = unsafe { api.cuGraphRetainUserObject(graph.0, object, 1, 0) };
            // SAFETY: this is the reference that the object was made with.
            give_back(|| unsafe { api.cuUserObjectRelease(object, 1) });
            kept
        })
    }
}
