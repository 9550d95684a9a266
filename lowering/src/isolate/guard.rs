//! Catches what would end the process from inside MLIR, LLVM or the assembler.
//!
//! LLVM exits when its fatal-error handler returns, and C++ frames cannot be unwound from a signal. So both handlers
//! report, and then stop their thread for good. A signal on any other thread goes to whoever had it before.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::zeroed;
use std::ptr::{null, null_mut};
use std::sync::{Once, OnceLock};

use mosaic_abi::ErrorKind;

use super::out_of_memory;
use crate::{Error, Stage};

const SIGNALS: [(c_int, &str); 6] = [
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGILL, "SIGILL"),
    (libc::SIGFPE, "SIGFPE"),
    (libc::SIGTRAP, "SIGTRAP"),
    (libc::SIGABRT, "SIGABRT"),
];

/// Why a thread is lost.
pub(super) enum Loss {
    Fatal(String),
    Abandoned(Error),
    OutOfMemory { step: &'static str },
    Crash { signal: c_int, step: &'static str },
}

impl Loss {
    pub fn into_error(self) -> Error {
        match self {
            Self::Abandoned(error) => error,
            Self::Fatal(reason) => {
                let message =
                    format!("LLVM cannot compile this program: {}", reason.lines().next().unwrap_or_default());
                let error = Error::new(Stage::Llvm, ErrorKind::Unsupported, None, message);
                if reason.trim_end().contains('\n') { error.with_log(reason) } else { error }
            }
            Self::OutOfMemory { step } => {
                Error::new(Stage::Lower, ErrorKind::Limit, None, format!("the compiler ran out of memory in `{step}`"))
            }
            Self::Crash { signal, step } => {
                let name = SIGNALS.iter().find(|(known, _)| *known == signal).map_or("a signal", |(_, name)| name);
                super::internal(format!("the compiler crashed with {name} in `{step}`")).with_help(
                    "this is a bug in Mosaic or beneath it; with a dump folder, the last file there is what that step was given",
                )
            }
        }
    }
}

struct Guard<'a> {
    on_loss: &'a dyn Fn(Loss),
    step: Cell<&'static str>,
}

/// Where a thread keeps its [`Guard`]. In a shared library, the first use of a `thread_local!` allocates, which a signal
/// handler must not do.
static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();

struct Earlier {
    actions: [libc::sigaction; SIGNALS.len()],
    /// Where glibc notes its reason before it aborts, or zero.
    abort_message: usize,
}

static EARLIER: OnceLock<Earlier> = OnceLock::new();

fn with_guard(work: impl FnOnce(&Guard<'_>)) {
    let Some(&Some(key)) = KEY.get() else { return };
    // SAFETY: the value is null, or a guard further up this thread's stack.
    if let Some(guard) = unsafe { libc::pthread_getspecific(key).cast::<Guard<'_>>().as_ref() } {
        work(guard);
    }
}

/// Names what this thread does now, in case it crashes.
pub(crate) fn note_step(step: &'static str) {
    with_guard(|guard| guard.step.set(step));
}

/// Ends this job with `error`, from a callback that has no other way to stop its caller. The thread is lost. In a child
/// process, which has limits of its own, it returns.
pub(crate) fn abandon(error: impl FnOnce() -> Error) {
    with_guard(|guard| lose_thread(guard, Loss::Abandoned(error())));
}

/// Runs `work`, which does not unwind. If the thread is lost in it, this calls `on_loss` and never returns.
pub(super) fn guarded<T>(on_loss: &dyn Fn(Loss), work: impl FnOnce() -> T) -> T {
    let create = || {
        let mut key = 0;
        // SAFETY: the call writes one key.
        (unsafe { libc::pthread_key_create(&mut key, None) } == 0).then_some(key)
    };
    let Some(key) = *KEY.get_or_init(create) else { return work() };
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handler does not unwind.
        unsafe { inkwell::support::error_handling::install_fatal_error_handler(on_fatal_error) };
        if std::env::var_os("MOSAIC_CATCH_CRASHES").is_none_or(|value| value != "0") {
            catch_signals();
        }
    });
    let guard = Guard { on_loss, step: Cell::new("set-up") };
    // SAFETY: the key is ours, and the guard is taken out before it goes.
    unsafe { libc::pthread_setspecific(key, (&raw const guard).cast()) };
    out_of_memory::forget_failures();
    let result = work();
    // SAFETY: likewise.
    unsafe { libc::pthread_setspecific(key, null()) };
    result
}

