//! Lowers the `mosaic` dialect's tiles to per-thread code in the `scf`, `arith`, `llvm` and `nvvm` dialects.
//!
//! For each kernel: helpers are inlined, the ops are verified alone and together, layouts are inferred, and then every
//! tile becomes the scalars that one thread holds.

mod accumulators;
pub(crate) mod flow;
mod infer;
pub(crate) mod inline;
pub(crate) mod integers;
mod lower;
mod masks;
mod padding;
mod pending;
pub(crate) mod pipeline;
mod proxies;
pub(crate) mod ptx;
mod registers;
mod roles;
mod steady;
mod tensor_memory;
mod uniformity;
mod updates;

use mosaic_dialect::{Feature, Opcode, Role, Together};

use crate::Result;
use crate::describe::is_kernel;
use crate::device::effects::Callees;
use crate::device::regions;
use crate::dialect::{self, Scope, TileType, is_tile_op};
use crate::ir::{Attr, Op, Value};
use crate::unit::Unit;

/// A kernel's attribute: how many warps each block gets after those that a launch asks for. They are no part of the scope `block`.
const ANY_CLUSTER: &str = "mosaic.any_cluster";
/// Marks a kernel, and then its ops, whose addresses LLVM must not work out ahead of a loop.
const REMATERIALIZES: &str = "mosaic.rematerializes";
const PRODUCER_WARPS: &str = "mosaic.producer_warps";

/// A kernel's attribute: it shares its work out among however many blocks it has along x.
pub(crate) const PERSISTENT: &str = "mosaic.persistent";

/// The attribute of a kernel from the linalg front end. That has checked its indices, and its views are likely to be aligned.
pub(crate) const GENERATED: &str = "mosaic.generated";
/// The attribute of an access whose 16-byte pieces are all aligned, and each wholly inside its memref or wholly outside.
pub(crate) const ALIGNED: &str = "mosaic.aligned";
/// The `loop_annotation` of a loop that is not to be unrolled.
pub(crate) const ROLLED: &str = "#llvm.loop_annotation<unroll = <disable = true>>";

/// What is known about a kernel's launch.
#[derive(Clone)]
struct Launch {
    /// With the producer warps.
    block: Vec<i64>,
    /// Those of the scope `block`.
    warps: usize,
    /// With the producer warps, which follow them.
    all_warps: usize,
    /// How many blocks an SM must hold.
    resident: usize,
    cluster: [usize; 3],
    /// Whether each launch chooses the cluster instead.
    has_any_cluster: bool,
}

impl Launch {
    fn of(kernel: Op) -> Result<Self> {
        let sizes = |name: &str| kernel.attr(name).or_else(|| kernel.attr(&format!("gpu.{name}"))).and_then(Attr::ints);
        let Some(mut block) = sizes("known_block_size") else {
            let error =
                kernel.invalid(format!("`@{}` uses tiles, so its block size must be a constant", kernel.symbol()));
            return Err(
                error.with_help("give it `known_block_size = array<i32: 128, 1, 1>`, or launch it with constant sizes")
            );
        };
        let threads = block.iter().product::<i64>() as usize;
        if !threads.is_multiple_of(32) {
            return Err(kernel.invalid(format!(
                "`@{}` uses tiles, so its block must be whole warps, not {threads} threads",
                kernel.symbol()
            )));
        }
        let cluster = sizes("known_cluster_size").unwrap_or_default();
        let has_any_cluster = kernel.has_attr(ANY_CLUSTER);
        if has_any_cluster {
            check_any_cluster(kernel, !cluster.is_empty())?;
        }
        let producers = int_attr(kernel, PRODUCER_WARPS);
        if producers > 0
            && (block[0] as usize != threads || producers > (threads / 32).min(32 - threads.min(1024) / 32))
        {
            let rule =
                "it follows a block that has only an x axis and as many warps or more, and 32 warps are the most";
            return Err(kernel.invalid(format!("`{PRODUCER_WARPS}` cannot be {producers}: {rule}")));
        }
        block[0] += 32 * producers as i64;
        Ok(Self {
            block,
            warps: threads / 32,
            all_warps: threads / 32 + producers,
            resident: int_attr(kernel, "nvvm.minctasm").max(1),
            cluster: [0, 1, 2].map(|axis| cluster.get(axis).map_or(1, |&size| size as usize)),
            has_any_cluster,
        })
    }

