use std::fmt;
use std::io::Write;
use std::sync::Arc;

use mosaic_dsl::IntoKernelDef;
#[cfg(feature = "worker")]
use mosaic_lowering::{Options, Source};
use mosaic_runtime::{Device, Program};

use crate::pack::{self, Sought};
use crate::{Arch, Kernel, Pack, Result};
#[cfg(feature = "worker")]
use crate::{Cache, Recorder};

/// Loads programs on one device. It takes them from its [`Pack`]s, or else compiles them through a cache, if the feature
/// `jit` or `worker` gives it a compiler. Any thread may use it.
#[derive(Clone)]
pub struct Engine {
    device: Device,
    packs: Vec<Pack>,
    /// Why a pack that a crate holds did not open.
    unopened: Option<mosaic_runtime::Error>,
    has_compiler: bool,
    #[cfg_attr(not(feature = "worker"), expect(dead_code))]
    pub(crate) warn: Arc<dyn Fn(&str) + Send + Sync>,
    #[cfg(feature = "worker")]
    pub(crate) options: Options,
    #[cfg(feature = "worker")]
    pub(crate) cache: Arc<Cache>,
    #[cfg(feature = "worker")]
    pub(crate) recorder: Option<Recorder>,
    #[cfg(feature = "worker")]
    any_view: bool,
}

impl Engine {
    /// An engine with no packs, which compiles for the device's own architecture, through the shared cache.
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            packs: Vec::new(),
            unopened: None,
            has_compiler: cfg!(feature = "worker"),
            warn: Arc::new(|warning: &str| drop(writeln!(std::io::stderr(), "{warning}"))),
            #[cfg(feature = "worker")]
            options: Options::new(device.target()),
            #[cfg(feature = "worker")]
            cache: Cache::shared(),
            #[cfg(feature = "worker")]
            recorder: None,
            #[cfg(feature = "worker")]
            any_view: false,
        }
    }

    /// Looks for each kernel in this pack, after those that it has been given before. Operators then keep to their
    /// precompiled configurations.
    pub fn pack(mut self, pack: &Pack) -> Self {
        self.packs.push(pack.clone());
        self
    }

    /// The same for the pack that a crate holds, if it is not empty. If it is damaged, each missing kernel says so.
    #[doc(hidden)]
    pub fn built_in_pack(self, bytes: &'static [u8]) -> Self {
        match (!bytes.is_empty()).then(|| Pack::from_bytes(bytes)) {
            None => self,
            Some(Ok(pack)) => self.pack(&pack),
            Some(Err(error)) => Self { unopened: Some(error), ..self },
        }
    }

    /// Never compiles, as in a build with no compiler. A kernel that is in no pack is then an error.
    pub fn without_compiler(self) -> Self {
        Self { has_compiler: false, ..self }
    }

    /// Whether it can compile.
    pub fn has_compiler(&self) -> bool {
        self.has_compiler
    }

    /// Hands each warning of a program that it compiles, such as a spill, to `warn` and not to standard error.
    pub fn on_warning(self, warn: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self { warn: Arc::new(warn), ..self }
    }

    /// The device that it loads kernels on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The architecture that it compiles for, which may be older than the device's.
    pub fn arch(&self) -> Arch {
        #[cfg(feature = "worker")]
        return self.options.arch();
        #[cfg(not(feature = "worker"))]
        self.device.target().arch
    }

    /// Traces, compiles and loads a kernel: `load(saxpy)`, `load(scale::<f16>)`, or, with the values of its
    /// `#[comptime]` parameters, `load(reduce(256))`.
    pub fn load<K: IntoKernelDef>(&self, kernel: K) -> Result<Kernel<K::Signature>> {
        let text = kernel.into_kernel_def().__into_text();
        let sought = Sought::of(&text)?;
        let kernel = self.load_sought(&sought)?;
        self.note(&sought)?;
        // SAFETY: it was compiled from a `KernelDef` with this signature.
        Ok(unsafe { Kernel::from_untyped(kernel) })
    }

    /// Whether operators must keep to configurations that a pack can hold.
    pub(crate) fn is_precompiled(&self) -> bool {
        #[cfg(feature = "worker")]
        if self.recorder.is_some() {
            return true;
        }
        !self.packs.is_empty() || !self.has_compiler
    }

    /// The architectures that its packs have planned operators for and that its device runs, the best first.
    pub(crate) fn planned_archs(&self) -> Vec<Arch> {
        pack::planned_archs(&self.packs, self.device.target())
    }

    pub(crate) fn load_sought(&self, sought: &Sought<'_>) -> Result<mosaic_runtime::Kernel> {
        let program = match self.load_packed(sought)? {
            Some(program) => program,
            #[cfg(feature = "worker")]
            None if self.has_compiler && sought.is_traced() => self.compile(&sought.source()?)?,
            None => return Err(self.missing(sought)),
        };
        Ok(program.kernel(sought.name)?)
    }

    fn missing(&self, sought: &Sought<'_>) -> crate::Error {
        self.unopened.clone().unwrap_or_else(|| pack::missing(&self.packs, sought, &self.device)).into()
    }

    fn load_packed(&self, sought: &Sought<'_>) -> Result<Option<Program>> {
        let found = self.packs.iter().find_map(|pack| pack.find(sought, self.device.target()));
        Ok(found.map(|artifact| self.device.load(artifact?)).transpose()?)
    }

    /// Tells its recorder, if it has one, of a kernel that no operator's call stands for.
    pub(crate) fn note(&self, _sought: &Sought<'_>) -> Result<()> {
        #[cfg(feature = "worker")]
        if let Some(recorder) = &self.recorder {
            recorder.add_where_possible(_sought)?;
        }
        Ok(())
    }
}

#[cfg(feature = "worker")]
impl Engine {
    /// An engine that compiles with these options, such as another assembler or a folder for dumps.
    pub fn with_options(device: &Device, options: Options) -> Self {
        Self { options, ..Self::new(device) }
    }

    /// Uses another cache.
    pub fn cache(self, cache: Arc<Cache>) -> Self {
        Self { cache, ..self }
    }

    /// Compiles the code for every view into each pipelined kernel, so that no launch ever compiles. Such a compile takes
    /// twice as long. By default, a variant for views that TMA cannot take is compiled by the first launch that has them.
    pub fn any_view(self, any_view: bool) -> Self {
        Self { any_view, ..self }
    }

    /// Adds each kernel that it loads, and each call of an operator, to `recorder`. Operators then keep to their
    /// precompiled configurations.
    pub fn record(self, recorder: &Recorder) -> Self {
        Self { recorder: Some(recorder.clone()), ..self }
    }

    /// Compiles and loads MLIR.
    pub fn load_source(&self, source: &Source) -> Result<Program> {
        let sought = Sought::of_source(source);
        let program = match self.load_packed(&sought)? {
            Some(program) => program,
            None if self.has_compiler => self.compile(source)?,
            None => return Err(self.missing(&sought)),
        };
        self.note(&sought).map(|()| program)
    }

    fn compile(&self, source: &Source) -> Result<Program> {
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
        let mut fields = f.debug_struct("Engine");
        #[cfg(feature = "worker")]
        fields.field("options", &self.options);
        fields.field("device", &self.device).field("packs", &self.packs).finish_non_exhaustive()
    }
}
