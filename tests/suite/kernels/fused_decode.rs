//! The operators of a decoder layer for a few tokens.

use mosaic::prelude::*;
use mosaic_kernels::{Args, Half, Result};

use super::{Rig, Tolerance, normal, rounded};

fn product(x: &[f64], weights: &[f64], k: usize) -> Vec<f64> {
    x.chunks(k).flat_map(|x| weights.chunks(k).map(move |row| row.iter().zip(x).map(|(w, x)| w * x).sum())).collect()
}

fn rms_norm(x: &[f64], gains: &[f64]) -> Vec<f64> {
    let of_row = |row: &[f64]| {
        let factor = (row.iter().map(|x| x * x).sum::<f64>() / row.len() as f64 + 0.25).sqrt().recip();
        Vec::from_iter(row.iter().zip(gains).map(|(x, gain)| x * factor * gain))
    };
    x.chunks(gains.len()).flat_map(of_row).collect()
}

/// The norm with a bias, the residual alone, and the gated unit. Only one kernel keeps what lies between in `f32`.
fn check_products<T: Half>(rig: &Rig, [tokens, n, k]: [usize; 3], is_one_kernel: bool) {
    let ((x, xs), (gains, gs)) = (rig.normal::<T, 2>([tokens, k], 1), rig.normal::<T, 1>([k], 2));
    let [(first, firsts), (second, seconds)] = [3, 4].map(|seed| {
        let values = rounded::<T>(&Vec::from_iter(normal(n * k, seed).iter().map(|it| it / (k as f64).sqrt())));
        (rig.upload::<T, 2>([n, k], &values), values)
    });
    let ((bias, bs), (residual, rs)) = (rig.normal::<T, 1>([n], 5), rig.normal::<T, 2>([tokens, n], 6));
    let tolerance = Tolerance::rounding_to::<T>(if is_one_kernel { 3e-5 } else { 4e-2 });
    let check = |name: &str, args: Args<'_>, expected: Vec<f64>| {
        let mut y = rig.poisoned::<T, 2>([tokens, n]);
        let args = args.input("x", &x).set("epsilon", 0.25).set("constant_weights", n % 2 == 1).output("y", &mut y);
        rig.library.call(&rig.stream, name, args).unwrap();
        tolerance.check(format!("{name} {tokens}x{n}x{k}"), &rig.download(&y), &expected);
    };
    let [gate, up] = [&firsts, &seconds].map(|weights| product(&rms_norm(&xs, &gs), weights, k));
    let (plain, normed) = (|| Args::new().input("weight", &first), |args| Args::input(args, "norm_weight", &gains));
    check(
        "decode_linear",
        normed(plain()).input("bias", &bias),
        gate.iter().zip(bs.iter().cycle()).map(|(a, b)| a + b).collect(),
    );
    check(
        "decode_linear",
        plain().input("residual", &residual),
        product(&xs, &firsts, k).iter().zip(&rs).map(|(a, b)| a + b).collect(),
    );
    let gated = gate.iter().zip(&up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
    check("decode_glu", normed(Args::new()).input("gate_weight", &first).input("up_weight", &second), gated);
}

#[test]
fn products_of_each_tiling() {
    let rig = Rig::new();
    for shape in [[1, 19, 2048], [1, 9, 4096], [1, 5, 16392], [3, 11, 576], [4, 1, 8]] {
        check_products::<bf16>(&rig, shape, true);
    }
    check_products::<f16>(&Rig::portable(), [2, 13, 200], true);
}

#[test]
#[ignore = "needs a GPU"]
fn products_of_real_sizes() {
    let rig = Rig::new();
    for (tokens, [n, k]) in [1, 2, 4].into_iter().flat_map(|tokens| {
        [[3073, 2048], [8193, 2048], [2049, 8192], [6145, 4096], [4097, 14336]].map(|sizes| (tokens, sizes))
    }) {
        check_products::<bf16>(&rig, [tokens, n, k], true);
    }
}

#[test]
fn many_tokens_and_odd_rows_go_to_the_tensor_cores() {
    let rig = Rig::new();
    for shape in [[9, 24, 64], [1, 24, 63], [0, 8, 64]] {
        check_products::<bf16>(&rig, shape, false);
    }
}

