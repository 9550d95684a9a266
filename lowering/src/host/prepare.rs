//! Gives GPU types on the host a form that upstream's conversions accept.
//!
//! All work goes to the call's one stream in program order, which satisfies every dependency that a token can state.
//! So a token carries nothing, and becomes an `i1` that nobody reads.

use crate::Result;
use crate::describe::is_tensor_map;
use crate::ir::Op;
use crate::passes::retype::retype;
use crate::unit::Unit;

/// Holds the type that a `nvgpu.tma.create.descriptor` had, which says how to encode the map.
pub(super) const MAP_TYPE: &str = "mosaic.map_type";

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for op in root.walk_named("nvgpu.tma.create.descriptor") {
        op.set_attr(MAP_TYPE, cx.type_attr(op.result(0).ty()));
    }
    let token = cx.ty("!gpu.async.token");
    retype(cx, root, |ty| match ty.address_space() {
        Some(space) if !ty.is_pointer() => Some(cx.in_address_space(ty, space)),
        _ if ty == token => Some(cx.ty("i1")),
        _ => is_tensor_map(ty).then(|| cx.ty("!llvm.ptr")),
    });
    super::memrefs::add_checks(cx, root)
}
