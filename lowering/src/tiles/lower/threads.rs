//! A thread's place in its scope and in a layout. All of these numbers are `i32`.

use mosaic_layout::{Bit, COLUMN, Layout, ROW};

use super::Lowerer;
use crate::device::warp::LAST_BARRIER;
use crate::dialect::Scope;
use crate::ir::{Builder, Value};

/// The exclusive-or of `images[i]` for each bit `i` that is set in `number`.
pub(super) fn apply_linear(b: Builder<'_>, number: Value, images: &[usize]) -> Value {
    let (mut sum, mut first) = (b.i32(0), 0);
    // Bits whose images are successive powers of two move as one field.
    for field in images.chunk_by(|&low, &high| low.is_power_of_two() && high == 2 * low) {
        if field[0] != 0 {
            let bits = b.binary("llvm.and", b.binary("llvm.lshr", number, b.i32(first)), b.i32((1 << field.len()) - 1));
            sum = b.binary("llvm.xor", sum, b.mul(bits, field[0]));
        }
        first += field.len() as i64;
    }
    sum
}

impl Lowerer<'_, '_> {
    /// Whether a scope of this many warps can only be the block's first.
    fn starts_at_zero(&self, warps: usize) -> bool {
        warps == self.launch.all_warps || warps == self.launch.warps && warps != 1 && warps != 4
    }

    pub(super) fn thread_in(&self, b: Builder<'_>, warps: usize) -> Value {
        if self.starts_at_zero(warps) { self.thread } else { b.rem(self.thread, 32 * warps) }
    }

    pub(super) fn warp_in(&self, b: Builder<'_>, warps: usize) -> Value {
        if self.starts_at_zero(warps) { self.warp } else { b.rem(self.warp, warps) }
    }

    /// Whether this bit of the thread's number is set.
    pub(super) fn has_bit(&self, b: Builder<'_>, index: usize) -> Value {
        b.compare("ne", b.binary("llvm.and", self.thread, b.i32(1 << index)), b.i32(0))
    }

    /// The thread's group, among those that the odd factor of the scope's warps makes.
    pub(super) fn group(&self, b: Builder<'_>, layout: &Layout) -> Value {
        b.binary("llvm.lshr", self.thread_in(b, layout.warps()), b.i32(layout.threads().len() as i64))
    }

    /// [`Layout::origin`] of this thread.
    pub(super) fn origin(&self, b: Builder<'_>, layout: &Layout) -> [Value; 2] {
        self.origin_with(b, layout, layout.threads())
    }

    /// The same, if the thread's bits added these instead.
    pub(super) fn origin_with(&self, b: Builder<'_>, layout: &Layout, bits: &[Option<Bit>]) -> [Value; 2] {
        [ROW, COLUMN].map(|axis| {
            let images: Vec<usize> =
                bits.iter().map(|bit| bit.filter(|bit| bit.axis == axis).map_or(0, |bit| bit.step)).collect();
            let within = apply_linear(b, self.thread, &images);
            match layout.group_step().filter(|&(own, _)| own == axis) {
                Some((_, step)) => b.binary("llvm.add", within, b.mul(self.group(b, layout), step)),
                None => within,
            }
        })
    }

    /// Runs `body` in one of the threads that hold each element.
    pub(super) fn as_owner<'c>(&self, b: Builder<'c>, layout: &Layout, body: impl FnOnce(Builder<'c>)) {
        match layout.copy_mask() {
            0 => body(b),
            mask => b.when(
                b.compare("eq", b.binary("llvm.and", self.thread_in(b, layout.warps()), b.i32(mask as i64)), b.i32(0)),
                body,
            ),
        }
    }

    /// Runs `body` in one thread of the scope, always the same. With `elect`, the assembler knows that it is only one.
    pub(super) fn as_leader<'c>(&self, b: Builder<'c>, scope: Scope, body: impl FnOnce(Builder<'c>)) {
        let elect = |b: Builder<'c>| b.when(b.value("nvvm.elect.sync", &[], b.cx.ty("i1")), body);
        if scope == Scope::Warp {
            elect(b)
        } else {
            b.when(b.compare("eq", self.warp_in(b, self.warps(scope)), b.i32(0)), elect)
        }
    }

    pub(super) fn sync(&self, b: Builder<'_>, scope: Scope) {
        let op = match self.warps(scope) {
            1 => b.op("nvvm.bar.warp.sync").operands(&[b.i32(-1)]),
            warps if warps == self.launch.all_warps => b.op("nvvm.barrier0"),
            warps => {
                if let Some(meetings) = &self.meetings {
                    return self.meet_at(b, meetings, self.starts_at_zero(warps));
                }
                let id = match self.starts_at_zero(warps) {
                    true => b.i32(0),
                    false => b.binary("llvm.sub", b.i32(LAST_BARRIER), b.div(self.warp, warps)),
                };
                b.op("nvvm.barrier").operand_groups(&[&[id], &[b.i32(32 * warps as i64)], &[]])
            }
        };
        op.build();
    }
}
