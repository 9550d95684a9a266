//! Adds ops on tensors to a graph, and has the host check the sizes that their formulas rely on.

mod body;
mod generic;
mod layouts;
mod reductions;
mod tensor;

use std::collections::HashMap;
use std::rc::Rc;

use mosaic_abi::ErrorKind;

pub(crate) use self::body::captured;
use super::graph::{Graph, Memory, Source};
use super::terms::{CHECK, Kind, NodeId, Operator, Term};
use super::types::{self, DYNAMIC};
use crate::Result;
use crate::dialect::ASSERT;
use crate::ir::{Attr, Builder, Cx, Loc, Op, Type, Value};

/// So no size in bytes overflows.
const MOST_ELEMENTS: f64 = (1u64 << 44) as f64;

/// The names that ops had before they became `linalg.generic`.
pub(super) type Names = HashMap<Loc, &'static str>;

pub(super) fn name_of(names: &Names, op: Op) -> &'static str {
    names.get(&op.loc()).copied().filter(|_| op.name() == "linalg.generic").unwrap_or(op.name())
}

/// Whether the op gives a tensor that costs nothing, which each graph that uses it imports for itself.
pub(super) fn is_given(op: Op) -> bool {
    matches!(op.name(), "tensor.empty" | "arith.constant") && op.result(0).ty().is_tensor()
}

pub(super) struct Importer<'a, 'c> {
    cx: &'c Cx,
    names: &'a Names,
    /// The op that is being imported. Host code goes in front of it.
    op: Op,
    pub graph: Graph<'c>,
    pub nodes: HashMap<Value, NodeId>,
    /// The results that have been imported into this graph, in order.
    pub defined: Vec<Value>,
    /// The host's values that stand for sizes of this graph.
    sizes: HashMap<Value, Term>,
    /// The memory of each tensor from outside this graph.
    pub memrefs: HashMap<Value, Value>,
}

impl<'a, 'c> Importer<'a, 'c> {
    pub fn new(cx: &'c Cx, names: &'a Names, function: Op) -> Self {
        let (nodes, defined, sizes, memrefs) = Default::default();
        Self { cx, names, op: function, graph: Graph::new(cx), nodes, defined, sizes, memrefs }
    }

    pub fn start_anew(&mut self) {
        self.graph = Graph::new(self.cx);
        (self.nodes, self.defined, self.sizes) = Default::default();
    }

