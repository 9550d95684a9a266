//! Compiles a pipelined kernel for one kind of view in each tensor parameter.
//!
//! The code for views that TMA cannot take doubles a compile, and few launches need it. So a caller that can compile later
//! asks for a [`Variant`], and the kernel's [`ViewInfo`]s tell each launch what the code counts on.

use mosaic_abi::artifact::{KernelInfo, TensorMapInfo, ViewInfo};
use mosaic_abi::variant::{Variant, ViewKind};
use mosaic_dialect::{Opcode, Role};

use crate::describe::{is_kernel, param_types};
use crate::device::params::split_count;
use crate::dialect::TileType;
use crate::ir::{Attr, Cx, Op, Type, Value};
use crate::tiles::integers::known_factor;
use crate::tiles::{ALIGNED, GENERATED};
use crate::unit::Unit;

/// Drops all of the program but the kernel that the variant names, if it names one.
pub(crate) fn keep_only_the_kernel(unit: &mut Unit<'_>, root: Op) {
    let Some(wanted) = unit.trace.options.variant.as_ref().and_then(|variant| variant.kernel) else { return };
    let mut numbers = 0..;
    for (module, info) in root.children_named("gpu.module").into_iter().zip(&mut unit.modules) {
        let mut kernels = module.children().into_iter().filter(|&op| is_kernel(op));
        info.kernels.retain(|_| {
            let is_wanted = numbers.next() == Some(wanted);
            kernels.next().filter(|_| !is_wanted).into_iter().for_each(Op::erase);
            is_wanted
        });
        if info.kernels.is_empty() {
            module.erase();
        }
    }
    unit.modules.retain(|module| !module.kernels.is_empty());
    unit.entries.clear();
}

/// The variant that `kernel` is compiled as. One that shares a global with others must stay in their module, and has none.
fn variant_of<'a>(unit: &'a Unit<'_>, kernel: Op) -> Option<&'a Variant> {
    let is_state = |op: &Op| {
        let space = op.attr("type").and_then(|ty| ty.ty()?.address_space()).or_else(|| op.attr("addr_space")?.int());
        op.name().ends_with(".global") && !op.has_attr("constant") && space != Some(3)
    };
    unit.trace
        .options
        .variant
        .as_ref()
        .filter(|_| !kernel.parent().is_some_and(|it| it.children().iter().any(is_state)))
}

/// The entry of `info` for the parameter at `param`, which is added if there is none.
fn view_info(info: &mut KernelInfo, kernel: Op, param: usize) -> &mut ViewInfo {
    let at = info.views.iter().position(|view| view.param == param).unwrap_or_else(|| {
        let mut view = ViewInfo::default();
        (view.param, view.first_scalar) = (param, param_types(kernel)[..param].iter().map(|&ty| split_count(ty)).sum());
        info.views.push(view);
        info.views.len() - 1
    });
    &mut info.views[at]
}

/// Whether the kernel's code may count on TMA being able to take the parameter at `param`. If so, launches will test that.
pub(crate) fn assume(
    unit: &mut Unit<'_>,
    kernel: Op,
    [module, at]: [usize; 2],
    param: usize,
    is_written: bool,
) -> bool {
    let is_transposed = unit.modules[module].kernels[at].views.iter().any(|it| it.param == param && it.is_transposed);
    let is_wanted = variant_of(unit, kernel).is_some_and(|variant| match variant.kind(param) {
        None | Some(ViewKind::RowMajor) => true,
        Some(ViewKind::ColumnMajor) => is_transposed,
        Some(ViewKind::Any) => false,
    });
    if !is_wanted || !may_suit(param_types(kernel)[param], is_written) {
        return false;
    }
    let view = view_info(&mut unit.modules[module].kernels[at], kernel, param);
    (view.is_assumed, view.is_written) = (true, view.is_written || is_written);
    true
}

