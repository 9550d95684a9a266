//! The statements of a function.

use std::collections::HashMap;

use super::Parser;
use crate::Result;
use crate::lexer::{Kind, Token};
use crate::syntax::{Instruction, Operand};

/// How the names of the special registers start.
const SPECIAL: &[&str] = &[
    "tid.",
    "ntid.",
    "ctaid.",
    "nctaid.",
    "laneid",
    "warpid",
    "nwarpid",
    "smid",
    "nsmid",
    "gridid",
    "is_explicit_cluster",
    "cluster",
    "nclusterid.",
    "lanemask_",
    "clock",
    "pm",
    "envreg",
    "globaltimer",
    "reserved_smem_",
    "total_smem_size",
    "aggr_smem_size",
    "dynamic_smem_size",
    "current_graph_exec",
];

impl<'t> Parser<'t> {
    pub(super) fn body(&mut self) -> Result<Vec<Instruction<'t>>> {
        let mut code = Vec::new();
        self.block(&mut code)?;
        for instruction in &code {
            if let Some(Operand::Unresolved(name)) = instruction.operands.iter().find(|it| is_unresolved(it)) {
                return Err(instruction.at.malformed(format!("`{name}` is not declared")));
            }
        }
        Ok(code)
    }

    fn block(&mut self, code: &mut Vec<Instruction<'t>>) -> Result<()> {
        self.expect("{")?;
        self.scopes.open_block();
        let (first, mut labels) = (code.len(), HashMap::new());
        while !self.eat("}")? {
            if self.annotation()? || self.eat(";")? {
                continue;
            }
            match self.token.text {
                "{" => self.nested(|parser| parser.block(code))?,
                ".reg" | ".param" | ".local" | ".shared" | ".global" | ".const" => self.declarations()?,
                ".callprototype" | ".calltargets" => self.skip_past(";")?,
                _ if self.token.kind == Kind::Word && self.lexer.clone().token()?.text == ":" => {
                    let Token { text, at, .. } = self.name()?;
                    if labels.insert(text, code.len()).is_some() {
                        return Err(at.malformed(format!("the label `{text}` is defined twice")));
                    }
                    self.advance()?;
                }
                _ => code.push(self.instruction()?),
            }
        }
        if !labels.is_empty() {
            for operand in code[first..].iter_mut().flat_map(|instruction| &mut instruction.operands) {
                if let Operand::Unresolved(name) = operand
                    && let Some(&index) = labels.get(name)
                {
                    *operand = Operand::Label(index);
                }
            }
        }
        self.scopes.close_block();
        Ok(())
    }

    fn instruction(&mut self) -> Result<Instruction<'t>> {
        let guard = if self.eat("@")? { Some(self.predicate()?) } else { None };
        let at = self.token.at;
        // The labels of an indirect branch are kept as an instruction that does nothing.
        let mut words: Vec<&str> = match self.eat(".branchtargets")? {
            true => vec!["branchtargets"],
            false if self.token.text.starts_with('%') => return Err(self.expected("an instruction")),
            false => self.take(Kind::Word, "an instruction or `}`")?.text.split('.').collect(),
        };
        while self.token.kind == Kind::Directive {
            words.push(&self.advance()?.text[1..]);
        }
        let operands = self.list(";", |parser| match parser.token.text {
            "(" if words[0] == "call" => {
                parser.advance()?;
                parser.list(")", Self::element).map(Operand::List)
            }
            _ => parser.operand(),
        })?;
        let (source, caller) = (self.source, self.source.and_then(|line| self.callers.get(&line).copied()));
        Ok(Instruction { at, source, caller, guard, words, operands })
    }

    fn predicate(&mut self) -> Result<Operand<'t>> {
        let (is_negated, token) = (self.eat("!")?, self.name()?);
        match self.scopes.find(token.text) {
            Some(Operand::Register(register)) if is_negated => Ok(Operand::Not(register)),
            Some(register @ Operand::Register(_)) => Ok(register),
            _ => Err(token.at.malformed(format!("`{}` is not a declared predicate", token.text))),
        }
    }

    pub(super) fn operand(&mut self) -> Result<Operand<'t>> {
        if self.eat("[")? {
            let (mut parts, offset) = (vec![self.element()?], self.offset()?);
            while self.eat(",")? {
                parts.push(if self.token.text == "{" { self.vector()? } else { self.element()? });
            }
            self.expect("]")?;
            self.eat(".unified")?;
            return Ok(Operand::Address(parts, offset));
        }
        let first = if self.token.text == "{" { self.vector()? } else { self.scalar()? };
        if self.eat("|")? { Ok(Operand::Pair(vec![first, self.element()?])) } else { Ok(first) }
    }

    fn vector(&mut self) -> Result<Operand<'t>> {
        self.expect("{")?;
        self.list("}", Self::element).map(Operand::Vector)
    }

    /// An operand inside another, which cannot be a label.
    fn element(&mut self) -> Result<Operand<'t>> {
        let at = self.token.at;
        match self.scalar()? {
            Operand::Unresolved(name) => Err(at.malformed(format!("`{name}` is not declared"))),
            operand => Ok(operand),
        }
    }

    fn scalar(&mut self) -> Result<Operand<'t>> {
        if self.token.text == "!" && self.lexer.clone().token()?.kind == Kind::Word {
            return self.predicate();
        }
        if self.token.kind != Kind::Word || self.token.text == "WARP_SZ" {
            return self.constant();
        }
        let text = self.advance()?.text;
        let (name, part) = text.split_once('.').unwrap_or((text, ""));
        let special = text.strip_prefix('%').filter(|name| SPECIAL.iter().any(|start| name.starts_with(start)));
        Ok(match (self.scopes.find(name), part) {
            (Some(Operand::Variable(index, _)), "") if self.eat("[")? => {
                let elements = self.integer()?;
                self.expect("]")?;
                Operand::Variable(index, elements.wrapping_mul(self.module.variables[index].ty.bytes() as i64))
            }
            (Some(Operand::Variable(index, _)), "") => Operand::Variable(index, self.offset()?),
            (Some(meaning), "") => meaning,
            (Some(Operand::Register(register)), _) => Operand::Part(register, part),
            (Some(Operand::Vector(lanes)), _) => {
                let lane = ["x", "y", "z", "w", "r", "g", "b", "a"].iter().position(|&name| name == part);
                lane.and_then(|lane| lanes.get(lane % 4).cloned()).unwrap_or(Operand::Unresolved(text))
            }
            _ if text == "_" => Operand::Sink,
            _ => special.map_or(Operand::Unresolved(text), Operand::Special),
        })
    }
}

fn is_unresolved(operand: &Operand<'_>) -> bool {
    matches!(operand, Operand::Unresolved(_))
}
