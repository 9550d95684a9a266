//! Instructions in which the lanes of a warp meet.

use mosaic_abi::Result;
use mosaic_abi::sim::Site;

use super::float::{Format, maximum, minimum};
use super::{Op, Run, waiting};
use crate::cluster::{Call, Cluster, Step, Wait};
use crate::report::misuse;

/// What a lane gets from one that takes no part. The ISA leaves it undefined.
const UNDEFINED: u32 = 0xdead_beef;

/// The lanes that have reached an instruction so far.
pub(crate) struct Gathering {
    site: u32,
    mask: u32,
    /// The lanes of the mask that exist and have not exited.
    expected: u32,
    arrived: u32,
}

/// The lanes that execute an instruction together.
#[derive(Clone, Copy)]
pub(super) struct Lanes {
    /// The thread that is lane 0.
    pub first: usize,
    pub mask: u32,
}

impl Lanes {
    pub fn lanes(self) -> impl Iterator<Item = usize> + Clone {
        (0..32).filter(move |lane| self.mask >> lane & 1 == 1)
    }

    pub fn threads(self) -> impl Iterator<Item = usize> + Clone {
        self.lanes().map(move |lane| self.first + lane)
    }

    pub fn calls(self, cluster: &Cluster<'_>) -> impl Iterator<Item = (usize, Call)> + Clone {
        self.lanes().map(move |lane| (lane, cluster.call_of(self.first + lane)))
    }

    /// Completes the instruction for all of them.
    pub fn finish(self, cluster: &mut Cluster<'_>) -> Step {
        self.threads().for_each(|thread| cluster.wake(thread));
        Step::Done
    }
}

/// Has a lane arrive, and gives the lanes once all of `mask` that still run are there. Lanes may meet from different
/// places in the code, at the same kind of instruction.
pub(super) fn gather(cluster: &mut Cluster<'_>, call: Call, mask: u32) -> Result<Option<Lanes>> {
    let (warp, key, launch) = (cluster.group_of(call.thread, 32), cluster.warp_key(call.thread), cluster.launch);
    let own = 1 << (call.thread - warp.start);
    if mask & own == 0 {
        return Err(misuse(format!("lane {} executes this, and is not in its mask {mask:#010x}", own.ilog2())));
    }
    cluster.threads[call.thread].extras().call = Some(call);
    if cluster.gatherings.len() <= key {
        cluster.gatherings.resize_with(key + 1, Vec::new);
    }
    let gatherings = &mut cluster.gatherings[key];
    let is_alike = |site: u32| {
        let (theirs, ours) = (launch.site(site), launch.site(call.site));
        let attrs = |site: &'_ Site| {
            site.attrs.iter().filter(|attr| !attr.name.starts_with("ptx.")).cloned().collect::<Vec<_>>()
        };
        let is_same_op = || theirs.name == ours.name && theirs.types == ours.types && theirs.results == ours.results;
        site == call.site || (is_same_op() && attrs(theirs) == attrs(ours))
    };
    let index = gatherings.iter().position(|other| other.mask == mask && is_alike(other.site)).unwrap_or_else(|| {
        let live = cluster.threads[warp.clone()].iter().rev().fold(0, |live, lane| live << 1 | u32::from(!lane.exited));
        gatherings.push(Gathering { site: call.site, mask, expected: mask & live, arrived: 0 });
        gatherings.len() - 1
    });
    gatherings[index].arrived |= own;
    let is_complete = gatherings[index].arrived == gatherings[index].expected;
    Ok(is_complete.then(|| Lanes { first: warp.start, mask: gatherings.swap_remove(index).arrived }))
}

