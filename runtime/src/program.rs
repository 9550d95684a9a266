use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use mosaic_abi::artifact::KernelInfo;
use mosaic_abi::variant::Variant;
use mosaic_abi::{Artifact, Bundle, Status};
use mosaic_ranges::{RangeKind, range};

use crate::backend::{Function, Handle};
use crate::host::LoadedHost;
use crate::registry::{self, Registration};
use crate::release::give_back;
use crate::signature::Signature;
use crate::variants::{self, Recompile, Variants};
use crate::{Device, Error, Grid, Result, Stream, limits};

/// An artifact that is loaded on a device. Clones share it, and it is unloaded with the last of them.
#[derive(Clone)]
pub struct Program(Arc<Inner>);

struct Inner {
    device: Device,
    artifact: Arc<Artifact>,
    modules: Vec<Handle>,
    /// In the order of [`Artifact::kernels`].
    kernels: Vec<LoadedKernel>,
    host: Option<LoadedHost>,
    _registration: Registration,
}

pub(crate) struct LoadedKernel {
    pub info: KernelInfo,
    pub signature: Option<Signature>,
    function: Function,
    /// Whether its only hidden parameter is the fault slot.
    is_plain: bool,
    variants: Variants,
}

impl Device {
    /// Loads the artifact's modules and host code, and prepares every kernel, so that no launch has set-up left to do.
    pub fn load(&self, artifact: impl Into<Arc<Artifact>>) -> Result<Program> {
        self.load_recompiling(artifact.into(), None)
    }

    /// The same for the default [`Variant`] of a program. A launch with views that it does not take calls `recompile`.
    #[doc(hidden)]
    pub fn load_recompiling(&self, artifact: Arc<Artifact>, recompile: Option<Recompile>) -> Result<Program> {
        crate::cuda::drop_released();
        self.load_variant(artifact, recompile, &Variant::default())
    }

    pub(crate) fn load_variant(
        &self,
        artifact: Arc<Artifact>,
        recompile: Option<Recompile>,
        variant: &Variant,
    ) -> Result<Program> {
        let _range = range(RangeKind::Load, format_args!("load {}", Contents(&artifact)));
        artifact.check_types().map_err(|error| Error::new(Status::INVALID_ARTIFACT, error.to_string()))?;
        let mut inner = Inner {
            device: self.clone(),
            artifact: artifact.clone(),
            modules: Vec::new(),
            kernels: Vec::new(),
            host: artifact.host.as_ref().map(LoadedHost::new).transpose()?,
            _registration: registry::register(&artifact),
        };
        for module in &artifact.modules {
            module.cubin.as_deref().map_or(Ok(()), crate::cuda::check_cubin)?;
            let loaded = self.backend().load_module(&artifact, module);
            let handle = loaded.map_err(|error| error.context(format!("cannot load the module `{}`", module.name)))?;
            inner.modules.push(handle);
            for info in &module.kernels {
                let function =
                    self.backend().prepare_function(handle, info).map_err(|error| error.with_kernel(&info.name))?;
                inner.kernels.push(LoadedKernel {
                    info: info.clone(),
                    signature: Signature::new(&info.params),
                    function,
                    is_plain: info.tensor_maps.is_empty() && info.regions.is_empty() && info.views.is_empty(),
                    variants: Variants::new(recompile.clone(), variant, inner.kernels.len()),
                });
            }
        }
        Ok(Program(Arc::new(inner)))
    }

    /// Loads the artifact of a bundle that [suits this device best](Bundle::best_for).
    pub fn load_bundle(&self, bundle: &Bundle) -> Result<Program> {
        let refusal = || {
            let held: Vec<_> = bundle.artifacts().iter().map(|artifact| artifact.arch).collect();
            let remedy = if self.is_simulator() {
                "compile for the simulator too".into()
            } else {
                format!("compile for {} too", self.info().arch)
            };
            Error::new(Status::NO_BINARY_FOR_GPU, format!("none of the code for {held:?} runs on {}", self.info().name))
                .with_remedy(remedy)
        };
        self.load(bundle.best_for(self.target()).ok_or_else(refusal)?.clone())
    }
}

impl Program {
    /// The device that it is loaded on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// What was loaded.
    pub fn artifact(&self) -> &Artifact {
        &self.0.artifact
    }

    pub(crate) fn kernels(&self) -> &[LoadedKernel] {
        &self.0.kernels
    }

    pub(crate) fn host(&self) -> Option<&LoadedHost> {
        self.0.host.as_ref()
    }
}

/// The first few kernels of an artifact.
struct Contents<'a>(&'a Artifact);

impl fmt::Display for Contents<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<&str> = self.0.kernels().map(|(_, kernel)| kernel.name.as_str()).collect();
        match names.len() {
            0 => f.write_str("host code"),
            1..=3 => f.write_str(&names.join(", ")),
            count => write!(f, "{} and {} more", names[..3].join(", "), count - 3),
        }
    }
}

pub(crate) fn not_found(what: &str, name: &str, known: &[String]) -> Error {
    let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
    Error::new(Status::NOT_FOUND, format!("the program has no {what} `{name}`; it has {known}"))
}

