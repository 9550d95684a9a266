//! Layout inference.
//!
//! Every tile, and every use of one, is a node. Joining a use to its tile means that no data moves, and the joins are
//! made from the most costly down. One that would put two different fixed layouts in one class is left out, so the
//! conversions fall on the smallest tiles outside the deepest loops. Layouts then flow through the ops that change a
//! shape, and a class that nothing constrains gets the layout that suits its memory accesses.
//!
//! Tiles that are computed from constants, splats and iotas alone take no part: each use computes its own.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::{Layouts, Opcode, Role};
use mosaic_layout::{Bit, COLUMN, LANE_BITS, Layout, ROW, Swizzle, core, spread_over_banks};

use super::masks::Masks;
use super::proxies::Proxies;
use super::tensor_memory::Placement;
use super::{Launch, axis_of, flow, is_elementwise, pending, tile_type, with};
use crate::Result;
use crate::dialect::{Scope, TileType};
use crate::ir::{Attr, Cx, Op, Value};
use crate::unit::Unit;

/// The fewest bytes that global memory moves at once.
const SECTOR: usize = 32;
/// The most elements of a slice that a thread keeps, if they are more than it had of the whole.
const MOST_COPIED: usize = 32;

#[derive(Default)]
pub(super) struct Plan {
    /// The layout in which to make each tile, where its op has the choice.
    pub made_in: HashMap<Value, Layout>,
    /// The layout that an op needs of each operand.
    pub needed: HashMap<(Op, usize), Layout>,
    /// The tiles that each use computes for itself.
    pub recomputed: HashSet<Value>,
    /// The kernel's `mosaic` ops.
    pub tile_ops: Vec<Op>,
    /// The operands that a scope's threads must agree on, where that is not proven.
    pub doubtful: HashMap<Op, Vec<(usize, Scope)>>,
    /// The shapes that the program gave to the tiles that have been padded.
    pub real_shapes: HashMap<Value, [usize; 2]>,
    /// The loads whose memory the same threads may also store to.
    pub updated: HashSet<Op>,
    pub masks: Masks,
    pub proxies: Proxies,
    pub tensor_memory: Placement,
}

struct Node {
    parent: usize,
    ty: TileType,
    layout: Option<Layout>,
    /// The longest run that any of the class's memory accesses can use.
    run: Option<usize>,
    /// How a shared tile that it is moved to or from is arranged.
    swizzle: Option<Swizzle>,
}

struct Solver<'a> {
    cx: &'a Cx,
    launch: &'a Launch,
    tensor_memory: &'a Placement,
    nodes: Vec<Node>,
    values: HashMap<Value, usize>,
    uses: Vec<(Op, usize, usize)>,
    /// An op that changes a shape, with its operand's node and its result's.
    reshapes: Vec<(Op, usize, usize)>,
}

pub(super) fn infer(unit: &Unit<'_>, kernel: Op, launch: &Launch) -> Result<Plan> {
    let (ops, mut plan, tensor_memory) = (kernel.walk(), Plan::default(), Placement::choose(unit, kernel, launch));
    let (nodes, values, uses, reshapes) = Default::default();
    let mut solver = Solver { cx: unit.cx, launch, tensor_memory: &tensor_memory, nodes, values, uses, reshapes };
    for &op in &ops {
        let is_simple = is_elementwise(op) || op.definition().is_some_and(|it| it.is_cheap);
        if is_simple
            && op.operands().iter().all(|operand| !operand.ty().is_tensor() || plan.recomputed.contains(operand))
        {
            plan.recomputed.extend(op.results());
        } else {
            solver.add_op(op)?;
        }
    }
    plan.tile_ops = ops.into_iter().filter(|op| op.dialect() == "mosaic").collect();
    solver.join_uses(&plan.recomputed, &pending::find(kernel));
    solver.propagate();
    solver.write(&mut plan);
    Ok(Plan { tensor_memory, ..plan })
}

/// The offsets and the shape of a slice.
pub(super) fn slice_of(op: Op) -> ([usize; 2], [usize; 2]) {
    let offsets = op.attr("offsets").and_then(Attr::ints).unwrap_or_default();
    ([offsets[0] as usize, offsets[1] as usize], tile_type(op.result(0)).shape)
}

