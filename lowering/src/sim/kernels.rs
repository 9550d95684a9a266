//! Gives each kernel the entry point that the simulator calls.

use std::collections::{BTreeSet, HashMap};

use mosaic_abi::sim::{self, Kernel};

use super::values;
use crate::describe::{is_kernel, param_types};
use crate::ir::{Attr, Cx, Op, Symbols};

/// `reached` holds the sites of each of `functions`.
pub(super) fn add_entries(cx: &Cx, module: Op, functions: &[Op], reached: &HashMap<Op, BTreeSet<u32>>) -> Vec<Kernel> {
    let symbols = Symbols::new(&module.children());
    let describe = |(index, &function): (usize, &Op)| {
        let used = symbols.reached_from([function]);
        let sites: BTreeSet<u32> = used.iter().filter_map(|op| reached.get(op)).flatten().copied().collect();
        let params = add_entry(cx, module, function, index);
        let bound = function.attr("nvvm.maxntid").and_then(Attr::ints);
        let max_threads = bound.map_or(0, |sizes| sizes.iter().product::<i64>() as usize);
        Kernel { name: function.symbol(), params, max_threads, sites: sites.into_iter().collect(), ..Kernel::default() }
    };
    let kernels = functions.iter().filter(|&&function| is_kernel(function)).enumerate().map(describe).collect();
    for function in functions {
        // What these promise is for the simulator to check, not for LLVM to rely on.
        function.walk_named("llvm.call").into_iter().chain([*function]).for_each(|op| op.remove_attr("arg_attrs"));
        let names = function.attrs().into_iter().map(|(name, _)| name);
        names.filter(|name| name.contains('.')).for_each(|name| function.remove_attr(&name));
    }
    kernels
}

/// Gives the size of each parameter that is memory passed by value.
fn add_entry(cx: &Cx, module: Op, kernel: Op, index: usize) -> Vec<usize> {
    let pointer = cx.ty("!llvm.ptr");
    let end = cx.at_end(module.body().expect("a module has a body"), kernel.loc());
    let (_, block) = end.define(&sim::entry_symbol(index), &[pointer], None);
    let at = cx.at_end(block, kernel.loc());
    let argument = |(index, ty)| {
        let place = at.load(at.offset(block.arguments()[0], 8 * index), pointer);
        match kernel.param_attr(index, "llvm.byval").and_then(Attr::ty) {
            Some(pointee) => (place, values::layout(pointee).0),
            None => {
                let load = at.op("llvm.load").operands(&[place]).attr("alignment", cx.int_attr(cx.ty("i64"), 1));
                (load.value(ty), 0)
            }
        }
    };
    let (arguments, sizes): (Vec<_>, Vec<_>) = param_types(kernel).into_iter().enumerate().map(argument).unzip();
    at.call(Some(&kernel.symbol()), &arguments, None);
    at.ret(&[]);
    sizes
}