impl LoadedKernel {
    /// Launches it. Direct launches and generated host code both come through here.
    ///
    /// # Safety
    /// `params` points to a pointer to each parameter, and `fault_param` is the element after those. The kernel is
    /// safe to run with them, and the stream is on its device.
    #[inline]
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        grid: &Grid,
        params: *mut *mut c_void,
        fault_param: *mut *mut c_void,
    ) -> Result<()> {
        stream.take_fault()?;
        if grid.blocks.0.contains(&0) {
            return Ok(());
        }
        if !self.info.views.is_empty() {
            // SAFETY: the caller's promise.
            let own = unsafe { std::slice::from_raw_parts(params, fault_param.offset_from_unsigned(params)) };
            // SAFETY: the same.
            if let Some(variant) = unsafe { self.variant_for(stream.device(), own)? } {
                // SAFETY: the caller's promise, as the variant has the same parameters and does the same.
                return unsafe { variant.kernels()[0].launch(stream, grid, params, fault_param) };
            }
        }
        let mut grid = *grid;
        grid.shared_bytes = grid.shared_bytes.saturating_add(self.info.dynamic_shared_bytes);
        grid.cluster = grid.cluster.or(self.info.cluster.map(Into::into));
        if self.info.persistent_blocks > 0 {
            let cluster = grid.cluster.map_or(1, |cluster| cluster.0[0].max(1));
            let resident = stream.device().info().multiprocessors.saturating_mul(self.info.persistent_blocks);
            grid.blocks.0[0] = grid.blocks.0[0].min((resident / cluster).max(1) * cluster);
        }
        grid.programmatic &= self.info.waits_for_previous;
        // Another library, or the rest of a graph, reads the results without asking whether a check has failed.
        let mut slot = [stream.fault_slot(), self.info.key, stream.may_be_captured().into()];
        let (backend, slot) = (stream.device().backend(), (&raw mut slot).cast());
        // SAFETY: the caller's promise. The driver has copied the parameters when the launch returns.
        let launched = self.check(stream, &grid).and_then(|()| unsafe {
            crate::counters::clear(stream, &self.info, params, fault_param)?;
            let mut grid = grid;
            grid.threads.0[0] = grid.threads.0[0].saturating_add(self.info.producer_threads);
            let launch = |params| backend.launch(stream.handle(), &self.function, &grid, params);
            if self.is_plain && !mosaic_ranges::is_heard() {
                fault_param.write(slot);
                return launch(params);
            }
            let own = std::slice::from_raw_parts(params, fault_param.offset_from_unsigned(params));
            crate::hooks::launch::observe(stream, &self.info, &grid, |regions| {
                crate::declared_maps::with_maps(stream, &self.info, own, regions, slot, launch)
            })
        });
        match launched {
            Ok(()) => {
                stream.note_launch(self.info.key);
                Ok(())
            }
            Err(error) => Err(self.refusal(stream, &grid, error)),
        }
    }

    /// The program with the kernel to launch in its place, if it does not take these views.
    ///
    /// # Safety
    /// Each of `params` points to the value of one of its own parameters.
    #[inline(never)]
    unsafe fn variant_for(&self, device: &Device, params: &[*mut c_void]) -> Result<Option<Program>> {
        // SAFETY: the caller's promise.
        let misfits = unsafe { variants::misfits(&self.info, params)? };
        let variant = (!misfits.is_empty()).then(|| self.variants.get(device, &self.info, misfits));
        variant.transpose().map_err(|error| error.with_kernel(&self.info.name))
    }

    /// A launch that the driver refuses ruins a capture, so where there may be one the limits are checked first.
    #[inline]
    fn check(&self, stream: &Stream, grid: &Grid) -> Result<()> {
        self.check_promises(grid)?;
        if stream.may_be_captured() { self.check_limits(stream.device(), grid) } else { Ok(()) }
    }

    fn check_limits(&self, device: &Device, grid: &Grid) -> Result<()> {
        limits::check_launch(device.info(), || device.max_cluster_blocks(), &self.function, grid)
    }

    /// The compiler has built in the sizes that the kernel declares, so any other would give wrong results.
    #[inline]
    fn check_promises(&self, grid: &Grid) -> Result<()> {
        if self.info.cooperative && !grid.cooperative {
            let error = Error::invalid("it has a barrier for the whole grid, and this launch is not cooperative");
            return Err(error.with_remedy("use `Grid::cooperative`, with no more blocks than the GPU holds at once"));
        }
        let promises_nothing = self.info.threads.is_none() && self.info.blocks.is_none() && grid.cluster.is_none();
        if promises_nothing { Ok(()) } else { self.check_sizes(grid) }
    }

    #[inline(never)]
    fn check_sizes(&self, grid: &Grid) -> Result<()> {
        let promises = [
            ("block", self.info.threads, Some(grid.threads)),
            ("grid", self.info.blocks, Some(grid.blocks)),
            ("cluster", self.info.cluster, grid.cluster),
        ];
        for (what, promised, given) in promises {
            if let Some(promised) = promised.map(crate::Dim3).filter(|&promised| Some(promised) != given) {
                return Err(Error::invalid(format!("it was compiled for a {what} of {promised}")));
            }
        }
        // The driver would take a cluster size of zero for no clusters at all.
        if grid.cluster.is_some_and(|cluster| cluster.0.contains(&0)) {
            return Err(Error::new(Status::INVALID_CLUSTER_SIZE, "a cluster must have at least one block"));
        }
        Ok(())
    }

    #[cold]
    fn refusal(&self, stream: &Stream, grid: &Grid, error: Error) -> Error {
        let error = match error.status() {
            Status::INVALID_ARGUMENT => error,
            _ => error.explained_by(self.check_limits(stream.device(), grid)),
        };
        stream.name_suspects(error).with_kernel(&self.info.name).with_grid(grid)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        for &module in &self.modules {
            give_back(|| self.device.backend().unload_module(module));
        }
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kernels: Vec<&str> = self.kernels().iter().map(|kernel| kernel.info.name.as_str()).collect();
        f.debug_struct("Program").field("device", self.device()).field("kernels", &kernels).finish()
    }
}
