//! Parameters and calls.
//!
//! A kernel gets a pointer to each of its parameters. Any other function gets one buffer, with its results and then its
//! parameters. A function's address is a number that leads to no memory, and a call through one looks it up.

use std::collections::{BTreeMap, BTreeSet};

use mosaic_abi::sim;

use super::emitter::{Emitter, Value};
use crate::Result;
use crate::syntax::{Function, Instruction, Module, Operand, Space, Type};

const MOST_PARAM_BYTES: usize = 32_764;

/// The functions that the driver supplies.
const SYSTEM_CALLS: [&str; 4] = ["vprintf", "malloc", "free", "__assertfail"];

/// The sizes of the results, and of the parameters. Those under 32 bits travel in that many.
pub(super) type Signature = [Vec<usize>; 2];

pub(super) fn function_address(index: usize) -> u64 {
    0x100 + 16 * index as u64
}

fn signature(module: &Module<'_>, function: &Function<'_>, sides: [&[Operand<'_>]; 2]) -> Signature {
    sides.map(|side| side.iter().map(|operand| module.bytes_of(function, operand).max(4)).collect())
}

fn declared_signature(module: &Module<'_>, function: &Function<'_>) -> Signature {
    signature(module, function, [&function.results, &function.params])
}

/// The functions that a call through a pointer may reach.
pub(super) fn targets(module: &Module<'_>) -> BTreeMap<Signature, Vec<usize>> {
    let code = module.functions.iter().flat_map(|function| function.body.iter().flatten());
    let moved = code.filter(|instruction| instruction.name() != "call").flat_map(|instruction| &instruction.operands);
    let stored = module.variables.iter().flat_map(|variable| &variable.pointers).map(|pointer| &pointer.target);
    let function = |operand: &Operand<'_>| if let Operand::Function(index) = *operand { Some(index) } else { None };
    let taken: BTreeSet<usize> = moved.chain(stored).filter_map(function).map(|index| module.original(index)).collect();
    let mut targets = BTreeMap::<_, Vec<usize>>::new();
    for index in taken {
        let function = &module.functions[index];
        if function.body.is_some() && !function.is_kernel {
            targets.entry(declared_signature(module, function)).or_default().push(index);
        }
    }
    targets
}

/// A function that calls the one of `targets` that has an address, and says whether there is one.
pub(super) fn dispatcher(number: usize, targets: &[usize]) -> String {
    let cases: String = targets.iter().map(|&it| format!("i64 {}, label %to{it} ", function_address(it))).collect();
    let calls: String =
        targets.iter().map(|it| format!("to{it}:\ncall void @f{it}(ptr %buffer)\nret i1 true\n")).collect();
    format!(
        "define i1 @dispatch{number}(i64 %address, ptr %buffer) nounwind {{\n\
         switch i64 %address, label %none [{cases}]\n{calls}none:\nret i1 false\n}}\n"
    )
}

impl Emitter<'_, '_> {
    /// For each of the kernel's parameters but the fault slot, its size if the kernel takes its address or a word does
    /// not hold it, and else zero.
    pub fn kernel_params(&self) -> Result<Vec<usize>> {
        let (module, function) = (self.unit.module, self.function);
        if function.params.iter().map(|param| module.bytes_of(function, param)).any(|bytes| bytes > MOST_PARAM_BYTES) {
            return Err(function.at.over_limit("a parameter of this kernel", MOST_PARAM_BYTES, "bytes"));
        }
        let in_memory = |param: &Operand<'_>| match *param {
            Operand::Variable(index, _) if self.addressed.contains(&index) || module.variables[index].bytes > 8 => {
                module.variables[index].bytes
            }
            _ => 0,
        };
        Ok(function.params[..function.params.len() - usize::from(self.slot.is_some())].iter().map(in_memory).collect())
    }

    /// A pointer to this variable, if it is a parameter of the kernel.
    pub fn kernel_param(&mut self, variable: usize) -> Option<String> {
        let params = &self.function.params;
        let position = params.iter().position(|it| self.function.is_kernel && *it == Operand::Variable(variable, 0))?;
        let at = self.offset("%params", 8 * position);
        Some(self.named(format_args!("load ptr, ptr {at}")))
    }

    /// A pointer through which `bytes` bytes of a variable in the parameter space can be accessed.
    pub fn param_pointer(&mut self, variable: usize, offset: i64, bytes: usize, writes: bool) -> Result<String> {
        let declared = &self.unit.module.variables[variable];
        if declared.space != Space::Param || declared.bytes > MOST_PARAM_BYTES {
            return Err(self.malformed(&format!("needs a parameter of at most {MOST_PARAM_BYTES} bytes")));
        }
        if !usize::try_from(offset).is_ok_and(|offset| offset + bytes <= declared.bytes) {
            return Err(self.malformed(&format!("reaches outside the {} bytes of `{}`", declared.bytes, declared.name)));
        }
        let start = match self.kernel_param(variable) {
            Some(_) if writes => return Err(self.malformed("cannot write to a kernel's parameter")),
            Some(pointer) => pointer,
            // Once its address is taken, it lives in local memory.
            None if self.addressed.contains(&variable) => {
                let address = self.variable_address(variable, offset)?;
                let address = self.address_in(Space::Local, address);
                return Ok(self.access(self.request(if writes { "sim.store" } else { "sim.load" }), &address, bytes));
            }
            None => self.frame_slot(&format!("param{variable}"), declared.bytes),
        };
        Ok(self.offset(&start, offset as usize))
    }

    /// Copies the results or the parameters of a call between the operands and the buffer, from byte `start` of that on.
    fn transfer(
        &mut self,
        operands: &[Operand<'_>],
        sizes: &[usize],
        buffer: (&str, usize),
        stores: bool,
    ) -> Result<()> {
        let (buffer, mut start) = buffer;
        for (operand, &size) in operands.iter().zip(sizes) {
            let at = self.offset(buffer, start);
            start += size;
            if let Operand::Variable(variable, _) = *operand {
                let bytes = self.unit.module.variables[variable].bytes;
                let own = self.param_pointer(variable, 0, bytes, !stores)?;
                let (to, from) = if stores { (at, own) } else { (own, at) };
                self.line(format_args!(
                    "call void @llvm.memcpy.p0.p0.i64(ptr {to}, ptr {from}, i64 {bytes}, i1 false)"
                ));
            } else if size > 16 {
                return Err(self.malformed("passes a register where its function has an array"));
            } else if stores {
                let value = self.read(operand, Type::of_bits(8 * size as u32))?;
                self.store(&value, &at);
            } else {
                let value = self.load(8 * size as u32, &at);
                self.write(operand, &value, false)?;
            }
        }
        Ok(())
    }

    /// What precedes a function's first instruction.
    pub fn enter(&mut self) -> Result<()> {
        let (module, function) = (self.unit.module, self.function);
        if !function.is_kernel {
            self.signal("sim.enter")?;
        }
        let named = function.body.iter().flatten().flat_map(|it| &it.operands).map(|operand| match operand {
            Operand::Address(parts, _) => &parts[0],
            _ => operand,
        });
        let is_local = |index: usize| match module.variables[index].space {
            Space::Param if function.is_kernel && function.params.contains(&Operand::Variable(index, 0)) => false,
            Space::Param => self.addressed.contains(&index),
            space => space == Space::Local,
        };
        let local = |it: &Operand<'_>| if let Operand::Variable(index, _) = *it { Some(index) } else { None };
        for index in named.filter_map(local).filter(|&index| is_local(index)).collect::<BTreeSet<_>>() {
            let variable = &module.variables[index];
            let address = self.allocate(Value::constant(64, variable.bytes as u64), variable.align);
            let slot = self.frame_slot(&format!("local{index}"), 8);
            self.store(&address, &slot);
        }
        self.clear_tickets();
        if function.is_kernel {
            return Ok(());
        }
        let [results, params] = declared_signature(module, function);
        self.transfer(&function.params, &params, ("%params", results.iter().sum()), false)
    }

    /// Local memory of this size, until the function returns.
    pub fn allocate(&mut self, bytes: Value, align: usize) -> Value {
        let request = self.request("sim.local").with("bytes", 1).with("align", align).with(sim::WINDOWED, 1);
        // Two allocations at one place must still have a site each.
        self.execute_for_one(request.with("number", self.unit.sites.len()).word(bytes))
    }

    pub fn leave(&mut self) -> Result<()> {
        let [results, _] = declared_signature(self.unit.module, self.function);
        self.transfer(&self.function.results, &results, ("%params", 0), true)
    }

    pub fn call(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let (module, first) = (self.unit.module, usize::from(instruction.has_results()));
        let list = |index: usize| match instruction.operands.get(index) {
            Some(Operand::List(operands)) => &operands[..],
            _ => &[],
        };
        let (results, target, arguments) = (list(0), self.operand(first)?, list(first + 1));
        let callee = if let Operand::Function(index) = *target { Some(module.original(index)) } else { None };
        let mut sizes = signature(module, self.function, [results, arguments]);
        if let Some(function) = callee.map(|index| &module.functions[index]) {
            let declared = declared_signature(module, function);
            let fits = |(operand, (own, wanted)): (&Operand<'_>, (&usize, &usize))| {
                own <= wanted || !matches!(operand, Operand::Variable(..))
            };
            let all_fit = [results, arguments].into_iter().enumerate().all(|(side, operands)| {
                operands.len() == declared[side].len()
                    && operands.iter().zip(sizes[side].iter().zip(&declared[side])).all(fits)
            });
            if function.is_kernel || !all_fit {
                return Err(self.malformed(&format!("does not fit the declaration of `{}`", function.name)));
            }
            sizes = declared;
        }
        if sizes.iter().flatten().any(|&bytes| bytes > MOST_PARAM_BYTES) {
            return Err(self.at().over_limit("a parameter of this call", MOST_PARAM_BYTES, "bytes"));
        }
        let start: usize = sizes[0].iter().sum();
        let buffer = self.frame_slot("buffer", 8 + start + sizes[1].iter().sum::<usize>());
        self.transfer(arguments, &sizes[1], (&buffer, start), true)?;
        match callee {
            Some(index) if module.functions[index].body.is_some() => {
                self.reach.callees.insert(index);
                self.line(format_args!("call void @f{index}(ptr {buffer})"));
            }
            Some(index) => self.call_outside(module.functions[index].name, &buffer, &sizes),
            None => self.call_through(target, &buffer, &sizes)?,
        }
        self.transfer(results, &sizes[0], (&buffer, 0), false)
    }

    fn call_outside(&mut self, name: &str, buffer: &str, [results, params]: &Signature) {
        if !SYSTEM_CALLS.contains(&name) || results.iter().chain(params).any(|&bytes| bytes > 8) {
            self.execute(self.request("sim.unknown").with("symbol", name), 0);
            return;
        }
        let (mut request, mut start) = (self.request(name), results.iter().sum());
        for &size in params {
            let at = self.offset(buffer, start);
            request = request.word(self.load(8 * size as u32, &at));
            start += size;
        }
        let result = self.execute_for_one(request);
        self.store(&result, buffer);
    }

    fn call_through(&mut self, target: &Operand<'_>, buffer: &str, sizes: &Signature) -> Result<()> {
        let address = self.read(target, Type::B64)?;
        let is_lost = match self.unit.targets.iter().enumerate().find(|(_, (signature, _))| *signature == sizes) {
            Some((number, (_, targets))) => {
                self.reach.callees.extend(targets);
                let found = self.value(1, format_args!("call i1 @dispatch{number}({address}, ptr {buffer})"));
                self.with_constant("xor", &found, 1)
            }
            None => Value::constant(1, 1),
        };
        self.when(&is_lost, |emitter| {
            let message = "this calls an address at which there is no function with these parameters";
            emitter.execute(emitter.request("sim.misuse").with("message", message), 0);
            Ok(())
        })
    }
}
