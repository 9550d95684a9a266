//! Contexts and modules that belong to the caller, in its own process. No handle leads into them.

use std::cell::RefCell;
use std::rc::Rc;

use melior::dialect::DialectRegistry;
use melior::ir::Module;
use melior::ir::operation::OperationLike;
use melior::{Context, utility};
use mosaic_abi::ErrorKind;
use mosaic_process::hold_off_forks;

use super::context::record;
use crate::{Error, Result, Stage};

/// One with all dialects, and with those that `irdl` describes.
pub(crate) fn callers_context(irdl: &str) -> Result<Context> {
    // MLIR has locks of its own.
    let (_hold, registry) = (hold_off_forks(), DialectRegistry::new());
    utility::register_all_dialects(&registry);
    let context = Context::new_with_registry(&registry, false);
    context.load_all_available_dialects();
    match Module::parse(&context, irdl).is_some_and(|definition| utility::load_irdl_dialects(&definition)) {
        true => Ok(context),
        false => Err(Error::new(Stage::Parse, ErrorKind::Internal, None, "the dialect's definition does not load")),
    }
}

/// The writer of bytecode may crash on a module that does not verify.
pub(crate) fn verified_bytecode(module: &Module<'_>) -> Result<Vec<u8>> {
    let (_hold, context, diagnostics) = (hold_off_forks(), module.context(), Rc::new(RefCell::new(Vec::new())));
    // SAFETY: the module keeps its context alive, and the reference does not outlive `context`.
    let context = unsafe { context.to_ref() };
    let sink = diagnostics.clone();
    let handler = context.attach_diagnostic_handler(move |diagnostic| {
        record(&diagnostic, &mut sink.borrow_mut());
        true
    });
    let is_valid = module.as_operation().verify();
    context.detach_diagnostic_handler(handler);
    match is_valid {
        true => Ok(module.as_operation().write_bytecode()),
        false => Err(Error::reported(
            Stage::Parse,
            ErrorKind::InvalidInput,
            diagnostics.take(),
            "the module does not verify",
        )),
    }
}
