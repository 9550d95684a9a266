//! Warp specialization: the kernel becomes the consumers' branch, and its slice that of added producer warps.

use std::collections::HashMap;

use mosaic_dialect::{Feature, Opcode};

use super::rings::Rings;
use super::slice::{Obstacle, Slice, Slicer};
use crate::dialect::{Scope, TileType};
use crate::ir::{Attr, Block, Builder, Cx, Op, Type, Value};
use crate::tiles::{Launch, PRODUCER_WARPS, flow};
use crate::unit::Unit;

/// The `nvvm` ops that mean the same in a larger block, by the start of their names.
const HARMLESS: &[&str] = &[
    "read.ptx.sreg.",
    "griddepcontrol",
    "shfl.",
    "vote.",
    "match.",
    "redux.",
    "bar.warp.sync",
    "memory.barrier",
    "nanosleep",
    "convert.",
];

/// Why the kernel cannot have more warps than it knows of.
pub(super) fn obstacle(unit: &Unit<'_>, kernel: Op, launch: &Launch) -> Option<Obstacle> {
    if !unit.has(Feature::Mbarriers) {
        return Some(format!("{} has no barriers in shared memory", unit.arch));
    }
    if launch.block[0] as usize != 32 * launch.warps || launch.warps > 28 {
        return Some("producer warps need a block that has only an x axis, and at most 896 threads".into());
    }
    let counts_on_all = |op: &Op| match (op.name().strip_prefix("nvvm."), op.name()) {
        (Some(name), _) => name.contains("ntid") || !HARMLESS.iter().any(|start| name.starts_with(start)),
        _ if op.is_opaque_call() => true,
        (_, "gpu.all_reduce" | "llvm.call_intrinsic" | "llvm.intr.trap") => true,
        (_, "llvm.inline_asm") => op.has_attr("has_side_effects"),
        _ => {
            let is_of_cluster = op.attr("scope").and_then(Attr::string).as_deref() == Some("cluster");
            op.dialect() == "nvgpu" || is_of_cluster || op.is(Opcode::Gather) || op.is(Opcode::SetRegisters)
        }
    };
    let op = kernel.walk().into_iter().find(counts_on_all)?;
    Some(format!("the `{}`{} may count on the block having no producer warps", op.name(), op.on_line()))
}

/// Afterwards the kernel's only `scf.if` has the consumers in its first arm.
pub(super) fn run(unit: &Unit<'_>, kernel: Op, launch: &Launch, slicer: Slicer, rings: &Rings) {
    let (cx, mut ops) = (unit.cx, kernel.children());
    let Some(exit) = ops.pop() else { return };
    let b = cx.before(exit).at(kernel.loc());
    let is_consumer = b.test("ult", b.value("gpu.subgroup_id", &[], cx.ty("index")), b.index(launch.warps as i64));
    let [consumers, producers] = b.arms(is_consumer);
    let mut copier = Copier { slice: slicer.slice, rings, map: HashMap::new() };
    ops.iter().for_each(|&op| copier.op(producers, op));
    // Variables stay in the entry block, where LLVM looks for them.
    let stays = |op: &Op| op.operands().is_empty() && (op.name().contains("alloc") || op.name().ends_with(".constant"));
    ops.into_iter().filter(|op| !stays(op)).for_each(|op| consumers.insert(op));
    kernel.walk().into_iter().for_each(|op| keep_to_the_block(cx, op, launch));
    kernel.set_attr(PRODUCER_WARPS, cx.int_attr(cx.ty("i64"), rings.scope.warps(0) as i64));
}

/// Has an op that asks about the whole block go on seeing only the consumers.
fn keep_to_the_block(cx: &Cx, op: Op, launch: &Launch) {
    let (b, index) = (cx.before(op), cx.ty("index"));
    let along_x = |name: &'static str| b.op(name).attr_text("dimension", "#gpu<dim x>").value(index);
    let is_x = op.attr("dimension").is_some_and(|axis| axis.case() == "x");
    match op.name() {
        "gpu.barrier" => {
            b.scoped(Opcode::Sync, Scope::Block, &[]);
            op.erase();
        }
        "gpu.block_dim" if is_x => op.replace_with(&[b.index((32 * launch.warps) as i64)]),
        "gpu.num_subgroups" => op.replace_with(&[b.index(launch.warps as i64)]),
        "gpu.global_id" if is_x => {
            let before = b.binary("arith.muli", along_x("gpu.block_id"), b.index((32 * launch.warps) as i64));
            op.replace_with(&[b.binary("arith.addi", before, along_x("gpu.thread_id"))]);
        }
        _ => {}
    }
}

/// Writes the producers' code.
struct Copier<'a> {
    slice: Slice,
    rings: &'a Rings,
    map: HashMap<Value, Value>,
}

impl Copier<'_> {
    fn ty(&self, cx: &Cx, value: Value) -> Type {
        TileType::of(value.ty()).map_or(value.ty(), |ty| TileType { scope: self.rings.scope, ..ty }.in_registers(cx))
    }

    fn value(&self, value: Value) -> Value {
        self.map.get(&value).copied().unwrap_or(value)
    }

    /// The operands of `op`, without those that control flow hands to values outside the slice.
    fn operands(&self, op: Op) -> Vec<Value> {
        let targets = flow::targets(op);
        let is_dropped = |at: usize| targets.iter().any(|&(own, to)| own == at && !self.slice.values.contains(&to));
        op.operands().into_iter().enumerate().filter(|&(at, _)| !is_dropped(at)).map(|(_, it)| self.value(it)).collect()
    }

    fn op(&mut self, b: Builder<'_>, op: Op) {
        let b = b.at(op.loc());
        if !self.slice.ops.contains(&op)
            || self.rings.produce(b, op, |value| self.value(value)).is_some()
                && !self.slice.values.contains(&op.result(0))
        {
            return;
        }
        let mut results = op.results();
        results.retain(|result| self.slice.values.contains(result) || !flow::is_structured(op));
        let types: Vec<Type> = results.iter().map(|&result| self.ty(b.cx, result)).collect();
        let new = match op.attr("value").and_then(Attr::splat).filter(|_| TileType::of(types[0]).is_some()) {
            Some(number) => {
                let scalar = b.op("arith.constant").attr("value", number).value(types[0].element());
                b.op(Opcode::Splat.name()).operands(&[scalar]).results(&types).build()
            }
            None => b.like(op, &self.operands(op), &types),
        };
        for (old, region) in op.regions().into_iter().zip(new.regions()) {
            if let Some(old) = old.first_block() {
                self.block(b, old, region.append_block(&[], b.loc), op.name() == "scf.for");
            }
        }
        self.map.extend(results.into_iter().zip(new.results()));
    }

    fn block(&mut self, b: Builder<'_>, old: Block, new: Block, has_counter: bool) {
        for (at, argument) in old.arguments().into_iter().enumerate() {
            if has_counter && at == 0 || self.slice.values.contains(&argument) {
                self.map.insert(argument, new.add_argument(self.ty(b.cx, argument), b.loc));
            }
        }
        let (b, mut ops) = (b.cx.at_end(new, b.loc), old.ops());
        let exit = ops.pop();
        ops.into_iter().for_each(|op| self.op(b, op));
        exit.into_iter().for_each(|exit| _ = b.like(exit, &self.operands(exit), &[]));
    }
}
