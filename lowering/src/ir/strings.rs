//! Strings on their way into and out of the C API.

use std::ffi::c_void;

use mlir_sys::{MlirStringCallback, MlirStringRef};

pub(super) fn string_ref(text: &(impl AsRef<[u8]> + ?Sized)) -> MlirStringRef {
    MlirStringRef { data: text.as_ref().as_ptr().cast(), length: text.as_ref().len() }
}

/// The bytes of a string that MLIR owns. Those of names and attributes live as long as the context.
pub(super) fn bytes<'a>(string: MlirStringRef) -> &'a [u8] {
    // SAFETY: MLIR gives a valid pointer with every length but zero.
    if string.length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(string.data.cast(), string.length) } }
}

/// Gathers what one of the C API's print functions writes.
pub(super) fn collect(print: impl FnOnce(MlirStringCallback, *mut c_void)) -> String {
    unsafe extern "C" fn append(piece: MlirStringRef, text: *mut c_void) {
        // SAFETY: `text` is the vector below.
        unsafe { &mut *text.cast::<Vec<u8>>() }.extend_from_slice(bytes(piece));
    }
    let mut text = Vec::<u8>::new();
    print(Some(append), (&raw mut text).cast());
    String::from_utf8_lossy(&text).into_owned()
}

/// `text` as an MLIR string literal.
pub(crate) fn quoted(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b' '..=b'~' if byte != b'"' && byte != b'\\' => char::from(byte).to_string(),
        _ => format!("\\{byte:02X}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}
