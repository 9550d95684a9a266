use mosaic_abi::DType;

use super::Strided;
use crate::{Device, Error, Result};

/// No device has this identity.
const NO_DEVICE: usize = usize::MAX;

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

    /// A view that stands for others in a plan, and that no device takes.
    #[doc(hidden)]
    pub fn placeholder(address: u64, dtype: DType, shape: &'a [usize], strides: &'a [isize], writable: bool) -> Self {
        let memory = Strided { address, size: dtype.size(), shape, strides };
        Self { memory, dtype, writable, owner: Some(NO_DEVICE) }
    }

    #[doc(hidden)]
    pub fn is_placeholder(&self) -> bool {
        self.owner == Some(NO_DEVICE)
    }

    /// A byte whose [`part`](Self::part)s a launch takes as it does the device's own buffers.
    ///
    /// # Safety
    /// It is on this device, and a launch that writes one of the parts gets no other view of those bytes.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn vouched(device: &Device, address: u64) -> Self {
        Self { owner: Some(device.identity()), ..Self::placeholder(address, DType::U8, &[], &[], true) }
    }

    /// Another view of the same owner's memory, which starts `offset` bytes further on.
    ///
    /// # Safety
    /// As for [`new`](Self::new), and `new` would accept it.
    #[doc(hidden)]
    #[inline]
    pub unsafe fn part<'b>(
        &self,
        offset: i64,
        dtype: DType,
        shape: &'b [usize],
        strides: &'b [isize],
        writable: bool,
    ) -> RawView<'b> {
        let memory =
            Strided { address: self.address().wrapping_add_signed(offset), size: dtype.size(), shape, strides };
        RawView { memory, dtype, writable, owner: self.owner }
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

    /// From its lowest byte to one past its highest.
    #[doc(hidden)]
    pub fn span(&self) -> std::ops::Range<u64> {
        self.memory.span()
    }

    /// Whether the two may share bytes. Views that take turns, as the halves of each row do, share none.
    #[doc(hidden)]
    #[inline]
    pub fn shares_bytes(&self, other: &RawView<'_>) -> bool {
        self.may_overlap(other) && !self.memory.interleaves(&other.memory)
    }

    #[doc(hidden)]
    #[inline]
    pub fn check_device(&self, device: &Device) -> Result<()> {
        self.owner.map_or(Ok(()), |owner| device.check_owns("tensor", owner))
    }

    /// Whether the two may share bytes. A writable view of our own buffers shares them only with a copy of itself.
    #[inline]
    pub(crate) fn may_overlap(&self, other: &RawView<'_>) -> bool {
        (self.owner.is_none() || other.owner.is_none() || self.address() == other.address()) && {
            let (own, others) = (self.memory.span(), other.memory.span());
            own.start.max(others.start) < own.end.min(others.end)
        }
    }
}