#[test]
fn weights_are_read_early_only_if_they_are_said_to_be_constant() {
    let rig = Rig::new();
    if !rig.stream.device().is_simulator() {
        return eprintln!("skipped: only the simulator sees a race");
    }
    let (x, ones) = (rig.upload::<bf16, 2>([1, 64], &[1.0; 64]), rig.upload::<bf16, 2>([8, 64], &[1.0; 512]));
    let run = |is_constant: bool| -> Result<Vec<bf16>> {
        let (mut weight, mut y) = (rig.poisoned::<bf16, 2>([8, 64]), rig.poisoned::<bf16, 2>([1, 8]));
        rig.library.softmax(&rig.stream, &ones, &mut weight)?;
        let args = Args::new().input("x", &x).input("weight", &weight).set("constant_weights", is_constant);
        rig.library.call(&rig.stream, "decode_linear", args.output("y", &mut y))?;
        Ok(rig.stream.download(&y)?)
    };
    assert_eq!(run(false).unwrap(), [bf16::ONE; 8]);
    assert!(run(true).unwrap_err().to_string().contains("data race"));
}

struct Attention<'a> {
    /// Those of the queries and of the keys, and head_dim.
    heads: [usize; 3],
    positions: &'a [i32],
    slots: usize,
    /// The pages of each sequence, if there is a table.
    most_pages: Option<usize>,
}

impl Attention<'_> {
    /// What no sequence has written is NaN, and only the new tokens' slots may change.
    fn check<T: Half>(&self, rig: &Rig, change_table: impl FnOnce(&mut [i32])) -> Result<()> {
        let (&Self { heads: [heads, kv_heads, d], positions, slots, .. }, each) = (self, self.most_pages.unwrap_or(1));
        let (batch, rows, half) = (positions.len(), each * slots, d / 2);
        let mut table: Vec<i32> = (0..(batch * each) as i32).collect();
        self.most_pages.inspect(|_| table.reverse());
        let at = |sequence: usize, head: usize, key: usize| {
            ((table[sequence * each + key / slots] as usize * kv_heads + head) * slots + key % slots) * d
        };
        let (qkv, new) = rig.normal::<T, 3>([batch, heads + 2 * kv_heads, d], 1);
        let [(cos, cs), (sin, ss)] = [2, 3].map(|seed| rig.normal::<f32, 2>([rows, half], seed));
        let mut caches = [(); 2].map(|()| vec![f64::NAN; batch * rows * kv_heads * d]);
        let (mut before, mut expected) = (caches.clone(), vec![0.0; batch * heads * d]);
        for (sequence, position) in positions.iter().map(|&it| it as usize).enumerate().filter(|it| it.1 < rows) {
            let head_of = |head: usize| &new[(sequence * (heads + 2 * kv_heads) + head) * d..][..d];
            let rotated = |x: &[f64]| {
                let turn = |i: usize| {
                    (cs[position * half + i % half], ss[position * half + i % half] * if i < half { -1.0 } else { 1.0 })
                };
                Vec::from_iter((0..d).map(|i| x[i] * turn(i).0 + x[(i + half) % d] * turn(i).1))
            };
            for (head, which) in (0..kv_heads).flat_map(|head| [(head, 0), (head, 1)]) {
                for (key, start) in (0..position).map(|key| (key, at(sequence, head, key))) {
                    let old = rounded::<T>(&normal(d, (start + 2 * key + which) as u64));
                    before[which][start..][..d].copy_from_slice(&old);
                    caches[which][start..][..d].copy_from_slice(&old);
                }
                let own = [rounded::<T>(&rotated(head_of(heads + head))), head_of(heads + kv_heads + head).to_vec()];
                caches[which][at(sequence, head, position)..][..d].copy_from_slice(&own[which]);
            }
            for head in 0..heads {
                let starts = Vec::from_iter((0..=position).map(|key| at(sequence, head / (heads / kv_heads), key)));
                let keys = Vec::from_iter(starts.iter().flat_map(|&start| &caches[0][start..][..d]).copied());
                let weights = Vec::from_iter(
                    product(&rotated(head_of(head)), &keys, d).iter().map(|it| (it / (d as f64).sqrt()).exp()),
                );
                let total: f64 = weights.iter().sum();
                for (i, out) in expected[(sequence * heads + head) * d..][..d].iter_mut().enumerate() {
                    *out =
                        starts.iter().zip(&weights).map(|(start, weight)| caches[1][start + i] * weight / total).sum();
                }
            }
        }

        change_table(&mut table);
        let [mut k_cache, mut v_cache] = before.map(|it| rig.upload::<T, 4>([batch * each, kv_heads, slots, d], &it));
        let (table, mut out) =
            (rig.stream.upload(&table)?.reshape([batch, each])?, rig.poisoned::<T, 3>([batch, heads, d]));
        let (positions, (q, kv)) = (rig.stream.upload(positions)?, qkv.view().split_at(1, heads)?);
        let (k, v) = kv.split_at(1, kv_heads)?;
        let args = Args::new().set("q", q).set("k", k).set("v", v).input("cos", &cos).input("sin", &sin);
        let args = args.input("positions", &positions).set("page_table", self.most_pages.map(|_| table.view()));
        let args = args.output("k_cache", &mut k_cache).output("v_cache", &mut v_cache).output("out", &mut out);
        rig.library.call(&rig.stream, "decode_rope_attention", args.set("constant_cache", batch % 2 == 1))?;
        rig.stream.synchronize()?;
        let what = format!("heads {:?} at {:?}", self.heads, self.positions);
        Tolerance::rounding_to::<T>(1e-3).check(&what, &rig.download(&out), &expected);
        for (cache, expected) in [k_cache, v_cache].iter().zip(&caches) {
            Tolerance { relative: 1e-2, absolute: 0.0 }.check(&what, &rig.download(cache), expected);
        }
        Ok(())
    }
}

