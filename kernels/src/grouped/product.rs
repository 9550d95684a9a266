//! The launches of one product, and the forms that its operands come in.

use mosaic::dsl::mma::Multiplies;
use mosaic::operator::{Access, Plan, Result, absent, has_unit_stride, is_copyable};
use mosaic::prelude::*;
use mosaic::runtime::{View, ViewMut};

use super::config::{LINE_BYTES, Problem, Variant};
use super::kernel::grouped_gemm;
use super::schedule::Groups;
use crate::Half;
use crate::activation::Activation;
use crate::finish::{Finish, check_extents};
use crate::fp8::{ScaledRows, ScaledWeights};
use crate::split_k::Gpu;

/// All of a product but its operands.
pub(crate) struct Product<'a, O: Float> {
    /// Without them, all rows have the one matrix of weights.
    pub groups: Option<Groups<'a>>,
    /// For a gated product: its activation, and where `gate` and `up` are saved, unless those are empty.
    pub gate: Option<(Activation, [ViewMut<'a, O, 2>; 2])>,
    pub finish: (Finish, View<'a, O>, View<'a, O, 2>),
    pub may_split: bool,
    pub y: ViewMut<'a, O, 2>,
}

/// A layer's input.
#[derive(Clone, Copy)]
pub(crate) enum Rows<'a, T: Half> {
    Half(View<'a, T, 2>),
    Fp8(ScaledRows<'a, f8e4m3>),
}

/// Groups × outputs × inputs. A gated product has two, and any other the same twice.
#[derive(Clone, Copy)]
pub(crate) enum Weights<'a, T: Half> {
    Half([View<'a, T, 3>; 2]),
    Fp8([ScaledWeights<'a>; 2]),
}

impl<'a, T: Half> Rows<'a, T> {
    /// `x`, quantised if `is_fp8`.
    pub fn new(plan: &'a Plan<'_>, x: View<'a, T, 2>, is_fp8: bool) -> Result<Self> {
        Ok(if is_fp8 { Self::Fp8(ScaledRows::quantize(plan, x)?) } else { Self::Half(x) })
    }
}

impl<'a, T: Half> Weights<'a, T> {
    /// One or two matrices for each group, quantised if `is_fp8`.
    pub fn new(
        plan: &'a Plan<'_>,
        first: View<'a, T, 3>,
        second: Option<View<'a, T, 3>>,
        is_fp8: bool,
    ) -> Result<Self> {
        if !is_fp8 {
            return Ok(Self::Half([first, second.unwrap_or(first)]));
        }
        let first = ScaledWeights::quantize(plan, first)?;
        Ok(Self::Fp8([first, second.map_or(Ok(first), |second| ScaledWeights::quantize(plan, second))?]))
    }
}

/// Temporary memory whose rows start at lines.
pub(crate) fn in_lines<'a, T: Storable, const N: usize>(
    plan: &'a Plan<'_>,
    shape: [usize; N],
) -> Result<ViewMut<'a, T, N>> {
    let mut padded = shape;
    padded[N - 1] = shape[N - 1].next_multiple_of(LINE_BYTES / size_of::<T>());
    Ok(plan.scratch(padded)?.slice(N - 1, ..shape[N - 1])?)
}

/// The result, or a stand-in for it if the elements of its rows are not adjacent.
fn adjacent<'a, O: Float>(plan: &'a Plan<'_>, result: ViewMut<'a, O, 2>) -> Result<ViewMut<'a, O, 2>> {
    if has_unit_stride(&result) { Ok(result) } else { plan.aligned_mut(result, false) }
}

impl<'a, O: Float> Product<'a, O> {
    /// One that only stores its sums in `y`.
    pub fn plain(groups: Option<Groups<'a>>, y: ViewMut<'a, O, 2>) -> Result<Self> {
        Ok(Self { groups, gate: None, finish: (Finish::default(), absent()?, absent()?), may_split: false, y })
    }

    pub fn of_fp8<A>(self, plan: &Plan<'_>, x: ScaledRows<'_, A>, weights: [ScaledWeights<'_>; 2]) -> Result<()>
    where
        A: Storable + Multiplies<f8e4m3, Sum = f32>,
    {
        let variant = Variant { is_k_major: true, scaling: Some(weights[0].scaling), ..Variant::default() };
        self.launch(plan, variant, (x.values, weights.map(|it| it.values)), (x.scales, weights.map(|it| it.scales)))
    }

    fn launch<A: Storable + Multiplies<B, Sum = f32>, B: Storable>(
        self,
        plan: &Plan<'_>,
        variant: Variant,
        (x, weights): (View<'_, A, 2>, [View<'_, B, 3>; 2]),
        scales: (View<'_, f32, 2>, [View<'_, f32, 3>; 2]),
    ) -> Result<()> {
        let Self { groups, gate, finish: (finish, bias, residual), may_split, y } = self;
        check_extents(plan, "x", &x.shape())?;
        check_extents(plan, "weight", &weights[0].shape())?;
        if y.is_empty() {
            return Ok(());
        }
        let (gate, [of_gate, of_up]) = match gate {
            Some((activation, saved)) => (Some(activation), saved),
            None => (None, [plan.scratch([0, 0])?, plan.scratch([0, 0])?]),
        };
        let saves = !of_gate.is_empty() || !of_up.is_empty();
        let (y, of_gate, of_up) = (adjacent(plan, y)?, adjacent(plan, of_gate)?, adjacent(plan, of_up)?);
        let takes_lines =
            |it: &ViewMut<'_, O, 2>| !it.is_empty() && is_copyable(it) && Access::of(it) == Access::Vectors;
        let problem = Problem {
            gpu: Gpu::of(plan)?,
            variant: Variant { is_grouped: groups.is_some(), gate, saves, finish, ..variant },
            shape: y.shape(),
            steps: (x.shape()[1] * size_of::<A>()).div_ceil(LINE_BYTES),
            groups: groups.map(|groups| [groups.count(), groups.height]),
            may_split,
            stores_lines: takes_lines(&y) && (!saves || takes_lines(&of_gate) && takes_lines(&of_up)),
        };
        let ((config, grid), first) = (problem.choose(plan), plan.aligned(weights[0])?);
        let operands = (plan.aligned(x)?, [first, if gate.is_some() { plan.aligned(weights[1])? } else { first }]);
        let table = groups.map_or_else(absent, |groups| Ok(groups.table))?;
        let args = (operands, scales, table, (bias, residual), (y, of_gate, of_up));
        plan.launch(grouped_gemm::<A, B, O>, config, grid, args)
    }
}

impl<T: Half> Product<'_, T> {
    pub fn of(self, plan: &Plan<'_>, x: Rows<'_, T>, weights: Weights<'_, T>) -> Result<()> {
        match (x, weights) {
            (Rows::Fp8(x), Weights::Fp8(weights)) => self.of_fp8(plan, x, weights),
            (Rows::Half(x), Weights::Half([first, second])) => {
                let swapped = [first.permute([0, 2, 1])?, second.permute([0, 2, 1])?];
                let is_k_major = is_copyable(&first) || !is_copyable(&swapped[0]);
                let (variant, weights) = (Variant { is_k_major, ..Variant::default() }, [first, second]);
                self.launch(plan, variant, (x, if is_k_major { weights } else { swapped }), (absent()?, [absent()?; 2]))
            }
            _ => Err(plan.check().bad_value("x", "must be in fp8 if the weights are, and only then")),
        }
    }
}
