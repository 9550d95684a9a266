//! Operators on candle's tensors, where they lie, and as custom ops in its graph of gradients.
//!
//! Tensors on the CPU run on the simulator. Those on a GPU need the feature `candle-cuda`, and run on candle's stream.

#[cfg(feature = "candle-cuda")]
mod cuda;
mod gradient;
mod storage;

use std::fmt;
use std::sync::Arc;

pub use candle_core;
use candle_core::op::BackpropOp;
use candle_core::{Error, Result, Storage, Tensor, bail};
use mosaic_runtime::{Device, SimOptions, Stream};

use self::storage::{Held, Place};
use crate::DType;
use crate::operator::{Meta, Operator, Role, Runner, Value};

const TYPES: [(candle_core::DType, DType); 10] = {
    use candle_core::DType::*;
    [
        (U8, DType::U8),
        (U32, DType::U32),
        (I16, DType::I16),
        (I32, DType::I32),
        (I64, DType::I64),
        (F8E4M3, DType::F8E4M3),
        (BF16, DType::BF16),
        (F16, DType::F16),
        (F32, DType::F32),
        (F64, DType::F64),
    ]
};

fn dtype_of(theirs: candle_core::DType) -> Result<DType> {
    let found = TYPES.iter().find(|(it, _)| *it == theirs).map(|&(_, own)| own);
    found.ok_or_else(|| Error::msg(format!("Mosaic has no elements of {theirs:?}")))
}

/// The device that can reach the tensors of candle's: the simulator, or its GPU in its context.
pub fn device(theirs: &candle_core::Device) -> Result<Device> {
    match theirs {
        candle_core::Device::Cpu => SimOptions::from_env().map(Device::simulator).map_err(Error::wrap),
        #[cfg(feature = "candle-cuda")]
        candle_core::Device::Cuda(gpu) => Device::from_cudarc(gpu.cuda_stream().context()).map_err(Error::wrap),
        _ => bail!("Mosaic cannot run on {theirs:?}; a CUDA device needs its feature `candle-cuda`"),
    }
}

/// Some operators, for the tensors of one of candle's devices. Clones share them, and any thread may use it.
#[derive(Clone)]
pub struct Operators(Arc<Inner>);

struct Inner {
    runner: Runner,
    operators: Vec<Operator>,
    /// It may be borrowed from `theirs`, so it is dropped first.
    stream: Stream,
    theirs: candle_core::Device,
}

/// The arguments of an operator, by name.
#[derive(Debug)]
#[must_use = "a call does nothing until it is run"]
pub struct Call<'a> {
    operators: &'a Operators,
    name: &'a str,
    arguments: Vec<(&'a str, Value<Tensor>)>,
}

impl Operators {
    /// `runner` is for the [`device`] of `theirs`. `operators` has those of their gradients too.
    pub fn new(theirs: &candle_core::Device, runner: &Runner, operators: &[Operator]) -> Result<Self> {
        let device = runner.engine().device();
        let stream = match theirs {
            candle_core::Device::Cpu if device.is_simulator() => device.stream().map_err(Error::wrap)?,
            #[cfg(feature = "candle-cuda")]
            // SAFETY: the result holds `theirs`.
            candle_core::Device::Cuda(gpu) => unsafe { cuda::stream(device, gpu) }.map_err(Error::wrap)?,
            _ => {
                bail!("{device:?} cannot reach the tensors of {theirs:?}; `mosaic::candle::device` gives one that can")
            }
        };
        Ok(Self(Arc::new(Inner {
            runner: runner.clone(),
            operators: operators.to_vec(),
            stream,
            theirs: theirs.clone(),
        })))
    }

    /// Starts a call of the operator of this name.
    pub fn call<'a>(&'a self, name: &'a str) -> Call<'a> {
        Call { operators: self, name, arguments: Vec::new() }
    }

    /// Waits for candle's stream, and reports a check that has failed in a call. Otherwise the next call reports it.
    pub fn synchronize(&self) -> Result<()> {
        self.0.stream.synchronize().map_err(Error::wrap)
    }

