//! Scans, and reductions by a function. Both keep the order of the elements, so a function need only be associative.
//!
//! Neighbours join in pairs, which gives a tile half as long, and so on. A pair lies in one thread's registers, or a shuffle
//! away. Once it lies in two warps, one pass through scratch memory gives each warp all that is left. A scan then goes back down
//! the tree, where each pair needs only what came before it, as in Brent and Kung's adder.

use mosaic_layout::{Bit, COLUMN, LANE_BITS, Layout, ROW, core};

use super::Lowerer;
use super::mask::Mask;
use super::reduce::identity;
use super::tile::Tile;
use crate::Result;
use crate::dialect::Scope;
use crate::ir::{Builder, Op, Value};
use crate::tiles::masks::joining_op;
use crate::tiles::{axis_of, tile_type, with};

/// An element of each tile. A function has no identity, so for one an `i1` follows, which says whether they are present.
type Item = Vec<Value>;

/// Tiles of one layout.
struct Items(Vec<Tile>);

impl Items {
    fn build(layout: &Layout, item: impl FnMut([usize; 2]) -> Item) -> Self {
        let items: Vec<Item> = layout.registers().into_iter().map(item).collect();
        Self((0..items[0].len()).map(|at| Tile::new(layout, items.iter().map(|item| item[at]).collect())).collect())
    }

    fn at(&self, at: [usize; 2]) -> Item {
        self.0.iter().map(|tile| tile.at(at)).collect()
    }

    fn layout(&self) -> &Layout {
        &self.0[0].layout
    }
}

/// Whether the tile is one constant, which no thread need tell another.
fn is_constant(tile: &Tile) -> bool {
    let first = tile.registers[0].constant();
    first.is_some() && tile.registers.iter().all(|register| register.constant() == first)
}

fn choose(b: Builder<'_>, condition: Value, yes: &[Value], no: &[Value]) -> Item {
    let one = |(&yes, &no): (&Value, &Value)| match condition.constant() {
        Some(0) => no,
        None if yes != no && (yes.constant().is_none() || yes.constant() != no.constant()) => {
            b.select(condition, yes, no)
        }
        _ => yes,
    };
    yes.iter().zip(no).map(one).collect()
}

#[derive(Clone, Copy)]
struct Tree<'c> {
    b: Builder<'c>,
    op: Op,
    axis: usize,
    scope: Scope,
}

impl<'c> Tree<'c> {
    fn of(b: Builder<'c>, op: Op) -> Self {
        Self { b, op, axis: axis_of(op), scope: tile_type(op.result(0)).scope }
    }

    /// A copy of the op's function.
    fn call(self, b: Builder<'c>, arguments: &[Value]) -> Item {
        let copy = self.op.duplicate();
        let (params, mut ops) = (copy.body().map(|body| body.arguments()).unwrap_or_default(), copy.children());
        params.into_iter().zip(arguments).for_each(|(param, &argument)| param.replace_uses_with(argument));
        let results = ops.pop().map(Op::operands).unwrap_or_default();
        ops.into_iter().for_each(|op| b.insert(op));
        copy.erase();
        results
    }

    fn join(self, first: &[Value], second: &[Value]) -> Item {
        let b = self.b;
        if self.op.regions().is_empty() {
            return vec![b.binary(&joining_op(self.op), first[0], second[0])];
        }
        let count = first.len() - 1;
        let ([has_first, has_second], arguments) =
            ([first[count], second[count]], [&first[..count], &second[..count]].concat());
        let joined = |b: Builder<'c>| [self.call(b, &arguments), vec![b.int("i1", 1)]].concat();
        let both = match [has_first.constant(), has_second.constant()] {
            [Some(0), _] => return second.to_vec(),
            [_, Some(0)] => return first.to_vec(),
            [Some(_), Some(_)] => return joined(b),
            _ => b.binary("llvm.and", has_first, has_second),
        };
        // A check in the function must not see an absent element.
        let is_pure =
            self.op.children().iter().all(|op| ["arith", "math"].contains(&op.dialect()) || op.name() == "gpu.yield");
        let (lone, types) = (choose(b, has_first, first, second), first.iter().map(|it| it.ty()).collect::<Vec<_>>());
        let mut item =
            if is_pure { choose(b, both, &joined(b), &lone) } else { b.choose(both, &types, joined, |_| lone) };
        if has_first.constant().or(has_second.constant()).is_some() {
            item[count] = b.int("i1", 1);
        }
        item
    }

