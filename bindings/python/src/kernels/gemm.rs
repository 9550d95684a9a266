//! Matrix products, with the epilogues that Python can ask for by name.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};
use std::sync::{LazyLock, Mutex, PoisonError};

use mosaic::dsl::mma::Multiplies;
use mosaic::prelude::*;
use mosaic::runtime::View;
use mosaic_kernels::{Fused, GemmElement, Library, Real};

use super::call::{Operand, optional_view, with_type};
use crate::error::{Failure, Result};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Activation {
    Relu,
    Gelu,
    GeluTanh,
    Silu,
}

impl Activation {
    pub fn named(name: &str) -> Result<Self> {
        match name {
            "relu" => Ok(Self::Relu),
            "gelu" => Ok(Self::Gelu),
            "gelu_tanh" => Ok(Self::GeluTanh),
            "silu" => Ok(Self::Silu),
            _ => Err(Failure::invalid(format!(
                "gemm: `activation` is {name:?}, and must be relu, gelu, gelu_tanh or silu"
            ))),
        }
    }

    fn apply(self, x: Tile<f32>) -> Tile<f32> {
        let sigmoid = |x: Tile<f32>| ((x * -LOG2_E).exp2_approx() + 1.0).recip_approx();
        match self {
            Self::Relu => x.lt(0.0).select(0.0, x),
            Self::Gelu => x * (x * FRAC_1_SQRT_2).erf().mul_add(0.5, 0.5),
            Self::GeluTanh => x * sigmoid((x * x).mul_add(0.044_715, 1.0) * x * (FRAC_2_SQRT_PI / FRAC_1_SQRT_2)),
            Self::Silu => x * sigmoid(x),
        }
    }
}

/// The arguments of `mosaic.kernels.gemm`. The matrices have three axes.
pub struct Product {
    pub a: Operand,
    pub b: Operand,
    pub out: Operand,
    pub scales: [Option<Operand>; 2],
    pub bias: Option<Operand>,
    pub activation: Option<Activation>,
    pub residual: Option<Operand>,
}

/// Which parts an epilogue has.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Parts {
    scales: [bool; 2],
    bias: bool,
    activation: Option<Activation>,
    residual: bool,
}

