//! Matrices times vectors, with plain and with 4-bit weights.

use mosaic::prelude::*;
use mosaic_kernels::{Half, Real};

use super::{Rig, Tolerance};

fn product(weights: &[f64], x: &[f64], rows: usize) -> Vec<f64> {
    (0..rows).map(|row| weights[row * x.len()..].iter().zip(x).map(|(w, x)| w * x).sum()).collect()
}

/// For standard normal factors, whose sums are of the size of the root of their length.
fn tolerance<T: Float>(length: usize) -> Tolerance {
    Tolerance::rounding_to::<T>(1e-5 * (length as f64).sqrt())
}

fn check<T: Real>(rig: &Rig, [rows, length]: [usize; 2], is_transposed: bool) {
    let (stored, _) = rig.normal::<T, 2>(if is_transposed { [length, rows] } else { [rows, length] }, 1);
    let weights = if is_transposed { stored.view().transpose() } else { stored.view() };
    let ((x, xs), mut y) = (rig.normal::<T, 1>([length], 2), rig.poisoned([2 * rows]));
    rig.library.gemv(&rig.stream, &weights, &x, &mut y.view_mut().step_by(0, 2).unwrap()).unwrap();
    let expected = product(&rig.download(&weights), &xs, rows).into_iter().flat_map(|sum| [sum, f64::NAN]);
    tolerance::<T>(length).check(format!("{rows}x{length}"), &rig.download(&y), &expected.collect::<Vec<_>>());
}

/// The weights, by the manual's formula.
fn unpack(packed: &[u32], scales: &[f64], group: usize) -> Vec<f64> {
    let weight = |k: usize| {
        let (word, shift) = (k / 32 * 4 + k / 2 % 4, 16 * (k % 2) + 4 * (k / 8 % 4));
        (f64::from(packed[word] >> shift & 15) - 8.0) * scales[k / group]
    };
    (0..8 * packed.len()).map(weight).collect()
}

fn check_int4<T: Half>(rig: &Rig, [rows, length]: [usize; 2], group: usize) {
    let (Rig { library, stream, .. }, what) = (rig, format!("{rows}x{length} in groups of {group}"));
    let ((weights, exact), (x, xs)) = (rig.normal::<T, 2>([rows, length], 3), rig.normal::<T, 1>([length], 4));
    let (mut packed, mut scales) = (stream.zeros([rows, length / 8]).unwrap(), rig.poisoned([rows, length / group]));
    library.quantize_int4(stream, &weights, &mut packed, &mut scales).unwrap();
    let factors = rig.download(&scales);
    let rounded = unpack(&stream.download(&packed).unwrap(), &factors, group);
    for (k, (rounded, exact)) in rounded.iter().zip(&exact).enumerate() {
        assert!((rounded - exact).abs() <= 0.501 * factors[k / group], "{what}: {exact} became {rounded}");
    }
    for (scale, weights) in factors.iter().zip(exact.chunks(group)) {
        assert!(weights.iter().any(|weight| weight.abs() > 6.9 * scale), "{what}: the scale {scale} is too coarse");
    }
    let mut y = rig.poisoned([rows]);
    library.gemv_int4(stream, &packed, &scales, &x, &mut y).unwrap();
    tolerance::<T>(length).check(what, &rig.download(&y), &product(&rounded, &xs, rows));
}

#[test]
fn plain_weights_of_any_shape() {
    let rig = Rig::new();
    for shape in [[0, 0], [0, 8192], [3, 0], [1, 1], [37, 200], [9, 1001], [3, 2056], [5, 9000]] {
        check::<bf16>(&rig, shape, false);
    }
    check::<f16>(&rig, [70, 100], true);
    check::<f32>(&rig, [6, 1028], false);
}

#[test]
fn four_bit_weights_in_groups_of_any_size() {
    let rig = Rig::new();
    for (shape, group) in [([0, 0], 32), ([3, 0], 32), ([1, 32], 32), ([35, 4224], 128), ([3, 9600], 64)] {
        check_int4::<bf16>(&rig, shape, group);
    }
    check_int4::<f16>(&rig, [17, 1536], 384);
}

