//! The softmax of each row, and its gradient.

use std::convert::identity;
use std::sync::LazyLock;

use mosaic::operator::{Access, Args, Operator, Plan, Schema, absent, for_access, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut};

use crate::row_gradient::{Kind, row_gradient};
use crate::rows::{Config, Operation, configure, exp, exponentials, skew};
use crate::{Library, Real, Result};

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&SOFTMAX, &SOFTMAX_BACKWARD];

static SOFTMAX: LazyLock<Operator> = LazyLock::new(|| {
    let doc = "The softmax along the last axis. An element of -inf gets 0, also where the whole row is -inf.";
    let schema = Schema::new("softmax", doc)
        .types("T", "bf16|f16|f32")
        .input("x", "T[..., n]")
        .keywords()
        .flag("batch_invariant", false)
        .result("y", "T[..., n]")
        .parallel("...")
        .backward("softmax_backward");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => forward::<T>(plan)))
});

static SOFTMAX_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Schema::new("softmax_backward", "The gradient of `softmax`: `y * (d_y - sum(y * d_y))`.")
        .types("T", "bf16|f16|f32")
        .input("y", "T[..., n]")
        .input("d_y", "T[..., n]")
        .result("d_x", "T[..., n]")
        .parallel("...");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => backward::<T>(plan)))
});

impl Library {
    /// Writes the softmax of each row of `x` to `y`.
    ///
    /// An element of -inf gets 0, also where the whole row is -inf. A row with a NaN or +inf becomes NaNs.
    pub fn softmax<T: Real>(&self, stream: &Stream, x: &impl AsView<T, 2>, y: &mut impl AsViewMut<T, 2>) -> Result<()> {
        self.runner().call(stream, &SOFTMAX, Args::new().input("x", x).output("y", y))
    }
}

fn forward<T: Real>(plan: &Plan<'_>) -> Result<()> {
    let (x, y) = (plan.input::<T, 2>("x")?, plan.output::<T, 2>("y")?);
    // A skewed row is summed in an order that depends on its address.
    let can_skew = !plan.get::<bool>("batch_invariant")? && skew(&x) == skew(&y);
    let config = configure(plan, Operation::Softmax, &x, &[Access::of(&y)], can_skew)?;
    let grid = plan.early(config.grid(x.shape()[0]));
    for_access!(config.access, L => plan.launch(softmax::<T, L>, config, grid, (x, y)))
}

fn backward<T: Real>(plan: &Plan<'_>) -> Result<()> {
    let inputs = [plan.input::<T, 2>("y")?, plan.input("d_y")?, absent()?];
    row_gradient(plan, Kind::Softmax, (inputs, absent()?, [0.0; 2]), plan.output("d_x")?, Vec::new())
}

#[kernel(threads = config.threads(), cluster = config.blocks, resident = config.resident)]
fn softmax<T: Float, L: Layout>(#[comptime] config: Config, x: &Tensor<T, 2, L>, y: &mut Tensor<T, 2, L>) {
    exponentials().both(config, &[x], identity, |part, kept, [max, sum]| {
        let [own_max, weights] = kept();
        part.store(y, weights * (exp(own_max - max) * (sum == 0.0).select(0.0, sum.recip_approx())));
    });
}
