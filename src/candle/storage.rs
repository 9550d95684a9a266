//! From candle's storage to operands, while its locks are held.

use std::cell::Cell;

use candle_core::backend::BackendDevice;
use candle_core::{CpuStorage, CudaStorage, Error, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail};
use mosaic_runtime::{Arg, RawView, Stream};

use crate::DType;
use crate::operator::{self, Operand};

/// Takes each operand with its position among the operator's parameters.
pub(super) type Submit<'a> = dyn FnMut(&[(usize, Operand<'_>)]) -> operator::Result<()> + 'a;

/// An argument that is a tensor.
pub(super) struct Held<'a> {
    pub at: usize,
    pub name: &'a str,
    pub tensor: &'a Tensor,
    pub is_written: bool,
}

#[cfg_attr(not(feature = "candle-cuda"), allow(dead_code))]
pub(super) enum Memory<'a> {
    Cpu(&'a CpuStorage),
    CpuMut(&'a mut CpuStorage),
    Cuda(&'a CudaStorage),
    CudaMut(&'a mut CudaStorage),
}

pub(super) struct Place<'a> {
    pub at: usize,
    pub memory: Memory<'a>,
    pub layout: &'a Layout,
}

impl<'a> Place<'a> {
    pub fn of_mut(at: usize, storage: &'a mut Storage, layout: &'a Layout) -> Result<Self> {
        match storage {
            Storage::Cpu(storage) => Ok(Self { at, memory: Memory::CpuMut(storage), layout }),
            Storage::Cuda(storage) => Ok(Self { at, memory: Memory::CudaMut(storage), layout }),
            _ => bail!("Mosaic cannot reach this storage"),
        }
    }
}

/// Storage for a result, whose contents are unspecified.
pub(super) fn allocate(device: &candle_core::Device, shape: &Shape, dtype: candle_core::DType) -> Result<Storage> {
    match device {
        // SAFETY: an operator writes all of its results, and every bit pattern is an element.
        candle_core::Device::Cuda(gpu) => unsafe { gpu.alloc_uninit(shape, dtype) }.map(Storage::Cuda),
        _ => candle_core::cpu_backend::CpuDevice.zeros_impl(shape, dtype).map(Storage::Cpu),
    }
}

/// The address and the length of some elements, and whether they may be written.
pub(super) struct Span(pub DType, pub u64, pub usize, pub bool);

impl Span {
    /// # Safety
    /// The elements are valid for `'a`.
    pub unsafe fn operand<'a>(self, layout: &Layout) -> operator::Result<Operand<'a>> {
        let (Self(dtype, address, len, is_writable), start) = (self, layout.start_offset());
        let reach = |last: usize, (&size, &stride): (&usize, &usize)| last.checked_add((size - 1).checked_mul(stride)?);
        let fits = layout.dims().contains(&0)
            || layout.dims().iter().zip(layout.stride()).try_fold(start, reach).is_some_and(|last| last < len);
        if !fits {
            return Err(mosaic_runtime::Error::invalid(format!("{layout:?} reaches past its {len} elements")).into());
        }
        let strides = Vec::from_iter(layout.stride().iter().map(|&stride| stride as isize));
        let address = address + (start.min(len) * dtype.size()) as u64;
        // SAFETY: the caller's promise, and the check above.
        Ok(unsafe { Operand::unbound(RawView::new(address, dtype, layout.dims(), &strides, is_writable)?) })
    }
}

/// Runs `submit` on `places` and on the tensors, which stay locked meanwhile.
pub(super) fn lend(
    stream: &Stream,
    tensors: &[Held<'_>],
    places: Vec<Place<'_>>,
    submit: &mut Submit<'_>,
) -> Result<()> {
    let Some((Held { at, name, tensor, is_written }, rest)) = tensors.split_first() else {
        #[cfg(feature = "candle-cuda")]
        if !stream.device().is_simulator() {
            return super::cuda::lend(stream, places, submit);
        }
        return lend_on_host(stream, places, submit);
    };
    // A second lock beside a writer's would never be granted.
    let identity = |tensor: &Tensor| std::ptr::from_ref::<Storage>(&tensor.storage_and_layout().0);
    let clashes = |other: &&Held<'_>| (*is_written || other.is_written) && identity(other.tensor) == identity(tensor);
    if let Some(other) = rest.iter().find(clashes) {
        bail!("`{name}` and `{}` share their storage, and one of them is written", other.name);
    }
    let go_on = |place: Place<'_>| lend(stream, rest, places.into_iter().chain([place]).collect(), submit);
    if *is_written {
        return tensor.inplace_op1(&Locked(*at, Cell::new(Some(go_on))));
    }
    let (storage, layout) = tensor.storage_and_layout();
    match &*storage {
        Storage::Cpu(storage) => go_on(Place { at: *at, memory: Memory::Cpu(storage), layout }),
        Storage::Cuda(storage) => go_on(Place { at: *at, memory: Memory::Cuda(storage), layout }),
        _ => bail!("Mosaic cannot reach the storage of `{name}`"),
    }
}

/// candle lends storage for writing only to such an op.
struct Locked<F>(usize, Cell<Option<F>>);

impl<F: FnOnce(Place<'_>) -> Result<()>> InplaceOp1 for Locked<F> {
    fn name(&self) -> &'static str {
        "mosaic"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        self.1.take().map_or(Ok(()), |go_on| go_on(Place { at: self.0, memory: Memory::CpuMut(storage), layout }))
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, layout: &Layout) -> Result<()> {
        self.1.take().map_or(Ok(()), |go_on| go_on(Place { at: self.0, memory: Memory::CudaMut(storage), layout }))
    }
}

fn lend_on_host(stream: &Stream, places: Vec<Place<'_>>, submit: &mut Submit<'_>) -> Result<()> {
    macro_rules! span {
        ($memory:expr, $($Type:ident)*) => {
            match $memory {
                $(Memory::Cpu(CpuStorage::$Type(all)) => Span(DType::$Type, all.as_ptr() as u64, all.len(), false),
                Memory::CpuMut(CpuStorage::$Type(all)) => Span(DType::$Type, all.as_mut_ptr() as u64, all.len(), true),)*
                _ => bail!("the simulator cannot reach this storage"),
            }
        };
    }
    let mut operands = Vec::new();
    for Place { at, memory, layout } in places {
        let span = span!(memory, U8 U32 I16 I32 I64 F8E4M3 BF16 F16 F32 F64);
        // SAFETY: the place borrows its storage for this call.
        operands.push((at, unsafe { span.operand(layout) }.map_err(Error::wrap)?));
    }
    let args = Vec::from_iter(operands.iter().map(|(_, operand)| Arg::from(operand.raw())));
    // SAFETY: the same.
    unsafe { stream.with_host_memory(&args, || Ok(submit(&operands))) }.map_err(Error::wrap)?.map_err(Error::wrap)
}
