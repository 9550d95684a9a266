//! The formula for one element of a tensor, in terms of its indices.
//!
//! Every op on tensors becomes such a formula, and fusing two ops is putting one formula into another. Terms are
//! interned, so equal formulas are one [`Term`], which a kernel computes once.

mod folds;
mod index;
mod simplify;
mod softmax;
mod substitute;

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use rustc_hash::FxHashMap;

pub(super) use self::folds::Join;
pub(super) use self::index::Polynomial;
pub(super) use self::softmax::{Bound, Scores};
use crate::ir::{Attr, Cx, Loc, Op, Type, Value};

/// The position of a tensor in its graph.
pub(super) type NodeId = usize;

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Term(usize);

/// An op on scalars, without its operands.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Operator {
    pub name: &'static str,
    pub attrs: Vec<(String, Attr)>,
    pub types: Vec<Type>,
}

/// A loop nest that carries values. Each step gives the next value from the [carried](Kind::Carried) ones.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Fold {
    /// Outermost first. There is at least one.
    pub vars: Vec<Term>,
    pub starts: Vec<Term>,
    pub steps: Vec<Term>,
}

impl Fold {
    pub fn innermost(&self) -> Term {
        self.vars[self.vars.len() - 1]
    }
}

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Kind {
    /// An index that runs from 0 up to its extent. The number tells those of one extent apart.
    Var {
        extent: Term,
        number: usize,
    },
    /// A scalar of the host code. A size is not negative.
    Host {
        value: Value,
        is_size: bool,
    },
    /// A number of any type but `index`.
    Constant(Attr),
    Sum(Polynomial),
    /// Rounded down. The divisor is a size.
    Quotient(Term, Term),
    Apply {
        operator: Rc<Operator>,
        operands: Vec<Term>,
        result: usize,
    },
    /// An element of another tensor. Where the guard does not hold, the indices and the value may be anything.
    Read {
        node: NodeId,
        indices: Vec<Term>,
        guard: Option<Term>,
    },
    /// An element of a tensor in memory, or zero where the guard does not hold.
    Load {
        node: NodeId,
        offset: Term,
        guard: Option<Term>,
    },
    /// All of a tensor in memory, as an input of an opaque body.
    Whole(NodeId),
    Fold(Fold),
    /// A value that the fold whose innermost variable is `var` carries.
    Carried {
        var: Term,
        number: usize,
    },
    /// The body of `op` as it was written, with a term for each value that it takes.
    Opaque {
        op: Op,
        inputs: Vec<(Value, Term)>,
    },
    /// One result of a fold or of an opaque body.
    Part(Term, usize),
}

impl Kind {
    pub fn children(&self) -> Vec<Term> {
        match self {
            Self::Var { .. } | Self::Host { .. } | Self::Constant(_) | Self::Whole(_) | Self::Carried { .. } => vec![],
            Self::Sum(sum) => sum.keys().flatten().copied().collect(),
            Self::Quotient(dividend, divisor) => vec![*dividend, *divisor],
            Self::Apply { operands, .. } => operands.clone(),
            Self::Read { indices, guard, .. } => indices.iter().chain(guard).copied().collect(),
            Self::Load { offset, guard, .. } => [*offset].into_iter().chain(*guard).collect(),
            Self::Fold(fold) => [&fold.starts[..], &fold.steps].concat(),
            Self::Opaque { inputs, .. } => inputs.iter().map(|&(_, term)| term).collect(),
            Self::Part(whole, _) => vec![*whole],
        }
    }
}

struct Entry {
    kind: Rc<Kind>,
    ty: Type,
    /// Its free variables, in order.
    vars: Rc<[Term]>,
    range: [f64; 2],
    reads: bool,
    carries: bool,
    is_on_host: bool,
}

pub(super) struct Terms<'c> {
    pub cx: &'c Cx,
    entries: RefCell<Vec<Entry>>,
    interned: RefCell<FxHashMap<(Rc<Kind>, Type), Term>>,
    /// The constant indices among those, which are most of what is asked for.
    ints: RefCell<FxHashMap<i64, Term>>,
    /// The host's sizes that have been checked to equal others. Every substitution replaces them.
    equal: RefCell<HashMap<Term, Term>>,
    /// Where each operator was first written.
    locations: RefCell<HashMap<Rc<Operator>, Loc>>,
}

