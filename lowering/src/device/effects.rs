//! What a function does to the memory that it is given.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::{Opcode, Role};

use crate::ir::{Attr, Block, Op, Value};
use crate::tiles::flow;

/// The ops that write to memory, by the position of its memref or pointer among their operands.
const WRITERS: [&[&str]; 2] = [
    &[
        "llvm.atomicrmw",
        "llvm.cmpxchg",
        "llvm.intr.memcpy",
        "llvm.intr.memcpy.inline",
        "llvm.intr.memmove",
        "llvm.intr.memset",
        "llvm.intr.memset.inline",
        "memref.generic_atomic_rmw",
        "nvvm.cp.async.bulk.global.shared.cta",
        "nvvm.wmma.store",
        "vector.compressstore",
        "vector.maskedstore",
        "vector.scatter",
    ],
    &[
        "affine.store",
        "affine.vector_store",
        "gpu.subgroup_mma_store_matrix",
        "llvm.intr.masked.compressstore",
        "llvm.intr.masked.scatter",
        "llvm.intr.masked.store",
        "llvm.store",
        "memref.atomic_rmw",
        "memref.copy",
        "memref.store",
        "nvgpu.warpgroup.mma.store",
        "vector.store",
        "vector.transfer_write",
    ],
];

/// An op that reads or writes a memory.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub op: Op,
    pub writes: bool,
}

pub(crate) fn is_address(value: Value) -> bool {
    value.ty().is_memref() || value.ty().is_unranked_memref() || value.ty().element().is_pointer()
}

pub(crate) fn written_by(op: Op) -> Option<Value> {
    match WRITERS.iter().position(|names| names.contains(&op.name())) {
        Some(at) => Some(op.operand(at)),
        // Their async tokens come first.
        None if ["gpu.memcpy", "gpu.memset"].contains(&op.name()) => {
            op.operands().into_iter().find(|&it| is_address(it))
        }
        None => {
            let mut effects = op.definition()?.effects.iter();
            effects.any(|effect| effect.writes && effect.operand == Role::Memref).then(|| op.the(Role::Memref))
        }
    }
}

/// Whether `op` works with the address that it is given, and not with what lies there.
pub(crate) fn keeps_to_address(op: Op) -> bool {
    const STARTS: &[&str] = &[
        "arith.",
        "builtin.",
        "cf.",
        "index.",
        "llvm.addrspacecast",
        "llvm.bitcast",
        "llvm.br",
        "llvm.cond_br",
        "llvm.extractvalue",
        "llvm.getelementptr",
        "llvm.icmp",
        "llvm.insertvalue",
        "llvm.inttoptr",
        "llvm.ptrtoint",
        "llvm.select",
        "memref.assume_alignment",
        "memref.cast",
        "memref.collapse_shape",
        "memref.dim",
        "memref.expand_shape",
        "memref.extract_",
        "memref.memory_space_cast",
        "memref.prefetch",
        "memref.rank",
        "memref.reinterpret_cast",
        "memref.reshape",
        "memref.subview",
        "memref.transpose",
        "memref.view",
        "nvvm.prefetch",
        "scf.",
        "vector.type_cast",
    ];
    STARTS.iter().any(|start| op.name().starts_with(start)) || op.is(Opcode::Prefetch)
}

/// Whether `result` of `op` points into the same memory as its operand at `at`, which may be an address as an integer.
fn points_alike(op: Op, at: usize, result: Value) -> bool {
    let name = op.name().split_once('.').map_or("", |(_, name)| name);
    match name {
        "select" => at > 0,
        "add" | "addi" | "and" | "andi" | "or" | "ori" | "insertvalue" => true,
        "sub" | "subi" | "index_cast" | "index_castui" | "casts" | "castu" | "inttoptr" | "ptrtoint" => at == 0,
        "extract_aligned_pointer_as_index" | "unrealized_conversion_cast" => true,
        _ => {
            at == 0
                && keeps_to_address(op)
                && is_address(result)
                && (is_address(op.operand(0)) || name == "extractvalue")
        }
    }
}

