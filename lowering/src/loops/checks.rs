//! Checks the indices and the divisors of a loop, which on the GPU would ruin the context or give any number.

use super::accesses::{Access, SourceAxis, source_of};
use super::polynomials::Polynomials;
use crate::dialect::ASSERT;
use crate::ir::{Attr, Builder, Cx, Op, Value};
use crate::passes::vector::axes_of_vector;

pub(super) fn add(cx: &Cx, outer: Op) {
    let all = Polynomials::default();
    for op in outer.walk() {
        let b = cx.before(op.parent().filter(|it| it.name() == "vector.mask").unwrap_or(op));
        let (dialect, name) = op.name().split_once('.').unwrap_or_default();
        let divides = ["divs", "divu", "rems", "remu"].iter().any(|it| name.contains(it));
        if let Some(access) = Access::of(op) {
            check_access(b, &all, &access);
        } else if divides && matches!(dialect, "arith" | "index") {
            let divisor = op.operand(1);
            if !divisor.ty().is_vector() && divisor.constant().is_none_or(|it| it == 0) {
                let zero = b.op("arith.constant").attr("value", cx.int_attr(divisor.ty(), 0)).value(divisor.ty());
                assert(b, b.test("ne", divisor, zero), &[], "division by zero");
            }
        }
    }
}

fn assert(b: Builder<'_>, holds: Value, shown: &[Value], message: &str) {
    let shown: Vec<Value> = shown.iter().map(|&it| b.index_to("i64", it)).collect();
    b.op(ASSERT).operands(&[holds]).operands(&shown).attr("message", b.cx.string_attr(message)).build();
}

fn check_access(b: Builder<'_>, all: &Polynomials, access: &Access) {
    let (op, shape) = (access.op, access.memref.ty().shape());
    let is_mask = |it: &Value| it.ty().is_vector() && it.ty().element().int_width() == Some(1);
    if op.operands().iter().skip(1).any(is_mask) || op.parent().is_some_and(|it| it.name() == "vector.mask") {
        return;
    }
    // A transfer promises to stay inside only along some axes. Any other vector may run on into the next row.
    let mut lengths = vec![Some(1); shape.len()];
    let promises = op.attr("in_bounds").and_then(Attr::ints).unwrap_or_default();
    for (axis, is_inside) in axes_of_vector(op, shape.len(), 0).into_iter().zip(promises) {
        axis.into_iter().for_each(|axis| lengths[axis] = (is_inside != 0).then(|| access.extents[axis]));
    }
    let ends = |(&index, length): (&Value, Option<i64>)| match length {
        None => Vec::new(),
        Some(1) => vec![index],
        Some(length) => vec![index, b.binary("arith.addi", index, b.index(length - 1))],
    };
    let Some(indices) = &access.indices else { return };
    // What counts is the memory that a slice is taken of, which the slice may reach past.
    let (mut memref, mut axes): (Value, Vec<Vec<Value>>) =
        (access.memref, indices.iter().zip(lengths).map(ends).collect());
    while let Some((source, own)) = source_of(memref) {
        let moved = |axis: SourceAxis| {
            let [offset, stride] = [axis.offset, axis.stride].map(|it| it.map_or_else(|it| it, |it| b.index(it)));
            let moved = |&end: &Value| b.binary("arith.addi", b.binary("arith.muli", end, stride), offset);
            axis.own.map_or(vec![offset], |own| axes[own].iter().map(moved).collect())
        };
        (memref, axes) = (source, own.into_iter().map(moved).collect());
    }
    let message = format!("`{}` reaches index {{}} of an axis of size {{}}", op.name());
    for (axis, end) in
        axes.into_iter().enumerate().flat_map(|(axis, ends)| ends.into_iter().map(move |end| (axis, end)))
    {
        let [least, most] = [-1, 1].map(|sign| all.bound(&all.of(end), sign, &|_| true)?.fixed());
        if least < Some(0) || most.zip(memref.ty().shape()[axis]).is_none_or(|(most, size)| most >= size) {
            let size = b.value("memref.dim", &[memref, b.index(axis as i64)], end.ty());
            assert(b, b.test("ult", end, size), &[end, size], &message);
        }
    }
}
