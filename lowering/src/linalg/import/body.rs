//! The bodies of `linalg.generic`, `tensor.generate` and `tensor.pad`.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::{Importer, is_given};
use crate::Result;
use crate::ir::{Attr, Block, Op, Value};
use crate::linalg::terms::{Kind, Operator, Term};
use crate::linalg::types::{is_number, signless};

/// The values from outside that the regions of `op` use, each once.
pub(crate) fn captured(op: Op) -> Vec<Value> {
    let inside = op.walk();
    let mut seen: HashSet<Value> = inside.iter().chain([&op]).flat_map(|op| op.defined_values()).collect();
    inside.into_iter().flat_map(Op::operands).filter(|&value| seen.insert(value)).collect()
}

fn is_access(op: Op) -> bool {
    matches!(op.name(), "tensor.extract" | "memref.load" | "tensor.dim" | "memref.dim")
}

/// Whether terms can say what the op does.
fn is_plain(op: Op) -> bool {
    let types = || op.operands().into_iter().chain(op.results()).map(Value::ty);
    match op.name() {
        "tensor.dim" | "memref.dim" => op.operand(1).constant().is_some(),
        "linalg.index" | "linalg.yield" | "tensor.yield" | "scf.yield" | "scf.if" | "affine.apply" => true,
        "builtin.unrealized_conversion_cast" => {
            matches!(types().map(|ty| ty.int_width()).collect::<Vec<_>>()[..], [from @ Some(_), to] if from == to)
        }
        _ => {
            is_access(op)
                || is_given(op)
                || matches!(op.dialect(), "arith" | "math" | "complex") && types().all(is_number)
        }
    }
}

/// Whether a thread can run the op as it is written, with no effect but a failed check.
fn is_pure(op: Op) -> bool {
    let is_memory = |value: Value| value.ty().is_tensor() || value.ty().is_memref() || value.ty().is_unranked_memref();
    let dialects = ["arith", "math", "complex", "index", "scf", "affine", "ub", "vector", "builtin"];
    let is_known = dialects.contains(&op.dialect()) && op.name() != "vector.print"
        || matches!(op.name(), "cf.assert" | "linalg.index" | "linalg.yield" | "tensor.yield");
    is_access(op) || is_known && !op.operands().into_iter().chain(op.results()).any(is_memory)
}

impl Importer<'_, '_> {
    /// What the body of the op yields for these arguments. It is used only where `guard` holds.
    pub(super) fn body(&mut self, arguments: &[Term], loops: &[Term], guard: Option<Term>) -> Result<Vec<Term>> {
        let Some(block) = self.op.body() else { return Ok(Vec::new()) };
        let mut known: HashMap<Value, Term> = block.arguments().into_iter().zip(arguments.iter().copied()).collect();
        let ops = self.op.walk();
        for &index in ops.iter().filter(|op| op.name() == "linalg.index") {
            known.extend(
                loops.get(index.attr("dim").and_then(Attr::int).unwrap_or(0) as usize).map(|&it| (index.result(0), it)),
            );
        }
        if ops.iter().all(|&op| is_plain(op)) {
            return self.block(block, &mut known, guard);
        }
        if let Some(&op) = ops.iter().find(|&&op| !is_pure(op) || guard.is_some() && !is_plain(op)) {
            let error = op.unsupported(format!("`{}` is not supported in the body of `{}`", op.name(), self.name()));
            return Err(
                error.with_help("a body computes numbers and reads tensors; write other work as a `gpu.launch`")
            );
        }
        let own = block.arguments().into_iter().chain(ops.iter().flat_map(|op| op.results()));
        let mut inputs: Vec<(Value, Term)> = own
            .filter(|value| !value.users().is_empty())
            .filter_map(|value| Some((value, *known.get(&value)?)))
            .collect();
        for value in captured(self.op) {
            let term = match value.ty().is_tensor() || value.ty().is_memref() {
                true => self
                    .node(value)
                    .map(|node| self.graph.terms.intern(Kind::Whole(node), self.graph.nodes[node].element)),
                false => self.check_type(value.ty()).and_then(|()| self.scalar(value)),
            };
            inputs.push((value, term?));
        }
        let (terms, yielded) = (&self.graph.terms, block.terminator().map(Op::operands).unwrap_or_default());
        let whole = terms.intern(Kind::Opaque { op: self.op, inputs }, self.cx.ty("i1"));
        let part = |(at, value): (usize, &Value)| terms.intern(Kind::Part(whole, at), signless(self.cx, value.ty()));
        Ok(yielded.iter().enumerate().map(part).collect())
    }

