//! The ops that make tensors, or move their elements.

use super::Importer;
use crate::Result;
use crate::ir::{Attr, Op, Value};
use crate::linalg::graph::Source;
use crate::linalg::terms::{NodeId, Term};
use crate::linalg::types::signless;

/// The offsets, the sizes and the strides of a slice.
type Slice = [Vec<Term>; 3];

impl Importer<'_, '_> {
    pub(super) fn constant(&mut self, op: Op) -> NodeId {
        let (terms, ty) = (&self.graph.terms, op.result(0).ty());
        let shape: Vec<Term> = ty.shape().into_iter().map(|size| terms.int(size.unwrap_or(0))).collect();
        let (axes, value) = (terms.axes(&shape), op.attr("value").unwrap_or_else(|| self.cx.attr("unit")));
        let element = match ty.element().width().and_then(|_| value.splat()) {
            Some(splat) => terms.constant(splat, ty.element()),
            None => {
                let table = self.graph.add(op, &shape, ty.element(), Source::Table(value));
                self.graph.read(table, &axes)
            }
        };
        self.graph.add(op, &shape, ty.element(), Source::Formula { axes, value: element })
    }

    pub(super) fn scalars(&mut self, values: &[Value]) -> Result<Vec<Term>> {
        values.iter().map(|&value| self.scalar(value)).collect()
    }

    pub(super) fn tensor_op(&mut self, op: Op) -> Result<NodeId> {
        let (operands, Some(ty)) = (op.operands(), op.result_types().first().copied()) else {
            return Err(self.refuse("is not supported on memrefs", "use it on tensors"));
        };
        let element = signless(self.cx, ty.element());
        match op.name() {
            "bufferization.alloc_tensor" if !op.operand_groups()[1].is_empty() => self.node(op.operand_groups()[1][0]),
            "tensor.empty" | "bufferization.alloc_tensor" => {
                let shape = self.shape_of(ty, &operands)?;
                let (axes, value) = (self.graph.terms.axes(&shape), self.graph.terms.zero(element));
                Ok(self.graph.add(op, &shape, element, Source::Formula { axes, value }))
            }
            "tensor.splat" => {
                self.shape_of(ty, &operands[1..]).and_then(|it| self.formula(&it, |this, _| this.scalar(operands[0])))
            }
            "tensor.generate" => {
                let shape = self.shape_of(ty, &operands)?;
                self.formula(&shape, |this, axes| Ok(this.body(axes, &[], None)?[0]))
            }
            "tensor.from_elements" => {
                let (shape, elements) = (self.shape_of(ty, &[])?, self.scalars(&operands)?);
                self.formula(&shape, |this, axes| {
                    let terms = &this.graph.terms;
                    let position = terms.offset(axes, &terms.strides(&shape));
                    let pick =
                        |other, (own, at)| terms.select(terms.compare("eq", position, terms.int(at)), own, other);
                    Ok(elements.into_iter().zip(0..).fold(terms.zero(element), pick))
                })
            }
            "tensor.cast" | "bufferization.materialize_in_destination" => self.node(operands[0]),
            "tensor.bitcast" | "builtin.unrealized_conversion_cast"
                if ty.is_tensor() && operands.len() == 1 && operands[0].ty().shape() == ty.shape() =>
            {
                let source = self.node(operands[0])?;
                match self.graph.nodes[source].element {
                    own if own == element => Ok(source),
                    _ if op.dialect() == "builtin" => {
                        Err(self.refuse("may change only a tensor's sign", "use a cast of `arith`"))
                    }
                    _ => self.formula(&self.graph.shape(source), |this, axes| {
                        Ok(this.graph.terms.op("arith.bitcast", &[this.graph.read(source, axes)], element))
                    }),
                }
            }
            "tensor.extract" => {
                let (source, indices) = (self.node(operands[0])?, self.scalars(&operands[1..])?);
                let check = self.require_element(source, &indices)?;
                self.formula(&[], |this, _| Ok(this.graph.terms.under(Some(check), this.graph.read(source, &indices))))
            }
            "tensor.insert" => {
                let (value, into, indices) =
                    (self.scalar(operands[0])?, self.node(operands[1])?, self.scalars(&operands[2..])?);
                let check = self.require_element(into, &indices)?;
                self.formula(&self.graph.shape(into), |this, axes| {
                    let terms = &this.graph.terms;
                    let is_it =
                        terms.all(axes.iter().zip(indices).map(|(&axis, index)| terms.compare("eq", axis, index)));
                    Ok(terms.select(terms.all([check, is_it]), value, this.graph.read(into, axes)))
                })
            }
            "tensor.extract_slice" => self.extract_slice(op),
            "tensor.insert_slice" => self.insert_slice(op),
            "tensor.pad" => self.pad(op),
            "tensor.concat" => {
                let parts: Vec<NodeId> = operands.iter().map(|&part| self.node(part)).collect::<Result<_>>()?;
                self.concat(&parts, op.attr("dim").and_then(Attr::int).unwrap_or(0) as usize)
            }
            "tensor.collapse_shape" | "tensor.expand_shape" | "tensor.reshape" => self.reshape(op),
            "tensor.gather" => self.gather(op),
            "linalg.pack" | "linalg.unpack" => self.pack(op),
            _ => Err(self
                .refuse("is not supported on tensors", "write it with `linalg.generic` or the named ops of `linalg`")),
        }
    }

