//! The work after a product's main loop. Where that is long, it is a loop over pieces of the tile: all columns at once
//! would not fit the registers beside the sums, and would take four times as long to compile.

use mosaic_dialect::Opcode;

use super::folds::Round;
use super::{At, Binding, Emitted, Emitter, shape_of};
use crate::ir::{Builder, Value};
use crate::linalg::terms::{Kind, Term};

const PIECE: i64 = 64;
/// Up to so many ops, with one store and one load of 16-bit elements, all columns go at once.
const FEW_OPS: usize = 6;

impl<'a, 'c> Emitter<'a, 'c> {
    /// Computes a product's stores, and makes them.
    pub(super) fn epilogue(&mut self, b: Builder<'c>, at: &At) -> Emitted<()> {
        let (terms, stores, [height, width]) = (self.terms, &self.schedule.stores, self.shape(at.frame, at));
        let is_whole = |term: &Term| {
            at.frame.iter().flatten().all(|&var| terms.depends(*term, var))
                && terms.vars(*term).iter().all(|&var| self.binding(var, at).is_ok())
        };
        let roots: Vec<Term> = stores.iter().map(|store| store[1]).collect();
        let whole: Vec<Term> = terms.walk(&roots).into_iter().filter(is_whole).collect();
        let among =
            |is_it: fn(&Kind) -> bool| whole.iter().copied().filter(|&it| is_it(&terms.kind(it))).collect::<Vec<_>>();
        let (products, mut loads) =
            (among(|it| matches!(it, Kind::Fold(_))), among(|it| matches!(it, Kind::Load { .. })));
        // Nothing else is to hold registers during the main loops.
        let sums: Vec<Value> = products.iter().map(|&product| self.value(product, at)).collect::<Emitted<_>>()?;
        let bytes: i64 = loads.iter().filter_map(|&load| terms.ty(load).stored_bytes()).sum();
        let is_short = bytes <= 2 && roots.len() == 1 && among(|it| matches!(it, Kind::Apply { .. })).len() <= FEW_OPS;
        let is_cut = !is_short && width > PIECE && sums.iter().all(|&it| shape_of(it) == Some([height, width]));
        let Some(column) = at.frame[1].filter(|_| is_cut) else { return self.store(b, stores, at) };

        // Plain loads run one piece ahead, if they are few.
        let is_plain = |load: &Term| matches!(*terms.kind(*load), Kind::Load { offset, guard: None, .. } if terms.linear(offset).rest == terms.int(0));
        loads.retain(|load| bytes <= 2 && is_plain(load));
        let load_all = |this: &mut Self, at: &At, start: Value, scope: usize| {
            let piece = this.bind(at, column, Binding { start, length: PIECE, scope, carried: Vec::new() });
            loads.iter().map(|&load| this.value(load, &piece)).collect::<Emitted<Vec<_>>>()
        };
        let first = self.bindings[self.binding(column, at)?].start;
        let [last, end] = [width - PIECE, width].map(|offset| b.binary("arith.addi", first, b.index(offset)));
        let slice = |sums: Value, offset: i64| {
            let slice = b.op(Opcode::Slice.name()).operands(&[sums]).attr("offsets", b.cx.i64_array_attr(&[0, offset]));
            slice.value(b.tile_or_scalar(Some([height, PIECE]), sums.ty().element()))
        };
        let mut starts = load_all(self, at, first, 0)?;
        starts.extend(sums.iter().flat_map(|&sums| (0..width / PIECE).map(move |at| slice(sums, at * PIECE))));

        // Each round takes the first piece of each product, and the others move up.
        let round: Round<'_, 'a, 'c> = &|this, b, at, carried| {
            let (loaded, pieces) = carried.split_at(loads.len());
            let pieces = || pieces.chunks((width / PIECE) as usize);
            for (&term, &tile) in loads.iter().zip(loaded).chain(products.iter().zip(pieces().map(|own| &own[0]))) {
                this.done.insert(this.key(term, at, false)?.0, vec![tile]);
            }
            let Binding { start, scope, .. } = this.bindings[this.binding(column, at)?];
            let next = b.binary("arith.minui", b.binary("arith.addi", start, b.index(PIECE)), last);
            let loaded = load_all(this, at, next, scope)?;
            this.store(b, stores, at)?;
            Ok(loaded.into_iter().chain(pieces().flat_map(|own| [&own[1..], &own[own.len() - 1..]].concat())).collect())
        };
        self.counted(0, at, (column, PIECE), [first, end], &starts, round)?;
        // LLVM would unroll it.
        let counted = starts.last().and_then(|start| start.users().pop());
        counted.into_iter().for_each(|op| op.set_attr("loop_annotation", b.cx.attr(crate::tiles::ROLLED)));
        Ok(())
    }
}
