//! Reductions: the type in which they add up, and whether they are split among blocks.

use super::Importer;
use crate::Result;
use crate::ir::{Attr, Op};
use crate::linalg::schedule::MULTIPROCESSORS;
use crate::linalg::terms::{Fold, Join, Kind, NodeId, Term};

/// About as many blocks as fill a large GPU.
const ENOUGH_BLOCKS: i64 = 4 * MULTIPROCESSORS;
/// A division, with casts, reshapes and a dropout around it.
const SOFTMAX_OPS: usize = 8;

impl Importer<'_, '_> {
    /// Adds a fold that carries one value.
    pub(super) fn fold(&mut self, shape: &[Term], axes: &[Term], fold: Fold) -> NodeId {
        match self.graph.terms.join(&fold) {
            Some(join) => self.reduction(shape, axes, &fold.vars, fold.starts[0], join),
            None => self.add_formula(shape, axes, self.graph.terms.result(fold, 0)),
        }
    }

    fn reduction(&mut self, shape: &[Term], axes: &[Term], vars: &[Term], mut start: Term, mut join: Join) -> NodeId {
        let (terms, single) = (&self.graph.terms, self.cx.ty("f32"));
        let ty = terms.ty(start);
        let is_narrow = join.name == "arith.addf" && ty.float_width() == Some(16);
        if is_narrow {
            let widen = |term: Term| terms.op("arith.extf", &[term], single);
            start = widen(start);
            join.element = match terms.operands_of(join.element, &["arith.mulf"]) {
                Some(factors) => terms.op("arith.mulf", &[widen(factors[0]), widen(factors[1])], single),
                None => widen(join.element),
            };
        }
        let total = match self.parts(shape, axes, vars, join.element) {
            Some(parts) => self.in_two_steps(shape, axes, vars, start, join, parts),
            None => terms.reduction(vars, start, join),
        };
        self.add_formula(shape, axes, if is_narrow { self.graph.terms.op("arith.truncf", &[total], ty) } else { total })
    }

    /// The number and the length of the parts of a reduction that has too few results to fill the GPU.
    fn parts(&self, shape: &[Term], axes: &[Term], vars: &[Term], element: Term) -> Option<[Term; 2]> {
        let terms = &self.graph.terms;
        let (results, length) = (terms.fixed(terms.product(shape))?, terms.count(vars));
        let is_reduced = |term: Term| vars.iter().any(|&var| terms.depends(term, var));
        let goes_down = |term: Term| match &*terms.kind(term) {
            Kind::Read { indices, .. } => is_reduced(term) && indices.last().is_some_and(|&last| !is_reduced(last)),
            _ => false,
        };
        let factors = terms.operands_of(element, &["arith.mulf", "arith.muli"]);
        if let Some(sides) = factors.and_then(|factors| terms.sides(&factors, vars)) {
            return self.parts_of_product(axes, vars, &sides).filter(|_| !self.follows_exp(element, SOFTMAX_OPS));
        }
        let is_of_columns = terms.walk(&[element]).into_iter().any(goes_down);
        let (blocks, least) = if is_of_columns { ((results + 255) / 256, 256) } else { (results.max(1), 8192) };
        let count = ENOUGH_BLOCKS / blocks;
        let count = match terms.fixed(length) {
            Some(length) => count.min(length / least),
            None if is_of_columns || results == 1 => count.min(128),
            None => 0,
        };
        let part = terms.mul(terms.pieces(length, terms.int(256 * count.max(1))), terms.int(256));
        let exact = if terms.fixed(length).is_some() { terms.pieces(length, part) } else { terms.int(count) };
        (count >= 4).then_some([exact, part])
    }

