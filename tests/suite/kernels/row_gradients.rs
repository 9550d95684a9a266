//! The norms with a residual, and the gradients of the norms, softmax and cross-entropy.

use mosaic::operator::Args;
use mosaic::prelude::*;
use mosaic_kernels::Real;

use super::{Rig, Tolerance, rounded};

const EPSILON: f64 = 1e-5;

fn mean(values: impl Iterator<Item = f64>, count: usize) -> f64 {
    values.sum::<f64>() / count as f64
}

/// Runs `add_<name>` and its gradient.
fn check_norm<T: Real>(rig: &Rig, name: &str, shape: [usize; 2]) {
    let ([rows, n], is_centred, what) = (shape, name == "layer_norm", format!("{name} of {}{shape:?}", T::DTYPE));
    let [(x, xs), (residual, residuals), (d_y, slopes), (d_sum, added)] =
        [1, 2, 3, 4].map(|seed| rig.normal::<T, 2>(shape, seed));
    let (weight, weights) = rig.normal::<T, 1>([n], 5);
    let [mut y, mut sum, mut d_x] = [(); 3].map(|()| rig.poisoned::<T, 2>(shape));
    let [mut d_weight, mut d_bias] = [(); 2].map(|()| rig.poisoned::<T, 1>([n]));
    let args = Args::new().input("x", &x).input("residual", &residual).input("weight", &weight);
    rig.library.call(&rig.stream, &format!("add_{name}"), args.output("y", &mut y).output("sum", &mut sum)).unwrap();
    let args = Args::new().input("sum", &sum).input("d_y", &d_y).input("d_sum", &d_sum).input("weight", &weight);
    let args = args.output("d_x", &mut d_x).output("d_weight", &mut d_weight);
    let args = if is_centred { args.output("d_bias", &mut d_bias) } else { args };
    rig.library.call(&rig.stream, &format!("add_{name}_backward"), args).unwrap();

    let sums = rounded::<T>(&xs.iter().zip(residuals).map(|(a, b)| a + b).collect::<Vec<_>>());
    let (mut ys, mut of_x, mut of_weight, mut of_bias) = (Vec::new(), added, vec![0.0; n], vec![0.0; n]);
    for start in (0..rows).map(|row| row * n) {
        let (row, slopes) = (&sums[start..][..n], &slopes[start..][..n]);
        let centre = if is_centred { mean(row.iter().copied(), n) } else { 0.0 };
        let scale = (mean(row.iter().map(|x| (x - centre).powi(2)), n) + EPSILON).sqrt().recip();
        let (normal, g) = (|i: usize| (row[i] - centre) * scale, |i: usize| slopes[i] * weights[i]);
        let (along, shift) =
            (mean((0..n).map(|i| g(i) * normal(i)), n), if is_centred { mean((0..n).map(g), n) } else { 0.0 });
        for i in 0..n {
            ys.push(normal(i) * weights[i]);
            of_x[start + i] += (g(i) - shift - normal(i) * along) * scale;
            of_weight[i] += slopes[i] * normal(i);
            of_bias[i] += slopes[i];
        }
    }
    let tolerance = Tolerance::rounding_to::<T>(2e-5);
    assert_eq!(rig.download(&sum), sums, "{what}");
    tolerance.check(format!("{what}: y"), &rig.download(&y), &ys);
    tolerance.check(format!("{what}: d_x"), &rig.download(&d_x), &of_x);
    tolerance.check(format!("{what}: d_weight"), &rig.download(&d_weight), &of_weight);
    if is_centred {
        tolerance.check(format!("{what}: d_bias"), &rig.download(&d_bias), &of_bias);
    }
}

#[test]
fn norms_add_a_residual_and_have_gradients() {
    let rig = Rig::new();
    for name in ["rms_norm", "layer_norm"] {
        for shape in [[0, 64], [37, 64], [5, 2600], [2, 9000]] {
            check_norm::<bf16>(&rig, name, shape);
        }
        check_norm::<f32>(&rig, name, [3, 301]);
    }
}

/// With few multiprocessors, each block has many tiles.
#[test]
fn blocks_add_up_the_weights_gradient_over_their_rows() {
    let mut rig = Rig::portable();
    rig.library = rig.library.limited_to(1);
    check_norm::<f16>(&rig, "layer_norm", [23, 1024]);
}

