//! The `mosaic_rt_*` functions. [`mosaic_abi::rt::Function`] documents their parameters.
//!
//! Only generated code calls them. Each is safe under the same conditions: the first argument is the running call, and
//! the others are as documented.

use std::ffi::{CStr, c_char, c_void};

use mosaic_abi::backend::Space;
use mosaic_abi::backend::TensorMapSpec;
use mosaic_abi::fault::MAX_VALUES;
use mosaic_abi::rt::{self, Function, LaunchShape, TensorMapRequest};
use mosaic_abi::{DType, Status};

use super::call::Call;
use super::memref::{self, Header, Unranked};
use super::{print, stack};
use crate::memory::byte_size;
use crate::{Error, Grid, RawView, Result, tensor_map};

/// The address of the function with this symbol.
pub(super) fn address(symbol: &str) -> Option<usize> {
    let function = Function::ALL.iter().find(|function| function.symbol() == symbol)?;
    let pointer = match function {
        Function::Fail => fail as *const (),
        Function::LaunchKernel => launch_kernel as *const (),
        Function::Synchronize => synchronize as *const (),
        Function::Alloc => alloc as *const (),
        Function::Free => free as *const (),
        Function::Memcpy => memcpy as *const (),
        Function::Memset => memset as *const (),
        Function::HostRegister => host_register as *const (),
        Function::HostUnregister => host_unregister as *const (),
        Function::EncodeTensorMap => encode_tensor_map as *const (),
        Function::SetDevice => set_device as *const (),
        Function::HostAlloc => host_alloc as *const (),
        Function::HostFree => host_free as *const (),
        Function::HostCopy => host_copy as *const (),
        Function::CheckStack => check_stack as *const (),
        Function::PrintSigned => print_signed as *const (),
        Function::PrintUnsigned => print_unsigned as *const (),
        Function::PrintFloat => print_float as *const (),
        Function::PrintText => print_text as *const (),
        Function::PrintMemref => print_memref as *const (),
        Function::CheckOutput => check_output as *const (),
        Function::AllocTemporary => alloc_temporary as *const (),
        Function::ChangeOwners => change_owners as *const (),
    };
    Some(pointer as usize)
}

fn damaged(what: &str) -> Error {
    Error::new(Status::INVALID_ARTIFACT, format!("the host code names {what} that does not exist"))
}

fn size(what: &str, value: i64) -> Result<usize> {
    usize::try_from(value).map_err(|_| Error::new(Status::INVALID_VALUE, format!("the {what} is negative: {value}")))
}

fn sizes(what: &str, [x, y, z]: [i64; 3]) -> Result<[usize; 3]> {
    Ok([size(what, x)?, size(what, y)?, size(what, z)?])
}

fn dtype(code: i64) -> Result<DType> {
    rt::dtype_from_code(code).ok_or_else(|| damaged("an element type"))
}

extern "C" fn fail(call: &mut Call<'_>, status: i32, site: u32, values: Option<&[u64; MAX_VALUES]>) -> i32 {
    call.serve(|call| {
        let site = call.program.artifact().sites.get(site as usize).ok_or_else(|| damaged("a source line"))?;
        Err(match call.error.take() {
            Some(error) => error.at(site.location.as_ref()),
            None => mosaic_abi::fault::failed_check(site, values.map_or(&[], |values| values)),
        })
    });
    status
}

unsafe extern "C" fn launch_kernel(
    call: &mut Call<'_>,
    kernel: u32,
    shape: &LaunchShape,
    params: *mut *mut c_void,
    count: usize,
) -> i32 {
    call.serve(|call| {
        let kernel = call.program.kernels().get(kernel as usize).ok_or_else(|| damaged("a kernel"))?;
        let grid = read_grid(shape).map_err(|error| error.with_kernel(&kernel.info.name))?;
        call.busy = true;
        // SAFETY: the compiler matched the parameters to the kernel, and the caller of the entry vouched for the code.
        unsafe { kernel.launch(call.stream, &grid, params, params.add(count)) }
    })
}

