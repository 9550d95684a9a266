//! Arguments, and checking them against parameters.

use std::ffi::c_void;

use mosaic_abi::artifact::{Access, Param, ParamType, TensorType};
use mosaic_abi::{DType, Scalar};
use smallvec::SmallVec;

use crate::{Device, Error, RawView, Result, TensorMap};

/// An argument of a kernel or of a host function.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Arg<'a> {
    /// A number.
    Scalar(Scalar),
    /// A tensor, for a memref or a pointer.
    Tensor(RawView<'a>),
    /// A TMA descriptor.
    TensorMap(&'a TensorMap<'a>),
    /// A struct that a kernel in PTX takes by value.
    Bytes(&'a [u8]),
}

impl Arg<'_> {
    /// A number as an argument.
    #[inline]
    pub fn scalar(value: impl Into<Scalar>) -> Self {
        Self::Scalar(value.into())
    }
}

impl<'a> From<RawView<'a>> for Arg<'a> {
    fn from(view: RawView<'a>) -> Self {
        Self::Tensor(view)
    }
}

/// Checked arguments, one 64-bit word for each scalar that the code takes. It allocates only past 64 words.
#[derive(Default)]
pub(crate) struct Packed {
    pub words: SmallVec<[u64; 64]>,
    /// The positions of the words that are addresses of tensor maps and of structs.
    by_address: SmallVec<[usize; 16]>,
}

