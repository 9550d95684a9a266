//! The part of a kernel that leads to some of its loads: their origins, the control flow around them, and the checks that
//! guard those. Other warps can run it ahead of the rest.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::{Opcode, Role};

use super::build::Order;
use crate::device::effects::Callees;
use crate::dialect::TileType;
use crate::ir::{Attr, Block, Op, Value};
use crate::tiles::flow::is_loop;
use crate::tiles::{flow, is_zero, memory_of};

/// The most elements of a tile that producers compute, with the few registers that they have.
const MOST_ELEMENTS: usize = 512;
/// What is the same in all threads of a block, by the start of an op's name.
const UNIFORM: &[&str] = &[
    "arith.",
    "index.",
    "math.",
    "ub.",
    "llvm.intr.",
    "llvm.mlir.constant",
    "llvm.freeze",
    "memref.dim",
    "memref.cast",
    "memref.subview",
    "memref.transpose",
    "memref.reinterpret_cast",
    "memref.extract_strided_metadata",
    "gpu.block_id",
    "gpu.block_dim",
    "gpu.grid_dim",
    "gpu.cluster_",
    "nvvm.read.ptx.sreg.ctaid",
    "nvvm.read.ptx.sreg.nctaid",
    "nvvm.read.ptx.sreg.cluster",
];

/// Why a load cannot be made ahead. It continues a sentence about that load.
pub(super) type Obstacle = String;

#[derive(Clone, Default)]
pub(super) struct Slice {
    pub ops: HashSet<Op>,
    pub values: HashSet<Value>,
}

pub(super) struct Slicer {
    kernel: Op,
    order: Order,
    params: Vec<Value>,
    /// The values that control flow may hand to each, and its twin.
    pub sources: HashMap<Value, Vec<Value>>,
    /// The ops that write a parameter, with its position, and those that may wait for another thread's writes.
    writers: Vec<(Op, Option<usize>)>,
    checks: Vec<Op>,
    pub slice: Slice,
}

impl Slicer {
    pub fn new(kernel: Op, callees: &Callees) -> Self {
        let (ops, params) = (kernel.walk(), kernel.body().map(Block::arguments).unwrap_or_default());
        let sources = flow::sources(&ops);
        let mut writers: Vec<_> = ops.iter().filter(|&&op| orders_memory(op)).map(|&op| (op, None)).collect();
        for (position, &param) in params.iter().enumerate().filter(|(_, it)| crate::device::effects::is_address(**it)) {
            writers
                .extend(callees.accesses(param).into_iter().filter(|it| it.writes).map(|it| (it.op, Some(position))));
        }
        let checks = ops.into_iter().filter(|op| op.is(Opcode::Assert) || op.name() == "cf.assert").collect();
        Self { kernel, order: Order::of(kernel), params, sources, writers, checks, slice: Slice::default() }
    }

    /// Adds a tile's load, unless something stands in the way.
    pub fn add_load(&mut self, load: Op) -> Result<(), Obstacle> {
        if !self.params.contains(&load.the(Role::Memref)) || load.the(Role::Memref).ty().shape().len() > 5 {
            return Err("its tensor is no parameter of the kernel with at most 5 axes".into());
        }
        if !load.all(Role::Fill).into_iter().all(is_zero) {
            return Err("its fill is not zero".into());
        }
        self.check_unwritten(load, load.the(Role::Memref)).map_err(|cause| format!("its tensor {cause}"))?;
        self.try_add(load, [load.all(Role::Origin), load.all(Role::Rows)].concat())
    }

    /// Adds what every warp must run: the waits for the kernel before this one, which keep the producers from global memory
    /// too, and the requests for another block's work.
    pub fn add_launch_ops(&mut self) -> Result<(), Obstacle> {
        let is_wait = |op: &Op| op.attr("kind").is_some_and(|kind| kind.case() == "wait");
        let is_for_all = |op: &Op| op.name() == "nvvm.griddepcontrol" && is_wait(op) || op.is(Opcode::NextBlock);
        self.kernel.walk().into_iter().filter(is_for_all).try_for_each(|op| self.try_add(op, vec![]))
    }

