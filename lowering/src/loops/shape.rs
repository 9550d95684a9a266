//! The blocks and the threads of a launch.

use super::Tried;
use super::accesses::Access;
use super::dependence::contiguity;
use super::nest::{is_mapped, is_parallel, level, reaches};
use super::polynomials::Polynomials;
use super::teams::can_share;
use crate::device::contract::suits_a_warp;
use crate::device::forall::{Level, mappings, ranges, unit_threads};
use crate::device::warp::WARP;
use crate::ir::{Block, Builder, Op, Value};

const MOST_THREADS: i64 = 1024;
pub(super) const MOST_BLOCKS: [i64; 3] = [i32::MAX as i64, 65535, 65535];

/// What runs one iteration of the outermost loop.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Thread,
    Block,
    /// What its mapping says.
    Mapped,
}

/// The most iterations of an outermost loop inside `outer` that the threads of one iteration of `root` should share.
fn widest_loop(root: Op, outer: Op, all: &Polynomials, is_trusted: bool) -> i64 {
    let ops = outer.regions().into_iter().flat_map(|region| region.blocks()).flat_map(Block::ops);
    // Such as that of a matrix product, or of the sums of columns.
    let is_best_alone = |op: Op| {
        let [own, across] = [op, root].map(|axes| contiguity(axes, op).into_iter().max());
        !op.results().is_empty() && across > Some(0) && across >= own
    };
    let width = |op: Op| match can_share(op, is_trusted) {
        true if is_best_alone(op) => 0,
        true => all.most_iterations(op).into_iter().map(|it| it.unwrap_or(128)).fold(1, i64::saturating_mul),
        false if level(op).is_some_and(|level| level != Level::Block) => 0,
        false => widest_loop(root, op, all, is_trusted),
    };
    ops.map(width).max().unwrap_or(0)
}

pub(super) fn choose(op: Op, is_trusted: bool) -> Tried<(Unit, [i64; 3])> {
    let (all, inside) = (Polynomials::default(), op.walk());
    let mapped: Vec<Op> = [op].into_iter().chain(inside.iter().copied()).filter(|&it| is_mapped(it)).collect();
    let needs_one_thread = Access::all_in(op).iter().any(|it| it.is_atomic() && !it.op.result(0).users().is_empty());
    let wanted = match widest_loop(op, op, &all, is_trusted) {
        _ if needs_one_thread => 1,
        width @ WARP.. => (width.min(256) as u64).next_power_of_two() as i64,
        _ if inside.iter().any(|&it| suits_a_warp(it)) => WARP,
        _ => 1,
    };
    let unit = if is_mapped(op) { Unit::Mapped } else { Unit::Block };
    if mapped.iter().any(|&it| level(it) != Some(Level::Block)) {
        return Ok((unit, mapped_threads(&mapped, &all)?));
    } else if wanted > 1 || is_mapped(op) {
        return Ok((unit, [wanted, 1, 1]));
    }
    // Long iterations go to more, smaller blocks, which fill the GPU sooner.
    let is_long = inside.iter().any(|&it| is_parallel(it) || matches!(it.name(), "scf.for" | "scf.while"));
    let most = all.most_iterations(op).into_iter().map(|it| it.unwrap_or(i64::MAX)).fold(1, i64::saturating_mul);
    let threads = if is_long { 128 } else { 256 };
    Ok((Unit::Thread, [(most.clamp(WARP, threads) as u64).next_power_of_two() as i64, 1, 1]))
}

/// A block that gives each iteration of these loops a unit of its own, as far as a block can.
fn mapped_threads(loops: &[Op], all: &Polynomials) -> Tried<[i64; 3]> {
    let (mut threads, mut in_line, mut widest) = ([1; 3], 1, 1);
    for &op in loops {
        let (axes, mask) = mappings(op).map_err(|error| error.diagnostics()[0].message.clone())?;
        let is_in_warp = op.ancestors().any(|outer| reaches(outer, Level::Warp));
        let mut product = 1;
        for (axis, count) in axes.into_iter().zip(all.most_iterations(op)) {
            let size = unit_threads(axis.level);
            let count =
                count.unwrap_or(if axis.position == 0 { (128 / size).max(4) } else { 2 }).clamp(1, MOST_THREADS);
            match axis.level {
                Level::Block | Level::Sequence => continue,
                // Each warp would run all of it.
                Level::Lane if !is_in_warp => return Ok([WARP, 1, 1]),
                _ if is_in_warp => continue,
                _ if axis.is_linear => {
                    product = (product * count).min(MOST_THREADS);
                    in_line = in_line.max(size * mask.map_or(product, |mask| 64 - i64::from(mask.leading_zeros())));
                }
                _ => {
                    threads[axis.position] =
                        threads[axis.position].max(count * if axis.position == 0 { size } else { 1 })
                }
            }
            widest = widest.max(size);
        }
    }
    let rows = threads[1] * threads[2];
    threads[0] = threads[0].max((in_line + rows - 1) / rows).min(MOST_THREADS);
    threads[0] = (threads[0] + widest - 1) / widest * widest;
    threads[1] = threads[1].min(MOST_THREADS / threads[0]);
    threads[2] = threads[2].min(MOST_THREADS / threads[0] / threads[1]).min(64);
    Ok(threads)
}

/// A block for each iteration of the loops that are mapped to blocks. `on_host` says whose bounds the host has.
pub(super) fn mapped_blocks(b: Builder<'_>, op: Op, on_host: impl Fn(Op) -> bool) -> [Value; 3] {
    let (mut blocks, all) = ([b.index(1); 3], Polynomials::default());
    for op in [op].into_iter().chain(op.walk()).filter(|&it| reaches(it, Level::Block)) {
        let Ok((axes, mask)) = mappings(op) else { continue };
        let counts: Vec<Value> = match on_host(op) {
            true => ranges(b, op).into_iter().map(|[.., count]| count).collect(),
            false => all.most_iterations(op).into_iter().map(|most| b.index(most.unwrap_or(1))).collect(),
        };
        let mut product = b.index(1);
        for (axis, count) in axes.into_iter().zip(counts).filter(|(axis, _)| axis.level == Level::Block) {
            product = b.binary("arith.muli", product, count);
            let (at, count) = if axis.is_linear { (0, product) } else { (axis.position, count) };
            blocks[at] = b.binary("arith.maxui", blocks[at], if mask.is_some() { b.index(64) } else { count });
        }
    }
    blocks
}
