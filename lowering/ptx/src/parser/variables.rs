//! Declarations of registers and variables, and initial values.

use super::Parser;
use crate::Result;
use crate::lexer::Kind;
use crate::syntax::{Operand, Pointer, Space, Type, Variable};

const MOST_BYTES: usize = 1 << 40;
const MOST_INITIAL_BYTES: usize = 128 << 20;
const MOST_ALIGNMENT: usize = 1 << 24;

/// What the names of one declaration share.
#[derive(Clone, Copy)]
pub(super) struct Head {
    /// `None` for registers.
    pub space: Option<Space>,
    ty: Type,
    lanes: usize,
    align: usize,
}

impl<'t> Parser<'t> {
    /// Passes over an `.attribute(.managed)` and the like.
    pub(super) fn attribute(&mut self) -> Result<()> {
        if self.eat(".attribute")? {
            self.skip_past(")")?;
            self.eat(")")?;
        }
        Ok(())
    }

    pub(super) fn head(&mut self) -> Result<Head> {
        let space = Space::named(&self.advance()?.text[1..]);
        let (mut ty, mut lanes, mut align, mut is_pointee) = (None, 1, 1, false);
        while self.token.kind == Kind::Directive {
            self.attribute()?;
            let token = self.take(Kind::Directive, "a type")?;
            match &token.text[1..] {
                "align" => match self.count()? {
                    bytes if bytes > MOST_ALIGNMENT => {
                        return Err(token.at.over_limit("this alignment", MOST_ALIGNMENT, "bytes"));
                    }
                    bytes if !bytes.is_power_of_two() => {
                        return Err(token.at.malformed("an alignment must be a power of two"));
                    }
                    bytes => align = if is_pointee { align } else { bytes },
                },
                "v2" => lanes = 2,
                "v4" => lanes = 4,
                "ptr" => is_pointee = true,
                "texref" | "surfref" | "samplerref" => ty = Some(Type::B64),
                name if is_pointee && Space::named(name).is_some() => {}
                name => {
                    ty = Some(Type::named(name).ok_or_else(|| token.at.malformed(format!("`.{name}` is no type")))?)
                }
            }
        }
        let ty = ty.ok_or_else(|| self.expected("a type"))?;
        Ok(Head { space, ty, lanes, align: align.max(ty.bytes() * lanes) })
    }

    /// A statement that starts with a state space.
    pub(super) fn declarations(&mut self) -> Result<()> {
        let head = self.head()?;
        self.list(";", |parser| parser.declarator(head)).map(drop)
    }

