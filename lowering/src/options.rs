use std::path::PathBuf;

use mosaic_abi::{Arch, Target};

use crate::Assembler;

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
    pub(crate) assembler: Assembler,
    pub(crate) listings: Vec<Listing>,
    pub(crate) dump_dir: Option<PathBuf>,
}

impl Options {
    /// The defaults, for an [`Arch`] or for the [`Target`] that a device gives.
    pub fn new(target: impl Into<Target>) -> Self {
        let Target { arch, simulated, .. } = target.into();
        Self { arch, simulated, ..Self::default() }
    }

    /// Chooses what turns PTX into cubins.
    pub fn assembler(self, assembler: Assembler) -> Self {
        Self { assembler, ..self }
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
