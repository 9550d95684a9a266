//! Structured control flow that carries tiles: each tile becomes as many carried registers.

use mosaic_layout::Layout;

use super::Lowerer;
use super::tile::{Tile, pack, packed_type, register_type, unpack};
use crate::Result;
use crate::ir::{Builder, Op, Type, Value};
use crate::tiles::{flow, tile_type};

/// How many elements share a carried register. Alone, a narrow one would take a whole register, and the conversion that
/// makes a pair would be split from the instruction that uses it.
fn per_register(layout: &Layout, element: Type) -> usize {
    match element.width() {
        Some(bits @ (8 | 16)) => layout.run(32 / bits as usize),
        _ => 1,
    }
}

pub(super) fn carried(b: Builder<'_>, tile: Tile) -> Vec<Value> {
    match per_register(&tile.layout, tile.registers[0].ty()) {
        1 => tile.registers,
        count => tile.registers.chunks(count).map(|run| pack(b, run)).collect(),
    }
}

/// The inverse of [`carried`].
pub(super) fn uncarried(
    b: Builder<'_>,
    layout: &Layout,
    element: Type,
    flat: &mut impl Iterator<Item = Value>,
) -> Tile {
    let (register, count) = (register_type(b.cx, element), per_register(layout, element));
    let apart = |word| if count == 1 { vec![word] } else { unpack(b, word, register, count) };
    Tile::new(layout, flat.take(layout.registers().len() / count).flat_map(apart).collect())
}

impl<'c> Lowerer<'_, 'c> {
    fn flat_operands(&mut self, b: Builder<'c>, op: Op) -> Result<Vec<Value>> {
        let mut flat: Vec<Vec<Value>> = op.operands().into_iter().map(|operand| vec![operand]).collect();
        self.drain_before(b, op);
        for (at, target) in self.targets.remove(&op).unwrap_or_else(|| flow::targets(op)) {
            if let Some(tile) = self.optional_operand(b, op, at)? {
                let tile = self.hand_over(b, tile, op.operand(at), target);
                let mask = self.flat_mask(b, &tile, self.carrier(target));
                flat[at] = [carried(b, tile), mask].concat();
            }
        }
        Ok(flat.concat())
    }

    /// The tile whose mask decides what control flow carries for `tile`. A loop's result has the last word, since it feeds
    /// its twin inside.
    fn carrier(&self, tile: Value) -> Value {
        self.results_of_twins.get(&tile).copied().unwrap_or(tile)
    }

    fn flat_types(&self, values: &[Value]) -> Vec<Type> {
        let flat = |value: &Value| match self.plan.made_in.get(value) {
            Some(layout) => {
                let (cx, ty) = (self.unit.cx, tile_type(*value));
                let (register, count) = (register_type(cx, ty.element), per_register(layout, ty.element));
                let carried = if count == 1 { register } else { packed_type(cx, count * ty.element_bytes()) };
                [vec![carried; layout.registers().len() / count], self.mask_types(self.carrier(*value), layout)]
                    .concat()
            }
            None => vec![value.ty()],
        };
        values.iter().flat_map(flat).collect()
    }

    /// Makes the values in `flat` stand for those in `old`.
    fn bind(&mut self, b: Builder<'c>, old: &[Value], flat: Vec<Value>) -> Result<()> {
        let mut flat = flat.into_iter();
        for &value in old {
            match self.plan.made_in.get(&value) {
                Some(layout) => {
                    let tile = uncarried(b, layout, tile_type(value).element, &mut flat);
                    let mask = self.carried_mask(self.carrier(value), layout, &mut flat);
                    self.define(b, value, tile.with_mask(mask))?
                }
                None => flat.next().into_iter().for_each(|new| value.replace_uses_with(new)),
            }
        }
        Ok(())
    }

    pub(super) fn lower_structured(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        for value in op.defined_values() {
            self.plan.made_in.get(&value).map_or(Ok(()), |layout| super::check_size(op, value, layout))?;
        }
        self.results_of_twins.extend(flow::twins(op));
        let operands = self.flat_operands(b, op)?;
        let new =
            b.op(op.name()).operands(&operands).results(&self.flat_types(&op.results())).regions(op.regions().len());
        let attrs = op.attrs();
        let new = attrs.iter().fold(new, |new, (name, value)| new.attr(name, *value)).build();
        // A copy of such a loop's body gains nothing, and takes LLVM and the assembler as long again.
        if op.name() == "scf.for" && !op.has_attr("loop_annotation") && !op.mmas().is_empty() {
            new.set_attr("loop_annotation", b.cx.attr(crate::tiles::ROLLED));
        }
        // The regions move, and their terminators must still find the tiles that they hand their operands to.
        let ends = op.regions().into_iter().filter_map(|region| region.first_block()?.terminator());
        self.targets.extend(ends.map(|end| (end, flow::targets(end))));
        for (region, old) in new.regions().into_iter().zip(op.regions()) {
            region.take_body(old);
            let Some(block) = region.first_block() else { continue };
            let (old, ops) = (block.arguments(), block.ops());
            let flat = self.flat_types(&old).into_iter().map(|ty| block.add_argument(ty, b.loc)).collect();
            self.stale_arguments.push((block, old.len()));
            self.bind(b.cx.at_start(block, b.loc), &old, flat)?;
            self.lower_all(ops)?;
        }
        self.bind(b, &op.results(), new.results())
    }

    pub(super) fn lower_terminator(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let operands = self.flat_operands(b, op)?;
        b.op(op.name()).operands(&operands).build();
        Ok(())
    }
}
