//! Instructions that only compute. The usual ones become the host's own, and the simulator has a model of the rest.

use mosaic_abi::sim;

use super::emitter::{Emitter, Value};
use crate::Result;
use crate::syntax::{Class, Instruction, Operand, Type};

impl Emitter<'_, '_> {
    pub fn arithmetic(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let (last, form) = instruction.words.split_last().unwrap_or((&"", &[]));
        let is_plain = |operand: &Operand<'_>| !matches!(operand, Operand::Part(..) | Operand::Pair(_));
        let result = match Type::named(last).filter(|_| instruction.operands.iter().all(is_plain)) {
            Some(ty) if form == ["mov"] => return self.move_bits(ty),
            Some(ty) if form == ["selp"] => {
                let (chosen, other, condition) = (self.get(1, ty)?, self.get(2, ty)?, self.get(3, Type::PREDICATE)?);
                Some((self.select(&condition, &chosen, &other), ty))
            }
            Some(ty) if ty.class == Class::Float => self.float(form, ty)?.map(|value| (value, ty)),
            Some(ty) if ty.class != Class::Half => self.integer(form, ty)?,
            _ => None,
        };
        match result {
            Some((value, ty)) => self.set(&value, ty),
            None => self.by_model(instruction),
        }
    }

    /// A `mov`, which may also pack or unpack.
    fn move_bits(&mut self, ty: Type) -> Result<()> {
        let (targets, sources) = (self.operand(0)?.parts(), self.operand(1)?.parts());
        let count = targets.len().max(sources.len()) as u32;
        if targets.len().min(sources.len()) != 1 || !ty.bits.is_multiple_of(count) {
            return Err(self.malformed("has operands of different sizes"));
        }
        let width = ty.bits / count;
        let mut whole = self.read(&sources[0], if sources.len() == 1 { ty } else { Type::of_bits(width) })?;
        whole = self.resize(&whole, ty.bits, false);
        for (index, source) in (0..).zip(sources).skip(1) {
            let part = self.read(source, Type::of_bits(width))?;
            let part = self.resize(&part, ty.bits, false);
            let part = self.with_constant("shl", &part, index * u64::from(width));
            whole = self.binary("or", &whole, &part);
        }
        if let [target] = targets {
            return self.write(target, &whole, ty.is_signed());
        }
        (0..).zip(targets).try_for_each(|(index, target)| {
            let part = self.with_constant("lshr", &whole, index * u64::from(width));
            let part = self.resize(&part, width, false);
            self.write(target, &part, false)
        })
    }

    fn integer(&mut self, form: &[&str], ty: Type) -> Result<Option<(Value, Type)>> {
        let (is_signed, wide) = (ty.is_signed(), Type { bits: 2 * ty.bits, ..ty });
        let compare = |order: &str| format!("icmp {}{order}", if is_signed { 's' } else { 'u' });
        let mut both = |operation: &str| -> Result<Value> {
            let (left, right) = (self.get(1, ty)?, self.get(2, ty)?);
            Ok(self.binary(operation, &left, &right))
        };
        let value = match *form {
            [name @ ("add" | "sub" | "and" | "or" | "xor")] | [name @ "mul", "lo"] => both(name)?,
            ["setp", order @ ("eq" | "ne")] => both(&format!("icmp {order}"))?,
            ["setp", order @ ("lt" | "le" | "gt" | "ge")] => both(&compare(order))?,
            ["mad", "lo"] => {
                let (product, addend) = (both("mul")?, self.get(3, ty)?);
                self.binary("add", &product, &addend)
            }
            [name @ ("min" | "max")] => {
                let is_first = both(&compare(if name == "min" { "lt" } else { "gt" }))?;
                let (left, right) = (self.get(1, ty)?, self.get(2, ty)?);
                self.select(&is_first, &left, &right)
            }
            [name @ ("mul" | "mad"), "wide"] if ty.bits <= 32 => {
                let [left, right] =
                    [self.get(1, ty)?, self.get(2, ty)?].map(|it| self.resize(&it, wide.bits, is_signed));
                let product = self.binary("mul", &left, &right);
                let addend = if name == "mad" { self.get(3, wide)? } else { Value::constant(wide.bits, 0) };
                return Ok(Some((self.binary("add", &product, &addend), wide)));
            }
            ["not"] if ty.bits <= 64 => {
                let value = self.get(1, ty)?;
                self.with_constant("xor", &value, u64::MAX)
            }
            ["neg"] => {
                let value = self.get(1, ty)?;
                self.binary("sub", &Value::constant(ty.bits, 0), &value)
            }
            ["shl"] => self.shift("shl", ty)?,
            ["shr"] => self.shift(if is_signed { "ashr" } else { "lshr" }, ty)?,
            ["cvt", to] => {
                let Some(to) = Type::named(to).filter(|to| to.is_integer()) else { return Ok(None) };
                let value = self.get(1, ty)?;
                return Ok(Some((self.resize(&value, to.bits, is_signed), to)));
            }
            _ => return Ok(None),
        };
        Ok(Some((value, ty)))
    }

