//! What TMA ops become where there is no TMA, or it cannot take the view: the scope's threads share out the tile's 16-byte pieces.

use mosaic_dialect::{Feature, Role};
use mosaic_layout::{COLUMN, ROW};

use super::Lowerer;
use super::global::Window;
use super::mma::pin;
use super::shared::View;
use super::shared_access::matrix_op;
use super::threads::apply_linear;
use super::tile::{pack, packed_type, register_type, unpack};
use crate::ir::{Block, Builder, Op, Value};
use crate::tiles::ROLLED;

pub(super) const PIECE: usize = 16;
/// How many pieces a thread has in flight, where they go through its registers. That takes 56 of those.
const AT_ONCE: usize = 4;

/// The position of a tile's piece of `run` elements. They count along a panel's row, and then down the panel: that is the
/// order in shared memory, so no two lanes share a bank.
fn position(b: Builder<'_>, view: &View, piece: Value, run: usize) -> [Value; 2] {
    let (rows, per_row) = (view.ty.shape[ROW], view.swizzle.pitch / view.swizzle.element / run);
    let (line, within) = (b.div(piece, per_row), b.rem(piece, per_row));
    [b.rem(line, rows), b.mul(b.binary("llvm.add", b.mul(b.div(line, rows), per_row), within), run)]
}

impl<'c> Lowerer<'_, 'c> {
    /// Calls `body` with the memref as seen from each of this thread's pieces, and that piece's shared address.
    fn for_each_piece(&self, b: Builder<'c>, op: Op, view: &View, body: impl Fn(Builder<'c>, Window, Value)) {
        self.for_each_piece_of(
            b,
            op,
            (Window::of(b, op).contiguous(b), self.thread_in(b, self.warps(op.named_scope()))),
            view,
            body,
        );
    }

    /// The same in any window, as this thread. It gives the loop.
    fn for_each_piece_of(
        &self,
        b: Builder<'c>,
        op: Op,
        (window, thread): (Window, Value),
        view: &View,
        body: impl Fn(Builder<'c>, Window, Value),
    ) -> Option<Op> {
        let (warps, mut rounds) = (self.warps(op.named_scope()), None);
        let run = PIECE / view.swizzle.element;
        let [rows, columns] = view.ty.shape;
        let pieces = rows * columns / run;
        b.count(b.i32(0), b.i32(pieces.div_ceil(32 * warps) as i64), &[], |b, round, _| {
            rounds = round.owner().and_then(Block::parent);
            let piece = b.binary("llvm.add", b.mul(round, 32 * warps), thread);
            b.when(b.compare("ult", piece, b.i32(pieces as i64)), |b| {
                let at = position(b, view, piece, run);
                body(b, window.moved(b, at), view.address(b, view.anchor(b, at), [0, 0]));
            });
            Vec::new()
        });
        rounds
    }

    /// The op's window and the thread's number for rare code, which must not hold registers for the loops around it.
    fn out_of_the_way(&self, b: Builder<'c>, op: Op) -> (Window, Value) {
        (Window::of(b, op).pinned(b), pin(b, &[self.thread_in(b, self.warps(op.named_scope()))])[0])
    }

    /// For any strides and any alignment. Each thread has all loads of a piece in flight at once.
    pub(super) fn load_by_element(&self, b: Builder<'c>, op: Op, view: &View) {
        let (register, size) = (register_type(b.cx, view.ty.element), view.swizzle.element);
        let (place, [rows, columns]) = (self.out_of_the_way(b, op), view.ty.shape);
        let (warps, mut rest) = (self.warps(op.named_scope()), b);
        if size == 2
            && self.registers.most_at(op) >= 56
            && self.unit.has(Feature::MatrixStores)
            && rows % 32 == 0
            && (rows / 32 * columns / 8) % (AT_ONCE * warps) == 0
        {
            let [by_column, other] = b.arms(place.0.transposed().allows_runs(b, [columns, rows], 8));
            load_by_column(by_column, &place.0.transposed().contiguous(by_column), place.1, warps, view);
            rest = other;
        }
        let rounds = self.for_each_piece_of(rest, op, place, view, |b, from, to| {
            let element = |column: usize| {
                let load = |b: Builder<'c>| vec![b.load_aligned(from.address(b, [0, column]), register, size)];
                b.choose(from.contains(b, [0, column]), &[register], load, |b| vec![b.zero(register)])[0]
            };
            b.store_aligned(pack(b, &(0..PIECE / size).map(element).collect::<Vec<_>>()), to, PIECE);
        });
        rounds.into_iter().for_each(|rounds| rounds.set_attr("loop_annotation", b.cx.attr(ROLLED)));
        self.fence_proxies(b, &[op.the(Role::Shared)], true);
    }

    pub(super) fn load_with_threads(&self, b: Builder<'c>, op: Op, view: &View, barrier: Value) {
        let word = b.cx.ty("i32");
        self.for_each_piece(b, op, view, |b, from, to| {
            let (inside, columns) = (from.contains(b, [0, 0]), from.extents[COLUMN]);
            let left = b.mul(b.binary("llvm.sub", columns.size, columns.start), from.element_bytes);
            let bytes = b.resize(b.binary("llvm.intr.umin", left, b.int("i64", PIECE as i64)), word, "llvm.zext");
            copy_piece(b, from.address(b, [0, 0]), to, b.select(inside, bytes, b.i32(0)));
        });
        // This adds an arrival that the barrier waits for, and makes it when the thread's copies have landed.
        b.op("nvvm.cp.async.mbarrier.arrive").operands(&[barrier]).build();
    }

    pub(super) fn store_with_threads(&self, b: Builder<'c>, op: Op, view: &View, reduce: Option<&str>) {
        let (register, run) = (register_type(b.cx, view.ty.element), PIECE / view.swizzle.element);
        self.for_each_piece(b, op, view, |b, to, from| {
            let packed = b.load_aligned(from, packed_type(b.cx, PIECE), PIECE);
            let by_element = |b: Builder<'c>| {
                for (column, value) in unpack(b, packed, register, run).into_iter().enumerate() {
                    b.when(to.contains(b, [0, column]), |b| update(b, to.address(b, [0, column]), value, reduce));
                }
                Vec::new()
            };
            let whole = |b: Builder<'c>| {
                b.store_aligned(packed, to.address(b, [0, 0]), PIECE);
                Vec::new()
            };
            if reduce.is_some() {
                by_element(b)
            } else {
                b.choose(to.contains(b, [0, run - 1]), &[], whole, by_element)
            };
        });
    }

    /// The same in little code, for where TMA stores most tiles. When it has ended, it is ordered with later copies.
    pub(super) fn store_by_element(&self, b: Builder<'c>, op: Op, view: &View, reduce: Option<&str>) {
        let (scope, [rows, columns], (window, thread)) = (op.named_scope(), view.ty.shape, self.out_of_the_way(b, op));
        let (threads, register) = (32 * self.warps(scope), register_type(b.cx, view.ty.element));
        // Earlier stores may be on their way to the same elements.
        let has_tma = self.unit.has(Feature::Tma);
        has_tma.then(|| b.op("nvvm.cp.async.bulk.wait_group").attr_text("group", "0 : i32").build());
        self.sync(b, scope);
        b.rolled((rows * columns).div_ceil(threads), &[], |b, round, _| {
            let index = b.binary("llvm.add", b.mul(round, threads), thread);
            let at = position(b, view, index, 1);
            let to = window.moved(b, at);
            let is_own = b.compare("ult", index, b.i32((rows * columns) as i64));
            b.when(b.binary("llvm.and", is_own, to.contains(b, [0, 0])), |b| {
                let value = b.load_aligned(view.address(b, view.anchor(b, at), [0, 0]), register, view.swizzle.element);
                update(b, to.address(b, [0, 0]), value, reduce);
            });
            Vec::new()
        });
        has_tma.then(|| b.op("nvvm.fence.proxy").attr_text("kind", "#nvvm.proxy_kind<async>").build());
        self.sync(b, scope);
    }
}

