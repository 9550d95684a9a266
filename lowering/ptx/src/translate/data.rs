//! The variables in global, constant and shared memory.

use std::fmt::Write;

use mosaic_abi::sim;

use super::Unit;
use super::calls::function_address;
use crate::Result;
use crate::syntax::{Module, Operand, Pointer, Space, Variable};

/// What lies between two variables, so that an access just outside either is in none.
const GAP: usize = 256;
/// The loader reaches 2 GiB from the code.
const MOST_BYTES: usize = 1 << 30;
/// The loader aligns to a page at most.
const MOST_ALIGNMENT: usize = 4096;

/// The host's addresses of the start and the end of constant memory. A constant address counts from the first.
pub(super) const CONSTANTS: &str = "ptrtoint (ptr @constants to i64)";
pub(super) const CONSTANTS_END: &str = "ptrtoint (ptr @constants.end to i64)";

fn symbol(module: &Module<'_>, index: usize) -> String {
    format!("{}{index}.{}", sim::PTX_VARIABLE, module.variables[index].name)
}

/// The host's address of a variable in global or constant memory, as a constant.
pub(super) fn host_address(module: &Module<'_>, index: usize, offset: i64) -> String {
    format!("ptrtoint (ptr getelementptr (i8, ptr @\"{}\", i64 {offset}) to i64)", symbol(module, index))
}

fn pointer(module: &Module<'_>, owner: &Variable<'_>, pointer: &Pointer<'_>) -> Result<String> {
    let unknown = || owner.at.malformed(format!("`{}` cannot start with this address", owner.name));
    let (index, offset) = match (&pointer.target, pointer.bytes) {
        (&Operand::Function(function), 4 | 8) => {
            return Ok(format!("i{} {}", 8 * pointer.bytes, function_address(module.original(function))));
        }
        (&Operand::Variable(index, offset), 4 | 8) => (index, offset),
        _ => return Err(unknown()),
    };
    let host = host_address(module, index, offset);
    match (module.variables[index].space, pointer.is_generic, pointer.bytes) {
        (Space::Constant, false, 8) => Ok(format!("i64 sub (i64 {host}, i64 {CONSTANTS})")),
        (Space::Constant, false, _) => Ok(format!("i32 trunc (i64 sub (i64 {host}, i64 {CONSTANTS}) to i32)")),
        (Space::Global | Space::Constant, _, 8) => Ok(format!("i64 {host}")),
        _ => Err(unknown()),
    }
}

/// The type and the value of a variable with the gap after it.
fn contents(module: &Module<'_>, variable: &Variable<'_>) -> Result<String> {
    let (mut types, mut values, mut next) = (Vec::new(), Vec::new(), 0);
    for index in 0..=variable.pointers.len() {
        let address = variable.pointers.get(index);
        let end = address.map_or(variable.data.len(), |address| address.offset);
        let cut = || variable.at.malformed(format!("an address in `{}` lacks some of its bytes", variable.name));
        let bytes = variable.data.get(next..end).ok_or_else(cut)?;
        let text = bytes.iter().fold(String::new(), |mut text, byte| {
            let _ = write!(text, "\\{byte:02x}");
            text
        });
        types.push(format!("[{} x i8]", bytes.len()));
        values.push(format!("[{} x i8] c\"{text}\"", bytes.len()));
        if let Some(address) = address {
            types.push(format!("i{}", 8 * address.bytes));
            values.push(pointer(module, variable, address)?);
            next = end + address.bytes;
        }
    }
    let rest = format!("[{} x i8]", variable.bytes - variable.data.len() + GAP);
    Ok(format!("<{{ {}, {rest} }}> <{{ {}, {rest} zeroinitializer }}>", types.join(", "), values.join(", ")))
}

/// Lists the variables in the unit's code, and gives the definitions of those that the object file holds.
pub(super) fn define(unit: &mut Unit<'_>) -> Result<String> {
    const BANK: &str = ", section \".data.constants\"";
    let module = unit.module;
    let (mut text, mut total) = (format!("@constants = global [{GAP} x i8] zeroinitializer{BANK}\n"), 0);
    for (index, variable) in module.variables.iter().enumerate() {
        let Variable { name, at, space, bytes, align, .. } = *variable;
        if space == Space::Shared {
            unit.shared.insert(index, unit.code.shared.len());
            unit.code.shared.push(sim::Variable { name: name.into(), bytes, align });
        } else if matches!(space, Space::Global | Space::Constant) {
            total += bytes + GAP + align;
            if total > MOST_BYTES {
                return Err(at.over_limit("the size of the variables up to here", MOST_BYTES, "bytes"));
            }
            if align > MOST_ALIGNMENT {
                return Err(at.over_limit("on the simulator, this alignment", MOST_ALIGNMENT, "bytes"));
            }
            let (name, section) = (symbol(module, index), if space == Space::Constant { BANK } else { "" });
            let _ = writeln!(
                text,
                "@\"{name}\" = global {}{section}, align {}",
                contents(module, variable)?,
                align.max(16)
            );
            unit.code.globals.push(sim::Variable { name, bytes, align });
        }
    }
    Ok(text + &format!("@constants.end = global i8 0{BANK}\n"))
}
