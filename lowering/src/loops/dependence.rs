//! Proves that no iteration of a loop touches an element that another writes, and finds the axis that walks through memory.
//!
//! MLIR promises the first of a parallel loop. Yet the host runs such a loop in order, and so gives the expected answer for
//! one that breaks the promise. That answer must not change.

use std::collections::{HashMap, HashSet};

use super::Tried;
use super::accesses::{Access, SourceAxis, source_of};
use super::nest::{axes, is_inside, variables};
use super::polynomials::{Polynomial, Polynomials};
use crate::ir::{Op, Value};
use crate::linalg::memrefs::root;

/// The elements that an access reaches in one iteration.
#[derive(PartialEq)]
struct Footprint {
    base: Value,
    /// The least and the greatest index along each axis of `base`.
    axes: Vec<Option<[Polynomial; 2]>>,
}

struct Loop {
    op: Op,
    polynomials: Polynomials,
}

/// Fails unless the iterations are independent. If `allows_scatter`, elements that are only written, at indices that are no
/// polynomials, count as different.
pub(super) fn check(op: Op, allows_scatter: bool) -> Tried<()> {
    let this = Loop { op, polynomials: Polynomials::default() };
    let is_private =
        |it: Value| it.definer().is_some_and(|op| op.name().starts_with("memref.alloc")) && is_inside(it, op);
    let mut accesses = Access::all_in(op);
    accesses.retain(|access| !is_private(root(access.memref)));
    let footprints: Vec<Footprint> = accesses.iter().map(|access| this.footprint(access)).collect();
    let is_known = |it: Value| it.definer().is_some_and(|op| op.name().ends_with("alloc")) || !is_inside(it, op);
    let mut proven = Vec::new();
    for (write, written) in accesses.iter().zip(&footprints).filter(|(access, _)| access.writes) {
        let (memory, own) = (root(write.memref), |it: &Access| root(it.memref));
        let others = accesses
            .iter()
            .zip(&footprints)
            .filter(|(it, _)| own(it) == memory || !is_known(own(it)) || !is_known(memory));
        for (other, reached) in others {
            if write.is_atomic() && other.is_atomic() || proven.contains(&(written, reached)) {
                continue;
            } else if this.are_apart(written, reached) {
                proven.push((written, reached));
            } else if !(this.take_apart(write, other)
                || allows_scatter && other.op == write.op && this.is_harmless(write, written))
            {
                let what = |it: &Access| format!("`{}`{}", it.op.name(), it.op.on_line());
                return Err(format!(
                    "one iteration's {} may reach what another's {} writes; if none does, give the loop a `mapping`",
                    what(other),
                    what(write)
                ));
            }
        }
    }
    Ok(())
}

/// The axes of a loop, with that last which most accesses are contiguous in.
pub(super) fn coalescing_order(op: Op) -> Vec<usize> {
    let scores = contiguity(op, op);
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by_key(|&axis| scores[axis]);
    order
}

/// For each axis of the loop `op`, a score of how many accesses in `within` are contiguous along it.
pub(super) fn contiguity(op: Op, within: Op) -> Vec<usize> {
    let (this, accesses) = (Loop { op, polynomials: Polynomials::default() }, Access::all_in(within));
    let mut scores = vec![0; variables(op).len()];
    for access in &accesses {
        let Footprint { base, axes: reached } = this.footprint(access);
        let strides = base.ty().strides_and_offset().unwrap_or_default().0;
        let inner = strides.iter().rposition(|&stride| stride == Some(1)).or(strides.len().checked_sub(1));
        let Some([first, _]) = inner.and_then(|inner| reached.get(inner)?.as_ref()) else { continue };
        for ((variable, [.., step]), score) in variables(op).into_iter().zip(axes(op)).zip(&mut scores) {
            let pace = first.split(this.polynomials.atom(variable))[0].times(&this.polynomials.of(step)).fixed();
            let weight = match pace.map(i64::unsigned_abs) {
                Some(1) => 2,
                Some(2..=8) => 1,
                _ => 0,
            };
            *score += weight * if access.writes { 3 } else { 2 };
        }
    }
    scores
}

/// The values that are computed from this one.
fn followers(value: Value) -> HashSet<Value> {
    let (mut open, mut seen) = (vec![value], HashSet::new());
    while let Some(next) = open.pop() {
        for user in seen.insert(next).then(|| next.users()).into_iter().flatten() {
            let is_exit = user.next().is_none();
            open.extend(user.parent().filter(|_| is_exit).unwrap_or(user).defined_values());
        }
    }
    seen
}

impl Loop {
    fn footprint(&self, access: &Access) -> Footprint {
        let (all, mut base) = (&self.polynomials, access.memref);
        let ends = |(&index, extent): (&Value, &i64)| {
            Some([all.of(index), all.of(index).plus(&Polynomial::number(extent - 1))])
        };
        let mut axes: Vec<Option<[Polynomial; 2]>> = match &access.indices {
            Some(indices) => indices.iter().zip(&access.extents).map(ends).collect(),
            None => vec![None; access.extents.len()],
        };
        while let Some((source, own)) = source_of(base) {
            let moved = |axis: SourceAxis| {
                let [offset, stride] =
                    [axis.offset, axis.stride].map(|it| it.map_or_else(|it| all.of(it), Polynomial::number));
                let ends = axis
                    .own
                    .map_or(Some(Default::default()), |own| axes[own].clone().filter(|_| stride.sign() == Some(1)))?;
                Some(ends.map(|end| end.times(&stride).plus(&offset)))
            };
            (base, axes) = (source, own.into_iter().map(moved).collect());
        }
        let is_free = |it: Value| is_inside(it, self.op) && !variables(self.op).contains(&it);
        let bounds = |ends: Option<[Polynomial; 2]>| {
            let [first, last] = ends.filter(|_| !is_inside(base, self.op))?;
            Some([all.bound(&first, -1, &is_free)?, all.bound(&last, 1, &is_free)?])
        };
        Footprint { base, axes: axes.into_iter().map(bounds).collect() }
    }

