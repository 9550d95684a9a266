//! Lowers the atomics that upstream cannot: those with no LLVM instruction, and loops of compare-and-swap on floats.
//! It also gives orderings one meaning in the PTX and on the simulator.

use crate::Result;
use crate::ir::{Attr, Builder, Cx, Op, Value};
use crate::unit::Unit;

/// The values of `memref.atomic_rmw`'s kind that LLVM has no `atomicrmw` for, and the op that each stands for.
const WITHOUT_INSTRUCTION: [(i64, &str); 2] = [(12, "arith.mulf"), (13, "arith.muli")];

pub(crate) fn expand(b: Builder<'_>, op: Op) -> Result<()> {
    let kind = op.attr("kind").and_then(Attr::int);
    let Some((_, name)) = WITHOUT_INSTRUCTION.into_iter().find(|&(code, _)| Some(code) == kind) else { return Ok(()) };
    let (value, ty) = (op.operand(0), op.result(0).ty());
    let generic = b.op("memref.generic_atomic_rmw").operands(&op.operands()[1..]).results(&[ty]).regions(1).build();
    let body = generic.regions()[0].append_block(&[ty], b.loc);
    let inside = b.cx.at_end(body, b.loc);
    inside.op("memref.atomic_yield").operands(&[inside.binary(name, body.arguments()[0], value)]).build();
    op.replace_with(&generic.results());
    Ok(())
}

/// `cmpxchg` takes only integers, so floats are swapped by their bits.
pub(crate) fn swap_bits(unit: &Unit<'_>, op: Op) {
    let (b, ty) = (unit.cx.before(op), op.operand(1).ty());
    let Some(width) = ty.float_width() else { return };
    let (bits, flag) = (b.cx.ty(&format!("i{width}")), b.cx.ty("i1"));
    (1..3).for_each(|at| op.set_operand(at, b.bitcast(op.operand(at), bits)));
    let swap = op.duplicate();
    b.insert(swap);
    swap.result(0).set_type(b.cx.ty(&format!("!llvm.struct<({bits}, i1)>")));
    let fields = [b.bitcast(b.extract(swap.result(0), &[0], bits), ty), b.extract(swap.result(0), &[1], flag)];
    op.replace_with(&[b.aggregate(&fields, op.result(0).ty())]);
}

/// The numbers of LLVM's orderings.
const MONOTONIC: i64 = 2;
const ACQUIRE: i64 = 4;
const RELEASE: i64 = 5;
const ACQUIRE_RELEASE: i64 = 6;

/// Surrounds a kernel's `llvm.atomicrmw` with the fences that its ordering stands for. LLVM 22's NVPTX target ignores the
/// ordering, which its pull request 179553 mends.
pub(crate) fn spell_out_ordering(cx: &Cx, op: Op) {
    let ordering = op.attr("ordering").and_then(Attr::int).unwrap_or(MONOTONIC);
    let fences = [(cx.before(op), ordering.max(ACQUIRE_RELEASE), ACQUIRE), (cx.after(op), ACQUIRE_RELEASE, RELEASE)];
    for (b, strength, _) in fences.into_iter().filter(|&(.., without)| ![MONOTONIC, without].contains(&ordering)) {
        let fence = b.op("llvm.fence").attr("ordering", cx.int_attr(cx.ty("i64"), strength)).build();
        op.attr("syncscope").into_iter().for_each(|scope| fence.set_attr("syncscope", scope));
    }
}

/// Makes a kernel's `llvm.atomicrmw` say what its instruction does. Upstream gives that of a `memref.atomic_rmw` an
/// ordering that the instruction lacks, and a fence on each side would make a histogram many times slower.
pub(crate) fn relax(cx: &Cx, op: Op) {
    op.set_attr("ordering", cx.int_attr(cx.ty("i64"), MONOTONIC));
}

/// A relaxed `llvm.atomicrmw` for a `kind` of the tile ops. It gives the old value.
pub(crate) fn update(b: Builder<'_>, kind: &str, address: Value, value: Value) -> Value {
    let number = match kind {
        "swap" => 0,
        "add" if value.ty().float_width().is_some() => 11,
        "add" => 1,
        "and" => 3,
        "or" => 5,
        "xor" => 6,
        "maxsi" => 7,
        "minsi" => 8,
        "maxui" => 9,
        "minui" => 10,
        "maxnumf" => 13,
        _ => 14,
    };
    let [number, ordering] = [number, MONOTONIC].map(|it| b.cx.int_attr(b.cx.ty("i64"), it));
    b.op("llvm.atomicrmw")
        .operands(&[address, value])
        .attr("bin_op", number)
        .attr("ordering", ordering)
        .value(value.ty())
}

pub(crate) fn is_on_device(op: Op) -> bool {
    op.ancestors().any(|outer| outer.name() == "gpu.module")
}