/// The addresses that are loaded from the memory which `slot` points into.
fn loaded_from(slot: Value) -> Vec<Value> {
    let (mut open, mut seen, mut loaded) = (vec![slot], HashSet::from([slot]), Vec::new());
    while let Some(view) = open.pop() {
        let maker = view.definer().filter(|&op| !op.operands().is_empty() && points_alike(op, 0, view));
        let mut related: Vec<Value> = maker.into_iter().map(|op| op.operand(0)).collect();
        for op in view.users().into_iter().filter(|op| op.operand(0) == view) {
            let results = op.results().into_iter().filter(|&result| is_address(result));
            if op.name().ends_with(".load") { loaded.extend(results) } else { related.extend(results) }
        }
        open.extend(related.into_iter().filter(|&it| seen.insert(it)));
    }
    loaded
}

/// The functions that a program's calls and launches name.
pub(crate) struct Callees(HashMap<(Option<Op>, String), Op>);

impl Callees {
    pub fn new(modules: &[Op]) -> Self {
        let symbols = modules
            .iter()
            .flat_map(|&module| module.children().into_iter().map(move |op| ((Some(module), op.symbol()), op)));
        Self(symbols.collect())
    }

    /// The entry block of the function that `op` runs, and how many of the op's operands come before the arguments.
    fn entered_by(&self, op: Op) -> Option<(Block, usize)> {
        let module = op.ancestors().find(|outer| ["gpu.module", "builtin.module"].contains(&outer.name()));
        if op.name() != "gpu.launch_func" {
            return Some((self.0.get(&(module, op.callee()?))?.body()?, 0));
        }
        let (outer, name) = op.attr("kernel").and_then(Attr::symbol)?;
        let kernel = self.0.get(&(self.0.get(&(module, outer)).copied(), name))?;
        Some((kernel.body()?, op.operand_groups().iter().take(11).map(Vec::len).sum()))
            .filter(|_| kernel.name() == "gpu.func")
    }

    /// The accesses through `memory` and all that is made from it: views, pointers, what branches, calls and launches
    /// hand on, and what the same function loads from where it has stored one of those.
    pub fn accesses(&self, memory: Value) -> Vec<Access> {
        let (mut open, mut seen, mut found) = (vec![memory], HashSet::new(), Vec::new());
        // For each function, the calls that have passed the memory to it, and which of its results are that memory.
        let mut crossings: HashMap<Op, (Vec<Op>, Vec<usize>)> = HashMap::new();
        while let Some(value) = open.pop() {
            if !seen.insert(value) {
                continue;
            }
            let twins = value.definer().into_iter().flat_map(flow::twins);
            open.extend(twins.filter(|&(_, result)| result == value).map(|(inside, _)| inside));
            for op in value.users() {
                let operands = op.operands();
                for at in (0..operands.len()).filter(|&at| operands[at] == value) {
                    let branched: Vec<Value> = op.successors().into_iter().flat_map(Block::arguments).collect();
                    open.extend((at + branched.len()).checked_sub(operands.len()).and_then(|at| branched.get(at)));
                    open.extend(flow::targets(op).into_iter().filter(|&(own, _)| own == at).map(|(_, target)| target));
                    if !flow::is_structured(op) {
                        open.extend(op.results().into_iter().filter(|&result| points_alike(op, at, result)));
                    }
                    if let Some((body, skipped)) = self.entered_by(op) {
                        open.extend(at.checked_sub(skipped).and_then(|at| body.arguments().get(at).copied()));
                        let (calls, results) = crossings.entry(body.parent().unwrap_or(op)).or_default();
                        open.extend(results.iter().filter_map(|&result| op.results().get(result).copied()));
                        calls.push(op);
                    } else if let (Some(function), "func.return" | "llvm.return") = (op.parent(), op.name()) {
                        let (calls, results) = crossings.entry(function).or_default();
                        open.extend(calls.iter().filter_map(|call| call.results().get(at).copied()));
                        results.push(at);
                    } else if at == 0 && ["affine.store", "llvm.store", "memref.store"].contains(&op.name()) {
                        open.extend(loaded_from(op.operand(1)));
                    } else if is_address(value) && !keeps_to_address(op) {
                        found.push(Access { op, writes: written_by(op) == Some(value) });
                    }
                }
            }
        }
        found
    }
}
