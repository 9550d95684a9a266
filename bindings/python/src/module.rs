//! An artifact, which is loaded on each device when it first runs there.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mosaic::Artifact;
use mosaic::artifact::{KernelInfo, Param};
use mosaic::runtime::{Entry, Kernel};

use crate::error::Result;
use crate::place::{PerPlace, Place, Queues};

pub struct Module {
    pub artifact: Arc<Artifact>,
    loaded: PerPlace<Loaded>,
    is_kept: AtomicBool,
}

/// In the artifact's order.
pub struct Loaded {
    pub kernels: Vec<Kernel>,
    pub entries: Vec<Entry>,
}

impl Module {
    pub fn new(artifact: Arc<Artifact>) -> Arc<Self> {
        Arc::new(Self { artifact, loaded: PerPlace::new(), is_kept: AtomicBool::new(false) })
    }

    /// Each kernel, with its name as `module::kernel`.
    pub fn kernels(&self) -> impl Iterator<Item = (String, &KernelInfo)> {
        self.artifact.kernels().map(|(module, kernel)| (format!("{}::{}", module.name, kernel.name), kernel))
    }

    #[inline]
    pub fn at(&self, place: Place) -> Result<&Loaded> {
        self.loaded.get_or_make(place, || {
            let program = Queues::at(place)?.device.load(self.artifact.clone())?;
            let entries = self.artifact.entries().iter().map(|entry| program.entry(&entry.name));
            Ok(Loaded {
                kernels: self.kernels().map(|(name, _)| program.kernel(&name)).collect::<Result<_, _>>()?,
                entries: entries.collect::<Result<_, _>>()?,
            })
        })
    }

    /// Keeps it loaded until the process ends, since someone else's graph has recorded one of its kernels.
    pub fn keep(self: &Arc<Self>) {
        if !self.is_kept.swap(true, Relaxed) {
            std::mem::forget(self.clone());
        }
    }
}

/// Names an argument as the runtime's own errors do.
pub fn describe(params: &[Param], index: usize) -> String {
    match &params[index].name {
        Some(name) => format!("argument {index} (`{name}`)"),
        None => format!("argument {index}"),
    }
}
