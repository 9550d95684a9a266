//! Points a tile op past a `memref.subview` that only fixes axes before the tile's own two. TMA and the pipeliner take
//! only a kernel's parameters.

use mosaic_dialect::Role;

use crate::Result;
use crate::ir::{Attr, Builder, Op, Value};
use crate::unit::Unit;

/// How `memref.subview` spells a number that is an operand.
const DYNAMIC: i64 = i64::MIN;

/// An offset, a size or a stride of a view.
#[derive(Clone, Copy, PartialEq)]
enum Number {
    Fixed(i64),
    Operand(Value),
}

pub(crate) fn fold(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let has_origin = |op: &Op| op.definition().is_some() && !op.all(Role::Origin).is_empty();
    for mut op in root.walk().into_iter().filter(has_origin) {
        while let Some(new) = past_view(unit.cx.before(op), op) {
            op.replace_with(&new.results());
            op = new;
        }
    }
    Ok(())
}

/// For each axis of the view's source, the index that the view fixes it at, or `None` where the view has all of it.
fn fixed_axes(view: Op) -> Option<Vec<Option<Number>>> {
    let (source, groups) = (view.operand(0), view.operand_groups());
    let numbers = |name: &str, group: usize| -> Option<Vec<Number>> {
        let mut operands = groups.get(group)?.iter().copied().map(Number::Operand);
        let number = |value: i64| if value == DYNAMIC { operands.next() } else { Some(Number::Fixed(value)) };
        view.attr(name).and_then(Attr::ints)?.into_iter().map(number).collect()
    };
    let (offsets, sizes) = (numbers("static_offsets", 1)?, numbers("static_sizes", 2)?);
    let is_whole = |axis: usize| match sizes[axis] {
        Number::Fixed(size) => source.ty().shape()[axis] == Some(size),
        Number::Operand(size) => size.definer().is_some_and(|dim| {
            dim.name() == "memref.dim" && dim.operand(0) == source && dim.operand(1).constant() == Some(axis as i64)
        }),
    };
    let index = |axis: usize| match sizes[axis] {
        Number::Fixed(1) => Some(Some(offsets[axis])),
        _ => (offsets[axis] == Number::Fixed(0) && is_whole(axis)).then_some(None),
    };
    let axes: Vec<Option<Number>> = (0..sizes.len()).map(index).collect::<Option<_>>()?;
    let drops_all_fixed = axes.iter().filter(|index| index.is_none()).count() == view.result(0).ty().shape().len();
    (drops_all_fixed && numbers("static_strides", 3)?.iter().all(|&step| step == Number::Fixed(1))).then_some(axes)
}

/// A copy of `op` that accesses the source of its view, if it can.
fn past_view(b: Builder<'_>, op: Op) -> Option<Op> {
    let view = op.the(Role::Memref).definer().filter(|view| view.name() == "memref.subview")?;
    let axes = fixed_axes(view)?;
    let [leading @ .., None, None] = &axes[..] else { return None };
    let (mut operands, mut origin) = (Vec::new(), op.all(Role::Origin).into_iter());
    for (at, operand) in op.operands().into_iter().enumerate() {
        match op.role(at) {
            Some(Role::Memref) => operands.push(view.operand(0)),
            Some(Role::Origin) => {}
            _ => operands.push(operand),
        }
    }
    for index in leading {
        operands.push(match *index {
            Some(Number::Fixed(index)) => b.index(index),
            Some(Number::Operand(index)) => index,
            None => origin.next()?,
        });
    }
    operands.extend(origin);
    let new = b.op(op.name()).operands(&operands).results(&op.result_types()).build();
    op.attrs().into_iter().for_each(|(name, value)| new.set_attr(&name, value));
    Some(new)
}
