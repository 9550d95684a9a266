//! Holds each function to what its parameters promise, and records what a launch may rely on.

use crate::Result;
use crate::describe::{is_function, is_kernel, param_types};
use crate::device::effects::{Callees, is_address, keeps_to_address, written_by};
use crate::device::faults::OUTPUTS;
use crate::device::params::split_count;
use crate::ir::{Attr, Block, Op, Value};
use crate::unit::Unit;

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let callees = Callees::new(&[root.children_named("gpu.module"), vec![root]].concat());
    for function in root.children().into_iter().filter(|&op| is_function(op)) {
        written_params(function, &callees)?;
    }
    for (module, info) in root.children_named("gpu.module").into_iter().zip(&mut unit.modules) {
        for (kernel, info) in module.children().into_iter().filter(|&op| is_kernel(op)).zip(&mut info.kernels) {
            let (types, mut outputs) = (param_types(kernel), Vec::new());
            for index in written_params(kernel, &callees)? {
                let (ty, first) = (types[index], types[..index].iter().map(|&ty| split_count(ty)).sum::<usize>());
                if let Some(bits @ (1 | 8 | 16 | 32 | 64)) = ty.element().width().filter(|_| ty.is_memref()) {
                    outputs.extend([first as i64, ty.shape().len() as i64, bits.into()]);
                }
            }
            if !outputs.is_empty() {
                kernel.set_attr(OUTPUTS, unit.cx.i64_array_attr(&outputs));
            }
            for index in (0..types.len()).filter(|&index| kernel.param_attr(index, "mosaic.cleared").is_some()) {
                let is_written =
                    kernel.param_attr(index, "mosaic.access").and_then(Attr::string).as_deref() == Some("write");
                let ty = types[index];
                if !(is_written && ty.is_memref() && ty.shape().len() == 1 && ty.element().int_width() == Some(32)) {
                    let what = "a memref of `i32` with one axis, which is marked \"write\"";
                    return Err(kernel.invalid(format!("parameter {index} has `mosaic.cleared`, and must be {what}")));
                }
                info.cleared.push(types[..index].iter().map(|&ty| split_count(ty)).sum());
            }
            info.waits_for_previous = waits_in_time(kernel);
        }
    }
    Ok(())
}

/// The positions of the parameters that `function` writes to. It fails if one of them is marked as only read.
fn written_params(function: Op, callees: &Callees) -> Result<Vec<usize>> {
    let params = function.body().map(Block::arguments).unwrap_or_default();
    let mut written = Vec::new();
    for (index, &param) in params.iter().enumerate().take(param_types(function).len()) {
        let text = |name: &str| function.param_attr(index, name).and_then(Attr::string);
        let is_read_only = text("mosaic.access").as_deref() == Some("read");
        if !(is_read_only || is_kernel(function) && param.ty().is_memref()) {
            continue;
        }
        let Some(write) = callees.accesses(param).into_iter().find(|access| access.writes) else { continue };
        if is_read_only {
            let name = text("mosaic.name").map_or_else(|| index.to_string(), |name| format!("`{name}`"));
            return Err(write
                .op
                .invalid(format!(
                    "this writes to parameter {name} of `@{}`, which is marked \"read\"",
                    function.symbol()
                ))
                .with_help("mark it with `mosaic.access = \"write\"`"));
        }
        written.push(index);
    }
    Ok(written)
}

/// Whether the kernel waits for the one ahead of it, and no thread can reach global memory before it has, but to read
/// a parameter that allows that.
fn waits_in_time(kernel: Op) -> bool {
    let params = kernel.body().map(Block::arguments).unwrap_or_default();
    let is_marked = |&at: &usize| kernel.param_attr(at, "mosaic.early_reads").is_some();
    let early: Vec<Value> =
        (0..param_types(kernel).len()).filter(is_marked).flat_map(|at| params.get(at).copied()).collect();
    let mut blocks = kernel.regions().into_iter().flat_map(|region| region.blocks());
    let at_entry = blocks.next().and_then(|entry| has_waited(entry, false, &early));
    at_entry.is_some_and(|waited| blocks.all(|block| has_waited(block, waited, &early).is_some()))
        && kernel.walk().into_iter().any(is_wait)
}

fn is_wait(op: Op) -> bool {
    op.name() == "nvvm.griddepcontrol" && op.attr("kind").is_some_and(|kind| kind.case() == "wait")
}

/// Whether every thread has waited at the end of `block`, or `None` if one may reach global memory too early.
fn has_waited(block: Block, mut waited: bool, early: &[Value]) -> Option<bool> {
    for op in block.ops() {
        if waited || is_wait(op) {
            return Some(true);
        }
        if may_reach_global_memory(op, early) {
            return None;
        }
        let inside =
            op.regions().into_iter().flat_map(|region| region.blocks()).map(|inner| has_waited(inner, false, early));
        waited = inside.collect::<Option<Vec<bool>>>()? == [true, true] && op.name() == "scf.if";
    }
    Some(waited)
}

fn may_reach_global_memory(op: Op, early: &[Value]) -> bool {
    // An upstream op that is not known to write may still do so.
    let is_load =
        matches!(op.name(), "memref.load" | "vector.load") || op.definition().is_some() && written_by(op).is_none();
    let whole = |part: &Value| part.definer().filter(|op| op.name() == "memref.subview").map(|op| op.operand(0));
    let may_be_early =
        |value: &Value| is_load && std::iter::successors(Some(*value), whole).any(|it| early.contains(&it));
    let is_global = |value: &Value| {
        let is_own = value.definer().is_some_and(|op| op.name().ends_with(".alloca"));
        is_address(*value) && !is_own && !matches!(value.ty().address_space(), Some(3 | 5 | 7))
    };
    match op.name() {
        "func.call" | "func.call_indirect" | "llvm.call" => op.is_opaque_call(),
        "llvm.inline_asm" | "nvvm.inline_ptx" | "nvgpu.tma.async.load" | "nvgpu.tma.async.store" => true,
        _ => !keeps_to_address(op) && op.operands().iter().any(|it| is_global(it) && !may_be_early(it)),
    }
}