/// A call with no rows still compiles its kernels.
#[test]
fn no_gradient_of_a_norm_spills() {
    let rig = Rig::new();
    for (name, length) in
        ["rms_norm", "layer_norm"].into_iter().flat_map(|name| [4096, 8191, 8192].map(|it| (name, it)))
    {
        check_norm::<bf16>(&rig, name, [0, length]);
    }
}

/// The mean loss, with classes' weights and this smoothing, and its gradient.
fn check_cross_entropy<T: Real>(rig: &Rig, shape: [usize; 2], smoothing: f64) {
    let ([rows, n], what) = (shape, format!("{}{shape:?} with the smoothing {smoothing}", T::DTYPE));
    let ((logits, values), weights) =
        (rig.normal::<T, 2>(shape, 1), Vec::from_iter((0..n).map(|i| 0.5 + (i % 4) as f64)));
    let labels = Vec::from_iter((0..rows).map(|row| [n - 1, 3, 0].get(row).map_or(row * 7919 % n, |&it| it) as i64));
    let (on_device, weight, slope) =
        (rig.stream.upload(&labels).unwrap(), rig.upload::<f32, 1>([n], &weights), rig.upload::<f32, 0>([], &[2.0]));
    let (mut loss, mut gradient) = (rig.poisoned::<f32, 0>([]), rig.poisoned::<T, 2>(shape));
    let args = || {
        let args = Args::new().input("logits", &logits).input("labels", &on_device).input("weight", &weight);
        args.set("ignore_index", 3).set("reduction", "mean").set("label_smoothing", smoothing)
    };
    rig.library.call(&rig.stream, "cross_entropy", args().output("losses", &mut loss)).unwrap();
    let backward = args().input("d_losses", &slope).output("d_logits", &mut gradient);
    rig.library.call(&rig.stream, "cross_entropy_backward", backward).unwrap();

    let counted = || labels.iter().map(|&label| label as usize).enumerate().filter(|&(_, label)| label != 3);
    let (divisor, mut total, mut expected) =
        (counted().map(|(_, label)| weights[label]).sum::<f64>(), 0.0, vec![0.0; rows * n]);
    for (row, label) in counted() {
        let values = &values[row * n..][..n];
        let share = |i: usize| weights[i] * (smoothing / n as f64 + if i == label { 1.0 - smoothing } else { 0.0 });
        let (log_sum, all) = (values.iter().map(|x| x.exp()).sum::<f64>().ln(), (0..n).map(share).sum::<f64>());
        for i in 0..n {
            total += share(i) * (log_sum - values[i]);
            expected[row * n + i] = 2.0 * (all * (values[i] - log_sum).exp() - share(i)) / divisor;
        }
    }
    Tolerance::rounding_to::<f32>(1e-5).check(&what, &rig.download(&loss), &[total / divisor]);
    Tolerance::rounding_to::<T>(1e-6 / n as f64).check(&what, &rig.download(&gradient), &expected);
}

#[test]
fn cross_entropy_has_pytorchs_options_and_a_gradient() {
    let rig = Rig::new();
    for (shape, smoothing) in
        [([11, 50], 0.25), ([3, 9001], 0.25), ([2, 40_000], 0.0), ([2, 50_257], 0.0), ([2, 33_001], 0.1)]
    {
        check_cross_entropy::<bf16>(&rig, shape, smoothing);
    }
    check_cross_entropy::<f32>(&Rig::portable(), [3, 17_000], 0.25);
}

#[test]
#[ignore = "needs a GPU"]
fn gradients_at_the_widths_of_real_models() {
    let rig = Rig::new();
    for name in ["rms_norm", "layer_norm"] {
        [128, 576, 2048, 5120, 8192, 16_384]
            .into_iter()
            .for_each(|n| check_norm::<bf16>(&rig, name, [(1 << 21) / n + 1, n]));
    }
    for (n, smoothing) in [(32_000, 0.0), (50_257, 0.0), (128_256, 0.0), (128_256, 0.1), (300_000, 0.0)] {
        check_cross_entropy::<bf16>(&rig, [9, n], smoothing);
    }
}
