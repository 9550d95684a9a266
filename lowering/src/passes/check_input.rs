//! Refuses what MLIR's own verifier lets through in a program as it was written.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::Group;

use crate::Result;
use crate::describe::{is_kernel, is_tensor_map, param_types};
use crate::ir::{Attr, Cx, Op, Type, Value};
use crate::unit::Unit;

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let mut lowered_kernels = HashMap::new();
    for module in root.children_named("gpu.module") {
        for kernel in module.children().into_iter().filter(|&op| is_kernel(op)) {
            match kernel.name() {
                "llvm.func" => drop(lowered_kernels.insert((module.symbol(), kernel.symbol()), kernel)),
                "func.func" => return Err(kernel.unsupported("a kernel is a `gpu.func` or an `llvm.func`")),
                _ => {}
            }
        }
    }
    let mut seen = HashSet::new();
    for op in root.walk() {
        // The attribute lets the tests compare such an op with the hardware.
        if op.definition().is_some_and(|it| it.group == Group::Private) && !op.has_attr("mosaic.private") {
            return Err(op.invalid(format!("`{}` is private to the compiler", op.name())));
        }
        if seen.insert(op.name()) {
            super::supported::check_op(op)?;
        }
        if op.name() == "gpu.launch_func"
            && let Some(&kernel) = op.attr("kernel").and_then(Attr::symbol).and_then(|name| lowered_kernels.get(&name))
        {
            check_arguments(unit.cx, op, kernel)?;
        }
    }
    Ok(())
}

/// The parameters that a value of this type is passed in, with every pointer in the generic address space.
fn lowered(cx: &Cx, ty: Type) -> Vec<Type> {
    let (word, pointer) = (cx.ty("i64"), cx.ty("!llvm.ptr"));
    match ty {
        _ if ty.is_memref() => [vec![pointer; 2], vec![word; 1 + 2 * ty.shape().len()]].concat(),
        _ if ty.is_unranked_memref() => vec![word, pointer],
        _ if ty.is_index() => vec![word],
        _ if ty.is_pointer() || is_tensor_map(ty) => vec![pointer],
        _ => vec![ty],
    }
}

/// MLIR compares a launch only with a `gpu.func`.
fn check_arguments(cx: &Cx, launch: Op, kernel: Op) -> Result<()> {
    let spell = |types: Vec<Type>| {
        types.into_iter().flat_map(|ty| lowered(cx, ty)).map(|ty| ty.to_string()).collect::<Vec<_>>().join(", ")
    };
    let arguments = launch.operand_groups().into_iter().nth(11).unwrap_or_default();
    let (given, taken) = (spell(arguments.iter().map(|value| value.ty()).collect()), spell(param_types(kernel)));
    if given == taken || pass_bare(cx, launch, &arguments, &param_types(kernel)) {
        return Ok(());
    }
    Err(launch
        .invalid(format!("the arguments do not match: `@{}` takes ({taken}), and gets ({given})", kernel.symbol()))
        .with_note(kernel.loc().position(), "the kernel is here")
        .with_help(
            "a memref is passed as two pointers, an offset, its sizes and its strides, or else all as one pointer each",
        ))
}

/// Rewrites the launch for a kernel that takes each memref as the address of its first element, if `params` are such a
/// kernel's. It may take an `index` in 32 bits, as upstream's `index-bitwidth` leaves it.
fn pass_bare(cx: &Cx, launch: Op, arguments: &[Value], params: &[Type]) -> bool {
    let (b, index, narrow) = (cx.before(launch), cx.ty("index"), cx.ty("i32"));
    let is_bare = |ty: Type, param: Type| {
        param.is_pointer() && ty.strides_and_offset().is_some() && ty.element().stored_bytes().is_some()
    };
    let fits = |(argument, &param): (&Value, &Type)| match argument.ty() {
        ty if ty.is_memref() => is_bare(ty, param),
        ty => lowered(cx, ty) == lowered(cx, param) || ty == index && param == narrow,
    };
    if arguments.len() != params.len() || !arguments.iter().zip(params).all(fits) {
        return false;
    }
    let first = launch.operand_groups()[..11].concat().len();
    for (at, (&argument, &param)) in (first..).zip(arguments.iter().zip(params)) {
        let ty = argument.ty();
        if let Some(bytes) = ty.element().stored_bytes().filter(|_| ty.is_memref()) {
            let parts = b.memref_parts(argument);
            let distance = b.binary("llvm.mul", parts.offset, b.int("i64", bytes));
            let address = b.binary("llvm.add", b.to_word(parts.data), distance);
            launch.set_operand(at, b.value("llvm.inttoptr", &[address], cx.ty("!llvm.ptr")));
        } else if ty == index && param == narrow {
            launch.set_operand(at, b.index_to("i32", argument));
        }
    }
    true
}
