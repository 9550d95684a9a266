//! Mosaic's C library. `include/mosaic.h` documents each function, and what its caller promises: every pointer is null
//! or valid for what its type and its count say, and every handle came from this library and has not been freed.

mod boundary;
mod call;
mod compile;
mod device;
mod embedded;
mod memory;
mod operators;
mod program;
mod thunk;
mod value;
mod xla;

#[unsafe(no_mangle)]
extern "C" fn mosaic_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