    /// An amount past the width shifts all bits out.
    fn shift(&mut self, operation: &str, ty: Type) -> Result<Value> {
        let (value, most) = (self.get(1, ty)?, u64::from(ty.bits - 1));
        if let Some(amount) = self.literal(2).ok().map(|amount| amount as u64).filter(|&amount| amount <= most) {
            return Ok(self.with_constant(operation, &value, amount));
        }
        let amount = self.get(2, Type::B32)?;
        let is_past = self.with_constant("icmp ugt", &amount, most);
        let amount = self.select(&is_past, &Value::constant(32, most), &amount);
        let amount = self.resize(&amount, ty.bits, false);
        let shifted = self.binary(operation, &value, &amount);
        Ok(if operation == "ashr" { shifted } else { self.select(&is_past, &Value::constant(ty.bits, 0), &shifted) })
    }

    fn float(&mut self, form: &[&str], ty: Type) -> Result<Option<Value>> {
        let (operation, count) = match *form {
            [name @ ("add" | "sub" | "mul")] | [name @ ("add" | "sub" | "mul" | "div"), "rn"] => {
                (format!("f{name}"), 2)
            }
            ["fma" | "mad", "rn"] => (format!("@llvm.fma.f{}", ty.bits), 3),
            ["setp", order @ ("eq" | "ne" | "lt" | "le" | "gt" | "ge")] => (format!("fcmp o{order}"), 2),
            _ => return Ok(None),
        };
        let float = if ty.bits == 32 { "float" } else { "double" };
        let mut operands = Vec::new();
        for index in 1..=count {
            let bits = self.get(index, ty)?;
            operands.push(self.named(format_args!("bitcast {bits} to {float}")));
        }
        let result = match count {
            2 => self.named(format_args!("{operation} {float} {}", operands.join(", "))),
            _ => {
                self.named(format_args!("call {float} {operation}({float} {})", operands.join(&format!(", {float} "))))
            }
        };
        if form[0] == "setp" {
            return Ok(Some(Value { name: result, bits: 1 }));
        }
        let bits = self.value(ty.bits, format_args!("bitcast {float} {result} to i{}", ty.bits));
        if ty.bits == 64 {
            return Ok(Some(bits));
        }
        // In single precision the GPU has one NaN, and its sign shows wherever floats are compared as integers.
        let is_nan = self.value(1, format_args!("fcmp uno float {result}, {result}"));
        Ok(Some(self.select(&is_nan, &Value::constant(32, i32::MAX as u64), &bits)))
    }

    /// Hands the instruction to the simulator as it is written. Each source is a word, and the carry flag comes last.
    fn by_model(&mut self, instruction: &Instruction<'_>) -> Result<()> {
        let is_word = |operand: &Operand<'_>| match *operand {
            Operand::Register(register) => self.function.registers[register].bits <= 64,
            Operand::Not(_) | Operand::Sink | Operand::Special(_) | Operand::Variable(..) => true,
            _ => operand.literal_bits(64).is_some(),
        };
        if !instruction.has_results() || !instruction.operands.iter().flat_map(Operand::parts).all(is_word) {
            return self.unknown();
        }
        let float = instruction.types().rfind(|ty| ty.class == Class::Float).or(instruction.types().next_back());
        let mut request = self.request(sim::PTX_SCALAR);
        for source in instruction.operands[1..].iter().flat_map(Operand::parts) {
            let is_float = matches!(source, Operand::Single(_) | Operand::Double(_));
            request = request.word(self.read(source, if is_float { float.unwrap_or(Type::B32) } else { Type::B64 })?);
        }
        if !instruction.has("cc") && !["addc", "subc", "madc"].contains(&instruction.name()) {
            return self.finish(request);
        }
        let flag = self.frame_slot("carry", 8);
        let carry = self.load(64, &flag);
        let results = self.execute(request.word(carry), 2);
        if instruction.has("cc") {
            self.store(&results[1], &flag);
        }
        self.set(&results[0], Type::B64)
    }
}