/// The name of an operator that gives its first operand, which says whether an index lies on an axis. A kernel fails where
/// that does not hold and the second does. The others are the index and the size.
pub(super) const CHECK: &str = "check";

/// Whether the op is undefined for some second operands.
pub(super) fn is_division(name: &str) -> bool {
    let divides = |stem: &str| ["divsi", "divui", "remsi", "remui"].iter().any(|end| stem.ends_with(end));
    name.strip_prefix("arith.").is_some_and(divides)
}

impl<'c> Terms<'c> {
    pub fn new(cx: &'c Cx) -> Self {
        let (entries, interned, ints, equal, locations) = Default::default();
        Self { cx, entries, interned, ints, equal, locations }
    }

    pub fn intern(&self, kind: Kind, ty: Type) -> Term {
        let key = (Rc::new(kind), ty);
        if let Some(&known) = self.interned.borrow().get(&key) {
            return known;
        }
        let (kind, term) = (key.0.clone(), Term(self.entries.borrow().len()));
        let children = kind.children();
        let vars = match &*kind {
            Kind::Var { .. } => vec![term],
            Kind::Carried { var, .. } => vec![*var],
            Kind::Fold(fold) => self.vars_of(&[&fold.starts[..], &self.outer_vars(fold)].concat()),
            _ => self.vars_of(&children),
        };
        let reads = matches!(*kind, Kind::Read { .. } | Kind::Load { .. } | Kind::Whole(_) | Kind::Carried { .. })
            || children.iter().any(|&child| self.reads(child));
        let carries = match *kind {
            Kind::Carried { .. } => true,
            Kind::Fold(_) => false,
            _ => children.iter().any(|&child| self.carries(child)),
        };
        let is_on_host = matches!(*kind, Kind::Host { .. } | Kind::Sum(_) | Kind::Quotient(..))
            && children.iter().all(|&child| self.is_on_host(child));
        let range = self.find_range(&kind);
        self.entries.borrow_mut().push(Entry { kind, ty, vars: vars.into(), range, reads, carries, is_on_host });
        self.interned.borrow_mut().insert(key, term);
        term
    }

    pub fn kind(&self, term: Term) -> Rc<Kind> {
        self.entries.borrow()[term.0].kind.clone()
    }

    pub fn ty(&self, term: Term) -> Type {
        self.entries.borrow()[term.0].ty
    }

    pub fn vars(&self, term: Term) -> Rc<[Term]> {
        self.entries.borrow()[term.0].vars.clone()
    }

    pub fn vars_of(&self, terms: &[Term]) -> Vec<Term> {
        let all: BTreeSet<Term> = terms.iter().flat_map(|&term| self.vars(term).to_vec()).collect();
        all.into_iter().collect()
    }

    /// The variables from outside that the steps of `fold` depend on.
    pub fn outer_vars(&self, fold: &Fold) -> Vec<Term> {
        self.vars_of(&fold.steps).into_iter().filter(|var| !fold.vars.contains(var)).collect()
    }

    pub fn depends(&self, term: Term, var: Term) -> bool {
        self.vars(term).contains(&var)
    }

    /// Whether it depends on the elements of any tensor.
    pub fn reads(&self, term: Term) -> bool {
        self.entries.borrow()[term.0].reads
    }

    /// Whether it depends on what a fold around it carries.
    pub fn carries(&self, term: Term) -> bool {
        self.entries.borrow()[term.0].carries
    }

    /// Whether it is a scalar of the host, or index arithmetic on such.
    pub fn is_on_host(&self, term: Term) -> bool {
        self.entries.borrow()[term.0].is_on_host
    }

    /// `roots` and all terms in them, each once.
    pub fn walk(&self, roots: &[Term]) -> Vec<Term> {
        let (mut open, mut seen, mut all) = (roots.to_vec(), HashSet::new(), Vec::new());
        while let Some(term) = open.pop() {
            if seen.insert(term) {
                all.push(term);
                open.extend(self.kind(term).children());
            }
        }
        all
    }

    /// The folds among those.
    pub fn folds(&self, roots: &[Term]) -> Vec<Fold> {
        let fold = |term| if let Kind::Fold(fold) = &*self.kind(term) { Some(fold.clone()) } else { None };
        self.walk(roots).into_iter().filter_map(fold).collect()
    }

