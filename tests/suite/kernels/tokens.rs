//! What happens to each token outside the products: its embedding, its rotation, and its drawing.

use mosaic::Status;
use mosaic::operator::Args;
use mosaic::prelude::*;
use mosaic_kernels::Real;

use super::{Rig, Tolerance, normal, rounded};

#[track_caller]
fn fails_a_check(rig: &Rig, message: &str) {
    let error = rig.stream.synchronize().unwrap_err();
    assert!(error.status() == Status::CHECK_FAILED && error.message().contains(message), "{error}");
}

#[test]
fn an_embeddings_gradient_adds_its_tokens_in_order() {
    let (rig, rows, n, padding) = (Rig::new(), 300, 24, 7);
    let tokens = Vec::from_iter(
        (0..600).map(|token: usize| if token.is_multiple_of(3) { 299 } else { token * token % 290 + 7 }),
    );
    let (ids, (weight, table)) = (
        rig.stream.upload(&Vec::from_iter(tokens.iter().map(|&id| id as i32))).unwrap(),
        rig.normal::<f32, 2>([rows, n], 1),
    );
    let (d_y, slopes) = rig.normal::<f32, 2>([tokens.len(), n], 2);
    let (mut y, mut d_weight) = (rig.poisoned::<f32, 2>(d_y.shape()), rig.poisoned::<f32, 2>([rows, n]));
    let args = || Args::new().input("ids", &ids).input("weight", &weight).set("padding_idx", padding);
    rig.library.call(&rig.stream, "embedding", args().output("y", &mut y)).unwrap();
    rig.library
        .call(&rig.stream, "embedding_backward", args().input("d_y", &d_y).output("d_weight", &mut d_weight))
        .unwrap();
    assert_eq!(rig.download(&y), Vec::from_iter(tokens.iter().flat_map(|id| table[id * n..][..n].to_vec())));
    let mut sums = vec![0.0f32; rows * n];
    for (slopes, &id) in slopes.chunks(n).zip(&tokens).filter(|&(_, &id)| id != padding) {
        sums[id * n..].iter_mut().zip(slopes).for_each(|(sum, &slope)| *sum += slope as f32);
    }
    assert_eq!(rig.stream.download(&d_weight).unwrap(), sums);
    // The ids decide which banks the sort's counters are in.
    assert!(rig.stream.device().take_access_patterns().iter().all(|pattern| pattern.kernel == "sort_tokens"));
}

#[test]
fn a_bad_id_is_a_failed_check() {
    let rig = Rig::new();
    let (ids, weight, mut y) =
        (rig.stream.upload(&[1i64, -1]).unwrap(), rig.poisoned::<bf16, 2>([4, 8]), rig.poisoned::<bf16, 2>([2, 8]));
    rig.library
        .call(&rig.stream, "embedding", Args::new().input("ids", &ids).input("weight", &weight).output("y", &mut y))
        .unwrap();
    fails_a_check(&rig, "token 1 has the id -1, and `weight` has 4 rows");
}