#[test]
fn attention_rotates_appends_and_attends() {
    let rig = Rig::new();
    for (heads, positions, slots, most_pages) in [
        ([32, 8, 64], &[70][..], 32, Some(3)),
        ([3, 1, 64], &[0, 1100, -1], 32, Some(36)),
        ([2, 1, 128], &[300, 7], 301, None),
        ([2, 2, 80], &[23, 20, 4], 5, Some(5)),
        ([1, 1, 256], &[40], 16, Some(3)),
    ] {
        Attention { heads, positions, slots, most_pages }.check::<bf16>(&rig, |_| ()).unwrap();
    }
    let narrow = Attention { heads: [4, 2, 16], positions: &[150, 3], slots: 16, most_pages: Some(10) };
    narrow.check::<f16>(&Rig::portable(), |_| ()).unwrap();
    let mut one_multiprocessor = Rig::new();
    one_multiprocessor.library = rig.library.limited_to(1);
    narrow.check::<f16>(&one_multiprocessor, |_| ()).unwrap();
}

#[test]
fn a_bad_position_or_page_is_a_failed_check() {
    let rig = Rig::new();
    let case = |positions| Attention { heads: [1, 1, 64], positions, slots: 16, most_pages: Some(40) };
    let error = case(&[640]).check::<bf16>(&rig, |_| ()).unwrap_err().to_string();
    assert!(error.contains("has the position 640, and the cache or `cos` has room for 640"), "{error}");
    for (entry, page) in [(0, 40), (35, -1), (39, 77)] {
        let error = case(&[624]).check::<bf16>(&rig, |table| table[entry] = page).unwrap_err().to_string();
        assert!(error.contains(&format!("names page {page}, and there are 40")), "{error}");
    }
}

#[test]
fn a_bad_epsilon_is_refused_for_any_number_of_tokens() {
    let rig = Rig::new();
    for tokens in [0, 1, 9] {
        let [x, weight, mut y] = [tokens, 64, tokens].map(|rows| rig.poisoned::<bf16, 2>([rows, 64]));
        let args = Args::new().input("x", &x).input("weight", &weight).set("epsilon", -1.0).output("y", &mut y);
        let error = rig.library.call(&rig.stream, "decode_linear", args).unwrap_err().to_string();
        assert!(error.contains("decode_linear") && error.contains("epsilon"), "{error}");
    }
}
