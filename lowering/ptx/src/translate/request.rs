//! A site with the operands of one call.

use mosaic_abi::artifact::Location;
use mosaic_abi::sim::{self, Site};

use super::emitter::{Emitter, Value};
use super::memory::Address;
use crate::syntax::SourceLine;

pub(super) struct Request {
    pub site: Site,
    pub inputs: Vec<Value>,
}

impl From<Site> for Request {
    fn from(site: Site) -> Self {
        Self { site, inputs: Vec::new() }
    }
}

impl Request {
    /// Gives the site the place of the instruction: in the source if a `.loc` says where, and else in the PTX.
    pub fn placed(emitter: &Emitter<'_, '_>, mut site: Site) -> Self {
        let (at, unit) = (emitter.at(), &emitter.unit);
        let own = Location { file: unit.file.into(), line: at.line, column: at.column };
        let in_source = |line: Option<SourceLine>| {
            let [file, line, column] = line?;
            Some(Location { file: (*unit.module.files.get(&file)?).into(), line, column: column.max(1) })
        };
        if let Some(instruction) = emitter.current {
            site = site.with(sim::PTX_OPCODE, instruction.opcode());
            site.location = in_source(instruction.source);
            if site.location.is_some() {
                site = site.with(sim::PTX_LINE, &own);
            }
            if let Some(caller) = in_source(instruction.caller) {
                site = site.with(sim::PTX_CALLER, caller);
            }
        }
        site.location.get_or_insert(own);
        site.into()
    }

    pub fn with(self, name: &str, value: impl ToString) -> Self {
        Self { site: self.site.with(name, value), ..self }
    }

    /// Adds a unit attribute if `is_set`.
    pub fn flag(self, name: &str, is_set: bool) -> Self {
        if is_set { self.with(name, 1) } else { self }
    }

    /// Adds a group of operands, whose type the model reads.
    pub fn typed(mut self, ty: &str, values: impl IntoIterator<Item = Value>) -> Self {
        let before = self.inputs.len();
        self.inputs.extend(values);
        self.site.types.resize(self.inputs.len(), ty.into());
        self.site.groups.push(self.inputs.len() - before);
        self
    }

    pub fn group(self, values: impl IntoIterator<Item = Value>) -> Self {
        self.typed("", values)
    }

    pub fn word(self, value: Value) -> Self {
        self.group([value])
    }

    pub fn pointer(self, address: Address) -> Self {
        self.typed(&format!("!llvm.ptr<{}>", address.space), [address.value])
    }
}