    /// Declares one name, and gives it.
    pub(super) fn declarator(&mut self, Head { space, ty, lanes, align }: Head) -> Result<&'t str> {
        let token = self.name()?;
        let (name, at) = (token.text, token.at);
        let twice = || at.malformed(format!("`{name}` is declared twice"));
        let Some(space) = space else {
            if lanes == 1 && self.eat("<")? {
                let count = self.count()?;
                self.scopes.declare_range(name, count, ty);
                return self.expect(">").map(|()| name);
            }
            let mut registers: Vec<_> = (0..lanes).map(|_| self.scopes.new_register(ty)).collect();
            let meaning = if lanes == 1 { registers.remove(0) } else { Operand::Vector(registers) };
            return if self.scopes.declare(name, meaning).is_some() { Err(twice()) } else { Ok(name) };
        };
        let mut sizes = Vec::new();
        while self.eat("[")? {
            sizes.push(if self.token.text == "]" { 0 } else { self.integer()? as usize });
            self.expect("]")?;
        }
        sizes.extend(Some(lanes).filter(|&lanes| lanes > 1));
        // The bytes of the whole, of each row, and so on down to an element.
        let mut spans = vec![ty.bytes()];
        sizes.iter().rev().for_each(|size| spans.push(size.saturating_mul(spans[spans.len() - 1])));
        spans.reverse();
        if spans.iter().any(|&bytes| bytes > MOST_BYTES) {
            return Err(at.over_limit(&format!("`{name}`"), MOST_BYTES, "bytes"));
        }
        let (is_array, bytes, data, pointers) = (!sizes.is_empty(), spans[0], Vec::new(), Vec::new());
        let mut variable = Variable { name, at, space, ty, is_array, bytes, align, data, pointers };
        // An `.extern` declaration may come before the definition.
        let index = match self.scopes.declare(name, Operand::Variable(self.module.variables.len(), 0)) {
            Some(Operand::Variable(index, _)) if self.module.variables[index].space == space => index,
            Some(_) => return Err(twice()),
            None => {
                self.module.variables.push(variable.clone());
                self.module.variables.len() - 1
            }
        };
        self.scopes.declare(name, Operand::Variable(index, 0));
        if matches!(space, Space::Global | Space::Constant) && self.eat("=")? {
            self.initial_value(&mut variable, &spans)?;
            if bytes > 0 && variable.data.len() > bytes {
                return Err(at.malformed(format!("`{name}` has more initial values than elements")));
            }
            variable.bytes = bytes.max(variable.data.len());
        }
        self.module.variables[index] = variable;
        Ok(name)
    }

    fn initial_value(&mut self, variable: &mut Variable<'t>, spans: &[usize]) -> Result<()> {
        let (at, size) = (self.token.at, variable.ty.bytes());
        if spans[0].max(variable.data.len()) > MOST_INITIAL_BYTES {
            return Err(at.over_limit("a variable with an initial value", MOST_INITIAL_BYTES, "bytes"));
        }
        if spans.len() > 1 && self.eat("{")? {
            let end = variable.data.len() + spans[0];
            self.list("}", |parser| parser.initial_value(variable, &spans[1..]))?;
            // The rest of an inner list is zeros. Those after the outermost take no room here.
            if spans[0] < variable.bytes || variable.bytes == 0 {
                variable.data.resize(end.max(variable.data.len()), 0);
            }
            return Ok(());
        }
        let is_masked = self.token.kind == Kind::Number && self.lexer.clone().token()?.text == "(";
        let mask = if is_masked { Some(self.integer()? as u64) } else { None };
        if is_masked {
            self.expect("(")?;
        }
        let mut bits = 0;
        if self.token.kind == Kind::Word && self.token.text != "WARP_SZ" {
            // The masks of an unaligned address take its eight bytes in order.
            let pointer = self.pointer(variable.data.len(), if is_masked { 8 } else { size })?;
            variable.pointers.extend(Some(pointer).filter(|_| mask.is_none_or(|mask| mask == 0xff)));
        } else {
            let value = self.constant()?.literal_bits(if is_masked { 64 } else { variable.ty.bits });
            bits = value.ok_or_else(|| at.malformed("this value does not have the variable's type"))?;
        }
        if let Some(mask) = mask {
            bits = (bits & mask).checked_shr(mask.trailing_zeros()).unwrap_or(0);
            self.expect(")")?;
        }
        variable.data.extend(&u128::from(bits).to_le_bytes()[..size]);
        Ok(())
    }

    fn pointer(&mut self, offset: usize, bytes: usize) -> Result<Pointer<'t>> {
        let is_generic = self.token.text == "generic" && self.lexer.clone().token()?.text == "(";
        if is_generic {
            self.skip_past("(")?;
        }
        let name = self.name()?;
        if is_generic {
            self.expect(")")?;
        }
        let target = match (self.scopes.find(name.text), self.offset()?) {
            (Some(Operand::Variable(index, _)), added) => Operand::Variable(index, added),
            (Some(function @ Operand::Function(_)), 0) => function,
            _ => return Err(name.at.malformed(format!("`{}` is not a variable or a function", name.text))),
        };
        Ok(Pointer { offset, bytes, target, is_generic })
    }
}