    fn require_element(&self, node: NodeId, indices: &[Term]) -> Result<Term> {
        let (shape, one) = (self.graph.shape(node), self.graph.terms.int(1));
        let checks = indices.iter().zip(shape).map(|(&index, size)| self.require_inside([index; 2], size, one));
        Ok(self.graph.terms.all(checks.collect::<Result<Vec<_>>>()?))
    }

    /// Reads the op's slice of `whole`. With it comes whether `part`, its tensor, has each axis, and the check of what
    /// the GPU computes.
    fn slice(&mut self, groups: &[Vec<Value>], whole: NodeId, part: Value) -> Result<(Slice, Vec<bool>, Term)> {
        let offsets = self.mixed("static_offsets", &groups[0], Self::scalar)?;
        let sizes = self.mixed("static_sizes", &groups[1], Self::size)?;
        let strides = self.mixed("static_strides", &groups[2], Self::scalar)?;
        let (terms, mut checks) = (&self.graph.terms, Vec::new());
        for (axis, size) in self.graph.shape(whole).into_iter().enumerate() {
            let last = terms.add(offsets[axis], terms.mul(terms.sub(sizes[axis], terms.int(1)), strides[axis]));
            checks.push(self.require_inside([offsets[axis], last], size, terms.product(&sizes))?);
        }
        let (written, mut kept) =
            (self.op.attr("static_sizes").and_then(Attr::ints), part.ty().shape().into_iter().peekable());
        let is_kept = |size: i64| kept.next_if(|&own| size != 1 || own == Some(1)).is_some();
        Ok((
            [offsets, sizes, strides],
            written.unwrap_or_default().into_iter().map(is_kept).collect(),
            terms.all(checks),
        ))
    }

    fn extract_slice(&mut self, op: Op) -> Result<NodeId> {
        let source = self.node(op.operand(0))?;
        let ([offsets, sizes, strides], is_kept, check) =
            self.slice(&op.operand_groups()[1..], source, op.result(0))?;
        let (terms, axes) = (&self.graph.terms, self.graph.terms.axes(&sizes));
        let indices: Vec<Term> =
            (0..axes.len()).map(|at| terms.add(offsets[at], terms.mul(axes[at], strides[at]))).collect();
        let value = terms.under(Some(check), self.graph.read(source, &indices));
        Ok(self.add_formula(&only(&sizes, &is_kept), &only(&axes, &is_kept), value))
    }

