//! Bodies that have loops or checks, which a thread runs as they were written.

use std::collections::HashMap;

use super::{At, Emitted, Emitter};
use crate::ir::{Builder, Op, Value};
use crate::linalg::terms::Term;
use crate::linalg::types::{retyped, stored};

impl<'c> Emitter<'_, 'c> {
    pub(super) fn opaque(&mut self, b: Builder<'c>, op: Op, inputs: &[(Value, Term)], at: &At) -> Emitted<Vec<Value>> {
        let copy = op.duplicate();
        let defined = |op: Op| op.walk().into_iter().chain([op]).flat_map(Op::defined_values);
        let copies: HashMap<Value, Value> = defined(op).zip(defined(copy)).collect();
        let mut given = HashMap::new();
        for &(old, term) in inputs {
            let new = self.value(term, at)?;
            let new = if new.ty().is_memref() { new } else { retyped(b, new, old.ty()) };
            given.insert(copies.get(&old).copied().unwrap_or(old), new);
        }
        for inner in copy.walk() {
            for (position, operand) in inner.operands().iter().enumerate() {
                given.get(operand).into_iter().for_each(|&new| inner.set_operand(position, new));
            }
        }
        for inner in copy.walk() {
            let (b, operands) = (self.cx.before(inner), inner.operands());
            match inner.name() {
                "linalg.index" => inner.erase(),
                "tensor.dim" => inner.replace_with(&[b.value("memref.dim", &operands, inner.result(0).ty())]),
                "tensor.extract" | "memref.load" => {
                    let element = b.value("memref.load", &operands, operands[0].ty().element());
                    inner.replace_with(&[retyped(b, element, inner.result(0).ty())]);
                }
                _ => {}
            }
        }
        let mut ops = copy.children();
        let results = ops.pop().map(Op::operands).unwrap_or_default();
        ops.into_iter().for_each(|op| b.insert(op));
        copy.erase();
        Ok(results.into_iter().map(|result| retyped(b, result, stored(self.cx, result.ty()))).collect())
    }
}
