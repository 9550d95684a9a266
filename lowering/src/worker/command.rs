//! The command that starts a worker, with no program on disk but those that this process has loaded.
//!
//! It runs this process's own executable again, and [`entry`](super::entry) takes over before `main`. If the compiler is
//! in a shared object, as in the C library and the Python extension, the dynamic linker preloads that object. A preload
//! that fails is only a warning, and `main` would run, so all that could make it fail is ruled out here.

use std::ffi::{CString, OsStr, OsString, c_void};
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use object::read::elf::{FileHeader, Sym};
use object::{LittleEndian, ReadCache, elf};

use super::entry::{self, LinkMap};
use super::library::{Library, identity, keep_library};
use super::process::off_the_standard_streams;

const EXECUTABLE: &str = "/proc/self/exe";

pub(super) fn worker() -> io::Result<Command> {
    // SAFETY: the calls have no preconditions.
    let has_changed_user = unsafe { libc::geteuid() != libc::getuid() || libc::getegid() != libc::getgid() };
    if entry::is_privileged() || has_changed_user {
        return Err(io::Error::other(
            "this program has privileges that its user lacks, as from set-user-ID; compile ahead of time",
        ));
    }
    let own = LinkMap::own().ok_or_else(|| io::Error::other("this program is not linked dynamically"))?;
    // Each worker would start another.
    if std::env::var_os(entry::VARIABLE).is_some() {
        return Err(io::Error::other("a static constructor cannot compile"));
    }
    let mut command = Command::new(EXECUTABLE);
    command.arg0("mosaic-compile-worker").env(entry::VARIABLE, entry::summons()).stdout(Stdio::null());
    // A terminal's Ctrl-C is for the caller to act on.
    command.process_group(0);
    // SAFETY: the call has no preconditions.
    if unsafe { libc::getauxval(libc::AT_BASE) } == 0 {
        // The executable is the dynamic linker, which was given the program as an argument.
        command.arg(program_file()?);
    }
    if !own.is_executable() {
        let library = keep_library(own.name())
            .as_ref()
            .map_err(|error| io::Error::other(format!("Mosaic's library: {error}")))?;
        let (handle, path) = library.reach()?;
        // The worker has the handle as its standard output.
        let mut preload = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        for path in library.providers(own)?.iter().chain([&path]) {
            preload.extend([OsStr::new(":"), path]);
        }
        command.stdout(off_the_standard_streams(handle)?).env("LD_PRELOAD", preload);
    }
    Ok(command)
}

fn program_file() -> io::Result<PathBuf> {
    // SAFETY: the call has no preconditions.
    let headers = unsafe { libc::getauxval(libc::AT_PHDR) };
    let holds_headers = |name: &OsStr| {
        let (start, end) = name.to_str()?.split_once('-')?;
        Some((u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?).contains(&headers))
    };
    let mut mappings = fs::read_dir("/proc/self/map_files")?.flatten();
    let mapping = mappings.find(|mapping| holds_headers(&mapping.file_name()) == Some(true));
    fs::read_link(mapping.ok_or(io::ErrorKind::NotFound)?.path())
}

/// The names of the symbols that a shared object cannot load without.
fn needed_symbols(file: &ReadCache<File>) -> object::Result<Vec<&[u8]>> {
    let sections = elf::FileHeader64::<LittleEndian>::parse(file)?.sections(LittleEndian, file)?;
    let symbols = sections.symbols(LittleEndian, file, elf::SHT_DYNSYM)?;
    let needed = symbols.iter().skip(1).filter(|symbol| symbol.is_undefined(LittleEndian) && !symbol.is_weak());
    needed.map(|symbol| symbols.symbol_name(LittleEndian, symbol)).collect()
}

impl Library {
    fn is_in_place(&self) -> bool {
        identity(fs::metadata(&self.path)).is_ok_and(|found| found == self.identity)
    }

    fn open(&self) -> io::Result<File> {
        match identity(self.file.metadata()) {
            Ok(found) if found == self.identity => self.file.try_clone(),
            _ if self.is_in_place() => File::open(&self.path),
            _ => Err(io::Error::other(format!("{} was replaced; restart this program", self.path.display()))),
        }
    }

    /// A file, and a path to the library for a process that has that file as descriptor 1. `LD_PRELOAD` cannot hold a
    /// path with a space or a colon. The folder is preferred, since `$ORIGIN` then leads to the libraries beside ours.
    fn reach(&self) -> io::Result<(File, OsString)> {
        let (handle, is_plain) = (Path::new("/proc/self/fd/1"), |byte: &u8| !b" :$".contains(byte));
        match self.path.parent().zip(self.path.file_name()) {
            Some((folder, name)) if self.is_in_place() && name.as_bytes().iter().all(is_plain) => {
                Ok((File::options().read(true).custom_flags(libc::O_PATH).open(folder)?, handle.join(name).into()))
            }
            _ => Ok((self.open()?, handle.into())),
        }
    }

    /// The shared objects that define symbols for the library though it does not name them. A Python extension does not
    /// name libpython, which a program that embeds Python may have opened by itself.
    fn providers(&self, own: &LinkMap) -> io::Result<Vec<OsString>> {
        // Opened anew, it has an offset that no other thread moves. A mapping would take 300 MB of address space.
        let shared = self.open()?;
        let file = ReadCache::new(File::open(format!("/proc/self/fd/{}", shared.as_raw_fd()))?);
        let needed = needed_symbols(&file).map_err(io::Error::other)?;
        // SAFETY: this loads nothing, and only gives a handle that searches the library and those that it names.
        let handle = unsafe { libc::dlopen(own.name().as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if handle.is_null() {
            return Err(io::Error::other(format!("the dynamic linker does not know {}", self.path.display())));
        }
        let provider = |name: CString| {
            // SAFETY: the handle is open, and the name ends in a zero byte.
            let find = |scope: *mut c_void| unsafe { libc::dlsym(scope, name.as_ptr()) };
            let is_named = !find(handle).is_null();
            let object = (!is_named).then(|| LinkMap::at(find(libc::RTLD_DEFAULT))).flatten()?;
            (!object.is_executable()).then(|| OsStr::from_bytes(object.name().to_bytes()).to_owned())
        };
        let mut providers: Vec<_> = needed.into_iter().filter_map(|name| provider(CString::new(name).ok()?)).collect();
        // SAFETY: it was opened above.
        unsafe { libc::dlclose(handle) };
        providers.sort();
        providers.dedup();
        Ok(providers)
    }
}