    fn insert_slice(&mut self, op: Op) -> Result<NodeId> {
        let (part, whole) = (self.node(op.operand(0))?, self.node(op.operand(1))?);
        let ([offsets, sizes, strides], is_kept, check) =
            self.slice(&op.operand_groups()[2..], whole, op.operand(0))?;
        let mut own = only(&sizes, &is_kept).into_iter().zip(self.graph.shape(part));
        own.try_for_each(|(size, own)| self.require_equal(own, size))?;
        for &stride in &strides {
            self.require(
                self.graph.terms.sub(stride, self.graph.terms.int(1)),
                "needs a positive stride, not {}",
                &[stride],
            )?;
        }
        self.formula(&self.graph.shape(whole), |this, axes| {
            let (terms, mut tests, mut indices) = (&this.graph.terms, vec![check], Vec::new());
            for (at, &axis) in axes.iter().enumerate() {
                let distance = terms.sub(axis, offsets[at]);
                let index = terms.quotient(distance, strides[at]);
                tests.extend([
                    terms.is_inside(index, sizes[at]),
                    terms.compare("eq", terms.mul(index, strides[at]), distance),
                ]);
                indices.push(index);
            }
            Ok(this.read_or(terms.all(tests), part, &only(&indices, &is_kept), this.graph.read(whole, axes)))
        })
    }

    pub(super) fn read_or(&self, condition: Term, node: NodeId, indices: &[Term], other: Term) -> Term {
        let terms = &self.graph.terms;
        terms.select(condition, terms.under(Some(condition), self.graph.read(node, indices)), other)
    }

    fn pad(&mut self, op: Op) -> Result<NodeId> {
        let (source, groups) = (self.node(op.operand(0))?, op.operand_groups());
        let low = self.mixed("static_low", &groups[1], Self::scalar)?;
        let high = self.mixed("static_high", &groups[2], Self::scalar)?;
        let inner = self.graph.shape(source);
        let shape: Vec<Term> =
            (0..inner.len()).map(|at| self.graph.terms.total([low[at], inner[at], high[at]])).collect();
        shape.iter().try_for_each(|&size| self.require_natural(size, "size"))?;
        self.formula(&shape, |this, axes| {
            let terms = &this.graph.terms;
            let indices: Vec<Term> = axes.iter().zip(&low).map(|(&axis, &low)| terms.sub(axis, low)).collect();
            let is_inside = terms.all(indices.iter().zip(&inner).map(|(&index, &size)| terms.is_inside(index, size)));
            let is_outside = terms.op("arith.xori", &[is_inside, terms.truth(true)], terms.ty(is_inside));
            let padding = this.body(axes, &[], Some(is_outside))?[0];
            Ok(this.read_or(is_inside, source, &indices, padding))
        })
    }

    /// It joins halves, so that a kernel need not take all the parts.
    fn concat(&mut self, parts: &[NodeId], along: usize) -> Result<NodeId> {
        if let [only] = parts {
            return Ok(*only);
        }
        let (left, right) = parts.split_at(parts.len() / 2);
        let (left, right) = (self.concat(left, along)?, self.concat(right, along)?);
        let (mut shape, other) = (self.graph.shape(left), self.graph.shape(right));
        (0..shape.len())
            .filter(|&axis| axis != along)
            .try_for_each(|axis| self.require_equal(shape[axis], other[axis]))?;
        let middle = shape[along];
        shape[along] = self.graph.terms.add(middle, other[along]);
        self.formula(&shape, |this, axes| {
            let (terms, mut indices) = (&this.graph.terms, axes.to_vec());
            indices[along] = terms.sub(axes[along], middle);
            let later = terms.under(Some(terms.compare("sge", axes[along], middle)), this.graph.read(right, &indices));
            Ok(this.read_or(terms.compare("slt", axes[along], middle), left, axes, later))
        })
    }
}

fn only(all: &[Term], is_kept: &[bool]) -> Vec<Term> {
    all.iter().zip(is_kept).filter(|&(_, &is_kept)| is_kept).map(|(&term, _)| term).collect()
}
