//! The table of ops. An entry's doc comment is its line in the reference.

use crate::AttributeKind::{Int, Pair, Text, Unit};
use crate::Group::{self, Checks, Private, Products, Regions, Registers, Synchronisation, Tma};
use crate::Layouts::{Derived, Fixed, Like};
use crate::Masks::{Loads, Moves, Neutral, Obeys, Passes};
use crate::Proxy::{Async, Generic};
use crate::Role::*;
use crate::Together::{AtLeast, Named};
use crate::definition::op;
use crate::{Attribute, AttributeKind, Definition, Effect, Feature, Kind, Proxy, Role, Scope, rules};

const fn required(name: &'static str, kind: AttributeKind) -> Attribute {
    Attribute { name, kind, is_optional: false }
}

const fn optional(name: &'static str, kind: AttributeKind) -> Attribute {
    Attribute { name, kind, is_optional: true }
}

const fn reads(operand: Role, proxy: Proxy) -> Effect {
    Effect { operand, writes: false, proxy }
}

const fn writes(operand: Role, proxy: Proxy) -> Effect {
    Effect { operand, writes: true, proxy }
}

const AXIS: Attribute = required("axis", Int(0, 1));
const REVERSE: Attribute = optional("reverse", Unit);
const SCOPE: Attribute = required("scope", Text(&["warp", "warpgroup", "block"]));
const PENDING: Attribute = optional("pending", Int(0, 63));
const FALLBACK: Attribute = optional("fallback", Unit);
const KIND: Attribute = required(
    "kind",
    Text(&[
        "add", "mul", "maxnumf", "minnumf", "maximumf", "minimumf", "maxsi", "minsi", "maxui", "minui", "and", "or",
        "xor",
    ]),
);
const ATOMIC: Attribute = required(
    "kind",
    Text(&["add", "maxnumf", "minnumf", "maxsi", "minsi", "maxui", "minui", "and", "or", "xor", "swap"]),
);
const UPDATES: &[Effect] = &[reads(Memref, Generic), writes(Memref, Generic)];
const REGION: &[Attribute] = &[required("name", Text(&[])), optional("warpgroup", Unit)];

macro_rules! ops {
    ($($(#[doc = $doc:literal])+ $Op:ident $name:literal = $definition:expr;)*) => {
        /// An op of the `mosaic` dialect.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Opcode {
            $($(#[doc = $doc])+ $Op,)*
        }

        impl Opcode {
            /// Every op, in the order of the reference.
            pub const ALL: &[Self] = &[$(Self::$Op),*];

            /// Its name in MLIR.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$Op => concat!("mosaic.", $name),)*
                }
            }

            /// The op that has this name in MLIR.
            pub fn named(name: &str) -> Option<Self> {
                match name.strip_prefix("mosaic.")? {
                    $($name => Some(Self::$Op),)*
                    _ => None,
                }
            }

            /// Its entry.
            pub const fn definition(self) -> &'static Definition {
                match self {
                    $(Self::$Op => {
                        const DEFINITION: Definition = $definition;
                        &DEFINITION
                    })*
                }
            }

            #[cfg(test)]
            pub(crate) fn summary(self) -> &'static str {
                match self {
                    $(Self::$Op => concat!($($doc),+),)*
                }
            }
        }
    };
}

impl From<Opcode> for String {
    fn from(code: Opcode) -> Self {
        code.name().into()
    }
}

