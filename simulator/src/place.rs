//! What an access is: its kind, who makes it, and where.

pub(crate) use mosaic_abi::sim::RANK_SHIFT;
use mosaic_abi::sim::{PTX_OPCODE, Site};

use crate::clock::Clock;
use crate::shadow::{ASYNC, ATOMIC, Stamp, WRITE};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    /// Any memory, with shared addresses in their window.
    Generic,
    /// Global, constant or local memory.
    Global,
    /// The block's own shared memory.
    Shared,
    /// The shared memory of any block in the cluster.
    Cluster,
}

impl Space {
    pub fn numbered(number: &str) -> Self {
        match number {
            "0" => Self::Generic,
            "3" => Self::Shared,
            "7" => Self::Cluster,
            _ => Self::Global,
        }
    }

    pub fn is_shared(self) -> bool {
        matches!(self, Self::Shared | Self::Cluster)
    }
}

/// The threads towards which a fence or an atomic access counts. The system's scope adds none that run here.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    Block,
    Cluster,
    #[default]
    Device,
}

impl Scope {
    pub fn of(site: &Site) -> Self {
        match (site.attr("block"), site.attr("narrow")) {
            (Some(_), _) => Self::Block,
            (_, Some(_)) => Self::Cluster,
            _ => Self::Device,
        }
    }
}

/// The semantics and the scope of a fence or of an atomic access.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ordering {
    pub acquires: bool,
    pub releases: bool,
    pub scope: Scope,
}

/// What kind of access a site makes.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub space: Space,
    /// [`WRITE`], [`ATOMIC`] and [`ASYNC`].
    pub flags: Stamp,
    pub align: u64,
    /// Whether it uses what it reads, which must therefore have been written.
    pub uses: bool,
    /// Whether it goes through the async proxy.
    pub proxied: bool,
    /// Whether it is a plain store, which may store again what another thread has.
    pub may_repeat: bool,
    pub reads: bool,
    pub ordering: Ordering,
    /// Whether what it reads has no say in whether it runs again.
    pub is_blind: bool,
    /// Whether only its bounds count, since another site checks it for races.
    pub is_unrecorded: bool,
}

impl Access {
    pub fn read(space: Space, align: u64) -> Self {
        let (proxied, may_repeat, ordering, is_blind, is_unrecorded) = Default::default();
        Self { space, flags: 0, align, uses: true, proxied, may_repeat, reads: true, ordering, is_blind, is_unrecorded }
    }

    pub fn write(space: Space, align: u64) -> Self {
        Self { flags: WRITE, uses: false, reads: false, ..Self::read(space, align) }
    }

    pub fn with(self, flags: Stamp) -> Self {
        Self { flags: self.flags | flags, ..self }
    }

    /// The same access, made by TMA or a wgmma.
    pub fn proxied(self) -> Self {
        Self { proxied: true, ..self.with(ASYNC) }
    }

    /// The same access, by an instruction that only moves the bytes.
    pub fn copying(self) -> Self {
        Self { uses: false, ..self }
    }

    pub fn of(site: &Site) -> Self {
        let has = |name: &str| site.attr(name).is_some();
        let align = site.attr("align").and_then(|align| align.parse().ok()).unwrap_or(1u64).max(1);
        let read = Self::read(Space::numbered(site.attr("space").unwrap_or_default()), align);
        let access = match site.name.as_str() {
            "sim.store" => Self::write(read.space, align),
            "sim.update" => read.with(WRITE),
            _ => read,
        };
        let access = access.with(if has("atomic") { ATOMIC } else { 0 });
        Self {
            uses: access.uses && !has("copies"),
            // Triton feeds the tensor cores from `cp.async` with no proxy fence, and GPUs do not need one there.
            proxied: ["cp.async.bulk", "wgmma", "tcgen05", "sim.cancel"].iter().any(|name| site.name.contains(name))
                || site.name == "nvvm.cp.async.shared.global" && has(PTX_OPCODE),
            may_repeat: access.flags == WRITE,
            ordering: Ordering { acquires: !has("relaxed"), releases: has("release"), scope: Scope::of(site) },
            is_blind: has("blind"),
            is_unrecorded: has("unrecorded"),
            ..access
        }
    }

    pub fn is_atomic(self) -> bool {
        self.flags & ATOMIC != 0
    }
}

/// Which memory an address is in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Home {
    /// The shared memory of the block with this rank.
    Shared(usize),
    /// This one of the cluster's regions.
    Global(usize),
    Local,
    /// The tensor memory of the block with this rank.
    Tensor(usize),
}

/// Bytes that are known to be in bounds.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub home: Home,
    /// The shared address without the rank, or the offset in the region.
    pub offset: usize,
    pub bytes: usize,
    pub host: *mut u8,
}

/// A thread's own memory, from one `alloca` in one frame.
pub(crate) struct Local {
    pub site: u32,
    pub frame: usize,
    /// Its generic address, and where the host has it.
    pub start: u64,
    pub host: *mut u8,
    pub bytes: usize,
    pub _memory: Vec<u8>,
}

/// Who makes an access.
#[derive(Clone, Copy)]
pub(crate) struct Actor<'c> {
    pub thread: usize,
    pub site: u32,
    /// The thread's time, or the number of the asynchronous operation.
    pub time: u32,
    /// For the access of a whole warpgroup, what all its threads know. Otherwise the thread's own clock counts.
    pub view: Option<&'c Clock>,
}
