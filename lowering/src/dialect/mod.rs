//! The table of `mosaic` ops, applied to MLIR's.

mod types;
mod verify;

pub(crate) use mosaic_dialect::Scope;
pub(crate) use types::TileType;
pub(crate) use verify::{is_tile_op, verify};

use mosaic_abi::DType;
use mosaic_abi::artifact::Site;
use mosaic_abi::fault::MAX_VALUES;
use mosaic_dialect::{Definition, Opcode, Role};

use crate::Result;
use crate::ir::{Attr, Cx, Op, Value};

pub(crate) const ASSERT: &str = Opcode::Assert.name();
/// Marks an [`ASSERT`] after which a thread can do no harm, because what it checks is masked anyway. A kernel that has only
/// such checks needs no guards and no polls.
pub(crate) const HARMLESS: &str = "mosaic.harmless";
pub(crate) const POLL: &str = Opcode::Poll.name();

impl Op {
    /// Which op of the `mosaic` dialect it is.
    pub fn opcode(self) -> Option<Opcode> {
        Opcode::named(self.name())
    }

    pub fn is(self, code: Opcode) -> bool {
        self.name() == code.name()
    }

    /// Whether it is an `mma`, with or without scales.
    pub fn is_mma(self) -> bool {
        self.is(Opcode::Mma) || self.is(Opcode::MmaScaled)
    }

    /// Those inside it.
    pub fn mmas(self) -> Vec<Self> {
        self.walk().into_iter().filter(|op| op.is_mma()).collect()
    }

    /// The block scales of an `mma`: none, or those of A and of B.
    pub fn scales(self) -> Vec<Value> {
        [self.all(Role::RowScales), self.all(Role::ColumnScales)].concat()
    }

    /// Whether an `mma` has A as K×M, or B as N×K.
    pub fn stores_transposed(self, operand: Role) -> bool {
        match operand {
            Role::A => self.has_attr("transpose_a"),
            _ => self.has_attr("transpose_b") || self.is(Opcode::MmaScaled),
        }
    }

    /// Its entry in the table.
    pub fn definition(self) -> Option<&'static Definition> {
        self.opcode().map(Opcode::definition)
    }

    /// The role of its operand at this position.
    pub fn role(self, at: usize) -> Option<Role> {
        self.definition()?.role(at)
    }

    /// Its operands that have this role.
    pub fn all(self, role: Role) -> Vec<Value> {
        let operands = self.operands();
        self.definition().map_or_else(Vec::new, |it| operands[it.positions(role, operands.len())].to_vec())
    }

    /// The operand that has this role, in an op whose entry has it.
    pub fn the(self, role: Role) -> Value {
        self.all(role)[0]
    }

    /// Its attribute `scope`. A cluster's is the block, as far as one block can tell.
    pub fn named_scope(self) -> Scope {
        match self.attr("scope").and_then(Attr::string).as_deref() {
            Some("warp") => Scope::Warp,
            Some("warpgroup") => Scope::Warpgroup,
            _ => Scope::Block,
        }
    }
}

pub(crate) fn load(cx: &Cx) -> Result<()> {
    cx.load_irdl(&mosaic_dialect::irdl())
}

/// What a `mosaic.assert` says when it fails.
///
/// Each value is the bits of a number, and replaces the next placeholder: `{}` for an `i64`, or a Rust type's name in
/// braces, such as `{f32}`.
pub(crate) fn assertion_site(op: Op) -> Result<Site> {
    let count = op.operands().len() - 1;
    if count > MAX_VALUES {
        return Err(op.invalid(format!("`{ASSERT}` has {count} values, and can report at most {MAX_VALUES}")));
    }
    let template = op.attr("message").and_then(Attr::string).unwrap_or_default();
    let (mut site, mut rest) = (Site::default(), template.as_str());
    site.location = op.loc().position();
    while site.values.len() < count {
        let too_few =
            || op.invalid(format!("the message of `{ASSERT}` has fewer placeholders than its {count} values"));
        let (before, after) = rest.split_once('{').ok_or_else(too_few)?;
        site.message += before;
        rest = after;
        match after.split_once('}').and_then(|(name, after)| Some((placeholder_type(name)?, after))) {
            Some((dtype, after)) => {
                site.values.push(dtype);
                site.message += "{}";
                rest = after;
            }
            None => site.message += "{",
        }
    }
    site.message += rest;
    Ok(site)
}

fn placeholder_type(name: &str) -> Option<DType> {
    match name {
        "" | "isize" => Some(DType::I64),
        "usize" => Some(DType::U64),
        _ => (0..).map_while(mosaic_abi::rt::dtype_from_code).find(|dtype| dtype.name() == name),
    }
}
