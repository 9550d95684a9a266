//! The compiler's input.

mod encoding;
#[cfg(feature = "llvm")]
mod foreign;
#[cfg(feature = "llvm")]
mod mistakes;
#[cfg(feature = "llvm")]
mod nesting;
#[cfg(feature = "llvm")]
mod older;
#[cfg(feature = "llvm")]
mod tensor_maps;

use std::cell::LazyCell;
use std::sync::Arc;

use mosaic_abi::artifact::Location;

use crate::Diagnostic;

const BYTECODE_MAGIC: &[u8] = b"ML\xefR";

/// A longer line is left out of a message: it was not written by a person.
const LONGEST_SHOWN_LINE: usize = 300;

/// A program in MLIR or in PTX, and the name by which messages refer to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub(crate) name: Arc<str>,
    pub(crate) bytes: Arc<[u8]>,
    /// If so, it has no bytes, and does not compile.
    pub(crate) is_too_large: bool,
}

impl Source {
    /// The most bytes that the compiler takes.
    pub const MAX_BYTES: usize = 64 << 20;

    /// `contents` is MLIR bytecode, or text with any line ends: UTF-8, or UTF-16 with its byte-order mark. Bytes that
    /// cannot be decoded do no harm in a comment. Elsewhere, compiling the source fails.
    pub fn new(name: impl AsRef<str>, contents: impl AsRef<[u8]>) -> Self {
        let is_too_large = contents.as_ref().len() > Self::MAX_BYTES;
        let contents = if is_too_large { &[] } else { contents.as_ref() };
        let bytes = match contents.starts_with(BYTECODE_MAGIC) {
            true => contents.into(),
            false => encoding::decode(contents).map_or_else(|_| contents.into(), |text| text.into_bytes().into()),
        };
        Self { name: name.as_ref().into(), bytes, is_too_large }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its contents: text as UTF-8 with `\n` for line ends. Bytecode, and what cannot be decoded, stay as they were given.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn is_bytecode(&self) -> bool {
        self.bytes.starts_with(BYTECODE_MAGIC)
    }

    /// The text, unless this is bytecode or cannot be decoded.
    fn text(&self) -> Option<&str> {
        std::str::from_utf8(&self.bytes).ok()
    }

    /// The text, if that is PTX.
    #[cfg(feature = "llvm")]
    pub(crate) fn ptx(&self) -> Option<&str> {
        self.text().filter(|text| mosaic_ptx::is_ptx(text))
    }

    fn location_after(&self, before: &[u8]) -> Location {
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        let column = 1 + before.iter().rev().take_while(|&&byte| byte != b'\n').count();
        Location { file: self.name.to_string(), line: line as u32, column: column as u32 }
    }

    fn line(&self, number: u32) -> Option<&str> {
        self.text()?.lines().nth((number as usize).checked_sub(1)?)
    }

    /// Gives each diagnostic that points into this source the text of its line.
    pub(crate) fn quote_in(&self, diagnostics: &mut [Diagnostic]) {
        let lines = LazyCell::new(|| self.text().unwrap_or_default().lines().collect::<Vec<_>>());
        for diagnostic in diagnostics {
            let Some(location) = diagnostic.location.as_ref().filter(|location| location.file == *self.name) else {
                continue;
            };
            let line =
                lines.get((location.line as usize).wrapping_sub(1)).filter(|line| line.len() <= LONGEST_SHOWN_LINE);
            diagnostic.source_line = line.map(|line| line.trim_end().to_owned());
        }
    }
}
