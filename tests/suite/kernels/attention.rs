//! Attention's forward pass. Planning for few multiprocessors gives a block several jobs, and more consumers.

use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut};
use mosaic_kernels::{Args, AttentionOptions, Half};

use super::{Rig, Tolerance, normal, rounded};

#[derive(Clone, Copy, Debug)]
struct Case {
    multiprocessors: usize,
    batch: usize,
    /// Of the queries, and of the keys.
    heads: [usize; 2],
    lengths: [usize; 2],
    size: usize,
    is_causal: bool,
    /// The last key is this many times as long as the first, so that later ones raise the greatest score.
    growth: f64,
    /// Every so many queries are compared.
    stride: usize,
}

const SMALL: Case = Case {
    multiprocessors: 1,
    batch: 1,
    heads: [1, 1],
    lengths: [0, 0],
    size: 64,
    is_causal: false,
    growth: 1.0,
    stride: 1,
};

/// The answer for one query, and its log-sum-exp.
fn attend(query: &[f64], keys: &[f64], values: &[f64], scale: f64) -> (Vec<f64>, f64) {
    let size = query.len();
    let scores: Vec<f64> =
        keys.chunks(size).map(|key| scale * query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>()).collect();
    let greatest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - greatest).exp()).sum();
    let mut answer = vec![0.0; size];
    for (score, value) in scores.iter().zip(values.chunks(size)) {
        let weight = (score - greatest).exp() / total;
        answer.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
    }
    (answer, greatest + total.ln())
}

/// The weights are rounded to `T` too, and the values are standard normal.
fn tolerance<T: Half>() -> Tolerance {
    Tolerance::rounding_to::<T>(3.0 * Tolerance::rounding_to::<T>(0.0).relative)
}

/// The tensors have their positions before their heads in memory.
fn check<T: Half>(rig: &Rig, case: Case) {
    let Case { batch, heads: [heads, key_heads], lengths: [queries, keys], size, is_causal, .. } = case;
    let (shape, key_shape) = ([batch, queries, heads, size], [batch, keys, key_heads, size]);
    let ((q, all_queries), (v, all_values)) = (rig.normal::<T, 4>(shape, 1), rig.normal::<T, 4>(key_shape, 3));
    let grown =
        |(at, value): (usize, f64)| value * case.growth.powf((at / size / key_heads % keys) as f64 / keys as f64);
    let all_keys = rounded::<T>(&Vec::from_iter(normal(all_values.len(), 2).into_iter().enumerate().map(grown)));
    let k = rig.upload::<T, 4>(key_shape, &all_keys);
    let (mut out, mut lse) = (rig.poisoned::<T, 4>(shape), rig.poisoned::<f32, 3>([batch, heads, queries]));

    let [q, k, v] = [&q, &k, &v].map(|tensor| tensor.as_view().permute([0, 2, 1, 3]).unwrap());
    let options = AttentionOptions::new().causal(is_causal).log_sum_exp(&mut lse);
    let mut by_head = out.as_view_mut().permute([0, 2, 1, 3]).unwrap();
    rig.library.limited_to(case.multiprocessors).attention(&rig.stream, &q, &k, &v, options, &mut by_head).unwrap();

    let (out, lse) = (rig.download(&out), rig.download(&lse));
    assert!(out.iter().all(|value| value.is_finite()), "{case:?} has a gap");
    for row in (0..batch * queries * heads).rev().step_by(case.stride) {
        let (entry, query, head) = (row / heads / queries, row / heads % queries, row % heads);
        let seen = if is_causal { (keys + query + 1).saturating_sub(queries) } else { keys };
        let of_head = |all: &[f64]| {
            let start = |key: usize| ((entry * keys + key) * key_heads + head / (heads / key_heads)) * size;
            (0..seen).map(|key| &all[start(key)..][..size]).collect::<Vec<_>>().concat()
        };
        let scale = (size as f64).sqrt().recip();
        let (answer, sum) =
            attend(&all_queries[row * size..][..size], &of_head(&all_keys), &of_head(&all_values), scale);
        let what = format!("query {query} of head {head} in {case:?}");
        tolerance::<T>().check(&what, &out[row * size..][..size], &answer);
        Tolerance::rounding_to::<f32>(1e-4).check(&what, &[lse[(entry * heads + head) * queries + query]], &[sum]);
    }
}

#[test]
fn heads_of_64_are_right() {
    let rig = Rig::new();
    check::<f16>(&rig, Case { heads: [2, 1], lengths: [190, 270], growth: 30.0, ..SMALL });
    check::<bf16>(
        &rig,
        Case { multiprocessors: 2, heads: [3, 3], lengths: [380, 380], is_causal: true, stride: 5, ..SMALL },
    );
    check::<f16>(&rig, Case { batch: 2, lengths: [100, 130], ..SMALL });
}

