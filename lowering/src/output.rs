//! Writing a file so that nobody ever sees a part of it.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Linux follows no more links than this either.
const MAX_LINKS: usize = 40;

/// Writes a file whole or not at all. A device, a pipe or an open descriptor is written in place.
pub fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    match replaceable(path) {
        Some(file) => replace(&file, bytes),
        None => File::options().append(true).open(path)?.write_all(bytes),
    }
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The regular or missing file at the end of `path`'s links.
fn replaceable(path: &Path) -> Option<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else {
            return fs::metadata(&path).ok().is_none_or(|file| file.is_file()).then_some(path);
        };
        // `/dev/stdout` leads here, and stands for the descriptor even when that is a regular file.
        if fs::canonicalize(folder_of(&path)).is_ok_and(|folder| folder.starts_with("/proc")) {
            return None;
        }
        path = folder_of(&path).join(target);
    }
    None
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A rename would get past the old file's permissions, and opening it does not.
    let old = match File::options().write(true).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        old => Some(old?.metadata()?.permissions()),
    };
    let mut builder = tempfile::Builder::new();
    let mut new = builder.prefix(".mosaic-").permissions(Permissions::from_mode(0o666)).tempfile_in(folder_of(path))?;
    old.map_or(Ok(()), |permissions| new.as_file().set_permissions(permissions))?;
    new.as_file_mut().write_all(bytes)?;
    // Some file systems say only now that they are full.
    new.as_file().sync_data()?;
    new.persist(path).map(drop).map_err(|failure| failure.error)
}
