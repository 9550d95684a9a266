//! `mosaic.mma` as `tcgen05.mma`: one thread starts an instruction for each slab of rows, up to 256 columns and 32 bytes of K.

use mosaic_layout::{COLUMN, ROW};

use super::Lowerer;
use super::block_scales::Scales;
use super::mma::{Left, Product};
use super::tensor_memory::{RING, TensorMemory, fenced, operand_list, without_registers};
use super::tile::Tile;
use super::wgmma::Descriptor;
use crate::Result;
use crate::dialect::Scope;
use crate::ir::{Builder, Op, Value};
use crate::tiles::ptx::instruction;
use crate::tiles::tensor_memory::{Home, pitch, scale_columns};
use crate::tiles::{is_zero, tile_type};

/// The bit of a matrix descriptor that tells it from one of `wgmma`.
const VERSION: i64 = 1 << 46;

/// The modifiers that name the types.
fn kind(product: &Product) -> String {
    match (&product.scales, product.step) {
        (Some(scales), _) => format!("kind::{}.block_scale.block{}", scales.kind(), scales.block()),
        (None, 8) => "kind::tf32".into(),
        (None, 16) => "kind::f16".into(),
        (None, _) => "kind::f8f6f4".into(),
    }
}

/// The instruction descriptor for this shape, at the step along K with this number.
fn describe(product: &Product, [m, n]: [usize; 2], step: usize) -> i64 {
    let code = |side: usize| match product.ptx_type(side) {
        "f16" | "e4m3" => 0,
        "tf32" => 2,
        _ => 1,
    };
    let is_transposed =
        [matches!(&product.a, Left::Shared(a) if !a.is_k_major), !product.b.is_k_major].map(usize::from);
    let sums = match &product.scales {
        // The byte of a word at which the scales of B and of A start, and their format.
        Some(scales) => {
            let byte = step * scales.per_step % 4;
            byte << 4 | byte << 29 | usize::from(scales.block() == 32) << 23
        }
        None => 1 << 4,
    };
    let types = code(0) << 7 | code(1) << 10 | is_transposed[0] << 15 | is_transposed[1] << 16;
    (sums | types | (n / 8) << 17 | (m / 16) << 24) as i64
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn tcgen05(
        &self,
        b: Builder<'c>,
        op: Op,
        (memory, home): (TensorMemory, Home),
        product: &Product,
        accumulator: &Tile,
    ) -> Result<Tile> {
        let (sums, operands) = (b.add(memory.base, home.first), b.add(memory.base, home.operands));
        // With an accumulator of zeros, the first instruction overwrites it, and nothing need clear it.
        let overwrites = is_zero(op.operand(2));
        let arrives = !overwrites && self.home_of(op.operand(2)).is_none();
        self.drain_before(b, op);
        if arrives {
            self.store_columns(b, op.operand(2), accumulator, home, sums);
        }
        let left = match &product.a {
            Left::Shared(a) => Some(Descriptor::new(b, op, "A", a, b.i32(0))?.with_bits(b, VERSION)),
            Left::Registers(tile) => {
                self.store_columns(b, op.operand(0), tile, home, operands);
                None
            }
        };
        if let Some(scales) = &product.scales {
            self.store_scales(b, memory, scales, operands);
            self.fence_proxies(b, &op.scales(), false);
        }
        if arrives || left.is_none() || product.scales.is_some() {
            self.publish(b, memory);
        }

        let right = Descriptor::new(b, op, "B", &product.b, b.i32(0))?.with_bits(b, VERSION);
        let (ty, blocks) = (tile_type(op.result(0)), 1 + usize::from(op.has_attr("pair")));
        let width = ty.shape[COLUMN] / ty.shape[COLUMN].div_ceil(256);
        let starts = (0..ty.shape[ROW]).step_by(home.height);
        let starts: Vec<[usize; 2]> =
            starts.flat_map(|row| (0..ty.shape[COLUMN]).step_by(width).map(move |column| [row, column])).collect();
        let text = format!(
            "tcgen05.mma.{}.{} [$0], {}, $2, $3, {}$4;",
            self.cta_group(),
            kind(product),
            if left.is_some() { "$1" } else { "[$1]" },
            if product.scales.is_some() { "[$5], [$6], " } else { "" }
        );
        self.start_product(b, memory, |b| {
            for (step, k) in (0..product.depth).step_by(product.step).enumerate() {
                for &[row, column] in &starts {
                    let slab = row / home.height;
                    let in_columns = || b.add(operands, slab * pitch(tile_type(op.operand(0))) + 8 * step);
                    let mut inputs = vec![
                        b.add(sums, slab * pitch(ty) + column),
                        left.as_ref().map_or_else(in_columns, |a| a.at(b, row, k)),
                        right.at(b, column, k),
                        b.i32(describe(product, [blocks * home.height, width], step)),
                        b.int("i1", (step > 0 || !overwrites).into()),
                    ];
                    if let Some(Scales { views: [a, of_b], per_step, .. }) = &product.scales {
                        let word = step * per_step / 4;
                        inputs.push(b.add(operands, scale_columns(of_b.ty) + (word * a.ty.shape[ROW] + row) / 32));
                        inputs.push(b.add(operands, word * of_b.ty.shape[ROW] / 32));
                    }
                    instruction(b, &text, &[], &inputs);
                }
            }
        });
        Ok(without_registers(b, &accumulator.layout))
    }

    /// Writes the scales of B and then those of A, from `start` on. Each quarter of the lanes needs all of them.
    fn store_scales(&self, b: Builder<'c>, memory: TensorMemory, scales: &Scales, start: Value) {
        let (warp, lane) = (self.warp_in(b, self.warps(memory.scope)), b.rem(self.thread, 32));
        b.when(b.compare("ult", warp, b.i32(4)), |b| {
            let mut words = Vec::new();
            for side in [1, 0] {
                let [rows, columns] = scales.views[side].ty.shape;
                for (first, row) in
                    (0..columns).step_by(4).flat_map(|it| (0..rows).step_by(32).map(move |row| (it, row)))
                {
                    words.push(scales.word(b, side, b.add(lane, row), first..columns.min(first + 4)));
                }
            }
            let start = b.binary("llvm.add", start, b.mul(warp, 32 << 16));
            for (index, four) in words.chunks(4).enumerate() {
                let text = format!("tcgen05.st.sync.aligned.32x32b.x4.b32 [$0], {};", operand_list(1..5));
                instruction(b, &text, &[], &[&[b.add(start, 4 * index)], four].concat());
            }
        });
    }

    /// Runs `start` in one thread, and commits what it has started. In a pair, that is a thread of the even block, once the
    /// odd one has come here too.
    fn start_product(&self, b: Builder<'c>, memory: TensorMemory, start: impl FnOnce(Builder<'c>)) {
        self.in_first_warp(b, memory, |b, number| {
            self.wait_in_ring(b, memory, number, RING - 1);
            let barrier = self.turn(b, memory.barriers, number).0;
            let commit = format!("tcgen05.commit.{}.mbarrier::arrive::one.shared::cluster", self.cta_group());
            if self.plan.tensor_memory.is_paired {
                let rank = b.value("nvvm.read.ptx.sreg.cluster.ctarank", &[], b.cx.ty("i32"));
                let (even, (ready, parity)) =
                    (b.mul(b.div(rank, 2), 2), self.turn(b, b.offset(memory.barriers, 8 * RING), number));
                let [leads, follows] = b.arms(b.compare("eq", rank, even));
                self.as_leader(follows, Scope::Warp, |b| self.arrive_in_block(b, ready, even));
                fenced(leads, || self.wait_for_phase(leads, ready, parity, true));
                self.as_leader(leads, Scope::Warp, |b| {
                    start(b);
                    let both = b.resize(b.binary("llvm.shl", b.i32(3), even), b.cx.ty("i16"), "llvm.zext");
                    instruction(b, &format!("{commit}.multicast::cluster.b64 [$0], $1;"), &[], &[barrier, both]);
                });
            } else {
                self.as_leader(b, Scope::Warp, |b| {
                    instruction(b, "tcgen05.fence::after_thread_sync;", &[], &[]);
                    start(b);
                    instruction(b, &format!("{commit}.b64 [$0];"), &[], &[barrier]);
                });
            }
            b.store(b.add(number, 1), memory.started);
        });
    }
}
