//! fp8 operands with their scales, in the few forms that the kernels take.

use mosaic::operator::{Operand, Plan, Result};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View};

use super::BLOCK;
use super::quantize::in_blocks;
use crate::grouped::in_lines;

/// What a scale of the weights serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scaling {
    /// 128×128 elements. The scales are groups × blocks of rows × blocks of K.
    Blocks,
    /// A row. They are groups × 1 × rows.
    Rows,
    /// 1×128 elements. They are groups × rows × blocks of K.
    RowBlocks,
}

/// A matrix with a scale for each row and block of K. Coarser scales are repeated.
#[derive(Clone, Copy)]
pub(crate) struct ScaledRows<'a, A: Storable> {
    pub values: View<'a, A, 2>,
    pub scales: View<'a, f32, 2>,
}

/// A matrix for each group.
#[derive(Clone, Copy)]
pub(crate) struct ScaledWeights<'a> {
    pub values: View<'a, f8e4m3, 3>,
    pub scales: View<'a, f32, 3>,
    pub scaling: Scaling,
}

/// The shape of the argument `values`, and its scales, which have as many axes or one element.
fn arguments<'a>(plan: &'a Plan<'_>, values: &str, scales: &str) -> Result<(Vec<usize>, Operand<'a>)> {
    let (Some(of_values), Some(of_scales)) = (plan.tensor(values)?, plan.tensor(scales)?) else {
        return Err(plan.check().bad_value(scales, "must be given"));
    };
    let (rank, shape) = (of_values.shape().len(), of_scales.shape());
    if shape.len() > rank || shape.len() < rank && shape.iter().any(|&size| size != 1) {
        return Err(plan.check().bad_shape(scales, shape, format_args!("{rank} axes like `{values}`, or one element")));
    }
    Ok((of_values.shape().to_vec(), of_scales))
}

/// The scales, repeated to `shape`. That is the shape of their tensor, with blocks along K and perhaps along the rows.
fn repeated<'a>(
    plan: &Plan<'_>,
    name: &str,
    scales: &Operand<'a>,
    shape: &[usize],
    rows: usize,
) -> Result<Operand<'a>> {
    scales.broadcast_to(shape).map_err(|_| {
        let (blocks, columns) = (rows.div_ceil(BLOCK), shape[shape.len() - 1]);
        let expected =
            format_args!("1, {blocks} or {rows} rows and 1 or {columns} columns, for each matrix or for all");
        plan.check().bad_shape(name, scales.shape(), expected)
    })
}

impl<'a, A: Storable> ScaledRows<'a, A> {
    /// The arguments `x` and `x_scales`.
    pub fn given(plan: &'a Plan<'_>) -> Result<Self> {
        let ((mut shape, scales), values) = (arguments(plan, "x", "x_scales")?, plan.input::<A, 2>("x")?);
        let (last, blocks) = (shape.len() - 1, values.shape()[1].div_ceil(BLOCK));
        let rows = if last > 0 { shape[last - 1] } else { 1 };
        shape[last] = blocks;
        if rows <= BLOCK || scales.shape().iter().rev().nth(1) != Some(&rows.div_ceil(BLOCK)) {
            return Ok(Self { values, scales: plan.merged(&repeated(plan, "x_scales", &scales, &shape, rows)?)? });
        }
        // Each row gets a copy of its square blocks' scales.
        shape[last - 1] = rows.div_ceil(BLOCK);
        let coarse = plan.merged::<f32, 3>(&repeated(plan, "x_scales", &scales, &shape, rows)?)?;
        let [batch, bands, _] = coarse.shape();
        let mut fine = plan.scratch([batch, bands, BLOCK, blocks])?;
        plan.copy(&mut fine, &coarse.insert_axis::<4>(2)?.broadcast(2, BLOCK)?)?;
        let fine = fine.into_shared().reshape([batch, bands * BLOCK, blocks])?.slice(1, ..rows)?;
        Ok(Self { values, scales: plan.merged(&fine.into())? })
    }
}

impl<'a> ScaledRows<'a, f8e4m3> {
    /// In blocks of 1×128.
    pub fn quantize<T: Float>(plan: &'a Plan<'_>, x: View<'_, T, 2>) -> Result<Self> {
        let [rows, columns] = x.shape();
        let (mut values, mut scales) = (in_lines(plan, x.shape())?, plan.scratch([rows, columns.div_ceil(BLOCK)])?);
        in_blocks(plan, false, x.with_rank()?, values.as_view_mut().with_rank()?, scales.as_view_mut().with_rank()?)?;
        Ok(Self { values: values.into_shared(), scales: scales.into_shared() })
    }
}

impl<'a> ScaledWeights<'a> {
    /// The arguments of these names.
    pub fn given(plan: &'a Plan<'_>, values: &str, name: &str) -> Result<Self> {
        let ((mut shape, scales), values) = (arguments(plan, values, name)?, plan.input::<f8e4m3, 3>(values)?);
        let ([_, rows, columns], last) = (values.shape(), shape.len() - 1);
        let (scaling, own) = match *scales.shape() {
            [.., own_rows, 1] if own_rows == rows && rows != 1 => (Scaling::Rows, [rows, 1]),
            [.., own_rows, _] if own_rows == rows && rows != 1 => (Scaling::RowBlocks, [rows, columns.div_ceil(BLOCK)]),
            _ => (Scaling::Blocks, [rows, columns].map(|size| size.div_ceil(BLOCK))),
        };
        shape[last - 1..].copy_from_slice(&own);
        let scales = plan.merged::<f32, 3>(&repeated(plan, name, &scales, &shape, rows)?)?;
        Ok(Self { values, scales: if scaling == Scaling::Rows { scales.permute([0, 2, 1])? } else { scales }, scaling })
    }

    /// In blocks of 128×128.
    pub fn quantize<T: Float>(plan: &'a Plan<'_>, weights: View<'_, T, 3>) -> Result<Self> {
        let [groups, rows, columns] = weights.shape();
        let mut values = in_lines(plan, weights.shape())?;
        let mut scales = plan.scratch([groups, rows.div_ceil(BLOCK), columns.div_ceil(BLOCK)])?;
        in_blocks(plan, true, weights, values.as_view_mut(), scales.as_view_mut())?;
        Ok(Self { values: values.into_shared(), scales: scales.into_shared(), scaling: Scaling::Blocks })
    }
}
