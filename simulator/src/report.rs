//! The words of the simulator's findings.

use std::collections::BTreeMap;
use std::sync::Arc;

use mosaic_abi::sim::{PTX_CALLER, PTX_LINE, PTX_OPCODE};
use mosaic_abi::{Error, Status};

use super::cluster::Cluster;
use super::launch::unflatten;
use super::memory::{self, Region};
use super::ops;
use super::shadow::{ASYNC, ATOMIC, Stamp, WRITE};
use crate::place::{Access, Actor, Home, Place, RANK_SHIFT, Space};

/// How many groups of waiting threads a deadlock's report lists.
const LISTED: usize = 12;

/// An instruction that is used against its rules.
pub(crate) fn misuse(message: impl Into<String>) -> Error {
    Error::new(Status::ILLEGAL_INSTRUCTION, message)
}

fn who(cluster: &Cluster<'_>, index: usize, thread: usize) -> String {
    let launch = cluster.launch;
    let block = launch.block_index(index, thread / launch.block_threads);
    format!("block {block:?}, thread {:?}", unflatten(thread % launch.block_threads, launch.grid.threads))
}

pub(crate) fn line(cluster: &Cluster<'_>, site: u32) -> String {
    cluster.launch.site(site).location.as_ref().map_or("an unknown line".into(), ToString::to_string)
}

/// Says where and in which thread an error happened, unless it says so already.
#[cold]
pub(crate) fn blame(cluster: &Cluster<'_>, thread: usize, site: u32, error: Error) -> Error {
    if error.kernel().is_some() {
        return error;
    }
    placed(cluster, site, error.with_note(format!("in {}", who(cluster, cluster.index, thread))))
}

fn placed(cluster: &Cluster<'_>, site: u32, error: Error) -> Error {
    let site = cluster.launch.site(site);
    let mut error = error.at(site.location.as_ref()).with_kernel(&cluster.launch.kernel.info.name);
    if let Some(caller) = site.attr(PTX_CALLER) {
        error = error.with_note(format!("inlined at {caller}"));
    }
    if let Some(opcode) = site.attr(PTX_OPCODE) {
        let line = site.attr(PTX_LINE).map(|line| format!(", at {line}")).unwrap_or_default();
        error = error.with_note(format!("the instruction is `{opcode}`{line}"));
    }
    match error.is_sticky() {
        true => {
            error.with_remedy("on a GPU this ruins the CUDA context, or goes unnoticed; the simulator stays usable")
        }
        false => error,
    }
}

/// A read of uninitialised memory explains any later failure, unless that is a race or a deadlock, which explain it.
pub(crate) fn first_cause(cluster: &mut Cluster<'_>, error: Error) -> Error {
    cluster
        .suspicion
        .take()
        .filter(|_| !matches!(error.status(), Status::DATA_RACE | Status::DEADLOCK))
        .unwrap_or(error)
}

pub(crate) fn kind(flags: Stamp) -> &'static str {
    match (flags & ASYNC != 0, flags & ATOMIC != 0, flags & WRITE != 0) {
        (true, _, true) => "asynchronous write",
        (true, _, false) => "asynchronous read",
        (false, true, true) => "atomic write",
        (false, true, false) => "atomic read",
        (false, false, true) => "write",
        (false, false, false) => "read",
    }
}

/// Such as `a 4-byte write to`.
pub(crate) fn verb(access: Access, bytes: usize) -> String {
    format!("a {bytes}-byte {} {}", kind(access.flags), if access.flags & WRITE == 0 { "of" } else { "to" })
}

fn variable_name(cluster: &Cluster<'_>, index: usize) -> String {
    match &cluster.launch.module.code.shared[index] {
        variable if variable.bytes == 0 => "dynamic shared memory".into(),
        variable => format!("shared memory `{}`", variable.name),
    }
}

pub(crate) fn shared_place(cluster: &Cluster<'_>, address: usize) -> String {
    match cluster.launch.shared.iter().position(|place| place.contains(&address)) {
        Some(index) => {
            format!("byte {} of {}", address - cluster.launch.shared[index].start, variable_name(cluster, index))
        }
        None => format!("shared address {address:#x}"),
    }
}

fn describe(cluster: &Cluster<'_>, place: Place) -> String {
    match place.home {
        Home::Shared(rank) if cluster.blocks.len() > 1 => {
            format!("{} in block {:?}", shared_place(cluster, place.offset), cluster.blocks[rank].index)
        }
        Home::Shared(_) => shared_place(cluster, place.offset),
        Home::Global(index) => {
            let Region { what, bytes, .. } = &*cluster.regions[index];
            format!("byte {} of {what} of {bytes} bytes", place.offset)
        }
        Home::Local => format!("byte {} of a local variable", place.offset),
        Home::Tensor(rank) => {
            let (lane, column) = (place.offset / 4 / ops::COLUMNS, place.offset / 4 % ops::COLUMNS);
            format!("lane {lane}, column {column} of tensor memory in block {:?}", cluster.blocks[rank].index)
        }
    }
}

