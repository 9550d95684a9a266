//! Launch lowering: host code becomes checked calls into the runtime.
//!
//! It runs once upstream's conversions have turned all else into the `llvm` dialect. Every function then takes the
//! call's context and returns a status, with its own result behind a pointer. Every call is checked, and a failure is
//! returned at once, which by then is a plain branch however deep in loops the call stood.

pub(crate) mod accesses;
mod emitter;
mod entries;
mod externals;
mod gpu_ops;
mod memrefs;
pub(crate) mod prepare;
mod stack;
mod status;

use std::collections::{BTreeSet, HashSet};

use mosaic_abi::rt;

use self::emitter::Emitter;
use crate::Result;
use crate::ir::{Attr, Op};
use crate::unit::Unit;

/// Marks a `gpu.alloc` that is made in the stream's order, and has one owner. If it is a number, the memory is for that
/// result of the entry, and the caller may supply it.
pub(crate) const TEMPORARY: &str = "mosaic.temporary";
/// Marks a `gpu.dealloc` that only adds this number to the owners of a [`TEMPORARY`], and leaves other memory alone.
pub(crate) const OWNERS: &str = "mosaic.owners";

pub(crate) fn lower_launches(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    let (defined, declared): (Vec<Op>, Vec<Op>) =
        root.children_named("llvm.func").into_iter().partition(|op| op.body().is_some());
    if let Some(&op) =
        root.children().iter().find(|op| ["mosaic_rt_", "mosaic_entry_"].iter().any(|own| op.symbol().starts_with(own)))
    {
        return Err(op.invalid(format!("the name `{}` is reserved for Mosaic's runtime", op.symbol())));
    }
    entries::add_wrappers(unit, root, &defined);

    let external: HashSet<String> = declared.iter().map(|op| op.symbol()).collect();
    let kernels = gpu_ops::number_kernels(unit);
    let (mut used, mut texts, mut earlier) = (BTreeSet::new(), Default::default(), HashSet::new());
    for function in defined {
        let mut emitter = Emitter::new(unit, function, &mut used, &mut texts)?;
        for op in function.walk() {
            match op.name() {
                "llvm.call" if op.callee().is_some_and(|callee| external.contains(&callee)) => {
                    externals::lower(&mut emitter, op)?
                }
                "llvm.mlir.addressof" => externals::check_address(op, &external)?,
                _ if matches!(op.dialect(), "gpu" | "nvgpu") => gpu_ops::lower(&mut emitter, op, &kernels)?,
                _ => {
                    stack::check(&mut emitter, op, &earlier);
                    status::lower(&mut emitter, op)?
                }
            }
        }
        emitter.finish();
        earlier.insert(function.symbol());
    }

    declared.into_iter().filter(|op| !rt::HOST_LIBRARY.contains(&op.symbol().as_str())).for_each(Op::erase);
    let Some(top) = root.body().map(|body| cx.at_start(body, root.loc())) else { return Ok(()) };
    for function in used {
        let params = function.params().iter().map(|ty| match ty {
            rt::Type::I32 => "i32",
            rt::Type::I64 => "i64",
            rt::Type::F64 => "f64",
            rt::Type::Ptr => "!llvm.ptr",
        });
        let params: Vec<_> = ["!llvm.ptr"].into_iter().chain(params).map(|ty| cx.ty(ty)).collect();
        top.declare(function.symbol(), &params, Some(cx.ty("i32")));
    }
    root.remove_attr("gpu.container_module");
    Ok(())
}

/// Whether the lowered host module has a global that can be set to an address.
pub(crate) fn keeps_addresses(root: Op) -> bool {
    let holds_pointer =
        |global: &Op| global.attr("global_type").and_then(Attr::ty).is_some_and(|ty| ty.to_string().contains("ptr"));
    root.children_named("llvm.mlir.global").iter().any(|global| !global.has_attr("constant") && holds_pointer(global))
}

/// Whether host code is a straight list of launches, with the views, the sizes and the checks that they need.
pub(crate) fn only_launches(root: Op) -> bool {
    let is_light = |op: Op| match op.name() {
        "func.return" | "memref.reinterpret_cast" | "memref.view" | "memref.dim" | "memref.cast" => true,
        name if op.dialect() == "arith" => {
            name == "arith.constant" || op.result_types().iter().all(|ty| ty.is_index() || ty.int_width().is_some())
        }
        _ => op.regions().is_empty() && ["gpu", "mosaic", "builtin"].contains(&op.dialect()),
    };
    root.children()
        .into_iter()
        .all(|function| function.name() == "func.func" && function.walk().into_iter().all(is_light))
}
