//! Quantisation to fp8, and linear layers whose operands have scales.

use mosaic::prelude::*;
use mosaic_kernels::{Args, Library};

use super::{Rig, Tolerance, normal};

/// Matrices in e4m3, their scales, and what they stand for.
pub struct Scaled {
    pub values: Buffer<f8e4m3, 3>,
    pub scales: Buffer<f32, 3>,
    pub exact: Vec<f64>,
}

/// Each scale serves so many rows and columns of a matrix.
pub type Block = [usize; 2];
pub const ALL: usize = usize::MAX;

fn scale_of(at: usize, [_, rows, columns]: [usize; 3], [height, width]: Block) -> usize {
    let (matrix, row, column) = (at / columns / rows, at / columns % rows, at % columns);
    (matrix * rows.div_ceil(height) + row / height) * columns.div_ceil(width) + column / width
}

fn scales_shape([count, rows, columns]: [usize; 3], [height, width]: Block) -> [usize; 3] {
    [count, rows.div_ceil(height), columns.div_ceil(width)]
}

impl Scaled {
    pub fn random(rig: &Rig, shape: [usize; 3], block: Block, seed: u64) -> Self {
        let values: Vec<f8e4m3> =
            normal(shape.iter().product(), seed).iter().map(|&it| f8e4m3::from_f32(it as f32)).collect();
        let (scales, factors) = rig.normal::<f32, 3>(scales_shape(shape, block), seed + 1);
        let exact =
            values.iter().enumerate().map(|(at, it)| f64::from(it.to_f32()) * factors[scale_of(at, shape, block)]);
        Self { exact: exact.collect(), values: rig.stream.upload(&values).unwrap().reshape(shape).unwrap(), scales }
    }

    /// Adds its one matrix and its scales under these names.
    pub fn as_matrix<'a>(&'a self, args: Args<'a>, [values, scales]: [&'a str; 2]) -> Args<'a> {
        args.set(values, self.values.view().with_rank::<2>().unwrap())
            .set(scales, self.scales.view().with_rank::<2>().unwrap())
    }
}

/// For standard normal elements and scales. The tensor cores add up each block of K with about 14 bits.
pub fn tolerance<T: Float>(k: usize) -> Tolerance {
    Tolerance::rounding_to::<T>(1e-2 * (k as f64).sqrt())
}

fn check<T: Float>(rig: &Rig, library: &Library, [m, n, k]: [usize; 3], blocks: [Block; 2], has_extras: bool) {
    let (x, weight) = (Scaled::random(rig, [1, m, k], blocks[0], 1), Scaled::random(rig, [1, n, k], blocks[1], 3));
    let ((bias, biases), (residual, residuals)) = (rig.normal::<T, 1>([n], 5), rig.normal::<T, 2>([m, n], 6));
    let mut y = rig.poisoned::<T, 2>([m, n]);
    let mut args = weight.as_matrix(x.as_matrix(Args::new(), ["x", "x_scales"]), ["weight", "weight_scales"]);
    if has_extras {
        args = args.input("bias", &bias).set("activation", "relu").input("residual", &residual);
    }
    library.call(&rig.stream, "linear_fp8", args.output("y", &mut y)).unwrap();
    let element = |at: usize| {
        let sum: f64 =
            x.exact[at / n * k..][..k].iter().zip(&weight.exact[at % n * k..]).map(|(x, weight)| x * weight).sum();
        if has_extras { (sum + biases[at % n]).max(0.0) + residuals[at] } else { sum }
    };
    let expected: Vec<f64> = (0..m * n).map(element).collect();
    tolerance::<T>(k).check(format!("{m}x{n}x{k} in {blocks:?}"), &rig.download(&y), &expected);
}

const BLOCKS: [Block; 2] = [[1, 128], [128, 128]];

#[test]
fn every_tile_is_right_in_persistent_blocks() {
    let rig = Rig::new();
    let one = rig.library.limited_to(1);
    for shape in [[0, 5, 128], [3, 0, 128], [2, 9, 0], [3, 300, 700], [100, 380, 128]] {
        check::<bf16>(&rig, &one, shape, BLOCKS, false);
    }
    check::<f16>(&rig, &one, [250, 251, 656], BLOCKS, true);
}

#[test]
fn scales_serve_tensors_rows_or_blocks() {
    let rig = Rig::new();
    let one = rig.library.limited_to(1);
    check::<f32>(&rig, &one, [70, 250, 272], [[ALL, ALL]; 2], false);
    check::<bf16>(&rig, &one, [70, 250, 272], [[1, ALL]; 2], false);
    check::<bf16>(&rig, &one, [250, 100, 272], [[128, 128], [1, 128]], false);
}

