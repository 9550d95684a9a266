//! Matrix products: their operands, and the choice among the target's kinds of instruction.

use mosaic_abi::ErrorKind;
use mosaic_dialect::{Feature, MmaKind, Opcode, Role};
use mosaic_layout::{COLUMN, ROW};

use super::Lowerer;
use super::block_scales::Scales;
use super::shared::View;
use super::tile::{Tile, pack};
use crate::dialect::TileType;
use crate::ir::{Builder, Op, Type, Value};
use crate::tiles::tensor_memory::is_demanding;
use crate::tiles::{int_attr, tile_type};
use crate::{Diagnostic, Result, Severity};

/// What a thread needs beside its accumulator, at the very least.
const SPARE_REGISTERS: usize = 24;

/// A shared operand.
#[derive(Clone)]
pub(super) struct Stored {
    pub view: View,
    /// Whether K is its last axis.
    pub is_k_major: bool,
}

impl Stored {
    /// The position in the view of a position along M or N, and along K.
    pub fn position(&self, outer: usize, k: usize) -> [usize; 2] {
        if self.is_k_major { [outer, k] } else { [k, outer] }
    }
}

pub(super) enum Left {
    Registers(Tile),
    Shared(Stored),
}

pub(super) struct Product {
    pub a: Left,
    pub b: Stored,
    pub elements: [Type; 2],
    pub scales: Option<Scales>,
    /// The length of K, and how much of it one instruction takes.
    pub depth: usize,
    pub step: usize,
}

impl Product {
    /// The words of a fragment of `tile` at `k`: for each half of the step, one for each of `rows`.
    pub fn fragment(&self, b: Builder<'_>, tile: &Tile, rows: &[usize], k: usize) -> Vec<Value> {
        let words = |k: usize| rows.iter().map(move |&row| pack(b, &tile.run([row, k], self.step / 8)));
        [k, k + self.step / 2].into_iter().flat_map(words).collect()
    }

    /// PTX's name for the elements of A (0) or B (1).
    pub fn ptx_type(&self, side: usize) -> &'static str {
        match self.elements[side].to_string().as_str() {
            "f16" => "f16",
            "bf16" => "bf16",
            "f32" => "tf32",
            "i8" if self.scales.is_some() => "e2m1",
            "i8" => "s8",
            "f8E5M2" => "e5m2",
            _ => "e4m3",
        }
    }
}

