//! Turns `mosaic.dot`, and the loads that feed it, into the explicit ops that an expert would write.
//!
//! 1. [`expand`] leaves only the dots that one run of instructions can do.
//! 2. [`rotate`] schedules: it moves a loop's last dot into the next round, beside the first.
//! 3. [`operands`] chooses each operand's memory: registers, a buffer, or a [ring](rings) that is loaded [`ahead`],
//!    perhaps for a whole [`cluster`].
//! 4. [`split`] adds producer warps, which run the [slice] of the kernel that leads to those loads. They get the
//!    registers that [`occupancy`] leaves them.
//! 5. [`waits`] starts the MMAs, and places the waits and the releases as late and as early as they can be.
//! 6. [`stores`] sends results out through TMA, and [`depth`] gives the rings the shared memory that is left,
//!    after [`reuse`].

mod ahead;
mod build;
mod carry;
mod cluster;
mod depth;
mod expand;
mod occupancy;
mod operands;
mod reuse;
mod rings;
mod rotate;
mod slice;
mod split;
mod stores;
mod waits;

use mosaic_dialect::Opcode;

pub(super) use self::build::Order;
use self::operands::Operands;
use self::rings::Rings;
use self::slice::Slicer;
use super::{Launch, check_kernel, inline};
use crate::device::effects::Callees;
use crate::ir::{Attr, Op};
use crate::unit::Unit;
use crate::{Diagnostic, Result, Severity, dialect, variants};

/// Marks an `mma` that may leave warps with copies of each other's rows.
pub(super) const FROM_DOT: &str = "mosaic.from_dot";
/// Numbers a `shared_stage` by its tile, since tiles that do not live together share an allocation.
pub(super) const TENANT: &str = "mosaic.tenant";
/// A kernel's attribute: the depth of the rings of its innermost loops.
const STAGES: &str = "mosaic.stages";
const MOST_STAGES: i64 = 64;

/// Whether an accumulator with so many rows gives each of these warps its own, as `wgmma` needs.
pub(super) fn fills_warpgroups(rows: usize, warps: usize) -> bool {
    warps.is_multiple_of(4) && rows.is_multiple_of(16 * warps)
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    if dots(root).is_empty() { Ok(()) } else { super::for_each_kernel(unit, root, pipeline) }
}

fn dots(op: Op) -> Vec<Op> {
    op.walk_named(Opcode::Dot.name())
}

/// The same, or the `mma`s that they have become.
fn products(op: Op) -> Vec<Op> {
    op.walk().into_iter().filter(|op| op.is(Opcode::Dot) || op.is_mma()).collect()
}

fn remark(unit: &Unit<'_>, op: Op, message: String) {
    let note = Diagnostic::new(Severity::Note, op.loc().position(), message);
    let diagnostics = &mut unit.trace.records().diagnostics;
    if !diagnostics.iter().any(|known| (&known.location, &known.message) == (&note.location, &note.message)) {
        diagnostics.push(note);
    }
}

fn pipeline(unit: &mut Unit<'_>, kernel: Op, position: [usize; 2], callees: &Callees) -> Result<()> {
    if dots(kernel).is_empty() {
        return Ok(());
    }
    let stages = kernel.attr(STAGES).map(|attr| Attr::int(attr).filter(|count| (0..=MOST_STAGES).contains(count)));
    let refusal = || kernel.invalid(format!("a pipeline has 0 to {MOST_STAGES} stages"));
    let stages = stages.map(|count| count.map(|count| count as usize).ok_or_else(refusal)).transpose()?;
    if dots(kernel).iter().any(|dot| dot.ancestors().any(super::flow::is_loop)) {
        kernel.walk_named(Opcode::Load.name()).into_iter().try_for_each(|load| dialect::verify(unit.cx, load))?;
        variants::transpose_params(unit, kernel, position);
    }
    if stages.is_some() {
        return rewrite(unit, kernel, callees, stages, (stages == Some(0)).then_some("`stages` is 0")).map(drop);
    }
    // Only the finished kernel shows how much shared memory it takes, so one that takes too much starts again with less.
    let (mut kernel, remarks) = (kernel, unit.trace.records().diagnostics.len());
    for stages in [None, Some(1)] {
        let untouched = kernel.duplicate();
        if rewrite(unit, kernel, callees, stages, None)? {
            untouched.erase();
            return Ok(());
        }
        unit.trace.records().diagnostics.truncate(remarks);
        unit.cx.before(kernel).insert(untouched);
        std::mem::replace(&mut kernel, untouched).erase();
    }
    rewrite(unit, kernel, callees, Some(0), Some("shared memory has no room for one stage of each load")).map(drop)
}

/// Says whether the rings fit shared memory. With an `obstacle` there are none.
fn rewrite(
    unit: &Unit<'_>,
    kernel: Op,
    callees: &Callees,
    stages: Option<usize>,
    obstacle: Option<&str>,
) -> Result<bool> {
    let (cx, (mut launch, uniformity)) = (unit.cx, check_kernel(unit, kernel)?);
    uniformity.check_operands(kernel)?;
    let obstacle = obstacle.map(String::from).or_else(|| split::obstacle(unit, kernel, &launch));

    let has_syncs = kernel.walk().iter().any(|op| op.is(Opcode::Sync) || op.name() == "gpu.barrier");
    if obstacle.is_none() && dots(kernel).into_iter().any(ahead::is_in_main_loop) {
        launch.resident = occupancy::resident(kernel, &launch);
    }
    expand::run(unit, kernel, &launch);
    if obstacle.is_none() && stages != Some(1) {
        rotate::run(unit, kernel, &launch, callees);
    }
    inline::remove_dead_tiles(kernel);
    let mut slicer = Slicer::new(kernel, callees);
    let mut operands = Operands::choose(unit, kernel, &launch, &mut slicer, obstacle.as_deref());
    let mut rings = Rings::new(unit, kernel, &launch, &operands.loads, &slicer);
    let is_split = !operands.loads.is_empty();
    if is_split {
        split::run(unit, kernel, &launch, slicer, &rings);
    }
    operands.make_buffers(cx, kernel, &launch);
    waits::place(cx, kernel, &operands, &mut rings, stages != Some(1));
    if is_split {
        stores::run(unit, kernel, &launch, callees, has_syncs);
    }
    rings.counters().for_each(|counter| carry::promote(cx, counter));
    inline::remove_dead_tiles(kernel);
    let Some(roles) = kernel.children_named("scf.if").pop().filter(|_| is_split) else { return Ok(true) };
    let mut whole = Launch::of(kernel)?;
    let fits;
    (whole.resident, fits) = depth::choose(unit, kernel, &whole, &rings, stages, launch.resident)?;
    occupancy::apply(unit, kernel, &whole, roles);
    Ok(fits)
}
