use std::path::PathBuf;
use std::time::Duration;

use mosaic_abi::variant::Variant;
use mosaic_abi::{Arch, Target};

use sha2::{Digest, Sha256};

use crate::mlir22::Pass;
use crate::{Assembler, Result, Source, worker};

/// A form that the program takes on its way, which a compile can keep as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Listing {
    /// The GPU modules, in the `llvm` and `nvvm` dialects.
    Mlir,
    /// The host module after launch lowering.
    HostMlir,
    /// The GPU modules as optimised LLVM IR.
    Llvm,
    /// The host module as optimised LLVM IR.
    HostLlvm,
}

/// The choices of a compile. The default is `sm_90a` with the built-in assembler.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    pub(crate) arch: Arch,
    pub(crate) simulated: bool,
    pub(crate) through_ptx: bool,
    pub(crate) keeps_miscompiles: bool,
    pub(crate) assembler: Assembler,
    /// `None` for the highest.
    pub(crate) opt_level: Option<u8>,
    pub(crate) fast_math: bool,
    pub(crate) line_info: bool,
    pub(crate) regions: bool,
    pub(crate) passes: Vec<Pass>,
    /// `None` for kernels that take every view.
    pub(crate) variant: Option<Variant>,
    pub(crate) listings: Vec<Listing>,
    pub(crate) dump_dir: Option<PathBuf>,
    pub(crate) allowance: Allowance,
}

impl Options {
    /// The defaults, for an [`Arch`] or for the [`Target`] that a device gives.
    pub fn new(target: impl Into<Target>) -> Self {
        let Target { arch, simulated, through_ptx, .. } = target.into();
        Self { arch, simulated, through_ptx, ..Self::default() }
    }

    /// The architecture that they compile for.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// The same for another architecture.
    #[doc(hidden)]
    pub fn retargeted(self, arch: Arch) -> Self {
        Self { arch, ..self }
    }

    /// Whether they add the simulator's code.
    #[doc(hidden)]
    pub fn is_simulated(&self) -> bool {
        self.simulated
    }

    /// Chooses what turns PTX into cubins.
    pub fn assembler(self, assembler: Assembler) -> Self {
        Self { assembler, ..self }
    }

    /// Sets how hard LLVM and the assembler optimise kernels, from 0 to 3. The default, and the most, is 3.
    pub fn opt_level(self, level: u8) -> Self {
        Self { opt_level: Some(level).filter(|&level| level < 3), ..self }
    }

    /// Lets kernels fuse and reorder float operations, and use approximate functions. Infinities and NaNs stay exact.
    pub fn fast_math(self, fast_math: bool) -> Self {
        Self { fast_math, ..self }
    }

    /// Has the simulator run the PTX that a GPU would get, so that it also checks LLVM's work. Its findings then name
    /// lines of that PTX, or with [`line_info`](Self::line_info) those of the source.
    pub fn through_ptx(self, through_ptx: bool) -> Self {
        Self { through_ptx, ..self }
    }

    /// Leaves out what keeps LLVM from the forms that it compiles wrongly, for a test that shows they are still wrong.
    #[doc(hidden)]
    pub fn keep_miscompiles(self) -> Self {
        Self { keeps_miscompiles: true, ..self }
    }

    /// Puts source lines into the PTX and the cubin, for profilers and sanitisers.
    pub fn line_info(self, line_info: bool) -> Self {
        Self { line_info, ..self }
    }

    /// Has kernels record the times of their regions while a profiler runs. Without this, regions leave no trace in
    /// the code.
    pub fn regions(self, regions: bool) -> Self {
        Self { regions, ..self }
    }

    /// Runs a pass of your own on the program as it was parsed, after those that were added before it.
    pub fn pass(mut self, pass: Pass) -> Self {
        self.passes.push(pass);
        self
    }

    /// Stops the compile after this long. Use it, with [`memory_limit`](Self::memory_limit), for text that you do not
    /// control. The time of a pass in Rust counts, but such a pass is never cut short.
    pub fn time_limit(mut self, time: Duration) -> Self {
        self.allowance.time = Some(time);
        self
    }

    /// Stops the compile when its worker has taken this many resident bytes for it.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.allowance.bytes = Some(bytes);
        self
    }

    /// Leaves out the code for other views than those of `variant`. Whoever loads the artifact must compile that on demand.
    #[doc(hidden)]
    pub fn variant(self, variant: Option<Variant>) -> Self {
        Self { variant, ..self }
    }

    pub(crate) fn level(&self) -> u8 {
        self.opt_level.unwrap_or(3)
    }

    /// The choices that decide how fast a kernel runs, as text.
    #[doc(hidden)]
    pub fn describe_code(&self) -> String {
        format!("{:?}", (self.arch, &self.assembler, self.level(), self.fast_math, self.regions, &self.passes))
    }

    /// A hash of all that decides what `source` compiles to, or `None` if these options want more than the artifact or
    /// depend on a file.
    #[doc(hidden)]
    pub fn cache_key(&self, source: &Source) -> Result<Option<[u8; 32]>> {
        if self.dump_dir.is_some() || !self.listings.is_empty() || self.passes.iter().any(Pass::reads_files) {
            return Ok(None);
        }
        let tools = (worker::identity()?, self.assembler.tool()?);
        let options = Self { allowance: Allowance::default(), ..self.clone() };
        Ok(Some(
            Sha256::new_with_prefix(format!("{:?}", (tools, options, source.name())))
                .chain_update(source.bytes())
                .finalize()
                .into(),
        ))
    }

    /// Keeps a listing, for [`Compiled::listing`](crate::Compiled::listing).
    pub fn keep(mut self, listing: Listing) -> Self {
        self.listings.push(listing);
        self
    }

    /// Writes the program into this folder after every step, also when a later step fails.
    pub fn dump_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { dump_dir: Some(folder.into()), ..self }
    }
}

/// What a compile may take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct Allowance {
    pub time: Option<Duration>,
    pub bytes: Option<usize>,
}
