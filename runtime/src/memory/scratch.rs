//! Temporary memory that a stream lends to its own launches.
//!
//! A stream runs its work in order, so one piece of memory can serve one call after another with no waiting. A graph
//! may be replayed on any stream, so a capture gets pieces of its own, which belong to the graph.

use std::marker::PhantomData;
use std::sync::{Arc, Mutex, Weak};

use mosaic_abi::Element;

use super::{Allocation, View, ViewMut, byte_size};
use crate::backend::{Rows, Space};
use crate::cuda::drop_released;
use crate::error::{give_back, lock};
use crate::{Device, Result, Stream};

/// Temporary device memory for work on one stream, from [`Stream::scratch`]. Drop it once that work is submitted.
#[derive(Debug)]
pub struct Scratch<'a, T, const N: usize = 1> {
    stream: &'a Stream,
    values: Piece,
    counters: Piece,
    shape: [usize; N],
    counter_count: usize,
    element: PhantomData<T>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Contents {
    Any,
    Zeros,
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
    contents: Contents,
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
    /// Lends a row-major tensor of unspecified contents, and `counters` numbers that are zero. The work that uses them
    /// must be submitted to this stream, and must leave the counters zero again.
    ///
    /// The stream keeps the memory for the next call, so only a call that needs more than any before it allocates, and
    /// frees it when it is dropped. Under a capture, Mosaic's or another library's, the memory belongs to the graph. After
    /// that graph is destroyed, it is freed when any stream next lends scratch memory outside a capture, or is dropped.
    pub fn scratch<T: Element, const N: usize>(&self, shape: [usize; N], counters: usize) -> Result<Scratch<'_, T, N>> {
        let user = match (self.is_capturing()?, self.device().as_cuda()) {
            (false, _) => User::Stream,
            (true, Some(cuda)) => User::Capture(cuda.capture_id(self.handle())?),
            (true, None) => User::Recording,
        };
        if user == User::Stream {
            drop_released();
        }
        Ok(Scratch {
            stream: self,
            values: self.piece(byte_size(&shape, size_of::<T>())?, Contents::Any, user)?,
            counters: self.piece(byte_size(&[counters], size_of::<u32>())?, Contents::Zeros, user)?,
            shape,
            counter_count: counters,
            element: PhantomData,
        })
    }

    fn piece(&self, bytes: usize, contents: Contents, user: User) -> Result<Piece> {
        if bytes == 0 {
            return Ok(Piece { memory: None, bytes, contents, user });
        }
        if let Some(piece) = self.scratch_pool().take(contents, user).filter(|piece| piece.bytes >= bytes) {
            return Ok(piece);
        }
        // Rounding up spares a need that grows slowly an allocation at each call, and wastes at most a quarter.
        let bytes = bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(4096));
        let memory = Arc::new(Allocation::new(self.device(), Space::Device, bytes)?);
        if contents == Contents::Zeros {
            match self.device().as_cuda() {
                Some(cuda) => cuda.enter_relaxed(|_| clear_now(self.device(), memory.address(), bytes))?,
                None => clear_now(self.device(), memory.address(), bytes)?,
            }
        }
        if let User::Capture(_) = user {
            self.keep_with_capture(memory.clone())?;
        }
        Ok(Piece { memory: Some(memory), bytes, contents, user })
    }
}

/// Zeroes new memory on a stream of its own, so that no capture takes it for part of the graph.
fn clear_now(device: &Device, address: u64, bytes: usize) -> Result<()> {
    let backend = device.backend();
    let stream = backend.create_stream()?;
    // SAFETY: the caller owns the memory, and this waits for the fill.
    let filled = unsafe { backend.fill(stream, Rows { address, pitch: 1 }, 0, 1, bytes) };
    let result = filled.and_then(|()| backend.synchronize(stream));
    give_back(|| backend.destroy_stream(stream));
    result
}

impl ScratchPool {
    fn take(&self, contents: Contents, user: User) -> Option<Piece> {
        if user == User::Stream {
            let mut own = lock(&self.own);
            let index = own.iter().rposition(|piece| piece.contents == contents)?;
            return Some(own.remove(index));
        }
        let mut captured = lock(&self.captured);
        captured.retain(|(piece, _)| piece.user == user);
        let index = captured.iter().rposition(|(piece, _)| piece.contents == contents)?;
        let (piece, memory) = captured.remove(index);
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
    /// The tensor, and the counters.
    pub fn views(&mut self) -> (ViewMut<'_, T, N>, ViewMut<'_, u32>) {
        let (device, address) =
            (self.stream.device(), |piece: &Piece| piece.memory.as_ref().map_or(0, |m| m.address()));
        let values = View::dense(device, address(&self.values), self.shape);
        (values, View::dense(device, address(&self.counters), [self.counter_count]))
    }
}

impl<T, const N: usize> Drop for Scratch<'_, T, N> {
    fn drop(&mut self) {
        self.stream.scratch_pool().put(&self.values);
        self.stream.scratch_pool().put(&self.counters);
    }
}
