//! Spreads the rounds of an `scf.forall` or an `scf.parallel` over the blocks, warps or threads that its mapping names.
//!
//! Each of those units strides through the rounds, so that any bounds suit any launch. A loop inside a round is spread
//! only over the threads that run that round. So a helper with a mapped loop is copied for each [`Team`] that calls it.

use std::collections::HashMap;

use super::fresh_symbol;
use super::warp::{LAST_BARRIER, WARP};
use crate::Result;
use crate::describe::is_function;
use crate::dialect::ASSERT;
use crate::ir::{Attr, Block, Builder, Cx, Op, Symbols, Value};
use crate::unit::Unit;

const AXES: [&str; 3] = ["x", "y", "z"];
const WARPGROUP: i64 = 4 * WARP;

/// What a round is given to, the widest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Block,
    Warpgroup,
    Warp,
    Thread,
    Lane,
    /// Nothing: the rounds run in order.
    Sequence,
}

/// Where an axis of a loop goes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mapping {
    pub level: Level,
    pub is_linear: bool,
    /// Counted from x, or from `linear_dim_0`.
    pub position: usize,
}

impl Mapping {
    fn parse(spelling: &str, axis: usize) -> Option<Self> {
        let (level, place) = match spelling.strip_prefix("#gpu.loop_dim_map<processor = ") {
            Some(rest) if rest.starts_with("sequential") => return Some(Self::in_order(axis)),
            Some(rest) => rest.split(',').next()?.split_once('_')?,
            None => spelling.strip_prefix("#gpu.")?.trim_end_matches('>').split_once('<')?,
        };
        let level = match level {
            "block" => Level::Block,
            "warpgroup" => Level::Warpgroup,
            "warp" => Level::Warp,
            "thread" => Level::Thread,
            "lane" => Level::Lane,
            _ => return None,
        };
        let linear = place.strip_prefix("linear_dim_").and_then(|number| number.parse().ok());
        let position = linear.or_else(|| AXES.iter().position(|&name| name == place))?;
        Some(Self { level, is_linear: linear.is_some(), position })
    }

    fn in_order(axis: usize) -> Self {
        Self { level: Level::Sequence, is_linear: false, position: axis }
    }

    fn is_like(self, other: Self) -> bool {
        (self.level, self.is_linear) == (other.level, other.is_linear)
    }
}

/// The threads that run a piece of code between them.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Team {
    in_one_block: bool,
    /// How many adjacent threads of a block, unless it is all of them.
    threads: Option<i64>,
}

impl Team {
    fn of_round(self, level: Level) -> Self {
        match level {
            Level::Block => Self { in_one_block: true, ..self },
            Level::Sequence => self,
            _ => Self { threads: Some(self.threads.unwrap_or(i64::MAX).min(unit_threads(level))), ..self },
        }
    }
}

pub(crate) fn unit_threads(level: Level) -> i64 {
    match level {
        Level::Warpgroup => WARPGROUP,
        Level::Warp => WARP,
        _ => 1,
    }
}

fn is_mapped(op: Op) -> bool {
    matches!(op.name(), "scf.forall" | "scf.parallel") && op.has_attr("mapping")
}

fn is_lowered_here(op: Op) -> bool {
    is_mapped(op) || matches!(op.name(), "scf.forall" | "scf.parallel") && op.results().is_empty()
}

