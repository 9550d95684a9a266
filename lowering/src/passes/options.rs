//! The passes that options switch on.

use mosaic_abi::ErrorKind;

use crate::device::device_ops;
use crate::ir::Op;
use crate::unit::Unit;
use crate::{Result, Source, pipeline, worker};

pub(crate) fn users_own(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    for (index, pass) in unit.trace.options.passes.iter().enumerate() {
        if pass.is_rust() {
            let (bytecode, diagnostics) = worker::ask_caller(index, root.to_bytecode())?;
            unit.trace.records().diagnostics.extend(diagnostics);
            root.take_contents(unit.cx.parse(&pass.name, &bytecode)?);
        } else {
            match &pass.script {
                Some(script) => apply_script(unit, root, &Source::new(&pass.name, script))?,
                None => pipeline::run_named(unit, &pass.name, root)?,
            }
            unit.cx.verify(root, ErrorKind::InvalidInput).map_err(|error| pass.blame(error))?;
        }
    }
    Ok(())
}

fn apply_script(unit: &Unit<'_>, root: Op, source: &Source) -> Result<()> {
    let apply = || {
        source.check_is_program()?;
        source.check_nesting()?;
        let script = unit.cx.parse_module(source.name(), source.bytes()).map_err(|error| source.explain(error))?;
        let ops = script.walk();
        let main = ops.iter().find(|op| op.name() == "transform.named_sequence" && op.symbol() == "__transform_main");
        let main = main.or_else(|| ops.iter().find(|op| op.name() == "transform.sequence" && op.operands().is_empty()));
        let Some(&main) = main.filter(|main| main.body().is_some_and(|body| body.arguments().len() == 1)) else {
            let error = script.invalid(format!("{} has no transform script to start with", source.name()));
            return Err(error.with_help("write `transform.named_sequence @__transform_main(%root: !transform.any_op)`"));
        };
        unit.cx.transform(&[root], main, "the transform script failed")
    };
    apply().map_err(|mut error| {
        source.quote_in(&mut error.diagnostics);
        error
    })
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
    if unit.trace.options.line_info { add_line_info(unit, root) } else { Ok(()) }
}

/// The same for only the GPU modules at these positions.
pub(crate) fn add_line_info_to(unit: &mut Unit<'_>, root: Op, positions: &[usize]) -> Result<()> {
    for &position in positions {
        let (holder, module) = (unit.cx.new_module(root.loc()), root.children()[position]);
        holder.body().into_iter().for_each(|body| body.insert(module, None));
        add_line_info(unit, holder)?;
        let next = root.children().get(position).copied();
        root.body().into_iter().for_each(|body| body.insert(holder.children()[0], next));
    }
    Ok(())
}

fn add_line_info(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    unit.cx.run_passes(root, "ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly}")
}
