//! The ops that give elements other indices: reshapes, packs and gathers.

use super::Importer;
use crate::Result;
use crate::ir::{Attr, Op};
use crate::linalg::terms::{NodeId, Term};

fn positions(attr: Option<Attr>) -> Vec<usize> {
    attr.and_then(Attr::ints).unwrap_or_default().into_iter().map(|position| position as usize).collect()
}

fn pick(all: &[Term], positions: &[usize]) -> Vec<Term> {
    positions.iter().map(|&at| all[at]).collect()
}

impl Importer<'_, '_> {
    pub(super) fn reshape(&mut self, op: Op) -> Result<NodeId> {
        let (source, ty) = (self.node(op.operand(0))?, op.result(0).ty());
        let (old, groups) = (self.graph.shape(source), op.attr("reassociation").and_then(Attr::elements));
        let groups: Vec<Vec<usize>> = groups.unwrap_or_default().into_iter().map(|it| positions(Some(it))).collect();
        // Each run of old axes, with the new axes that it becomes.
        let (new, runs): (Vec<Term>, Vec<[Vec<usize>; 2]>) = match op.name() {
            "tensor.collapse_shape" if !groups.is_empty() => (
                groups.iter().map(|group| self.graph.terms.product(&pick(&old, group))).collect(),
                groups.into_iter().enumerate().map(|(axis, group)| [group, vec![axis]]).collect(),
            ),
            "tensor.expand_shape" => (
                self.mixed("static_output_shape", &op.operands()[1..], Self::size)?,
                groups.into_iter().enumerate().map(|(axis, group)| [vec![axis], group]).collect(),
            ),
            _ => {
                let new = if ty.shape().contains(&None) { self.listed_sizes(op)? } else { self.shape_of(ty, &[])? };
                (new, vec![[(0..old.len()).collect(), (0..ty.shape().len()).collect()]])
            }
        };
        let (terms, axes, mut indices) = (&self.graph.terms, self.graph.terms.axes(&new), Vec::new());
        for [from, to] in runs {
            let (from, sizes) = (pick(&old, &from), pick(&new, &to));
            self.require_equal(terms.product(&from), terms.product(&sizes))?;
            indices.extend(terms.indices(terms.offset(&pick(&axes, &to), &terms.strides(&sizes)), &from));
        }
        Ok(self.add_formula(&new, &axes, self.graph.read(source, &indices)))
    }

    /// The sizes that the host gives a `tensor.reshape`.
    fn listed_sizes(&mut self, op: Op) -> Result<Vec<Term>> {
        let constant = op.operand(1).definer().filter(|list| list.name() == "arith.constant");
        if let Some(sizes) = constant.and_then(|list| list.attr("value")?.dense_ints()) {
            let sizes: Vec<Term> = sizes.into_iter().map(|size| self.graph.terms.int(size)).collect();
            return sizes.iter().try_for_each(|&size| self.require_natural(size, "size")).map(|()| sizes);
        }
        let list = op.operand(1).definer().filter(|list| list.name() == "tensor.from_elements");
        let list = list.ok_or_else(|| {
            self.refuse(
                "takes its sizes from a tensor on the GPU",
                "list them with `tensor.from_elements`, or use `tensor.expand_shape`",
            )
        })?;
        let index = self.cx.ty("index");
        list.operands()
            .into_iter()
            .map(|size| self.size(crate::linalg::types::retyped(self.b(), size, index)))
            .collect()
    }

    pub(super) fn gather(&mut self, op: Op) -> Result<NodeId> {
        let (source, table) = (self.node(op.operand(0))?, self.node(op.operand(1))?);
        let (picked, inner, mut shape) =
            (positions(op.attr("gather_dims")), self.graph.shape(source), self.graph.shape(table));
        shape.pop();
        let (outer, keeps_rank) = (shape.len(), op.result(0).ty().shape().len() == shape.len() + inner.len());
        let kept: Vec<usize> = (0..inner.len()).filter(|axis| keeps_rank || !picked.contains(axis)).collect();
        shape
            .extend(kept.iter().map(|axis| if picked.contains(axis) { self.graph.terms.int(1) } else { inner[*axis] }));
        self.formula(&shape, |this, axes| {
            let (terms, index) = (&this.graph.terms, this.cx.ty("index"));
            let mut indices = vec![terms.int(0); inner.len()];
            kept.iter().zip(&axes[outer..]).for_each(|(&axis, &own)| indices[axis] = own);
            for (&axis, at) in picked.iter().zip(0..) {
                let own = this.graph.read(table, &[&axes[..outer], &[terms.int(at)]].concat());
                indices[axis] = if terms.ty(own) == index { own } else { terms.op("arith.index_cast", &[own], index) };
            }
            Ok(this.checked_read(op, source, &indices, None))
        })
    }

    /// `linalg.pack` and `linalg.unpack`.
    pub(super) fn pack(&mut self, op: Op) -> Result<NodeId> {
        let (source, result, is_pack) =
            (self.node(op.operand(0))?, self.node(op.operand(1))?, op.name() == "linalg.pack");
        let padding = if is_pack { self.scalars(&op.operand_groups()[2])? } else { Vec::new() };
        let tiles = self.mixed("static_inner_tiles", &op.operands()[2 + padding.len()..], Self::size)?;
        let [plain, packed] = if is_pack { [source, result] } else { [result, source] }.map(|it| self.graph.shape(it));
        let (tiled, mut order) = (positions(op.attr("inner_dims_pos")), positions(op.attr("outer_dims_perm")));
        order.extend(order.len()..plain.len());
        let (terms, shape) = (&self.graph.terms, self.graph.shape(result));
        let tile_of = |axis: usize| tiled.iter().position(|&own| own == axis).map_or(terms.int(1), |at| tiles[at]);
        tiles.iter().zip(&packed[plain.len()..]).try_for_each(|(&tile, &size)| self.require_equal(tile, size))?;
        for (&axis, &count) in order.iter().zip(&packed) {
            let room = terms.mul(count, tile_of(axis));
            self.require(terms.sub(room, plain[axis]), "has tiles for {} of {} elements", &[room, plain[axis]])?;
        }
        let axes = terms.axes(&shape);
        let value = if is_pack {
            let mut indices = vec![terms.int(0); plain.len()];
            order.iter().zip(&axes).for_each(|(&axis, &own)| indices[axis] = terms.mul(own, tile_of(axis)));
            tiled
                .iter()
                .zip(&axes[plain.len()..])
                .for_each(|(&axis, &own)| indices[axis] = terms.add(indices[axis], own));
            let is_inside =
                terms.all(indices.iter().zip(&plain).map(|(&index, &size)| terms.compare("slt", index, size)));
            let padding = padding.first().copied().unwrap_or_else(|| terms.zero(self.graph.nodes[source].element));
            self.read_or(is_inside, source, &indices, padding)
        } else {
            let outer = |axis: usize| terms.quotient(axes[axis], tile_of(axis));
            let inner = tiled.iter().map(|&axis| terms.sub(axes[axis], terms.mul(outer(axis), tile_of(axis))));
            self.graph.read(source, &order.iter().map(|&axis| outer(axis)).chain(inner).collect::<Vec<_>>())
        };
        Ok(self.add_formula(&shape, &axes, value))
    }
}