/// The mapping of each axis of a loop, and the mask of the units that may take part.
pub(crate) fn mappings(op: Op) -> Result<(Vec<Mapping>, Option<u64>)> {
    let tensors = op.result_types().into_iter().filter(|ty| ty.is_tensor() && op.name() == "scf.forall").count();
    let rank = op.body().map_or(0, |body| body.arguments().len()) - tensors;
    if op.results().len() > tensors || tensors > 0 && op.ancestors().any(|outer| outer.name() == "gpu.module") {
        let error = op.unsupported(format!("a mapped `{}` cannot have results", op.name()));
        return Err(error.with_help("store them in a memref, or combine them with `gpu.all_reduce`"));
    }
    let (mut all, mut mask) = (Vec::new(), None);
    for spelling in op.attr("mapping").and_then(Attr::elements).unwrap_or_default().iter().map(Attr::to_string) {
        if let Some(bits) = spelling.strip_prefix("#gpu.mask<") {
            mask = bits.trim_end_matches('>').parse::<i128>().ok().map(|bits| bits as u64);
            continue;
        }
        match Mapping::parse(&spelling, all.len()) {
            Some(mapping) if !all.contains(&mapping) => all.push(mapping),
            Some(_) => return Err(op.invalid(format!("two axes of this loop are mapped to {spelling}"))),
            None => return Err(op.unsupported(format!("a loop cannot be mapped to {spelling}"))),
        }
    }
    if all.len() > rank || mask.is_some() && !all.iter().all(|mapping| mapping.is_linear && mapping.is_like(all[0])) {
        return Err(op.invalid("a mapping has one entry for each axis, and a mask only if all are linear and alike"));
    }
    all.extend((all.len()..rank).map(Mapping::in_order));
    Ok((all, mask))
}

/// The loop that is all the work in the body of `outer`, if it goes to the same kind of unit along axes that are not
/// `taken` yet. The two are then spread as one, and this gives the axes that it takes.
fn continuation(outer: Op, like: Mapping, taken: [bool; 3]) -> Option<(Op, [bool; 3])> {
    let only_computes = |op: &Op| {
        matches!(op.dialect(), "arith" | "index" | "math")
            || matches!(op.name(), "memref.subview" | "memref.dim" | "scf.forall.in_parallel" | "scf.reduce")
    };
    let &[inner] = &outer.children().into_iter().filter(|op| !only_computes(op)).collect::<Vec<_>>()[..] else {
        return None;
    };
    let (all, _) = mappings(Some(inner).filter(|&op| is_mapped(op))?).ok()?;
    let fits = |mapping: &Mapping| !like.is_linear && mapping.is_like(like) && !taken[mapping.position];
    (!all.is_empty() && all.iter().all(fits)).then(|| (inner, with_axes(taken, &all)))
}

fn with_axes(taken: [bool; 3], mappings: &[Mapping]) -> [bool; 3] {
    [0, 1, 2].map(|axis| taken[axis] || mappings.iter().any(|mapping| mapping.position == axis))
}

/// A unit's place among those that share the rounds.
#[derive(Clone, Copy)]
struct Share {
    id: Value,
    count: Value,
}