fn read_grid(shape: &LaunchShape) -> Result<Grid> {
    let grid = Grid::new(sizes("grid size", shape.blocks)?, sizes("block size", shape.threads)?)
        .shared_bytes(size("amount of dynamic shared memory", shape.shared_bytes)?);
    Ok(if shape.clustered == 0 { grid } else { grid.cluster(sizes("cluster size", shape.cluster)?) })
}

extern "C" fn check_stack(call: &mut Call<'_>, count: usize, element_size: usize) -> i32 {
    call.serve(|_| stack::check_room(count.saturating_mul(element_size)))
}

extern "C" fn synchronize(call: &mut Call<'_>) -> i32 {
    call.serve(Call::synchronize)
}

unsafe extern "C" fn alloc(
    call: &mut Call<'_>,
    rank: i64,
    size: i64,
    descriptor: *mut Header,
    host_shared: i32,
) -> i32 {
    // SAFETY: see the module's documentation.
    call.serve(|call| unsafe {
        let bytes = byte_size(memref::read(rank, size, descriptor)?.shape, size as usize)?;
        let address = call.holdings.alloc(if host_shared == 0 { Space::Device } else { Space::Managed }, bytes)?;
        ((*descriptor).allocated, (*descriptor).aligned) = (address, address);
        Ok(())
    })
}

unsafe extern "C" fn alloc_temporary(
    call: &mut Call<'_>,
    rank: i64,
    size: i64,
    descriptor: *mut Header,
    result: i32,
) -> i32 {
    // SAFETY: see the module's documentation.
    call.serve(|call| unsafe {
        let shape = memref::read(rank, size, descriptor)?.shape;
        let address = call.temporaries.allocate(shape, size as usize, usize::try_from(result).ok())?;
        ((*descriptor).allocated, (*descriptor).aligned) = (address, address);
        Ok(())
    })
}

extern "C" fn change_owners(call: &mut Call<'_>, address: u64, change: i64) -> i32 {
    call.serve(|call| call.temporaries.change_owners(address, change))
}

extern "C" fn free(call: &mut Call<'_>, address: u64) -> i32 {
    call.serve(|call| call.wait_for_gpu().and_then(|()| call.holdings.free(address)))
}

unsafe extern "C" fn memcpy(call: &mut Call<'_>, rank: i64, size: i64, to: *const Header, from: *const Header) -> i32 {
    call.busy = true;
    // SAFETY: see the module's documentation. Memory is given back only once the stream is idle.
    call.serve(|call| unsafe { memref::read(rank, size, to)?.copy_from(call.stream, &memref::read(rank, size, from)?) })
}

unsafe extern "C" fn memset(call: &mut Call<'_>, rank: i64, size: i64, to: *const Header, bits: u64) -> i32 {
    call.busy = true;
    // SAFETY: as in `memcpy`.
    call.serve(|call| unsafe { memref::read(rank, size, to)?.fill(call.stream, bits) })
}

unsafe extern "C" fn host_register(call: &mut Call<'_>, rank: i64, size: i64, descriptor: *const Header) -> i32 {
    // SAFETY: see the module's documentation. Freeing registered memory unregisters it first.
    call.serve(|call| unsafe {
        let span = memref::read(rank, size, descriptor)?.span();
        if call.is_reachable(&span) {
            return Ok(());
        }
        if !call.holdings.registered_in(&span).is_empty() {
            call.wait_for_gpu()?;
        }
        call.holdings.register(span)
    })
}

unsafe extern "C" fn host_unregister(call: &mut Call<'_>, rank: i64, size: i64, descriptor: *const Header) -> i32 {
    call.serve(|call| {
        // SAFETY: see the module's documentation.
        let span = unsafe { memref::read(rank, size, descriptor)? }.span();
        if call.is_reachable(&span) {
            Ok(())
        } else {
            call.wait_for_gpu().and_then(|()| call.holdings.unregister(&span))
        }
    })
}

