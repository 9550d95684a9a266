//! Sends every memory access through the simulator's check.
//!
//! Pointers keep their address spaces, which the host's code generator ignores. A pointer to shared memory holds the
//! 32-bit address that the GPU would use, and only the check turns it into one that the host can follow.

use mosaic_abi::sim::{SHARED_WINDOW, Site};

use super::emitter::{Emitter, site_at};
use super::polls::BLIND;
use super::values::{self, element_at, with_element};
use crate::ir::{Attr, Builder, Op, Type, Value};

/// Rewrites `op` if it accesses memory or casts a pointer, and says whether it did. `name` is the same for an
/// intrinsic's op and its call by name, apart from the types that may follow.
pub(super) fn rewrite(emitter: &mut Emitter<'_>, op: Op, name: &str) -> bool {
    let at = emitter.cx.before(op);
    let is = |starts: &[&str]| {
        name.strip_prefix("llvm.intr.").is_some_and(|it| starts.iter().any(|start| it.starts_with(start)))
    };
    match op.name() {
        "llvm.load" => scalar(emitter, op, "sim.load", 0, op.result(0).ty()),
        "llvm.store" => scalar(emitter, op, "sim.store", 1, op.operand(0).ty()),
        "llvm.atomicrmw" if is_single_precision_add(op) => add_single_precision(emitter, op),
        "llvm.atomicrmw" | "llvm.cmpxchg" => scalar(emitter, op, "sim.update", 0, op.operand(1).ty()),
        _ if is(&["memcpy", "memmove"]) => {
            redirect(emitter, op, site_at(op, "sim.load").with("copies", 1), 1, length(at, op));
            redirect(emitter, op, site_at(op, "sim.store"), 0, length(at, op));
        }
        _ if is(&["memset"]) => {
            redirect(emitter, op, site_at(op, "sim.store"), 0, length(at, op));
        }
        _ if is(&["masked.load", "masked.gather", "masked.expandload"]) => {
            let ty = op.result(0).ty();
            let mut result = op.operands().get(2).copied().unwrap_or_else(|| at.zero(ty));
            for_lanes(emitter, op, "sim.load", 0, ty, is(&["masked.expandload"]), |lane, active, pointer| {
                let element = at.select(active, at.load(pointer, ty.element()), element_at(at, result, lane));
                result = with_element(at, result, lane, element);
            });
            op.replace_with(&[result]);
        }
        _ if is(&["masked.store", "masked.scatter", "masked.compressstore"]) => {
            for_lanes(
                emitter,
                op,
                "sim.store",
                1,
                op.operand(0).ty(),
                is(&["masked.compressstore"]),
                |lane, _, pointer| {
                    at.store(element_at(at, op.operand(0), lane), pointer);
                },
            );
            op.erase();
        }
        "llvm.addrspacecast" if op.result(0).ty().is_pointer() => cast(at, op),
        _ => return false,
    }
    true
}

fn length(at: Builder<'_>, op: Op) -> Value {
    op.attr("len").and_then(Attr::int).map_or_else(|| op.operand(2), |bytes| at.int("i64", bytes))
}

fn redirect(emitter: &mut Emitter<'_>, op: Op, site: Site, operand: usize, bytes: Value) {
    let address = op.operand(operand);
    op.set_operand(operand, emitter.access(emitter.cx.before(op), site, address, base_of(address), bytes));
}

fn scalar(emitter: &mut Emitter<'_>, op: Op, name: &str, operand: usize, ty: Type) {
    const ACQUIRE_ORDERINGS: [i64; 3] = [4, 6, 7];
    const RELEASE_ORDERINGS: [i64; 3] = [5, 6, 7];
    let cx = emitter.cx;
    let bytes = values::stored_bytes(ty);
    let ordering = op.attr("ordering").or(op.attr("success_ordering")).and_then(Attr::int).unwrap_or(0);
    let declared = op.attr("alignment").and_then(Attr::int).filter(|_| ordering == 0);
    let mut site = site_at(op, name).with("align", declared.unwrap_or(values::layout(ty).1 as i64));
    if op.acts_as_atomic() || (name == "sim.load" && is_first_guess(op.result(0), 3)) {
        site = site.with("atomic", 1);
        if !ACQUIRE_ORDERINGS.contains(&ordering) {
            site = site.with("relaxed", 1);
        }
    }
    if RELEASE_ORDERINGS.contains(&ordering) {
        site = site.with("release", 1);
    }
    let scope = op.attr("syncscope").and_then(Attr::string).unwrap_or_default();
    if ["singlethread", "block", "cluster"].contains(&scope.as_str()) {
        site = site.with("narrow", 1);
    }
    if ["singlethread", "block"].contains(&scope.as_str()) {
        site = site.with("block", 1);
    }
    // A value that only a select takes may be thrown away, so that loading it is not yet a use.
    if name == "sim.load" && op.result(0).users().iter().all(|user| user.name() == "llvm.select") {
        site = site.with("copies", 1);
    }
    if op.has_attr(BLIND) {
        op.remove_attr(BLIND);
        site = site.with("blind", 1);
    }
    redirect(emitter, op, site, operand, cx.before(op).int("i64", bytes as i64));
    // The check is of the address that the GPU would use, and the host has another.
    if ordering == 0 && name != "sim.update" {
        op.set_attr("alignment", cx.int_attr(cx.ty("i64"), 1));
    }
}

