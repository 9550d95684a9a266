//! A linear layer and its loss together, a chunk of rows at a time, so that only one chunk's logits exist.
//!
//! A reduced loss has one cotangent, which only scales the gradients. So the forward pass makes those while it has the
//! logits, and training takes three products, as it does without the fusion. Otherwise the backward pass makes them anew.

use std::sync::LazyLock;

use mosaic::operator::{Autocast, Operator, Plan, Schema, VECTOR_BYTES, absent, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use super::targets::{Targets, with_loss, with_options};
use crate::elementwise::scale;
use crate::gemm::{Extras, Mode, matmul};
use crate::{Half, Real, Result};

const DOC: &str = "`cross_entropy(x @ weight.T, labels)`, which holds the logits of only `chunk` rows at a time.

`class_weight` is `cross_entropy`'s `weight`, and the default `reduction` is the mean.";

pub(super) static FORWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = with_loss(options(inputs("linear_cross_entropy", DOC)), Schema::result, "losses");
    let schema = schema.saved("x_slopes", "f32[..., k]").when(IS_REDUCED).saved_for("x");
    let schema = schema.saved("weight_slopes", "f32[n, k]").when(IS_REDUCED).saved_for("weight");
    Operator::new(
        schema.autocast(Autocast::Lower).backward("linear_cross_entropy_backward"),
        |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => for_type!(plan.dtype("I")?, I in [i64, i32] => forward::<T, I>(plan))),
    )
});

pub(super) static BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = inputs("linear_cross_entropy_backward", "The gradients of `linear_cross_entropy`.");
    let schema = options(with_loss(schema, Schema::input, "d_losses"));
    let schema = schema.input("x_slopes", "f32[..., k]").optional().input("weight_slopes", "f32[n, k]").optional();
    Operator::new(
        schema.gradient_of("x", "T[..., k]").gradient_of("weight", "T[n, k]"),
        |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => for_type!(plan.dtype("I")?, I in [i64, i32] => backward::<T, I>(plan))),
    )
});

const IS_REDUCED: &str = "reduction != none";

fn inputs(name: &str, doc: &str) -> Schema {
    let schema = Schema::new(name, doc).types("T", "bf16|f16").types("I", "i64|i32");
    schema
        .input("x", "T[..., k]")
        .input("weight", "T[n, k]")
        .input("labels", "I[...]")
        .parallel_if("...", "reduction == none")
}

fn options(schema: Schema) -> Schema {
    with_options(schema, "class_weight", "mean").int("chunk", 4096)
}

fn forward<T: Half, I: Int>(plan: &Plan<'_>) -> Result<()> {
    let targets = Targets::<I>::of(plan, "class_weight")?;
    let gradients = (plan.output::<f32, 2>("x_slopes")?, plan.output("weight_slopes")?);
    targets.reduced(plan, plan.output("losses")?, |losses| {
        in_chunks::<T, I, f32>(plan, targets, [absent()?; 2], losses, gradients)
    })
}

fn backward<T: Half, I: Int>(plan: &Plan<'_>) -> Result<()> {
    let targets = Targets::<I>::of(plan, "class_weight")?;
    let (cotangent, divisor) = (plan.input("d_losses")?, targets.divisor(plan)?);
    let (d_x, d_weight) = (plan.output::<T, 2>("d_x")?, plan.output::<T, 2>("d_weight")?);
    let is_made = (d_x.is_empty() || plan.has("x_slopes")?) && (d_weight.is_empty() || plan.has("weight_slopes")?);
    if is_made && plan.get::<String>("reduction")? != "none" {
        return [("x_slopes", d_x), ("weight_slopes", d_weight)]
            .into_iter()
            .filter(|(_, to)| !to.is_empty())
            .try_for_each(|(name, to)| scale::<f32, T>(plan, plan.input(name)?, [cotangent, divisor], to));
    }
    let (factors, mut sums) = ([targets.slopes(cotangent)?, divisor], plan.scratch(d_weight.shape())?);
    in_chunks::<T, I, T>(plan, targets, factors, plan.scratch([0])?, (d_x, sums.as_view_mut()))?;
    scale(plan, sums.into_shared(), [absent()?; 2], d_weight)
}

/// Writes those of the rows' losses and of the two gradients that are not empty. Each row's loss counts its slope over the
/// divisor.
fn in_chunks<T: Half, I: Int, O: Real>(
    plan: &Plan<'_>,
    targets: Targets<'_, I>,
    [slopes, divisor]: [View<'_, f32>; 2],
    mut losses: ViewMut<'_, f32>,
    (mut d_x, mut d_weight): (ViewMut<'_, O, 2>, ViewMut<'_, f32, 2>),
) -> Result<()> {
    let (x, weight) = (plan.aligned(plan.input::<T, 2>("x")?)?, plan.input::<T, 2>("weight")?);
    let ([rows, _], [classes, _], most) = (x.shape(), weight.shape(), plan.get::<usize>("chunk")?);
    if most == 0 {
        return Err(plan.check().bad_value("chunk", "is 0, and must be at least 1"));
    }
    if rows == 0 {
        return plan.fill(&mut d_weight, 0.0);
    }
    let (has_gradients, mode) = (!d_x.is_empty() || !d_weight.is_empty(), Mode::of(plan)?);
    // Chunks of one size, in whole tiles.
    let chunk = rows.div_ceil(rows.div_ceil(most)).next_multiple_of(128).min(most).min(rows);
    let padded = classes.next_multiple_of(8 * VECTOR_BYTES / size_of::<T>());
    let (mut logits, mut d_logits) = (
        plan.scratch::<T, 2>([chunk, padded])?,
        plan.scratch::<T, 2>([if has_gradients { chunk } else { 0 }, padded])?,
    );
    for start in (0..rows).step_by(chunk) {
        let (range, count) = (start..rows.min(start + chunk), chunk.min(rows - start));
        let (x, targets) = (x.slice(0, range.clone())?, targets.part(range.clone())?);
        let mut logits = logits.as_view_mut().slice(0, ..count)?.slice(1, ..classes)?;
        matmul(plan, Extras::none(mode)?, [x, weight.transpose()], logits.as_view_mut())?;
        let losses = part(losses.as_view_mut(), &range)?;
        if !has_gradients {
            targets.losses(plan, logits.into_shared(), losses)?;
            continue;
        }
        let mut d_logits = d_logits.as_view_mut().slice(0, ..count)?.slice(1, ..classes)?;
        targets.gradients(
            plan,
            (logits.into_shared(), [part(slopes, &range)?, divisor]),
            (losses, d_logits.as_view_mut()),
        )?;
        let d_logits = d_logits.into_shared();
        matmul(plan, Extras::none(mode)?, [d_logits, weight], part(d_x.as_view_mut(), &range)?)?;
        let adding = Extras::none(Mode { adds: start > 0, ..Mode::default() })?;
        matmul(plan, adding, [d_logits.transpose(), x], d_weight.as_view_mut())?;
    }
    Ok(())
}

/// These rows of a view, unless it is empty.
fn part<'a, T: Number, const N: usize, A>(
    view: View<'a, T, N, A>,
    rows: &std::ops::Range<usize>,
) -> Result<View<'a, T, N, A>> {
    Ok(if view.is_empty() { view } else { view.slice(0, rows.clone())? })
}
