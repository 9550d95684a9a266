//! Where the values in a function's registers come from and go to.
//!
//! A compiler's PTX gives nearly every value a register of its own, so none of this needs to follow the branches.

use super::spare_loads::SpareLoads;
use crate::syntax::{Function, Instruction, Module, Operand};

/// The start of the names of what Mosaic's compiler adds to a kernel to report its failed checks.
const REPORTING: &str = "__mosaic_";

/// Each list has an answer for every register.
pub(super) struct Flow {
    /// It may be read before it is written.
    pub may_be_unset: Vec<bool>,
    /// It may decide which way the thread goes, so an atomic read into it may be a poll.
    pub steers: Vec<bool>,
    /// It has an effect that no select can throw away.
    pub is_used: Vec<bool>,
    /// It is what a compare-and-swap expects. A stale value does no harm there.
    pub is_guess: Vec<bool>,
    /// It may hold the result of a wgmma.
    pub is_accumulator: Vec<bool>,
    /// It points to what Mosaic's own code keeps to report a failed check.
    pub reports: Vec<bool>,
    pub spare_loads: SpareLoads,
}

pub(super) struct Graph<'f> {
    /// Whether each register guards an instruction, or is part of an address.
    pub directs: Vec<bool>,
    pub body: &'f [Instruction<'f>],
    /// The registers that each instruction writes and reads.
    sides: Vec<[Vec<usize>; 2]>,
    /// The instructions that write and read each register.
    users: Vec<[Vec<usize>; 2]>,
}

const BACKWARDS: usize = 0;
const FORWARDS: usize = 1;

impl<'f> Graph<'f> {
    pub fn readers(&self, register: usize) -> &[usize] {
        &self.users[register][FORWARDS]
    }

    pub fn is_written_once(&self, register: usize) -> bool {
        self.users[register][BACKWARDS].len() == 1
    }

    /// The registers that `roots` gives for some instruction, and all that those lead to through instructions that `pass`.
    fn spread(
        &self,
        direction: usize,
        roots: impl Fn(&'f Instruction<'f>) -> Vec<usize>,
        pass: impl Fn(&Instruction<'_>) -> bool,
    ) -> Vec<bool> {
        let (mut found, mut passed) = (vec![false; self.users.len()], vec![false; self.body.len()]);
        let mut pending: Vec<usize> = self.body.iter().flat_map(roots).collect();
        while let Some(register) = pending.pop() {
            if !std::mem::replace(&mut found[register], true) {
                for &index in &self.users[register][direction] {
                    if !std::mem::replace(&mut passed[index], true) && pass(&self.body[index]) {
                        pending.extend(&self.sides[index][1 - direction]);
                    }
                }
            }
        }
        found
    }
}

fn registers<'a>(operands: impl IntoIterator<Item = &'a Operand<'a>>) -> Vec<usize> {
    let mut found = Vec::new();
    operands.into_iter().for_each(|operand| operand.add_registers(&mut found));
    found
}

pub(super) fn only_computes(instruction: &Instruction<'_>) -> bool {
    let has_address = instruction.operands.iter().any(|operand| matches!(operand, Operand::Address(..)));
    instruction.has_results() && !has_address && instruction.name() != "call"
}

pub(super) fn is_wgmma(instruction: &Instruction<'_>) -> bool {
    instruction.name() == "wgmma" && instruction.has("mma_async")
}

pub(super) fn reports_failure(name: &str) -> bool {
    name.starts_with(REPORTING)
}

impl Flow {
    /// `slot` is the parameter that points to the fault slot, if the function has one.
    pub fn of(module: &Module<'_>, function: &Function<'_>, slot: Option<usize>) -> Self {
        let body = function.body.as_deref().unwrap_or_default();
        let sides: Vec<_> = body.iter().map(|instruction| [instruction.written(), instruction.read()]).collect();
        let mut users = vec![[Vec::new(), Vec::new()]; function.registers.len()];
        for (index, side) in (0..body.len()).flat_map(|index| [(index, 0), (index, 1)]) {
            sides[index][side].iter().for_each(|&register| users[register][side].push(index));
        }
        let is_set_once = |[writers, readers]: &[Vec<usize>; 2]| matches!(writers[..], [only] if body[only].guard.is_none() && readers.first().is_none_or(|&it| it > only));
        let names_reporting = |operand: &Operand<'_>| {
            let base = if let Operand::Address(parts, _) = operand { &parts[0] } else { operand };
            matches!(*base, Operand::Variable(index, _) if Some(index) == slot || reports_failure(module.variables[index].name))
        };
        let is_one_of =
            |names: &'static [&str]| move |instruction: &Instruction<'_>| names.contains(&instruction.name());
        let addresses = body.iter().flat_map(|it| &it.operands).filter(|it| matches!(it, Operand::Address(..)));
        let mut directs = vec![false; users.len()];
        registers(body.iter().flat_map(|it| &it.guard).chain(addresses)).into_iter().for_each(|it| directs[it] = true);
        let (graph, results) = (Graph { directs, body, sides, users }, registers(&function.results));
        Self {
            spare_loads: SpareLoads::of(&graph),
            may_be_unset: graph.users.iter().map(|users| !is_set_once(users)).collect(),
            steers: graph.spread(
                BACKWARDS,
                |it| match it.name() {
                    "ret" => [results.clone(), registers(&it.guard)].concat(),
                    "brx" | "call" => registers(it.guard.iter().chain(&it.operands)),
                    "st" if it.has("param") || it.has("local") => it.read(),
                    _ => registers(&it.guard),
                },
                |_| true,
            ),
            is_used: graph.spread(
                BACKWARDS,
                |it| match it.name() {
                    "ret" => [results.clone(), registers(&it.guard)].concat(),
                    "selp" => registers(it.operands.get(3)),
                    _ => [if only_computes(it) { Vec::new() } else { it.read() }, registers(&it.guard)].concat(),
                },
                |it| only_computes(it) && it.name() != "selp" && it.guard.is_none(),
            ),
            is_guess: graph.spread(
                BACKWARDS,
                |it| registers(it.operands.get(2).filter(|_| it.name() == "atom" && it.has("cas"))),
                is_one_of(&["mov", "and", "or", "cvt", "prmt"]),
            ),
            is_accumulator: graph.spread(
                FORWARDS,
                |it| if is_wgmma(it) { it.written() } else { Vec::new() },
                is_one_of(&["mov"]),
            ),
            reports: graph.spread(
                FORWARDS,
                |it| if it.operands.iter().any(names_reporting) { it.written() } else { Vec::new() },
                is_one_of(&["mov", "add", "mad", "cvta"]),
            ),
        }
    }
}