/// The scales, the bias and the residual. Those that are not given are empty.
type Extras<O> = ([&'static Tensor<f32, 1>; 2], &'static Tensor<O, 1>, &'static Tensor<O, 3>);

/// Like the libraries, whose addresses are in the key, these stay for good.
fn fused<O: Real>(library: &Library, parts: Parts) -> Fused<Extras<O>> {
    type Known = HashMap<(usize, TypeId, Parts), Box<dyn Any + Send>>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    let make = || {
        library.fuse::<Extras<O>>(move |sums, at, ([a_scale, b_scale], bias, residual)| {
            let sums = if parts.scales[0] { sums * at.per_row(sums, a_scale) } else { sums };
            let sums = if parts.scales[1] { sums * at.per_column(sums, b_scale) } else { sums };
            let sums = if parts.bias { sums + at.per_column(sums, bias) } else { sums };
            let sums = parts.activation.map_or(sums, |activation| activation.apply(sums));
            let origin = (at.batch, at.row, at.column);
            if parts.residual { sums + residual.load_tile(sums.shape(), origin).cast::<f32>() } else { sums }
        })
    };
    let _hold = mosaic::runtime::process::hold_off_forks();
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    let entry = known.entry((std::ptr::from_ref(library).addr(), TypeId::of::<O>(), parts));
    entry.or_insert_with(|| Box::new(make())).downcast_ref().cloned().unwrap_or_else(make)
}

fn or_empty<T: Storable, const N: usize>(view: Option<View<'_, T, N>>) -> Result<View<'_, T, N>> {
    // SAFETY: it has no elements.
    view.map_or_else(|| Ok(unsafe { View::from_raw(0, [0; N], [0; N])? }), Ok)
}

/// What there is a scale for each of.
#[derive(Clone, Copy)]
pub enum Side {
    Rows,
    Columns,
}

/// A scale as a vector. If it has several axes, it must be what broadcasting would take for that side.
pub fn along(scale: Operand, side: Side) -> Result<Operand> {
    let (from_end, form) = match side {
        Side::Rows => (1, "column"),
        Side::Columns => (0, "row"),
    };
    let shape = &scale.shape;
    if shape.len() > 1 && shape.iter().rev().enumerate().any(|(axis, &size)| axis != from_end && size != 1) {
        return Err(scale.refusal(format_args!("has the shape {shape:?}, and must be a vector or one {form}")));
    }
    scale.flattened(0)
}

/// Fails unless `operand` is one matrix, or has the batch of `out`. Once the axes are merged, only the counts are left.
pub fn check_batch(operand: &Operand, out: &Operand) -> Result<()> {
    // Broadcasting adds axes of size 1 only at the front.
    fn batch(operand: &Operand) -> impl Iterator<Item = &usize> {
        let axes = &operand.shape[..operand.shape.len().saturating_sub(2)];
        axes.iter().skip_while(|&&size| size == 1)
    }
    if batch(operand).next().is_none() || batch(operand).eq(batch(out)) {
        return Ok(());
    }
    let (own, result) = (&operand.shape, &out.shape);
    Err(operand
        .refusal(format_args!("has the shape {own:?}, and must be one matrix or have the batch of `out`, {result:?}")))
}

/// One scale for each of `count` lines, from that many or from one.
fn scales(operand: &Option<Operand>, count: usize) -> Result<View<'_, f32>> {
    match (optional_view::<f32, 1>(operand)?, operand) {
        (Some(one), _) if one.len() == 1 => Ok(one.broadcast(0, count)?),
        (Some(view), Some(operand)) if view.len() != count => {
            Err(operand.refusal(format_args!("has {} elements, and must have 1 or {count}", view.len())))
        }
        (view, _) => or_empty(view),
    }
}

impl Product {
    pub fn submit(&self, library: &Library, stream: &Stream) -> Result<()> {
        use mosaic::DType::{BF16, F16};
        match self.a.dtype {
            BF16 => with_type!(self.out, O in [bf16, f32] => self.typed::<bf16, bf16, O>(library, stream)),
            F16 => with_type!(self.out, O in [f16, f32] => self.typed::<f16, f16, O>(library, stream)),
            mosaic::DType::F8E4M3 | mosaic::DType::F8E5M2 => with_type!(self.a, A in [f8e4m3, f8e5m2] => {
                with_type!(self.b, B in [f8e4m3, f8e5m2] => {
                    with_type!(self.out, O in [bf16, f16, f32] => self.typed::<A, B, O>(library, stream))
                })
            }),
            other => Err(self.a.refusal(format_args!("holds {other}, and must hold bf16, f16 or an 8-bit float"))),
        }
    }

    fn typed<A: GemmElement + Multiplies<B, Sum = f32>, B: GemmElement + Multiplies<A, Sum = f32>, O: Real>(
        &self,
        library: &Library,
        stream: &Stream,
    ) -> Result<()> {
        let (a, b, mut out) = (self.a.view::<A, 3>()?, self.b.view::<B, 3>()?, self.out.view_mut::<O, 3>()?);
        let parts = Parts {
            scales: self.scales.each_ref().map(Option::is_some),
            bias: self.bias.is_some(),
            activation: self.activation,
            residual: self.residual.is_some(),
        };
        if parts == Parts::default() {
            return Ok(library.gemm(stream, &a, &b, &mut out)?);
        }
        let [_, m, n] = out.shape();
        let scales = [scales(&self.scales[0], m)?, scales(&self.scales[1], n)?];
        let extras = (scales, or_empty(optional_view(&self.bias)?)?, or_empty(optional_view(&self.residual)?)?);
        Ok(fused::<O>(library, parts).gemm(stream, &a, &b, &mut out, extras)?)
    }
}
