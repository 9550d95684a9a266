//! Lets `nvgpu` values cross function and block boundaries.
//!
//! `convert-nvgpu-to-nvvm` converts ops but no signatures, and leaves casts at each boundary. Those casts say what each
//! type became. A tensor map is special: a kernel takes its 128 bytes by value, and uses them where they lie.

use std::collections::HashMap;

use super::device_ops;
use crate::Result;
use crate::describe::{is_kernel, is_tensor_map, param_types};
use crate::ir::{Attr, Cx, Op, Type};
use crate::passes::retype::retype;
use crate::unit::Unit;

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    let mut converted: HashMap<Type, Type> = HashMap::new();
    for op in device_ops(root) {
        if is_kernel(op) {
            pass_tensor_maps_by_value(cx, op);
        } else if let ("builtin.unrealized_conversion_cast", &[from], &[to]) =
            (op.name(), &op.operands()[..], &op.results()[..])
        {
            let pairs = [(from.ty(), to.ty()), (to.ty(), from.ty())];
            converted
                .extend(pairs.into_iter().filter(|(old, new)| old.dialect() == "nvgpu" && new.dialect() != "nvgpu"));
        }
    }
    for module in root.children_named("gpu.module") {
        retype(cx, module, |ty| match ty.dialect() {
            "nvgpu" if is_tensor_map(ty) => Some(cx.ty("!llvm.ptr")),
            // A type that no op uses is only passed along, so any type will do for it.
            "nvgpu" => Some(converted.get(&ty).copied().unwrap_or_else(|| cx.ty("i32"))),
            _ => None,
        });
    }
    Ok(())
}

fn pass_tensor_maps_by_value(cx: &Cx, kernel: Op) {
    let types = param_types(kernel);
    if !types.iter().any(|&ty| is_tensor_map(ty)) {
        return;
    }
    let mut attrs =
        kernel.attr("arg_attrs").and_then(Attr::elements).unwrap_or_else(|| vec![cx.attr("{}"); types.len()]);
    for (attr, _) in attrs.iter_mut().zip(types).filter(|&(_, ty)| is_tensor_map(ty)) {
        *attr = cx.attr("{llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64, nvvm.grid_constant}");
    }
    kernel.set_attr("arg_attrs", cx.array_attr(&attrs));
}
