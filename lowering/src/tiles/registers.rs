//! Follows how many registers each warpgroup has, which `mosaic.set_registers` changes for good.

use std::collections::HashMap;

use mosaic_abi::{Arch, ErrorKind};
use mosaic_dialect::{Features, Opcode};

use super::uniformity::Uniformity;
use super::uniformity::may_reach;
use super::{Launch, int_attr};
use crate::Result;
use crate::ir::{Block, Op, Region};

const SET: &str = Opcode::SetRegisters.name();

/// The least and the most registers that a thread may have at some point.
type Range = (usize, usize);

fn hull(first: Range, second: Range) -> Range {
    (first.0.min(second.0), first.1.max(second.1))
}

/// The registers that each thread starts with.
pub(super) fn initial_registers(launch: &Launch) -> usize {
    (65_536 / (32 * launch.all_warps * launch.resident) / 8 * 8).min(256)
}

pub(super) struct Registers {
    initial: usize,
    /// Before each op that some warpgroup may reach. It is empty if the count never changes.
    before: HashMap<Op, Range>,
}

/// One thread's way through the kernel.
struct Walk<'a> {
    thread: usize,
    uniformity: &'a Uniformity,
    before: &'a mut HashMap<Op, Range>,
    /// At the start of a round of each loop, as far as the passes so far have shown.
    heads: HashMap<Op, Range>,
    has_widened: bool,
}

impl Walk<'_> {
    /// Gives what the thread has after `ops`.
    fn pass(&mut self, ops: Vec<Op>, mut has: Range) -> Range {
        for op in ops {
            self.before.entry(op).and_modify(|known| *known = hull(*known, has)).or_insert(has);
            let ops_of = |region: Region| region.first_block().map_or_else(Vec::new, Block::ops);
            let mut bodies: Vec<Vec<Op>> = op.regions().into_iter().map(ops_of).collect();
            if let Some(taken) = (op.name() == "scf.if").then(|| self.uniformity.known(op.operand(0))).flatten() {
                bodies.remove(usize::from(taken[self.thread] != 0));
            }
            has = match op.name() {
                SET => (int_attr(op, "count"), int_attr(op, "count")),
                "scf.if" | "scf.index_switch" => {
                    bodies.into_iter().map(|body| self.pass(body, has)).reduce(hull).unwrap_or(has)
                }
                _ if bodies.is_empty() => has,
                // Any other region may run any number of times.
                _ => {
                    let start = self.heads.get(&op).map_or(has, |&head| hull(head, has));
                    let head = bodies.into_iter().fold(start, |head, body| hull(head, self.pass(body, head)));
                    self.has_widened |= head != start;
                    self.heads.insert(op, head);
                    head
                }
            };
        }
        has
    }
}

impl Registers {
    pub fn follow(kernel: Op, launch: &Launch, uniformity: &Uniformity, arch: Arch) -> Result<Self> {
        check_budget(kernel, launch, uniformity)?;
        let (initial, mut before) = (initial_registers(launch), HashMap::new());
        if Features::of(arch).has_async_mma() && !kernel.walk_named(SET).is_empty() {
            for thread in (0..launch.all_warps / 4).map(|group| 128 * group) {
                let mut walk =
                    Walk { thread, uniformity, before: &mut before, heads: HashMap::new(), has_widened: true };
                while std::mem::take(&mut walk.has_widened) {
                    walk.pass(kernel.children(), (initial, initial));
                }
            }
        }
        Ok(Self { initial, before })
    }

    fn at(&self, op: Op) -> Range {
        self.before.get(&op).copied().unwrap_or((self.initial, self.initial))
    }

    pub fn most_at(&self, op: Op) -> usize {
        self.at(op).1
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
    let counts: Vec<usize> = (0..launch.all_warps / 4).map(of_warpgroup).collect();
    let (wanted, available) = (counts.iter().sum::<usize>(), initial * counts.len());
    if wanted <= available {
        return Ok(());
    }
    let message = format!(
        "the warpgroups ask for {counts:?} registers per thread, {wanted} in all, and a block of this size has {available}"
    );
    Err(largest
        .error(ErrorKind::Limit, message)
        .with_help("lower a count, or have a warpgroup that needs few give some up"))
}
