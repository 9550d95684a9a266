//! Linear layers with 4-bit weights, and the operators that make such weights.

use mosaic::prelude::*;
use mosaic_kernels::{Args, Half, Library};

use super::{Rig, Tolerance, normal, rounded};

/// The word and the shift of column `k`, by the manual's formula.
fn place(k: usize) -> (usize, usize) {
    (k / 32 * 4 + k / 2 % 4, 16 * (k % 2) + 4 * (k / 8 % 4))
}

fn levels(packed: &[u32]) -> Vec<u32> {
    (0..8 * packed.len()).map(place).map(|(word, shift)| packed[word] >> shift & 15).collect()
}

fn random_bits(count: usize, seed: u64) -> Vec<u32> {
    normal(count, seed).iter().map(|number| (number.to_bits() >> 8) as u32).collect()
}

#[derive(Clone, Copy, Debug)]
struct Case {
    shape: [usize; 3],
    group: usize,
    has_zeros: bool,
    /// A bias, ReLU and a residual.
    has_extras: bool,
    is_batch_invariant: bool,
}

fn case(shape: [usize; 3], group: usize) -> Case {
    Case { shape, group, has_zeros: false, has_extras: false, is_batch_invariant: false }
}

/// It gives the result.
fn check<T: Half>(rig: &Rig, library: &Library, case: Case) -> Vec<f64> {
    let Case { shape: [m, n, k], group, .. } = case;
    let (words, points) = (random_bits(n * k / 8, 1), random_bits(n * k / group, 2));
    let points: Vec<f64> = points.iter().map(|bits| if case.has_zeros { f64::from(bits & 15) } else { 8.0 }).collect();
    let (packed, zeros) = (rig.stream.upload(&words).unwrap(), rig.upload::<u8, 2>([n, k / group], &points));
    let packed = packed.reshape([n, k / 8]).unwrap();
    let ((x, xs), (scales, factors)) = (rig.normal::<T, 2>([m, k], 3), rig.normal::<T, 2>([n, k / group], 4));
    let ((bias, biases), (residual, residuals)) = (rig.normal::<T, 1>([n], 5), rig.normal::<T, 2>([m, n], 6));

    let mut y = rig.poisoned::<T, 2>([m, n]);
    let mut args = Args::new().input("x", &x).input("packed", &packed).input("scales", &scales).output("y", &mut y);
    if case.has_zeros {
        args = args.input("zeros", &zeros);
    }
    if case.has_extras {
        args = args.input("bias", &bias).set("activation", "relu").input("residual", &residual);
    }
    library.call(&rig.stream, "linear_int4", args.set("batch_invariant", case.is_batch_invariant)).unwrap();

    let weight = |(at, level): (usize, u32)| (f64::from(level) - points[at / group]) * factors[at / group];
    let exact: Vec<f64> = levels(&words).into_iter().enumerate().map(weight).collect();
    let element = |weights: &[f64], at: usize| {
        let sum: f64 = xs[at / n * k..][..k].iter().zip(&weights[at % n * k..]).map(|(x, weight)| x * weight).sum();
        if case.has_extras { (sum + biases[at % n]).max(0.0) + residuals[at] } else { sum }
    };
    // It rounds either all weights or none.
    let (got, references) = (rig.download(&y), [rounded::<T>(&exact), exact]);
    let references = references.map(|weights| (0..m * n).map(|at| element(&weights, at)).collect::<Vec<_>>());
    let distance = |reference: &[f64]| got.iter().zip(reference).map(|(got, want)| (got - want).abs()).sum::<f64>();
    let expected = references.into_iter().min_by(|one, other| distance(one).total_cmp(&distance(other))).unwrap();
    Tolerance::rounding_to::<T>(1e-5 * k as f64).check(format!("{case:?}"), &got, &expected);
    got
}

#[test]
fn every_tile_is_right_in_persistent_blocks() {
    let rig = Rig::new();
    let one = rig.library.limited_to(1);
    for shape in [[0, 5, 128], [3, 0, 128], [2, 9, 0], [1, 300, 1152], [30, 17, 384], [100, 64, 256], [190, 8, 128]] {
        check::<bf16>(&rig, &one, case(shape, 128));
    }
    check::<bf16>(&rig, &one, Case { has_zeros: true, has_extras: true, ..case([16, 131, 768], 128) });
    check::<bf16>(&rig, &one, Case { has_zeros: true, has_extras: true, ..case([250, 131, 1152], 128) });
    check::<f16>(&rig, &one, Case { has_zeros: true, has_extras: true, ..case([60, 130, 352], 32) });
}

