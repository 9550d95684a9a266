//! `cp.async`, bulk copies, TMA, and the tensor maps that a kernel builds.

use super::emitter::{Emitter, Value};
use super::request::Request;
use crate::Result;
use crate::syntax::{Instruction, Operand, Space, Type};

/// The attributes of a bulk copy that combines its elements with those in memory.
fn reducing(request: Request, instruction: &Instruction<'_>) -> Request {
    match instruction.one_of(&["add", "min", "max", "inc", "dec", "and", "or", "xor"]) {
        Some(kind) => request.with("redKind", kind),
        None => request,
    }
}

impl Emitter<'_, '_> {
    pub fn copy(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let request = match instruction.words[..] {
            ["cp", "async", "commit_group"] => self.request("nvvm.cp.async.commit.group"),
            ["cp", "async", "wait_group"] => self.request("nvvm.cp.async.wait.group").with("n", self.literal(0)?),
            ["cp", "async", "wait_all"] => {
                self.signal("nvvm.cp.async.commit.group")?;
                self.request("nvvm.cp.async.wait.group").with("n", 0)
            }
            ["cp", "async", "mbarrier", ..] => {
                let request = self.request("nvvm.cp.async.mbarrier.arrive").flag("noinc", instruction.has("noinc"));
                request.pointer(self.address(0, instruction.space())?)
            }
            ["cp", "async", "bulk", "commit_group"] => self.request("nvvm.cp.async.bulk.commit.group"),
            ["cp", "async", "bulk", "wait_group", ..] => {
                let request = self.request("nvvm.cp.async.bulk.wait_group").with("group", self.literal(0)?);
                request.flag("read", instruction.has("read"))
            }
            ["cp", ..] if instruction.has("prefetch") => return Ok(()),
            ["cp", ..] if instruction.has("tensor") => self.tensor_copy(instruction)?,
            ["cp", ..] if instruction.has("bulk") && !instruction.has("cp_mask") => self.bulk_copy(instruction)?,
            ["cp", "async", ..] if !instruction.has("bulk") => self.small_copy(instruction)?,
            ["tensormap", "replace", _, field, ..] => {
                let (map, last) = (self.address(0, instruction.space())?, instruction.operands.len() - 1);
                let axis = if last == 2 { self.get(1, Type::B32)? } else { Value::constant(32, 0) };
                let request = self.request("sim.tensormap.replace").with("field", field).pointer(map);
                request.word(axis).word(self.get(last, self.ty()?)?)
            }
            ["tensormap", "cp_fenceproxy", ..] => {
                let (to, from) = (self.address(0, Space::Global)?, self.address(1, Space::Shared)?);
                self.request("sim.tensormap.copy").pointer(to).pointer(from)
            }
            _ => return self.unknown(),
        };
        self.finish(request)
    }

    fn small_copy(&mut self, instruction: &Instruction<'_>) -> Result<Request> {
        let (to, from, size) = (self.address(0, Space::Shared)?, self.address(1, Space::Global)?, self.literal(2)?);
        if ![4, 8, 16].contains(&size) {
            return Err(self.malformed("copies 4, 8 or 16 bytes"));
        }
        let is_predicate = |register: usize| self.function.registers[register] == Type::PREDICATE;
        let read = match instruction.operands.get(3) {
            _ if instruction.operands.len() <= 3 + usize::from(instruction.has("L2::cache_hint")) => None,
            Some(&(Operand::Register(register) | Operand::Not(register))) if is_predicate(register) => {
                let ignores = self.get(3, Type::PREDICATE)?;
                Some(self.select(&ignores, &Value::constant(32, 0), &Value::constant(32, size as u64)))
            }
            _ => Some(self.get(3, Type::B32)?),
        };
        Ok(self.request("nvvm.cp.async.shared.global").with("size", size).pointer(to).pointer(from).group(read))
    }

    /// The state spaces of a copy's destination and source.
    fn direction(&self, instruction: &Instruction<'_>) -> Result<[Space; 2]> {
        instruction.spaces().collect::<Vec<_>>().try_into().map_err(|_| self.malformed("needs two state spaces"))
    }

    fn multicast(&mut self, instruction: &Instruction<'_>, index: usize) -> Result<Option<Value>> {
        instruction.has("multicast::cluster").then(|| self.get(index, Type::of_bits(16))).transpose()
    }

    fn bulk_copy(&mut self, instruction: &Instruction<'_>) -> Result<Request> {
        let [to, from] = self.direction(instruction)?;
        let name = match (to, from) {
            (Space::Global, _) => "global.shared.cta",
            (_, Space::Global) => "shared.cluster.global",
            _ => "shared.cluster.shared.cta",
        };
        let request = reducing(self.request(&format!("nvvm.cp.async.bulk.{name}")), instruction);
        let mut request = request.pointer(self.address(0, to)?).pointer(self.address(1, from)?);
        if to != Space::Global {
            request = request.pointer(self.address(3, to)?);
        }
        let request = request.word(self.get(2, Type::B32)?);
        Ok(if to == Space::Global { request } else { request.group(self.multicast(instruction, 4)?) })
    }

    fn tensor_copy(&mut self, instruction: &Instruction<'_>) -> Result<Request> {
        let [to, _] = self.direction(instruction)?;
        let index = usize::from(to != Space::Global);
        let (map, Operand::Address(parts, _)) = (self.address(index, Space::Generic)?, self.operand(index)?) else {
            return Err(self.malformed("needs a tensor map"));
        };
        let coordinates = parts[1..].iter().flat_map(Operand::parts).map(|part| self.read(part, Type::B32));
        let coordinates = coordinates.collect::<Result<Vec<_>>>()?;
        let mode = instruction.words.iter().find(|word| word.starts_with("tile") || word.starts_with("im2col"));
        let request = |emitter: &Self, name: &str| {
            let mode = mode.map_or("tile", |mode| mode.trim_start_matches("tile::"));
            emitter.request(&format!("nvvm.cp.async.bulk.tensor.{name}")).with("mode", mode)
        };
        if to == Space::Global {
            let request = request(self, if instruction.has("reduce") { "reduce" } else { "global.shared.cta" });
            return Ok(reducing(request, instruction)
                .pointer(map)
                .pointer(self.address(1, Space::Shared)?)
                .group(coordinates));
        }
        let request = request(self, "shared.cluster.global").flag("pair", instruction.has("cta_group::2"));
        let request = request.pointer(self.address(0, to)?).pointer(map).group(coordinates);
        Ok(request.pointer(self.address(2, to)?).group(None).group(self.multicast(instruction, 3)?))
    }
}
