//! A kernel's tensor memory: its allocation, the threads' accesses to it, and the waits for the products that use it.
//!
//! The first warp of a scope starts its products, and commits each to the next of a ring of barriers. Only that warp waits
//! there, so no other can miss a phase. The scope meets after each wait, and after each of its own accesses.

use std::collections::HashMap;

use mosaic_dialect::Role;
use mosaic_layout::{COLUMN, Layout, ROW};

use super::Lowerer;
use super::barriers::cluster_sync;
use super::tile::{Tile, pack};
use crate::dialect::{Scope, TileType};
use crate::ir::{Builder, Op, Value};
use crate::tiles::ptx::{FREES, instruction};
use crate::tiles::tensor_memory::{COLUMNS, COOPERATIVE, Home, pitch};
use crate::tiles::{int_attr, tile_type};

/// How many of a scope's products can run at once.
pub(super) const RING: usize = 4;
/// The most registers of one access.
const MOST_REGISTERS: usize = 32;
/// What the system takes of each block's shared memory.
const RESERVED_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct TensorMemory {
    pub scope: Scope,
    /// The address of this scope's first column.
    pub base: Value,
    /// This scope's barriers: the ring, and for a pair a second one, at which the other block says that it is ready.
    pub barriers: Value,
    /// The variable in which the first warp counts the products.
    pub started: Value,
    /// Two words of shared memory: the allocation's address, and the number of warps that have ended.
    words: (Op, Value),
}

/// Some registers of a warp that one instruction moves.
struct Piece {
    /// From the address of the warp's first row.
    offset: usize,
    repeats: usize,
    /// The position of each register's first element.
    cells: Vec<[usize; 2]>,
}

/// The pieces of a matrix. Each repeat of an instruction covers 16 rows of 8 columns, of which a thread has two neighbours.
fn pieces(layout: &Layout, ty: TileType, height: usize) -> Vec<Piece> {
    let (per_word, mut all) = (4 / ty.element_bytes(), Vec::new());
    for row in layout.offsets(ROW).into_iter().filter(|row| row % 16 == 0) {
        let mut column = 0;
        while column < ty.shape[COLUMN] {
            let repeats = 1 << ((ty.shape[COLUMN] - column) / 8).min(MOST_REGISTERS * per_word / 4).ilog2();
            let of_repeat = |at: usize| [[row, at], [row, at + 1], [row + 8, at], [row + 8, at + 1]];
            let cells = (column..).step_by(8).take(repeats).flat_map(of_repeat).step_by(per_word).collect();
            let offset = ((row % height) << 16) + row / height * pitch(ty) + column / per_word;
            all.push(Piece { offset, repeats, cells });
            column += 8 * repeats;
        }
    }
    all
}

/// The operands of inline assembly with these numbers, as a vector.
pub(super) fn operand_list(numbers: std::ops::Range<usize>) -> String {
    format!("{{{}}}", numbers.map(|at| format!("${at}")).collect::<Vec<_>>().join(", "))
}

