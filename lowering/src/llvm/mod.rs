//! From the `llvm` dialect to PTX and to host machine code.

mod convergence;
pub(crate) mod intrinsics;
mod libdevice;
mod machine;
mod masked_loads;
mod miscompiles;
mod module;
mod packing;
mod ptxas_faults;
mod strides;

use std::collections::HashSet;

use inkwell::targets::FileType;
use mosaic_abi::artifact::{GpuModule, Tool};
use mosaic_abi::{ErrorKind, rt, sim};
use mosaic_dialect::Features;
use object::{Object, ObjectSymbol};

pub(crate) use self::machine::Machine;
pub(crate) use self::module::Module;
use crate::ir::{Cx, Op};
use crate::trace::Trace;
use crate::{Error, Listing, Result, Stage};

fn failure(kind: ErrorKind, message: impl ToString) -> Error {
    Error::new(Stage::Llvm, kind, None, message.to_string().trim_end())
}

/// Translates a `builtin.module` or a `gpu.module` that holds only the `llvm` and `nvvm` dialects.
pub(crate) fn translate(cx: &Cx, op: Op, machine: &Machine) -> Result<Module> {
    Module::of(cx, op, machine).inspect(strides::allow_negative)
}

pub(crate) fn version() -> Tool {
    let (major, minor, patch) = inkwell::support::get_llvm_version();
    let mut tool = Tool::default();
    (tool.name, tool.version) = ("LLVM".into(), format!("{major}.{minor}.{patch}"));
    tool
}

/// Optimises the module that `info` describes, which is the program's `index`th, and gives its PTX.
pub(crate) fn to_ptx(module: &Module, info: &GpuModule, index: usize, trace: &Trace) -> Result<String> {
    let machine = Machine::nvptx(trace.options.arch)?;
    trace.timed("device LLVM passes", || {
        convergence::mark(module);
        libdevice::link(module)?;
        module.hide_all_but(&info.kernels.iter().map(|kernel| kernel.symbol.clone()).collect());
        let packs = packing::may_pay(module, Features::of(trace.options.arch));
        module.optimize(&machine, &format!("default<O{}>", trace.options.level()), packs)?;
        masked_loads::force_scalar(module);
        if !trace.options.keeps_miscompiles {
            miscompiles::avoid(module);
        }
        Ok(())
    })?;
    trace.keep(Listing::Llvm, index, || module.print());
    trace.dump(&format!("{}.ll", info.name), || module.print())?;
    let ptx = trace.timed("PTX generation", || module.emit(&machine, FileType::Assembly))?;
    Ok(ptxas_faults::avoid(String::from_utf8_lossy(&ptx).trim_end_matches('\0')))
}

/// Optimises the host module, which has this many entries, and gives its object file.
pub(crate) fn to_host_object(module: &Module, entries: usize, only_launches: bool, trace: &Trace) -> Result<Vec<u8>> {
    // Optimising a list of launches would take as long as compiling a kernel, and gain nothing.
    let (machine, passes) = match only_launches {
        true => (Machine::quick_host()?, "always-inline,function(mem2reg,instsimplify,early-cse,adce),globaldce"),
        false => (Machine::host()?, "default<O2>"),
    };
    trace.timed("host LLVM passes", || {
        module.hide_all_but(&(0..entries).map(rt::entry_symbol).collect());
        module.rename_internal();
        module.optimize(&machine, passes, true)
    })?;
    trace.keep(Listing::HostLlvm, 0, || module.print());
    trace.dump("host.ll", || module.print())?;
    let object = trace.timed("host code generation", || module.emit(&machine, FileType::Object))?;
    check_symbols(&object, |name| rt::Function::ALL.iter().any(|function| function.symbol() == name))?;
    Ok(object)
}

/// Gives the object file of a GPU module that was rewritten for the simulator, after these passes.
pub(crate) fn to_simulator_object(module: &Module, exported: &HashSet<String>, passes: &str) -> Result<Vec<u8>> {
    let machine = Machine::simulator()?;
    module.hide_all_but(exported);
    module.rename_internal();
    module.optimize(&machine, passes, true)?;
    let object = module.emit(&machine, FileType::Object)?;
    check_symbols(&object, |name| [sim::EXECUTE, sim::ACCESS].contains(&name))?;
    Ok(object)
}

/// Fails if the object needs a symbol that is neither in the host library nor `supplied` by the runtime.
fn check_symbols(object: &[u8], supplied: impl Fn(&str) -> bool) -> Result<()> {
    let file = object::File::parse(object).map_err(|error| failure(ErrorKind::Internal, error))?;
    let mut needed = file.symbols().filter(|symbol| symbol.is_undefined()).filter_map(|symbol| symbol.name().ok());
    match needed.find(|name| !supplied(name) && !rt::HOST_LIBRARY.contains(name)) {
        Some(name) => {
            Err(failure(ErrorKind::Unsupported, format!("host code needs `{name}`, which is defined nowhere")))
        }
        None => Ok(()),
    }
}
