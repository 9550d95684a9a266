//! The part of XLA's foreign function interface (`xla/ffi/api/c_api.h`) that the handler uses.
//!
//! Only XLA makes a [`CallFrame`], and all that it points to is valid during the call. That is what the `unsafe` blocks
//! here rely on.

use std::collections::BTreeMap;
use std::ffi::{CString, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;
use std::sync::Mutex;

use mosaic_abi::{DType, Status};
use mosaic_runtime::{Error, Result};

use super::types::{self, *};
use crate::lock;

pub const INSTANTIATE: XLA_FFI_ExecutionStage = XLA_FFI_ExecutionStage_INSTANTIATE;
pub const INITIALIZE: XLA_FFI_ExecutionStage = XLA_FFI_ExecutionStage_INITIALIZE;
pub const EXECUTE: XLA_FFI_ExecutionStage = XLA_FFI_ExecutionStage_EXECUTE;

pub type ErrorPointer = *mut XLA_FFI_Error;

#[repr(transparent)]
pub struct Buffer(XLA_FFI_Buffer);

#[repr(transparent)]
pub struct CallFrame(XLA_FFI_CallFrame);

/// One of XLA's structs, with its size and no extension.
macro_rules! sized {
    ($Struct:ident { $($fields:tt)* }) => {
        $Struct { struct_size: size_of::<$Struct>(), extension_start: null_mut(), $($fields)* }
    };
}

/// What an executable owns for one custom call.
type State = Box<dyn Send>;

unsafe extern "C" fn delete_state(state: *mut c_void) {
    // SAFETY: it came from `set_state`, and XLA deletes it once.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::<State>::from_raw(state.cast()) })));
}

/// # Safety
/// `start` points to `len` values, or `len` is zero.
unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len) } }
}

/// # Safety
/// XLA made the span.
unsafe fn bytes(span: &XLA_FFI_ByteSpan) -> &[u8] {
    // SAFETY: the caller's promise.
    unsafe { slice(span.ptr.cast(), span.len) }
}

impl Buffer {
    pub fn address(&self) -> u64 {
        self.0.data as u64
    }

    pub fn shape(&self) -> &[usize] {
        // SAFETY: see the module's documentation.
        unsafe { slice(self.0.dims.cast(), self.0.rank as usize) }
    }

    pub fn dtype(&self) -> Result<DType> {
        use DType::*;
        Ok(match self.0.dtype {
            types::XLA_FFI_DataType_PRED => Bool,
            types::XLA_FFI_DataType_S8 => I8,
            types::XLA_FFI_DataType_S16 => I16,
            types::XLA_FFI_DataType_S32 => I32,
            types::XLA_FFI_DataType_S64 => I64,
            types::XLA_FFI_DataType_U8 => U8,
            types::XLA_FFI_DataType_U16 => U16,
            types::XLA_FFI_DataType_U32 => U32,
            types::XLA_FFI_DataType_U64 => U64,
            types::XLA_FFI_DataType_F16 => F16,
            types::XLA_FFI_DataType_F32 => F32,
            types::XLA_FFI_DataType_F64 => F64,
            types::XLA_FFI_DataType_BF16 => BF16,
            types::XLA_FFI_DataType_F8E5M2 => F8E5M2,
            types::XLA_FFI_DataType_F8E4M3FN => F8E4M3,
            other => return Err(Error::invalid(format!("no kernel takes its element type (XLA type {other})"))),
        })
    }
}

impl CallFrame {
    pub fn stage(&self) -> XLA_FFI_ExecutionStage {
        self.0.stage
    }

    /// Answers the call with which XLA asks what a handler is. Gives false if this is another call.
    ///
    /// The trait is declared here, by the handler itself, so no spelling of a platform's name can lose it.
    pub fn describe_handler(&self, is_recordable: bool) -> bool {
        let extension = self.0.extension_start;
        // SAFETY: see the module's documentation.
        unsafe {
            if extension.is_null() || (*extension).type_ != XLA_FFI_Extension_Metadata {
                return false;
            }
            let metadata = (*extension.cast::<XLA_FFI_Metadata_Extension>()).metadata;
            let (major_version, minor_version) = (XLA_FFI_API_MAJOR as i32, XLA_FFI_API_MINOR as i32);
            (*metadata).api_version = sized!(XLA_FFI_Api_Version { major_version, minor_version });
            (*metadata).traits = if is_recordable { XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE } else { 0 };
        }
        true
    }

