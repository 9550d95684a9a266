//! Gated linear units, and the other maps of whole matrices that operators need.

mod kernels;

use std::sync::LazyLock;

use mosaic::operator::{Access, Operator, Plan, Result, Schema, for_access, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{View, ViewMut};

use self::kernels::Tiling;
pub(crate) use self::kernels::arranged;
use crate::activation::Activation;
use crate::precompiled::coarse;

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&SWIGLU, &SWIGLU_BACKWARD, &GEGLU, &GEGLU_BACKWARD];

static SWIGLU: LazyLock<Operator> = LazyLock::new(|| forward("swiglu", "`silu(gate) * up`."));
static SWIGLU_BACKWARD: LazyLock<Operator> = LazyLock::new(|| backward("swiglu"));
static GEGLU: LazyLock<Operator> =
    LazyLock::new(|| forward("geglu", "`gelu(gate) * up`, where `approximate` is as in PyTorch's `gelu`."));
static GEGLU_BACKWARD: LazyLock<Operator> = LazyLock::new(|| backward("geglu"));

const ROWS: &str = "T[..., n]";

fn inputs(name: &str, doc: &str) -> Schema {
    Schema::new(name, doc)
        .types("T", "bf16|f16|f32")
        .input("gate", ROWS)
        .input("up", ROWS)
        .parallel("...")
        .parallel("n")
}

fn with_options(schema: Schema, unit: &str) -> Schema {
    if unit == "geglu" { schema.keywords().choice("approximate", &["none", "tanh"], "none") } else { schema }
}

fn activation(plan: &Plan<'_>, unit: &str) -> Result<Activation> {
    Ok(match unit {
        "geglu" if plan.get::<String>("approximate")? == "tanh" => Activation::GeluTanh,
        "geglu" => Activation::Gelu,
        _ => Activation::Silu,
    })
}

fn forward(unit: &'static str, doc: &str) -> Operator {
    let schema = with_options(inputs(unit, doc), unit).result("y", ROWS).backward(&format!("{unit}_backward"));
    Operator::new(schema, move |plan| {
        for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => {
            glu::<T>(plan, activation(plan, unit)?, [plan.input("gate")?, plan.input("up")?], plan.output("y")?)
        })
    })
}

fn backward(unit: &'static str) -> Operator {
    let schema = inputs(&format!("{unit}_backward"), &format!("The gradients of `{unit}`.")).input("d_y", ROWS);
    Operator::new(with_options(schema, unit).result("d_gate", ROWS).result("d_up", ROWS), move |plan| {
        for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => {
            let inputs = [plan.input("gate")?, plan.input("up")?, plan.input("d_y")?];
            glu_backward::<T>(plan, activation(plan, unit)?, inputs, (plan.output("d_gate")?, plan.output("d_up")?))
        })
    })
}

/// For a kernel that reads `inputs` and writes matrices that allow `written`. The first input has their shape.
fn tiled<T: Float>(plan: &Plan<'_>, inputs: &[View<'_, T, 2>], written: Access) -> (Tiling, Grid) {
    let (shape, access) = (inputs[0].shape(), inputs.iter().map(Access::of).fold(written, Access::min));
    // A pack has only the tiles of one width.
    let columns = if plan.is_precompiled() { 256 } else { shape[1] };
    let tiling = Tiling::new(columns, size_of::<T>(), coarse(plan, access));
    (tiling, plan.early(tiling.grid(shape)))
}

/// `y = activation(gate) * up`.
pub(crate) fn glu<T: Float>(
    plan: &Plan<'_>,
    activation: Activation,
    gate_and_up: [View<'_, T, 2>; 2],
    y: ViewMut<'_, T, 2>,
) -> Result<()> {
    let (tiling, grid) = tiled(plan, &gate_and_up, Access::of(&y));
    for_access!(tiling.access, L => plan.launch(kernels::glu::<T, L>, (tiling, activation), grid, (gate_and_up, y)))
}

pub(crate) fn glu_backward<T: Float>(
    plan: &Plan<'_>,
    activation: Activation,
    gate_up_and_dy: [View<'_, T, 2>; 3],
    gradients: (ViewMut<'_, T, 2>, ViewMut<'_, T, 2>),
) -> Result<()> {
    let (tiling, grid) = tiled(plan, &gate_up_and_dy, Access::of(&gradients.0).min(Access::of(&gradients.1)));
    for_access!(tiling.access, L => {
        plan.launch(kernels::glu_backward::<T, L>, (tiling, activation), grid, (gate_up_and_dy, gradients))
    })
}

/// `y = activation(x) + residual`, where the residual may be empty.
pub(crate) fn activate<T: Float>(
    plan: &Plan<'_>,
    activation: Activation,
    x_and_residual: [View<'_, T, 2>; 2],
    y: ViewMut<'_, T, 2>,
) -> Result<()> {
    let (tiling, grid) = tiled(plan, &x_and_residual, Access::of(&y));
    for_access!(tiling.access, L => {
        plan.launch(kernels::activate::<T, L>, (tiling, activation), grid, (x_and_residual, y))
    })
}

pub(crate) fn activate_backward<T: Float>(
    plan: &Plan<'_>,
    activation: Activation,
    x_and_dy: [View<'_, T, 2>; 2],
    dx: ViewMut<'_, T, 2>,
) -> Result<()> {
    let (tiling, grid) = tiled(plan, &x_and_dy, Access::of(&dx));
    for_access!(tiling.access, L => {
        plan.launch(kernels::activate_backward::<T, L>, (tiling, activation), grid, (x_and_dy, dx))
    })
}

/// `y = x * factor / divisor`, or zeros if the divisor is zero. Each of those two has one element, or none.
pub(crate) fn scale<T: Float, O: Float>(
    plan: &Plan<'_>,
    x: View<'_, T, 2>,
    factor_and_divisor: [View<'_, f32>; 2],
    y: ViewMut<'_, O, 2>,
) -> Result<()> {
    let access = Access::of(&x).min(Access::of(&y));
    let tiling = Tiling::new(x.shape()[1], size_of::<T>().min(size_of::<O>()), access);
    let grid = plan.early(tiling.grid(x.shape()));
    for_access!(access, L => plan.launch(kernels::scale::<T, O, L>, tiling, grid, ((x, factor_and_divisor), y)))
}
