//! The example GEMM against cuBLAS, in bf16 with f32 sums, on the same random normal inputs.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys;
use libloading::Library;
use mosaic::runtime::{Buffer, Device, Stream};
use mosaic::{Engine, bf16};

use self::example::kernels::Config;
use self::example::launch::Gemm;
use crate::measure::{Target, medians, report};

#[path = "../../examples/gemm"]
#[allow(dead_code)]
pub mod example {
    pub mod kernels;
    pub mod launch;
}

/// M, N and K, and whether the shape has a target.
const SHAPES: [([usize; 3], bool); 5] =
    [([4096; 3], true), ([8192; 3], true), ([2048; 3], false), ([4000, 5000, 3000], false), ([128, 8192, 8192], false)];
const ROUNDS: usize = 15;
const BATCH: u32 = 10;

type Matrix = Buffer<bf16, 2>;

struct Cublas {
    library: Library,
    handle: *mut c_void,
}

macro_rules! call {
    ($library:expr, $name:literal($($arg:expr => $ty:ty),*)) => {
        // SAFETY: the signature is the one in `cublas_api.h`, and every pointer is alive.
        let status = unsafe { $library.get::<unsafe extern "C" fn($($ty),*) -> c_int>($name)?($($arg),*) };
        ensure!(status == 0, "{} failed with {status}", $name);
    };
}

impl Cublas {
    fn new(path: &str, stream: &Stream) -> Result<Self> {
        // SAFETY: the library's initialisers have no preconditions.
        let library = unsafe { Library::new(path) }.context("cannot load cuBLAS; give its path with --cublas")?;
        // SAFETY: the context is alive.
        unsafe { sys::cuCtxSetCurrent(stream.device().cuda_context().context("no context")?.cast()) }.result()?;
        let mut handle = null_mut();
        call!(library, "cublasCreate_v2"(&mut handle => *mut *mut c_void));
        call!(library, "cublasSetStream_v2"(handle => *mut c_void, stream.cuda_stream().context("no stream")? => *mut c_void));
        Ok(Self { library, handle })
    }

    /// cuBLAS is column-major, so this asks for the transpose of `c` from those of `b` and `a`.
    fn multiply(&self, a: &Matrix, b: &Matrix, c: &mut Matrix) -> Result<()> {
        const BF16: c_int = 14;
        const COMPUTE_F32: c_int = 68;
        const DEFAULT_ALGORITHM: c_int = -1;
        let ([m, k], [_, n]) = (a.shape().map(|size| size as c_int), b.shape().map(|size| size as c_int));
        call!(self.library, "cublasGemmEx"(
            self.handle => *mut c_void, 0 => c_int, 0 => c_int, n => c_int, m => c_int, k => c_int, &1.0 => *const f32,
            b.address() => u64, BF16 => c_int, n => c_int, a.address() => u64, BF16 => c_int, k => c_int, &0.0 => *const f32,
            c.address() => u64, BF16 => c_int, n => c_int, COMPUTE_F32 => c_int, DEFAULT_ALGORITHM => c_int
        ));
        Ok(())
    }
}

pub fn normal(stream: &Stream, random: &mut fastrand::Rng, shape: [usize; 2]) -> Result<Matrix> {
    let mut sample = |_| (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos();
    Ok(stream
        .upload(&(0..shape[0] * shape[1]).map(&mut sample).map(bf16::from_f32).collect::<Vec<_>>())?
        .reshape(shape)?)
}

fn time(stream: &Stream, mut launch: impl FnMut() -> Result<()>) -> Result<Duration> {
    // The first launch hides the host's time for the others.
    launch()?;
    let start = stream.record()?;
    (0..BATCH).try_for_each(|_| launch())?;
    Ok(stream.record()?.since(&start)? / BATCH)
}

pub fn run(cublas: &str) -> Result<bool> {
    let device = Device::cuda(0)?;
    let (stream, gemm) = (device.stream()?, Gemm::load(&Engine::new(&device), Config::HOPPER)?);
    let (cublas, mut random, mut all_met) = (Cublas::new(cublas, &stream)?, fastrand::Rng::with_seed(1), true);
    for ([m, n, k], has_target) in SHAPES {
        let (a, b) = (normal(&stream, &mut random, [m, k])?, normal(&stream, &mut random, [k, n])?);
        let (mut own, mut theirs) = (stream.zeros([m, n])?, stream.zeros([m, n])?);
        let mut ours = || time(&stream, || gemm.launch(&stream, a.view(), b.view(), own.view_mut()));
        let mut baseline = || time(&stream, || cublas.multiply(&a, &b, &mut theirs));
        let [ours, baseline] =
            medians(ROUNDS, [&mut ours, &mut baseline])?.map(|seconds| 2e-12 * (m * n * k) as f64 / seconds);

        let pairs = stream
            .download(&own)?
            .into_iter()
            .zip(stream.download(&theirs)?)
            .map(|(own, theirs)| (own.to_f64(), theirs.to_f64()));
        let (error, norm) = pairs
            .fold((0.0, 0.0), |(error, norm), (own, theirs)| (error + (own - theirs).powi(2), norm + theirs * theirs));
        ensure!((error / norm).sqrt() < 5e-3, "at {m}x{n}x{k} the results differ by {}", (error / norm).sqrt());
        let details = format!("{ours:.0} and {baseline:.0} TFLOP/s on {}", device.info().name);
        let target = if has_target { Target::AtLeast(0.90) } else { Target::None };
        all_met &= report(&format!("GEMM {m}x{n}x{k} / cuBLAS"), ours / baseline, target, &details);
    }
    Ok(all_met)
}
