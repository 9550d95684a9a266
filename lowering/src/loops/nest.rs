//! Nests of loops: their one form, `scf.parallel`, and how its iterations are dealt out.

use crate::device::forall::{Level, limits, mappings, ranges};
use crate::ir::{Block, Builder, Cx, Op, Value};
use crate::linalg::memrefs::is_view;

pub(super) fn is_parallel(op: Op) -> bool {
    matches!(op.name(), "scf.parallel" | "scf.forall" | "affine.parallel")
}

pub(super) fn is_mapped(op: Op) -> bool {
    is_parallel(op) && op.has_attr("mapping")
}

/// Whether the loop's mapping names this level.
pub(super) fn reaches(op: Op, level: Level) -> bool {
    is_mapped(op) && mappings(op).is_ok_and(|(all, _)| all.iter().any(|it| it.level == level))
}

/// The narrowest level that the loop is spread over.
pub(super) fn level(op: Op) -> Option<Level> {
    let all = mappings(Some(op).filter(|&op| is_mapped(op))?).ok()?.0;
    all.into_iter().map(|it| it.level).filter(|&it| it != Level::Sequence).max()
}

pub(super) fn variables(op: Op) -> Vec<Value> {
    op.body().map(Block::arguments).unwrap_or_default()
}

/// The start, the end and the step of each axis of an `scf.parallel` or an `scf.for`.
pub(super) fn axes(op: Op) -> Vec<[Value; 3]> {
    let (operands, rank) = (op.operands(), if op.name() == "scf.for" { 1 } else { variables(op).len() });
    (0..rank).map(|axis| [0, 1, 2].map(|group| operands[group * rank + axis])).collect()
}

pub(super) fn is_inside(value: Value, outer: Op) -> bool {
    let owner = value.definer().and_then(Op::parent).or_else(|| value.owner()?.parent());
    owner.is_some_and(|owner| owner == outer || owner.ancestors().any(|it| it == outer))
}

/// Whether the op does no more than compute its results from its operands.
pub(super) fn only_computes(op: Op) -> bool {
    let has_memory = op.operands().into_iter().chain(op.results()).any(|it| it.ty().is_memref());
    let is_plain =
        !has_memory && op.name() != "cf.assert" || is_view(op) || op.name() == "memref.extract_strided_metadata";
    is_plain && op.regions().is_empty()
}

/// A new loop with no results, and a builder inside it.
pub(super) fn parallel<'c>(b: Builder<'c>, axes: &[[Value; 3]]) -> (Op, Builder<'c>) {
    let [starts, ends, steps] = [0, 1, 2].map(|at| axes.iter().map(|axis| axis[at]).collect::<Vec<_>>());
    let op = b.op("scf.parallel").operand_groups(&[&starts, &ends, &steps, &[]]).regions(1).build();
    let body = op.regions()[0].append_block(&vec![b.cx.ty("index"); axes.len()], b.loc);
    (op, b.cx.before(b.cx.at_end(body, b.loc).op("scf.reduce").build()))
}

pub(super) fn once(b: Builder<'_>) -> (Op, Builder<'_>) {
    parallel(b, &[[0, 1, 1].map(|value| b.index(value))])
}

/// Moves all of a loop's body but its terminator, and gives its variables these values.
fn move_body(b: Builder<'_>, op: Op, values: &[Value]) {
    variables(op).into_iter().zip(values).for_each(|(old, &new)| old.replace_uses_with(new));
    op.children().split_last().into_iter().flat_map(|(_, ops)| ops).for_each(|&inner| b.insert(inner));
}

/// Replaces an `scf.forall` or an `scf.for`, which has no results.
pub(super) fn as_parallel(cx: &Cx, op: Op) -> Op {
    let b = cx.before(op);
    let limits = if op.name() == "scf.for" { axes(op) } else { limits(b, op) };
    let (new, inside) = if limits.is_empty() { once(b) } else { parallel(b, &limits) };
    op.attr("mapping").into_iter().for_each(|mapping| new.set_attr("mapping", mapping));
    move_body(inside, op, &variables(new));
    op.erase();
    new
}

