//! Operations along each row of a matrix.

pub(crate) mod kernels;
mod part;
mod passes;
pub(crate) mod plan;

use mosaic::dsl::{Float, Int};
use mosaic::runtime::{AsView, AsViewMut, Stream, View};

use self::kernels::{cross_entropy, layer_norm, rms_norm};
use self::plan::{Operation, Plan, Problem};
use crate::check::{Access, Check, VECTOR_BYTES, absent, launch_for};
use crate::{Library, Real, Result};

impl Library {
    /// Writes `x / sqrt(mean(x²) + epsilon) * weight` for each row of `x` to `y`.
    pub fn rms_norm<T: Real>(
        &self,
        stream: &Stream,
        x: &impl AsView<T, 2>,
        weight: Option<View<'_, T>>,
        epsilon: f32,
        y: &mut impl AsViewMut<T, 2>,
    ) -> Result<()> {
        let (check, x, y) = (Check("rms_norm"), x.as_view(), y.as_view_mut());
        let [rows, length] = x.shape();
        check.shape("y", y.shape(), x.shape())?;
        let (weight, terms) = (for_columns(check, "weight", weight, length)?, terms(check, epsilon, length)?);
        let plan = self.row_plan(Operation::RmsNorm, &x, &[Access::of(&y), Access::of(&weight)], false)?;
        launch_for!(plan.access, self, rms_norm::<T>(plan), stream, plan.grid(rows), (x, weight, terms, y))
    }

    /// Writes `(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias` for each row of `x` to `y`.
    pub fn layer_norm<T: Real>(
        &self,
        stream: &Stream,
        x: &impl AsView<T, 2>,
        weight: Option<View<'_, T>>,
        bias: Option<View<'_, T>>,
        epsilon: f32,
        y: &mut impl AsViewMut<T, 2>,
    ) -> Result<()> {
        let (check, x, y) = (Check("layer_norm"), x.as_view(), y.as_view_mut());
        let [rows, length] = x.shape();
        check.shape("y", y.shape(), x.shape())?;
        let (weight, bias) = (for_columns(check, "weight", weight, length)?, for_columns(check, "bias", bias, length)?);
        let terms = terms(check, epsilon, length)?;
        let others = [Access::of(&y), Access::of(&weight), Access::of(&bias)];
        let plan = self.row_plan(Operation::LayerNorm, &x, &others, false)?;
        launch_for!(plan.access, self, layer_norm::<T>(plan), stream, plan.grid(rows), (x, weight, bias, terms, y))
    }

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
        let (check, logits) = (Check("cross_entropy"), logits.as_view());
        let (labels, losses, [rows, _]) = (labels.as_view(), losses.as_view_mut(), logits.shape());
        check.shape("labels", labels.shape(), [rows])?;
        check.shape("losses", losses.shape(), [rows])?;
        let plan = self.row_plan(Operation::CrossEntropy, &logits, &[], true)?;
        launch_for!(plan.access, self, cross_entropy::<T, I>(plan), stream, plan.grid(rows), (logits, labels, losses))
    }

    fn row_plan<T: Float>(
        &self,
        operation: Operation,
        x: &View<'_, T, 2>,
        others: &[Access],
        can_skew: bool,
    ) -> Result<Plan> {
        let (length, access) = (x.shape()[1], others.iter().copied().fold(Access::of(x), Access::min));
        let (element_bytes, max_cluster_blocks) =
            (size_of::<T>(), if self.has_clusters() { plan::MOST_BLOCKS } else { 1 });
        let problem = Problem { operation, length, element_bytes, access, can_skew, max_cluster_blocks };
        let best = problem.plan();
        if best.blocks <= plan::PORTABLE_BLOCKS {
            return Ok(best);
        }
        let max_cluster_blocks = self.engine().device().max_cluster_blocks()?.min(plan::MOST_BLOCKS);
        Ok(Problem { max_cluster_blocks, ..problem }.plan())
    }
}

/// A vector with an element for each column, or an empty one in place of none.
fn for_columns<'a, T: Float>(
    check: Check,
    argument: &'static str,
    vector: Option<View<'a, T>>,
    length: usize,
) -> Result<View<'a, T>> {
    vector.map_or_else(absent, |vector| check.shape(argument, vector.shape(), [length]).map(|()| vector))
}

/// `epsilon`, and what turns a row's sum into its mean.
fn terms(check: Check, epsilon: f32, length: usize) -> Result<[f32; 2]> {
    if !(0.0..f32::INFINITY).contains(&epsilon) {
        return Err(check.bad_value("epsilon", format_args!("is {epsilon}, and must be finite and not negative")));
    }
    Ok([epsilon, (length as f32).recip()])
}

/// How far the first row is from being aligned, and how that changes from row to row.
pub(crate) fn skew<T: Float, A>(view: &View<'_, T, 2, A>) -> [usize; 2] {
    [view.address() as usize, (view.strides()[0] as usize).wrapping_mul(size_of::<T>())]
        .map(|bytes| bytes % VECTOR_BYTES)
}

/// The configuration for the rows of `x`, whose other tensors allow `others`.
pub(crate) fn configure<T: Float>(
    plan: &mosaic::operator::Plan<'_>,
    operation: Operation,
    x: &View<'_, T, 2>,
    others: &[Access],
    can_skew: bool,
) -> Result<Plan> {
    let (length, access) = (x.shape()[1], others.iter().copied().fold(Access::of(x), Access::min));
    let (element_bytes, max_cluster_blocks) = (size_of::<T>(), if plan.has_clusters() { plan::MOST_BLOCKS } else { 1 });
    let problem = Problem { operation, length, element_bytes, access, can_skew, max_cluster_blocks };
    let best = problem.plan();
    if best.blocks <= plan::PORTABLE_BLOCKS {
        return Ok(best);
    }
    Ok(Problem { max_cluster_blocks: plan.max_cluster_blocks()?.min(plan::MOST_BLOCKS), ..problem }.plan())
}