#[test]
fn a_cluster_shares_k_or_the_weights() {
    let rig = Rig::new();
    check::<bf16>(&rig, &rig.library, [19, 131, 4224], BLOCKS, true);
    check::<bf16>(&rig, &rig.library.limited_to(2), [250, 256, 4352], BLOCKS, false);
}

#[test]
fn the_kernels_for_other_gpus_are_right() {
    let rig = Rig::compiling_for(Some(mosaic::Arch::SM_89));
    check::<bf16>(&rig, &rig.library, [70, 131, 656], BLOCKS, true);
    // These scales take the most shared memory, and few multiprocessors get the wider tile.
    for library in [&rig.library, &rig.library.limited_to(1)] {
        check::<bf16>(&rig, library, [33, 328, 656], [[1, 128]; 2], false);
    }
    Rig::for_blackwell(|rig| check::<bf16>(rig, &rig.library, [70, 131, 656], BLOCKS, false));
}

/// It gives the values and the scales.
fn quantize(rig: &Rig, x: mosaic::runtime::View<'_, bf16, 3>, name: &str, block: Block) -> [Vec<f64>; 2] {
    let mut values = rig.stream.zeros::<f8e4m3, 3>(x.shape()).unwrap();
    let mut scales = rig.poisoned::<f32, 3>(scales_shape(x.shape(), block));
    let args = Args::new().set("x", x).set("block", name).output("values", &mut values).output("scales", &mut scales);
    rig.library.call(&rig.stream, "quantize_fp8", args).unwrap();
    [rig.stream.download(&values).unwrap().iter().map(|it| f64::from(it.to_f32())).collect(), rig.download(&scales)]
}

const KINDS: [(&str, Block); 4] =
    [("1x128", [1, 128]), ("128x128", [128, 128]), ("row", [1, ALL]), ("tensor", [ALL, ALL])];

#[test]
fn each_scale_takes_its_greatest_magnitude_to_448() {
    let rig = Rig::new();
    let (tall, long) = (rig.normal::<bf16, 3>([2, 130, 139], 1).0, rig.normal::<bf16, 3>([1, 3, 4104], 2).0);
    for x in [tall.view(), tall.view().permute([0, 2, 1]).unwrap(), long.view()] {
        for (name, block) in KINDS {
            let ([values, scales], exact) = (quantize(&rig, x, name, block), rig.download(&x));
            let mut greatest = vec![0.0f64; scales.len()];
            for (at, (value, exact)) in values.iter().zip(&exact).enumerate() {
                let own = scale_of(at, x.shape(), block);
                greatest[own] = greatest[own].max(exact.abs());
                let allowed = 1.001 * (exact.abs() / 16.0).max(scales[own] / 1024.0);
                assert!(
                    (value * scales[own] - exact).abs() <= allowed,
                    "{name}: {exact} became {value} * {}",
                    scales[own]
                );
            }
            let expected: Vec<f64> = greatest.iter().map(|most| most / 448.0).collect();
            Tolerance::rounding_to::<f32>(0.0).check(name, &scales, &expected);
        }
    }
}

#[test]
fn zeros_stay_zeros_and_what_is_not_finite_becomes_a_nan() {
    let rig = Rig::new();
    let x = rig.upload::<bf16, 3>([3, 1, 2], &[0.0, 0.0, f64::INFINITY, 1.0, f64::NAN, 1.0]);
    for (name, block) in KINDS {
        let [values, scales] = quantize(&rig, x.view(), name, block);
        let restored: Vec<f64> = values.iter().enumerate().map(|(at, value)| value * scales[at / 2]).collect();
        Tolerance::rounding_to::<f32>(0.0).check(name, &restored, &[0.0, 0.0, f64::NAN, f64::NAN, f64::NAN, 1.0]);
    }
}

#[test]
fn scales_of_another_shape_are_refused() {
    let rig = Rig::new();
    let (good, mut y) = (Scaled::random(&rig, [1, 4, 256], [1, 128], 1), rig.poisoned::<bf16, 2>([4, 4]));
    for block in [[2, 128], [1, 64]] {
        let bad = Scaled::random(&rig, [1, 4, 256], block, 1);
        for (x, weight, name) in [(&bad, &good, "x_scales"), (&good, &bad, "weight_scales")] {
            let args = weight.as_matrix(x.as_matrix(Args::new(), ["x", "x_scales"]), ["weight", "weight_scales"]);
            let error = rig.library.call(&rig.stream, "linear_fp8", args.output("y", &mut y)).unwrap_err();
            assert_eq!(error.argument(), Some(name));
        }
    }
}