pub(super) fn expand_copy(cx: &Cx, copy: Op) {
    let (b, from, to) = (cx.before(copy), copy.operand(0), copy.operand(1));
    if !from.ty().is_memref() || !to.ty().is_memref() {
        return;
    }
    let size = |axis: usize| b.value("memref.dim", &[from, b.index(axis as i64)], cx.ty("index"));
    let axes: Vec<[Value; 3]> = (0..from.ty().shape().len()).map(|axis| [b.index(0), size(axis), b.index(1)]).collect();
    let (indices, b) = match axes.is_empty() {
        true => (Vec::new(), b),
        false => {
            let (op, inside) = parallel(b, &axes);
            (variables(op), inside)
        }
    };
    let element = b.op("memref.load").operands(&[from]).operands(&indices).value(from.ty().element());
    b.op("memref.store").operands(&[element, to]).operands(&indices).build();
    copy.erase();
}

/// The one op in a loop that does more than compute.
pub(super) fn only_work(op: Op) -> Option<Op> {
    let (ops, _) = (op.children(), op.results().is_empty().then_some(())?);
    match ops[..ops.len() - 1].iter().filter(|&&it| !only_computes(it)).collect::<Vec<_>>()[..] {
        [&inner] => Some(inner).filter(|inner| inner.results().is_empty()),
        _ => None,
    }
}

/// Joins a loop with the one that is all its work, if the bounds of that are the same in each iteration.
pub(super) fn join(cx: &Cx, op: Op, inner: Op) -> Option<Op> {
    if is_mapped(op) || is_mapped(inner) || inner.operands().into_iter().any(|it| is_inside(it, op)) {
        return None;
    }
    let (joined, inside) = parallel(cx.before(op), &[axes(op), axes(inner)].concat());
    let own = variables(joined);
    move_body(inside, op, &own);
    move_body(cx.before(inner), inner, &own[own.len() - variables(inner).len()..]);
    [inner, op].into_iter().for_each(Op::erase);
    Some(joined)
}

pub(super) fn iterations(b: Builder<'_>, op: Op) -> Value {
    ranges(b, op).into_iter().fold(b.index(1), |all, [.., count]| b.binary("arith.muli", all, count))
}

/// Moves a loop's body into one that takes every `count`th iteration from `id` on. The axes change in this `order`, the
/// fastest last. `finish` ends each iteration: it takes its number and the carried values, and gives the next ones.
pub(super) fn spread<'c>(
    b: Builder<'c>,
    op: Op,
    order: &[usize],
    [id, count]: [Value; 2],
    carried: &[Value],
    finish: impl FnOnce(Builder<'c>, Value, &[Value]) -> Vec<Value>,
) -> Vec<Value> {
    let (ranges, types) = (ranges(b, op), carried.iter().map(|it| it.ty()).collect::<Vec<_>>());
    let bounds = [id, iterations(b, op), count];
    let new = b.op("scf.for").operands(&bounds).operands(carried).results(&types).regions(1).build();
    let block = new.regions()[0].append_block(&[&[id.ty()], &types[..]].concat(), b.loc);
    let (inside, arguments) = (b.cx.at_end(block, b.loc), block.arguments());
    let (mut rest, mut values) = (arguments[0], vec![id; ranges.len()]);
    for (position, &axis) in order.iter().enumerate().rev() {
        let [start, step, count] = ranges[axis];
        let round = if position == 0 { rest } else { inside.binary("arith.remui", rest, count) };
        rest = inside.binary("arith.divui", rest, count);
        values[axis] = inside.binary("arith.addi", start, inside.binary("arith.muli", round, step));
    }
    move_body(inside, op, &values);
    let next = finish(inside, arguments[0], &arguments[1..]);
    inside.op("scf.yield").operands(&next).build();
    new.results()
}
