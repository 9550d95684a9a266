//! The scales of a product's blocks along K, and the `mma.sync` that takes them.

use std::ops::Range;

use super::mma::Product;
use super::shared::View;
use crate::ir::{Builder, Value};
use crate::tiles::ptx::instruction;

pub(super) struct Scales {
    /// Those of A and of B, each with a row for each of the operand's M or N.
    pub views: [View; 2],
    /// How many of a row's scales one instruction takes.
    pub per_step: usize,
}

impl Scales {
    pub fn new(views: [View; 2], is_fp4: bool) -> Self {
        let this = Self { views, per_step: 0 };
        Self { per_step: (32 << usize::from(is_fp4)) / this.block(), ..this }
    }

    /// How many elements share a scale.
    pub fn block(&self) -> usize {
        if self.views[0].ty.element.float_width().is_some() { 16 } else { 32 }
    }

    /// The name that `tcgen05.mma` has for such a product.
    pub fn kind(&self) -> &'static str {
        ["mxf8f6f4", "mxf4", "mxf4nvf4"][self.per_step.ilog2() as usize]
    }

    /// Up to four scales of a row of A (0) or B (1), from the low byte of an `i32` on.
    pub fn word(&self, b: Builder<'_>, side: usize, row: Value, columns: Range<usize>) -> Value {
        let view = &self.views[side];
        let run = view.longest_run().min(mosaic_layout::core(columns.len()));
        columns.clone().step_by(run).fold(b.i32(0), |word, column| {
            let address = view.address(b, view.anchor(b, [row, b.i32(column as i64)]), [0, 0]);
            let part =
                b.resize(b.load_aligned(address, b.cx.ty(&format!("i{}", 8 * run)), run), word.ty(), "llvm.zext");
            b.binary("llvm.or", word, b.mul(part, 1 << (8 * (column - columns.start))))
        })
    }

    /// Adds the product of one fragment of A and one of B to four sums. A thread has the scales of these two rows.
    pub fn multiply(
        &self,
        b: Builder<'_>,
        product: &Product,
        words: [Vec<Value>; 2],
        (rows, k): ([Value; 2], usize),
        sums: &[Value],
    ) -> Vec<Value> {
        let first = k / product.step * self.per_step;
        let scales = [0, 1].map(|side| self.word(b, side, rows[side], first..first + self.per_step));
        let text = format!(
            "mma.sync.aligned.m16n8k{}.row.col.kind::{}.block_scale.scale_vec::{}X.f32.{}.{}.f32.{} {{$0, $1, $2, $3}}, \
             {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}}, $14, {{0, 0}}, $15, {{0, 0}};",
            self.per_step * self.block(),
            if self.per_step == 1 { "mxf8f6f4" } else { "mxf4nvf4" },
            self.per_step,
            product.ptx_type(0),
            product.ptx_type(1),
            if self.block() == 16 { "ue4m3" } else { "ue8m0" },
        );
        let inputs = [&words[0], &words[1], sums, &scales].concat();
        b.fields(instruction(b, &text, &[sums[0].ty(); 4], &inputs).result(0))
    }
}
