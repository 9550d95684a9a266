//! Loading and launching.

use std::ffi::c_char;

use mosaic_runtime::{Grid, Kernel, Program};

use crate::boundary::{Failure, Out, Result, create, destroy, given, guard, slice, text};
use crate::device::{DeviceHandle, StreamHandle};
use crate::embedded::load;
use crate::value::{CValue, with_args};

const COOPERATIVE: u64 = 1;
const PROGRAMMATIC: u64 = 2;

#[repr(C)]
pub struct CGrid {
    blocks: [usize; 3],
    threads: [usize; 3],
    cluster: [usize; 3],
    shared_bytes: usize,
    flags: u64,
}

impl CGrid {
    fn grid(&self) -> Result<Grid> {
        if self.flags & !(COOPERATIVE | PROGRAMMATIC) != 0 {
            return Err(Failure::invalid(format!("the grid has unknown flags: {:#x}", self.flags)));
        }
        let mut grid = Grid::new(self.blocks, self.threads).shared_bytes(self.shared_bytes);
        grid.cluster = (self.cluster != [0; 3]).then(|| self.cluster.into());
        (grid.cooperative, grid.programmatic) = (self.flags & COOPERATIVE != 0, self.flags & PROGRAMMATIC != 0);
        Ok(grid)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_program_load(
    device: Option<&DeviceHandle>,
    artifact: *const u8,
    size: usize,
    out: Out<'_, Box<Program>>,
) -> i32 {
    // SAFETY: the caller's promise.
    create(out, || load(&given(device, "`device`")?.device, unsafe { slice(artifact, size, "`artifact`")? }))
}

#[unsafe(no_mangle)]
pub extern "C" fn mosaic_program_free(program: Option<Box<Program>>) {
    destroy(program);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_program_kernel(
    program: Option<&Program>,
    name: *const c_char,
    out: Out<'_, Box<Kernel>>,
) -> i32 {
    // SAFETY: the caller's promise.
    create(out, || Ok(given(program, "`program`")?.kernel(given(unsafe { text(name, "`name`")? }, "`name`")?)?))
}

#[unsafe(no_mangle)]
pub extern "C" fn mosaic_kernel_free(kernel: Option<Box<Kernel>>) {
    destroy(kernel);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_kernel_launch(
    kernel: Option<&Kernel>,
    stream: Option<&StreamHandle>,
    grid: Option<&CGrid>,
    args: *const CValue,
    arg_count: usize,
) -> i32 {
    guard(|| {
        let (kernel, stream) = (given(kernel, "`kernel`")?, &given(stream, "`stream`")?.stream);
        let grid = given(grid, "`grid`")?.grid()?;
        // SAFETY: the caller's promise; whoever launches a kernel vouches for it.
        unsafe {
            with_args(&kernel.info().params, slice(args, arg_count, "`args`")?, |args| {
                kernel.launch(stream, grid, args)
            })
        }
    })
}
