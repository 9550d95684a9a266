//! Moves the body of each `gpu.launch` into a `gpu.module`, and clears out what only those bodies used.

use std::collections::HashSet;

use crate::Result;
use crate::describe::{is_entry, is_kernel};
use crate::ir::{Attr, Op, Symbols};
use crate::unit::Unit;

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    // The target decides these. In particular, both sides of a launch take an `index` to have 64 bits.
    for module in root.children_named("gpu.module").into_iter().chain([root]) {
        ["dlti.dl_spec", "llvm.data_layout"].into_iter().for_each(|name| module.remove_attr(name));
    }
    if !root.walk_named("gpu.launch").is_empty() {
        unit.cx.run_passes(root, "gpu-launch-sink-index-computations,gpu-kernel-outlining")?;
    }
    for module in root.children_named("gpu.module") {
        module.children().into_iter().filter(|&op| is_kernel(op)).for_each(forget_impossible_sizes);
    }
    prune_host(root)
}

/// Outlining records constant launch sizes, and LLVM takes them as ranges. One that no launch can have must not become
/// a range: the launch is skipped or refused at run time instead.
fn forget_impossible_sizes(kernel: Op) {
    for (name, most) in [("known_block_size", 1024), ("known_grid_size", i64::MAX), ("known_cluster_size", 16)] {
        let Some(sizes) = kernel.attr(name).and_then(Attr::ints) else { continue };
        if sizes.iter().any(|&size| size < 1) || sizes.into_iter().fold(1, i64::saturating_mul) > most {
            kernel.remove_attr(name);
        }
    }
}

/// Whether an op has a meaning only inside a kernel.
fn is_device_only(op: Op) -> bool {
    match op.dialect() {
        "gpu" => !matches!(
            op.name(),
            "gpu.launch_func"
                | "gpu.wait"
                | "gpu.alloc"
                | "gpu.dealloc"
                | "gpu.memcpy"
                | "gpu.memset"
                | "gpu.host_register"
                | "gpu.host_unregister"
                | "gpu.set_default_device"
        ),
        "nvgpu" => op.name() != "nvgpu.tma.create.descriptor",
        "nvvm" => true,
        _ => op.callee().is_some_and(|callee| callee.starts_with("__nv_")),
    }
}

/// Outlining copies the helpers and globals that a kernel uses, and leaves the originals. Those that host code does
/// not use too are dropped here, since they need not be valid on the host.
fn prune_host(root: Op) -> Result<()> {
    let (modules, host): (Vec<Op>, Vec<Op>) = root.children().into_iter().partition(|op| op.name() == "gpu.module");
    let copied: HashSet<(String, _)> =
        modules.iter().flat_map(|module| module.children()).map(|op| (op.symbol(), op.loc())).collect();
    let roots = host.iter().filter(|&&op| is_entry(op) && !copied.contains(&(op.symbol(), op.loc())));
    let used = Symbols::new(&host).reached_from(roots.copied());
    for op in host {
        if !op.has_attr("sym_name") || op.name() == "gpu.binary" {
            return Err(op.unsupported(format!("`{}` cannot stand at the top level of a program", op.name())));
        }
        if !used.contains(&op) {
            op.erase();
        } else if let Some(misplaced) = op.walk().into_iter().find(|&op| is_device_only(op)) {
            let name = misplaced.callee().unwrap_or_else(|| misplaced.name().to_owned());
            let error = misplaced.unsupported(format!(
                "`{name}` is not supported in host code, and `@{}` runs on the host",
                op.symbol()
            ));
            return Err(error.with_help("device code goes in a `gpu.launch`, or in a `gpu.func` of a `gpu.module`"));
        }
    }
    Ok(())
}
