//! Calls that between them need every kernel of the pack. `docs/precompiled.md` lists what they cover, and
//! `tests/suite/kernels/precompiled.rs` tries random calls against them.

use mosaic::DType::{self, BF16, F16, F32, I32, I64};
use mosaic::operator::{Args, Operand, Operator, Result, Value};

/// A call of an operator on tensors with no memory. Its results may be left out.
#[derive(Clone, Debug)]
pub struct Call {
    /// The operator's name.
    pub name: &'static str,
    values: Vec<(&'static str, Value<Operand<'static>>)>,
}

impl Call {
    /// One with no arguments yet.
    pub fn new(name: &'static str) -> Self {
        Self { name, values: Vec::new() }
    }

    /// Adds an argument.
    pub fn set(mut self, name: &'static str, value: impl Into<Value<Operand<'static>>>) -> Self {
        self.values.push((name, value.into()));
        self
    }

    /// Adds one tensor under each of these names, which spaces separate.
    pub fn all(self, names: &'static str, tensor: Operand<'static>) -> Self {
        names.split_whitespace().fold(self, |call, name| call.set(name, tensor.clone()))
    }

    /// Its operator and its arguments.
    pub fn parts(&self) -> Result<(&'static Operator, Args<'static>)> {
        let args = self.values.iter().fold(Args::new(), |args, (name, value)| args.set(name, value.clone()));
        Ok((Operator::find(crate::operators(), self.name)?, args))
    }
}

/// A row-major tensor, whose elements are `step` apart.
fn spaced(dtype: DType, shape: &[usize], step: usize) -> Operand<'static> {
    let strides = (1..=shape.len()).map(|next| (step * shape[next..].iter().product::<usize>()) as isize);
    Operand::described(dtype, shape, &strides.collect::<Vec<_>>(), 0)
}

fn dense(dtype: DType, shape: &[usize]) -> Operand<'static> {
    spaced(dtype, shape, 1)
}

/// A matrix that is row-major or column-major, and starts `skew` bytes past a multiple of 16.
fn matrix(dtype: DType, [rows, columns]: [usize; 2], is_row_major: bool, skew: u64) -> Operand<'static> {
    let [down, across] = [rows, columns].map(|size| size.next_multiple_of(8) as isize);
    Operand::described(dtype, &[rows, columns], &if is_row_major { [across, 1] } else { [1, down] }, skew)
}

/// `each!(calls; a in A, b in B => call)` adds the call for every combination.
macro_rules! each {
    ($calls:ident; => $call:expr) => { $calls.push($call) };
    ($calls:ident; $item:pat in $all:expr $(, $items:pat in $alls:expr)* => $call:expr) => {
        for $item in $all { each!($calls; $($items in $alls),* => $call) }
    };
}

const HALVES: [DType; 2] = [BF16, F16];
const INDICES: [DType; 2] = [I32, I64];
const EITHER: [bool; 2] = [false, true];
/// Between a tensor's elements: one that whole vectors can take, and one that they cannot.
const STEPS: [usize; 2] = [1, 2];
const HEAD_DIMS: [usize; 3] = [64, 128, 256];
const ACTIVATIONS: [Option<&str>; 5] = [None, Some("relu"), Some("gelu"), Some("gelu_tanh"), Some("silu")];

/// All of them.
pub fn calls() -> Vec<Call> {
    let mut calls = Vec::new();
    for t in HALVES {
        [products, rows, tokens, attention, decoder_layer].iter().for_each(|family| family(&mut calls, t));
    }
    calls
}

fn products(calls: &mut Vec<Call>, t: DType) {
    // A GEMM that is planned for a pack asks for the kernels of every number of rows. TMA cannot store 63 columns.
    let shapes = || [64, 63].into_iter().flat_map(|n| [64, 4096].map(|k| [64, n, k]));
    let gemm = |[m, n, k]: [usize; 3], [a, b]: [bool; 2], skew| {
        Call::new("gemm").set("a", matrix(t, [m, k], a, skew)).set("b", matrix(t, [k, n], b, skew))
    };
    each!(calls; shape in shapes(), a in EITHER, b in EITHER => gemm(shape, [a, b], 0));
    each!(calls; a in EITHER, b in EITHER => gemm([64; 3], [a, b], 2).set("c", matrix(t, [64; 2], false, 2)));
    each!(calls; [m, n, k] in shapes(), a in EITHER, b in EITHER => gemm([m, n, k], [a, b], 0).set("bias", dense(t, &[n])));
    each!(calls; activation in ACTIVATIONS => gemm([64; 3], [true, false], 0).set("activation", activation));
    each!(calls; activation in ACTIVATIONS, width in [4096, 63] =>
        Call::new("gated_mlp").all("x gate_weight up_weight down_weight", dense(t, &[width; 2])).set("activation", activation));
    let gemv = |weights, x| Call::new("gemv").set("weights", weights).set("x", x);
    each!(calls; k in [64, 2048, 4096] => gemv(dense(t, &[64, k]), dense(t, &[k])));
    each!(calls; is_row_major in EITHER => gemv(matrix(t, [64; 2], is_row_major, 2), dense(t, &[64])));
}