/// Arithmetic on `index`, in which the tile passes can see which threads agree.
impl Builder<'_> {
    fn either(self, condition: Value, yes: Value, no: Value) -> Value {
        self.value("arith.select", &[condition, yes, no], yes.ty())
    }

    fn coordinates(self, id: &str, count: &str) -> [Share; 3] {
        let along = |name: &str, axis: &str| {
            self.op(name).attr_text("dimension", &format!("#gpu<dim {axis}>")).value(self.cx.ty("index"))
        };
        AXES.map(|axis| Share { id: along(id, axis), count: along(count, axis) })
    }

    fn linear(self, [x, y, z]: [Share; 3]) -> Share {
        [y, x].into_iter().fold(z, |outer, inner| Share {
            id: self.binary("arith.addi", self.binary("arith.muli", outer.id, inner.count), inner.id),
            count: self.binary("arith.muli", outer.count, inner.count),
        })
    }

    /// The thread's place among `threads` adjacent ones, or in its block.
    fn place_among(self, threads: Option<i64>) -> Share {
        let whole = self.linear(self.coordinates("gpu.thread_id", "gpu.block_dim"));
        let Some(size) = threads.map(|threads| self.index(threads)) else { return whole };
        let id = self.binary("arith.remui", whole.id, size);
        let left = self.binary("arith.subi", whole.count, self.binary("arith.subi", whole.id, id));
        Share { id, count: self.binary("arith.minui", left, size) }
    }

    /// The unit's place along each axis, or along the first alone if `is_linear`.
    fn shares(self, team: Team, Mapping { level, is_linear, .. }: Mapping) -> [Share; 3] {
        let alone = Share { id: self.index(0), count: self.index(1) };
        let size = self.index(unit_threads(level));
        // A warp that is not full takes rounds only if there is no other.
        let units = |threads: Share| Share {
            id: self.binary("arith.divui", threads.id, size),
            count: self.binary("arith.maxui", self.binary("arith.divui", threads.count, size), alone.count),
        };
        let in_line = |threads: Option<i64>| [units(self.place_among(threads)), alone, alone];
        match level {
            Level::Sequence => [alone; 3],
            Level::Block if team.in_one_block => [alone; 3],
            Level::Block => {
                let blocks = self.coordinates("gpu.block_id", "gpu.grid_dim");
                if is_linear { [self.linear(blocks), alone, alone] } else { blocks }
            }
            Level::Lane => in_line(Some(team.threads.unwrap_or(WARP).min(WARP))),
            _ if is_linear || team.threads.is_some() => in_line(team.threads),
            _ => {
                // Where a row of the block is not whole units, they can only be counted through.
                let [x, y, z] = self.coordinates("gpu.thread_id", "gpu.block_dim");
                let is_whole = self.test("ult", self.binary("arith.remui", x.count, size), alone.count);
                let (rows, line) = ([units(x), y, z], in_line(None));
                [0, 1, 2].map(|axis| Share {
                    id: self.either(is_whole, rows[axis].id, line[axis].id),
                    count: self.either(is_whole, rows[axis].count, line[axis].count),
                })
            }
        }
    }

    /// A unit's place among those that `mask` has a bit for. Any other gets a place past the end.
    fn masked(self, share: Share, mask: u64) -> Share {
        let (index, word) = (self.cx.ty("index"), self.cx.ty("i64"));
        let below = |end: Value| {
            let shift = self.value("arith.index_castui", &[self.binary("arith.minui", end, self.index(63))], word);
            let beyond = self.binary("arith.shli", self.int("i64", -1), shift);
            let beyond = self.either(self.test("ult", end, self.index(64)), beyond, self.int("i64", 0));
            let within = self.binary("arith.xori", beyond, self.int("i64", -1));
            let bits = self.binary("arith.andi", within, self.int("i64", mask as i64));
            self.value("arith.index_castui", &[self.value("math.ctpop", &[bits], word)], index)
        };
        let (id, count) = (below(share.id), below(share.count));
        let message = self.cx.string_attr("the mask of this loop's mapping leaves nothing to run it");
        self.op(ASSERT).operands(&[self.test("ult", self.index(0), count)]).attr("message", message).build();
        let count = self.binary("arith.maxui", count, self.index(1));
        let has_bit = self.test("ult", id, below(self.binary("arith.addi", share.id, self.index(1))));
        Share { id: self.either(has_bit, id, count), count }
    }

    /// A barrier of so many adjacent threads, or of the block.
    pub fn synchronize_among(self, threads: Option<i64>) {
        let word = |value: Value| self.index_to("i32", value);
        match threads {
            None => drop(self.op("gpu.barrier").build()),
            Some(WARP) => drop(self.op("nvvm.bar.warp.sync").operands(&[self.i32(-1)]).build()),
            Some(WARPGROUP) => {
                let group = self.div(word(self.place_among(None).id), WARPGROUP as usize);
                let id = self.binary("llvm.sub", self.i32(LAST_BARRIER), group);
                let threads = self.add(word(self.place_among(threads).count), WARP as usize - 1);
                let threads = self.binary("llvm.and", threads, self.i32(-WARP));
                self.op("nvvm.barrier").operand_groups(&[&[id], &[threads], &[]]).build();
            }
            Some(_) => {}
        }
    }
}