#[inline]
pub(super) fn on_exit(cluster: &mut Cluster<'_>, thread: usize) {
    if cluster.gatherings.is_empty() {
        return;
    }
    let (key, lane) = (cluster.warp_key(thread), cluster.threads[thread].lane());
    for index in 0..cluster.gatherings.get(key).map_or(0, Vec::len) {
        let gathering = &mut cluster.gatherings[key][index];
        gathering.expected &= !(1 << lane);
        if gathering.arrived == gathering.expected && gathering.arrived != 0 {
            // One of those that wait arrives again, as the last.
            let last = gathering.arrived.ilog2();
            gathering.arrived &= !(1 << last);
            cluster.wake_to_retry(thread - lane + last as usize);
        }
    }
}

/// A model for the lanes of the mask in this word, or else for all that still run.
pub(super) fn among(
    mask: Option<usize>,
    run: impl Fn(&mut Cluster<'_>, Lanes) -> Result<()> + Send + Sync + 'static,
) -> Option<Run> {
    waiting(move |cluster, call| {
        let mask = mask.map_or(u32::MAX, |word| call.u32(word));
        let Some(lanes) = gather(cluster, call, mask)? else { return Ok(Step::Wait(Wait::Lanes(mask))) };
        run(cluster, lanes).map(|()| lanes.finish(cluster))
    })
}

/// A model that needs all 32 lanes. It gets their calls, in order.
pub(super) fn whole(run: impl Fn(&mut Cluster<'_>, &[Call; 32]) -> Result<()> + Send + Sync + 'static) -> Option<Run> {
    among(None, move |cluster, lanes| match lanes.mask {
        u32::MAX => run(cluster, &std::array::from_fn(|lane| cluster.call_of(lanes.first + lane))),
        mask => Err(misuse(format!("this instruction needs all 32 lanes of the warp, and has {mask:#010x}"))),
    })
}

/// A model that gives each lane a function of its own operand and of all the lanes' operands, which are in word `value`.
fn exchange(
    mask: usize,
    value: usize,
    result: impl Fn(Call, u64, &[(usize, u64)]) + Send + Sync + 'static,
) -> Option<Run> {
    among(Some(mask), move |cluster, lanes| {
        let values: Vec<(usize, u64)> = lanes.calls(cluster).map(|(lane, call)| (lane, call.get(value))).collect();
        lanes.calls(cluster).for_each(|(_, call)| result(call, call.get(value), &values));
        Ok(())
    })
}

fn lanes_with(value: u64, values: &[(usize, u64)]) -> u32 {
    values.iter().filter(|&&(_, other)| other == value).map(|&(lane, _)| 1 << lane).sum()
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    match (op.name(), op.case("kind")) {
        ("nvvm.shfl.sync", kind) => shuffle(kind),
        ("nvvm.vote.sync", "ballot") => exchange(0, 1, |call, _, all| call.set(0, lanes_with(1, all))),
        ("nvvm.vote.sync", "any") => exchange(0, 1, |call, _, all| call.set(0, lanes_with(1, all) != 0)),
        ("nvvm.vote.sync", "all") => exchange(0, 1, |call, _, all| call.set(0, lanes_with(0, all) == 0)),
        ("nvvm.vote.sync", "uni") => exchange(0, 1, |call, own, all| call.set(0, lanes_with(own ^ 1, all) == 0)),
        ("nvvm.match.sync", "any") => exchange(0, 1, |call, own, all| call.set(0, lanes_with(own, all))),
        ("nvvm.match.sync", "all") => exchange(0, 1, |call, own, all| {
            let same = all.iter().all(|&(_, other)| other == own);
            call.set(0, if same { lanes_with(own, all) } else { 0 });
            call.set(1, same);
        }),
        ("nvvm.redux.sync", kind @ ("fmin" | "fmax")) => {
            let (choose, is_absolute, keeps_nan) =
                (if kind == "fmin" { minimum } else { maximum }, op.flag("abs"), op.flag("nan"));
            exchange(1, 0, move |call, _, all| {
                let values =
                    all.iter().map(|it| Format::F32.decode(it.1)).map(|it| if is_absolute { it.abs() } else { it });
                let is_nan = keeps_nan && values.clone().any(f64::is_nan);
                call.set(0, Format::F32.encode(if is_nan { f64::NAN } else { values.fold(f64::NAN, choose) }))
            })
        }
        ("nvvm.redux.sync", kind) => {
            let combine: fn(u32, u32) -> u32 = match kind {
                "add" => u32::wrapping_add,
                "and" => |a, b| a & b,
                "or" => |a, b| a | b,
                "xor" => |a, b| a ^ b,
                "min" => |a, b| (a as i32).min(b as i32) as u32,
                "max" => |a, b| (a as i32).max(b as i32) as u32,
                "umin" => u32::min,
                "umax" => u32::max,
                _ => return None,
            };
            exchange(1, 0, move |call, _, all| {
                call.set(0, all.iter().map(|it| it.1 as u32).reduce(combine).unwrap_or(0))
            })
        }
        ("nvvm.elect.sync", _) => among(op.group(0), |cluster, lanes| {
            for (lane, call) in lanes.calls(cluster) {
                call.set(0, lane as u32 == lanes.mask.trailing_zeros());
                call.set(1, lanes.mask.trailing_zeros());
            }
            Ok(())
        }),
        ("nvvm.bar.warp.sync" | "llvm.nvvm.bar.warp.sync", _) => among(Some(0), |cluster, lanes| {
            cluster.synchronize(lanes.threads());
            Ok(())
        }),
        ("llvm.nvvm.activemask", _) => waiting(|cluster, call| {
            cluster.converging.push(call);
            Ok(Step::Wait(Wait::Lanes(u32::MAX)))
        }),
        _ => None,
    }
}

/// Answers `activemask` once no lane can run. In each warp the lanes that stand earliest in the code go first, so that
/// they catch up with the others, as they would on a GPU.
pub(crate) fn converge(cluster: &mut Cluster<'_>) {
    let mut calls = std::mem::take(&mut cluster.converging);
    calls.sort_by_key(|call| (cluster.warp_key(call.thread), call.site, call.thread));
    while let Some(&first) = calls.first() {
        let warp = cluster.group_of(first.thread, 32);
        let count = calls.partition_point(|call| warp.contains(&call.thread));
        let (active, ahead): (Vec<Call>, Vec<Call>) = calls.drain(..count).partition(|call| call.site == first.site);
        let mask = active.iter().map(|call| 1u32 << (call.thread - warp.start)).sum();
        active.iter().for_each(|call| call.set(0, mask));
        Lanes { first: warp.start, mask }.finish(cluster);
        cluster.converging.extend(ahead);
    }
}

fn shuffle(kind: &str) -> Option<Run> {
    // From the lane, the operand, and the first lane of its segment with the mask of the bits that choose a segment.
    let source: fn(i32, i32, i32, i32) -> i32 = match kind {
        "up" => |lane, by, _, _| lane - by,
        "down" => |lane, by, _, _| lane + by,
        "bfly" => |lane, by, _, _| lane ^ by,
        "idx" => |_, by, first, segments| first | by & !segments,
        _ => return None,
    };
    let goes_up = kind == "up";
    among(Some(0), move |cluster, lanes| {
        let mut values = [UNDEFINED; 32];
        lanes.calls(cluster).for_each(|(lane, call)| values[lane] = call.u32(1));
        for (lane, call) in lanes.calls(cluster) {
            let (lane, by, limits) = (lane as i32, call.u32(2) as i32 & 31, call.u32(3) as i32);
            let segments = limits >> 8 & 31;
            let bound = lane & segments | limits & 31 & !segments;
            let from = source(lane, by, lane & segments, segments);
            let is_valid = if goes_up { from >= bound } else { from <= bound };
            call.set(0, values[if is_valid { from } else { lane } as usize]);
            call.set(1, is_valid);
        }
        Ok(())
    })
}
