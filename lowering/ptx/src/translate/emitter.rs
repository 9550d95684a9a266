//! The state of one function's translation, and how its operands are read and written.

use std::collections::{BTreeMap, HashSet};
use std::fmt::{self, Arguments, Write};

use mosaic_abi::sim::{self, Site};

use super::flow::Flow;
use super::request::Request;
use super::{Unit, calls, data};
use crate::syntax::{Class, Function, Instruction, Operand, Space, Type};
use crate::{Error, Position, Result};

/// An integer of LLVM's. It prints with its type.
#[derive(Clone)]
pub(super) struct Value {
    pub name: String,
    pub bits: u32,
}

impl Value {
    pub fn constant(bits: u32, value: u64) -> Self {
        Self { name: (if bits < 64 { value & ((1 << bits) - 1) } else { value }).to_string(), bits }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "i{} {}", self.bits, self.name)
    }
}

pub(super) struct Emitter<'u, 'm> {
    pub unit: &'u mut Unit<'m>,
    pub function: &'m Function<'m>,
    pub flow: Flow,
    /// The parameter that points to the fault slot.
    pub slot: Option<usize>,
    /// The variables whose addresses the function takes.
    pub addressed: HashSet<usize>,
    /// The instruction that is being translated, and its place in the function.
    pub current: Option<&'m Instruction<'m>>,
    pub index: usize,
    pub text: String,
    /// The bytes of each slot in the frame, other than those of the registers.
    pub slots: BTreeMap<String, usize>,
    pub values: usize,
    pub reach: super::Reach,
}

impl<'u, 'm> Emitter<'u, 'm> {
    /// A kernel that `is_checked` takes the fault slot last.
    pub fn new(unit: &'u mut Unit<'m>, function: &'m Function<'m>, is_checked: bool) -> Self {
        let variable =
            |operand: &Operand<'_>| if let Operand::Variable(index, _) = *operand { Some(index) } else { None };
        let slot = function.params.last().filter(|_| is_checked).and_then(variable);
        let operands = function.body.iter().flatten().flat_map(|instruction| &instruction.operands);
        let (addressed, flow) = (operands.filter_map(variable).collect(), Flow::of(unit.module, function, slot));
        let (current, index, text, slots, values, reach) = Default::default();
        Self { unit, function, flow, slot, addressed, current, index, text, slots, values, reach }
    }

    pub fn at(&self) -> Position {
        self.current.map_or(self.function.at, |instruction| instruction.at)
    }

    pub fn malformed(&self, problem: &str) -> Error {
        let name = self.current.map_or(self.function.name.into(), Instruction::opcode);
        self.at().malformed(format!("`{name}` {problem}"))
    }

    pub fn operand(&self, index: usize) -> Result<&'m Operand<'m>> {
        self.current.and_then(|it| it.operands.get(index)).ok_or_else(|| self.malformed("has too few operands"))
    }

    /// The last type among the instruction's modifiers.
    pub fn ty(&self) -> Result<Type> {
        self.current.and_then(|it| it.types().next_back()).ok_or_else(|| self.malformed("has no type"))
    }

    /// An operand that must be a literal.
    pub fn literal(&self, index: usize) -> Result<i64> {
        match *self.operand(index)? {
            Operand::Integer(value) => Ok(value),
            _ => Err(self.malformed(&format!("needs a constant as operand {index}"))),
        }
    }

    pub fn line(&mut self, line: Arguments<'_>) {
        let _ = writeln!(self.text, "{line}");
    }

    pub fn fresh(&mut self) -> usize {
        self.values += 1;
        self.values
    }

    /// Emits an instruction with a result of any type, and gives its name.
    pub fn named(&mut self, instruction: Arguments<'_>) -> String {
        let name = format!("%v{}", self.fresh());
        self.line(format_args!("{name} = {instruction}"));
        name
    }

