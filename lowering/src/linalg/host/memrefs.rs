//! Where tensors meet the program's own memory: `linalg` on memrefs, and copies to and from the host.

use std::iter::successors;

pub(crate) use super::change_owners;
use super::kernels::remark;
pub(crate) use super::launch::temporary;
use super::{Lowering, Owned};
use crate::Result;
use crate::dialect::ASSERT;
use crate::ir::{AffineExpr, Attr, Builder, Op, Type, Value};
use crate::linalg::import::{captured, name_of};
use crate::linalg::types::{self, DYNAMIC};

const VIEWS: &str = "cast subview reinterpret_cast view expand_shape collapse_shape transpose assume_alignment dim";

pub(crate) fn is_view(op: Op) -> bool {
    op.name().strip_prefix("memref.").is_some_and(|own| VIEWS.split(' ').any(|name| name == own))
}

/// The memory that a memref is a view of.
pub(crate) fn root(memref: Value) -> Value {
    successors(Some(memref), |own| own.definer().filter(|&op| is_view(op)).map(|op| op.operand(0)))
        .last()
        .unwrap_or(memref)
}

pub(crate) fn host_touches_memory(function: Op) -> bool {
    let is_address = |it: &Value| it.ty().is_memref() || it.ty().is_unranked_memref() || it.ty().is_pointer();
    function.walk().into_iter().filter(|op| op.ancestors().all(|outer| outer.dialect() != "linalg")).any(|op| {
        let is_ordered =
            is_view(op) || matches!(op.dialect(), "linalg" | "gpu" | "bufferization") || op.name() == "func.return";
        op.name().contains(".call") || !is_ordered && op.operands().iter().any(is_address)
    })
}

/// Whether the op moves a tensor's elements to or from the host's side.
pub(super) fn is_transfer(op: Op) -> bool {
    match op.name() {
        "tensor.extract" | "bufferization.to_tensor" | "bufferization.to_buffer" => true,
        "bufferization.materialize_in_destination" => op.results().is_empty(),
        "tensor.cast" => !types::is_ranked(op.result(0).ty()),
        _ => false,
    }
}

fn dim(b: Builder<'_>, memref: Value, axis: usize) -> Value {
    b.value("memref.dim", &[memref, b.index(axis as i64)], b.cx.ty("index"))
}

/// The type and the dynamic sizes of row-major memory with the same shape.
fn like(b: Builder<'_>, memref: Value) -> (Type, Vec<Value>) {
    let shape = memref.ty().shape();
    let sizes = (0..shape.len()).filter(|&axis| shape[axis].is_none()).map(|axis| dim(b, memref, axis));
    (types::memref(b.cx, &shape, memref.ty().element()), sizes.collect())
}

pub(crate) fn copy(b: Builder<'_>, to: Value, from: Value) {
    let from = types::cast(b, from, if from.ty().shape() == to.ty().shape() { from.ty() } else { like(b, to).0 });
    b.op("gpu.memcpy").operands(&[to, from]).value(b.cx.ty("!gpu.async.token"));
}

pub(crate) fn copy_to_gpu(b: Builder<'_>, memref: Value) -> Value {
    let (ty, sizes) = like(b, memref);
    let staged = temporary(b, ty, &sizes, None);
    copy(b, staged, memref);
    staged
}

pub(crate) fn wait(b: Builder<'_>) {
    b.op("gpu.wait").build();
}

impl Lowering<'_, '_> {
    /// Whether kernels can use the memref as it is.
    fn is_reachable(&self, memref: Value) -> bool {
        let (root, ty) = (root(memref), memref.ty());
        let is_plain = ty.address_space() == Some(0)
            && ty.strides_and_offset().is_some_and(|(all, _)| all.iter().flatten().all(|&it| it >= 0));
        is_plain
            && root
                .definer()
                .map_or(self.is_outermost && root.owner() == self.function.body(), |op| op.name() == "gpu.alloc")
    }

