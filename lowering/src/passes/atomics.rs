//! Lowers the atomics that upstream cannot: those with no LLVM instruction, and loops of compare-and-swap on floats.

use crate::Result;
use crate::ir::{Attr, Builder, Op};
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
