//! Has a loop's warpgroups take turns to start their MMAs, as FlashAttention-3 does. Left alone they fall into step, and the
//! tensor cores idle while all work on registers.

use mosaic_dialect::Opcode;

use super::build::is_loop;
use crate::ir::{Cx, Op};
use crate::tiles::Launch;

/// For each loop whose round starts several MMAs in a row, and then waits for the first.
pub(super) fn run(cx: &Cx, kernel: Op, launch: &Launch) {
    let (groups, Some(body)) = (launch.warps as i64 / 4, kernel.body()) else { return };
    for counted in kernel.walk_named("scf.for").into_iter().filter(|_| groups > 1 && launch.warps.is_multiple_of(4)) {
        let ops = counted.children();
        let Some(wait) = ops.iter().position(|op| op.is(Opcode::MmaWait) && !op.results().is_empty()) else { continue };
        let mmas: Vec<Op> = ops[..wait].iter().copied().filter(|op| op.is(Opcode::Mma)).collect();
        let ([first, .., last], false) =
            (&mmas[..], counted.walk().iter().any(|&op| op.is(Opcode::Sync) || is_loop(op)))
        else {
            continue;
        };
        let count = cx.int_attr(cx.ty("i64"), groups);
        let barriers = cx.at_start(body, counted.loc()).op(Opcode::BarrierAlloc.name()).attr("count", count);
        let barriers = barriers.attr_text("arrivals", "4 : i64").value(cx.ty("!mosaic.barriers"));
        let b = cx.at_start(body, counted.loc());
        let counter = b.op("memref.alloca").operand_groups(&[&[], &[]]).value(cx.ty("memref<i32>"));
        let b = cx.before(*first);
        let group = b.binary("arith.divui", b.value("gpu.subgroup_id", &[], cx.ty("index")), b.index(4));
        let one = b.op("arith.constant").attr_text("value", "1 : i32").value(cx.ty("i32"));
        let phase = b.value("memref.load", &[counter], one.ty());
        b.op("memref.store").operands(&[b.binary("arith.xori", phase, one), counter]).build();
        // The first warpgroup's first turn is the phase before the first, which passes at once.
        let parity = b.binary("arith.xori", b.test("eq", phase, one), b.test("eq", group, b.index(0)));
        b.op(Opcode::BarrierWait.name()).operands(&[barriers, group, parity]).build();
        let b = cx.after(*last);
        b.op(Opcode::BarrierArrive.name()).operands(&[barriers, b.binary("arith.addi", group, b.index(1))]).build();
        super::carry::promote(cx, counter);
        return run_again(cx, kernel, launch);
    }
}

fn run_again(_: &Cx, _: Op, _: &Launch) {}
