//! Loads and stores of single elements, at the positions that tiles of integers give.

use mosaic_dialect::Role;
use mosaic_layout::Layout;

use super::Lowerer;
use super::mask::Mask;
use super::tile::{Tile, bytes_of, pack, register_type};
use crate::Result;
use crate::ir::{Builder, Op, Value};
use crate::tiles::GENERATED;

/// One check that covers all of a thread's indices on an axis, and names the last that lies outside.
pub(super) struct Fit {
    size: Value,
    all_fit: Value,
    culprit: Value,
}

impl Fit {
    pub fn new(b: Builder<'_>, size: Value) -> Self {
        Self { size, all_fit: b.int("i1", 1), culprit: b.int("i64", 0) }
    }

    /// The index as an `i64`, and whether it is both wanted and inside.
    pub fn admit(&mut self, b: Builder<'_>, index: Value, is_wanted: Value) -> (Value, Value) {
        let index = b.resize(index, self.size.ty(), "llvm.sext");
        let is_outside = b.binary("llvm.and", is_wanted, b.compare("uge", index, self.size));
        self.all_fit = b.select(is_outside, b.int("i1", 0), self.all_fit);
        self.culprit = b.select(is_outside, index, self.culprit);
        (index, b.binary("llvm.xor", is_wanted, is_outside))
    }

    /// The message takes the index and the size.
    pub fn check(self, lowerer: &Lowerer<'_, '_>, b: Builder<'_>, message: &str) {
        if !lowerer.kernel.has_attr(GENERATED) {
            lowerer.check(b, self.all_fit, message, &[self.culprit, self.size]);
        }
    }
}

/// For each register, its address and whether to access that.
pub(super) type Places = Vec<(Value, Value)>;

impl<'c> Lowerer<'_, 'c> {
    /// Where `op` accesses `tile`, within `mask`, and what is left of that mask.
    pub(super) fn places(&mut self, b: Builder<'c>, op: Op, tile: Value, mask: Mask) -> Result<(Places, Mask)> {
        let memref = op.the(Role::Memref);
        let (parts, bytes) = (b.memref_parts(memref), bytes_of(memref.ty().element()));
        let positions = (0..op.operands().len()).filter(|&at| op.role(at) == Some(Role::Positions));
        let positions = positions.map(|at| self.operand(b, op, at)).collect::<Result<Vec<_>>>()?;
        let mask = positions.iter().fold(mask, |all, own| all.intersection(b, &own.mask));
        let mut wanted = self.present(b, &mask.clone().intersection(b, &self.real_part(b, tile)), &positions[0].layout);
        let mut offsets = vec![parts.offset; wanted.len()];
        for (axis, tile) in positions.iter().enumerate() {
            let mut fit = Fit::new(b, parts.sizes[axis]);
            for ((&position, wanted), offset) in tile.registers.iter().zip(&mut wanted).zip(&mut offsets) {
                let (position, is_wanted) = fit.admit(b, position, *wanted);
                *wanted = is_wanted;
                *offset = b.binary("llvm.add", *offset, b.binary("llvm.mul", position, parts.strides[axis]));
            }
            fit.check(self, b, &format!("index {{}} is outside axis {axis}, whose size is {{}}"));
        }
        Ok((offsets.into_iter().map(|offset| b.advance(parts.data, b.mul(offset, bytes))).zip(wanted).collect(), mask))
    }

    pub(super) fn load_elements(&mut self, b: Builder<'c>, op: Op, layout: &Layout) -> Result<Tile> {
        let (places, mask) = self.places(b, op, op.result(0), Mask::default())?;
        let register = register_type(b.cx, op.result(0).ty().element());
        let load = |(address, wanted): (Value, Value)| {
            let read = |b: Builder<'c>| vec![b.load_aligned(address, register, bytes_of(register))];
            b.choose(wanted, &[register], read, |b| vec![b.zero(register)])[0]
        };
        Ok(Tile::new(layout, places.into_iter().map(load).collect()).with_mask(mask))
    }

    pub(super) fn store_elements(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let (tile, (places, _)) = (self.operand(b, op, 0)?, self.places(b, op, op.operand(0), Mask::default())?);
        self.as_owner(b, &tile.layout, |b| {
            for ((address, wanted), &value) in places.into_iter().zip(&tile.registers) {
                b.when(wanted, |b| b.store_aligned(pack(b, &[value]), address, bytes_of(value.ty())));
            }
        });
        Ok(())
    }
}
