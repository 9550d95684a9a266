//! TMA copies, and the tensor maps that a launch builds for them.

use mosaic_abi::artifact::{ParamType, TensorMapInfo};
use mosaic_dialect::{Feature, Opcode, Role};
use mosaic_layout::{COLUMN, ROW};

use super::Lowerer;
use super::shared::View;
use crate::describe::param_types;
use crate::device::params::{TENSOR_MAP, split_count};
use crate::dialect::{ASSERT, HARMLESS};
use crate::ir::{Attr, Builder, Op, Value};
use crate::tiles::int_attr;
use crate::tiles::integers::{is_natural, known_factor};
use crate::{Result, variants};

const MOST_ROWS: usize = 256;
/// A coordinate that lies outside every tensor, with room above it for a tile.
const OUTSIDE: i64 = TensorMapInfo::MAX_EXTENT as i64;

/// How a tile is cut into the boxes that single instructions move.
struct Boxes {
    shape: [usize; 2],
    /// Where each starts, within the part of the tile that this block moves.
    starts: Vec<[usize; 2]>,
}

impl Boxes {
    /// For one of `parts` equal bands of the tile's rows.
    fn of(op: Op, view: &View, parts: usize) -> Result<Self> {
        let ([rows, columns], swizzle) = (view.ty.shape, view.swizzle);
        let (bytes, width) = (columns * swizzle.element, swizzle.pitch / swizzle.element);
        let refuse =
            |why: String, help: &str| Err(op.invalid(format!("TMA cannot move {}: {why}", view.ty)).with_help(help));
        if bytes % swizzle.pitch != 0 || view.align < 128 {
            return refuse(
                "it is not whole panels of its buffer, from a multiple of 128 bytes".into(),
                "slice by rows, or by whole panels",
            );
        }
        if bytes % 16 != 0 || width > 256 {
            return refuse(
                format!("a row is {bytes} bytes"),
                "use a multiple of 16 bytes, and a swizzle for more than 256 columns",
            );
        }
        // Each box starts where the swizzle's pattern does, and at a multiple of 128 bytes.
        let starts_well =
            |height: usize| height == rows || (height * swizzle.pitch).is_multiple_of((8 * swizzle.span).max(128));
        let band = if rows % parts == 0 { rows / parts } else { 0 };
        let Some(height) = (1..=band.min(MOST_ROWS)).rev().find(|&height| band % height == 0 && starts_well(height))
        else {
            return refuse(
                format!("its rows do not make {parts} bands of aligned boxes"),
                &format!("use a multiple of {} rows", 8 * parts),
            );
        };
        let starts =
            (0..columns).step_by(width).flat_map(|column| (0..band).step_by(height).map(move |row| [row, column]));
        Ok(Self { shape: [height, width], starts: starts.collect() })
    }
}

