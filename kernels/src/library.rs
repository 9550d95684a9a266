use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, RwLock};

use mosaic::dsl::KernelDef;
use mosaic::operator::{Args, Operator, Runner};
use mosaic::runtime::{Grid, Stream, process};
use mosaic::{Engine, Kernel};
use mosaic::{Feature, Features};

use crate::Result;

/// The kernels of one device. Clones share them, and any thread may use it.
///
/// The first call that needs a configuration compiles it, through the engine's cache. Later calls only launch.
#[derive(Clone)]
pub struct Library(Arc<Inner>, usize, Runner);

struct Inner {
    engine: Engine,
    /// For each type of key and of kernel, a `HashMap` from the one to the other.
    loaded: RwLock<HashMap<TypeId, Box<dyn Any + Send + Sync>>>,
}

impl Library {
    /// A library that compiles with `engine`, and runs on its device. This compiles nothing yet.
    pub fn new(engine: &Engine) -> Self {
        Self(Arc::new(Inner { engine: engine.clone(), loaded: RwLock::default() }), usize::MAX, Runner::new(engine))
    }

    /// The same library, but it plans for at most this many multiprocessors. Matrix products and attention then leave
    /// the others free, say for communication on another stream.
    pub fn limited_to(&self, multiprocessors: usize) -> Self {
        Self(self.0.clone(), multiprocessors.max(1), self.2.limited_to(multiprocessors))
    }

    /// The engine that it compiles with.
    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// What runs its operators, and can run any others.
    pub fn runner(&self) -> &Runner {
        &self.2
    }

    /// Submits the operator of this name. `args` has its results too.
    pub fn call(&self, stream: &Stream, operator: &str, args: Args<'_>) -> Result<()> {
        self.runner().call(stream, Operator::find(crate::operators(), operator)?, args)
    }

    /// Whether kernels may use clusters and TMA.
    pub(crate) fn has_clusters(&self) -> bool {
        Features::of(self.engine().arch()).has(Feature::Clusters)
    }

    pub(crate) fn multiprocessors(&self) -> usize {
        self.engine().device().info().multiprocessors.min(self.1)
    }

    /// Lets a kernel that calls `grid::wait_for_previous` start early, where the GPU can do that.
    pub(crate) fn early(&self, grid: Grid) -> Grid {
        // Its blocks would wait on the very multiprocessors that a limit leaves free.
        let is_limited = self.1 < self.engine().device().info().multiprocessors;
        if self.has_clusters() && !is_limited { grid.programmatic() } else { grid }
    }

    /// The loaded kernel that `define(config)` gives. `define` is a kernel function, or a closure that captures
    /// nothing, so that its type and `config` decide the kernel.
    pub(crate) fn kernel<F, C, S>(&self, define: F, config: C) -> Result<Kernel<S>>
    where
        F: FnOnce(C) -> KernelDef<S> + 'static,
        C: Clone + Eq + Hash + Send + Sync + 'static,
        S: 'static,
    {
        const { assert!(size_of::<F>() == 0, "what decides a kernel must be in its configuration") };
        self.kernel_by_key((TypeId::of::<F>(), config.clone()), || define(config))
    }

    /// The loaded kernel that `define` gives, which is called only for a new `key`.
    pub(crate) fn kernel_by_key<K, S>(&self, key: K, define: impl FnOnce() -> KernelDef<S>) -> Result<Kernel<S>>
    where
        K: Eq + Hash + Send + Sync + 'static,
        S: 'static,
    {
        let family = TypeId::of::<HashMap<K, Kernel<S>>>();
        let loaded = process::read(&self.0.loaded);
        let known = loaded.get(&family).and_then(|kernels| kernels.downcast_ref::<HashMap<K, Kernel<S>>>()?.get(&key));
        if let Some(kernel) = known {
            return Ok(kernel.clone());
        }
        // Other calls go on while this one compiles. If two load the same kernel, both use the first, which stays.
        drop(loaded);
        let kernel = self.engine().load(define())?;
        let mut loaded = process::write(&self.0.loaded);
        let kernels = loaded.entry(family).or_insert_with(|| Box::new(HashMap::<K, Kernel<S>>::new()));
        Ok(match kernels.downcast_mut::<HashMap<K, Kernel<S>>>() {
            Some(kernels) => kernels.entry(key).or_insert(kernel).clone(),
            None => kernel,
        })
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Library").field(self.engine()).finish()
    }
}
