//! LLVM 22's NVPTX target turns an aligned masked load with a constant mask into a plain one, and drops the value that
//! the masked lanes should get. One that claims only its elements' alignment is split into scalars, which is right.

use inkwell::llvm_sys::{core, target};
use inkwell::values::AsValueRef;

use super::Module;

/// This runs after the optimiser, which would work the alignment out again.
pub(super) fn force_scalar(module: &Module) {
    let ir = module.ir();
    for function in
        ir.get_functions().filter(|function| function.get_name().to_bytes().starts_with(b"llvm.masked.load"))
    {
        // SAFETY: an intrinsic is used only by calls, and this one returns a vector and takes its address first.
        unsafe {
            let mut usage = core::LLVMGetFirstUse(function.as_value_ref());
            while !usage.is_null() {
                let call = core::LLVMGetUser(usage);
                let element = core::LLVMGetElementType(core::LLVMTypeOf(call));
                let align = target::LLVMABIAlignmentOfType(target::LLVMGetModuleDataLayout(module.raw()), element);
                core::LLVMSetInstrParamAlignment(call, 1, align);
                usage = core::LLVMGetNextUse(usage);
            }
        }
    }
}
