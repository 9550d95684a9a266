//! The operator `gemm`, with the epilogues that it takes by name.

use std::sync::LazyLock;

use mosaic::DType;
use mosaic::dsl::mma::Multiplies;
use mosaic::operator::{Autocast, Operator, Plan, Schema, absent, for_type};
use mosaic::prelude::*;
use mosaic::runtime::View;

use super::config::Arithmetic;
use super::gradient::GEMM_BACKWARD;
use super::product::Product;
use super::{Extras, Mode};
use crate::activation::Activation;
use crate::{GemmElement, Real, Result};

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&GEMM, &GEMM_BACKWARD];

const DOC: &str = "`activation(a_scale * b_scale * (a @ b) + bias) + residual`, in one kernel that sums in float32.

The matrices have any strides, and their leading axes are a batch that broadcasts. A scale is float32, with one element,
or one for each row of `a` or column of `b`, and serves the whole batch. `bias` has an element for each column, and
`residual` the result's shape. Both have the result's type: `out_dtype` or that of `out`, or else that of `a`, or bfloat16
for 8-bit floats, or int32 for int8. An int32 result is exact, and has no epilogue.

Operands in float32 keep all their bits, unless `tf32` sends them to the tensor cores, which keep 10 of each fraction.";

pub(crate) static GEMM: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Schema::new("gemm", DOC)
        .types("A", "bf16|f16|f32|f8e4m3|f8e5m2|i8")
        .types("B", "bf16|f16|f32|f8e4m3|f8e5m2|i8")
        .types("O", "bf16|f16|f32|i32")
        .following("A")
        .input("a", "A[#..., m, k]")
        .input("b", "B[#..., k, n]")
        .keywords()
        .input("a_scale", "f32[*rows]")
        .optional()
        .input("b_scale", "f32[*columns]")
        .optional()
        .input("bias", "O[n]")
        .optional()
        .choice("activation", &Activation::NAMES, None)
        .optional()
        .input("residual", "O[..., m, n]")
        .optional()
        .gradient_is("d_c")
        .dtype("out_dtype", "O")
        .flag("batch_invariant", false)
        .flag("tf32", false)
        .result("c", "O[..., m, n]")
        .saved("before_activation", "O[..., m, n]")
        .when("activation")
        .backward("gemm_backward")
        .autocast(Autocast::Lower)
        .parallel("...")
        .parallel_if("m", "!a_scale")
        .parallel_if("n", "!b_scale")
        .parallel_if("k", "!bias & !activation & !residual");
    Operator::new(schema, |plan| {
        if plan.dtype("O")? == DType::I32 {
            return multiply_integers(plan);
        }
        for_type!(plan.dtype("O")?, O in [bf16, f16, f32] => match (plan.dtype("A")?, plan.dtype("B")?) {
            (DType::BF16, DType::BF16) => multiply::<bf16, bf16, O>(plan),
            (DType::F16, DType::F16) => multiply::<f16, f16, O>(plan),
            (DType::F32, DType::F32) => multiply::<f32, f32, O>(plan),
            (DType::I8, DType::I8) => multiply::<i8, i8, O>(plan),
            (a, b) if [a, b].iter().all(|it| it.size() == 1 && it.is_float()) => for_type!(a, A in [f8e4m3, f8e5m2] => {
                for_type!(b, B in [f8e4m3, f8e5m2] => multiply::<A, B, O>(plan))
            }),
            (a, b) => Err(plan.check().bad_value("b", format_args!("holds {b}, and must hold {a} like `a`"))),
        })
    })
});

fn multiply<A: GemmElement + Multiplies<B, Sum: Number>, B: GemmElement + Multiplies<A, Sum: Number>, O: Real>(
    plan: &Plan<'_>,
) -> Result<()> {
    let (a, b, c) = (operand::<A>(plan, "a")?, operand::<B>(plan, "b")?, plan.output::<O, 3>("c")?);
    let [_, m, n] = c.shape();
    let extras = Extras {
        scales: [scales(plan, "a_scale", ("column", 1), m)?, scales(plan, "b_scale", ("row", 0), n)?],
        bias: plan.input("bias")?,
        activation: Activation::of(plan)?,
        residual: plan.input("residual")?,
        mode: Mode::for_type::<A>(plan)?,
    };
    if !plan.has("before_activation")? {
        return extras.multiply(plan, a, b, c);
    }
    extras.multiply_saving(plan, a, b, plan.output("before_activation")?, c)
}

fn multiply_integers(plan: &Plan<'_>) -> Result<()> {
    for (name, variable) in [("a", "A"), ("b", "B")] {
        if plan.dtype(variable)? != DType::I8 {
            return Err(plan.check().bad_value(name, "must hold i8, since the result holds i32"));
        }
    }
    for name in ["a_scale", "b_scale", "bias", "activation", "residual"] {
        if plan.has(name)? {
            return Err(plan
                .check()
                .bad_value(name, "is given, so the result cannot hold i32; give `out_dtype` a float type"));
        }
    }
    let product = Product { mode: Mode { arithmetic: Arithmetic::Integer, ..Mode::default() }, ..Product::plain(plan) };
    product.multiply(operand::<i8>(plan, "a")?, operand::<i8>(plan, "b")?, plan.output::<i32, 3>("c")?, ())
}

/// One matrix, or one for each of the result's.
fn operand<'a, T: GemmElement>(plan: &'a Plan<'_>, name: &str) -> Result<View<'a, T, 3>> {
    let (Some(tensor), Some(c)) = (plan.tensor(name)?, plan.tensor("c")?) else { return absent() };
    let (batch, matrix) = tensor.shape().split_at(tensor.shape().len() - 2);
    if batch.iter().all(|&size| size == 1) {
        return plan.merged(&tensor);
    }
    plan.merged(&tensor.broadcast_to(&[&c.shape()[..c.shape().len() - 2], matrix].concat())?)
}

/// One scale for each of `count` lines, from that many or from one. If it has several axes, it must be what broadcasting
/// would take: its elements lie along the axis that is so far from the end.
fn scales<'a>(plan: &'a Plan<'_>, name: &str, (form, from_end): (&str, usize), count: usize) -> Result<View<'a, f32>> {
    let Some(tensor) = plan.tensor(name)? else { return absent() };
    let (shape, view) = (tensor.shape(), plan.merged::<f32, 1>(&tensor)?);
    let is_line = shape.len() < 2 || shape.iter().rev().enumerate().all(|(axis, &size)| axis == from_end || size == 1);
    match view.len() {
        1 => Ok(view.broadcast(0, count)?),
        length if length == count && is_line => Ok(view),
        _ => Err(plan.check().bad_shape(name, shape, format_args!("1 or {count} elements, as a vector or one {form}"))),
    }
}
