//! Makes each dot an `mma`, and places the consumers' waits and releases.
//!
//! An MMA runs on until its result is first used, and a stage is released at the first wait that covers its last reader. In a
//! loop that only accumulates, a round's MMAs run on into the next round.

use std::collections::HashMap;

use mosaic_dialect::Opcode;

use super::FROM_DOT;
use super::operands::{Home, Operands};
use super::rings::{Rings, Side};
use crate::dialect::Scope;
use crate::ir::{Block, Builder, Cx, Op, Value};
use crate::tiles::memory_of;

/// The most MMAs that a wait can leave running.
const MOST_PENDING: usize = 32;

/// A ring, and the count of one of its stages.
type Stage = (usize, Value);

struct Running {
    mma: Op,
    /// Whether a later MMA adds to its result, which nothing else uses.
    is_continued: bool,
    releases: Vec<Stage>,
}

struct Placer<'a> {
    cx: &'a Cx,
    operands: &'a Operands,
    rings: &'a mut Rings,
    may_overlap: bool,
    /// The stage that stands for each load, and that of each batch.
    views: HashMap<Op, Value>,
    held: HashMap<usize, Stage>,
}

pub(super) fn place(cx: &Cx, kernel: Op, operands: &Operands, rings: &mut Rings, may_overlap: bool) {
    let mut placer = Placer { cx, operands, rings, may_overlap, views: HashMap::new(), held: HashMap::new() };
    kernel.body().into_iter().for_each(|body| placer.block(body));
}

/// Whether `op` is an MMA on any stage of this one's allocation.
fn reads(op: Op, stage: Value) -> bool {
    op.is_mma() && op.operands().iter().any(|&own| memory_of(own) == memory_of(stage))
}

fn wait(b: Builder<'_>, sums: Option<Value>, pending: usize) {
    let wait = b.op(Opcode::MmaWait.name()).attr("pending", b.cx.int_attr(b.cx.ty("i64"), pending as i64));
    let Some(sums) = sums else {
        wait.build();
        return;
    };
    let wait = wait.operands(&[sums]).results(&[sums.ty()]).build();
    sums.replace_uses_with(wait.result(0));
    wait.set_operand(0, sums);
}

