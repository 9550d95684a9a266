//! Loads, stores, atomics, and the addresses of each state space.

use mosaic_abi::sim::{self, LOCAL_WINDOW, SHARED_WINDOW};

use super::data::{CONSTANTS, CONSTANTS_END};
use super::emitter::{Emitter, Value};
use super::flow::reports_failure;
use super::request::Request;
use crate::Result;
use crate::syntax::{Instruction, Operand, Space, Type};

/// An address as the simulator takes it.
#[derive(Clone)]
pub(super) struct Address {
    /// NVVM's number for its address space.
    pub space: u32,
    pub value: Value,
    /// The variable that it names, or else itself: a register does not say where its address came from.
    base: Value,
}

/// The attributes of a fence or an atomic access with this scope.
pub(super) fn scoped(request: Request, instruction: &Instruction<'_>) -> Request {
    request.flag("narrow", instruction.has("cta") || instruction.has("cluster")).flag("block", instruction.has("cta"))
}

impl Emitter<'_, '_> {
    pub fn memory(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let space = instruction.space();
        match instruction.name() {
            "st" if instruction.has("bulk") => {
                let (address, bytes) = (self.address(0, space)?, self.get(1, Type::B32)?);
                self.finish(self.request("sim.clear").pointer(address).word(bytes))
            }
            "ld" | "ldu" => self.load_registers(instruction),
            "st" => self.store_registers(instruction),
            "atom" | "red" => self.update(instruction),
            "cvta" => {
                let address = self.get(1, Type::B64)?;
                let converted =
                    if instruction.has("to") { self.in_space(space, address) } else { self.generic(space, address) };
                self.set(&converted, Type::B64)
            }
            "isspacep" if space == Space::Param => self.unknown(),
            "isspacep" => {
                let address = self.get(1, Type::B64)?;
                let answer = self.is_in(space, &address);
                self.set(&answer, Type::PREDICATE)
            }
            "alloca" => {
                let (bytes, align) = (self.get(1, Type::B64)?, self.literal(2).unwrap_or(8).clamp(1, 1 << 23));
                let address = self.allocate(bytes, align as usize);
                self.set(&address, Type::B64)
            }
            name => {
                let rank = if name == "mapa" { Some(self.get(2, Type::B32)?) } else { None };
                let request = self.request(&format!("llvm.nvvm.{name}")).word(self.get(1, Type::B64)?);
                self.finish(request.group(rank))
            }
        }
    }

    /// The generic address that stands for one of `space`.
    fn generic(&mut self, space: Space, address: Value) -> Value {
        let window = match space {
            Space::Shared | Space::Cluster => SHARED_WINDOW.to_string(),
            Space::Local => LOCAL_WINDOW.to_string(),
            Space::Constant => CONSTANTS.into(),
            _ => return address,
        };
        let low = self.with_constant("and", &address, u32::MAX.into());
        self.value(64, format_args!("add {low}, {window}"))
    }

    fn in_space(&mut self, space: Space, generic: Value) -> Value {
        match space {
            Space::Shared | Space::Cluster | Space::Local => self.with_constant("and", &generic, u32::MAX.into()),
            Space::Constant => self.value(64, format_args!("sub {generic}, {CONSTANTS}")),
            _ => generic,
        }
    }

    fn is_in(&mut self, space: Space, generic: &Value) -> Value {
        let (shift, expected) = match space {
            Space::Cluster => (32, Value::constant(64, SHARED_WINDOW >> 32)),
            Space::Local => (32, Value::constant(64, LOCAL_WINDOW >> 32)),
            Space::Shared => {
                let rank = self.special("cluster_ctarank");
                (sim::RANK_SHIFT, self.with_constant("or", &rank, SHARED_WINDOW >> sim::RANK_SHIFT))
            }
            Space::Constant => {
                let from = self.value(1, format_args!("icmp uge {generic}, {CONSTANTS}"));
                let to = self.value(1, format_args!("icmp ult {generic}, {CONSTANTS_END}"));
                return self.binary("and", &from, &to);
            }
            _ => {
                let [shared, local, constant] =
                    [Space::Cluster, Space::Local, Space::Constant].map(|it| self.is_in(it, generic));
                let either = self.binary("or", &shared, &local);
                return self.binary("icmp eq", &either, &constant);
            }
        };
        let high = self.with_constant("lshr", generic, shift.into());
        self.binary("icmp eq", &high, &expected)
    }

