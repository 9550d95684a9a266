//! Checks the sizes that upstream's lowering of memrefs takes on trust.

use crate::Result;
use crate::dialect::ASSERT;
use crate::ir::{Builder, Cx, Op};
use crate::limits::MOST_MEMREF_BYTES;

pub(super) fn add_checks(cx: &Cx, root: Op) -> Result<()> {
    for op in root.walk() {
        match op.name() {
            "memref.alloc" | "memref.realloc" => {
                let element = op.result(0).ty().element();
                // Upstream crashes when it asks for the size of one.
                if element.is_vector() && element.shape().is_empty() {
                    let error = op.unsupported(format!("`{}` cannot handle elements of type {element}", op.name()));
                    return Err(error.with_help("give the vector an axis of size 1"));
                }
                check_size(cx.before(op), op);
            }
            // The check of the stack sees a single size before it can wrap.
            "memref.alloca" if op.result(0).ty().shape().len() > 1 => check_size(cx.before(op), op),
            "memref.copy" => compare_shapes(cx.before(op), op),
            _ => {}
        }
    }
    Ok(())
}

fn check_size(b: Builder<'_>, op: Op) {
    let (ty, float) = (op.result(0).ty(), b.cx.ty("f64"));
    let count = ty.shape().into_iter().filter(Option::is_none).count();
    if count == 0 {
        return;
    }
    let constant = |value| b.op("llvm.mlir.constant").attr("value", b.cx.float_attr(float, value)).value(float);
    let element = ty.element().stored_bytes().unwrap_or(1);
    let fixed = ty.shape().into_iter().flatten().fold(element as f64, |bytes, size| bytes * size as f64);
    // As floats, the sizes multiply without wrapping, and a negative one is huge.
    let sizes = op.operands().into_iter().filter(|operand| operand.ty().is_index()).take(count);
    let sizes = sizes.map(|size| b.value("llvm.uitofp", &[b.index_to("i64", size)], float));
    let bytes = sizes.fold(constant(fixed), |bytes, size| b.binary("llvm.fmul", bytes, size));
    const ORDERED_LESS: i64 = 4;
    let fits = b.op("llvm.fcmp").operands(&[bytes, constant(MOST_MEMREF_BYTES as f64)]);
    let fits = fits.attr("predicate", b.cx.int_attr(b.cx.ty("i64"), ORDERED_LESS)).value(b.cx.ty("i1"));
    let message = format!("cannot allocate a {ty}: a size is negative, or it is larger than any memory");
    b.op(ASSERT).operands(&[fits]).attr("message", b.cx.string_attr(&message)).build();
}

/// A copy between dense memrefs becomes a `memcpy` of the source's size. The runtime compares unranked ones.
fn compare_shapes(b: Builder<'_>, copy: Op) {
    let sides = [copy.operand(0), copy.operand(1)];
    if !sides.iter().all(|side| side.ty().is_memref()) {
        return;
    }
    let (index, [from, to]) = (b.cx.ty("index"), sides.map(|side| side.ty().shape()));
    for axis in (0..from.len()).filter(|&axis| from[axis].and(to[axis]).is_none()) {
        let position = b.op("arith.constant").attr("value", b.cx.int_attr(index, axis as i64)).value(index);
        let [from, to] = sides.map(|side| b.index_to("i64", b.value("memref.dim", &[side, position], index)));
        let message = b.cx.string_attr(&format!("cannot copy {{}} elements into {{}}, along axis {axis}"));
        b.op(ASSERT).operands(&[b.compare("eq", from, to), from, to]).attr("message", message).build();
    }
}