    pub fn value(&mut self, bits: u32, instruction: Arguments<'_>) -> Value {
        Value { name: self.named(instruction), bits }
    }

    pub fn binary(&mut self, operation: &str, left: &Value, right: &Value) -> Value {
        let bits = if operation.starts_with("icmp") { 1 } else { left.bits };
        self.value(bits, format_args!("{operation} {left}, {}", right.name))
    }

    pub fn with_constant(&mut self, operation: &str, left: &Value, right: u64) -> Value {
        self.binary(operation, left, &Value::constant(left.bits, right))
    }

    pub fn select(&mut self, condition: &Value, chosen: &Value, other: &Value) -> Value {
        self.value(chosen.bits, format_args!("select {condition}, {chosen}, {other}"))
    }

    pub fn resize(&mut self, value: &Value, bits: u32, is_signed: bool) -> Value {
        let cast = match (bits.cmp(&value.bits), is_signed) {
            (std::cmp::Ordering::Equal, _) => return value.clone(),
            (std::cmp::Ordering::Less, _) => "trunc",
            (_, true) => "sext",
            (_, false) => "zext",
        };
        self.value(bits, format_args!("{cast} {value} to i{bits}"))
    }

    /// A slot of at least this size in the frame.
    pub fn frame_slot(&mut self, name: &str, bytes: usize) -> String {
        let size = self.slots.entry(name.into()).or_default();
        *size = bytes.max(*size);
        format!("%{name}")
    }

    pub fn offset(&mut self, pointer: &str, bytes: usize) -> String {
        if bytes == 0 {
            pointer.into()
        } else {
            self.named(format_args!("getelementptr i8, ptr {pointer}, i64 {bytes}"))
        }
    }

    pub fn load(&mut self, bits: u32, pointer: &str) -> Value {
        self.value(bits, format_args!("load i{bits}, ptr {pointer}, align 1"))
    }

    pub fn store(&mut self, value: &Value, pointer: &str) {
        self.line(format_args!("store {value}, ptr {pointer}, align 1"));
    }

    /// Runs `then` only where `condition` holds.
    pub fn when(&mut self, condition: &Value, then: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let number = self.fresh();
        self.line(format_args!("br {condition}, label %then{number}, label %after{number}\nthen{number}:"));
        then(self)?;
        self.line(format_args!("br label %after{number}\nafter{number}:"));
        Ok(())
    }

    /// Operand `index`, as a value of this type.
    pub fn get(&mut self, index: usize, ty: Type) -> Result<Value> {
        self.read(self.operand(index)?, ty)
    }

    pub fn read(&mut self, operand: &Operand<'_>, ty: Type) -> Result<Value> {
        let value = match *operand {
            Operand::Register(register) => self.load(self.function.registers[register].bits, &format!("%r{register}")),
            Operand::Not(register) => {
                let value = self.read(&Operand::Register(register), Type::PREDICATE)?;
                self.with_constant("xor", &value, 1)
            }
            Operand::Variable(index, offset) => self.variable_address(index, offset)?,
            Operand::Function(function) => {
                Value::constant(64, calls::function_address(self.unit.module.original(function)))
            }
            Operand::Special(name) => self.special(name),
            Operand::Vector(ref parts) if parts.len() == 1 => self.read(&parts[0], ty)?,
            _ => {
                let bits = operand.literal_bits(ty.bits);
                Value::constant(ty.bits, bits.ok_or_else(|| self.malformed("has an operand of the wrong kind"))?)
            }
        };
        Ok(self.resize(&value, ty.bits, ty.is_signed()))
    }

    /// Each element of operand `index`.
    pub fn get_all(&mut self, index: usize, ty: Type) -> Result<Vec<Value>> {
        self.operand(index)?.parts().iter().map(|part| self.read(part, ty)).collect()
    }

    /// Sets the first operand.
    pub fn set(&mut self, value: &Value, ty: Type) -> Result<()> {
        self.write(self.operand(0)?, value, ty.class == Class::Signed)
    }

