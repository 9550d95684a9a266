//! Memory that is allocated and freed in the order of a stream.

use cudarc::driver::sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
use cudarc::driver::sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
use cudarc::driver::sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
use cudarc::driver::sys::{CUmemLocation, CUmemPoolProps};
use mosaic_process::lock;

use super::Cuda;
use super::api::{Api, out};
use crate::Result;
use crate::backend::Handle;
use crate::release::give_back;

/// What the pool keeps through a synchronisation. The GPU's default pool keeps nothing, so a loop that waits for each
/// token would map its memory again in every step.
const KEPT_BYTES: u64 = 64 << 20;

impl Cuda {
    /// Allocates memory for the later work of a stream that is not being captured.
    pub fn alloc_in_order(&self, stream: Handle, bytes: usize) -> Result<u64> {
        self.enter_relaxed(|api| {
            let pool = self.pool(api)?;
            // SAFETY: the handles are alive, and the call writes one address.
            out(|address| unsafe { api.cuMemAllocFromPoolAsync(address, bytes, pool, stream.0) })
        })
    }

    /// # Safety
    /// `address` came from [`alloc_in_order`](Self::alloc_in_order), and only the stream's work so far uses it.
    pub unsafe fn free_in_order(&self, stream: Handle, address: u64) -> Result<()> {
        // SAFETY: the caller's promise.
        self.enter_relaxed(|api| unsafe { api.cuMemFreeAsync(address, stream.0) })
    }

    fn pool(&self, api: &Api) -> Result<usize> {
        let mut known = lock(&self.pool);
        if let Some(pool) = *known {
            return Ok(pool);
        }
        let location = [CU_MEM_LOCATION_TYPE_DEVICE as u32, self.info.ordinal as u32];
        // SAFETY: a location is its type and its number, which has another name from CUDA 13.2 on. Zero is valid for each
        // other field, and stands for its default in every version.
        let properties = unsafe {
            let location = std::mem::transmute::<[u32; 2], CUmemLocation>(location);
            CUmemPoolProps { allocType: CU_MEM_ALLOCATION_TYPE_PINNED, location, ..std::mem::zeroed() }
        };
        // SAFETY: the first call writes one handle, and this attribute is a `u64`.
        unsafe {
            let pool = out(|pool| api.cuMemPoolCreate(pool, &properties))?;
            api.cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &KEPT_BYTES)
                .inspect_err(|_| give_back(|| api.cuMemPoolDestroy(pool)))?;
            Ok(*known.insert(pool))
        }
    }

    /// The driver puts this off until the frees that are under way have ended.
    pub(super) fn destroy_pool(&self) {
        if let Some(pool) = lock(&self.pool).take() {
            // SAFETY: the handle is ours, and is forgotten.
            give_back(|| self.enter_relaxed(|api| unsafe { api.cuMemPoolDestroy(pool) }));
        }
    }
}
