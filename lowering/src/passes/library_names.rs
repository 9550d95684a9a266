//! Renames the program's own functions and globals that are named like a library's, such as a table `@sin`.
//!
//! Upstream's conversions and LLVM's back ends call library functions by name, and would get the program's symbol.

use std::collections::HashMap;

use mosaic_abi::rt::HOST_LIBRARY;

use super::c_library::DEVICE_LIBRARY;
use crate::Result;
use crate::describe::{is_function, is_kernel};
use crate::ir::{Attr, Op, Type};
use crate::unit::Unit;

/// What upstream's conversions call on the host besides its library.
const CALLED: &[&str] = &[
    "abort",
    "aligned_alloc",
    "memrefCopy",
    "printBF16",
    "printClose",
    "printComma",
    "printF16",
    "printF32",
    "printF64",
    "printI64",
    "printNewline",
    "printOpen",
    "printString",
    "printU64",
];
const PREFIX: &str = "own$";

fn is_in_device_library(name: &str) -> bool {
    DEVICE_LIBRARY.contains(&name) || name.starts_with("__nv_")
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// A name that PTX allows, and that no other name leads to.
fn escaped(name: &str) -> String {
    let escape = |c: char| if is_plain(c) { c.to_string() } else { format!("${:x}$", u32::from(c)) };
    PREFIX.to_owned() + &name.chars().map(escape).collect::<String>()
}

/// The name that a symbol had before, for messages.
pub(crate) fn source_name(symbol: Op) -> String {
    let name = symbol.symbol();
    let Some(rest) = name.strip_prefix(PREFIX) else { return name };
    let character = |code: &str| u32::from_str_radix(code, 16).ok().and_then(char::from_u32).map(String::from);
    let parts = rest.split('$').enumerate();
    parts.filter_map(|(at, part)| if at % 2 == 0 { Some(part.to_owned()) } else { character(part) }).collect()
}

/// The name that a function has afterwards.
pub(crate) fn own_name(name: &str) -> String {
    let is_taken = HOST_LIBRARY.contains(&name) || CALLED.contains(&name) || is_in_device_library(name);
    if is_taken || name.starts_with(PREFIX) { escaped(name) } else { name.to_owned() }
}

fn is_shared(global: Op) -> bool {
    let space = global.attr("type").and_then(Attr::ty).and_then(Type::address_space);
    space.or_else(|| global.attr("addr_space")?.int()) == Some(3)
}

fn new_name(symbol: Op) -> Result<String> {
    let name = symbol.symbol();
    // LLVM mends the names that PTX does not allow, but not that of dynamic shared memory, which is external.
    let is_unfit = || !name.chars().all(is_plain) || !name.starts_with(char::is_alphabetic) && !name.starts_with("__");
    match is_function(symbol) {
        true if is_kernel(symbol) && is_in_device_library(&name) => {
            Err(symbol.invalid(format!("a kernel cannot be named `@{name}`, which is kept for the GPU's library")))
        }
        // A kernel is known by its name, and nothing calls it.
        true if is_kernel(symbol) || symbol.body().is_none() => Ok(name),
        false if is_shared(symbol) && is_unfit() => Ok(escaped(&name)),
        _ => Ok(own_name(&name)),
    }
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for module in root.children_named("gpu.module").into_iter().chain([root]) {
        let symbols: Vec<Op> = module.children().into_iter().filter(|op| op.name() != "gpu.module").collect();
        let mut renamed = HashMap::new();
        for &op in &symbols {
            let (old, new) = (op.symbol(), new_name(op)?);
            if new != old {
                op.set_attr("sym_name", cx.string_attr(&new));
                renamed.insert(old, cx.symbol_attr(&new));
            }
        }
        if renamed.is_empty() {
            continue;
        }
        for (op, name) in symbols.into_iter().flat_map(Op::references) {
            renamed.get(&name).into_iter().for_each(|&new| op.refer_to(new));
        }
    }
    Ok(())
}
