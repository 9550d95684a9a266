//! The memory of the tensors that a call computes. It comes and goes in the stream's order, so the call need not wait.

use std::collections::HashMap;

use crate::memory::{Scratch, Strided, byte_size};
use crate::{Error, Result, Stream};

/// Gives the address for a result, from its position and its shape.
pub(super) type Placer<'a> = &'a mut dyn FnMut(usize, &[usize]) -> Result<u64>;

pub(super) struct Temporaries<'a> {
    stream: &'a Stream,
    /// By their addresses, each with the number of its owners.
    live: HashMap<u64, (Scratch<'a, u8>, i64)>,
    placer: Option<Placer<'a>>,
    placed: HashMap<usize, u64>,
}

impl<'a> Temporaries<'a> {
    pub fn new(stream: &'a Stream, placer: Option<Placer<'a>>) -> Self {
        Self { stream, live: HashMap::new(), placer, placed: HashMap::new() }
    }

    /// Whether the caller supplies the memory of the results.
    pub fn places_results(&self) -> bool {
        self.placer.is_some()
    }

    pub fn allocate(&mut self, shape: &[usize], element_size: usize, result: Option<usize>) -> Result<u64> {
        if let Some(index) = result.filter(|_| self.places_results()) {
            return self.place(index, shape, element_size);
        }
        let bytes = byte_size(shape, element_size)?;
        let mut memory = self.stream.scratch::<u8, 1>([bytes])?;
        let address = memory.view_mut().raw().address();
        self.keep_if_recording(address, bytes)?;
        if bytes > 0 {
            self.live.insert(address, (memory, 1));
        }
        Ok(address)
    }

    /// The caller's memory for a result.
    pub fn place(&mut self, index: usize, shape: &[usize], element_size: usize) -> Result<u64> {
        if let Some(&address) = self.placed.get(&index) {
            return Ok(address);
        }
        let bytes = byte_size(shape, element_size)?;
        let placer = self.placer.as_mut().ok_or_else(|| Error::invalid("the call has no memory for its results"))?;
        let address = placer(index, shape)?;
        self.keep_if_recording(address, bytes)?;
        self.placed.insert(index, address);
        Ok(address)
    }

    fn keep_if_recording(&self, address: u64, bytes: usize) -> Result<()> {
        let memory = Strided { address, size: 1, shape: &[bytes], strides: &[1] };
        if bytes > 0 && self.stream.is_recording() {
            self.stream.record_transfer("a tensor", &[&memory])
        } else {
            Ok(())
        }
    }

    pub fn change_owners(&mut self, address: u64, change: i64) -> Result<()> {
        if let Some((_, owners)) = self.live.get_mut(&address) {
            *owners = owners.saturating_add(change);
            if *owners <= 0 {
                return self.live.remove(&address).map_or(Ok(()), |(memory, _)| memory.free());
            }
        }
        Ok(())
    }
}
