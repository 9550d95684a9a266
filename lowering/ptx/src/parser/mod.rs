//! The grammar of a module, and of a function's head.

mod body;
mod constants;
mod scopes;
mod variables;

use std::collections::HashMap;

use mosaic_abi::ErrorKind;

use self::scopes::Scopes;
use crate::lexer::{Kind, Lexer, Token};
use crate::syntax::{Function, Module, Operand, SourceLine, Space};
use crate::{Error, Result};

/// How deeply blocks, lists and expressions may nest.
const MOST_DEPTH: usize = 128;

struct Parser<'t> {
    lexer: Lexer<'t>,
    token: Token<'t>,
    module: Module<'t>,
    scopes: Scopes<'t>,
    depth: usize,
    /// The last `.loc`, and the outermost caller of each line that has been inlined.
    source: Option<SourceLine>,
    callers: HashMap<SourceLine, SourceLine>,
}

/// Reads a module. It checks the grammar and the names, and leaves the instructions' own rules to the assembler.
pub fn parse(text: &str) -> Result<Module<'_>> {
    let mut lexer = Lexer::new(text);
    let (token, (module, scopes, depth, source, callers)) = (lexer.token()?, Default::default());
    let mut parser = Parser { lexer, token, module, scopes, depth, source, callers };
    parser.header()?;
    while parser.token.kind != Kind::End {
        parser.item()?;
    }
    Ok(parser.module)
}

