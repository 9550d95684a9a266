//! Prints `src/xla/types.rs`, from the `xla/ffi/api/c_api.h` that is in the jaxlib wheel. No crate has these types, and
//! to generate them in each build would need libclang.
//!
//! `cargo run --package mosaic-interop --features generate --example xla_types HEADER >types.rs`

use std::error::Error;

/// The functions of XLA's table that the handler never calls. Each keeps its place, and its arguments are left out.
const UNUSED: &str = "Error_GetMessage Handler_Register ExecutionContext_Get State_Get RunId_Get \
    ThreadPool_Schedule ThreadPool_NumThreads Future_Create Future_SetAvailable Future_SetError";

fn main() -> Result<(), Box<dyn Error>> {
    let header = std::env::args().nth(1).ok_or("give the path of c_api.h")?;
    let builder = bindgen::builder()
        .header(header)
        .allowlist_type("XLA_FFI_(CallFrame|Buffer|Array|Metadata_Extension|Handler_TraitsBits)")
        .allowlist_var("XLA_FFI_API_M(AJ|IN)OR")
        .prepend_enum_name(false)
        .derive_copy(false)
        .derive_debug(false)
        .generate_comments(false)
        .layout_tests(false)
        .ctypes_prefix("std::ffi")
        .raw_line("#![allow(dead_code, non_camel_case_types, non_snake_case, non_upper_case_globals)]");
    let builder = UNUSED.split(' ').map(|name| format!("XLA_FFI_{name}")).fold(builder, |builder, name| {
        builder.opaque_type(&name).blocklist_type(&name).raw_line(format!("type {name} = *const std::ffi::c_void;"))
    });
    print!("{}", builder.generate()?);
    Ok(())
}