    fn block(&mut self, block: Block, known: &mut HashMap<Value, Term>, guard: Option<Term>) -> Result<Vec<Term>> {
        let mut operands = Vec::new();
        for op in block.ops().into_iter().filter(|&op| op.name() != "linalg.index" && !is_given(op)) {
            let scalars = op.operands().into_iter().skip(is_access(op).into());
            operands = scalars
                .map(|it| known.get(&it).map_or_else(|| self.scalar(it), |&own| Ok(own)))
                .collect::<Result<_>>()?;
            let results = self.scalar_op(op, &operands, known, guard)?;
            known.extend(op.results().into_iter().zip(results));
        }
        Ok(operands)
    }

    fn scalar_op(
        &mut self,
        op: Op,
        operands: &[Term],
        known: &mut HashMap<Value, Term>,
        guard: Option<Term>,
    ) -> Result<Vec<Term>> {
        let terms = &self.graph.terms;
        let result = match op.name() {
            _ if op.results().is_empty() => return Ok(Vec::new()),
            "builtin.unrealized_conversion_cast" => Some(operands[0]),
            "arith.constant" => op.attr("value").map(|value| terms.constant(value, op.result(0).ty())),
            "affine.apply" => {
                op.attr("map").and_then(Attr::affine_results).and_then(|map| terms.affine(&map[0], operands))
            }
            "tensor.extract" | "memref.load" => {
                let node = self.node(op.operand(0))?;
                Some(self.checked_read(op, node, operands, guard))
            }
            "tensor.dim" | "memref.dim" => {
                let node = self.node(op.operand(0))?;
                op.operand(1).constant().and_then(|axis| self.graph.shape(node).get(axis as usize).copied())
            }
            "scf.if" => {
                let fails = terms.op("arith.xori", &[operands[0], terms.truth(true)], terms.ty(operands[0]));
                let guards = [operands[0], fails].map(|own| terms.all(guard.into_iter().chain([own])));
                let arms = op.regions().into_iter().filter_map(|arm| arm.first_block()).zip(guards);
                let arms: Vec<Vec<Term>> =
                    arms.map(|(arm, own)| self.block(arm, known, Some(own))).collect::<Result<_>>()?;
                let choose = |(&yes, &no): (&Term, &Term)| self.graph.terms.select(operands[0], yes, no);
                return Ok(arms[0].iter().zip(&arms[1]).map(choose).collect());
            }
            _ => return Ok(self.apply(op, operands).into_iter().map(|term| terms.under(guard, term)).collect()),
        };
        let refusal = || {
            op.unsupported(format!(
                "`{}` has an axis out of range, or a divisor that is not a positive constant",
                op.name()
            ))
        };
        Ok(vec![result.ok_or_else(refusal)?])
    }

    /// The results of an elementwise op for one element.
    pub(super) fn apply(&self, op: Op, operands: &[Term]) -> Vec<Term> {
        let types = op.result_types().into_iter().map(|ty| ty.element()).collect();
        let operator = Rc::new(Operator { name: op.name(), attrs: op.attrs(), types });
        self.graph.terms.note_location(&operator, op.loc());
        (0..operator.types.len()).map(|result| self.graph.terms.apply(&operator, operands, result)).collect()
    }
}
