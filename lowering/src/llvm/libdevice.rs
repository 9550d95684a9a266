//! NVIDIA's device maths library, which is built into the compiler.

use inkwell::llvm_sys::{LLVMLinkage, bit_reader, core, linker};
use mosaic_abi::ErrorKind;

use super::{Module, failure};
use crate::Result;

/// The bitcode reader wants words.
#[repr(align(4))]
struct Aligned<T: ?Sized>(T);

static BITCODE: &Aligned<[u8]> = &Aligned(*include_bytes!(env!("MOSAIC_LIBDEVICE")));

/// The functions whose names start with `__nv_`, that the module declares and uses.
fn wanted(module: &Module) -> Vec<String> {
    use inkwell::values::BasicValue;
    let functions = module.ir().get_functions().map(|function| function.as_global_value()).collect::<Vec<_>>();
    let used = functions.iter().filter(|function| function.is_declaration() && function.get_first_use().is_some());
    used.map(|function| function.get_name().to_string_lossy().into_owned())
        .filter(|name| name.starts_with("__nv_"))
        .collect()
}

/// Links in the functions that the module uses. No other is even read.
pub(super) fn link(module: &Module) -> Result<()> {
    if wanted(module).is_empty() {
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
    match wanted(module).first() {
        _ if !linked => Err(failure(ErrorKind::Internal, "cannot link libdevice")),
        Some(name) => {
            Err(failure(ErrorKind::InvalidInput, format!("`@{name}` is declared, but libdevice has no such function")))
        }
        None => Ok(()),
    }
}
