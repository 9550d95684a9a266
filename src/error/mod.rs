#[cfg(feature = "worker")]
pub(crate) mod tune;

use mosaic_abi::ErrorKind;
use mosaic_abi::artifact::Location;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure anywhere on the way from a kernel's source to its results.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Tracing found a mistake in the kernel.
    #[error(transparent)]
    Trace(#[from] mosaic_dsl::TraceError),
    /// The kernel did not compile.
    #[cfg(feature = "worker")]
    #[error(transparent)]
    Compile(#[from] mosaic_lowering::Error),
    /// A device refused something, or a kernel failed.
    #[error(transparent)]
    Runtime(#[from] mosaic_runtime::Error),
    /// An autotuner's candidates disagree, or none of them works.
    #[cfg(feature = "worker")]
    #[error(transparent)]
    Tune(#[from] tune::TuneError),
}

impl Error {
    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Trace(_) => ErrorKind::InvalidInput,
            #[cfg(feature = "worker")]
            Self::Compile(error) => error.kind(),
            Self::Runtime(error) => error.kind(),
            #[cfg(feature = "worker")]
            Self::Tune(error) => error.kind(),
        }
    }

    /// The place in the source that it is about, if there is one.
    pub fn location(&self) -> Option<&Location> {
        match self {
            Self::Trace(error) => Some(error.location()),
            #[cfg(feature = "worker")]
            Self::Compile(error) => error.location(),
            Self::Runtime(error) => error.location(),
            #[cfg(feature = "worker")]
            Self::Tune(error) => error.location(),
        }
    }
}
