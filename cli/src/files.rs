//! Reading inputs and writing outputs. The path `-` is standard input or standard output.

use std::fmt::Display;
use std::fs;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mosaic::compiler::Source;
use mosaic::compiler::output::{folder_of, write_whole};
use mosaic::{Bundle, FileError, runtime};

/// Whether the path is `-`.
pub fn is_standard(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Writes a line to standard error. If that is closed, there is nobody to tell.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// While it lives, all that goes to standard output goes to standard error, what the driver prints for kernels too.
pub struct Diversion(OwnedFd);

impl Diversion {
    pub fn start() -> Result<Self> {
        let original = io::stdout().as_fd().try_clone_to_owned().context("cannot write to standard output")?;
        redirect_output(libc::STDERR_FILENO);
        Ok(Self(original))
    }
}

impl Drop for Diversion {
    fn drop(&mut self) {
        redirect_output(self.0.as_raw_fd());
    }
}

fn redirect_output(to: RawFd) {
    let _ = io::stdout().flush();
    // SAFETY: null flushes all of C's streams, and both descriptors are open.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::dup2(to, libc::STDOUT_FILENO);
    }
}

/// Whether the only trouble is that the reader of our output has gone, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    let own = error.downcast_ref::<io::Error>().map(io::Error::kind);
    own.or_else(|| error.downcast_ref::<runtime::Error>()?.io_kind()) == Some(io::ErrorKind::BrokenPipe)
}

/// Whether both name one regular file that exists.
pub fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity = |path: &Path| {
        let file = fs::metadata(path).ok().filter(|file| file.is_file() && !is_standard(path))?;
        Some((file.dev(), file.ino()))
    };
    identity(first).is_some_and(|first| Some(first) == identity(second))
}

/// Whether the path is `-`, or another name of standard output.
pub fn is_standard_output(path: &Path) -> bool {
    is_standard(path) || ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"].map(Path::new).contains(&path)
}

/// Whether writing to one would spoil what was written to the other.
pub fn collide(first: &Path, second: &Path) -> bool {
    is_same_file(first, second)
        || is_standard_output(first) && is_standard_output(second)
        || !first.exists() && place_of(first).is_some_and(|place| Some(place) == place_of(second))
}

/// Where a file that need not exist yet would be, with the links and the `..` in its folder's name resolved.
fn place_of(path: &Path) -> Option<PathBuf> {
    Some(folder_of(path).canonicalize().ok()?.join(path.file_name()?))
}

fn open(path: &Path) -> Result<Box<dyn Read>> {
    if is_standard(path) {
        return Ok(Box::new(io::stdin()));
    }
    ensure!(!path.is_dir(), "{} is a folder (a directory), not a file", path.display());
    Ok(Box::new(fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?))
}

/// Reads a file whole if it starts with `magic`. Of any other it reads only enough to refuse it, as it may have no end.
pub fn read(path: &Path, magic: &[u8]) -> Result<Vec<u8>> {
    let (mut file, mut bytes) = (open(path)?, Vec::new());
    let start = file.by_ref().take(Source::MAX_BYTES as u64 + 1).read_to_end(&mut bytes);
    let all = start.and_then(|count| {
        if count > Source::MAX_BYTES && bytes.starts_with(magic) { file.read_to_end(&mut bytes) } else { Ok(0) }
    });
    all.with_context(|| {
        format!("cannot read {}", if is_standard(path) { "standard input".as_ref() } else { path }.display())
    })?;
    Ok(bytes)
}

/// What a file holds, going by its contents.
pub enum Input {
    Source(Source),
    Artifact(Bundle),
}

pub fn read_input(path: &Path) -> Result<Input> {
    let (name, bytes) =
        (if is_standard(path) { "<stdin>".into() } else { path.to_string_lossy() }, read(path, b"\x89MOSAIC")?);
    match Bundle::from_bytes(&bytes) {
        Err(FileError::NotAnArtifact) => Ok(Input::Source(Source::new(name, bytes))),
        opened => opened.map(Input::Artifact).with_context(|| format!("cannot open {name}")),
    }
}

pub fn read_source(path: &Path) -> Result<Source> {
    match read_input(path)? {
        Input::Source(source) => Ok(source),
        Input::Artifact(_) => bail!("{} is a compiled artifact, not MLIR; `run` and `inspect` take it", path.display()),
    }
}

/// Writes to standard output.
pub fn print(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()).context("cannot write to standard output")
}

/// Writes a line to standard output, without holding all of it.
pub fn print_line(line: impl Display) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    writeln!(stdout, "{line}").and_then(|()| stdout.flush()).context("cannot write to standard output")
}

/// Catches a mistyped output path before the work is done.
pub fn check_writable(path: &Path) -> Result<()> {
    let (name, folder) = (path.display(), folder_of(path));
    ensure!(is_standard(path) || !path.is_dir(), "cannot write {name}: it is a folder (a directory)");
    ensure!(folder.is_dir(), "cannot write {name}: there is no folder {}", folder.display());
    Ok(())
}

/// Writes a file whole or not at all. A device, a pipe or an open descriptor is written in place.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    if is_standard(path) {
        return print(bytes);
    }
    write_whole(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}
