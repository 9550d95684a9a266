//! Indices as polynomials of the values that they are computed from, and the bounds of those.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use super::nest::{axes, variables};
use crate::ir::{Op, Value};

/// A larger one is not taken apart.
const MOST_TERMS: usize = 32;

/// The coefficient of each product of atoms, which are in order. No coefficient is zero.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Polynomial(pub BTreeMap<Vec<usize>, i64>);

impl Polynomial {
    fn sum(terms: impl IntoIterator<Item = (Vec<usize>, i64)>) -> Self {
        let mut all = BTreeMap::<_, i64>::new();
        for (mut atoms, factor) in terms {
            atoms.sort_unstable();
            let own = all.entry(atoms).or_default();
            *own = own.saturating_add(factor);
        }
        all.retain(|_, factor| *factor != 0);
        Self(all)
    }

    pub fn number(value: i64) -> Self {
        Self::sum([(Vec::new(), value)])
    }

    pub fn plus(&self, other: &Self) -> Self {
        Self::sum(self.0.clone().into_iter().chain(other.0.clone()))
    }

    pub fn minus(&self, other: &Self) -> Self {
        self.plus(&other.times(&Self::number(-1)))
    }

    pub fn times(&self, other: &Self) -> Self {
        let pairs = self.0.iter().flat_map(|left| other.0.iter().map(move |right| (left, right)));
        Self::sum(pairs.map(|((a, &x), (b, &y))| ([&a[..], b].concat(), x.saturating_mul(y))))
    }

    pub fn fixed(&self) -> Option<i64> {
        self.0.keys().all(Vec::is_empty).then(|| self.0.values().sum())
    }

    pub fn atoms(&self) -> impl Iterator<Item = usize> {
        self.0.keys().flatten().copied()
    }

    /// What multiplies the atom, and the rest.
    pub fn split(&self, atom: usize) -> [Self; 2] {
        let (with, without): (Vec<_>, Vec<_>) =
            self.0.clone().into_iter().partition(|(atoms, _)| atoms.contains(&atom));
        let reduced = with.into_iter().map(|(mut atoms, factor)| {
            atoms.iter().position(|&it| it == atom).map(|at| atoms.remove(at));
            (atoms, factor)
        });
        [Self::sum(reduced), Self::sum(without)]
    }

    /// The sign of a single product. Its atoms are sizes and strides, and are taken to be positive.
    pub fn sign(&self) -> Option<i64> {
        self.0.values().next().filter(|_| self.0.len() == 1).map(|factor| factor.signum())
    }
}

#[derive(Default)]
pub(super) struct Polynomials {
    atoms: RefCell<Vec<Value>>,
    known: RefCell<HashMap<Value, Polynomial>>,
}

impl Polynomials {
    pub fn value(&self, atom: usize) -> Value {
        self.atoms.borrow()[atom]
    }

    pub fn of(&self, value: Value) -> Polynomial {
        if let Some(known) = self.known.borrow().get(&value) {
            return known.clone();
        }
        let parts = value.definer().and_then(|op| {
            let side = |at: usize| self.of(op.operand(at));
            Some(match op.name() {
                "arith.addi" | "index.add" => side(0).plus(&side(1)),
                "arith.subi" | "index.sub" => side(0).minus(&side(1)),
                "arith.muli" | "index.mul" => side(0).times(&side(1)),
                "arith.index_cast" if [value, op.operand(0)].iter().all(|it| it.ty().width() >= Some(32)) => side(0),
                _ => Polynomial::number(value.constant()?),
            })
        });
        let is_small = |it: &Polynomial| it.atoms().count() <= MOST_TERMS;
        let own = parts.filter(is_small).unwrap_or_else(|| {
            self.atoms.borrow_mut().push(value);
            Polynomial::sum([(vec![self.atoms.borrow().len() - 1], 1)])
        });
        self.known.borrow_mut().insert(value, own.clone());
        own
    }

    /// The atom that stands for a loop's variable.
    pub fn atom(&self, variable: Value) -> usize {
        self.of(variable).atoms().next().unwrap_or_default()
    }

    /// A bound from above if `sign` is 1, and from below if it is -1, in which no atom `is_free`.
    pub fn bound(&self, of: &Polynomial, sign: i64, is_free: &dyn Fn(Value) -> bool) -> Option<Polynomial> {
        let mut own = of.clone();
        for _ in 0..4 * MOST_TERMS {
            // The bounds of a value come from those further out, so one that is further in goes first.
            let depth = |atom: &usize| owner(self.value(*atom)).map_or(0, |op| op.ancestors().count());
            let key = |atom: &usize| (depth(atom), self.value(*atom).definer().is_some());
            let Some(atom) = own.atoms().filter(|&atom| is_free(self.value(atom))).max_by_key(key) else {
                return Some(own);
            };
            let [factor, rest] = own.split(atom);
            factor.atoms().all(|it| !is_free(self.value(it))).then_some(())?;
            own = factor.times(&self.limit(self.value(atom), sign * factor.sign()?, is_free)?).plus(&rest);
        }
        None
    }

    fn limit(&self, value: Value, sign: i64, is_free: &dyn Fn(Value) -> bool) -> Option<Polynomial> {
        let Some(op) = value.definer() else {
            let op = owner(value).filter(|op| matches!(op.name(), "scf.for" | "scf.parallel"))?;
            let at = variables(op).iter().position(|&it| it == value)?;
            let [start, end, step] = axes(op).get(at)?.map(|it| self.of(it));
            let last = end.minus(&Polynomial::number(1));
            let slack =
                last.minus(&start).fixed().zip(step.fixed()).and_then(|(length, step)| length.checked_rem(step));
            return Some(if sign > 0 { last.minus(&Polynomial::number(slack.unwrap_or(0))) } else { start });
        };
        match (op.name(), sign) {
            // Either operand will do. In a tile's size, the one that says more is the constant, or else moves with the tile.
            ("arith.minsi", 1) | ("arith.maxsi", -1) => {
                let moves = |it: &Polynomial| {
                    it.atoms().any(|atom| owner(self.value(atom)).is_some_and(|op| op.dialect() == "scf"))
                };
                let sides = [0, 1].map(|at| self.of(op.operand(at)));
                let usable = sides.into_iter().filter(|it| self.bound(it, sign, is_free).is_some());
                usable.max_by_key(|it| (it.fixed().is_some(), moves(it)))
            }
            ("arith.remui", 1) => Some(self.of(op.operand(1)).minus(&Polynomial::number(1))),
            ("arith.remui", _) => Some(Polynomial::default()),
            _ => None,
        }
    }

    /// The most iterations that each axis of a loop can have, where that is a constant.
    pub fn most_iterations(&self, op: Op) -> Vec<Option<i64>> {
        let most = |[start, end, step]: [Value; 3]| {
            let length = self.bound(&self.of(end).minus(&self.of(start)), 1, &|_| true)?.fixed()?.max(0);
            Some(length.unsigned_abs().div_ceil(step.constant()?.max(1).unsigned_abs()) as i64)
        };
        axes(op).into_iter().map(most).collect()
    }
}

/// The op in whose region the value is defined.
fn owner(value: Value) -> Option<Op> {
    value.definer().map_or_else(|| value.owner()?.parent(), Op::parent)
}
