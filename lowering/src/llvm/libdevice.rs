//! NVIDIA's device maths library, which is built into the compiler.

use inkwell::llvm_sys::{LLVMLinkage, bit_reader, core, linker};
use inkwell::values::{BasicValue, FunctionValue};
use mosaic_abi::ErrorKind;

use super::{Module, failure};
use crate::{Error, Result, Stage};

/// The bitcode reader wants words.
#[repr(align(4))]
struct Aligned<T: ?Sized>(T);

static BITCODE: &Aligned<[u8]> = &Aligned(*include_bytes!(env!("MOSAIC_LIBDEVICE")));

fn spell_type(function: FunctionValue<'_>) -> String {
    function.get_type().print_to_string().to_string_lossy().into_owned()
}

/// The names and types of the `__nv_*` functions that the module declares and uses.
fn wanted(module: &Module) -> Vec<(String, String)> {
    let is_wanted = |function: &FunctionValue<'_>| {
        let global = function.as_global_value();
        global.is_declaration()
            && global.get_first_use().is_some()
            && global.get_name().to_bytes().starts_with(b"__nv_")
    };
    let ir = module.ir();
    ir.get_functions()
        .filter(is_wanted)
        .map(|it| (it.get_name().to_string_lossy().into_owned(), spell_type(it)))
        .collect()
}

/// Links in the functions that the module uses. No other is even read.
pub(super) fn link(module: &Module) -> Result<()> {
    let declared = wanted(module);
    if declared.is_empty() {
        return Ok(());
    }
    // SAFETY: the bitcode is static. The lazy module takes over the buffer, and the linker takes over the lazy module.
    let linked = unsafe {
        let buffer = core::LLVMCreateMemoryBufferWithMemoryRange(
            BITCODE.0.as_ptr().cast(),
            BITCODE.0.len(),
            c"libdevice".as_ptr(),
            0,
        );
        let mut library = std::ptr::null_mut();
        bit_reader::LLVMGetBitcodeModuleInContext2(module.context.raw(), buffer, &mut library) == 0 && {
            core::LLVMSetTarget(library, core::LLVMGetTarget(module.raw()));
            core::LLVMSetDataLayout(library, core::LLVMGetDataLayoutStr(module.raw()));
            // The linker brings a function of this linkage over only when something refers to it.
            let mut function = core::LLVMGetFirstFunction(library);
            while !function.is_null() {
                if core::LLVMIsDeclaration(function) == 0
                    && core::LLVMGetLinkage(function) == LLVMLinkage::LLVMExternalLinkage
                {
                    core::LLVMSetLinkage(function, LLVMLinkage::LLVMLinkOnceODRLinkage);
                }
                function = core::LLVMGetNextFunction(function);
            }
            linker::LLVMLinkModules2(module.raw(), library) == 0
        }
    };
    module.check()?;
    if !linked {
        return Err(failure(ErrorKind::Internal, "cannot link libdevice"));
    }
    for (name, ty) in declared {
        let defined = module.ir().get_function(&name).filter(|it| it.count_basic_blocks() > 0).map(spell_type);
        let problem = match defined {
            None => "is declared, but libdevice has no such function".into(),
            Some(own) if own != ty => format!("is declared as `{ty}`, and libdevice has it as `{own}`"),
            Some(_) => continue,
        };
        let location = module.declarations.get(&name).cloned();
        return Err(Error::new(Stage::Llvm, ErrorKind::InvalidInput, location, format!("`@{name}` {problem}")));
    }
    Ok(())
}