/// The nearest layout in which the result of a concatenation is its operands' registers side by side.
pub(super) fn concatenable(op: Op, layout: &Layout) -> Layout {
    let ([left, right], axis) = ([0, 1].map(|at| tile_type(op.operand(at)).shape), axis_of(op));
    layout.sliceable(with([0; 2], axis, left[axis]), right)
}

/// The allocation that a shared tile is a view of.
pub(super) fn allocation_of(view: Value) -> Option<Op> {
    let op = view.definer()?;
    if op.is(Opcode::SharedAlloc) { Some(op) } else { allocation_of(*op.operands().first()?) }
}

/// Whether `op` accesses neighbouring elements of a memref.
fn moves_runs(op: Op) -> bool {
    use Opcode::*;
    matches!(op.opcode(), Some(Load | LoadIf | LoadRows | Store | StoreIf | StoreRows | Atomic | AtomicRows))
}

/// Whether all of a load's elements come from shared memory instead.
pub(super) fn is_staged(load: Op) -> bool {
    load.result(0).users().iter().all(|user| user.is(Opcode::LoadStaged))
}

/// How the threads share out the 16-byte pieces of the tile of a `copy_rows`.
pub(super) fn copy_layout(cx: &Cx, copy: Op, launch: &Launch) -> Option<Layout> {
    let (ty, scope) = (TileType::of_shared(cx, copy.the(Role::Shared).ty())?, tile_type(copy.the(Role::Rows)).scope);
    // A small tile would get shorter runs.
    let (rows, run) = (ty.shape[0], 16 / ty.element_bytes());
    let pieces = Layout::rows([rows, ty.shape[1] / run], scope.warps(launch.warps), 1, 16);
    Some(
        pieces
            .map(ty.shape, |_, bit| bit.map(|bit| if bit.axis == COLUMN { Bit::column(bit.step * run) } else { bit })),
    )
}

/// That of its row numbers. The lanes that copy pieces of one row each work out another of their warp's rows.
fn numbers_layout(pieces: &Layout) -> Layout {
    let rows = pieces.shape()[ROW];
    let mut own = Bit::range(ROW, 1, core(rows)).filter(|bit| !pieces.threads().contains(&Some(*bit)));
    let spare = |bit: &Option<Bit>| bit.filter(|bit| bit.axis == ROW).or_else(|| own.next());
    let lanes: Vec<Option<Bit>> = pieces.threads()[..LANE_BITS].iter().map(spare).collect();
    pieces.map([rows, 1], |index, bit| lanes.get(index).copied().unwrap_or(bit))
}

/// How many neighbours in a row one access of a warp covers.
fn covered(layout: &Layout, most: usize) -> usize {
    let lanes = &layout.threads()[..LANE_BITS];
    std::iter::successors(Some(layout.run(most)), |&run| lanes.contains(&Some(Bit::column(run))).then_some(2 * run))
        .last()
        .unwrap_or(1)
}

