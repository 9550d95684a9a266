//! The levels of a launch, from a thread up to the grid.

use mosaic_dialect::Opcode;

use crate::ir::{Op, Type};
use crate::{Int, IntoVal, Number, Region, Scalar, Scope, Shape, Val};

#[track_caller]
fn along(op: &str, axis: &str) -> Val<usize> {
    Val::of_index(Op::trusted(op).attribute("dimension", format!("#gpu<dim {axis}>")))
}

/// Defines a function for the x axis, and one for all three.
macro_rules! coordinates {
    ($($x:ident $xyz:ident $doc:literal |$axis:ident| $body:expr;)*) => {$(
        #[doc = concat!($doc, ", along x.")]
        #[track_caller]
        pub fn $x() -> Val<usize> {
            let $axis = "x";
            $body
        }

        #[doc = concat!($doc, ", along x, y and z.")]
        #[track_caller]
        pub fn $xyz() -> [Val<usize>; 3] {
            [{ let $axis = "x"; $body }, { let $axis = "y"; $body }, { let $axis = "z"; $body }]
        }
    )*};
}

/// Defines the reductions of one level.
macro_rules! reductions {
    ($op:block $level:literal) => {
        reductions! {
            $op $level
            sum "sum" ["add", "add", "add"];
            min "minimum" ["minsi", "minui", "minnumf"];
            max "maximum" ["maxsi", "maxui", "maxnumf"];
        }
    };
    ($op:block $level:literal $($name:ident $what:literal $kinds:tt;)+) => {$(
        #[doc = concat!("The ", $what, " of `value` over the ", $level, ". All its threads call this, and get it.")]
        #[track_caller]
        pub fn $name<T: Number>(value: impl IntoVal<T>) -> Val<T> {
            let kind = format!("#gpu<all_reduce_op {}>", Val::<T>::by_kind($kinds));
            Val::of($op.operand(value.into_val()).attribute("op", kind).attribute("uniform", ""))
        }
    )+};
}

/// Defines the shapes of one level's tiles.
macro_rules! tiles {
    ($scope:ident $holder:literal) => {
        #[doc = concat!("The shape of a tile with these rows and columns, which ", $holder, ".")]
        pub const fn tile(sizes: [usize; 2]) -> Shape {
            Scope::$scope.tile(sizes)
        }
    };
}

/// The thread that runs the code.
pub mod thread {
    use super::*;

    coordinates! {
        index index_xyz "The thread's index in its block" |axis| along("gpu.thread_id", axis);
        global_index global_index_xyz "The thread's index in the grid" |axis| {
            along("gpu.block_id", axis) * along("gpu.block_dim", axis) + along("gpu.thread_id", axis)
        };
    }

    /// Has each of the kernel's tile loads, stores and layout conversions work out its addresses where it stands. Otherwise
    /// they are worked out ahead of the loops around it, and take registers throughout.
    #[track_caller]
    pub fn rematerialize_addresses() {
        // SAFETY: it changes no result.
        unsafe { crate::ir::kernel_attribute("mosaic.rematerializes", "true") }
    }
}

/// The 32 threads that run together. All of them must make each call that exchanges values.
pub mod warp {
    use super::*;

    /// The number of threads in a warp.
    pub const SIZE: usize = 32;

    /// The thread's index in its warp.
    #[track_caller]
    pub fn lane() -> Val<usize> {
        Val::of_index(Op::trusted("gpu.lane_id"))
    }

    /// The warp's index in its block.
    #[track_caller]
    pub fn index() -> Val<usize> {
        Val::of_index(Op::trusted("gpu.subgroup_id"))
    }

    #[track_caller]
    fn all_lanes() -> Val<u32> {
        Val::constant(u32::MAX)
    }

    /// Waits for the warp's threads, and makes their earlier writes visible to each other.
    #[track_caller]
    pub fn sync() {
        Op::trusted("nvvm.bar.warp.sync").operand(all_lanes()).record();
    }

    macro_rules! shuffles {
        ($($name:ident $mode:literal $operand:ident $doc:literal;)*) => {$(
            #[doc = concat!("The `value` of ", $doc, ". `", stringify!($operand), "` is taken modulo 32.")]
            #[track_caller]
            pub fn $name<T: Scalar>(value: impl IntoVal<T>, $operand: impl IntoVal<usize>) -> Val<T> {
                shuffled(value.into_val(), $mode, $operand.into_val())
            }
        )*};
    }

