//! Which compiler the workers are.

use std::sync::OnceLock;

use mosaic_abi::artifact::Tool;

use crate::Result;

/// What a caller and its worker must have alike: the release, and a hash of the forms of their messages.
pub(super) const INTERFACE: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("MOSAIC_WIRE"));
/// A prebuilt worker describes itself in four lines. In every release, the first is this and its [`INTERFACE`].
pub(super) const GREETING: &str = "mosaic-worker ";

/// All that tells one compiler's output from another's.
#[derive(Debug)]
pub(crate) struct Identity {
    /// A hash of its source.
    pub build: String,
    pub llvm: Tool,
    pub assembler: Tool,
}

pub(crate) fn identity() -> Result<&'static Identity> {
    static KNOWN: OnceLock<Identity> = OnceLock::new();
    if let Some(known) = KNOWN.get() {
        return Ok(known);
    }
    #[cfg(feature = "llvm")]
    let found = Identity {
        build: format!("{INTERFACE}+{}", env!("MOSAIC_FINGERPRINT")),
        llvm: crate::llvm::version(),
        assembler: crate::Assembler::BuiltIn.tool()?,
    };
    #[cfg(not(feature = "llvm"))]
    let found = super::prebuilt::identify()?;
    let _hold = mosaic_process::hold_off_forks();
    Ok(KNOWN.get_or_init(|| found))
}