#[test]
fn heads_of_128_are_right() {
    let (rig, case) = (Rig::new(), Case { size: 128, stride: 3, ..SMALL });
    check::<bf16>(&rig, Case { multiprocessors: 2, lengths: [250, 1030], growth: 30.0, ..case });
    check::<f16>(
        &rig,
        Case { multiprocessors: 2, batch: 2, heads: [2, 1], lengths: [250, 300], is_causal: true, ..case },
    );
}

#[test]
fn heads_of_256_are_right() {
    let (rig, case) = (Rig::new(), Case { size: 256, stride: 3, ..SMALL });
    check::<f16>(&rig, Case { heads: [2, 2], lengths: [120, 150], growth: 30.0, ..case });
    check::<bf16>(&rig, Case { lengths: [250, 250], is_causal: true, ..case });
}

#[test]
fn queries_that_see_no_key_get_zeros_and_sizes_may_be_zero_or_one() {
    let (rig, case) = (Rig::new(), Case { multiprocessors: 132, is_causal: true, ..SMALL });
    for lengths in [[150, 20], [5, 0], [0, 5], [1, 1], [1, 200]] {
        check::<f16>(&rig, Case { lengths, ..case });
    }
    check::<f16>(&rig, Case { batch: 0, lengths: [4, 4], ..case });
}

#[test]
fn the_kernels_for_older_gpus_are_right() {
    let rig = Rig::portable();
    check::<f16>(&rig, Case { lengths: [70, 90], is_causal: true, ..SMALL });
    check::<bf16>(&rig, Case { size: 256, lengths: [20, 40], ..SMALL });
}

#[test]
fn the_kernels_for_blackwell_are_right() {
    let case = Case { stride: 3, ..SMALL };
    Rig::for_blackwell(|rig| check::<f16>(rig, Case { heads: [2, 1], lengths: [190, 270], growth: 30.0, ..case }));
    Rig::for_blackwell(|rig| check::<bf16>(rig, Case { size: 128, lengths: [250, 300], is_causal: true, ..case }));
    Rig::for_blackwell(|rig| check::<f16>(rig, Case { size: 256, lengths: [100, 150], ..case }));
}

/// One block has all 40 jobs, so the spoilt ones are in two words of its list.
#[test]
fn only_the_jobs_with_a_hidden_nan_are_repaired() {
    let (rig, [heads, length, size]) = (Rig::new(), [40, 6, 64]);
    let (shape, library) = ([1, heads, length, size], rig.library.limited_to(1));
    let ((q, _), (clean, mut values)) = (rig.normal::<bf16, 4>(shape, 1), rig.normal::<bf16, 4>(shape, 2));
    let spoilt = [1, 2, 37];
    spoilt.iter().for_each(|head| values[(head + 1) * length * size - 1] = f64::NAN);
    let [expected, got] = [clean, rig.upload(shape, &values)].map(|v| {
        let mut out = rig.poisoned::<bf16, 4>(shape);
        library.attention(&rig.stream, &q, &q, &v, AttentionOptions::new().causal(true), &mut out).unwrap();
        rig.download(&out)
    });
    for (head, (got, expected)) in got.chunks(length * size).zip(expected.chunks(length * size)).enumerate() {
        if spoilt.contains(&head) {
            let last = length * size - 1;
            assert!(got[last].is_nan(), "the last query sees the NaN");
            tolerance::<bf16>().check("the rest", &got[..last], &expected[..last]);
        } else {
            assert!(got == expected, "head {head}");
        }
    }
}

#[test]
fn a_key_whose_score_is_minus_infinity_gets_no_weight() {
    let (rig, shape) = (Rig::new(), [1, 1, 200, 64]);
    let (mut keys, (v, values)) = (rounded::<f16>(&normal(200 * 64, 1)), rig.normal::<f16, 4>(shape, 2));
    (0..140).for_each(|key| keys[key * 64] = f64::NEG_INFINITY);
    let (q, k) = (rig.upload::<f16, 4>([1, 1, 1, 64], &[0.5; 64]), rig.upload::<f16, 4>(shape, &keys));
    let mut out = rig.poisoned::<f16, 4>([1, 1, 1, 64]);
    rig.library.attention(&rig.stream, &q, &k, &v, AttentionOptions::new().scale(0.3), &mut out).unwrap();
    tolerance::<f16>().check("the answer", &rig.download(&out), &attend(&[0.5; 64], &keys, &values, 0.3).0);
}

