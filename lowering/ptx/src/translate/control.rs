//! The frame of a function, its blocks and its branches.

use std::collections::BTreeSet;
use std::fmt::Write;

use mosaic_abi::sim::{self, Site};

use super::Reach;
use super::emitter::{Emitter, Value};
use crate::Result;
use crate::syntax::{Instruction, Operand, Type};

/// LLVM's time for a block grows faster than the block, so none gets more instructions than this.
const BLOCK: usize = 32;

/// The instructions that a branch may lead to.
pub(super) fn labels(body: &[Instruction<'_>]) -> BTreeSet<usize> {
    let label = |operand: &Operand<'_>| if let Operand::Label(index) = *operand { Some(index) } else { None };
    body.iter().flat_map(|instruction| &instruction.operands).filter_map(label).collect()
}

impl<'m> Emitter<'_, 'm> {
    fn body(&self) -> &'m [Instruction<'m>] {
        self.function.body.as_deref().unwrap_or_default()
    }

    /// Appends the function's definition to `llvm`. It takes one pointer, to its parameters.
    pub fn define(mut self, symbol: &str, llvm: &mut String) -> Result<Reach> {
        let body = self.body();
        let labels = labels(body);
        self.enter()?;
        for index in 0..=body.len() {
            if labels.contains(&index) || index % BLOCK == 0 {
                self.line(format_args!("br label %at{index}\nat{index}:"));
            }
            (self.current, self.index) = (body.get(index), index);
            if self.flow.spare_loads.has(index) {
                self.note_spare_load(&Value::constant(64, 0));
            }
            match self.current.map(|instruction| &instruction.guard) {
                Some(Some(guard)) => {
                    let condition = self.read(guard, Type::PREDICATE)?;
                    self.when(&condition, |emitter| emitter.instruction(index))?;
                }
                Some(None) => self.instruction(index)?,
                None => self.line(format_args!("br label %leave\nleave:")),
            }
        }
        self.leave()?;

        let _ = writeln!(llvm, "define void @{symbol}(ptr %params) nounwind {{");
        for (name, bytes) in &self.slots {
            let _ = writeln!(llvm, "%{name} = alloca [{bytes} x i8], align 16");
        }
        for (register, ty) in self.function.registers.iter().enumerate() {
            let _ = writeln!(llvm, "%r{register} = alloca i{}", ty.bits);
            if self.flow.may_be_unset[register] {
                let _ = writeln!(llvm, "store i{} -1, ptr %r{register}", ty.bits);
            }
        }
        let _ = writeln!(llvm, "{}ret void\n}}", self.text);
        // Unoptimised code may give each value a slot of its own.
        let slots: usize = self.slots.values().map(|bytes| bytes + 16).sum();
        let frame = 256 + slots + 16 * (self.function.registers.len() + self.values);
        self.unit.code.frame_bytes = self.unit.code.frame_bytes.max(frame);
        Ok(self.reach)
    }

    fn instruction(&mut self, index: usize) -> Result<()> {
        let instruction = &self.body()[index];
        self.check_accumulators(instruction)?;
        match instruction.name() {
            "bra" => self.jump(index, self.operand(0)?),
            "brx" => self.indirect_jump(index),
            "exit" if !self.function.is_kernel => self.signal("nvvm.exit"),
            "ret" | "exit" => {
                self.end_block("br label %leave");
                Ok(())
            }
            "call" => self.call(instruction),
            "trap" | "brkpt" => self.signal("llvm.intr.trap"),
            "nanosleep" => self.signal("nvvm.nanosleep"),
            "griddepcontrol" => {
                let kind = if instruction.has("wait") { "wait" } else { "launch_dependents" };
                self.finish(self.request("nvvm.griddepcontrol").with("kind", kind))
            }
            "branchtargets" | "pmevent" | "prefetch" | "prefetchu" | "applypriority" | "discard" | "stackrestore" => {
                Ok(())
            }
            "createpolicy" | "stacksave" => self.set(&Value::constant(64, 0), Type::B64),
            "st" | "red" if instruction.has("async") => self.store_asynchronously(instruction),
            "ld" | "ldu" | "st" | "atom" | "red" | "cvta" | "isspacep" | "mapa" | "getctarank" | "alloca" => {
                self.memory(instruction)
            }
            "bar" | "barrier" | "membar" | "fence" | "shfl" | "vote" | "match" | "redux" | "elect" | "activemask"
            | "setmaxnreg" => self.collective(instruction),
            "mbarrier" => self.mbarrier(instruction, self.spins(index)),
            "clusterlaunchcontrol" => self.launch_control(instruction),
            "cp" | "tensormap" => self.copy(instruction),
            "ldmatrix" | "stmatrix" | "movmatrix" | "mma" | "wmma" | "wgmma" | "tcgen05" => self.matrix(instruction),
            _ => self.arithmetic(instruction),
        }?;
        self.track_accumulators(instruction);
        Ok(())
    }

    fn end_block(&mut self, terminator: &str) {
        let number = self.fresh();
        self.line(format_args!("{terminator}\ndead{number}:"));
    }

    fn jump(&mut self, from: usize, to: &Operand<'_>) -> Result<()> {
        let Operand::Label(to) = *to else { return Err(self.malformed("needs a label")) };
        if to <= from {
            self.execute(Site { name: sim::LOOP.into(), ..Site::default() }.into(), 0);
        }
        self.end_block(&format!("br label %at{to}"));
        Ok(())
    }

    fn indirect_jump(&mut self, from: usize) -> Result<()> {
        let table = if let Operand::Label(index) = *self.operand(1)? { self.body().get(index) } else { None };
        let table = table.filter(|it| it.name() == "branchtargets");
        let targets = &table.ok_or_else(|| self.malformed("needs a list of `.branchtargets`"))?.operands;
        let (choice, number) = (self.get(0, Type::B32)?, self.fresh());
        let cases: String = (0..targets.len()).map(|case| format!("i32 {case}, label %case{number}.{case} ")).collect();
        self.end_block(&format!("switch {choice}, label %default{number} [{cases}]"));
        for (case, target) in targets.iter().enumerate() {
            self.line(format_args!("unreachable\ncase{number}.{case}:"));
            self.jump(from, target)?;
        }
        self.line(format_args!("unreachable\ndefault{number}:"));
        self.finish(self.request("sim.misuse").with("message", "the index of this branch is past its list of labels"))
    }

    /// Whether the thread does nothing but execute this instruction again until its one result is true.
    fn spins(&self, index: usize) -> bool {
        let body = self.body();
        let Some(&Operand::Register(done)) = body[index].operands.first() else { return false };
        let (mut next, mut known) = (index + 1, vec![(done, 0)]);
        // Compilers may pass the predicate through a select and a comparison before they branch on it.
        for _ in 0..8 {
            let Some(instruction) = body.get(next).filter(|_| next != index) else { return next == index };
            let value = |operand: &Operand<'_>| {
                let of = |register| known.iter().rfind(|&&(other, _)| other == register).map(|&(_, value)| value);
                match *operand {
                    Operand::Register(register) => of(register),
                    Operand::Not(register) => of(register).map(|value| i64::from(value == 0)),
                    Operand::Integer(value) => Some(value),
                    _ => None,
                }
            };
            let Some(runs) = instruction.guard.as_ref().map_or(Some(1), value) else { return false };
            let sources: Option<Vec<i64>> = instruction.operands.iter().skip(1).map(value).collect();
            let result = match (&instruction.words[..], instruction.operands.first(), sources.as_deref()) {
                _ if runs == 0 => None,
                (["bra", ..], Some(&Operand::Label(target)), _) => {
                    next = target;
                    continue;
                }
                (["selp", _], Some(&Operand::Register(to)), Some(&[a, b, c])) => Some((to, if c == 0 { b } else { a })),
                (["setp", "eq", _], Some(&Operand::Register(to)), Some(&[a, b])) => Some((to, (a == b).into())),
                (["setp", "ne", _], Some(&Operand::Register(to)), Some(&[a, b])) => Some((to, (a != b).into())),
                (["not", "pred"], Some(&Operand::Register(to)), Some(&[a])) => Some((to, (a == 0).into())),
                _ => return false,
            };
            if result.is_some_and(|(to, _)| body[index].read().contains(&to)) {
                return false;
            }
            known.extend(result);
            next += 1;
        }
        false
    }
}
