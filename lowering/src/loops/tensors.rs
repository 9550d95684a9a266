//! The work on tensors that is no formula for each element: `scf.forall`, `tensor.scatter`, and accesses of vectors.
//!
//! Upstream's bufferization turns each into loops that update copies of the destinations in place.

use super::nest::is_parallel;
use super::outline::inputs;
use crate::Result;
use crate::device::forall::limits;
use crate::ir::{Attr, Block, Builder, Cx, Op, Type, Value};

pub(super) const BUFFERIZE: &str = "convert-elementwise-to-linalg,one-shot-bufferize,canonicalize,cse,canonicalize";

/// Whether the op reads or writes a vector in a tensor.
pub(super) fn is_access(op: Op) -> bool {
    op.dialect() == "vector" && op.operands().iter().any(|it| it.ty().is_tensor())
}

/// Whether the op gives only tensors, and writes vectors into them, but not in a parallel loop that needs no other.
pub(super) fn writes_vectors(op: Op) -> bool {
    let gives_tensors = |op: Op| !op.results().is_empty() && op.result_types().iter().all(|ty| ty.is_tensor());
    let is_own = |inner: Op| !inner.ancestors().take_while(|&outer| outer != op).any(is_parallel);
    let writes = |inner: Op| is_access(inner) && gives_tensors(inner) && is_own(inner);
    gives_tensors(op)
        && (op.dialect() == "vector" || op.name() == "scf.for")
        && (is_access(op) || op.walk().into_iter().any(writes))
}

/// For each tensor result, the op and the position of the operand that it is an update of.
pub(super) fn destinations(op: Op) -> Vec<(Op, usize)> {
    let writer = op.children().first().copied().filter(|_| op.name() == "vector.mask").unwrap_or(op);
    let is_updated = |at: &usize| writer.operand(*at).ty().is_tensor() && op.name() != "scf.parallel";
    (0..writer.operands().len()).filter(is_updated).map(|at| (writer, at)).collect()
}

fn memref_for(cx: &Cx, tensor: Type) -> Type {
    cx.ty(&tensor.to_string().replacen("tensor", "memref", 1))
}

/// Adds a memref to the parameters, and gives it as a tensor.
pub(super) fn parameter(b: Builder<'_>, body: Block, ty: Type, is_written: bool) -> Value {
    let memory = body.add_argument(memref_for(b.cx, ty), b.loc);
    let tensor = b.op("bufferization.to_tensor").operands(&[memory]).attr_text("restrict", "unit");
    let tensor = if is_written { tensor.attr_text("writable", "unit") } else { tensor };
    tensor.value(ty)
}

pub(super) fn give(b: Builder<'_>, (tensor, &memory): (Value, &Value)) {
    b.op("bufferization.materialize_in_destination").operands(&[tensor, memory]).attr_text("writable", "unit").build();
}

/// Erases the ops that made these values, if those are vectors that only a kernel now computes.
pub(super) fn erase_unused_vectors(mut values: Vec<Value>) {
    let mut erased = Vec::new();
    while let Some(value) = values.pop() {
        let Some(op) = value.definer().filter(|op| value.ty().is_vector() || op.dialect() == "vector") else {
            continue;
        };
        let acts = |it: Op| it.name().starts_with("func.") || it.name() == "vector.print" || it.name() == "cf.assert";
        let is_pure =
            |it: Op| !acts(it) && it.dialect() != "llvm" && !it.operands().iter().any(|it| it.ty().is_memref());
        if !erased.contains(&op)
            && op.results().iter().all(|it| it.users().is_empty() && !it.ty().is_tensor())
            && op.walk().into_iter().chain([op]).all(is_pure)
        {
            values.extend(inputs(op));
            op.erase();
            erased.push(op);
        }
    }
}

/// Has the host read a vector that it needs itself from a copy of the tensor.
pub(super) fn read_on_host(cx: &Cx, op: Op) {
    let tensor = op.operand(0);
    let is_plain = tensor.ty().is_tensor() && tensor.ty().encoding().is_none();
    if is_plain
        && op.result(0).ty().is_vector()
        && !op.ancestors().any(|outer| matches!(outer.dialect(), "linalg" | "tensor"))
    {
        let b = cx.before(op.parent().filter(|outer| outer.name() == "vector.mask").unwrap_or(op));
        op.set_operand(0, b.value("bufferization.to_buffer", &[tensor], memref_for(cx, tensor.ty())));
    }
}

