//! The globals of `ml_program`, which hold the weights and the state of a model, become those of `memref`.

use crate::Result;
use crate::ir::{Attr, Builder, Cx, Op, Type, Value};

fn memref_for(cx: &Cx, op: Op, tensor: Type) -> Result<Type> {
    let spelling = tensor.to_string();
    match spelling.strip_prefix("tensor<") {
        Some(rest) if tensor.encoding().is_none() && !rest.contains(['?', '*']) => Ok(cx.ty(&format!("memref<{rest}"))),
        _ => {
            let error = op.unsupported(format!("`{}` is not supported on {tensor}", op.name()));
            Err(error.with_help("give the global a tensor with a static shape"))
        }
    }
}

fn memory(b: Builder<'_>, op: Op, tensor: Type) -> Result<Value> {
    let name = op.attr("global").and_then(Attr::symbol).unwrap_or_default().1;
    Ok(b.op("memref.get_global").attr("name", b.cx.symbol_attr(&name)).value(memref_for(b.cx, op, tensor)?))
}

pub(super) fn convert(cx: &Cx, op: Op) -> Result<()> {
    let b = cx.before(op);
    match op.name() {
        "ml_program.global" => {
            let Some(ty) = op.attr("type").and_then(Attr::ty) else { return Ok(()) };
            let value = op.attr("value").unwrap_or_else(|| cx.attr("unit"));
            if value == cx.attr(&format!("#ml_program.extern : {ty}")) {
                let error =
                    op.unsupported(format!("`@{}` is external, and a program is linked with nothing", op.symbol()));
                return Err(error.with_help("give it a value, or pass the tensor as an argument"));
            }
            let global = b.op("memref.global").attr("sym_name", cx.string_attr(&op.symbol()));
            let global = global.attr("sym_visibility", cx.string_attr("private")).attr("initial_value", value);
            global.attr("type", cx.type_attr(memref_for(cx, op, ty)?)).build();
            op.erase();
        }
        "ml_program.global_load" | "ml_program.global_load_const" => {
            let ty = op.result(0).ty();
            op.replace_with(&[b.value("bufferization.to_tensor", &[memory(b, op, ty)?], ty)]);
        }
        "ml_program.global_store" => {
            let operands = [op.operand(0), memory(b, op, op.operand(0).ty())?];
            b.op("bufferization.materialize_in_destination").operands(&operands).attr_text("writable", "unit").build();
            op.erase();
        }
        _ => {}
    }
    Ok(())
}
