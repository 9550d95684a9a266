//! The tensors of a stretch of host code, each as memory or as a formula over earlier ones.

use std::cell::RefCell;
use std::collections::HashMap;

use super::terms::{Kind, NodeId, Polynomial, Term, Terms};
use crate::ir::{Attr, Builder, Cx, Op, Type, Value};

/// Memory that the GPU can reach.
#[derive(Clone)]
pub(super) struct Memory {
    pub memref: Value,
    pub offset: Term,
    /// `None` for row-major order.
    pub strides: Option<Vec<Term>>,
    /// Whether it is a memref of the program's, which others may overlap.
    pub is_shared: bool,
}

#[derive(Clone)]
pub(super) enum Source {
    Memory(Memory),
    /// The elements of a constant.
    Table(Attr),
    /// The element at the indices `axes`.
    Formula {
        axes: Vec<Term>,
        value: Term,
    },
}

pub(super) struct Node {
    /// The op that it comes from.
    pub op: Op,
    pub shape: Vec<Term>,
    pub element: Type,
    pub source: Source,
    /// Where a formula must be stored, if not in new memory.
    pub destination: Option<Memory>,
}

pub(super) struct Graph<'c> {
    pub terms: Terms<'c>,
    /// Each comes after those that it reads.
    pub nodes: Vec<Node>,
    /// For the temporaries whose contiguous axis is not their last, that axis.
    pub contiguous_axes: HashMap<NodeId, usize>,
    on_host: RefCell<HashMap<Term, Value>>,
}

impl<'c> Graph<'c> {
    pub fn new(cx: &'c Cx) -> Self {
        Self { terms: Terms::new(cx), nodes: Vec::new(), contiguous_axes: HashMap::new(), on_host: RefCell::default() }
    }

    pub fn add(&mut self, op: Op, shape: &[Term], element: Type, source: Source) -> NodeId {
        self.nodes.push(Node { op, shape: shape.to_vec(), element, source, destination: None });
        self.nodes.len() - 1
    }

    pub fn shape(&self, node: NodeId) -> Vec<Term> {
        self.nodes[node].shape.iter().map(|&size| self.terms.resolve(size)).collect()
    }

    pub fn is_formula(&self, node: NodeId) -> bool {
        matches!(self.nodes[node].source, Source::Formula { .. })
    }

    pub fn read(&self, node: NodeId, indices: &[Term]) -> Term {
        let (own, [zero, one]) = (&self.nodes[node], [0, 1].map(|value| self.terms.int(value)));
        let indices = indices.iter().zip(&own.shape).map(|(&index, &size)| if size == one { zero } else { index });
        self.terms.intern(Kind::Read { node, indices: indices.collect(), guard: None }, own.element)
    }

    /// The formula that a [`Kind::Read`] of a formula stands for. Any other term stands for itself.
    pub fn expand(&self, read: Term) -> Term {
        if let Kind::Read { node, indices, guard } = &*self.terms.kind(read)
            && let Source::Formula { axes, value } = &self.nodes[*node].source
        {
            return self.terms.substitution(axes, indices).under(*guard).of(*value);
        }
        read
    }

    /// The memory that it is in or must go to, if that is given.
    pub fn memory(&self, node: NodeId) -> Option<&Memory> {
        match &self.nodes[node].source {
            Source::Memory(memory) => Some(memory),
            _ => self.nodes[node].destination.as_ref(),
        }
    }

    pub fn strides(&self, node: NodeId) -> Vec<Term> {
        let given = self.memory(node).and_then(|memory| memory.strides.clone());
        given.unwrap_or_else(|| {
            let mut shape = self.shape(node);
            let Some(&axis) = self.contiguous_axes.get(&node) else { return self.terms.strides(&shape) };
            shape[axis..].rotate_left(1);
            let mut strides = self.terms.strides(&shape);
            strides[axis..].rotate_right(1);
            strides
        })
    }

    /// How many elements lie from its first one to its last.
    pub fn span(&self, node: NodeId) -> Term {
        let (terms, shape) = (&self.terms, self.shape(node));
        if shape.contains(&terms.int(0)) {
            return terms.int(0);
        }
        let last: Vec<Term> = shape.iter().map(|&size| terms.sub(size, terms.int(1))).collect();
        terms.add(terms.offset(&last, &self.strides(node)), terms.int(1))
    }

    pub fn load(&self, node: NodeId, indices: &[Term], guard: Option<Term>) -> Term {
        let offset = self.terms.offset(indices, &self.strides(node));
        self.terms.intern(Kind::Load { node, offset, guard }, self.nodes[node].element)
    }

    /// Computes a term that is [on the host](Terms::is_on_host). Each call builds after the calls before it.
    pub fn on_host(&self, b: Builder<'_>, term: Term) -> Value {
        if let Some(&known) = self.on_host.borrow().get(&term) {
            return known;
        }
        let value = match &*self.terms.kind(term) {
            Kind::Host { value, .. } => *value,
            Kind::Sum(sum) => self.sum_on_host(b, sum),
            Kind::Quotient(dividend, divisor) => {
                let divisor = b.binary("arith.maxsi", self.on_host(b, *divisor), b.index(1));
                b.binary("arith.floordivsi", self.on_host(b, *dividend), divisor)
            }
            _ => unreachable!("the host computes only sizes and offsets"),
        };
        self.on_host.borrow_mut().insert(term, value);
        value
    }

    fn sum_on_host(&self, b: Builder<'_>, sum: &Polynomial) -> Value {
        let parts = sum.iter().map(|(factors, &coefficient)| {
            factors.iter().fold(b.index(coefficient), |all, &next| b.binary("arith.muli", all, self.on_host(b, next)))
        });
        parts.reduce(|all, next| b.binary("arith.addi", all, next)).unwrap_or_else(|| b.index(0))
    }
}
