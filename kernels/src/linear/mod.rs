//! A linear layer with an epilogue, and its gradients.

use std::sync::LazyLock;

use mosaic::operator::{Autocast, Operator, Plan, Schema, for_type};
use mosaic::prelude::*;

use crate::activation::Activation;
use crate::gemm::{Extras, Mode, before_epilogue, matmul};
use crate::{Real, Result};

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&LINEAR, &LINEAR_BACKWARD];

pub(crate) static LINEAR: LazyLock<Operator> = LazyLock::new(|| {
    let schema = inputs(
        "linear",
        "`activation(x @ weight.T + bias) + residual`, which sums in float32. `tf32` is as for `gemm`.",
    )
    .input("bias", "T[n]")
    .optional();
    let schema = with_options(schema)
        .input("residual", "T[..., n]")
        .optional()
        .gradient_is("d_y")
        .result("y", "T[..., n]")
        .saved("before_activation", "T[..., n]")
        .when("activation")
        .autocast(Autocast::Lower)
        .parallel_if("k", "!bias & !activation & !residual")
        .backward("linear_backward");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => forward::<T>(plan)))
});

static LINEAR_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = inputs("linear_backward", "The gradients of `linear`.")
        .input("d_y", "T[..., n]")
        .input("before_activation", "T[..., n]")
        .when("activation");
    let schema = with_options(schema)
        .gradient_of("x", "T[..., k]")
        .gradient_of("weight", "T[n, k]")
        .gradient_of("bias", "T[n]")
        .parallel_if("k", "!needs_bias");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => backward::<T>(plan)))
});

fn inputs(name: &str, doc: &str) -> Schema {
    let schema = Schema::new(name, doc).types("T", "bf16|f16|f32").input("x", "T[..., k]").input("weight", "T[n, k]");
    schema.parallel("...").parallel("n")
}

fn with_options(schema: Schema) -> Schema {
    schema
        .keywords()
        .choice("activation", &Activation::NAMES, None)
        .optional()
        .flag("batch_invariant", false)
        .flag("tf32", false)
}

fn forward<T: Real>(plan: &Plan<'_>) -> Result<()> {
    let (x, weight) = (plan.input::<T, 2>("x")?.with_rank()?, plan.input::<T, 2>("weight")?.transpose().with_rank()?);
    let (bias, residual) = (plan.input("bias")?, plan.input::<T, 2>("residual")?.with_rank()?);
    let extras =
        Extras { bias, activation: Activation::of(plan)?, residual, ..Extras::none(Mode::for_type::<T>(plan)?)? };
    let y = plan.output::<T, 2>("y")?.with_rank()?;
    if !plan.has("before_activation")? {
        return extras.multiply(plan, x, weight, y);
    }
    extras.multiply_saving(plan, x, weight, plan.output::<T, 2>("before_activation")?.with_rank()?, y)
}

fn backward<T: Real>(plan: &Plan<'_>) -> Result<()> {
    let slopes = plan.merged::<T, 2>(&before_epilogue::<T>(plan, "d_y")?)?;
    let mode = Mode::for_type::<T>(plan)?;
    matmul::<T, T>(plan, Extras::none(mode)?, [slopes, plan.input("weight")?], plan.output("d_x")?)?;
    matmul::<T, T>(
        plan,
        Extras::none(Mode { is_batch_invariant: false, ..mode })?,
        [slopes.transpose(), plan.input("x")?],
        plan.output("d_weight")?,
    )
}
