use std::fmt;
use std::io::Write;
use std::sync::Arc;

use mosaic_dsl::IntoKernelDef;
use mosaic_lowering::{Options, Source};
use mosaic_runtime::{Device, Program};

use crate::{Cache, Kernel, Result};

/// Compiles programs for one device, through a [`Cache`], and loads them there. Any thread may use it.
#[derive(Clone)]
pub struct Engine {
    device: Device,
    pub(crate) options: Options,
    pub(crate) cache: Arc<Cache>,
    pub(crate) warn: Arc<dyn Fn(&str) + Send + Sync>,
    any_view: bool,
}

impl Engine {
    /// An engine that compiles for the device's own architecture, through [`Cache::shared`].
    pub fn new(device: &Device) -> Self {
        Self::with_options(device, Options::new(device.target()))
    }

    /// An engine that compiles with these options, such as another assembler or a folder for dumps.
    pub fn with_options(device: &Device, options: Options) -> Self {
        let warn = Arc::new(|warning: &str| drop(writeln!(std::io::stderr(), "{warning}")));
        Self { device: device.clone(), options, cache: Cache::shared(), warn, any_view: false }
    }

    /// Uses another cache.
    pub fn cache(self, cache: Arc<Cache>) -> Self {
        Self { cache, ..self }
    }

    /// Hands each warning of a program that it loads, such as a spill, to `warn` and not to standard error.
    pub fn on_warning(self, warn: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { warn: Arc::new(warn), ..self }
    }

    /// Compiles the code for every view into each pipelined kernel, so that no launch ever compiles. Such a compile takes
    /// twice as long. By default, a variant for views that TMA cannot take is compiled by the first launch that has them.
    pub fn any_view(self, any_view: bool) -> Self {
        Self { any_view, ..self }
    }

    /// The device that it loads kernels on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The architecture that it compiles for, which may be older than the device's.
    pub fn arch(&self) -> crate::Arch {
        self.options.arch()
    }

    /// Traces, compiles and loads a kernel: `load(saxpy)`, `load(scale::<f16>)`, or, with the values of its
    /// `#[comptime]` parameters, `load(reduce(256))`.
    pub fn load<K: IntoKernelDef>(&self, kernel: K) -> Result<Kernel<K::Signature>> {
        let definition = kernel.into_kernel_def();
        let source = Source::new(format!("{}.mlir", definition.name()), definition.mlir()?);
        let kernel = self.load_source(&source)?.kernel(definition.name())?;
        // SAFETY: it was compiled from a `KernelDef` with this signature.
        Ok(unsafe { Kernel::from_untyped(kernel) })
    }

    /// Compiles and loads MLIR.
    pub fn load_source(&self, source: &Source) -> Result<Program> {
        let (artifact, recompile) = match self.any_view {
            true => (self.cache.compile(source, &self.options)?, None),
            false => self.cache.compile_on_demand(source, &self.options)?,
        };
        artifact.warnings.iter().for_each(|warning| (self.warn)(warning));
        Ok(self.device.load_recompiling(artifact, recompile)?)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("device", &self.device).field("options", &self.options).finish_non_exhaustive()
    }
}
