//! The work after a product's main loop, in pieces that the registers hold beside the sums.

use mosaic_dialect::Opcode;

use super::{At, Binding, Emitted, Emitter, shape_of};
use crate::ir::{Builder, Value};
use crate::linalg::terms::{Kind, Term};

const PIECE: i64 = 64;
/// Up to so many ops, and one load of 16-bit elements, the assembler finds registers for all columns at once.
const FEW_OPS: usize = 6;

impl<'c> Emitter<'_, 'c> {
    /// The values of a product's stores.
    pub(super) fn epilogue(&mut self, b: Builder<'c>, at: &At) -> Emitted<Vec<Value>> {
        let (terms, [height, width]) = (self.terms, self.shape(at.frame, at));
        let roots: Vec<Term> = self.schedule.stores.iter().map(|store| store[1]).collect();
        let is_whole = |term: &Term| {
            at.frame.iter().flatten().all(|&var| terms.depends(*term, var))
                && terms.vars(*term).iter().all(|&var| self.binding(var, at).is_ok())
        };
        let whole: Vec<Term> = terms.walk(&roots).into_iter().filter(is_whole).collect();
        let among =
            |is_it: fn(&Kind) -> bool| whole.iter().copied().filter(|&it| is_it(&terms.kind(it))).collect::<Vec<_>>();
        let (products, loads) = (among(|it| matches!(it, Kind::Fold(_))), among(|it| matches!(it, Kind::Load { .. })));
        // Nothing else is to hold registers during the main loops.
        let sums: Vec<Value> = products.iter().map(|&product| self.value(product, at)).collect::<Emitted<_>>()?;
        let bytes: i64 = loads.iter().filter_map(|&load| terms.ty(load).stored_bytes()).sum();
        let is_light = bytes <= 2 && roots.len() == 1 && among(|it| matches!(it, Kind::Apply { .. })).len() <= FEW_OPS;
        let (Some(column), false) =
            (at.frame[1], is_light || width <= PIECE || sums.iter().any(|&it| shape_of(it) != Some([height, width])))
        else {
            return roots.iter().map(|&root| self.value(root, at)).collect();
        };
        let first = self.bindings[self.binding(column, at)?].start;
        let mut pieces = Vec::new();
        for offset in (0..width).step_by(PIECE as usize) {
            let start = b.binary("arith.addi", first, b.index(offset));
            let piece = self.bind(at, column, Binding { start, length: PIECE, scope: 0, carried: Vec::new() });
            for (&product, &sums) in products.iter().zip(&sums) {
                let slice =
                    b.op(Opcode::Slice.name()).operands(&[sums]).attr("offsets", b.cx.i64_array_attr(&[0, offset]));
                let slice = slice.value(b.tile_or_scalar(Some([height, PIECE]), sums.ty().element()));
                self.done.insert(self.key(product, &piece, false)?.0, vec![slice]);
            }
            pieces.push(piece);
        }
        let mut parts = vec![Vec::new(); roots.len()];
        for (number, piece) in pieces.iter().enumerate() {
            // Loads run one piece ahead, if they are few.
            for ahead in pieces[number..].iter().take(if bytes <= 4 { 2 } else { 0 }) {
                loads.iter().try_for_each(|&load| self.value(load, ahead).map(drop))?;
            }
            for (own, &root) in parts.iter_mut().zip(&roots) {
                own.push(b.spread(self.value(root, piece)?, [height, PIECE]));
            }
        }
        Ok(parts.iter().map(|own| side_by_side(b, own)).collect())
    }
}

/// Tiles of one shape, whose number is a power of two.
fn side_by_side(b: Builder<'_>, tiles: &[Value]) -> Value {
    if let [only] = tiles {
        return *only;
    }
    let halves = [&tiles[..tiles.len() / 2], &tiles[tiles.len() / 2..]].map(|half| side_by_side(b, half));
    let ty = b.tile_or_scalar(shape_of(halves[0]).map(|[rows, columns]| [rows, 2 * columns]), tiles[0].ty().element());
    b.op(Opcode::Concat.name()).operands(&halves).attr_text("axis", "1 : i64").value(ty)
}
