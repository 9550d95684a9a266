//! Replaces each tile by the scalars that one thread holds, in one walk over the kernel.

mod atomics;
mod barriers;
mod block_scales;
mod checks;
mod control;
mod convert;
mod copy_rows;
mod elements;
mod elementwise;
mod exact_product;
mod gather;
mod global;
mod int4;
mod launch_control;
mod mask;
mod meeting;
mod mma;
mod mma_sync;
mod portable_copy;
mod rearrange;
mod reduce;
mod report;
mod selection;
mod shared;
mod shared_access;
mod sort;
mod tcgen05;
mod tensor_memory;
mod threads;
mod tile;
mod tma;
mod tree;
mod wgmma;

use std::collections::HashMap;

use mosaic_abi::ErrorKind;
use mosaic_abi::artifact::TensorMapInfo;
use mosaic_dialect::{Opcode, Role};
use mosaic_layout::Layout;

use self::barriers::{Barriers, Meetings};
use self::convert::Scratch;
use self::launch_control::Answers;
use self::mask::{Mask, Span};
use self::shared::View;
use self::tensor_memory::TensorMemory;
use self::tile::{Bounds, Tile};
use super::infer::Plan;
use super::registers::Registers;
use super::{Launch, REMATERIALIZES, flow, is_elementwise, tile_type};
use crate::Result;
use crate::dialect::{POLL, Scope, is_tile_op};
use crate::ir::{Block, Builder, Op, Value};
use crate::unit::Unit;

/// A tile that needs more registers than this in each thread is a mistake, and would take minutes to compile.
const MOST_REGISTERS: usize = 1024;

struct Lowerer<'a, 'c> {
    unit: &'a mut Unit<'c>,
    kernel: Op,
    /// That of its module in the program, and its own in that.
    position: [usize; 2],
    launch: &'a Launch,
    plan: &'a Plan,
    /// Adds to what every thread runs before the kernel's own first op.
    prologue: Builder<'c>,
    /// The thread's number in its block.
    thread: Value,
    /// Its warp's, in a form that the assembler knows all lanes to agree on.
    warp: Value,
    registers: &'a Registers,
    /// Each tile, in every layout that its users need.
    tiles: HashMap<Value, Vec<Tile>>,
    /// For each tile that is a loop's result seen from inside, that result.
    results_of_twins: HashMap<Value, Value>,
    /// The [`flow::targets`] of the terminators whose regions have moved.
    targets: HashMap<Op, Vec<(usize, Value)>>,
    views: HashMap<Value, View>,
    barriers: HashMap<Value, Barriers>,
    /// What stands in for the hardware's counted barriers, if anything must.
    meetings: Option<Meetings>,
    tensor_memory: Option<TensorMemory>,
    answers: Option<Answers>,
    scratch: Option<Scratch>,
    /// The size of each shared buffer, and the op that asked for it.
    buffers: Vec<(usize, Op)>,
    /// The positions of the parameters that TMA ops copy to or from.
    copied_params: Vec<usize>,
    /// The hidden parameters, in order.
    tensor_maps: Vec<(TensorMapInfo, Value)>,
    /// Replaced ops and block arguments, in program order. They go once nothing refers to them.
    dead: Vec<Op>,
    stale_arguments: Vec<(Block, usize)>,
}

pub(super) fn kernel(
    unit: &mut Unit<'_>,
    kernel: Op,
    position: [usize; 2],
    launch: &Launch,
    plan: &Plan,
    registers: &Registers,
) -> Result<()> {
    let (cx, ops) = (unit.cx, kernel.children());
    let Some(body) = kernel.body() else { return Ok(()) };
    let prologue = cx.before(cx.at_start(body, kernel.loc()).op("llvm.mlir.poison").results(&[cx.ty("i1")]).build());
    let thread = prologue.linear_thread(Some(&launch.block));
    let b = prologue;
    let warp = b.shuffle("idx", b.binary("llvm.lshr", thread, b.i32(5)), b.i32(0), b.i32(-1), b.i32(31));
    let (tiles, views, barriers, scratch, buffers, copied_params, tensor_maps, dead, stale_arguments) =
        Default::default();
    let mut lowerer = Lowerer {
        unit,
        kernel,
        position,
        launch,
        plan,
        prologue,
        thread,
        warp,
        registers,
        tiles,
        results_of_twins: HashMap::new(),
        targets: HashMap::new(),
        views,
        barriers,
        meetings: None,
        tensor_memory: None,
        answers: None,
        scratch,
        buffers,
        copied_params,
        tensor_maps,
        dead,
        stale_arguments,
    };
    lowerer.allocate_tensor_memory();
    if lowerer.is_polled() {
        lowerer.prepare_meetings();
    }
    lowerer.lower_all(ops)?;
    lowerer.finish_synchronisation();
    lowerer.finish_shared_memory()?;
    lowerer.finish_tensor_maps();
    for mark in plan.tile_ops.iter().filter(|op| op.is(Opcode::MaskedIndex)) {
        mark.result(0).replace_uses_with(mark.operand(0));
    }
    lowerer.dead.into_iter().rev().for_each(Op::erase);
    for (block, count) in lowerer.stale_arguments {
        block.erase_leading_arguments(count);
    }
    Ok(())
}

