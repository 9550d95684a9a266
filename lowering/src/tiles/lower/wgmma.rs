//! `mosaic.mma` as `wgmma`: one instruction for each 64 rows, up to 256 columns and 32 bytes of K.

use std::collections::HashMap;

use mosaic_dialect::Opcode;
use mosaic_layout::{COLUMN, ROW, Swizzle};

use super::Lowerer;
use super::mma::{Left, Product, Stored, pin};
use super::tile::Tile;
use crate::Result;
use crate::ir::{Builder, Op, Value};
use crate::tiles::is_zero;
use crate::tiles::ptx::{IN_RUN, SHORT_RUN};

/// A matrix descriptor, which `tcgen05.mma` takes too. Its low half has the address, so a step within the tile is one 32-bit addition.
pub(super) struct Descriptor<'a> {
    operand: &'a Stored,
    low: Value,
    high: Value,
}

impl<'a> Descriptor<'a> {
    /// For the part of `operand` that starts `skipped` bytes in.
    pub fn new(b: Builder<'_>, op: Op, name: &str, operand: &'a Stored, skipped: Value) -> Result<Self> {
        let (view, Swizzle { span, panel, element, .. }) = (&operand.view, operand.view.swizzle);
        let refuse = |why: &str, help: &str| {
            Err(op.invalid(format!("wgmma cannot read {name}, {}: {why}", view.ty)).with_help(help))
        };
        if span == 0 || view.is_remote {
            return refuse(
                "it must be a swizzled tile of this block",
                "allocate it with a swizzle of 32, 64 or 128 bytes",
            );
        }
        if !operand.is_k_major && element != 2 {
            return refuse("only 16-bit elements can be transposed", "store it with K as its last axis");
        }
        // The parts of one stage then have all but an addition in common.
        let (offset, steps) = without_steps(view.offset);
        let address = b.value("llvm.ptrtoint", &[b.advance(b.advance(view.base, offset), skipped)], b.cx.ty("i32"));
        // The leading offset leads from one panel to the next, where M or N crosses them. The other leads 8 rows down.
        let leading = if operand.is_k_major { 1 } else { panel >> 4 & 0x3fff };
        let low = b.binary("llvm.or", b.div(b.rem(address, 1 << 18), 16), b.i32((leading << 16) as i64));
        // Else LLVM would keep every step's descriptor outside a loop, in two registers each.
        let low = pin(b, &[if steps > 0 { b.add(low, steps) } else { low }])[0];
        let mode = i64::from(8 - span.ilog2());
        Ok(Self { operand, low, high: b.int("i64", (8 * span as i64) >> 4 << 32 | mode << 62) })
    }

    /// The same, with these bits of its high half set.
    pub fn with_bits(self, b: Builder<'_>, bits: i64) -> Self {
        Self { high: b.binary("llvm.or", self.high, b.int("i64", bits)), ..self }
    }

    pub fn at(&self, b: Builder<'_>, outer: usize, k: usize) -> Value {
        let low = b.add(self.low, self.operand.view.swizzle.unpermuted(self.operand.position(outer, k)) >> 4);
        b.binary("llvm.or", self.high, b.to_word(low))
    }
}

/// An offset in bytes as what varies of it, and a constant number of steps of 16 bytes.
fn without_steps(offset: Value) -> (Value, usize) {
    let Some(sum) = offset.definer().filter(|op| op.name() == "llvm.add") else { return (offset, 0) };
    let Some(bytes) = sum.operand(1).constant().filter(|bytes| *bytes >= 0 && bytes % 16 == 0) else {
        return (offset, 0);
    };
    let (rest, steps) = without_steps(sum.operand(0));
    (rest, steps + bytes as usize / 16)
}

/// The width of the widest instructions that cover `columns` evenly, each starting at a multiple of `align`.
fn instruction_width(columns: usize, align: usize, is_integer: bool) -> usize {
    let exists = |width: usize| !is_integer || width <= 32 || width.is_multiple_of(16);
    let fits = |&width: &usize| {
        columns.is_multiple_of(width)
            && exists(width)
            && (width == columns || width.is_multiple_of(align) || align.is_multiple_of(width))
    };
    (1..=32).rev().map(|eighths| 8 * eighths).find(fits).unwrap_or(8)
}

