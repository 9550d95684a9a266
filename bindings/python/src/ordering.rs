//! Keeps a launch in order with the streams and the allocators of its tensors' libraries.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use mosaic::Status;
use mosaic::runtime::{self, Arg, Event, Stream};
use mosaic_interop::{Place, Queues, lock};
use pyo3::prelude::*;
use smallvec::SmallVec;

use crate::dlpack;
use crate::error::Result;

/// What a call on a GPU must respect.
#[derive(Default)]
pub struct Ties {
    /// The current streams of the tensors' libraries, other than the launch's own. Each made some of its tensors, and
    /// will use them, or their memory, next.
    pub streams: SmallVec<[usize; 2]>,
    /// The DLPack capsules of libraries that have no such stream. Only holding one keeps its memory from reuse.
    pub capsules: Vec<Py<PyAny>>,
    /// A tensor whose library may give scratch memory, with that library's current stream.
    pub allocator: Option<(Py<PyAny>, usize)>,
}

/// The objects that hold scratch memory, by its address.
type Owners = Mutex<HashMap<u64, Py<PyAny>>>;

/// The end of a launch.
#[pyclass(frozen, module = "mosaic")]
struct Completion(Event);

#[pymethods]
impl Completion {
    /// If the driver cannot say, the context is lost, and nothing runs any more.
    fn is_done(&self) -> bool {
        self.0.is_passed().unwrap_or(true)
    }
}

/// Holds back the later work of `then` until `first` has done what it has now.
fn order(first: &Stream, then: &Stream) -> runtime::Result<()> {
    then.wait(&first.record()?)
}

impl Ties {
    /// Has `stream` wait for the libraries' streams again, before it writes memory that one of them has just given. Another
    /// thread may have used and freed that since the call began.
    ///
    /// # Safety
    /// As for [`submit`](Self::submit), whose `work` this is part of.
    pub unsafe fn catch_up(&self, place: Place, stream: &Stream, is_captured: bool) -> runtime::Result<()> {
        self.streams.iter().try_for_each(|&handle| {
            // SAFETY: the caller's promise.
            let (other, is_other_captured) = unsafe { Queues::at(place)?.stream(handle)? };
            if is_other_captured || !is_captured { order(other, stream) } else { Ok(()) }
        })
    }

    /// Runs `work` with Python's lock released. It gets the stream `handle`, and whether that is being captured.
    ///
    /// # Safety
    /// As for [`Queues::submit`], and the other streams are alive at that place too.
    #[inline]
    pub unsafe fn submit<T: Send>(
        &self,
        py: Python<'_>,
        (place, handle): (Place, usize),
        args: &[Arg<'_>],
        work: impl FnOnce(&Stream, bool) -> Result<T> + Send,
    ) -> Result<T> {
        // SAFETY: the caller's promise.
        unsafe {
            if self.streams.is_empty() && self.capsules.is_empty() && self.allocator.is_none() {
                return py.detach(|| Queues::at(place)?.submit(handle, args, |stream, it| Ok(work(stream, it)))?);
            }
            self.submit_tied(py, (place, handle), work)
        }
    }

    /// # Safety
    /// As for [`submit`](Self::submit), on a GPU.
    unsafe fn submit_tied<T: Send>(
        &self,
        py: Python<'_>,
        (place, handle): (Place, usize),
        work: impl FnOnce(&Stream, bool) -> Result<T> + Send,
    ) -> Result<T> {
        let capsules: Vec<_> = self.capsules.iter().map(|capsule| capsule.clone_ref(py)).collect();
        let allocator = self.allocator.as_ref().map(|(like, stream)| (like.clone_ref(py), *stream));
        // It goes back to its allocator only when that one's stream waits for the work.
        let scratch = Arc::<Owners>::default();
        let mut held = None;
        let result = py.detach(|| {
            let queues = Queues::at(place)?;
            // SAFETY: the caller's promise.
            let find = |handle| unsafe { queues.stream(handle) };
            let (stream, was_captured) = find(handle)?;
            let mut others = SmallVec::<[(usize, &'static Stream); 2]>::new();
            for &handle in &self.streams {
                let (other, is_other_captured) = find(handle)?;
                // A stream that waits for a captured one joins the capture. A captured one cannot wait for any other.
                if is_other_captured || !was_captured {
                    order(other, stream)?;
                    others.push((handle, other));
                }
            }
            let is_captured = if others.is_empty() { was_captured } else { find(handle)?.1 };
            let allocator = allocator.and_then(|(like, home)| {
                let other = others.iter().find(|other| other.0 == home).map(|other| other.1);
                (home == handle || other.is_some()).then_some((like, other))
            });
            let result = match allocator.filter(|(like, _)| !is_captured || knows_graphs(like)) {
                Some((like, home)) => {
                    let (scratch, freed) = (scratch.clone(), Rc::new(RefCell::new(Vec::new())));
                    let noted = freed.clone();
                    let free = move |address, _| noted.borrow_mut().push(address);
                    let allocate = move |bytes| {
                        // A loop in a host function could otherwise fill the GPU with its temporaries.
                        for address in freed.take() {
                            home.map_or(Ok(()), |home| order(stream, home))?;
                            let _owner = lock(&scratch).remove(&address);
                        }
                        let address = allocate(&like, bytes, &scratch)?;
                        // Another thread may have used and freed this memory since the streams were ordered.
                        home.map_or(Ok(()), |home| order(home, stream)).map(|()| address)
                    };
                    // SAFETY: the library reuses the memory in the order of its current stream, which is this one or
                    // waits for it below. Under a capture the memory is from the graph's own pool.
                    unsafe { stream.with_scratch_allocator(allocate, free, || work(stream, is_captured)) }
                }
                None => work(stream, is_captured),
            };
            // A call that fails may have launched a first kernel, and a capture must get its streams back.
            let joined = others.iter().try_for_each(|(_, other)| order(stream, other));
            let kept = match (capsules.is_empty(), is_captured) {
                (true, _) => Ok(()),
                (false, true) => stream.keep_with_capture(capsules),
                (false, false) => stream.record().map(|end| held = Some((Completion(end), capsules))),
            };
            result.and_then(|value| Ok(joined.and(kept).map(|()| value)?))
        });
        if let Some(held) = held {
            py.import("mosaic._in_flight")?.call_method1("hold", held)?;
        }
        result
    }
}

/// Whether the allocator of this tensor's library keeps what a capture has used for that graph.
fn knows_graphs(like: &Py<PyAny>) -> bool {
    Python::attach(|py| dlpack::helpers(py)?.call_method1("is_torch", (like.bind(py).get_type(),))?.is_truthy())
        .unwrap_or(false)
}

/// The address of new memory from the library of `like`. Its owner goes into `owners`.
fn allocate(like: &Py<PyAny>, bytes: usize, owners: &Owners) -> runtime::Result<u64> {
    Python::attach(|py| {
        let made = dlpack::helpers(py).and_then(|helpers| helpers.call_method1("allocate", (like, bytes))?.extract());
        let (owner, address): (Py<PyAny>, u64) = made.map_err(|error| {
            runtime::Error::new(
                Status::OUT_OF_MEMORY,
                format!("cannot allocate {bytes} bytes of scratch memory: {error}"),
            )
        })?;
        lock(owners).insert(address, owner);
        Ok(address)
    })
}
