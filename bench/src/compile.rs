//! The time from source to cubin in a warm process with no cache, against NVRTC's for the same kernel.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use mosaic::Arch;
use mosaic::compiler::{self, Options, Source};

use crate::measure::{Target, medians, report, timed};

const ROUNDS: usize = 31;

const CUDA_SAXPY: &CStr = cr#"
extern "C" __global__ void saxpy(float a, const float *x, float *y, size_t n) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i] + y[i];
}"#;

type Program = *mut c_void;
type Texts = *const *const c_char;

fn nvrtc_cubin(nvrtc: &Library) -> Result<Vec<u8>> {
    macro_rules! call {
        ($name:literal($($arg:expr => $ty:ty),*)) => {
            // SAFETY: the signature is the one in `nvrtc.h`, and the arguments are as it describes.
            let status = unsafe { nvrtc.get::<unsafe extern "C" fn($($ty),*) -> c_int>($name)?($($arg),*) };
            ensure!(status == 0, "{} failed with {status}", $name);
        };
    }
    let (mut program, mut size, options) = (null_mut(), 0, [c"--gpu-architecture=sm_90a".as_ptr()]);
    call!("nvrtcCreateProgram"(
        &mut program => *mut Program, CUDA_SAXPY.as_ptr() => *const c_char, c"saxpy.cu".as_ptr() => *const c_char,
        0 => c_int, null() => Texts, null() => Texts
    ));
    call!("nvrtcCompileProgram"(program => Program, 1 => c_int, options.as_ptr() => Texts));
    call!("nvrtcGetCUBINSize"(program => Program, &mut size => *mut usize));
    let mut cubin = vec![0; size];
    call!("nvrtcGetCUBIN"(program => Program, cubin.as_mut_ptr() => *mut u8));
    call!("nvrtcDestroyProgram"(&mut program => *mut Program));
    Ok(cubin)
}

/// Traces the kernel too.
fn own_cubin() -> Result<Vec<u8>> {
    let source = Source::new("saxpy", crate::kernels::saxpy().mlir()?);
    let module = compiler::compile(&source, &Options::new(Arch::SM_90A))?.artifact.modules.pop();
    module.and_then(|module| module.cubin).context("there is no cubin")
}

fn check(cubin: &[u8]) -> Result<()> {
    ensure!(cubin.starts_with(b"\x7fELF"), "that is no cubin");
    Ok(())
}

pub fn run(library: &str) -> Result<bool> {
    // SAFETY: loading NVRTC has no preconditions.
    let nvrtc = unsafe { Library::new(library) }.context("cannot load NVRTC; give its path with --nvrtc")?;
    let mut ours = || timed(|| check(&own_cubin()?));
    let mut baseline = || timed(|| check(&nvrtc_cubin(&nvrtc)?));
    let [ours, baseline] = medians(ROUNDS, [&mut ours, &mut baseline])?.map(|seconds| seconds * 1e3);
    Ok(report("compile / NVRTC", ours / baseline, Target::AtMost(0.75), &format!("{ours:.1} and {baseline:.1} ms")))
}
