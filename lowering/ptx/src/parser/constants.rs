//! Literals, and the expressions that are made of them.

use super::Parser;
use crate::Result;
use crate::lexer::Kind;
use crate::syntax::Operand::{self, Double, Integer, Single};

/// The binary operators, from the loosest to the tightest.
const LEVELS: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<", ">", "<=", ">="],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

fn literal(text: &str) -> Option<Operand<'static>> {
    let integer = |digits: &str, radix| u64::from_str_radix(digits.strip_suffix('U').unwrap_or(digits), radix).ok();
    Some(match text.split_at_checked(2).unwrap_or_default() {
        ("0f" | "0F", digits) if digits.len() == 8 => Single(u32::from_str_radix(digits, 16).ok()?),
        ("0d" | "0D", digits) if digits.len() == 16 => Double(f64::from_bits(u64::from_str_radix(digits, 16).ok()?)),
        ("0x" | "0X", digits) => Integer(integer(digits, 16)? as i64),
        ("0b" | "0B", digits) => Integer(integer(digits, 2)? as i64),
        _ if text.contains(['.', 'e', 'E']) => Double(text.parse().ok()?),
        _ => Integer(integer(text, if text.starts_with('0') { 8 } else { 10 })? as i64),
    })
}

fn apply<'t>(operator: &str, left: &Operand<'t>, right: &Operand<'t>) -> Option<Operand<'t>> {
    Some(match (left, right) {
        (&Integer(a), &Integer(b)) => Integer(match operator {
            "||" => (a != 0 || b != 0).into(),
            "&&" => (a != 0 && b != 0).into(),
            "|" => a | b,
            "^" => a ^ b,
            "&" => a & b,
            "==" => (a == b).into(),
            "!=" => (a != b).into(),
            "<" => (a < b).into(),
            ">" => (a > b).into(),
            "<=" => (a <= b).into(),
            ">=" => (a >= b).into(),
            "<<" => a.checked_shl(b.try_into().ok()?)?,
            ">>" => a.checked_shr(b.try_into().ok()?)?,
            "+" => a.wrapping_add(b),
            "-" => a.wrapping_sub(b),
            "*" => a.wrapping_mul(b),
            "/" => a.checked_div(b)?,
            _ => (a as u64).checked_rem(b as u64)? as i64,
        }),
        (&Double(a), &Double(b)) => Double(match operator {
            "+" => a + b,
            "-" => a - b,
            "*" => a * b,
            "/" => a / b,
            _ => return None,
        }),
        _ => return None,
    })
}

impl<'t> Parser<'t> {
    pub(super) fn constant(&mut self) -> Result<Operand<'t>> {
        let condition = self.binary(0)?;
        if !self.eat("?")? {
            return Ok(condition);
        }
        let chosen = self.nested(Self::constant)?;
        self.expect(":")?;
        let other = self.nested(Self::constant)?;
        Ok(if condition == Integer(0) { other } else { chosen })
    }

    fn binary(&mut self, loosest: usize) -> Result<Operand<'t>> {
        let mut left = self.nested(Self::unary)?;
        while let Some(level) = (loosest..LEVELS.len()).find(|&level| LEVELS[level].contains(&self.token.text)) {
            let operator = self.advance()?;
            let right = self.nested(|parser| parser.binary(level + 1))?;
            let result = apply(operator.text, &left, &right);
            left = result.ok_or_else(|| operator.at.malformed(format!("this `{}` has no value", operator.text)))?;
        }
        Ok(left)
    }

    fn unary(&mut self) -> Result<Operand<'t>> {
        let token = self.token;
        if token.kind == Kind::Number {
            let value = literal(token.text).ok_or_else(|| self.expected("a number"))?;
            return self.advance().map(|_| value);
        }
        if !["WARP_SZ", "(", "+", "-", "!", "~"].contains(&token.text) {
            return Err(self.expected("an operand"));
        }
        self.advance()?;
        if token.text == "WARP_SZ" {
            return Ok(Integer(32));
        }
        if token.text == "(" {
            let is_cast = self.eat(".s64")? || self.eat(".u64")?;
            let inner = if is_cast { None } else { Some(self.constant()?) };
            self.expect(")")?;
            return inner.map_or_else(|| self.nested(Self::unary), Ok);
        }
        match (token.text, self.nested(Self::unary)?) {
            ("+", value) => Ok(value),
            ("-", Integer(value)) => Ok(Integer(value.wrapping_neg())),
            ("-", Double(value)) => Ok(Double(-value)),
            ("-", Single(bits)) => Ok(Single(bits ^ 1 << 31)),
            ("!", Integer(value)) => Ok(Integer((value == 0).into())),
            ("~", Integer(value)) => Ok(Integer(!value)),
            _ => Err(token.at.malformed(format!("`{}` needs an integer", token.text))),
        }
    }

    pub(super) fn integer(&mut self) -> Result<i64> {
        let at = self.token.at;
        match self.constant()? {
            Integer(value) => Ok(value),
            _ => Err(at.malformed("expected an integer, and found a float")),
        }
    }

    /// The bytes that are added to an address, if any.
    pub(super) fn offset(&mut self) -> Result<i64> {
        if ["+", "-"].contains(&self.token.text) { self.integer() } else { Ok(0) }
    }

    /// A plain number of at most 32 bits.
    pub(super) fn count(&mut self) -> Result<usize> {
        match literal(self.token.text).filter(|_| self.token.kind == Kind::Number) {
            Some(Integer(count @ 0..=0xffff_ffff)) => self.advance().map(|_| count as usize),
            _ => Err(self.expected("a whole number below 2^32")),
        }
    }
}

impl Operand<'_> {
    /// The bits of a literal as a value of this width. Only a float of 32 or 64 bits can be written as one.
    pub(crate) fn literal_bits(&self, width: u32) -> Option<u64> {
        match (self, width) {
            (&Integer(value), 1) => Some((value != 0).into()),
            (&Integer(value), _) => Some(value as u64),
            (&Single(bits), 32) => Some(bits.into()),
            (&Single(bits), 64) => Some(f64::from(f32::from_bits(bits)).to_bits()),
            (&Double(value), 32) => Some((value as f32).to_bits().into()),
            (&Double(value), 64) => Some(value.to_bits()),
            _ => None,
        }
    }
}
