//! The end of a quantised linear layer: `activation(sums + bias) + residual`.

use mosaic::operator::{Plan, Result, Schema};
use mosaic::prelude::*;

use crate::activation::Activation;
use crate::gemm::MOST;

/// Which of those a call has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Finish {
    has_bias: bool,
    activation: Option<Activation>,
    has_residual: bool,
}

impl Finish {
    /// Adds the parameters, and the result `y`, whose elements have the type variable `T`.
    pub fn declare(schema: Schema) -> Schema {
        let schema = schema.input("bias", "T[n]").optional().keywords();
        let schema = schema.choice("activation", &Activation::NAMES, None).optional();
        schema.input("residual", "T[..., n]").optional().flag("batch_invariant", false).result("y", "T[..., n]")
    }

    pub fn of(plan: &Plan<'_>) -> Result<Self> {
        Ok(Self { has_bias: plan.has("bias")?, activation: Activation::of(plan)?, has_residual: plan.has("residual")? })
    }

    /// For the sums whose first element is at `(row, column)` of the result.
    pub fn apply<T: Float>(
        self,
        mut sums: Tile<f32>,
        (row, column): (Val<usize>, Val<usize>),
        (bias, residual): (&Tensor<T, 1>, &Tensor<T, 2>),
    ) -> Tile<T> {
        let (shape, zero) = (sums.shape(), T::lit(0.0));
        if self.has_bias {
            sums += bias.load_tile_or(warpgroup::tile([1, shape.sizes()[1]]), column, zero).cast::<f32>();
        }
        sums = self.activation.map_or(sums, |activation| activation.apply(sums));
        if self.has_residual {
            sums += residual.load_tile_or(shape, (row, column), zero).cast::<f32>();
        }
        sums.cast()
    }
}

/// Refuses an operand that TMA's coordinates, of 32 bits, cannot cover.
pub(crate) fn check_extents(plan: &Plan<'_>, name: &str, shape: &[usize]) -> Result<()> {
    match shape.iter().all(|&size| size <= MOST) {
        true => Ok(()),
        false => Err(plan.check().bad_shape(name, shape, format_args!("at most {MOST} along each axis"))),
    }
}
