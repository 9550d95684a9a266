//! Products with the epilogues that operators take by name.

use mosaic::DType;
use mosaic::dsl::mma::Multiplies;
use mosaic::operator::{Operand, Plan, absent};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use super::config::{Arithmetic, Mode};
use super::epilogue::Finish;
use super::family::Variety;
use super::product::Product;
use crate::activation::Activation;
use crate::elementwise::activate;
use crate::{GemmElement, Real, Result};

/// `activation(scales · sums + bias) + residual`. A tensor that is not given is empty.
#[derive(Clone, Copy)]
pub(crate) struct Extras<'a, O> {
    /// For the rows, and for the columns.
    pub scales: [View<'a, f32>; 2],
    pub bias: View<'a, O>,
    pub activation: Option<Activation>,
    pub residual: View<'a, O, 3>,
    pub mode: Mode,
}

/// Which parts an epilogue has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Parts {
    scales: [bool; 2],
    bias: bool,
    activation: Option<Activation>,
    residual: bool,
}

type Parameters<O> = ([&'static Tensor<f32, 1>; 2], &'static Tensor<O, 1>, &'static Tensor<O, 3>);

impl Parts {
    fn epilogue<O: Real>(self) -> Box<Finish<Parameters<O>>> {
        Box::new(move |sums, at, ([a_scale, b_scale], bias, residual)| {
            let sums = if self.scales[0] { sums * at.per_row(sums, a_scale) } else { sums };
            let sums = if self.scales[1] { sums * at.per_column(sums, b_scale) } else { sums };
            let sums = if self.bias { sums + at.per_column(sums, bias) } else { sums };
            let sums = self.activation.map_or(sums, |activation| activation.apply(sums));
            let origin = (masked(at.batch), at.row, at.column);
            if self.residual { sums + residual.load_tile(sums.shape(), origin).cast::<f32>() } else { sums }
        })
    }
}

impl<O: Real> Extras<'_, O> {
    pub fn none(mode: Mode) -> Result<Self> {
        Ok(Self { scales: [absent()?; 2], bias: absent()?, activation: None, residual: absent()?, mode })
    }

    /// `c` becomes this function of `a · b`, each of which has one matrix or as many as `c`.
    pub fn multiply<A: GemmElement + Multiplies<B, Sum: Number>, B: GemmElement + Multiplies<A, Sum: Number>>(
        self,
        plan: &Plan<'_>,
        a: View<'_, A, 3>,
        b: View<'_, B, 3>,
        c: ViewMut<'_, O, 3>,
    ) -> Result<()> {
        let Self { scales, bias, activation, residual, mode } = self;
        let key = Parts {
            scales: scales.map(|it| !it.is_empty()),
            bias: !bias.is_empty(),
            activation,
            residual: !residual.is_empty(),
        };
        if key == Parts::default() {
            return Product { mode, ..Product::plain(plan) }.multiply(a, b, c, ());
        }
        // A pack has one epilogue in its main kernels. What is not given adds zeros there.
        let (key, variety) = match plan.is_precompiled() {
            true if key.scales == [false; 2] && activation.is_none() => {
                (Parts { bias: true, residual: true, ..key }, Variety::Precompiled)
            }
            true => (Parts { bias: true, residual: true, ..key }, Variety::Staged),
            false => (key, Variety::Few),
        };
        let product = Product::<_, Parameters<O>> { plan, key, finish: &*key.epilogue(), types: &[], mode, variety };
        product.multiply(a, b, c, (scales, bias, residual))
    }

    /// The same, and `saved` gets what the activation is applied to. A second kernel applies it.
    pub fn multiply_saving<A: GemmElement + Multiplies<B, Sum: Number>, B: GemmElement + Multiplies<A, Sum: Number>>(
        self,
        plan: &Plan<'_>,
        a: View<'_, A, 3>,
        b: View<'_, B, 3>,
        mut saved: ViewMut<'_, O, 3>,
        c: ViewMut<'_, O, 3>,
    ) -> Result<()> {
        let Some(activation) = self.activation else { return self.multiply(plan, a, b, c) };
        Self { activation: None, residual: absent()?, ..self }.multiply(plan, a, b, saved.as_view_mut())?;
        let inputs = [plan.merged(&saved.into_shared().into())?, plan.merged(&self.residual.into())?];
        let mut c = c;
        if let Some(rows) = Operand::from(c.as_view_mut()).with_rank(2) {
            return activate(plan, activation, inputs, rows.view_mut()?);
        }
        let mut dense = plan.scratch(c.shape())?;
        activate(plan, activation, inputs, dense.as_view_mut().reshape(inputs[0].shape())?)?;
        plan.copy(&mut c, &dense)
    }
}

/// `c = a · b`, for single matrices. An empty `c` is not wanted.
pub(crate) fn matmul<T: Real, O: Real>(
    plan: &Plan<'_>,
    extras: Extras<'_, O>,
    [a, b]: [View<'_, T, 2>; 2],
    c: ViewMut<'_, O, 2>,
) -> Result<()> {
    if c.is_empty() { Ok(()) } else { extras.multiply(plan, a.with_rank()?, b.with_rank()?, c.with_rank()?) }
}

impl Mode {
    /// That of a call which has the argument `batch_invariant`.
    pub fn of(plan: &Plan<'_>) -> Result<Self> {
        Ok(Self { is_batch_invariant: plan.get("batch_invariant")?, ..Self::default() })
    }

    /// That of a call on operands of `T`, which also has the argument `tf32`.
    pub fn for_type<T: GemmElement>(plan: &Plan<'_>) -> Result<Self> {
        let is_rounded = plan.get("tf32")? && T::DTYPE == DType::F32;
        Ok(Self { arithmetic: if is_rounded { Arithmetic::Tf32 } else { Arithmetic::Full }, ..Self::of(plan)? })
    }
}
