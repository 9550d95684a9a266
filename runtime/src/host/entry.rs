use std::io::Write;

use mosaic_abi::artifact::{EntryInfo, Param, ParamType, TensorType};
use mosaic_abi::{DType, Element, Status};
use mosaic_ranges::{RangeKind, range};
use smallvec::{SmallVec, smallvec};

use super::call::Call;
use super::holdings::Holdings;
use super::kept::Kept;
use super::print::CStdout;
use super::temporaries::Placer;
use super::{LoadedHost, memref};
use crate::arg::Packed;
use crate::memory::{Strided, byte_size, row_major_strides};
use crate::program::not_found;
use crate::{Arg, Device, Error, Program, RawView, Result, Scalar, Stream};

/// A host function of a loaded [`Program`], which it keeps loaded.
#[derive(Clone, Debug)]
pub struct Entry {
    program: Program,
    index: usize,
}

/// A result of a host function.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// A number.
    Scalar(Scalar),
    /// A copy of a memref.
    Tensor(HostTensor),
}

/// A row-major tensor in host memory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HostTensor {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The elements.
    pub bytes: Vec<u8>,
}

impl HostTensor {
    /// The elements, if they are `T`s. The signed and unsigned integers of one width stand for each other.
    pub fn to_vec<T: Element>(&self) -> Option<Vec<T>> {
        (T::DTYPE.signless() == self.dtype.signless())
            .then(|| self.bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
    }
}

impl Program {
    /// The host function of this name.
    pub fn entry(&self, name: &str) -> Result<Entry> {
        let names: Vec<String> = self.artifact().entries().iter().map(|entry| entry.name.clone()).collect();
        let name = name.trim_start_matches('@');
        let index = names.iter().position(|known| known == name).ok_or_else(|| {
            not_found("host function", name, &names).with_remedy(
                "one can be called if it is public, and returns only numbers and ranked memrefs of numbers",
            )
        })?;
        Ok(Entry::new(self.clone(), index))
    }
}

impl Entry {
    fn new(program: Program, index: usize) -> Self {
        Self { program, index }
    }

    /// Its name and signature.
    pub fn info(&self) -> &EntryInfo {
        &self.program.artifact().entries()[self.index]
    }