    shuffles! {
        shuffle "idx" lane "the thread in `lane`";
        shuffle_xor "xor" mask "the thread whose lane differs in the bits of `mask`";
        shuffle_up "up" distance "the thread `distance` lanes below, or this thread's if there is none";
        shuffle_down "down" distance "the thread `distance` lanes above, or this thread's if there is none";
    }

    #[track_caller]
    fn shuffled<T: Scalar>(value: Val<T>, mode: &str, operand: Val<usize>) -> Val<T> {
        let operands = [operand.cast::<u32>() % SIZE as u32, Val::constant(SIZE as u32)];
        let op = Op::trusted("gpu.shuffle").operand(value).operands(operands);
        let results =
            op.attribute("mode", format!("#gpu<shuffle_mode {mode}>")).results([T::KIND.into(), Type::new("i1")]);
        let (received, is_valid) = (Val::<T>::wrap(results[0]), Val::<bool>::wrap(results[1]));
        if matches!(mode, "up" | "down") { is_valid.select(received, value) } else { received }
    }

    #[track_caller]
    fn vote<T: Scalar>(kind: &str, condition: Val<bool>) -> Val<T> {
        let op = Op::trusted("nvvm.vote.sync").operand(all_lanes()).operand(condition);
        Val::of(op.attribute("kind", format!("#nvvm<vote_sync_kind {kind}>")))
    }

    /// A bit for each lane, set where `condition` holds.
    #[track_caller]
    pub fn ballot(condition: impl IntoVal<bool>) -> Val<u32> {
        vote("ballot", condition.into_val())
    }

    /// Whether `condition` holds in any lane.
    #[track_caller]
    pub fn any(condition: impl IntoVal<bool>) -> Val<bool> {
        vote("any", condition.into_val())
    }

    /// Whether `condition` holds in every lane.
    #[track_caller]
    pub fn all(condition: impl IntoVal<bool>) -> Val<bool> {
        vote("all", condition.into_val())
    }

    /// A bit for each lane whose `value` equals this thread's. Its own is always set.
    #[track_caller]
    pub fn match_any<T: Int>(value: impl IntoVal<T>) -> Val<u32> {
        let value = value.into_val();
        let value = if size_of::<T>() < 4 { value.cast::<u32>().value } else { value.value };
        let op = Op::trusted("nvvm.match.sync").operand(all_lanes()).operand(value);
        Val::of(op.attribute("kind", "#nvvm<match_sync_kind any>"))
    }

    reductions!({ Op::trusted("gpu.subgroup_reduce") } "warp");
    /// Begins a region that each warp times, as its first thread passes through it.
    #[track_caller]
    pub fn region(name: &str) -> Region {
        Region::begin(name, false)
    }

    tiles!(Warp "each warp holds by itself");
}

/// Four adjacent warps, which multiply matrices together and have one budget of registers.
///
/// A role is a run-time `if` on [`warpgroup::index`] or [`warp::index`].
pub mod warpgroup {
    use super::*;

    /// The number of threads in a warpgroup.
    pub const SIZE: usize = 128;

    /// The warpgroup's index in its block.
    #[track_caller]
    pub fn index() -> Val<usize> {
        warp::index() / (SIZE / warp::SIZE)
    }

    /// Waits for the warpgroup's threads, and makes their earlier writes visible to each other. All must call it.
    #[track_caller]
    pub fn sync() {
        Scope::Warpgroup.sync();
    }

    /// Gives each of its threads `count` registers from here on: 24 to 256, in steps of 8. To gain some it waits until
    /// other warpgroups have given them up. It has an effect only on sm_90a.
    #[track_caller]
    pub fn set_registers(count: usize) {
        Op::trusted(Opcode::SetRegisters).attribute("count", count).record();
    }

    /// Begins a region that each warpgroup times, as its first thread passes through it.
    #[track_caller]
    pub fn region(name: &str) -> Region {
        Region::begin(name, true)
    }

    tiles!(Warpgroup "each warpgroup holds by itself");
}

/// The threads that have shared memory in common.
pub mod block {
    use super::*;

    coordinates! {
        index index_xyz "The block's index in the grid" |axis| along("gpu.block_id", axis);
        size size_xyz "The number of threads in a block" |axis| along("gpu.block_dim", axis);
    }

    /// Waits for the block's threads, and makes their earlier writes visible to each other. All must call it.
    #[track_caller]
    pub fn sync() {
        Op::trusted("gpu.barrier").record();
    }

    reductions!({ Op::trusted("gpu.all_reduce").region(&[], |_| ()) } "block");
    tiles!(Block "the whole block holds");
}

