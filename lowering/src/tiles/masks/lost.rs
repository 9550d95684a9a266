//! Finds the padding that could reach a reduction through shared memory or a product, where no mask can follow it.
//!
//! A kernel that masks by hand is left alone. In any other, the tile must be whole along the axis that is reduced, which
//! is checked where it loses its mask. A product sums along K, so a tile that still has its mask gives it zeros there.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::{Opcode, Role};

use super::facts::Facts;
use super::{
    Axes, Rule, axis_of, counted_axes, handovers, is_comparison, joining_op, passes_masks, rule_of, tiles_among,
};
use crate::ir::{Attr, Op, Value};
use crate::tiles::pipeline::TENANT;
use crate::tiles::{flow, int_attr, memory_of};

/// A tile or a shared allocation, its axis that ends up reduced, and whether zeros along it change nothing.
type Lead = (Value, usize, bool);

/// What stands for a tile's contents. For a shared one that is its allocation, unless the pipeliner puts several there in turn.
fn contents_of(tile: Value) -> Value {
    if tile.ty().is_tensor() {
        return tile;
    }
    let tenant_of = |op: Op| op.attr(TENANT).and_then(Attr::int);
    let Some(tenant) = tile.definer().and_then(tenant_of) else { return memory_of(tile) };
    let first = memory_of(tile).users().into_iter().find(|&stage| tenant_of(stage) == Some(tenant));
    first.map_or(tile, |stage| stage.result(0))
}

/// The operands of a product, as tiles or as allocations, each with its axis K.
fn summed(mma: Op) -> [(Value, usize); 2] {
    let [a, b] = [Role::A, Role::B].map(|role| contents_of(mma.the(role)));
    [(a, usize::from(!mma.stores_transposed(Role::A))), (b, usize::from(mma.stores_transposed(Role::B)))]
}

/// The ops that hand a product a tile whose absent elements along K may not be zeros, and those axes.
pub(super) fn cleared(ops: &[Op], facts: &Facts) -> HashMap<Op, Axes> {
    let all: HashSet<(Value, usize)> = ops.iter().filter(|op| op.is_mma()).flat_map(|&op| summed(op)).collect();
    let axes_of = |op: Op| {
        let is_summed = match op.opcode()? {
            Opcode::Mma | Opcode::MmaScaled => [false, true],
            Opcode::SharedStore => [0, 1].map(|axis| all.contains(&(contents_of(op.the(Role::Shared)), axis))),
            _ => return None,
        };
        let fact = facts.of(op.operand(0));
        let axes = [0, 1].map(|axis| is_summed[axis] && fact.is_ragged[axis] && !fact.pads_with_zero);
        (axes != [false; 2]).then_some((op, axes))
    };
    ops.iter().copied().filter_map(axes_of).collect()
}

/// The ways along which data reaches each tile and each shared allocation.
struct Paths<'a> {
    inflows: HashMap<Value, Vec<Value>>,
    writers: HashMap<Value, Vec<Op>>,
    facts: &'a Facts,
    cleared: &'a HashMap<Op, Axes>,
}

/// For each op that drops a mask which is needed, the axes and the reductions or products.
pub(super) fn find(ops: &[Op], facts: &Facts, cleared: &HashMap<Op, Axes>) -> HashMap<Op, Vec<(usize, Op)>> {
    let mut paths = Paths { inflows: HashMap::new(), writers: HashMap::new(), facts, cleared };
    for &op in ops {
        handovers(op).for_each(|(from, to)| paths.inflows.entry(to).or_default().push(from));
        if matches!(op.opcode(), Some(Opcode::TmaLoad | Opcode::CopyRows | Opcode::SharedStore)) {
            paths.writers.entry(contents_of(op.the(Role::Shared))).or_default().push(op);
        }
    }
    let mut lost: HashMap<Op, Vec<(usize, Op)>> = HashMap::new();
    for &sum in ops.iter().filter(|_| !paths.writers.is_empty()) {
        let found = if sum.is_mma() {
            paths.before_product(sum)
        } else {
            let axes = counted_axes(sum).into_iter().filter(|&axis| !facts.together(&sum.operands()).is_ragged[axis]);
            let lines = axes.flat_map(|axis| sum.operands().into_iter().map(move |tile| (tile, axis)));
            let found = lines.map(|(tile, axis)| trace((tile, axis, joining_op(sum).starts_with("arith.add")), &paths));
            found.collect::<Option<Vec<_>>>().map(|found| found.concat())
        };
        for (op, axis) in found.unwrap_or_default() {
            let known = lost.entry(op).or_default();
            known.extend(Some((axis, sum)).filter(|_| known.iter().all(|&(own, _)| own != axis)));
        }
    }
    lost
}

