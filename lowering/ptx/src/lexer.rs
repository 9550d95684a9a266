//! Cuts PTX into tokens.

use crate::{Position, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A name, with all that dots attach to it: `%tid.x`, `ld.shared::cta.b32`.
    Word,
    /// One word after a dot, with the dot.
    Directive,
    Number,
    /// A string, with its quotes.
    Text,
    Mark,
    End,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Token<'t> {
    pub kind: Kind,
    pub text: &'t str,
    pub at: Position,
}

#[derive(Clone)]
pub(crate) struct Lexer<'t> {
    text: &'t str,
    next: usize,
    line: u32,
    line_start: usize,
}

/// Whether a text starts as PTX does: with a directive, after any comments. No MLIR does.
pub fn is_ptx(text: &str) -> bool {
    Lexer::new(text).token().is_ok_and(|token| token.kind == Kind::Directive)
}

fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'$'
}

impl<'t> Lexer<'t> {
    pub fn new(text: &'t str) -> Self {
        Self { text, next: 0, line: 1, line_start: 0 }
    }

    fn byte(&self, ahead: usize) -> u8 {
        self.text.as_bytes().get(self.next + ahead).copied().unwrap_or(0)
    }

    fn position(&self) -> Position {
        Position { line: self.line, column: (self.next - self.line_start + 1) as u32 }
    }

    fn skip(&mut self, bytes: usize) {
        for _ in 0..bytes {
            if self.byte(0) == b'\n' {
                (self.line, self.line_start) = (self.line + 1, self.next + 1);
            }
            self.next += 1;
        }
    }

    fn skip_blanks(&mut self) -> Result<()> {
        loop {
            let rest = &self.text[self.next..];
            let bytes = match (self.byte(0), self.byte(1)) {
                (b'/', b'/') => rest.find('\n').unwrap_or(rest.len()),
                (b'/', b'*') => {
                    4 + rest[2..].find("*/").ok_or_else(|| self.position().malformed("this comment has no end"))?
                }
                (byte, _) if byte.is_ascii_whitespace() => 1,
                // NVRTC's buffer ends with a zero, and is often saved whole.
                (0, _) if !rest.is_empty() && rest.bytes().all(|byte| byte == 0 || byte == b'\n') => rest.len(),
                _ => return Ok(()),
            };
            self.skip(bytes);
        }
    }

    fn name(&mut self, takes_dots: bool) {
        self.next += 1;
        loop {
            self.next += match (self.byte(0), self.byte(1)) {
                (byte, _) if is_in_name(byte) => 1,
                (b'.', next) if takes_dots && is_in_name(next) => 1,
                (b':', b':') if is_in_name(self.byte(2)) => 2,
                _ => return,
            };
        }
    }

    fn number(&mut self) {
        let is_decimal = !(self.byte(0) == b'0' && b"xXfFdD".contains(&self.byte(1)));
        while self.byte(0).is_ascii_alphanumeric() || self.byte(0) == b'.' {
            let has_sign = is_decimal && b"eE".contains(&self.byte(0)) && b"+-".contains(&self.byte(1));
            self.next += 1 + usize::from(has_sign);
        }
    }

    fn string(&mut self, at: Position) -> Result<()> {
        self.next += 1;
        while self.byte(0) != b'"' {
            if self.byte(0) == b'\n' || self.next >= self.text.len() {
                return Err(at.malformed("this string has no end"));
            }
            self.next += if self.byte(0) == b'\\' && b"\"\\".contains(&self.byte(1)) { 2 } else { 1 };
        }
        self.next += 1;
        Ok(())
    }

    pub fn token(&mut self) -> Result<Token<'t>> {
        self.skip_blanks()?;
        let (start, at) = (self.next, self.position());
        let Some(first) = self.text[start..].chars().next() else { return Ok(Token { kind: Kind::End, text: "", at }) };
        let kind = match (first, self.byte(1)) {
            ('0'..='9', _) | ('.', b'0'..=b'9') => Kind::Number,
            ('.', next) if is_in_name(next) => Kind::Directive,
            ('%', next) if is_in_name(next) => Kind::Word,
            ('a'..='z' | 'A'..='Z' | '_' | '$', _) => Kind::Word,
            ('"', _) => Kind::Text,
            ('#', _) => return Err(at.malformed("this line is for the C preprocessor, which must run first")),
            _ if first.is_ascii_punctuation() => Kind::Mark,
            _ => return Err(at.malformed(format!("U+{:04X} is no character of PTX", u32::from(first)))),
        };
        match kind {
            Kind::Number => self.number(),
            Kind::Word | Kind::Directive => self.name(kind == Kind::Word),
            Kind::Text => self.string(at)?,
            _ => {
                let pairs = ["<<", ">>", "<=", ">=", "==", "!=", "&&", "||"];
                self.next += 1 + usize::from(pairs.iter().any(|pair| self.text[start..].starts_with(pair)));
            }
        }
        Ok(Token { kind, text: &self.text[start..self.next], at })
    }
}
