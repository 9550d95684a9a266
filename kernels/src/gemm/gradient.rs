//! The gradients of `gemm`.

use std::sync::LazyLock;

use mosaic::DType;
use mosaic::operator::{Operand, Operator, Plan, Schema, absent, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{View, ViewMut};

use super::{Extras, Mode};
use crate::activation::Activation;
use crate::column_sums::tall_column_sums;
use crate::elementwise::{activate_backward, scale};
use crate::{Real, Result};

pub(super) static GEMM_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Schema::new("gemm_backward", "The gradients of `gemm`, if it has neither 8-bit operands nor scales.")
        .types("T", "bf16|f16|f32")
        .types("O", "bf16|f16|f32")
        .input("a", "T[*a_batch, m, k]")
        .input("b", "T[*b_batch, k, n]")
        .input("d_c", "O[..., m, n]")
        .input("before_activation", "O[..., m, n]")
        .when("activation")
        .keywords()
        .input("a_scale", "f32[*rows]")
        .optional()
        .input("b_scale", "f32[*columns]")
        .optional()
        .choice("activation", &Activation::NAMES, None)
        .optional()
        .flag("batch_invariant", false)
        .flag("tf32", false)
        .gradient_of("a", "T[*a_batch, m, k]")
        .gradient_of("b", "T[*b_batch, k, n]")
        .gradient_of("bias", "O[n]")
        .parallel("m")
        .parallel("n")
        .parallel_if("k", "!needs_bias");
    Operator::new(schema, |plan| {
        for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => {
            for_type!(plan.dtype("O")?, O in [bf16, f16, f32] => gradients::<T, O>(plan))
        })
    })
});

/// The gradient of what a call's activation is applied to, or else the cotangent itself. It also gives the bias's.
pub(crate) fn before_epilogue<'a, O: Real>(plan: &'a Plan<'_>, cotangent: &str) -> Result<Operand<'a>> {
    let mut slopes = given(plan, cotangent)?;
    if let Some(activation) = Activation::of(plan)? {
        let (inputs, made) =
            ([plan.input("before_activation")?, plan.input(cotangent)?], like(plan, &slopes, O::DTYPE)?);
        activate_backward::<O>(plan, activation, inputs, rows_of(&made)?)?;
        slopes = made;
    }
    if plan.has("d_bias")? {
        tall_column_sums::<O>(plan, plan.merged(&slopes)?, plan.output("d_bias")?)?;
    }
    Ok(slopes)
}

fn given<'a>(plan: &'a Plan<'_>, name: &str) -> Result<Operand<'a>> {
    plan.tensor(name)?.ok_or_else(|| plan.check().bad_value(name, "must be given"))
}

fn like<'a>(plan: &'a Plan<'_>, tensor: &Operand<'_>, dtype: DType) -> Result<Operand<'a>> {
    plan.scratch_of(dtype, tensor.shape())
}

/// A dense tensor, as a matrix.
fn rows_of<'a, T: Real>(dense: &Operand<'a>) -> Result<ViewMut<'a, T, 2>> {
    dense.with_rank(2).unwrap_or_else(|| dense.clone()).view_mut()
}

fn gradients<T: Real, O: Real>(plan: &Plan<'_>) -> Result<()> {
    for name in ["a_scale", "b_scale"] {
        if plan.has(name)? {
            return Err(plan.check().bad_value(name, "is given, and a product with scales has no gradient"));
        }
    }
    let mut slopes = before_epilogue::<O>(plan, "d_c")?;
    if O::DTYPE != T::DTYPE {
        let rounded = like(plan, &slopes, T::DTYPE)?;
        scale::<O, T>(plan, plan.merged(&slopes)?, [absent()?; 2], rows_of(&rounded)?)?;
        slopes = rounded;
    }
    let batch = &slopes.shape()[..slopes.shape().len() - 2];
    let whole = |name: &str| {
        let tensor = given(plan, name)?;
        tensor.broadcast_to(&[batch, &tensor.shape()[tensor.shape().len() - 2..]].concat())
    };
    let (a, b, swap) =
        (whole("a")?, whole("b")?, Vec::from_iter((0..batch.len()).chain([batch.len() + 1, batch.len()])));
    let mode = Mode::for_type::<T>(plan)?;
    summed::<T>(plan, mode, [slopes.permute(&swap)?, b.permute(&swap)?], "d_a")?;
    summed::<T>(plan, Mode { is_batch_invariant: false, ..mode }, [a, slopes.clone()], "d_b")
}

/// The result, if it is wanted, becomes `leftᵀ · right`. The axes of the batch that it lacks become part of K.
fn summed<T: Real>(plan: &Plan<'_>, mode: Mode, left_and_right: [Operand<'_>; 2], result: &str) -> Result<()> {
    let Some(own) = plan.tensor(result)? else { return Ok(()) };
    let (shape, mut c) = (left_and_right[0].shape(), plan.output::<T, 3>(result)?);
    let (rank, count) = (shape.len(), c.shape()[0]);
    if shape.contains(&0) || c.is_empty() {
        return plan.fill(&mut c, T::zeroed());
    }
    let is_summed =
        |axis: usize| (axis + own.shape().len()).checked_sub(rank).map_or(1, |at| own.shape()[at]) < shape[axis];
    let (inner, outer): (Vec<_>, Vec<_>) = (0..rank - 2).partition(|&axis| is_summed(axis));
    let order = [&outer[..], &inner, &[rank - 2, rank - 1]].concat();
    let [left, right] =
        left_and_right.each_ref().map(|it| stacked::<T>(plan, &it.permute(&order)?, count, inner.is_empty()));
    Extras::none(mode)?.multiply(plan, left?.permute([0, 2, 1])?, right?, c)
}

/// The rows of a tensor as `count` matrices, which may be its own.
fn stacked<'a, T: Real>(
    plan: &'a Plan<'_>,
    tensor: &Operand<'a>,
    count: usize,
    are_own: bool,
) -> Result<View<'a, T, 3>> {
    if are_own {
        return plan.merged(tensor);
    }
    if let Some(rows) = tensor.with_rank(2).filter(|_| count == 1) {
        return plan.merged(&rows);
    }
    let dense = like(plan, tensor, T::DTYPE)?;
    plan.copy_operand(&dense, tensor)?;
    let rows = rows_of::<T>(&dense)?.into_shared();
    Ok(rows.reshape([count, rows.shape()[0] / count, rows.shape()[1]])?)
}