impl<'c> Lowerer<'_, 'c> {
    fn warps(&self, scope: Scope) -> usize {
        scope.warps(self.launch.warps)
    }

    /// Whether the kernel has an op that passes `test`. Replaced ops count too, as they are still in place.
    fn has(&self, test: impl Fn(Op) -> bool) -> bool {
        self.plan.tile_ops.iter().any(|&op| test(op))
    }

    fn lower_all(&mut self, ops: Vec<Op>) -> Result<()> {
        ops.into_iter().try_for_each(|op| self.lower(op))
    }

    fn lower(&mut self, op: Op) -> Result<()> {
        let b = self.unit.cx.before(op);
        if op.name() == "gpu.subgroup_id" {
            op.replace_with(&[b.value("arith.index_castui", &[self.warp], b.cx.ty("index"))]);
            return Ok(());
        }
        if self.plan.tensor_memory.forks.contains(&op) {
            b.op(POLL).attr_text("muted", "unit").build();
        }
        if !is_tile_op(op) {
            let blocks: Vec<Block> = op.regions().into_iter().flat_map(|region| region.blocks()).collect();
            return blocks.into_iter().try_for_each(|block| self.lower_all(block.ops()));
        }
        self.dead.push(op);
        for &(at, scope) in self.plan.doubtful.get(&op).into_iter().flatten() {
            self.check_uniform(b, op, at, scope);
        }
        if op.results().first().is_some_and(|result| self.plan.recomputed.contains(result)) {
            return Ok(());
        }
        let thread = self.thread;
        if self.kernel.has_attr(REMATERIALIZES) && self.has_addresses(op) {
            op.set_attr(REMATERIALIZES, b.cx.attr("unit"));
            self.thread = mma::pin(b, &[thread])[0];
        }
        let lowered = match op.opcode() {
            Some(code) => self.lower_tile_op(b, op, code),
            None if flow::is_structured(op) => self.lower_structured(b, op),
            None if is_elementwise(op) => self.lower_elementwise(b, op),
            None if matches!(op.name(), "scf.yield" | "scf.condition") => self.lower_terminator(b, op),
            None => Err(op.unsupported(format!("`{}` cannot take or give a tile", op.name()))),
        };
        self.thread = thread;
        lowered
    }

    /// Whether `op` has addresses of its own in each thread: in global memory, or for a conversion of its result.
    fn has_addresses(&self, op: Op) -> bool {
        let is_converted = |value: &Value| {
            let uses = value.users().into_iter().flat_map(|user| (0..user.operands().len()).map(move |at| (user, at)));
            let mut needed =
                uses.filter(|&(user, at)| user.operand(at) == *value).filter_map(|it| self.plan.needed.get(&it));
            needed.any(|layout| self.plan.made_in.get(value) != Some(layout))
        };
        matches!(
            op.opcode(),
            Some(Opcode::Load | Opcode::LoadIf | Opcode::Store | Opcode::StoreIf | Opcode::SharedStore)
        ) || !flow::is_structured(op) && op.results().iter().any(is_converted)
    }

    fn lower_tile_op(&mut self, b: Builder<'c>, op: Op, code: Opcode) -> Result<()> {
        use Opcode::*;

        let definition = code.definition();
        if let Some(feature) = definition.needs {
            self.unit.require(op, feature, || format!("`{code}`"))?;
        }
        if definition.effects.iter().any(|effect| effect.operand == Role::Memref) {
            self.check_leading_indices(b, op);
        }
        match code {
            Splat | Iota => {
                self.give(b, op, |this, layout| this.recompute(b, op.result(0), layout, &mut HashMap::new()))
            }
            Broadcast => self.give(b, op, |this, layout| Ok(this.operand(b, op, 0)?.broadcast(b, layout))),
            Reduce => self.give(b, op, |this, _| this.reduce(b, op)),
            Scan => self.give(b, op, |this, _| this.scan(b, op)),
            ReduceWith | ScanWith => self.give_all(b, op, |this, _| this.join_with_function(b, op)),
            Sort => self.give_all(b, op, |this, layout| this.sort(b, op, layout)),
            Histogram => self.give(b, op, |this, layout| this.histogram(b, op, layout)),
            Take => self.give(b, op, |this, _| this.take(b, op)),
            Reshape => self.give(b, op, |this, layout| this.reshape(b, op, layout)),
            Concat => self.give(b, op, |this, layout| this.concat(b, op, layout)),
            AssertAll => self.assert_all(b, op),
            Print => self.print(b, op),
            Slice => self.give(b, op, |this, _| Ok(this.operand(b, op, 0)?.slice(b, super::infer::slice_of(op)))),
            Transpose => self.give(b, op, |this, _| Ok(this.operand(b, op, 0)?.transposed())),
            Convert => self.give(b, op, |this, _| this.operand(b, op, 0)),
            OnlyWhere => self.give(b, op, |this, _| this.only_where(b, op)),
            Gather => self.give(b, op, |this, layout| this.gather(b, op, layout)),
            UnpackInt4 => {
                self.give(b, op, |this, layout| Ok(int4::unpack_words(b, &this.operand(b, op, 0)?, layout, op)))
            }
            ToScalar => self.operand(b, op, 0).map(|tile| {
                op.result(0).replace_uses_with(tile::to_element(b, tile.registers[0], op.result(0).ty()));
            }),
            // Its users look for it, so it goes last.
            MaskedIndex => Ok(()),
            Load | LoadInt4 => {
                self.give(b, op, |this, layout| this.apart_from_stores(b, op, |this| Ok(this.load(b, op, layout))))
            }
            LoadElements => {
                self.give(b, op, |this, layout| this.apart_from_stores(b, op, |this| this.load_elements(b, op, layout)))
            }
            LoadIf | LoadRows => {
                self.give(b, op, |this, layout| this.apart_from_stores(b, op, |this| this.load_selected(b, op, layout)))
            }
            Prefetch => {
                self.prefetch(b, op);
                Ok(())
            }
            Store => self.store(b, op),
            StoreIf | StoreRows => self.store_selected(b, op),
            StoreElements => self.store_elements(b, op),
            Atomic | AtomicRows => self.atomic(b, op),
            AtomicElements => self.give(b, op, |this, _| this.atomic_elements(b, op)),
            SharedAlloc | SharedStage | SharedSlice | SharedRemote => self.define_view(b, op),
            SharedLoad => self.give(b, op, |this, layout| {
                let shared = op.the(Role::Shared);
                let tile =
                    this.apart_from_stores(b, op, |this| Ok(this.load_shared(b, &this.views[&shared], layout, [0, 0])));
                this.fence_access(b, op);
                tile
            }),
            LoadStaged => self.give(b, op, |this, layout| {
                let tile = this.load_shared(b, &this.views[&op.the(Role::Shared)], layout, [0, 0]);
                this.fence_access(b, op);
                Ok(tile.with_mask(this.operand(b, op, 0)?.mask))
            }),
            CopyRows => self.copy_rows(b, op),
            SharedStore => self.shared_store(b, op),
            TmaLoad => self.tma_load(b, op),
            TmaStore => self.tma_store(b, op),
            TmaStoreWait => {
                self.tma_store_wait(b, op);
                Ok(())
            }
            Dot => Err(op.invalid(format!("`{code}` is for the pass `mosaic-pipeline`, which has not run"))),
            Mma | MmaScaled => self.give(b, op, |this, _| this.mma(b, op)),
            MmaWait => self.mma_wait(b, op),
            BarrierAlloc => self.barrier_alloc(op),
            BarrierArrive => self.barrier_arrive(b, op),
            BarrierWait => {
                self.barrier_wait(b, op);
                Ok(())
            }
            NextBlock => {
                self.next_block(b, op);
                Ok(())
            }
            Sync | NamedBarrier | SetRegisters => self.lower_role_op(b, op),
            Assert | RegionBegin | RegionEnd | Poll | WgmmaRs | StoreAsync | AddVector | AndOr | Pin => {
                Err(op.invalid(format!("`{code}` cannot take or give a tile")))
            }
        }
    }

    /// The layout in which to make the results of `op`.
    fn result_layout(&self, op: Op) -> Result<Layout> {
        let layout = self.plan.made_in[&op.result(0)].clone();
        check_size(op, op.result(0), &layout).map(|()| layout)
    }

    /// Defines the result of `op` as the tile that `make` gives for its layout.
    fn give(&mut self, b: Builder<'c>, op: Op, make: impl FnOnce(&mut Self, &Layout) -> Result<Tile>) -> Result<()> {
        self.give_all(b, op, |this, layout| Ok(vec![make(this, layout)?]))
    }

    fn give_all(
        &mut self,
        b: Builder<'c>,
        op: Op,
        make: impl FnOnce(&mut Self, &Layout) -> Result<Vec<Tile>>,
    ) -> Result<()> {
        let layout = self.result_layout(op)?;
        let tiles = make(self, &layout)?;
        op.results().into_iter().zip(tiles).try_for_each(|(result, tile)| self.define(b, result, tile))
    }

    /// All the operands of an op that takes only tiles, and the mask of the elements that are present in all.
    fn all_operands(&mut self, b: Builder<'c>, op: Op) -> Result<(Vec<Tile>, Mask)> {
        let tiles = (0..op.operands().len()).map(|at| self.operand(b, op, at)).collect::<Result<Vec<_>>>()?;
        let mask = tiles.iter().fold(Mask::default(), |all, tile| all.intersection(b, &tile.mask));
        Ok((tiles, mask))
    }

    fn lower_elementwise(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let layout = self.result_layout(op)?;
        let mut operands =
            (0..op.operands().len()).map(|at| self.optional_operand(b, op, at)).collect::<Result<Vec<_>>>()?;
        self.shift_comparison(b, op, &mut operands);
        let tiles = self.meet(b, op, &layout, operands)?;
        op.results().into_iter().zip(tiles).try_for_each(|(result, tile)| self.define(b, result, tile))
    }

    /// Has the scope meet around a load of copies that may be [updated in place](crate::tiles::updates).
    fn apart_from_stores(
        &mut self,
        b: Builder<'c>,
        op: Op,
        load: impl FnOnce(&mut Self) -> Result<Tile>,
    ) -> Result<Tile> {
        let scope = tile_type(op.result(0)).scope;
        if self.plan.made_in[&op.result(0)].copy_mask() == 0 || !self.plan.updated.contains(&op) {
            return load(self);
        }
        self.sync(b, scope);
        let tile = load(self);
        self.sync(b, scope);
        tile
    }

    /// Records what `value` has become, and converts it to every layout that its users need.
    fn define(&mut self, b: Builder<'c>, value: Value, mut tile: Tile) -> Result<()> {
        let (read, masks) = (self.plan.masks.read(value), &self.plan.masks);
        tile.mask = tile.mask.along(read);
        if read != [false; 2] && masks.has_unknown_origin(value) {
            tile.mask.spans = read.map(|is_read| is_read.then(|| Span::mixed(b)));
        }
        let mut versions = vec![tile];
        for user in value.users().into_iter().rev() {
            for at in (0..user.operands().len()).filter(|&at| user.operand(at) == value) {
                let needed = &self.plan.needed[&(user, at)];
                if !versions.iter().any(|version| version.layout == *needed) {
                    check_size(user, value, needed)?;
                    self.note_conversion(user, value, &versions[0].layout, needed);
                    versions.push(self.convert(b, &versions[0], needed, tile_type(value).scope));
                }
            }
        }
        self.tiles.insert(value, versions);
        Ok(())
    }

    /// A tile operand, in the layout that `op` needs.
    fn operand(&mut self, b: Builder<'c>, op: Op, at: usize) -> Result<Tile> {
        let (value, layout) = (op.operand(at), &self.plan.needed[&(op, at)]);
        if self.plan.recomputed.contains(&value) {
            check_size(op, value, layout)?;
            return self.recompute(b, value, layout, &mut HashMap::new());
        }
        let version = self.tiles[&value].iter().find(|tile| tile.layout == *layout);
        Ok(version.cloned().expect("`define` made every layout that is needed"))
    }

    /// The elements of a tile that its padding has not added.
    fn real_part(&self, b: Builder<'_>, tile: Value) -> Mask {
        let Some(real) = self.plan.real_shapes.get(&tile) else { return Mask::default() };
        Mask { spans: real.map(|size| Some(Span { bounds: Bounds::first(b, size), ..Span::nowhere(b) })), bits: None }
    }

    /// For each register of `tile`, which stands for `value`, whether it is present and no padding.
    fn counted_in(&self, b: Builder<'_>, value: Value, tile: &Tile) -> Vec<Value> {
        self.present(b, &tile.mask.clone().intersection(b, &self.real_part(b, value)), &tile.layout)
    }

    /// The shape that the program gave to a tile.
    fn real_shape(&self, tile: Value) -> [usize; 2] {
        self.plan.real_shapes.get(&tile).copied().unwrap_or_else(|| tile_type(tile).shape)
    }

    /// Like `operand`, or `None` for a scalar.
    fn optional_operand(&mut self, b: Builder<'c>, op: Op, at: usize) -> Result<Option<Tile>> {
        op.operand(at).ty().is_tensor().then(|| self.operand(b, op, at)).transpose()
    }
}

fn check_size(op: Op, value: Value, layout: &Layout) -> Result<()> {
    let (ty, elements) = (tile_type(value), layout.offsets(0).len() * layout.offsets(1).len());
    if elements <= MOST_REGISTERS {
        return Ok(());
    }
    let message =
        format!("{ty} over a {} is {elements} elements for each thread, and the limit is {MOST_REGISTERS}", ty.scope);
    Err(op
        .error(ErrorKind::Limit, message)
        .with_help("use a smaller tile in a loop, more warps, or sizes with more factors of two"))
}