/// Replaces an `scf.forall` on tensors by a nest of `scf.for`.
pub(super) fn run_in_order(cx: &Cx, op: Op) {
    let (mut b, mut carried) = (cx.before(op), op.operand_groups()[3].clone());
    let (mut variables, mut results, mut exit) = (Vec::new(), None, None::<Op>);
    for limits in limits(b, op) {
        let inner = b.op("scf.for").operands(&limits).operands(&carried).results(&op.result_types()).regions(1).build();
        let block = inner.regions()[0].append_block(&[vec![cx.ty("index")], op.result_types()].concat(), op.loc());
        inner.results().into_iter().enumerate().for_each(|(at, it)| exit.iter().for_each(|op| op.set_operand(at, it)));
        results.get_or_insert(inner.results());
        variables.push(block.arguments()[0]);
        carried = block.arguments().split_off(1);
        let last = *exit.insert(cx.at_end(block, op.loc()).op("scf.yield").operands(&carried).build());
        b = cx.before(last);
    }
    let (arguments, mut ops) = (op.body().map(Block::arguments).unwrap_or_default(), op.children());
    let (inserts, first) = (ops.pop().map(Op::children).unwrap_or_default(), carried.clone());
    ops.into_iter().for_each(|inner| b.insert(inner));
    for insert in inserts {
        let Some(at) = arguments[variables.len()..].iter().position(|&it| it == insert.operand(1)) else { continue };
        let own = b.op("tensor.insert_slice").operands(&insert.operands()).results(&[carried[at].ty()]).build();
        insert.attrs().into_iter().for_each(|(name, value)| own.set_attr(&name, value));
        own.set_operand(1, carried[at]);
        carried[at] = own.result(0);
    }
    arguments.into_iter().zip(variables.into_iter().chain(first)).for_each(|(old, new)| old.replace_uses_with(new));
    carried.iter().enumerate().for_each(|(at, &it)| exit.iter().for_each(|op| op.set_operand(at, it)));
    op.replace_with(&results.unwrap_or(carried));
}

/// Replaces a `tensor.scatter` by an `scf.forall` over the elements of its source. The verifier has seen to `unique`.
pub(super) fn expand_scatter(cx: &Cx, op: Op) -> Result<()> {
    let [source, into, table] = [0, 1, 2].map(|at| op.operand(at));
    let (from, to, indices) = (source.ty(), into.ty(), table.ty());
    let picked = op.attr("scatter_dims").and_then(Attr::ints).unwrap_or_default();
    let (rank, outer) = (from.shape().len(), indices.shape().len() - 1);
    let names = |prefix: &str, count: usize| (0..count).map(|at| format!("%{prefix}{at}")).collect::<Vec<_>>();
    let (variables, keeps_rank) = (names("i", rank), rank == outer + to.shape().len());
    let (mut top, mut body, mut offsets, mut next) = (String::new(), String::new(), Vec::new(), outer);
    for axis in 0..rank.max(picked.len()) {
        top += &format!("%c{axis} = arith.constant {axis} : index\n");
        top += &if axis < rank { format!("%n{axis} = tensor.dim %source, %c{axis} : {from}\n") } else { String::new() };
    }
    for axis in 0..to.shape().len() {
        let Some(at) = picked.iter().position(|&it| it == axis as i64) else {
            offsets.push(variables[next].clone());
            next += 1;
            continue;
        };
        let place = [&variables[..outer], &[format!("%c{at}")]].concat().join(", ");
        body += &match indices.element() {
            ty if ty.is_index() => format!("%at{at} = tensor.extract %table[{place}] : {indices}\n"),
            ty => format!(
                "%raw{at} = tensor.extract %table[{place}] : {indices}\n%at{at} = arith.index_cast %raw{at} : {ty} to index\n"
            ),
        };
        offsets.push(format!("%at{at}"));
        next += usize::from(keeps_rank);
    }
    let ones = |count: usize| vec!["1"; count].join(", ");
    let (variables, one) = (variables.join(", "), format!("tensor<{}>", from.element()));
    // A source of one element may have no axes, and a loop needs one.
    let loops = if rank == 0 {
        "(%once) in (1)".to_owned()
    } else {
        format!("({variables}) in ({})", names("n", rank).join(", "))
    };
    let text = format!(
        "{top}%result = scf.forall {loops} shared_outs(%shared = %into) -> {to} {{
           {body}%element = tensor.extract_slice %source[{variables}] [{0}] [{0}] : {from} to {one}
           scf.forall.in_parallel {{
             tensor.parallel_insert_slice %element into %shared[{2}] [{1}] [{1}] : {one} into {to}
           }}
         }}
         return %result : {to}",
        ones(rank),
        ones(offsets.len()),
        offsets.join(", ")
    );
    op.replace_with(&cx.before(op).splice(&[("source", source), ("into", into), ("table", table)], &[to], &text)?);
    Ok(())
}