    pub fn operands(&self) -> &[&Buffer] {
        // SAFETY: see the module's documentation.
        unsafe { slice(self.0.args.args.cast(), self.0.args.size as usize) }
    }

    pub fn results(&self) -> &[&Buffer] {
        // SAFETY: see the module's documentation.
        unsafe { slice(self.0.rets.rets.cast(), self.0.rets.size as usize) }
    }

    /// # Safety
    /// An attribute of this kind is a `T`.
    unsafe fn attribute<T>(&self, name: &str, kind: XLA_FFI_AttrType) -> Option<&T> {
        let XLA_FFI_Attrs { size, types: kinds, names, attrs: values, .. } = self.0.attrs;
        // SAFETY: see the module's documentation.
        unsafe {
            let index = slice(names, size as usize).iter().position(|&known| bytes(&*known) == name.as_bytes())?;
            (kinds.add(index).read() == kind).then(|| &*values.add(index).read().cast())
        }
    }

    pub fn bytes(&self, name: &str) -> Result<&[u8]> {
        // SAFETY: see the module's documentation.
        let found = unsafe { self.attribute(name, XLA_FFI_AttrType_STRING).map(|span| bytes(span)) };
        found.ok_or_else(|| Error::invalid(format!("the custom call has no string attribute `{name}`")))
    }

    pub fn words(&self, name: &str) -> Result<&[u64]> {
        // SAFETY: see the module's documentation.
        let found = unsafe {
            let array = self.attribute::<XLA_FFI_Array>(name, XLA_FFI_AttrType_ARRAY);
            array.filter(|array| array.dtype == XLA_FFI_DataType_U64).map(|array| slice(array.data.cast(), array.size))
        };
        found.ok_or_else(|| Error::invalid(format!("the custom call has no array of u64 named `{name}`")))
    }

    fn api(&self) -> &XLA_FFI_Api {
        // SAFETY: see the module's documentation. XLA accepts no handler that is newer than its table.
        unsafe { &*self.0.api }
    }

    /// Calls one of XLA's functions, and turns its error into ours.
    ///
    /// # Safety
    /// `args` are as the function needs them.
    unsafe fn call<T>(
        &self,
        what: &str,
        function: Option<unsafe extern "C" fn(*mut T) -> ErrorPointer>,
        mut args: T,
    ) -> Result<T> {
        // SAFETY: the caller's promise.
        match (function.map(|function| unsafe { function(&mut args) }), self.api().XLA_FFI_Error_Destroy) {
            (Some(error), _) if error.is_null() => return Ok(args),
            // SAFETY: the error is ours.
            (Some(error), Some(destroy)) => unsafe { destroy(&mut sized!(XLA_FFI_Error_Destroy_Args { error })) },
            _ => {}
        }
        Err(Error::new(Status::NOT_SUPPORTED, format!("XLA gave the handler no {what}")))
    }

    /// The number by which this XLA knows [`State`]. A process may hold several, such as jaxlib's and a plug-in's.
    fn state_type(&self) -> Result<XLA_FFI_TypeId> {
        static BY_API: Mutex<BTreeMap<usize, i64>> = Mutex::new(BTreeMap::new());
        let mut known = lock(&BY_API);
        let id = known.entry(self.0.api as usize).or_default();
        if *id == 0 {
            // It may hold several copies of this library too, and a name can be registered only once.
            let name = format!("mosaic.state.{:p}.{:p}", &BY_API, self.0.api);
            let name = XLA_FFI_ByteSpan { ptr: name.as_ptr().cast(), len: name.len() };
            let (mut new, info) =
                (XLA_FFI_TypeId { type_id: 0 }, sized!(XLA_FFI_TypeInfo { deleter: Some(delete_state) }));
            let args = sized!(XLA_FFI_Type_Register_Args { name, type_id: &mut new, type_info: &info });
            // SAFETY: see the module's documentation. XLA copies the name and the deleter.
            unsafe { self.call("type for its state", self.api().XLA_FFI_Type_Register, args)? };
            *id = new.type_id;
        }
        Ok(XLA_FFI_TypeId { type_id: *id })
    }

