//! The values that one pending accumulator passes through, and when its columns are in use.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use mosaic_dialect::{Opcode, Role};

use super::{Home, entering, waits_for};
use crate::dialect::{Scope, TileType};
use crate::ir::{Block, Cx, Op, Value};
use crate::tiles::pipeline::Order;
use crate::tiles::{flow, int_attr, pending};

#[derive(Default)]
pub(super) struct Chain {
    pub values: Vec<Value>,
    pub mmas: Vec<Op>,
}

pub(super) struct Chains {
    pub all: Vec<Chain>,
    numbers: HashMap<Value, usize>,
}

fn blocks(op: Op) -> Vec<Option<Block>> {
    op.regions().into_iter().map(|region| region.first_block()).collect()
}

fn is_branch(op: Op) -> bool {
    flow::is_structured(op) && !flow::is_loop(op)
}

impl Chains {
    pub fn find(kernel: Op) -> Self {
        let (pending, ops) = (pending::find(kernel), kernel.walk());
        let mut links: HashMap<Value, Vec<Value>> = HashMap::new();
        for &op in &ops {
            let added = op.is_mma().then(|| (op.the(Role::Accumulator), op.result(0)));
            let handed = flow::targets(op).into_iter().map(|(at, target)| (op.operand(at), target));
            for (from, to) in handed.chain(flow::twins(op)).chain(added).filter(|it| pending.contains_key(&it.0)) {
                links.entry(from).or_default().push(to);
                links.entry(to).or_default().push(from);
            }
        }
        let mut this = Self { all: Vec::new(), numbers: HashMap::new() };
        for mma in ops.into_iter().filter(|op| op.is_mma()) {
            let (mut open, mut values) = (vec![mma.result(0)], Vec::new());
            while let Some(value) = open.pop() {
                if !this.numbers.contains_key(&value) {
                    this.numbers.insert(value, this.all.len());
                    values.push(value);
                    open.extend(links.get(&value).into_iter().flatten());
                }
            }
            this.all.extend((!values.is_empty()).then_some(Chain { values, mmas: Vec::new() }));
            this.all[this.numbers[&mma.result(0)]].mmas.push(mma);
        }
        this
    }

    /// For each chain, the stretch of the kernel's text in which one of its values is needed.
    pub fn lives(&self, kernel: Op) -> Vec<Range<usize>> {
        let order = Order::of(kernel);
        let life = |chain: &Chain| {
            let makers = chain.values.iter().filter_map(|it| it.definer().or_else(|| it.owner()?.parent()));
            let users = chain.values.iter().flat_map(|value| {
                let block = value.definer().map(Op::block).or(value.owner());
                value.users().into_iter().filter_map(move |user| user.within(block?))
            });
            let ops: Vec<Op> = makers.chain(users).collect();
            let start = ops.iter().map(|&op| order.start(op)).min().unwrap_or(0);
            start..ops.iter().map(|&op| order.end(op) + 1).max().unwrap_or(0)
        };
        self.all.iter().map(life).collect()
    }

    /// The chains in which a value is used after another has taken its place.
    pub fn clashes(&self, kernel: Op) -> HashSet<usize> {
        let mut found = HashSet::new();
        kernel.body().into_iter().for_each(|body| self.follow_values(body, HashSet::new(), &mut found));
        found
    }

    /// `current` are the values that their chains' columns hold at the start of the block.
    fn follow_values(&self, block: Block, mut current: HashSet<Value>, found: &mut HashSet<usize>) {
        let define = |values: Vec<Value>, current: &mut HashSet<Value>, found: &mut HashSet<usize>| {
            let mut seen = HashSet::new();
            for (value, &number) in values.into_iter().filter_map(|it| Some((it, self.numbers.get(&it)?))) {
                found.extend((!seen.insert(number)).then_some(number));
                current.insert(value);
            }
        };
        define(block.arguments(), &mut current, found);
        for op in block.ops() {
            found.extend(op.operands().iter().filter(|it| !current.contains(it)).filter_map(|it| self.numbers.get(it)));
            let written = op.walk().into_iter().chain([op]).flat_map(|inner| match inner.is_mma() {
                true => inner.results(),
                false => entering(inner, &self.numbers).into_iter().map(|(_, target)| target).collect(),
            });
            let (written, before): (HashSet<usize>, _) =
                (written.map(|it| self.numbers[&it]).collect(), current.clone());
            current.retain(|value| !written.contains(&self.numbers[value]));
            for inner in blocks(op).into_iter().flatten() {
                self.follow_values(inner, if is_branch(op) { &before } else { &current }.clone(), found);
            }
            define(op.results(), &mut current, found);
        }
    }

    /// The ops that must first wait for all products, if the chains have these homes.
    pub fn drains(&self, cx: &Cx, kernel: Op, homes: &HashMap<usize, Home>, scope: Scope) -> HashSet<Op> {
        let element = |mma: &Op| TileType::of_shared(cx, mma.the(Role::B).ty()).map(|ty| ty.element_bytes());
        let is_mixed = |chain: &Chain| chain.mmas.iter().any(|mma| element(mma) != element(&chain.mmas[0]));
        let mixed =
            self.all.iter().map(|chain| is_mixed(chain) || chain.mmas.iter().any(|it| it.is(Opcode::MmaScaled)));
        let (heads, drains) = Default::default();
        let mut walk = Running { chains: self, homes, scope, mixed: mixed.collect(), heads, drains, has_grown: true };
        while std::mem::take(&mut walk.has_grown) {
            walk.pass(kernel.body(), HashSet::new());
        }
        walk.drains
    }
}

/// Follows which chains may have a product running.
struct Running<'a> {
    chains: &'a Chains,
    homes: &'a HashMap<usize, Home>,
    scope: Scope,
    /// For each chain, whether it has scales or several kinds of instruction. Only those of one kind keep their order.
    mixed: Vec<bool>,
    /// At the start of a round of each loop, as far as the passes so far have shown.
    heads: HashMap<Op, HashSet<usize>>,
    drains: HashSet<Op>,
    has_grown: bool,
}

impl Running<'_> {
    fn pass(&mut self, block: Option<Block>, mut running: HashSet<usize>) -> HashSet<usize> {
        let (numbers, homes) = (&self.chains.numbers, self.homes);
        let placed = |value: &Value| numbers.get(value).copied().filter(|number| homes.contains_key(number));
        for op in block.into_iter().flat_map(Block::ops) {
            let own = op.results().first().filter(|_| op.is_mma()).and_then(placed);
            let restarted = own.filter(|&number| self.mixed[number] || op.the(Role::A).ty().is_tensor());
            let mut written = entering(op, numbers).into_iter().filter_map(|it| placed(&it.1)).chain(restarted);
            if written.any(|number| running.iter().any(|other| homes[other].overlaps(homes[&number]))) {
                self.drains.insert(op);
            }
            let waits = op.is(Opcode::MmaWait) && waits_for(op, self.scope);
            if self.drains.contains(&op) || waits && int_attr(op, "pending") == 0 {
                running.clear();
            } else if let Some(number) = op.operands().first().filter(|_| waits).and_then(placed) {
                running.remove(&number);
            }
            running.extend(own);
            if is_branch(op) {
                running = blocks(op).into_iter().flat_map(|arm| self.pass(arm, running.clone())).collect();
            } else if !op.regions().is_empty() {
                running.extend(self.heads.get(&op).into_iter().flatten());
                let known = running.len();
                for inner in blocks(op) {
                    running.extend(self.pass(inner, running.clone()));
                }
                self.has_grown |= running.len() > known;
                self.heads.insert(op, running.clone());
            }
        }
        running
    }
}
