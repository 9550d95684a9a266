//! Atomic updates of a memref by a tile. They are relaxed, and leave out absent elements.

use mosaic_dialect::{Feature, Opcode, Role};

use super::Lowerer;
use super::tile::{Tile, bytes_of, unpack};
use crate::Result;
use crate::ir::{Attr, Builder, Op, Value};
use crate::passes::atomics::update;
use crate::tiles::{memory_of, tile_type};

fn kind_of(op: Op) -> String {
    op.attr("kind").and_then(Attr::string).unwrap_or_default()
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn atomic(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let (tile, kind, memory) = (self.operand(b, op, 0)?, kind_of(op), memory_of(op.the(Role::Memref)));
        let (window, _) = self.select(b, op, (op.operand(0), &tile.layout), &tile.mask)?;
        let ty = tile.registers[0].ty();
        let is_global = memory.owner() == self.kernel.body() && matches!(memory.ty().address_space(), Some(0 | 1));
        let has_vectors = kind == "add"
            && matches!(ty.float_width(), Some(16 | 32))
            && is_global
            && self.unit.has(Feature::WideAtomics);
        self.write_window(b, &window, &tile, |b, packed, address, bytes| {
            let count = bytes / bytes_of(ty);
            if has_vectors && count > 1 {
                b.op(Opcode::AddVector.name())
                    .operands(&[address, b.bitcast(packed, b.cx.vector_type(ty, count))])
                    .build();
                return;
            }
            for (at, value) in unpack(b, packed, ty, count).into_iter().enumerate() {
                update(b, &kind, b.offset(address, at * bytes_of(ty)), value);
            }
        });
        Ok(())
    }

    pub(super) fn atomic_elements(&mut self, b: Builder<'c>, op: Op) -> Result<Tile> {
        let (tile, kind) = (self.operand(b, op, 0)?, kind_of(op));
        let (places, mask) = self.places(b, op, op.operand(0), tile.mask.clone())?;
        let (ty, copies) = (tile.registers[0].ty(), tile.layout.copy_mask());
        let own_bits = b.binary("llvm.and", self.thread_in(b, tile.layout.warps()), b.i32(copies as i64));
        let is_owner = b.compare("eq", own_bits, b.i32(0));
        let exchange = |((address, wanted), &value): ((Value, Value), &Value)| {
            let updated = |b: Builder<'c>| vec![update(b, &kind, address, value)];
            b.choose(b.binary("llvm.and", wanted, is_owner), &[ty], updated, |b| vec![b.zero(ty)])[0]
        };
        let mut old = Tile::new(&tile.layout, places.into_iter().zip(&tile.registers).map(exchange).collect());
        if copies != 0 && !op.result(0).users().is_empty() {
            old = self.through_scratch(b, &old, &tile.layout, tile_type(op.result(0)).scope);
        }
        Ok(old.with_mask(mask))
    }
}
