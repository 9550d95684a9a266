//! Turns a program into a worker before its `main`, if it was started as one.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::identity::{GREETING, INTERFACE, Identity, identity};
use crate::Result;

/// Holds the [`summons`].
pub(super) const VARIABLE: &str = "MOSAIC_COMPILE_WORKER";
/// A process may hold several builds of Mosaic, and only the caller's may answer.
const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), " ", env!("MOSAIC_FINGERPRINT"), " ");

const RTLD_DL_LINKMAP: c_int = 2;
const DT_INIT_ARRAY: usize = 25;
const DT_INIT_ARRAYSZ: usize = 27;

type Constructor = unsafe extern "C" fn(c_int, *const *const c_char, *const *const c_char);

#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY: Constructor = enter;

/// The start of `link.h`'s `struct link_map`: a loaded object.
#[repr(C)]
pub(super) struct LinkMap {
    bias: usize,
    name: *const c_char,
    /// Tags and their values, up to a tag of zero.
    dynamic: *const [usize; 2],
}

impl LinkMap {
    /// The object that holds the compiler.
    pub fn own() -> Option<&'static Self> {
        Self::at((&raw const ENTRY).cast())
    }

    /// The object that holds `address`, which must be one that ours keeps loaded.
    pub fn at(address: *const c_void) -> Option<&'static Self> {
        let (mut info, mut map) = (std::mem::MaybeUninit::uninit(), std::ptr::null_mut());
        // SAFETY: the call takes any address, and writes the two values. A map lives as long as its object.
        unsafe {
            let is_found = libc::dladdr1(address, info.as_mut_ptr(), &mut map, RTLD_DL_LINKMAP) != 0;
            map.cast::<Self>().as_ref().filter(|_| is_found)
        }
    }

    pub fn name(&self) -> &CStr {
        // SAFETY: the dynamic linker gives every object a name.
        unsafe { CStr::from_ptr(self.name) }
    }

    pub fn is_executable(&self) -> bool {
        self.name().is_empty()
    }

    /// Its constructors after [`ENTRY`]. Where LLVM is linked statically, they include LLVM's.
    fn later_constructors(&self) -> Option<&[Constructor]> {
        // SAFETY: the dynamic section ends with a tag of zero.
        let entries = || (0..).map(|index| unsafe { *self.dynamic.add(index) }).take_while(|&[tag, _]| tag != 0);
        let value = |wanted| entries().find(|&[tag, _]| tag == wanted).map(|[_, value]| value);
        let (start, count) =
            (self.bias.wrapping_add(value(DT_INIT_ARRAY)?), value(DT_INIT_ARRAYSZ)? / size_of::<usize>());
        // SAFETY: that is where the dynamic linker finds the array too.
        let all = unsafe { std::slice::from_raw_parts(start as *const Constructor, count) };
        all.get((&raw const ENTRY).addr().checked_sub(start)? / size_of::<usize>() + 1..)
    }
}

/// Whether the program has privileges that whoever started it lacks. A worker would lend them to anybody.
pub(super) fn is_privileged() -> bool {
    // SAFETY: the call has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// What tells a new process that it is a worker for this one.
pub(super) fn summons() -> String {
    // This use keeps the constructor in every program that compiles, however it is linked.
    std::hint::black_box(&ENTRY);
    format!("{BUILD}{}", std::process::id())
}

unsafe extern "C" fn enter(count: c_int, arguments: *const *const c_char, variables: *const *const c_char) {
    let Some(object) = LinkMap::own() else { return };
    let parent = std::env::var(VARIABLE).ok().and_then(|summons| summons.strip_prefix(BUILD)?.parse().ok());
    let Some(parent) = parent else {
        if !object.is_executable() {
            let _ = super::library::keep_library(object.name());
        }
        return;
    };
    // SAFETY: `main` has not started, so the descriptors and the environment are ours. The constructors run once and
    // in order, with the arguments that the dynamic linker gives them, since this function never returns to it.
    unsafe {
        if is_privileged() {
            libc::_exit(1);
        }
        detach(parent);
        std::env::remove_var(VARIABLE);
        std::env::remove_var("LD_PRELOAD");
        for constructor in object.later_constructors().unwrap_or_default() {
            constructor(count, arguments, variables);
        }
    }
    super::serve::run()
}

/// # Safety
/// Nothing in this process uses a descriptor above 2 again.
unsafe fn detach(parent: libc::pid_t) {
    super::last_words::end_with(parent);
    // SAFETY: the caller's promise. A worker must not keep its caller's sockets open, or its files locked.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        libc::dup2(2, 1);
    }
}

/// The command `worker` of a prebuilt compiler. Without `wanted`, it gives the text that describes this compiler. With
/// that build, it serves the process that started this one, and never returns.
///
/// # Safety
/// This is the process's only thread.
pub unsafe fn act_as_worker(wanted: Option<&str>) -> Result<String> {
    let Identity { build, llvm, assembler } = identity()?;
    match wanted {
        None => Ok(format!("{GREETING}{INTERFACE}\n{build}\n{llvm}\n{assembler}\n")),
        Some(wanted) if wanted != build => Err(super::unavailable("it was replaced; restart the program that uses it")),
        Some(_) => {
            // SAFETY: no other thread has a descriptor, and this one does not return.
            unsafe { detach(libc::getppid()) };
            super::serve::run()
        }
    }
}
