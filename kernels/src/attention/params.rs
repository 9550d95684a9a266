//! The host's side of [`Rule`](super::rule::Rule): a variant with the values of its parameters.

use std::fmt::Debug;
use std::hash::Hash;

use mosaic::dsl::{DynParams, DynType, KernelDef};
use mosaic::operator::{Operand, Plan, PlannedKernel};
use mosaic::runtime::{Arg, Scalar};

use super::rule::{Input, Variant};
use crate::Result;

#[derive(Clone)]
enum Held<'a> {
    Number(Scalar),
    Tensor(Operand<'a>),
}

#[derive(Clone, Default)]
pub(super) struct Params<'a> {
    pub variant: Variant,
    values: Vec<Held<'a>>,
}

impl<'a> Params<'a> {
    pub fn add_number(&mut self, input: Input, number: impl Into<Scalar>) {
        self.add(input, Held::Number(number.into()));
    }

    pub fn add_tensor(&mut self, input: Input, tensor: impl Into<Operand<'a>>) {
        self.add(input, Held::Tensor(tensor.into()));
    }

    fn add(&mut self, input: Input, value: Held<'a>) {
        self.variant.inputs.push(input);
        self.variant.types.push(match &value {
            Held::Number(number) => DynType::Scalar(number.dtype()),
            Held::Tensor(tensor) => DynType::Tensor(tensor.dtype(), tensor.shape().len()),
        });
        self.values.push(value);
    }

    /// Only the parameters that a kernel uses, so that calls which differ in the others share it.
    pub fn only(&self, is_used: impl Fn(Input) -> bool) -> Self {
        let Variant { side, is_top_left, is_packed, .. } = self.variant;
        let mut fewer =
            Self { variant: Variant { side, is_top_left, is_packed, ..Variant::default() }, values: vec![] };
        fewer.take_from(self, is_used);
        fewer
    }

    pub fn take_from(&mut self, other: &Self, is_taken: impl Fn(Input) -> bool) {
        let all = other.variant.inputs.iter().zip(&other.values);
        all.filter(|(input, _)| is_taken(**input)).for_each(|(&input, value)| self.add(input, value.clone()));
    }

    /// A kernel's last argument.
    pub fn args(&self) -> Vec<Arg<'_>> {
        let arg = |value| match value {
            &Held::Number(number) => Arg::Scalar(number),
            Held::Tensor(tensor) => Arg::from(tensor.raw()),
        };
        self.values.iter().map(arg).collect()
    }

    /// The kernel for this variant and this configuration.
    pub fn kernel<'p, C, S>(
        &self,
        plan: &'p Plan<'_>,
        define: impl FnOnce((Variant, C)) -> KernelDef<S> + 'static,
        config: C,
    ) -> Result<PlannedKernel<'p, S>>
    where
        C: Clone + Debug + Eq + Hash + Send + Sync + 'static,
    {
        let traced = move |key: (Variant, C)| DynParams::of_types(&key.0.types.clone(), || define(key));
        plan.kernel(traced, (self.variant.clone(), config))
    }
}
