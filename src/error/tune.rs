use std::fmt;

use mosaic_abi::ErrorKind;
use mosaic_abi::artifact::Location;

use super::Error;

/// Why an autotuner has nothing to launch. The arguments are as they were.
#[derive(Clone)]
pub struct TuneError {
    pub(crate) message: String,
    /// The first candidate's own error, where none works.
    pub(crate) cause: Option<Box<Error>>,
}

impl TuneError {
    pub(crate) fn invalid(kernel: &str, message: impl fmt::Display) -> Self {
        Self { message: format!("cannot tune `{kernel}`: {message}"), cause: None }
    }

    /// Where no candidate works, the error of the first that has one.
    pub fn cause(&self) -> Option<&Error> {
        self.cause.as_deref()
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        self.cause().map_or(ErrorKind::InvalidInput, Error::kind)
    }

    pub(crate) fn location(&self) -> Option<&Location> {
        self.cause()?.location()
    }
}

impl fmt::Display for TuneError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// The same as `Display`, since this is what `unwrap` and a failing `main` print.
impl fmt::Debug for TuneError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for TuneError {}