    fn may_have_peers(&self) -> bool {
        self.has_any_cluster || self.cluster_blocks() > 1
    }

    fn cluster_blocks(&self) -> usize {
        self.cluster.iter().product()
    }
}

/// Whether the op involves every block of the cluster, or its pair.
fn is_cluster_wide(op: Op) -> bool {
    ["cluster", "multicast", "pair"].iter().any(|name| op.has_attr(name))
}

fn check_any_cluster(kernel: Op, is_declared: bool) -> Result<()> {
    let needs_size = |op: &Op| is_cluster_wide(*op) || op.is(Opcode::Gather) || op.is(Opcode::NextBlock);
    match kernel.walk().into_iter().find(needs_size) {
        Some(op) => {
            Err(op.invalid(format!("`{}` must know the cluster's size, and the launch chooses that", op.name())))
        }
        None if is_declared => Err(kernel.invalid(format!("it has both `{ANY_CLUSTER}` and `known_cluster_size`"))),
        None => Ok(()),
    }
}

/// The type of a value that is known to be a register tile.
fn tile_type(value: Value) -> TileType {
    TileType::of(value.ty()).expect("the verifier has accepted this tile")
}

fn int_attr(op: Op, name: &str) -> usize {
    op.attr(name).and_then(Attr::int).unwrap_or(0) as usize
}

/// The axis along which an op runs: that of the columns, unless it names one.
fn axis_of(op: Op) -> usize {
    if op.has_attr("axis") { int_attr(op, "axis") } else { 1 }
}

/// A position or a shape, with another value along `axis`.
fn with(mut at: [usize; 2], axis: usize, value: usize) -> [usize; 2] {
    at[axis] = value;
    at
}

fn is_elementwise(op: Op) -> bool {
    matches!(op.dialect(), "arith" | "math" | "ub")
        && op.results().first().is_some_and(|result| result.ty().is_tensor())
}

/// The allocation or the memref that a shared tile or a memref is a view of.
fn memory_of(view: Value) -> Value {
    let is_memory =
        |value: &Value| value.ty().is_memref() || value.ty().is_unranked_memref() || value.ty().dialect() == "mosaic";
    let source = |view: &Value| {
        let op =
            view.definer().filter(|op| matches!(op.dialect(), "memref" | "mosaic") && op.name() != "memref.load")?;
        op.operands().first().copied().filter(is_memory)
    };
    std::iter::successors(Some(view), source).last().unwrap_or(view)
}

/// Whether a scalar or all of a tile is the constant zero.
fn is_zero(tile: Value) -> bool {
    tile.definer().is_some_and(|op| match op.name() {
        _ if op.is(Opcode::Splat) => is_zero(op.the(Role::Value)),
        "arith.constant" => op.attr("value").is_some_and(|value| value.splat().unwrap_or(value).is_zero()),
        _ => false,
    })
}

/// The threads that must reach `op` together, if it matters.
fn scope_of(op: Op) -> Option<Scope> {
    let of_tile = || {
        op.operands().into_iter().chain(op.results()).find_map(|value| TileType::of(value.ty())).map(|tile| tile.scope)
    };
    // A tile that leaves a region is one value for its whole scope.
    if matches!(op.name(), "scf.yield" | "scf.condition") {
        return op.operands().into_iter().filter_map(|value| TileType::of(value.ty())).map(|tile| tile.scope).max();
    }
    match op.definition()?.together {
        Together::Tile => of_tile(),
        Together::AtLeast(scope) => of_tile().max(Some(scope)),
        Together::Named => Some(op.named_scope()),
    }
}

fn holds_tiles(op: Op) -> bool {
    op.walk().into_iter().any(is_tile_op)
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    for_each_kernel(unit, root, lower_kernel)
}