    /// The same for a product, whose parts are equal so that its operands need no mask.
    fn parts_of_product(&self, axes: &[Term], vars: &[Term], sides: &[Vec<Term>; 2]) -> Option<[Term; 2]> {
        let (terms, &[var]) = (&self.graph.terms, vars) else { return None };
        let batch: Vec<Term> = axes.iter().copied().filter(|axis| !sides.concat().contains(axis)).collect();
        let [rows, columns] = [0, 1].map(|side| terms.fixed(terms.pieces(terms.count(&sides[side]), terms.int(64))));
        let (tiles, length) = (rows? * columns? * terms.fixed(terms.count(&batch))?, terms.fixed(terms.extent(var))?);
        let most = (2 * MULTIPROCESSORS / tiles.max(1)).min(length / 1024);
        let count = (3..=most).rev().find(|count| length % (64 * count) == 0)?;
        Some([count, length / count].map(|number| terms.int(number)))
    }

    /// Whether an exponential comes at most so many ops before `term`. A product after a softmax may become attention.
    fn follows_exp(&self, term: Term, ops: usize) -> bool {
        let (terms, mut open) = (&self.graph.terms, vec![term]);
        (0..ops).any(|_| {
            let all = terms.walk(&open);
            let is_read = |term: &&Term| matches!(*terms.kind(**term), Kind::Read { .. });
            open = all.iter().filter(is_read).take(16).map(|&read| self.graph.expand(read)).collect();
            all.iter().any(|&term| terms.operands_of(term, &["math.exp"]).is_some())
        })
    }

    fn in_two_steps(
        &mut self,
        shape: &[Term],
        axes: &[Term],
        vars: &[Term],
        start: Term,
        join: Join,
        [count, length]: [Term; 2],
    ) -> Term {
        let (terms, mut taken) = (&self.graph.terms, axes.to_vec());
        let [part, within] = [count, length].map(|extent| terms.fresh(extent, &mut taken));
        let (position, nothing) =
            (terms.add(terms.mul(part, length), within), terms.identity(join.name, terms.ty(start)));
        let is_inside = terms.compare("slt", position, terms.count(vars));
        let indices = terms.indices(position, &terms.extents(vars));
        let element = terms.substitution(vars, &indices).under(Some(is_inside)).of(join.element);
        let partial =
            terms.reduction(&[within], nothing, Join { element: terms.select(is_inside, element, nothing), ..join });
        let axes = [&[part], axes].concat();
        let partials = self.add_formula(&[&[count], shape].concat(), &axes, partial);
        self.graph.terms.reduction(&[part], start, Join { element: self.graph.read(partials, &axes), ..join })
    }

    pub(super) fn softmax(&mut self, op: Op) -> Result<NodeId> {
        let (input, along) =
            (self.node(op.operand(0))?, op.attr("dimension").and_then(Attr::int).unwrap_or(0) as usize);
        let (shape, ty) = (self.graph.shape(input), self.graph.nodes[input].element);
        let output = self.node(op.operand(1))?;
        shape.iter().zip(self.graph.shape(output)).try_for_each(|(&size, own)| self.require_equal(size, own))?;
        if ty.float_width().is_none() || self.graph.nodes[output].element != ty {
            return Err(self.refuse("needs floats of one type", "cast its input first"));
        }
        let axes = self.graph.terms.axes(&shape);
        let across = |all: &[Term]| [&all[..along], &all[along + 1..]].concat();
        let (rows, mut indices) = (across(&axes), axes.clone());
        indices[along] = self.graph.terms.fresh(shape[along], &mut rows.clone());
        // Gives the operands of an op between each element and the reduction of its row.
        let with_total = |this: &mut Self, node: NodeId, name: &'static str, start: f64| {
            let (start, element) = (this.graph.terms.float(ty, start), this.graph.read(node, &indices));
            let total = this.reduction(&across(&shape), &rows, &[indices[along]], start, Join { name, element });
            [this.graph.read(node, &axes), this.graph.read(total, &rows)]
        };
        let operands = with_total(self, input, "arith.maximumf", f64::NEG_INFINITY);
        let weight = self.graph.terms.op("math.exp", &[self.graph.terms.op("arith.subf", &operands, ty)], ty);
        let weights = self.add_formula(&shape, &axes, weight);
        let operands = with_total(self, weights, "arith.addf", 0.0);
        Ok(self.add_formula(&shape, &axes, self.graph.terms.op("arith.divf", &operands, ty)))
    }
}
