//! The part of XLA's foreign function interface (`xla/ffi/api/c_api.h`) that the handler uses.
//!
//! Only XLA makes a [`CallFrame`], and all that it points to is valid during the call. That is what the `unsafe` blocks
//! here rely on.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;

use mosaic::{DType, Status};

use crate::error::{Failure, Result};

/// The version whose layouts these are.
const API_VERSION: [c_int; 2] = [0, 3];
const METADATA_EXTENSION: c_int = 1;
const COMMAND_BUFFER_COMPATIBLE: u32 = 1;
const ARRAY_ATTRIBUTE: c_int = 1;
const STRING_ATTRIBUTE: c_int = 4;
const U64: c_int = 9;
pub const INITIALIZE: c_int = 2;
pub const EXECUTE: c_int = 3;

pub type ErrorPointer = *mut c_void;

/// How every struct starts.
#[repr(C)]
struct Header {
    size: usize,
    extension: *mut Extension,
}

impl Header {
    fn of<T>() -> Self {
        Self { size: size_of::<T>(), extension: null_mut() }
    }
}

#[repr(C)]
struct Extension {
    size: usize,
    kind: c_int,
    next: *mut Extension,
    /// Present only in the metadata extension.
    metadata: *mut Metadata,
}

#[repr(C)]
struct Version {
    header: Header,
    numbers: [c_int; 2],
}

#[repr(C)]
struct Metadata {
    size: usize,
    version: Version,
    traits: u32,
}

#[repr(C)]
struct NewError {
    header: Header,
    message: *const c_char,
    code: c_int,
}

/// The arguments of a function that reads a `T` from the execution context.
#[repr(C)]
struct Query<T> {
    header: Header,
    context: *mut c_void,
    answer: T,
}

type Ask<T> = unsafe extern "C" fn(*mut Query<T>) -> ErrorPointer;

#[repr(C)]
struct Api {
    header: Header,
    version: Version,
    internal: usize,
    create_error: unsafe extern "C" fn(*mut NewError) -> ErrorPointer,
    error_message: usize,
    destroy_error: unsafe extern "C" fn(*mut Query<()>),
    register_handler: usize,
    stream: Ask<usize>,
    unused: [usize; 12],
    device_ordinal: Ask<i32>,
}

#[repr(C)]
pub struct Buffer {
    header: Header,
    dtype: c_int,
    pub address: u64,
    rank: usize,
    sizes: *const usize,
}

#[repr(C)]
struct Buffers {
    header: Header,
    count: usize,
    kinds: *const c_int,
    buffers: *const &'static Buffer,
}

#[repr(C)]
struct Bytes(*const u8, usize);

#[repr(C)]
struct Array {
    dtype: c_int,
    len: usize,
    data: *const u64,
}

#[repr(C)]
struct Attributes {
    header: Header,
    count: usize,
    kinds: *const c_int,
    names: *const &'static Bytes,
    values: *const *const c_void,
}

#[repr(C)]
pub struct CallFrame {
    header: Header,
    api: *const Api,
    context: *mut c_void,
    pub stage: c_int,
    operands: Buffers,
    results: Buffers,
    attributes: Attributes,
}

/// # Safety
/// `start` points to `len` values, or `len` is zero.
unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

impl Buffer {
    pub fn shape(&self) -> &[usize] {
        // SAFETY: see the module's documentation.
        unsafe { slice(self.sizes, self.rank) }
    }

    pub fn dtype(&self) -> Result<DType> {
        use DType::*;
        Ok(match self.dtype {
            code @ 1..=12 => [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64][code as usize - 1],
            16 => BF16,
            19 => F8E5M2,
            20 => F8E4M3,
            other => return Err(Failure::invalid(format!("no kernel takes its element type (XLA type {other})"))),
        })
    }
}

