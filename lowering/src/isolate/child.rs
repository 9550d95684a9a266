//! A compile in a child process, which can be stopped when it takes too much time or memory.
//!
//! The child is a fork, so it needs no program on disk and can run the user's own passes. It has only the thread that
//! forked, and so must need no lock that another held at that moment. glibc sees to its own, and [`GATE`] to those of
//! MLIR, LLVM and the assembler.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use mosaic_abi::ErrorKind;

use super::guard::{self, Loss};
use super::{internal, run_catching, wire};
use crate::{Compiled, Error, Result, Stage, llvm, spare};

/// How often the child's memory is read.
const WATCH_MILLISECONDS: i32 = 5;

/// Each compile in this process holds it to read, and a fork to write.
static GATE: RwLock<()> = RwLock::new(());
static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// What a compile may take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Allowance {
    pub time: Option<Duration>,
    pub bytes: Option<usize>,
}

pub(crate) fn is_child() -> bool {
    IS_CHILD.load(Relaxed)
}

/// No child is made as long as the result lives.
pub(crate) fn hold_off_forks() -> impl Sized {
    (!is_child()).then(|| GATE.read().unwrap_or_else(PoisonError::into_inner))
}

fn unavailable(error: io::Error) -> Error {
    Error::new(Stage::Parse, ErrorKind::Environment, None, format!("cannot compile in a child process: {error}"))
}

fn over(limit: String) -> Error {
    Error::new(Stage::Lower, ErrorKind::Limit, None, format!("the compile was stopped at its {limit}"))
}

fn over_memory(bytes: usize) -> Error {
    over(format!("memory limit of {} MiB", bytes as f64 / f64::from(1 << 20)))
}

/// The bytes of address space and of resident memory that a process has.
fn memory_of(process: libc::pid_t) -> Option<[usize; 2]> {
    let text = std::fs::read_to_string(format!("/proc/{process}/statm")).ok()?;
    let mut bytes = text.split(' ').map(|pages| Some(pages.parse::<usize>().ok()? * 4096));
    Some([bytes.next()??, bytes.next()??])
}

pub(crate) fn run(allowance: Allowance, work: impl FnOnce() -> Result<Compiled> + Send + 'static) -> Result<Compiled> {
    // The child inherits this thread's large stack.
    super::run(move || {
        let gate = GATE.write().unwrap_or_else(PoisonError::into_inner);
        // What is set up now need not be in each child.
        spare::keep_one()?;
        llvm::Machine::host()?;
        let (reader, writer) = io::pipe().map_err(unavailable)?;
        // SAFETY: see the module's documentation. The child never returns from `serve`.
        let (parent, child) = unsafe { (libc::getpid(), libc::fork()) };
        match child {
            0 => serve(parent, allowance, writer, work),
            -1 => return Err(unavailable(io::Error::last_os_error())),
            _ => drop((writer, gate)),
        }
        let answer = watch(child, reader, allowance);
        let mut status = 0;
        // SAFETY: a child that has not closed its pipe is alive, so the number is still its own. The group has any ptxas.
        unsafe {
            if answer.is_err() {
                libc::kill(-child, libc::SIGKILL);
                libc::kill(child, libc::SIGKILL);
            }
            while libc::waitpid(child, &mut status, 0) == -1
                && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
            {}
        }
        let status: std::process::ExitStatus = std::os::unix::process::ExitStatusExt::from_raw(status);
        wire::decode(&answer?).unwrap_or_else(|| Err(internal(format!("the compiler's process ended with {status}"))))
    })
}

/// Reads the child's answer to its end, unless the child oversteps first.
fn watch(child: libc::pid_t, mut pipe: PipeReader, Allowance { time, bytes }: Allowance) -> Result<Vec<u8>> {
    let (start, mut answer, mut piece) = (Instant::now(), Vec::new(), vec![0; 64 << 10]);
    // It starts with the pages that it shares with this process.
    let inherited = memory_of(std::process::id() as libc::pid_t).map(|[_, resident]| resident);
    loop {
        let mut ready = libc::pollfd { fd: pipe.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one descriptor, and it is open.
        if unsafe { libc::poll(&mut ready, 1, WATCH_MILLISECONDS) } > 0 {
            match pipe.read(&mut piece).map_err(unavailable)? {
                0 => return Ok(answer),
                count => answer.extend_from_slice(&piece[..count]),
            }
        }
        if let Some(time) = time.filter(|&time| start.elapsed() > time) {
            return Err(over(format!("time limit of {time:?}")));
        }
        let taken = || Some(memory_of(child)?[1].saturating_sub(inherited?));
        if let Some(bytes) = bytes.filter(|&bytes| taken() > Some(bytes)) {
            return Err(over_memory(bytes));
        }
    }
}

/// The child's life.
fn serve(parent: libc::pid_t, allowance: Allowance, pipe: PipeWriter, work: impl FnOnce() -> Result<Compiled>) -> ! {
    IS_CHILD.store(true, Relaxed);
    mosaic_ranges::stop_listening();
    // SAFETY: these change only this process, which has no other thread, and will use none of the closed descriptors.
    unsafe {
        libc::setpgid(0, 0);
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
        if libc::getppid() != parent {
            libc::_exit(1);
        }
        for signal in (1..32).filter(|&signal| signal != libc::SIGPIPE) {
            libc::signal(signal, libc::SIG_DFL);
        }
        // Outside the terminal's process group, a message on standard error could stop it.
        libc::signal(libc::SIGTTOU, libc::SIG_IGN);
        guard::catch_signals();
        // It must not keep the parent's sockets open, or its files locked.
        let own = pipe.as_raw_fd().unsigned_abs();
        libc::syscall(libc::SYS_close_range, 3, own.saturating_sub(1), 0);
        libc::syscall(libc::SYS_close_range, (own + 1).max(3), u32::MAX, 0);
        libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        // The parent watches the resident memory. This stops what would be taken between two of its looks.
        if let Some((bytes, [size, _])) = allowance.bytes.zip(memory_of(libc::getpid())) {
            let most = bytes.saturating_mul(2).saturating_add(size + (256 << 20)) as u64;
            libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: most, rlim_max: most });
        }
    }
    let answer = |result: Result<Compiled>| -> ! {
        let _ = (&pipe).write_all(&wire::encode(result));
        // SAFETY: this runs none of the parent's exit handlers.
        unsafe { libc::_exit(0) }
    };
    let on_loss = |loss| match (loss, allowance.bytes) {
        (Loss::OutOfMemory { .. }, Some(bytes)) => answer(Err(over_memory(bytes))),
        (loss, _) => answer(Err(loss.into_error())),
    };
    answer(guard::guarded(&on_loss, || run_catching(work)))
}