#[test]
fn the_kernels_for_older_gpus_are_right() {
    check::<bf16>(&Rig::portable(), [5, 9000], false);
    check_int4::<bf16>(&Rig::portable(), [17, 2304], 128);
}

#[test]
fn an_infinity_reaches_only_its_own_row() {
    let rig = Rig::new();
    let Rig { library, stream, .. } = &rig;
    let mut values = [[1.75; 32], [1.75; 32], [0.0; 32]].concat();
    values[40] = f64::INFINITY;
    let (weights, x, mut y) =
        (rig.upload::<bf16, 2>([3, 32], &values), rig.upload([32], &[1.0; 32]), rig.poisoned([3]));
    library.gemv(stream, &weights, &x, &mut y).unwrap();
    assert_eq!(rig.download(&y), [56.0, f64::INFINITY, 0.0]);
    let (mut packed, mut scales) = (stream.zeros([3, 4]).unwrap(), rig.poisoned([3, 1]));
    library.quantize_int4(stream, &weights, &mut packed, &mut scales).unwrap();
    library.gemv_int4(stream, &packed, &scales, &x, &mut y).unwrap();
    tolerance::<bf16>(0).check("y", &rig.download(&y), &[56.0, f64::NAN, 0.0]);
}

#[test]
fn mistakes_name_the_argument() {
    let rig = Rig::new();
    let Rig { library, stream, .. } = &rig;
    let (packed, x, mut y) = (stream.zeros([2, 8]).unwrap(), rig.poisoned::<f16, 1>([65]), rig.poisoned([2]));
    let mut blamed = |groups: usize, length: usize| {
        let x = x.view().slice(0, ..length).unwrap();
        library.gemv_int4(stream, &packed, &rig.poisoned([2, groups]), &x, &mut y).unwrap_err().argument()
    };
    assert_eq!([blamed(0, 64), blamed(4, 64), blamed(2, 65)], ["scales", "scales", "x"].map(Some));
    assert_eq!(library.gemv(stream, &rig.poisoned([2, 64]), &x, &mut y).unwrap_err().argument(), Some("x"));
}

#[test]
#[ignore = "needs a GPU"]
fn more_than_two_to_the_31_weights() {
    let (rig, length) = (Rig::new(), 8192);
    let Rig { library, stream, .. } = &rig;
    let (rows, (tail, values), (x, xs)) =
        ((1 << 19) + 40, rig.normal::<bf16, 2>([30, length], 5), rig.normal([length], 6));
    let (mut weights, mut y) = (stream.zeros([rows, length]).unwrap(), rig.poisoned([rows]));
    stream.copy(&mut weights.view_mut().slice(0, rows - 30..).unwrap(), &tail).unwrap();
    let expected = |tail: &[f64]| [vec![0.0; rows - 30], product(tail, &xs, 30)].concat();
    library.gemv(stream, &weights, &x, &mut y).unwrap();
    tolerance::<bf16>(length).check("plain", &rig.download(&y), &expected(&values));

    let (mut packed, mut scales, mut y) =
        (stream.zeros([rows, 1024]).unwrap(), rig.poisoned([rows, 64]), rig.poisoned([rows]));
    library.quantize_int4(stream, &weights, &mut packed, &mut scales).unwrap();
    library.gemv_int4(stream, &packed, &scales, &x, &mut y).unwrap();
    let words = stream.download(&packed.view().slice(0, rows - 30..).unwrap()).unwrap();
    let rounded = unpack(&words, &rig.download(&scales.view().slice(0, rows - 30..).unwrap()), 128);
    tolerance::<bf16>(length).check("packed", &rig.download(&y), &expected(&rounded));
}

#[test]
fn the_precompiled_kernels_are_right() {
    let rig = Rig::precompiled();
    [[1, 1], [37, 200], [9, 1001], [5, 9000]].into_iter().for_each(|shape| check::<bf16>(&rig, shape, false));
}