    pub fn address_in(&mut self, space: Space, value: Value) -> Address {
        let (space, value) = match space {
            Space::Generic => (0, value),
            Space::Shared => (3, value),
            Space::Cluster => (7, value),
            Space::Param if !self.function.is_kernel => (1, self.generic(Space::Local, value)),
            _ => (1, self.generic(space, value)),
        };
        Address { space, base: value.clone(), value }
    }

    /// The address in operand `index`, which the instruction takes to be in `space`.
    pub fn address(&mut self, index: usize, space: Space) -> Result<Address> {
        let Operand::Address(parts, offset) = self.operand(index)? else {
            return Err(self.malformed(&format!("needs an address in brackets as operand {index}")));
        };
        if let Operand::Variable(variable, added) = parts[0] {
            let start = self.variable_address(variable, 0)?;
            let own = self.address_in(self.unit.module.variables[variable].space, start);
            let value = self.with_constant("add", &own.value, added.wrapping_add(*offset) as u64);
            return Ok(Address { value, ..own });
        }
        let base = self.read(&parts[0], Type::B64)?;
        let sum = self.with_constant("add", &base, *offset as u64);
        Ok(self.address_in(space, sum))
    }

    /// Has the simulator check an access, and gives the pointer through which to make it.
    pub fn access(&mut self, request: Request, Address { space, value, base }: &Address, bytes: usize) -> String {
        let number = self.number(request.with("space", space).site);
        self.named(format_args!("call ptr @{}(i32 {number}, {value}, {base}, i64 {bytes})", sim::ACCESS))
    }

    /// The site of an access through operand `index`, with its ordering.
    fn access_site(&self, name: &str, instruction: &Instruction<'_>, index: usize, bytes: usize) -> Result<Request> {
        let request = self.request(name).with("align", bytes.next_power_of_two());
        let written = instruction.written();
        if name != "sim.update"
            && !instruction.is_ordered()
            && !written.iter().any(|&register| self.flow.is_guess[register])
        {
            return Ok(request);
        }
        let has_either = |own: &str| instruction.has(own) || instruction.has("acq_rel");
        let reports = match self.operand(index)? {
            _ if reports_failure(self.function.name) => true,
            Operand::Address(parts, _) => match parts[0] {
                Operand::Register(register) => self.flow.reports[register],
                Operand::Variable(variable, _) => reports_failure(self.unit.module.variables[variable].name),
                _ => false,
            },
            _ => false,
        };
        let request = scoped(request, instruction).with("atomic", 1).flag("reports", reports);
        let request = request.flag("relaxed", !has_either("acquire")).flag("release", has_either("release"));
        Ok(request.flag("blind", !written.iter().any(|&register| self.flow.steers[register])))
    }

    /// The pointer through which a load or a store reaches the address in operand `index`.
    fn pointer(&mut self, request: Request, index: usize, space: Space, bytes: usize) -> Result<String> {
        if let (Space::Param, Operand::Address(parts, offset)) = (space, self.operand(index)?)
            && let Operand::Variable(variable, added) = parts[0]
        {
            return self.param_pointer(variable, added.wrapping_add(*offset), bytes, index == 0);
        }
        let address = self.address(index, space)?;
        Ok(self.access(request, &address, bytes))
    }

    /// The type of the elements of a load, a store or an atomic, of which there are `count`.
    fn element(&self, count: usize) -> Result<Type> {
        let ty = self.ty()?;
        if ty.bits < 8 || !(1..=8).contains(&count) {
            Err(self.malformed("cannot move these registers"))
        } else {
            Ok(ty)
        }
    }

