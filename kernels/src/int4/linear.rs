//! The operator `linear_int4`.

use std::sync::LazyLock;

use mosaic::operator::{Autocast, Operator, Plan, Result, Schema, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View};

use super::config::{Config, TileConfig};
use super::kernel::linear_int4;
use super::{group_size, slice_width};
use crate::Half;
use crate::finish::{Finish, check_extents};

const THREADS: usize = 256;
const DOC: &str = "`activation(x @ weight.T + bias) + residual` for 4-bit weights, which sums in float32.

A weight is `(level - zero) * scale`, which may be rounded to the type of `x`. With no `zeros`, each is 8. With `order`, column `j` of
the weights meets column `order[j]` of `x`. `quantize_int4`, `int4_from_gptq` and `int4_from_awq` make these tensors.";

pub(super) static LINEAR_INT4: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Schema::new("linear_int4", DOC)
        .types("T", "bf16|f16")
        .input("x", "T[..., 8*words]")
        .input("packed", "i32|u32[n, words]")
        .input("scales", "T[n, groups]")
        .input("zeros", "u8[n, groups]")
        .optional();
    let schema = Finish::declare(schema).input("order", "i32[8*words]").optional();
    let schema = schema.autocast(Autocast::Lower).parallel("...").parallel("n");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => multiply::<T>(plan)))
});

/// A thread for each column, which goes through some of the rows.
#[kernel(threads = THREADS)]
fn reorder_columns<T: Float>(x: &Tensor<T, 2>, order: &Tensor<i32, 1>, y: &mut Tensor<T, 2>) {
    let (column, first, stride) = (thread::global_index(), block::index_xyz()[1], grid::blocks_xyz()[1]);
    grid::wait_for_previous();
    grid::start_next();
    if column < order.len() {
        let source = order[column];
        for row in (first..x.dim(0)).step_by(stride) {
            y[(row, column)] = x[(row, source)];
        }
    }
}

/// `x` in the weights' order of columns, where TMA can read it.
fn arranged<'a, T: Half>(plan: &'a Plan<'_>) -> Result<View<'a, T, 2>> {
    let x = plan.input::<T, 2>("x")?;
    if !plan.has("order")? {
        return plan.aligned(x);
    }
    let ([rows, columns], mut reordered) = (x.shape(), plan.scratch(x.shape())?);
    let grid = plan.early(Grid::new([columns.div_ceil(THREADS), rows.min(256), 1], THREADS));
    plan.launch(|()| reorder_columns::<T>(), (), grid, (x, plan.input::<i32, 1>("order")?, reordered.as_view_mut()))?;
    Ok(reordered.into_shared())
}

fn multiply<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let (packed, scales, y) =
        (plan.input::<u32, 2>("packed")?, plan.input::<T, 2>("scales")?, plan.output::<T, 2>("y")?);
    let ([m, n], x) = (y.shape(), arranged::<T>(plan)?);
    let group = group_size(plan.check(), [n, x.shape()[1]], scales.shape())?;
    check_extents(plan, "x", &x.shape())?;
    check_extents(plan, "packed", &packed.shape())?;
    if y.is_empty() {
        return Ok(());
    }
    let (width, may_vary) = (slice_width(group), !plan.get::<bool>("batch_invariant")?);
    let (tile, grid) = TileConfig::choose(plan, [m, n, x.shape()[1]], may_vary)?;
    let (has_long_groups, has_zeros) = (group > width, plan.has("zeros")?);
    let scales_sums = may_vary && tile.can_scale_sums(width);
    let config = Config { tile, width, has_long_groups, has_zeros, scales_sums, finish: Finish::of(plan)? };
    let groups = (scales, plan.input::<u8, 2>("zeros")?, (group / width) as u32);
    let extras = (plan.input::<T, 1>("bias")?, plan.input::<T, 2>("residual")?);

    plan.launch(linear_int4::<T>, config, grid, ((x, plan.aligned(packed)?), groups, extras, y))
}
