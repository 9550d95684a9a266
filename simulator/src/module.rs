//! A loaded module: its machine code, and the model behind each of its sites.

use std::sync::Arc;

use mosaic_abi::artifact::{GpuModule, KernelInfo, Location};
use mosaic_abi::sim::{self, Code, Site};
use mosaic_abi::{Error, Result, Status};
use mosaic_loader::LoadedObject;

use super::memory::Region;
use super::ops::{self, Model};
use super::scheduler;
use crate::place::{Access, Scope};

/// A module's code for the simulator, ready to run.
pub struct Module {
    pub(crate) code: Code,
    /// For each site, its model if it is an instruction.
    pub(crate) models: Vec<Model>,
    /// For each site, its description if it is an access.
    pub(crate) accesses: Vec<Access>,
    /// For each site, what a later launch needs to know of it.
    pub(crate) origins: Arc<[(Option<Location>, Scope)]>,
    pub(crate) globals: Vec<Arc<Region>>,
    /// Its kernels, in the order of the artifact.
    pub kernels: Vec<Kernel>,
    _object: LoadedObject,
}

/// A kernel of a [`Module`].
pub struct Kernel {
    /// What the artifact says of it.
    pub info: KernelInfo,
    /// The largest block that it declares, or zero.
    pub max_threads: usize,
    pub(crate) entry: sim::Entry,
    /// As in [`sim::Kernel::params`].
    pub params: Vec<usize>,
    /// The shared variables that it uses, in order.
    pub(crate) shared: Vec<usize>,
    /// As in [`sim::Kernel::moved_shared_bytes`].
    pub(crate) moved_shared_bytes: usize,
    /// Whether its result depends on the order of its blocks, so that they must all run on one worker.
    pub(crate) serial: bool,
    pub(crate) has_bulk_copies: bool,
    /// Whether it asks where the system's part of shared memory is.
    pub(crate) uses_reserved: bool,
}

fn damaged() -> Error {
    Error::new(Status::INVALID_ARTIFACT, "its code for the simulator is damaged, or is from a later release of Mosaic")
}

fn depends_on_order(site: &Site) -> bool {
    let access = Access::of(site);
    // The report of a failed check is no part of a result.
    (access.is_atomic() && !access.space.is_shared() && site.attr("reports").is_none()) || ops::depends_on_order(site)
}

impl Module {
    /// Fails if the module was not compiled for the simulator.
    pub fn load(module: &GpuModule) -> Result<Self> {
        let Some(bytes) = &module.simulated else {
            return Err(Error::new(Status::NO_BINARY_FOR_GPU, "it was not compiled for the simulator")
                .with_remedy("compile it for the target that `Device::target` gives"));
        };
        let mut code =
            Code::decode(bytes).filter(|code| code.kernels.len() == module.kernels.len()).ok_or_else(damaged)?;
        let object = LoadedObject::load(&std::mem::take(&mut code.object), &scheduler::hook_address)?;
        let global = |variable: &sim::Variable| {
            let address = object.symbol(&variable.name)? as u64;
            let in_ptx = variable.name.strip_prefix(sim::PTX_VARIABLE).and_then(|rest| rest.split_once('.'));
            let name = in_ptx.map_or(variable.name.as_str(), |(_, name)| name);
            Ok(Arc::new(Region::new(address, variable.bytes, format!("the variable `{name}`"))))
        };
        let kernel = |(index, (kernel, info)): (usize, (&sim::Kernel, &KernelInfo))| {
            let sites = kernel.sites.iter().map(|&site| code.sites.get(site as usize)).collect::<Option<Vec<_>>>();
            let sites = sites.ok_or_else(damaged)?;
            let mut shared: Vec<usize> = sites.iter().filter_map(|site| site.attr("variable")?.parse().ok()).collect();
            shared.sort_unstable();
            if shared.last().is_some_and(|&last| last >= code.shared.len()) {
                return Err(damaged());
            }
            // SAFETY: the compiler gives entries this signature, and the pointer is kept beside the object.
            let entry = unsafe { std::mem::transmute::<usize, sim::Entry>(object.symbol(&sim::entry_symbol(index))?) };
            let has_bulk_copies = sites.iter().any(|site| site.name.contains("cp.async.bulk"));
            let uses_reserved = sites.iter().any(|site| site.name.contains("reserved.smem"));
            let serial = sites.into_iter().any(depends_on_order);
            Ok(Kernel {
                info: info.clone(),
                max_threads: kernel.max_threads,
                entry,
                params: kernel.params.clone(),
                shared,
                moved_shared_bytes: kernel.moved_shared_bytes,
                serial,
                has_bulk_copies,
                uses_reserved,
            })
        };
        Ok(Self {
            models: code.sites.iter().map(ops::model).collect(),
            accesses: code.sites.iter().map(Access::of).collect(),
            origins: code.sites.iter().map(|site| (site.location.clone(), Scope::of(site))).collect(),
            globals: code.globals.iter().map(global).collect::<Result<_>>()?,
            kernels: code.kernels.iter().zip(&module.kernels).enumerate().map(kernel).collect::<Result<_>>()?,
            code,
            _object: object,
        })
    }

    /// The static shared memory of a kernel: what the assembler reported, or else what its variables take.
    pub fn static_shared_bytes(&self, kernel: &Kernel) -> usize {
        let variables = kernel.shared.iter().map(|&index| &self.code.shared[index]);
        let packed =
            || variables.fold(0usize, |end, variable| end.next_multiple_of(variable.align.max(1)) + variable.bytes);
        kernel
            .info
            .resources
            .map_or_else(|| packed().saturating_sub(kernel.moved_shared_bytes), |resources| resources.shared_bytes)
    }
}
