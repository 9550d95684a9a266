//! `mosaic_compile`, which refuses in a library without the compiler.

use std::ffi::{c_char, c_void};

use mosaic_abi::{Status, Target};

use crate::boundary::{Failure, Out, Result, given, guard, slice, text, to_heap};
use crate::device::DeviceHandle;

#[repr(C)]
pub struct COptions {
    struct_size: usize,
    arch: *const c_char,
    opt_level: i32,
    fast_math: i32,
    line_info: i32,
    simulator: i32,
    on_warning: Option<unsafe extern "C" fn(*mut c_void, *const c_char)>,
    context: *mut c_void,
    time_limit_ms: u64,
    memory_limit_bytes: u64,
    passes: *const c_char,
}

impl COptions {
    const DEFAULT: Self = Self {
        struct_size: size_of::<Self>(),
        arch: std::ptr::null(),
        opt_level: 3,
        fast_math: 0,
        line_info: 0,
        simulator: 0,
        on_warning: None,
        context: std::ptr::null_mut(),
        time_limit_ms: 0,
        memory_limit_bytes: 0,
        passes: std::ptr::null(),
    };

    /// The options that C gave, with defaults for the fields that an earlier release's header lacks.
    ///
    /// # Safety
    /// `given` is null, or points to as many bytes as its first field says.
    unsafe fn read(given: *const Self) -> Result<Self> {
        let (mut options, own) = (Self::DEFAULT, size_of::<Self>());
        // SAFETY: the caller's promise.
        let Some(&size) = (unsafe { given.cast::<usize>().as_ref() }) else { return Ok(options) };
        if ![std::mem::offset_of!(Self, passes), own].contains(&size) {
            return Err(Failure::invalid(format!(
                "`struct_size` is {size}, not {own}; start from this release's MOSAIC_OPTIONS_INIT"
            )));
        }
        // SAFETY: both have `size` bytes, which are whole fields.
        unsafe { given.cast::<u8>().copy_to_nonoverlapping((&raw mut options).cast(), size) };
        Ok(options)
    }

    /// # Safety
    /// `arch` is null or a C string.
    unsafe fn checked_target(&self, device: Option<&DeviceHandle>) -> Result<Target> {
        if !(0..=3).contains(&self.opt_level) {
            return Err(Failure::invalid(format!("`opt_level` is {}, and must be 0 to 3", self.opt_level)));
        }
        let mut target = device.map_or_else(Target::default, |handle| handle.device.target());
        // SAFETY: the caller's promise.
        if let Some(arch) = unsafe { text(self.arch, "`arch`")? } {
            target.arch = arch.parse().map_err(Failure::invalid)?;
        }
        target.simulated |= self.simulator != 0;
        Ok(target)
    }
}

#[cfg(feature = "compiler")]
fn compile(name: &str, source: &[u8], target: Target, given: &COptions, passes: Option<&str>) -> Result<Vec<u8>> {
    use std::io::Write;

    use mosaic::compiler::mlir22::Pass;
    use mosaic::compiler::{Options, Source};

    let options = Options::new(target).opt_level(given.opt_level as u8);
    let mut options = options.fast_math(given.fast_math != 0).line_info(given.line_info != 0);
    options = passes.map(Pass::from_text).into_iter().fold(options, Options::pass);
    if given.time_limit_ms != 0 {
        options = options.time_limit(std::time::Duration::from_millis(given.time_limit_ms));
    }
    if given.memory_limit_bytes != 0 {
        options = options.memory_limit(given.memory_limit_bytes as usize);
    }
    let compiled = mosaic::Cache::shared().compile(&Source::new(name, source), &options);
    let artifact = compiled.map_err(|error| Failure::new(Status::COMPILE_FAILED, error))?;
    for warning in &artifact.warnings {
        match given.on_warning {
            // SAFETY: C gave this function to be called with this context.
            Some(warn) => unsafe { warn(given.context, crate::boundary::c_string(warning).as_ptr()) },
            None => drop(writeln!(std::io::stderr(), "{warning}")),
        }
    }
    Ok(artifact.to_bytes())
}

#[cfg(not(feature = "compiler"))]
fn compile(_: &str, _: &[u8], _: Target, _: &COptions, _: Option<&str>) -> Result<Vec<u8>> {
    Err(Failure::new(Status::NOT_SUPPORTED, "this library was built without the compiler; load an artifact instead"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_compile(
    device: Option<&DeviceHandle>,
    name: *const c_char,
    source: *const u8,
    source_size: usize,
    options: *const COptions,
    artifact: Out<'_, *mut c_void>,
    artifact_size: Out<'_, usize>,
) -> i32 {
    guard(|| {
        let (artifact, artifact_size) = (given(artifact, "`artifact`")?, given(artifact_size, "`artifact_size`")?);
        // SAFETY: the caller's promise.
        let options = unsafe { COptions::read(options)? };
        // SAFETY: the same.
        let passes = unsafe { text(options.passes, "`passes`")? };
        // SAFETY: the caller's promise.
        let (name, source, target) = unsafe {
            (text(name, "`name`")?, slice(source, source_size, "`source`")?, options.checked_target(device)?)
        };
        let bytes = compile(given(name, "`name`")?, source, target, &options, passes)?;
        artifact.write(to_heap(&bytes)?);
        artifact_size.write(bytes.len());
        Ok(())
    })
}