    pub fn write(&mut self, operand: &Operand<'_>, value: &Value, is_signed: bool) -> Result<()> {
        match *operand {
            Operand::Register(register) => {
                let value = self.resize(value, self.function.registers[register].bits, is_signed);
                self.store(&value, &format!("%r{register}"));
                Ok(())
            }
            Operand::Vector(ref parts) if parts.len() == 1 => self.write(&parts[0], value, is_signed),
            Operand::Sink => Ok(()),
            _ => Err(self.malformed("must write to a register")),
        }
    }

    pub fn special(&mut self, name: &str) -> Value {
        // These are what NVVM calls the same registers.
        let site = Site { name: format!("nvvm.read.ptx.sreg.{}", name.replace('_', ".")), ..Site::default() };
        self.execute_for_one(Request::placed(self, site.with("symbol", format!("%{name}"))))
    }

    /// The address of a variable in its own state space.
    pub fn variable_address(&mut self, index: usize, offset: i64) -> Result<Value> {
        let module = self.unit.module;
        let start = match (module.variables[index].space, self.kernel_param(index)) {
            (Space::Shared, _) => {
                let site = Site { name: "sim.shared".into(), ..Site::default() };
                self.execute_for_one(Request::from(site.with("variable", self.unit.shared[&index])))
            }
            (space @ (Space::Global | Space::Constant), _) => {
                let host = self.value(64, format_args!("add i64 {}, 0", data::host_address(module, index, 0)));
                let base = if space == Space::Global { "0" } else { data::CONSTANTS };
                self.value(64, format_args!("sub {host}, {base}"))
            }
            (_, Some(pointer)) => self.value(64, format_args!("ptrtoint ptr {pointer} to i64")),
            _ => self.load(64, &format!("%local{index}")),
        };
        Ok(self.with_constant("add", &start, offset as u64))
    }

    /// The number of a site.
    pub fn number(&mut self, site: Site) -> u32 {
        let next = self.unit.sites.len() as u32;
        let number = *self.unit.sites.entry(site).or_insert(next);
        self.reach.sites.insert(number);
        number
    }

    /// Has the simulator execute a request, and gives the words of this many results.
    pub fn execute(&mut self, Request { mut site, inputs }: Request, results: usize) -> Vec<Value> {
        site.results = results;
        let words = self.frame_slot("words", 8 * (inputs.len() + results).max(1));
        for (index, input) in inputs.iter().enumerate() {
            let (word, at) = (self.resize(input, 64, false), self.offset(&words, 8 * index));
            self.store(&word, &at);
        }
        let number = self.number(site);
        self.line(format_args!("call void @{}(i32 {number}, ptr {words})", sim::EXECUTE));
        let mut result = |index: usize| {
            let at = self.offset(&words, 8 * (inputs.len() + index));
            self.load(64, &at)
        };
        (0..results).map(&mut result).collect()
    }

    pub fn execute_for_one(&mut self, request: Request) -> Value {
        self.execute(request, 1).remove(0)
    }

    /// Executes a request whose results are those of the instruction.
    pub fn finish(&mut self, request: Request) -> Result<()> {
        let targets = if self.current.is_some_and(Instruction::has_results) { self.operand(0)?.parts() } else { &[] };
        let results = self.execute(request, targets.len());
        targets.iter().zip(&results).try_for_each(|(target, result)| self.write(target, result, false))
    }

    /// A request with this name, at the instruction's place.
    pub fn request(&self, name: &str) -> Request {
        Request::placed(self, Site { name: name.into(), ..Site::default() })
    }

    /// Executes a request that has no operands or results.
    pub fn signal(&mut self, name: &str) -> Result<()> {
        self.execute(self.request(name), 0);
        Ok(())
    }

    /// Has the instruction fail where a thread reaches it, as one that has no model.
    pub fn unknown(&mut self) -> Result<()> {
        self.signal("sim.unknown")
    }
}
