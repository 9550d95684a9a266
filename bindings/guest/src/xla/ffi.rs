//! The part of XLA's foreign function interface (`xla/ffi/api/c_api.h`) that the handler uses.
//!
//! Only XLA makes a [`CallFrame`], and all that it points to is valid during the call. That is what the `unsafe` blocks
//! here rely on.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::Mutex;

use mosaic_abi::{DType, Status};
use mosaic_runtime::{Error, Result};

use crate::lock;

/// The version whose layouts these are.
const API_VERSION: [c_int; 2] = [0, 3];
const METADATA_EXTENSION: c_int = 1;
const COMMAND_BUFFER_COMPATIBLE: u32 = 1;
const ARRAY_ATTRIBUTE: c_int = 1;
const STRING_ATTRIBUTE: c_int = 4;
const U64: c_int = 9;
pub const INSTANTIATE: c_int = 0;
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

#[repr(C)]
struct TypeInfo {
    header: Header,
    delete: unsafe extern "C" fn(*mut State),
}

#[repr(C)]
struct NewType {
    header: Header,
    name: Bytes,
    id: *mut i64,
    info: *const TypeInfo,
}

#[repr(C)]
struct NewState {
    header: Header,
    context: *mut c_void,
    stage: c_int,
    type_id: *mut i64,
    state: *mut State,
}

/// What an executable owns for one custom call.
type State = Box<dyn Send>;

unsafe extern "C" fn delete_state(state: *mut State) {
    // SAFETY: it came from `set_state`, and XLA deletes it once.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(state) })));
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
    register_type: unsafe extern "C" fn(*mut NewType) -> ErrorPointer,
    user_data: usize,
    set_state: unsafe extern "C" fn(*mut NewState) -> ErrorPointer,
    unused: [usize; 9],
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
            other => return Err(Error::invalid(format!("no kernel takes its element type (XLA type {other})"))),
        })
    }
}

impl CallFrame {
    /// Answers the call with which XLA asks what a handler is. Gives false if this is another call.
    ///
    /// The trait is declared here, by the handler itself, so no spelling of a platform's name can lose it.
    pub fn describe_handler(&self, is_recordable: bool) -> bool {
        let extension = self.header.extension;
        // SAFETY: see the module's documentation.
        unsafe {
            if extension.is_null() || (*extension).kind != METADATA_EXTENSION {
                return false;
            }
            let metadata = (*extension).metadata;
            (*metadata).version = Version { header: Header::of::<Version>(), numbers: API_VERSION };
            (*metadata).traits = if is_recordable { COMMAND_BUFFER_COMPATIBLE } else { 0 };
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
        found.ok_or_else(|| Error::invalid(format!("the custom call has no string attribute `{name}`")))
    }

    pub fn words(&self, name: &str) -> Result<&[u64]> {
        // SAFETY: see the module's documentation.
        let found = unsafe {
            let array = self.attribute::<Array>(name, ARRAY_ATTRIBUTE);
            array.filter(|array| array.dtype == U64).map(|array| slice(array.data, array.len))
        };
        found.ok_or_else(|| Error::invalid(format!("the custom call has no array of u64 named `{name}`")))
    }

    fn api(&self) -> &Api {
        // SAFETY: see the module's documentation. XLA accepts no handler that is newer than its table.
        unsafe { &*self.api }
    }

    /// Turns what one of XLA's functions returned into our error.
    fn check(&self, error: ErrorPointer, what: &str) -> Result<()> {
        if error.is_null() {
            return Ok(());
        }
        let mut args = Query { header: Header::of::<Query<()>>(), context: error, answer: () };
        // SAFETY: the error is ours, and the arguments that destroy one have a query's layout.
        unsafe { (self.api().destroy_error)(&mut args) };
        Err(Error::new(Status::NOT_SUPPORTED, format!("XLA gave the handler no {what}")))
    }

    fn ask<T: Default>(&self, what: &str, function: Ask<T>) -> Result<T> {
        let mut query = Query { header: Header::of::<Query<T>>(), context: self.context, answer: T::default() };
        // SAFETY: see the module's documentation.
        self.check(unsafe { function(&mut query) }, what).map(|()| query.answer)
    }

    /// The number by which this XLA knows [`State`]. A process may hold several, such as jaxlib's and a plug-in's.
    fn state_type(&self) -> Result<i64> {
        static BY_API: Mutex<BTreeMap<usize, i64>> = Mutex::new(BTreeMap::new());
        let mut known = lock(&BY_API);
        let id = known.entry(self.api as usize).or_default();
        if *id == 0 {
            // It may hold several copies of this library too, and a name can be registered only once.
            let name = format!("mosaic.state.{:p}.{:p}", &BY_API, self.api);
            let info = TypeInfo { header: Header::of::<TypeInfo>(), delete: delete_state };
            let name = Bytes(name.as_ptr(), name.len());
            let mut new = NewType { header: Header::of::<NewType>(), name, id, info: &info };
            // SAFETY: see the module's documentation. XLA copies the name and the deleter.
            self.check(unsafe { (self.api().register_type)(&mut new) }, "type for its state")?;
        }
        Ok(*id)
    }

    /// Has XLA drop `state` with the executable. This is for the instantiate stage.
    pub fn set_state(&self, state: State) -> Result<()> {
        let (type_id, state) = (&mut self.state_type()?, Box::into_raw(Box::new(state)));
        let mut new =
            NewState { header: Header::of::<NewState>(), context: self.context, stage: INSTANTIATE, type_id, state };
        // SAFETY: see the module's documentation.
        let set = self.check(unsafe { (self.api().set_state)(&mut new) }, "place for its state");
        // SAFETY: XLA has not taken it.
        set.inspect_err(|_| unsafe { delete_state(state) })
    }

    pub fn stream(&self) -> Result<usize> {
        self.ask("CUDA stream", self.api().stream)
    }

    pub fn device_ordinal(&self) -> Result<usize> {
        self.ask("device", self.api().device_ordinal).map(|ordinal| ordinal.unsigned_abs() as usize)
    }

    pub fn error(&self, error: &Error) -> ErrorPointer {
        let code = match error.status() {
            Status::INVALID_ARGUMENT | Status::INVALID_VALUE | Status::INVALID_CLUSTER_SIZE => 3,
            Status::NOT_FOUND => 5,
            Status::OUT_OF_MEMORY | Status::HOST_OUT_OF_MEMORY | Status::LAUNCH_OUT_OF_RESOURCES => 8,
            Status::NOT_SUPPORTED => 12,
            _ => 13,
        };
        let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
        let mut new = NewError { header: Header::of::<NewError>(), message: message.as_ptr(), code };
        // SAFETY: see the module's documentation. XLA copies the message.
        unsafe { (self.api().create_error)(&mut new) }
    }
}