#[cold]
pub(crate) fn outside(access: Access, bytes: usize, offset: i64, what: &str, size: usize) -> Error {
    let message = format!("out of bounds: {} byte {offset} of {what}, which has {size} bytes", verb(access, bytes));
    Error::new(Status::ILLEGAL_ADDRESS, message)
}

/// `owner` is the region that the address was computed from, if that is known.
#[cold]
pub(crate) fn outside_global(
    cluster: &Cluster<'_>,
    access: Access,
    address: u64,
    owner: Option<Arc<Region>>,
    bytes: usize,
) -> Error {
    let is_near = |region: &Arc<Region>| address.wrapping_sub(region.start) < region.bytes as u64 + 4096;
    let known = || cluster.regions.iter().cloned().chain(memory::at_or_before(address));
    let near = || known().filter(is_near).max_by_key(|region| region.start);
    match owner.or_else(near) {
        Some(region) => outside(access, bytes, address.wrapping_sub(region.start) as i64, &region.what, region.bytes),
        None => {
            let message =
                format!("out of bounds: {} {address:#x}, where the device has no memory", verb(access, bytes));
            Error::new(Status::ILLEGAL_ADDRESS, message).with_note(
                "a kernel can use host memory only while it is registered, and a buffer only until it is freed",
            )
        }
    }
}

#[cold]
pub(crate) fn outside_shared(
    cluster: &Cluster<'_>,
    thread: usize,
    access: Access,
    address: u32,
    base: usize,
    bytes: usize,
) -> Error {
    let (rank, places) = ((address >> RANK_SHIFT) as usize, &cluster.launch.shared);
    let within = address as usize % (1 << RANK_SHIFT);
    let used = || (0..places.len()).filter(|&index| places[index].start > 0);
    let owner = used().find(|&index| (places[index].start..=places[index].end).contains(&base));
    let nearest = owner.or_else(|| used().min_by_key(|&index| within.wrapping_sub(places[index].start)));
    let is_inside = |index: usize| places[index].start <= within && within.saturating_add(bytes) <= places[index].end;
    let problem = match nearest {
        Some(index) if is_inside(index) && rank >= cluster.blocks.len() => {
            format!("the shared memory of rank {rank}, in a cluster of {} blocks", cluster.blocks.len())
        }
        Some(index) if is_inside(index) && access.space == Space::Shared && rank != cluster.rank(thread) => {
            format!("the shared memory of rank {rank}, by an instruction that reaches only its own block's")
        }
        Some(index) => {
            let home = if rank < cluster.blocks.len() { rank } else { cluster.rank(thread) };
            let offset = address.wrapping_sub((home << RANK_SHIFT | places[index].start) as u32) as i32;
            return outside(access, bytes, offset.into(), &variable_name(cluster, index), places[index].len());
        }
        None => format!("shared address {address:#x}, in a block that has no shared memory"),
    };
    Error::new(Status::ILLEGAL_ADDRESS, format!("out of bounds: {} {problem}", verb(access, bytes)))
}

#[cold]
pub(crate) fn misaligned(cluster: &Cluster<'_>, access: Access, place: Place) -> Error {
    let (verb, at) = (verb(access, place.bytes), describe(cluster, place));
    let message = format!("misaligned address: {verb} {at} must be aligned to {} bytes", access.align);
    Error::new(Status::MISALIGNED_ADDRESS, message)
}

fn account(cluster: &Cluster<'_>, stamp: Stamp) -> String {
    let packing = cluster.launch.packing;
    let (site, by) = (packing.site(stamp), who(cluster, packing.cluster(stamp), packing.thread(stamp)));
    let name = cluster.launch.site(site).attr(PTX_OPCODE).unwrap_or(&cluster.launch.site(site).name);
    let instruction = if name.starts_with("sim.") { String::new() } else { format!(" (`{name}`)") };
    format!("{}{instruction} by {by}, at {}", kind(stamp), line(cluster, site))
}

fn pair(cluster: &Cluster<'_>, message: String, later: Stamp, earlier: Stamp, remedy: &str) -> Error {
    let error = Error::new(Status::DATA_RACE, message).with_note(account(cluster, later));
    let error = error.with_note(format!("earlier {}", account(cluster, earlier))).with_remedy(remedy);
    placed(cluster, cluster.launch.packing.site(later), error)
}