    /// Runs an operator. It gives each result, and with `saves` each tensor that its gradient needs, by its position.
    fn run(&self, operator: &Operator, values: &[Value<Tensor>], saves: bool) -> Result<Vec<Made>> {
        let (Inner { runner, stream, theirs, .. }, parameters) = (&*self.0, operator.schema().parameters());
        let (mut metas, mut held) = (Vec::new(), Vec::new());
        for (at, (parameter, value)) in parameters.iter().zip(values).enumerate() {
            let dtype = value.tensor().map(|tensor| dtype_of(tensor.dtype())).transpose()?;
            let shape = |tensor: &Tensor| tensor.dims().iter().map(|&size| size as i64).collect();
            metas.push(value.with_tensor(|it| Some(Meta { dtype: dtype?, shape: shape(it), strides: Vec::new() })));
            let Some(tensor) = value.tensor() else { continue };
            if !tensor.device().same_device(theirs) {
                bail!("{}: `{}` is on {:?}, and not on {theirs:?}", operator.name(), parameter.name, tensor.device());
            }
            held.push(Held { at, name: &parameter.name, tensor, is_written: parameter.is_written() });
        }
        let wanted = operator.schema().wanted_results(&metas, if saves { u32::MAX } else { 0 }).map_err(Error::wrap)?;
        let mut made = Vec::new();
        for (at, result) in wanted.into_iter().enumerate().filter_map(|(at, result)| Some((at, result?))) {
            let Some(&(dtype, _)) = TYPES.iter().find(|(_, own)| *own == result.dtype) else {
                bail!("{}: candle has no tensors of {}", operator.name(), result.dtype);
            };
            let layout =
                candle_core::Layout::contiguous(Vec::from_iter(result.shape.iter().map(|&size| size as usize)));
            let storage = storage::allocate(theirs, layout.shape(), dtype)?;
            made.push(Made { at, storage, layout, is_returned: result.is_returned });
        }
        let places =
            made.iter_mut().map(|it| Place::of_mut(it.at, &mut it.storage, &it.layout)).collect::<Result<_>>()?;
        storage::lend(stream, &held, places, &mut |operands| {
            let mut all = Vec::from_iter(values.iter().map(|value| value.with_tensor(|_| None)));
            operands.iter().for_each(|(at, operand)| all[*at] = operand.clone().into());
            runner.call_in_order(stream, operator, &all)
        })?;
        Ok(made)
    }
}

/// A result that is not yet a tensor.
struct Made {
    at: usize,
    storage: Storage,
    layout: candle_core::Layout,
    is_returned: bool,
}

impl Made {
    fn into_tensor(self) -> Tensor {
        Tensor::from_storage(self.storage, self.layout.shape(), BackpropOp::none(), false)
    }
}

impl<'a> Call<'a> {
    /// Adds a tensor of any strides. One that the operator updates is written in place.
    pub fn tensor(self, name: &'a str, tensor: &Tensor) -> Self {
        self.set(name, Value::Tensor(tensor.clone()))
    }

    /// Adds a number, a flag, a choice or a [`DType`], or an `Option` of one.
    pub fn set(mut self, name: &'a str, value: impl Into<Value<Tensor>>) -> Self {
        self.arguments.push((name, value.into()));
        self
    }

    /// Submits it, and gives its one result.
    pub fn run(self) -> Result<Tensor> {
        self.run_all().map(|[result]| result)
    }

    /// Submits it, and gives its `N` results.
    pub fn run_all<const N: usize>(self) -> Result<[Tensor; N]> {
        let Self { operators, name, arguments } = self;
        let operator = Operator::find(&operators.0.operators, name).map_err(Error::wrap)?;
        let parameters = operator.schema().parameters();
        let mut values = Vec::from_iter(parameters.iter().map(|parameter| parameter.default()));
        for (own, value) in arguments.into_iter().filter(|(_, value)| value.is_given()) {
            let at = operator.schema().position(own).map_err(Error::wrap)?;
            values[at] = match value {
                _ if parameters[at].is_result() => bail!("{name}: `{own}` is a result, which the call makes itself"),
                Value::Int(number) if parameters[at].role == Role::Float => Value::Float(number as f64),
                value => value,
            };
        }
        let results = gradient::run(operators, operator, values)?;
        results.try_into().map_err(|all: Vec<_>| Error::msg(format!("{name} has {} results, and not {N}", all.len())))
    }
}

impl fmt::Debug for Operators {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Operators").field(&self.0.theirs).finish()
    }
}
