//! A folder of artifact files, each named after its key. Whatever goes wrong here costs only a recompile.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use mosaic_abi::Artifact;

use super::Key;

const ENTRY: &str = ".mosaic";
const PARTIAL: &str = ".partial";
/// A file whose length, in units, is at least the size of the entries. Processes append to it without a lock.
const TALLY: &str = "mosaic.tally";
const TALLY_UNIT: u64 = 4096;
/// A partial file this old was left by a process that died.
const ABANDONED: Duration = Duration::from_secs(3600);

/// A cache in a folder, which several processes may share.
#[derive(Clone, Debug)]
pub struct DiskCache {
    folder: PathBuf,
    limit: u64,
}

/// What a [`DiskCache`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskUsage {
    /// How many programs.
    pub entries: usize,
    /// Their size.
    pub bytes: u64,
}

struct Stored {
    path: PathBuf,
    bytes: u64,
    used: SystemTime,
    is_partial: bool,
}

fn hex(key: &Key) -> String {
    key.iter().map(|byte| format!("{byte:02x}")).collect()
}

const DEFAULT_BYTES: u64 = 1 << 30;

/// A number of bytes, or of units such as `M`, `MB` or `MiB`, which are all powers of 1,024.
fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim_start().trim_end_matches("ib").trim_end_matches('b');
    let power = ["", "k", "m", "g", "t"].iter().position(|&known| known == unit)?;
    number.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}

impl DiskCache {
    /// A cache of at most `limit` bytes in `folder`, which is made, for this user alone, when it is first written to.
    pub fn new(folder: impl Into<PathBuf>, limit: u64) -> Self {
        Self { folder: folder.into(), limit }
    }

    /// The cache in `MOSAIC_CACHE_DIR`, or else in the user's cache folder, of `MOSAIC_CACHE_BYTES` or else 1 GiB.
    /// `None` if that size is 0, or the user has no such folder.
    pub fn from_env() -> Option<Self> {
        let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
        let users = || {
            variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(Path::new(&variable("HOME")?).join(".cache")))
        };
        let folder = variable("MOSAIC_CACHE_DIR").map(PathBuf::from).or_else(|| Some(users()?.join("mosaic")))?;
        let limit = variable("MOSAIC_CACHE_BYTES").map_or(DEFAULT_BYTES, |text| {
            parse_size(&text.to_string_lossy()).unwrap_or_else(|| {
                let warning =
                    format!("mosaic: MOSAIC_CACHE_BYTES is {text:?}, not a size such as 0 or 200M, so it is ignored\n");
                let _ = io::stderr().write_all(warning.as_bytes());
                DEFAULT_BYTES
            })
        });
        (limit > 0).then(|| Self::new(folder, limit))
    }

    /// Its folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The most bytes that it keeps.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// What it holds now.
    pub fn usage(&self) -> io::Result<DiskUsage> {
        let whole: Vec<Stored> = self.list()?.into_iter().filter(|stored| !stored.is_partial).collect();
        Ok(DiskUsage { entries: whole.len(), bytes: whole.iter().map(|stored| stored.bytes).sum() })
    }

    /// Removes its entries, and no other file in the folder.
    pub fn clear(&self) -> io::Result<()> {
        let remove = |path: PathBuf| {
            fs::remove_file(path)
                .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
        };
        self.list()?.into_iter().map(|stored| stored.path).chain([self.folder.join(TALLY)]).try_for_each(remove)
    }

    /// Its own files, the one that was used longest ago first.
    fn list(&self) -> io::Result<Vec<Stored>> {
        let files = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            files => files?,
        };
        let describe = |file: fs::DirEntry| {
            let (name, metadata) =
                (file.file_name().into_string().ok()?, file.metadata().ok().filter(fs::Metadata::is_file)?);
            let (key, rest) = name.split_at_checked(2 * size_of::<Key>())?;
            let (is_ours, is_partial) = (key.bytes().all(|digit| digit.is_ascii_hexdigit()), rest.ends_with(PARTIAL));
            (is_ours && (rest == ENTRY || is_partial)).then_some(Stored {
                path: file.path(),
                bytes: metadata.len(),
                used: metadata.modified().ok()?,
                is_partial,
            })
        };
        let mut stored: Vec<Stored> = files.flatten().filter_map(describe).collect();
        stored.sort_by_key(|stored| stored.used);
        Ok(stored)
    }

    /// An entry is its key and then an artifact file, so one that has been renamed is not taken for another.
    pub(super) fn read(&self, key: &Key) -> Option<Artifact> {
        // Without blocking, in case the name is a pipe's.
        let mut file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open(self.folder.join(hex(key) + ENTRY)).ok()?;
        let metadata = file.metadata().ok()?;
        // SAFETY: the call has no preconditions.
        let user = unsafe { libc::geteuid() };
        // An entry holds code that this process will run, so nobody else may have written it.
        if !metadata.is_file() || metadata.uid() != user || metadata.mode() & 0o022 != 0 || metadata.len() > self.limit
        {
            return None;
        }
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Artifact::from_bytes(bytes.strip_prefix(key)?).ok()
    }

    pub(super) fn write(&self, key: &Key, artifact: &Artifact) {
        let bytes = [&key[..], &artifact.to_bytes()].concat();
        let attempt = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            self.make_room(bytes.len() as u64)?;
            let mut file = tempfile::Builder::new().prefix(&hex(key)).suffix(PARTIAL).tempfile_in(&self.folder)?;
            file.write_all(&bytes)?;
            file.persist(self.folder.join(hex(key) + ENTRY)).map(drop).map_err(|failure| failure.error)
        };
        if bytes.len() as u64 <= self.limit {
            let _ = attempt();
        }
    }

    /// Listing a full folder takes longer than a small compile, so the tally says when it is needed.
    fn make_room(&self, needed: u64) -> io::Result<()> {
        let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
        let mut tally =
            File::options().append(true).create(true).mode(0o600).custom_flags(flags).open(self.folder.join(TALLY))?;
        let counted = tally.metadata()?.len().saturating_mul(TALLY_UNIT);
        if counted > 0 && counted.saturating_add(needed) <= self.limit {
            return tally.write_all(&vec![0; needed.div_ceil(TALLY_UNIT) as usize]);
        }
        let stored = self.list()?;
        let mut total = needed + stored.iter().map(|stored| stored.bytes).sum::<u64>();
        let goal = self.limit - self.limit / 10;
        for Stored { path, bytes, used, is_partial } in stored {
            let goes = if is_partial { used.elapsed().is_ok_and(|age| age > ABANDONED) } else { total > goal };
            if goes && fs::remove_file(path).is_ok() {
                total -= bytes;
            }
        }
        tally.set_len(total.div_ceil(TALLY_UNIT))
    }
}

#[test]
fn a_size_may_have_a_unit() {
    let sizes = ["0", "512", "10M", " 2 GiB", "1kb", "off", "1.5G", "-1", "99999999T"].map(parse_size);
    assert_eq!(sizes, [Some(0), Some(512), Some(10 << 20), Some(2 << 30), Some(1024), None, None, None, None]);
}
