//! The memory that an iteration allocates. Each thread or team has its own, and uses it again in its next iteration.
//!
//! Small ones are on a thread's stack or in shared memory, and the others in scratch memory that the host provides.

use super::Tried;
use super::nest::is_inside;
use super::teams::Team;
use crate::device::warp::WARP;
use crate::ir::{Builder, Cx, Op, Value};
use crate::linalg::memrefs::temporary;

const MOST_STACK_BYTES: i64 = 4 << 10;
const MOST_SHARED_BYTES: i64 = 40 << 10;
/// Fewer blocks are launched if theirs would be more.
const MOST_SCRATCH_BYTES: i64 = 256 << 20;
const ALIGNMENT: i64 = 64;

/// One that goes to scratch memory.
pub(super) struct Scratch {
    op: Op,
    team: Team,
    bytes: Value,
}

/// A number that the host has, with its value if that is a constant.
type Bound = (Value, Option<i64>);

/// A bound from above. `b` is on the host, in front of `kernel`.
fn bound(b: Builder<'_>, value: Value, kernel: Op) -> Option<Bound> {
    if value.constant().is_some() || !is_inside(value, kernel) {
        return Some((value.constant().map_or(value, |it| b.index(it)), value.constant()));
    }
    let op = value.definer().filter(|op| ["arith.minsi", "arith.maxsi", "arith.addi"].contains(&op.name()))?;
    let sides = [0, 1].map(|at| bound(b, op.operand(at), kernel));
    if op.name() == "arith.minsi" {
        return sides.into_iter().flatten().min_by_key(|(_, fixed)| fixed.unwrap_or(i64::MAX));
    }
    let [(left, a), (right, c)] = [sides[0]?, sides[1]?];
    let fixed = a.zip(c).map(|(a, c)| if op.name() == "arith.addi" { a.saturating_add(c) } else { a.max(c) });
    Some((b.binary(op.name(), left, right), fixed))
}

fn bytes(b: Builder<'_>, op: Op, kernel: Op) -> Option<Bound> {
    let ty = Some(op.result(0).ty()).filter(|ty| ty.has_identity_layout())?;
    let known = ty.lanes().checked_mul(ty.element().stored_bytes()?)?;
    let times = |(all, fixed): Bound, size: Value| {
        let (own, number) = bound(b, size, kernel)?;
        let own = b.binary("arith.maxsi", own, b.index(0));
        Some((b.binary("arith.muli", all, own), fixed.zip(number).map(|(a, c)| a.saturating_mul(c.max(0)))))
    };
    op.operands().into_iter().try_fold((b.index(known), Some(known)), times)
}

fn replace(cx: &Cx, op: Op, memory: Value, offset: Value) {
    let view = cx.before(op).op("memref.view").operands(&[memory, offset]).operands(&op.operands());
    op.replace_with(&[view.value(op.result(0).ty())]);
}

/// Places the small ones, and gives the others. `shared` are those that several threads make together.
pub(super) fn place(cx: &Cx, kernel: Op, shared: &[(Op, Team)]) -> Tried<Vec<Scratch>> {
    let (b, top) = (cx.before(kernel), cx.at_start(kernel.body().ok_or("a kernel has no body")?, kernel.loc()));
    let (mut room, mut scratch) = ([MOST_STACK_BYTES, MOST_SHARED_BYTES], Vec::new());
    kernel.walk_named("memref.dealloc").into_iter().for_each(Op::erase);
    for op in kernel.walk().into_iter().filter(|op| matches!(op.name(), "memref.alloc" | "memref.alloca")) {
        let (team, ty) = (shared.iter().find(|(own, _)| *own == op).map_or(Some(1), |it| it.1), op.result(0).ty());
        let refusal = |why: &str| format!("the `{}`{} {why}", op.name(), op.on_line());
        let carries = |outer: Op| {
            matches!(outer.name(), "scf.for" | "scf.while")
                && outer.defined_values().iter().any(|it| it.ty().is_memref())
        };
        if op.ancestors().take_while(|&outer| outer != kernel).any(carries) {
            return Err(refusal("may outlive an iteration of its loop"));
        } else if ty.address_space() == Some(3) && team.is_none() && op.operands().is_empty() {
            continue;
        } else if ty.address_space() != Some(0) {
            return Err(refusal("is in a memory space that only a block's static memref can have"));
        }
        let (bytes, fixed) =
            bytes(b, op, kernel).ok_or_else(|| refusal("has a size with no bound that the host knows"))?;
        let kind = [Some(1), None].iter().position(|&it| it == team).filter(|_| !ty.to_string().contains('#'));
        let Some((kind, fixed)) = kind.zip(fixed).filter(|&(kind, fixed)| fixed <= room[kind]) else {
            let padded = b.binary("arith.addi", bytes, b.index(ALIGNMENT));
            scratch.push(Scratch { op, team, bytes: b.binary("arith.andi", padded, b.index(-ALIGNMENT)) });
            continue;
        };
        room[kind] -= fixed;
        let [plain, own] = ["", ["", ", 3"][kind]].map(|space| cx.ty(&format!("memref<{}xi8{space}>", fixed.max(1))));
        let memory = top
            .op("memref.alloca")
            .operand_groups(&[&[], &[]])
            .attr("alignment", cx.int_attr(cx.ty("i64"), ALIGNMENT))
            .value(own);
        let memory = if own == plain { memory } else { top.value("memref.memory_space_cast", &[memory], plain) };
        replace(cx, op, memory, top.index(0));
    }
    Ok(scratch)
}

impl Scratch {
    fn units(&self, threads: [i64; 3]) -> i64 {
        self.team.map_or(1, |team| (threads.iter().product::<i64>() + team - 1) / team)
    }

    /// The most blocks, in a row, that these allow.
    pub fn most_blocks(b: Builder<'_>, all: &[Self], threads: [i64; 3]) -> Value {
        let each = all.iter().map(|it| b.binary("arith.muli", it.bytes, b.index(it.units(threads))));
        let total = each.fold(b.index(1), |total, own| b.binary("arith.addi", total, own));
        b.binary("arith.ceildivui", b.index(MOST_SCRATCH_BYTES), total)
    }

    /// Gives the memory, which `b` allocates on the host.
    pub fn allocate(self, b: Builder<'_>, blocks: Value, threads: [i64; 3]) -> Value {
        let (cx, units, index) = (b.cx, b.index(self.units(threads)), b.cx.ty("index"));
        let size = b.binary("arith.muli", b.binary("arith.muli", blocks, units), self.bytes);
        let (memory, b) = (temporary(b, cx.ty("memref<?xi8>"), &[size], None), cx.before(self.op));
        let own = match self.team {
            None => b.index(0),
            Some(1) => b.value("arith.index_castui", &[b.linear_thread(Some(&threads))], index),
            Some(team) => b.binary("arith.divui", b.value("gpu.subgroup_id", &[], index), b.index(team / WARP)),
        };
        let slot = b.binary("arith.addi", b.binary("arith.muli", b.along_x("gpu.block_id"), units), own);
        replace(cx, self.op, memory, b.binary("arith.muli", slot, self.bytes));
        memory
    }
}