impl CallFrame {
    /// Answers the call with which XLA asks what a handler is. Gives false if this is another call.
    ///
    /// The trait is declared here, by the handler itself, so no spelling of a platform's name can lose it.
    pub fn describe_handler(&self) -> bool {
        let extension = self.header.extension;
        // SAFETY: see the module's documentation.
        unsafe {
            if extension.is_null() || (*extension).kind != METADATA_EXTENSION {
                return false;
            }
            let metadata = (*extension).metadata;
            (*metadata).version = Version { header: Header::of::<Version>(), numbers: API_VERSION };
            (*metadata).traits = COMMAND_BUFFER_COMPATIBLE;
        }
        true
    }

    pub fn operands(&self) -> &[&Buffer] {
        // SAFETY: see the module's documentation.
        unsafe { slice(self.operands.buffers, self.operands.count) }
    }

    pub fn results(&self) -> &[&Buffer] {
        // SAFETY: see the module's documentation.
        unsafe { slice(self.results.buffers, self.results.count) }
    }

    /// # Safety
    /// An attribute of this kind is a `T`.
    unsafe fn attribute<T>(&self, name: &str, kind: c_int) -> Option<&T> {
        let Attributes { count, kinds, names, values, .. } = self.attributes;
        // SAFETY: see the module's documentation.
        unsafe {
            let index = slice(names, count).iter().position(|known| slice(known.0, known.1) == name.as_bytes())?;
            (kinds.add(index).read() == kind).then(|| &*values.add(index).read().cast())
        }
    }

    pub fn bytes(&self, name: &str) -> Result<&[u8]> {
        // SAFETY: see the module's documentation.
        let found = unsafe { self.attribute::<Bytes>(name, STRING_ATTRIBUTE).map(|bytes| slice(bytes.0, bytes.1)) };
        found.ok_or_else(|| Failure::invalid(format!("the custom call has no string attribute `{name}`")))
    }

    pub fn words(&self, name: &str) -> Result<&[u64]> {
        // SAFETY: see the module's documentation.
        let found = unsafe {
            let array = self.attribute::<Array>(name, ARRAY_ATTRIBUTE);
            array.filter(|array| array.dtype == U64).map(|array| slice(array.data, array.len))
        };
        found.ok_or_else(|| Failure::invalid(format!("the custom call has no array of u64 named `{name}`")))
    }

    fn api(&self) -> &Api {
        // SAFETY: see the module's documentation. XLA accepts no handler that is newer than its table.
        unsafe { &*self.api }
    }

    fn ask<T: Default>(&self, what: &str, function: Ask<T>) -> Result<T> {
        let mut query = Query { header: Header::of::<Query<T>>(), context: self.context, answer: T::default() };
        // SAFETY: see the module's documentation. The arguments that destroy an error have a query's layout.
        unsafe {
            let error = function(&mut query);
            if error.is_null() {
                return Ok(query.answer);
            }
            (self.api().destroy_error)(&mut Query { header: Header::of::<Query<()>>(), context: error, answer: () });
        }
        Err(Failure::new(Status::NOT_SUPPORTED, format!("XLA gave the handler no {what}")))
    }

    pub fn stream(&self) -> Result<usize> {
        self.ask("CUDA stream", self.api().stream)
    }

    pub fn device_ordinal(&self) -> Result<usize> {
        self.ask("device", self.api().device_ordinal).map(|ordinal| ordinal.unsigned_abs() as usize)
    }

    pub fn error(&self, failure: &Failure) -> ErrorPointer {
        let code = match failure.status {
            Status::INVALID_ARGUMENT | Status::INVALID_VALUE | Status::INVALID_CLUSTER_SIZE => 3,
            Status::NOT_FOUND => 5,
            Status::OUT_OF_MEMORY | Status::HOST_OUT_OF_MEMORY | Status::LAUNCH_OUT_OF_RESOURCES => 8,
            Status::NOT_SUPPORTED => 12,
            _ => 13,
        };
        let message = CString::new(failure.message.replace('\0', " ")).unwrap_or_default();
        let mut new = NewError { header: Header::of::<NewError>(), message: message.as_ptr(), code };
        // SAFETY: see the module's documentation. XLA copies the message.
        unsafe { (self.api().create_error)(&mut new) }
    }
}
