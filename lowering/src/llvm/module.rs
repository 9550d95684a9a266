use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;

use inkwell::context::Context;
use inkwell::llvm_sys::prelude::{LLVMDiagnosticInfoRef, LLVMModuleRef};
use inkwell::llvm_sys::{LLVMDiagnosticSeverity, core};
use inkwell::memory_buffer::MemoryBuffer;
use inkwell::module::Linkage;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::FileType;
use mosaic_abi::ErrorKind;
use mosaic_abi::artifact::Location;

use super::{Machine, failure};
use crate::ir::{Cx, Op};
use crate::{Result, Stage};

/// An LLVM module with a context of its own, so that it can move to another thread.
pub(crate) struct Module {
    raw: LLVMModuleRef,
    /// Owns `raw`.
    pub(super) context: Context,
    /// What LLVM has reported. Without a handler, it prints an error and exits.
    errors: Box<RefCell<Vec<String>>>,
    /// Where each function without a body was declared.
    pub(super) declarations: HashMap<String, Location>,
}

// SAFETY: nothing else refers to the context or to anything in it.
unsafe impl Send for Module {}

extern "C" fn on_diagnostic(info: LLVMDiagnosticInfoRef, errors: *mut c_void) {
    // SAFETY: `info` is alive during the call, `errors` is the module's own list, and the text is ours to free.
    unsafe {
        if core::LLVMGetDiagInfoSeverity(info) == LLVMDiagnosticSeverity::LLVMDSError {
            let text = core::LLVMGetDiagInfoDescription(info);
            (*errors.cast::<RefCell<Vec<String>>>())
                .borrow_mut()
                .push(CStr::from_ptr(text).to_string_lossy().into_owned());
            core::LLVMDisposeMessage(text);
        }
    }
}

/// A context, and the list that gets its errors, which must outlive it.
fn new_context() -> (Box<RefCell<Vec<String>>>, Context) {
    let (errors, context) = (Box::<RefCell<Vec<String>>>::default(), Context::create());
    // SAFETY: the list is boxed, and a module drops it after its context.
    unsafe {
        core::LLVMContextSetDiagnosticHandler(
            context.raw(),
            Some(on_diagnostic),
            (&raw const *errors).cast_mut().cast(),
        );
    }
    (errors, context)
}

impl Module {
    /// Reads LLVM IR that names no target.
    pub(crate) fn parse(text: &str, machine: &Machine) -> Result<Self> {
        let text = format!(
            "target datalayout = {:?}\ntarget triple = {:?}\n{text}\0",
            machine.data_layout(),
            machine.triple()
        );
        let (errors, context) = new_context();
        // The parser stops at a zero just past the end of its buffer.
        let parsed = context.create_module_from_ir(MemoryBuffer::create_from_memory_range(
            &text.as_bytes()[..text.len() - 1],
            "simulator",
        ));
        let checked = parsed.and_then(|module| module.verify().map(|()| ManuallyDrop::new(module).as_mut_ptr()));
        let raw = checked.map_err(|error| failure(ErrorKind::Internal, error.to_string_lossy()))?;
        Ok(Self { raw, context, errors, declarations: HashMap::new() })
    }

    pub(super) fn of(cx: &Cx, op: Op, machine: &Machine) -> Result<Self> {
        // Translation gives each load and store the alignment that the layout says, so the layout comes first.
        op.set_attr("llvm.data_layout", cx.string_attr(&machine.data_layout()));
        op.set_attr("llvm.target_triple", cx.string_attr(&machine.triple()));
        let (errors, context) = new_context();
        // SAFETY: both are alive.
        let raw: LLVMModuleRef =
            unsafe { mlir_sys::mlirTranslateModuleToLLVMIR(op.raw(), context.raw().cast()).cast() };
        if raw.is_null() {
            return Err(cx.failure(
                Stage::Llvm,
                ErrorKind::Unsupported,
                "the program does not translate to valid LLVM IR",
            ));
        }
        let declared = op.children_named("llvm.func").into_iter().filter(|function| function.body().is_none());
        let declarations = declared.filter_map(|it| Some((it.symbol(), it.loc().position()?))).collect();
        Ok(Self { raw, context, errors, declarations })
    }

    pub(super) fn ir(&self) -> ManuallyDrop<inkwell::module::Module<'_>> {
        // SAFETY: the module lives as long as its context, which also frees it.
        ManuallyDrop::new(unsafe { inkwell::module::Module::new(self.raw) })
    }

    pub(super) fn raw(&self) -> LLVMModuleRef {
        self.raw
    }

    pub(super) fn print(&self) -> String {
        self.ir().print_to_string().to_string_lossy().into_owned()
    }

    /// Fails if LLVM has reported an error.
    pub(super) fn check(&self) -> Result<()> {
        let errors = self.errors.take();
        let message =
            || errors.iter().map(|error| error.trim_start_matches("<unknown>:0:0: ").trim_end()).collect::<Vec<_>>();
        if errors.is_empty() { Ok(()) } else { Err(failure(ErrorKind::Unsupported, message().join("\n"))) }
    }

    /// Makes every definition but those in `exported` internal, so that it can be inlined, dropped and renamed.
    pub(super) fn hide_all_but(&self, exported: &HashSet<String>) {
        let ir = self.ir();
        for global in ir.get_functions().map(|function| function.as_global_value()).chain(ir.get_globals()) {
            let name = global.get_name().to_string_lossy();
            if exported.contains(&*name) {
                global.set_linkage(Linkage::External);
            } else if !global.is_declaration() && !name.starts_with("llvm.") {
                global.set_linkage(Linkage::Internal);
            }
        }
    }

    /// Renames every internal definition, so that none stands in for a library function that the back end calls.
    pub(super) fn rename_internal(&self) {
        let ir = self.ir();
        let all = ir.get_functions().map(|function| function.as_global_value()).chain(ir.get_globals());
        for global in all.filter(|global| global.get_linkage() == Linkage::Internal) {
            global.set_name(&format!("mosaic.{}", global.get_name().to_string_lossy()));
        }
    }

    /// Unless it `packs`, a default pipeline leaves out the SLP vectorizer.
    pub(super) fn optimize(&self, machine: &Machine, passes: &str, packs: bool) -> Result<()> {
        let options = PassBuilderOptions::create();
        if !packs {
            options.set_loop_slp_vectorization(false);
        }
        let optimized = self.ir().run_passes(passes, &machine.0, options);
        optimized.map_err(|error| failure(ErrorKind::Internal, error.to_string_lossy()))?;
        self.check()
    }

    pub(super) fn emit(&self, machine: &Machine, file_type: FileType) -> Result<Vec<u8>> {
        let buffer = machine.0.write_to_memory_buffer(&self.ir(), file_type);
        self.check()?;
        Ok(buffer.map_err(|error| failure(ErrorKind::Internal, error.to_string_lossy()))?.as_slice().to_vec())
    }
}
