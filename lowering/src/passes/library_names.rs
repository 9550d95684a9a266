//! Renames the program's own functions and globals that are named like a library's, such as a table `@sin`.
//!
//! Upstream's conversions and LLVM's back ends call library functions by name, and would get the program's symbol.

use std::collections::HashSet;

use mosaic_abi::rt::HOST_LIBRARY;

use crate::Result;
use crate::describe::{is_function, is_kernel};
use crate::ir::Op;
use crate::unit::Unit;

/// What upstream's conversions call besides the host library.
const CALLED: &[&str] = &[
    "abort",
    "aligned_alloc",
    "free",
    "malloc",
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
    "vprintf",
];
const SUFFIX: &str = ".own";

/// The name that a definition has afterwards. No two names get the same one.
pub(crate) fn own_name(name: &str) -> String {
    let is_taken = HOST_LIBRARY.contains(&name) || CALLED.contains(&name) || name.ends_with(SUFFIX);
    if is_taken { format!("{name}{SUFFIX}") } else { name.to_owned() }
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for module in root.children_named("gpu.module").into_iter().chain([root]) {
        let symbols: Vec<Op> = module.children().into_iter().filter(|op| op.name() != "gpu.module").collect();
        // A kernel is known by its name, and nothing calls it.
        let is_definition = |op: &&Op| !is_function(**op) || op.body().is_some() && !is_kernel(**op);
        let mut renamed = HashSet::new();
        for op in symbols.iter().filter(is_definition).filter(|op| own_name(&op.symbol()) != op.symbol()) {
            renamed.insert(op.symbol());
            op.set_attr("sym_name", cx.string_attr(&own_name(&op.symbol())));
        }
        if renamed.is_empty() {
            continue;
        }
        for (op, name) in symbols.into_iter().flat_map(Op::references).filter(|(_, name)| renamed.contains(name)) {
            op.refer_to(cx.symbol_attr(&own_name(&name)));
        }
    }
    Ok(())
}