impl Paths<'_> {
    /// The ops that drop the masks along K of a product's operands, or `None` if one of those has zeros past the edge.
    fn before_product(&self, mma: Op) -> Option<Vec<(Op, usize)>> {
        let mut found = Vec::new();
        for (operand, axis) in summed(mma) {
            let own = trace((operand, axis, true), self)?;
            if self.facts.of(operand).is_ragged[axis]
                || own.is_empty() && !trace((operand, axis, false), self)?.is_empty()
            {
                return None;
            }
            found.extend(own);
        }
        Some(found)
    }

    /// Whether a comparison can tell where the tensor ends along `axis`: it has the positions on that axis, and a bound that is
    /// the same for all lines or is capped. One with the other axis's positions, as a causal mask, cannot.
    fn finds_edge(&self, comparison: Op, axis: usize) -> bool {
        let (mut open, mut seen) = (vec![(comparison.result(0), axis)], HashSet::new());
        let (mut has_iota, mut is_capped) = ([false; 2], false);
        while let Some((tile, axis)) = open.pop() {
            open.extend(
                self.inflows.get(&tile).into_iter().flatten().map(|&it| (it, axis)).filter(|&it| seen.insert(it)),
            );
            let Some(op) = tile.definer() else { continue };
            if op.is(Opcode::Iota) {
                has_iota[usize::from(int_attr(op, "axis") != axis)] = true;
            } else if passes_masks(op) {
                is_capped |= op.name().starts_with("arith.min");
                let axis = axis ^ usize::from(op.is(Opcode::Transpose));
                open.extend(tiles_among(op.operands()).map(|it| (it, axis)).filter(|&it| seen.insert(it)));
            }
        }
        has_iota[0] && (!has_iota[1] || is_capped)
    }
}

/// The ops that drop the masks of what leads to `start`, or `None` if the kernel sees to the edge itself.
fn trace(start: Lead, paths: &Paths<'_>) -> Option<Vec<(Op, usize)>> {
    let Paths { inflows, writers, facts, cleared } = paths;
    let (mut open, mut seen, mut found) = (vec![start], HashSet::new(), Vec::new());
    while let Some(lead @ (value, axis, ignores_zeros)) = open.pop() {
        if !seen.insert(lead) {
            continue;
        }
        let mut drops = |op: Op, open: &mut Vec<Lead>| {
            let (tile, fact) = (op.operand(0), facts.of(op.operand(0)));
            let (is_ragged, has_zeros) = if tile.ty().is_tensor() {
                open.push((tile, axis, ignores_zeros));
                (fact.is_ragged[axis], fact.pads_with_zero || cleared.get(&op).is_some_and(|axes| axes[axis]))
            } else {
                (true, true)
            };
            found.extend(Some((op, axis)).filter(|_| is_ragged && !(has_zeros && ignores_zeros)));
        };
        if writers.get(&value).into_iter().flatten().any(|op| op.has_attr("padded")) {
            return None;
        }
        writers.get(&value).into_iter().flatten().for_each(|&op| drops(op, &mut open));
        open.extend(inflows.get(&value).into_iter().flatten().map(|&from| (from, axis, ignores_zeros)));
        let Some(op) = value.definer().filter(|&op| !flow::is_structured(op)) else { continue };
        let stored =
            |role: Role| (contents_of(op.the(role)), axis ^ usize::from(op.stores_transposed(role)), ignores_zeros);
        match op.opcode() {
            None if is_comparison(op) && paths.finds_edge(op, axis) => return None,
            Some(Opcode::Load | Opcode::LoadIf) if op.has_attr("padded") => return None,
            Some(Opcode::SharedLoad) => open.push(stored(Role::Shared)),
            Some(Opcode::Mma | Opcode::MmaScaled) => {
                open.push((op.the(Role::Accumulator), axis, ignores_zeros));
                match axis {
                    0 if op.operand(0).ty().is_tensor() => drops(op, &mut open),
                    0 => open.push(stored(Role::A)),
                    _ => open.push(stored(Role::B)),
                }
            }
            Some(Opcode::Transpose) => open.push((op.operand(0), 1 - axis, ignores_zeros)),
            Some(Opcode::Reduce | Opcode::ReduceWith) if axis_of(op) == axis => {}
            Some(Opcode::Histogram) => {}
            Some(Opcode::Reshape) => open.extend([0, 1].map(|axis| (op.operand(0), axis, ignores_zeros))),
            Some(Opcode::Broadcast) if op.operand(0).ty().shape()[axis] == Some(1) => {}
            _ if passes_masks(op) || op.is(Opcode::MmaWait) => {
                const KEEP_ZERO: [&str; 8] = ["add", "sub", "mul", "ext", "trunc", "fma", "neg", "abs"];
                let stem = op.name().split_once('.').map_or("", |(_, stem)| stem);
                let is_sum = ["add", "sub", "fma"].iter().any(|start| stem.starts_with(start));
                // A term that has no position, such as a mean or a constant, makes something of the padding.
                let shifts = |&term: &Value| {
                    let fact = facts.of(term);
                    fact.places[axis] == Default::default() && !fact.pads_with_zero
                };
                let terms: Vec<Value> = tiles_among(op.operands()).skip(if stem == "fma" { 2 } else { 0 }).collect();
                let keeps_zero = rule_of(op).is_some_and(|rule| rule != Rule::Obeys && op.regions().is_empty())
                    || KEEP_ZERO.iter().any(|start| stem.starts_with(start)) && !(is_sum && terms.iter().any(shifts));
                open.extend(tiles_among(op.operands()).map(|operand| (operand, axis, ignores_zeros && keeps_zero)));
            }
            _ => {}
        }
    }
    Some(found)
}
