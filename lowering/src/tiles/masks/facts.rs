//! What can be told about each tile's mask without running the kernel.

use std::collections::HashMap;

use mosaic_dialect::{Opcode, Role};

use super::recurrences::Recurrences;
use super::{Axes, Rule, axis_of, either, folds_like, handovers, is_splat, passes_masks, rule_of, tiles_among};
use crate::ir::{Op, Value};
use crate::tiles::infer::slice_of;
use crate::tiles::{flow, is_zero, memory_of, tile_type};

/// Where a tile starts along one axis of its tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Place {
    /// It has no position: it is a constant, or repeats along this axis.
    #[default]
    Nowhere,
    /// At the index with this number, which equal expressions share.
    At(usize),
    Unknown,
}

impl Place {
    pub fn may_differ_from(self, other: Self) -> bool {
        ![self, other].contains(&Self::Nowhere) && (self != other || self == Self::Unknown)
    }

    fn merged(self, other: Self) -> Self {
        match self {
            _ if self.may_differ_from(other) => Self::Unknown,
            Self::Nowhere => other,
            own => own,
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub(super) struct Fact {
    pub places: [Place; 2],
    /// Whether rows, or columns, may be absent.
    pub is_ragged: Axes,
    /// Whether every absent element is zero. For a tile with no position: whether all are.
    pub pads_with_zero: bool,
    /// The memrefs that it is loaded from.
    pub sources: Vec<Value>,
}

impl Fact {
    /// Whether it has no say in any mask.
    pub fn is_neutral(&self) -> bool {
        self.places == [Place::Nowhere; 2] && self.is_ragged == [false; 2]
    }

    pub fn shares_source_with(&self, other: &Self) -> bool {
        self.sources.iter().any(|source| other.sources.contains(source))
    }

    fn merged(mut self, other: &Self) -> Self {
        self.places = [0, 1].map(|axis| self.places[axis].merged(other.places[axis]));
        self.is_ragged = either(self.is_ragged, other.is_ragged);
        self.pads_with_zero &= other.pads_with_zero;
        let new: Vec<Value> = other.sources.iter().copied().filter(|source| !self.sources.contains(source)).collect();
        self.sources.extend(new);
        self
    }
}

/// Gives equal integer expressions one number.
#[derive(Default)]
struct Numbering {
    of_values: HashMap<Value, usize>,
    of_expressions: HashMap<(String, Vec<usize>), usize>,
    /// For each number, the ops around the values that it is computed from.
    homes: Vec<Vec<Op>>,
}

impl Numbering {
    fn add(&mut self, homes: Vec<Op>) -> usize {
        self.homes.push(homes);
        self.homes.len() - 1
    }

    fn expression(&mut self, operation: String, operands: Vec<usize>) -> usize {
        if let Some(&number) = self.of_expressions.get(&(operation.clone(), operands.clone())) {
            return number;
        }
        let mut homes: Vec<Op> = Vec::new();
        for &home in operands.iter().flat_map(|&operand| &self.homes[operand]) {
            homes.extend(Some(home).filter(|home| !homes.contains(home)));
        }
        let number = self.add(homes);
        *self.of_expressions.entry((operation, operands)).or_insert(number)
    }

    /// An expression that is nested more than `depth` deep counts as unlike any other.
    fn value(&mut self, value: Value, depth: usize) -> usize {
        if let Some(&number) = self.of_values.get(&value) {
            return number;
        }
        let is_pure = |op: &Op| {
            ["arith", "index"].contains(&op.dialect()) && op.results().len() == 1
                || op.name() == "memref.dim"
                || op.dialect() == "gpu" && op.operands().is_empty()
        };
        let number = match value.definer().filter(|op| depth > 0 && is_pure(op)) {
            Some(op) => {
                let operands = op.operands().into_iter().map(|operand| self.value(operand, depth - 1)).collect();
                let attrs: String = op.attrs().iter().map(|(name, value)| format!(" {name} {value}")).collect();
                self.expression(format!("{} {}{attrs}", op.name(), value.ty()), operands)
            }
            None => {
                let home = value.definer().map_or_else(|| value.owner().and_then(|block| block.parent()), Op::parent);
                self.add(std::iter::successors(home, |op| op.parent()).collect())
            }
        };
        *self.of_values.entry(value).or_insert(number)
    }
}

#[derive(Default)]
pub(super) struct Facts {
    of_tiles: HashMap<Value, Fact>,
    numbering: Numbering,
}

impl Facts {
    pub fn follow(ops: &[Op], recurrences: &Recurrences) -> Self {
        let mut this = Self::default();
        // Each tile starts from the first value that reaches it, and only ever gets worse.
        while ops.iter().filter(|&&op| this.visit(op, recurrences)).count() > 0 {}
        this
    }

    pub fn of(&self, tile: Value) -> Fact {
        self.of_tiles.get(&tile).cloned().unwrap_or_default()
    }

    /// The facts of operand `own` of an elementwise op, and of its other operands together.
    pub fn sides(&self, op: Op, own: usize) -> [Fact; 2] {
        let others: Vec<Value> =
            op.operands().into_iter().enumerate().filter(|&(at, _)| at != own).map(|it| it.1).collect();
        let mut other = self.together(&others);
        other.pads_with_zero = match others[..] {
            [one] => self.of(one).pads_with_zero,
            _ => op.name() == "math.fma" && own == 2 && self.product_pads_with_zero(&others),
        };
        [self.of(op.operand(own)), other]
    }

    pub fn together(&self, operands: &[Value]) -> Fact {
        tiles_among(operands.to_vec()).fold(Fact::default(), |all, tile| all.merged(&self.of(tile)))
    }

    /// Zero times an infinity is no zero, so a factor that is not padded itself must be one number for all elements.
    fn product_pads_with_zero(&self, factors: &[Value]) -> bool {
        let pads = |tile: Value| self.of(tile).pads_with_zero;
        factors.iter().any(|&tile| pads(tile)) && factors.iter().all(|&tile| pads(tile) || is_splat(tile))
    }

    /// Whether the accumulator `tile` starts from tiles that have no position.
    pub fn is_seeded(&self, tile: Value, recurrences: &Recurrences) -> bool {
        recurrences.seeds(tile).all(|seed| self.of(seed).is_neutral())
    }

    /// Says whether it learnt anything.
    fn visit(&mut self, op: Op, recurrences: &Recurrences) -> bool {
        let mut has_learnt = false;
        for (from, to) in handovers(op) {
            let Some(mut fact) = self.of_tiles.get(&from).cloned() else { continue };
            // An index that a loop computes has another value in the next round.
            let owner = to.definer().or_else(|| to.owner()?.parent()).filter(|&op| crate::tiles::flow::is_loop(op));
            for place in &mut fact.places {
                if matches!((*place, owner), (Place::At(number), Some(owner)) if self.numbering.homes[number].contains(&owner))
                {
                    *place = Place::Unknown;
                }
            }
            has_learnt |= self.learn(to, fact);
        }
        if !flow::is_structured(op) {
            for result in tiles_among(op.results()) {
                let fact = self.made_by(op, recurrences);
                has_learnt |= self.learn(result, fact);
            }
        }
        has_learnt
    }

    fn learn(&mut self, tile: Value, fact: Fact) -> bool {
        let merged = self.of_tiles.get(&tile).map_or_else(|| fact.clone(), |known| known.clone().merged(&fact));
        self.of_tiles.insert(tile, merged.clone()) != Some(merged)
    }

    fn made_by(&mut self, op: Op, recurrences: &Recurrences) -> Fact {
        let (operands, result) = (op.operands(), op.result(0));
        let mut fact = operands.first().map(|&first| self.of(first)).unwrap_or_default();
        match op.opcode() {
            Some(Opcode::LoadRows) => {
                let column = Place::At(self.numbering.value(operands[operands.len() - 1], 32));
                let (places, sources) = ([self.of(op.the(Role::Rows)).places[0], column], vec![memory_of(operands[0])]);
                fact = Fact { places, is_ragged: [true; 2], pads_with_zero: true, sources };
            }
            Some(Opcode::OnlyWhere) => {
                fact = Fact { is_ragged: [true; 2], pads_with_zero: false, ..self.together(&operands) }
            }
            Some(Opcode::Load | Opcode::LoadIf | Opcode::LoadInt4) => {
                let indices = operands.iter().rev().take(operands[0].ty().shape().len().min(2));
                for (axis, &index) in [1, 0].into_iter().zip(indices) {
                    fact.places[axis] = Place::At(self.numbering.value(index, 32));
                    fact.is_ragged[axis] = !op.has_attr("padded");
                }
                if let (Place::At(bytes), Some(Opcode::LoadInt4)) = (fact.places[1], op.opcode()) {
                    fact.places[1] = Place::At(self.numbering.expression("halves".into(), vec![bytes]));
                }
                fact.pads_with_zero = op.is(Opcode::LoadInt4) || is_zero(operands[1]);
                fact.sources = vec![memory_of(operands[0])];
                fact.is_ragged[0] |= op.is(Opcode::LoadIf) && fact.is_ragged[1];
            }
            _ if rule_of(op) == Some(Rule::Neutral) || op.name() == "arith.constant" => {
                fact.pads_with_zero = is_zero(result)
            }
            Some(Opcode::Transpose) => {
                fact.places.reverse();
                fact.is_ragged.reverse();
            }
            Some(Opcode::Broadcast) => {
                let [from, to] = [operands[0], result].map(|tile| tile_type(tile).shape);
                (0..2).filter(|&axis| from[axis] != to[axis]).for_each(|axis| fact.places[axis] = Place::Nowhere);
            }
            Some(Opcode::Slice) => {
                for (place, offset) in fact.places.iter_mut().zip(slice_of(op).0) {
                    if let (Place::At(number), 1..) = (*place, offset) {
                        *place = Place::At(self.numbering.expression(format!("plus {offset}"), vec![number]));
                    }
                }
            }
            Some(Opcode::Reduce | Opcode::ReduceWith) => {
                fact = self.together(&operands);
                (fact.places[axis_of(op)], fact.is_ragged[axis_of(op)]) = (Place::Nowhere, false);
                fact.pads_with_zero = false;
            }
            Some(Opcode::Scan | Opcode::ScanWith) => fact = self.together(&operands),
            Some(Opcode::Histogram) => fact = Fact::default(),
            _ if rule_of(op) == Some(Rule::Moves) => {
                fact = self.together(&operands);
                if !fact.is_neutral() {
                    // It lies at a place of its own, which only what is computed from it shares.
                    let places = [Place::At(self.numbering.value(result, 0)); 2];
                    fact = Fact { places, is_ragged: [fact.is_ragged != [false; 2]; 2], ..Fact::default() };
                }
            }
            Some(Opcode::Convert | Opcode::LoadStaged) => {}
            _ if passes_masks(op) => {
                let name = op.name();
                const KEEP_ZERO: [&str; 9] =
                    ["extf", "extsi", "extui", "truncf", "trunci", "sitofp", "uitofp", "negf", "absf"];
                let keeps_zero = fact.pads_with_zero && KEEP_ZERO.iter().any(|end| name.ends_with(end));
                fact = self.together(&operands);
                fact.pads_with_zero = keeps_zero
                    || ["arith.mulf", "arith.muli"].contains(&name) && self.product_pads_with_zero(&operands);
                if let Some(own) = recurrences.accumulator_of(op).filter(|_| operands.len() > 1) {
                    let [one, other] = self.sides(op, own);
                    let is_sum = folds_like(op, own).is_some_and(|join| join.starts_with("arith.add"));
                    // Only a sum that starts from zeros is absent just where all its terms are.
                    fact.pads_with_zero =
                        is_sum && one.pads_with_zero && other.pads_with_zero && self.is_seeded(result, recurrences);
                    for axis in (0..2).filter(|&axis| other.is_ragged[axis] && other.places[axis] == Place::Nowhere) {
                        fact.places[axis] = Place::Unknown;
                    }
                }
            }
            // It comes from shared memory, from a product or from other warps.
            _ => fact = Fact { places: [Place::Unknown; 2], ..Fact::default() },
        }
        fact
    }
}
