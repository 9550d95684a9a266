//! Decides what becomes of the masks of ragged tiles.
//!
//! An element outside its tensor is absent, and a mask says which are. It is a run-time value that travels with its tile.
//! This analysis finds who reads each mask, so that the others cost nothing, and what each op does where masks meet.
//!
//! Two tiles that cover the same positions, as in `x + bias`, give an element that is absent if either is. Tiles of
//! different positions that fold together, as in `total += next`, take an absent element for the identity.

mod facts;
mod lost;
mod recurrences;

use std::collections::HashMap;

use mosaic_dialect::Masks as Rule;
use mosaic_dialect::{Opcode, Role};

use self::facts::{Fact, Facts, Place};
use self::recurrences::Recurrences;
use super::{axis_of, flow, is_elementwise, tile_type};
use crate::ir::{Attr, Op, Value};

/// A flag for the rows, and one for the columns.
pub(super) type Axes = [bool; 2];

/// What an elementwise op does with its operands' masks. `own` is the position of the operand on one side, and all the
/// others together are the other side.
#[derive(Clone, Copy, PartialEq, Debug)]
pub(super) enum Meeting {
    /// An element is absent if it is in any operand.
    Intersect,
    /// The same, but this operand is a [seeded](Self::Accumulate) accumulator, all of whose elements count in its loop.
    Except { own: usize },
    /// An element is absent if it is in the condition, or in the operand that this picks.
    Select,
    /// Along the axes on which the origins differ, an absent element is the identity.
    Fold { own: usize },
    /// A comparison by which a `select` picks the greater or the less of two tiles that [fold](Self::Fold). Where only one is
    /// present it picks that, and this operand is the one that it picks by holding.
    Contest { own: usize },
    /// The operand is a loop's accumulator, and keeps its value where the other side is absent. If it is `seeded`, it
    /// started from constants, so that even its absent elements have a meaning.
    Accumulate { own: usize, is_seeded: bool },
    /// It could be meant either way, so the masks must agree along these axes unless the origins do.
    Ambiguous { own: usize, axes: Axes },
    /// The operand is an accumulator that has no identity, so the other side may bring no element that it lacks.
    Covered { own: usize },
}

#[derive(Default)]
pub(super) struct Masks {
    /// The axes along which something reads each tile's mask.
    read: HashMap<Value, Axes>,
    /// Each op's meeting, and the axes on which its sides may have different origins.
    meetings: HashMap<Op, (Meeting, Axes)>,
    /// The tiles whose absent elements may be more than whole rows and columns.
    scattered: std::collections::HashSet<Value>,
    /// The ops that hand a tile on without its mask, each with an axis on which it must be whole, and the op that needs that.
    pub lost: HashMap<Op, Vec<(usize, Op)>>,
    /// The ops that hand a tile to a product, and the axes that this sums, along which absent elements must be zeros.
    pub cleared: HashMap<Op, Axes>,
    /// The updates of accumulators that go by a count of rounds, and the axes along which they may skip no element.
    pub counted: HashMap<Op, Axes>,
    facts: Facts,
}

/// The name of a reduction's `arith` op.
pub(super) fn joining_op(op: Op) -> String {
    let kind = op.attr("kind").and_then(Attr::string).unwrap_or_default();
    match kind.as_str() {
        "add" | "mul" if tile_type(op.operand(0)).element.float_width().is_some() => format!("arith.{kind}f"),
        "add" | "mul" | "and" | "or" | "xor" => format!("arith.{kind}i"),
        _ => format!("arith.{kind}"),
    }
}

/// The op whose identity can stand in for operand `at` of `op`.
pub(super) fn folds_like(op: Op, at: usize) -> Option<&'static str> {
    match (op.name(), at) {
        ("arith.subf", 0) | ("math.fma", 2) => Some("arith.addf"),
        ("arith.subi", 0) => Some("arith.addi"),
        (name, _) => {
            let stems = ["add", "mul", "max", "min", "and", "or", "xor"];
            let stem = name.strip_prefix("arith.").filter(|_| op.results().len() == 1)?;
            stems.iter().any(|start| stem.starts_with(start)).then_some(name)
        }
    }
}

fn is_reduction(op: Op) -> bool {
    matches!(op.opcode(), Some(Opcode::Reduce | Opcode::Scan | Opcode::ReduceWith | Opcode::ScanWith))
}

/// The axes along which padding would change the results of `op`.
fn counted_axes(op: Op) -> Vec<usize> {
    match op.opcode() {
        Some(Opcode::Histogram) => vec![0, 1],
        _ if is_reduction(op) || op.is(Opcode::Sort) => vec![axis_of(op)],
        _ => Vec::new(),
    }
}