#[test]
fn a_cluster_shares_k() {
    let rig = Rig::new();
    check::<bf16>(&rig, &rig.library, case([5, 70, 4224], 128));
    check::<f16>(&rig, &rig.library, Case { has_zeros: true, has_extras: true, ..case([13, 131, 2304], 384) });
    check::<bf16>(&rig, &rig.library.limited_to(2), case([250, 24, 1600], 64));
}

#[test]
fn a_batch_invariant_row_does_not_depend_on_the_others() {
    let rig = Rig::new();
    let rows = |m| check::<bf16>(&rig, &rig.library, Case { is_batch_invariant: true, ..case([m, 17, 2048], 128) });
    assert_eq!(rows(1), rows(30)[..17]);
}

#[test]
fn the_kernels_for_other_gpus_are_right() {
    let (rig, case) = (Rig::portable(), Case { has_zeros: true, has_extras: true, ..case([70, 131, 1152], 192) });
    check::<bf16>(&rig, &rig.library, case);
    Rig::for_blackwell(|rig| _ = check::<bf16>(rig, &rig.library, case));
}

#[test]
fn zero_points_fit_the_levels_to_each_groups_range() {
    let (rig, [n, k]) = (Rig::new(), [3, 128]);
    let values = rounded::<f16>(&normal(n * k, 1).iter().map(|number| number + 1.5).collect::<Vec<_>>());
    let (weights, mut scales) = (rig.upload::<f16, 2>([n, k], &values), rig.poisoned::<f16, 2>([n, 2]));
    let (mut packed, mut zeros) =
        (rig.stream.zeros::<u32, 2>([n, 16]).unwrap(), rig.upload::<u8, 2>([n, 2], &[99.0; 6]));
    let args = Args::new().input("weights", &weights).set("group_size", 64).set("zero_points", true);
    let args = args.output("packed", &mut packed).output("scales", &mut scales).output("zeros", &mut zeros);
    rig.library.call(&rig.stream, "quantize_int4", args).unwrap();
    let (levels, scales, zeros) =
        (levels(&rig.stream.download(&packed).unwrap()), rig.download(&scales), rig.download(&zeros));
    for (at, (&level, exact)) in levels.iter().zip(&values).enumerate() {
        let weight = (f64::from(level) - zeros[at / 64]) * scales[at / 64];
        assert!((weight - exact).abs() <= 0.51 * scales[at / 64], "{exact} became {weight}");
    }
    assert!(levels.chunks(64).all(|group| group.contains(&15)));
}

#[test]
fn a_bad_group_index_is_a_failed_check() {
    for (wrong, message) in [(1, "puts 31 inputs in group 0"), (2, "the index 2 is out of range")] {
        let Rig { library, stream, .. } = &Rig::new();
        let g_idx = stream.upload(&(0..64).map(|k| if k == 0 { wrong } else { k / 32 }).collect::<Vec<i32>>()).unwrap();
        let [qweight, qzeros, mut packed] =
            [[8, 8], [2, 1], [8, 8]].map(|shape| stream.zeros::<u32, 2>(shape).unwrap());
        let [scales, mut transposed] = [[2, 8], [8, 2]].map(|shape| stream.zeros::<f16, 2>(shape).unwrap());
        let (mut zeros, mut order) = (stream.zeros::<u8, 2>([8, 2]).unwrap(), stream.zeros::<i32, 1>([64]).unwrap());
        let args = Args::new().input("qweight", &qweight).input("qzeros", &qzeros).input("scales", &scales);
        let args = args.input("g_idx", &g_idx).set("group_size", 32).output("packed", &mut packed);
        let args =
            args.output("transposed_scales", &mut transposed).output("zeros", &mut zeros).output("order", &mut order);
        let called = library.call(stream, "int4_from_gptq", args).and_then(|()| Ok(stream.synchronize()?));
        let error = called.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
