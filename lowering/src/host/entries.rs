//! Wraps each entry in a function with the one signature that the runtime calls, [`rt::Entry`].

use std::collections::HashMap;

use mosaic_abi::artifact::ParamType;
use mosaic_abi::rt;

use crate::ir::{Builder, Op, Type, Value};
use crate::passes::library_names::own_name;
use crate::unit::Unit;

/// The wrappers call the entries by the signatures that those are about to get. An entry whose results cannot be handed
/// to a caller is dropped from the list.
pub(super) fn add_wrappers(unit: &mut Unit<'_>, root: Op, functions: &[Op]) {
    let cx = unit.cx;
    let functions: HashMap<String, Op> = functions.iter().map(|&op| (op.symbol(), op)).collect();
    let is_opaque = |ty: &ParamType| matches!(ty, ParamType::Opaque(_) | ParamType::TensorMap);
    unit.entries.retain(|entry| functions.contains_key(&own_name(&entry.name)) && !entry.results.iter().any(is_opaque));

    let (pointer, status) = (cx.ty("!llvm.ptr"), cx.ty("i32"));
    for (index, entry) in unit.entries.iter().enumerate() {
        let function = functions[&own_name(&entry.name)];
        let (Some(module), Some(body)) = (root.body(), function.body()) else { continue };
        let (_, block) =
            cx.at_end(module, function.loc()).define(&rt::entry_symbol(index), &[pointer; 3], Some(status));
        let mut b = cx.at_end(block, function.loc());
        let (context, args, results) = (block.arguments()[0], block.arguments()[1], block.arguments()[2]);

        let load = |(word, param): (usize, Value)| b.load(b.offset(args, 8 * word), param.ty());
        let mut operands: Vec<Value> = body.arguments().into_iter().enumerate().map(load).collect();
        let result = function.llvm_result().map(|ty| (b.alloca(ty), ty));
        operands.extend([context].into_iter().chain(result.map(|(slot, _)| slot)));
        let call = b.call(Some(&function.symbol()), &operands, Some(status));
        if let Some((slot, ty)) = result {
            b = copy_results(b, slot, ty, &entry.results, results);
        }
        b.ret(&call.results());
    }
}

/// Writes the scalars of what a function has returned in `slot` to `words`. Several results come as one struct. Each has a
/// block of its own, since LLVM takes quadratic time to order the accesses of one.
fn copy_results<'c>(mut b: Builder<'c>, slot: Value, whole: Type, types: &[ParamType], words: Value) -> Builder<'c> {
    let (fields, mut written) = (whole.fields().filter(|_| types.len() > 1), 0);
    for (at, ty) in types.iter().enumerate() {
        let part = match &fields {
            Some(fields) => {
                b = b.in_new_block();
                b.load(b.field_address(slot, whole, at as i32), fields[at])
            }
            None => b.load(slot, whole),
        };
        let scalars = match ty {
            ParamType::Tensor(tensor) => b.descriptor_fields(part, tensor.shape.len()),
            _ => vec![part],
        };
        b.store_words(&scalars, b.offset(words, 8 * written));
        written += scalars.len();
    }
    b
}
