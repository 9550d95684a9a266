//! [`Graphs`] for the simulator. A graph is a list of back-end calls, with copies of their arguments.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::discriminant;
use std::sync::{Arc, Mutex};

use mosaic_abi::Status;
use mosaic_abi::artifact::{KernelInfo, ParamType};

use super::backend::{Simulator, bad_handle, new_handle};
use crate::backend::{Backend, Capture, Function, Graphs, Handle, Rows};
use crate::error::lock;
use crate::{Error, Grid, Result};

/// Aligned for any parameter, a tensor map included.
#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub(super) struct Chunk([u8; 128]);

pub(super) enum Command {
    Launch { function: Function, grid: Grid, params: Vec<Vec<Chunk>> },
    Copy { to: Rows, from: Rows, width: usize, count: usize },
    Fill { to: Rows, bits: u64, size: usize, count: usize },
}

/// By the stream's handle.
static CAPTURES: Mutex<BTreeMap<usize, Vec<Command>>> = Mutex::new(BTreeMap::new());
/// Graphs and executables alike.
static GRAPHS: Mutex<BTreeMap<usize, Arc<[Command]>>> = Mutex::new(BTreeMap::new());

thread_local! {
    static IS_REPLAYING: Cell<bool> = const { Cell::new(false) };
}

/// Whether the command that this thread is running comes from a graph.
pub(super) fn is_replaying() -> bool {
    IS_REPLAYING.get()
}

/// Adds a command to the stream's capture. Gives false if there is none, so that the command must run.
pub(super) fn capture(stream: Handle, command: impl FnOnce() -> Result<Command>) -> Result<bool> {
    let mut captures = lock(&CAPTURES);
    let Some(commands) = captures.get_mut(&stream.0) else { return Ok(false) };
    commands.push(command()?);
    Ok(true)
}

/// Copies a launch's parameters. `by_value` has the size of each that is passed in memory, and zero for the others.
///
/// # Safety
/// `params` holds the address of each parameter's value, and then that of the fault slot's address.
pub(super) unsafe fn copy_params(kernel: &KernelInfo, by_value: &[usize], params: &[usize]) -> Result<Vec<Vec<Chunk>>> {
    let mut sizes = Vec::new();
    for param in &kernel.params {
        match &param.ty {
            ParamType::Scalar(dtype) => sizes.push(dtype.size()),
            ParamType::Tensor(tensor) => sizes.extend(std::iter::repeat_n(8, 3 + 2 * tensor.shape.len())),
            ParamType::Pointer | ParamType::TensorMap => sizes.push(8),
            other => return Err(Error::new(Status::NOT_SUPPORTED, format!("the simulator cannot record a {other}"))),
        }
    }
    let copy = |(index, &address): (usize, &usize)| {
        let size = by_value.get(index).filter(|&&bytes| bytes > 0).or(sizes.get(index)).copied().unwrap_or(8);
        let mut chunks = vec![Chunk([0; 128]); size.div_ceil(128)];
        // SAFETY: the caller's promise, and the chunks have room.
        unsafe { chunks.as_mut_ptr().cast::<u8>().copy_from(address as *const u8, size) };
        chunks
    };
    Ok(params.iter().enumerate().map(copy).collect())
}

fn find(graph: Handle) -> Result<Arc<[Command]>> {
    lock(&GRAPHS).get(&graph.0).cloned().ok_or_else(bad_handle)
}

fn keep(commands: Arc<[Command]>) -> Handle {
    let handle = new_handle();
    lock(&GRAPHS).insert(handle.0, commands);
    handle
}

impl Graphs for Simulator {
    fn begin_capture(&self, stream: Handle) -> Result<()> {
        let mut captures = lock(&CAPTURES);
        if captures.contains_key(&stream.0) {
            return Err(Error::new(Status::ILLEGAL_STATE, "the stream is being captured already"));
        }
        captures.insert(stream.0, Vec::new());
        Ok(())
    }

    fn capture_status(&self, stream: Handle) -> Result<Capture> {
        Ok(if lock(&CAPTURES).contains_key(&stream.0) { Capture::Active } else { Capture::None })
    }

    fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let commands = lock(&CAPTURES).remove(&stream.0);
        Ok(keep(commands.ok_or_else(|| Error::new(Status::ILLEGAL_STATE, "the stream is not being captured"))?.into()))
    }

    fn is_graph_empty(&self, graph: Handle) -> Result<bool> {
        Ok(find(graph)?.is_empty())
    }

    fn destroy_graph(&self, graph: Handle) -> Result<()> {
        lock(&GRAPHS).remove(&graph.0).map(drop).ok_or_else(bad_handle)
    }

    fn instantiate(&self, graph: Handle) -> Result<Handle> {
        find(graph).map(keep)
    }

    fn update_executable(&self, executable: Handle, graph: Handle) -> Result<bool> {
        let (old, new) = (find(executable)?, find(graph)?);
        let is_alike = old.iter().map(discriminant).eq(new.iter().map(discriminant));
        if is_alike {
            lock(&GRAPHS).insert(executable.0, new);
        }
        Ok(is_alike)
    }

    unsafe fn launch_executable(&self, executable: Handle, stream: Handle) -> Result<()> {
        let commands = find(executable)?;
        IS_REPLAYING.set(true);
        // SAFETY: the caller's promise. Each command has the arguments with which it was captured.
        let outcome = commands.iter().try_for_each(|command| unsafe {
            match *command {
                Command::Copy { to, from, width, count } => self.copy(stream, to, from, width, count),
                Command::Fill { to, bits, size, count } => self.fill(stream, to, bits, size, count),
                Command::Launch { ref function, ref grid, ref params } => {
                    let mut pointers: Vec<_> = params.iter().map(|param| param.as_ptr().cast_mut().cast()).collect();
                    self.launch(stream, function, grid, pointers.as_mut_ptr())
                }
            }
        });
        IS_REPLAYING.set(false);
        outcome
    }

    fn destroy_executable(&self, executable: Handle) -> Result<()> {
        self.destroy_graph(executable)
    }
}
