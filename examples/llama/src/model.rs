//! The forward pass, as calls of the library's operators. With a few tokens, a layer is five launches.

use anyhow::Result;
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, View, ViewMut};
use mosaic_kernels::Args;

use crate::config::Config;
use crate::weights::{Dense, Matrix, Weights};

/// The tokens in a page of the cache.
pub const PAGE: usize = 32;

/// Takes an operator's name and its arguments. It submits the call, or only notes it.
pub type Submit<'a> = dyn FnMut(&str, Args<'_>) -> Result<()> + 'a;

pub struct Model {
    pub config: Config,
    pub weights: Weights,
    /// The cosines and the sines for each position.
    angles: [Buffer<f32, 2>; 2],
    /// The keys and the values. Their axes are the layer with the page, the head, the slot and head_dim.
    caches: [Buffer<bf16, 4>; 2],
    activations: Activations,
}

/// Each has a row for each token.
struct Activations {
    /// The residual stream before attention, and before the MLP.
    hidden: [Buffer<bf16, 2>; 2],
    normed: Buffer<bf16, 2>,
    qkv: Buffer<bf16, 2>,
    rotated: Buffer<bf16, 2>,
    attended: Buffer<bf16, 2>,
    gate_up: Buffer<bf16, 2>,
    gated: Buffer<bf16, 2>,
}

/// The tokens of a pass. One whose position is negative is padding.
#[derive(Clone, Copy)]
pub struct Batch<'a> {
    pub tokens: View<'a, i32>,
    pub positions: View<'a, i32>,
    /// A row for each sequence.
    pub page_table: View<'a, i32, 2>,
    /// For each of those, its length up to the end of its tokens.
    pub lengths: View<'a, i32>,
    pub kind: Pass,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// The tokens are a part of one prompt.
    Prefill,
    /// Each is of another sequence.
    Step,
    /// The same, with caches so long that it pays to spread each over the whole GPU, in two more launches.
    LongStep,
}

/// What a product does besides multiplying.
#[derive(Clone, Copy, Default)]
struct Fused<'a> {
    norm: Option<&'a Dense<1>>,
    bias: Option<&'a Dense<1>>,
    residual: Option<View<'a, bf16, 2>>,
}

struct Products<'a, 'b> {
    submit: &'a mut Submit<'b>,
    epsilon: f64,
    /// For 4-bit weights, whose product has no norm of its own.
    normed: ViewMut<'a, bf16, 2>,
}

fn few_rows<'a>(x: View<'a, bf16, 2>, norm: Option<&'a Dense<1>>, epsilon: f64) -> Args<'a> {
    let args = Args::new().set("x", x).set("norm_weight", norm.map(|norm| norm.values.view()));
    args.set("epsilon", epsilon).set("constant_weights", true)
}

impl Products<'_, '_> {
    fn linear(
        &mut self,
        x: View<'_, bf16, 2>,
        matrix: &Matrix,
        fused: Fused<'_>,
        y: &mut ViewMut<'_, bf16, 2>,
    ) -> Result<()> {
        let (name, args) = match (matrix, fused.norm) {
            (Matrix::Dense(dense), norm) => {
                ("decode_linear", few_rows(x, norm, self.epsilon).input("weight", &dense.values))
            }
            (Matrix::Int4 { packed, scales, .. }, norm) => {
                if let Some(norm) = norm {
                    let args = Args::new().set("x", x).input("weight", &norm.values).set("epsilon", self.epsilon);
                    (self.submit)("rms_norm", args.output("y", &mut self.normed))?;
                }
                let x = if norm.is_some() { self.normed.as_view() } else { x };
                ("linear_int4", Args::new().set("x", x).input("packed", packed).input("scales", scales))
            }
        };
        let args = args.set("bias", fused.bias.map(|bias| bias.values.view())).set("residual", fused.residual);
        (self.submit)(name, args.output("y", y))
    }

