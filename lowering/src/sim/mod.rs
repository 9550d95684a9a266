//! Compiles a GPU module for the simulator.
//!
//! The input is the `llvm` and `nvvm` dialects, before any op has become inline assembly. Whatever needs a GPU becomes a
//! call of a hook, and LLVM compiles the rest for the host. [`mosaic_abi::sim`] describes the hooks. A module with
//! a user's inline assembly goes through its PTX instead, as all do where the options say so.

mod accumulators;
mod arithmetic;
mod emitter;
mod instructions;
mod kernels;
mod memory;
mod polls;
mod values;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use mosaic_abi::artifact::GpuModule;
use mosaic_abi::sim::{self, Code, Variable};

use self::emitter::{Emitter, Sites};
use crate::describe::is_kernel;
use crate::ir::{Attr, Cx, Op};
use crate::llvm::{self, Machine};
use crate::passes::library_names::source_name;
use crate::trace::Trace;
use crate::unit::Unit;
use crate::worker::Job;
use crate::{Result, passes};

/// The GPU modules, as they were where the way to the simulator leaves that to PTX.
pub(crate) struct Branch {
    root: Op,
    modules: Vec<GpuModule>,
    /// The indices of those that are simulated from their PTX, which `root` lacks.
    pub through_ptx: Vec<usize>,
}

pub(crate) fn branch(unit: &Unit<'_>, devices: Op) -> Branch {
    let (root, mut through_ptx) = (unit.cx.copy_module(devices), Vec::new());
    for (index, module) in root.children_named("gpu.module").into_iter().enumerate() {
        if unit.trace.options.through_ptx || module.walk().into_iter().any(instructions::is_assembly) {
            through_ptx.push(index);
            module.erase();
        }
    }
    Branch { root, modules: unit.modules.clone(), through_ptx }
}

/// Gives the index of each of the other modules, with the job that yields its encoded [`Code`].
pub(crate) fn lower(unit: &mut Unit<'_>, branch: &Branch, trace: &Arc<Trace>) -> Result<Vec<(usize, Job<Vec<u8>>)>> {
    let indices: Vec<usize> = (0..branch.modules.len()).filter(|index| !branch.through_ptx.contains(index)).collect();
    let (cx, root) = (unit.cx, branch.root);
    let mut tables = trace.timed("simulator MLIR", || {
        cx.run_passes(root, "convert-arith-to-llvm,reconcile-unrealized-casts")?;
        root.children_named("gpu.module").into_iter().map(|module| rewrite(cx, module)).collect::<Result<Vec<_>>>()
    })?;
    let infos =
        indices.iter().flat_map(|&index| unit.modules[index].kernels.iter().zip(&branch.modules[index].kernels));
    for (kernel, (now, then)) in tables.iter_mut().flat_map(|code| &mut code.kernels).zip(infos) {
        kernel.moved_shared_bytes = now.dynamic_shared_bytes - then.dynamic_shared_bytes;
    }
    trace.dump("simulator.mlir", || root.print())?;
    passes::check_lowered::run(unit, root)?;
    let job = |((op, mut code), index): ((Op, Code), usize)| {
        let module = trace.timed("translate", || llvm::translate(cx, op, &Machine::simulator()?))?;
        let trace = trace.clone();
        let job: Job<Vec<u8>> = Box::new(move || {
            let entries = (0..code.kernels.len()).map(sim::entry_symbol);
            let gaps = (0..code.globals.len()).flat_map(|index| [0, 1].map(|fill| gap_symbol(index, fill)));
            let exported = entries.chain(gaps).chain(code.globals.iter().map(|global| global.name.clone())).collect();
            // These take apart the aggregates, which the quick instruction selector leaves to the slow one.
            let passes = "function(mem2reg,instsimplify,adce),globaldce";
            code.object =
                trace.timed("simulator code generation", || llvm::to_simulator_object(&module, &exported, passes))?;
            Ok(code.encode())
        });
        Ok((index, job))
    };
    root.children_named("gpu.module").into_iter().zip(tables).zip(indices).map(job).collect()
}

