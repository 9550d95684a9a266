//! Compiling at most once: a bounded cache in memory, in front of one on disk.

mod disk;
mod memory;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

pub use disk::{DiskCache, DiskUsage};
use mosaic_abi::variant::Variant;
use mosaic_abi::{Artifact, ErrorKind, Status};
use mosaic_lowering::{Compiled, Error, Options, Result, Source, compile};
use mosaic_runtime::Recompile;
use mosaic_runtime::process::{hold_off_forks, lock};

use self::memory::{Key, Memory};

/// Compiled programs, by their source and options. Any thread may use it, and two that ask for the same program
/// compile it once.
#[derive(Debug)]
pub struct Cache {
    memory: Mutex<Memory>,
    disk: Option<DiskCache>,
    counts: [AtomicU64; 3],
}

/// How a cache has answered its requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheStats {
    /// From memory, or by waiting for another thread.
    pub memory_hits: u64,
    /// From disk.
    pub disk_hits: u64,
    /// By compiling.
    pub compiles: u64,
}

enum Answer {
    Memory,
    Disk,
    Compile,
}

impl Cache {
    /// A cache that keeps up to `memory_bytes` of artifacts in memory, and uses `disk` if there is one.
    pub fn new(memory_bytes: usize, disk: Option<DiskCache>) -> Self {
        Self { memory: Mutex::new(Memory::new(memory_bytes)), disk, counts: Default::default() }
    }

    /// The one that engines share unless they are given another: 64 MiB, and [`DiskCache::from_env`].
    pub fn shared() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Cache>> = LazyLock::new(|| Arc::new(Cache::new(64 << 20, DiskCache::from_env())));
        let _hold = hold_off_forks();
        SHARED.clone()
    }

    /// Its folder, if it has one.
    pub fn folder(&self) -> Option<PathBuf> {
        self.disk.as_ref().map(|disk| disk.folder().to_owned())
    }

    /// Its counts so far.
    pub fn stats(&self) -> CacheStats {
        let [memory_hits, disk_hits, compiles] = [0, 1, 2].map(|at| self.counts[at].load(Relaxed));
        CacheStats { memory_hits, disk_hits, compiles }
    }

    /// The artifact for this source. A failure is not kept, and options that ask for dumps always compile.
    pub fn compile(&self, source: &Source, options: &Options) -> Result<Arc<Artifact>> {
        self.compile_reporting(source, options, |_| {})
    }

    /// The artifact for the views that TMA can take, and what compiles its variants for others.
    #[doc(hidden)]
    pub fn compile_on_demand(
        self: &Arc<Self>,
        source: &Source,
        options: &Options,
    ) -> Result<(Arc<Artifact>, Option<Recompile>)> {
        let artifact = self.compile(source, &options.clone().variant(Some(Variant::default())))?;
        let is_partial = artifact.kernels().flat_map(|(_, kernel)| &kernel.views).any(|view| view.is_assumed);
        let recompile = is_partial.then(|| -> Recompile {
            let (cache, source, options) = (self.clone(), source.clone(), options.clone());
            Arc::new(move |variant| cache.compile(&source, &options.clone().variant(variant)).map_err(at_launch))
        });
        Ok((artifact, recompile))
    }

    /// The same as [`compile`](Self::compile), and shows `report` the times and the diagnostics if it had to compile.
    #[doc(hidden)]
    pub fn compile_reporting(
        &self,
        source: &Source,
        options: &Options,
        report: impl FnOnce(&Compiled),
    ) -> Result<Arc<Artifact>> {
        let count = |answer: Answer| self.counts[answer as usize].fetch_add(1, Relaxed);
        let build = || {
            count(Answer::Compile);
            compile(source, options).inspect(report).map(|compiled| Arc::new(compiled.artifact))
        };
        let Some(key) = options.cache_key(source)? else { return build() };
        let fill = || {
            if let Some(stored) = self.disk.as_ref().and_then(|disk| disk.read(&key)) {
                count(Answer::Disk);
                return Ok(Arc::new(stored));
            }
            build().inspect(|artifact| self.disk.iter().for_each(|disk| disk.write(&key, artifact)))
        };
        loop {
            let slot = lock(&self.memory).slot(key);
            let _turn = slot.turn.take().map_err(Error::interrupted)?;
            let filled = lock(&slot.result).clone();
            match filled {
                // The thread that compiled may have been interrupted, or had less time or memory to give than this one.
                Some(Err(error)) if matches!(error.kind(), ErrorKind::Limit | ErrorKind::Interrupted) => {}
                Some(result) => {
                    count(Answer::Memory);
                    return result;
                }
                None => {
                    let result = fill();
                    let mut memory = lock(&self.memory);
                    memory.settle(key, result.as_deref().ok());
                    *lock(&slot.result) = Some(result.clone());
                    return result;
                }
            }
        }
    }
}

/// A failed compile, as a launch reports it.
fn at_launch(error: Error) -> mosaic_runtime::Error {
    let status = if error.kind() == ErrorKind::Interrupted { Status::INTERRUPTED } else { Status::COMPILE_FAILED };
    mosaic_runtime::Error::new(status, error.to_string())
}