#[cold]
pub(crate) fn race(cluster: &Cluster<'_>, later: Stamp, earlier: Stamp, place: Place) -> Error {
    let packing = cluster.launch.packing;
    let block = |stamp: Stamp| (packing.cluster(stamp), packing.thread(stamp) / cluster.launch.block_threads);
    let is_bulk_store = earlier & (ASYNC | WRITE) == ASYNC | WRITE && matches!(place.home, Home::Global(_));
    let remedy = if is_bulk_store {
        "wait for the store's bulk group without `read`, and order this access after that wait"
    } else if later & earlier & ATOMIC != 0 {
        "give both atomics a scope that holds both threads, such as the device's"
    } else if block(later).0 != block(earlier).0 {
        "give each block its own part of the memory, or use atomics, with a fence before a flag is set and after it is seen"
    } else if earlier & ASYNC != 0 {
        "wait for the asynchronous operation first; a thread that does not wait itself needs a barrier after the wait"
    } else if block(later) != block(earlier) {
        "order the two with a cluster barrier or an mbarrier"
    } else {
        "put a barrier between the two"
    };
    let (at, first, second) = (describe(cluster, place), kind(earlier), kind(later));
    pair(
        cluster,
        format!("data race on {at}: nothing orders this {second} after an earlier {first}"),
        later,
        earlier,
        remedy,
    )
}

#[cold]
pub(crate) fn unfenced(cluster: &Cluster<'_>, later: Stamp, earlier: Stamp, place: Place) -> Error {
    let (at, first, second) = (describe(cluster, place), kind(earlier), kind(later));
    let message = format!("data race on {at}: no proxy fence orders this {second} after an earlier {first}");
    let space = if matches!(place.home, Home::Shared(_)) { "shared" } else { "global" };
    let remedy = format!(
        "put a `fence.proxy.async` for {space} memory after the earlier access and before its thread's barrier or \
         arrival, or between the wait for that and this instruction"
    );
    pair(cluster, message, later, earlier, &remedy)
}

#[cold]
pub(crate) fn uninitialized(cluster: &Cluster<'_>, actor: Actor<'_>, place: Place) -> Error {
    let space = if matches!(place.home, Home::Tensor(_)) { "tensor" } else { "shared" };
    let message = format!("read of uninitialised {space} memory: nothing has written {}", describe(cluster, place));
    blame(cluster, actor.thread, actor.site, Error::new(Status::UNINITIALIZED_READ, message))
}

/// A thread uses the shared memory of a block that may have exited.
#[cold]
pub(crate) fn outlived(cluster: &Cluster<'_>, thread: usize, site: u32, rank: usize) -> Error {
    let block = cluster.blocks[rank].index;
    let message = format!("data race: block {block:?} may exit before this use of its shared memory");
    let error = Error::new(Status::DATA_RACE, message).with_remedy("end the kernel with a cluster barrier");
    blame(cluster, thread, site, error)
}

#[cold]
pub(crate) fn too_early(cluster: &Cluster<'_>, rank: usize) -> Error {
    let block = cluster.blocks[rank].index;
    let message = format!("data race: block {block:?} may not have started when its shared memory is used");
    Error::new(Status::DATA_RACE, message).with_remedy("put a cluster barrier before the first such use")
}

/// Such as `threads 0-31, 64`.
fn list(threads: &[usize]) -> String {
    let runs = threads.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let mut runs: Vec<String> = runs.take(9).collect();
    if let Some(ninth) = runs.get_mut(8) {
        *ninth = "and more".into();
    }
    format!("{} {}", if threads.len() == 1 { "thread" } else { "threads" }, runs.join(", "))
}

fn stuck(cluster: &Cluster<'_>, message: &str) -> Error {
    let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for thread in &cluster.threads {
        let state = (!thread.exited).then_some(thread.stopped);
        groups.entry((usize::from(thread.block), state)).or_default().push(thread.linear.into());
    }
    let mut error = Error::new(Status::DEADLOCK, message);
    for (&(rank, state), threads) in groups.iter().take(LISTED) {
        let doing = state.map_or("exited".into(), |(site, wait)| {
            format!("at {}, waiting for {}", line(cluster, site), ops::describe_wait(cluster, rank, wait))
        });
        error = error.with_note(format!("block {:?}, {}: {doing}", cluster.blocks[rank].index, list(threads)));
    }
    if groups.len() > LISTED {
        error = error.with_note(format!("and {} more groups of threads", groups.len() - LISTED));
    }
    let site = cluster.threads.iter().find(|thread| !thread.exited).map_or(0, |thread| thread.stopped.0);
    placed(cluster, site, error)
}

#[cold]
pub(crate) fn deadlock(cluster: &Cluster<'_>) -> Error {
    stuck(cluster, "deadlock: threads wait for something that no thread is left to do")
}

#[cold]
pub(crate) fn endless_spin(cluster: &Cluster<'_>) -> Error {
    let error = stuck(cluster, "deadlock: threads spin on something that no running thread changes");
    let (resident, all) = (cluster.launch.resident, cluster.launch.clusters.count());
    let blocks = |clusters: usize| clusters * cluster.blocks.len();
    match resident < all {
        true => {
            error.with_note(format!("the GPU holds only {} of the {} blocks at once", blocks(resident), blocks(all)))
        }
        false => error,
    }
}
