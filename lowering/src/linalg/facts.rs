//! What computing each tensor of a graph costs, and what kind of work it is.

use std::collections::HashSet;

use super::graph::Graph;
use super::terms::{Kind, NodeId, Term, Terms};

#[derive(Clone, Copy, PartialEq, Default)]
pub(super) enum Work {
    #[default]
    Elementwise,
    Reduction {
        is_short: bool,
    },
    Product,
    Serial,
    Opaque,
}

/// The tensors that an element is computed from, and the ops on the way. Those that are broadcast cost too little to count.
#[derive(Clone, Copy, Default)]
struct Again {
    sources: [Option<NodeId>; 3],
    ops: usize,
}

impl Again {
    const MOST_OPS: usize = 8;

    fn load(node: NodeId) -> Option<Self> {
        Some(Self { sources: [Some(node), None, None], ops: 0 })
    }

    fn and(mut self, other: Self) -> Option<Self> {
        for source in other.sources.into_iter().flatten() {
            *self.sources.iter_mut().find(|own| own.is_none_or(|own| own == source))? = Some(source);
        }
        self.ops += other.ops;
        (self.ops <= Self::MOST_OPS).then_some(self)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Facts {
    pub work: Work,
    pub needs_threads: bool,
    /// Its own arithmetic on data, and its reads.
    pub ops: usize,
    pub reads: usize,
    /// The same, with all the elementwise work that leads to it.
    pub weight: usize,
    pub sources: usize,
    /// What it comes from, by elementwise work.
    pub follows_product: bool,
    pub follows_reduction: bool,
    pub follows_maximum: bool,
    pub follows_softmax: bool,
    /// What computing it again takes, unless that is much.
    again: Option<Again>,
    /// Whether that reads no more bytes than loading it would.
    pub is_worth_repeating: bool,
}

impl Facts {
    pub fn is_free(self) -> bool {
        self.work == Work::Elementwise && self.ops == 0 && self.reads <= 1
    }

    pub fn follows_fold(self) -> bool {
        self.follows_product || self.follows_reduction
    }

    pub fn is_cheap(self) -> bool {
        self.weight <= 6 && self.sources <= 1 && !self.follows_fold()
    }
}

fn fits_tiles(terms: &Terms<'_>, term: Term) -> bool {
    let is_byte_float = |term: Term| matches!(terms.ty(term).to_string().as_str(), "f8E4M3FN" | "f8E5M2");
    let types = ["index", "i1", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"];
    let has_type = types.iter().any(|name| terms.cx.ty(name) == terms.ty(term));
    match &*terms.kind(term) {
        Kind::Apply { operator, operands, .. } => {
            let is_known = !operator.name.starts_with("complex.") && !operator.name.ends_with("powi");
            has_type && is_known && (operator.name == "arith.extf" || !operands.iter().any(|&it| is_byte_float(it)))
        }
        Kind::Read { .. } => has_type || is_byte_float(term),
        _ => has_type,
    }
}

/// Those of each node. `results` will be in memory anyway.
pub(super) fn of_all(graph: &Graph<'_>, results: &HashSet<NodeId>, has_dots: bool) -> Vec<Facts> {
    let mut all: Vec<Facts> = Vec::new();
    for node in 0..graph.nodes.len() {
        let facts = find(graph, &all, has_dots);
        all.push(if results.contains(&node) { Facts { again: Again::load(node), ..facts } } else { facts });
    }
    all
}

fn find(graph: &Graph<'_>, earlier: &[Facts], has_dots: bool) -> Facts {
    let (terms, node, mut facts) = (&graph.terms, earlier.len(), Facts::default());
    if !graph.is_formula(node) {
        return Facts { sources: 1, again: Again::load(node), ..facts };
    }
    let read = graph.read(node, &terms.axes(&graph.shape(node)));
    let (value, mut again) = (graph.expand(read), Some(Again::default()));
    let (mut has_exp, mut is_maximum) = (false, false);
    for term in terms.walk(&[value]) {
        facts.needs_threads |= !fits_tiles(terms, term);
        match &*terms.kind(term) {
            Kind::Apply { operator, operands, .. } if terms.reads(term) => {
                let only_picks = operator.name == "arith.select" && !terms.reads(operands[0]);
                facts.ops += usize::from(!only_picks && !operator.name.starts_with("arith.ext"));
                has_exp |= operator.name == "math.exp";
            }
            &Kind::Read { node, .. } => {
                let input = earlier[node];
                if terms.vars(term).len() == terms.vars(read).len() {
                    again = again.zip(input.again).and_then(|(own, other)| own.and(other));
                }
                facts.reads += 1;
                facts.weight = facts.weight.saturating_add(input.weight);
                facts.sources = facts.sources.saturating_add(input.sources);
                facts.follows_product |= input.follows_product;
                facts.follows_reduction |= input.follows_reduction;
                facts.follows_maximum |= input.follows_maximum;
                facts.follows_softmax |= input.follows_softmax;
            }
            Kind::Opaque { .. } => facts.work = Work::Opaque,
            Kind::Fold(fold) if facts.work != Work::Opaque => {
                let length = terms.fixed(terms.count(&fold.vars)).unwrap_or(i64::MAX);
                let is_product = terms.operands(fold).is_some();
                is_maximum = terms.join(fold).is_some_and(|join| join.is_maximum());
                facts.work = match terms.join(fold).is_some() || terms.competitors(fold).is_some() {
                    _ if is_product && has_dots => Work::Product,
                    true if terms.join(fold).and_then(|it| terms.sides_of(it, fold)).is_none() => {
                        Work::Reduction { is_short: length <= if fold.vars.len() > 1 { 128 } else { 8 } }
                    }
                    _ => Work::Serial,
                };
            }
            _ => {}
        }
    }
    facts.needs_threads |= matches!(facts.work, Work::Serial | Work::Opaque);
    facts.follows_softmax |= has_exp && facts.follows_maximum && facts.follows_product;
    let own = Facts {
        work: facts.work,
        needs_threads: facts.needs_threads,
        ops: facts.ops,
        reads: facts.reads,
        sources: 1,
        again: Again::load(node),
        ..Facts::default()
    };
    match facts.work {
        Work::Elementwise => {
            let bytes = |node: NodeId| graph.nodes[node].element.stored_bytes().unwrap_or(0);
            let again = again.and_then(|own| own.and(Again { ops: facts.ops, ..Again::default() }));
            let is_worth_repeating =
                again.is_some_and(|it| it.sources.into_iter().flatten().map(bytes).sum::<i64>() <= bytes(node));
            // One that is not will be stored if it has several readers.
            let again = again.filter(|_| is_worth_repeating).or(Again::load(node));
            Facts { weight: facts.weight.saturating_add(facts.ops), again, is_worth_repeating, ..facts }
        }
        Work::Product => Facts { follows_product: true, ..own },
        Work::Reduction { is_short } => {
            let work = Work::Reduction { is_short: is_short && !facts.follows_reduction };
            Facts { work, follows_reduction: true, follows_maximum: is_maximum, ..own }
        }
        Work::Serial | Work::Opaque => own,
    }
}