fn rows(calls: &mut Vec<Call>, t: DType) {
    let all = || (5..=15).flat_map(|power| STEPS.map(|step| spaced(t, &[4, 1 << power], step)));
    each!(calls; x in all(), name in ["softmax", "rms_norm", "layer_norm"] => Call::new(name).set("x", x.clone()));
    each!(calls; x in all(), name in ["add_rms_norm", "add_layer_norm"] => Call::new(name).all("x residual", x.clone()));
    let loss = |x, i| Call::new("cross_entropy").set("logits", x).set("labels", dense(i, &[4]));
    each!(calls; x in all() => loss(x, I64));
    each!(calls; reduction in ["mean", "sum"] => loss(dense(t, &[4, 64]), I64).set("reduction", reduction));
    let unit = |name, step| Call::new(name).all("gate up", spaced(t, &[4, 64], step));
    each!(calls; step in STEPS => unit("swiglu", step));
    each!(calls; step in STEPS, how in ["none", "tanh"] => unit("geglu", step).set("approximate", how));
    // Leading axes that do not merge go through a copy.
    let apart = |dtype| Operand::described(dtype, &[2, 2, 64], &[256, 64, 1], 0);
    calls.push(Call::new("softmax").set("x", apart(t)));
    each!(calls; i in INDICES => Call::new("embedding").set("ids", apart(i)).set("weight", dense(t, &[8, 64])));
}

fn tokens(calls: &mut Vec<Call>, t: DType) {
    each!(calls; i in INDICES, step in STEPS, n in [64, 1024] =>
        Call::new("embedding").set("ids", dense(i, &[4])).set("weight", spaced(t, &[8, n], step)));
    each!(calls; t in [t, F32], i in INDICES, step in STEPS =>
        Call::new("sample").set("logits", spaced(t, &[4, 64], step)).set("temperature", 0.0).set("out_dtype", i));
    each!(calls; t in [t, F32], i in INDICES =>
        Call::new("sample").set("logits", dense(t, &[1, 1 << 15])).set("temperature", 0.0).set("out_dtype", i));
    let rotation = |name, d: usize, is_interleaved: bool, positions: Option<DType>| {
        let call = Call::new(name).all("cos sin", dense(F32, &[8, d / 2])).set("interleaved", is_interleaved);
        call.set("positions", positions.map(|i| dense(i, &[1, 4])))
    };
    each!(calls; d in HEAD_DIMS, is_interleaved in EITHER, positions in [None, Some(I32)] =>
        rotation("rope", d, is_interleaved, positions).set("x", dense(t, &[1, 2, 4, d])));
    each!(calls; d in HEAD_DIMS, is_interleaved in EITHER, is_paged in EITHER =>
        rotation("rope_append", d, is_interleaved, Some(I32))
            .all("q k v k_cache v_cache", dense(t, &[1, 2, 4, d]))
            .set("page_table", is_paged.then(|| dense(I32, &[1, 1]))));
}

fn attention(calls: &mut Vec<Call>, t: DType) {
    let pages = || dense(I32, &[1, 2]);
    for d in HEAD_DIMS {
        let plain = || Call::new("attention").all("q k v", dense(t, &[1, 2, 256, d]));
        let (starts, lengths) = (|| dense(I32, &[2]), || dense(I32, &[1]));
        calls.extend([plain(), plain().set("causal", true), plain().set("window", 64), plain().set("softcap", 30.0)]);
        calls.extend([plain().all("query_starts key_starts", starts()), plain().set("key_lengths", lengths())]);
        each!(calls; starts in [None, Some(starts())] =>
            plain().set("page_table", pages()).set("key_lengths", lengths()).set("query_starts", starts));
        let decode = |heads| {
            Call::new("decode_attention").set("q", dense(t, &[1, heads, d])).all("k v", dense(t, &[1, 1, 256, d]))
        };
        each!(calls; lengths in [None, Some(lengths())], window in [None, Some(64)] =>
            decode(1).set("lengths", lengths.clone()).set("window", window));
        each!(calls; heads in [1, 16], window in [None, Some(64)] =>
            decode(heads).set("lengths", lengths()).set("page_table", pages()).set("window", window));
    }
}

fn decoder_layer(calls: &mut Vec<Call>, t: DType) {
    let product = |name, weights, k| Call::new(name).set("x", dense(t, &[k])).all(weights, dense(t, &[8, k]));
    let widths = || (10..=14).map(|power| 1 << power);
    each!(calls; k in widths(), norm in [None, Some(dense(t, &[k]))] => product("decode_linear", "weight", k).set("norm_weight", norm));
    each!(calls; k in widths() => product("decode_glu", "gate_weight up_weight", k).set("norm_weight", dense(t, &[k])));
    each!(calls; d in HEAD_DIMS, batch in [32, 1024], heads in [1, 2] =>
        Call::new("decode_rope_attention")
            .set("q", dense(t, &[batch, heads, d]))
            .all("k v", dense(t, &[batch, 1, d]))
            .all("cos sin", dense(F32, &[1024, d / 2]))
            .set("positions", dense(I32, &[batch]))
            .all("k_cache v_cache", dense(t, &[batch, 1, 1024, d])));
}