/// Compares the attention of one head, whose tensors are `[q, k, v]`, with the reference.
fn check_head<T: Half>(rig: &Rig, size: usize, tensors: [&[f64]; 3], is_causal: bool, scale: f32) {
    let [q, k, v] = tensors.map(|values| rig.upload::<T, 4>([1, 1, values.len() / size, size], values));
    let (mut out, mut lse) = (rig.poisoned::<T, 4>(q.shape()), rig.poisoned([1, 1, q.shape()[2]]));
    let options = AttentionOptions::new().causal(is_causal).scale(scale).log_sum_exp(&mut lse);
    rig.library.limited_to(1).attention(&rig.stream, &q, &k, &v, options, &mut out).unwrap();
    let ([q, k, v], lse) = (tensors.map(rounded::<T>), rig.download(&lse));
    for (index, (query, got)) in q.chunks(size).zip(rig.download(&out).chunks(size)).enumerate() {
        let seen = if is_causal { (k.len() + (index + 1) * size).saturating_sub(q.len()) } else { k.len() };
        let (answer, sum) = attend(query, &k[..seen], &v, scale.into());
        tolerance::<T>().check(format!("query {index}"), got, &answer);
        Tolerance::rounding_to::<f32>(1e-4).check(format!("query {index}"), &[lse[index]], &[sum]);
    }
}

/// Each query has two levels of equal scores, of up to 10¹⁰ in size. The first query is harmless.
fn huge_scores() -> [Vec<f64>; 3] {
    let levels = [1e-5, 30.0, -1e-5, -300.0, 0.0, 1111.0, 1e-5, -3333.0, 0.0, 30_000.0, 0.0, -30_000.0];
    let keys = [vec![30_000.0; 200 * 64], vec![31_000.0; 100 * 64]].concat();
    [levels.map(|level| [level; 64]).concat(), keys, normal(300 * 64, 1)]
}

#[test]
fn huge_scores_are_right() {
    let (rig, [queries, keys, values]) = (Rig::new(), huge_scores());
    for scale in [0.125, 0.3] {
        check_head::<f16>(&rig, 64, [&queries, &keys, &values], false, scale);
    }
    check_head::<f16>(&rig, 64, [&queries[..4 * 64], &keys, &values], true, 1.0);
}

fn check_spoilt<T: Half>(rig: &Rig, size: usize, [queries, keys]: [usize; 2]) {
    let (q, mut k, mut v) = (normal(queries * size, 1), normal(keys * size, 2), normal(keys * size, 3));
    let spoilt = [(30, 5, f64::INFINITY), (9, 5, f64::NAN), (21, size - 1, f64::NEG_INFINITY), (2, 9, f64::NAN)];
    for (from_end, column, value) in spoilt {
        v[(keys - from_end) * size + column] = value;
    }
    k[(keys - 1) * size] = f64::NAN;
    check_head::<T>(rig, size, [&q, &k, &v], true, 0.05);
}

#[test]
fn a_masked_value_that_is_not_finite_reaches_no_query() {
    let rig = Rig::new();
    check_spoilt::<f16>(&rig, 64, [200, 230]);
    check_spoilt::<bf16>(&rig, 128, [70, 40]);
}

#[test]
fn the_kernels_for_older_gpus_take_huge_scores_and_masked_values() {
    let (rig, [queries, keys, values]) = (Rig::portable(), huge_scores());
    check_head::<bf16>(&rig, 64, [&queries, &keys, &values], false, 1e20);
    check_spoilt::<f16>(&rig, 256, [35, 35]);
}

#[test]
fn a_mistake_names_its_argument() {
    let (rig, right) = (Rig::new(), [1, 4, 8, 64]);
    let refused = |shapes: [[usize; 4]; 4], options: AttentionOptions<'_>| {
        let [q, k, v, mut out] = shapes.map(|shape| rig.poisoned::<f16, 4>(shape));
        rig.library.attention(&rig.stream, &q, &k, &v, options, &mut out).unwrap_err().argument().unwrap()
    };
    assert_eq!(refused([[1, 4, 8, 264]; 4], AttentionOptions::new()), "q");
    assert_eq!(refused([right, [1, 3, 8, 64], [1, 3, 8, 64], right], AttentionOptions::new()), "k");
    assert_eq!(refused([right, [1, 0, 8, 64], [1, 0, 8, 64], right], AttentionOptions::new()), "k");
    assert_eq!(refused([right, right, [1, 4, 9, 64], right], AttentionOptions::new()), "v");
    assert_eq!(refused([right, right, right, [2, 4, 8, 64]], AttentionOptions::new()), "output");
    assert_eq!(refused([right; 4], AttentionOptions::new().scale(f32::NAN)), "scale");
    assert_eq!(refused([right; 4], AttentionOptions::new().log_sum_exp(&mut rig.poisoned([1, 8, 4]))), "log_sum_exp");
}

