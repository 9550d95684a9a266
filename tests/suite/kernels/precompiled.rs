//! The pack's list of calls covers what `docs/precompiled.md` says it does.

use std::collections::{BTreeMap, HashMap, HashSet};

use mosaic::Arch;
use mosaic::DType::{self, BF16, F16, F32, I32, I64};
use mosaic::operator::{Lister, Operand};
use mosaic_kernels::precompiled::{ARCHS, Call, MULTIPROCESSORS, calls};

use crate::hardening::random::{Random, rounds};

/// From 1 to about `2^bits`, and half of the time a multiple of 8.
fn size(random: &mut Random, bits: usize) -> usize {
    let power = random.below(bits + 1);
    (1 + random.below(1 << power)).next_multiple_of(*random.pick(&[1, 8]))
}

fn maybe<T>(random: &mut Random, value: T) -> Option<T> {
    (random.below(2) == 0).then_some(value)
}

fn dense(dtype: DType, shape: &[usize]) -> Operand<'static> {
    let strides: Vec<_> = (1..=shape.len()).map(|next| shape[next..].iter().product::<usize>() as isize).collect();
    Operand::described(dtype, shape, &strides, 0)
}

/// Half are row-major. The others have their axes in any order, with gaps, and start anywhere.
fn tensor(random: &mut Random, dtype: DType, shape: &[usize]) -> Operand<'static> {
    if random.below(2) == 0 {
        return dense(dtype, shape);
    }
    let (mut axes, mut strides): (Vec<_>, _) = ((0..shape.len()).collect(), vec![0; shape.len()]);
    let mut stride = *random.pick(&[1, 1, 1, 3]);
    while !axes.is_empty() {
        let axis = axes.remove(random.below(axes.len()));
        strides[axis] = stride as isize;
        stride *= shape[axis] + random.pick(&[0, 0, 1, 8]);
    }
    Operand::described(dtype, shape, &strides, (random.pick(&[0, 0, 1, 3]) * dtype.size()) as u64)
}

fn product(random: &mut Random, t: DType) -> Call {
    let ([m, n, k], batch) = ([14; 3].map(|bits| size(random, bits)), size(random, 3));
    let activation = *random.pick(&[None, None, None, Some("relu"), Some("gelu"), Some("gelu_tanh"), Some("silu")]);
    let [x, weight, y, bias] =
        [&[batch, m, k][..], &[n, k], &[batch, m, n], &[n]].map(|shape| tensor(random, t, shape));
    let [bias, residual] = [bias, y.clone()].map(|it| maybe(random, it));
    let epilogue = |call: Call| call.set("bias", bias).set("residual", residual.clone()).set("activation", activation);
    match random.below(5) {
        0 => Call::new("gemv").set("weights", weight).set("x", tensor(random, t, &[k])),
        1 => epilogue(Call::new("linear").set("x", x).set("weight", weight).set("y", y)),
        2 => Call::new("gated_mlp")
            .set("x", x)
            .all("gate_weight up_weight", weight)
            .set("down_weight", tensor(random, t, &[k, n])),
        3 => epilogue(Call::new("gemm").set("a", x).set("b", tensor(random, t, &[k, n])).set("c", y)),
        _ => Call::new("gemm").set("a", x).set("b", tensor(random, t, &[batch, k, n])).set("c", y),
    }
}

fn row_operation(random: &mut Random, t: DType) -> Call {
    let shape @ [batch, rows, n] = [3, 10, 18].map(|bits| size(random, bits));
    let ([x, other, y], weight) = ([(); 3].map(|()| tensor(random, t, &shape)), tensor(random, t, &[n]));
    let (weight, index) = (maybe(random, weight), *random.pick(&[I32, I64]));
    match random.below(7) {
        0 => Call::new("softmax").set("x", x).set("y", y),
        1 => Call::new(["rms_norm", "layer_norm"][random.below(2)]).set("x", x).set("weight", weight).set("y", y),
        2 => Call::new(["add_rms_norm", "add_layer_norm"][random.below(2)])
            .set("x", x)
            .set("residual", other)
            .set("weight", weight),
        3 => Call::new(["swiglu", "geglu"][random.below(2)]).set("gate", x).set("up", other).set("y", y),
        4 => Call::new("embedding")
            .set("ids", tensor(random, index, &[batch, rows]))
            .set("weight", tensor(random, t, &[rows, n])),
        5 => {
            let call = Call::new("cross_entropy").set("logits", x).set("labels", tensor(random, I64, &[batch, rows]));
            call.set("reduction", *random.pick(&["none", "mean", "sum"]))
        }
        _ => {
            let logits = if random.below(2) == 0 { x } else { tensor(random, F32, &shape) };
            let call = Call::new("sample").set("logits", logits).set("uniform", tensor(random, F32, &[batch, rows]));
            call.set("top_k", maybe(random, 40)).set("out_dtype", index)
        }
    }
}

