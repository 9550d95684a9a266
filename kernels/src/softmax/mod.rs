//! The softmax of each row, and its gradient.

use std::sync::LazyLock;

use mosaic::operator::{Access, Args, Operator, Plan, Schema, for_access, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut};

use crate::rows::plan::Operation;
use crate::rows::{configure, kernels, skew};
use crate::{Library, Real, Result};

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&SOFTMAX, &SOFTMAX_BACKWARD];

static SOFTMAX: LazyLock<Operator> = LazyLock::new(|| {
    let doc = "The softmax along the last axis. An element of -inf gets 0, also where the whole row is -inf.";
    let schema = Schema::new("softmax", doc)
        .types("T", "bf16|f16|f32")
        .input("x", "T[..., n]")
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
    let config = configure(plan, Operation::Softmax, &x, &[Access::of(&y)], skew(&x) == skew(&y))?;
    let grid = plan.early(config.grid(x.shape()[0]));
    for_access!(config.access, L => plan.launch(kernels::softmax::<T, L>, config, grid, (x, y)))
}

fn backward<T: Real>(plan: &Plan<'_>) -> Result<()> {
    let (y, d_y, d_x) = (plan.input::<T, 2>("y")?, plan.input::<T, 2>("d_y")?, plan.output::<T, 2>("d_x")?);
    let ([rows, length], access) = (y.shape(), Access::of(&y).min(Access::of(&d_y)).min(Access::of(&d_x)));
    let columns = length.next_power_of_two().clamp(128, 2048);
    let grid = Grid::new(rows, warpgroup::SIZE);
    for_access!(access, L => plan.launch(softmax_backward::<T, L>, columns, grid, (y, d_y, d_x)))
}

#[kernel(threads = warpgroup::SIZE)]
fn softmax_backward<T: Float, L: Layout>(
    #[comptime] columns: usize,
    y: &Tensor<T, 2, L>,
    d_y: &Tensor<T, 2, L>,
    d_x: &mut Tensor<T, 2, L>,
) {
    let (row, shape) = (block::index(), block::tile([1, columns]));
    let mut products = Tile::<f32>::zeros(shape);
    for column in (0..y.dim(1)).step_by(columns) {
        products += y.load_tile(shape, (row, column)) as f32 * d_y.load_tile(shape, (row, column)) as f32;
    }
    let sum = products.row_sum();
    for column in (0..y.dim(1)).step_by(columns) {
        let centred = d_y.load_tile(shape, (row, column)) as f32 - sum;
        d_x.store_tile((row, column), (y.load_tile(shape, (row, column)) as f32 * centred) as T);
    }
}