/// Whether the tile repeats one number.
fn is_splat(tile: Value) -> bool {
    tile.definer().is_some_and(|op| op.is(Opcode::Splat) || op.name() == "arith.constant")
}

fn is_comparison(op: Op) -> bool {
    ["arith.cmpf", "arith.cmpi"].contains(&op.name())
}

fn tiles_among(values: Vec<Value>) -> impl Iterator<Item = Value> {
    values.into_iter().filter(|value| value.ty().is_tensor())
}

/// Whether the results of `op` get their masks from its operands.
fn passes_masks(op: Op) -> bool {
    is_elementwise(op) || matches!(rule_of(op), Some(Rule::Passes | Rule::Obeys | Rule::Moves))
}

/// Whether `op` makes elements absent by a predicate.
fn has_predicate(op: Op) -> bool {
    !op.all(Role::Predicate).is_empty()
}

/// The operands for whose absent elements `op` does nothing. A store writes a value whether or not that is absent.
fn obeyed(op: Op) -> impl Iterator<Item = Value> {
    use Opcode::*;
    let copies_first = matches!(op.opcode(), Some(StoreIf | StoreRows | StoreElements | Take));
    let obeys = rule_of(op) == Some(Rule::Obeys) || op.is(Sort) || op.is(Take);
    tiles_among(op.operands()).skip(copies_first.into()).filter(move |_| obeys)
}

fn rule_of(op: Op) -> Option<Rule> {
    op.definition().map(|it| it.masks)
}

/// The pairs of tiles between which control flow hands a value on at `op`.
fn handovers(op: Op) -> impl Iterator<Item = (Value, Value)> {
    let targets = flow::targets(op).into_iter().map(move |(at, target)| (op.operand(at), target));
    let twins = flow::twins(op).into_iter().map(|(inside, result)| (result, inside));
    targets.chain(twins).filter(|(from, _)| from.ty().is_tensor())
}

/// The axes of the operand of `op` that are these of its result.
fn operand_axes(op: Op, [rows, columns]: Axes) -> Axes {
    match op.opcode() {
        Some(Opcode::Transpose) => [columns, rows],
        Some(Opcode::Reduce | Opcode::ReduceWith) => [rows && axis_of(op) != 0, columns && axis_of(op) != 1],
        _ if rule_of(op) == Some(Rule::Moves) => [rows || columns; 2],
        _ => [rows, columns],
    }
}

fn either(one: Axes, other: Axes) -> Axes {
    [one[0] || other[0], one[1] || other[1]]
}

impl Masks {
    pub fn analyse(kernel: Op) -> Self {
        let ops = kernel.walk();
        let has_edges = |op: Op| {
            rule_of(op) == Some(Rule::Loads)
                || matches!(op.opcode(), Some(Opcode::TmaLoad | Opcode::LoadRows | Opcode::CopyRows))
        };
        if !ops.iter().any(|&op| has_edges(op) || has_predicate(op)) {
            return Self::default();
        }
        let recurrences = Recurrences::find(&ops);
        let mut this = Self { facts: Facts::follow(&ops, &recurrences), ..Self::default() };
        this.cleared = lost::cleared(&ops, &this.facts);
        this.lost = lost::find(&ops, &this.facts, &this.cleared);
        for &op in ops.iter().filter(|&&op| is_elementwise(op)) {
            if let Some(meeting) = this.classify(op, &recurrences) {
                this.meetings.insert(op, meeting);
                if let (Meeting::Accumulate { own, .. }, apart) = meeting
                    && let Some(axes) = recurrences.counter_behind(op, own)
                {
                    let is_ragged = this.sides(op, own)[1].is_ragged;
                    this.counted.insert(op, [0, 1].map(|axis| axes[axis] && apart[axis] && is_ragged[axis]));
                }
            }
        }
        while ops.iter().rev().filter(|&&op| this.spread_reads(op)).count() > 0 {}
        while ops.iter().filter(|&&op| this.spread_scatter(op)).count() > 0 {}
        this
    }

    pub fn read(&self, tile: Value) -> Axes {
        self.read.get(&tile).copied().unwrap_or_default()
    }

    pub fn is_scattered(&self, tile: Value) -> bool {
        self.scattered.contains(&tile)
    }

    /// Whether the position of `tile` is not known: it comes from shared memory, from a product or from other warps, or it
    /// has been rearranged.
    pub fn has_unknown_origin(&self, tile: Value) -> bool {
        tile.definer().filter(|&op| !flow::is_structured(op)).is_some_and(|op| match rule_of(op) {
            Some(Rule::Moves) => !self.facts.of(tile).is_neutral(),
            rule => !passes_masks(op) && rule != Some(Rule::Loads),
        })
    }

