//! An injection library, as `NVTX_INJECTION64_PATH` names one.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::sync::Mutex;

static LOG: Mutex<String> = Mutex::new(String::new());

#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: extern "C" fn(c_uint, &mut *const *mut usize, &mut c_uint) -> c_int,
}

/// `nvtxEventAttributes_t`.
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    _between: [u8; 28],
    message_type: i32,
    message: *const c_char,
}

fn text(text: *const c_char) -> String {
    // SAFETY: NVTX passes strings that end in a zero byte.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}

fn log(line: String) -> c_int {
    *LOG.lock().unwrap() += &(line + "\n");
    0
}

extern "C" fn name_device(device: c_int, name: *const c_char) {
    log(format!("device {device}: {}", text(name)));
}

extern "C" fn name_context(context: usize, name: *const c_char) {
    log(format!("context {context:#x}: {}", text(name)));
}

extern "C" fn name_stream(stream: usize, name: *const c_char) {
    log(format!("stream {stream:#x}: {}", text(name)));
}

extern "C" fn push(name: *const c_char) -> c_int {
    log(format!("push: {}", text(name)))
}

extern "C" fn pop() -> c_int {
    log("pop".into())
}

/// A domain's handle is its name.
extern "C" fn create_domain(name: *const c_char) -> *const c_char {
    CString::new(text(name)).unwrap().into_raw()
}

extern "C" fn push_in(domain: *const c_char, attributes: &Attributes) -> c_int {
    assert_eq!((attributes.version, attributes.size, attributes.message_type), (3, 48, 1));
    log(format!("push in {}: {}", text(domain), text(attributes.message)))
}

extern "C" fn pop_in(domain: *const c_char) -> c_int {
    log(format!("pop in {}", text(domain)))
}

#[unsafe(no_mangle)]
extern "C" fn InitializeInjectionNvtx2(export_table: extern "C" fn(u32) -> &'static Callbacks) -> c_int {
    let functions: [(c_uint, usize, *const ()); 8] = [
        (1, 9, push as _),
        (1, 11, pop as _),
        (2, 1, name_device as _),
        (2, 3, name_context as _),
        (2, 5, name_stream as _),
        (5, 4, push_in as _),
        (5, 5, pop_in as _),
        (5, 12, create_domain as _),
    ];
    for (module, index, function) in functions {
        let (mut table, mut size) = (std::ptr::null(), 0);
        assert!((export_table(1).module_table)(module, &mut table, &mut size) == 1 && index < size as usize);
        // SAFETY: each entry of the table is the address of a function pointer.
        unsafe { **table.add(index) = function as usize };
    }
    1
}

/// Gives the lines since the last call.
#[unsafe(no_mangle)]
extern "C" fn fake_nvtx_log() -> *const c_char {
    CString::new(std::mem::take(&mut *LOG.lock().unwrap())).unwrap().into_raw()
}