/// The blocks that run at one time and can reach each other's shared memory. `#[kernel(cluster = 2)]` sets their number,
/// and a kernel that does not say is taken to have clusters of one block.
pub mod cluster {
    use super::*;
    pub use crate::tile::gather::{gather, max, min, sum};

    /// An axis of a cluster.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[allow(missing_docs)]
    pub enum Axis {
        X,
        Y,
        Z,
    }

    /// With `#[kernel(cluster = cluster::ANY)]`, each launch chooses the size. What needs [`size`] is then refused.
    pub const ANY: Option<usize> = None;

    /// The number of blocks along x, y and z.
    #[track_caller]
    pub fn size_xyz() -> [usize; 3] {
        if crate::require::has_any_cluster() {
            crate::ir::error(
                "this must know the cluster's size, and the launch chooses that; `cluster::blocks` gives it at run time",
            );
        }
        crate::require::declared("known_cluster_size").unwrap_or([1; 3]).map(|size| size.max(1))
    }

    /// The number of blocks.
    #[track_caller]
    pub fn size() -> usize {
        size_xyz().into_iter().fold(1, usize::saturating_mul)
    }

    /// The number of blocks, as a run-time value.
    #[track_caller]
    pub fn blocks() -> Val<usize> {
        match crate::require::has_any_cluster() {
            true => Val::<u32>::of(Op::trusted("nvvm.read.ptx.sreg.cluster.nctarank")).cast(),
            false => Val::constant(size()),
        }
    }

    /// The block's number in its cluster, in which x counts fastest.
    #[track_caller]
    pub fn rank() -> Val<usize> {
        if !crate::require::has_any_cluster() && size() == 1 {
            return Val::constant(0);
        }
        Val::<u32>::of(Op::trusted("nvvm.read.ptx.sreg.cluster.ctarank")).cast()
    }

    /// Waits for the cluster's threads, and makes their earlier writes visible to each other. All must call it.
    #[track_caller]
    pub fn sync() {
        Op::trusted(Opcode::Sync).attribute("scope", crate::ir::string("cluster")).record();
    }
}

/// All the blocks of a launch.
pub mod grid {
    use super::*;

    coordinates! {
        blocks blocks_xyz "The number of blocks" |axis| along("gpu.grid_dim", axis);
        threads threads_xyz "The number of threads" |axis| along("gpu.grid_dim", axis) * along("gpu.block_dim", axis);
    }

    /// Orders this thread's earlier accesses before its later ones, as every other thread of the device sees them.
    #[track_caller]
    pub fn fence() {
        Op::trusted("nvvm.memory.barrier").attribute("scope", "#nvvm.mem_scope<gpu>").record();
    }

    /// Takes over a block that has not started, so that it never does, and gives its index. If there is none it gives the
    /// number of blocks, as it always does before sm_100. In a grid with several axes, x counts fastest, and then y.
    ///
    /// Every warp of the block must call it equally often. So must every block of a cluster, which takes over a whole cluster.
    #[track_caller]
    pub fn next_block() -> Val<usize> {
        Val::of_index(Op::trusted(Opcode::NextBlock))
    }

    #[track_caller]
    fn dependency(kind: &str) {
        let op = Op::trusted("nvvm.griddepcontrol").attribute("kind", format!("#nvvm<grid_dep_action {kind}>"));
        op.attribute("mosaic.optional", "").record();
    }

    /// Waits until the kernel ahead of this one in the stream has ended. After a launch with `Grid::programmatic`, each
    /// thread must call it before it touches a tensor. After any other launch, and before sm_90, it does nothing.
    #[track_caller]
    pub fn wait_for_previous() {
        dependency("wait");
    }

    /// Lets a programmatic launch start early even though the kernel reads `tensor`, one of its parameters, before it waits.
    /// Such a read races with the writes of earlier kernels that still run, so it is for what those leave alone, as weights.
    #[track_caller]
    pub fn allow_early_reads<T, const N: usize, L>(tensor: &crate::Tensor<T, N, L>) {
        crate::ir::with(|trace| match trace.params.iter_mut().find(|(id, _)| *id == tensor.memref.id) {
            Some((_, attributes)) if attributes.contains("mosaic.early_reads") => {}
            Some((_, attributes)) => *attributes += ", mosaic.early_reads",
            None => trace.fail("`allow_early_reads` takes a whole parameter of the kernel"),
        });
    }

    /// Lets the next kernel in the stream start, if its launch is programmatic, once every block has called this or
    /// ended. That kernel sets itself up, and then waits for the end of this one. Before sm_90 it does nothing.
    #[track_caller]
    pub fn start_next() {
        dependency("launch_dependents");
    }
}
