use mosaic_abi::DType;

use super::Strided;
use crate::{Device, Error, Result};

/// A view whose element type and rank are known only at run time: the form in which a tensor is an argument.
#[derive(Clone, Copy, Debug)]
pub struct RawView<'a> {
    pub(crate) memory: Strided<'a>,
    pub(crate) dtype: DType,
    pub(crate) writable: bool,
    /// The identity of the device, or `None` for memory that another library owns. The borrow checker has not vouched
    /// for such a view, so a launch looks for overlaps.
    pub(crate) owner: Option<usize>,
}

impl<'a> RawView<'a> {
    /// A view of memory that another library owns. Strides are in elements.
    ///
    /// Fails if `address` is not a multiple of the element's size, or if a writable view may overlap itself.
    ///
    /// # Safety
    /// The device on which the view is used can reach every element, until the work that uses it has ended.
    pub unsafe fn new(
        address: u64,
        dtype: DType,
        shape: &'a [usize],
        strides: &'a [isize],
        writable: bool,
    ) -> Result<Self> {
        if shape.len() != strides.len() {
            return Err(Error::invalid(format!("the shape {shape:?} and the strides {strides:?} differ in length")));
        }
        super::byte_size(shape, dtype.size())?;
        let memory = Strided { address, size: dtype.size(), shape, strides };
        if !memory.is_empty() && (address == 0 || !address.is_multiple_of(dtype.size() as u64)) {
            return Err(Error::invalid(format!("{address:#x} is null or misaligned for {dtype} elements")));
        }
        if writable && memory.may_overlap_itself() {
            let message = format!("a writable view of shape {shape:?} and strides {strides:?} may overlap itself");
            return Err(Error::invalid(message).with_remedy("make it contiguous first"));
        }
        Ok(Self { memory, dtype, writable, owner: None })
    }

    /// The address of the element whose indices are all zero.
    pub fn address(&self) -> u64 {
        self.memory.address
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.memory.shape
    }

    /// The stride of each axis, in elements.
    pub fn strides(&self) -> &'a [isize] {
        self.memory.strides
    }

    /// Whether a kernel may write through it.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    #[inline]
    pub(crate) fn check_device(&self, device: &Device) -> Result<()> {
        self.owner.map_or(Ok(()), |owner| device.check_owns("tensor", owner))
    }

    /// Whether the two may share bytes. A writable view of our own buffers shares them only with a copy of itself.
    #[inline]
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        (self.owner.is_none() || other.owner.is_none() || self.address() == other.address()) && {
            let (own, others) = (self.memory.span(), other.memory.span());
            own.start.max(others.start) < own.end.min(others.end)
        }
    }
}
