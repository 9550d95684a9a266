//! Names the cause when the input is not a program of this MLIR: MLIR's parser only names the token that it stopped at.

use mosaic_abi::ErrorKind;

use super::{Source, encoding, foreign, older};
use crate::{Error, Result, Stage};

/// How binary files begin.
const BINARY_FORMATS: &[(&[u8], &str)] = &[
    (b"\x7fELF", "a cubin or another ELF file"),
    (b"P\xedU\xba", "a fat binary"),
    (b"BC\xc0", "LLVM bitcode"),
    (b"\x93NUMPY", "a NumPy array"),
    (b"\x1f\x8b", "a gzip archive"),
    (b"PK\x03\x04", "a zip archive"),
];

const SAVE_AGAIN: &str = "save text as UTF-8, or as UTF-16 with a byte-order mark";

/// How lines begin in other languages, and never in MLIR.
const TEXT_FORMATS: &[(&[&str], &str)] = &[
    (&[".version ", ".target sm_", ".visible .entry "], "PTX"),
    (&["; ModuleID", "target triple = ", "source_filename = ", "define "], "LLVM IR"),
    (&["#include ", "__global__ ", "extern \"C\" "], "C++"),
];

impl Source {
    fn refusal(&self, what: &str) -> Error {
        Error::new(Stage::Parse, ErrorKind::InvalidInput, None, format!("{} {what}", self.name))
    }

    fn binary(&self) -> Error {
        self.refusal("is a binary file, and neither MLIR text nor MLIR bytecode").with_help(SAVE_AGAIN)
    }

    fn undecodable(&self) -> Error {
        let is_marked = encoding_rs::Encoding::for_bom(&self.bytes).is_some();
        match encoding::decode(&self.bytes) {
            Err(before) if is_marked || !self.bytes.contains(&0) => {
                let (at, message) =
                    (self.location_after(before.as_bytes()), "the bytes here cannot be decoded as text");
                Error::new(Stage::Parse, ErrorKind::InvalidInput, Some(at), message).with_help(SAVE_AGAIN)
            }
            _ => self.binary(),
        }
    }

    /// Refuses what MLIR's parser would take for an empty module, or quote as garbage.
    pub(crate) fn check_is_program(&self) -> Result<()> {
        if self.is_too_large {
            let message = format!("{} is over the limit of {} MiB for a program", self.name, Self::MAX_BYTES >> 20);
            return Err(Error::new(Stage::Parse, ErrorKind::Limit, None, message).with_help("pass data as arguments"));
        }
        if self.is_bytecode() {
            return Ok(());
        }
        if let Some((_, format)) = BINARY_FORMATS.iter().find(|(magic, _)| self.bytes.starts_with(magic)) {
            return Err(self.refusal(&format!("is {format}, not MLIR")));
        }
        let Some(text) = self.text() else { return Err(self.undecodable()) };
        match text.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with("//")) {
            true if text.trim().is_empty() => Err(self.refusal("is empty")),
            true => Err(self.refusal("is empty but for comments")),
            false => Ok(()),
        }
    }

    /// Improves on the parser's `error`, where the cause is known.
    pub(crate) fn explain(&self, error: Error) -> Error {
        let at = error.location().filter(|location| location.file == *self.name).cloned();
        let line = at.as_ref().and_then(|at| self.line(at.line)).unwrap_or_default();
        let rest = at.as_ref().and_then(|at| line.get((at.column as usize).saturating_sub(1)..)).unwrap_or_default();
        let said = error.diagnostics().first().map_or("", |first| first.message.as_str());
        // An attribute's name, such as `mhlo.layout_mode`, needs no dialect, so the line alone proves nothing.
        let lacks_dialect = ["ialect", "unregistered", "is unknown"].iter().any(|words| said.contains(words));
        if let Some((message, remedy)) = [line, said].into_iter().filter(|_| lacks_dialect).find_map(foreign::named_in)
        {
            return Error::new(Stage::Parse, ErrorKind::Unsupported, at, message).with_help(remedy);
        }
        let Some(text) = self.text().filter(|_| !self.is_bytecode()) else { return error };
        let has_line = |start: &&str| text.lines().any(|line| line.starts_with(start));
        if let Some((_, format)) = TEXT_FORMATS.iter().find(|(starts, _)| starts.iter().any(has_line)) {
            return self.refusal(&format!("is {format}, not MLIR"));
        }
        if text.contains('\0') {
            return self.binary();
        }
        if let Some(character) = rest.chars().next().filter(|character| !character.is_ascii() || character.is_control())
        {
            let code = u32::from(character);
            return error
                .with_help(format!("the character there is U+{code:04X}, and MLIR's syntax is printable ASCII"));
        }
        // The parser misses the end of an op only at the next token.
        let earlier = at.filter(|_| rest == line.trim_start()).and_then(|at| self.line(at.line.checked_sub(1)?));
        match older::remedy(line).or_else(|| older::remedy(earlier?)) {
            Some(remedy) => error.with_help(format!("this is the syntax of an older MLIR; in MLIR 22, {remedy}")),
            None => error,
        }
    }
}
