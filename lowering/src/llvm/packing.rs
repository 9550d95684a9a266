//! Whether LLVM's SLP vectorizer can gain anything. It pairs scalars that share a register or an instruction, and on the long
//! reductions of `f32` in attention its search alone takes as long as all other passes.

use inkwell::llvm_sys::{LLVMTypeKind, core};
use inkwell::values::{AsValueRef, InstructionValue};
use mosaic_dialect::{Feature, Features};

use super::Module;

pub(super) fn may_pay(module: &Module, features: Features) -> bool {
    let ir = module.ir();
    let blocks = ir.get_functions().flat_map(|function| function.get_basic_blocks());
    features.has(Feature::PackedFloats) || blocks.flat_map(|block| block.get_instructions()).any(is_narrow)
}

/// Whether it gives a scalar that does not fill a register.
fn is_narrow(instruction: InstructionValue<'_>) -> bool {
    // SAFETY: the instruction is alive, and only an integer type is asked for its width.
    unsafe {
        let ty = core::LLVMTypeOf(instruction.as_value_ref());
        match core::LLVMGetTypeKind(ty) {
            LLVMTypeKind::LLVMIntegerTypeKind => (2..32).contains(&core::LLVMGetIntTypeWidth(ty)),
            kind => matches!(kind, LLVMTypeKind::LLVMHalfTypeKind | LLVMTypeKind::LLVMBFloatTypeKind),
        }
    }
}