    /// Calls it. Its GPU work goes to `stream`, and what it prints goes to standard output.
    ///
    /// The first failure ends the call and is the error. What the call allocated or registered is given back when it
    /// ends, either way, and for that it waits for the stream. A call that holds nothing does not wait.
    ///
    /// # Safety
    /// With these arguments, the function and its kernels touch only memory that they were given or allocated, and
    /// write only to writable views. If host code reads or writes a tensor argument itself, that is pinned memory.
    /// Device memory is refused wherever the compiler has seen such an access.
    pub unsafe fn call(&self, stream: &Stream, args: &[Arg<'_>]) -> Result<Vec<Value>> {
        // SAFETY: the caller's promise.
        unsafe { self.call_printing_to(&mut CStdout, stream, args) }
    }

    /// Like [`call`](Self::call), but `vector.print` writes to `output`. `printf` still goes to standard output.
    /// `output` must not start a recording of `stream`, which would wait for this call.
    ///
    /// # Safety
    /// As for [`call`](Self::call).
    pub unsafe fn call_printing_to(
        &self,
        output: &mut dyn Write,
        stream: &Stream,
        args: &[Arg<'_>],
    ) -> Result<Vec<Value>> {
        // SAFETY: the caller's promise.
        unsafe { self.call_with(output, stream, args, None) }
    }

    /// Like [`call`](Self::call), but leaves the tensors among its results in `results`, one for each, and gives only the
    /// numbers. The kernels of a function on tensors write there directly, and the call neither copies nor waits.
    ///
    /// Each of `results` is writable and contiguous, has its result's type and shape, and overlaps no other tensor.
    ///
    /// # Safety
    /// As for [`call`](Self::call).
    pub unsafe fn call_into(&self, stream: &Stream, args: &[Arg<'_>], results: &[RawView<'_>]) -> Result<Vec<Value>> {
        let info = self.info();
        let tensors = |(index, ty): (usize, &ParamType)| match ty {
            ParamType::Tensor(tensor) => Some((index, tensor.dtype)),
            _ => None,
        };
        let tensors: Vec<(usize, DType)> = info.results.iter().enumerate().filter_map(tensors).collect();
        if tensors.len() != results.len() {
            let (name, wanted, given) = (&info.name, tensors.len(), results.len());
            return Err(Error::invalid(format!("`{name}` returns {wanted} tensors, and got memory for {given}")));
        }
        for (at, &(index, dtype)) in tensors.iter().enumerate() {
            check_result(stream.device(), dtype, &results[at], &results[..at], args)
                .map_err(|error| error.context(format!("`{}`: result {index}", info.name)))?;
        }
        let place = |index: usize, shape: &[usize]| {
            let view = &results[tensors.partition_point(|&(own, _)| own < index)];
            let refusal = || format!("result {index} has the shape {shape:?}, and its memory {:?}", view.shape());
            if view.shape() == shape { Ok(view.address()) } else { Err(Error::invalid(refusal())) }
        };
        // SAFETY: the caller's promise, and each view has been checked.
        unsafe { self.call_placing(stream, args, place) }
    }

    /// Like [`call_into`](Self::call_into), for results whose shapes are not known beforehand. `place` is asked once for
    /// each tensor among the results, with its position there and its shape, and gives the address for it.
    ///
    /// # Safety
    /// As for [`call`](Self::call). Each address is aligned memory of the stream's device with room for that tensor, which
    /// serves nothing else until the call's work has ended. `place` does not start a recording of `stream`.
    pub unsafe fn call_placing(
        &self,
        stream: &Stream,
        args: &[Arg<'_>],
        mut place: impl FnMut(usize, &[usize]) -> Result<u64>,
    ) -> Result<Vec<Value>> {
        // SAFETY: the caller's promise.
        unsafe { self.call_with(&mut CStdout, stream, args, Some(&mut place)) }
    }

    /// # Safety
    /// As for [`call_placing`](Self::call_placing).
    unsafe fn call_with(
        &self,
        output: &mut dyn Write,
        stream: &Stream,
        args: &[Arg<'_>],
        placer: Option<Placer<'_>>,
    ) -> Result<Vec<Value>> {
        let (info, device) = (self.info(), stream.device());
        let _range = range(RangeKind::Call, format_args!("call {}", info.name));
        let host = self.program.host().ok_or_else(|| Error::new(Status::INVALID_ARTIFACT, "there is no host code"))?;
        let mut packed = Packed::default();
        device
            .check_owns("program", self.program.device().identity())
            .and_then(|()| packed.pack(device, &info.params, args))
            .and_then(|()| check_reach(device, &info.params, args))
            .map_err(|error| error.context(format!("`{}`", info.name)))?;
        let _pass = stream.submitting();
        stream.admit(args)?;
        if stream.is_recording() {
            stream.record_code(&self.program, None, &info.name, args)?;
        }

        let (mut own, mut kept) = (None, host.kept.as_ref().map(Kept::borrow).transpose()?);
        let holdings =
            kept.as_mut().map_or(&mut own, |kept| &mut kept.holdings).get_or_insert_with(|| Holdings::new(device));
        let mut call = Call::new(&self.program, stream, args, holdings, output, placer.map(|it| it as Placer<'_>));
        // SAFETY: the caller's promise; the words match the parameters.
        let results = unsafe { self.run(host, &mut call, &packed.words) };
        let waited = if call.holdings.has_memory() { call.wait_for_gpu() } else { Ok(()) };
        let flushed = call.print(|out| out.flush());
        drop(call);
        let released = own.as_mut().map_or(Ok(()), Holdings::release);
        results.and_then(|results| waited.and(flushed).and(released).map(|()| results))
    }

    /// # Safety
    /// As for [`call`](Self::call), and `args` are packed for this entry.
    unsafe fn run(&self, host: &LoadedHost, call: &mut Call<'_>, args: &[u64]) -> Result<Vec<Value>> {
        let types = &self.info().results;
        let word_count = |ty: &ParamType| match ty {
            ParamType::Tensor(tensor) => 3 + 2 * tensor.shape.len(),
            _ => 1,
        };
        let mut words: SmallVec<[u64; 16]> = smallvec![0; types.iter().map(word_count).sum()];
        // SAFETY: the caller's promise, and there is a word for each scalar of the results.
        let status =
            unsafe { host.entries[self.index](std::ptr::from_mut(call).cast(), args.as_ptr(), words.as_mut_ptr()) };
        if status != Status::OK.code() {
            return Err(call
                .error
                .take()
                .unwrap_or_else(|| Error::new(Status::from_code(status), "the host code failed")));
        }
        let mut rest = words.as_slice();
        let read = |(index, ty)| {
            let own;
            (own, rest) = rest.split_at(word_count(ty));
            Ok(Some(match ty {
                ParamType::Tensor(tensor) if call.temporaries.places_results() => {
                    // SAFETY: as in the next arm.
                    return unsafe { leave_in_place(call, index, tensor, own) }.map(|()| None);
                }
                // SAFETY: the words are the descriptor that the function returned, whose memory is still held.
                ParamType::Tensor(tensor) => Value::Tensor(unsafe { copy_out(call, tensor, own)? }),
                ParamType::Scalar(dtype) => Value::Scalar(Scalar::from_bits(*dtype, own[0])),
                _ => Value::Scalar(own[0].into()),
            }))
        };
        types.iter().enumerate().map(read).filter_map(Result::transpose).collect()
    }
}

fn check_result(
    device: &Device,
    dtype: DType,
    view: &RawView<'_>,
    earlier: &[RawView<'_>],
    args: &[Arg<'_>],
) -> Result<()> {
    view.check_device(device)?;
    let overlaps = earlier.iter().any(|other| view.may_overlap(other))
        || args.iter().any(|arg| matches!(arg, Arg::Tensor(other) if view.may_overlap(other)));
    let complaint = match () {
        () if dtype.signless() != view.dtype().signless() => format!("expected {dtype}, and got {}", view.dtype()),
        () if !view.writable => "the view is read-only".to_owned(),
        () if !view.memory.is_empty() && !view.memory.is_contiguous() => "the view must be contiguous".to_owned(),
        () if overlaps => "it overlaps an argument or another result".to_owned(),
        () => return Ok(()),
    };
    Err(Error::invalid(complaint))
}

/// Copies a result to the caller's memory, in the stream's order, unless it was made there.
///
/// # Safety
/// As for [`copy_out`].
unsafe fn leave_in_place(call: &mut Call<'_>, index: usize, tensor: &TensorType, descriptor: &[u64]) -> Result<()> {
    // SAFETY: the caller's promise.
    let from =
        unsafe { memref::read(tensor.shape.len() as i64, tensor.dtype.size() as i64, descriptor.as_ptr().cast())? };
    let address = call.temporaries.place(index, from.shape, from.size)?;
    if address == from.address {
        return Ok(());
    }
    let mut strides = vec![0; from.shape.len()];
    row_major_strides(from.shape, &mut strides);
    call.busy = true;
    // SAFETY: the place has room. What the call holds is given back in the stream's order, or after a wait.
    unsafe { Strided { address, strides: &strides, ..from }.copy_from(call.stream, &from) }
}

/// Refuses device memory that host code would load or store, which would end the process.
fn check_reach(device: &Device, params: &[Param], args: &[Arg<'_>]) -> Result<()> {
    let Some(cuda) = device.as_cuda() else { return Ok(()) };
    for (index, arg) in args.iter().enumerate().filter(|&(index, _)| params[index].is_used_on_host) {
        if matches!(arg, Arg::Tensor(view) if !view.memory.is_empty() && cuda.is_device_only(view.address())?) {
            let message = format!("{}: it is device memory, and host code accesses it", Param::describe(params, index));
            return Err(Error::invalid(message).with_remedy("pass pinned memory, or read it with `gpu.memcpy`"));
        }
    }
    Ok(())
}

/// # Safety
/// `descriptor` is a memref of this type, in host or device memory.
unsafe fn copy_out(call: &mut Call<'_>, tensor: &TensorType, descriptor: &[u64]) -> Result<HostTensor> {
    call.stream.refuse_while_recording("a host function that returns a memref")?;
    let (rank, size) = (tensor.shape.len(), tensor.dtype.size());
    // SAFETY: the caller's promise.
    let from = unsafe { memref::read(rank as i64, size as i64, descriptor.as_ptr().cast())? };
    let (mut bytes, len) = (Vec::new(), byte_size(from.shape, size)?);
    let no_room =
        |_| Error::new(Status::HOST_OUT_OF_MEMORY, format!("the host has no room for a result of {len} bytes"));
    bytes.try_reserve_exact(len).map_err(no_room)?;
    bytes.resize(len, 0);
    let mut strides = vec![0; rank];
    row_major_strides(from.shape, &mut strides);
    // SAFETY: `bytes` outlives the copy, which is waited for on both paths.
    unsafe { Strided { address: bytes.as_mut_ptr() as u64, strides: &strides, ..from }.copy_from(call.stream, &from) }
        .map_err(|error| call.stream.drain_after(error))?;
    call.stream.synchronize()?;
    Ok(HostTensor { dtype: tensor.dtype, shape: from.shape.to_vec(), bytes })
}