#[test]
#[ignore = "needs a GPU"]
fn full_size_attention_is_right() {
    let case = Case { multiprocessors: usize::MAX, stride: 1999, growth: 4.0, ..SMALL };
    std::thread::scope(|scope| {
        for is_causal in [false, true] {
            let case = Case { is_causal, ..case };
            scope.spawn(move || {
                check::<f16>(&Rig::new(), Case { heads: [12, 2], lengths: [4096, 4096], size: 128, ..case })
            });
            scope.spawn(move || {
                check::<bf16>(&Rig::new(), Case { batch: 3, heads: [8, 2], lengths: [3001, 3333], ..case })
            });
            scope.spawn(move || {
                check::<bf16>(&Rig::new(), Case { heads: [6, 2], lengths: [4090, 2077], size: 256, ..case })
            });
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn attention_reaches_past_two_to_the_31_elements() {
    let (rig, batch) = (Rig::new(), (1 << 17) + 3);
    let (shape, last) = ([batch, 1, 128, 128], batch - 1..);
    let (end, values) = rig.normal::<f16, 4>([1, 1, 128, 128], 1);
    let (mut x, mut out) = (rig.stream.zeros::<f16, 4>(shape).unwrap(), rig.poisoned::<f16, 4>(shape));
    rig.stream.copy(&mut x.as_view_mut().slice(0, last.clone()).unwrap(), &end).unwrap();
    rig.library.attention(&rig.stream, &x, &x, &x, AttentionOptions::new().scale(0.02), &mut out).unwrap();
    let expected: Vec<f64> = values.chunks(128).flat_map(|query| attend(query, &values, &values, 0.02).0).collect();
    tolerance::<f16>().check("the last head", &rig.download(&out.as_view().slice(0, last).unwrap()), &expected);
}

#[test]
fn the_precompiled_kernels_are_right() {
    let rig = Rig::precompiled();
    check::<bf16>(&rig, Case { heads: [2, 1], lengths: [3, 70], is_causal: true, ..SMALL });
    // The band that a pack adds to other options hides no key.
    let ([q, k, v], lengths) = ([1, 2, 3].map(|seed| rig.normal::<bf16, 4>([1, 1, 70, 64], seed)), [50]);
    let (lengths, mut out) = (rig.stream.upload::<i32>(&lengths).unwrap(), rig.poisoned::<bf16, 4>([1, 1, 70, 64]));
    let args = mosaic_kernels::Args::new().input("q", &q.0).input("k", &k.0).input("v", &v.0);
    rig.library.call(&rig.stream, "attention", args.input("key_lengths", &lengths).output("output", &mut out)).unwrap();
    let expected: Vec<_> =
        q.1.chunks(64).flat_map(|query| attend(query, &k.1[..3200], &v.1[..3200], 0.125).0).collect();
    tolerance::<bf16>().check("attention", &rig.download(&out), &expected);
}

/// Most weights are a thousandth of the first key's, and together they are a quarter of the result.
#[test]
fn small_weights_count_in_fp8() {
    let [queries, keys] = [3, 300];
    for (size, is_masked) in [(64, false), (128, false), (256, false), (128, true)] {
        // New scratch memory holds NaNs on the simulator, and a mask has the kernel go through whole blocks of keys.
        let rig = Rig::new();
        let narrow = |values: Vec<f64>| {
            let elements = Vec::from_iter(values.iter().map(|&value| f8e4m3::from_f32(value as f32)));
            let exact = Vec::from_iter(elements.iter().map(|it| f64::from(it.to_f32())));
            (rig.stream.upload(&elements).unwrap().reshape([1, 1, values.len() / size, size]).unwrap(), exact)
        };
        let (q, all_queries) = narrow(vec![1.0; queries * size]);
        let (k, all_keys) = narrow([vec![7.0; size], normal((keys - 1) * size, 1)].concat());
        let (v, values) =
            narrow([vec![0.0; size], normal((keys - 1) * size, 2).iter().map(|it| it + 4.0).collect()].concat());
        let (scale, mut out) = ((size as f64).recip(), rig.poisoned::<bf16, 4>([1, 1, queries, size]));
        let args = Args::new().input("q", &q).input("k", &k).input("v", &v).set("scale", scale);
        let args = if is_masked { args.set("mask_mod", "ge key 0") } else { args };
        rig.library.call(&rig.stream, "attention_fp8", args.output("output", &mut out)).unwrap();
        let expected = attend(&all_queries[..size], &all_keys, &values, scale).0.repeat(queries);
        Tolerance { relative: 0.02, absolute: 0.0 }.check(size, &rig.download(&out), &expected);
    }
}
