//! What a launcher must know about the kernels of a module.

use mosaic_abi::DType;
use mosaic_abi::artifact::{KernelInfo, Param, ParamType};

use crate::syntax::{Class, Function, Module, Operand, Variable};

fn param_type(variable: &Variable<'_>) -> ParamType {
    match (variable.is_array, variable.ty.class, variable.bytes) {
        (true, _, 128) if variable.align >= 64 => ParamType::TensorMap,
        (false, Class::Float, 4) => ParamType::Scalar(DType::F32),
        (false, Class::Float, 8) => ParamType::Scalar(DType::F64),
        // PTX does not tell an address from a number of its size, and a pointer takes either.
        (false, _, 8) => ParamType::Pointer,
        (false, _, 4) => ParamType::Scalar(DType::I32),
        (false, _, 2) => ParamType::Scalar(DType::I16),
        (false, _, 1) => ParamType::Scalar(DType::I8),
        (_, _, bytes) => ParamType::Bytes(bytes),
    }
}

impl Function<'_> {
    /// The sizes along x, y and z that a directive gives.
    pub(crate) fn sizes(&self, directive: &str) -> Option<[usize; 3]> {
        let sizes = self.directives.get(directive)?;
        Some(std::array::from_fn(|axis| sizes.get(axis).copied().unwrap_or(1)))
    }
}

impl Module<'_> {
    /// Its kernels, without their keys and resources.
    pub fn kernels(&self) -> Vec<KernelInfo> {
        let param = |operand: &Operand<'_>| {
            let Operand::Variable(index, _) = *operand else { return None };
            let mut param = Param::default();
            param.ty = param_type(&self.variables[index]);
            Some(param)
        };
        let describe = |function: &Function<'_>| {
            let mut info = KernelInfo::default();
            (info.name, info.symbol) = (function.name.into(), function.name.into());
            info.params = function.params.iter().filter_map(param).collect();
            (info.threads, info.cluster) = (function.sizes("reqntid"), function.sizes("reqnctapercluster"));
            // A programmatic launch is made as it is asked for, so that a missing wait shows.
            info.waits_for_previous = true;
            info
        };
        self.functions.iter().filter(|function| function.is_kernel && function.body.is_some()).map(describe).collect()
    }
}