    /// Has XLA drop `state` with the executable. This is for the instantiate stage.
    pub fn set_state(&self, state: State) -> Result<()> {
        let (type_id, state) = (&mut self.state_type()?, Box::into_raw(Box::new(state)).cast());
        let args = sized!(XLA_FFI_State_Set_Args { ctx: self.0.ctx, stage: INSTANTIATE, type_id, state });
        // SAFETY: see the module's documentation.
        let set = unsafe { self.call("place for its state", self.api().XLA_FFI_State_Set, args) };
        // SAFETY: XLA has not taken it.
        set.map(drop).inspect_err(|_| unsafe { delete_state(state) })
    }

    pub fn stream(&self) -> Result<usize> {
        let args = sized!(XLA_FFI_Stream_Get_Args { ctx: self.0.ctx, stream: null_mut() });
        // SAFETY: see the module's documentation.
        Ok(unsafe { self.call("CUDA stream", self.api().XLA_FFI_Stream_Get, args)? }.stream as usize)
    }

    /// Memory from XLA's allocator, which reuses it in the order of the call's stream. Its blocks are multiples of 256 bytes.
    pub fn allocate(&self, size: usize) -> Result<u64> {
        let args =
            sized!(XLA_FFI_DeviceMemory_Allocate_Args { ctx: self.0.ctx, size, alignment: 16, data: null_mut() });
        // SAFETY: see the module's documentation.
        let answer = unsafe { self.call("memory", self.api().XLA_FFI_DeviceMemory_Allocate, args) };
        let refusal = |_| Error::new(Status::OUT_OF_MEMORY, format!("XLA has no room for a temporary of {size} bytes"));
        answer.map(|answer| answer.data as u64).map_err(refusal)
    }

    /// # Safety
    /// It came from [`Self::allocate`], and is freed once.
    pub unsafe fn free(&self, address: u64, size: usize) -> Result<()> {
        let args = sized!(XLA_FFI_DeviceMemory_Free_Args { ctx: self.0.ctx, size, data: address as _ });
        // SAFETY: the caller's promise.
        unsafe { self.call("way to free memory", self.api().XLA_FFI_DeviceMemory_Free, args) }.map(drop)
    }

    pub fn device_ordinal(&self) -> Result<usize> {
        let args = sized!(XLA_FFI_DeviceOrdinal_Get_Args { ctx: self.0.ctx, device_ordinal: 0 });
        // SAFETY: see the module's documentation.
        let answer = unsafe { self.call("device", self.api().XLA_FFI_DeviceOrdinal_Get, args)? };
        Ok(answer.device_ordinal.unsigned_abs() as usize)
    }

    pub fn error(&self, error: &Error) -> ErrorPointer {
        let code = match error.status() {
            Status::INVALID_ARGUMENT | Status::INVALID_VALUE | Status::INVALID_CLUSTER_SIZE => {
                XLA_FFI_Error_Code_INVALID_ARGUMENT
            }
            Status::NOT_FOUND => XLA_FFI_Error_Code_NOT_FOUND,
            Status::OUT_OF_MEMORY | Status::HOST_OUT_OF_MEMORY | Status::LAUNCH_OUT_OF_RESOURCES => {
                XLA_FFI_Error_Code_RESOURCE_EXHAUSTED
            }
            Status::NOT_SUPPORTED => XLA_FFI_Error_Code_UNIMPLEMENTED,
            _ => XLA_FFI_Error_Code_INTERNAL,
        };
        let message = CString::new(error.to_string().replace('\0', " ")).unwrap_or_default();
        let mut new = sized!(XLA_FFI_Error_Create_Args { message: message.as_ptr(), errc: code });
        // SAFETY: see the module's documentation. Every XLA has this function, which copies the message.
        unsafe { self.api().XLA_FFI_Error_Create.unwrap_unchecked()(&mut new) }
    }
}
