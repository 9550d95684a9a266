//! NVIDIA's nvPTXCompiler library, which `build.rs` links.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};

use super::{Outcome, unavailable};
use crate::Result;

type Handle = *mut c_void;
type SizeFn = unsafe extern "C" fn(Handle, *mut usize) -> c_int;
type ReadFn = unsafe extern "C" fn(Handle, *mut u8) -> c_int;

unsafe extern "C" {
    fn nvPTXCompilerGetVersion(major: *mut c_uint, minor: *mut c_uint) -> c_int;
    fn nvPTXCompilerCreate(compiler: *mut Handle, length: usize, ptx: *const c_char) -> c_int;
    fn nvPTXCompilerDestroy(compiler: *mut Handle) -> c_int;
    fn nvPTXCompilerCompile(compiler: Handle, count: c_int, options: *const *const c_char) -> c_int;
    fn nvPTXCompilerGetCompiledProgramSize(compiler: Handle, size: *mut usize) -> c_int;
    fn nvPTXCompilerGetCompiledProgram(compiler: Handle, image: *mut u8) -> c_int;
    fn nvPTXCompilerGetErrorLogSize(compiler: Handle, size: *mut usize) -> c_int;
    fn nvPTXCompilerGetErrorLog(compiler: Handle, log: *mut u8) -> c_int;
    fn nvPTXCompilerGetInfoLogSize(compiler: Handle, size: *mut usize) -> c_int;
    fn nvPTXCompilerGetInfoLog(compiler: Handle, log: *mut u8) -> c_int;
}

fn check(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(unavailable(format!("nvPTXCompiler failed with the code {code}"))) }
}

struct Compiler(Handle);

impl Compiler {
    fn read(&self, size_of: SizeFn, read: ReadFn) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the handle is alive, and the call writes one size.
        check(unsafe { size_of(self.0, &mut size) })?;
        // The size of a log leaves out the zero byte that is written after it.
        let mut bytes = vec![0; size + 1];
        // SAFETY: the buffer is large enough.
        check(unsafe { read(self.0, bytes.as_mut_ptr()) })?;
        bytes.truncate(size);
        Ok(bytes)
    }
}

impl Drop for Compiler {
    fn drop(&mut self) {
        // SAFETY: the handle is ours.
        unsafe { nvPTXCompilerDestroy(&mut self.0) };
    }
}

pub(super) fn version() -> Result<String> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the call writes two integers.
    check(unsafe { nvPTXCompilerGetVersion(&mut major, &mut minor) })?;
    Ok(format!("{major}.{minor}"))
}

pub(super) fn assemble(ptx: &str, options: &[String]) -> Result<Outcome> {
    let c_string = |text: &str| CString::new(text).map_err(|_| unavailable("the PTX holds a zero byte".into()));
    let (ptx, options) = (c_string(ptx)?, options.iter().map(|option| c_string(option)).collect::<Result<Vec<_>>>()?);
    let pointers: Vec<*const c_char> = options.iter().map(|option| option.as_ptr()).collect();
    let mut handle = std::ptr::null_mut();
    // SAFETY: the text has that length, and outlives the compiler.
    check(unsafe { nvPTXCompilerCreate(&mut handle, ptx.count_bytes(), ptx.as_ptr()) })?;
    let compiler = Compiler(handle);
    // SAFETY: the handle is alive, and there are that many options.
    let code = unsafe { nvPTXCompilerCompile(compiler.0, pointers.len() as c_int, pointers.as_ptr()) };

    let errors = compiler.read(nvPTXCompilerGetErrorLogSize, nvPTXCompilerGetErrorLog)?;
    let info = compiler.read(nvPTXCompilerGetInfoLogSize, nvPTXCompilerGetInfoLog)?;
    if errors.is_empty() {
        check(code)?;
    }
    let log = String::from_utf8_lossy(&[errors, info].concat()).replace('\0', "");
    let cubin =
        (code == 0).then(|| compiler.read(nvPTXCompilerGetCompiledProgramSize, nvPTXCompilerGetCompiledProgram));
    Ok(Outcome { cubin: cubin.transpose()?, log })
}