impl Placer<'_> {
    fn release(&self, b: Builder<'_>, stages: impl IntoIterator<Item = Stage>) {
        stages.into_iter().for_each(|(ring, count)| self.rings.rings[ring].hand_to(b, Side::Producer, count));
    }

    fn block(&mut self, block: Block) {
        let (mut running, mut has_waited, mut is_synced) = (Vec::<Running>::new(), false, false);
        for op in block.ops() {
            let (b, after) = (self.cx.before(op), self.cx.after(op));
            if Some(op) == block.terminator() && !has_waited && self.run_on(block, &running) {
                return;
            }
            if let Some(last) = self.last_needed(op, &running) {
                // ptxas would move this wait up to the one before it, but it moves nothing across a barrier's loop.
                if let Some(&(ring, count)) = running[last].releases.first().filter(|_| has_waited) {
                    self.rings.rings[ring].wait_at(b, Side::Consumer, count);
                }
                let pending = running.len() - 1 - last;
                let ended: Vec<Running> = running.drain(..=last).collect();
                ended.iter().filter(|it| !it.is_continued).for_each(|it| wait(b, Some(it.mma.result(0)), pending));
                self.release(b, ended.into_iter().flat_map(|it| it.releases));
                has_waited = true;
            }
            let started =
                || block.ops().into_iter().take_while(|&it| it != op).flat_map(|it| it.walk().into_iter().chain([it]));
            if op.is(Opcode::Sync) && op.named_scope() == Scope::Block {
                // A buffer is free if a sync has come since its last reader ended.
                let buffer = self.operands.buffers.iter().find_map(|it| it.made.filter(|&(_, store)| store == op));
                if buffer.is_some_and(|(stage, _)| is_synced && !started().any(|it| reads(it, stage))) {
                    op.erase();
                    continue;
                }
                is_synced = true;
            }
            let releases = self.acquire(b, op);
            if op.is(Opcode::Dot) {
                running.iter_mut().for_each(|it| it.is_continued |= it.mma.result(0) == op.operand(2));
                running.push(Running { mma: self.start(b, op), is_continued: false, releases });
            } else if op.is(Opcode::LoadStaged) {
                op.operand(0).definer().into_iter().for_each(|load| op.set_operand(1, self.views[&load]));
                let tiles = releases.iter().flat_map(|&(ring, _)| &self.rings.rings[ring].tiles).map(|tile| tile.1);
                let tiles: Vec<Value> = tiles.collect();
                match running.iter_mut().rfind(|it| tiles.iter().any(|&tile| reads(it.mma, tile))) {
                    Some(reader) => reader.releases.extend(releases),
                    None => self.release(after, releases),
                }
            } else if op.walk().iter().any(|op| op.is(Opcode::Dot) || op.is(Opcode::LoadStaged)) {
                op.regions().into_iter().flat_map(|region| region.blocks()).for_each(|inner| self.block(inner));
                self.release(after, releases);
                has_waited = true;
            }
        }
    }

    /// The latest of the running MMAs that must have ended before `op`.
    fn last_needed(&self, op: Op, running: &[Running]) -> Option<usize> {
        let inner = op.walk();
        let starts_its_own = |op: &Op| op.is_mma() || op.is(Opcode::MmaWait);
        if op.next().is_none()
            || running.len() == MOST_PENDING
            || starts_its_own(&op)
            || inner.iter().any(|op| op.is(Opcode::Dot) || starts_its_own(op))
        {
            return running.len().checked_sub(1);
        }
        let mut used: Vec<Value> = inner.into_iter().chain([op]).flat_map(Op::operands).collect();
        if op.is(Opcode::Dot) && op.operand(2).users().len() == 1 {
            used.pop();
        }
        let overwritten = self.operands.buffers.iter().find_map(|it| it.made.filter(|&(_, store)| store == op));
        let is_needed = |it: &Running| {
            used.contains(&it.mma.result(0)) || overwritten.is_some_and(|(stage, _)| reads(it.mma, stage))
        };
        // Only the end of a chain has a result to wait for.
        let last = running.iter().rposition(is_needed)?;
        (last..running.len()).find(|&at| !running[at].is_continued)
    }

    /// Waits for the batches that `op` is the first to use, and gives the stages that it is the last to use.
    fn acquire(&mut self, b: Builder<'_>, op: Op) -> Vec<Stage> {
        for (number, batch) in self.rings.batches.iter().enumerate().filter(|(_, batch)| batch.users[0] == op) {
            let ring = &self.rings.rings[batch.ring];
            let count = ring.wait(b, Side::Consumer);
            ring.advance(b, Side::Consumer, count);
            self.views
                .extend(batch.loads.iter().enumerate().map(|(at, &load)| (load, ring.stage(b, number, at, count))));
            self.held.insert(number, (batch.ring, count));
        }
        let ended = self.rings.batches.iter().enumerate().filter(|(_, batch)| batch.users[1] == op);
        ended.map(|(number, _)| self.held[&number]).collect()
    }

    fn start(&self, b: Builder<'_>, dot: Op) -> Op {
        let homes = self.operands.homes[&dot];
        let [left, right] = [0, 1].map(|side| match homes[side].0 {
            Home::Registers => dot.operand(side),
            Home::Ring(load) => self.views[&load],
            Home::Buffer(number) => self.operands.buffers[number].made.map_or(dot.operand(side), |(stage, _)| stage),
        });
        let mma = b.op(Opcode::Mma.name()).operands(&[left, right, dot.operand(2)]).results(&dot.result_types());
        let flags = [
            ("transpose_a", homes[0].1),
            ("transpose_b", homes[1].1),
            ("tf32", dot.has_attr("precision")),
            (FROM_DOT, true),
        ];
        let mma =
            flags.into_iter().filter(|flag| flag.1).fold(mma, |mma, (name, _)| mma.attr_text(name, "unit")).build();
        dot.replace_with(&mma.results());
        mma
    }

    /// Lets a round's MMAs run on into the next round, if all of them only add to what the loop carries.
    fn run_on(&mut self, body: Block, running: &[Running]) -> bool {
        let (Some(counted), Some(exit)) = (body.parent().filter(|op| op.name() == "scf.for"), body.terminator()) else {
            return false;
        };
        let slot_of = |end: &Running| {
            let slot = exit.operands().iter().position(|&value| value == end.mma.result(0))?;
            let earlier = |sums: &Value| sums.definer().filter(|op| op.is_mma()).map(|op| op.operand(2));
            let first = std::iter::successors(Some(end.mma.result(0)), earlier).last()?;
            let is_alone = [first, end.mma.result(0)].iter().all(|sums| sums.users().len() == 1);
            (is_alone && first == body.arguments()[1 + slot]).then_some(slot)
        };
        let slots: Option<Vec<usize>> = running.iter().filter(|it| !it.is_continued).map(slot_of).collect();
        // The next round would overwrite a buffer, or the registers of a left operand.
        let is_safe = running.iter().all(|it| !it.mma.operand(0).ty().is_tensor())
            && counted.walk_named(Opcode::SharedStore.name()).is_empty();
        let Some(slots) = slots.filter(|slots| self.may_overlap && is_safe && !slots.is_empty()) else { return false };

        let (b, after) = (self.cx.before(exit), self.cx.after(counted));
        let stages: Vec<Stage> = running.iter().flat_map(|it| it.releases.clone()).collect();
        stages.iter().for_each(|&(ring, _)| self.rings.rings[ring].is_overlapped = true);
        let previous = |b: Builder<'_>, (ring, count): Stage| (ring, self.rings.rings[ring].previous(b, count));
        // With more than one left running, ptxas may serialise them.
        wait(b, None, 1);
        b.when(b.test("ne", body.arguments()[0], counted.operand(0)), |b| {
            self.release(b, stages.iter().map(|&stage| previous(b, stage)));
        });
        slots.into_iter().for_each(|slot| wait(after, Some(counted.result(slot)), 0));
        after.when(after.is_entered(counted), |b| {
            let next = |&(ring, _): &Stage| (ring, self.rings.rings[ring].count(b, Side::Consumer));
            self.release(b, stages.iter().map(|stage| previous(b, next(stage))));
        });
        true
    }
}
