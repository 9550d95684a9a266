//! The cross-entropy loss with PyTorch's options, alone or fused with the linear layer before it.

mod kernels;
mod linear;
mod targets;

use std::sync::LazyLock;

use mosaic::operator::{Operator, Plan, Schema, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut};

use self::targets::{Targets, with_loss, with_options};
use crate::{Library, Real, Result};

const DOC: &str = "`-ln(softmax(row)[label])` for each row along the last axis, in float32.

The options are those of PyTorch's `cross_entropy`, but the default `reduction` is none. A negative label is ignored too.";

pub(crate) static OPERATORS: &[&LazyLock<Operator>] =
    &[&CROSS_ENTROPY, &CROSS_ENTROPY_BACKWARD, &linear::FORWARD, &linear::BACKWARD];

static CROSS_ENTROPY: LazyLock<Operator> = LazyLock::new(|| {
    let schema = with_loss(with_options(inputs("cross_entropy", DOC), "weight", "none"), Schema::result, "losses");
    Operator::new(schema.backward("cross_entropy_backward"), |plan| {
        for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => {
            for_type!(plan.dtype("I")?, I in [i64, i32] => forward::<T, I>(plan))
        })
    })
});

static CROSS_ENTROPY_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema =
        with_loss(inputs("cross_entropy_backward", "The gradient of `cross_entropy`."), Schema::input, "d_losses");
    Operator::new(with_options(schema, "weight", "none").result("d_logits", "T[..., n]"), |plan| {
        for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => {
            for_type!(plan.dtype("I")?, I in [i64, i32] => backward::<T, I>(plan))
        })
    })
});

fn inputs(name: &str, doc: &str) -> Schema {
    let schema = Schema::new(name, doc).types("T", "bf16|f16|f32").types("I", "i64|i32");
    schema.input("logits", "T[..., n]").input("labels", "I[...]").parallel_if("...", "reduction != mean")
}

fn forward<T: Real, I: Int>(plan: &Plan<'_>) -> Result<()> {
    let (targets, logits) = (Targets::<I>::of(plan, "weight")?, plan.input::<T, 2>("logits")?);
    targets.reduced(plan, plan.output("losses")?, |losses| targets.losses(plan, logits, losses))
}

fn backward<T: Real, I: Int>(plan: &Plan<'_>) -> Result<()> {
    let targets = Targets::<I>::of(plan, "weight")?;
    let factors = [targets.slopes(plan.input("d_losses")?)?, targets.divisor(plan)?];
    targets.gradients::<T>(plan, (plan.input("logits")?, factors), (plan.scratch([0])?, plan.output("d_logits")?))
}

impl Library {
    /// Writes `-ln(softmax(row)[label])` for each row of `logits` to `losses`.
    ///
    /// A row whose label is negative is ignored, and gets 0. A label past the last class is a failed check, which the
    /// stream reports.
    pub fn cross_entropy<T: Real, I: Int>(
        &self,
        stream: &Stream,
        logits: &impl AsView<T, 2>,
        labels: &impl AsView<I, 1>,
        losses: &mut impl AsViewMut<f32, 1>,
    ) -> Result<()> {
        let (logits, labels, losses) = (logits.as_view(), labels.as_view(), losses.as_view_mut());
        self.runner().submit(stream, "cross_entropy", |plan| {
            plan.check().shape("labels", labels.shape(), [logits.shape()[0]])?;
            plan.check().shape("losses", losses.shape(), labels.shape())?;
            Targets::plain(labels)?.losses(plan, logits, losses)
        })
    }
}