/// Loads 16-bit elements whose columns are contiguous, from the transposed window. A warp takes 8 columns of 32 rows at a time,
/// and `stmatrix` turns them.
fn load_by_column(b: Builder<'_>, window: &Window, thread: Value, warps: usize, view: &View) {
    let ([rows, columns], whole) = (view.ty.shape, packed_type(b.cx, PIECE));
    let (warp, lane) = (b.div(thread, 32), b.rem(thread, 32));
    // Lane 8j + i names row i of matrix j, which has word j of each thread's piece.
    let named = apply_linear(b, lane, &[1, 8, 16, 2, 4]);
    b.rolled(rows / 32 * columns / 8 / AT_ONCE / warps, &[], |b, round, _| {
        let sum = |one: Value, other: Value| b.binary("llvm.add", one, other);
        let load = |step: usize| {
            let part = sum(b.mul(b.add(b.mul(round, AT_ONCE), step), warps), warp);
            let (row, column) = (b.mul(b.rem(part, rows / 32), 32), b.mul(b.div(part, rows / 32), 8));
            let (from, inside) = window.locate(b, [sum(column, b.div(lane, 4)), sum(row, b.mul(b.rem(lane, 4), 8))]);
            let read = |b: Builder<'_>| vec![b.load_aligned(from, whole, PIECE)];
            (b.choose(inside, &[whole], read, |b| vec![b.zero(whole)])[0], [sum(row, named), column])
        };
        for (piece, at) in (0..AT_ONCE).map(load).collect::<Vec<_>>() {
            let (to, words) = (view.address(b, view.anchor(b, at), [0, 0]), unpack(b, piece, b.cx.ty("i32"), 4));
            matrix_op(b, "nvvm.stmatrix", true).operands(&[to]).operands(&words).build();
        }
        Vec::new()
    });
}

/// Starts a copy that reads so many bytes of a piece, and fills the rest with zeros. With none, any address will do.
pub(super) fn copy_piece(b: Builder<'_>, from: Value, to: Value, bytes: Value) {
    let global = b.cx.ty("!llvm.ptr<1>");
    let source = if from.ty() == global { from } else { b.value("llvm.addrspacecast", &[from], global) };
    b.op("nvvm.cp.async.shared.global")
        .operands(&[to, source, bytes])
        .attr("size", b.cx.int_attr(bytes.ty(), PIECE as i64))
        .attr_text("modifier", "#nvvm<load_cache_modifier cg>")
        .build();
}

fn update(b: Builder<'_>, address: Value, value: Value, reduce: Option<&str>) {
    let is_float = value.ty().float_width().is_some();
    let kind = match reduce {
        None => return b.store_aligned(value, address, super::tile::bytes_of(value.ty())),
        Some("max") if is_float => "maxnumf",
        Some("max") => "maxsi",
        Some("min") if is_float => "minnumf",
        Some("min") => "minsi",
        Some(kind) => kind,
    };
    crate::passes::atomics::update(b, kind, address, value);
}
