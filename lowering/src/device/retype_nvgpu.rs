//! Lets `nvgpu` values cross function and block boundaries.
//!
//! `convert-nvgpu-to-nvvm` converts ops but no signatures, and leaves casts at each boundary. Those casts say what each
//! type became.

use std::collections::HashMap;

use super::device_ops;
use crate::Result;
use crate::describe::is_tensor_map;
use crate::ir::{Op, Type};
use crate::passes::retype::retype;
use crate::unit::Unit;

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    let mut converted: HashMap<Type, Type> = HashMap::new();
    for op in device_ops(root) {
        if let ("builtin.unrealized_conversion_cast", &[from], &[to]) =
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
