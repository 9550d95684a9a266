use std::sync::Arc;

use crate::Diagnostic;

/// A longer line is left out of a message: it was not written by a person.
const LONGEST_SHOWN_LINE: usize = 300;

/// An MLIR program, and the name by which messages refer to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    name: Arc<str>,
    bytes: Arc<[u8]>,
}

impl Source {
    /// `contents` is MLIR text or bytecode.
    pub fn new(name: impl AsRef<str>, contents: impl AsRef<[u8]>) -> Self {
        let contents = contents.as_ref();
        // MLIR's parser refuses a byte-order mark.
        Self { name: name.as_ref().into(), bytes: contents.strip_prefix(b"\xef\xbb\xbf").unwrap_or(contents).into() }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its contents.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Gives each diagnostic that points into this source the text of its line.
    pub(crate) fn quote_in(&self, diagnostics: &mut [Diagnostic]) {
        for diagnostic in diagnostics {
            let Some(location) = diagnostic.location.as_ref().filter(|location| location.file == *self.name) else {
                continue;
            };
            let line = self.bytes.split(|&byte| byte == b'\n').nth((location.line as usize).wrapping_sub(1));
            let line = line.filter(|line| line.len() <= LONGEST_SHOWN_LINE);
            diagnostic.source_line = line.map(|line| String::from_utf8_lossy(line).trim_end().to_owned());
        }
    }
}
