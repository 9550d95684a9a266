//! Aligns shared memory for the instructions that use it, and moves what is too much to be static into dynamic memory.

use std::collections::{HashMap, HashSet};

use crate::Result;
use crate::describe::is_kernel;
use crate::ir::{Attr, Cx, Op, Symbols, Type};
use crate::unit::Unit;

/// The most that a kernel may declare statically.
const STATIC_LIMIT: usize = 48 * 1024;
/// The widest swizzle repeats after this many bytes.
const SWIZZLE_PERIOD: usize = 1024;

/// The size of an array of scalars or vectors, however deeply nested, or of one of those.
fn byte_size(ty: Type) -> Option<usize> {
    match ty.array() {
        Some((len, element)) => byte_size(element)?.checked_mul(len.try_into().ok()?),
        None => ty.stored_bytes()?.try_into().ok(),
    }
}

fn shared_globals(module: Op) -> Vec<(Op, Option<usize>)> {
    let is_shared = |global: &Op| global.attr("addr_space").and_then(Attr::int) == Some(3);
    let sized = |global: Op| (global, global.attr("global_type").and_then(Attr::ty).and_then(byte_size));
    module.children_named("llvm.mlir.global").into_iter().filter(is_shared).map(sized).collect()
}

/// At least as much shared memory as the buffers that `kernel` names take.
pub(super) fn static_bytes(kernel: Op, module: Op) -> usize {
    let globals = shared_globals(module);
    let names: HashSet<String> =
        if globals.is_empty() { HashSet::new() } else { kernel.references().into_iter().map(|it| it.1).collect() };
    let own = globals.into_iter().filter(|(global, _)| names.contains(&global.symbol()));
    own.fold(0, |sum: usize, (global, bytes)| sum.saturating_add(bytes.unwrap_or(0)).saturating_add(alignment(global)))
}

fn alignment(global: Op) -> usize {
    global.attr("alignment").and_then(Attr::int).unwrap_or(1) as usize
}

/// Makes an array of no elements stand for the dynamic shared memory, and gives every buffer an alignment that suits
/// the widest access in its module.
pub(crate) fn align(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for module in root.children_named("gpu.module") {
        let swizzles = module.walk().iter().any(|op| op.name().contains("bulk.tensor") || op.name().contains("wgmma"));
        for (global, bytes) in shared_globals(module) {
            let wanted = match bytes {
                Some(0 | SWIZZLE_PERIOD..) if swizzles => SWIZZLE_PERIOD,
                Some(bytes @ 1..) => (1 << bytes.ilog2()).min(if swizzles { 512 } else { 16 }),
                _ => 16,
            };
            global.set_attr("alignment", cx.int_attr(cx.ty("i64"), alignment(global).max(wanted) as i64));
            if bytes == Some(0) {
                make_external(cx, global);
            }
        }
    }
    Ok(())
}

fn make_external(cx: &Cx, global: Op) {
    let declaration =
        cx.before(global).op("llvm.mlir.global").attr_text("linkage", "#llvm.linkage<external>").regions(1).build();
    for name in ["sym_name", "global_type", "addr_space", "alignment"] {
        global.attr(name).into_iter().for_each(|value| declaration.set_attr(name, value));
    }
    global.erase();
}

/// Where a kernel's buffers exceed the static limit, puts those that it names itself at the start of its dynamic shared
/// memory, ahead of what the launch asks for.
pub(crate) fn place(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let (cx, limit) = (unit.cx, unit.features().shared_bytes());
    for (module, info) in root.children_named("gpu.module").into_iter().zip(&mut unit.modules) {
        let globals = shared_globals(module);
        if globals.iter().map(|&(global, bytes)| bytes.unwrap_or(0).saturating_add(alignment(global))).sum::<usize>()
            <= STATIC_LIMIT
        {
            continue;
        }
        let symbols = Symbols::new(&module.children());
        for (kernel, info) in module.children().into_iter().filter(|&op| is_kernel(op)).zip(&mut info.kernels) {
            let uses = kernel.references();
            let helpers = uses.iter().filter_map(|(_, name)| symbols.get(name)).filter(|op| op.name() == "llvm.func");
            let in_helpers = symbols.reached_from(helpers);
            let mut own = globals.clone();
            own.retain(|(global, bytes)| bytes.is_some() && uses.iter().any(|(_, name)| *name == global.symbol()));
            own.retain(|(global, _)| !in_helpers.contains(global));
            // The dynamic memory that the program itself uses has no size here, and goes last. So does, among its like, a
            // buffer that leaves a gap.
            let leaves_gap = |global, bytes: Option<usize>| !bytes.unwrap_or(0).is_multiple_of(alignment(global));
            own.sort_by_key(|&(global, bytes)| {
                (bytes == Some(0), std::cmp::Reverse(alignment(global)), leaves_gap(global, bytes))
            });

            let (mut offsets, mut end) = (HashMap::new(), 0usize);
            for &(global, bytes) in &own {
                let start = end.next_multiple_of(alignment(global));
                offsets.insert(global.symbol(), start);
                end = start.saturating_add(bytes.unwrap_or(0));
            }
            if end > limit {
                let message =
                    format!("`{}` needs {end} bytes of shared memory, and {} has {limit}", info.name, unit.arch);
                return Err(kernel
                    .error(mosaic_abi::ErrorKind::Limit, message)
                    .with_help("use smaller buffers, or fewer of them"));
            }
            let helper_uses_dynamic =
                globals.iter().any(|(global, bytes)| *bytes == Some(0) && in_helpers.contains(global));
            let in_helpers = globals.iter().filter(|(global, _)| in_helpers.contains(global));
            let staying: usize = in_helpers.map(|&(global, bytes)| bytes.unwrap_or(0) + alignment(global)).sum();
            // The assembler lays static buffers out in an order of its own, with gaps.
            let strictest = own.iter().map(|&(global, _)| alignment(global)).fold(16, usize::max);
            let spread: usize = own.iter().map(|(_, bytes)| bytes.unwrap_or(0).next_multiple_of(strictest)).sum();
            if spread + staying <= STATIC_LIMIT || helper_uses_dynamic {
                continue;
            }
            let base = add_dynamic_base(cx, kernel, strictest);
            for (op, offset) in uses.iter().filter_map(|(op, name)| Some((*op, *offsets.get(name)?))) {
                let b = cx.before(op);
                op.replace_with(&[b.offset(b.address_of(&base, op.result(0).ty()), offset)]);
            }
            info.dynamic_shared_bytes += end;
        }
    }
    Ok(())
}

fn add_dynamic_base(cx: &Cx, kernel: Op, align: usize) -> String {
    let (top, name) = super::fresh_symbol(cx, kernel, "shared");
    top.op("llvm.mlir.global")
        .attr("sym_name", cx.string_attr(&name))
        .attr("global_type", cx.type_attr(cx.ty("!llvm.array<0 x i8>")))
        .attr("alignment", cx.int_attr(cx.ty("i64"), align as i64))
        .attr_text("addr_space", "3 : i32")
        .attr_text("linkage", "#llvm.linkage<external>")
        .regions(1)
        .build();
    name
}
