use mosaic_abi::Status;
use mosaic_abi::backend::Space;

use super::kept;
use crate::backend::{Capture, Handle};
use crate::cuda::Cuda;
use crate::release::give_back;
use crate::{Device, Error, Result};

/// The bytes in a dense tensor of this shape. Fails if they, or its strides, would not fit in an address.
pub(crate) fn byte_size(shape: &[usize], element_size: usize) -> Result<usize> {
    let span = shape.iter().try_fold(element_size, |bytes, &size| bytes.checked_mul(size.max(1)));
    match span.filter(|&bytes| isize::try_from(bytes).is_ok()) {
        Some(_) if shape.contains(&0) => Ok(0),
        Some(bytes) => Ok(bytes),
        None => {
            let message = format!("{shape:?} elements of {element_size} bytes are more than any memory holds");
            Err(Error::new(Status::OUT_OF_MEMORY, message))
        }
    }
}

/// Owns untyped memory. An allocation of no bytes has the address zero.
#[derive(Debug)]
pub(crate) struct Allocation {
    device: Device,
    space: Space,
    address: u64,
    bytes: usize,
}

impl Allocation {
    pub fn new(device: &Device, space: Space, bytes: usize) -> Result<Self> {
        let address = if bytes == 0 { Ok(0) } else { device.backend().alloc(space, bytes) };
        let address = address.map_err(|error| match space {
            Space::Pinned => error.context(format!("cannot allocate {bytes} bytes of pinned host memory")),
            _ => error.context(format!("cannot allocate {bytes} bytes on a GPU of {}", device.info().memory_bytes)),
        })?;
        Ok(Self { device: device.clone(), space, address, bytes })
    }

    /// Device memory from the GPU's pool, for the later work of a stream that is not being captured.
    pub fn in_order(device: &Device, cuda: &Cuda, stream: Handle, bytes: usize) -> Result<Self> {
        let address = cuda.alloc_in_order(stream, bytes);
        let address =
            address.map_err(|error| error.context(format!("cannot allocate {bytes} bytes of scratch memory")))?;
        Ok(Self { device: device.clone(), space: Space::Device, address, bytes })
    }

    /// Gives what came from [`in_order`](Self::in_order) back to the pool, for use after the work that `stream` has now.
    /// A capture cannot hold that step, so there it is left to `Drop`.
    pub fn free_in_order(&mut self, stream: Handle) -> Result<()> {
        self.give_to_recordings();
        if let Some(cuda) = self.device.as_cuda()
            && self.address != 0
            && self.device.backend().capture_status(stream)? == Capture::None
        {
            // SAFETY: the address is ours, and is forgotten once it is freed.
            unsafe { cuda.free_in_order(stream, self.address)? };
            (self.address, self.bytes) = (0, 0);
        }
        Ok(())
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.address) < self.bytes as u64
    }

    /// Leaves this one empty if a command buffer uses the memory, which then goes with the last of those.
    fn give_to_recordings(&mut self) {
        kept::adopt_if_recorded(self.address..self.address + self.bytes as u64, || {
            let (address, bytes) = (std::mem::take(&mut self.address), std::mem::take(&mut self.bytes));
            Box::new(Self { device: self.device.clone(), space: self.space, address, bytes })
        });
    }

    /// Frees it, with the error that `Drop` cannot return. After a failure it is still owned, and `Drop` tries again.
    /// Memory that a command buffer uses is freed with that command buffer.
    pub fn free(&mut self) -> Result<()> {
        self.give_to_recordings();
        if self.address != 0 {
            // SAFETY: the address is ours, and is forgotten once it is freed.
            unsafe { self.device.backend().free(self.space, self.address)? };
            (self.address, self.bytes) = (0, 0);
        }
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        give_back(|| self.free());
    }
}
