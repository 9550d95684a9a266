//! What the names of a module stand for.

use std::collections::HashMap;

use crate::syntax::{Operand, Type};

#[derive(Default)]
struct Scope<'t> {
    names: HashMap<&'t str, Operand<'t>>,
    /// Such as `%r<100>`. Each register gets its number when it is first used, so the count costs nothing.
    ranges: HashMap<&'t str, (usize, Type)>,
}

#[derive(Default)]
pub(super) struct Scopes<'t> {
    module: HashMap<&'t str, Operand<'t>>,
    /// Those of the function that is being read, outermost first.
    open: Vec<Scope<'t>>,
    registers: Vec<Type>,
}

impl<'t> Scopes<'t> {
    pub fn open_function(&mut self) {
        self.open = vec![Scope::default()];
    }

    /// Gives the type of each register.
    pub fn close_function(&mut self) -> Vec<Type> {
        self.open.clear();
        std::mem::take(&mut self.registers)
    }

    pub fn open_block(&mut self) {
        self.open.push(Scope::default());
    }

    pub fn close_block(&mut self) {
        self.open.pop();
    }

    pub fn module_level(&self, name: &str) -> Option<&Operand<'t>> {
        self.module.get(name)
    }

    pub fn declare_function(&mut self, name: &'t str, index: usize) {
        self.module.insert(name, Operand::Function(index));
    }

    /// Gives what the name stood for in the same scope.
    pub fn declare(&mut self, name: &'t str, meaning: Operand<'t>) -> Option<Operand<'t>> {
        self.open.last_mut().map_or(&mut self.module, |scope| &mut scope.names).insert(name, meaning)
    }

    pub fn declare_range(&mut self, prefix: &'t str, count: usize, ty: Type) {
        self.open.last_mut().into_iter().for_each(|scope| _ = scope.ranges.insert(prefix, (count, ty)));
    }

    pub fn new_register(&mut self, ty: Type) -> Operand<'t> {
        self.registers.push(ty);
        Operand::Register(self.registers.len() - 1)
    }

    pub fn find(&mut self, name: &'t str) -> Option<Operand<'t>> {
        let digits = name.bytes().rev().take(10).take_while(u8::is_ascii_digit).count();
        for level in (0..self.open.len()).rev() {
            let scope = &self.open[level];
            if let Some(meaning) = scope.names.get(name) {
                return Some(meaning.clone());
            }
            let in_range = (1..=digits).rev().find_map(|digits| {
                let (prefix, number) = name.split_at(name.len() - digits);
                let &(count, ty) = scope.ranges.get(prefix)?;
                (number.parse::<usize>().ok()? < count).then_some(ty)
            });
            if let Some(ty) = in_range {
                let register = self.new_register(ty);
                self.open[level].names.insert(name, register.clone());
                return Some(register);
            }
        }
        self.module.get(name).cloned()
    }
}