    /// Whether the two share no element, unless they are of one iteration.
    fn are_apart(&self, one: &Footprint, other: &Footprint) -> bool {
        let all = &self.polynomials;
        let pairs = one.axes.iter().zip(&other.axes).filter(|_| one.base == other.base);
        let pairs: Vec<[&[Polynomial; 2]; 2]> = pairs.filter_map(|(a, b)| Some([a.as_ref()?, b.as_ref()?])).collect();
        // The variables that may differ between two iterations that meet.
        let mut free: HashMap<Value, Value> = variables(self.op)
            .into_iter()
            .zip(axes(self.op))
            .zip(all.most_iterations(self.op))
            .filter(|(_, most)| most.is_none_or(|most| most > 1))
            .map(|((variable, [.., step]), _)| (variable, step))
            .collect();
        while !free.is_empty() {
            // The most by which an index of `high` can exceed one of `low`.
            let excess = |high: &Polynomial, low: &Polynomial| {
                let is_free =
                    |it: Value| free.contains_key(&it) || is_inside(it, self.op) && !variables(self.op).contains(&it);
                Some(all.bound(high, 1, &is_free)?.minus(&all.bound(low, -1, &is_free)?))
            };
            let both_ways = |[a, b]: [&[Polynomial; 2]; 2]| [excess(&a[1], &b[0]), excess(&b[1], &a[0])];
            if pairs.iter().flat_map(|&pair| both_ways(pair)).flatten().any(|it| it.fixed().is_some_and(|it| it < 0)) {
                return true;
            }
            // One step of such a variable moves an index further than all else can.
            let decides = |variable: Value, step: Value, pair: [&[Polynomial; 2]; 2]| {
                let parts = pair.map(|ends| ends.clone().map(|end| end.split(all.atom(variable))));
                let factor = &parts[0][0][0];
                let is_steady = factor.atoms().all(|atom| !is_inside(all.value(atom), self.op));
                let sign = factor.sign().filter(|_| is_steady && parts.iter().flatten().all(|it| it[0] == *factor))?;
                let pace = factor.times(&Polynomial::number(sign)).times(&all.of(step));
                let [a, b] = parts.clone().map(|ends| ends.map(|[_, rest]| rest));
                let is_less =
                    |it: Polynomial| it.fixed().is_some_and(|it| it <= 0) || pace.minus(&it).fixed() > Some(0);
                both_ways([&a, &b]).into_iter().all(|excess| excess.is_some_and(is_less)).then_some(())
            };
            let is_decided =
                |(variable, step): &(&Value, &Value)| pairs.iter().any(|&it| decides(**variable, **step, it).is_some());
            let Some((&variable, _)) = free.iter().find(is_decided) else { return false };
            free.remove(&variable);
        }
        true
    }

    /// Whether both are at one element, whose indices are the loop's variables, cut into quotients and remainders.
    fn take_apart(&self, one: &Access, other: &Access) -> bool {
        let is_single = |it: &Access| it.extents.iter().all(|&extent| extent == 1);
        let is_same = one.memref == other.memref && one.indices == other.indices && !is_inside(one.memref, self.op);
        let indices = one.indices.as_deref().filter(|_| is_same && is_single(one) && is_single(other));
        indices.is_some_and(|indices| variables(self.op).into_iter().all(|it| self.follows_from(it, indices)))
    }

    fn follows_from(&self, value: Value, indices: &[Value]) -> bool {
        let users = || value.users().into_iter();
        let divisors = |stem: &'static str| {
            let divides =
                move |op: &Op| op.name().contains(stem) && !op.name().contains("ceil") && op.operand(0) == value;
            let parts = users().filter(divides).filter(|op| self.follows_from(op.result(0), indices));
            parts.map(|op| op.operand(1)).filter(|&it| !is_inside(it, self.op))
        };
        // A remainder that is made positive is selected where it is so already.
        let is_made_positive = |op: Op| {
            let is_negative = op.operand(0).definer().is_some_and(|test| test.operands().first() == Some(&value));
            op.name() == "arith.select"
                && is_negative
                && op.operand(2) == value
                && self.follows_from(op.result(0), indices)
        };
        indices.contains(&value)
            || divisors("div").any(|divisor| divisors(".rem").any(|other| other == divisor))
            || value.definer().is_some_and(|op| op.name() == "arith.remsi") && users().any(is_made_positive)
    }

    /// Whether a store that may meet itself stores the same each time, or scatters.
    fn is_harmless(&self, store: &Access, footprint: &Footprint) -> bool {
        let stored =
            store.op.operands().into_iter().find(|it| !it.ty().is_memref() && store.op.name() == "memref.store");
        let moves_with = |variable: Value| {
            let followers = followers(variable);
            store.indices.iter().flatten().chain([&store.memref]).any(|it| followers.contains(it))
                || store.indices.is_none()
        };
        // Neighbouring iterations get the same from these.
        let merges = |op: Op| ["div", "shr", "min", "max"].iter().any(|it| op.name().contains(it));
        let is_merged =
            store.indices.iter().flatten().any(|&it| is_inside(it, self.op) && it.definer().is_some_and(merges));
        stored.is_some_and(|it| !is_inside(it, self.op))
            || footprint.axes.contains(&None) && !is_merged && variables(self.op).into_iter().all(moves_with)
    }
}
