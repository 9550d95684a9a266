//! The library's threads and signal handlers last as long as the process, so `dlclose` must not unmap it.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    println!("cargo:rustc-cdylib-link-arg=-Wl,-z,nodelete,-soname,libmosaic_c.so");
}
