//! Grouped GEMM with its gradients, and the mixture-of-experts layer.

use mosaic::prelude::*;
use mosaic_kernels::{Args, Half, Library};

use super::fp8::{self, ALL, Block, Scaled};
use super::{Rig, Tolerance, rounded};

/// The group of each row, if it has one.
fn owners(sizes: &[i32], rows: usize) -> Vec<Option<usize>> {
    let listed = sizes.iter().enumerate().flat_map(|(group, &size)| vec![Some(group); size as usize]);
    listed.chain(std::iter::repeat(None)).take(rows).collect()
}

/// Each row of `x` times the transpose of its owner's `n`×`k` weights.
fn product(x: &[f64], weights: &[f64], owners: &[Option<usize>], [n, k]: [usize; 2]) -> Vec<f64> {
    let element = |at: usize| {
        let sum = |group: usize| {
            x[at / n * k..][..k].iter().zip(&weights[(group * n + at % n) * k..]).map(|(x, it)| x * it).sum()
        };
        owners[at / n].map_or(0.0, sum)
    };
    (0..owners.len() * n).map(element).collect()
}

/// The result and both gradients. The first row after the first group is NaNs, which no other row or group may see.
fn check<T: Half>(rig: &Rig, library: &Library, sizes: &[i32], [m, n, k]: [usize; 3]) {
    let (stream, owners, shape) = (&rig.stream, owners(sizes, m), [sizes.len(), n, k]);
    let [(x, xs), (d_y, slopes)] = [(k, 1), (n, 2)].map(|(columns, seed)| {
        let mut values = rounded::<T>(&super::normal(m * columns, seed));
        values
            .iter_mut()
            .skip(sizes.first().map_or(0, |&it| it as usize) * columns)
            .take(columns)
            .for_each(|it| *it = f64::NAN);
        (rig.upload::<T, 2>([m, columns], &values), values)
    });
    let ((weight, weights), listed) = (rig.normal::<T, 3>(shape, 3), stream.upload(sizes).unwrap());
    let (mut y, mut d_x, mut d_weight) =
        (rig.poisoned::<T, 2>([m, n]), rig.poisoned::<T, 2>([m, k]), rig.poisoned::<T, 3>(shape));
    let args = || Args::new().input("x", &x).input("weight", &weight).input("sizes", &listed);
    library.call(stream, "grouped_linear", args().output("y", &mut y)).unwrap();
    let args = args().input("d_y", &d_y).output("d_x", &mut d_x).output("d_weight", &mut d_weight);
    library.call(stream, "grouped_linear_backward", args).unwrap();

    let mut of_weights = vec![0.0; weights.len()];
    for (row, group) in owners.iter().enumerate().filter_map(|(row, group)| Some((row, (*group)?))) {
        (0..n * k).for_each(|at| of_weights[group * n * k + at] += slopes[row * n + at / k] * xs[row * k + at % k]);
    }
    let transposed = rig.download(&weight.view().permute([0, 2, 1]).unwrap());
    for (name, got, expected, depth) in [
        ("y", rig.download(&y), product(&xs, &weights, &owners, [n, k]), k),
        ("d_x", rig.download(&d_x), product(&slopes, &transposed, &owners, [k, n]), n),
        ("d_weight", rig.download(&d_weight), of_weights, m),
    ] {
        Tolerance::rounding_to::<T>(2e-6 * depth as f64).check(
            format!("{name} of {sizes:?}, {n}x{k}"),
            &got,
            &expected,
        );
    }
}

#[test]
fn groups_may_be_empty_ragged_or_short_of_the_last_row() {
    let rig = Rig::new();
    for (sizes, shape) in
        [(&[][..], [3, 8, 8]), (&[0, 0], [0, 8, 8]), (&[1, 2], [3, 8, 0]), (&[3, 0, 70, 1, 0], [80, 131, 72])]
    {
        check::<bf16>(&rig, &rig.library, sizes, shape);
    }
    let many: Vec<i32> = (0..70).map(|group| group % 3).collect();
    check::<bf16>(&rig, &rig.library.limited_to(2), &many, [69, 8, 8]);
}

#[test]
fn long_groups_are_walked_in_bands_by_wide_tiles() {
    let rig = Rig::new();
    check::<f16>(&rig, &rig.library.limited_to(1), &[5, 0, 200, 10], [215, 256, 248]);
    check::<bf16>(&rig, &rig.library.limited_to(2), &[2100, 130], [2300, 8, 8]);
}

#[test]
fn a_pair_of_blocks_shares_its_loads() {
    let rig = Rig::new();
    check::<bf16>(&rig, &rig.library.limited_to(2), &[60, 140, 20], [220, 512, 512]);
}

fn check_fp8(rig: &Rig, sizes: &[i32], [m, n, k]: [usize; 3], block: Block) {
    let (x, weight) = (Scaled::random(rig, [1, m, k], [1, 128], 1), Scaled::random(rig, [sizes.len(), n, k], block, 3));
    let (listed, mut y) = (rig.stream.upload(sizes).unwrap(), rig.poisoned::<bf16, 2>([m, n]));
    let args = x.as_matrix(Args::new(), ["x", "x_scales"]).input("weight", &weight.values).input("sizes", &listed);
    let args = args.input("weight_scales", &weight.scales).output("y", &mut y);
    rig.library.limited_to(1).call(&rig.stream, "grouped_linear_fp8", args).unwrap();
    let expected = product(&x.exact, &weight.exact, &owners(sizes, m), [n, k]);
    fp8::tolerance::<bf16>(k).check(format!("{sizes:?} in {block:?}"), &rig.download(&y), &expected);
}

