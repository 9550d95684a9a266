//! Loads that many threads make, and that only some have a use for.
//!
//! Where a tensor has fewer elements than a block has threads, Triton has several threads load each element, and guards
//! the store so that one of them makes it. If that store is in place, the others' loads race with it, and no result can
//! show that. So a load whose value reaches nothing but stores under one guard is checked for its bounds where it stands,
//! and for races at the first of those stores. Nothing that orders memory may lie between the two.

use std::collections::{BTreeSet, HashMap};

use super::emitter::{Emitter, Value};
use super::flow::{Graph, only_computes};
use crate::Result;
use crate::syntax::{Instruction, Operand, Space};

/// How many instructions a value is followed through.
const FARTHEST: usize = 512;

/// By the instructions' indices.
#[derive(Default)]
pub(super) struct SpareLoads {
    loads: BTreeSet<usize>,
    /// Those that are checked before each store.
    due: HashMap<usize, Vec<usize>>,
}

fn is_plain(instruction: &Instruction<'_>, name: &str) -> bool {
    instruction.name() == name && instruction.space() == Space::Global && !instruction.is_ordered()
}

fn orders_nothing(instruction: &Instruction<'_>) -> bool {
    let is_collective = ["bar", "barrier", "wgmma", "tcgen05"].contains(&instruction.name());
    only_computes(instruction) && !is_collective
        || ["ld", "st"].contains(&instruction.name()) && !instruction.is_ordered() && !instruction.has("async")
}

/// The first of the stores that are all that this load's value reaches, before the instruction `end`.
fn first_store(graph: &Graph<'_>, load: usize, end: usize) -> Option<usize> {
    let (mut seen, mut stores, mut pending) = (BTreeSet::new(), BTreeSet::new(), graph.body[load].written());
    while let Some(register) = pending.pop() {
        if graph.directs[register] {
            return None;
        }
        for &index in graph.readers(register).iter().filter(|&&index| seen.insert(index)) {
            let user = &graph.body[index];
            if !(load + 1..end).contains(&index) {
                return None;
            }
            if is_plain(user, "st") && user.guard.is_some() {
                stores.insert(index);
            } else {
                pending.extend(only_computes(user).then(|| user.written())?);
            }
        }
        if seen.len() > FARTHEST {
            return None;
        }
    }
    let (first, body) = (*stores.first()?, graph.body);
    let Some(Operand::Register(guard) | Operand::Not(guard)) = body[first].guard else { return None };
    // Another lane may store what a shuffle has brought it. That is in order only if this address is stored to as well.
    let is_exchanged = seen.iter().any(|&index| body[index].has("sync"));
    let is_in_place = stores.iter().any(|&store| body[store].operands.first() == body[load].operands.get(1));
    let is_one_guard =
        graph.is_written_once(guard) && stores.iter().all(|&store| body[store].guard == body[first].guard);
    (is_one_guard && (is_in_place || !is_exchanged)).then_some(first)
}

impl SpareLoads {
    pub fn of(graph: &Graph<'_>) -> Self {
        let (body, mut found) = (graph.body, Self::default());
        let (labels, mut end) = (super::control::labels(body), body.len());
        for (index, instruction) in body.iter().enumerate().rev() {
            if let Some(store) = is_plain(instruction, "ld").then(|| first_store(graph, index, end)).flatten() {
                found.loads.insert(index);
                found.due.entry(store).or_default().push(index);
            }
            if labels.contains(&index) || !orders_nothing(instruction) {
                end = index;
            }
        }
        found
    }

    pub fn has(&self, load: usize) -> bool {
        self.loads.contains(&load)
    }
}

impl Emitter<'_, '_> {
    /// The slot of a spare load's address.
    fn spare_slot(&mut self, load: usize) -> String {
        self.frame_slot(&format!("spare{load}"), 8)
    }

    /// Notes the address of the current load, or zero before its guard has let it run.
    pub fn note_spare_load(&mut self, address: &Value) {
        let slot = self.spare_slot(self.index);
        self.store(address, &slot);
    }

    /// What precedes the current store.
    pub fn check_spare_loads(&mut self) -> Result<()> {
        let store = self.current;
        for load in self.flow.spare_loads.due.get(&self.index).cloned().unwrap_or_default() {
            self.current = self.function.body.as_ref().map(|body| &body[load]);
            let (bytes, slot) = (self.operand(0)?.parts().len() * self.ty()?.bytes(), self.spare_slot(load));
            let value = self.load(64, &slot);
            let has_run = self.with_constant("icmp ne", &value, 0);
            let address = self.address_in(Space::Global, value);
            self.when(&has_run, |emitter| {
                emitter.access(emitter.request("sim.load"), &address, bytes);
                Ok(())
            })?;
        }
        self.current = store;
        Ok(())
    }
}