impl std::fmt::Display for Opcode {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

ops! {
    /// The value, in every element.
    Splat "splat" = op(Registers, &[Value]).gives(Kind::Tile).masking(Neutral).cheap().checked_by(rules::splat);
    /// Each element's index along the axis, in an integer type.
    Iota "iota" = op(Registers, &[]).gives(Kind::Tile).with(&[AXIS]).masking(Neutral).cheap().checked_by(rules::iota);
    /// The tile, repeated along its axes of size 1.
    Broadcast "broadcast" = op(Registers, &[Tile]).gives(Kind::Tile)
        .laid_out(Derived).masking(Passes).cheap().checked_by(rules::broadcast);
    /// The tile with that axis reduced to size 1.
    Reduce "reduce" = op(Registers, &[Tile]).gives(Kind::Tile).with(&[KIND, AXIS])
        .laid_out(Derived).masking(Passes).checked_by(rules::reduce);
    /// The inclusive running reduction along the axis (1), from its end if `reverse`.
    Scan "scan" = op(Registers, &[Tile]).gives(Kind::Tile).with(&[KIND, optional("axis", Int(0, 1)), REVERSE])
        .masking(Passes).checked_by(rules::scan);
    /// `reduce` of several tiles of one type at once, by the [function](#functions) in its region.
    ReduceWith "reduce_with" = op(Registers, &[Tiles]).gives(Kind::Tile).with_function()
        .with(&[AXIS, optional("commutative", Unit)]).laid_out(Derived).masking(Passes).checked_by(rules::reduce_with);
    /// The same for `scan`.
    ScanWith "scan_with" = op(Registers, &[Tiles]).gives(Kind::Tile).with_function()
        .with(&[AXIS, REVERSE]).masking(Passes).checked_by(rules::scan_with);
    /// Sorts each line along the axis, stably. It gives as many of the first elements as fit its results, and their old
    /// indices as `i32`. Floats are in IEEE 754's total order. Absent elements come last, as zeros.
    Sort "sort" = op(Registers, &[Tile]).gives(Kind::Tile).and_indices()
        .with(&[AXIS, optional("descending", Unit), optional("unsigned", Unit)])
        .laid_out(Derived).masking(Moves).checked_by(rules::sort);
    /// A row of `i32` that counts how many of the tile's signed integers are 0, 1 and so on. Any other fails a check, unless
    /// it is absent.
    Histogram "histogram" = op(Registers, &[Tile]).gives(Kind::Tile)
        .laid_out(Derived).masking(Obeys).checked_by(rules::histogram);
    /// The elements of each line along the axis that the indices pick. One outside the tile fails a check, unless it is absent.
    Take "take" = op(Registers, &[Tile, Indices]).gives(Kind::Tile).with(&[AXIS])
        .laid_out(Like(Indices)).masking(Moves).checked_by(rules::take);
    /// The same elements in the result's shape, row by row.
    Reshape "reshape" = op(Registers, &[Tile]).gives(Kind::Tile).laid_out(Derived).masking(Moves).checked_by(rules::reshape);
    /// One tile after the other along the axis.
    Concat "concat" = op(Registers, &[Left, Right]).gives(Kind::Tile).with(&[AXIS])
        .laid_out(Derived).masking(Moves).checked_by(rules::concat);
    /// The part that has the result's shape, at the offsets `array<i64: row, column>`.
    Slice "slice" = op(Registers, &[Tile]).gives(Kind::Tile).with(&[required("offsets", Pair)])
        .laid_out(Derived).masking(Passes).checked_by(rules::slice);
    /// Its transpose. No data moves until a layout is demanded of it.
    Transpose "transpose" = op(Registers, &[Tile]).gives(Kind::Tile)
        .laid_out(Derived).masking(Passes).cheap().checked_by(rules::transpose);
    /// The same tile, pinned to a [layout](#layouts).
    Convert "convert" = op(Registers, &[Tile]).gives(Kind::Tile).with(&[required("layout", Text(&[]))])
        .masking(Passes).checked_by(rules::same_type);
    /// The same tile, with its elements [absent](#masks) where the predicate does not hold.
    OnlyWhere "only_where" = op(Registers, &[Tile, Predicate]).gives(Kind::Tile).masking(Passes).checked_by(rules::only_where);
    /// From each warp's N×1 tile, an N×W tile with the columns of all W warps of the cluster, which must all reach it.
    /// Elements have 32 or 64 bits.
    Gather "gather" = op(Registers, &[Tile]).gives(Kind::Tile)
        .run_by(AtLeast(Scope::Block)).laid_out(Fixed).checked_by(rules::gather);
    /// Eight `f16` or `bf16` columns for each word of a tile of `i32`. Column `32q + 8s + 2w + h` is the four bits from bit
    /// `16h + 4s` of word `4q + w`, less 8. If `raised`, it is those bits plus 128 as a `bf16`, or plus 1024 as an `f16`.
    UnpackInt4 "unpack_int4" = op(Registers, &[Tile]).gives(Kind::Tile).with(&[optional("raised", Unit)]).laid_out(Fixed)
        .checked_by(rules::unpack_int4);
    /// The element of a 1×1 tile, in every thread of the scope.
    ToScalar "to_scalar" = op(Registers, &[Tile]).gives(Kind::Scalar).checked_by(rules::to_scalar);
    /// The index, which may lie outside one of the axes before a tile's own.
    MaskedIndex "masked_index" = op(Registers, &[Index]).gives(Kind::Index);
    /// The tile whose first element is at the origin. If it is `padded`, no element is [absent](#masks).
    Load "load" = op(Registers, &[Memref, Fill, Origin]).gives(Kind::Tile).with(&[optional("padded", Unit)])
        .does(&[reads(Memref, Generic)]).masking(Loads).checked_by(rules::load);
    /// The same where the predicate holds. It reads no other element: those have the fill, and are absent unless `padded`.
    LoadIf "load_if" = op(Registers, &[Memref, Fill, Predicate, Origin]).gives(Kind::Tile).with(&[optional("padded", Unit)])
        .does(&[reads(Memref, Generic)]).masking(Obeys).checked_by(rules::load_if);
    /// The rows that an M×1 tile of signed integers picks. The origin has no index for that axis. A row outside the memref
    /// fails a check, unless its number is absent: then it is absent too, and zeros.
    LoadRows "load_rows" = op(Registers, &[Memref, Rows, Origin]).gives(Kind::Tile)
        .does(&[reads(Memref, Generic)]).laid_out(Derived).masking(Obeys).checked_by(rules::load_rows);
    /// From a memref of `i8`, an `i8` tile with two columns for each byte, the low half first. The origin counts bytes.
    LoadInt4 "load_int4" = op(Registers, &[Memref, Origin]).gives(Kind::Tile).with(&[optional("signed", Unit)])
        .does(&[reads(Memref, Generic)]).masking(Loads).checked_by(rules::load_int4);
    /// The elements at these positions, which are one tile of signed integers for each axis. A position outside the memref
    /// fails a check, unless it is absent.
    LoadElements "load_elements" = op(Registers, &[Memref, Positions]).gives(Kind::Tile)
        .does(&[reads(Memref, Generic)]).masking(Obeys).checked_by(rules::load_elements);
    /// From sm_90 on, starts to bring that many adjacent elements of a row into the L2 cache.
    Prefetch "prefetch" = op(Registers, &[Memref, Origin]).with(&[SCOPE, required("count", Int(1, 1 << 20))])
        .run_by(Named).checked_by(rules::indexed);
    /// Writes the tile, with its first element at the origin.
    Store "store" = op(Registers, &[Tile, Memref, Origin]).does(&[writes(Memref, Generic)]).checked_by(rules::window);
    /// The same where the predicate holds.
    StoreIf "store_if" = op(Registers, &[Tile, Memref, Predicate, Origin])
        .does(&[writes(Memref, Generic)]).masking(Obeys).checked_by(rules::store_if);
    /// Writes each row to the one that its number picks, checked as in `load_rows`.
    StoreRows "store_rows" = op(Registers, &[Tile, Memref, Rows, Origin])
        .does(&[writes(Memref, Generic)]).laid_out(Derived).masking(Obeys).checked_by(rules::store_rows);
    /// Writes each element to its position, checked as in `load_elements`.
    StoreElements "store_elements" = op(Registers, &[Tile, Memref, Positions])
        .does(&[writes(Memref, Generic)]).masking(Obeys).checked_by(rules::store_elements);
    /// Joins each element atomically with the one that `store` would replace.
    Atomic "atomic" = op(Registers, &[Tile, Memref, Origin]).with(&[ATOMIC])
        .does(UPDATES).masking(Obeys).checked_by(rules::atomic);
    /// The same for `store_rows`.
    AtomicRows "atomic_rows" = op(Registers, &[Tile, Memref, Rows, Origin]).with(&[ATOMIC])
        .does(UPDATES).laid_out(Derived).masking(Obeys).checked_by(rules::atomic_rows);
    /// The same for `store_elements`. It gives the old values.
    AtomicElements "atomic_elements" = op(Registers, &[Tile, Memref, Positions]).gives(Kind::Tile).with(&[ATOMIC])
        .does(UPDATES).masking(Obeys).checked_by(rules::atomic_elements);
    /// `assert` for each element that is present. The values are tiles of `i64`.
    AssertAll "assert_all" = op(Registers, &[Predicate, Tiles]).with(&[required("message", Text(&[]))])
        .masking(Obeys).checked_by(rules::assert_all);
    /// `gpu.printf` for each element that is present, after its row and its column. The tiles have one type: `i32`, `f64`, or
    /// `i64`, whose bits a conversion such as `%g` reads as an `f64`.
    Print "print" = op(Registers, &[Tiles]).with(&[required("format", Text(&[]))]).masking(Obeys).checked_by(rules::print);

    /// A shared tile, or stages of one. Its contents are undefined. Those with the same `overlay` start at one address.
    SharedAlloc "shared_alloc" = op(Group::Shared, &[]).gives(Kind::Shared)
        .with(&[optional("swizzle", Int(0, 128)), optional("overlay", Int(0, 1023))]).checked_by(rules::shared_alloc);
    /// The stage at the index, modulo their number.
    SharedStage "shared_stage" = op(Group::Shared, &[Shared, Index]).gives(Kind::Shared).checked_by(rules::shared_stage);
    /// A part with the result's shape. The row and the column count such parts, modulo their number.
    SharedSlice "shared_slice" = op(Group::Shared, &[Shared, Row, Column]).gives(Kind::Shared)
        .checked_by(rules::shared_slice);
    /// The same tile in another block of the cluster, to load and store.
    SharedRemote "shared_remote" = op(Group::Shared, &[Shared, Rank]).gives(Kind::Shared).checked_by(rules::same_type);
    /// A register tile of the same shape.
    SharedLoad "shared_load" = op(Group::Shared, &[Shared]).gives(Kind::Tile)
        .does(&[reads(Shared, Generic)]).checked_by(rules::same_elements);
    /// The same, with the mask of the register tile, which it takes the place of.
    LoadStaged "load_staged" = op(Group::Shared, &[Tile, Shared]).gives(Kind::Tile)
        .does(&[reads(Shared, Generic)]).masking(Passes).checked_by(rules::load_staged);
    /// Writes the tile.
    SharedStore "shared_store" = op(Group::Shared, &[Tile, Shared])
        .does(&[writes(Shared, Generic)]).checked_by(rules::same_elements);

    /// Starts a copy into the tile, with zeros outside the memref.
    TmaLoad "tma_load" = op(Tma, &[Shared, Barriers, Index, Memref, Origin])
        .with(&[SCOPE, optional("multicast", Text(&["x", "y", "z"])), FALLBACK, optional("padded", Unit)])
        .does(&[reads(Memref, Async), writes(Shared, Async)]).run_by(Named).checked_by(rules::window);
    /// The same for the rows that `load_rows` would give, with `cp.async`. A row of the tile is a multiple of 16 bytes.
    CopyRows "copy_rows" = op(Tma, &[Shared, Barriers, Index, Memref, Rows, Origin])
        .does(&[reads(Memref, Generic), writes(Shared, Generic)]).laid_out(Fixed).masking(Obeys).checked_by(rules::copy_rows);
    /// Synchronises the scope, then starts a copy out of the tile.
    TmaStore "tma_store" = op(Tma, &[Shared, Memref, Origin])
        .with(&[SCOPE, optional("reduce", Text(&["add", "min", "max", "and", "or", "xor"])), FALLBACK])
        .does(&[reads(Shared, Async), writes(Memref, Async)]).synchronising().run_by(Named).checked_by(rules::window);
    /// Waits until at most `pending` (0) of the scope's stores still read shared memory. With `landed`, or if the kernel
    /// uses the memref of one of these threads' stores in another way too, it waits until they have landed.
    TmaStoreWait "tma_store_wait" = op(Tma, &[]).with(&[SCOPE, PENDING, optional("landed", Unit)]).synchronising().run_by(Named);

    /// Accumulator + left·right, of register tiles. The compiler picks the memory of each, and [pipelines](#pipelining) the
    /// loops around it.
    Dot "dot" = op(Products, &[Left, Right, Accumulator]).gives(Kind::Tile)
        .with(&[optional("precision", Text(&["tf32", "tf32x3"]))]).checked_by(rules::dot);
    /// Accumulator + A·B, pending. A is a register tile or a shared one, and B is shared.
    Mma "mma" = op(Products, &[A, B, Accumulator]).gives(Kind::Tile)
        .with(&[optional("transpose_a", Unit), optional("transpose_b", Unit), optional("tf32", Unit), optional("pair", Unit)])
        .does(&[reads(A, Async), reads(B, Async)]).laid_out(Like(Accumulator)).checked_by(rules::mma);
    /// The same with [block scales](blackwell.md#block-scales). K is the last axis of A and of B.
    MmaScaled "mma_scaled" = op(Products, &[A, B, Accumulator, RowScales, ColumnScales]).gives(Kind::Tile)
        .with(&[optional("fp4", Unit)])
        .does(&[reads(A, Async), reads(B, Async), reads(RowScales, Generic), reads(ColumnScales, Generic)])
        .laid_out(Like(Accumulator)).checked_by(rules::mma_scaled);
    /// The accumulator, ready to use, if one was given.
    MmaWait "mma_wait" = op(Products, &[Accumulator]).last_optional().gives(Kind::Tile).with(&[PENDING])
        .synchronising().run_by(AtLeast(Scope::Warp)).checked_by(rules::mma_wait);

    /// Gives `count` barriers, set up before the kernel's first op.
    BarrierAlloc "barrier_alloc" = op(Synchronisation, &[]).gives(Kind::Barriers)
        .with(&[required("count", Int(1, 1024)), required("arrivals", Int(1, (1 << 20) - 1))]).needing(Feature::Mbarriers);
    /// One arrival from each warp that runs it.
    BarrierArrive "barrier_arrive" = op(Synchronisation, &[Barriers, Index, Rank]).last_optional()
        .with(&[optional("cluster", Unit)]).synchronising().run_by(AtLeast(Scope::Warp)).checked_by(rules::barrier_arrive);
    /// Waits for the end of the phase with that parity, an `i1`.
    BarrierWait "barrier_wait" = op(Synchronisation, &[Barriers, Index, Parity]).synchronising();
    /// Waits for all threads of the scope, which may also be `"cluster"`.
    Sync "sync" = op(Synchronisation, &[]).with(&[required("scope", Text(&["warp", "warpgroup", "block", "cluster"]))])
        .synchronising().run_by(Named);
    /// Meets `warps` warps at one of 7 named barriers.
    NamedBarrier "named_barrier" = op(Synchronisation, &[Index])
        .with(&[required("warps", Int(1, 32)), optional("arrive_only", Unit)]).synchronising().run_by(AtLeast(Scope::Warp));
    /// [Takes over](blackwell.md#cluster-launch-control) a block that has not started, and gives its linear index, or else the
    /// number of blocks.
    NextBlock "next_block" = op(Synchronisation, &[]).gives(Kind::Index).synchronising().run_by(AtLeast(Scope::Warp));
    /// Sets the registers of each thread of a warpgroup: 24 to 256, in steps of 8.
    SetRegisters "set_registers" = op(Synchronisation, &[]).with(&[required("count", Int(24, 256))])
        .synchronising().run_by(AtLeast(Scope::Warpgroup));

    /// `cf.assert` with up to three values, in a kernel or in host code.
    Assert "assert" = op(Checks, &[Condition, Values]).with(&[required("message", Text(&[]))]);

    /// Begins the region.
    RegionBegin "region_begin" = op(Regions, &[]).with(REGION);
    /// Ends it, and has the same attributes.
    RegionEnd "region_end" = op(Regions, &[]).with(REGION);

    /// Marks a loop that may never end after a failed check.
    Poll "poll" = op(Private, &[]);
    /// `wgmma` with A in registers: the accumulator, B's descriptor, and A's words.
    WgmmaRs "wgmma_rs" = op(Private, &[Any, Any, Anything]).gives(Kind::Any);
    /// `st.async`: the address, the value, and the barrier.
    StoreAsync "store_async" = op(Private, &[Any, Any, Any]);
    /// `red.add` on adjacent floats in global memory: the address, and a vector of 4, 8 or 16 bytes.
    AddVector "add_vector" = op(Private, &[Any, Any]);
    /// `(value & mask) | bits`, as one `lop3`.
    AndOr "and_or" = op(Private, &[Anything]).gives(Kind::Any);
    /// Its operands, which the optimiser can neither compute later nor use earlier than here.
    Pin "pin" = op(Private, &[Anything]).gives(Kind::Any);
}
