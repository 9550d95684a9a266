//! Large globals that repeat one value. LLVM and the object file would hold each element, unless all are zero.

use crate::Result;
use crate::device::effects::Callees;
use crate::ir::{Attr, Builder, Cx, Op};
use crate::limits::{MOST_INITIAL_ELEMENTS, too_large};
use crate::unit::Unit;

/// A host's global with more elements is filled when it is first used.
const MOST_STORED: i64 = 1 << 16;

/// The value that a global of numbers repeats.
pub(crate) fn repeated(global: Op) -> Option<Attr> {
    global.attr("type").and_then(Attr::ty).filter(|ty| ty.element().width().is_some() && ty.has_identity_layout())?;
    global.attr("initial_value")?.splat()
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    for module in root.children_named("gpu.module").into_iter().chain([root]) {
        for global in module.children_named("memref.global") {
            let Some((value, ty)) = repeated(global).zip(global.attr("type").and_then(Attr::ty)) else { continue };
            if value.is_zero() || ty.lanes() <= if module == root { MOST_STORED } else { MOST_INITIAL_ELEMENTS as i64 }
            {
                continue;
            }
            let functions = module.children().into_iter().filter(|op| op.name() != "gpu.module");
            let uses = functions.flat_map(Op::references).filter(|(_, name)| *name == global.symbol());
            let uses: Vec<Op> = uses.map(|(op, _)| op).collect();
            if module == root {
                fill_at_first_use(unit.cx, global, value, &uses)?;
            } else {
                fold_loads(unit.cx, global, value, &uses)?;
            }
            global.set_attr("initial_value", unit.cx.attr("unit"));
            global.remove_attr("constant");
        }
    }
    Ok(())
}

/// Nothing runs when a module loads on the GPU, so there the value must not be needed in memory.
fn fold_loads(cx: &Cx, global: Op, value: Attr, uses: &[Op]) -> Result<()> {
    let callees = Callees::new(global.parent().as_slice());
    let is_direct = |load: Op| load.name() == "memref.load" && uses.iter().any(|op| op.result(0) == load.operand(0));
    let accesses: Vec<Op> = uses.iter().flat_map(|op| callees.accesses(op.result(0))).map(|it| it.op).collect();
    if !accesses.iter().all(|&op| is_direct(op)) {
        return Err(too_large(global, true));
    }
    for load in accesses {
        load.replace_with(&[cx.before(load).op("arith.constant").attr("value", value).value(load.result(0).ty())]);
    }
    Ok(())
}

/// Calls may run on several threads. The first fills it, and the others wait for that.
fn fill_at_first_use(cx: &Cx, global: Op, value: Attr, uses: &[Op]) -> Result<()> {
    let (state, ty) = (format!("__mosaic_filled_{}", cx.next_number()), cx.ty("memref<i32>"));
    let flag = cx.before(global).op("memref.global").attr("sym_name", cx.string_attr(&state));
    let flag = flag.attr("sym_visibility", cx.string_attr("private")).attr("type", cx.type_attr(ty));
    flag.attr_text("initial_value", "dense<0> : tensor<i32>").build();
    for &op in uses {
        let (b, memory): (Builder<'_>, _) = (cx.after(op), op.result(0).ty());
        let state = b.op("memref.get_global").attr("name", cx.symbol_attr(&state)).value(ty);
        let value = b.op("arith.constant").attr("value", value).value(memory.element());
        let space = memory.address_space().filter(|&it| it != 0).map_or(String::new(), |it| format!(", {it}"));
        let (count, flat) = (memory.lanes(), format!("memref<{}x{}{space}>", memory.lanes(), memory.element()));
        let body = format!(
            "%empty = arith.constant 0 : i32
             %filling = arith.constant 1 : i32
             %full = arith.constant 2 : i32
             %old = memref.atomic_rmw maxs %filling, %state[] : (i32, {ty}) -> i32
             %is_first = arith.cmpi eq, %old, %empty : i32
             scf.if %is_first {{
               %flat = memref.reinterpret_cast %memory to offset: [0], sizes: [{count}], strides: [1] : {memory} to {flat}
               affine.for %at = 0 to {count} {{ memref.store %value, %flat[%at] : {flat} }}
               %was = memref.atomic_rmw maxs %full, %state[] : (i32, {ty}) -> i32
             }}
             scf.while : () -> () {{
               %now = memref.atomic_rmw maxs %filling, %state[] : (i32, {ty}) -> i32
               %waits = arith.cmpi ne, %now, %full : i32
               scf.condition(%waits)
             }} do {{ scf.yield }}
             return"
        );
        b.splice(&[("memory", op.result(0)), ("state", state), ("value", value)], &[], &body)?;
    }
    Ok(())
}
