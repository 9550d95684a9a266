//! Softmax, the norms and cross-entropy.

use std::sync::Arc;

use mosaic::prelude::*;
use mosaic::{Cache, Status};
use mosaic_kernels::{Library, Real};

use super::{Rig, Tolerance, normal, rounded};

const EPSILON: f32 = 1e-5;
const INF: f64 = f64::INFINITY;

fn log_sum_exp(row: &[f64]) -> (f64, f64) {
    let max = row.iter().copied().fold(f64::MIN, f64::max);
    (max, row.iter().map(|x| (x - max).exp()).sum::<f64>().ln())
}

fn softmax(row: &[f64]) -> Vec<f64> {
    let (max, log) = log_sum_exp(row);
    row.iter()
        .map(|x| {
            if log == -INF {
                0.0
            } else if log.is_nan() {
                log
            } else {
                (x - max - log).exp()
            }
        })
        .collect()
}

fn normalised(row: &[f64], is_centred: bool) -> impl Iterator<Item = f64> {
    let mean = if is_centred { row.iter().sum::<f64>() / row.len() as f64 } else { 0.0 };
    let variance = row.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / row.len() as f64;
    row.iter().map(move |x| (x - mean) / (variance + f64::from(EPSILON)).sqrt())
}

fn loss(row: &[f64], label: i64) -> f64 {
    let (max, log) = log_sum_exp(row);
    usize::try_from(label).map_or(0.0, |label| max - row[label] + log)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Op {
    Softmax,
    RmsNorm,
    LayerNorm,
    CrossEntropy,
}

const ALL: [Op; 4] = [Op::Softmax, Op::RmsNorm, Op::LayerNorm, Op::CrossEntropy];

/// Runs `op` on the rows in `values`, and compares. In memory, each row follows `gap` NaNs, which must stay.
fn check_on<T: Real>(rig: &Rig, op: Op, [rows, length]: [usize; 2], gap: usize, values: &[f64]) {
    let (Rig { library, stream, .. }, values) = (rig, rounded::<T>(values));
    let what = format!("{op:?} of {}[{rows}, {length}] with gaps of {gap}", T::DTYPE);
    let each_row = |map: &dyn Fn(&[f64]) -> Vec<f64>| -> Vec<f64> {
        (0..rows).flat_map(|row| [vec![f64::NAN; gap], map(&values[row * length..][..length])].concat()).collect()
    };
    let padded = rig.upload::<T, 2>([rows, gap + length], &each_row(&<[f64]>::to_vec));
    let (x, mut out) = (padded.view().slice(1, gap..).unwrap(), rig.poisoned::<T, 2>(padded.shape()));
    let y = &mut out.view_mut().slice(1, gap..).unwrap();
    let ((weight, weights), (bias, biases)) = (rig.normal::<T, 1>([length], 2), rig.normal::<T, 1>([length], 3));
    let (expected, absolute) = match op {
        Op::Softmax => {
            library.softmax(stream, &x, y).unwrap();
            (each_row(&softmax), 1e-37)
        }
        Op::RmsNorm => {
            library.rms_norm(stream, &x, Some(weight.view()), EPSILON, y).unwrap();
            (each_row(&|row| normalised(row, false).zip(&weights).map(|(x, w)| x * w).collect()), 0.0)
        }
        Op::LayerNorm => {
            library.layer_norm(stream, &x, Some(weight.view()), Some(bias.view()), EPSILON, y).unwrap();
            (
                each_row(&|row| {
                    normalised(row, true).zip(&weights).zip(&biases).map(|((x, w), b)| x * w + b).collect()
                }),
                1e-5,
            )
        }
        Op::CrossEntropy => {
            let label = |row: usize| {
                if row % 4 == 3 || length == 0 { -100 } else { ((length - 1 + row * 7919) % length) as i64 }
            };
            let (labels, mut losses) = ((0..rows).map(label).collect::<Vec<_>>(), rig.poisoned([rows]));
            library.cross_entropy(stream, &x, &stream.upload(&labels).unwrap(), &mut losses).unwrap();
            let expected: Vec<f64> = (0..rows).map(|row| loss(&values[row * length..][..length], label(row))).collect();
            return Tolerance::rounding_to::<f32>(1e-5).check(what, &rig.download(&losses), &expected);
        }
    };
    Tolerance::rounding_to::<T>(absolute).check(what, &rig.download(&out), &expected);
}

fn check<T: Real>(rig: &Rig, op: Op, shape: [usize; 2], gap: usize) {
    let values: Vec<f64> = normal(shape[0] * shape[1], 1).into_iter().map(|x| 3.0 * x + 0.5).collect();
    check_on::<T>(rig, op, shape, gap, &values);
}

#[test]
fn empty_short_and_ragged_rows() {
    let rig = Rig::new();
    for op in ALL {
        for shape in [[0, 0], [0, 8], [3, 0], [1, 1], [37, 31], [21, 200], [5, 1000]] {
            check::<bf16>(&rig, op, shape, 0);
        }
    }
}

#[test]
fn rows_that_a_block_or_a_cluster_shares() {
    let rig = Rig::new();
    for op in ALL {
        check::<f16>(&rig, op, [3, 2600], 8);
        check::<bf16>(&rig, op, [2, 20_000], 0);
        check::<f32>(&rig, op, [2, 9001], 3);
    }
}

#[test]
fn rows_that_nothing_can_hold() {
    ALL.into_iter().for_each(|op| check::<bf16>(&Rig::portable(), op, [2, 20_008], 0));
    check::<f16>(&Rig::new(), Op::Softmax, [1, 270_001], 0);
}

#[test]
fn infinities_and_masked_rows() {
    let rig = Rig::new();
    for length in [200, 20_000] {
        let mut values = normal(7 * length, 4);
        let rows: Vec<&mut [f64]> = values.chunks_mut(length).collect();
        let [half, all, ignored, infinite, not_a_number, lowest, large] = rows.try_into().unwrap();
        half[..length / 2].fill(-INF);
        [all, ignored].into_iter().for_each(|row| row.fill(-INF));
        (infinite[7], not_a_number[length - 1]) = (INF, f64::NAN);
        lowest.fill(bf16::MIN.to_f64());
        large.iter_mut().for_each(|x| *x *= 1e30);
        check_on::<bf16>(&rig, Op::Softmax, [7, length], 0, &values);
        check_on::<bf16>(&rig, Op::CrossEntropy, [7, length], 0, &values);
    }
}

#[test]
fn layer_norm_loses_no_variance_to_a_large_mean() {
    let (rig, values) = (Rig::new(), rounded::<f32>(&normal(9001, 5).iter().map(|x| x + 1e4).collect::<Vec<_>>()));
    let (x, mut y) = (rig.upload::<f32, 2>([1, 9001], &values), rig.poisoned([1, 9001]));
    rig.library.layer_norm(&rig.stream, &x, None, None, EPSILON, &mut y).unwrap();
    Tolerance::rounding_to::<f32>(1e-5).check("y", &rig.download(&y), &normalised(&values, true).collect::<Vec<_>>());
}

/// The lengths are held by a warp, a cluster with parts to spare, and nothing.
#[test]
fn layer_norm_of_a_constant_row_is_zeros() {
    fn check_constant<T: mosaic_kernels::Real>(rig: &Rig, length: usize) {
        let levels = [0.1, 77.7, 1234.567, -9.9e9, 3e30];
        let (shape, values) = ([levels.len(), length], levels.map(|level| vec![level; length]).concat());
        let (x, mut y) = (rig.upload::<T, 2>(shape, &values), rig.poisoned(shape));
        rig.library.layer_norm(&rig.stream, &x, None, None, 1e-12, &mut y).unwrap();
        Tolerance::rounding_to::<T>(0.0).check(length, &rig.download(&y), &vec![0.0; values.len()]);
    }
    for (rig, lengths) in [(Rig::new(), [768, 9001]), (Rig::portable(), [7, 17_001])] {
        for length in lengths {
            check_constant::<f32>(&rig, length);
            check_constant::<bf16>(&rig, length);
        }
    }
}

#[test]
fn columns_can_be_rows() {
    let rig = Rig::new();
    let ((x, _), mut y) = (rig.normal::<bf16, 2>([31, 9], 6), rig.poisoned([9, 31]));
    let x = x.view().transpose().reverse(1).unwrap();
    rig.library.rms_norm(&rig.stream, &x, None, EPSILON, &mut y).unwrap();
    let expected: Vec<f64> = rig.download(&x).chunks(31).flat_map(|row| normalised(row, false)).collect();
    Tolerance::rounding_to::<bf16>(0.0).check("y", &rig.download(&y), &expected);
}

#[test]
fn a_class_of_lengths_is_compiled_once() {
    let (stream, cache) = (crate::support::stream(), Arc::new(Cache::new(0, None)));
    let library = Library::new(&Engine::new(stream.device()).cache(cache.clone()));
    for shape in [[1, 136], [9, 256], [1, 136]] {
        let (x, mut y) = (stream.zeros::<f32, 2>(shape).unwrap(), stream.zeros(shape).unwrap());
        library.clone().softmax(&stream, &x, &mut y).unwrap();
    }
    assert_eq!(cache.stats().compiles, 1);
}

/// The rows of the result are as far from being aligned as those of the input, or else they are not.
#[test]
fn rows_of_an_odd_length_start_anywhere() {
    let (rig, length) = (Rig::new(), 9215);
    [Op::Softmax, Op::CrossEntropy].into_iter().for_each(|op| check::<bf16>(&rig, op, [9, length], 0));
    let ((x, values), mut y) = (rig.normal::<bf16, 2>([3, length], 8), rig.poisoned([2, length]));
    rig.library.softmax(&rig.stream, &x.view().slice(0, 1..).unwrap(), &mut y).unwrap();
    let expected: Vec<f64> = values.chunks(length).skip(1).flat_map(softmax).collect();
    Tolerance::rounding_to::<bf16>(0.0).check("y", &rig.download(&y), &expected);
}

#[test]
fn mistakes_name_the_argument() {
    let rig = Rig::new();
    let Rig { library, stream, .. } = &rig;
    let (x, mut y, vector) = (rig.poisoned::<bf16, 2>([2, 8]), rig.poisoned([2, 8]), rig.poisoned([7]));
    let error = library.softmax(stream, &x, &mut rig.poisoned([8, 2])).unwrap_err();
    assert_eq!(error.to_string(), "softmax: `y` has the shape [8, 2], and must have [2, 8]");
    assert_eq!(
        library.layer_norm(stream, &x, None, Some(vector.view()), 0.0, &mut y).unwrap_err().argument(),
        Some("bias")
    );
    assert_eq!(library.rms_norm(stream, &x, None, f32::NAN, &mut y).unwrap_err().argument(), Some("epsilon"));
}

#[test]
fn a_bad_label_is_a_failed_check() {
    let rig = Rig::new();
    let (Rig { library, stream, .. }, x) = (&rig, rig.poisoned::<bf16, 2>([2, 8]));
    library.cross_entropy(stream, &x, &stream.upload(&[0i64, 8]).unwrap(), &mut rig.poisoned([2])).unwrap();
    let error = stream.synchronize().unwrap_err();
    assert_eq!(error.status(), Status::CHECK_FAILED);
    assert!(error.message().contains("row 1 has the label 8, and there are 8 classes"), "{error}");
}

/// A call with no rows still compiles its kernel. These lengths have the plans that use the most registers.
#[test]
fn no_plan_spills() {
    let rig = Rig::new();
    for op in ALL {
        for length in [1024, 8192, 32_768, 131_072, 262_143, 1 << 20] {
            check::<bf16>(&rig, op, [0, length], 0);
        }
        check::<f32>(&rig, op, [0, 262_144], 0);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_class_of_length_at_full_size() {
    let rig = Rig::new();
    std::thread::scope(|scope| {
        for op in ALL {
            let rig = &rig;
            scope.spawn(move || {
                [256, 768, 5120, 32_768, 50_257, 131_072, 262_144, 1 << 20]
                    .map(|length| check::<bf16>(rig, op, [(1 << 20) / length + 1, length], 0))
            });
            scope.spawn(move || [512, 12_288, 262_143].map(|length| check::<f32>(rig, op, [5, length], 0)));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn more_than_two_to_the_31_elements() {
    let rig = Rig::new();
    for length in [1024, 131_072] {
        let (rows, (tail, values)) = ((1 << 31) / length + 3, rig.normal::<bf16, 2>([2, length], 7));
        let (mut x, mut y) = (rig.stream.zeros([rows, length]).unwrap(), rig.poisoned([rows, length]));
        rig.stream.copy(&mut x.view_mut().slice(0, rows - 2..).unwrap(), &tail).unwrap();
        rig.library.softmax(&rig.stream, &x, &mut y).unwrap();
        let expected: Vec<f64> = [vec![0.0; length], values].concat().chunks(length).flat_map(softmax).collect();
        Tolerance::rounding_to::<bf16>(0.0).check(
            "y",
            &rig.download(&y.view().slice(0, rows - 3..).unwrap()),
            &expected,
        );
    }
}

#[test]
fn the_precompiled_kernels_are_right() {
    let rig = Rig::precompiled();
    for op in ALL {
        for shape in [[9, 8], [5, 136], [2, 4104], [3, 31], [2, 1025]] {
            check::<bf16>(&rig, op, shape, 0);
        }
    }
}

#[test]
fn a_norms_weights_follow_rows_that_start_anywhere() {
    let mut rig = Rig::new();
    rig.library = rig.library.limited_to(2);
    check::<bf16>(&rig, Op::RmsNorm, [9, 3539], 0);
    check::<bf16>(&rig, Op::RmsNorm, [8, 33_001], 2);
    check::<bf16>(&rig, Op::LayerNorm, [9, 2051], 2);
    check::<f16>(&rig, Op::LayerNorm, [11, 18_578], 0);
    check::<bf16>(&rig, Op::LayerNorm, [8, 33_001], 0);
    check::<f32>(&rig, Op::LayerNorm, [8, 2049], 1);

    let ((x, values), (residual, added)) = (rig.normal::<f16, 2>([9, 2101], 1), rig.normal::<f16, 2>([9, 2101], 2));
    let [mut y, mut sum] = [(); 2].map(|()| rig.poisoned::<f16, 2>([9, 2101]));
    let args = mosaic_kernels::Args::new().input("x", &x).input("residual", &residual).set("epsilon", EPSILON);
    rig.library.call(&rig.stream, "add_layer_norm", args.output("y", &mut y).output("sum", &mut sum)).unwrap();
    let sums = rounded::<f16>(&Vec::from_iter(values.iter().zip(added).map(|(x, added)| x + added)));
    assert!(rig.download(&sum) == sums);
    let expected = Vec::from_iter(sums.chunks(2101).flat_map(|row| normalised(row, true)));
    Tolerance::rounding_to::<f16>(1e-5).check("with a residual", &rig.download(&y), &expected);
}
