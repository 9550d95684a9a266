//! Keeps the file of the shared object that holds the compiler.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io;
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use super::process::off_the_standard_streams;

/// The shared object that holds the compiler, as it was when it was loaded.
pub(super) struct Library {
    pub path: PathBuf,
    /// Never closed, since a daemon closes all descriptors itself and gives the numbers to other files.
    pub file: ManuallyDrop<File>,
    pub identity: (u64, u64),
}

static LIBRARY: OnceLock<io::Result<Library>> = OnceLock::new();

pub(super) fn identity(file: io::Result<fs::Metadata>) -> io::Result<(u64, u64)> {
    file.map(|file| (file.dev(), file.ino()))
}

/// Opens the library as it is loaded, because an upgrade may replace its file before the first compile.
pub(super) fn keep_library(name: &CStr) -> &'static io::Result<Library> {
    LIBRARY.get_or_init(|| {
        let path = std::path::absolute(OsStr::from_bytes(name.to_bytes()))?;
        let file = off_the_standard_streams(File::open(&path)?)?;
        Ok(Library { identity: identity(file.metadata())?, path, file: ManuallyDrop::new(file) })
    })
}
