//! Tells LLVM what is known about a kernel's parameters.
//!
//! The conversion to `llvm.func` splits each memref into its fields and drops most attributes. So `plan` works out the
//! attributes of the split parameters beforehand, and `apply` sets them afterwards.

use super::device_ops;
use crate::Result;
use crate::describe::{is_kernel, is_tensor_map, param_types};
use crate::ir::{Attr, Op, Type};
use crate::unit::Unit;

const PLANNED: &str = "mosaic.split_arg_attrs";

/// A tensor map's 128 bytes are passed by value, and used where they lie. Through global memory, each launch would
/// cost a copy.
pub(crate) const TENSOR_MAP: &str = "llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64, nvvm.grid_constant";

pub(crate) fn plan(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    for module in root.children_named("gpu.module") {
        // A kernel that starts early reads what the kernel ahead of it writes, so nothing is constant while it runs.
        let starts_early = !module.walk_named("nvvm.griddepcontrol").is_empty();
        for kernel in module.children().into_iter().filter(|&op| is_kernel(op) && op.name() != "llvm.func") {
            let split = |(index, ty)| split_attrs(kernel, index, ty, starts_early);
            let attrs = param_types(kernel).into_iter().enumerate().flat_map(split);
            let attrs: Vec<Attr> = attrs.map(|entries| unit.cx.attr(&format!("{{{entries}}}"))).collect();
            kernel.set_attr(PLANNED, unit.cx.array_attr(&attrs));
        }
    }
    Ok(())
}

/// How many parameters one of this type is split into.
pub(crate) fn split_count(ty: Type) -> usize {
    if ty.is_memref() { 3 + 2 * ty.shape().len() } else { 1 + usize::from(ty.is_unranked_memref()) }
}

/// The entries of the attribute dictionary of each part of a parameter.
fn split_attrs(kernel: Op, index: usize, ty: Type, starts_early: bool) -> Vec<String> {
    let attr = |name: &str| kernel.param_attr(index, name);
    let kept =
        |names: &[&str]| names.iter().filter_map(|name| Some(format!("{name} = {}", attr(name)?))).collect::<Vec<_>>();
    if is_tensor_map(ty) {
        return vec![TENSOR_MAP.to_owned()];
    }
    if ty.is_unranked_memref() {
        return vec![String::new(); split_count(ty)];
    }
    if !ty.is_memref() {
        return vec![
            kept(&["llvm.byval", "llvm.align", "nvvm.grid_constant", "llvm.noalias", "llvm.readonly"]).join(", "),
        ];
    }
    // A written tensor is never `noalias`: LLVM would then move its accesses across barriers.
    let is_constant = !starts_early && attr("mosaic.access").and_then(Attr::string).as_deref() == Some("read");
    let mut data =
        if is_constant { vec!["llvm.noalias".into(), "llvm.readonly".into()] } else { kept(&["llvm.noalias"]) };
    let starts_at_pointer = ty.strides_and_offset().is_some_and(|(_, offset)| offset == Some(0));
    let align = attr("mosaic.align").filter(|_| starts_at_pointer).or_else(|| attr("llvm.align")).and_then(Attr::int);
    data.extend(align.map(|bytes| format!("llvm.align = {bytes} : i64")));
    let mut parts = vec![String::new(); split_count(ty)];
    parts[1] = data.join(", ");
    parts
}

pub(crate) fn apply(_: &mut Unit<'_>, root: Op) -> Result<()> {
    for kernel in device_ops(root).into_iter().filter(|op| op.name() == "llvm.func") {
        if let Some(attrs) = kernel.attr(PLANNED) {
            kernel.set_attr("arg_attrs", attrs);
            kernel.remove_attr(PLANNED);
        }
    }
    Ok(())
}
