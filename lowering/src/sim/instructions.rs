//! Decides what becomes of each op of a function.

use std::collections::{HashMap, HashSet};

use mosaic_abi::rt::dtype_code;
use mosaic_abi::sim::{LOOP, Site};
use mosaic_dialect::Opcode;

use super::emitter::{Emitter, site_at};
use super::{accumulators, arithmetic, memory, polls, values};
use crate::Result;
use crate::describe::is_kernel;
use crate::dialect::{self, ASSERT, POLL};
use crate::ir::{Attr, Op, Value};
use crate::passes::atomics;
use crate::passes::intrinsics::called_intrinsic;

/// Hints, which mean nothing here or would let LLVM drop a check.
const IGNORED: [&str; 5] =
    [POLL, "llvm.intr.assume", "llvm.intr.lifetime.start", "llvm.intr.lifetime.end", "llvm.intr.prefetch"];

/// The intrinsics that take a pointer and never follow it, by how their names start.
const KEEP_TO_THE_ADDRESS: &[&str] = &[
    "llvm.intr.ptrmask",
    "llvm.intr.stackrestore",
    "llvm.intr.dbg.",
    "llvm.intr.invariant.",
    "llvm.intr.launder.",
    "llvm.intr.strip.",
    "llvm.intr.is.constant",
    "llvm.intr.ssa.copy",
    "llvm.intr.ptr.annotation",
    "llvm.intr.var.annotation",
    "llvm.intr.vector.",
    "llvm.intr.vp.select",
    "llvm.intr.vp.merge",
];

/// The op's name, or for a call of an intrinsic by name, the name that an op for it would have.
fn name_of(op: Op) -> String {
    called_intrinsic(op).map_or_else(|| op.name().to_owned(), |name| name.replacen("llvm.", "llvm.intr.", 1))
}

/// Whether the host would follow a pointer for this op, which only the simulator's check can make safe.
fn reaches_memory(op: Op, name: &str) -> bool {
    (name.starts_with("llvm.intr.") || name == "llvm.va_arg")
        && op.operands().iter().any(|operand| operand.ty().element().is_pointer())
        && !KEEP_TO_THE_ADDRESS.iter().any(|start| name.starts_with(start))
}

/// Whether it is inline assembly that has no model. What upstream makes of a sparse product has one.
pub(super) fn is_assembly(op: Op) -> bool {
    let text = || op.attr("asm_string").and_then(Attr::string).unwrap_or_default();
    let is_sparse_product = || text().starts_with("mma.sp.sync.aligned.") && text().contains(",0x");
    op.name() == "nvvm.inline_ptx"
        || op.name() == "llvm.inline_asm" && !accumulators::is_identity(op) && !is_sparse_product()
}

