//! Embedding tables.

mod kernels;

use std::sync::LazyLock;

use mosaic::operator::{Access, Operator, Plan, Result, Schema, VECTOR_BYTES, for_access, for_type};
use mosaic::prelude::*;
use mosaic::runtime::AsViewMut;

use self::kernels::{WARPS, add_tokens, look_up, sort_tokens};
use crate::precompiled::coarse;

const DOC: &str = "The row of `weight` for each of `ids`. The row `padding_idx` gets no gradient.";

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&EMBEDDING, &EMBEDDING_BACKWARD];

static EMBEDDING: LazyLock<Operator> = LazyLock::new(|| {
    let schema = padded(inputs("embedding", DOC)).result("y", "T[..., n]").backward("embedding_backward");
    Operator::new(schema, |plan| {
        for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => {
            for_type!(plan.dtype("I")?, I in [i64, i32] => forward::<T, I>(plan))
        })
    })
});

static EMBEDDING_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = inputs("embedding_backward", "The gradient of `embedding`.").input("d_y", "T[..., n]");
    Operator::new(padded(schema).result("d_weight", "T[rows, n]"), |plan| {
        for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => {
            for_type!(plan.dtype("I")?, I in [i64, i32] => backward::<T, I>(plan))
        })
    })
});

fn inputs(name: &str, doc: &str) -> Schema {
    let schema = Schema::new(name, doc).types("T", "bf16|f16|f32").types("I", "i64|i32");
    schema.input("ids", "I[...]").input("weight", "T[rows, n]").parallel("...").parallel("n")
}

fn padded(schema: Schema) -> Schema {
    schema.keywords().int("padding_idx", None).optional()
}

/// The row that gets no gradient, or -1. A negative `padding_idx` counts from the end.
fn padding(plan: &Plan<'_>) -> Result<i64> {
    let rows = plan.size("rows")? as i64;
    match plan.get::<Option<i64>>("padding_idx")? {
        None => Ok(-1),
        Some(index) if (-rows..rows).contains(&index) => Ok(index.rem_euclid(rows)),
        Some(index) => {
            Err(plan.check().bad_value("padding_idx", format_args!("is {index}, and `weight` has {rows} rows")))
        }
    }
}

/// The columns of a warp, and a grid with a warp for each part of each row.
fn shared_out<T>(plan: &Plan<'_>, [rows, length]: [usize; 2]) -> (usize, Grid) {
    let span = warp::SIZE * VECTOR_BYTES / size_of::<T>();
    let width = if length > 2 * span { 4 * span } else { span };
    (width, plan.early(Grid::new(rows.saturating_mul(length.div_ceil(width)).div_ceil(WARPS), WARPS * warp::SIZE)))
}

fn forward<T: Float, I: Int>(plan: &Plan<'_>) -> Result<()> {
    padding(plan)?;
    let (ids, weight, y) = (plan.input::<I, 1>("ids")?, plan.input::<T, 2>("weight")?, plan.output::<T, 2>("y")?);
    let ((width, grid), access) =
        (shared_out::<T>(plan, y.shape()), coarse(plan, Access::of(&weight).min(Access::of(&y))));
    for_access!(access, L => plan.launch(look_up::<T, I, L>, (width, access), grid, ((ids, weight), y)))
}

fn backward<T: Float, I: Int>(plan: &Plan<'_>) -> Result<()> {
    let (ids, dy, sums) = (plan.input::<I, 1>("ids")?, plan.input::<T, 2>("d_y")?, plan.output::<T, 2>("d_weight")?);
    let rows = sums.shape()[0];
    if ids.len() > i32::MAX as usize {
        return Err(plan
            .check()
            .bad_value("ids", format_args!("has {} elements, and may have {}", ids.len(), i32::MAX)));
    }
    let (mut order, mut starts) = (plan.scratch([ids.len()])?, plan.scratch([rows + 1])?);
    // Every warp reads all the ids, so there are only enough of them to fill the GPU.
    let range = [128, 512, 2048].into_iter().find(|range| rows / range <= 4 * plan.multiprocessors()).unwrap_or(8192);
    let grid = plan.early(Grid::new((rows + 1).div_ceil(range), warp::SIZE));
    plan.launch(sort_tokens::<I>, range, grid, ((ids, padding(plan)?), (order.as_view_mut(), starts.as_view_mut())))?;
    let ((width, grid), access) = (shared_out::<T>(plan, sums.shape()), Access::of(&dy).min(Access::of(&sums)));
    for_access!(access, L => plan.launch(add_tokens::<T, L>, (width, access), grid, ((dy, [&order, &starts]), sums)))
}
