//! A call as a custom op in candle's graph, whose `bwd` calls the backward operator.

use std::sync::Mutex;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Error, Layout, Result, Shape, Storage, Tensor, bail,
};
use mosaic_runtime::process::lock;

use super::{Made, Operators};
use crate::operator::{Operator, Source, Value};

/// The most inputs that a custom op has.
const MOST_INPUTS: usize = 3;

struct Node {
    operators: Operators,
    operator: Operator,
    /// The arguments and the saved tensors, outside the graph.
    values: Vec<Value<Tensor>>,
    /// The positions of the inputs that need a gradient, and of the op's result.
    tracked: Vec<usize>,
    result: usize,
    is_only_result: bool,
    /// The operator has run already, and the forward pass hands this over.
    made: Mutex<Option<Made>>,
}

/// Runs the operator, and gives the results that it returns. They join the graph if an input is in it.
pub(super) fn run(operators: &Operators, operator: &Operator, mut values: Vec<Value<Tensor>>) -> Result<Vec<Tensor>> {
    let tracked = values.iter().enumerate().filter_map(|(at, value)| Some((at, value.tensor()?.clone())));
    let (tracked, inputs): (Vec<_>, Vec<_>) = tracked.filter(|(_, tensor)| tensor.track_op()).unzip();
    let made = operators.run(operator, &values, !tracked.is_empty())?;
    let (returned, saved): (Vec<_>, Vec<_>) = made.into_iter().partition(|made| made.is_returned);
    values.iter_mut().for_each(|value| *value = value.with_tensor(|tensor| Some(tensor.detach())));
    for made in saved {
        let at = made.at;
        values[at] = Value::Tensor(made.into_tensor());
    }
    let is_only_result = returned.len() == 1;
    let node = |made: Made| {
        let (operators, operator, values, tracked) =
            (operators.clone(), operator.clone(), values.clone(), tracked.clone());
        Node { operators, operator, values, tracked, result: made.at, is_only_result, made: Mutex::new(Some(made)) }
    };
    let join = |made: Made| match &inputs[..] {
        [] => Ok(made.into_tensor()),
        [a] => a.apply_op1(node(made)),
        [a, b] => a.apply_op2(b, node(made)),
        [a, b, c, ..] => a.apply_op3(b, c, node(made)),
    };
    returned.into_iter().map(join).collect()
}

impl Node {
    fn on_cpu(&self) -> Result<(CpuStorage, Shape)> {
        match lock(&self.made).take() {
            Some(Made { storage: Storage::Cpu(storage), layout, .. }) => Ok((storage, layout.shape().clone())),
            _ => bail!("{} has no result on the CPU", self.operator.name()),
        }
    }

    fn on_gpu(&self) -> Result<(CudaStorage, Shape)> {
        match lock(&self.made).take() {
            Some(Made { storage: Storage::Cuda(storage), layout, .. }) => Ok((storage, layout.shape().clone())),
            _ => bail!("{} has no result on the GPU", self.operator.name()),
        }
    }

    fn backward(&self, result: &Tensor, cotangent: &Tensor) -> Result<[Option<Tensor>; MOST_INPUTS]> {
        let (name, parameters) = (self.operator.name(), self.operator.schema().parameters());
        let Some(gradient) = self.operator.gradient(&self.operators.0.operators).map_err(Error::wrap)? else {
            return Err(Error::BackwardNotSupported { op: name });
        };
        if !self.is_only_result || self.tracked.len() > MOST_INPUTS {
            bail!("{name}: a custom op of candle has one result, and gradients for at most {MOST_INPUTS} inputs");
        }
        let argument = |(source, parameter): (&Source, &crate::operator::Parameter)| match source {
            Source::Forward(at) if *at == self.result => Value::Tensor(result.detach()),
            Source::Forward(at) => self.values[*at].clone(),
            Source::Cotangent(at) if *at == self.result => Value::Tensor(cotangent.detach()),
            Source::Needs(inputs) => Value::Bool(inputs.iter().any(|at| self.tracked.contains(at))),
            _ => parameter.default(),
        };
        let values =
            Vec::from_iter(gradient.arguments.iter().zip(gradient.backward.schema().parameters()).map(argument));
        let made = self.operators.run(gradient.backward, &values, false)?;
        let made = Vec::from_iter(made.into_iter().map(|made| (Source::Backward(made.at), made.into_tensor())));
        let mut all = <[Option<Tensor>; MOST_INPUTS]>::default();
        for (slot, &at) in all.iter_mut().zip(&self.tracked) {
            let source = &gradient.gradients[at];
            *slot = match made.iter().find(|(own, _)| own == source) {
                Some((_, tensor)) => Some(tensor.clone()),
                None if *source == Source::Cotangent(self.result) => Some(cotangent.clone()),
                None => bail!("{name} has no gradient for `{}`; detach it", parameters[at].name),
            };
        }
        Ok(all)
    }
}

macro_rules! custom_ops {
    ($($Op:ident ($($input:ident)*) -> $Gradients:ty;)*) => {$(
        #[allow(unused_parens)]
        impl $Op for Node {
            fn name(&self) -> &'static str {
                self.operator.name()
            }

            fn cpu_fwd(&self, $($input: &CpuStorage, _: &Layout),*) -> Result<(CpuStorage, Shape)> {
                self.on_cpu()
            }

            fn cuda_fwd(&self, $($input: &CudaStorage, _: &Layout),*) -> Result<(CudaStorage, Shape)> {
                self.on_gpu()
            }

            fn bwd(&self, $($input: &Tensor,)* result: &Tensor, cotangent: &Tensor) -> Result<$Gradients> {
                self.backward(result, cotangent).map(|[$($input,)* ..]| ($($input),*))
            }
        }
    )*};
}

custom_ops! {
    CustomOp1 (_a) -> Option<Tensor>;
    CustomOp2 (_a _b) -> (Option<Tensor>, Option<Tensor>);
    CustomOp3 (_a _b _c) -> (Option<Tensor>, Option<Tensor>, Option<Tensor>);
}
