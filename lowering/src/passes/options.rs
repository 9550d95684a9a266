//! The passes that options switch on.

use mosaic_abi::ErrorKind;

use crate::device::device_ops;
use crate::ir::Op;
use crate::unit::Unit;
use crate::{Error, Result, Stage, pipeline};

pub(crate) fn users_own(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    for pass in &unit.trace.options.passes {
        match &pass.body {
            None => pipeline::run_named(unit, &pass.name, root)?,
            Some(body) => unit.cx.with_melior(root, &**body).map_err(|message| {
                Error::new(
                    Stage::Lower,
                    ErrorKind::InvalidInput,
                    None,
                    format!("the pass `{}` failed: {message}", pass.name),
                )
            })?,
        }
        unit.cx
            .verify(root, ErrorKind::InvalidInput)
            .map_err(|error| error.with_note(None, format!("after the pass `{}`", pass.name)))?;
    }
    Ok(())
}

/// Infinities and NaNs keep their meaning, since kernels use them as masks.
pub(crate) fn fast_math(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    if unit.trace.options.fast_math {
        let flags = unit.cx.attr("#arith.fastmath<reassoc,nsz,arcp,contract,afn>");
        device_ops(root).into_iter().filter(|op| op.has_attr("fastmath")).for_each(|op| op.set_attr("fastmath", flags));
    }
    Ok(())
}

pub(crate) fn line_info(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    if !unit.trace.options.line_info {
        return Ok(());
    }
    unit.cx.run_passes(root, "ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}")
}