    /// The gated unit. `both` is room for its two products.
    fn gate(
        &mut self,
        x: View<'_, bf16, 2>,
        norm: &Dense<1>,
        matrix: &Matrix,
        [both, y]: [&mut ViewMut<'_, bf16, 2>; 2],
    ) -> Result<()> {
        let width = y.shape()[1];
        if let Matrix::Dense(dense) = matrix {
            let (gate, up) = dense.values.view().split_at(0, width)?;
            let args = few_rows(x, Some(norm), self.epsilon).set("gate_weight", gate).set("up_weight", up);
            return (self.submit)("decode_glu", args.output("y", y));
        }
        self.linear(x, matrix, Fused { norm: Some(norm), ..Fused::default() }, both)?;
        let (gate, up) = both.as_view().split_at(1, width)?;
        (self.submit)("swiglu", Args::new().set("gate", gate).set("up", up).output("y", y))
    }
}

/// Tokens × heads × head_dim, as a batch of one sequence whose heads come first.
fn by_head<A>(tokens: View<'_, bf16, 3, A>) -> Result<View<'_, bf16, 4, A>> {
    Ok(tokens.permute([1, 0, 2])?.with_rank()?)
}

/// The same, as a batch of sequences with one token each.
fn alone<A>(tokens: View<'_, bf16, 3, A>) -> Result<View<'_, bf16, 4, A>> {
    Ok(tokens.insert_axis(2)?)
}

/// Adds the tokens to one layer's cache, and attends to that. `rotated` is room for the queries.
fn attend(
    submit: &mut Submit<'_>,
    batch: Batch<'_>,
    (qkv, [cos, sin]): (View<'_, bf16, 2>, &[Buffer<f32, 2>; 2]),
    [mut keys, mut values]: [ViewMut<'_, bf16, 4>; 2],
    [rotated, out]: [ViewMut<'_, bf16, 2>; 2],
) -> Result<()> {
    let ([tokens, width], [_, kv_heads, _, head_dim]) = (out.shape(), keys.shape());
    let heads = width / head_dim;
    let (q, kv) = qkv.reshape([tokens, heads + 2 * kv_heads, head_dim])?.split_at(1, heads)?;
    let ((k, v), out) = (kv.split_at(1, kv_heads)?, out.reshape(q.shape())?);
    let cache =
        Args::new().output("k_cache", &mut keys).output("v_cache", &mut values).set("page_table", batch.page_table);
    let append = cache.input("cos", cos).input("sin", sin).set("positions", batch.positions);
    if batch.kind == Pass::Step {
        // The step before has ended by now, since `embedding` waits for it before it lets any kernel start.
        let args = append.set("q", q).set("k", k).set("v", v).set("constant_cache", true);
        return submit("decode_rope_attention", args.set("out", out));
    }
    if batch.kind == Pass::LongStep {
        let mut rotated = rotated.reshape(q.shape())?;
        let args = append.set("q", alone(q)?).set("k", alone(k)?).set("v", alone(v)?);
        let args = args.set("positions", batch.positions.insert_axis::<2>(1)?);
        submit("rope_append", args.set("y", alone(rotated.as_view_mut())?))?;
        let args = Args::new().input("q", &rotated).input("k", &keys).input("v", &values).set("lengths", batch.lengths);
        return submit("decode_attention", args.set("page_table", batch.page_table).set("out", out));
    }
    let mut rotated = by_head(rotated.reshape(q.shape())?)?;
    submit(
        "rope_append",
        append.set("q", by_head(q)?).set("k", by_head(k)?).set("v", by_head(v)?).output("y", &mut rotated),
    )?;
    let args = Args::new().input("q", &rotated).input("k", &keys).input("v", &values).set("causal", true);
    submit(
        "attention",
        args.set("page_table", batch.page_table).set("key_lengths", batch.lengths).set("output", by_head(out)?),
    )
}

impl Model {
    /// A model with a cache of so many pages, for passes of at most so many tokens.
    pub fn new(stream: &Stream, config: Config, weights: Weights, [pages, tokens]: [usize; 2]) -> Result<Self> {
        let (frequencies, positions) = (config.frequencies()?, config.context().min(pages * PAGE));
        let table = |of: fn(f64) -> f64| {
            let row = |position: usize| frequencies.iter().map(move |frequency| of(position as f64 * frequency) as f32);
            stream.upload(&Vec::from_iter((0..positions).flat_map(row)))?.reshape([positions, frequencies.len()])
        };
        let cache = || stream.zeros([config.num_hidden_layers * pages, config.kv_heads(), PAGE, config.head_dim()]);
        let (rows, queries) =
            (|width: usize| stream.zeros([tokens, width]), config.num_attention_heads * config.head_dim());
        let activations = Activations {
            hidden: [rows(config.hidden_size)?, rows(config.hidden_size)?],
            normed: rows(config.hidden_size)?,
            qkv: rows(queries + 2 * config.kv_heads() * config.head_dim())?,
            rotated: rows(queries)?,
            attended: rows(queries)?,
            gate_up: rows(2 * config.intermediate_size)?,
            gated: rows(config.intermediate_size)?,
        };
        Ok(Self {
            angles: [table(f64::cos)?, table(f64::sin)?],
            caches: [cache()?, cache()?],
            activations,
            config,
            weights,
        })
    }

    /// The most tokens of one sequence.
    pub fn context(&self) -> usize {
        self.angles[0].shape()[0]
    }

    /// Runs the batch through all layers. `logits` gets those of as many of the last tokens as it has rows.
    pub fn forward(
        &mut self,
        submit: &mut Submit<'_>,
        batch: Batch<'_>,
        logits: Option<ViewMut<'_, bf16, 2>>,
    ) -> Result<()> {
        let Self { config, weights, angles, caches: [keys, values], activations } = self;
        let Activations { hidden: [before, between], normed, qkv, rotated, attended, gate_up, gated } = activations;
        let (tokens, pages) = (batch.tokens.len(), keys.shape()[0] / weights.layers.len());
        let [before, between, normed, qkv, rotated, attended, gate_up, gated] =
            [before, between, normed, qkv, rotated, attended, gate_up, gated]
                .map(|all| all.view_mut().slice(0, ..tokens));
        let [mut before, mut between, mut qkv, mut rotated, mut attended, mut gate_up, mut gated] =
            [before?, between?, qkv?, rotated?, attended?, gate_up?, gated?];

        submit(
            "embedding",
            Args::new().set("ids", batch.tokens).input("weight", &weights.embedding.values).output("y", &mut before),
        )?;
        let mut products = Products { submit, epsilon: config.rms_norm_eps, normed: normed? };
        for (index, layer) in weights.layers.iter().enumerate() {
            let fused = Fused { norm: Some(&layer.attention_norm), bias: layer.qkv_bias.as_ref(), residual: None };
            products.linear(before.as_view(), &layer.qkv, fused, &mut qkv)?;
            let own = index * pages..(index + 1) * pages;
            let cache = [keys.view_mut().slice(0, own.clone())?, values.view_mut().slice(0, own)?];
            attend(
                products.submit,
                batch,
                (qkv.as_view(), angles),
                cache,
                [rotated.as_view_mut(), attended.as_view_mut()],
            )?;
            let fused = Fused { residual: Some(before.as_view()), ..Fused::default() };
            products.linear(attended.as_view(), &layer.out, fused, &mut between)?;

            products.gate(between.as_view(), &layer.mlp_norm, &layer.gate_up, [&mut gate_up, &mut gated])?;
            let fused = Fused { residual: Some(between.as_view()), ..Fused::default() };
            products.linear(gated.as_view(), &layer.down, fused, &mut before)?;
        }

        let Some(logits) = logits else { return Ok(()) };
        let last = before.as_view().slice(0, tokens - logits.shape()[0]..)?;
        let args = few_rows(last, Some(&weights.norm), config.rms_norm_eps).input("weight", weights.head());
        (products.submit)("decode_linear", args.set("y", logits))
    }
}
