//! Operators from a library that [`export!`](super::export) has made.

use std::any::TypeId;
use std::ffi::c_void;
use std::path::Path;

use mosaic_abi::Status;
use mosaic_runtime::{Dim3, Grid};
use serde::de::DeserializeOwned;

use super::error::{intern, invalid};
use super::export::{Planned, Refusal, Reply, Request, VERSION};
use super::pattern::is_name;
use super::{Check, Operand, Operator, Plan, Result, Schema, VECTOR_BYTES};
use crate::pack::Sought;

type Entry = unsafe extern "C" fn(u32, *const u8, usize, Reply, *mut c_void) -> u32;

/// Loads a crate of operators for good, and gives its namespace and its operators.
///
/// # Safety
/// The file is a library whose code is sound to load, and whose `mosaic_operators` comes from [`export!`](super::export).
pub unsafe fn load(path: impl AsRef<Path>) -> Result<(String, Vec<Operator>)> {
    let (path, name) = (path.as_ref(), intern(&path.as_ref().display().to_string()));
    let unusable = |why: &dyn std::fmt::Display| {
        mosaic_runtime::Error::new(Status::INVALID_ARTIFACT, format!("cannot load operators from {name}: {why}"))
    };
    // A bare name would have the system's folders searched.
    let path = path.canonicalize().map_err(|error| unusable(&error))?;
    // SAFETY: the caller's promise.
    let entry = unsafe {
        let library = libloading::Library::new(&path)
            .map_err(|error| unusable(std::error::Error::source(&error).unwrap_or(&error)))?;
        let entry = library.get::<Entry>(b"mosaic_operators");
        let entry = *entry.map_err(|_| unusable(&"it does not use `mosaic::operator::export!`"))?;
        std::mem::forget(library);
        entry
    };
    let (namespace, schemas): (String, Vec<Schema>) = ask(entry, Check(name), &Request::List)?;
    if !is_name(&namespace) {
        return Err(unusable(&format_args!("its namespace `{namespace}` is not a name")).into());
    }
    let operators: Vec<_> = schemas.into_iter().map(|it| Operator::new(it, move |plan| replay(entry, plan))).collect();
    for (at, operator) in operators.iter().enumerate() {
        operator.schema().check()?;
        operator.gradient(&operators)?;
        if operators[..at].iter().any(|other| other.name == operator.name) {
            return Err(unusable(&format_args!("it has two operators `{}`", operator.name)).into());
        }
    }
    Ok((namespace, operators))
}

fn ask<T: DeserializeOwned>(entry: Entry, check: Check, request: &Request) -> Result<T> {
    unsafe extern "C" fn keep(answer: *mut c_void, bytes: *const u8, size: usize) {
        // SAFETY: the context is the vector below, and the library gives that many bytes.
        unsafe { (*answer.cast::<Vec<u8>>()).extend_from_slice(std::slice::from_raw_parts(bytes, size)) }
    }
    let garbled = |error: serde_json::Error| invalid(format!("{}: the library's answer is garbled: {error}", check.0));
    let (request, mut answer) = (serde_json::to_vec(request).map_err(garbled)?, Vec::<u8>::new());
    // SAFETY: this is the ABI, as the caller of `load` has promised.
    let version = unsafe { entry(VERSION, request.as_ptr(), request.len(), keep, (&raw mut answer).cast()) };
    if version != VERSION {
        let problem = format!("{} has version {version} of the operators' ABI, and this Mosaic has {VERSION}", check.0);
        let error = mosaic_runtime::Error::new(Status::INVALID_ARTIFACT, problem);
        return Err(error.with_remedy("build it again with this release of Mosaic").into());
    }
    serde_json::from_slice::<Result<T, Refusal>>(&answer).map_err(garbled)?.map_err(|refusal| match refusal {
        Refusal::Shape(argument, found, expected) => check.bad_shape(&argument, &found, expected),
        Refusal::Layout(argument, problem) => check.bad_layout(&argument, problem),
        Refusal::Value(argument, problem) => check.bad_value(&argument, problem),
        Refusal::Other(message) => invalid(format!("{}: {message}", check.0)),
    })
}

/// Has the library plan the call, and adds its launches.
fn replay(entry: Entry, plan: &Plan<'_>) -> Result<()> {
    let describe = |it: &Operand<'_>| {
        Some((it.dtype(), it.shape().to_vec(), it.strides().to_vec(), it.raw().address() % VECTOR_BYTES as u64))
    };
    let (given, check) = (plan.values()?, plan.check());
    let values = given.iter().map(|value| value.with_tensor(describe)).collect();
    let (card, clusters) = (plan.target.card(), plan.target.clusters()?);
    let request = Request::Plan { operator: check.0.to_owned(), card, clusters, values };
    let Planned { launches, scratch_bytes } = ask(entry, check, &request)?;
    let scratch = plan.sink.scratch(scratch_bytes)?;
    for launch in launches {
        let (family, key) = ((None, TypeId::of::<Planned>()), (entry as usize, launch.kernel));
        let make = || plan.target.make(Sought::of_mlir(&launch.name, &launch.mlir));
        let code = plan.target.kernels().get_or_make(family, &key, make)?;
        let ([blocks, threads], cluster, shared_bytes, [cooperative, programmatic]) = launch.grid;
        let mut grid = Grid::new(blocks, threads).shared_bytes(shared_bytes);
        (grid.cluster, grid.cooperative, grid.programmatic) = (cluster.map(Dim3), cooperative, programmatic);
        let base = |slot: Option<usize>| slot.and_then(|slot| given.get(slot)?.tensor()).unwrap_or(&scratch).raw();
        // SAFETY: the library has recorded them for tensors like these.
        let args: Vec<_> = launch.args.iter().map(|arg| unsafe { arg.relocated(base) }).collect();
        plan.sink.launch(&code, grid, &args)?;
    }
    Ok(())
}
