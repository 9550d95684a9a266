//! The builder for a JIT compiler, which learns its element types and ranks only as it runs. What rustc checks for
//! [`Val`](crate::Val) and [`Tensor`](crate::Tensor) is checked here by the trace.

mod tensor;
mod value;

use std::cell::RefCell;

use mosaic_abi::DType;
pub use tensor::DynTensor;
pub use value::DynVal;

use crate::{KernelDef, Param, ir};

/// The type of one of [`DynParams`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DynType {
    /// A number, or a `bool`.
    Scalar(DType),
    /// A tensor of this element type and rank, with any strides, that is only read.
    Tensor(DType, usize),
    /// One that may be written.
    TensorMut(DType, usize),
}

#[derive(Clone, Copy, Debug)]
enum Declared {
    Scalar(DynVal),
    Tensor(DynTensor),
}

/// Any number of a kernel's parameters, whose types are [`DynType`]s. A launch takes a slice of `Arg`s for them.
#[derive(Debug)]
pub struct DynParams(Vec<Declared>);

thread_local! {
    static TYPES: RefCell<Option<Vec<DynType>>> = const { RefCell::new(None) };
}

impl DynParams {
    /// Runs `trace`, in which a kernel's parameter of this type stands for parameters of `types`.
    pub fn of_types<R>(types: &[DynType], trace: impl FnOnce() -> R) -> R {
        struct Restore(Option<Vec<DynType>>);
        impl Restore {
            fn replacing(types: &[DynType]) -> Self {
                Self(TYPES.replace(Some(types.to_vec())))
            }
        }
        impl Drop for Restore {
            fn drop(&mut self) {
                TYPES.set(self.0.take());
            }
        }
        let _restore = Restore::replacing(types);
        trace()
    }

    /// The number at this position.
    #[track_caller]
    pub fn scalar(&self, at: usize) -> DynVal {
        let Some(&Declared::Scalar(scalar)) = self.0.get(at) else {
            ir::error(format!("there is no scalar at position {at} of these {} parameters", self.0.len()));
            return DynVal::constant(DType::F32, 0);
        };
        scalar
    }

    /// The tensor at this position.
    #[track_caller]
    pub fn tensor(&self, at: usize) -> DynTensor {
        let Some(&Declared::Tensor(tensor)) = self.0.get(at) else {
            ir::error(format!("there is no tensor at position {at} of these {} parameters", self.0.len()));
            return DynTensor::parameter("missing", DType::F32, 0, false);
        };
        tensor
    }
}

impl Param for DynParams {
    type Declared = Self;
    type Lent<'a> = &'a Self;

    fn declare(name: &str) -> Self {
        let Some(types) = TYPES.with_borrow(Clone::clone) else {
            ir::error(format!("`{name}` has no types; trace the kernel inside `DynParams::of_types`"));
            return Self(Vec::new());
        };
        let mut declared = Vec::new();
        for (at, ty) in types.into_iter().enumerate() {
            let name = format!("{name}[{at}]");
            declared.push(match ty {
                DynType::Scalar(dtype) => Declared::Scalar(DynVal::parameter(&name, dtype)),
                DynType::Tensor(dtype, rank) => Declared::Tensor(DynTensor::parameter(&name, dtype, rank, false)),
                DynType::TensorMut(dtype, rank) => Declared::Tensor(DynTensor::parameter(&name, dtype, rank, true)),
            });
        }
        Self(declared)
    }

    fn lend(declared: &mut Self) -> &Self {
        declared
    }
}

impl KernelDef<DynParams> {
    /// Traces `body` as a kernel with parameters of these types.
    #[track_caller]
    pub fn trace_dyn(name: &str, types: &[DynType], body: impl FnOnce(&DynParams)) -> Self {
        Self::__trace(name, || body(&DynParams::of_types(types, || DynParams::declare("params"))))
    }
}
