//! Upstream marks the address arithmetic of a memref access as never wrapping when read as unsigned, and with a negative
//! stride it does. MLIR keeps those flags where its C API cannot reach them, so they are cleared here.

use inkwell::llvm_sys::prelude::LLVMValueRef;
use inkwell::llvm_sys::{LLVMGEPFlagNUW, LLVMOpcode, core};
use inkwell::values::{AsValueRef, InstructionOpcode};

use super::Module;

pub(super) fn allow_negative(module: &Module) {
    let ir = module.ir();
    let instructions =
        ir.get_functions().flat_map(|function| function.get_basic_blocks()).flat_map(|block| block.get_instructions());
    for address in instructions.filter(|instruction| instruction.get_opcode() == InstructionOpcode::GetElementPtr) {
        let address = address.as_value_ref();
        // SAFETY: it is a `getelementptr`, whose operands after the first are its indices.
        unsafe {
            let flags = core::LLVMGEPGetNoWrapFlags(address);
            if flags & LLVMGEPFlagNUW != 0 {
                core::LLVMGEPSetNoWrapFlags(address, flags & !LLVMGEPFlagNUW);
                (1..core::LLVMGetNumOperands(address))
                    .for_each(|at| allow_wrap(core::LLVMGetOperand(address, at as u32)));
            }
        }
    }
}

/// Clears the flag on a sum of products.
///
/// # Safety
/// `index` is a live value.
unsafe fn allow_wrap(index: LLVMValueRef) {
    // SAFETY: the caller's promise, and the opcode is checked before the flag is touched.
    unsafe {
        let opcode = (!core::LLVMIsAInstruction(index).is_null()).then(|| core::LLVMGetInstructionOpcode(index));
        if matches!(opcode, Some(LLVMOpcode::LLVMAdd | LLVMOpcode::LLVMMul)) && core::LLVMGetNUW(index) != 0 {
            core::LLVMSetNUW(index, 0);
            if opcode == Some(LLVMOpcode::LLVMAdd) {
                (0..2).for_each(|at| allow_wrap(core::LLVMGetOperand(index, at)));
            }
        }
    }
}
