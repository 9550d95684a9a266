//! Temporary memory that a stream lends to its own launches.
//!
//! A stream runs its work in order, so one piece of memory can serve one call after another with no waiting. A graph
//! may be replayed on any stream, so a capture gets pieces of its own, which belong to the graph.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, Weak};

use mosaic_abi::Element;

use super::{Allocation, View, ViewMut, byte_size};
use crate::backend::Space;
use crate::cuda::drop_released;
use crate::error::lock;
use crate::{Result, Stream};

/// Temporary device memory for work on one stream, from [`Stream::scratch`]. Drop it once that work is submitted.
#[derive(Debug)]
pub struct Scratch<'a, T, const N: usize = 1> {
    stream: &'a Stream,
    piece: Piece,
    shape: [usize; N],
    element: PhantomData<T>,
}

/// What the work that uses a piece goes into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum User {
    Stream,
    /// A CUDA capture, with its number.
    Capture(u64),
    /// A recording on the simulator. Like any recording, it keeps the memory that its commands name.
    Recording,
}

#[derive(Clone, Debug)]
struct Piece {
    memory: Option<Arc<Allocation>>,
    bytes: usize,
    user: User,
}

/// The pieces that a stream is not lending at present.
#[derive(Default)]
pub(crate) struct ScratchPool {
    own: Mutex<Vec<Piece>>,
    /// Those of its latest capture, without their memory, which the graph owns.
    captured: Mutex<Vec<(Piece, Weak<Allocation>)>>,
}

impl Stream {
    /// Lends a row-major tensor of unspecified contents. The work that uses it must be submitted to this stream.
    ///
    /// The stream keeps the memory for the next call, so only a call that needs more than any before it allocates, and
    /// frees it when it is dropped. Under a capture, Mosaic's or another library's, the memory belongs to the graph. After
    /// that graph is destroyed, it is freed when any stream next lends scratch memory outside a capture, or is dropped.
    pub fn scratch<T: Element, const N: usize>(&self, shape: [usize; N]) -> Result<Scratch<'_, T, N>> {
        let user = match (self.is_capturing()?, self.device().as_cuda()) {
            (false, _) => User::Stream,
            (true, Some(cuda)) => User::Capture(cuda.capture_id(self.handle())?),
            (true, None) => User::Recording,
        };
        if user == User::Stream {
            drop_released();
        }
        let piece = self.piece(byte_size(&shape, size_of::<T>())?, user)?;
        Ok(Scratch { stream: self, piece, shape, element: PhantomData })
    }

    fn piece(&self, bytes: usize, user: User) -> Result<Piece> {
        if bytes == 0 {
            return Ok(Piece { memory: None, bytes, user });
        }
        if let Some(piece) = self.scratch_pool().take(user).filter(|piece| piece.bytes >= bytes) {
            return Ok(piece);
        }
        // Rounding up spares a need that grows slowly an allocation at each call, and wastes at most a quarter.
        let bytes = bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(4096));
        let memory = Arc::new(Allocation::new(self.device(), Space::Device, bytes)?);
        if let User::Capture(_) = user {
            self.keep_with_capture(memory.clone())?;
        }
        Ok(Piece { memory: Some(memory), bytes, user })
    }
}

impl ScratchPool {
    fn take(&self, user: User) -> Option<Piece> {
        if user == User::Stream {
            return lock(&self.own).pop();
        }
        let mut captured = lock(&self.captured);
        captured.retain(|(piece, _)| piece.user == user);
        let (piece, memory) = captured.pop()?;
        Some(Piece { memory: Some(memory.upgrade()?), ..piece })
    }

    fn put(&self, piece: &Piece) {
        match (piece.user, &piece.memory) {
            (User::Stream, Some(_)) => lock(&self.own).push(piece.clone()),
            (User::Capture(_), Some(memory)) => {
                lock(&self.captured).push((Piece { memory: None, ..*piece }, Arc::downgrade(memory)));
            }
            _ => {}
        }
    }
}

impl Drop for ScratchPool {
    fn drop(&mut self) {
        drop_released();
    }
}

impl<T: Element, const N: usize> Scratch<'_, T, N> {
    /// The tensor.
    pub fn view_mut(&mut self) -> ViewMut<'_, T, N> {
        View::dense(self.stream.device(), self.piece.memory.as_ref().map_or(0, |memory| memory.address()), self.shape)
    }
}

impl<T, const N: usize> Drop for Scratch<'_, T, N> {
    fn drop(&mut self) {
        self.stream.scratch_pool().put(&self.piece);
    }
}
