//! Capture on the simulator: a stream's calls go into a list, with copies of their arguments.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;

use mosaic_abi::Status;
use mosaic_abi::artifact::{KernelInfo, ParamType};
use mosaic_process::lock;

use crate::backend::{Function, Handle, Rows};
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
pub(super) static CAPTURES: Mutex<BTreeMap<usize, Vec<Command>>> = Mutex::new(BTreeMap::new());

thread_local! {
    pub(super) static IS_REPLAYING: Cell<bool> = const { Cell::new(false) };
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
            &ParamType::Bytes(size) => sizes.push(size),
            other => return Err(Error::new(Status::NOT_SUPPORTED, format!("the simulator cannot record a {other}"))),
        }
    }
    // The slot's address is followed by two more words.
    sizes.resize(by_value.len(), 8);
    sizes.push(24);
    let copy = |(index, &address): (usize, &usize)| {
        let size = by_value.get(index).filter(|&&bytes| bytes > 0).or(sizes.get(index)).copied().unwrap_or(8);
        let mut chunks = vec![Chunk([0; 128]); size.div_ceil(128)];
        // SAFETY: the caller's promise, and the chunks have room.
        unsafe { chunks.as_mut_ptr().cast::<u8>().copy_from(address as *const u8, size) };
        chunks
    };
    Ok(params.iter().enumerate().map(copy).collect())
}