/// `defined` names the module's functions that have a body, and `shared` numbers its variables in shared memory.
pub(super) fn rewrite(
    emitter: &mut Emitter<'_>,
    defined: &HashSet<String>,
    shared: &HashMap<String, usize>,
) -> Result<()> {
    let (cx, function) = (emitter.cx, emitter.function);
    let ops = std::mem::take(&mut emitter.ops);
    if let (false, Some(&first)) = (is_kernel(function), ops.first()) {
        emitter.execute(cx.before(first), site_at(function, "sim.enter"), &[], &[]);
    }
    polls::mark_blind(cx, function, &ops);
    accumulators::check_uses(emitter, &ops);
    mark_loops(emitter);
    for op in ops {
        let at = cx.before(op);
        let text = |name: &str| op.attr(name).and_then(Attr::string).unwrap_or_default();
        let name = name_of(op);
        match op.name() {
            _ if IGNORED.iter().any(|start| name.starts_with(start)) && op.results().is_empty() => op.erase(),
            "llvm.mlir.addressof" => {
                let symbol = op.attr("global_name").and_then(Attr::symbol).unwrap_or_default().1;
                if let Some(variable) = shared.get(&symbol) {
                    let site = Site { name: "sim.shared".into(), ..Site::default() }.with("variable", variable);
                    replace(emitter, op, site);
                }
            }
            "llvm.alloca" => {
                let (bytes, align) = values::layout(op.attr("elem_type").and_then(Attr::ty).expect("a verified op"));
                let align = op.attr("alignment").and_then(Attr::int).map_or(align, |align| align as usize);
                // Two allocations at one source position must still have a site each.
                let site = site_at(op, "sim.local").with("bytes", bytes).with("align", align);
                replace(emitter, op, site.with("number", emitter.site_count()));
            }
            "llvm.unreachable" => drop(emitter.execute(at, site_at(op, "llvm.unreachable"), &[], &[])),
            "llvm.inline_asm" if accumulators::is_identity(op) => forward(emitter, op),
            accumulators::PIN => op.replace_with(&op.operands()),
            _ if op.is(Opcode::AddVector) => {
                let (address, vector) = (op.operand(0), op.operand(1));
                for lane in 0..vector.ty().lanes() {
                    let element = at.offset(address, lane as usize * values::stored_bytes(vector.ty().element()));
                    let add = atomics::update(at, "add", element, at.lane(vector, lane)).definer();
                    add.into_iter().for_each(|add| _ = memory::rewrite(emitter, add, add.name()));
                }
                op.erase();
            }
            _ if op.is(Opcode::AndOr) => {
                op.replace_with(&[at.binary(
                    "llvm.or",
                    at.binary("llvm.and", op.operand(0), op.operand(1)),
                    op.operand(2),
                )]);
            }
            "llvm.call" => {
                if let Some(callee) = op.callee().filter(|callee| !defined.contains(callee)) {
                    replace(emitter, op, site_at(op, &callee));
                }
            }
            "llvm.call_intrinsic" if text("intrin").starts_with("llvm.nvvm.") => {
                replace(emitter, op, site_at(op, &text("intrin")));
            }
            ASSERT => {
                let check = dialect::assertion_site(op)?;
                let site = site_at(op, ASSERT).with("message", &check.message);
                replace(emitter, op, check.values.iter().fold(site, |site, &ty| site.with("type", dtype_code(ty))));
            }
            "llvm.fence" | "llvm.inline_asm" | "llvm.intr.trap" | "llvm.intr.debugtrap" | "llvm.intr.ubsantrap" => {
                replace(emitter, op, described(op));
            }
            _ if matches!(op.dialect(), "nvvm" | "mosaic") => replace(emitter, op, described(op)),
            _ if memory::rewrite(emitter, op, &name) => {}
            _ if reaches_memory(op, &name) => replace(emitter, op, site_at(op, &name)),
            _ => arithmetic::rewrite(cx, op),
        }
    }
    Ok(())
}

/// Every cycle of blocks has a branch that does not lead forwards.
fn mark_loops(emitter: &mut Emitter<'_>) {
    let mut seen = HashSet::new();
    for block in emitter.function.regions().into_iter().flat_map(|region| region.blocks()) {
        seen.insert(block);
        if let Some(branch) = block.terminator().filter(|op| op.successors().iter().any(|to| seen.contains(to))) {
            emitter.execute(emitter.cx.before(branch), Site { name: LOOP.into(), ..Site::default() }, &[], &[]);
        }
    }
}

/// The site of an op, with all its attributes.
fn described(op: Op) -> Site {
    let attrs = op.attrs().into_iter().filter(|(name, _)| name != "operandSegmentSizes");
    attrs.fold(site_at(op, op.name()), |site, (name, value)| {
        let number = value.int().map(|number| number.to_string());
        site.with(&name, number.or_else(|| value.string()).unwrap_or_else(|| value.to_string()))
    })
}

fn replace(emitter: &mut Emitter<'_>, op: Op, site: Site) {
    let groups: Vec<Vec<Value>> = match op.has_attr("operandSegmentSizes") && op.dialect() != "llvm" {
        true => op.operand_groups(),
        false => op.operands().into_iter().map(|operand| vec![operand]).collect(),
    };
    op.replace_with(&emitter.execute(emitter.cx.before(op), site, &groups, &op.result_types()));
}

/// Replaces an optimisation barrier by the values that pass through it.
fn forward(emitter: &Emitter<'_>, op: Op) {
    let at = emitter.cx.before(op);
    let mut operands = op.operands().into_iter();
    let mut result = |ty: crate::ir::Type| match ty.fields() {
        Some(_) => operands.by_ref().enumerate().fold(at.value("llvm.mlir.poison", &[], ty), |whole, (index, part)| {
            values::with_member(at, whole, index, part)
        }),
        None => op.operand(0),
    };
    op.replace_with(&op.result_types().into_iter().map(&mut result).collect::<Vec<_>>());
}