/// Inlines the helpers that use tiles, and visits the kernels that do. Each comes with the position of its module in the
/// program, and its own in that.
fn for_each_kernel(
    unit: &mut Unit<'_>,
    root: Op,
    visit: fn(&mut Unit<'_>, Op, [usize; 2], &Callees) -> Result<()>,
) -> Result<()> {
    if holds_tiles(root) && root.walk().iter().any(|op| op.dialect() == "affine") {
        unit.cx.run_passes(root, "lower-affine")?;
    }
    for (module_index, module) in root.children_named("gpu.module").into_iter().enumerate() {
        if !holds_tiles(module) {
            continue;
        }
        inline::helpers(unit.cx, module)?;
        let callees = Callees::new(&[module]);
        for (kernel_index, kernel) in module.children().into_iter().filter(|&op| is_kernel(op)).enumerate() {
            if holds_tiles(kernel) {
                visit(unit, kernel, [module_index, kernel_index], &callees)?;
            }
        }
        inline::remove_helpers(module)?;
    }
    Ok(())
}

/// Checks a kernel's ops, alone and together, and removes those that are dead.
fn check_kernel(unit: &Unit<'_>, kernel: Op) -> Result<(Launch, uniformity::Uniformity)> {
    let launch = Launch::of(kernel)?;
    dialect::verify(unit.cx, kernel)?;
    for op in kernel.walk() {
        dialect::verify(unit.cx, op)?;
        flow::check_supported(op)?;
    }
    flow::check_kernel(kernel)?;
    pending::check(kernel)?;
    inline::remove_dead_tiles(kernel);
    let uniformity = uniformity::Uniformity::analyse(kernel, &launch);
    uniformity.check_scopes(kernel)?;
    Ok((launch, uniformity))
}

fn lower_kernel(unit: &mut Unit<'_>, kernel: Op, position: [usize; 2], callees: &Callees) -> Result<()> {
    let (launch, mut uniformity) = check_kernel(unit, kernel)?;
    if unit.has(Feature::Wgmma) && pending::wait_before_merges(unit.cx, kernel) {
        uniformity = uniformity::Uniformity::analyse(kernel, &launch);
    }
    inline::delay_casts(unit.cx, kernel);
    crate::variants::assume_alignment(unit, kernel, position);
    if steady::is_steady(kernel) {
        unit.steady_kernels.insert(position);
    }
    let together = regions::marks(kernel).into_iter().filter(|&mark| uniformity.keeps_warps_whole(kernel, mark));
    together.for_each(|mark| mark.set_attr(regions::WHOLE_WARPS, unit.cx.attr("unit")));
    roles::check_whole_warpgroups(kernel, &launch, &uniformity)?;
    let registers = registers::Registers::follow(kernel, &launch, &uniformity, unit.arch)?;
    let doubtful = uniformity.check_operands(kernel)?;
    let real_shapes = padding::run(unit.cx, kernel, &launch);
    let meet = |one: Op, other: Op| {
        let runs_both = |thread| [one, other].iter().all(|&op| uniformity::may_reach(op, thread, &uniformity));
        (0..32 * launch.all_warps).step_by(32).any(runs_both)
    };
    let plan = infer::Plan {
        doubtful,
        real_shapes,
        updated: updates::find(kernel, meet),
        masks: masks::Masks::analyse(kernel),
        proxies: proxies::Proxies::find(kernel, callees, meet),
        ..infer::infer(unit, kernel, &launch)?
    };
    lower::kernel(unit, kernel, position, &launch, &plan, &registers)?;
    if kernel.has_attr(PERSISTENT) {
        unit.modules[position[0]].kernels[position[1]].persistent_blocks = launch.resident;
    }
    if launch.all_warps > launch.warps {
        unit.modules[position[0]].kernels[position[1]].producer_threads = 32 * (launch.all_warps - launch.warps);
        let whole = unit.cx.i32_array_attr(&[32 * launch.all_warps as i32, 1, 1]);
        let names = ["known_block_size", "gpu.known_block_size", "nvvm.reqntid", "nvvm.maxntid"];
        names.into_iter().filter(|name| kernel.has_attr(name)).for_each(|name| kernel.set_attr(name, whole));
    }
    Ok(())
}