impl<'c> Lowerer<'_, 'c> {
    /// Checks what a TMA op demands on every target. It gives the position of its memref among the kernel's parameters,
    /// and whether TMA can make the copy. The op loses its fallback if launches see to that.
    fn check_copy(&mut self, b: Builder<'c>, op: Op, view: &View) -> Result<(usize, Value)> {
        let ((memref, indices), params) =
            ((op.the(Role::Memref), op.all(Role::Origin)), param_types(self.kernel).len());
        let position =
            self.kernel.body().and_then(|body| body.arguments()[..params].iter().position(|&param| param == memref));
        let Some(position) = position else {
            let error = op.invalid(format!("the memref of `{}` must be a parameter of the kernel", op.name()));
            return Err(error.with_help("take views on the host, or add the view's offsets to the indices"));
        };
        if view.is_remote || indices.len() > 5 {
            return Err(
                op.invalid(format!("`{}` takes a tile of this block, and a memref with at most 5 axes", op.name()))
            );
        }
        let (last, step) = (indices[indices.len() - 1], 16 / view.swizzle.element);
        if op.has_attr("fallback") {
            let (is_aligned, is_store) = (known_factor(last, 12) >= step, op.is(Opcode::TmaStore));
            if is_aligned && variants::assume(self.unit, self.kernel, self.position, position, is_store) {
                op.remove_attr("fallback");
                return Ok((position, b.int("i1", 1)));
            }
            let column = if is_aligned { b.int("i64", 0) } else { b.index_to("i64", last) };
            return Ok((position, suits(b, op, column)));
        }
        let last_stride = memref.ty().strides_and_offset().and_then(|(strides, _)| *strides.last()?);
        if let Some(stride) = last_stride.filter(|&stride| stride != 1) {
            return Err(op.invalid(format!("`{}` needs a memref whose last stride is 1, not {stride}", op.name())));
        }
        if !self.copied_params.contains(&position) {
            self.copied_params.push(position);
        }
        if known_factor(last, 12) >= step {
            return Ok((position, b.int("i1", 1)));
        }
        let message = format!("a TMA copy starts at column {{}}, which is not a multiple of {step}");
        if let Some(column) = last.constant() {
            return Err(op.invalid(message.replace("{}", &column.to_string())));
        }
        let last = b.index_to("i64", last);
        let is_aligned = b.compare("eq", b.rem(last, step), b.int("i64", 0));
        let check = b.op(ASSERT).operands(&[is_aligned, last]).attr("message", b.cx.string_attr(&message));
        // Only TMA's coordinates can be moved out of the way.
        if self.unit.has(Feature::Tma) { check.attr_text(HARMLESS, "unit") } else { check }.build();
        Ok((position, is_aligned))
    }

    /// The hidden parameter that describes the memref at `param`, in boxes of this shape.
    fn tensor_map(&mut self, op: Op, param: usize, rank: usize, boxes: &Boxes, view: &View) -> Value {
        let (b, types) = (self.prologue, param_types(self.kernel));
        let mut info = TensorMapInfo::default();
        (info.param, info.swizzle, info.is_written) = (param, view.swizzle.span, op.is(Opcode::TmaStore));
        info.is_optional = op.has_attr("fallback");
        info.first_scalar = types[..param].iter().map(|&ty| split_count(ty)).sum();
        info.tile = [vec![1; rank], boxes.shape.to_vec()].concat().split_off(2);
        if let Some((_, map)) = self.tensor_maps.iter().find(|(known, _)| *known == info) {
            return *map;
        }
        let body = self.kernel.body().expect("the kernel has a body");
        let map = body.insert_argument(types.len() + self.tensor_maps.len(), b.cx.ty("!llvm.ptr"), b.loc);
        self.tensor_maps.push((info, map));
        b.when(b.compare("eq", self.thread, b.i32(0)), |b| {
            b.op("nvvm.prefetch").operands(&[map]).attr_text("tensormap", "unit").build();
        });
        map
    }

    pub(super) fn finish_tensor_maps(&mut self) {
        let [module, kernel] = self.position;
        let (cx, info) = (self.unit.cx, &mut self.unit.modules[module].kernels[kernel]);
        for &position in &self.copied_params {
            if let ParamType::Tensor(tensor) = &mut info.params[position].ty {
                tensor.align = tensor.align.max(16);
                tensor.strides.last_mut().into_iter().for_each(|stride| *stride = stride.or(Some(1)));
            }
        }
        if self.tensor_maps.is_empty() {
            return;
        }
        let mut types = param_types(self.kernel);
        let mut attrs =
            self.kernel.attr("arg_attrs").and_then(Attr::elements).unwrap_or_else(|| vec![cx.attr("{}"); types.len()]);
        for (map, value) in self.tensor_maps.drain(..) {
            info.tensor_maps.push(map);
            types.push(value.ty());
            attrs.push(cx.attr(&format!("{{{TENSOR_MAP}}}")));
        }
        self.kernel.set_attr("function_type", cx.type_attr(cx.function_type(&types, &[])));
        self.kernel.set_attr("arg_attrs", cx.array_attr(&attrs));
    }

    /// The op's indices as TMA takes them: 32 bits each, the last axis first. One past the end stays so, however large,
    /// and so does a negative one in a store, or one that is not `usable`. The hardware would fault on those.
    fn coordinates(&self, b: Builder<'c>, op: Op, usable: Value) -> Vec<Value> {
        let (memref, indices) = (op.the(Role::Memref), op.all(Role::Origin));
        let lowest = if op.is(Opcode::TmaLoad) { 1 << 20 } else { 0 };
        let (zero, sizes) = (b.int("i64", 0), b.memref_parts(memref).sizes);
        // One coordinate that is outside puts the whole copy there.
        let mut usable =
            Some(sizes.into_iter().fold(usable, |all, it| b.binary("llvm.and", all, b.compare("ne", it, zero))));
        let narrow = |index: Value| {
            let index = b.index_to("i64", index);
            let is_near = b.compare("ult", b.add(index, lowest), b.int("i64", OUTSIDE + lowest as i64));
            let is_near = usable.take().map_or(is_near, |usable| b.binary("llvm.and", usable, is_near));
            b.select(is_near, b.resize(index, b.cx.ty("i32"), "llvm.sext"), b.i32(OUTSIDE))
        };
        indices.into_iter().rev().map(narrow).collect()
    }

    pub(super) fn tma_load(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let (view, scope, barrier) = (self.views[&op.operand(0)].clone(), op.named_scope(), self.barrier(b, op, 1));
        let axis = op.attr("multicast").and_then(Attr::string).and_then(|axis| "xyz".find(&axis));
        let axis = axis.filter(|&axis| self.launch.cluster[axis] > 1);
        let parts = axis.map_or(1, |axis| self.launch.cluster[axis]);
        let (boxes, (param, usable)) = (Boxes::of(op, &view, parts)?, self.check_copy(b, op, &view)?);
        if parts > 1 {
            self.require_cluster(op)?;
        }
        self.check_whole(b, op, None);
        let (mut b, mut usable) = (b, usable);
        if op.has_attr("fallback") {
            let [quick, slow] = b.arms(usable);
            self.load_by_element(slow, op, &view);
            (b, usable) = (quick, quick.int("i1", 1));
        }
        if !self.unit.has(Feature::Tma) {
            self.load_with_threads(b, op, &view, barrier);
            return Ok(());
        }
        let mut first = self.coordinates(b, op, usable);
        let map = self.tensor_map(op, param, first.len(), &boxes, &view);
        let (mut band, mut receivers) = (view.clone(), None);
        if let Some(axis) = axis {
            let (own, stride) = (
                b.register(["cluster.ctaid.x", "cluster.ctaid.y", "cluster.ctaid.z"][axis]),
                self.launch.cluster[..axis].iter().product(),
            );
            let rows = b.mul(own, view.ty.shape[ROW] / parts);
            first[1] = b.binary("llvm.add", first[1], rows);
            band.offset = b.binary("llvm.add", band.offset, b.mul(rows, view.swizzle.pitch));
            let (line, lowest) = (
                (0..parts).map(|part| 1i64 << (part * stride)).sum(),
                b.binary("llvm.sub", b.register("cluster.ctarank"), b.mul(own, stride)),
            );
            receivers = Some(b.resize(b.binary("llvm.shl", b.i32(line), lowest), b.cx.ty("i16"), "llvm.zext"));
        }
        let is_local = receivers.is_none() && self.unit.features().tma_needs_cta_addresses();
        self.as_leader(b, scope, |b| {
            self.fence_after_threads(b, op);
            b.op("nvvm.mbarrier.expect_tx").operands(&[barrier, b.i32(view.ty.bytes() as i64)]).build();
            for at in boxes.starts {
                let mut to = band.start(b, at);
                if !is_local {
                    // A block's own shared memory has the same addresses in the cluster's window.
                    to = b.value("llvm.ptrtoint", &[to], b.cx.ty("i32"));
                    to = b.value("llvm.inttoptr", &[to], b.cx.ty("!llvm.ptr<7>"));
                }
                b.op("nvvm.cp.async.bulk.tensor.shared.cluster.global")
                    .operand_groups(&[
                        &[to],
                        &[map],
                        &moved(b, &first, at),
                        &[barrier],
                        &[],
                        receivers.as_slice(),
                        &[],
                        &[],
                    ])
                    .attr_text("isCTAOnly", if is_local { "true" } else { "false" })
                    .build();
            }
        });
        Ok(())
    }

    pub(super) fn tma_store(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let (view, scope, reduce) =
            (self.views[&op.operand(0)].clone(), op.named_scope(), op.attr("reduce").and_then(Attr::string));
        let (boxes, (param, usable)) = (Boxes::of(op, &view, 1)?, self.check_copy(b, op, &view)?);
        let element = view.ty.element.to_string();
        let can_reduce = match reduce.as_deref() {
            None => true,
            Some("add") => ["i32", "f32", "f16", "bf16"].contains(&element.as_str()),
            Some("min" | "max") => ["i32", "i64", "f16", "bf16"].contains(&element.as_str()),
            Some(_) => ["i32", "i64"].contains(&element.as_str()),
        };
        if !can_reduce {
            return Err(op.unsupported(format!("TMA cannot reduce {element} with \"{}\"", reduce.unwrap_or_default())));
        }
        self.sync(b, scope);
        let is_unsuited = op.has_attr("fallback").then(|| b.compare("eq", usable, b.int("i1", 0)));
        if !self.unit.has(Feature::Tma) {
            let [slow, quick] = b.arms(is_unsuited.unwrap_or_else(|| b.int("i1", 0)));
            is_unsuited.into_iter().for_each(|_| self.store_by_element(slow, op, &view, reduce.as_deref()));
            self.store_with_threads(quick, op, &view, reduce.as_deref());
            return Ok(());
        }
        let first = self.coordinates(b, op, usable);
        let map = self.tensor_map(op, param, first.len(), &boxes, &view);
        // The hardware takes no negative coordinate, so the threads store a tile that starts before its tensor.
        let (indices, zero) = (op.all(Role::Origin), b.int("i64", 0));
        let own = indices.iter().rev().take(2).filter(|&&index| !is_natural(index, 12));
        let tests = own.map(|&index| b.compare("slt", b.index_to("i64", index), zero));
        if let Some(starts_before) = tests.chain(is_unsuited).reduce(|any, test| b.binary("llvm.or", any, test)) {
            b.when(starts_before, |b| self.store_by_element(b, op, &view, reduce.as_deref()));
        }
        self.as_leader(b, scope, |b| {
            self.fence_after_threads(b, op);
            for at in boxes.starts {
                let operands: [&[Value]; 4] = [&[map], &[view.start(b, at)], &moved(b, &first, at), &[]];
                let copy = match &reduce {
                    Some(kind) => b
                        .op("nvvm.cp.async.bulk.tensor.reduce")
                        .operand_groups(&operands)
                        .attr_text("redKind", &format!("#nvvm.tma_redux_kind<{kind}>")),
                    None => b
                        .op("nvvm.cp.async.bulk.tensor.global.shared.cta")
                        .operand_groups(&[&operands[..], &[&[]]].concat()),
                };
                copy.build();
            }
            b.op("nvvm.cp.async.bulk.commit.group").build();
        });
        Ok(())
    }

    pub(super) fn tma_store_wait(&self, b: Builder<'c>, op: Op) {
        if self.unit.has(Feature::Tma) {
            let pending = b.cx.int_attr(b.cx.ty("i32"), int_attr(op, "pending") as i64);
            let wait = b.op("nvvm.cp.async.bulk.wait_group").attr("group", pending);
            if self.plan.proxies.awaiting_writes.contains(&op) || op.has_attr("landed") {
                wait
            } else {
                wait.attr_text("read", "unit")
            }
            .build();
        }
        self.sync(b, op.named_scope());
    }

    /// Orders a copy after the accesses to its global memory that the thread which starts it has made or heard of.
    fn fence_after_threads(&self, b: Builder<'c>, op: Op) {
        if self.plan.proxies.after_threads.contains(&op) {
            b.op("nvvm.fence.proxy").attr_text("kind", "#nvvm.proxy_kind<async.global>").build();
        }
    }
}