/// Whether a counted loop hands the result of `mma` straight to the same one in the next round, and to nothing else.
fn only_accumulates(mma: Op) -> bool {
    let (sums, body) = (mma.operand(2), mma.block());
    let is_yielded = matches!(mma.result(0).users()[..], [user] if user.name() == "scf.yield" && user.block() == body);
    is_yielded
        && sums.owner() == Some(body)
        && sums.users() == [mma]
        && body.parent().is_some_and(|op| op.name() == "scf.for")
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn wgmma(&self, b: Builder<'c>, op: Op, product: &Product, accumulator: &Tile) -> Result<Tile> {
        let (layout, sum) = (&accumulator.layout, accumulator.registers[0].ty());
        let right = Descriptor::new(b, op, "B", &product.b, b.i32(0))?;
        let align = if product.b.is_k_major { 8 } else { product.b.view.swizzle.span / 2 };
        let width = instruction_width(layout.shape()[COLUMN], align, sum.int_width().is_some());
        let rows: Vec<usize> = layout.offsets(ROW).into_iter().filter(|row| row % 16 == 0).collect();
        let steps = || (0..product.depth).step_by(product.step);

        let (mut left, mut fragments) = (None, HashMap::new());
        match &product.a {
            Left::Shared(a) => {
                // The warpgroup's first row comes from the warp's number, so that the descriptor is known to be uniform.
                let (group, per_group) =
                    (b.div(self.warp_in(b, layout.warps()), 4), layout.warps() / layout.groups() / 4);
                let [near, far] = [64, layout.group_step().map_or(0, |(_, step)| step)]
                    .map(|rows| a.view.swizzle.unpermuted(a.position(rows, 0)));
                let skipped =
                    b.binary("llvm.add", b.mul(b.rem(group, per_group), near), b.mul(b.div(group, per_group), far));
                left = Some(Descriptor::new(b, op, "A", a, skipped)?);
            }
            Left::Registers(tile) => {
                for (row, k) in rows.iter().flat_map(|&row| steps().map(move |k| (row, k))) {
                    fragments.insert((row, k), pin(b, &product.fragment(b, tile, &[row, row + 8], k)));
                }
            }
        }
        // With an accumulator of zeros, the first instruction overwrites it, and nothing need clear it.
        let overwrites = is_zero(op.operand(2));
        let is_one_run = rows.len() == 1 && width == layout.shape()[COLUMN];
        let registers = if overwrites {
            vec![b.value("llvm.mlir.undef", &[], sum); accumulator.registers.len()]
        } else if is_one_run && steps().count() <= SHORT_RUN && only_accumulates(op) {
            accumulator.registers.clone()
        } else {
            pin(b, &accumulator.registers)
        };
        let before = Tile::new(layout, registers);

        let starts =
            rows.iter().flat_map(|&row| (0..layout.shape()[COLUMN]).step_by(width).map(move |column| [row, column]));
        let cells = |[row, first]: [usize; 2]| {
            (first..first + width)
                .step_by(8)
                .flat_map(move |column| [[row, column], [row, column + 1], [row + 8, column], [row + 8, column + 1]])
        };
        let whole = b.cx.struct_type(sum, width / 2);
        let mut parts: Vec<([usize; 2], Value)> = starts
            .map(|start| (start, b.aggregate(&cells(start).map(|at| before.at(at)).collect::<Vec<_>>(), whole)))
            .collect();
        b.op("nvvm.wgmma.fence.aligned").build();
        for k in steps() {
            for ([row, column], part) in &mut parts {
                let instruction = match &left {
                    Some(a) => {
                        b.op("nvvm.wgmma.mma_async").operands(&[*part, a.at(b, *row, k), right.at(b, *column, k)])
                    }
                    None => b
                        .op(Opcode::WgmmaRs.name())
                        .operands(&[*part, right.at(b, *column, k)])
                        .operands(&fragments[&(*row, k)]),
                };
                let instruction = if is_one_run { instruction.attr_text(IN_RUN, "unit") } else { instruction };
                let major = |is_row: bool| if is_row { "#nvvm.mma_layout<row>" } else { "#nvvm.mma_layout<col>" };
                *part = instruction
                    .attr_text("shape", &format!("#nvvm.shape<m = 64, n = {width}, k = {}>", product.step))
                    .attr_text("typeA", &format!("#nvvm.wgmma_type<{}>", product.ptx_type(0)))
                    .attr_text("typeB", &format!("#nvvm.wgmma_type<{}>", product.ptx_type(1)))
                    .attr_text(
                        "typeD",
                        if sum.int_width().is_some() { "#nvvm.wgmma_type<s32>" } else { "#nvvm.wgmma_type<f32>" },
                    )
                    .attr_text(
                        "scaleD",
                        if overwrites && k == 0 { "#nvvm.wgmma_scale_out<zero>" } else { "#nvvm.wgmma_scale_out<one>" },
                    )
                    .attr_text("scaleA", "#nvvm.wgmma_scale_in<one>")
                    .attr_text("scaleB", "#nvvm.wgmma_scale_in<one>")
                    .attr_text("layoutA", major(left.as_ref().is_none_or(|a| a.operand.is_k_major)))
                    .attr_text("layoutB", major(!product.b.is_k_major))
                    .value(whole);
            }
        }
        b.op("nvvm.wgmma.commit.group.sync.aligned").build();
        let after: HashMap<[usize; 2], Value> =
            parts.into_iter().flat_map(|(start, part)| cells(start).zip(b.fields(part))).collect();
        Ok(Tile::build(layout, |at| after[&at]))
    }
}