    /// Whether a reduction or a scan has absent elements to leave out.
    pub fn matters_to(&self, op: Op) -> bool {
        let adds_zeros = self.facts.of(op.operand(0)).pads_with_zero && joining_op(op).starts_with("arith.add");
        self.facts.together(&op.operands()).is_ragged[axis_of(op)] && !adds_zeros
    }

    /// What `op` does with masks if any are read there, and the axes on which the origins may differ.
    pub fn meeting(&self, op: Op) -> (Meeting, Axes) {
        let is_read = op.results().into_iter().any(|result| self.read(result) != [false; 2]);
        match self.meetings.get(&op) {
            Some(&(Meeting::Ambiguous { own, .. }, apart)) => {
                let read = self.read(op.result(0));
                (Meeting::Ambiguous { own, axes: [0, 1].map(|axis| apart[axis] && read[axis]) }, apart)
            }
            Some(&meeting) if is_read || self.changes_values(op) => meeting,
            _ => (Meeting::Intersect, [false; 2]),
        }
    }

    /// The facts of operand `own` of `op`, and of its other operands together.
    fn sides(&self, op: Op, own: usize) -> [Fact; 2] {
        self.facts.sides(op, own)
    }

    /// `None` for a plain intersection.
    fn classify(&self, op: Op, recurrences: &Recurrences) -> Option<(Meeting, Axes)> {
        let apart = |own: usize| {
            let [one, other] = self.sides(op, own);
            [0, 1].map(|axis| one.places[axis].may_differ_from(other.places[axis]))
        };
        let operands = op.operands();
        if !tiles_among(operands.clone()).any(|tile| self.facts.of(tile).is_ragged != [false; 2]) {
            return None;
        }
        if let Some(own) = recurrences.accumulator_of(op) {
            let is_seeded = self.facts.is_seeded(op.result(0), recurrences);
            return Some((Meeting::Accumulate { own, is_seeded }, apart(own)))
                .filter(|_| !self.sides(op, own)[1].is_neutral());
        }
        if op.name() == "arith.select" {
            return Some((Meeting::Select, [false; 2]));
        }
        let is_placed = |own: usize| self.sides(op, own)[1].is_ragged != [false; 2];
        if let Some(own) = (0..operands.len()).find(|&at| recurrences.runs_around(operands[at], op) && is_placed(at)) {
            let is_seeded = self.facts.is_seeded(operands[own], recurrences);
            return Some((if is_seeded { Meeting::Except { own } } else { Meeting::Covered { own } }, apart(own)));
        }
        if is_comparison(op) {
            return self.classify_comparison(op, apart(0));
        }
        let own = if op.name() == "math.fma" { 2 } else { 0 };
        let (apart, join, [one, other]) = (apart(own), folds_like(op, own)?, self.sides(op, own));
        if apart == [false; 2] {
            return None;
        }
        let is_sum_or_extreme = ["arith.add", "arith.max", "arith.min"].iter().any(|start| join.starts_with(start));
        let is_difference = op.name().starts_with("arith.sub");
        let is_traced = !one.sources.is_empty() && !other.sources.is_empty();
        let shares_source = one.shares_source_with(&other);
        let meeting = match () {
            // `x(c + 1) - x(c)` needs both, and `0 - x(0) - x(W)` may be a sum.
            () if is_difference && operands[0].definer().is_none_or(|left| left.name() != op.name()) => return None,
            () if is_difference => Meeting::Ambiguous { own, axes: apart },
            () if is_traced && only_feeds(op.result(0), join) || is_sum_or_extreme && shares_source => {
                Meeting::Fold { own }
            }
            () if is_sum_or_extreme => Meeting::Ambiguous { own, axes: apart },
            () => return None,
        };
        Some((meeting, apart))
    }

    /// A comparison needs both its operands, unless it serves to choose between tiles of different positions.
    fn classify_comparison(&self, op: Op, apart: Axes) -> Option<(Meeting, Axes)> {
        let chooser = |tile: Value| tile.definer().filter(|op| op.name() == "arith.select").map(|op| op.operand(0));
        let choice = |select: Op| {
            let arms = [select.operand(1), select.operand(2)];
            // In a search, the position of the best so far stands for that.
            let twin =
                |arm: Value| (0..2).find(|&at| chooser(arm).is_some() && chooser(arm) == chooser(op.operand(at)));
            if let Some(own) = twin(arms[0]).or(twin(arms[1]).map(|at| 1 - at)) {
                return Some([op.operand(own), op.operand(1 - own)]);
            }
            let [yes, no] = arms.map(|arm| self.facts.of(arm));
            let are_apart = (0..2).any(|axis| yes.places[axis].may_differ_from(no.places[axis]));
            Some(arms).filter(|_| are_apart && either(yes.is_ragged, no.is_ragged) != [false; 2])
        };
        let selects = op.result(0).users().into_iter().filter(|user| user.name() == "arith.select");
        let choices: Vec<[Value; 2]> = selects.filter_map(choice).collect();
        if choices.is_empty() || apart == [false; 2] {
            return None;
        }
        let [one, other] = self.sides(op, 0);
        let picks = |own: usize| choices.contains(&[op.operand(own), op.operand(1 - own)]);
        let meeting = match (picks(0), picks(1)) {
            (left, right) if left != right && one.shares_source_with(&other) => Meeting::Contest { own: right.into() },
            _ => Meeting::Ambiguous { own: 0, axes: apart },
        };
        Some((meeting, apart))
    }