impl<'c> Lowerer<'_, 'c> {
    /// The fastest kind of product that can add to this accumulator in registers.
    fn fastest_kind(&self, accumulator: TileType) -> MmaKind {
        let fills = crate::tiles::pipeline::fills_warpgroups(accumulator.shape[ROW], self.warps(accumulator.scope));
        let fits = |kind: &MmaKind| *kind != MmaKind::TensorMemory && (*kind != MmaKind::Warpgroup || fills);
        self.unit.features().mma_kinds().find(fits).unwrap_or(MmaKind::Scalar)
    }

    fn kind_of(&self, mma: Op) -> MmaKind {
        match self.home_of(mma.result(0)) {
            Some(_) => MmaKind::TensorMemory,
            None if self.is_exact(mma) => MmaKind::Scalar,
            None => self.fastest_kind(tile_type(mma.result(0))),
        }
    }

    /// Refuses a form that the target lacks, and says why a product does not use the tensor memory that it has.
    fn check_form(&self, op: Op) -> Result<()> {
        if op.has_attr("pair") {
            self.unit.require(op, Feature::TensorMemory, || format!("`{}` by a pair of blocks", op.name()))?;
        }
        if is_demanding(op) && !self.unit.has(Feature::TensorMemory) && !self.unit.has(Feature::BlockScaledMma) {
            let [first, second] = [Feature::TensorMemory, Feature::BlockScaledMma].map(Feature::architectures);
            let error = op.unsupported(format!("{} has no `{}`", self.unit.arch, op.name()));
            return Err(error.with_help(format!("compile for {first}; or for {second}")));
        }
        match self.plan.tensor_memory.declined.get(&op) {
            Some(why) if is_demanding(op) => {
                Err(op.unsupported(format!("this product needs `tcgen05.mma`, but {why}")))
            }
            Some(why) if !self.is_exact(op) => {
                let message = format!("this product uses `mma.sync`, and not `tcgen05.mma`: {why}");
                self.unit.trace.records().diagnostics.push(Diagnostic::new(
                    Severity::Note,
                    op.loc().position(),
                    message,
                ));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Whether it multiplies `f32` or `f64` as it is, which the tensor cores cannot.
    fn is_exact(&self, mma: Op) -> bool {
        let right = TileType::of_shared(self.unit.cx, mma.the(Role::B).ty());
        right.is_some_and(|ty| ty.element.float_width() >= Some(32)) && !mma.has_attr("tf32")
    }

    pub(super) fn mma(&mut self, b: Builder<'c>, op: Op) -> Result<Tile> {
        self.check_form(op)?;
        let (ty, layout) = (tile_type(op.result(0)), &self.plan.made_in[&op.result(0)]);
        let ([rows, _], warps, registers) = (ty.shape, self.warps(ty.scope), layout.registers().len());
        if rows % (16 * warps) != 0 && !op.has_attr(crate::tiles::pipeline::FROM_DOT) {
            let message = format!(
                "`{}` has no instruction for M = {rows} over {warps} warps: each warp takes a multiple of 16 rows",
                op.name()
            );
            return Err(op
                .invalid(message)
                .with_help(format!("use a multiple of {} rows, or a smaller scope", 16 * warps)));
        }
        let registers = registers * ty.element_bytes() / 4;
        if ty.element_bytes() == 8 && op.operand(0).ty().is_tensor() {
            return Err(op.unsupported(format!("`{}` on f64 takes A from shared memory", op.name())));
        }
        let budget = self.registers.most_at(op).min(255);
        if registers + SPARE_REGISTERS > budget {
            let message = format!(
                "the accumulator {ty} takes {registers} of the {budget} registers that each thread has here, which leaves too few"
            );
            let help =
                format!("use a smaller accumulator or more warps, or raise the count with `{}`", Opcode::SetRegisters);
            return Err(op.error(ErrorKind::Limit, message).with_help(help));
        }
        let stored =
            |this: &Self, at: usize, is_k_major: bool| Stored { view: this.views[&op.operand(at)].clone(), is_k_major };
        let a = self
            .optional_operand(b, op, 0)?
            .map(|tile| self.cleared(b, op, tile))
            .map_or_else(|| Left::Shared(stored(self, 0, !op.stores_transposed(Role::A))), Left::Registers);
        let right = stored(self, 1, op.stores_transposed(Role::B));
        let a_element = if let Left::Shared(a) = &a { a.view.ty.element } else { tile_type(op.operand(0)).element };
        let (depth, step) =
            (right.view.ty.shape[if right.is_k_major { COLUMN } else { ROW }], 32 / right.view.swizzle.element);
        let scales = <[Value; 2]>::try_from(op.scales()).ok();
        let scales = scales.map(|both| Scales::new(both.map(|it| self.views[&it].clone()), op.has_attr("fp4")));
        let product = Product { a, elements: [a_element, right.view.ty.element], scales, b: right, depth, step };
        let needs = if a_element.float_width() == Some(8) { Feature::Fp8 } else { Feature::Bf16 };
        self.unit.require(op, needs, || format!("`{}` on {a_element}", op.name()))?;

        self.claim_all_registers();
        let accumulator = self.operand(b, op, 2)?;
        if let Left::Registers(tile) = &product.a {
            self.check_whole(b, op, Some((&tile.mask, &tile.layout)));
        }
        if let Some(home) = self.home_of(op.result(0)) {
            return self.tcgen05(b, op, home, &product, &accumulator);
        }
        let sums = match self.kind_of(op) {
            MmaKind::Warpgroup => return self.wgmma(b, op, &product, &accumulator),
            MmaKind::Scalar => self.exact_product(b, &product, &accumulator),
            _ => self.mma_sync(b, &product, &accumulator),
        };
        let shared: Vec<Value> = op.operands().into_iter().filter(|operand| !operand.ty().is_tensor()).collect();
        self.fence_proxies(b, &shared, false);
        Ok(sums)
    }

    pub(super) fn mma_wait(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        if let Some(sums) = self.wait_in_tensor_memory(b, op) {
            return self.define(b, op.result(0), sums);
        }
        let is_running = self.has(|other| other.is_mma() && self.kind_of(other) == MmaKind::Warpgroup)
            && op
                .operands()
                .first()
                .is_none_or(|&accumulator| self.fastest_kind(tile_type(accumulator)) == MmaKind::Warpgroup);
        // `pending` also counts the other products, which the hardware's count does not.
        let is_mixed = self.has(|other| other.is_mma() && self.kind_of(other) != MmaKind::Warpgroup);
        let pending = if is_mixed { 0 } else { int_attr(op, "pending") as i64 };
        if is_running {
            b.op("nvvm.wgmma.wait.group.sync.aligned").attr("group", b.cx.int_attr(b.cx.ty("i64"), pending)).build();
        }
        let Some(&result) = op.results().first() else { return Ok(()) };
        let tile = self.operand(b, op, 0)?;
        let registers = if is_running { pin(b, &tile.registers) } else { tile.registers };
        self.define(b, result, Tile::new(&tile.layout, registers))
    }
}

/// The same values, which LLVM can neither compute later nor use earlier than here. It knows nothing of registers that
/// an instruction still uses after it has been issued.
pub(super) fn pin(b: Builder<'_>, values: &[Value]) -> Vec<Value> {
    let types: Vec<Type> = values.iter().map(|value| value.ty()).collect();
    b.op(Opcode::Pin.name()).operands(values).results(&types).build().results()
}
