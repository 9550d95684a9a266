//! Asynchronous copies of picked rows into shared memory.

use std::collections::HashMap;
use std::rc::Rc;

use mosaic_dialect::Role;
use mosaic_layout::{COLUMN, LANE_BITS, Layout, ROW};

use super::Lowerer;
use super::elements::Fit;
use super::global::{Window, run_starts};
use super::mask::{Mask, Span};
use super::mma::pin;
use super::portable_copy::{PIECE, copy_piece};
use super::selection::Selection;
use super::tile::{Tile, register_type};
use crate::Result;
use crate::ir::{Builder, Op, Value};
use crate::tiles::infer::copy_layout;

/// The offset of a row that is not to be read.
const ABSENT: i64 = i64::MIN;

impl<'c> Lowerer<'_, 'c> {
    /// Checks the rows, and gives their bytes from row 0.
    fn offsets_of_rows(&self, b: Builder<'c>, op: Op, window: &Window, numbers: &Tile) -> Tile {
        let sizes = b.memref_parts(op.the(Role::Memref)).sizes;
        let mut fit = Fit::new(b, sizes[sizes.len() - 2]);
        let offset = |(&number, is_present): (&Value, Value)| {
            let (number, is_wanted) = fit.admit(b, number, is_present);
            let is_wanted = b.binary("llvm.and", is_wanted, window.bounds[ROW].contains(b, 0));
            b.select(is_wanted, window.row_offset(b, number), b.int("i64", ABSENT))
        };
        let offsets =
            numbers.registers.iter().zip(self.present(b, &numbers.mask, &numbers.layout)).map(offset).collect();
        fit.check(self, b, "row {} is outside a tensor of {} rows");
        Tile::new(&numbers.layout, offsets)
    }

    /// The element of `column` for this one of the thread's rows in `pieces`, from the lane that has it.
    fn row_from_lane(&self, b: Builder<'c>, column: &Tile, pieces: &Layout, row: usize) -> Value {
        let (mut rest, mut kept, mut set) = (row, 31, 0);
        for (index, bit) in column.layout.threads()[..LANE_BITS].iter().enumerate() {
            if let Some(bit) = bit.filter(|&bit| Some(bit) != pieces.threads()[index]) {
                (rest, kept, set) =
                    (rest & !bit.step, kept & !(1 << index), set | i64::from(bit.is_in([row, 0])) << index);
            }
        }
        let lane = b.binary("llvm.or", b.binary("llvm.and", self.thread, b.i32(kept)), b.i32(set));
        if kept == 31 {
            column.at([row, 0])
        } else {
            b.shuffle("idx", column.at([rest, 0]), lane, b.i32(-1), b.i32(31))
        }
    }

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
        let (mut window, numbers) = (Window::of(b, op), self.operand(b, op, 4)?);
        let offsets = self.offsets_of_rows(b, op, &window, &numbers);
        let rows: HashMap<usize, Value> =
            layout.offsets(ROW).into_iter().map(|row| (row, self.row_from_lane(b, &offsets, &layout, row))).collect();
        let wanted = Tile::build(&layout.resized([view.ty.shape[ROW], 1]), |[row, _]| {
            b.compare("ne", rows[&row], b.int("i64", ABSENT))
        });
        let wanted = wanted.broadcast(b, &layout);
        let columns = Span { bounds: window.bounds[COLUMN], origin: window.extents[COLUMN].start };
        let mask = Mask::with_bits([None, Some(columns)], &layout, wanted.registers.clone());
        self.check_whole(b, op, Some((&mask, &layout)));
        window.selection = Some(Rc::new(Selection::new(b, rows, &wanted, run)));
        let (origin, starts) = (self.origin(b, &layout), run_starts(&layout, run));
        self.as_owner(b, &layout, |b| {
            let allows_runs = window.allows_runs(b, view.ty.shape, run);
            let arms = (allows_runs.constant() != Some(1)).then(|| b.arms(allows_runs));
            let quick = arms.map_or(b, |[quick, _]| quick);
            let (from, anchor) = (window.contiguous(quick).moved(quick, origin), view.anchor(quick, origin));
            for &at in &starts {
                let bytes = quick.select(from.contains(quick, at), quick.i32(PIECE as i64), quick.i32(0));
                copy_piece(quick, from.address(quick, at), view.address(quick, anchor, at), bytes);
            }
            let Some([_, slow]) = arms else { return };
            let (origin, register) = (origin.map(|at| pin(slow, &[at])[0]), register_type(b.cx, view.ty.element));
            let (window, anchor) = (window.pinned(slow).moved(slow, origin), view.anchor(slow, origin));
            slow.rolled(run, &[], |b, column, _| {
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
