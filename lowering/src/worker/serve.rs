//! A worker's life: it reads requests from its standard input, which is a socket, and writes its reports there.

use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use serde::de::DeserializeOwned;

use super::process::memory_of;
use super::wire::{self, Length, Loss, Report, Request, Rewritten};
use super::{internal, jobs, last_words, unavailable};
use crate::{Diagnostic, Result, compile};

/// A worker that has had no request for this long ends, and so gives back its memory.
const IDLE_MILLISECONDS: i32 = 60_000;

/// Has the allocator keep freed pages for the next compile. Faulting them in again takes a tenth of a small one, and more
/// in a virtual machine.
const KEPT_HEAP: [(i32, i32); 3] =
    [(libc::M_TRIM_THRESHOLD, 32 << 20), (libc::M_MMAP_THRESHOLD, 16 << 20), (libc::M_TOP_PAD, 4 << 20)];

static WANTS_RANGES: AtomicBool = AtomicBool::new(false);
/// Keeps the reports of several threads apart.
static SENDING: Mutex<()> = Mutex::new(());

fn socket() -> ManuallyDrop<File> {
    // SAFETY: standard input stays open for the worker's whole life.
    ManuallyDrop::new(unsafe { File::from_raw_fd(0) })
}

fn end() -> ! {
    // SAFETY: this runs no destructor, so other threads may be anywhere.
    unsafe { libc::_exit(0) }
}

fn report(report: &Report) {
    let _sending = SENDING.lock().unwrap_or_else(PoisonError::into_inner);
    if wire::write(report, BufWriter::with_capacity(64 << 10, &*socket())).is_err() {
        end();
    }
}

/// Tells the caller why the worker cannot go on, and ends it. A signal handler may call this.
pub(super) fn give_up(loss: Loss) -> ! {
    // If this very thread was sending, the caller gets no reason, but sees the worker end.
    for _ in 0..1000 {
        if let Ok(_sending) = SENDING.try_lock() {
            let _ = wire::write(&Report::Lost(loss), &*socket());
            end();
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    end()
}

fn receive<T: DeserializeOwned>() -> io::Result<T> {
    let mut length = Length::default();
    socket().read_exact(&mut length)?;
    let mut message = vec![0; u64::from_le_bytes(length) as usize];
    socket().read_exact(&mut message)?;
    ciborium::from_reader(&*message).map_err(io::Error::other)
}

/// Has the caller run this one of the options' passes, and gives the program after it, with what MLIR said.
pub(crate) fn ask_caller(index: usize, bytecode: Vec<u8>) -> Result<(Vec<u8>, Vec<Diagnostic>)> {
    report(&Report::RunPass { index, bytecode: bytecode.into() });
    let Rewritten(outcome) = receive().map_err(|error| internal(format!("the caller did not answer: {error}")))?;
    outcome.map(|(bytecode, diagnostics)| (bytecode.into_vec(), diagnostics))
}

/// A profiler range of this thread, which the caller records.
pub(crate) fn range(name: &str) -> impl Sized + use<> {
    struct Open;
    impl Drop for Open {
        fn drop(&mut self) {
            report(&Report::Closed { thread: jobs::thread_number() });
        }
    }
    WANTS_RANGES.load(Relaxed).then(|| {
        report(&Report::Opened { thread: jobs::thread_number(), name: name.into() });
        Open
    })
}

/// Runs `work` with room for about twice `bytes` more. The caller watches the resident memory, and this stops what would
/// be taken between two of its looks.
fn within<T>(bytes: Option<usize>, size: usize, work: impl FnOnce() -> T) -> T {
    let Some(bytes) = bytes else { return work() };
    let mut usual = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes one limit.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut usual) };
    // SAFETY: the call reads one limit.
    let set = |rlim_cur| unsafe { libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur, ..usual }) };
    set(usual.rlim_cur.min(bytes.saturating_mul(2).saturating_add(size + (256 << 20)) as u64));
    let result = work();
    set(usual.rlim_cur);
    result
}

fn serve() -> ! {
    last_words::prepare_thread();
    loop {
        let mut ready = libc::pollfd { fd: 0, events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one descriptor.
        match unsafe { libc::poll(&mut ready, 1, IDLE_MILLISECONDS) } {
            0 => end(),
            ..0 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => continue,
            _ => {}
        }
        let Ok(Request { source, options, passes, wants_ranges }) = receive() else { end() };
        if options.allowance.bytes.is_some() {
            // SAFETY: it only gives free pages back. Those would not count against the limit.
            unsafe { libc::malloc_trim(0) };
        }
        let [size, private_bytes] = memory_of(std::process::id()).unwrap_or_default();
        WANTS_RANGES.store(wants_ranges, Relaxed);
        report(&Report::Begun { private_bytes });
        let work = || jobs::run_catching(|| compile::answer(&source, &options, passes.as_deref()));
        report(&Report::Done(within(options.allowance.bytes, size, work)));
    }
}

pub(super) fn run() -> ! {
    last_words::install();
    for (parameter, bytes) in KEPT_HEAP {
        // SAFETY: no other thread runs yet.
        unsafe { libc::mallopt(parameter, bytes) };
    }
    if let Err(error) = jobs::big_thread().spawn(|| serve()) {
        give_up(Loss::Abandoned(unavailable(format!("it cannot have a thread: {error}"))));
    }
    last_words::sleep_for_good()
}
