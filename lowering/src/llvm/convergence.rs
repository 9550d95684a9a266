//! Keeps LLVM from moving or copying into a branch what all threads of a warp must reach together.
//!
//! LLVM respects that only where a call is marked `convergent`. It has no such mark on `mma` and `wmma`, and MLIR puts
//! none on inline assembly or on a function that holds a barrier.

use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::llvm_sys::core;
use inkwell::values::{AsValueRef, CallSiteValue};

use super::Module;

/// Each instruction that threads execute together has one of these in its name, in PTX and as an intrinsic.
const COLLECTIVE: [&str; 7] = ["sync", "aligned", "bar", "barrier", "activemask", "mma", "wmma"];

/// The optimiser takes the mark off each function that turns out not to need it.
pub(super) fn mark(module: &Module) {
    let convergent = module.context.create_enum_attribute(Attribute::get_named_enum_kind_id("convergent"), 0);
    for function in module.ir().get_functions().filter(|function| function.count_basic_blocks() > 0) {
        function.add_attribute(AttributeLoc::Function, convergent);
        let instructions = function.get_basic_blocks().into_iter().flat_map(|block| block.get_instructions());
        let calls = instructions.filter_map(|instruction| CallSiteValue::try_from(instruction).ok());
        calls.filter(|&call| needs_mark(call)).for_each(|call| call.add_attribute(AttributeLoc::Function, convergent));
    }
}

/// A direct call of one of the program's functions goes by that function's mark.
fn needs_mark(call: CallSiteValue<'_>) -> bool {
    let mut len = 0;
    // SAFETY: it is a call, and each text is read from a value of its kind, with the length that LLVM gives.
    let text = unsafe {
        let callee = core::LLVMGetCalledValue(call.as_value_ref());
        let text = if !core::LLVMIsAInlineAsm(callee).is_null() {
            core::LLVMGetInlineAsmAsmString(callee, &mut len)
        } else if core::LLVMIsAFunction(callee).is_null() {
            return true;
        } else if core::LLVMGetIntrinsicID(callee) != 0 {
            core::LLVMGetValueName2(callee, &mut len)
        } else {
            return false;
        };
        if text.is_null() { &[] } else { std::slice::from_raw_parts(text.cast::<u8>(), len) }
    };
    text.split(|byte| !byte.is_ascii_alphanumeric()).any(|word| COLLECTIVE.iter().any(|it| it.as_bytes() == word))
}