    fn b(&self) -> Builder<'c> {
        self.cx.before(self.op)
    }

    fn name(&self) -> &'static str {
        name_of(self.names, self.op)
    }

    fn refuse(&self, why: &str, remedy: &str) -> crate::Error {
        self.op.unsupported(format!("`{}` {why}", self.name())).with_help(remedy)
    }

    /// Imports an op, and gives a node for each result, or for each memref that it writes.
    pub fn import(&mut self, op: Op) -> Result<Vec<NodeId>> {
        self.op = op;
        let nodes = self.nodes_of(op)?;
        for (result, &node) in op.results().into_iter().zip(&nodes) {
            self.bind(result, node)?;
            self.defined.push(result);
        }
        Ok(nodes)
    }

    fn bind(&mut self, value: Value, node: NodeId) -> Result<()> {
        for (size, fixed) in self.graph.shape(node).into_iter().zip(value.ty().shape()) {
            fixed.map_or(Ok(()), |fixed| self.require_equal(size, self.graph.terms.int(fixed)))?;
        }
        if self.graph.shape(node).iter().map(|&size| self.graph.terms.range(size)[0].max(1.0)).product::<f64>()
            > MOST_ELEMENTS
        {
            let message = format!("{} is over the limit of {MOST_ELEMENTS} elements", value.ty());
            return Err(self.op.error(ErrorKind::Limit, message));
        }
        self.nodes.insert(value, node);
        Ok(())
    }

    fn nodes_of(&mut self, op: Op) -> Result<Vec<NodeId>> {
        for ty in op.operands().into_iter().chain(op.results()).map(Value::ty) {
            self.check_type(ty)?;
        }
        match (op.dialect(), op.name()) {
            (_, "linalg.generic") => self.generic(op),
            (_, "linalg.softmax") => Ok(vec![self.softmax(op)?]),
            (_, "arith.constant") => Ok(vec![self.constant(op)]),
            ("arith" | "math" | "complex", _) => self.elementwise(op),
            _ => Ok(vec![self.tensor_op(op)?]),
        }
    }

    fn check_type(&self, ty: Type) -> Result<()> {
        let is_shaped = ty.is_tensor() || ty.is_memref() || ty.is_unranked_memref();
        let remedy = match () {
            () if is_shaped && !types::is_ranked(ty) => "give it a rank; its sizes may stay dynamic",
            () if ty.encoding().is_some() => "use a dense tensor with no encoding",
            () if !types::is_number(if is_shaped { ty.element() } else { ty }) => {
                "elements are integers, floats or complex numbers; make a vector's lanes an axis"
            }
            () => return Ok(()),
        };
        Err(self.refuse(&format!("is not supported on {ty}"), remedy))
    }

    /// The size of a tensor along the axis that `tensor.dim` names.
    pub fn dim(&mut self, op: Op) -> Result<Value> {
        self.op = op;
        let (b, node) = (self.b(), self.node(op.operand(0))?);
        let shape = self.graph.shape(node);
        if let Some(&size) = op.operand(1).constant().and_then(|axis| shape.get(usize::try_from(axis).ok()?)) {
            let value = self.graph.on_host(b, size);
            self.sizes.insert(value, size);
            return Ok(value);
        }
        let axis = self.scalar(op.operand(1))?;
        self.require_inside([axis; 2], self.graph.terms.int(shape.len() as i64), self.graph.terms.int(1))?;
        Ok(shape.into_iter().zip(0..).fold(b.index(0), |other, (size, axis)| {
            let is_it = b.test("eq", op.operand(1), b.index(axis));
            b.value("arith.select", &[is_it, self.graph.on_host(b, size), other], other.ty())
        }))
    }

    fn node(&mut self, value: Value) -> Result<NodeId> {
        if let Some(&node) = self.nodes.get(&value) {
            return Ok(node);
        }
        self.check_type(value.ty())?;
        let node = match (self.memrefs.get(&value), value.definer().filter(|&op| is_given(op))) {
            (Some(&memref), _) => return self.add_memory(self.op, value, memref, false),
            (_, Some(given)) => self.nodes_of(given)?[0],
            _ => {
                return Err(
                    self.refuse("uses a tensor before it is computed", "put blocks in the order in which they run")
                );
            }
        };
        self.bind(value, node).map(|()| node)
    }

    /// Makes `value`, which `op` uses, stand for the contents of `memref`.
    pub fn add_memory(&mut self, op: Op, value: Value, memref: Value, is_shared: bool) -> Result<NodeId> {
        self.op = op;
        self.check_type(memref.ty())?;
        let (b, ty, index) = (self.b(), memref.ty(), self.cx.ty("index"));
        let terms = &self.graph.terms;
        let size = |(size, axis): (Option<i64>, i64)| match size {
            Some(size) => terms.int(size),
            None => terms.host_size(b.value("memref.dim", &[memref, b.index(axis)], index)),
        };
        let shape: Vec<Term> = ty.shape().into_iter().zip(0..).map(size).collect();
        let mut memory = Memory { memref: types::as_stored(b, memref), offset: terms.int(0), strides: None, is_shared };
        if let Some((strides, offset)) = ty.strides_and_offset().filter(|_| !ty.has_identity_layout()) {
            let types = [vec![types::memref(self.cx, &[], ty.element())], vec![index; 1 + 2 * shape.len()]].concat();
            let parts = b.op("memref.extract_strided_metadata").operands(&[memref]).results(&types).build().results();
            let mut number = |fixed: Option<i64>, value: Value| match fixed {
                Some(fixed) => Ok(self.graph.terms.int(fixed)),
                None => self.natural(value, "offset or stride"),
            };
            memory.offset = number(offset, parts[1])?;
            let strides =
                strides.into_iter().zip(&parts[2 + shape.len()..]).map(|(fixed, &value)| number(fixed, value));
            memory.strides = Some(strides.collect::<Result<_>>()?);
        }
        let node = self.graph.add(op, &shape, types::signless(self.cx, value.ty().element()), Source::Memory(memory));
        self.nodes.insert(value, node);
        Ok(node)
    }

    /// A scalar from outside a body: the host's, or one that has stayed on the GPU.
    fn scalar(&mut self, value: Value) -> Result<Term> {
        if self.nodes.contains_key(&value) || self.memrefs.contains_key(&value) {
            return self.node(value).map(|node| self.graph.read(node, &[]));
        }
        let (terms, ty) = (&self.graph.terms, types::signless(self.cx, value.ty()));
        let constant = value.definer().filter(|op| op.name() == "arith.constant").and_then(|op| op.attr("value"));
        Ok(match (constant, self.sizes.get(&value)) {
            (Some(constant), _) => terms.constant(constant, ty),
            (_, Some(&size)) => size,
            _ => terms.intern(Kind::Host { value: self.b().reinterpret(value, ty), is_size: false }, ty),
        })
    }

    fn size(&mut self, value: Value) -> Result<Term> {
        self.natural(value, "size")
    }

    fn natural(&mut self, value: Value, what: &str) -> Result<Term> {
        let term = self.scalar(value)?;
        self.require_natural(term, what)?;
        if !matches!(*self.graph.terms.kind(term), Kind::Host { is_size: false, .. }) {
            return Ok(term);
        }
        let size = self.graph.terms.host_size(value);
        self.sizes.insert(value, size);
        Ok(size)
    }

    /// The numbers of the attribute `name`, with the next of `operands` for each that is dynamic.
    fn mixed(
        &mut self,
        name: &str,
        operands: &[Value],
        import: fn(&mut Self, Value) -> Result<Term>,
    ) -> Result<Vec<Term>> {
        let (numbers, mut operands) = (self.op.attr(name).and_then(Attr::ints).unwrap_or_default(), operands.iter());
        let term = |number: i64| match (number == DYNAMIC).then(|| operands.next()).flatten() {
            Some(&operand) => import(self, operand),
            None => Ok(self.graph.terms.int(number)),
        };
        numbers.into_iter().map(term).collect()
    }

    /// The shape of `ty`, with the next of `sizes` for each that is dynamic.
    fn shape_of(&mut self, ty: Type, sizes: &[Value]) -> Result<Vec<Term>> {
        let mut sizes = sizes.iter();
        let size = |fixed: Option<i64>| match fixed.is_none().then(|| sizes.next()).flatten() {
            Some(&size) => self.size(size),
            None => Ok(self.graph.terms.int(fixed.unwrap_or(0))),
        };
        ty.shape().into_iter().map(size).collect()
    }

    fn formula(&mut self, shape: &[Term], value: impl FnOnce(&mut Self, &[Term]) -> Result<Term>) -> Result<NodeId> {
        let axes = self.graph.terms.axes(shape);
        let value = value(self, &axes)?;
        Ok(self.add_formula(shape, &axes, value))
    }

    fn add_formula(&mut self, shape: &[Term], axes: &[Term], value: Term) -> NodeId {
        let element = self.graph.terms.ty(value);
        self.graph.add(self.op, shape, element, Source::Formula { axes: axes.to_vec(), value })
    }

    /// Has the host check that `slack` is not negative, or fails now. `message` has a `{}` for each of `shown`.
    fn require(&self, slack: Term, message: &str, shown: &[Term]) -> Result<()> {
        let (b, terms, message) = (self.b(), &self.graph.terms, format!("`{}` {message}", self.name()));
        let slack = terms.resolve(slack);
        if terms.range(slack)[0] >= 0.0 || !terms.is_on_host(slack) {
            return Ok(());
        }
        let fixed: Option<Vec<i64>> = shown.iter().map(|&term| terms.fixed(terms.resolve(term))).collect();
        // Under a branch or a loop, the op may never run.
        let always_runs =
            self.op.parent().is_some_and(|outer| outer.name() == "func.func" && outer.body() == Some(self.op.block()));
        if let Some(fixed) = fixed.filter(|_| terms.fixed(slack).is_some() && always_runs) {
            return Err(self
                .op
                .invalid(fixed.iter().fold(message, |text, it| text.replacen("{}", &it.to_string(), 1))));
        }
        let holds = b.test("sge", self.graph.on_host(b, slack), b.index(0));
        let shown: Vec<Value> = shown.iter().map(|&term| b.index_to("i64", self.graph.on_host(b, term))).collect();
        b.op(ASSERT).operands(&[holds]).operands(&shown).attr("message", self.cx.string_attr(&message)).build();
        Ok(())
    }

    fn require_natural(&self, term: Term, what: &str) -> Result<()> {
        self.require(term, &format!("has a negative {what}: {{}}"), &[term])
    }

    fn require_equal(&self, left: Term, right: Term) -> Result<()> {
        let terms = &self.graph.terms;
        let (left, right) = (terms.resolve(left), terms.resolve(right));
        if left != right {
            for slack in [terms.sub(left, right), terms.sub(right, left)] {
                self.require(slack, "needs two sizes to be equal, and they are {} and {}", &[left, right])?;
            }
            terms.equate(left, right);
        }
        Ok(())
    }

    /// Checks that both indices lie on an axis of this size, unless `count` is 0. For those that the GPU computes, it gives
    /// the check, which must guard the access.
    fn require_inside(&self, ends: [Term; 2], size: Term, count: Term) -> Result<Term> {
        let terms = &self.graph.terms;
        // It is 0 for a count of 0, and else 1.
        let any = terms.sub(terms.int(1), terms.quotient(terms.int(1), terms.add(count, terms.int(1))));
        for end in ends {
            for slack in [end, terms.total([size, terms.int(-1), terms.sub(terms.int(0), end)])] {
                if terms.range(terms.resolve(slack))[0] < 0.0 {
                    self.require(terms.mul(any, slack), "reaches index {} of an axis of size {}", &[end, size])?;
                }
            }
        }
        let (on_gpu, has_any) =
            (ends.into_iter().filter(|&end| !terms.is_on_host(end)), terms.compare("slt", terms.int(0), count));
        Ok(terms.all(on_gpu.map(|end| self.check(self.op, end, size, has_any))))
    }

    /// Whether an index of `op` lies on an axis of this size. Where `guard` holds, it must.
    fn check(&self, op: Op, index: Term, size: Term, guard: Term) -> Term {
        let terms = &self.graph.terms;
        if terms.is_always_inside(index, size) {
            return terms.truth(true);
        }
        let message = format!("`{}` reaches index {{}} of an axis of size {{}}", name_of(self.names, op));
        // The line keeps the checks of two ops apart.
        let attrs =
            [("message", message), ("line", op.on_line())].map(|(name, it)| (name.into(), self.cx.string_attr(&it)));
        let operator = Rc::new(Operator { name: CHECK, attrs: attrs.into(), types: vec![self.cx.ty("i1")] });
        terms.note_location(&operator, op.loc());
        terms.apply(&operator, &[terms.is_inside(index, size), guard, index, size], 0)
    }

    /// The element that `op` reads where `guard` holds, with a check of each index.
    fn checked_read(&self, op: Op, node: NodeId, indices: &[Term], guard: Option<Term>) -> Term {
        let (terms, guard) = (&self.graph.terms, self.graph.terms.all(guard));
        let checks =
            indices.iter().zip(self.graph.shape(node)).map(|(&index, size)| self.check(op, index, size, guard));
        terms.under(Some(terms.all([guard].into_iter().chain(checks))), self.graph.read(node, indices))
    }
}
