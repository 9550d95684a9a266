//! Lets the buffer of a kernel's last stores lie over a ring that is no longer in use.

use mosaic_dialect::{Opcode, Role};

use super::build::Order;
use super::products;
use super::rings::{Ring, Rings};
use crate::dialect::{Scope, TileType};
use crate::ir::{Cx, Op};
use crate::tiles::memory_of;

pub(super) struct Reuse {
    /// That of the stores, and that of the ring.
    allocations: [Op; 2],
    /// Where the consumers start to use the first.
    first: Op,
    /// What it saves, at the least.
    pub bytes: usize,
}

impl Reuse {
    pub fn find(cx: &Cx, kernel: Op, rings: &Rings) -> Option<Self> {
        let (order, ops) = (Order::of(kernel), kernel.walk());
        let buffer =
            memory_of(ops.iter().find(|op| op.is(Opcode::TmaStore) && op.has_attr("fallback"))?.the(Role::Shared));
        let first = *ops.iter().find(|op| op.is(Opcode::SharedStore) && memory_of(op.the(Role::Shared)) == buffer)?;
        let readers = products(kernel).into_iter().chain(kernel.walk_named(Opcode::LoadStaged.name()));
        // That place is reached once, by all, and after every reader has started. Its wait ends them.
        let is_last = first.ancestors().nth(1) == Some(kernel)
            && readers.into_iter().all(|it| order.start(it) < order.start(first));
        let stages = |ring: &Ring| 1 + usize::from(ring.is_overlapped);
        let tiles = rings
            .rings
            .iter()
            .flat_map(|ring| ring.tiles.iter().map(move |&(ty, all)| (ty.bytes() * stages(ring), all)));
        let ((bytes, ring), ty) = (tiles.max_by_key(|tile| tile.0)?, TileType::of_shared(cx, buffer.ty())?);
        let has_own_overlays = ops.iter().any(|op| op.has_attr("overlay"));
        (is_last && !has_own_overlays).then_some(Self {
            allocations: [buffer.definer()?, ring.definer()?],
            first,
            bytes: bytes.min(ty.bytes() * ty.stages.unwrap_or(1)),
        })
    }

    /// Gives the bytes that it has saved.
    pub fn apply(self, cx: &Cx) -> usize {
        self.allocations.iter().for_each(|op| op.set_attr("overlay", cx.attr("0 : i64")));
        cx.before(self.first).op(Opcode::MmaWait.name()).attr_text("pending", "0 : i64").build();
        cx.before(self.first).scoped(Opcode::Sync, Scope::Block, &[]);
        self.bytes
    }
}
