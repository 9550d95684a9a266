use std::fmt;

use mosaic_abi::artifact::Location;

use crate::ir::At;

/// A mistake that showed while a kernel was traced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TraceError {
    message: String,
    location: Location,
}

impl TraceError {
    pub(crate) fn new(message: String, at: At) -> Self {
        Self { message, location: Location { file: at.file().to_owned(), line: at.line(), column: at.column() } }
    }

    /// What is wrong, and what to do about it.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Where it is in the Rust source.
    pub fn location(&self) -> &Location {
        &self.location
    }
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.location, self.message)
    }
}

impl std::error::Error for TraceError {}