pub(super) fn catch_signals() {
    // SAFETY: all zeros is an action with no flags and an empty mask, and each call reads or writes one action.
    unsafe {
        let read = |(signal, _)| {
            let mut earlier = zeroed();
            libc::sigaction(signal, null(), &mut earlier);
            earlier
        };
        let abort_message = || libc::dlsym(libc::RTLD_DEFAULT, c"__abort_msg".as_ptr()) as usize;
        EARLIER.get_or_init(|| Earlier { actions: SIGNALS.map(read), abort_message: abort_message() });
        let mut action: libc::sigaction = zeroed();
        (action.sa_sigaction, action.sa_flags) =
            (on_signal as *const () as usize, libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART);
        for (signal, _) in SIGNALS {
            libc::sigaction(signal, &action, null_mut());
        }
    }
}

fn lose_thread(guard: &Guard<'_>, loss: Loss) -> ! {
    // SAFETY: the set is filled before it is read. Other threads then get the signals that are sent to the process.
    unsafe {
        let mut all = zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, null_mut());
        (guard.on_loss)(loss);
        loop {
            libc::pause();
        }
    }
}

extern "C" fn on_fatal_error(reason: *const c_char) {
    // SAFETY: LLVM passes a string that ends in a zero byte.
    with_guard(|guard| lose_thread(guard, Loss::Fatal(unsafe { CStr::from_ptr(reason) }.to_string_lossy().into())));
}

extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let (Some(earlier), Some(at)) = (EARLIER.get(), SIGNALS.iter().position(|&(known, _)| known == signal)) else {
        return;
    };
    // SAFETY: the kernel passes a valid `info`, glibc's variable is a pointer, and an action's flags give its type.
    unsafe {
        let is_sent = (*info).si_code <= 0;
        let is_own = !is_sent || (*info).si_code == libc::SI_TKILL && (*info).si_pid() == libc::getpid();
        // When glibc itself aborts, it has found the heap or the stack damaged, and may hold the allocator's lock.
        let is_damaged = earlier.abort_message != 0 && *(earlier.abort_message as *const usize) != 0;
        if is_own && !is_damaged {
            with_guard(|guard| {
                let step = guard.step.get();
                let is_out_of_memory = signal == libc::SIGABRT && out_of_memory::caused_abort();
                lose_thread(
                    guard,
                    if is_out_of_memory { Loss::OutOfMemory { step } } else { Loss::Crash { signal, step } },
                )
            });
        }
        let action = &earlier.actions[at];
        match action.sa_sigaction {
            libc::SIG_IGN if is_sent => {}
            libc::SIG_IGN | libc::SIG_DFL => {
                libc::signal(signal, libc::SIG_DFL);
                // A faulting instruction runs again by itself.
                if is_sent || signal == libc::SIGTRAP {
                    libc::raise(signal);
                }
            }
            handler => {
                if action.sa_flags & libc::SA_RESETHAND != 0 {
                    libc::signal(signal, libc::SIG_DFL);
                }
                if action.sa_flags & libc::SA_SIGINFO != 0 {
                    std::mem::transmute::<usize, extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)>(handler)(
                        signal, info, context,
                    );
                } else {
                    std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
                }
            }
        }
    }
}

/// Where this thread's signal handlers run, so that they can when its own stack has overflowed.
pub(super) struct SignalStack {
    _memory: Box<[std::mem::MaybeUninit<u8>]>,
}

impl SignalStack {
    pub fn install() -> Self {
        let mut memory = Box::new_uninit_slice(256 << 10);
        let stack = libc::stack_t { ss_sp: memory.as_mut_ptr().cast(), ss_flags: 0, ss_size: memory.len() };
        // SAFETY: the memory stays until the stack is taken out again.
        unsafe { libc::sigaltstack(&stack, null_mut()) };
        Self { _memory: memory }
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        // SAFETY: this is not a signal handler, so the stack is not in use.
        unsafe {
            libc::sigaltstack(&libc::stack_t { ss_sp: null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 }, null_mut())
        };
    }
}