impl Packed {
    #[inline]
    pub fn pack(&mut self, device: &Device, params: &[Param], args: &[Arg<'_>]) -> Result<()> {
        check_count(params, args.len())?;
        for (index, (param, arg)) in params.iter().zip(args).enumerate() {
            self.push(device, &param.ty, arg).map_err(|error| error.context(Param::describe(params, index)))?;
        }
        check_overlaps(params, args)
    }

    /// A pointer to each parameter's value, and a spare one for the fault slot.
    #[inline]
    pub fn pointers(&mut self, pointers: &mut SmallVec<[*mut c_void; 65]>) {
        pointers.extend(self.words.iter_mut().map(|word| std::ptr::from_mut(word).cast()));
        for &position in &self.by_address {
            pointers[position] = self.words[position] as *mut c_void;
        }
        pointers.push(std::ptr::null_mut());
    }

    #[inline]
    fn push(&mut self, device: &Device, ty: &ParamType, arg: &Arg<'_>) -> Result<()> {
        match (ty, arg) {
            (ParamType::Scalar(dtype), Arg::Scalar(value)) if dtype.signless() == value.dtype().signless() => {
                self.words.push(value.bits());
            }
            (ParamType::Tensor(tensor), Arg::Tensor(view)) if has_type(tensor, view) => {
                view.check_device(device)?;
                check_layout(tensor, view)?;
                self.push_descriptor(tensor, view);
            }
            (ParamType::Pointer, Arg::Tensor(view)) => {
                view.check_device(device)?;
                self.words.push(view.address());
            }
            (ParamType::Pointer, Arg::Scalar(value)) if value.dtype().signless() == DType::I64 => {
                self.words.push(value.bits())
            }
            (ParamType::TensorMap, Arg::TensorMap(map)) => {
                self.by_address.push(self.words.len());
                self.words.push(&raw const map.descriptor as u64);
            }
            (&ParamType::Bytes(size), Arg::Bytes(bytes)) if size == bytes.len() => {
                self.by_address.push(self.words.len());
                self.words.push(bytes.as_ptr() as u64);
            }
            _ => return Err(mismatch(ty, arg)),
        }
        Ok(())
    }

    #[inline]
    fn push_descriptor(&mut self, tensor: &TensorType, view: &RawView<'_>) {
        let offset = tensor.offset.unwrap_or(0);
        let base = view.address().wrapping_sub(offset.wrapping_mul(tensor.dtype.size() as isize) as u64);
        self.words.extend_from_slice(&[base, base, offset as u64]);
        self.words.extend(view.shape().iter().map(|&size| size as u64));
        self.words.extend(tensor.strides.iter().zip(view.strides()).map(|(fixed, &own)| fixed.unwrap_or(own) as u64));
    }
}

/// Fails unless there are `count` parameters.
#[inline]
pub fn check_count(params: &[Param], count: usize) -> Result<()> {
    if params.len() == count {
        return Ok(());
    }
    let types = params.iter().map(|param| param.ty.to_string()).collect::<Vec<_>>().join(", ");
    Err(Error::invalid(format!("takes {} arguments ({types}), and got {count}", params.len())))
}

#[cold]
fn mismatch(ty: &ParamType, arg: &Arg<'_>) -> Error {
    let got = match arg {
        Arg::Scalar(value) => value.dtype().to_string(),
        Arg::Tensor(view) => format!("{}{:?}", view.dtype(), view.shape()),
        Arg::TensorMap(_) => ParamType::TensorMap.to_string(),
        Arg::Bytes(bytes) => ParamType::Bytes(bytes.len()).to_string(),
    };
    match ty {
        ParamType::Opaque(_) => Error::invalid(format!("only host code in the same program can pass a {ty}")),
        _ => Error::invalid(format!("expected {ty}, and got {got}")),
    }
}

#[inline]
fn has_type(tensor: &TensorType, view: &RawView<'_>) -> bool {
    tensor.dtype.signless() == view.dtype().signless()
        && tensor.shape.len() == view.shape().len()
        && tensor.shape.iter().zip(view.shape()).all(|(fixed, &own)| fixed.is_none_or(|fixed| fixed == own))
}

#[inline]
fn check_layout(tensor: &TensorType, view: &RawView<'_>) -> Result<()> {
    let (shape, strides, align) = (view.shape(), view.strides(), tensor.align as u64);
    let refuse = |message: String| Err(Error::invalid(message).with_remedy("copy the view into a buffer of its own"));
    if tensor.access == Access::Write && !view.writable {
        return Err(Error::invalid("the tensor is written, and the view is read-only"));
    }
    if view.memory.is_empty() {
        return Ok(());
    }
    if tensor.contiguous && !view.memory.is_contiguous() {
        return refuse(format!("the tensor must be contiguous, and the shape {shape:?} has the strides {strides:?}"));
    }
    let misaligned = |bytes: u64| bytes & align.wrapping_sub(1) != 0;
    if misaligned(view.address()) {
        return refuse(format!("the address {:#x} is misaligned: it must be a multiple of {align}", view.address()));
    }
    // The stride of an axis with one element is never used.
    for (axis, (&stride, fixed)) in strides.iter().zip(&tensor.strides).enumerate().filter(|&(axis, _)| shape[axis] > 1)
    {
        if let Some(fixed) = fixed.filter(|&fixed| fixed != stride) {
            return refuse(format!("axis {axis} has the stride {stride}, and must have {fixed}"));
        }
        let bytes = stride.wrapping_mul(tensor.dtype.size() as isize);
        if axis + 1 < shape.len() && misaligned(bytes as u64) {
            return refuse(format!(
                "axis {axis} is misaligned: its stride of {bytes} bytes must be a multiple of {align}"
            ));
        }
    }
    Ok(())
}

#[inline]
fn check_overlaps(params: &[Param], args: &[Arg<'_>]) -> Result<()> {
    let tensors = || {
        params.iter().zip(args).enumerate().filter_map(|(index, (param, arg))| match (&param.ty, arg) {
            (ParamType::Tensor(tensor), Arg::Tensor(view)) => Some((index, tensor.access, view)),
            _ => None,
        })
    };
    for (written, _, view) in tensors().filter(|&(_, access, _)| access == Access::Write) {
        if let Some((other, ..)) = tensors().find(|&(index, _, other)| index != written && view.may_overlap(other)) {
            let message = format!(
                "{} is written, and overlaps {}",
                Param::describe(params, written),
                Param::describe(params, other)
            );
            return Err(Error::invalid(message).with_remedy("pass a copy of one of them"));
        }
    }
    Ok(())
}

/// The bytes of a struct of `size` bytes with these fields, each aligned to its own size as in C. The rest is zeros.
#[doc(hidden)]
pub fn lay_out_struct(fields: &[Vec<u8>], size: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for field in fields {
        bytes.resize(
            bytes.len().next_multiple_of(if field.len().is_power_of_two() { field.len().min(8) } else { 1 }),
            0,
        );
        bytes.extend(field);
    }
    if bytes.len() > size || bytes.len().next_multiple_of(16) < size && !bytes.is_empty() {
        return Err(Error::invalid(format!(
            "expected {}, and the fields take {}",
            ParamType::Bytes(size),
            bytes.len()
        )));
    }
    bytes.resize(size, 0);
    Ok(bytes)
}
