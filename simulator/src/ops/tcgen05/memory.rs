//! A block's tensor memory: 128 lanes of 512 words, which are allocated by the column.

use std::collections::BTreeMap;

use mosaic_abi::{Error, Result, Status};

use crate::cluster::{Call, Cluster};
use crate::ops::warp::whole;
use crate::ops::{Op, Run};
use crate::place::{Access, Actor, Home, Place, Space};
use crate::report::{self, misuse};
use crate::shadow::{PAGE, SharedPage};

const LANES: usize = 128;
pub(crate) const COLUMNS: usize = 512;

#[derive(Default)]
pub(crate) struct TensorMemory {
    /// Both are empty until the first allocation.
    words: Vec<u32>,
    pub shadow: Vec<SharedPage>,
    /// By the first column, how many there are, and the thread and the site that asked for them.
    allocations: BTreeMap<usize, (usize, usize, u32)>,
    is_closed: bool,
}

impl Cluster<'_> {
    /// Checks and records an access to `count` words of one lane, `offset` lanes and columns from an address.
    pub(super) fn touch_tensor(
        &mut self,
        actor: Actor<'_>,
        access: Access,
        rank: usize,
        address: u32,
        offset: [usize; 2],
        count: usize,
    ) -> Result<Place> {
        let (lane, first) = ((address >> 16) as usize + offset[0], (address & 0xffff) as usize + offset[1]);
        let memory = &mut self.blocks[rank].tensor_memory;
        let reach = |end: usize, (&start, &(columns, ..)): (&usize, &(usize, usize, u32))| {
            if start <= end { end.max(start + columns) } else { end }
        };
        if lane >= LANES || memory.allocations.iter().fold(first, reach) < first + count.max(1) {
            let (verb, last) = (report::verb(access, 4 * count), (first + count).saturating_sub(1));
            let message = format!(
                "out of bounds: {verb} lane {lane}, columns {first} to {last} of tensor memory, which are not allocated"
            );
            return Err(Error::new(Status::ILLEGAL_ADDRESS, message));
        }
        let word = lane * COLUMNS + first;
        let host = memory.words.as_mut_ptr().wrapping_add(word).cast();
        let place = Place { home: Home::Tensor(rank), offset: 4 * word, bytes: 4 * count, host };
        self.record(actor, access, place).map(|()| place)
    }
}

pub(super) fn model(op: Op<'_>, name: &str) -> Option<Run> {
    let space = op.space(0);
    let run: fn(&mut Cluster<'_>, Call, Space) -> Result<()> = match (name, op.0.groups.len()) {
        ("alloc", 2) => allocate,
        ("dealloc", 2) => free,
        (_, 0) => |cluster, call, _| {
            let rank = cluster.rank(call.thread);
            cluster.blocks[rank].tensor_memory.is_closed = true;
            Ok(())
        },
        _ => return None,
    };
    whole(move |cluster, calls| {
        cluster.synchronize(calls.iter().map(|call| call.thread));
        run(cluster, calls[0], space)?;
        cluster.synchronize(calls.iter().map(|call| call.thread));
        Ok(())
    })
}

fn allocate(cluster: &mut Cluster<'_>, call: Call, space: Space) -> Result<()> {
    let (columns, rank) = (call.u32(1) as usize, cluster.rank(call.thread));
    let memory = &mut cluster.blocks[rank].tensor_memory;
    if !columns.is_power_of_two() || !(32..=COLUMNS).contains(&columns) {
        return Err(misuse(format!(
            "tensor memory comes in a power of two from 32 to 512 columns, and not in {columns}"
        )));
    }
    if memory.is_closed {
        return Err(misuse("the block has given up its right to allocate tensor memory"));
    }
    let is_free =
        |&first: &usize| memory.allocations.iter().all(|(&at, it)| at + it.0 <= first || first + columns <= at);
    let Some(first) = (0..=COLUMNS - columns).step_by(32).find(is_free) else {
        let message =
            format!("deadlock: this waits for {columns} columns of tensor memory, and the block holds the rest");
        return Err(Error::new(Status::DEADLOCK, message));
    };
    memory.allocations.insert(first, (columns, call.thread, call.site));
    memory.words.resize(LANES * COLUMNS, u32::MAX);
    memory.shadow.resize(4 * LANES * COLUMNS / PAGE, SharedPage::default());
    cluster.touch(cluster.actor(call.thread, call.site), Access::write(space, 4), call.get(0), 4)?.store(
        0,
        4,
        first as u64,
    );
    Ok(())
}

/// Another block may get the columns at once, so freeing them counts as a write.
fn free(cluster: &mut Cluster<'_>, call: Call, _: Space) -> Result<()> {
    let (first, columns, rank) = (call.u32(0) as usize, call.u32(1) as usize, cluster.rank(call.thread));
    if cluster.blocks[rank].tensor_memory.allocations.get(&first).is_none_or(|held| held.0 != columns) {
        return Err(misuse(format!("the block has not allocated {columns} columns of tensor memory at {first:#x}")));
    }
    let actor = cluster.actor(call.thread, call.site);
    for lane in 0..LANES {
        cluster.touch_tensor(actor, Access::write(Space::Shared, 1), rank, first as u32, [lane, 0], columns)?;
    }
    cluster.blocks[rank].tensor_memory.allocations.remove(&first);
    Ok(())
}

/// Fails if a block that has exited still holds tensor memory.
pub(in crate::ops) fn check_freed(cluster: &Cluster<'_>, rank: usize) -> Result<()> {
    cluster.blocks[rank].tensor_memory.allocations.values().next().map_or(Ok(()), |&(_, thread, site)| {
        let error = misuse("the block exits, and has not freed this tensor memory")
            .with_remedy("end it with `tcgen05.dealloc`");
        Err(report::blame(cluster, thread, site, error))
    })
}
