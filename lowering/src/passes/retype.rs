//! Changes a type wherever it occurs, which the C API has no conversion driver for.

use std::collections::HashMap;

use crate::ir::{Attr, Cx, Op, Type};

/// Gives each value, function and global under `root` the type that `convert` says, if it says one.
pub(crate) fn retype(cx: &Cx, root: Op, convert: impl Fn(Type) -> Option<Type>) {
    let mut known = HashMap::new();
    let mut converted = |ty: Type| *known.entry(ty).or_insert_with(|| deeply(cx, ty, &convert));
    for op in root.walk() {
        for value in op.defined_values() {
            value.set_type(converted(value.ty()));
        }
        let attribute = match op.name() {
            "func.func" | "gpu.func" => "function_type",
            "memref.global" => "type",
            _ => continue,
        };
        if let Some(ty) = op.attr(attribute).and_then(Attr::ty) {
            op.set_attr(attribute, cx.type_attr(converted(ty)));
        }
    }
}

fn deeply(cx: &Cx, ty: Type, convert: &dyn Fn(Type) -> Option<Type>) -> Type {
    let all = |types: Vec<Type>| types.into_iter().map(|ty| deeply(cx, ty, convert)).collect::<Vec<_>>();
    match ty.signature() {
        Some((inputs, results)) => cx.function_type(&all(inputs), &all(results)),
        None => convert(ty).unwrap_or(ty),
    }
}