impl<'t> Parser<'t> {
    fn advance(&mut self) -> Result<Token<'t>> {
        Ok(std::mem::replace(&mut self.token, self.lexer.token()?))
    }

    fn eat(&mut self, text: &str) -> Result<bool> {
        if self.token.text == text { self.advance().map(|_| true) } else { Ok(false) }
    }

    fn expected(&self, what: &str) -> Error {
        let found = match self.token.kind {
            Kind::End => "the end of the file".into(),
            _ => format!("`{:.60}`", self.token.text),
        };
        self.token.at.malformed(format!("expected {what}, and found {found}"))
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        if self.eat(text)? { Ok(()) } else { Err(self.expected(&format!("`{text}`"))) }
    }

    fn take(&mut self, kind: Kind, what: &str) -> Result<Token<'t>> {
        if self.token.kind == kind { self.advance() } else { Err(self.expected(what)) }
    }

    fn name(&mut self) -> Result<Token<'t>> {
        if self.token.text.contains(['.', ':']) {
            Err(self.expected("a name"))
        } else {
            self.take(Kind::Word, "a name")
        }
    }

    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.depth == MOST_DEPTH {
            return Err(self.token.at.over_limit("the nesting here", MOST_DEPTH, "levels"));
        }
        self.depth += 1;
        let result = read(self);
        self.depth -= 1;
        result
    }

    /// Items with commas between them, up to and with `end`.
    fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end)? {
            if !items.is_empty() && !self.eat(",")? {
                return Err(self.expected(&format!("`,` or `{end}`")));
            }
            items.push(self.nested(&mut item)?);
        }
        Ok(items)
    }

    fn skip_past(&mut self, end: &str) -> Result<()> {
        while self.token.kind != Kind::End && self.token.text != end {
            self.advance()?;
        }
        self.expect(end)
    }

    fn header(&mut self) -> Result<()> {
        self.expect(".version")?;
        self.take(Kind::Number, "a version such as 8.7")?;
        self.module.target_at = self.token.at;
        self.expect(".target")?;
        let mut targets = vec![self.name()?.text];
        while self.eat(",")? {
            targets.push(self.name()?.text);
        }
        let target = targets.into_iter().find(|name| name.starts_with("sm_") || name.starts_with("compute_"));
        self.module.target = target.ok_or_else(|| self.module.target_at.malformed("this names no architecture"))?;
        let at = self.token.at;
        if !self.eat(".address_size")? || self.count()? != 64 {
            return Err(at.error(ErrorKind::Unsupported, "expected `.address_size 64`: addresses must have 64 bits"));
        }
        Ok(())
    }

    /// Reads a directive that may stand inside a function or outside, and says whether there was one.
    fn annotation(&mut self) -> Result<bool> {
        if self.eat(".file")? {
            let (number, mut name) = (self.count()? as u32, self.take(Kind::Text, "a file's name")?.text);
            if self.token.kind == Kind::Text {
                name = self.advance()?.text;
            }
            self.module.files.insert(number, &name[1..name.len() - 1]);
            while self.eat(",")? {
                self.take(Kind::Number, "a number")?;
            }
        } else if self.eat(".loc")? {
            self.location()?;
        } else if self.eat(".pragma")? {
            self.list(";", |parser| parser.take(Kind::Text, "a string"))?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn location(&mut self) -> Result<()> {
        let line = |parser: &mut Self| Ok([parser.count()? as u32, parser.count()? as u32, parser.count()? as u32]);
        let own = line(self)?;
        let mut caller = None;
        while self.eat(",")? {
            if self.eat("inlined_at")? {
                caller = Some(line(self)?);
            } else {
                self.expect("function_name")?;
                self.advance()?;
                self.offset()?;
            }
        }
        match caller {
            Some(caller) => self.callers.insert(own, self.callers.get(&caller).copied().unwrap_or(caller)),
            None => self.callers.remove(&own),
        };
        self.source = Some(own).filter(|&[_, line, _]| line > 0).or(self.source);
        Ok(())
    }

    fn item(&mut self) -> Result<()> {
        if self.annotation()? || self.eat(";")? {
            return Ok(());
        }
        if self.eat(".section")? {
            return self.skip_past("}");
        }
        if self.eat(".alias")? {
            let at = self.token.at;
            let [Operand::Function(alias), Operand::Function(original)] = self.list(";", Self::operand)?[..] else {
                return Err(at.malformed("`.alias` takes two functions"));
            };
            self.module.functions[alias].alias = Some(original);
            return Ok(());
        }
        while [".visible", ".extern", ".weak", ".common"].contains(&self.token.text) {
            self.advance()?;
        }
        match self.token.text {
            ".entry" | ".func" => self.function(),
            ".global" | ".const" | ".shared" | ".local" => self.declarations(),
            _ => Err(self.expected("a kernel, a function or a variable")),
        }
    }

    fn params(&mut self, is_kernel: bool) -> Result<Vec<Operand<'t>>> {
        if !self.eat("(")? {
            return Ok(Vec::new());
        }
        self.list(")", |parser| {
            if parser.token.text != ".param" && (is_kernel || parser.token.text != ".reg") {
                return Err(parser.expected("`.param`"));
            }
            let head = parser.head()?;
            let name = parser.declarator(head)?;
            let is_simple = |operand: &Operand<'_>| head.space == Some(Space::Param) || operand.parts().len() == 1;
            parser.scopes.find(name).filter(is_simple).ok_or_else(|| parser.expected("one register"))
        })
    }

    fn function(&mut self) -> Result<()> {
        let is_kernel = self.advance()?.text == ".entry";
        self.attribute()?;
        self.scopes.open_function();
        self.source = None;
        let results = if is_kernel { Vec::new() } else { self.params(false)? };
        let Token { text: name, at, .. } = self.name()?;
        let mut function = Function { name, at, is_kernel, results, params: self.params(is_kernel)?, ..<_>::default() };
        while self.token.kind == Kind::Directive && !self.starts_item() {
            if !self.annotation()? {
                let numbers = function.directives.entry(&self.advance()?.text[1..]).or_default();
                while self.token.kind == Kind::Number || !numbers.is_empty() && self.eat(",")? {
                    numbers.push(self.count()?);
                }
            }
        }
        let index = match self.scopes.module_level(name) {
            Some(&Operand::Function(index)) => index,
            Some(_) => return Err(at.malformed(format!("`{name}` is a variable already"))),
            None => {
                self.module.functions.push(Function::default());
                self.scopes.declare_function(name, self.module.functions.len() - 1);
                self.module.functions.len() - 1
            }
        };
        let is_defined = self.module.functions[index].body.is_some();
        match self.token.text {
            "{" if is_defined => return Err(at.malformed(format!("`{name}` is defined twice"))),
            "{" => function.body = Some(self.body()?),
            _ if self.starts_item() => {}
            _ => self.expect(";")?,
        }
        function.registers = self.scopes.close_function();
        if !is_defined {
            self.module.functions[index] = function;
        }
        Ok(())
    }

    fn starts_item(&self) -> bool {
        [".visible", ".extern", ".weak", ".entry", ".func", ".global", ".const", ".shared"].contains(&self.token.text)
    }
}
