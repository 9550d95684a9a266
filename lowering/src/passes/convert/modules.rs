//! Leaves one module: those inside it give up their contents, and transform scripts beside the program go.

use std::collections::HashMap;

use crate::Result;
use crate::describe::is_entry;
use crate::ir::{Attr, Cx, Op, quoted};

pub(super) fn flatten(cx: &Cx, module: Op) -> Result<()> {
    for op in module.children() {
        if matches!(op.dialect(), "transform" | "pdl") && op.results().is_empty() {
            op.erase();
        } else if op.name() == "builtin.module" {
            flatten(cx, op)?;
            merge(cx, op, module)?;
        }
    }
    let is_misplaced =
        |op: &Op| op.name() == "builtin.module" || op.name() == "gpu.module" && op.parent() != Some(module);
    match module.walk().into_iter().find(is_misplaced) {
        Some(op) => {
            let error = op.unsupported(format!("a `{}` can stand only in a `builtin.module`", op.name()));
            Err(error.with_help("move it to the top level"))
        }
        None => Ok(()),
    }
}

/// Moves the contents of `inner` into `outer`. A name that both have changes, unless it is that of an entry.
fn merge(cx: &Cx, inner: Op, outer: Op) -> Result<()> {
    let symbols = |module: Op| module.children().into_iter().filter(|op| op.has_attr("sym_name"));
    let outside: HashMap<String, Op> = symbols(outer).filter(|&op| op != inner).map(|op| (op.symbol(), op)).collect();
    let mut renamed = HashMap::new();
    for op in symbols(inner) {
        let (name, Some(&other)) = (op.symbol(), outside.get(&op.symbol())) else { continue };
        let is_declared = |op: Op| op.function_type().is_some() && op.body().is_none();
        if is_declared(op) && op.function_type() == other.function_type() {
            op.erase();
        } else if is_entry(op) || is_declared(op) {
            return Err(op
                .invalid(format!("two modules of this program have a `@{name}`"))
                .with_note(other.loc().position(), "the other is here")
                .with_help("rename one, or make the inner one a private definition"));
        } else {
            let new = format!("{name}.{}", cx.next_number());
            op.set_attr("sym_name", cx.string_attr(&new));
            renamed.insert(name, new);
        }
    }
    for function in inner.children().into_iter().filter(|op| op.name() != "gpu.module" && !renamed.is_empty()) {
        for (op, name) in function.references() {
            renamed.get(&name).into_iter().for_each(|new| op.refer_to(cx.symbol_attr(new)));
        }
        for launch in function.walk_named("gpu.launch_func") {
            if let Some((module, kernel)) = launch.attr("kernel").and_then(Attr::symbol)
                && let Some(new) = renamed.get(&module)
            {
                launch.set_attr("kernel", cx.attr(&format!("@{}::@{}", quoted(new), quoted(&kernel))));
            }
        }
    }
    inner.attr("gpu.container_module").into_iter().for_each(|mark| outer.set_attr("gpu.container_module", mark));
    inner.children().into_iter().for_each(|op| cx.before(inner).insert(op));
    inner.erase();
    Ok(())
}
