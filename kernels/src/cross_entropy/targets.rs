//! What the losses share: their options, and the launches that take logits to losses and gradients.

use std::ops::Range;

use mosaic::operator::{Access, Plan, Result, Schema, absent, for_access, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use super::kernels::{self, Options, TOTAL_THREADS};
use crate::elementwise::scale;
use crate::rows::{Config, Operation, configure, skew};

/// Declares the classes' weights under this name, and the other options.
pub(super) fn with_options(schema: Schema, weights: &str, reduction: &str) -> Schema {
    let schema = schema
        .types("W", "f32|bf16|f16")
        .input(weights, "W[n]")
        .optional()
        .uncast()
        .keywords()
        .int("ignore_index", -100);
    let schema = schema.choice("reduction", &["none", "mean", "sum"], reduction).float("label_smoothing", 0.0);
    schema.flag("batch_invariant", false)
}

/// Declares a tensor with a number for each row, or with one for all if they are reduced.
pub(super) fn with_loss(schema: Schema, declare: fn(Schema, &str, &str) -> Schema, name: &str) -> Schema {
    declare(schema, name, "f32[...]").when("reduction == none").or("f32[]")
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reduced {
    No,
    Mean,
    Sum,
}

#[derive(Clone, Copy)]
pub(super) struct Targets<'a, I> {
    labels: View<'a, I>,
    /// Of the classes. They may be empty.
    weights: View<'a, f32>,
    ignored: i64,
    smoothing: f32,
    reduced: Reduced,
    is_batch_invariant: bool,
}

impl<'a, I: Int> Targets<'a, I> {
    /// With no options.
    pub fn plain(labels: View<'a, I>) -> Result<Self> {
        Ok(Self {
            labels,
            weights: absent()?,
            ignored: -1,
            smoothing: 0.0,
            reduced: Reduced::No,
            is_batch_invariant: false,
        })
    }

    /// Those of a call whose schema is [`with_options`].
    pub fn of(plan: &'a Plan<'_>, weights: &str) -> Result<Self> {
        let smoothing = plan.get::<f32>("label_smoothing")?;
        if !(0.0..=1.0).contains(&smoothing) {
            return Err(plan
                .check()
                .bad_value("label_smoothing", format_args!("is {smoothing}, and must be from 0 to 1")));
        }
        let mut converted = plan.scratch::<f32, 1>([if plan.has(weights)? { plan.size("n")? } else { 0 }])?;
        if !converted.is_empty() {
            for_type!(plan.dtype("W")?, W in [f32, bf16, f16] => {
                scale::<W, f32>(plan, plan.input(weights)?, [absent()?; 2], converted.as_view_mut().with_rank()?)
            })?;
        }
        let reduced = match plan.get::<String>("reduction")?.as_str() {
            "mean" => Reduced::Mean,
            "sum" => Reduced::Sum,
            _ => Reduced::No,
        };
        let (ignored, is_batch_invariant) = (plan.get("ignore_index")?, plan.get("batch_invariant")?);
        let (labels, weights) = (plan.input("labels")?, converted.into_shared());
        Ok(Self { labels, weights, ignored, smoothing, reduced, is_batch_invariant })
    }

    /// Those of some rows.
    pub fn part(self, rows: Range<usize>) -> Result<Self> {
        Ok(Self { labels: self.labels.slice(0, rows)?, ..self })
    }

    /// The cotangent of each row's loss, but for a mean's divisor.
    pub fn slopes(self, cotangent: View<'a, f32>) -> Result<View<'a, f32>> {
        Ok(if self.reduced == Reduced::No { cotangent } else { cotangent.broadcast(0, self.labels.len())? })
    }

    /// What a mean divides by. It is empty for the other reductions.
    pub fn divisor(self, plan: &'a Plan<'_>) -> Result<View<'a, f32>> {
        if self.reduced != Reduced::Mean {
            return absent();
        }
        let mut divisor = plan.scratch([1])?;
        self.add_up(plan, absent()?, (plan.scratch([0])?, divisor.as_view_mut()))?;
        Ok(divisor.into_shared())
    }

    /// Has `write` give the rows' losses, and reduces those to `result`.
    pub fn reduced(
        self,
        plan: &Plan<'_>,
        result: ViewMut<'_, f32>,
        write: impl FnOnce(ViewMut<'_, f32>) -> Result<()>,
    ) -> Result<()> {
        if self.reduced == Reduced::No {
            return write(result);
        }
        let mut losses = plan.scratch([self.labels.len()])?;
        write(losses.as_view_mut())?;
        self.add_up(plan, losses.into_shared(), (result, plan.scratch([0])?))
    }

    fn add_up(self, plan: &Plan<'_>, losses: View<'_, f32>, sums: (ViewMut<'_, f32>, ViewMut<'_, f32>)) -> Result<()> {
        let (grid, inputs) =
            (plan.early(Grid::new(1, TOTAL_THREADS)), (losses, self.labels, self.weights, self.ignored));
        plan.launch(kernels::totals::<I>, self.reduced == Reduced::Mean, grid, (inputs, sums))
    }

    fn key(self, config: Config) -> (Config, Options) {
        let options = Options { is_weighted: !self.weights.is_empty(), is_smoothed: self.smoothing > 0.0 };
        (if options.is_smoothed { config.with_more_registers() } else { config }, options)
    }

    pub fn losses<T: Float>(self, plan: &Plan<'_>, logits: View<'_, T, 2>, losses: ViewMut<'_, f32>) -> Result<()> {
        let config = configure(plan, Operation::CrossEntropy, &logits, &[], !self.is_batch_invariant)?;
        let arguments = (logits, (self.labels, self.weights, self.ignored, self.smoothing), losses);
        let grid = plan.early(config.grid(logits.shape()[0]));
        for_access!(config.access, L => plan.launch(kernels::losses::<T, I, L>, self.key(config), grid, arguments))
    }

    /// The arguments are those of [`kernels::gradients`].
    pub fn gradients<T: Float>(
        self,
        plan: &Plan<'_>,
        (logits, factors): (View<'_, T, 2>, [View<'_, f32>; 2]),
        results: (ViewMut<'_, f32>, ViewMut<'_, T, 2>),
    ) -> Result<()> {
        let can_skew = !self.is_batch_invariant && skew(&logits) == skew(&results.1);
        let config = configure(plan, Operation::CrossEntropyGradient, &logits, &[Access::of(&results.1)], can_skew)?;
        let arguments = ((logits, factors), (self.labels, self.weights, self.ignored, self.smoothing), results);
        let grid = plan.early(config.grid(logits.shape()[0]));
        for_access!(config.access, L => plan.launch(kernels::gradients::<T, I, L>, self.key(config), grid, arguments))
    }
}
