//! What LLVM knows about its intrinsics.

use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::context::Context;
use inkwell::types::FunctionType;

use crate::ir::Type;

/// The positions of the parameters that must be constants. There are none if LLVM has no intrinsic of this name and
/// `!llvm.func` type, which the translation then reports.
pub(crate) fn constant_params(name: &str, ty: Type) -> Vec<usize> {
    let context = Context::create();
    // SAFETY: the translator does not outlive the context, and a function type translates to one.
    let ty = unsafe {
        let translator = mlir_sys::mlirTypeToLLVMIRTranslatorCreate(context.raw().cast());
        let translated = mlir_sys::mlirTypeToLLVMIRTranslatorTranslateType(translator, ty.raw());
        mlir_sys::mlirTypeToLLVMIRTranslatorDestroy(translator);
        FunctionType::new(translated.cast())
    };
    // A declaration gets the attributes of the intrinsic that it names.
    let module = context.create_module("");
    let (function, kind) = (module.add_function(name, ty, None), Attribute::get_named_enum_kind_id("immarg"));
    let is_constant = |&at: &u32| function.get_enum_attribute(AttributeLoc::Param(at), kind).is_some();
    (0..function.count_params()).filter(is_constant).map(|at| at as usize).collect()
}