/// Has a [`GENERATED`] kernel count on the alignment of each view whose strides are static and suit it.
pub(crate) fn assume_alignment(unit: &mut Unit<'_>, kernel: Op, position: [usize; 2]) {
    let (cx, Some(mut attrs)) = (unit.cx, kernel.attr("arg_attrs").and_then(Attr::elements)) else { return };
    for (param, ty) in param_types(kernel).into_iter().enumerate().filter(|_| kernel.has_attr(GENERATED)) {
        let is_static = ty.strides_and_offset().is_some_and(|(all, offset)| offset.is_some() && !all.contains(&None));
        if is_static && assume(unit, kernel, position, param, false) {
            let access = attrs[param].entry("mosaic.access").map(|it| format!(", mosaic.access = {it}"));
            attrs[param] = cx.attr(&format!("{{llvm.align = 16 : i64{}}}", access.unwrap_or_default()));
            let run = 16 / ty.element().stored_bytes().unwrap_or(1);
            let has_whole_rows = ty.shape().last().copied().flatten().is_some_and(|columns| columns % run == 0);
            let starts_well = |op: &Op| {
                let column = op.definition().and_then(|_| op.all(Role::Origin).pop());
                has_whole_rows && column.is_some_and(|column| known_factor(column, 12) >= run as usize)
            };
            let users = kernel.body().map(|body| body.arguments()[param].users()).unwrap_or_default();
            users.into_iter().filter(starts_well).for_each(|op| op.set_attr(ALIGNED, cx.attr("unit")));
        }
    }
    kernel.set_attr("arg_attrs", cx.array_attr(&attrs));
}

/// Whether nothing that the type says keeps TMA from taking a view.
fn may_suit(ty: Type, is_written: bool) -> bool {
    let (shape, (strides, offset)) = (ty.shape(), ty.strides_and_offset().unwrap_or_default());
    let (Some((last, outer)), Some(size)) = (strides.split_last(), ty.element().stored_bytes()) else { return false };
    let is_whole = |elements: Option<i64>| elements.is_none_or(|count| count > 0 && count.wrapping_mul(size) % 16 == 0);
    last.is_none_or(|stride| stride == 1)
        && is_whole(offset.filter(|&offset| offset != 0))
        && outer.iter().zip(&shape).all(|(&stride, &extent)| extent == Some(1) || is_whole(stride))
        && shape.iter().flatten().all(|&extent| extent as usize <= TensorMapInfo::MAX_EXTENT)
        && (!is_written || is_whole(shape[outer.len()]))
}

/// Has the kernel take each column-major parameter as its transpose, and transpose the tiles that it loads from that.
pub(crate) fn transpose_params(unit: &mut Unit<'_>, kernel: Op, [module, at]: [usize; 2]) {
    let (cx, mut types, Some(body)) = (unit.cx, param_types(kernel), kernel.body()) else { return };
    for (param, memref) in body.arguments().into_iter().enumerate().take(types.len()) {
        let strides = memref.ty().strides_and_offset().unwrap_or_default().0;
        let is_column_major = match variant_of(unit, kernel).and_then(|variant| variant.kind(param)) {
            _ if memref.ty().has_identity_layout() => false,
            Some(ViewKind::ColumnMajor) => true,
            _ => matches!(strides[..], [.., Some(1), last] if last != Some(1)),
        };
        let users = memref.users();
        let needs_param = |op: &Op| op.is(Opcode::TmaLoad) || op.is(Opcode::TmaStore) || op.is(Opcode::CopyRows);
        if is_column_major && users.iter().any(|op| op.is(Opcode::Load)) && !users.iter().any(needs_param) {
            transpose_param(cx, kernel, memref);
            types[param] = memref.ty();
            kernel.set_attr("function_type", cx.type_attr(cx.function_type(&types, &[])));
            view_info(&mut unit.modules[module].kernels[at], kernel, param).is_transposed = true;
        }
    }
}

fn swapped<T>(mut axes: Vec<T>) -> Vec<T> {
    let rank = axes.len();
    axes.swap(rank - 2, rank - 1);
    axes
}

fn transpose_param(cx: &Cx, kernel: Op, memref: Value) {
    let (original, users, Some(body)) = (memref.ty(), memref.users(), kernel.body()) else { return };
    let (strides, offset) = original.strides_and_offset().unwrap_or_default();
    memref.set_type(cx.strided_like(original, &swapped(original.shape()), &swapped(strides), offset));
    let axes: Vec<String> = (0..original.shape().len()).map(|axis| format!("d{axis}")).collect();
    let permutation = format!("affine_map<({}) -> ({})>", axes.join(", "), swapped(axes.clone()).join(", "));
    let view = cx.at_start(body, kernel.loc()).op("memref.transpose").operands(&[memref]);
    let view = view.attr_text("permutation", &permutation).value(original);
    for user in users {
        let Some(ty) = user.is(Opcode::Load).then(|| TileType::of(user.result(0).ty())).flatten() else {
            (0..user.operands().len())
                .filter(|&at| user.operand(at) == memref)
                .for_each(|at| user.set_operand(at, view));
            continue;
        };
        let b = cx.before(user);
        let operands = [vec![memref], user.all(Role::Fill), swapped(user.all(Role::Origin))].concat();
        let load = b.like(user, &operands, &[ty.transposed().in_registers(cx)]);
        user.replace_with(&[b.transpose(load.result(0))]);
    }
}
