use mosaic::ErrorKind;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed operation. After a mistake in an argument, nothing was submitted.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tensor's shape does not fit the other arguments.
    #[error("{operation}: `{argument}` has the shape {found:?}, and must have {expected}")]
    #[non_exhaustive]
    Shape {
        /// The method that was called.
        operation: &'static str,
        /// The name of its parameter.
        argument: &'static str,
        /// The shape that it has.
        found: Vec<usize>,
        /// What it should be.
        expected: String,
    },
    /// A tensor's strides or address are not such as the kernels can use.
    #[error("{operation}: `{argument}` {problem}\n  help: copy it into a buffer of its own")]
    #[non_exhaustive]
    Layout {
        /// The method that was called.
        operation: &'static str,
        /// The name of its parameter.
        argument: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// An argument's value is out of range.
    #[error("{operation}: `{argument}` {problem}")]
    #[non_exhaustive]
    Value {
        /// The method that was called.
        operation: &'static str,
        /// The name of its parameter.
        argument: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// Compiling, loading or launching failed.
    #[error(transparent)]
    Mosaic(#[from] mosaic::Error),
}

impl Error {
    /// What kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Shape { .. } | Self::Layout { .. } | Self::Value { .. } => ErrorKind::InvalidInput,
            Self::Mosaic(error) => error.kind(),
        }
    }

    /// The parameter whose argument is wrong, if that is the cause.
    pub fn argument(&self) -> Option<&'static str> {
        match self {
            Self::Shape { argument, .. } | Self::Layout { argument, .. } | Self::Value { argument, .. } => {
                Some(argument)
            }
            Self::Mosaic(_) => None,
        }
    }
}

impl From<mosaic::runtime::Error> for Error {
    fn from(error: mosaic::runtime::Error) -> Self {
        Self::Mosaic(error.into())
    }
}
