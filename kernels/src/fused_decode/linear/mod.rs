//! Products of a few tokens, with the norm before them and the gate or the residual after them.

mod kernel;

use std::sync::LazyLock;

use mosaic::operator::{Access, Args, Autocast, Operator, Plan, Schema, absent, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use self::kernel::{Config, decode_linear};
use super::tuning::{MOST_TOKENS, PREFETCH_BYTES, TILINGS, Tiling};
use crate::activation::Activation;
use crate::gemm::{Mode, gated};
use crate::linear::LINEAR;
use crate::norms::{RMS_NORM, epsilon};
use crate::{Half, Result};

const OPTIONS: &str = "With `norm_weight`, `x` stands for `rms_norm(x, norm_weight, epsilon=epsilon)`. `constant_weights` \
                       promises that no kernel which may still run writes the weights, so that they can be read early.";

pub(super) static DECODE_LINEAR: LazyLock<Operator> = LazyLock::new(|| {
    let schema = with_input("decode_linear", "`x @ weight.T + bias + residual`, in one kernel for a few tokens.");
    let schema = with_options(schema.input("weight", "T[n, k]").input("bias", "T[n]").optional());
    let schema = schema.input("residual", "T[..., n]").optional().result("y", "T[..., n]");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => linear::<T>(plan)))
});

pub(super) static DECODE_GLU: LazyLock<Operator> = LazyLock::new(|| {
    let doc = "`activation(x @ gate_weight.T) * (x @ up_weight.T)`, in one kernel for a few tokens.";
    let schema = with_input("decode_glu", doc).input("gate_weight", "T[n, k]").input("up_weight", "T[n, k]");
    let schema = with_options(schema).choice("activation", &Activation::NAMES, "silu").result("y", "T[..., n]");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => glu::<T>(plan)))
});

fn with_input(name: &str, doc: &str) -> Schema {
    let schema = Schema::new(name, &format!("{doc}\n\n{OPTIONS}")).types("T", "bf16|f16").input("x", "T[..., k]");
    schema.autocast(Autocast::Lower).parallel("...").parallel("n")
}

fn with_options(schema: Schema) -> Schema {
    schema.keywords().input("norm_weight", "T[k]").optional().float("epsilon", 1e-5).flag("constant_weights", false)
}

fn linear<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let (weight, y) = (plan.input::<T, 2>("weight")?, plan.output::<T, 2>("y")?);
    let (bias, residual) = (plan.input::<T, 1>("bias")?, plan.input::<T, 2>("residual")?);
    if let Some(config) = configure(plan, [weight; 2], None)? {
        return launch(plan, config, [weight; 2], (bias, residual), y);
    }
    let args = Args::new().set("x", normalised::<T>(plan)?).set("weight", weight).set("bias", plan.value("bias")?);
    plan.run(&LINEAR, args.set("residual", plan.has("residual")?.then_some(residual)).set("y", y))
}

fn glu<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let (weights, y) = ([plan.input::<T, 2>("gate_weight")?, plan.input("up_weight")?], plan.output::<T, 2>("y")?);
    let activation = Activation::of(plan)?.unwrap_or(Activation::Silu);
    if let Some(config) = configure(plan, weights, Some(activation))? {
        return launch(plan, config, weights, (absent()?, absent()?), y);
    }
    let unsaved = [plan.scratch([0; 2])?, plan.scratch([0; 2])?];
    gated::forward(plan, (activation, Mode::default()), (normalised(plan)?, weights), unsaved, y)
}

/// `x` after its norm, for a product that cannot apply that.
fn normalised<'a, T: Half>(plan: &'a Plan<'_>) -> Result<View<'a, T, 2>> {
    let x = plan.input::<T, 2>("x")?;
    if !plan.has("norm_weight")? {
        return Ok(x);
    }
    let mut y = plan.scratch::<T, 2>(x.shape())?;
    let args = Args::new().set("x", x).set("weight", plan.value("norm_weight")?).set("epsilon", plan.value("epsilon")?);
    plan.run(&RMS_NORM, args.set("y", y.as_view_mut()))?;
    Ok(y.into_shared())
}

/// The configuration, if one kernel can do it all.
fn configure<T: Half>(
    plan: &Plan<'_>,
    weights: [View<'_, T, 2>; 2],
    gate: Option<Activation>,
) -> Result<Option<Config>> {
    let (tokens, words, has_norm) = (plan.size("...")?, plan.size("k")? / 2, plan.has("norm_weight")?);
    epsilon(plan)?;
    let gains = plan.input::<T, 2>("norm_weight")?;
    let has_vectors = weights.iter().chain([&gains]).all(|it| Access::of(it) == Access::Vectors);
    let is_usual = tokens == 1 && gate.is_none_or(|gate| gate == Activation::Silu && has_norm);
    let fits = (1..=MOST_TOKENS).contains(&tokens) && words > 0 && has_vectors && (is_usual || !plan.is_precompiled());
    let last = TILINGS[TILINGS.len() - 1];
    let best = TILINGS.into_iter().find(|tiling| words <= tiling.step()).unwrap_or(last);
    Ok(fits.then(|| {
        let tiling = plan.choose(best, || Tiling::alternatives(words));
        Config { tiling, tokens: tokens.next_power_of_two(), has_norm, gate, has_steps: words > tiling.step() }
    }))
}

fn launch<T: Half>(
    plan: &Plan<'_>,
    config: Config,
    [first, second]: [View<'_, T, 2>; 2],
    added: (View<'_, T, 1>, View<'_, T, 2>),
    y: ViewMut<'_, T, 2>,
) -> Result<()> {
    let (x, gains) = (plan.aligned(plan.input::<T, 2>("x")?)?, plan.input::<T, 2>("norm_weight")?);
    let words = (x.reinterpret()?, gains.reinterpret()?, [first.reinterpret()?, second.reinterpret()?]);
    let (is_constant, wave) = (plan.get::<bool>("constant_weights")?, plan.multiprocessors() * config.resident());
    let block_bytes = config.tiling.rows * x.shape()[1] * size_of::<T>();
    let blocks = y.shape()[1].div_ceil(config.outputs());
    // A prefetch is always sound, so a block that may not read its own rows early at least brings them closer.
    let for_second_wave = wave.min(PREFETCH_BYTES / block_bytes).min(blocks.saturating_sub(wave));
    let prefetch = [if is_constant { for_second_wave } else { wave }, wave];
    let grid = plan.early(Grid::new(blocks, config.tiling.threads));
    let arguments = (words, added, (epsilon(plan)?, is_constant), prefetch, y);
    plan.launch(decode_linear::<T>, config, grid, arguments)
}
