//! Calling host functions.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use mosaic_abi::Status;
use mosaic_abi::artifact::ParamType;
use mosaic_runtime::{Entry, Error, Program, Stream, Value};

use crate::boundary::{Failure, Result, elements, given, guard, slice, text};
use crate::device::StreamHandle;
use crate::value::{self, CValue, with_args, with_results};

type Placer = unsafe extern "C" fn(context: *mut c_void, position: usize, tensor: &mut CValue) -> i32;

struct Call<'a> {
    entry: Entry,
    stream: &'a Stream,
    args: &'a [CValue],
    results: &'a mut [MaybeUninit<CValue>],
}

impl<'a> Call<'a> {
    /// # Safety
    /// The pointers are as the header says.
    unsafe fn new(
        (program, entry, stream): (Option<&Program>, *const c_char, Option<&'a StreamHandle>),
        (args, arg_count): (*const CValue, usize),
        (results, result_count): (*mut MaybeUninit<CValue>, usize),
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let (name, args) = unsafe { (given(text(entry, "`entry`")?, "`entry`")?, slice(args, arg_count, "`args`")?) };
        let (entry, stream) = (given(program, "`program`")?.entry(name)?, &given(stream, "`stream`")?.stream);
        let (results, wanted) = (elements(results, result_count, "`results`")?, entry.info().results.len());
        if wanted != result_count {
            return Err(Failure::invalid(format!("`{name}` has {wanted} results, and got room for {result_count}")));
        }
        // SAFETY: the caller's promise.
        Ok(Self { entry, stream, args, results: unsafe { &mut *results } })
    }

    /// The positions of the results that are tensors, or of the others.
    fn positions(&self, of_tensors: bool) -> Vec<usize> {
        let types = &self.entry.info().results;
        (0..types.len()).filter(|&at| matches!(types[at], ParamType::Tensor(_)) == of_tensors).collect()
    }

    fn give(self, positions: impl IntoIterator<Item = usize>, values: Vec<Value>) -> Result {
        for (at, value) in positions.into_iter().zip(value::results(values)?) {
            self.results[at].write(value);
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_program_call(
    program: Option<&Program>,
    entry: *const c_char,
    stream: Option<&StreamHandle>,
    args: *const CValue,
    arg_count: usize,
    results: *mut MaybeUninit<CValue>,
    result_count: usize,
) -> i32 {
    // SAFETY: the caller's promise; whoever calls an entry vouches for it.
    guard(|| unsafe {
        let call = Call::new((program, entry, stream), (args, arg_count), (results, result_count))?;
        let values = with_args(&call.entry.info().params, call.args, |args| call.entry.call(call.stream, args))?;
        call.give(0.., values)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_program_call_into(
    program: Option<&Program>,
    entry: *const c_char,
    stream: Option<&StreamHandle>,
    args: *const CValue,
    arg_count: usize,
    results: *mut MaybeUninit<CValue>,
    result_count: usize,
) -> i32 {
    // SAFETY: as in `mosaic_program_call`, and the caller has set the results that are tensors.
    guard(|| unsafe {
        let call = Call::new((program, entry, stream), (args, arg_count), (results, result_count))?;
        let tensors: Vec<_> = call.positions(true).into_iter().map(|at| (at, call.results[at].assume_init())).collect();
        let values = with_results(&tensors, |views| {
            with_args(&call.entry.info().params, call.args, |args| call.entry.call_into(call.stream, args, views))
        })?;
        let numbers = call.positions(false);
        call.give(numbers, values)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_program_call_placing(
    program: Option<&Program>,
    entry: *const c_char,
    stream: Option<&StreamHandle>,
    args: *const CValue,
    arg_count: usize,
    place: Option<Placer>,
    context: *mut c_void,
    results: *mut MaybeUninit<CValue>,
    result_count: usize,
) -> i32 {
    // SAFETY: as in `mosaic_program_call`, and `place` gives memory as the header says.
    guard(|| unsafe {
        let call = Call::new((program, entry, stream), (args, arg_count), (results, result_count))?;
        let (place, info) = (given(place, "`place`")?, call.entry.info());
        let placer = |at: usize, shape: &[usize]| {
            let ParamType::Tensor(declared) = &info.results[at] else { return Ok(0) };
            let mut tensor = CValue::unplaced(declared.dtype, shape);
            let status = Status::from_code(place(context, at, &mut tensor));
            let is_usable = tensor.bits != 0 && tensor.bits.is_multiple_of(declared.dtype.size() as u64);
            match status {
                Status::OK if is_usable || shape.contains(&0) => Ok(tensor.bits),
                Status::OK => Err(Error::invalid(format!("`place` gave result {at} a null or misaligned address"))),
                _ => Err(Error::new(status, format!("`place` has no memory for result {at}"))),
            }
        };
        let values = with_args(&info.params, call.args, |args| call.entry.call_placing(call.stream, args, placer))?;
        let numbers = call.positions(false);
        call.give(numbers, values)
    })
}
