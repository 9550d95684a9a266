//! Threads the status through the program's own functions, and turns what would end the process into a status.

use std::iter::successors;

use super::emitter::Emitter;
use crate::ir::{Attr, Op, Value, rebuild_call};
use crate::{Result, dialect};

pub(super) fn lower(emitter: &mut Emitter<'_, '_>, op: Op) -> Result<()> {
    match op.name() {
        "llvm.call" => lower_call(emitter, op),
        "llvm.return" => lower_return(emitter, op),
        dialect::ASSERT => {
            let site = emitter.unit.add_site(dialect::assertion_site(op)?);
            emitter.require(op, op.operand(0), site, &op.operands()[1..]);
            op.erase();
        }
        "llvm.sdiv" | "llvm.srem" => check_division(emitter, op, true),
        "llvm.udiv" | "llvm.urem" => check_division(emitter, op, false),
        "llvm.intr.trap" | "llvm.intr.debugtrap" | "llvm.intr.ubsantrap" => {
            fail(emitter, op, "the program trapped");
            op.erase();
        }
        "llvm.unreachable" => fail(emitter, op, "the program reached unreachable code"),
        _ => {}
    }
    Ok(())
}

fn lower_return(emitter: &Emitter<'_, '_>, op: Op) {
    let (mut b, returned) = (emitter.cx.before(op), op.operands().first().copied());
    let inserts = returned.and_then(insertions);
    match (returned.zip(emitter.result), &inserts) {
        // LLVM would take quadratic time to put a struct of many results together, or to order their stores in one block.
        (Some((value, address)), Some(inserts)) => {
            for (insert, at) in inserts.iter().zip(0..) {
                b.store(insert.operand(1), b.field_address(address, value.ty(), at));
                b = b.in_new_block();
            }
        }
        (Some((value, address)), None) => _ = b.store(value, address),
        (None, _) => {}
    }
    b.ret(&[b.int("i32", 0)]);
    [op].into_iter().chain(inserts.into_iter().flatten().rev()).for_each(Op::erase);
}

/// The ops that set each field of a struct in turn, if only one op uses it.
fn insertions(whole: Value) -> Option<Vec<Op>> {
    let insertion =
        |value: Value| value.definer().filter(|op| op.name() == "llvm.insertvalue" && value.users().len() == 1);
    let count = whole.ty().fields()?.len();
    let mut ops: Vec<Op> = successors(insertion(whole), |op| insertion(op.operand(0))).take(count).collect();
    ops.reverse();
    let sets = |(op, at): (&Op, i64)| op.attr("position").and_then(Attr::ints) == Some(vec![at]);
    (ops.len() == count && ops.iter().zip(0..).all(sets)).then_some(ops)
}

fn lower_call(emitter: &mut Emitter<'_, '_>, op: Op) {
    let cx = emitter.cx;
    let result = op.result_types().first().map(|&ty| (emitter.slot(ty), ty));
    let extra: Vec<Value> = [emitter.context].into_iter().chain(result.map(|(slot, _)| slot)).collect();
    emitter.check_status(rebuild_call(cx, op, &extra, Some(cx.ty("i32"))), None);
    op.replace_with(result.map(|(slot, ty)| cx.before(op).load(slot, ty)).as_slice());
}

/// Fails whenever `op` is reached.
pub(super) fn fail(emitter: &mut Emitter<'_, '_>, op: Op, message: &str) {
    let site = emitter.unit.add_site_at(op, message);
    emitter.require(op, emitter.cx.before(op).int("i1", 0), site, &[]);
}

/// The CPU traps on a division by zero, and on one whose quotient does not fit.
fn check_division(emitter: &mut Emitter<'_, '_>, op: Op, signed: bool) {
    let (b, dividend, divisor) = (emitter.cx.before(op), op.operand(0), op.operand(1));
    if divisor.constant().is_some_and(|divisor| divisor > 0) {
        return;
    }
    let mut require = |passed: Value, message: &str| {
        let all = if passed.ty().is_vector() {
            b.value("llvm.intr.vector.reduce.and", &[passed], b.cx.ty("i1"))
        } else {
            passed
        };
        let site = emitter.unit.add_site_at(op, message);
        emitter.require(op, all, site, &[]);
    };
    let zero = b.zero(divisor.ty());
    require(b.compare("ne", divisor, zero), "division by zero");
    if signed {
        // The lowest value is the one that is negative and stays so when negated, and -1 the one with no zero bit.
        let negative_twice = b.binary("llvm.and", dividend, b.binary("llvm.sub", zero, dividend));
        let minus_one = b.value("llvm.sext", &[b.compare("eq", zero, zero)], zero.ty());
        let fits = b.binary("llvm.or", b.compare("sge", negative_twice, zero), b.compare("ne", divisor, minus_one));
        require(fits, "division overflows: the lowest integer is divided by -1");
    }
}
