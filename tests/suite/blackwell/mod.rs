//! Code for Blackwell. It is assembled, and runs on the simulator from its PTX, whatever the device under test is.

mod accumulators;
mod forms;
mod samples;

use mosaic::Arch;
use mosaic::compiler::{self, Compiled, Options, Source};
use mosaic::dsl::IntoKernelDef;
use mosaic::prelude::*;
use mosaic::runtime::SimOptions;

use crate::support;

pub fn sm_100a() -> Arch {
    "sm_100a".parse().unwrap()
}

pub fn simulator() -> Device {
    Device::simulator(SimOptions::from_env().unwrap().through_ptx(true))
}

/// An engine for which a spill, or any other warning, fails the test.
pub fn engine(arch: Arch) -> (Engine, Stream) {
    let device = simulator();
    let engine = Engine::with_options(&device, support::options_for(&device, arch));
    (engine.on_warning(|warning| panic!("{warning}")), device.stream().unwrap())
}

pub fn compile(arch: Arch, mlir: &str) -> compiler::Result<Compiled> {
    compiler::compile(&Source::new("blackwell.mlir", mlir), &Options::new(arch))
}

/// Fails unless it assembles with no warning, and its PTX has all these words. It gives the compiler's remarks.
#[track_caller]
pub fn assemble(arch: Arch, mlir: &str, forms: &[&str]) -> Vec<String> {
    let Compiled { artifact, diagnostics, .. } = compile(arch, mlir).unwrap_or_else(|error| panic!("{error}"));
    let remarks: Vec<String> = diagnostics.into_iter().map(|it| it.message).collect();
    assert_eq!(artifact.warnings, [""; 0]);
    forms.iter().for_each(|form| assert!(artifact.ptx().contains(form), "the PTX has no {form}: {remarks:#?}"));
    remarks
}

/// Assembles a kernel with these forms, and loads it on the simulator.
#[track_caller]
fn load<K: IntoKernelDef>(
    arch: Arch,
    kernel: K,
    forms: &[&str],
) -> (Stream, mosaic::Kernel<K::Signature>, Vec<String>) {
    let (kernel, (engine, stream)) = (kernel.into_kernel_def(), engine(arch));
    let remarks = assemble(arch, kernel.mlir().unwrap(), forms);
    (stream, engine.load(kernel).unwrap_or_else(|error| panic!("{error}")), remarks)
}

/// Scattered whole numbers below `limit`.
fn scattered(count: usize, seed: usize, limit: usize) -> Vec<usize> {
    (0..count).map(|index| ((index + 7919 * seed).wrapping_mul(2_654_435_761) >> 11) % limit).collect()
}

/// Whole numbers from -3 to 3, which every type holds, as do the sums of their products.
fn small(count: usize, seed: usize) -> Vec<f32> {
    scattered(count, seed, 7).into_iter().map(|number| number as f32 - 3.0).collect()
}

fn upload<T: Storable>(stream: &Stream, shape: [usize; 2], values: &[f32], narrow: fn(f32) -> T) -> Buffer<T, 2> {
    stream.upload(&Vec::from_iter(values.iter().copied().map(narrow))).unwrap().reshape(shape).unwrap()
}

/// `a · b`, of row-major matrices.
fn product([m, n, k]: [usize; 3], a: &[f32], b: &[f32]) -> Vec<f32> {
    (0..m * n).map(|at| (0..k).map(|i| a[at / n * k + i] * b[i * n + at % n]).sum()).collect()
}

fn transposed([rows, columns]: [usize; 2], values: &[f32]) -> Vec<f32> {
    (0..rows * columns).map(|at| values[at % rows * columns + at / rows]).collect()
}

#[track_caller]
fn check_equal(stream: &Stream, got: &Buffer<f32, 2>, wanted: &[f32]) {
    let got = stream.download(got).unwrap_or_else(|error| panic!("{error}"));
    let wrong = got.iter().zip(wanted).position(|(got, wanted)| got != wanted);
    assert_eq!((got.len(), wrong.map(|at| (at, got[at], wanted[at]))), (wanted.len(), None));
}
