//! The tuning file. `docs/autotuning.md` gives its format.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use mosaic_lowering::output::{folder_of, write_whole};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Engine;

const FORMAT: &str = "mosaic-tuning";
/// The newest version that this release reads, and the one that it writes.
const VERSION: u64 = 1;
/// The oldest go when there are more.
const MOST_CHOICES: usize = 4096;
const MOST_BYTES: u64 = 64 << 20;
/// A writer that holds the lock for longer than this has been stopped.
const PATIENCE: Duration = Duration::from_secs(5);

/// The winner of one tuning run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Choice {
    /// The kernel's name.
    pub kernel: String,
    /// The GPU's name, architecture and number of multiprocessors.
    pub card: String,
    /// The shape class.
    pub class: String,
    /// A hash of the candidates, their code, the compiler's options and Mosaic's version.
    pub fingerprint: String,
    /// The configurations to launch, by their indices, the best first.
    pub ranking: Vec<usize>,
    /// The best one as `Debug` prints it, for people.
    pub best: String,
    /// Its time, unless it had no rival.
    pub nanoseconds: Option<u64>,
    /// What a later release has added, which is written back.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl Choice {
    pub(super) fn new(kernel: String, card: String, class: String, fingerprint: String) -> Self {
        Self { kernel, card, class, fingerprint, ..Self::default() }
    }

    /// Whether both are for the same candidates on the same GPU and class.
    pub(super) fn answers(&self, other: &Self) -> bool {
        (&self.fingerprint, &self.class, &self.card, &self.kernel)
            == (&other.fingerprint, &other.class, &other.card, &other.kernel)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Contents {
    format: String,
    version: u64,
    choices: Vec<Choice>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// A file of tuning choices, which several processes may share.
#[derive(Clone, Debug)]
pub struct TuningFile(PathBuf);

impl TuningFile {
    /// The file at `path`, which need not exist.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// `MOSAIC_TUNING_FILE`, or else `tuning.json` in the folder of the engine's cache.
    pub(super) fn usual(engine: &Engine) -> Option<Self> {
        let named = std::env::var_os("MOSAIC_TUNING_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
        named.or_else(|| Some(engine.cache.folder()?.join("tuning.json"))).map(Self)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Its choices, the oldest first. A missing or empty file has none. The error's kind is `InvalidData` for a damaged
    /// file, and `Unsupported` for one from a later release.
    pub fn choices(&self) -> io::Result<Vec<Choice>> {
        self.read().map(|contents| contents.choices)
    }

    fn read(&self) -> io::Result<Contents> {
        // Without blocking, in case the name is a pipe's.
        let file = match File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Contents::default()),
            file => file?,
        };
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let mut bytes = Vec::new();
        file.take(MOST_BYTES).read_to_end(&mut bytes)?;
        parse(&bytes)
    }

    /// Adds `choice` to what the file holds now. A damaged file is moved aside, and `note` is told where.
    pub(super) fn store(&self, choice: Choice, note: impl Fn(String)) -> io::Result<()> {
        let path = fs::canonicalize(&self.0).unwrap_or_else(|_| self.0.clone());
        DirBuilder::new().recursive(true).mode(0o700).create(folder_of(&path))?;
        let _lock = lock(folder_of(&path));
        let mut contents = match self.read() {
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                let name = |count| PathBuf::from(format!("{}.damaged-{count}", path.display()));
                let aside = (1..).map(name).find(|aside| !aside.exists()).unwrap_or_default();
                fs::rename(&path, &aside)?;
                note(format!("{} is damaged, and is now {}: {error}", path.display(), aside.display()));
                Contents::default()
            }
            contents => contents?,
        };
        (contents.format, contents.version) = (FORMAT.into(), VERSION);
        contents.choices.retain(|old| !old.answers(&choice));
        contents.choices.push(choice);
        contents.choices.drain(..contents.choices.len().saturating_sub(MOST_CHOICES));
        write_whole(&path, format(contents)?.as_bytes())
    }
}

/// An error of the kind `InvalidData` says that it is ours and damaged. One that may be anything else is left alone.
fn parse(bytes: &[u8]) -> io::Result<Contents> {
    #[derive(Deserialize)]
    struct Header {
        format: String,
        version: u64,
    }

    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let damaged = |error| io::Error::new(ErrorKind::InvalidData, error);
    match serde_json::from_slice(bytes) {
        Ok(Header { format, version }) if format == FORMAT && version > VERSION => {
            let message = format!("it has the version {version}, and this release of Mosaic reads up to {VERSION}");
            Err(io::Error::new(ErrorKind::Unsupported, message))
        }
        Ok(Header { format, .. }) if format == FORMAT => serde_json::from_slice(bytes).map_err(damaged),
        // A crash can leave a file of zeros.
        _ if bytes.iter().all(|&byte| byte == 0 || byte.is_ascii_whitespace()) => Ok(Contents::default()),
        Err(error) if bytes.windows(FORMAT.len()).any(|text| text == FORMAT.as_bytes()) => Err(damaged(error)),
        _ => Err(io::Error::other("it is not a tuning file")),
    }
}

/// JSON with a line for each choice, so that changes read well under version control.
fn format(mut contents: Contents) -> io::Result<String> {
    let lines =
        std::mem::take(&mut contents.choices).iter().map(serde_json::to_string).collect::<Result<Vec<_>, _>>()?;
    let choices = format!("\"choices\":[\n{}\n]", lines.join(",\n"));
    Ok(serde_json::to_string(&contents)?.replacen("\"choices\":[]", &choices, 1) + "\n")
}

/// Keeps other writers out, so that none loses another's choice. The file itself is replaced, so the lock is on its
/// folder. Where there is none to be had, the file is still written whole.
fn lock(folder: &Path) -> Option<File> {
    let (file, start) = (File::open(folder).ok()?, Instant::now());
    // SAFETY: the descriptor is open. Closing it releases the lock.
    while unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } != 0 {
        if io::Error::last_os_error().kind() != ErrorKind::WouldBlock || start.elapsed() > PATIENCE {
            return None;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Some(file)
}
