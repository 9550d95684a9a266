//! Calls of the functions that [`crate::loops`] has made of work on tensors. They update memory, so they get copies.

use super::memrefs::copy_to_gpu;
use super::{Lowering, Owned, change_owners};
use crate::Result;
use crate::ir::{Attr, Op, Type, Value};
use crate::linalg::types;

/// Whether the tensor's memory is its own, and nothing but `user` looks at it.
fn is_spent(tensor: Value, user: Op) -> bool {
    let is_fresh =
        |op: Op| matches!(op.name(), "tensor.empty" | "linalg.generic") || op.has_attr(crate::loops::IN_PLACE);
    tensor.users().len() == 1 && tensor.definer().is_some_and(|op| is_fresh(op) && op.block() == user.block())
}

impl Lowering<'_, '_> {
    pub(super) fn call_in_place(&mut self, op: Op, owned: &mut Owned) -> Result<()> {
        let (b, cx, mut operands) = (self.cx.before(op), self.cx, op.operands());
        let (tensors, scalars): (Vec<Value>, Vec<Value>) = op.results().into_iter().partition(|it| it.ty().is_tensor());
        for (at, mut memref) in self.memrefs_for(op, owned)? {
            if let Some(&result) = tensors.get(at) {
                if is_spent(op.operand(at), op) {
                    change_owners(b, memref, 1);
                } else {
                    memref = types::cast(b, copy_to_gpu(b, memref), memref.ty());
                }
                self.importer.memrefs.insert(result, memref);
                owned.add(result, memref);
            }
            let ty = op.operand(at).ty();
            operands[at] = b.reinterpret(memref, types::memref(cx, &ty.shape(), ty.element()));
        }
        let results: Vec<Type> = scalars.iter().map(|it| it.ty()).collect();
        let callee: Attr = cx.symbol_attr(&op.callee().unwrap_or_default());
        let call = b.op("func.call").operands(&operands).attr("callee", callee).results(&results).build();
        scalars.into_iter().zip(call.results()).for_each(|(old, new)| old.replace_uses_with(new));
        Ok(())
    }
}
