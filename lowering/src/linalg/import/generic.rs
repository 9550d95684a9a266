//! `linalg.generic`, and the ops of `arith` and `math` on whole tensors.
//!
//! An output's indexing map fixes some loops at each of its elements, and the others are folded. The iterator types are
//! not needed for that.

use super::Importer;
use crate::Result;
use crate::ir::{AffineExpr, Attr, Op, Value};
use crate::linalg::terms::{Fold, Kind, NodeId, Term};

struct Operand {
    value: Value,
    /// `None` for a scalar.
    node: Option<NodeId>,
    map: Vec<AffineExpr>,
}

impl Operand {
    /// The axis whose index is this loop's.
    fn axis_of(&self, of: usize) -> Option<usize> {
        self.map.iter().position(|expr| *expr == AffineExpr::Input(of))
    }
}

impl Importer<'_, '_> {
    pub(super) fn elementwise(&mut self, op: Op) -> Result<Vec<NodeId>> {
        let tensors = op.operands().into_iter().map(|it| it.ty().is_tensor().then(|| self.node(it)).transpose());
        let nodes: Vec<Option<NodeId>> = tensors.collect::<Result<_>>()?;
        let shapes: Vec<Vec<Term>> = nodes.iter().flatten().map(|&node| self.graph.shape(node)).collect();
        let shape = shapes.first().cloned().unwrap_or_default();
        shapes
            .iter()
            .flat_map(|own| own.iter().zip(&shape))
            .try_for_each(|(&own, &size)| self.require_equal(size, own))?;
        let axes = self.graph.terms.axes(&shape);
        let element = |(value, node): (Value, Option<NodeId>)| match node {
            Some(node) => Ok(self.graph.read(node, &axes)),
            None => self.scalar(value),
        };
        let operands: Vec<Term> = op.operands().into_iter().zip(nodes).map(element).collect::<Result<_>>()?;
        Ok(self.apply(op, &operands).into_iter().map(|value| self.add_formula(&shape, &axes, value)).collect())
    }

    pub(super) fn generic(&mut self, op: Op) -> Result<Vec<NodeId>> {
        let (maps, inputs) = (op.attr("indexing_maps").and_then(Attr::elements), op.operand_groups()[0].len());
        let mut operands = Vec::new();
        for (value, map) in op.operands().into_iter().zip(maps.unwrap_or_default()) {
            let node = (value.ty().is_tensor() || value.ty().is_memref()).then(|| self.node(value)).transpose()?;
            operands.push(Operand { value, node, map: map.affine_results().unwrap_or_default() });
        }
        if inputs == operands.len() {
            return Err(self.refuse("has no output", "give it one, or write its effects as a `gpu.launch`"));
        }
        let extents =
            self.extents(&operands, op.attr("iterator_types").and_then(Attr::elements).map_or(0, |it| it.len()))?;
        (inputs..operands.len()).map(|at| self.output(&operands, inputs, at, &extents)).collect()
    }

    fn indices(&self, operand: &Operand, loops: &[Term]) -> Result<Vec<Term>> {
        let indices: Option<Vec<Term>> = operand.map.iter().map(|expr| self.graph.terms.affine(expr, loops)).collect();
        indices
            .ok_or_else(|| self.refuse("has an indexing map that is not affine", "divide only by positive constants"))
    }

    /// How often each loop runs. Every operand is checked against that.
    fn extents(&self, operands: &[Operand], loops: usize) -> Result<Vec<Term>> {
        let (terms, shape) =
            (&self.graph.terms, |it: &Operand| it.node.map(|node| self.graph.shape(node)).unwrap_or_default());
        let extent = |of: usize| operands.iter().find_map(|it| shape(it).get(it.axis_of(of)?).copied());
        let extents: Option<Vec<Term>> = (0..loops).map(extent).collect();
        let extents = extents
            .ok_or_else(|| self.refuse("has a loop that no operand gives a size", "index an axis by it alone"))?;
        let vars = terms.axes(&extents);
        for operand in operands {
            for ((expr, index), size) in operand.map.iter().zip(self.indices(operand, &vars)?).zip(shape(operand)) {
                match (expr, terms.corners(index)) {
                    (AffineExpr::Input(of), _) => self.require_equal(extents[*of], size)?,
                    (_, Some(ends)) => drop(self.require_inside(ends, size, terms.product(&extents))?),
                    _ => {}
                }
            }
        }
        Ok(extents.into_iter().map(|extent| terms.resolve(extent)).collect())
    }

    fn output(&mut self, operands: &[Operand], inputs: usize, at: usize, extents: &[Term]) -> Result<NodeId> {
        let (own, terms) = (&operands[at], &self.graph.terms);
        let shape = own.node.map(|node| self.graph.shape(node)).unwrap_or_default();
        let axes = terms.axes(&shape);
        let (mut taken, mut vars) = (axes.clone(), Vec::new());
        let index = |(of, &extent): (usize, &Term)| match own.axis_of(of) {
            Some(axis) => axes[axis],
            None if extent == terms.int(1) => terms.int(0),
            None => {
                vars.push(terms.fresh(extent, &mut taken));
                vars[vars.len() - 1]
            }
        };
        let loops: Vec<Term> = extents.iter().enumerate().map(index).collect();
        // A map such as `(i, j) -> (i + j)` reaches an element in some iterations only.
        let hits =
            self.indices(own, &loops)?.into_iter().zip(&axes).map(|(index, &axis)| terms.compare("eq", index, axis));
        let (is_hit, stranger) = (terms.all(hits), terms.fresh(terms.int(2), &mut taken));

        let (mut arguments, mut starts, mut together) = (Vec::new(), Vec::new(), Vec::new());
        for (position, operand) in operands.iter().enumerate() {
            let Some(node) = operand.node else {
                arguments.push(self.scalar(operand.value)?);
                continue;
            };
            let (element, terms) = (self.graph.read(node, &self.indices(operand, &loops)?), &self.graph.terms);
            arguments.push(if position >= inputs && operand.map == own.map {
                together.push(position);
                starts.push(self.graph.read(node, &axes));
                let start = starts[starts.len() - 1];
                vars.last().map_or(start, |&var| terms.carried(var, starts.len() - 1, start))
            } else if position < inputs || (0..loops.len()).all(|of| operand.axis_of(of).is_some()) {
                element
            } else {
                terms.carried(stranger, 0, element)
            });
        }
        let yielded = self.body(&arguments, &loops, None)?;
        let terms = &self.graph.terms;
        let steps: Vec<Term> =
            together.iter().map(|&it| terms.select(is_hit, yielded[it - inputs], arguments[it])).collect();
        let number = together.iter().position(|&it| it == at).unwrap_or(0);
        let is_others = |&term: &Term| term != arguments[at] && matches!(*terms.kind(term), Kind::Carried { .. });
        let is_alone = !terms.walk(&[steps[number]]).iter().any(is_others);
        if !is_alone && steps.iter().any(|&step| terms.depends(step, stranger)) {
            let why = "computes one output from the running value of another that has a different indexing map";
            return Err(self.refuse(why, "give them one map, or write the scan as an `scf.for`"));
        }
        let value = match vars.last() {
            None => steps[number],
            Some(&var) if is_alone => {
                let first = terms.carried(var, 0, starts[number]);
                let step = terms.substitution(&[arguments[at]], &[first]).of(steps[number]);
                return Ok(self.fold(&shape, &axes, Fold { vars, starts: vec![starts[number]], steps: vec![step] }));
            }
            Some(_) => terms.result(Fold { vars, starts, steps }, number),
        };
        Ok(self.add_formula(&shape, &axes, value))
    }
}