    fn join_each(self, first: &Items, second: &Items) -> Items {
        Items::build(first.layout(), |at| self.join(&first.at(at), &second.at(at)))
    }

    /// What changes nothing when it is joined with an item such as this.
    fn nothing(self, mut item: Item) -> Item {
        let last = item.len() - 1;
        item[last] = match self.op.regions().is_empty() {
            true => identity(self.b, &joining_op(self.op), item[last].ty()),
            false => self.b.int("i1", 0),
        };
        item
    }

    /// Joins what each thread holds along the axis, in order.
    fn join_in_thread(self, items: &Items) -> Items {
        let offsets = items.layout().offsets(self.axis);
        Items::build(&items.layout().blocked(self.axis, 1), |at| {
            let line = offsets.iter().map(|&offset| items.at(with(at, self.axis, offset)));
            line.reduce(|all, next| self.join(&all, &next)).unwrap_or_default()
        })
    }

    fn lowest(self) -> Bit {
        Bit { axis: self.axis, step: 1 }
    }

    /// If neighbours lie in different warps: a layout in which each warp has the whole axis.
    fn within_warps(self, layout: &Layout) -> Option<Layout> {
        layout.thread_bit(self.lowest()).filter(|&index| index >= LANE_BITS)?;
        let whole =
            layout.map(layout.shape(), |index, bit| bit.filter(|bit| index < LANE_BITS || bit.axis != self.axis));
        let spread = whole.with_lanes(whole.register_bits(self.axis));
        Some(self.within_groups(&spread).unwrap_or(spread))
    }

    /// If groups of warps share the axis out, as they may for a function that commutes: a layout in which each has all of it.
    fn within_groups(self, layout: &Layout) -> Option<Layout> {
        layout.group_step().filter(|&(axis, _)| axis == self.axis).map(|_| layout.ungrouped())
    }
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn scan(&mut self, b: Builder<'c>, op: Op) -> Result<Tile> {
        let (tile, tree) = (self.operand(b, op, 0)?, Tree::of(b, op));
        let counted = self.neutralised(b, &tile, &self.counted(b, op, &tile, tree.axis), &joining_op(op));
        let [_, mut through] = self.prefixes(tree, &Items(vec![counted]));
        Ok(through.0.remove(0).with_mask(tile.mask))
    }

    pub(super) fn join_with_function(&mut self, b: Builder<'c>, op: Op) -> Result<Vec<Tile>> {
        let ((tiles, mut mask), tree) = (self.all_operands(b, op)?, Tree::of(b, op));
        let (layout, along) = (tiles[0].layout.clone(), [ROW, COLUMN].map(|axis| axis == tree.axis));
        let counted = self.real_part(b, op.operand(0)).intersection(b, &mask).along(along);
        let columns = tiles.into_iter().map(|tile| tile.registers).chain([self.present(b, &counted, &layout)]);
        let items = Items(columns.map(|registers| Tile::new(&layout, registers)).collect());
        let mut results = if op.is(mosaic_dialect::Opcode::ScanWith) {
            let [_, through] = self.prefixes(tree, &items);
            through.0
        } else {
            let totals =
                self.totals(tree, if op.has_attr("commutative") { tree.join_in_thread(&items) } else { items }).0;
            // A line is present if any of its elements is.
            let bits = mask.map_bits(|_| totals[totals.len() - 1].clone());
            mask = Mask { spans: mask.along(along.map(|is_along| !is_along)).spans, bits };
            totals
        };
        results.pop();
        Ok(results.into_iter().map(|tile| tile.with_mask(mask.clone())).collect())
    }

