//! Asynchronous copies of picked rows into shared memory.

use mosaic_dialect::Role;
use mosaic_layout::COLUMN;

use super::Lowerer;
use super::global::{ROLLED, run_starts};
use super::mask::{Mask, Span};
use super::mma::pin;
use super::portable_copy::{PIECE, copy_piece};
use super::tile::register_type;
use crate::Result;
use crate::ir::{Block, Builder, Op};
use crate::tiles::infer::copy_layout;

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn copy_rows(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let (shared, barrier) = (op.the(Role::Shared), self.barrier(b, op, 1));
        let (view, Some(layout)) = (self.views[&shared].clone(), copy_layout(b.cx, op, self.launch)) else {
            return Ok(());
        };
        let (size, run) = (view.swizzle.element, PIECE / view.swizzle.element);
        if view.is_remote || view.longest_run() < run {
            return Err(
                op.invalid(format!("`{}` takes a tile of this block that starts at a multiple of 16 bytes", op.name()))
            );
        }
        let (window, picked) = self.select(b, op, (shared, &layout), &Mask::default())?;
        let edges = Mask {
            spans: [None, Some(Span { bounds: window.bounds[COLUMN], origin: window.extents[COLUMN].start })],
            bits: None,
        };
        self.check_whole(b, op, Some((&picked.intersection(b, &edges), &layout)));
        let (origin, starts) = (self.origin(b, &layout), run_starts(&layout, run));
        self.as_owner(b, &layout, |b| {
            let [quick, slow] = b.arms(window.allows_runs(b, view.ty.shape, run));
            let (from, anchor) = (window.contiguous(quick).moved(quick, origin), view.anchor(quick, origin));
            for &at in &starts {
                let bytes = quick.select(from.contains(quick, at), quick.i32(PIECE as i64), quick.i32(0));
                copy_piece(quick, from.address(quick, at), view.address(quick, anchor, at), bytes);
            }
            let (origin, register) = (origin.map(|at| pin(slow, &[at])[0]), register_type(b.cx, view.ty.element));
            let (window, anchor) = (window.pinned(slow).moved(slow, origin), view.anchor(slow, origin));
            slow.count(slow.i32(0), slow.i32(run as i64), &[], |b, column, _| {
                column
                    .owner()
                    .and_then(Block::parent)
                    .into_iter()
                    .for_each(|it| it.set_attr("loop_annotation", b.cx.attr(ROLLED)));
                let from = window.moved(b, [b.i32(0), column]);
                for &at in &starts {
                    let load = |b: Builder<'c>| vec![b.load_aligned(from.address(b, at), register, size)];
                    let element = b.choose(from.contains(b, at), &[register], load, |b| vec![b.zero(register)])[0];
                    b.store_aligned(element, b.advance(view.address(b, anchor, at), b.mul(column, size)), size);
                }
                Vec::new()
            });
        });
        b.op("nvvm.cp.async.mbarrier.arrive").operands(&[barrier]).build();
        Ok(())
    }
}
