//! From a module of PTX to LLVM IR for the host, and the table of its sites.
//!
//! Each register is a slot in its function's frame, and each instruction loads and stores those. An address in shared,
//! local or constant memory has 32 bits, as on a GPU, and becomes a host address only in the check of an access.

mod accumulators;
mod arithmetic;
mod calls;
mod collectives;
mod control;
mod copies;
mod data;
mod emitter;
mod flow;
mod matrices;
mod mbarriers;
mod memory;
mod request;
mod spare_loads;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt::Write;

use mosaic_abi::artifact::KernelInfo;
use mosaic_abi::sim::{self, Code, Site};

use self::emitter::Emitter;
use crate::Result;
use crate::syntax::{Function, Module, Operand};

/// A module that is ready for LLVM.
pub struct Translation {
    /// Its LLVM IR, which names no target.
    pub llvm: String,
    /// All of its code for the simulator but the object file.
    pub code: Code,
    /// The symbols that the simulator looks for in that file.
    pub exported: HashSet<String>,
}

/// What the functions of a module share while they are translated.
struct Unit<'m> {
    module: &'m Module<'m>,
    /// The name of the PTX's file.
    file: &'m str,
    code: Code,
    sites: HashMap<Site, u32>,
    /// The number in `code.shared` of each variable that is there.
    shared: HashMap<usize, usize>,
    /// The functions whose addresses are taken, by the sizes of their results and parameters.
    targets: BTreeMap<calls::Signature, Vec<usize>>,
}

/// What a function leads to.
#[derive(Default)]
struct Reach {
    sites: BTreeSet<u32>,
    callees: BTreeSet<usize>,
}

/// Translates these kernels of a module that was read from `file`, and all that they call.
pub fn translate(module: &Module<'_>, file: &str, kernels: &[KernelInfo]) -> Result<Translation> {
    let (code, sites, shared) = Default::default();
    let mut unit = Unit { module, file, code, sites, shared, targets: calls::targets(module) };
    let mut llvm = format!(
        "declare void @{}(i32, ptr)\ndeclare ptr @{}(i32, i64, i64, i64)\n{}",
        sim::EXECUTE,
        sim::ACCESS,
        data::define(&mut unit)?
    );
    let entries = module.functions.iter().filter(|function| function.is_kernel && function.body.is_some());
    let entries: HashMap<&str, &Function<'_>> = entries.map(|function| (function.name, function)).collect();
    let mut translated: HashMap<usize, Reach> = HashMap::new();
    for (index, info) in kernels.iter().enumerate() {
        let missing = || module.target_at.malformed(format!("the PTX has no kernel `{}`", info.symbol));
        let function = *entries.get(info.symbol.as_str()).ok_or_else(missing)?;
        let emitter = Emitter::new(&mut unit, function, info.checked);
        let params = emitter.kernel_params()?;
        let Reach { mut sites, callees } = emitter.define(&sim::entry_symbol(index), &mut llvm)?;
        let (mut pending, mut seen) = (Vec::from_iter(callees.iter().copied()), callees);
        while let Some(callee) = pending.pop() {
            let reach = match translated.remove(&callee) {
                Some(reach) => reach,
                None => Emitter::new(&mut unit, &module.functions[callee], false)
                    .define(&format!("f{callee}"), &mut llvm)?,
            };
            sites.extend(&reach.sites);
            pending.extend(reach.callees.iter().filter(|&&next| seen.insert(next)));
            translated.insert(callee, reach);
        }
        unit.code.kernels.push(sim::Kernel {
            name: info.name.clone(),
            params,
            max_threads: function.sizes("maxntid").map_or(0, |sizes| mosaic_abi::Dim3(sizes).count()),
            sites: sites.into_iter().collect(),
            moved_shared_bytes: 0,
        });
    }
    for (number, targets) in unit.targets.values().enumerate() {
        if targets.iter().all(|target| translated.contains_key(target)) {
            let _ = write!(llvm, "{}", calls::dispatcher(number, targets));
        }
    }
    let mut sites: Vec<(Site, u32)> = unit.sites.into_iter().collect();
    sites.sort_by_key(|&(_, number)| number);
    let code = Code { sites: sites.into_iter().map(|(site, _)| site).collect(), ..unit.code };
    let variables = code.globals.iter().map(|global| global.name.clone());
    Ok(Translation { llvm, exported: (0..kernels.len()).map(sim::entry_symbol).chain(variables).collect(), code })
}

impl Module<'_> {
    /// The function that this one is another name of, or else itself.
    fn original(&self, function: usize) -> usize {
        self.functions[function].alias.unwrap_or(function)
    }

    /// The size of a parameter or a result of `function`.
    fn bytes_of(&self, function: &Function<'_>, operand: &Operand<'_>) -> usize {
        match *operand {
            Operand::Variable(index, _) => self.variables[index].bytes,
            Operand::Register(register) => function.registers[register].bytes(),
            _ => 8,
        }
    }
}
