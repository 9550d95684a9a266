//! Pipelined kernels on views that TMA cannot take: their variants, and the code that takes every view.

use std::sync::Arc;

use mosaic::compiler::Source;
use mosaic::dsl::IntoKernelDef;
use mosaic::prelude::*;
use mosaic::{Arch, Cache, Kernel};

use super::Matrix;
use super::dot::{engine, number, product, upload};
use crate::support;

#[kernel(threads = 128)]
fn matmul(a: &Matrix<bf16>, b: &Matrix<bf16>, c: &mut Matrix<f32>) {
    let mut sums = Tile::zeros([64, 64]);
    for k in (0..b.dim(0)).step_by(64) {
        sums = dot(a.load_tile([64, 64], (0, k)), b.load_tile([64, 64], (k, 0)), sums);
    }
    c.store_tile((0, 0), sums);
}

type Matmul = Kernel<(&'static Matrix<bf16>, &'static Matrix<bf16>, &'static mut Matrix<f32>)>;

fn operand(stream: &Stream, seed: usize, [rows, columns]: [usize; 2], is_transposed: bool) -> Buffer<bf16, 2> {
    match is_transposed {
        true => upload(stream, [columns, rows], |column, row| bf16::from_f64(number(seed, row, column))),
        false => upload(stream, [rows, columns], |row, column| bf16::from_f64(number(seed, row, column))),
    }
}

fn multiply(stream: &Stream, kernel: &Matmul, [m, n, k]: [usize; 3], transposed: [bool; 2]) -> mosaic::Result<()> {
    let operands = [operand(stream, 1, [m, k], transposed[0]), operand(stream, 2, [k, n], transposed[1])];
    let [a, b] = [0, 1].map(|at| if transposed[at] { operands[at].view().transpose() } else { operands[at].view() });
    let mut c = stream.zeros([m, n])?;
    kernel.launch(stream, Grid::new(1, 128), (a, b, &mut c))?;
    assert!(stream.download(&c)?.into_iter().map(f64::from).eq(product([m, n, k])), "{m}x{n}x{k}, {transposed:?}");
    Ok(())
}

/// Each with the number of compiles up to it.
const CASES: [([usize; 3], [bool; 2], u64); 8] = [
    ([56, 40, 136], [false, false], 1),
    ([56, 40, 0], [true, true], 1),
    ([56, 40, 136], [false, true], 2),
    ([61, 48, 72], [false, true], 2),
    ([56, 40, 136], [true, true], 3),
    ([56, 40, 135], [false, false], 4),
    ([56, 39, 136], [false, true], 5),
    ([56, 40, 136], [false, false], 5),
];

#[test]
fn each_kind_of_view_is_compiled_once_when_it_comes() {
    for arch in [Arch::SM_90A, Arch::SM_80] {
        let (stream, cache) = (support::stream(), Arc::new(Cache::new(0, None)));
        let kernel = engine(&stream, arch).cache(cache.clone()).load(matmul).unwrap();
        for (sizes, transposed, compiles) in CASES {
            multiply(&stream, &kernel, sizes, transposed).unwrap();
            assert!(arch == Arch::SM_80 || cache.stats().compiles == compiles, "{sizes:?}, {transposed:?}");
        }
    }
}

#[test]
fn code_for_any_view_never_compiles_again() {
    let (stream, cache) = (support::stream(), Arc::new(Cache::new(0, None)));
    let kernel = engine(&stream, Arch::SM_90A).cache(cache.clone()).any_view(true).load(matmul).unwrap();
    CASES.into_iter().for_each(|(sizes, transposed, _)| multiply(&stream, &kernel, sizes, transposed).unwrap());
    assert_eq!(cache.stats().compiles, 1);
}

#[test]
fn a_variant_is_compiled_under_capture() {
    let (stream, [m, n, k]) = (support::stream(), [64, 64, 128]);
    let kernel = engine(&stream, Arch::SM_90A).load(matmul).unwrap();
    let (a, b) = (operand(&stream, 1, [m, k], false), operand(&stream, 2, [k, n], true));
    let mut c = stream.zeros::<f32, 2>([m, n]).unwrap();
    let launch = || kernel.launch(&stream, Grid::new(1, 128), (&a, b.view().transpose(), &mut c));
    let commands = stream.capture(launch).unwrap();
    drop(kernel);
    commands.replay(&stream).unwrap();
    drop(commands);
    assert!(stream.download(&c).unwrap().into_iter().map(f64::from).eq(product([m, n, k])));
}

#[test]
fn an_engines_artifact_that_is_loaded_alone_names_the_view_that_it_lacks() {
    let stream = support::stream();
    let artifact = engine(&stream, Arch::SM_90A).load(matmul).unwrap().untyped().program().artifact().clone();
    // SAFETY: it was compiled from a kernel with this signature.
    let kernel = unsafe { Matmul::from_untyped(stream.device().load(artifact).unwrap().kernel("matmul").unwrap()) };
    multiply(&stream, &kernel, [64; 3], [false; 2]).unwrap();
    let error = multiply(&stream, &kernel, [64; 3], [false, true]).unwrap_err().to_string();
    assert!(error.contains("argument 1 (`b`)") && error.contains("takes every view"), "{error}");
}

#[test]
fn a_column_major_type_is_loaded_through_tma() {
    let kernel = matmul.into_kernel_def();
    let text = kernel.mlir().unwrap();
    let text = text.replace("xbf16, strided<[?, ?]>>", "xbf16, strided<[1, ?]>>");
    let (stream, source) = (support::stream(), Source::new("columns.mlir", text));
    let cache = Arc::new(Cache::new(0, None));
    let program = engine(&stream, Arch::SM_90A).cache(cache.clone()).load_source(&source).unwrap();
    let views = program.kernel("matmul").unwrap().info().views.clone();
    assert_eq!(views.iter().filter(|view| view.is_transposed && view.is_assumed).count(), 2, "{views:?}");
    // SAFETY: only its types' strides differ from those of a kernel with this signature, and a launch checks them.
    let kernel = unsafe { Matmul::from_untyped(program.kernel("matmul").unwrap()) };
    for (sizes, compiles) in [([56, 40, 136], 1), ([55, 40, 135], 2)] {
        multiply(&stream, &kernel, sizes, [true; 2]).unwrap();
        assert_eq!(cache.stats().compiles, compiles);
    }
}
