use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Mutex;

use mosaic_runtime::process;

use crate::ErrorKind;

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
        /// The operator that was called.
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
        /// The operator that was called.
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
        /// The operator that was called.
        operation: &'static str,
        /// The name of its parameter.
        argument: &'static str,
        /// What is wrong with it.
        problem: String,
    },
    /// Compiling, loading or launching failed.
    #[error(transparent)]
    Mosaic(#[from] crate::Error),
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

impl From<mosaic_runtime::Error> for Error {
    fn from(error: mosaic_runtime::Error) -> Self {
        Self::Mosaic(error.into())
    }
}

/// Checks the arguments of the operator of this name, with errors that name the parameter.
#[derive(Clone, Copy, Debug)]
pub struct Check(pub &'static str);

impl Check {
    /// Fails unless the shape is `expected`.
    pub fn shape<const N: usize>(self, argument: &str, found: [usize; N], expected: [usize; N]) -> Result<()> {
        if found == expected { Ok(()) } else { Err(self.bad_shape(argument, &found, format_args!("{expected:?}"))) }
    }

    /// `expected` follows "must have".
    pub fn bad_shape(self, argument: &str, found: &[usize], expected: impl Display) -> Error {
        Error::Shape {
            operation: self.0,
            argument: intern(argument),
            found: found.to_vec(),
            expected: expected.to_string(),
        }
    }

    /// `problem` follows the argument's name.
    pub fn bad_layout(self, argument: &str, problem: impl Display) -> Error {
        Error::Layout { operation: self.0, argument: intern(argument), problem: problem.to_string() }
    }

    /// `problem` follows the argument's name.
    pub fn bad_value(self, argument: &str, problem: impl Display) -> Error {
        Error::Value { operation: self.0, argument: intern(argument), problem: problem.to_string() }
    }
}

/// A name that lives as long as the process. Each is stored once.
pub(super) fn intern(name: &str) -> &'static str {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut names = process::lock(&NAMES);
    names.get(name).copied().unwrap_or_else(|| {
        let name = &*name.to_owned().leak();
        names.insert(name);
        name
    })
}

/// A failure that no one argument causes.
pub(super) fn invalid(message: impl Into<String>) -> Error {
    mosaic_runtime::Error::invalid(message).into()
}