    fn load_registers(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let (targets, space) = (self.operand(0)?.parts(), instruction.space());
        let ty = self.element(targets.len())?;
        let bytes = targets.len() * ty.bytes();
        let is_used =
            |target: &Operand<'_>| matches!(*target, Operand::Register(register) if self.flow.is_used[register]);
        let used: Vec<usize> = (0..targets.len()).filter(|&lane| is_used(&targets[lane])).collect();
        let request = self.access_site("sim.load", instruction, 1, bytes)?.flag("copies", used.len() < targets.len());
        let is_spare = self.flow.spare_loads.has(self.index);
        if is_spare {
            let address = self.address(1, space)?;
            self.note_spare_load(&address.value);
        }
        let request = request.flag("unrecorded", is_spare);
        let (is_plain, pointer) = (request.site.attr("atomic").is_none(), self.pointer(request, 1, space, bytes)?);
        let mut lane = |lane: usize| {
            let at = self.offset(&pointer, lane * ty.bytes());
            self.load(ty.bits, &at)
        };
        let values: Vec<Value> = (0..targets.len()).map(&mut lane).collect();
        // A compiler widens a load over padding. Only the elements that count must have been written.
        if space == Space::Shared && is_plain && used.len() < targets.len() {
            for lane in used {
                let mut address = self.address(1, space)?;
                address.value = self.with_constant("add", &address.value, (lane * ty.bytes()) as u64);
                self.access(self.request("sim.load"), &address, ty.bytes());
            }
        }
        targets.iter().zip(&values).try_for_each(|(target, value)| self.write(target, value, ty.is_signed()))
    }

    fn store_registers(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let ty = self.element(self.operand(1)?.parts().len())?;
        self.check_spare_loads()?;
        let values = self.get_all(1, ty)?;
        let bytes = values.len() * ty.bytes();
        let pointer =
            self.pointer(self.access_site("sim.store", instruction, 0, bytes)?, 0, instruction.space(), bytes)?;
        for (lane, value) in values.iter().enumerate() {
            let at = self.offset(&pointer, lane * ty.bytes());
            self.store(value, &at);
        }
        Ok(())
    }

    /// `atom` and `red`. The check gives a host address, and the simulator makes each element's update there.
    fn update(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let first = usize::from(instruction.has_results());
        let ty = self.element(self.operand(first + 1)?.parts().len())?;
        let values = self.get_all(first + 1, ty)?;
        let replacement = if instruction.has("cas") { Some(self.get(first + 2, ty)?) } else { None };
        let (address, bytes) = (self.address(first, instruction.space())?, values.len() * ty.bytes());
        let pointer = self.access(self.access_site("sim.update", instruction, first, bytes)?, &address, bytes);
        let targets = instruction.operands[..first].iter().flat_map(Operand::parts).map(Some);
        for ((lane, value), target) in values.into_iter().enumerate().zip(targets.chain(std::iter::repeat(None))) {
            let at = self.offset(&pointer, lane * ty.bytes());
            let old = match &replacement {
                Some(new) => {
                    let both = self.named(format_args!("cmpxchg ptr {at}, {value}, {new} monotonic monotonic"));
                    self.value(ty.bits, format_args!("extractvalue {{i{}, i1}} {both}, 0", ty.bits))
                }
                None if instruction.has("exch") => {
                    self.value(ty.bits, format_args!("atomicrmw xchg ptr {at}, {value} monotonic"))
                }
                None => {
                    let host = self.value(64, format_args!("ptrtoint ptr {at} to i64"));
                    let generic =
                        if address.space > 1 { Value::constant(64, SHARED_WINDOW) } else { address.value.clone() };
                    let request = self.request("sim.combine").with("bytes", ty.bytes());
                    self.execute_for_one(request.word(host).word(value).word(generic))
                }
            };
            target.map_or(Ok(()), |target| self.write(target, &old, false))?;
        }
        Ok(())
    }
}