fn rewrite(cx: &Cx, module: Op) -> Result<Code> {
    let mut code = Code::default();
    let mut shared = HashMap::new();
    for global in module.children_named("llvm.mlir.global") {
        let (bytes, natural) = values::layout(global.attr("global_type").and_then(Attr::ty).expect("a verified op"));
        let align = global.attr("alignment").and_then(Attr::int).map_or(natural, |align| align as usize);
        let variable = Variable { name: global.symbol(), bytes, align };
        if global.attr("addr_space").and_then(Attr::int) == Some(3) {
            shared.insert(global.symbol(), code.shared.len());
            code.shared.push(Variable { name: source_name(global), ..variable });
            global.erase();
        } else {
            global.set_attr("alignment", cx.int_attr(cx.ty("i64"), align.max(16) as i64));
            add_gaps(cx, global, code.globals.len());
            code.globals.push(variable);
        }
    }

    let (functions, declared): (Vec<Op>, Vec<Op>) =
        module.children_named("llvm.func").into_iter().partition(|function| function.body().is_some());
    let defined: HashSet<String> = functions.iter().map(|function| function.symbol()).collect();
    let mut sites = Sites::default();
    let mut reached = HashMap::new();
    for &function in &functions {
        if !is_kernel(function) {
            copy_values_passed_in_memory(cx, function);
        }
        let mut emitter = Emitter::new(cx, function, &mut sites);
        instructions::rewrite(&mut emitter, &defined, &shared)?;
        reached.insert(function, emitter.finish());
        code.frame_bytes = code.frame_bytes.max(values::frame_bound(function));
    }
    declared.into_iter().for_each(Op::erase);
    code.sites = sites.into_list();
    code.kernels = kernels::add_entries(cx, module, &functions, &reached);
    emitter::declare_hooks(cx, module);
    module.remove_attr("targets");
    Ok(code)
}

fn gap_symbol(index: usize, fill: u8) -> String {
    format!("__mosaic_gap_{index}_{fill}")
}

/// Keeps the next variable away from this one, so that an access just outside either is in none, whatever its address
/// was computed from. Variables of zeros have a section of their own, so there is a gap for each.
fn add_gaps(cx: &Cx, global: Op, index: usize) {
    const BYTES: usize = 64;
    for fill in [0, 1] {
        let gap = cx.after(global).op("llvm.mlir.global").attr("sym_name", cx.string_attr(&gap_symbol(index, fill)));
        let gap = gap.attr("global_type", cx.type_attr(cx.ty(&format!("!llvm.array<{BYTES} x i8>"))));
        let gap = gap.attr_text("value", &format!("dense<{fill}> : tensor<{BYTES}xi8>"));
        let gap = gap.attr_text("linkage", "#llvm.linkage<external>").regions(1).build();
        global.attr("constant").into_iter().for_each(|constant| gap.set_attr("constant", constant));
    }
}

/// The host's calls would copy a `byval` argument themselves, from an address that only the simulator can follow.
fn copy_values_passed_in_memory(cx: &Cx, function: Op) {
    let Some(body) = function.body() else { return };
    for (index, argument) in body.arguments().into_iter().enumerate() {
        let Some(ty) = function.param_attr(index, "llvm.byval").and_then(Attr::ty) else { continue };
        let at = cx.at_start(body, function.loc());
        let copy = at.alloca(ty);
        copy.set_type(argument.ty());
        if let Some((alloca, align)) = copy.definer().zip(function.param_attr(index, "llvm.align")) {
            alloca.set_attr("alignment", align);
        }
        argument.replace_uses_with(copy);
        let bytes = at.int("i64", values::layout(ty).0 as i64);
        at.op("llvm.intr.memcpy").operands(&[copy, argument, bytes]).attr_text("isVolatile", "false").build();
    }
}