    /// Imports an op that computes tensors or memrefs. A memref may change, so an op that has one runs at once.
    pub(super) fn compute(&mut self, op: Op, owned: &mut Owned) -> Result<()> {
        let mut memrefs: Vec<Value> = op.operands().into_iter().chain(captured(op)).collect();
        memrefs.retain(|it| it.ty().is_memref());
        if memrefs.is_empty() || !matches!(op.dialect(), "linalg" | "tensor") {
            return self.importer.import(op).map(drop);
        }
        self.launch(op, owned)?;
        let (b, name, mut staged) = (self.cx.before(op), name_of(&self.kernels.names, op), Vec::new());
        for &memref in &memrefs {
            if memref.ty().strides_and_offset().is_none() {
                let error = op.unsupported(format!("`{name}` is not supported on {}", memref.ty()));
                return Err(error.with_help("give the memref a strided layout"));
            } else if self.importer.nodes.contains_key(&memref) {
                continue;
            }
            let own = if self.is_reachable(memref) { memref } else { copy_to_gpu(b, memref) };
            staged.extend(Some(own).filter(|&own| own != memref));
            self.importer.add_memory(op, memref, own, true)?;
        }
        if !staged.is_empty() {
            remark(
                self.unit,
                op,
                format!(
                    "this `{name}` works on copies on the GPU, since its memrefs may be the host's; `gpu.alloc` avoids that"
                ),
            );
        }
        let nodes = self.importer.import(op)?;
        self.done.insert(op);
        if op.results().is_empty() {
            let outputs = op.operands().split_off(op.operands().len() - nodes.len());
            if let (&[node], &[output]) = (&nodes[..], &outputs[..])
                && !self.overlaps(op, output, &memrefs)?
                && self.is_reachable(output)
            {
                self.importer.graph.nodes[node].destination =
                    self.importer.graph.memory(self.importer.nodes[&output]).cloned();
            }
            let memory = self.run(b, &nodes.iter().map(|&node| (node, None)).collect())?;
            for (output, &result) in
                outputs.into_iter().zip(&nodes).filter_map(|(output, node)| Some((output, memory.get(node)?)))
            {
                copy(b, types::as_stored(b, output), result);
                staged.push(result);
            }
            self.importer.start_anew();
        } else {
            self.launch(op, owned)?;
        }
        staged.into_iter().for_each(|memref| change_owners(b, memref, -1));
        if self.must_wait || !memrefs.iter().all(|&memref| self.is_reachable(memref)) {
            wait(b);
        }
        Ok(())
    }

    /// Whether the op may read its output's memory at other places than it writes.
    fn overlaps(&self, op: Op, output: Value, memrefs: &[Value]) -> Result<bool> {
        let maps = op.attr("indexing_maps").and_then(Attr::elements).unwrap_or_default();
        // Whether all the memrefs that pass `may_share` are operands that are indexed as the output is.
        let is_in_step = |may_share: &dyn Fn(Value) -> bool, is_alike: &dyn Fn(Value) -> bool| {
            let operands = op.operands().into_iter().zip(&maps);
            let alike = operands.filter(|&(own, map)| may_share(own) && is_alike(own) && Some(map) == maps.last());
            alike.count() == memrefs.iter().filter(|&&own| may_share(own)).count()
        };
        if is_in_step(&|own| root(own) == root(output), &|own| own == output) {
            // The caller may pass one memory as two arguments.
            let is_argument = |own: Value| own.ty().is_memref() && root(own).definer().is_none();
            let is_whole =
                |own: Value| own == output || own == root(own) && output == root(output) && own.ty() == output.ty();
            return Ok(is_argument(output) && !is_in_step(&is_argument, &is_whole));
        }
        let (kinds, axes) =
            (op.attr("iterator_types").and_then(Attr::elements), maps.last().and_then(|map| map.affine_results()));
        let is_scanned = |(at, kind): (usize, &Attr)| {
            kind.case() == "reduction" && axes.iter().flatten().any(|it| *it == AffineExpr::Input(at))
        };
        if kinds.iter().flatten().enumerate().any(is_scanned) {
            let error = op.unsupported(format!(
                "`{}` may read what its earlier iterations write",
                name_of(&self.kernels.names, op)
            ));
            return Err(error.with_help("write the scan as an `scf.for`"));
        }
        Ok(true)
    }