unsafe extern "C" fn encode_tensor_map(
    call: &mut Call<'_>,
    rank: i64,
    descriptor: *const Header,
    request: &TensorMapRequest,
    out: *mut u64,
) -> i32 {
    call.serve(|call| {
        let dtype = dtype(request.dtype)?;
        // SAFETY: see the module's documentation.
        let memory = unsafe { memref::read(rank, dtype.size() as i64, descriptor)? };
        let tile = request.tile.iter().take(request.rank as usize).map(|&extent| size("size of the box", extent));
        let view = RawView { memory, dtype, writable: false, owner: None };
        let spec = TensorMapSpec {
            swizzle: request.swizzle as usize,
            interleave: request.interleave as usize,
            l2_promotion: request.l2_promotion as usize,
            nan_fill: request.nan_fill != 0,
            ..tensor_map::describe(view, &tile.collect::<Result<Vec<_>>>()?)?
        };
        let address = call.holdings.keep_tensor_map(tensor_map::encode(&spec, call.stream.device())?);
        // SAFETY: see the module's documentation.
        unsafe { out.write(address) };
        Ok(())
    })
}

extern "C" fn set_device(call: &mut Call<'_>, ordinal: i32) -> i32 {
    call.serve(|_| match ordinal {
        0 => Ok(()),
        _ => Err(Error::new(
            Status::INVALID_DEVICE,
            format!("there is no device {ordinal}: a program sees only its own"),
        )
        .with_remedy("choose the device when you load the program")),
    })
}

unsafe extern "C" fn host_alloc(call: &mut Call<'_>, bytes: i64, align: i64, out: *mut u64) -> i32 {
    // SAFETY: see the module's documentation.
    call.serve(|call| call.holdings.alloc_host(bytes, align).map(|address| unsafe { out.write(address) }))
}

extern "C" fn host_free(call: &mut Call<'_>, address: u64) -> i32 {
    call.serve(|call| {
        if address == 0 {
            return Ok(());
        }
        let block = call.holdings.host_block(address)?;
        call.wait_for_gpu()?;
        call.holdings.free_host(block)
    })
}

unsafe extern "C" fn host_copy(call: &mut Call<'_>, size: i64, from: &Unranked, to: &Unranked) -> i32 {
    // SAFETY: see the module's documentation. Every batch lies inside the memrefs.
    call.serve(|_| unsafe {
        let (to, from) = (memref::read(to.rank, size, to.descriptor)?, memref::read(from.rank, size, from.descriptor)?);
        to.for_each_batch(&from, |to, from, width, count| {
            for row in 0..count {
                let source = (from.address as *const u8).add(row * from.pitch);
                std::ptr::copy(source, (to.address as *mut u8).add(row * to.pitch), width);
            }
            Ok(())
        })
    })
}

extern "C" fn print_signed(call: &mut Call<'_>, value: i64) -> i32 {
    call.serve(|call| call.print(|out| write!(out, "{value}")))
}

extern "C" fn print_unsigned(call: &mut Call<'_>, value: u64) -> i32 {
    call.serve(|call| call.print(|out| write!(out, "{value}")))
}

extern "C" fn print_float(call: &mut Call<'_>, value: f64) -> i32 {
    call.serve(|call| call.print(|out| print::float(out, value)))
}

unsafe extern "C" fn print_text(call: &mut Call<'_>, text: *const c_char) -> i32 {
    // SAFETY: see the module's documentation.
    call.serve(|call| call.print(|out| out.write_all(unsafe { CStr::from_ptr(text) }.to_bytes())))
}

unsafe extern "C" fn print_memref(call: &mut Call<'_>, rank: i64, descriptor: *const Header, code: i32) -> i32 {
    // SAFETY: see the module's documentation.
    call.serve(|call| unsafe {
        let dtype = dtype(code.into())?;
        let memory = memref::read(rank, dtype.size() as i64, descriptor)?;
        call.print(|out| print::memref(out, &memory, dtype, (*descriptor).offset))
    })
}

extern "C" fn check_output(call: &mut Call<'_>) -> i32 {
    call.serve(|_| print::CStdout::take_error().map_err(Error::output_failed))
}
