//! The PTX front end: a parser, and a translation into the form that the simulator runs.
//!
//! [`parse`] knows PTX's grammar and resolves its names, but no instruction. [`translate`] gives LLVM IR for the host, as
//! text, in which all that needs a GPU is a call of a hook of [`mosaic_abi::sim`]. An instruction that an NVVM op also
//! stands for gets that op's site, so both ways into the simulator share its models. Nothing here links LLVM. This is not
//! a stable interface.

mod describe;
mod lexer;
mod parser;
mod syntax;
mod translate;

use mosaic_abi::ErrorKind;

pub use self::lexer::is_ptx;
pub use self::parser::parse;
pub use self::syntax::Module;
pub use self::translate::{Translation, translate};

/// A place in the PTX. Both numbers count from 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The line.
    pub line: u32,
    /// The byte in that line.
    pub column: u32,
}

/// Why some PTX is refused.
#[derive(Clone, Debug)]
pub struct Error {
    /// The broad cause.
    pub kind: ErrorKind,
    /// Where it is.
    pub at: Position,
    /// What is wrong there.
    pub message: String,
}

type Result<T> = std::result::Result<T, Error>;

impl Position {
    fn error(self, kind: ErrorKind, message: impl Into<String>) -> Error {
        Error { kind, at: self, message: message.into() }
    }

    fn malformed(self, message: impl Into<String>) -> Error {
        self.error(ErrorKind::InvalidInput, message)
    }

    fn over_limit(self, what: &str, limit: usize, unit: &str) -> Error {
        self.error(ErrorKind::Limit, format!("{what} is over the limit of {limit} {unit}"))
    }
}