impl<'c> Lowerer<'_, 'c> {
    /// The modifier that all of the kernel's `tcgen05` instructions share.
    pub(super) fn cta_group(&self) -> &'static str {
        if self.plan.tensor_memory.is_paired { "cta_group::2" } else { "cta_group::1" }
    }

    pub(super) fn home_of(&self, tile: Value) -> Option<(TensorMemory, Home)> {
        self.tensor_memory.zip(self.plan.tensor_memory.homes.get(&tile).copied())
    }

    pub(super) fn allocate_tensor_memory(&mut self) {
        let (b, placement) = (self.prologue, &self.plan.tensor_memory);
        let first = self.plan.tile_ops.iter().find(|op| op.is_mma());
        let (Some(scope), Some(&op)) = (placement.scope, first) else { return };
        let (owners, owner) = match scope {
            Scope::Warpgroup => (self.launch.all_warps.div_ceil(4), b.div(self.warp, 4)),
            _ => (1, b.i32(0)),
        };
        let count = RING << usize::from(placement.is_paired);
        let barriers = b.advance(self.set_up(op, &vec![1; owners * count]), b.mul(owner, 8 * count));
        let (words, started) = (self.allocate(op, 16, 16), b.alloca(b.cx.ty("i32")));
        b.store(b.i32(0), started);
        b.when(b.compare("eq", self.thread, b.i32(0)), |b| b.store_aligned(b.i32(0), b.offset(words.1, 4), 4));
        // The other block must have started.
        if placement.is_paired {
            cluster_sync(b, false);
        }
        let (group, columns) = (self.cta_group(), placement.columns);
        let text = format!(
            "tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [$0], {columns};
             tcgen05.relinquish_alloc_permit.{group}.sync.aligned;"
        );
        b.when(b.compare("eq", self.warp, b.i32(0)), |b| _ = instruction(b, &text, &[], &[words.1]));
        fenced(b, || _ = b.op("nvvm.barrier0").build());
        let base = b.binary("llvm.add", b.load_aligned(words.1, b.cx.ty("i32"), 4), b.mul(owner, placement.share));
        self.tensor_memory = Some(TensorMemory { scope, base, barriers, started, words });
    }

    /// A pair's products reach into both blocks, so they must end before either does.
    pub(super) fn finish_pair(&self, b: Builder<'c>) {
        let Some(memory) = self.tensor_memory.filter(|_| self.plan.tensor_memory.is_paired) else { return };
        let started = b.load(memory.started, b.cx.ty("i32"));
        b.when(b.compare("ne", started, b.i32(0)), |b| self.wait_in_ring(b, memory, started, 0));
    }

    /// The last warp to end frees the columns. It is one op, which goes wherever the threads end.
    pub(super) fn free_tensor_memory(&self, b: Builder<'c>) {
        let Some(memory) = self.tensor_memory else { return };
        let (group, columns, last) = (self.cta_group(), self.plan.tensor_memory.columns, self.launch.all_warps - 1);
        let text = format!(
            "{{
             .reg .pred p;
             .reg .b32 latest, barrier, lane, ended, address;
             setp.eq.u32 p, $0, 0;
             @p bra.uni IDLE;
             sub.u32 latest, $0, 1;
             rem.u32 barrier, latest, {RING};
             mad.lo.u32 barrier, barrier, 8, $1;
             div.u32 latest, latest, {RING};
             and.b32 latest, latest, 1;
           RUNNING:
             mbarrier.try_wait.parity.shared.b64 p, [barrier], latest;
             @!p bra RUNNING;
           IDLE:
             tcgen05.fence::before_thread_sync;
             bar.warp.sync -1;
             mov.u32 lane, %laneid;
             mov.u32 ended, 0;
             setp.eq.u32 p, lane, 0;
             @p atom.acq_rel.cta.shared.add.u32 ended, [$2+4], 1;
             bar.warp.sync -1;
             setp.eq.u32 p, ended, {last};
             vote.sync.any.pred p, p, -1;
             @!p bra.uni DONE;
             tcgen05.fence::after_thread_sync;
             ld.shared.b32 address, [$2];
             tcgen05.dealloc.{group}.sync.aligned.b32 address, {columns};
           DONE:
             }}"
        );
        // Only the count is worked out here, so the op can move to a place that any thread may jump to.
        let [barriers, words] = [memory.barriers, memory.words.1].map(|address| {
            let after = address.definer().map_or(b, |op| b.cx.after(op));
            after.value("llvm.ptrtoint", &[address], b.cx.ty("i32"))
        });
        let op = instruction(b, &text, &[], &[b.load(memory.started, b.cx.ty("i32")), barriers, words]);
        op.set_attr(FREES, b.cx.int_attr(b.cx.ty("i32"), 1 + i64::from(self.plan.tensor_memory.is_paired)));
    }

    /// A block waits for its columns while others on its multiprocessor hold them. Blocks that also wait for each other could
    /// deadlock so, and they take enough shared memory that no more of them fit than have columns.
    pub(super) fn limit_residents(&mut self) {
        let waits_for_others = self.launch.may_have_peers() || self.kernel.has_attr(COOPERATIVE);
        let Some(memory) = self.tensor_memory.filter(|_| waits_for_others) else { return };
        let (cx, most) = (self.unit.cx, COLUMNS / self.plan.tensor_memory.columns);
        let least = (self.unit.features().shared_bytes() + RESERVED_BYTES) / (most + 1);
        let lacking = least.saturating_sub(self.buffers.iter().map(|it| it.0).sum()).next_multiple_of(16);
        memory.words.0.set_attr("global_type", cx.type_attr(cx.ty(&format!("!llvm.array<{} x i8>", 16 + lacking))));
    }

    /// Runs `body` in the warp that starts the scope's products, with their number so far.
    pub(super) fn in_first_warp(&self, b: Builder<'c>, memory: TensorMemory, body: impl FnOnce(Builder<'c>, Value)) {
        let is_first = b.compare("eq", self.warp_in(b, self.warps(memory.scope)), b.i32(0));
        b.when(is_first, |b| body(b, b.load(memory.started, b.cx.ty("i32"))));
    }

    /// The barrier of the product with this number in a ring, and the parity of its phase. The numbers just below zero name
    /// the phase before the first, which has always ended.
    pub(super) fn turn(&self, b: Builder<'_>, ring: Value, number: Value) -> (Value, Value) {
        (b.advance(ring, b.mul(b.rem(number, RING), 8)), b.rem(b.div(number, RING), 2))
    }

    /// In the first warp, waits until only the latest `pending` of `started` products may run.
    pub(super) fn wait_in_ring(&self, b: Builder<'c>, memory: TensorMemory, started: Value, pending: usize) {
        let number = b.binary("llvm.sub", started, b.i32(1 + pending.min(RING - 1) as i64));
        let (barrier, parity) = self.turn(b, memory.barriers, number);
        self.wait_for_phase(b, barrier, parity, false);
    }

    pub(super) fn wait_for_products(&self, b: Builder<'c>, memory: TensorMemory, pending: usize) {
        self.in_first_warp(b, memory, |b, started| self.wait_in_ring(b, memory, started, pending));
        fenced(b, || self.sync(b, memory.scope));
    }

    /// Waits for the products whose columns `op` is about to write.
    pub(super) fn drain_before(&self, b: Builder<'c>, op: Op) {
        if let Some(memory) = self.tensor_memory.filter(|_| self.plan.tensor_memory.drains.contains(&op)) {
            self.wait_for_products(b, memory, 0);
        }
    }

    /// What `mma_wait` does about tensor memory. It gives the sums, if they were there.
    pub(super) fn wait_in_tensor_memory(&self, b: Builder<'c>, op: Op) -> Option<Tile> {
        let memory = self.tensor_memory.filter(|it| crate::tiles::tensor_memory::waits_for(op, it.scope))?;
        // `pending` also counts the other products, which have no place in the ring.
        let is_mixed = !self.plan.tensor_memory.declined.is_empty();
        self.wait_for_products(b, memory, if is_mixed { 0 } else { int_attr(op, "pending") });

        let sums = *op.all(Role::Accumulator).first()?;
        let (home, ty, layout) = (self.home_of(sums)?.1, tile_type(sums), &self.plan.needed[&(op, 0)]);
        let (start, mut found) = (self.first_row(b, layout, ty, home, b.add(memory.base, home.first)), Vec::new());
        for Piece { offset, repeats, cells } in pieces(layout, ty, home.height) {
            let (count, list) = (cells.len(), operand_list(0..cells.len()));
            let text = format!(
                "tcgen05.ld.sync.aligned.16x256b.x{repeats}.b32 {list}, [${count}];\ntcgen05.wait::ld.sync.aligned;"
            );
            let load = instruction(b, &text, &vec![ty.element; count], &[b.add(start, offset)]);
            found.extend(cells.into_iter().zip(b.fields(load.result(0))));
        }
        fenced(b, || self.sync(b, memory.scope));
        let found: HashMap<[usize; 2], Value> = found.into_iter().collect();
        Some(Tile::build(layout, |at| found[&at]))
    }

    /// The address of this warp's first row, in a matrix at `start`. A slab of 64 rows has 16 in each warp's 32 lanes.
    fn first_row(&self, b: Builder<'_>, layout: &Layout, ty: TileType, home: Home, start: Value) -> Value {
        let row = b.mul(b.div(self.origin(b, layout)[ROW], 16), 16);
        let lane = b.mul(b.rem(row, home.height), (128 / home.height) << 16);
        b.binary("llvm.add", start, b.binary("llvm.add", lane, b.mul(b.div(row, home.height), pitch(ty))))
    }

    /// Starts to write `tile`, which stands for `value`, at `start`. [`publish`](Self::publish) must follow.
    pub(super) fn store_columns(&self, b: Builder<'c>, value: Value, tile: &Tile, home: Home, start: Value) {
        let ty = tile_type(value);
        let (start, per_word) = (self.first_row(b, &tile.layout, ty, home, start), 4 / ty.element_bytes());
        for Piece { offset, repeats, cells } in pieces(&tile.layout, ty, home.height) {
            let (bits, list) = (256 / per_word, operand_list(1..1 + cells.len()));
            let words = cells.into_iter().map(|at| pack(b, &tile.run(at, per_word)));
            let operands: Vec<Value> = [b.add(start, offset)].into_iter().chain(words).collect();
            instruction(b, &format!("tcgen05.st.sync.aligned.16x{bits}b.x{repeats}.b32 [$0], {list};"), &[], &operands);
        }
    }

    /// Orders the scope's stores before its next product.
    pub(super) fn publish(&self, b: Builder<'c>, memory: TensorMemory) {
        instruction(b, "tcgen05.wait::st.sync.aligned;", &[], &[]);
        fenced(b, || self.sync(b, memory.scope));
    }

    /// Moves a tile that control flow hands from `source` to `target`, if that takes it into tensor memory.
    pub(super) fn hand_over(&self, b: Builder<'c>, tile: Tile, source: Value, target: Value) -> Tile {
        let Some((memory, home)) = self.home_of(target).filter(|_| self.home_of(source).is_none()) else { return tile };
        self.store_columns(b, source, &tile, home, b.add(memory.base, home.first));
        self.publish(b, memory);
        without_registers(b, &tile.layout).with_mask(tile.mask)
    }
}

/// What stands for sums that are in tensor memory.
pub(super) fn without_registers(b: Builder<'_>, layout: &Layout) -> Tile {
    let nothing = b.value("llvm.mlir.poison", &[], b.cx.ty("f32"));
    Tile::build(layout, |_| nothing)
}

/// Has the barrier that `meet` makes order `tcgen05` instructions too.
pub(super) fn fenced(b: Builder<'_>, meet: impl FnOnce()) {
    instruction(b, "tcgen05.fence::before_thread_sync;", &[], &[]);
    meet();
    instruction(b, "tcgen05.fence::after_thread_sync;", &[], &[]);
}