fn attention(random: &mut Random, t: DType) -> Call {
    let ([batch, kv_heads, group, queries, keys], d) =
        ([3, 3, 5, 12, 14].map(|bits| size(random, bits)), *random.pick(&[64, 128, 256]));
    let (heads, window, lengths) = (kv_heads * group, maybe(random, 100), dense(I32, &[batch]));
    let (pages, starts) = (dense(I32, &[batch, size(random, 6)]), dense(I32, &[batch + 1]));
    let with_keys =
        |random: &mut Random, name, batch| Call::new(name).all("k v", tensor(random, t, &[batch, kv_heads, keys, d]));
    let prefill = |random: &mut Random, batch| {
        let call = with_keys(random, "attention", batch).set("q", tensor(random, t, &[batch, heads, queries, d]));
        call.set("causal", maybe(random, true)).set("window", window).set("return_log_sum_exp", maybe(random, true))
    };
    let decode = |random: &mut Random| {
        with_keys(random, "decode_attention", batch)
            .set("q", tensor(random, t, &[batch, heads, d]))
            .set("window", window)
    };
    let rotation = |random: &mut Random, name| {
        Call::new(name).all("cos sin", dense(F32, &[queries, d / 2])).set("interleaved", maybe(random, true))
    };
    let ([q, new], positions) =
        ([heads, kv_heads].map(|heads| dense(t, &[batch, heads, queries, d])), dense(I32, &[batch, queries]));
    match random.below(10) {
        0 => prefill(random, batch),
        1 => prefill(random, batch).set("softcap", 50.0),
        2 => prefill(random, 1).all("query_starts key_starts", starts),
        3 => prefill(random, batch).set("key_lengths", lengths).set("page_table", maybe(random, pages)),
        4 => prefill(random, 1).set("key_lengths", lengths).set("page_table", pages).set("query_starts", starts),
        5 => decode(random).set("lengths", maybe(random, lengths)),
        6 => decode(random).set("lengths", lengths).set("page_table", pages),
        7 => rotation(random, "rope").set("x", q).set("positions", maybe(random, positions)),
        8 => {
            let call = rotation(random, "rope_append").set("q", q).all("k v k_cache v_cache", new);
            call.set("positions", positions).set("page_table", maybe(random, pages))
        }
        _ => prefill(random, batch).set("scale", 0.3).set("output", tensor(random, t, &[batch, heads, queries, d])),
    }
}

/// Products of more tokens are those of other operators.
fn decoder_layer(random: &mut Random, t: DType) -> Call {
    let ([n, k, batch, kv_heads, group, slots], d) =
        ([14, 12, 8, 3, 3, 10].map(|bits| size(random, bits)), *random.pick(&[64, 128, 256]));
    let ([x, weight], pages) = ([1, n].map(|rows| dense(t, &[rows, 8 * k])), dense(I32, &[batch, size(random, 6)]));
    let gains = dense(t, &[8 * k]);
    match random.below(3) {
        0 => Call::new("decode_linear").set("x", x).set("weight", weight).set("norm_weight", maybe(random, gains)),
        1 => Call::new("decode_glu").set("x", x).all("gate_weight up_weight", weight).set("norm_weight", gains),
        _ => Call::new("decode_rope_attention")
            .set("q", dense(t, &[batch, kv_heads * group, d]))
            .all("k v", dense(t, &[batch, kv_heads, d]))
            .all("cos sin", dense(F32, &[n, d / 2]))
            .set("positions", dense(I32, &[batch]))
            .all("k_cache v_cache", dense(t, &[batch, kv_heads, slots, d]))
            .set("page_table", maybe(random, pages)),
    }
}

/// Plans calls, and checks that a label always stands for one kernel.
#[derive(Default)]
struct Labels {
    lister: Lister,
    code: HashMap<String, String>,
}

impl Labels {
    fn of(&mut self, call: &Call, card: (Arch, usize)) -> Vec<String> {
        let ((operator, args), mut labels) = (call.parts().unwrap(), Vec::new());
        let listed = self.lister.list(card, operator, args, |label, mlir| {
            let known = self.code.entry(label.to_owned()).or_insert_with(|| mlir.to_owned());
            assert!(known.split("\n#at").next() == mlir.split("\n#at").next(), "two kernels are both {label}");
            labels.push(label.to_owned());
        });
        listed.unwrap_or_else(|error| panic!("{error}, in {call:?}"));
        labels
    }
}

/// Random calls of `family` need only kernels that the pack's calls of these operators do.
fn check(family: fn(&mut Random, DType) -> Call, operators: &str) {
    let (mut labels, mut calls, mut missing) = (Labels::default(), calls(), BTreeMap::new());
    // Copies are among the kernels of `softmax`.
    calls.retain(|call| operators.split(' ').any(|name| call.name.contains(name)) || call.name == "softmax");
    for arch in ARCHS {
        let planned = calls.iter().flat_map(|call| labels.of(call, (arch, MULTIPROCESSORS)));
        let packed: HashSet<_> = planned.collect();
        for (seed, mut random) in rounds(600) {
            let t = *random.pick(&[BF16, F16]);
            let (call, multiprocessors) = (family(&mut random, t), 1 + random.below(190));
            let unpacked = labels.of(&call, (arch, multiprocessors)).into_iter().filter(|it| !packed.contains(it));
            missing.extend(unpacked.map(|label| (label, format!("{} on {arch}, seed {seed}", call.name))));
        }
    }
    let lines: Vec<_> = missing.iter().map(|(label, call)| format!("{call}: {label}")).collect();
    assert!(lines.is_empty(), "the pack lacks {} kernels:\n{}", lines.len(), lines.join("\n"));
}

#[test]
fn the_pack_has_every_product() {
    check(product, "gem gated_mlp glu");
}

#[test]
fn the_pack_has_every_row_operation() {
    check(row_operation, "norm glu embedding cross_entropy sample");
}

#[test]
fn the_pack_has_attention_and_rope() {
    check(attention, "attention rope");
}

#[test]
fn the_pack_has_a_decoder_layer() {
    check(decoder_layer, "decode_linear decode_glu decode_rope");
}