    fn moved_to(&mut self, tree: Tree<'c>, items: &Items, layout: &Layout) -> Items {
        let mut moved = Vec::new();
        for run in
            items.0.chunk_by(|a, b| a.registers[0].ty() == b.registers[0].ty() && !is_constant(a) && !is_constant(b))
        {
            if is_constant(&run[0]) {
                moved.push(Tile::build(layout, |_| run[0].registers[0]));
            } else {
                let unmasked = Vec::from_iter(run.iter().map(|tile| Tile::new(&tile.layout, tile.registers.clone())));
                moved.extend(self.convert_all(tree.b, &unmasked, layout, tree.scope));
            }
        }
        Items(moved)
    }

    /// The even and the odd elements along the axis, in one layout.
    fn pairs(&mut self, tree: Tree<'c>, items: &Items) -> [Items; 2] {
        let (Tree { b, axis, scope, .. }, half) = (tree, items.layout().without(tree.lowest()));
        let own = |odd: usize| Items::build(&half, |at| items.at(with(at, axis, 2 * at[axis] + odd)));
        let Some(index) = items.layout().thread_bit(tree.lowest()) else { return [0, 1].map(own) };
        let (own, is_odd) = (own(0), self.has_bit(b, index));
        let fetch = |tile: &Tile| match is_constant(tile) {
            true => tile.clone(),
            false => Tile::new(&half, self.exchange(b, &tile.registers, index, scope)),
        };
        let other = Items(own.0.iter().map(fetch).collect());
        [[&other, &own], [&own, &other]]
            .map(|[yes, no]| Items::build(&half, |at| choose(b, is_odd, &yes.at(at), &no.at(at))))
    }

    fn totals(&mut self, tree: Tree<'c>, mut items: Items) -> Items {
        while core(items.layout().shape()[tree.axis]) > 1 {
            if let Some(layout) = tree.within_warps(items.layout()) {
                items = self.moved_to(tree, &items, &layout);
            }
            let [even, odd] = self.pairs(tree, &items);
            items = tree.join_each(&even, &odd);
        }
        if let Some(layout) = tree.within_groups(items.layout()) {
            items = self.moved_to(tree, &items, &layout);
        }
        tree.join_in_thread(&items)
    }

    /// For each element, the join of all before it, and the same with itself.
    fn prefixes(&mut self, tree: Tree<'c>, items: &Items) -> [Items; 2] {
        let (Tree { b, axis, .. }, layout, is_reversed) = (tree, items.layout(), tree.op.has_attr("reverse"));
        let size = layout.shape()[axis];
        if core(size) == 1 {
            let mut running = std::collections::HashMap::new();
            for across in layout.offsets(1 - axis) {
                let mut all: Option<Item> = None;
                for at in
                    (0..size).map(|step| with([across; 2], axis, if is_reversed { size - 1 - step } else { step }))
                {
                    let own = items.at(at);
                    let through = all.as_ref().map_or_else(|| own.clone(), |all| tree.join(all, &own));
                    running.insert(at, [all.replace(through.clone()).unwrap_or_else(|| tree.nothing(own)), through]);
                }
            }
            return [0, 1].map(|which| Items::build(layout, |at| running[&at][which].clone()));
        }
        if let Some(gathered) = tree.within_warps(layout) {
            let gathered = self.moved_to(tree, items, &gathered);
            let [before, _] = self.prefixes(tree, &gathered);
            let before = self.moved_to(tree, &before, layout);
            let through = tree.join_each(&before, items);
            return [before, through];
        }
        let mut pair = self.pairs(tree, items);
        pair.rotate_left(is_reversed.into());
        let [before, through] = self.prefixes(tree, &tree.join_each(&pair[0], &pair[1]));
        let (middle, is_odd) =
            (tree.join_each(&before, &pair[0]), layout.thread_bit(tree.lowest()).map(|at| self.has_bit(b, at)));
        [[&before, &middle], [&middle, &through]].map(|mut sources| {
            sources.rotate_left(is_reversed.into());
            Items::build(layout, |at| {
                let [even, odd] = sources.map(|source| source.at(with(at, axis, at[axis] / 2)));
                match is_odd {
                    Some(is_odd) => choose(b, is_odd, &odd, &even),
                    None if at[axis] % 2 == 1 => odd,
                    None => even,
                }
            })
        })
    }
}