/// The start, the end and the step of each axis.
pub(crate) fn limits(b: Builder<'_>, op: Op) -> Vec<[Value; 3]> {
    let mut groups = op.operand_groups().into_iter().map(Vec::into_iter);
    let [starts, ends, steps] = ["staticLowerBound", "staticUpperBound", "staticStep"].map(|name| {
        let mut given = groups.next().unwrap_or_default();
        let Some(known) = op.attr(name).and_then(Attr::ints) else { return given.collect() };
        let value = |known: i64| if known == i64::MIN { given.next() } else { Some(b.index(known)) };
        known.into_iter().filter_map(value).collect::<Vec<Value>>()
    });
    starts.into_iter().zip(ends).zip(steps).map(|((start, end), step)| [start, end, step]).collect()
}

/// The first value, the step and the number of rounds of each axis.
pub(crate) fn ranges(b: Builder<'_>, op: Op) -> Vec<[Value; 3]> {
    let range = |[start, end, step]: [Value; 3]| {
        let length = b.binary("arith.subi", b.binary("arith.maxsi", start, end), start);
        [start, step, b.binary("arith.ceildivui", length, step)]
    };
    limits(b, op).into_iter().map(range).collect()
}

/// Where a loop stands in a nest that is spread as one: the axes that the loops around it have taken.
type Nest = Option<[bool; 3]>;

struct Spreader<'c> {
    cx: &'c Cx,
    uses_shared_memory: bool,
    /// A copy, as it was written, of each function that leads to a mapped loop.
    originals: HashMap<String, Op>,
    copies: HashMap<(String, Team), String>,
    waiting: Vec<(Op, Team)>,
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for module in root.children_named("gpu.module") {
        let ops = module.walk();
        if !ops.iter().any(|&op| is_lowered_here(op)) {
            continue;
        }
        let functions: Vec<Op> = module.children().into_iter().filter(|&op| is_function(op)).collect();
        let holders = functions.iter().copied().filter(|function| function.walk().into_iter().any(is_mapped));
        let leading = Symbols::new(&functions).leading_to(holders);
        let is_shared = |value: Value| value.ty().address_space() == Some(3) || value.ty().dialect() == "mosaic";
        let mut spreader = Spreader {
            cx,
            uses_shared_memory: ops.iter().flat_map(|op| op.defined_values()).any(is_shared),
            originals: leading.into_iter().map(|function| (function.symbol(), function.duplicate())).collect(),
            copies: HashMap::new(),
            waiting: functions.into_iter().map(|function| (function, Team::default())).collect(),
        };
        let outcome = spreader.functions(module);
        spreader.originals.into_values().for_each(Op::erase);
        outcome?;
    }
    Ok(())
}

impl<'c> Spreader<'c> {
    fn functions(&mut self, module: Op) -> Result<()> {
        let hides_call = |(op, name): &(Op, String)| op.callee().is_none() && self.originals.contains_key(name);
        if let Some((op, name)) = module.references().into_iter().find(hides_call) {
            return Err(op.unsupported(format!("`@{name}` holds a mapped loop, so it can only be called by name")));
        }
        while let Some((function, team)) = self.waiting.pop() {
            self.inside(function, team)?;
        }
        Ok(())
    }

    fn inside(&mut self, outer: Op, team: Team) -> Result<()> {
        for op in outer.regions().into_iter().flat_map(|region| region.blocks()).flat_map(Block::ops) {
            match op.callee().filter(|name| team != Team::default() && self.originals.contains_key(name)) {
                Some(name) => op.refer_to(self.cx.symbol_attr(&self.copy_for(op, name, team))),
                None if is_lowered_here(op) => self.spread(op, team, None)?,
                None => self.inside(op, team)?,
            }
        }
        Ok(())
    }

    fn copy_for(&mut self, call: Op, name: String, team: Team) -> String {
        let original = self.originals[&name];
        let make = || {
            let ((top, symbol), copy) = (fresh_symbol(self.cx, call, "round"), original.duplicate());
            copy.set_attr("sym_name", self.cx.string_attr(&symbol));
            top.insert(copy);
            self.waiting.push((copy, team));
            symbol
        };
        self.copies.entry((name, team)).or_insert_with(make).clone()
    }

