//! The runtime's own interface, on the device under test.

mod command_buffers;
mod custom_calls;
pub mod ecosystem;
mod entries;
mod launches;
mod memory;
mod sharing;
mod soundness;
mod waits;

use std::ffi::c_void;

use libloading::Library;
use mosaic::Status;
use mosaic::compiler::Source;
use mosaic::runtime::{Arg, AsViewMut, Device, Error, Grid, Program, Result, Stream};

use crate::support;

const KERNELS: &str = include_str!("kernels.mlir");

/// A stream, and `kernels.mlir` loaded on its device.
pub struct Fixture {
    pub stream: Stream,
    pub program: Program,
}

impl Fixture {
    /// On the device under test.
    pub fn new() -> Self {
        Self::on(support::stream())
    }

    /// On the first GPU.
    pub fn gpu() -> Self {
        Self::on(Device::cuda(0).unwrap().stream().unwrap())
    }

    pub fn on(stream: Stream) -> Self {
        Self { program: support::load(&stream, &Source::new("kernels.mlir", KERNELS)).unwrap(), stream }
    }

    pub fn launch(&self, kernel: &str, grid: Grid, args: &[Arg<'_>]) -> Result<()> {
        // SAFETY: each test gives tensors that cover its grid, or a launch that is refused.
        unsafe { self.program.kernel(kernel)?.launch(&self.stream, grid, args) }
    }

    /// Launches one of the kernels that add to each element.
    pub fn add(&self, kernel: &str, grid: Grid, data: &mut impl AsViewMut<i32, 1>, amount: i32) -> Result<()> {
        self.launch(kernel, grid, &[data.as_view_mut().raw().into(), Arg::scalar(amount)])
    }

    pub fn assert_a_launch_works(&self) {
        let mut data = self.stream.upload(&[1, 2, 3, 4]).unwrap();
        self.add("add", Grid::new(2, 2), &mut data, 10).unwrap();
        assert_eq!(self.stream.download(&data).unwrap(), [11, 12, 13, 14]);
    }
}

/// The error, which must have this status and mention each of `parts`.
#[track_caller]
pub fn refusal<T>(result: Result<T>, status: Status, parts: &[&str]) -> Error {
    let Err(error) = result else { panic!("expected {status}, and it succeeded") };
    assert_eq!(error.status(), status, "{error}");
    parts.iter().for_each(|part| assert!(error.to_string().contains(part), "no `{part}` in:\n{error}"));
    error
}

/// The driver, as another library in the process would call it.
pub struct Driver(Library);

impl Driver {
    pub fn open() -> Self {
        // SAFETY: loading the driver has no preconditions.
        Self(unsafe { Library::new("libcuda.so.1") }.unwrap())
    }

    /// Calls a function of up to four integers or pointers, and gives its status.
    ///
    /// # Safety
    /// As the driver's documentation says.
    pub unsafe fn call(&self, name: &str, args: &[usize]) -> i32 {
        let arg = |index: usize| args.get(index).copied().unwrap_or(0);
        // SAFETY: the caller's promise. On x86-64, a function ignores the registers of arguments that it lacks.
        unsafe {
            self.0.get::<extern "C" fn(usize, usize, usize, usize) -> i32>(name).unwrap()(
                arg(0),
                arg(1),
                arg(2),
                arg(3),
            )
        }
    }

    /// Like [`call`](Self::call), for a function that must succeed and gives a handle through its first parameter.
    ///
    /// # Safety
    /// As for `call`.
    pub unsafe fn get(&self, name: &str, args: &[usize]) -> *mut c_void {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the caller's promise.
        assert_eq!(unsafe { self.call(name, &[&[&raw mut handle as usize], args].concat()) }, 0, "{name}");
        handle
    }
}
