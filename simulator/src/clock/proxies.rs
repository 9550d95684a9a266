//! The proxy fences that threads have executed.
//!
//! Bulk copies and wgmma reach memory through the async proxy, and all else through the generic one. In the PTX ISA's
//! causality order, two accesses through different proxies are ordered only if a proxy fence lies on the path between
//! them, in whichever thread. The completion of an asynchronous operation implies one. So what is left to check is a
//! generic access and a later asynchronous one, of which one writes.

use std::rc::Rc;

use super::Clock;

/// The state spaces that a fence is for.
#[derive(Clone, Copy)]
pub(crate) struct Reach {
    pub global: bool,
    /// The shared memory of the fence's own block, and that of the others in its cluster.
    pub own_shared: bool,
    pub other_shared: bool,
    /// Whether it serves an asynchronous read too, and not only a write.
    pub reads: bool,
}

pub(crate) struct Fence {
    pub reach: Reach,
    /// Its thread's time, and what that thread knew.
    pub time: u32,
    pub clock: Rc<Clock>,
}

/// Those of one cluster, for each thread and in order.
#[derive(Default)]
pub(crate) struct Fences(Vec<Vec<Fence>>);

impl Fences {
    pub fn add(&mut self, thread: usize, fence: Fence) {
        if self.0.len() <= thread {
            self.0.resize_with(thread + 1, Vec::new);
        }
        self.0[thread].push(fence);
    }

    /// No thread from this one on has any.
    pub fn threads(&self) -> usize {
        self.0.len()
    }

    /// A thread's last fence up to `time` whose reach `suits`. It follows all that the earlier ones do.
    pub fn last(&self, thread: usize, time: u32, suits: impl Fn(Reach) -> bool) -> Option<&Fence> {
        let fences = self.0.get(thread)?;
        fences[..fences.partition_point(|fence| fence.time <= time)].iter().rfind(|fence| suits(fence.reach))
    }
}
