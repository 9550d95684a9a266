//! Shared tiles: their allocation, and views of them.

use mosaic_abi::ErrorKind;
use mosaic_dialect::Opcode;
use mosaic_layout::{COLUMN, ROW, Swizzle, core};

use super::Lowerer;
use crate::Result;
use crate::device::fresh_symbol;
use crate::dialect::TileType;
use crate::ir::{Attr, Builder, Cx, Op, Value};

/// A shared tile, or stages of one.
#[derive(Clone)]
pub(super) struct View {
    pub ty: TileType,
    /// That of the whole allocation's tiles.
    pub swizzle: Swizzle,
    /// The start of the allocation, which is aligned to the swizzle's period.
    pub base: Value,
    /// The offset of the view's first element before the swizzle, an `i32`.
    pub offset: Value,
    /// A power of two that divides `offset`.
    pub align: usize,
    stage_bytes: usize,
    pub is_remote: bool,
}

impl View {
    /// What [`address`](Self::address) needs of a position that is known only at run time.
    pub fn anchor(&self, b: Builder<'_>, [row, column]: [Value; 2]) -> Value {
        let Swizzle { span, pitch, panel, element } = self.swizzle;
        let bytes = b.mul(column, element);
        let across = if span == 0 {
            bytes
        } else {
            b.binary("llvm.add", b.mul(b.div(bytes, pitch), panel), b.rem(bytes, pitch))
        };
        let offset = b.binary("llvm.add", self.offset, b.binary("llvm.add", b.mul(row, pitch), across));
        b.binary(
            "llvm.xor",
            offset,
            b.binary("llvm.and", b.binary("llvm.lshr", offset, b.i32(3)), b.i32(self.swizzle.mask() as i64)),
        )
    }

    /// The address of the element at `at` from an anchor. The two have no bit in common within the swizzle's period, and
    /// the swizzle is linear, so this costs at most one exclusive-or.
    pub fn address(&self, b: Builder<'_>, anchor: Value, at: [usize; 2]) -> Value {
        let offset = self.swizzle.offset(at);
        let permuted = offset & self.swizzle.mask();
        b.offset(b.advance(self.base, b.binary("llvm.xor", anchor, b.i32(permuted as i64))), offset - permuted)
    }

    /// The address at which TMA and wgmma take the part from `at` on. They apply the swizzle themselves.
    pub fn start(&self, b: Builder<'_>, at: [usize; 2]) -> Value {
        b.offset(b.advance(self.base, self.offset), self.swizzle.unpermuted(at))
    }

    /// The most elements that one aligned access can take.
    pub fn longest_run(&self) -> usize {
        (core(self.align | self.swizzle.pitch | 16) / self.swizzle.element).max(1)
    }

    /// The `index`th of `count` parts that are `step` bytes apart.
    fn part(mut self, b: Builder<'_>, index: Value, count: usize, step: usize) -> Self {
        if count > 1 {
            self.offset = b.binary("llvm.add", self.offset, b.mul(wrapped(b, index, count), step));
            self.align = self.align.min(core(step));
        }
        self
    }
}

/// An `index` modulo `count`, as an `i32`.
pub(super) fn wrapped(b: Builder<'_>, index: Value, count: usize) -> Value {
    b.resize(b.rem(b.index_to("i64", index), count), b.cx.ty("i32"), "llvm.zext")
}