impl Solver<'_> {
    fn warps(&self, ty: TileType) -> usize {
        ty.scope.warps(self.launch.warps)
    }

    fn node(&mut self, ty: TileType) -> usize {
        self.nodes.push(Node { parent: self.nodes.len(), ty, layout: None, run: None, swizzle: None });
        self.nodes.len() - 1
    }

    fn find(&self, node: usize) -> usize {
        std::iter::successors(Some(node), |&node| Some(self.nodes[node].parent).filter(|&parent| parent != node))
            .last()
            .unwrap_or(node)
    }

    fn layout(&self, node: usize) -> Option<&Layout> {
        self.nodes[self.find(node)].layout.as_ref()
    }

    /// Sets a class's layout unless it has one, and says whether it did.
    fn suggest(&mut self, node: usize, layout: Layout) -> bool {
        let root = self.find(node);
        let slot = &mut self.nodes[root].layout;
        slot.is_none() && slot.replace(layout).is_none()
    }

    fn add_op(&mut self, op: Op) -> Result<()> {
        let tiles = |values: Vec<Value>| values.into_iter().filter(|value| value.ty().is_tensor());
        let shared_node =
            tiles(op.results()).next().filter(|_| !flow::is_structured(op)).map(|result| self.node(tile_type(result)));
        for value in tiles(op.defined_values()) {
            let node = shared_node.unwrap_or_else(|| self.node(tile_type(value)));
            self.values.insert(value, node);
        }
        for (inside, result) in flow::twins(op).into_iter().filter(|(inside, _)| inside.ty().is_tensor()) {
            self.values.insert(inside, self.values[&result]);
        }
        let (result, targets) = (tiles(op.results()).next().map(|result| self.values[&result]), flow::targets(op));
        let (mut own, layouts) = (result, op.definition().map(|it| it.layouts));
        let mut all_tiles = None;
        for (at, operand) in op.operands().into_iter().enumerate().filter(|(_, operand)| operand.ty().is_tensor()) {
            let keeps_layout = match layouts {
                None => is_elementwise(op),
                Some(Layouts::Alike) => true,
                Some(Layouts::Like(role)) => op.role(at) == Some(role),
                Some(Layouts::Derived | Layouts::Fixed) => false,
            };
            let node = match targets.iter().find(|&&(position, _)| position == at) {
                Some((_, target)) => self.values[target],
                None if op.role(at) == Some(Role::Tiles) && !keeps_layout => {
                    *all_tiles.get_or_insert_with(|| self.node(tile_type(operand)))
                }
                None => own.filter(|_| keeps_layout).unwrap_or_else(|| self.node(tile_type(operand))),
            };
            self.uses.push((op, at, node));
            own.get_or_insert(node);
            match (op.opcode(), result) {
                (Some(Opcode::CopyRows), _) => {
                    copy_layout(self.cx, op, self.launch).map(|pieces| self.suggest(node, numbers_layout(&pieces)));
                }
                _ if op.role(at) == Some(Role::Rows) => self.reshapes.extend(own.map(|tile| (op, node, tile))),
                (_, Some(result)) if layouts == Some(Layouts::Derived) => self.reshapes.push((op, node, result)),
                (Some(Opcode::Gather), Some(result)) => {
                    // Each lane has all the warp's own numbers, and gets those of some of the warps.
                    let (own, all) = (tile_type(operand).shape, self.nodes[result].ty.shape);
                    self.suggest(node, Layout::rows([1, 1], 1, 1, 1).resized(own));
                    self.suggest(result, Layout::rows([1, all[1]], 1, 1, usize::MAX).resized(all));
                }
                (Some(Opcode::UnpackInt4), Some(result)) => {
                    for (node, run) in [(node, 1), (result, 2)] {
                        let ty = self.nodes[node].ty;
                        self.suggest(node, Layout::mma(ty.shape, self.warps(ty), run));
                    }
                }
                (Some(Opcode::Mma | Opcode::MmaScaled), _)
                    if let Some(home) = self.tensor_memory.homes.get(&op.result(0)) =>
                {
                    let ty = tile_type(operand);
                    self.suggest(node, home.layout(ty.shape, self.warps(ty)));
                }
                (Some(Opcode::Mma | Opcode::MmaScaled), _) => {
                    let ty = tile_type(operand);
                    self.suggest(
                        node,
                        Layout::mma(
                            ty.shape,
                            self.warps(ty),
                            if op.role(at) == Some(Role::Accumulator) { 2 } else { (4 / ty.element_bytes()).max(1) },
                        ),
                    );
                }
                _ => {}
            }
        }
        own.map_or(Ok(()), |node| self.add_preferences(op, node))
    }

    fn add_preferences(&mut self, op: Op, node: usize) -> Result<()> {
        let ty = self.nodes[node].ty;
        let (run, warps) = (16 / ty.element_bytes(), self.warps(ty));
        match op.opcode() {
            _ if moves_runs(op) => self.nodes[node].run = Some(run),
            Some(Opcode::LoadInt4) => self.nodes[node].run = Some(2 * run),
            Some(Opcode::SharedLoad | Opcode::LoadStaged | Opcode::SharedStore) => {
                let alloc = allocation_of(op.the(Role::Shared));
                let whole = alloc.and_then(|alloc| Some((alloc, TileType::of_shared(self.cx, alloc.result(0).ty())?)));
                let swizzle =
                    whole.map(|(alloc, whole)| Swizzle::new(whole.shape, ty.element_bytes(), whole.swizzle_of(alloc)));
                (self.nodes[node].run, self.nodes[node].swizzle) = (Some(run), swizzle);
            }
            Some(Opcode::Convert) => {
                self.nodes[node].layout = Some(match op.attr("layout").and_then(Attr::string).unwrap_or_default().as_str() {
                    "rows" => Layout::rows(ty.shape, warps, run, usize::MAX),
                    "columns" => Layout::rows([ty.shape[1], ty.shape[0]], warps, run, usize::MAX).transposed(),
                    "elements" => Layout::rows(ty.shape, warps, 1, usize::MAX),
                    "mma" => Layout::mma(ty.shape, warps, 2),
                    text => Layout::parse(text, ty.shape, warps).map_err(|why| {
                        let help = "a layout is \"rows\", \"columns\", \"elements\", \"mma\", or bits such as \"lanes c2 c4 r1 r2 r4, warps r16 r32\"";
                        op.invalid(format!("cannot read the layout \"{text}\": {why}")).with_help(help)
                    })?,
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn join_uses(&mut self, recomputed: &HashSet<Value>, pending: &HashMap<Value, Op>) {
        let cost = |value: Value, user: Op| {
            // A tile is converted where it is made, and a block argument where its block starts.
            let loops = value.definer().unwrap_or(user).ancestors().filter(|&outer| flow::is_loop(outer));
            (pending.contains_key(&value), loops.count(), tile_type(value).bytes())
        };
        let mut joins: Vec<(Op, Value, usize)> =
            self.uses.iter().map(|&(op, at, node)| (op, op.operand(at), node)).collect();
        joins.retain(|(_, value, _)| !recomputed.contains(value));
        joins.sort_by_cached_key(|&(op, value, _)| std::cmp::Reverse(cost(value, op)));
        for (_, value, node) in joins {
            let [keep, merge] = [self.find(self.values[&value]), self.find(node)];
            let [keep, merge] = [keep.min(merge), keep.max(merge)];
            let (layout, Node { run, swizzle, .. }) = (self.nodes[merge].layout.clone(), &self.nodes[merge]);
            let (run, swizzle) = (*run, *swizzle);
            let kept = &mut self.nodes[keep];
            if kept.layout.is_none() || layout.is_none() || kept.layout == layout {
                kept.layout = kept.layout.take().or(layout);
                kept.run = kept.run.max(run);
                kept.swizzle = kept.swizzle.into_iter().chain(swizzle).min_by_key(|swizzle| swizzle.pitch);
                self.nodes[merge].parent = keep;
            }
        }
    }

    fn propagate(&mut self) {
        loop {
            while self.reshapes.clone().into_iter().filter(|&(op, from, to)| self.pass_through(op, from, to)).count()
                > 0
            {}
            let open = (0..self.nodes.len())
                .filter(|&node| self.nodes[node].parent == node && self.nodes[node].layout.is_none());
            let Some(largest) = open
                .rev()
                .max_by_key(|&node| (!self.only_follows(node), self.nodes[node].ty.shape.iter().product::<usize>()))
            else {
                return;
            };
            self.nodes[largest].layout = Some(self.free_choice(largest));
        }
    }

    /// Whether the class is a step in a rearrangement, with no access to memory that it could suit.
    fn only_follows(&self, class: usize) -> bool {
        let rearranges = |&(op, from, to): &(Op, usize, usize)| {
            matches!(op.opcode(), Some(Opcode::Reshape | Opcode::Concat | Opcode::Transpose))
                && [self.find(from), self.find(to)].contains(&class)
        };
        self.nodes[class].run.is_none() && self.reshapes.iter().any(rearranges)
    }

    fn pass_through(&mut self, op: Op, from: usize, to: usize) -> bool {
        let [from_shape, to_shape] = [from, to].map(|node| self.nodes[node].ty.shape);
        match (op.opcode(), self.layout(from), self.layout(to)) {
            (Some(Opcode::Reduce | Opcode::ReduceWith), Some(layout), None) => {
                self.suggest(to, layout.resized(to_shape))
            }
            (Some(Opcode::Sort), Some(layout), None) if from_shape == to_shape => self.suggest(to, layout.clone()),
            (Some(Opcode::Reshape), Some(layout), None) => {
                layout.reshaped(to_shape).is_some_and(|it| self.suggest(to, it))
            }
            (Some(Opcode::Reshape), None, Some(layout)) => {
                layout.reshaped(from_shape).is_some_and(|it| self.suggest(from, it))
            }
            (Some(Opcode::Concat), Some(layout), None) => self.suggest(to, concatenable(op, &layout.resized(to_shape))),
            (Some(Opcode::Concat), None, Some(layout)) => {
                self.suggest(from, concatenable(op, layout).resized(from_shape))
            }
            (Some(Opcode::Slice), Some(layout), None) => {
                // Where threads would hold many copies, a conversion is cheaper than all that follows in that layout.
                let part = layout.sliceable(slice_of(op).0, to_shape).resized(to_shape);
                let is_light = part.registers().len() <= layout.registers().len().max(MOST_COPIED);
                is_light && self.suggest(to, part)
            }
            (Some(Opcode::Transpose), Some(layout), None) => self.suggest(to, layout.transposed()),
            (Some(Opcode::Transpose), None, Some(layout)) => self.suggest(from, layout.transposed()),
            (Some(Opcode::Broadcast | Opcode::Slice), None, Some(layout)) => {
                self.suggest(from, layout.resized(from_shape))
            }
            (_, None, Some(layout)) if !op.all(Role::Rows).is_empty() => self.suggest(from, layout.resized(from_shape)),
            _ => false,
        }
    }

    fn free_choice(&self, class: usize) -> Layout {
        let Node { ty, run, swizzle, .. } = self.nodes[class];
        let into_class =
            self.reshapes.iter().filter(|&&(op, _, to)| op.is(Opcode::Broadcast) && self.find(to) == class);
        match (run, into_class.filter_map(|&(_, from, _)| self.layout(from)).next()) {
            (None, Some(source)) => source.spread(ty.shape),
            _ => {
                let most = 16 / ty.element_bytes();
                let line = swizzle
                    .filter(|swizzle| swizzle.span > 0)
                    .map_or(usize::MAX, |swizzle| swizzle.span / swizzle.element);
                let layout = Layout::rows(ty.shape, self.warps(ty), run.unwrap_or(most), line);
                swizzle
                    .map(|swizzle| spread_over_banks(&layout, &swizzle, layout.run(16 / swizzle.element)))
                    .unwrap_or(layout)
            }
        }
    }

    /// `layout`, unless a global access in it would waste most of each sector, or split a byte.
    fn for_global_access(&self, op: Op, ty: TileType, layout: Layout) -> Layout {
        let per_byte = if op.is(Opcode::LoadInt4) { 2 } else { 1 };
        let run = 16 * per_byte / ty.element_bytes();
        let mut best = layout.coalesced(run);
        if best.run(per_byte) < per_byte {
            best = best.map(ty.shape, |_, bit| bit.filter(|&bit| bit != Bit { axis: COLUMN, step: 1 }));
        }
        // The L1 cache keeps the other half of a sector for the next load, but each store goes on to L2.
        let least = if moves_runs(op) && !op.results().is_empty() { SECTOR / 2 } else { SECTOR };
        let enough = covered(&best, run).min(least * per_byte / ty.element_bytes());
        if covered(&layout, run) >= enough && layout.run(per_byte) == per_byte { layout } else { best }
    }

    fn write(&self, plan: &mut Plan) {
        let layout_of = |node: usize| self.layout(node).cloned().expect("every class has a layout");
        for (&value, &node) in &self.values {
            let load = value.definer().filter(|&op| moves_runs(op) && !is_staged(op) || op.is(Opcode::LoadInt4));
            let layout = load
                .map_or_else(|| layout_of(node), |op| self.for_global_access(op, tile_type(value), layout_of(node)));
            plan.made_in.insert(value, layout);
        }
        for &(op, at, node) in &self.uses {
            let ty = tile_type(op.operand(at));
            let layout = match op.opcode() {
                // Row numbers and predicates follow the tile that is moved.
                _ if moves_runs(op) && op.role(at) != Some(Role::Tile) => op
                    .results()
                    .first()
                    .map_or_else(|| &plan.needed[&(op, 0)], |it| &plan.made_in[it])
                    .resized(ty.shape),
                _ if moves_runs(op) => self.for_global_access(op, ty, layout_of(node)),
                Some(Opcode::Broadcast) => plan.made_in[&op.result(0)].resized(ty.shape),
                Some(Opcode::Slice) => layout_of(node).sliceable(slice_of(op).0, slice_of(op).1),
                Some(Opcode::Concat) => concatenable(op, &plan.made_in[&op.result(0)]).resized(ty.shape),
                Some(Opcode::Scan | Opcode::ScanWith | Opcode::ReduceWith | Opcode::Sort)
                    if !op.has_attr("commutative")
                        && layout_of(node).group_step().is_some_and(|(axis, _)| axis == axis_of(op)) =>
                {
                    layout_of(node).ungrouped()
                }
                _ => layout_of(node),
            };
            plan.needed.insert((op, at), layout);
        }
    }
}
