//! The kernel library against `f64` references. Tests at full size need a GPU.

mod attention;
mod attention_gradients;
mod configurations;
mod decode_attention;
mod fp8;
mod fused_decode;
mod gemm;
mod gemv;
mod grouped;
mod int4;
mod layers;
mod operators;
mod precompiled;
mod row_gradients;
mod rows;
mod scratch;
mod tokens;

use std::sync::{Arc, Mutex};

use mosaic::__private::Cast;
use mosaic::compiler::Options;
use mosaic::prelude::*;
use mosaic::runtime::{AsView, SimOptions};
use mosaic::{Arch, DType};
use mosaic_kernels::Library;

use crate::blackwell;

/// A library and a stream. When it is dropped, it fails the test if the compiler gave a warning, such as for a spill,
/// or if the simulator saw a bank conflict.
pub struct Rig {
    pub library: Library,
    pub stream: Stream,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Rig {
    /// On the device under test.
    pub fn new() -> Self {
        Self::compiling_for(None)
    }

    /// On the device under test, with the kernels of a GPU that has no clusters, TMA or wgmma.
    pub fn portable() -> Self {
        Self::compiling_for(Some(Arch::SM_80))
    }

    /// On the device under test, with the configurations of the library's pack.
    pub fn precompiled() -> Self {
        let mut rig = Self::new();
        rig.library = Library::new(&rig.library.engine().clone().record(&mosaic::Recorder::new([])));
        rig
    }

    /// Runs `check` on the simulator with the kernels of sm_100a. Its product must be `tcgen05.mma`.
    pub fn for_blackwell(check: impl FnOnce(&Self)) {
        let (device, folder) = (blackwell::simulator(), tempfile::tempdir().unwrap());
        let options = crate::support::options_for(&device, blackwell::sm_100a());
        check(&Self::with_options(&device, options.dump_dir(folder.path())));
        let all = std::fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
        let ptx = all.filter(|path| path.extension().is_some_and(|end| end == "ptx"));
        let texts: Vec<String> = ptx.map(|path| std::fs::read_to_string(path).unwrap()).collect();
        assert!(texts.iter().any(|text| text.contains("tcgen05.mma") && !text.contains("mma.sync")));
    }

    fn compiling_for(arch: Option<Arch>) -> Self {
        let mut device = Device::from_env().unwrap();
        if device.is_simulator() {
            device = Device::simulator(SimOptions::from_env().unwrap().bank_conflicts(true));
        }
        Self::with_options(&device, crate::support::options_for(&device, arch.unwrap_or(device.info().arch)))
    }

    fn with_options(device: &Device, options: Options) -> Self {
        let warnings = Arc::<Mutex<Vec<String>>>::default();
        let seen = warnings.clone();
        let engine =
            Engine::with_options(device, options).on_warning(move |warning| seen.lock().unwrap().push(warning.into()));
        Self { library: Library::new(&engine), stream: device.stream().unwrap(), warnings }
    }

    /// Forgives the spills so far, for kernels that may run out of registers by design.
    pub fn forgive_spills(&self) {
        self.warnings.lock().unwrap().retain(|warning| !warning.contains("spills"));
    }

    /// A tensor of these values, each rounded to `T`.
    pub fn upload<T: Number, const N: usize>(&self, shape: [usize; N], values: &[f64]) -> Buffer<T, N> {
        let rounded: Vec<T> = values.iter().map(|&value| Cast::<T>::cast(value)).collect();
        self.stream.upload(&rounded).unwrap().reshape(shape).unwrap()
    }

    /// A tensor of standard normal numbers, and exactly what it holds.
    pub fn normal<T: Float, const N: usize>(&self, shape: [usize; N], seed: u64) -> (Buffer<T, N>, Vec<f64>) {
        let values = rounded::<T>(&normal(shape.iter().product(), seed));
        (self.upload(shape, &values), values)
    }

    /// An output that is full of NaNs, so that an element that is not written shows.
    pub fn poisoned<T: Float, const N: usize>(&self, shape: [usize; N]) -> Buffer<T, N> {
        let mut buffer = self.stream.zeros(shape).unwrap();
        self.stream.fill(&mut buffer, Cast::<T>::cast(f64::NAN)).unwrap();
        buffer
    }

    /// The elements of a tensor, in row-major order.
    pub fn download<T: Number, const N: usize>(&self, tensor: &impl AsView<T, N>) -> Vec<f64> {
        self.stream.download(tensor).unwrap().into_iter().map(Cast::<f64>::cast).collect()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.stream.synchronize().unwrap();
            let warnings = self.warnings.lock().unwrap();
            assert!(warnings.is_empty(), "the compiler warned:\n{}", warnings.join("\n"));
            let conflicts = self.stream.device().take_access_patterns();
            assert!(conflicts.is_empty(), "bank conflicts: {conflicts:#?}");
        }
    }
}

/// Standard normal numbers: SplitMix64, then Box and Muller's transform.
pub fn normal(count: usize, seed: u64) -> Vec<f64> {
    let mut state = seed.wrapping_mul(0xd134_2543_de82_ef95);
    let mut next = || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        let [a, b] = [mixed >> 32, mixed & 0xffff_ffff].map(|half| (half as f64 + 0.5) / 2f64.powi(32));
        (-2.0 * a.ln()).sqrt() * (std::f64::consts::TAU * b).cos()
    };
    (0..count).map(|_| next()).collect()
}

/// The nearest values that a `T` can hold.
pub fn rounded<T: Number>(values: &[f64]) -> Vec<f64> {
    values.iter().map(|&value| Cast::<f64>::cast(Cast::<T>::cast(value))).collect()
}

/// A result may differ from the reference `r` by `absolute + relative * |r|`.
#[derive(Clone, Copy, Debug)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

impl Tolerance {
    /// One rounding to `T` of a result that was worked out in `f32`, plus `absolute`.
    pub fn rounding_to<T: Float>(absolute: f64) -> Self {
        let (half_unit, subnormal) = match T::DTYPE {
            DType::BF16 => (2f64.powi(-8), 0.0),
            DType::F16 => (2f64.powi(-11), 2f64.powi(-25)),
            _ => (0.0, 0.0),
        };
        Self { relative: half_unit + 1e-5, absolute: absolute + subnormal }
    }

    /// Fails unless each element is close to the reference. Infinities and NaNs must be in the same places.
    #[track_caller]
    pub fn check(self, what: impl std::fmt::Display, got: &[f64], reference: &[f64]) {
        assert_eq!(got.len(), reference.len(), "{what}");
        let is_close = |got: f64, want: f64| match want.is_finite() {
            true => (got - want).abs() <= self.absolute + self.relative * want.abs(),
            false => got == want || got.is_nan() && want.is_nan(),
        };
        let mut wrong = (0..got.len()).filter(|&index| !is_close(got[index], reference[index]));
        if let Some(first) = wrong.next() {
            let (count, got, want) = (wrong.count() + 1, got[first], reference[first]);
            panic!("{what}: {count} of {} are off; element {first} is {got}, not {want} ({self:?})", reference.len());
        }
    }
}