/// Whether TMA can take the memref of `op`, from this column. The runtime makes the same test before it builds the map.
fn suits(b: Builder<'_>, op: Op, column: Value) -> Value {
    let (memref, word) = (op.the(Role::Memref), |value: usize| b.int("i64", value as i64));
    let (parts, size) = (b.memref_parts(memref), super::tile::bytes_of(memref.ty().element()));
    let is_whole = |elements: Value| b.compare("eq", b.rem(elements, 16 / size), word(0));
    let (start, last) = (b.to_word(b.advance(parts.data, b.mul(parts.offset, size))), parts.sizes.len() - 1);
    let mut tests = vec![b.compare("eq", b.rem(start, 16), word(0)), is_whole(column)];
    tests.push(b.compare("eq", parts.strides[last], word(1)));
    tests.extend(op.is(Opcode::TmaStore).then(|| is_whole(parts.sizes[last])));
    tests.extend(parts.sizes.iter().map(|&extent| b.compare("ule", extent, word(TensorMapInfo::MAX_EXTENT))));
    for (&stride, &extent) in parts.strides.iter().zip(&parts.sizes).take(last) {
        let is_near =
            b.compare("ult", b.binary("llvm.sub", stride, word(1)), word(TensorMapInfo::STRIDE_LIMIT / size - 1));
        tests.push(b.binary(
            "llvm.or",
            b.binary("llvm.and", is_near, is_whole(stride)),
            b.compare("eq", extent, word(1)),
        ));
    }
    tests.into_iter().fold(b.int("i1", 1), |all, test| b.binary("llvm.and", all, test))
}

/// The coordinates of the box at `at` in the tile.
fn moved(b: Builder<'_>, first: &[Value], at: [usize; 2]) -> Vec<Value> {
    let steps = [at[COLUMN], at[ROW]].into_iter().chain(std::iter::repeat(0));
    first.iter().zip(steps).map(|(&coordinate, step)| b.add(coordinate, step)).collect()
}
