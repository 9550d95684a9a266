//! fp8 with scales for a tensor, for each row or for each block: the operator that quantises, and a linear layer.

mod quantize;
mod scaled;

use std::sync::LazyLock;

use mosaic::operator::{Operator, Plan, Result, Schema, for_type};
use mosaic::prelude::*;

pub(crate) use self::scaled::{ScaledRows, ScaledWeights, Scaling};
use crate::finish::Finish;
use crate::grouped::Product;

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&LINEAR_FP8, &quantize::QUANTIZE_FP8];

/// The columns of a block, and the rows of a square one.
pub(crate) const BLOCK: usize = 128;

const DOC: &str = "`activation((x * x_scales) @ (weight * weight_scales).T + bias) + residual`, which sums in float32.

The scales' shapes say what each serves: a whole tensor, a row, 1x128 or 128x128 elements. `quantize_fp8` makes them. The
result is bfloat16, unless `out_dtype`, `out`, `bias` or `residual` has another type.";

static LINEAR_FP8: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Finish::declare(declare_operands(Schema::new("linear_fp8", DOC), "..., k", "n, k"));
    Operator::new(
        schema.dtype("out_dtype", "T"),
        |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => linear::<T>(plan)),
    )
});

/// Adds `x` and `weight`, with these axes, their scales, and the result's type variable `T`.
pub(crate) fn declare_operands(schema: Schema, of_x: &str, of_weight: &str) -> Schema {
    let schema = schema.types("A", "f8e4m3|f8e5m2").types("T", "bf16|f16|f32");
    let schema = schema.input("x", &format!("A[{of_x}]")).input("x_scales", "f32[*x_blocks]");
    schema.input("weight", &format!("f8e4m3[{of_weight}]")).input("weight_scales", "f32[*weight_blocks]")
}

/// Runs `product` on those operands.
pub(crate) fn multiply_fp8<T: Float>(plan: &Plan<'_>, product: Product<'_, T>) -> Result<()> {
    let weights = ScaledWeights::given(plan, "weight", "weight_scales")?;
    for_type!(plan.dtype("A")?, A in [f8e4m3, f8e5m2] => product.of_fp8(plan, ScaledRows::<A>::given(plan)?, [weights; 2]))
}

fn linear<T: Float>(plan: &Plan<'_>) -> Result<()> {
    let finish = (Finish::of(plan)?, plan.input("bias")?, plan.input("residual")?);
    let may_split = !plan.get::<bool>("batch_invariant")?;
    multiply_fp8(plan, Product::<T> { finish, may_split, ..Product::plain(None, plan.output("y")?)? })
}
