//! Barriers, fences, and the instructions in which the lanes of a warp meet.

use super::emitter::Emitter;
use super::memory::scoped;
use super::request::Request;
use crate::Result;
use crate::syntax::{Instruction, Operand, Type};

impl Emitter<'_, '_> {
    /// A request whose words are these operands, each of 32 bits.
    pub fn with_operands(&mut self, name: &str, operands: &[usize]) -> Result<Request> {
        operands.iter().try_fold(self.request(name), |request, &index| Ok(request.word(self.get(index, Type::B32)?)))
    }

    pub fn collective(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let kind = |choices: &[&str]| instruction.one_of(choices).unwrap_or_default();
        let request = match instruction.name() {
            "bar" if instruction.has("warp") => self.with_operands("nvvm.bar.warp.sync", &[0])?,
            "barrier" if instruction.has("cluster") => {
                self.request(&format!("nvvm.cluster.{}", kind(&["arrive", "wait"])))
            }
            "bar" | "barrier" if instruction.has("arrive") => self.with_operands("nvvm.barrier.arrive", &[0, 1])?,
            "bar" | "barrier" => {
                let first = usize::from(instruction.has("red"));
                let has_count = instruction.operands.len() > 2 * first + 1;
                let count = has_count.then(|| self.get(first + 1, Type::B32)).transpose()?;
                let vote = (first == 1).then(|| self.get(2 + usize::from(has_count), Type::PREDICATE)).transpose()?;
                let request = self.with_operands("nvvm.barrier", &[first])?.group(count).group(vote);
                request.with("reductionOp", kind(&["popc", "and", "or"]))
            }
            "membar" | "fence" => self.fence(instruction),
            "shfl" | "vote" if !instruction.has("sync") => return self.unknown(),
            "shfl" => {
                self.with_operands("nvvm.shfl.sync", &[4, 1, 2, 3])?.with("kind", kind(&["up", "down", "bfly", "idx"]))
            }
            "vote" => {
                self.with_operands("nvvm.vote.sync", &[2, 1])?.with("kind", kind(&["ballot", "any", "all", "uni"]))
            }
            "match" => {
                let value = self.get(1, self.ty()?)?;
                self.with_operands("nvvm.match.sync", &[2])?.word(value).with("kind", kind(&["any", "all"]))
            }
            "redux" => {
                let name = kind(&["add", "and", "or", "xor", "min", "max"]);
                let prefix = match kind(&["u32", "f32"]) {
                    "u32" if name != "add" => "u",
                    "f32" => "f",
                    _ => "",
                };
                let request = self.with_operands("nvvm.redux.sync", &[1, 2])?.with("kind", format!("{prefix}{name}"));
                request.flag("abs", instruction.has("abs")).flag("nan", instruction.has("NaN"))
            }
            "elect" => {
                let Operand::Pair(targets) = self.operand(0)? else { return Err(self.malformed("has two results")) };
                let request = self.with_operands("nvvm.elect.sync", &[1])?;
                let results = self.execute(request, 2);
                return targets.iter().rev().zip(&results).try_for_each(|(to, value)| self.write(to, value, false));
            }
            "setmaxnreg" => {
                let action = if instruction.has("inc") { "increase" } else { "decrease" };
                self.request("nvvm.setmaxregister").with("regCount", self.literal(0)?).with("action", action)
            }
            _ => self.request("llvm.nvvm.activemask"),
        };
        self.finish(request)
    }

    fn fence(&mut self, instruction: &Instruction<'_>) -> Request {
        let order = instruction.one_of(&["acquire", "release"]).unwrap_or_default();
        let is_restricted = instruction.words.iter().any(|word| word.starts_with("sync_restrict"));
        match instruction.words[1..] {
            _ if instruction.has("mbarrier_init") => self.request("nvvm.fence.mbarrier.init"),
            ["proxy", "async::generic", ..] => self.request("nvvm.fence.proxy.sync_restrict").with("order", order),
            ["proxy", "async"] => self.request("nvvm.fence.proxy").with("kind", "async"),
            ["proxy", "async", "global"] => self.request("nvvm.fence.proxy").with("kind", "async.global"),
            ["proxy", "async", space] => {
                let space = if space == "shared::cluster" { "cluster" } else { "cta" };
                self.request("nvvm.fence.proxy").with("kind", "async.shared").with("space", space)
            }
            ["proxy", ..] => self.request("nvvm.fence.proxy"),
            _ if is_restricted => self.request("nvvm.fence.sync_restrict").with("order", order),
            _ => scoped(self.request("sim.fence"), instruction).with("order", order),
        }
    }
}
