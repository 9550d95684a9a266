//! The thread-level DSL, from Rust source to answers.

mod atomics;
mod checks;
mod control;
mod dynamic;
pub mod examples;
mod memory;
mod numbers;
mod origins;
mod philox;
mod random;
mod structs;
mod threads;
pub mod tiles;
mod twins;
mod views;

use mosaic::compiler::{self, Options, Source};
use mosaic::dsl::{IntoKernelDef, KernelDef};
use mosaic::prelude::*;

use crate::support;

/// Loads a kernel on the device under test.
fn load<K: IntoKernelDef>(kernel: K) -> (Stream, mosaic::Kernel<K::Signature>) {
    let kernel = kernel.into_kernel_def();
    let stream = support::stream();
    let loaded = Engine::new(stream.device()).load(kernel).unwrap_or_else(|error| panic!("{error}"));
    (stream, loaded)
}

fn ptx(kernel: impl IntoKernelDef) -> String {
    let source = Source::new("traced.mlir", kernel.into_kernel_def().mlir().unwrap());
    compiler::compile(&source, &Options::default()).unwrap_or_else(|error| panic!("{error}")).artifact.ptx()
}

/// Small numbers, the bounds of every integer type and their neighbours, and the odd floats.
fn edges<T: Number>() -> Vec<T> {
    use mosaic::__private::Cast;
    let bounds = [7, 8, 15, 16, 31, 32, 63].into_iter().flat_map(|bit| [1i64 << bit, !(-1 << bit), -1 << bit]);
    let ints = [0, 1, 2, 3, 5, 33, 100, -1, -2, -5].into_iter().chain(bounds);
    let floats = [-0.0, 0.5, -0.5, 1.5, 2.5, -2.75, 255.9, -128.9, 1e-40, 2e19, -1e30, f64::INFINITY, f64::NAN];
    let mut all: Vec<T> = ints.map(Cast::<T>::cast).chain(floats.map(Cast::<T>::cast)).collect();
    all.sort_by_key(|value| format!("{value:?}"));
    all.dedup_by_key(|value| format!("{value:?}"));
    all
}

/// Runs `device` on a thread for each pair of inputs, and compares with `host`, bit for bit apart from NaNs.
fn compare<A: Number, B: Number, R: Number>(
    (firsts, seconds): (Vec<A>, Vec<B>),
    host: impl Fn(A, B) -> R,
    device: impl Fn(Val<A>, Val<B>) -> Val<R>,
) {
    type Signature<A, B, R> = (&'static Tensor<A>, &'static Tensor<B>, &'static mut Tensor<R, 2>);
    let kernel = KernelDef::<Signature<A, B, R>>::trace("compared", &[], |(a, b, out)| {
        let at = (block::index(), thread::index());
        out.store(at, device(a.load(at.0), b.load(at.1)));
    });
    let (stream, kernel) = load(kernel);
    let (a, b) = (stream.upload(&firsts).unwrap(), stream.upload(&seconds).unwrap());
    let mut out = stream.zeros([a.len(), b.len()]).unwrap();
    kernel.launch(&stream, Grid::new(a.len(), b.len()), (&a, &b, &mut out)).unwrap();
    let inputs = firsts.iter().flat_map(|&a| seconds.iter().map(move |&b| (a, b)));
    for ((a, b), got) in inputs.zip(stream.download(&out).unwrap()) {
        assert_eq!(format!("{got:?}"), format!("{:?}", host(a, b)), "for {a:?} and {b:?}");
    }
}

/// Makes a test of each function, which must mean the same in a kernel as on the host.
macro_rules! same_as_rust {
    ($inputs:expr; $(fn $name:ident($a:ident: $A:ident, $b:ident: $B:ident) -> $R:ident { $($body:tt)* })*) => {$(
        #[test]
        fn $name() {
            #[allow(clippy::all)]
            fn host($a: $A, $b: $B) -> $R { $($body)* }
            #[device]
            fn traced($a: $A, $b: $B) -> $R { $($body)* }
            super::compare($inputs, host, traced);
        }
    )*};
}
use same_as_rust;
