//! The layers that are several products: the gated feed-forward layer, and a linear layer with its loss.

use mosaic::operator::Args;
use mosaic::prelude::*;

use super::{Rig, Tolerance};

/// All that `gated_mlp` and its gradient write, for these tokens, model width and hidden units.
fn gated_mlp(rig: &Rig, [rows, k, hidden]: [usize; 3], activation: &str) -> Vec<Vec<f64>> {
    let shapes = [[rows, k], [hidden, k], [hidden, k], [k, hidden]];
    let inputs = [0, 1, 2, 3].map(|at| {
        let values = super::normal(shapes[at][0] * shapes[at][1], at as u64);
        rig.upload::<bf16, 2>(shapes[at], &Vec::from_iter(values.iter().map(|x| x / (k as f64).sqrt().sqrt())))
    });
    let (names, d_y) = (["x", "gate_weight", "up_weight", "down_weight"], rig.normal::<bf16, 2>([rows, k], 4).0);
    let args = || {
        let args = Args::new().set("activation", activation).set("batch_invariant", true);
        names.iter().zip(&inputs).fold(args, |args, (name, input)| args.input(name, input))
    };
    let [mut gate, mut up, mut gated] = [(); 3].map(|()| rig.poisoned::<bf16, 2>([rows, hidden]));
    let ([mut y, mut unsaved], mut gradients) =
        ([(); 2].map(|()| rig.poisoned::<bf16, 2>([rows, k])), shapes.map(|shape| rig.poisoned::<bf16, 2>(shape)));
    let forward = args().output("gate", &mut gate).output("up", &mut up).output("gated", &mut gated);
    rig.library.call(&rig.stream, "gated_mlp", forward.output("y", &mut y)).unwrap();
    rig.library.call(&rig.stream, "gated_mlp", args().output("y", &mut unsaved)).unwrap();
    let backward = args().input("d_y", &d_y).input("gate", &gate).input("up", &up).input("gated", &gated);
    let results = ["d_x", "d_gate_weight", "d_up_weight", "d_down_weight"].into_iter().zip(&mut gradients);
    rig.library
        .call(&rig.stream, "gated_mlp_backward", results.fold(backward, |args, (name, to)| args.output(name, to)))
        .unwrap();
    [&gate, &up, &gated, &y, &unsaved].into_iter().chain(&gradients).map(|tensor| rig.download(tensor)).collect()
}

/// One multiprocessor has no room for a cluster, and so takes plain products. Python's tests compare those with `f64`.
fn check_fusion(multiprocessors: usize, shape: [usize; 3], activation: &str) {
    let [plain, fused] = [1, multiprocessors].map(|count| {
        let mut rig = Rig::new();
        rig.library = rig.library.limited_to(count);
        gated_mlp(&rig, shape, activation)
    });
    for (at, (fused, plain)) in fused.iter().zip(&plain).enumerate() {
        assert!(plain.iter().all(|value| value.is_finite()) && plain.iter().any(|&value| value != 0.0));
        // Only the weights' gradients may split K.
        let tolerance = if at < 6 {
            Tolerance { relative: 0.0, absolute: 0.0 }
        } else {
            // Where a sum cancels, its error follows the size of the others.
            Tolerance { relative: 1e-2, absolute: 1e-4 * plain.iter().fold(10.0, |most, value| value.abs().max(most)) }
        };
        tolerance.check(format_args!("result {at} of {shape:?}"), fused, plain);
    }
}

#[test]
fn a_gated_unit_in_the_epilogues_gives_the_bits_of_one_apart() {
    check_fusion(2, [136, 200, 520], "silu");
}

#[test]
#[ignore = "needs a GPU"]
fn gated_units_at_full_size() {
    check_fusion(132, [2100, 2048, 8200], "silu");
    check_fusion(132, [8192, 576, 2048], "gelu_tanh");
    check_fusion(132, [4096, 2560, 4096], "relu");
}

#[test]
fn a_linear_layers_loss_adds_up_its_chunks() {
    for (rig, k) in [(Rig::new(), 64), (Rig::portable(), 21), (Rig::precompiled(), 64)] {
        let (rows, n) = (20, 75);
        let ((x, xs), (weight, weights)) = (rig.normal::<f16, 2>([rows, k], 1), rig.normal::<f16, 2>([n, k], 2));
        let labels = Vec::from_iter((0..rows as i64).map(|row| if row == 9 { -100 } else { row * 31 % n as i64 }));
        let (on_device, mut loss) = (rig.stream.upload(&labels).unwrap(), rig.poisoned::<f32, 0>([]));
        let (mut of_x, mut of_weight) = (rig.poisoned::<f32, 2>([rows, k]), rig.poisoned::<f32, 2>([n, k]));
        let args = Args::new().input("x", &x).input("weight", &weight).input("labels", &on_device).set("chunk", 8);
        let args =
            args.output("losses", &mut loss).output("x_slopes", &mut of_x).output("weight_slopes", &mut of_weight);
        rig.library.call(&rig.stream, "linear_cross_entropy", args).unwrap();

        let (mut total, mut d_x, mut d_weight) = (0.0, vec![0.0; rows * k], vec![0.0; n * k]);
        for (row, label) in
            labels.iter().enumerate().filter_map(|(row, &label)| Some((row, usize::try_from(label).ok()?)))
        {
            let product = |class: &[f64]| class.iter().zip(&xs[row * k..]).map(|(w, x)| w * x).sum::<f64>();
            let logits = super::rounded::<f16>(&Vec::from_iter(weights.chunks(k).map(product)));
            let log_sum = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            total += log_sum - logits[label];
            for (class, i) in (0..n).flat_map(|class| (0..k).map(move |i| (class, i))) {
                let slope = (logits[class] - log_sum).exp() - f64::from(class == label);
                d_x[row * k + i] += slope * weights[class * k + i];
                d_weight[class * k + i] += slope * xs[row * k + i];
            }
        }
        let tolerance = Tolerance { relative: 1e-4, absolute: 4e-3 };
        tolerance.check("the loss", &rig.download(&loss), &[total / 19.0]);
        tolerance.check("x", &rig.download(&of_x), &d_x);
        tolerance.check("weight", &rig.download(&of_weight), &d_weight);
    }
}