    /// Whether `op` is itself a reduction, written by hand, whose result the padding would change.
    fn changes_values(&self, op: Op) -> bool {
        let (own, apart) = match self.meetings.get(&op) {
            Some(&(Meeting::Accumulate { own, .. }, apart)) => (own, apart),
            Some(&(Meeting::Fold { own }, apart))
                if op.operands().iter().any(|it| it.definer().is_some_and(is_reduction)) =>
            {
                (own, apart)
            }
            _ => return false,
        };
        let [one, other] = self.sides(op, own);
        let is_sum = folds_like(op, own).is_some_and(|join| join.starts_with("arith.add"));
        let moves = |axis: usize| other.is_ragged[axis] && (apart[axis] || other.places[axis] == Place::Nowhere);
        (moves(0) || moves(1)) && !(is_sum && other.pads_with_zero && (one.pads_with_zero || one.is_neutral()))
    }

    fn ask(&mut self, tile: Value, axes: Axes) -> bool {
        let wanted = either(self.read(tile), axes);
        wanted != self.read(tile) && self.read.insert(tile, wanted) != Some(wanted)
    }

    /// Says whether it learnt anything, as does the next.
    fn spread_reads(&mut self, op: Op) -> bool {
        let mut asked: Vec<(Value, Axes)> = handovers(op).map(|(from, to)| (from, self.read(to))).collect();
        if passes_masks(op) {
            let mut axes = op.results().into_iter().fold([false; 2], |axes, result| either(axes, self.read(result)));
            axes = operand_axes(op, axes);
            match self.meeting(op) {
                (Meeting::Accumulate { own, .. }, apart) => {
                    let other = &self.sides(op, own)[1];
                    axes = either(
                        axes,
                        [0, 1].map(|at| apart[at] || other.is_ragged[at] && other.places[at] == Place::Nowhere),
                    );
                }
                (Meeting::Fold { .. } | Meeting::Contest { .. } | Meeting::Covered { .. }, apart) => {
                    axes = either(axes, apart)
                }
                _ if is_reduction(op) && self.matters_to(op) => axes[axis_of(op)] = true,
                _ => {}
            }
            asked.extend(tiles_among(op.operands()).map(|operand| (operand, axes)));
        }
        asked.extend(obeyed(op).map(|tile| (tile, self.facts.of(tile).is_ragged)));
        for &(axis, _) in self.lost.get(&op).into_iter().flatten().filter(|_| op.operand(0).ty().is_tensor()) {
            asked.push((op.operand(0), [axis == 0, axis == 1]));
        }
        asked.extend(self.cleared.get(&op).map(|&axes| (op.operand(0), axes)));
        asked.into_iter().filter(|&(tile, axes)| self.ask(tile, axes)).count() > 0
    }

    fn spread_scatter(&mut self, op: Op) -> bool {
        let mut found: Vec<Value> =
            handovers(op).filter(|&(from, _)| self.is_scattered(from)).map(|(_, to)| to).collect();
        let scatters = matches!(
            self.meeting(op).0,
            Meeting::Select | Meeting::Fold { .. } | Meeting::Contest { .. } | Meeting::Accumulate { .. }
        );
        if passes_masks(op)
            && (scatters
                || has_predicate(op)
                || rule_of(op) == Some(Rule::Moves)
                || op.operands().into_iter().any(|operand| self.is_scattered(operand)))
        {
            found.extend(op.results());
        }
        found.into_iter().filter(|&tile| self.read(tile) != [false; 2] && self.scattered.insert(tile)).count() > 0
    }
}

/// Whether all that uses `tile` joins it further in the way of the op `join`.
fn only_feeds(tile: Value, join: &str) -> bool {
    let (mut open, mut seen) = (vec![tile], std::collections::HashSet::new());
    while let Some(tile) = open.pop() {
        for user in tile.users().into_iter().filter(|&user| seen.insert(user)) {
            let at = user.operands().iter().position(|&operand| operand == tile).unwrap_or(0);
            match user.name() {
                _ if user.is(Opcode::Reduce) && joining_op(user) == join => {}
                "scf.yield" => {}
                _ if is_elementwise(user) && folds_like(user, at) == Some(join) => open.push(user.result(0)),
                _ => return false,
            }
        }
    }
    true
}