#[test]
fn each_group_has_its_own_scales() {
    let rig = Rig::new();
    check_fp8(&rig, &[3, 0, 141], [150, 250, 656], [128, 128]);
    check_fp8(&rig, &[3, 0, 5], [8, 131, 200], [1, ALL]);
}

#[test]
fn the_kernels_for_other_gpus_are_right() {
    let rig = Rig::portable();
    check::<bf16>(&rig, &rig.library, &[3, 0, 140], [150, 136, 72]);
    let rig = Rig::compiling_for(Some(mosaic::Arch::SM_89));
    check_fp8(&rig, &[3, 0, 141], [150, 131, 272], [128, 128]);
    Rig::for_blackwell(|rig| check::<bf16>(rig, &rig.library, &[3, 0, 140], [150, 136, 72]));
}

#[test]
fn a_bad_size_is_a_failed_check() {
    for (sizes, message) in [([2i64, -1], "group 1 has the size -1"), ([3, 2], "has the size 2, and 1 rows are left")] {
        let Rig { library, stream, .. } = &Rig::new();
        let [x, mut y] = [(); 2].map(|()| stream.zeros::<bf16, 2>([4, 8]).unwrap());
        let (weight, sizes) = (stream.zeros::<bf16, 3>([2, 8, 8]).unwrap(), stream.upload(&sizes).unwrap());
        let args = Args::new().input("x", &x).input("weight", &weight).input("sizes", &sizes).output("y", &mut y);
        let error = library.call(stream, "grouped_linear", args).and_then(|()| Ok(stream.synchronize()?)).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}

/// The layer in its wide tiles, with weights in `bf16` or in fp8. The Python samples check its gradients.
fn check_layer(rig: &Rig, is_fp8: bool) {
    let [tokens, top, count, k, hidden] = [90, 2, 3, 144, 256];
    let experts: Vec<i32> = (0..tokens * top).map(|at| [0, 2, 2, -1, 0, 0, 2][at % 7]).collect();
    let listed = rig.stream.upload(&experts).unwrap().reshape([tokens, top]).unwrap();
    let ((x, xs), (gates, factors)) = (rig.normal::<bf16, 2>([tokens, k], 1), rig.normal::<f32, 2>([tokens, top], 2));
    let all = [("gate", [count, hidden, k], 3), ("up", [count, hidden, k], 5), ("down", [count, k, hidden], 7)].map(
        |(name, shape, seed)| {
            let scaled = Scaled::random(rig, shape, [128, 128], seed);
            (format!("{name}_weight"), format!("{name}_scales"), rig.upload::<bf16, 3>(shape, &scaled.exact), scaled)
        },
    );
    let mut y = rig.poisoned::<bf16, 2>([tokens, k]);
    let args = Args::new().input("x", &x).input("gates", &gates).input("experts", &listed).output("y", &mut y);
    let args = all.iter().fold(args, |args, (weight, scales, halves, scaled)| match is_fp8 {
        true => args.input(weight, &scaled.values).input(scales, &scaled.scales),
        false => args.input(weight, halves),
    });
    rig.library.limited_to(1).call(&rig.stream, if is_fp8 { "moe_fp8" } else { "moe" }, args).unwrap();

    let owners: Vec<Option<usize>> = experts.iter().map(|&expert| usize::try_from(expert).ok()).collect();
    let repeated: Vec<f64> = xs.chunks(k).flat_map(|row| row.repeat(top)).collect();
    let [gate, up] = [0, 1].map(|at| product(&repeated, &all[at].3.exact, &owners, [hidden, k]));
    let units: Vec<f64> = gate.iter().zip(&up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
    let outputs = product(&units, &all[2].3.exact, &owners, [k, hidden]);
    for (token, got) in rig.download(&y).chunks(k).enumerate() {
        let expected =
            |at: usize| (token * top..).take(top).map(|choice| factors[choice] * outputs[choice * k + at]).sum::<f64>();
        let squares = |term: &dyn Fn(usize) -> f64| (0..k).map(|at| term(at).powi(2)).sum::<f64>();
        let error = (squares(&|at| got[at] - expected(at)) / squares(&expected)).sqrt();
        assert!(error < if is_fp8 { 0.1 } else { 0.015 }, "token {token} is off by {error}");
    }
}

#[test]
fn a_layer_of_experts_adds_up_each_tokens_choices() {
    let rig = Rig::new();
    check_layer(&rig, false);
    check_layer(&rig, true);
}

#[test]
fn routing_takes_the_first_of_equal_logits_and_a_nan_before_all() {
    let (rig, [n, top]) = (Rig::new(), [70, 3]);
    let mut logits = vec![f64::NEG_INFINITY; 2 * n];
    for (at, logit) in [(69, 0.0), (33, -0.0), (n + 5, 9.0), (n + 40, f64::NAN), (n + 41, f64::INFINITY)] {
        logits[at] = logit;
    }
    let logits = rig.upload::<f32, 2>([2, n], &logits);
    let (mut gates, mut experts) = (rig.poisoned::<f32, 2>([2, top]), rig.stream.zeros::<i32, 2>([2, top]).unwrap());
    let args = Args::new()
        .input("logits", &logits)
        .set("top_k", top)
        .output("gates", &mut gates)
        .output("experts", &mut experts);
    rig.library.call(&rig.stream, "moe_route", args).unwrap();
    assert_eq!(rig.stream.download(&experts).unwrap(), [33, 69, 0, 40, 41, 5]);
    Tolerance::rounding_to::<f32>(0.0).check(
        "gates",
        &rig.download(&gates),
        &[0.5, 0.5, 0.0, f64::NAN, f64::NAN, f64::NAN],
    );
}
