//! Grouped GEMM: linear layers in which each group of adjacent rows has its own weights. With one group, it is also the dense
//! product of fp8 operands that have scales along K.

mod config;
mod kernel;
mod main_loop;
mod product;
mod scales;
mod schedule;
mod weight_gradient;

use std::sync::LazyLock;

use mosaic::operator::{Autocast, Operator, Plan, Result, Schema, for_type};
use mosaic::prelude::*;

pub(crate) use self::product::{Product, Rows, Weights, in_lines};
pub(crate) use self::schedule::Groups;
pub(crate) use self::weight_gradient::weight_gradient;
use crate::Half;
use crate::finish::check_extents;
use crate::fp8::{declare_operands, multiply_fp8};

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&GROUPED_LINEAR, &GROUPED_LINEAR_BACKWARD, &GROUPED_LINEAR_FP8];

const DOC: &str =
    "`x[rows] @ weight[group].T` for each group, which has the next `sizes[group]` rows. Later rows get zeros.

With `fp8`, it quantises both in blocks, for the result and for the gradient of `x`.";
const OF_FP8: &str = "`grouped_linear` for operands in fp8, with scales as in `linear_fp8`.";

static GROUPED_LINEAR: LazyLock<Operator> = LazyLock::new(|| {
    let schema = inputs("grouped_linear", DOC).keywords().flag("fp8", false).result("y", "T[m, n]");
    let schema = schema.autocast(Autocast::Lower).backward("grouped_linear_backward");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => forward::<T>(plan)))
});

static GROUPED_LINEAR_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = inputs("grouped_linear_backward", "The gradients of `grouped_linear`.").input("d_y", "T[m, n]");
    let schema =
        schema.keywords().flag("fp8", false).gradient_of("x", "T[m, k]").gradient_of("weight", "T[groups, n, k]");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => backward::<T>(plan)))
});

static GROUPED_LINEAR_FP8: LazyLock<Operator> = LazyLock::new(|| {
    let schema = declare_operands(Schema::new("grouped_linear_fp8", OF_FP8), "m, k", "groups, n, k");
    let schema = schema.types("I", "i32|i64").input("sizes", "I[groups]").keywords().dtype("out_dtype", "T");
    Operator::new(schema.result("y", "T[m, n]"), |plan| {
        let groups = Some(groups(plan, true)?);
        for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => multiply_fp8(plan, Product::<T>::plain(groups, plan.output("y")?)?))
    })
});

fn inputs(name: &str, doc: &str) -> Schema {
    let schema = Schema::new(name, doc).types("T", "bf16|f16").types("I", "i32|i64");
    let schema = schema.input("x", "T[m, k]").input("weight", "T[groups, n, k]").input("sizes", "I[groups]");
    schema.parallel_if("n", "!fp8").parallel_if("k", "!fp8")
}

fn groups<'a>(plan: &'a Plan<'_>, is_fp8: bool) -> Result<Groups<'a>> {
    let rows = plan.size("m")?;
    check_extents(plan, "x", &[rows, plan.size("k")?])?;
    for_type!(plan.dtype("I")?, I in [i32, i64] => Groups::list(plan, plan.input::<I, 1>("sizes")?, rows, is_fp8))
}

fn forward<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let is_fp8 = plan.get("fp8")?;
    let (x, weights) =
        (Rows::new(plan, plan.input("x")?, is_fp8)?, Weights::new(plan, plan.input("weight")?, None, is_fp8)?);
    Product::<T>::plain(Some(groups(plan, is_fp8)?), plan.output("y")?)?.of(plan, x, weights)
}

fn backward<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let (is_fp8, d_y) = (plan.get("fp8")?, plan.input::<T, 2>("d_y")?);
    let groups = groups(plan, is_fp8)?;
    if plan.has("d_x")? {
        let weights = Weights::new(plan, plan.input("weight")?.permute([0, 2, 1])?, None, is_fp8)?;
        Product::plain(Some(groups), plan.output("d_x")?)?.of(plan, Rows::new(plan, d_y, is_fp8)?, weights)?;
    }
    weight_gradient(plan, groups, [d_y, plan.input("x")?], plan.output("d_weight")?)
}
