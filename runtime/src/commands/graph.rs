//! Owners of a back end's graph handles.

use std::sync::Mutex;

use crate::backend::Handle;
use crate::error::{give_back, lock};
use crate::{Device, Result, Stream};

/// What a capture gave.
pub(super) struct Graph {
    device: Device,
    handle: Handle,
}

impl Graph {
    /// Ends the stream's capture. Gives `None` if it holds no work.
    pub fn end_capture(stream: &Stream) -> Result<Option<Self>> {
        let device = stream.device().clone();
        let graph = Self { handle: device.backend().end_capture(stream.handle())?, device };
        Ok((!graph.device.backend().is_graph_empty(graph.handle)?).then_some(graph))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        give_back(|| self.device.backend().destroy_graph(self.handle));
    }
}

/// A graph that is ready to launch.
pub(super) struct Executable {
    device: Device,
    /// The driver does not let two threads use one at the same time.
    handle: Mutex<Handle>,
}

impl Executable {
    pub fn new(graph: &Graph) -> Result<Self> {
        Ok(Self { handle: graph.device.backend().instantiate(graph.handle)?.into(), device: graph.device.clone() })
    }

    /// Takes on the arguments of `graph`, and says whether that was possible.
    pub fn update(&self, graph: &Graph) -> Result<bool> {
        self.device.backend().update_executable(*lock(&self.handle), graph.handle)
    }

    pub fn launch(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the command buffer keeps the modules and the memory that were recorded.
        unsafe { stream.device().backend().launch_executable(*lock(&self.handle), stream.handle()) }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        give_back(|| self.device.backend().destroy_executable(*lock(&self.handle)));
    }
}