/// Appends three tokens of two sequences to a paged cache, of which the first is padding.
fn check_append<T: Real>(rig: &Rig, [head_dim, pairs]: [usize; 2], is_interleaved: bool) {
    let (positions, pages, heads, slots) = ([-1i64, 0, 1, 3, 4, 5], [2i32, 3, 1, 0], [6, 2, 2], 4);
    let [(q, qs), (k, ks), (v, vs)] = [0, 1, 2].map(|at| rig.normal::<T, 4>([2, heads[at], 3, head_dim], at as u64));
    let [(cos, cosines), (sin, sines)] = [3, 4].map(|seed| rig.normal::<f32, 2>([6, pairs], seed));
    let [mut k_cache, mut v_cache] = [(); 2].map(|()| rig.poisoned::<T, 4>([4, 2, slots, head_dim]));
    let (at, table) = (rig.stream.upload(&positions).unwrap(), rig.stream.upload(&pages).unwrap());
    let (at, table, mut y) =
        (at.reshape([2, 3]).unwrap(), table.reshape([2, 2]).unwrap(), rig.poisoned::<T, 4>(q.shape()));
    let args = Args::new().input("q", &q).input("k", &k).input("v", &v).input("cos", &cos).input("sin", &sin);
    let args = args.input("positions", &at).input("page_table", &table).set("interleaved", is_interleaved);
    let args = args.output("k_cache", &mut k_cache).output("v_cache", &mut v_cache).output("y", &mut y);
    rig.library.call(&rig.stream, "rope_append", args).unwrap();

    let position_of = |row: usize, heads: usize| positions[row / 3 / heads * 3 + row % 3];
    let rotated = |mut values: Vec<f64>, heads: usize| {
        for (row, head) in values.chunks_mut(head_dim).enumerate() {
            for pair in 0..pairs {
                let (a, b) = if is_interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
                let [cos, sin] =
                    [&cosines, &sines].map(|table| table[position_of(row, heads).max(0) as usize * pairs + pair]);
                (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
            }
        }
        values
    };
    let tolerance = Tolerance::rounding_to::<T>(1e-6);
    tolerance.check("y", &rig.download(&y), &rotated(qs, 6));
    for (name, cache, values) in [("k_cache", &k_cache, rotated(ks, 2)), ("v_cache", &v_cache, vs)] {
        let mut expected = vec![f64::NAN; cache.len()];
        for (row, head) in values.chunks(head_dim).enumerate() {
            let Ok(position) = usize::try_from(position_of(row, 2)) else { continue };
            let page = pages[row / 6 * 2 + position / slots] as usize;
            expected[((page * 2 + row / 3 % 2) * slots + position % slots) * head_dim..][..head_dim]
                .copy_from_slice(head);
        }
        tolerance.check(name, &rig.download(cache), &expected);
    }
}

#[test]
fn rope_appends_to_a_paged_cache() {
    let rig = Rig::new();
    check_append::<bf16>(&rig, [64, 32], false);
    check_append::<bf16>(&rig, [128, 48], true);
    check_append::<f16>(&rig, [80, 10], false);
    check_append::<f32>(&rig, [7, 3], true);
}

/// Each uniform number lies in the middle of the share of one token that is kept.
fn check_sampling<T: Real>(rig: &Rig, length: usize, top_k: usize, top_p: f64) {
    let (temperature, mut logits) =
        (0.7, rounded::<T>(&normal(length, 1).iter().map(|x| 2.0 * x - 5.0).collect::<Vec<_>>()));
    logits[1] = f64::NEG_INFINITY;
    let (mut sorted, weight) = (logits.clone(), |x: f64| (x / temperature).exp());
    sorted.sort_by(|a, b| b.total_cmp(a));
    let mass = |bound: f64| sorted.iter().take_while(|&&x| x >= bound).map(|&x| weight(x)).sum::<f64>();
    let target = top_p * mass(sorted[top_k.min(length) - 1]);
    let least = sorted[sorted.partition_point(|&bound| mass(bound) < target)];
    let (mut before, mut draws) = (0.0, Vec::new());
    for (token, &x) in logits.iter().enumerate().filter(|&(_, &x)| x >= least) {
        let share = weight(x) / mass(least);
        draws.extend((share > 1e-3).then_some((token as i64, before + share / 2.0)));
        before += share;
    }
    // Both ends of the range give a token that is kept.
    let kept = || (0..length as i64).filter(|&token| logits[token as usize] >= least && token != 1);
    let ends = [(kept().next().unwrap(), 0.0), (kept().next_back().unwrap(), 2.0)];
    let (expected, uniform): (Vec<_>, Vec<_>) =
        draws.iter().copied().step_by(draws.len().div_ceil(3)).chain(ends).unzip();
    let (x, uniform) = (rig.upload::<T, 2>([1, length], &logits), rig.upload::<f32, 1>([uniform.len()], &uniform));
    let mut tokens = rig.stream.zeros::<i64, 1>([expected.len()]).unwrap();
    let args = Args::new().set("logits", x.view().broadcast(0, expected.len()).unwrap()).input("uniform", &uniform);
    let args = args.set("temperature", temperature).set("top_k", top_k).set("top_p", top_p).output("y", &mut tokens);
    rig.library.call(&rig.stream, "sample", args).unwrap();
    assert_eq!(rig.stream.download(&tokens).unwrap(), expected, "{}[{length}], {top_k}, {top_p}", T::DTYPE);
}

#[test]
fn sampling_keeps_the_top_k_and_then_the_top_p() {
    let rig = Rig::new();
    for (top_k, top_p) in [(1000, 1.0), (1, 1.0), (40, 1.0), (1000, 0.8), (50, 0.9), (999, 1e-9)] {
        check_sampling::<bf16>(&rig, 1000, top_k, top_p);
    }
    check_sampling::<f16>(&rig, 5003, 300, 0.7);
    check_sampling::<f32>(&rig, 77, 60, 0.99);
}

#[test]
#[ignore = "needs a GPU"]
fn sampling_from_real_vocabularies() {
    let rig = Rig::new();
    check_sampling::<bf16>(&rig, 128_256, 2000, 0.9);
    check_sampling::<f32>(&rig, 50_257, 50, 0.95);
}

#[test]
fn a_bad_logit_is_a_failed_check() {
    let rig = Rig::new();
    let (x, mut tokens) =
        (rig.upload::<f32, 2>([1, 3], &[1.0, f64::NAN, 2.0]), rig.stream.zeros::<i64, 1>([1]).unwrap());
    let args = Args::new().input("logits", &x).set("temperature", 0.0).output("y", &mut tokens);
    rig.library.call(&rig.stream, "sample", args).unwrap();
    fails_a_check(&rig, "the greatest logit of row 0 is");
}

#[test]
fn the_first_greatest_logit_of_a_long_row_wins() {
    let (rig, length) = (Rig::new(), 140_008);
    let mut logits = vec![-3.0; 3 * length];
    for (row, ties) in [[131_073, 70_000], [139_999, 140_007], [131_080, 9]].into_iter().enumerate() {
        ties.into_iter().for_each(|token| logits[row * length + token] = -1.0);
    }
    let mut tokens = rig.stream.zeros::<i32, 1>([3]).unwrap();
    for (last, is_bad) in [(f64::NEG_INFINITY, false), (f64::NAN, true)] {
        logits[2 * length + 5000] = last;
        let x = rig.upload::<bf16, 2>([3, length], &logits);
        let args = Args::new().input("logits", &x).set("temperature", 0.0).output("y", &mut tokens);
        rig.library.call(&rig.stream, "sample", args).unwrap();
        match is_bad {
            true => fails_a_check(&rig, "the greatest logit of row 2 is NaN"),
            false => assert_eq!(rig.stream.download(&tokens).unwrap(), [70_000, 139_999, 9]),
        }
    }
}

#[test]
fn the_precompiled_kernels_are_right() {
    let rig = Rig::precompiled();
    check_append::<bf16>(&rig, [128, 64], false);
    check_sampling::<bf16>(&rig, 77, 60, 0.99);
}
