//! A transformer's gated feed-forward layer, whose elementwise work runs inside its products.

use std::sync::LazyLock;

use mosaic::operator::{Autocast, Operator, Plan, Schema, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, ViewMut};

use crate::activation::Activation;
use crate::gemm::{Extras, Mode, gated, matmul};
use crate::{Half, Result};

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&GATED_MLP, &GATED_MLP_BACKWARD];

const DOC: &str = "`(activation(x @ gate_weight.T) * (x @ up_weight.T)) @ down_weight.T + residual`.

The default is SwiGLU, as in Llama, and a GELU makes it GeGLU.";
const HIDDEN: &str = "T[..., hidden]";

static GATED_MLP: LazyLock<Operator> = LazyLock::new(|| {
    let schema = with_options(inputs("gated_mlp", DOC))
        .input("residual", "T[..., n]")
        .optional()
        .gradient_is("d_y")
        .result("y", "T[..., n]")
        .saved("gate", HIDDEN)
        .saved("up", HIDDEN)
        .saved("gated", HIDDEN)
        .saved_for("down_weight")
        .autocast(Autocast::Lower)
        .parallel_if("hidden", "!residual")
        .backward("gated_mlp_backward");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => forward::<T>(plan)))
});

static GATED_MLP_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = inputs("gated_mlp_backward", "The gradients of `gated_mlp`.").input("d_y", "T[..., n]");
    let schema = with_options(schema.input("gate", HIDDEN).input("up", HIDDEN).input("gated", HIDDEN).optional())
        .gradient_of("x", "T[..., k]")
        .gradient_of("gate_weight", "T[hidden, k]")
        .gradient_of("up_weight", "T[hidden, k]")
        .gradient_of("down_weight", "T[n, hidden]")
        .parallel("hidden");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => backward::<T>(plan)))
});

fn inputs(name: &str, doc: &str) -> Schema {
    let schema = Schema::new(name, doc).types("T", "bf16|f16").input("x", "T[..., k]").parallel("...");
    schema.input("gate_weight", "T[hidden, k]").input("up_weight", "T[hidden, k]").input("down_weight", "T[n, hidden]")
}

fn with_options(schema: Schema) -> Schema {
    schema.keywords().choice("activation", &Activation::NAMES, "silu").flag("batch_invariant", false)
}

fn activation(plan: &Plan<'_>) -> Result<Activation> {
    Ok(Activation::of(plan)?.unwrap_or(Activation::Silu))
}

/// Temporary memory with a row for each token, and a column for each hidden unit.
fn hidden<'a, T: Half>(plan: &'a Plan<'_>) -> Result<ViewMut<'a, T, 2>> {
    plan.scratch([plan.size("...")?, plan.size("hidden")?])
}

fn forward<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let (mode, weights) = (Mode::of(plan)?, [plan.input("gate_weight")?, plan.input("up_weight")?]);
    let mut gated = if plan.has("gated")? { plan.output("gated")? } else { hidden::<T>(plan)? };
    let saved = [plan.output("gate")?, plan.output("up")?];
    gated::forward(plan, (activation(plan)?, mode), (plan.input("x")?, weights), saved, gated.as_view_mut())?;
    let extras = Extras { residual: plan.input::<T, 2>("residual")?.with_rank()?, ..Extras::none(mode)? };
    matmul(plan, extras, [gated.into_shared(), plan.input("down_weight")?.transpose()], plan.output("y")?)
}

fn backward<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let (x, d_y, mode) = (plan.input::<T, 2>("x")?, plan.input::<T, 2>("d_y")?, Mode::of(plan)?);
    if plan.has("d_down_weight")? && !plan.has("gated")? {
        return Err(plan.check().bad_value("gated", "must be given, for the gradient of `down_weight`"));
    }
    let (mut d_gate, mut d_up, plain) = (hidden::<T>(plan)?, hidden::<T>(plan)?, Extras::<T>::none(Mode::default())?);
    let inputs = ([d_y, plan.input("down_weight")?], [plan.input("gate")?, plan.input("up")?]);
    gated::backward(plan, (activation(plan)?, mode), inputs, [d_gate.as_view_mut(), d_up.as_view_mut()])?;
    let (d_gate, d_up, mut d_x) = (d_gate.as_view(), d_up.as_view(), plan.output::<T, 2>("d_x")?);
    matmul(plan, Extras::none(mode)?, [d_gate, plan.input("gate_weight")?], d_x.as_view_mut())?;
    matmul(plan, Extras::none(Mode { adds: true, ..mode })?, [d_up, plan.input("up_weight")?], d_x)?;
    matmul(plan, plain, [d_gate.transpose(), x], plan.output("d_gate_weight")?)?;
    matmul(plan, plain, [d_up.transpose(), x], plan.output("d_up_weight")?)?;
    matmul(plan, plain, [d_y.transpose(), plan.input("gated")?], plan.output("d_down_weight")?)
}