    fn spread(&mut self, op: Op, outer: Team, nest: Nest) -> Result<()> {
        let (all, mask) = mappings(op)?;
        let (before, mut team) = (self.cx.before(op), outer);
        let (ranges, mut b) = (ranges(before, op), before);
        let mut axes: Vec<usize> = (0..all.len()).collect();
        axes.sort_by_key(|&axis| all[axis]);
        let groups: Vec<&[usize]> = axes.chunk_by(|&one, &other| all[one].is_like(all[other])).collect();

        let mut taken = with_axes(nest.unwrap_or_default(), &all);
        let may_continue = groups.len() == 1 && all[0].level != Level::Sequence;
        let inner = may_continue.then(|| continuation(op, all[0], taken)).flatten();
        let mut rounds = vec![before.index(0); all.len()];
        for group in groups {
            let (first, round_team) = (all[group[0]], team.of_round(all[group[0]].level));
            let shares = b.shares(team, first);
            let stride = |b, share, end| self.stride(b, share, end, Some(round_team).filter(|&it| it != team));
            if first.is_linear {
                let total = group.iter().fold(b.index(1), |all, &axis| b.binary("arith.muli", all, ranges[axis][2]));
                let mut rest;
                (b, rest) = stride(b, mask.map_or(shares[0], |mask| b.masked(shares[0], mask)), total);
                for &axis in group {
                    rounds[axis] = b.binary("arith.remui", rest, ranges[axis][2]);
                    rest = b.binary("arith.divui", rest, ranges[axis][2]);
                }
            } else if first.level == Level::Sequence {
                group.iter().for_each(|&axis| (b, rounds[axis]) = stride(b, shares[0], ranges[axis][2]));
            } else {
                if !may_continue {
                    taken = with_axes([false; 3], &group.iter().map(|&axis| all[axis]).collect::<Vec<_>>());
                }
                // Along an axis that no loop names, only the first unit works.
                for unnamed in (0..3).filter(|&axis| !taken[axis] && inner.is_none()) {
                    b = stride(b, shares[unnamed], b.index(1)).0;
                }
                for &axis in group.iter().rev() {
                    (b, rounds[axis]) = stride(b, shares[all[axis].position], ranges[axis][2]);
                }
            }
            team = round_team;
        }

        match inner {
            Some((inner, _)) => self.spread(inner, outer, Some(taken))?,
            None => self.inside(op, team)?,
        }
        let body = op.body().expect("a verified loop has a body");
        for ((variable, round), [start, step, _]) in body.arguments().into_iter().zip(rounds).zip(ranges) {
            variable.replace_uses_with(b.binary("arith.addi", start, b.binary("arith.muli", round, step)));
        }
        body.ops().into_iter().filter(|&op| Some(op) != body.terminator()).for_each(|op| b.insert(op));
        if nest.is_none() && all.iter().any(|mapping| !matches!(mapping.level, Level::Block | Level::Sequence)) {
            before.synchronize_among(outer.threads);
        }
        op.erase();
        Ok(())
    }

    /// Adds a loop over a unit's share of `end` rounds. Gives a builder in it, and the round. `unit` is the team of a
    /// round, if the loop makes a new one.
    fn stride(&self, b: Builder<'c>, share: Share, end: Value, unit: Option<Team>) -> (Builder<'c>, Value) {
        let start = b.either(b.test("ult", share.id, share.count), share.id, end);
        let body = b.op("scf.for").operands(&[start, end, share.count]).regions(1).build().regions()[0];
        let body = body.append_block(&[end.ty()], b.loc);
        let (inside, round) = (b.cx.before(b.cx.at_end(body, b.loc).op("scf.yield").build()), body.arguments()[0]);
        // Rounds that were written for units of their own now use the same shared memory, one after another.
        if let Some(unit) = unit.filter(|unit| self.uses_shared_memory && unit.threads != Some(1)) {
            inside.when(inside.test("ult", start, round), |b| b.synchronize_among(unit.threads));
        }
        (inside, round)
    }
}
