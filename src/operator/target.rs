//! Whom a plan is for: a GPU, and whoever makes its kernels.

use serde::{Deserialize, Serialize};

use super::kernels::{Code, Kernels};
use super::{Result, Trial};
use crate::pack::Sought;
use crate::{Arch, Feature, Features};

/// The largest cluster that every GPU with clusters runs.
const PORTABLE_CLUSTER_BLOCKS: usize = 8;

/// What a plan knows of a GPU without asking its driver.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Card {
    pub arch: Arch,
    /// How many the plan may use.
    pub multiprocessors: usize,
    /// Whether the GPU has more.
    pub is_limited: bool,
    pub is_precompiled: bool,
    pub is_warming_up: bool,
}

/// What only the driver knows of a GPU's clusters.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Clusters {
    pub most_blocks: usize,
    /// How many of 1 to 8 blocks run at once.
    pub resident: [usize; PORTABLE_CLUSTER_BLOCKS],
}

pub(crate) trait Target {
    fn card(&self) -> Card;
    fn kernels(&self) -> &Kernels;
    fn make(&self, sought: Sought<'_>) -> crate::Result<Code>;

    /// Hears of each kernel that the plan asks for, whether or not it is new or launched.
    fn observe(&self, _kernel: &Code) {}

    fn trial(&self) -> Option<&Trial> {
        None
    }

    fn clusters(&self) -> Result<Clusters> {
        Ok(self.card().portable_clusters())
    }
}

/// A target whose kernels stay text.
pub(super) struct Tracer<'a> {
    pub card: Card,
    pub clusters: Clusters,
    pub kernels: &'a Kernels,
}

impl Card {
    /// For a plan whose kernels go into a pack.
    pub fn precompiled(arch: Arch, multiprocessors: usize) -> Self {
        let multiprocessors = multiprocessors.max(1);
        Self { arch, multiprocessors, is_limited: false, is_precompiled: true, is_warming_up: true }
    }

    pub fn portable_clusters(self) -> Clusters {
        let most_blocks = if Features::of(self.arch).has(Feature::Clusters) { PORTABLE_CLUSTER_BLOCKS } else { 1 };
        let resident = std::array::from_fn(|at| if at < most_blocks { self.multiprocessors / (at + 1) } else { 0 });
        Clusters { most_blocks, resident }
    }
}

impl Target for Tracer<'_> {
    fn card(&self) -> Card {
        self.card
    }

    fn kernels(&self) -> &Kernels {
        self.kernels
    }

    fn make(&self, sought: Sought<'_>) -> crate::Result<Code> {
        Ok(Code::Text { name: sought.name.to_owned(), mlir: sought.mlir()?.to_owned(), label: sought.label })
    }

    fn clusters(&self) -> Result<Clusters> {
        Ok(self.clusters)
    }
}