    fn try_add(&mut self, op: Op, operands: Vec<Value>) -> Result<(), Obstacle> {
        let (mut slice, mut open) = (self.slice.clone(), operands);
        self.enter(op, &mut slice, &mut open);
        while let Some(value) = open.pop() {
            if self.params.contains(&value) || !slice.values.insert(value) {
                continue;
            }
            let owner = value.definer().or_else(|| value.owner()?.parent()).unwrap_or(self.kernel);
            if flow::is_structured(owner) {
                open.extend(self.sources.get(&value).into_iter().flatten());
                open.extend(flow::controls(owner));
            } else {
                self.check_repeatable(owner).map_err(|cause| format!("it depends on {cause}"))?;
                open.extend(owner.operands());
            }
            self.enter(owner, &mut slice, &mut open);
        }
        if let Some(&outer) = slice.ops.iter().find(|&&op| !op.regions().is_empty() && !flow::is_structured(op)) {
            return Err(format!("it depends on what lies inside the `{}`{}", outer.name(), outer.on_line()));
        }
        let is_guarded = |op: &&Op| !self.slice.ops.contains(op) && needs_guard(**op);
        let last_guarded = slice.ops.iter().filter(is_guarded).map(|&op| self.order.start(op)).max();
        self.slice = slice;
        // A check that differs between threads cannot be what keeps all of them from an access.
        for check in self.checks.clone() {
            if Some(self.order.start(check)) < last_guarded && !self.slice.ops.contains(&check) {
                _ = self.try_add(check, check.operands());
            }
        }
        Ok(())
    }

    /// Adds `op` and the control flow around it.
    fn enter(&self, op: Op, slice: &mut Slice, open: &mut Vec<Value>) {
        slice.ops.insert(op);
        for outer in op.ancestors().take_while(|&outer| outer != self.kernel) {
            if slice.ops.insert(outer) {
                open.extend(flow::controls(outer));
            }
        }
    }

    /// Whether other warps get the same result from `op`, at an earlier time.
    fn check_repeatable(&self, op: Op) -> Result<(), Obstacle> {
        let memref = match op.opcode() {
            Some(Opcode::Load | Opcode::LoadIf | Opcode::LoadRows | Opcode::LoadElements) => Some(op.the(Role::Memref)),
            _ => (op.name() == "memref.load").then(|| op.operand(0)),
        };
        if let Some(memref) = memref {
            self.check_unwritten(op, memref)
                .map_err(|cause| format!("the load{}, whose tensor {cause}", op.on_line()))?;
        }
        let is_known = memref.is_some()
            || UNIFORM.iter().any(|start| op.name().starts_with(start))
                && !op.operands().iter().any(|it| it.ty().is_pointer())
            || op.definition().is_some_and(|it| it.is_cheap)
            || matches!(
                op.opcode(),
                Some(
                    Opcode::MaskedIndex
                        | Opcode::NextBlock
                        | Opcode::OnlyWhere
                        | Opcode::Reduce
                        | Opcode::Slice
                        | Opcode::ToScalar
                )
            );
        // Floats may be contracted, or added up, in another way there.
        let is_inexact = op.is(Opcode::Reduce) && op.result(0).ty().element().float_width().is_some()
            || op.attr("fastmath").is_some_and(|flags| flags.case() != "none");
        let is_large = |value: &Value| {
            TileType::of(value.ty())
                .is_some_and(|ty| ty.shape[0] * ty.shape[1] > MOST_ELEMENTS || ty.scope != crate::dialect::Scope::Block)
        };
        match is_known && !is_inexact && !op.results().iter().any(is_large) {
            true => Ok(()),
            false => Err(format!("the value{}, which producer warps cannot compute ahead", op.on_line())),
        }
    }

    fn check_unwritten(&self, load: Op, memref: Value) -> Result<(), Obstacle> {
        let position =
            self.params.iter().position(|&param| param == memory_of(memref) && param.ty().address_space() != Some(3));
        let access = |position: usize| self.kernel.param_attr(position, "mosaic.access").and_then(Attr::string);
        let own = position.ok_or("is no parameter of the kernel")?;
        if access(own).as_deref() == Some("read") {
            return Ok(());
        }
        let loops: Vec<Op> = load.ancestors().filter(|&outer| is_loop(outer)).collect();
        let may_overlap = |other: usize| other == own || access(own).is_none() && access(other).is_none();
        let may_precede = |op: Op| {
            !op.ancestors().any(|outer| outer == self.kernel)
                || self.order.start(op) < self.order.start(load)
                || op.ancestors().any(|outer| loops.contains(&outer))
        };
        match self.writers.iter().find(|&&(op, position)| position.is_none_or(may_overlap) && may_precede(op)) {
            Some(&(op, _)) => Err(format!("is not read-only, and may change{}", op.on_line())),
            None => Ok(()),
        }
    }
}

/// Whether other threads may learn of this one's accesses through `op`, or it of theirs.
pub(super) fn orders_memory(op: Op) -> bool {
    op.acts_as_atomic() || ["atomic", "fence", "memory.barrier"].iter().any(|word| op.name().contains(word))
}

/// Whether a check may be all that keeps `op` from doing harm.
fn needs_guard(op: Op) -> bool {
    let divides = ["div", "rem"].iter().any(|word| op.name().contains(word));
    op.name() == "memref.load" || divides && op.operands().get(1).is_some_and(|divisor| divisor.constant().is_none())
}