    pub fn constant(&self, value: Attr, ty: Type) -> Term {
        value.int().filter(|_| ty.is_index()).map_or_else(|| self.intern(Kind::Constant(value), ty), |it| self.int(it))
    }

    pub fn float(&self, ty: Type, value: f64) -> Term {
        self.constant(self.cx.float_attr(ty, value), ty)
    }

    pub fn zero(&self, ty: Type) -> Term {
        match ty.complex_part() {
            Some(part) => self.op("complex.create", &[self.zero(part); 2], ty),
            None if ty.float_width().is_some() => self.float(ty, 0.0),
            None => self.constant(self.cx.int_attr(ty, 0), ty),
        }
    }

    pub fn truth(&self, holds: bool) -> Term {
        self.constant(self.cx.attr(if holds { "true" } else { "false" }), self.cx.ty("i1"))
    }

    /// An op with one result and no attributes.
    pub fn op(&self, name: &'static str, operands: &[Term], ty: Type) -> Term {
        self.apply(&Rc::new(Operator { name, attrs: Vec::new(), types: vec![ty] }), operands, 0)
    }

    /// A comparison of integers, with its predicate as MLIR spells it.
    pub fn compare(&self, predicate: &str, left: Term, right: Term) -> Term {
        let number = crate::ir::PREDICATES.iter().position(|&own| own == predicate).unwrap_or(0);
        let attrs = vec![("predicate".to_owned(), self.cx.int_attr(self.cx.ty("i64"), number as i64))];
        self.apply(&Rc::new(Operator { name: "arith.cmpi", attrs, types: vec![self.cx.ty("i1")] }), &[left, right], 0)
    }

    pub fn select(&self, condition: Term, yes: Term, no: Term) -> Term {
        self.op("arith.select", &[condition, yes, no], self.ty(yes))
    }

    pub fn all(&self, conditions: impl IntoIterator<Item = Term>) -> Term {
        conditions.into_iter().fold(self.truth(true), |all, next| self.op("arith.andi", &[all, next], self.ty(all)))
    }

    /// The operands of `term`, if it applies one of these ops.
    pub fn operands_of(&self, term: Term, names: &[&str]) -> Option<Vec<Term>> {
        match &*self.kind(term) {
            Kind::Apply { operator, operands, .. } if names.contains(&operator.name) => Some(operands.clone()),
            _ => None,
        }
    }

    pub fn note_location(&self, operator: &Rc<Operator>, loc: Loc) {
        self.locations.borrow_mut().entry(operator.clone()).or_insert(loc);
    }

    pub fn location(&self, operator: &Rc<Operator>) -> Option<Loc> {
        self.locations.borrow().get(operator).copied()
    }

    /// Makes the outermost operation of `term` harmless where `condition` does not hold.
    pub fn under(&self, condition: Option<Term>, term: Term) -> Term {
        let Some(condition) = condition.filter(|&it| it != self.truth(true)) else { return term };
        let ty = self.ty(term);
        match &*self.kind(term) {
            Kind::Read { node, indices, guard } => {
                let guard = Some(self.all([condition].into_iter().chain(*guard)));
                self.intern(Kind::Read { node: *node, indices: indices.clone(), guard }, ty)
            }
            Kind::Apply { operator, operands, result } if is_division(operator.name) && !self.is_safe(operands[1]) => {
                let one = self.constant(self.cx.int_attr(ty, 1), ty);
                self.apply(operator, &[operands[0], self.select(condition, operands[1], one)], *result)
            }
            Kind::Apply { operator, operands, .. } if operator.name == CHECK => {
                self.apply(operator, &[operands[0], self.all([condition, operands[1]]), operands[2], operands[3]], 0)
            }
            _ => term,
        }
    }

    /// Whether any number can be divided by it.
    pub fn is_safe(&self, divisor: Term) -> bool {
        match *self.kind(divisor) {
            Kind::Constant(value) => value.int() > Some(0),
            _ => self.fixed(divisor) > Some(0),
        }
    }
}

impl Operator {
    pub fn predicate(&self) -> Option<usize> {
        usize::try_from(self.attrs.iter().find(|(name, _)| name == "predicate")?.1.int()?).ok()
    }
}