fn is_single_precision_add(op: Op) -> bool {
    const FADD: i64 = 11;
    op.attr("bin_op").and_then(Attr::int) == Some(FADD) && op.result(0).ty().to_string() == "f32"
}

/// The GPU treats subnormals by the memory that they are in, so the simulator does this one itself.
fn add_single_precision(emitter: &mut Emitter<'_>, op: Op) {
    let (at, address, ty) = (emitter.cx.before(op), op.operand(0), op.result(0).ty());
    let generic = if is_shared(address) { at.int("i64", SHARED_WINDOW as i64) } else { at.to_word(address) };
    scalar(emitter, op, "sim.update", 0, ty);
    let operands = [op.operand(0), op.operand(1), generic].map(|operand| vec![operand]);
    op.replace_with(&emitter.execute(at, site_at(op, "sim.add.f32"), &operands, &[ty]));
}

fn is_shared(pointer: Value) -> bool {
    matches!(pointer.ty().address_space(), Some(3 | 7))
}

/// Whether a value is what a compare-and-swap expects, at most `steps` casts and branches away. The loop around that
/// starts from a plain load, and a stale value does no harm there.
fn is_first_guess(value: Value, steps: usize) -> bool {
    let follow = |next: Value| steps > 0 && is_first_guess(next, steps - 1);
    value.users().into_iter().any(|user| match user.name() {
        "llvm.cmpxchg" => user.operand(1) == value,
        "llvm.bitcast" => follow(user.result(0)),
        _ => user.passed().into_iter().any(|(to, from)| from == value && follow(to)),
    })
}

/// Checks each lane of a masked access, and then gives `make` its number, whether it is active, and where it goes. The
/// mask follows the pointer `operand`. If it `packs`, the active lanes lie side by side.
fn for_lanes(
    emitter: &mut Emitter<'_>,
    op: Op,
    name: &str,
    operand: usize,
    ty: Type,
    packs: bool,
    mut make: impl FnMut(i64, Value, Value),
) {
    let at = emitter.cx.before(op);
    let (pointer, mask) = (op.operand(operand), op.operand(operand + 1));
    let size = values::stored_bytes(ty.element());
    let declared = op.attr("alignment").and_then(Attr::int).filter(|&align| align > 0);
    let align = declared.map_or(size, |align| size.min(align as usize));
    let (none, one) = (at.int("i64", 0), at.int("i64", size as i64));
    let (mut next, bases) = (pointer, base_of(pointer));
    let of_lane =
        |pointers: Value, lane| if pointers.ty().is_vector() { element_at(at, pointers, lane) } else { pointers };
    for lane in 0..ty.lanes() {
        let active = element_at(at, mask, lane);
        let bytes = at.select(active, one, none);
        let (address, base) = (of_lane(next, lane), of_lane(bases, lane));
        if pointer.ty().is_pointer() {
            let after = at.offset(next, size);
            next = if packs { at.select(active, after, next) } else { after };
        }
        make(lane, active, emitter.access(at, site_at(op, name).with("align", align), address, base, bytes));
    }
}

/// The pointer, or the vector of them, that `address` is an offset from.
fn base_of(address: Value) -> Value {
    let before = |address: &Value| Some(address.definer().filter(|op| op.name() == "llvm.getelementptr")?.operand(0));
    std::iter::successors(Some(address), before).last().unwrap_or(address)
}

fn cast(at: Builder<'_>, op: Op) {
    let (from, to) = (op.operand(0), op.result(0));
    let mut word = at.to_word(from);
    if is_shared(from) || is_shared(to) {
        word = at.binary("llvm.and", word, at.int("i64", u32::MAX.into()));
    }
    if is_shared(from) && !is_shared(to) {
        word = at.binary("llvm.or", word, at.int("i64", SHARED_WINDOW as i64));
    }
    op.replace_with(&[at.value("llvm.inttoptr", &[word], to.ty())]);
}
