//! Lowers the `mosaic` dialect's tiles to per-thread code in the `scf`, `arith`, `llvm` and `nvvm` dialects.
//!
//! For each kernel: helpers are inlined, the ops are verified alone and together, layouts are inferred, and then every
//! tile becomes the scalars that one thread holds.

pub(crate) mod flow;
mod infer;
mod inline;
mod lower;
mod masks;
mod padding;
mod pending;
mod proxies;
pub(crate) mod ptx;
mod registers;
mod roles;
mod uniformity;

use mosaic_dialect::{Opcode, Role, Together};

use crate::Result;
use crate::describe::is_kernel;
use crate::device::effects::Callees;
use crate::device::regions;
use crate::dialect::{self, Scope, TileType, is_tile_op};
use crate::ir::{Attr, Op, Value};
use crate::unit::Unit;

/// What is known about a kernel's launch.
#[derive(Clone)]
struct Launch {
    block: Vec<i64>,
    warps: usize,
    cluster: [usize; 3],
}

impl Launch {
    fn of(kernel: Op) -> Result<Self> {
        let sizes = |name: &str| kernel.attr(name).or_else(|| kernel.attr(&format!("gpu.{name}"))).and_then(Attr::ints);
        let Some(block) = sizes("known_block_size") else {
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
        Ok(Self {
            block,
            warps: threads / 32,
            cluster: [0, 1, 2].map(|axis| cluster.get(axis).map_or(1, |&size| size as usize)),
        })
    }

    fn cluster_blocks(&self) -> usize {
        self.cluster.iter().product()
    }
}

/// The type of a value that is known to be a register tile.
fn tile_type(value: Value) -> TileType {
    TileType::of(value.ty()).expect("the verifier has accepted this tile")
}

fn int_attr(op: Op, name: &str) -> usize {
    op.attr(name).and_then(Attr::int).unwrap_or(0) as usize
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
                lower_kernel(unit, kernel, [module_index, kernel_index], &callees)?;
            }
        }
        inline::remove_helpers(module)?;
    }
    Ok(())
}

/// `position` is that of the kernel's module in the program, and of the kernel in it.
fn lower_kernel(unit: &mut Unit<'_>, kernel: Op, position: [usize; 2], callees: &Callees) -> Result<()> {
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
    let together = regions::marks(kernel).into_iter().filter(|&mark| uniformity.keeps_warps_whole(kernel, mark));
    together.for_each(|mark| mark.set_attr(regions::WHOLE_WARPS, unit.cx.attr("unit")));
    roles::check_whole_warpgroups(kernel, &launch, &uniformity)?;
    let registers = registers::Registers::follow(kernel, &launch, &uniformity, unit.arch)?;
    let doubtful = uniformity.check_operands(kernel)?;
    let real_shapes = padding::run(unit.cx, kernel, &launch);
    let plan = infer::Plan {
        doubtful,
        real_shapes,
        masks: masks::Masks::analyse(kernel),
        proxies: proxies::Proxies::find(kernel, callees),
        ..infer::infer(unit.cx, kernel, &launch)?
    };
    lower::kernel(unit, kernel, position, &launch, &plan, &registers)
}
