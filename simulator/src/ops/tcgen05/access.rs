//! A warp's loads and stores of tensor memory.

use crate::ops::in_flight::Queue;
use crate::ops::warp::whole;
use crate::ops::{InFlight, Op, Run};
use crate::place::{Access, Space};
use crate::report::misuse;
use crate::shadow::ASYNC;

/// The lane and the column of a register, from the thread and the register's number.
type Position = fn(usize, usize) -> [usize; 2];

pub(super) fn model(op: Op<'_>, name: &str) -> Option<Run> {
    let loads = name.ends_with("ld");
    let queue: fn(&mut InFlight) -> &mut Queue =
        if loads { |in_flight| &mut in_flight.tensor.loads } else { |in_flight| &mut in_flight.tensor.stores };
    if name.starts_with("wait") {
        return whole(move |cluster, calls| {
            let Queue { slot, issued, .. } = *queue(cluster.in_flight(calls[0].thread));
            calls.iter().for_each(|call| cluster.learn(call.thread, slot, issued));
            Ok(())
        });
    }
    let (lanes, position): (usize, Position) = op.ptx_words().find_map(|shape| match shape {
        "32x32b" => Some((32, (|thread, register| [thread, register]) as Position)),
        "16x64b" => Some((16, |thread, register| [thread / 4 + thread % 2 * 8, thread / 2 % 2 + 2 * register])),
        "16x128b" => Some((16, |thread, register| [thread / 4 + register % 2 * 8, thread % 4 + register / 2 * 4])),
        "16x256b" => Some((16, |thread, register| {
            [thread / 4 + register / 2 % 2 * 8, thread % 4 * 2 + register % 2 + register / 4 * 8]
        })),
        "16x32bx2" => Some((16, |thread, register| [thread % 16, register])),
        _ => None,
    })?;
    // The upper half of the warp makes an access of its own, at an offset that follows the address.
    let halves = 1 + usize::from(op.has_ptx("16x32bx2"));
    let registers = if loads { op.0.results } else { op.group_words(halves) };
    // A packed register holds the low halves of two columns.
    let parts = 1 + usize::from(op.has_ptx("pack::16b") || op.has_ptx("unpack::16b"));
    let (columns, size) = (registers * parts * 32 / lanes / halves, 4 / parts);
    if op.has_ptx("red") || op.0.groups.len() != halves + usize::from(!loads) {
        return None;
    }
    let access =
        if loads { Access::read(Space::Shared, 1).copying() } else { Access::write(Space::Shared, 1) }.with(ASYNC);
    whole(move |cluster, calls| {
        let (first, address) = (calls[0], calls[0].u32(0));
        if calls.iter().any(|call| call.u32(0) != address) {
            return Err(misuse("all lanes must give the same address of tensor memory"));
        }
        let (own, lane) = (usize::from(cluster.threads[first.thread].linear) % 128, address as usize >> 16);
        if lane < own || lane + lanes > own + 32 {
            let last = own + 31;
            return Err(misuse(format!(
                "this warp reaches lanes {own} to {last} of tensor memory, and starts at {lane}"
            )));
        }
        cluster.synchronize(calls.iter().map(|call| call.thread));
        let end = cluster.enqueue(first.thread, queue, 1);
        let (actor, rank) = (cluster.issue(first, end), cluster.rank(first.thread));
        let mut rows = Vec::with_capacity(32);
        for (half, lane) in (0..halves).flat_map(|half| (0..lanes).map(move |lane| (half, lane))) {
            let offset = [lane, if half == 0 { 0 } else { first.u32(1) as usize }];
            rows.push(cluster.touch_tensor(actor, access, rank, address, offset, columns)?);
        }
        for (thread, call) in calls.iter().enumerate() {
            for register in 0..registers {
                let [lane, column] = position(thread, register);
                let row = rows[if halves == 2 { thread } else { lane }];
                let places = (0..parts).map(|part| (4 * (column * parts + part), 16 * part));
                if loads {
                    call.set(register, places.map(|(at, shift)| row.load(at, size) << shift).sum::<u64>());
                } else {
                    places.for_each(|(at, shift)| row.store(at, size, call.get(halves + register) >> shift));
                }
            }
        }
        Ok(())
    })
}
