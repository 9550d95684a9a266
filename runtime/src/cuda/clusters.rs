//! The clusters that a GPU runs. They depend on how its multiprocessors are grouped, not only on the architecture.

use std::ffi::c_int;

use cudarc::driver::sys::CUfunction_attribute::*;
use mosaic_abi::Status;

use super::api::{Api, out};
use super::{Cuda, launch, module};
use crate::backend::Handle;
use crate::limits::{Clusters, PORTABLE_CLUSTER_BLOCKS};
use crate::release::give_back;
use crate::{Grid, Result};

/// The driver answers only for a kernel.
const EMPTY_KERNEL: &str = ".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0";

impl Cuda {
    /// For blocks that each take a whole multiprocessor, so that it holds for any kernel. The GPU has clusters.
    pub fn clusters(&self) -> Result<Clusters> {
        self.enter_relaxed(|api| {
            let module = match module::load_image(api, EMPTY_KERNEL.as_bytes()) {
                Err(error)
                    if [Status::JIT_COMPILER_NOT_FOUND, Status::JIT_COMPILATION_DISABLED].contains(&error.status()) =>
                {
                    return Ok(Clusters::estimated(PORTABLE_CLUSTER_BLOCKS, self.info.multiprocessors));
                }
                module => module?.0,
            };
            let answer = ask(api, module, self.info.max_shared_bytes);
            // SAFETY: the module is ours, and was never launched.
            give_back(|| unsafe { api.cuModuleUnload(module) });
            answer
        })
    }
}

fn ask(api: &Api, module: usize, shared_bytes: usize) -> Result<Clusters> {
    let grid = |blocks: usize| Grid::new(blocks, 1024).shared_bytes(shared_bytes);
    // SAFETY: the module is alive, each `config` lives no longer than its attributes, and each output is one value.
    unsafe {
        let function = out(|function| api.cuModuleGetFunction(function, module, c"empty".as_ptr()))?;
        api.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes as c_int)?;
        api.cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)?;
        let config = launch::config(Handle(0), &grid(1024), &mut []);
        let most_blocks = out(|blocks| api.cuOccupancyMaxPotentialClusterSize(blocks, function, &config))?;
        let mut clusters = Clusters { most_blocks: most_blocks.max(1).unsigned_abs() as usize, ..Clusters::default() };
        for (blocks, resident) in (1..=clusters.most_blocks).zip(&mut clusters.resident) {
            let mut attributes = [launch::cluster_attribute(blocks.into())];
            let config = launch::config(Handle(0), &grid(1024 * blocks), &mut attributes);
            *resident =
                out(|count| api.cuOccupancyMaxActiveClusters(count, function, &config))?.unsigned_abs() as usize;
        }
        Ok(clusters)
    }
}