    pub(super) fn transfer(&mut self, op: Op, owned: &mut Owned) -> Result<()> {
        let b = self.cx.before(op);
        let is_ranked = |it: &Value| types::is_ranked(it.ty()) || it.ty().is_index();
        if !op.operands().iter().all(is_ranked) {
            return Err(op.unsupported(format!("`{}` needs an operand with a rank", op.name())));
        }
        let Some(&(_, memref)) = self.memrefs_for(op, owned)?.first() else {
            let own = copy_to_gpu(b, types::as_stored(b, op.operand(0)));
            let own = types::cast(b, own, types::holder(self.cx, op.result(0).ty()));
            self.importer.memrefs.insert(op.result(0), own);
            owned.add(op.result(0), own);
            if self.must_wait {
                wait(b);
            }
            return Ok(());
        };
        match op.name() {
            "tensor.extract" => op.result(0).replace_uses_with(self.read_back(op, memref)),
            "bufferization.materialize_in_destination" => copy(b, types::as_stored(b, op.operand(1)), memref),
            _ => {
                let ((ty, sizes), wanted) = (like(b, memref), op.result(0).ty());
                let shared =
                    b.op("gpu.alloc").operand_groups(&[&[], &sizes, &[]]).attr_text("hostShared", "unit").value(ty);
                copy(b, shared, memref);
                if wanted.is_tensor() {
                    self.importer.memrefs.insert(op.result(0), types::cast(b, shared, types::holder(self.cx, wanted)));
                } else {
                    let own = b.reinterpret(shared, types::memref(self.cx, &ty.shape(), wanted.element()));
                    op.result(0).replace_uses_with(types::cast(b, own, wanted));
                }
            }
        }
        wait(b);
        remark(self.unit, op, format!("the host waits for the GPU at this `{}`", op.name()));
        Ok(())
    }

    /// The element that a `tensor.extract` names, on the host.
    fn read_back(&self, op: Op, memref: Value) -> Value {
        let (b, cx, element) = (self.cx.before(op), self.cx, memref.ty().element());
        let mut offset = b.index(0);
        for (axis, &index) in op.operands()[1..].iter().enumerate() {
            let size = dim(b, memref, axis);
            let [shown, most] = [index, size].map(|number| b.index_to("i64", number));
            let message = cx.string_attr("`tensor.extract` reaches index {} of an axis of size {}");
            b.op(ASSERT).operands(&[b.compare("ult", shown, most), shown, most]).attr("message", message).build();
            offset = b.binary("arith.addi", b.binary("arith.muli", offset, size), index);
        }
        let one = b.op("memref.reinterpret_cast").operand_groups(&[&[memref], &[offset], &[], &[]]);
        let one =
            one.attr("static_offsets", cx.i64_array_attr(&[DYNAMIC])).attr("static_sizes", cx.i64_array_attr(&[1]));
        let one = one.attr("static_strides", cx.i64_array_attr(&[1])).value(types::strided(
            cx,
            &[Some(1)],
            &[Some(1)],
            None,
            element,
        ));
        let top = self.function.body().map_or(b, |body| cx.at_start(body, op.loc()));
        let slot = top.op("memref.alloca").operand_groups(&[&[], &[]]).value(types::memref(cx, &[Some(1)], element));
        b.op("gpu.memcpy").operands(&[slot, one]).build();
        types::retyped(b, b.value("memref.load", &[slot, b.index(0)], element), op.result(0).ty())
    }
}