impl<'c> Lowerer<'_, 'c> {
    /// Sets aside shared memory for `op`, and gives its address.
    pub(super) fn allocate(&mut self, op: Op, bytes: usize, align: usize) -> (Op, Value) {
        let (cx, (top, name)) = (self.unit.cx, fresh_symbol(self.unit.cx, op, "tile"));
        let global = top
            .op("llvm.mlir.global")
            .attr("sym_name", cx.string_attr(&name))
            .attr("global_type", cx.type_attr(cx.ty(&format!("!llvm.array<{} x i8>", bytes.min(1 << 30)))))
            .attr("alignment", cx.int_attr(cx.ty("i64"), align as i64))
            .attr_text("addr_space", "3 : i32")
            .attr_text("linkage", "#llvm.linkage<internal>")
            .regions(1)
            .build();
        self.buffers.push((bytes, op));
        (global, self.prologue.address_of(&name, cx.ty("!llvm.ptr<3>")))
    }

    /// The same address in the block of the cluster that has this rank, an `i32`.
    pub(super) fn in_block(&self, b: Builder<'_>, address: Value, rank: Value) -> Value {
        b.value("nvvm.mapa", &[address, rank], b.cx.ty("!llvm.ptr<7>"))
    }

    pub(super) fn define_view(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let ty = TileType::of_shared(b.cx, op.result(0).ty()).expect("the verifier has accepted this tile");
        let parent = op.operands().first().map(|parent| self.views[parent].clone());
        let view = match (op.opcode(), parent) {
            (_, None) => {
                let swizzle = Swizzle::new(ty.shape, ty.element_bytes(), ty.swizzle_of(op));
                let (align, stage_bytes) = (needs(b.cx, op)[1], ty.bytes().next_multiple_of(128));
                let overlay = op.attr("overlay").and_then(Attr::int);
                let lies_there = |other: &Op| {
                    *other == op || overlay.is_some() && other.attr("overlay").and_then(Attr::int) == overlay
                };
                let all: Vec<Op> = self.plan.tile_ops.iter().copied().filter(lies_there).collect();
                let base = all.iter().find_map(|other| self.views.get(&other.result(0))).map(|view| view.base);
                let [bytes, strictest] = [0, 1].map(|at| all.iter().map(|&it| needs(b.cx, it)[at]).max().unwrap_or(0));
                let base = base.unwrap_or_else(|| self.allocate(op, bytes, strictest).1);
                // The code for a tile grows with its size, so one that is far too large cannot wait for the sum.
                if stage_bytes > 4 * self.unit.features().shared_bytes() {
                    self.check_shared_memory()?;
                }
                View { ty, swizzle, base, offset: b.i32(0), align, stage_bytes, is_remote: false }
            }
            (Some(Opcode::SharedStage), Some(parent)) => {
                let (stages, step) = (parent.ty.stages.unwrap_or(1), parent.stage_bytes);
                parent.part(b, op.operand(1), stages, step)
            }
            (Some(Opcode::SharedRemote), Some(parent)) => {
                self.require_cluster(op)?;
                if parent.is_remote {
                    return Err(op.invalid("this tile is in another block already"));
                }
                let base = self.in_block(b, parent.base, self.rank(b, op.operand(1)));
                View { base, is_remote: true, ..parent }
            }
            (_, Some(parent)) => slice(b, op, parent, ty)?,
        };
        self.views.insert(op.result(0), View { ty, ..view });
        Ok(())
    }

    pub(super) fn finish_shared_memory(&mut self) -> Result<()> {
        self.finish_scratch();
        self.limit_residents();
        self.check_shared_memory()
    }

    fn check_shared_memory(&mut self) -> Result<()> {
        let (total, limit) = (
            self.buffers.iter().fold(0usize, |sum, (bytes, _)| sum.saturating_add(*bytes)),
            self.unit.features().shared_bytes(),
        );
        if total <= limit {
            return Ok(());
        }
        self.buffers.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
        let message = format!(
            "`{}` needs {total} bytes of shared memory, and {} has {limit}",
            self.kernel.symbol(),
            self.unit.arch
        );
        let note = |error: crate::Error, &(bytes, op): &(usize, Op)| {
            let purpose = if op == self.kernel { " for layout conversions and reductions" } else { "" };
            error.with_note(op.loc().position(), format!("{bytes} bytes{purpose}"))
        };
        let error = self.buffers.iter().take(4).fold(self.buffers[0].1.error(ErrorKind::Limit, message), note);
        Err(error.with_help("use fewer stages, or smaller tiles"))
    }
}

/// The bytes and the alignment of an allocation.
fn needs(cx: &Cx, allocation: Op) -> [usize; 2] {
    let Some(ty) = TileType::of_shared(cx, allocation.result(0).ty()) else { return [0, 128] };
    let span = Swizzle::new(ty.shape, ty.element_bytes(), ty.swizzle_of(allocation)).span;
    [ty.bytes().next_multiple_of(128).saturating_mul(ty.stages.unwrap_or(1)), (8 * span).max(128)]
}

fn slice(b: Builder<'_>, op: Op, parent: View, part: TileType) -> Result<View> {
    let Swizzle { span, pitch, panel, element } = parent.swizzle;
    let ([rows, columns], whole) = (part.shape, parent.ty.shape);
    let bytes = columns * element;
    if span > 0 && (rows % 8 != 0 || bytes % span != 0 && span % bytes != 0) {
        let message = format!("a slice of a tile with a swizzle of {span} cannot have {rows} rows of {bytes} bytes");
        return Err(op
            .invalid(message)
            .with_help(format!("take a multiple of 8 rows, of a multiple or a divisor of {span} bytes")));
    }
    let (view, count) = (parent.part(b, op.operand(1), whole[ROW] / rows, rows * pitch), whole[COLUMN] / columns);
    if span == 0 || bytes % span == 0 {
        return Ok(view.part(b, op.operand(2), count, bytes.checked_div(span).map_or(bytes, |panels| panels * panel)));
    }
    // The parts run along one panel, and then along the next.
    let (index, per_panel) = (wrapped(b, op.operand(2), count), span / bytes);
    let across = b.binary("llvm.add", b.mul(b.div(index, per_panel), panel), b.mul(b.rem(index, per_panel), bytes));
    Ok(View { offset: b.binary("llvm.add", view.offset, across), align: view.align.min(bytes), ..view })
}
