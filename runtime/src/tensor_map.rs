use std::marker::PhantomData;

use mosaic_abi::Element;
use mosaic_abi::backend::{Descriptor, TensorMapSpec};

use crate::{Device, Error, RawView, Result, View, limits};

/// How TMA permutes the 16-byte pieces of each row in shared memory, to avoid bank conflicts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Swizzle {
    /// Rows are stored as they are.
    #[default]
    None = 0,
    /// Within spans of 32 bytes.
    Bytes32 = 32,
    /// Within spans of 64 bytes.
    Bytes64 = 64,
    /// Within spans of 128 bytes.
    Bytes128 = 128,
}

impl Swizzle {
    /// The one with this span, or with none for zero.
    #[doc(hidden)]
    pub fn of_bytes(bytes: usize) -> Result<Self> {
        let found =
            [Self::None, Self::Bytes32, Self::Bytes64, Self::Bytes128].into_iter().find(|&it| it as usize == bytes);
        found.ok_or_else(|| Error::invalid(format!("a swizzle spans 0, 32, 64 or 128 bytes, and not {bytes}")))
    }
}

/// The choices in a [`TensorMap`] besides its tensor and its box.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TensorMapOptions {
    swizzle: Swizzle,
    l2_promotion: usize,
    nan_fill: bool,
}

impl TensorMapOptions {
    /// Swizzles the box in shared memory.
    pub fn swizzle(self, swizzle: Swizzle) -> Self {
        Self { swizzle, ..self }
    }

    /// Makes L2 fetch 64, 128 or 256 bytes at a time.
    pub fn l2_promotion(self, bytes: usize) -> Self {
        Self { l2_promotion: bytes, ..self }
    }

    /// Makes elements outside the tensor read as NaN, not zero.
    pub fn nan_fill(self) -> Self {
        Self { nan_fill: true, ..self }
    }
}

/// Checks what the driver cannot, because its interface has no way to say it.
pub(crate) fn describe(view: RawView<'_>, tile: &[usize]) -> Result<TensorMapSpec> {
    let (rank, size) = (view.shape().len(), view.dtype().size());
    let refuse = |message: String| Err(Error::invalid(format!("bad tensor map: {message}")));
    if tile.len() != rank {
        return refuse(format!("the tensor has {rank} axes, and the box has {}", tile.len()));
    }
    let mut byte_strides = Vec::with_capacity(rank);
    for (axis, (&extent, &stride)) in view.shape().iter().zip(view.strides()).enumerate() {
        byte_strides.push(match usize::try_from(stride) {
            _ if axis + 1 == rank && (stride == 1 || extent == 1) => size,
            _ if axis + 1 == rank => return refuse(format!("the last axis has stride {stride}, and must have 1")),
            Ok(stride) => stride.saturating_mul(size),
            Err(_) => return refuse(format!("axis {axis} has the negative stride {stride}")),
        });
    }
    Ok(TensorMapSpec {
        dtype: view.dtype(),
        address: view.address(),
        shape: view.shape().to_vec(),
        byte_strides,
        tile: tile.to_vec(),
        swizzle: 0,
        interleave: 0,
        l2_promotion: 0,
        nan_fill: false,
    })
}

pub(crate) fn encode(spec: &TensorMapSpec, device: &Device) -> Result<Descriptor> {
    let encoded = device.backend().encode_tensor_map(spec);
    encoded.map_err(|error| error.explained_by(limits::check_tensor_map(device.info(), spec)))
}

/// A TMA descriptor: a tensor in device memory, and the box that one copy moves. It borrows the tensor.
#[derive(Debug)]
pub struct TensorMap<'a> {
    pub(crate) descriptor: Descriptor,
    /// Of the tensor's first element.
    pub(crate) address: u64,
    tensor: PhantomData<&'a ()>,
}

impl<'a> TensorMap<'a> {
    /// Describes `tensor`, to be copied in boxes of the shape `tile`. Both are outermost axis first.
    pub fn new<T: Element, const N: usize, A>(
        device: &Device,
        tensor: View<'a, T, N, A>,
        tile: [usize; N],
        options: TensorMapOptions,
    ) -> Result<Self> {
        Ok(TensorMap::of_raw(device, tensor.read_only_raw(), &tile, options)?.detached())
    }

    /// The same, for a view whose type and rank are known only at run time.
    #[doc(hidden)]
    pub fn of_raw(device: &Device, view: RawView<'a>, tile: &[usize], options: TensorMapOptions) -> Result<Self> {
        let TensorMapOptions { swizzle, l2_promotion, nan_fill } = options;
        view.check_device(device)?;
        let spec = TensorMapSpec { swizzle: swizzle as usize, l2_promotion, nan_fill, ..describe(view, tile)? };
        Ok(Self { descriptor: encode(&spec, device)?, address: view.address(), tensor: PhantomData })
    }

    /// A copy that borrows nothing, for an owner that keeps the tensor alive by other means.
    #[doc(hidden)]
    pub fn detached(&self) -> TensorMap<'static> {
        TensorMap { descriptor: self.descriptor, address: self.address, tensor: PhantomData }
    }
}
