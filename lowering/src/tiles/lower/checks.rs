//! The run-time checks of tile ops, for what the compiler cannot tell beforehand.

use mosaic_dialect::{Opcode, Role};
use mosaic_layout::Layout;

use super::Lowerer;
use super::global::Window;
use super::mask::Mask;
use crate::dialect::{ASSERT, HARMLESS, Scope};
use crate::ir::{Builder, Op, Value};

impl<'c> Lowerer<'_, 'c> {
    /// A check after which the thread can go on, since every access of a tile op is masked.
    pub(super) fn check(&self, b: Builder<'_>, holds: Value, message: &str, values: &[Value]) {
        let check = b.op(ASSERT).operands(&[holds]).operands(values).attr("message", b.cx.string_attr(message));
        check.attr_text(HARMLESS, "unit").build();
    }

    /// A tile may hang over an edge, but an index on one of the axes before its own names a matrix that must exist.
    pub(super) fn check_leading_indices(&self, b: Builder<'c>, op: Op) {
        let (memref, indices) = (op.the(Role::Memref), op.all(Role::Origin));
        let leading = indices.iter().enumerate().take(memref.ty().shape().len().saturating_sub(2));
        for (axis, &index) in leading.filter(|(_, index)| !index.definer().is_some_and(|it| it.is(Opcode::MaskedIndex)))
        {
            let (index, size) = (b.index_to("i64", index), b.memref_parts(memref).sizes[axis]);
            let message = format!(
                "a tile's index {{}} is outside axis {axis}, whose size is {{}}; if that is meant, mark the index as `masked`"
            );
            self.check(b, b.compare("ult", index, size), &message, &[index, size]);
        }
    }

    /// Checks that all threads of `scope` give `op` the same operand at `at`.
    pub(super) fn check_uniform(&mut self, b: Builder<'c>, op: Op, at: usize, scope: Scope) {
        let operand = op.operand(at);
        let words: Vec<Value> = match self.views.get(&operand) {
            Some(view) => vec![view.base, view.offset],
            None if operand.ty().is_memref() => {
                let parts = b.memref_parts(operand);
                [vec![parts.data, parts.offset], parts.sizes, parts.strides].concat()
            }
            None if operand.ty().is_index() => vec![b.index_to("i64", operand)],
            None => vec![super::tile::to_register(b, operand)],
        };
        let words: Vec<Value> = words.into_iter().map(|word| b.to_word(word)).collect();
        let firsts: Vec<Value> = match self.warps(scope) {
            1 => words.iter().map(|&word| b.shuffle("idx", word, b.i32(0), b.i32(-1), b.i32(31))).collect(),
            warps => self.with_scratch(b, scope, 8 * words.len(), |this, scratch| {
                b.when(b.compare("eq", this.thread_in(b, warps), b.i32(0)), |b| b.store_words(&words, scratch));
                this.sync(b, scope);
                let firsts = (0..words.len()).map(|at| b.load(b.offset(scratch, 8 * at), b.cx.ty("i64"))).collect();
                this.sync(b, scope);
                firsts
            }),
        };
        let agreements = words.into_iter().zip(firsts).map(|(own, first)| b.compare("eq", own, first));
        let agrees = agreements.fold(b.int("i1", 1), |all, agrees| b.binary("llvm.and", all, agrees));
        let message = format!(
            "{} differs between the threads of a {scope}; compute it from values that they share",
            crate::tiles::uniformity::role_of(op, at)
        );
        self.check(b, agrees, &message, &[]);
    }

    /// Whether `mask` has all of the thread's elements of `tile`.
    pub(super) fn is_whole(&self, b: Builder<'c>, tile: Value, mask: &Mask, layout: &Layout) -> Value {
        let [present, real] = [mask, &self.real_part(b, tile)].map(|mask| self.present(b, mask, layout));
        let covers = present.into_iter().zip(real).map(|(present, real)| b.compare("uge", present, real));
        covers.fold(b.int("i1", 1), |all, covers| b.binary("llvm.and", all, covers))
    }

    /// Checks that the tile which `op` hands on without its mask has no padding that a reduction would count.
    pub(super) fn check_whole(&self, b: Builder<'c>, op: Op, tile: Option<(&Mask, &Layout)>) {
        for &(axis, reduction) in self.plan.masks.lost.get(&op).into_iter().flatten() {
            let is_whole = match tile {
                Some((mask, layout)) => self.is_whole(b, op.operand(0), &mask.along([axis == 0, axis == 1]), layout),
                None => Window::of(b, op).bounds[axis].covers(b, self.views[&op.operand(0)].ty.shape[axis]),
            };
            let line = reduction.on_line();
            let what = if reduction.is_mma() { "matrix multiplication" } else { "reduction" };
            let message = format!(
                "this tile reaches past its tensor's edge, and the {what}{line} would count the padding, since no mask \
                 follows it through shared memory or an MMA; `select` the elements that count before that {what}"
            );
            self.check(b, is_whole, &message, &[]);
        }
    }
}
