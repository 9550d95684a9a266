//! Follows how many registers each warpgroup has, which `mosaic.set_registers` changes for good.

use std::collections::HashMap;

use mosaic_abi::ErrorKind;

use super::roles::may_reach;
use super::uniformity::Uniformity;
use super::{Launch, int_attr};
use crate::Result;
use crate::ir::Op;

const SET: &str = "mosaic.set_registers";

/// The least and the most registers that a thread may have at some point.
type Range = (usize, usize);

fn hull(first: Range, second: Range) -> Range {
    (first.0.min(second.0), first.1.max(second.1))
}

/// The registers that each thread starts with when one block has a multiprocessor to itself.
fn initial_registers(launch: &Launch) -> usize {
    (65_536 / (32 * launch.warps) / 8 * 8).min(256)
}

pub(super) struct Registers {
    initial: usize,
    /// Before each op that some warpgroup may reach. It is empty if the count never changes.
    before: HashMap<Op, Range>,
}

impl Registers {
    pub fn follow(kernel: Op, launch: &Launch, uniformity: &Uniformity) -> Result<Self> {
        check_budget(kernel, launch, uniformity)?;
        let mut this = Self { initial: initial_registers(launch), before: HashMap::new() };
        if !kernel.walk_named(SET).is_empty() {
            for group in 0..launch.warps / 4 {
                this.pass(kernel.children(), (this.initial, this.initial), 128 * group, uniformity);
            }
        }
        Ok(this)
    }

    /// Takes one thread through `ops`, and gives what it has after them.
    fn pass(&mut self, ops: Vec<Op>, mut has: Range, thread: usize, uniformity: &Uniformity) -> Range {
        let asked = |op: Op| (int_attr(op, "count"), int_attr(op, "count"));
        for op in ops {
            self.before.entry(op).and_modify(|known| *known = hull(*known, has)).or_insert(has);
            let mut bodies: Vec<Vec<Op>> = op
                .regions()
                .into_iter()
                .map(|region| region.first_block().map_or_else(Vec::new, |it| it.ops()))
                .collect();
            let is_choice = matches!(op.name(), "scf.if" | "scf.index_switch");
            if op.name() == SET {
                has = asked(op);
            } else if !is_choice {
                // A loop may start a round with any count that it sets, and may have no round.
                has = op
                    .walk_named(SET)
                    .into_iter()
                    .filter(|&set| may_reach(set, thread, uniformity))
                    .map(asked)
                    .fold(has, hull);
            } else if let Some(taken) = uniformity.known(op.operand(0)).filter(|_| op.name() == "scf.if") {
                bodies.remove(usize::from(taken[thread] != 0));
            }
            has = bodies
                .into_iter()
                .map(|body| self.pass(body, has, thread, uniformity))
                .reduce(hull)
                .filter(|_| is_choice)
                .unwrap_or(has);
        }
        has
    }

    fn at(&self, op: Op) -> Range {
        self.before.get(&op).copied().unwrap_or((self.initial, self.initial))
    }

    pub fn least_at(&self, op: Op) -> usize {
        self.at(op).0
    }

    /// Whether a `set_registers` gives registers up. The instruction must say.
    pub fn lowers(&self, set: Op) -> Result<bool> {
        let ((least, most), count) = (self.at(set), int_attr(set, "count"));
        if count <= least || count >= most {
            return Ok(count < most);
        }
        let error =
            set.invalid(format!("threads may get here with {least} registers or {most}, and {count} lies between"));
        Err(error.with_help("set it in each branch that leads here"))
    }
}

fn check_budget(kernel: Op, launch: &Launch, uniformity: &Uniformity) -> Result<()> {
    let (requests, initial) = (kernel.walk_named(SET), initial_registers(launch));
    if let Some(&odd) = requests.iter().find(|&&op| !int_attr(op, "count").is_multiple_of(8)) {
        return Err(odd.invalid(format!("registers come in steps of 8, and {} is not one", int_attr(odd, "count"))));
    }
    let Some(&largest) = requests.iter().max_by_key(|&&op| int_attr(op, "count")) else { return Ok(()) };
    let of_warpgroup = |group: usize| {
        requests
            .iter()
            .filter(|&&op| may_reach(op, 128 * group, uniformity))
            .map(|&op| int_attr(op, "count"))
            .max()
            .unwrap_or(initial)
    };
    let counts: Vec<usize> = (0..launch.warps / 4).map(of_warpgroup).collect();
    let (wanted, available) = (counts.iter().sum::<usize>(), initial * counts.len());
    if wanted <= available {
        return Ok(());
    }
    let message = format!(
        "the warpgroups ask for {counts:?} registers per thread, {wanted} in all, and a block of this size has {available}"
    );
    Err(largest.error(ErrorKind::Limit, message).with_help("lower a count, or have a role that needs few give some up"))
}
