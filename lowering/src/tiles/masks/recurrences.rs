//! Finds the accumulators of loops: the tiles whose value in one round is made from that in the round before.

use std::collections::{HashMap, HashSet, VecDeque};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::DiGraph;

use super::{handovers, is_splat, passes_masks, tiles_among};
use crate::ir::{Op, Value};
use crate::tiles::{is_elementwise, tile_type};

/// Tiles that all depend on each other.
struct Cycle {
    /// The loops that carry them.
    loops: Vec<Op>,
    /// The tiles that they start from.
    seeds: Vec<Value>,
    /// Whether it only adds constants to constants, and something after its loops reads it.
    is_lasting_count: bool,
}

#[derive(Default)]
pub(super) struct Recurrences {
    cycles: Vec<Cycle>,
    /// The cycle of each tile that is the accumulator at some point, and not a step on the way to what it is joined with.
    accumulators: HashMap<Value, usize>,
    /// For each op that updates an accumulator, which operand that is.
    updates: HashMap<Op, usize>,
}

impl Recurrences {
    pub fn find(ops: &[Op]) -> Self {
        let (mut nodes, mut graph) = (HashMap::new(), DiGraph::<Value, ()>::new());
        let mut inflows: HashMap<Value, Vec<Value>> = HashMap::new();
        for &op in ops {
            handovers(op).for_each(|(from, to)| inflows.entry(to).or_default().push(from));
            let results = op.results().into_iter().filter(|_| passes_masks(op));
            let computed = results.flat_map(|to| tiles_among(op.operands()).map(move |from| (from, to)));
            for edge in handovers(op).chain(computed) {
                let [from, to] =
                    [edge.0, edge.1].map(|tile| *nodes.entry(tile).or_insert_with(|| graph.add_node(tile)));
                graph.add_edge(from, to, ());
            }
        }
        let mut this = Self::default();
        for members in kosaraju_scc(&graph).into_iter().filter(|members| members.len() > 1) {
            this.add(&members.into_iter().map(|node| graph[node]).collect::<Vec<_>>(), &inflows);
        }
        this
    }

    fn add(&mut self, members: &[Value], inflows: &HashMap<Value, Vec<Value>>) {
        let inside: HashSet<Value> = members.iter().copied().collect();
        let carried = members.iter().copied().filter(|tile| inflows.contains_key(tile));
        // How many ops lie between each member and the nearest tile that control flow hands over.
        let mut distances: HashMap<Value, usize> = carried.clone().map(|tile| (tile, 0)).collect();
        let mut queue: VecDeque<Value> = carried.clone().collect();
        while let Some(tile) = queue.pop_front() {
            for next in tile.users().into_iter().flat_map(Op::results).filter(|next| inside.contains(next)) {
                if !distances.contains_key(&next) {
                    distances.insert(next, distances[&tile] + 1);
                    queue.push_back(next);
                }
            }
        }
        let arriving = carried.clone().flat_map(|tile| &inflows[&tile]).copied();
        let (mut open, seeds): (Vec<Value>, Vec<Value>) = arriving.partition(|tile| inside.contains(tile));
        while let Some(tile) = open.pop() {
            if self.accumulators.insert(tile, self.cycles.len()).is_some() || inflows.contains_key(&tile) {
                continue;
            }
            let Some(op) = tile.definer() else { continue };
            let first = usize::from(op.name() == "arith.select");
            let candidates = op.operands().into_iter().enumerate().skip(first);
            let nearest = candidates.filter_map(|(at, operand)| Some((distances.get(&operand)?, at))).min();
            if let Some((_, at)) = nearest {
                open.push(op.operand(at));
                self.updates.extend(is_elementwise(op).then_some((op, at)));
            }
        }
        let loops: Vec<Op> = carried.filter_map(|tile| tile.owner()?.parent()).collect();
        let steps = members.iter().filter_map(|tile| tile.definer()).filter(|op| op.regions().is_empty());
        let counts = seeds.iter().all(|&seed| is_splat(seed))
            && steps.flat_map(|op| tiles_among(op.operands())).all(|tile| inside.contains(&tile) || is_splat(tile));
        let is_outside = |user: Op| !user.ancestors().any(|outer| loops.contains(&outer));
        let is_lasting_count = counts && members.iter().flat_map(|tile| tile.users()).any(is_outside);
        self.cycles.push(Cycle { loops, seeds, is_lasting_count });
    }

    /// If the update `op` is computed from a tile that counts rounds and outlasts them: the axes that this tile extends along.
    /// It would go on counting where the accumulator, operand `own`, skips an element.
    pub fn counter_behind(&self, op: Op, own: usize) -> Option<[bool; 2]> {
        let others = op.operands().into_iter().enumerate().filter(|&(at, _)| at != own);
        let (mut open, mut seen) = (tiles_among(others.map(|it| it.1).collect()).collect::<Vec<_>>(), HashSet::new());
        while let Some(tile) = open.pop() {
            if self.runs_around(tile, op) {
                if self.cycles[self.accumulators[&tile]].is_lasting_count {
                    return Some(tile_type(tile).shape.map(|size| size > 1));
                }
            } else if let Some(maker) = tile.definer().filter(|&maker| is_elementwise(maker) && seen.insert(maker)) {
                open.extend(tiles_among(maker.operands()));
            }
        }
        None
    }

    /// Which operand is the accumulator, if `op` updates one.
    pub fn accumulator_of(&self, op: Op) -> Option<usize> {
        self.updates.get(&op).copied()
    }

    /// Whether `tile` is the accumulator of a loop around `op`.
    pub fn runs_around(&self, tile: Value, op: Op) -> bool {
        let cycle = self.accumulators.get(&tile).map(|&cycle| &self.cycles[cycle]);
        cycle.is_some_and(|cycle| op.ancestors().any(|outer| cycle.loops.contains(&outer)))
    }

    /// The tiles that the accumulator `tile` starts from.
    pub fn seeds(&self, tile: Value) -> impl Iterator<Item = Value> {
        self.cycles[self.accumulators[&tile]].seeds.iter().copied()
    }
}
