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

/// Hands `take` each piece that one of the C API's print functions writes. It must not panic.
pub(super) fn stream(print: impl FnOnce(MlirStringCallback, *mut c_void), mut take: &mut dyn FnMut(&[u8])) {
    unsafe extern "C" fn forward(piece: MlirStringRef, take: *mut c_void) {
        // SAFETY: `take` is the closure below.
        (unsafe { &mut *take.cast::<&mut dyn FnMut(&[u8])>() })(bytes(piece));
    }
    print(Some(forward), (&raw mut take).cast());
}

/// Gathers what one of the C API's print functions writes.
pub(super) fn collect(print: impl FnOnce(MlirStringCallback, *mut c_void)) -> String {
    let mut text = Vec::new();
    stream(print, &mut |piece| text.extend_from_slice(piece));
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
