//! An artifact, which is loaded on each device when it first runs there.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use mosaic_abi::Artifact;
use mosaic_abi::artifact::{KernelInfo, ParamType, TensorType};
use mosaic_abi::rt::Function;
use mosaic_runtime::{Entry, Kernel, Recompile, Result};

use crate::place::{PerPlace, Place, Queues};

static ALIVE: AtomicUsize = AtomicUsize::new(0);

/// A program. Dropping it unloads it from every device.
pub struct Module {
    /// What it loads.
    pub artifact: Arc<Artifact>,
    /// What compiles the variants of its kernels, if it lacks some.
    recompile: Option<Recompile>,
    loaded: PerPlace<Loaded>,
}

/// A program on one device.
pub struct Loaded {
    /// Its kernels, in the artifact's order.
    pub kernels: Vec<Kernel>,
    /// Its host functions, likewise.
    pub entries: Vec<Entry>,
}

impl Module {
    /// Loads nothing yet.
    pub fn new(artifact: Arc<Artifact>) -> Arc<Self> {
        Self::recompiling(artifact, None)
    }

    /// The same for an artifact that may lack variants.
    pub fn recompiling(artifact: Arc<Artifact>, recompile: Option<Recompile>) -> Arc<Self> {
        ALIVE.fetch_add(1, Relaxed);
        Arc::new(Self { artifact, recompile, loaded: PerPlace::new() })
    }

    /// The artifact that takes every view, and so can be stored.
    pub fn whole(&self) -> Result<Arc<Artifact>> {
        self.recompile.as_ref().map_or_else(|| Ok(self.artifact.clone()), |recompile| recompile(None))
    }

    /// The same, or one that does as well where each view lies in a buffer that starts at a multiple of 16 bytes.
    pub fn for_aligned_buffers(&self) -> Result<Arc<Artifact>> {
        let is_settled = |kernel: &KernelInfo| {
            let is_static =
                |ty: &TensorType| ty.offset.is_some() && !ty.shape.contains(&None) && !ty.strides.contains(&None);
            let mut assumed = kernel.views.iter().filter(|view| view.is_assumed);
            assumed.all(|view| matches!(&kernel.params[view.param].ty, ParamType::Tensor(ty) if is_static(ty)))
        };
        if self.artifact.kernels().all(|(_, kernel)| is_settled(kernel)) {
            Ok(self.artifact.clone())
        } else {
            self.whole()
        }
    }

    /// Each kernel, with its name as `module::kernel`.
    pub fn kernels(&self) -> impl Iterator<Item = (String, &KernelInfo)> {
        self.artifact.kernels().map(|(module, kernel)| (format!("{}::{}", module.name, kernel.name), kernel))
    }

    /// Whether a host function may wait for the GPU or do work of its own, which a replayed graph would leave out.
    pub fn needs_host(&self) -> bool {
        use Function::*;
        let is_replayed = |function: &&Function| {
            matches!(
                function,
                Fail | LaunchKernel | Memcpy | Memset | EncodeTensorMap | CheckStack | AllocTemporary | ChangeOwners
            )
        };
        let object = self.artifact.host.as_ref().map_or(&[][..], |host| &host.object);
        // The object's table of symbols names only the functions that it calls.
        let names: HashSet<&[u8]> = object.split(|&byte| byte == 0).collect();
        Function::ALL.iter().filter(|it| !is_replayed(it)).any(|it| names.contains(it.symbol().as_bytes()))
    }

    /// Loads it at `place`, unless it is there.
    #[inline]
    pub fn at(&self, place: Place) -> Result<&Loaded> {
        self.loaded.get_or_make(place, || {
            let program = Queues::at(place)?.device.load_recompiling(self.artifact.clone(), self.recompile.clone())?;
            let entries = self.artifact.entries().iter().map(|entry| program.entry(&entry.name));
            Ok(Loaded { kernels: program.all_kernels().collect(), entries: entries.collect::<Result<_, _>>()? })
        })
    }

    /// How many there are in this process.
    pub fn alive() -> usize {
        ALIVE.load(Relaxed)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        ALIVE.fetch_sub(1, Relaxed);
    }
}
